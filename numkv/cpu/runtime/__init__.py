"""Running a compiled kernel: threads, scratch memory, and repeated calls."""
