"""A thread's run into and out of int4. A run is a group, so it is rotated and measured in registers alone."""

from typing import Any

from numkv.core.formats import GROUP, ROTATION_SIGNS
from numkv.core.operands import CHUNK
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import f32, i32, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.codecs import Floats, Words
from numkv.cuda.formats.division import divide_each, largest_magnitude
from numkv.cuda.formats.rows import VECTOR_BYTES, channel_offset
from numkv.cuda.formats.runs import Run

_TOP_CODE, _STATIC_ZERO_CODE = 15, 8
_GROUP_BITS = GROUP.bit_length() - 1
_NORMALISER = f32(GROUP**-0.5)
# From 2**23 on, a float32 is an integer n in its low bits. The square of those bits, 2**13 + n, holds n * n below n.
_ROUNDER, _SQUARE_BITS = f32(2**23 + 2**13), 14


@device
def _sign(channel: int) -> float:
    return f32(-1) if u32(ROTATION_SIGNS) >> channel & 1 else f32(1)


@device
def _hadamard(values: Tile) -> None:
    """Times Sylvester's matrix, not normalised."""
    for step in unroll(_GROUP_BITS):
        for j in unroll(GROUP):
            if not j >> step & 1:
                a, b = values[j], values[j | 1 << step]
                values[j], values[j | 1 << step] = a + b, a - b


@device
def _extremes(values: Tile) -> Floats:
    """If both signs occur, they are the largest bits as unsigned and as signed. sm_90 compares three at a time."""
    lowest, highest = u32(0), i32(-1)
    for j in unroll(GROUP):
        bits = ptx.float_to_bits(values[j])
        lowest, highest = max(lowest, bits), max(highest, i32(bits))
    low, high = ptx.bits_to_float(lowest), ptx.bits_to_float(highest)
    if (i32(lowest) >= 0) | (highest < 0):
        low = high = values[0]
        for j in unroll(1, GROUP):
            low, high = ptx.fmin(low, values[j]), ptx.fmax(high, values[j])
    return low, high


def _summer(in_turn: int) -> Any:
    """The sums of t, q, q * t and q * q, for q the integer nearest to t: so many in turn, and then in pairs."""
    parts = GROUP // in_turn

    @device
    def sums(t: Tile) -> Floats:
        sum_t, sum_qt, squares = tile(parts, f32(-0.0)), tile(parts, f32(0)), u32(0)
        for j in unroll(GROUP):
            part, rounded = j // in_turn, t[j] + _ROUNDER
            sum_t[part], sum_qt[part] = sum_t[part] + t[j], ptx.fma(rounded - _ROUNDER, t[j], sum_qt[part])
            squares = u32(squares + ptx.float_to_bits(rounded) * ptx.float_to_bits(rounded))
        for step in unroll(_GROUP_BITS):
            for part in unroll(0, parts - (1 << step), 2 << step):
                sum_t[part] += sum_t[part + (1 << step)]
                sum_qt[part] += sum_qt[part + (1 << step)]
        return sum_t[0], f32(i32(squares >> _SQUARE_BITS & 511)), sum_qt[0], f32(i32(squares & 2**_SQUARE_BITS - 1))

    return sums


# The order of the sums can round a step the other way, so it is part of what a write stores.
_sums_of_vectors, _sums_of_items = _summer(8), _summer(1)


@device
def _fit(values: Tile, in_vectors: int) -> int:
    """A group's step and zero, as stored: its range in equal steps, and then the least-squares line through those."""
    # Rotation spreads a NaN or an infinity over its whole group, so `unit` is not finite and the step is NaN.
    low, high = _extremes(values)
    unit, t = ptx.divide(high - low, f32(_TOP_CODE)), tile(GROUP, f32(0))
    for j in unroll(GROUP):
        t[j] = values[j] - low
    divide_each(t, unit if unit != f32(0) else f32(1), unit)
    sum_t, sum_q, sum_qt, sum_qq = _sums_of_vectors(t) if in_vectors else _sums_of_items(t)
    spread = f32(GROUP) * sum_qq - sum_q * sum_q
    slope = ptx.divide(f32(GROUP) * sum_qt - sum_q * sum_t, spread) if spread != f32(0) else f32(0)
    step = ptx.unpack_bf16(ptx.pack_bf16(slope * unit, f32(0)))[0]
    return ptx.pack_bf16(step, low + unit * (sum_t * f32(1 / GROUP)) - step * (sum_q * f32(1 / GROUP)))


@device
def _low_channel(word: int, byte: int) -> int:
    """Of a group's four words. The byte's high code is that of the channel 8 further on."""
    return (word >> 1) * CHUNK + (word & 1) * 4 + byte


@device
def _packed(codes: Tile) -> Words:
    words = tile(4, u32(0))
    for word in unroll(4):
        for i in unroll(4):
            channel = _low_channel(word, 3 - i)
            words[word] = ptx.push_nibbles(codes[channel], codes[channel + 8], words[word])
    return words[()]


@device
def _chunk_address(run: Run, chunk: int) -> int:
    return run.row + channel_offset(run.rows, (run.channel >> 4) + chunk)


@device
def store_int4(run: Run, widest: int, in_vectors: int, parameters: int, scale: float, values: Tile) -> None:
    """`parameters` is the address of the group's step and zero, or 0 under a static `scale`. A NaN's code means 0."""
    if run.channel >= run.stop:
        return
    codes = tile(GROUP, i32(0))
    if parameters:
        for j in unroll(GROUP):
            values[j] = ptx.multiply(values[j], _sign(j) * _NORMALISER)
        _hadamard(values)
        fitted = _fit(values, in_vectors)
        ptx.store32(parameters, fitted)
        step, zero = ptx.unpack_bf16(fitted)
        for j in unroll(GROUP):
            values[j] -= zero
        divide_each(values, step, ptx.fabs(zero))
        for j in unroll(GROUP):
            codes[j] = ptx.round_to_i32(values[j])
    else:
        divide_each(values, scale, largest_magnitude(f32(0), values))
        for j in unroll(GROUP):
            codes[j] = min(ptx.round_to_i32(values[j]), i32(_TOP_CODE)) + _STATIC_ZERO_CODE
    words = _packed(codes)
    if widest == VECTOR_BYTES:
        ptx.store128(_chunk_address(run, 0), words)
    else:
        ptx.store64(_chunk_address(run, 0), words[:2])
        ptx.store64(_chunk_address(run, 1), words[2:])


@device
def load_int4(run: Run, widest: int, parameters: int, scale: float, values: Tile) -> None:
    if run.channel >= run.stop:
        return
    if widest == VECTOR_BYTES:
        words = ptx.load128(_chunk_address(run, 0))
    else:
        words = ptx.load64(_chunk_address(run, 0)) + ptx.load64(_chunk_address(run, 1))
    for word in unroll(4):
        for byte in unroll(4):
            for high in unroll(2):
                values[_low_channel(word, byte) + 8 * high] = f32(i32(words[word] >> 8 * byte + 4 * high & _TOP_CODE))
    if parameters:
        step, zero = ptx.unpack_bf16(ptx.load32(parameters))
        for j in unroll(GROUP):
            values[j] = ptx.multiply(ptx.fma(values[j], step, zero), _NORMALISER)
        _hadamard(values)
        for j in unroll(GROUP):
            values[j] = ptx.fma(values[j], _sign(j), f32(0))  # Adding 0 leaves no negative zeros.
    else:
        for j in unroll(GROUP):
            values[j] = (values[j] - f32(_STATIC_ZERO_CODE)) * scale
