"""Slots, blocks, positions and lengths: private copies, checked before they are narrowed to int64."""

from typing import Any

import numpy as np

from numkv.checks.arrays import count_of
from numkv.checks.scalars import as_integer
from numkv.core.errors import BoundsError, DTypeError, OverlapError, ShapeError
from numkv.core.headroom import require
from numkv.interop.views import as_array, is_array, on_host

_FEW = 32  # up to here, Python's min, max and set beat NumPy's
INDEX_BYTES = 32  # for each index: its private copy, and what checking it takes


def as_integers(arg: str, given: Any) -> np.ndarray:
    """A private array with the exact values of `given`: of its integer dtype, or of Python ints if none holds them."""
    if isinstance(given, list | tuple | range):
        if type(given) is range:
            require(arg, 2 * INDEX_BYTES * count_of(given))
        exact = list(given)
        if not set(map(type, exact)) <= {int}:
            if any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in exact):
                raise ShapeError(arg, f"{arg} has too many axes: it must be flat integers")
            exact = [_element(arg, index, each) for index, each in enumerate(exact)]
        try:
            return np.array(exact, np.int64)
        except OverflowError:
            return np.array(exact, object)
    if not isinstance(given, np.ndarray) and not is_array(given):
        return as_integers(arg, [as_integer(arg, given)]).reshape(())
    array: np.ndarray = as_array(arg, given)
    if array.dtype.kind not in "iu":
        if array.size:
            raise DTypeError(arg, f"{arg} has dtype {array.dtype}, but must be integers")
        return np.zeros(array.shape, np.int64)
    require(arg, INDEX_BYTES * array.size)  # a broadcast array may claim any size
    return array.copy() if type(array) is np.ndarray else on_host(array)


def _element(arg: str, index: int, given: Any) -> int:
    try:
        return as_integer(arg, given)
    except DTypeError:
        raise DTypeError(arg, f"{arg}[{index}] is {given!r}, but must be an integer") from None


def as_vector(arg: str, given: Any, count: int | None = None, per: str = "", *, or_one: bool = False) -> np.ndarray:
    """Flat integers: `count` of them, one `per` something, or if allowed a single one that stands for all."""
    exact = as_integers(arg, given)
    if or_one and exact.ndim == 0:
        return exact
    if exact.ndim != 1:
        raise ShapeError(arg, f"{arg} has shape {exact.shape}, but must have one axis")
    if count is not None and len(exact) != count:
        raise ShapeError(arg, f"{arg} has {len(exact)} entries, but must have {count}, one for each {per}")
    return exact


def refuse_first(arg: str, exact: np.ndarray, wrong: Any, allowed: str) -> BoundsError:
    """The error for the first element that is `wrong`."""
    at = np.unravel_index(np.argmax(wrong), exact.shape)
    element = f"{arg}[{', '.join(map(str, at))}]" if at else arg
    return BoundsError(arg, f"{element} is {exact[at]}, but {allowed}")


def describe_range(holder: str, things: str, count: int) -> str:
    return f"{holder} has {things} 0 to {count - 1}" if count > 0 else f"{holder} has no {things}"


def in_range(exact: np.ndarray, stop: int) -> bool:
    if exact.size <= _FEW:
        few = exact.ravel().tolist()
        return not few or (min(few) >= 0 and max(few) < stop)
    return int(exact.min()) >= 0 and int(exact.max()) < stop


def check_range(arg: str, exact: np.ndarray, stop: int, allowed: str) -> np.ndarray:
    """`exact` as int64, if every element is from 0 to `stop - 1`."""
    if not in_range(exact, stop):
        raise refuse_first(arg, exact, (exact < 0) | (exact >= stop), allowed)
    return exact.astype(np.int64, copy=False)


def check_starts(arg: str, exact: np.ndarray, tokens: int, capacity: int, circular: bool) -> np.ndarray:
    """The positions from which `tokens` are written to a contiguous cache, as int64."""
    if circular:
        return check_range(arg, exact, 2**63 - tokens, "must be from 0, and end within 64 bits")
    allowed = f"{tokens} new tokens fit a capacity of {capacity} only from positions 0 to {capacity - tokens}"
    return check_range(arg, exact, capacity - tokens + 1, allowed)


def find_repeat(indices: np.ndarray) -> tuple[int, int] | None:
    """Two places that hold the same index, leaving out negative ones."""
    if len(indices) <= _FEW and len(set(indices.tolist())) == len(indices):
        return None
    ordered = np.sort(indices)
    repeated = ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)]
    if not repeated.size:
        return None
    first, second = np.flatnonzero(indices == repeated[0])[:2]
    return int(first), int(second)


def check_distinct(arg: str, indices: np.ndarray) -> None:
    if repeat := find_repeat(indices):
        first, second = repeat
        raise OverlapError(
            arg, f"{arg}[{first}] and {arg}[{second}] are both {indices[first]}, but each may be written once"
        )


def as_slots(arg: str, given: Any, tokens: int | None, slots: int, pad_slot: Any = None) -> np.ndarray:
    """Slots of a cache that has `slots` of them, as int64, with -1 for each `pad_slot`."""
    exact = as_vector(arg, given, tokens, "token")
    if pad_slot is None and in_range(exact, slots):
        return exact.astype(np.int64, copy=False)
    padding = np.zeros(len(exact), bool) if pad_slot is None else exact == as_integer("pad_slot", pad_slot)
    wrong = ((exact < 0) | (exact >= slots)) & ~padding
    if wrong.any():
        raise refuse_first(arg, exact, wrong, describe_range("the cache", "slots", slots))
    exact[padding] = 0
    return np.where(padding, -1, exact.astype(np.int64))
