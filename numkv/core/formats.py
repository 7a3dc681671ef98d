"""The description of each format that values are stored in. Everything else asks it.

A new cache format that scales by token needs a line in `CACHE_FORMATS`, a codec on each back end, and its rounding
in `numkv.reference`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from numkv.core.errors import DTypeError

GROUP = 32  # the channels of a grouped row that share a step and a zero, and are rotated together
TILE = 32  # the tokens that share a step and a zero for each channel; fewer at the end of a block
ROTATION_SIGNS = 0x9E3779B9  # bit c negates channel c of a group; without it some rows rotate to a single spike


@dataclass(frozen=True, eq=False)
class Format:
    """`bits` hold one value, of `dtype`. A quantised format stores `x / scale`, saturated at ±`limit`.

    Its scale is static, or is measured for each token and head. A `grouped` format instead rotates each `GROUP`
    channels and fits them a step and a zero; it packs its values as `numkv.core.operands.Plane` says. A `rotated` one
    rotates them too, and then takes one scale. A format that names its `values` is scaled *by channel*: it fits a step
    and a zero to each channel of a `TILE` of keys.
    """

    name: str
    dtype: np.dtype
    bits: int
    limit: float = 0.0
    grouped: bool = False
    rotated: bool = False
    values: "Format | None" = None

    @property
    def by_channel(self) -> bool:
        return self.values is not None

    @property
    def quantised(self) -> bool:
        return self.limit > 0

    @property
    def needs_scale(self) -> bool:
        """Integer codes mean nothing without one. A float8 array that has none is taken at a scale of 1."""
        return self.quantised and "int" in self.dtype.name

    @property
    def item(self) -> np.dtype:
        """The dtype of the arrays that store it."""
        return np.dtype(np.uint64 if self.grouped else np.uint32 if self.by_channel else self.dtype)

    @property
    def item_channels(self) -> int:
        return 8 * self.item.itemsize // self.bits

    def row_items(self, dim: int) -> int:
        """The items that store `dim` channels, with any padding."""
        is_padded = self.grouped or self.rotated or self.by_channel
        return (-(-dim // GROUP) * GROUP if is_padded else dim) // self.item_channels

    @property
    def label(self) -> Any:
        """What users see as a cache's `dtype`. It compares equal to the name."""
        return self.dtype if self.dtype.name == self.name else self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)  # formats are compared by identity


FLOAT32 = Format("float32", np.dtype(np.float32), 32)
FLOAT16 = Format("float16", np.dtype(np.float16), 16)
BFLOAT16 = Format("bfloat16", np.dtype(ml_dtypes.bfloat16), 16)
FLOAT8_E4M3 = Format("float8_e4m3fn", np.dtype(ml_dtypes.float8_e4m3fn), 8, limit=448.0)
FLOAT8_E5M2 = Format("float8_e5m2", np.dtype(ml_dtypes.float8_e5m2), 8, limit=57344.0)
INT8 = Format("int8", np.dtype(np.int8), 8, limit=127.0)
INT4 = Format("int4", np.dtype(ml_dtypes.int4), 4, limit=7.0, grouped=True)  # and down to -8

CACHE_FORMATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, INT8, INT4)}

# Only a cache that knows when a tile is complete can have these.
ROTATED_INT8 = Format("rotated_int8", INT8.dtype, 8, limit=127.0, rotated=True)
INT8_CHANNEL = Format("int8_channel", INT8.dtype, 8, limit=127.0, values=ROTATED_INT8)
INT4_CHANNEL = Format("int4_channel", INT4.dtype, 4, limit=7.0, values=INT4)
CHANNEL_FORMATS = {each.name: each for each in (INT8_CHANNEL, INT4_CHANNEL)}

# Those of other arrays.
FLOAT64 = Format("float64", np.dtype(np.float64), 64)
BOOL = Format("bool", np.dtype(np.bool_), 8)
INT32 = Format("int32", np.dtype(np.int32), 32)
UINT8 = Format("uint8", np.dtype(np.uint8), 8, limit=127.0)  # int8 plus 128; `transform` writes it and `attend` reads


def _by_dtype(formats: Iterable[Format]) -> dict[np.dtype, Format]:
    return {each.dtype: each for each in formats}


# What a caller's array may be. Its dtype tells its format only if the format has that dtype's name.
WRAPPED_FORMATS = _by_dtype(each for each in CACHE_FORMATS.values() if each.item.name == each.name)
BARE_FORMATS = _by_dtype(each for each in WRAPPED_FORMATS.values() if not each.needs_scale)
FLOAT_FORMATS = _by_dtype([FLOAT32, FLOAT16, BFLOAT16, FLOAT64])
TOKEN_FORMATS = FLOAT_FORMATS | BARE_FORMATS
MASK_FORMATS = FLOAT_FORMATS | _by_dtype([BOOL])
ARRAY_FORMATS = WRAPPED_FORMATS | MASK_FORMATS | _by_dtype([INT32, UINT8])


def _named(name: str) -> Format:
    stored = CACHE_FORMATS | CHANNEL_FORMATS | {ROTATED_INT8.name: ROTATED_INT8}
    return stored.get(name) or ARRAY_FORMATS[np.dtype(name)]


def _names(allowed: Mapping[Any, Format]) -> str:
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


def _cache_format(given: Any) -> Format:
    return CACHE_FORMATS[given if type(given) is str and given in CACHE_FORMATS else str(np.dtype(given))]


def parse_cache_formats(dtype: Any, *, by_channel: bool = False) -> tuple[Format, Format]:
    """The formats of keys and of values, from a name, a NumPy dtype, or a pair of those.

    If the cache can be scaled `by_channel`, such a format is given as that of both.
    """
    is_pair = isinstance(dtype, tuple | list) and len(dtype) == 2
    pair = tuple(dtype) if is_pair else (dtype, dtype)
    if any(isinstance(each, str) and each in CHANNEL_FORMATS for each in pair):
        if not by_channel:
            reason = "only KVCache and NumKVCache know when a tile of tokens is complete: use one of those"
            raise DTypeError("dtype", f"dtype is {dtype!r}, but {reason}")
        if is_pair:
            raise DTypeError("dtype", f"dtype is {dtype!r}, but a format scaled by channel names keys and values alone")
        return CHANNEL_FORMATS[dtype], CHANNEL_FORMATS[dtype]
    try:
        return _cache_format(pair[0]), _cache_format(pair[1])
    except (KeyError, TypeError, ValueError, SyntaxError):
        names = _names(CACHE_FORMATS | CHANNEL_FORMATS if by_channel else CACHE_FORMATS)
        raise DTypeError("dtype", f"dtype is {dtype!r}, but must be {names}, or a pair") from None
