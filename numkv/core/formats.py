"""The formats that values are stored in."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from numkv.core.errors import DTypeError


@dataclass(frozen=True, eq=False)
class Format:
    """A quantised format stores `x / scale`, saturated at ±`limit`; the others have no limit."""

    name: str
    dtype: np.dtype
    limit: float = 0.0

    @property
    def quantised(self) -> bool:
        return self.limit > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)  # formats are compared by identity


FLOAT32 = Format("float32", np.dtype(np.float32))
FLOAT16 = Format("float16", np.dtype(np.float16))
BFLOAT16 = Format("bfloat16", np.dtype(ml_dtypes.bfloat16))
FLOAT8_E4M3 = Format("float8_e4m3fn", np.dtype(ml_dtypes.float8_e4m3fn), limit=448.0)
FLOAT8_E5M2 = Format("float8_e5m2", np.dtype(ml_dtypes.float8_e5m2), limit=57344.0)
INT8 = Format("int8", np.dtype(np.int8), limit=127.0)
INT4 = Format("int4", np.dtype(ml_dtypes.int4), limit=7.0)  # and down to -8; packed as `numkv.core.operands.Plane` says
FLOAT64 = Format("float64", np.dtype(np.float64))
BOOL = Format("bool", np.dtype(np.bool_))
INT32 = Format("int32", np.dtype(np.int32))
UINT8 = Format("uint8", np.dtype(np.uint8), limit=127.0)  # int8 plus 128; `transform` writes it and `attend` reads it

GROUP = 32  # the channels of an int4 row that share a step and a zero, and are rotated together
ROTATION_SIGNS = 0x9E3779B9  # bit c negates channel c of a group; without it some rows rotate to a single spike


def _by_dtype(*formats: Format) -> dict[np.dtype, Format]:
    return {each.dtype: each for each in formats}


BARE_FORMATS = _by_dtype(FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2)  # mean something without a scale
WRAPPED_FORMATS = BARE_FORMATS | _by_dtype(INT8)
CACHE_FORMATS = WRAPPED_FORMATS | _by_dtype(INT4)
FLOAT_FORMATS = _by_dtype(FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
TOKEN_FORMATS = FLOAT_FORMATS | BARE_FORMATS
MASK_FORMATS = FLOAT_FORMATS | _by_dtype(BOOL)
ALL_FORMATS = CACHE_FORMATS | MASK_FORMATS | _by_dtype(INT32, UINT8)


def _named(name: str) -> Format:
    return ALL_FORMATS[np.dtype(name)]


def _names(allowed: dict[np.dtype, Format]) -> str:
    *most, last = (each.name for each in allowed.values())
    return f"{', '.join(most)} or {last}"


def format_of(arg: str, dtype: np.dtype, allowed: dict[np.dtype, Format]) -> Format:
    """The format of the array given as `arg`, which must be an allowed one."""
    found = allowed.get(dtype)
    if found is None:
        raise DTypeError(arg, f"{arg} has dtype {dtype}, but must be {_names(allowed)}")
    return found


def result_dtype(given: Format) -> np.dtype:
    """Kernels compute in float32, so a float64 result would promise digits that it does not have."""
    return FLOAT32.dtype if given is FLOAT64 else given.dtype


def parse_cache_formats(dtype: Any) -> tuple[Format, Format]:
    """The formats of keys and of values, from a name, a NumPy dtype, or a pair of those."""
    pair = tuple(dtype) if isinstance(dtype, tuple | list) and len(dtype) == 2 else (dtype, dtype)
    try:
        return CACHE_FORMATS[np.dtype(pair[0])], CACHE_FORMATS[np.dtype(pair[1])]
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise DTypeError("dtype", f"dtype is {dtype!r}, but must be {_names(CACHE_FORMATS)}, or a pair") from None
