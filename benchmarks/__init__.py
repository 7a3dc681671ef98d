"""Benchmarks for asv. Each `setup` ends by making the timed call once, so that compiling is never timed.

    asv run --python=same              this environment, which has CUDA's rows if it has the extra and a GPU
    asv continuous main HEAD           a branch against main
    asv run && asv publish             this commit, and a site of all results in .asv/html

Import torch only in `setup`: asv forks, and numkv runs on one thread in a process that inherited GNU OpenMP.
"""
