"""A contender is a module with `VERSION` and `prepare(work, dtype, **options) -> Case`. These are its tools."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


class Case(NamedTuple):
    """`run` makes one call, on the next copy of the cache. After the first, `read` gives what `expected` does."""

    run: Callable[[], object]
    read: Callable[[], np.ndarray] | None = None


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Page-aligned, and on transparent huge pages where there are any, so that all peers get the same memory."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def replicate(array: np.ndarray, copies: int) -> np.ndarray:
    out = zeros((copies, *array.shape), array.dtype)
    out[:] = np.ascontiguousarray(array)
    return out


def aligned(array: np.ndarray, dtype: Any) -> np.ndarray:
    return replicate(array.astype(dtype), 1)[0]


def rotate(items: Iterable[T]) -> Callable[[], T]:
    return itertools.cycle(list(items)).__next__
