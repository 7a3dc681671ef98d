"""Host arrays for results, caches and scratch."""

import math
import threading
from collections.abc import Callable

import numpy as np

_PAGE, _HUGE_PAGE = 2**12, 2**21


def _aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    page = _HUGE_PAGE if size >= _HUGE_PAGE else _PAGE  # the spare pages are never touched, so they take no memory
    raw = allocate(size + page, np.uint8)
    start = -raw.ctypes.data % page
    return raw[start : start + size].view(dtype).reshape(shape)


class Scratch(threading.local):
    """Working memory, kept between one Python thread's calls."""

    floats = np.empty(0, np.float32)

    def reserve(self, count: int) -> np.ndarray:
        floats = self.floats
        if len(floats) < count:
            self.floats = floats = _aligned(np.empty, (count,), np.dtype(np.float32))
        return floats


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Page-aligned, so that no vector load straddles two cache lines."""
    return _aligned(np.zeros, shape, dtype)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype)


def from_host(array: np.ndarray) -> np.ndarray:
    return array
