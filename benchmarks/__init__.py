"""Benchmarks for asv. Each `setup` ends by making the timed call once, so that compiling is never timed.

asv run --python=same              this environment
asv continuous main HEAD           a branch against main
"""
