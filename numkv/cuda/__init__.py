"""The CUDA back end. Only `driver` imports without numba-cuda: call `driver.require()` before importing the rest."""
