"""Formats to and from float32: one value by a run-time code, or a 128-bit vector by a compile-time codec.

A code must be the same across a warp, so that branching on it costs no divergence. Scales are the caller's business.
"""

from typing import Any, NamedTuple

import numpy as np

from numkv.core import formats
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import loop
from numkv.cuda.compiler.scalars import f32, i32, u32

Words = tuple[int, ...]
Floats = tuple[float, ...]

# A code's lowest bits are the logarithm of its item size, and the next one marks an array that must be read by bytes.
_SIZE_BITS, UNALIGNED = 0b011, 0b100
# An item of INT4 is a chunk of 16 codes, and one of INT4_GROUPS a step and a zero: neither is a value by itself.
# UINT8 and INT32 are left to the few kernels that meet them.
BOOL, INT8, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, FLOAT8_E4M3, FLOAT8_E5M2, INT4, INT4_GROUPS, UINT8, INT32 = (
    kind << 3 | log_size for kind, log_size in enumerate((0, 0, 1, 1, 2, 3, 0, 0, 3, 2, 0, 2), start=1)
)
CODES = {
    formats.BOOL.dtype: BOOL,
    formats.INT8.dtype: INT8,
    formats.FLOAT16.dtype: FLOAT16,
    formats.BFLOAT16.dtype: BFLOAT16,
    formats.FLOAT32.dtype: FLOAT32,
    formats.FLOAT64.dtype: FLOAT64,
    formats.FLOAT8_E4M3.dtype: FLOAT8_E4M3,
    formats.FLOAT8_E5M2.dtype: FLOAT8_E5M2,
    formats.UINT8.dtype: UINT8,
    formats.INT32.dtype: INT32,
    np.dtype(np.uint64): INT4,
    np.dtype(np.uint32): INT4_GROUPS,
}
ITEM_BYTES = {code: dtype.itemsize for dtype, code in CODES.items()}
_MINUS_INFINITY = f32("-inf")
_E4M3_LIMIT, _E5M2_LIMIT = f32(formats.FLOAT8_E4M3.limit), f32(formats.FLOAT8_E5M2.limit)


@device
def item_bytes(code: int) -> int:
    return i32(1 << (code & _SIZE_BITS))


@device
def is_format(code: int, wanted: int) -> bool:
    return code & ~UNALIGNED == wanted


@device
def load_bits(code: int, address: int) -> Words:
    """An item's low and high word."""
    size = item_bytes(code)
    if code & UNALIGNED:
        low = high = u32(0)
        for byte in loop(size):
            low, high = u32(low << 8 | ptx.load8(address + size - 1 - byte)), u32(high << 8 | low >> 24)
        return low, high
    if size == 2:
        return ptx.load16(address), u32(0)
    if size == 4:
        return ptx.load32(address), u32(0)
    if size == 1:
        return ptx.load8(address), u32(0)
    return ptx.load64(address)


# Before sm_90 there is no float8 instruction, and both directions are bit operations.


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


@device
def unpack_e4m3(word: int) -> Floats:
    return ptx.unpack_f16(widen_e4m3(word, 0)) + ptx.unpack_f16(widen_e4m3(word, 1))


@device
def unpack_e5m2(word: int) -> Floats:
    return ptx.unpack_f16(widen_e5m2(word, 0)) + ptx.unpack_f16(widen_e5m2(word, 1))


@device
def round_to_float8(code: int, value: float) -> int:
    """To nearest even, and saturated, infinities too. NaN stays NaN."""
    is_e4m3 = is_format(code, FLOAT8_E4M3)
    dropped_bits, least_exponent = i32(20 if is_e4m3 else 21), i32(127 - 6 << 23 if is_e4m3 else 127 - 14 << 23)
    magnitude = ptx.fmin(ptx.fabs(value), _E4M3_LIMIT if is_e4m3 else _E5M2_LIMIT)
    exponent = max(i32(ptx.float_to_bits(magnitude) & 0x7F800000), least_exponent)
    # Added to a power of two whose last place is the format's, the magnitude is rounded into the sum's low byte.
    significand = ptx.float_to_bits(magnitude + ptx.bits_to_float(exponent + (dropped_bits << 23)))
    byte = u32(significand + (u32(exponent - least_exponent) >> dropped_bits) & 0x7F) if value == value else u32(0x7F)
    return u32(byte | ptx.float_to_bits(value) >> 24 & 0x80)


