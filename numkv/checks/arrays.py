"""Checks of arrays: their axes, shapes and dtypes, and that a destination overlaps nothing."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from numkv.core.backend import HOST
from numkv.core.errors import DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.core.operands import Array
from numkv.interop.views import as_array, is_array, is_byte_swapped, is_on_gpu

_OVERLAP_EFFORT = 100_000  # candidate solutions; deciding overlap exactly is NP-complete


def check_axes(arg: str, array: Array, axes: str, count: int) -> None:
    if array.ndim != count:
        raise ShapeError(arg, f"{arg} has shape {array.shape}, but must have {count} axes: {axes}")


def check_shape(arg: str, array: Array, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ShapeError(arg, f"{arg} has shape {array.shape}, but must have {shape}: {meaning}")


def check_heads_and_channels(arg: str, array: Array) -> None:
    """Of an array whose second axis is its heads, and whose last is their channels."""
    if not array.shape[1] or not array.shape[-1]:
        raise ShapeError(arg, f"{arg} has shape {array.shape}, but needs at least one head and one channel")


def check_numeric(arg: str, array: Array) -> None:
    if array.dtype.kind not in "biufc" and array.dtype.type.__module__ != "ml_dtypes":
        raise DTypeError(arg, f"{arg} has dtype {array.dtype}, but must have a numeric one")


def check_dtype(arg: str, array: Array, dtype: np.dtype, whose: str) -> None:
    if array.dtype != dtype:
        raise DTypeError(arg, f"{arg} has dtype {array.dtype}, but must have {dtype}, like {whose}")


def check_native_order(arg: str, array: Array) -> None:
    """Of an array that is written or kept, for which a copy will not do."""
    if is_byte_swapped(array):
        raise DTypeError(arg, f"{arg} is not in this machine's byte order, so it cannot be used in place")


def check_writable(arg: str, array: Array) -> None:
    if not array.flags.writeable:
        check_native_order(arg, array)
        raise InvalidArgumentError(arg, f"{arg} is read-only")


def check_distinct_elements(arg: str, array: Array) -> None:
    """Each axis must step over all that the faster axes span, as in every slice or transpose of a dense array."""
    if array.flags.c_contiguous:
        return
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            raise OverlapError(arg, f"{arg} may overlap itself: it has shape {array.shape} and strides {array.strides}")
        span += stride * (size - 1)


def overlaps(first: Array, second: Array) -> bool:
    """Whether two arrays share a byte, or it is too costly to show that they do not."""
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def arrays_among(device: str, **arguments: Any) -> dict[str, Array]:
    """Those of some index or option arguments that are arrays, which a destination on `device` could overlap."""
    return {
        arg: as_array(arg, given)
        for arg, given in arguments.items()
        if (device == HOST if type(given) is np.ndarray else is_array(given) and is_on_gpu(given) != (device == HOST))
    }


def count_of(given: Any) -> int:
    """How many entries a caller's array, list or range has, without making them; 1 for anything else."""
    if isinstance(given, range):
        return max(-((given.start - given.stop) // given.step), 0)
    return len(given) if isinstance(given, list | tuple) else math.prod(given.shape) if _has_shape(given) else 1


def _has_shape(given: Any) -> bool:
    return isinstance(getattr(given, "shape", None), tuple)


def check_apart(arg: str, destination: Array, others: Mapping[str, Array | None]) -> None:
    for name, other in others.items():
        if other is not None and overlaps(destination, other):
            raise OverlapError(arg, f"{arg} shares memory with {name}")


def check_destination(arg: str, destination: Array, others: Mapping[str, Array | None]) -> None:
    """All that is asked of an array that a call writes to."""
    check_distinct_elements(arg, destination)
    check_writable(arg, destination)
    check_apart(arg, destination, others)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0] if type(array) is np.ndarray else array.address)


def starts_like(first: Array, second: Array) -> bool:
    """Whether equal indices reach the same element in both arrays."""
    axes = zip(first.strides, second.strides, first.shape, second.shape, strict=True)
    same_strides = all(a == b or min(sizes) == 1 for a, b, *sizes in axes)
    return bool(first.dtype == second.dtype and same_strides and _address(first) == _address(second))


def as_out(given: Any, shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
    """A caller's `out=` as a view, if it has the result's shape and dtype."""
    out = as_array("out", given, device)
    if out.shape != shape or out.dtype != dtype:
        check_shape("out", out, shape, "the result's")
        check_dtype("out", out, dtype, "the result")
    return out
