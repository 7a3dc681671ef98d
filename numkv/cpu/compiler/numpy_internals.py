"""The one private part of NumPy that numkv uses. Kernels read arrays through NumPy 2's public binary interface."""

import ctypes
import importlib

CORE_MODULE = "numpy._core._multiarray_umath"


def linked_libraries() -> ctypes.CDLL | None:
    """NumPy's core, through which the symbols of its BLAS are found. None if it has moved."""
    try:
        return ctypes.CDLL(importlib.import_module(CORE_MODULE).__file__)
    except (ImportError, AttributeError, OSError):
        return None
