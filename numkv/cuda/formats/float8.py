"""float8 to and from wider floats. Before sm_90 no instruction does that, and both directions are bit operations."""

from typing import Any

import ml_dtypes

from numkv.core.formats import Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import f32, i32, u32


@device
def widen_e5m2(word: int, pair: int) -> int:
    """The first or second pair of a word's bytes, as float16s. Each byte is the high half of one."""
    return ptx.permute_bytes(word, 0, 0x3424 if pair else 0x1404)


@device
def widen_e4m3(word: int, pair: int) -> int:
    if ptx.architecture() >= 900:
        return ptx.e4m3_to_f16(word >> 16 * pair)
    # Moved into float16's fields, a number is 256 times too small, subnormal or not. Only NaN's bits carry.
    high_bytes = widen_e5m2(word, pair)
    magnitudes = high_bytes >> 1 & 0x3F803F80
    small = ptx.and_or(high_bytes, 0x80008000, ptx.and_or(magnitudes + 0x00800080, 0x40004000, magnitudes))
    return ptx.fma_f16x2(small, 0x5C005C00, 0x80008000)  # Times 256, plus -0.


def unpacker(widen: Any) -> Any:
    @device
    def unpack(word: int) -> tuple[float, ...]:
        return ptx.unpack_f16(widen(word, 0)) + ptx.unpack_f16(widen(word, 1))

    return unpack


def packer(stored: Format, pack_pair: Any) -> Any:
    """To nearest even, and saturated, infinities too. NaN stays NaN. `pack_pair` is sm_90's instruction."""
    fields = ml_dtypes.finfo(stored.dtype)
    limit, dropped_bits, least_exponent = f32(stored.limit), i32(23 - fields.nmant), i32(127 + fields.minexp << 23)

    @device
    def rounded(value: float) -> int:
        magnitude = ptx.fmin(ptx.fabs(value), limit)
        exponent = max(i32(ptx.float_to_bits(magnitude) & 0x7F800000), least_exponent)
        # Added to a power of two whose last place is the format's, the magnitude is rounded into the sum's low byte.
        significand = ptx.float_to_bits(magnitude + ptx.bits_to_float(exponent + (dropped_bits << 23)))
        byte = u32(significand + (u32(exponent - least_exponent) >> dropped_bits) & 0x7F)
        return u32((byte if value == value else u32(0x7F)) | ptx.float_to_bits(value) >> 24 & 0x80)

    @device
    def pair(low: float, high: float) -> int:
        if ptx.architecture() >= 900:
            return pack_pair(low, high)
        return ptx.permute_bytes(rounded(low), rounded(high), 0x40)

    @device
    def pack(a: float, b: float, c: float, d: float) -> int:
        return ptx.permute_bytes(pair(a, b), pair(c, d), 0x5410)

    return pack
