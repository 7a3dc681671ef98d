"""The CUDA back end. The kernels' modules need numba-cuda: call `driver.require()` before importing them."""
