"""Host arrays for results, caches and scratch."""

import math
import threading
from collections.abc import Callable

import numpy as np

from numkv.core.headroom import UNCHECKED_BYTES, note_grant, refusal, require, require_for_later

_PAGE, _HUGE_PAGE = 2**12, 2**21
_LEAST_NOTED = 2**17  # from here on, the allocator hands out untouched pages


def _aligned(what: str, allocate: Callable[..., np.ndarray], size: int) -> np.ndarray:
    page = _HUGE_PAGE if size >= _HUGE_PAGE else _PAGE  # the spare pages are never touched, so they take no memory
    try:
        raw = allocate(size + page, np.uint8)
    except MemoryError:
        raise refusal(what, size) from None
    start = -raw.ctypes.data % page
    return raw[start : start + size]


class Scratch(threading.local):
    """Working memory, kept between one Python thread's calls."""

    floats = np.empty(0, np.float32)

    def reserve(self, count: int) -> np.ndarray:
        floats = self.floats
        if len(floats) < count:
            require("the call's scratch", 4 * count)
            self.floats = floats = _aligned("the call's scratch", np.empty, 4 * count).view(np.float32)
        return floats


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Page-aligned, so that no vector load straddles two cache lines."""
    what, size = f"an array of shape {shape}", math.prod(shape) * dtype.itemsize
    require_for_later(what, size)
    raw = _aligned(what, np.zeros, size)
    if size >= _LEAST_NOTED:
        note_grant(raw.base)  # type: ignore[arg-type]
    return raw.view(dtype).reshape(shape)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if (size := math.prod(shape) * dtype.itemsize) >= UNCHECKED_BYTES:
        require(f"a result of shape {shape}", size)
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        raise refusal(f"a result of shape {shape}", size) from None


def from_host(array: np.ndarray) -> np.ndarray:
    return array
