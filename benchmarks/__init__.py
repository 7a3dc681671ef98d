"""Benchmarks for asv. Each `setup` ends by making the timed call once, so that compiling is never timed.

    asv run --python=same              this environment, which has CUDA's rows if it has the extra and a GPU
    asv continuous main HEAD           a branch against main
    asv run && asv publish             this commit, and a site of all results in .asv/html

`--launch-method=forkserver` is several times quicker. Import torch only in `setup`, because its OpenMP threads do not
survive a fork.
"""