@device
def decode_value(code: int, low: int, high: int) -> float:
    if is_format(code, FLOAT32):
        return ptx.bits_to_float(low)
    if is_format(code, FLOAT16):
        return ptx.unpack_f16(low)[0]
    if is_format(code, BFLOAT16):
        return ptx.unpack_bf16(low)[0]
    if is_format(code, INT8):
        return ptx.unpack_int8(low)[0]
    if is_format(code, FLOAT8_E4M3):
        return unpack_e4m3(low)[0]
    if is_format(code, FLOAT8_E5M2):
        return unpack_e5m2(low)[0]
    if is_format(code, BOOL):
        return f32(0) if low else _MINUS_INFINITY
    return ptx.narrow_f64(low, high)


@device
def load_value(code: int, address: int) -> float:
    """A boolean is read as an additive mask: 0 if it is true, and otherwise minus infinity."""
    low, high = load_bits(code, address)
    return decode_value(code, low, high)


@device
def store_value(code: int, address: int, value: float) -> None:
    """To a cache format."""
    if is_format(code, FLOAT32):
        bits = ptx.float_to_bits(value)
    elif is_format(code, FLOAT16):
        bits = ptx.pack_f16(value, value)
    elif is_format(code, BFLOAT16):
        bits = ptx.pack_bf16(value, value)
    elif is_format(code, INT8):
        bits = u32(ptx.round_to_int8(value))
    else:
        bits = round_to_float8(code, value)
    size = item_bytes(code)
    if code & UNALIGNED or size == 1:
        for byte in loop(size):
            ptx.store8(address + byte, bits >> 8 * byte)
    elif size == 2:
        ptx.store16(address, bits)
    else:
        ptx.store32(address, bits)


class Codec(NamedTuple):
    """`decode` makes a tuple of `channels` floats from the four words of a vector, and `encode` does the reverse."""

    channels: int
    decode: Any
    encode: Any


@device
def decode_float32(words: Words) -> Floats:
    a, b, c, d = words
    return ptx.bits_to_float(a), ptx.bits_to_float(b), ptx.bits_to_float(c), ptx.bits_to_float(d)


@device
def encode_float32(values: Floats) -> Words:
    a, b, c, d = values
    return ptx.float_to_bits(a), ptx.float_to_bits(b), ptx.float_to_bits(c), ptx.float_to_bits(d)


def _decoder(unpack: Any) -> Any:
    @device
    def decode(words: Words) -> Floats:
        return unpack(words[0]) + unpack(words[1]) + unpack(words[2]) + unpack(words[3])

    return decode


def _pair_encoder(pack: Any) -> Any:
    @device
    def encode(values: Floats) -> Words:
        a, b, c, d, e, f, g, h = values
        return pack(a, b), pack(c, d), pack(e, f), pack(g, h)

    return encode


def _byte_encoder(pack: Any) -> Any:
    @device
    def encode(values: Floats) -> Words:
        return pack(*values[:4]), pack(*values[4:8]), pack(*values[8:12]), pack(*values[12:])

    return encode


def _float8_packer(code: int, pack_pair: Any) -> Any:
    @device
    def pair(low: float, high: float) -> int:
        if ptx.architecture() >= 900:
            return pack_pair(low, high)
        return ptx.permute_bytes(round_to_float8(code, low), round_to_float8(code, high), 0x40)

    @device
    def pack(a: float, b: float, c: float, d: float) -> int:
        return ptx.permute_bytes(pair(a, b), pair(c, d), 0x5410)

    return pack


_pack_e4m3, _pack_e5m2 = _float8_packer(FLOAT8_E4M3, ptx.pack_e4m3), _float8_packer(FLOAT8_E5M2, ptx.pack_e5m2)
CODECS = {
    FLOAT32: Codec(4, decode_float32, encode_float32),
    FLOAT16: Codec(8, _decoder(ptx.unpack_f16), _pair_encoder(ptx.pack_f16)),
    BFLOAT16: Codec(8, _decoder(ptx.unpack_bf16), _pair_encoder(ptx.pack_bf16)),
    INT8: Codec(16, _decoder(ptx.unpack_int8), _byte_encoder(ptx.pack_int8)),
    FLOAT8_E4M3: Codec(16, _decoder(unpack_e4m3), _byte_encoder(_pack_e4m3)),
    FLOAT8_E5M2: Codec(16, _decoder(unpack_e5m2), _byte_encoder(_pack_e5m2)),
}
