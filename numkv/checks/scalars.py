"""Checks of single numbers and switches."""

import numbers
import operator
from typing import Any

import numpy as np

from numkv.checks.arrays import count_of
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError
from numkv.core.headroom import require
from numkv.interop.views import as_array, is_array, on_host

INT64_MAX = 2**63 - 1
_FLOAT32 = np.finfo(np.float32)


def as_integer(arg: str, given: Any) -> int:
    if type(given) is int:
        return given
    if not isinstance(given, bool) and "bool" not in str(getattr(given, "dtype", "")):  # torch's has __index__
        try:
            return operator.index(given)
        except TypeError:
            pass
    raise DTypeError(arg, f"{arg} is {given!r}, but must be an integer")


def as_size(arg: str, given: Any, least: int = 1) -> int:
    size = as_integer(arg, given)
    if size < least:
        raise BoundsError(arg, f"{arg} is {size}, but must be at least {least}")
    if size > INT64_MAX:
        raise BoundsError(arg, f"{arg} is {size}, but must fit in 64 bits")
    return size


def as_flag(arg: str, given: Any) -> bool:
    if given is True or given is False:
        return given
    if isinstance(given, int | np.integer | np.bool_) and given in (0, 1):
        return bool(given)
    raise DTypeError(arg, f"{arg} is {given!r}, but must be True or False")


def _is_real(given: Any) -> bool:
    if isinstance(given, np.generic | np.ndarray):
        return given.ndim == 0 and is_real_dtype(given.dtype)
    return isinstance(given, numbers.Real) and not isinstance(given, bool)


def is_real_dtype(dtype: np.dtype) -> bool:
    return dtype.kind in "fiu" or dtype.name == "bfloat16"


def as_float(arg: str, given: Any, *, positive: bool = False) -> float:
    """A number that is finite, and if asked positive, also once it is rounded to float32."""
    if type(given) is not float and not _is_real(given):
        raise DTypeError(arg, f"{arg} is {given!r}, but must be a number")
    number: Any = given if isinstance(given, numbers.Rational) else float(given)  # a huge one does not convert
    if not (_SMALLEST if positive else -_LARGEST) <= number <= _LARGEST:
        raise InvalidArgumentError(arg, f"{arg} is {given}, but must be a {'positive, ' * positive}finite float32")
    return float(number)


_SMALLEST, _LARGEST = float(_FLOAT32.tiny), float(_FLOAT32.max)


def as_floats(arg: str, given: Any) -> np.ndarray:
    """A private float32 copy of a few numbers, on the host wherever they were."""
    require(arg, (64 if type(given) is range else 8) * count_of(given))
    if is_array(given):
        given = on_host(as_array(arg, given))
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(arg, f"{arg} must be numbers: {error}") from None
    if not is_real_dtype(array.dtype):
        raise DTypeError(arg, f"{arg} has dtype {array.dtype}, but must be numbers")
    with np.errstate(all="ignore"):
        return array.astype(np.float32, order="C")


def check_each(arg: str, floats: np.ndarray, allowed: np.ndarray, requirement: str) -> None:
    if not allowed.all():
        at = int(np.argmin(allowed))
        element = f"{arg}[{at}]" if floats.ndim else arg
        raise InvalidArgumentError(arg, f"{element} is {floats.flat[at]}, but must be {requirement}")
