"""Running a compiled kernel: the driver, memory, streams, arrays, and repeated calls."""
