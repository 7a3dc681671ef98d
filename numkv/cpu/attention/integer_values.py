"""Weighing int8 and int4 values in integers, with a channel in each lane. Their rows are interleaved in registers.

A row's weights for a tile, each times its value's step, are rounded to 15 bits below the largest. The sums are then
exact, and fit 32 bits. Rounding moves the result by about 1e-4 of the largest weighted value, and at worst by 4e-3.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO, load_scales
from numkv.cpu.attention.factors import CHANNELS, LARGEST_FACTOR, add_products, depth_of, dot_for, store_factors
from numkv.cpu.attention.job import DECODE_KEYS, SCORE_PITCH, Run, Side, Sweep
from numkv.cpu.attention.lookahead import advance
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import I8, I64, Floats, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import Codec, CodecType, prefetch_chunks, steps_of, zeros_of
from numkv.cpu.formats.minifloats import bits_of, floats_of
from numkv.cpu.formats.rows import fill
from numkv.cpu.simd.dots import ROUNDER, Dot, from_sums
from numkv.cpu.simd.gathers import lane_addresses
from numkv.cpu.simd.lanewise import fma, maximum
from numkv.cpu.simd.tiles import (
    Tile,
    TileType,
    constant,
    emitter,
    joined,
    load_as,
    load_tile,
    max_lanes,
    opaque,
    retyped,
    shuffle,
    split,
    store,
    store_tile,
    sum_lanes,
    zeros,
)

# The weights of a group and a row are `SCORE_PITCH` factors. After the keys' come two floats, at these places.
WEIGHT_FLOATS = SCORE_PITCH // 2
_UNIT, _OFFSET = DECODE_KEYS // 2, DECODE_KEYS // 2 + 1
_MIDDLE_CODE = np.float32(8)  # rounding a weight errs by a value's distance from this code, which is least
_LEAST_PEAK = np.float32(2.0**-112)  # dividing by less would overflow
_CHUNKS, _VECTORS = CHANNELS // CHUNK, CHANNELS // LANES
_LANES_AT_ONCE = 4  # of factors
_CHUNKS_AT_ONCE = _LANES_AT_ONCE * _CHUNKS  # for each key in a lane


def _sums_bytes(codec: CodecType) -> bool:
    """In int16, int4's high codes are weighed as whole bytes, whose sums just fit. The low ones come off later."""
    return (codec.conversions.code_bits, dot_for(codec).bits) == (4, 16)


