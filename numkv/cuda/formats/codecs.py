"""Each format's codec: how a word of its items becomes float32 values, and back. Scales are the caller's business.

A row in `CODECS` is all that the kernels need of a format that has one value in an item of 8, 16 or 32 bits.
"""

from typing import Any, NamedTuple

from numkv.core.formats import BFLOAT16, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT8, INT32, UINT8, Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import f32, i32
from numkv.cuda.formats import float8

Words = tuple[int, ...]
Floats = tuple[float, ...]

FLOAT16_ONES = 0x3C003C00
_MINUS_INFINITY = f32("-inf")


class Codec(NamedTuple):
    """`unpack(word)` gives the values of a word's items, and `pack(*values)` rounds and saturates them into a word.

    A format without `pack` is only read, an item at a time. A format of bytes that are all exact in float16 may have
    `widen(word, pair)`, which makes two float16s of a word's first or second pair: attention then uses tensor cores.
    """

    unpack: Any
    pack: Any = None
    widen: Any = None


@device
def _unpack_float32(word: int) -> Floats:
    return (ptx.bits_to_float(word),)


@device
def _round_to_int8(value: float) -> int:
    """To nearest even, saturated at -127 and 127; NaN gives 0."""
    return ptx.min_i32(ptx.max_i32(ptx.round_to_i32(value), -127), 127)


@device
def _pack_int8(a: float, b: float, c: float, d: float) -> int:
    low = ptx.permute_bytes(_round_to_int8(a), _round_to_int8(b), 0x40)
    high = ptx.permute_bytes(_round_to_int8(c), _round_to_int8(d), 0x40)
    return ptx.permute_bytes(low, high, 0x5410)


@device
def _int8_at(biased: int, byte: int) -> float:
    # A byte placed under the exponent of 2**23 is that float plus the byte: full rate, where `cvt` runs at a quarter.
    return ptx.bits_to_float(ptx.permute_bytes(biased, 0x4B000000, i32(0x7440 + byte))) - f32(2**23 + 128)


@device
def _unpack_int8(word: int) -> Floats:
    biased = word ^ 0x80808080
    return _int8_at(biased, 0), _int8_at(biased, 1), _int8_at(biased, 2), _int8_at(biased, 3)


@device
def _widen_int8(word: int, pair: int) -> int:
    """A byte under the exponent of 1024 is that number plus the byte, which flipping its sign bit raised by 128."""
    raised = ptx.permute_bytes(word ^ 0x80808080, 0x64, 0x4342 if pair else 0x4140)
    return ptx.fma_f16x2(raised, FLOAT16_ONES, 0xE480E480)


@device
def _unpack_uint8(word: int) -> Floats:
    return _unpack_int8(word ^ 0x80808080)


@device
def _unpack_int32(word: int) -> Floats:
    return (f32(i32(word)),)


@device
def _unpack_bool(word: int) -> Floats:
    """As an additive mask."""
    return (f32(0) if word else _MINUS_INFINITY,)


def _float8(stored: Format, widen: Any, pack_pair: Any) -> Codec:
    return Codec(float8.unpacker(widen), float8.packer(stored, pack_pair), widen)


# Kernels test for the formats in this order.
CODECS = {
    FLOAT16: Codec(ptx.unpack_f16, ptx.pack_f16),
    BFLOAT16: Codec(ptx.unpack_bf16, ptx.pack_bf16),
    FLOAT32: Codec(_unpack_float32, ptx.float_to_bits),
    INT8: Codec(_unpack_int8, _pack_int8, _widen_int8),
    FLOAT8_E4M3: _float8(FLOAT8_E4M3, float8.widen_e4m3, ptx.pack_e4m3),
    FLOAT8_E5M2: _float8(FLOAT8_E5M2, float8.widen_e5m2, ptx.pack_e5m2),
    BOOL: Codec(_unpack_bool),
    UINT8: Codec(_unpack_uint8),
    INT32: Codec(_unpack_int32),
}
WRITABLE = [stored for stored, codec in CODECS.items() if codec.pack]
