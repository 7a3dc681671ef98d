"""Other projects' operators and caches, translated to numkv's kernels: one module for each."""