def _summed_order(codec: CodecType) -> list[int]:
    """The channel in each lane of the sums. It is the cheapest to interleave: shuffles then stay within 128 bits."""
    if codec.conversions.code_bits == 4:
        return sorted(range(CHANNELS), key=lambda channel: channel // 8 % 2)
    return sorted(range(CHANNELS), key=lambda channel: channel // 4 % 2 if dot_for(codec).depth == 2 else 0)


@intrinsic
def _in_order(typing: Any, codec: CodecType, sums: TileType) -> Any:
    """From the sums of `_add_keys`, those of each channel's codes."""

    def emit(builder: Any, _: Any, vectors: Any) -> Any:
        if _sums_bytes(codec):
            low, both = (bits_of(builder, each) for each in vectors)
            vectors = vectors[0], floats_of(builder, builder.ashr(builder.sub(both, low), constant(both, 4)))
        channels = joined(builder, vectors)
        return split(builder, shuffle(builder, channels, channels, [*map(_summed_order(codec).index, range(CHANNELS))]))

    return sums(codec, sums), emitter(emit)


@inlined
def _wide(floats: Floats) -> Tile:
    """`CHANNELS` of them: a tile's weights go on, as zeros, to a multiple of that."""
    return load_tile(zeros(1, _VECTORS), floats, 0)


@inlined
def _count_groups(values: Side) -> int:
    """int8 has one, as have rows that share a step."""
    return values.rows.dim // GROUP if values.scaling.groups.channel_stride else 1


@inlined
def _load_groups(values: Side, tile: Sweep, head: int, widest: Floats) -> None:
    """Leave each key's widest step, and after that for each group the keys' steps and their middle codes' values."""
    count = tile.stop - tile.start
    groups = _count_groups(values)
    load_scales(values, values.scaling.groups, tile.table, 0, groups, head, tile.start, tile.stop, widest + SCORE_PITCH)
    for group in range(groups):
        fill(widest + ((1 + 2 * group) * SCORE_PITCH + count), -count % CHANNELS, ZERO)
    for key in range(0, count, CHANNELS):
        largest = zeros(1, _VECTORS)
        for group in range(groups):
            steps = widest + ((1 + 2 * group) * SCORE_PITCH + key)
            step, zero = steps_of(_wide(steps)), zeros_of(_wide(steps))
            store(steps, step)
            store(steps + SCORE_PITCH, fma(step, _MIDDLE_CODE, zero))
            largest = maximum(abs(step), largest)
        store(widest + key, largest)


@inlined
def _round_row(
    codec: Codec, values: Side, weights: Floats, count: int, widest: Floats, factors: Floats, group_pitch: int
) -> None:
    blank, grouped = zeros(1, _VECTORS), values.scaling.groups.address != 0
    peaks = blank + _LEAST_PEAK
    for key in range(0, count, CHANNELS):
        peaks = maximum(abs(_wide(weights + key)) * _wide(widest + key), peaks)
    peak = max_lanes(peaks)
    factor, unit = np.float32(LARGEST_FACTOR) / peak, peak / np.float32(LARGEST_FACTOR)
    for group in range(_count_groups(values)):
        steps, offsets, totals = widest + (1 + 2 * group) * SCORE_PITCH, blank, blank
        for key in range(0, count, CHANNELS):
            weight = _wide(weights + key)
            rounded = fma(weight * factor, _wide(steps + key), ROUNDER)
            store_factors(depth_of(codec), address_of(factors) + 4 * key // depth_of(codec), DECODE_KEYS, rounded)
            offsets = fma(weight, _wide(steps + (SCORE_PITCH + key)), offsets)  # NaN if a weight or a step is
            totals += rounded - ROUNDER
        factors[_UNIT], factors[_OFFSET] = (
            unit,
            sum_lanes(offsets - totals * (unit * _MIDDLE_CODE if grouped else ZERO)),
        )
        factors = factors + group_pitch


@helper
def round_weights(codec: Codec, values: Side, tile: Sweep) -> None:
    """Turn `tile.scores` into factors, `[group, row, key]`, and point the tile at those."""
    count, group_pitch = tile.stop - tile.start, tile.heads * tile.rows * WEIGHT_FLOATS
    factors, spare = tile.factors, tile.spare
    if not values.scaling.groups.address:  # int8 has a step of 1
        fill(spare, 2 * SCORE_PITCH, ONE)
        fill(spare + 2 * SCORE_PITCH, SCORE_PITCH, ZERO)
    for head in range(tile.heads):
        if values.scaling.groups.address:
            _load_groups(values, tile, tile.first_head + head, spare)
        for row in range(head * tile.rows, (head + 1) * tile.rows):
            _round_row(
                codec, values, tile.scores + row * SCORE_PITCH, count, spare, factors + row * WEIGHT_FLOATS, group_pitch
            )
    tile.scores = factors


@helper
def restore_sums(codec: Codec, values: Side, tile: Sweep) -> None:
    """Turn the integer sums at `tile.vectors` into float32."""
    dim, rows = values.rows.dim, tile.heads * tile.rows
    group_pitch = rows * WEIGHT_FLOATS if values.scaling.groups.channel_stride else 0
    for row in range(rows):
        first, sums = tile.scores + row * WEIGHT_FLOATS, tile.vectors + row * dim
        for channel in range(0, dim, CHANNELS):
            factors = first + channel // GROUP * group_pitch
            codes = from_sums(_in_order(codec, _wide(sums + channel)))
            store(sums + channel, fma(codes, factors[_UNIT], factors[_OFFSET]))


def _interleaved_bytes(builder: Any, dot: Dot, chunks: list[Any]) -> Any:
    """Each of the chunks' bytes, widened, and beside the same byte of the others."""
    width = chunks[0].type.count
    if (LANES, dot.depth) != (8, 2):
        rows = joined(builder, chunks)
        both = shuffle(builder, rows, rows, [key * width + byte for byte in range(width) for key in range(dot.depth)])
        return builder.zext(both, retyped(both, dot.integers.element))
    # With a copy of both chunks in each 128 bits, one cheap shuffle does it.
    first, second = (opaque(builder, joined(builder, [each] * 4)) for each in chunks)
    rows = opaque(builder, shuffle(builder, first, second, [at + at // 8 % 2 * 32 for at in range(32)]))
    lanes = [lane for byte in range(8) for key in (0, 8) for lane in (byte // 4 * 16 + key + byte, 32)]
    return opaque(builder, builder.bitcast(shuffle(builder, rows, rows.type(None), lanes), dot.integers))


def _interleaved(builder: Any, codec: CodecType, chunks: list[Any]) -> list[Any]:
    """The vectors of some keys' chunks, in which each lane has one channel of every key."""
    dot, depth = dot_for(codec), len(chunks)
    if codec.conversions.code_bits == 4:
        both = _interleaved_bytes(builder, dot, chunks)
        low, high = builder.and_(both, constant(both, 15)), builder.lshr(both, constant(both, 4))
        return split(builder, joined(builder, (low, both if _sums_bytes(codec) else high)), depth * LANES)
    rows = [opaque(builder, builder.sext(each, retyped(each, dot.integers.element))) for each in chunks]
    halves = joined(builder, rows[: depth // 2]), joined(builder, rows[depth // 2 :])
    lanes = [key * CHANNELS + channel for channel in _summed_order(codec) for key in range(depth)]
    return [shuffle(builder, *halves, lanes[at : at + depth * LANES]) for at in range(0, len(lanes), depth * LANES)]


@intrinsic(prefer_literal=True)
def _add_keys(
    typing: Any, codec: CodecType, sums: TileType, factors: Any, address: Any, stride: Any, last: Any, count: Any
) -> Any:
    """sums[r] + the chunks up to number `last` times `count` (a constant) lanes of row r of `factors`."""
    dot = dot_for(codec)

    def emit(builder: Any, _: Any, totals: Any, factors: Any, address: Any, stride: Any, last: Any, __: Any) -> Any:
        kind = ir.VectorType(I8, _CHUNKS * codec.conversions.elements)
        addresses = lane_addresses(builder, address, stride, last, count.literal_value * dot.depth)

        def chunk(key: int) -> Any:
            is_there = builder.icmp_signed(">=", last, I64(key)) if key % dot.depth else ir.IntType(1)(True)
            return builder.select(is_there, load_as(builder, kind, addresses[key]), kind(None))

        def codes() -> Iterator[Any]:
            for first in range(0, len(addresses), dot.depth):
                yield _interleaved(builder, codec, [chunk(first + key) for key in range(dot.depth)])

        return add_products(builder, dot, totals, codes, factors, I64(4 * WEIGHT_FLOATS), DECODE_KEYS)

    return sums(codec, sums, *[types.int64] * 4, count), emitter(emit)


@inlined
def weigh_codes(codec: Codec, blank: Tile, values: Side, run: Run, sums: Floats, weights: Floats) -> None:
    """sums[r] += weights[r, j] * values[j], for blank.rows rows and `CHANNELS` channels at a time."""
    dim, stride, chunk_stride = values.rows.dim, values.rows.token_stride, values.rows.chunk_stride
    tile, keys, address, depth = run.tile, run.keys, run.address, depth_of(codec)
    at_once = _LANES_AT_ONCE * depth
    # A row of factors is half as far from their start as one of floats would be.
    row = (address_of(weights + -run.first) + address_of(tile.scores)) // 2 + 4 * run.first // depth
    group_bytes = 4 * WEIGHT_FLOATS * tile.heads * tile.rows if values.scaling.groups.channel_stride else 0
    fetched = advance(run.ahead, keys * (dim // CHUNK) * values.rows.chunk_bytes, address)
    for channel in range(0, dim, CHANNELS):
        chunk, factors, left = address, row + channel // GROUP * group_bytes, keys
        totals = load_tile(blank, sums + channel, dim)
        while left >= at_once:
            fetched = prefetch_chunks(codec, fetched, _CHUNKS_AT_ONCE, depth_of(codec))
            totals = _add_keys(codec, totals, factors, chunk, stride, at_once, _LANES_AT_ONCE)
            chunk, factors, left = chunk + at_once * stride, factors + 4 * _LANES_AT_ONCE, left - at_once
        while left > 0:
            fetched = prefetch_chunks(codec, fetched, _CHUNKS, depth_of(codec))
            totals = _add_keys(codec, totals, factors, chunk, stride, left - 1, 1)
            chunk, factors, left = chunk + depth * stride, factors + 4, left - depth
        store_tile(sums + channel, dim, totals)
        address += _CHUNKS * chunk_stride
