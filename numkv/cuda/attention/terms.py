"""Formats as tensor-core operands. A value is a sum of 16-bit *terms*, largest first, so it keeps its bits.

A term is a word that holds two values. For keys they are adjacent channels, and for values one channel of two keys.
"""

from dataclasses import dataclass
from typing import Any

from numkv import formats
from numkv.cuda import ptx
from numkv.cuda.attention.job import Tile
from numkv.cuda.codecs import Words
from numkv.cuda.jit import device, u32

_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632


@dataclass(frozen=True)
class Half:
    """A 16-bit float. `split` gives four terms of two floats. Weights are raised by `2**headroom`, lest they vanish."""

    mma: Any
    pack: Any
    split: Any
    headroom: int


@dataclass(frozen=True)
class Operand:
    """A stored value has `terms` terms, and the float32 that it is multiplied by is cut to `precision` terms.

    In a tile of words with a row for each key, `along(words, key, pair)` gives the terms of channel `2 * pair` and
    the next, and `across(words, key, channel)` those of one channel of `key` and of the next.
    """

    name: str
    itemsize: int
    half: Half
    terms: int
    precision: int
    along: Any
    across: Any


@device
def _split_f16(a: float, b: float) -> Words:
    high = ptx.pack_f16(a, b)
    high_a, high_b = ptx.unpack_f16(high)
    return high, ptx.pack_f16(a - high_a, b - high_b), u32(0), u32(0)


@device
def _truncate(a: float, b: float) -> int:
    return ptx.permute_bytes(ptx.float_to_bits(a), ptx.float_to_bits(b), _HIGH_HALVES)


@device
def _rest(value: float) -> float:
    return value - ptx.bits_to_float(ptx.float_to_bits(value) & 0xFFFF0000)


@device
def _split_bf16(a: float, b: float) -> Words:
    """Three times 8 bits hold a float32 exactly."""
    rest_a, rest_b = _rest(a), _rest(b)
    return _truncate(a, b), _truncate(rest_a, rest_b), _truncate(_rest(rest_a), _rest(rest_b)), u32(0)


@device
def _along_halves(words: Tile, key: int, pair: int) -> Words:
    return (words[key, pair],)


@device
def _across_halves(words: Tile, key: int, channel: int) -> Words:
    selector = _HIGH_HALVES if channel & 1 else _LOW_HALVES
    return (ptx.permute_bytes(words[key, channel >> 1], words[key + 1, channel >> 1], selector),)


@device
def _along_floats(words: Tile, key: int, pair: int) -> Words:
    return _split_bf16(ptx.bits_to_float(words[key, 2 * pair]), ptx.bits_to_float(words[key, 2 * pair + 1]))


@device
def _across_floats(words: Tile, key: int, channel: int) -> Words:
    return _split_bf16(ptx.bits_to_float(words[key, channel]), ptx.bits_to_float(words[key + 1, channel]))


@device
def _widen_int8(word: int) -> Words:
    """Bytes 0 and 2 as bfloat16, which takes any scale: (128 + the low seven bits) - (128 + the sign bit's 128)."""
    low_bits, sign_bit = ptx.and_or(word, 0x007F007F, 0x43004300), ptx.and_or(word, 0x00800080, 0xC300C300)
    return (ptx.fma_bf16x2(low_bits, 0x3F803F80, sign_bit),)


@device
def _along_int8(words: Tile, key: int, pair: int) -> Words:
    return _widen_int8(ptx.permute_bytes(words[key, pair >> 1], 0, 0x0302 if pair & 1 else 0x0100))


@device
def _across_int8(words: Tile, key: int, channel: int) -> Words:
    selector = 0x0400 + 0x0101 * (channel & 3)
    return _widen_int8(ptx.permute_bytes(words[key, channel >> 2], words[key + 1, channel >> 2], selector))


_F16 = Half(ptx.mma_f16, ptx.pack_f16, _split_f16, headroom=15)
_BF16 = Half(ptx.mma_bf16, ptx.pack_bf16, _split_bf16, headroom=8)

# Two terms of bfloat16 hold 16 bits: too few for a float32 result, and plenty for a quantised cache's.
OPERANDS = {
    formats.FLOAT32: Operand("float32", 4, _BF16, 3, 3, _along_floats, _across_floats),
    formats.FLOAT16: Operand("float16", 2, _F16, 1, 2, _along_halves, _across_halves),
    formats.BFLOAT16: Operand("bfloat16", 2, _BF16, 1, 3, _along_halves, _across_halves),
    formats.INT8: Operand("int8", 1, _BF16, 1, 2, _along_int8, _across_int8),
}
