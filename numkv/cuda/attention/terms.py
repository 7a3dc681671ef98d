"""Formats as tensor-core operands. A value is a sum of 16-bit *terms*, largest first, so it keeps its bits.

A term is a word that holds two values. For keys they are adjacent channels, and for values one channel of two keys.
"""

from dataclasses import dataclass, replace
from typing import Any

from numkv.core.formats import BFLOAT16, FLOAT16, FLOAT32, INT4, INT4_CHANNEL, INT8, INT8_CHANNEL, ROTATED_INT8, Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.lanes import max_of_lanes
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import f32, u32
from numkv.cuda.compiler.tiles import Tile
from numkv.cuda.formats.codecs import CODECS, FLOAT16_ONES, Words

_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632
_EXPONENT = 0x7F800000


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
    the next, and `across(words, key, channel)` those of one channel of `key` and of the next. A grouped row
    ends with the group of each of its chunks, in float16 and in reverse order.
    """

    format: Format
    half: Half
    terms: int
    precision: int
    along: Any
    across: Any


@device
def unit_and_inverse(largest: float) -> tuple[float, float]:
    """The power of two that brings values of any size well within float16's range."""
    exponent = ptx.float_to_bits(ptx.fmin(ptx.fmax(largest, f32(2.0**-126)), f32(2.0**126))) & _EXPONENT
    return ptx.bits_to_float(exponent), ptx.bits_to_float(0x7F000000 - exponent)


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


def _byte_operand(stored: Format, widen: Any) -> Operand:
    @device
    def along(words: Tile, key: int, pair: int) -> Words:
        return (widen(words[key, pair >> 1], pair & 1),)

    @device
    def across(words: Tile, key: int, channel: int) -> Words:
        word = channel >> 2
        interleaved = ptx.permute_bytes(words[key, word], words[key + 1, word], 0x7362 if channel & 2 else 0x5140)
        return (widen(interleaved, channel & 1),)

    return Operand(stored, _F16, terms=1, precision=1, along=along, across=across)


@device
def narrow_groups(groups: Tile, column: int, lane_bits: int) -> float:
    """Turn the groups `groups[:, column]` of a token, which `2**lane_bits` lanes share, to float16. Gives their unit.

    A value then rounds to 11 bits, where bfloat16 would leave it 8.
    """
    largest = f32(0)
    for i in unroll(len(groups[()])):
        step, zero = ptx.unpack_bf16(groups[i, column])
        largest = ptx.fmax(largest, ptx.fmax(ptx.fabs(step), ptx.fabs(zero)))
    unit, inverse = unit_and_inverse(max_of_lanes(largest, lane_bits))
    for i in unroll(len(groups[()])):
        step, zero = ptx.unpack_bf16(groups[i, column])
        groups[i, column] = ptx.pack_f16(step * inverse, zero * inverse)
    return unit


@device
def _widen_nibbles(word: int, high: int) -> Words:
    """A low code is added to 1024 by its place, and a high one to 64."""
    mask, base = (0x00F000F0, 0x54005400) if high else (0x000F000F, 0x64006400)
    return (ptx.fma_f16x2(ptx.and_or(word, mask, base), FLOAT16_ONES, base | 0x80008000),)


@device
def _along_nibbles(words: Tile, key: int, pair: int) -> Words:
    word = words[key, 2 * (pair >> 3) + (pair >> 1 & 1)]
    return _widen_nibbles(ptx.permute_bytes(word, 0, 0x3322 if pair & 1 else 0x1100), pair & 4)


@device
def _across_nibbles(words: Tile, key: int, channel: int) -> Words:
    """Here channels are counted word by word, so that a lane can take half a chunk: see `int4_channel`."""
    word = ptx.permute_bytes(words[key, channel >> 3], words[key + 1, channel >> 3], 0x4400 + 0x1111 * (channel & 3))
    return _widen_nibbles(word, channel & 4)


@device
def _in_groups(codes: Words, first_group: int, second_group: int) -> Words:
    steps = ptx.permute_bytes(first_group, second_group, _LOW_HALVES)
    return (ptx.fma_f16x2(codes[0], steps, ptx.permute_bytes(first_group, second_group, _HIGH_HALVES)),)


@device
def _along_int4(words: Tile, key: int, pair: int) -> Words:
    group = words[key, len(words[0]) - 1 - (pair >> 3)]
    return _in_groups(_along_nibbles(words, key, pair), group, group)


@device
def _across_int4(words: Tile, key: int, channel: int) -> Words:
    group = len(words[0]) - 1 - (channel >> 4)
    return _in_groups(_across_nibbles(words, key, channel), words[key, group], words[key + 1, group])


@device
def int4_channel(counted: int) -> int:
    """A chunk's first word holds channels 0 to 3 and 8 to 11."""
    return counted & ~12 | counted >> 1 & 4 | counted << 1 & 8


_F16 = Half(ptx.mma_f16, ptx.pack_f16, _split_f16, headroom=15)
_BF16 = Half(ptx.mma_bf16, ptx.pack_bf16, _split_bf16, headroom=8)

# The formats that the fast kernels serve. The 11 bits of one float16 term are plenty for a quantised cache's result.
OPERANDS = {
    operand.format: operand
    for operand in (
        Operand(FLOAT32, _BF16, terms=3, precision=3, along=_along_floats, across=_across_floats),
        Operand(FLOAT16, _F16, terms=1, precision=2, along=_along_halves, across=_across_halves),
        Operand(BFLOAT16, _BF16, terms=1, precision=3, along=_along_halves, across=_across_halves),
        *(_byte_operand(stored, codec.widen) for stored, codec in CODECS.items() if codec.widen),
        Operand(INT4, _F16, terms=1, precision=1, along=_along_int4, across=_across_int4),
    )
}
# Those of rounded blocks. Their terms are bare codes, since no step and zero belongs to just one group of one token.
_NIBBLES = replace(OPERANDS[INT4], format=replace(INT4, grouped=False), along=_along_nibbles, across=_across_nibbles)
ROUNDED_OPERANDS = {
    INT8_CHANNEL: replace(OPERANDS[INT8], format=INT8_CHANNEL),
    INT4_CHANNEL: replace(_NIBBLES, format=INT4_CHANNEL),
    ROTATED_INT8: replace(OPERANDS[INT8], format=ROTATED_INT8),
    INT4: _NIBBLES,
}
