"""Weighing int8 and int4 values in integers, two keys at a time.

A row's weights for a tile, each times its value's step, are rounded to 15 bits below the largest. The sums are then
exact, and fit 32 bits. Rounding moves the result by about 1e-4 of the largest weighted value, and at worst by 4e-3.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO, load_scales
from numkv.cpu.attention.int16_dot import (
    INT16_MAX,
    INT16_VECTOR,
    ROUNDER,
    add_products,
    from_sums,
    load_as,
    store_int16,
)
from numkv.cpu.attention.job import DECODE_KEYS, SCORE_PITCH, Run, Side, Sweep
from numkv.cpu.attention.lookahead import advance
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import I8, I32, I64, Floats, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import Codec, CodecType, prefetch_chunks
from numkv.cpu.formats.minifloats import bits_of, decode_bfloat16_pairs
from numkv.cpu.formats.rows import fill
from numkv.cpu.simd.lanewise import fma, lanewise, maximum
from numkv.cpu.simd.tiles import (
    CHUNK_VECTORS,
    VECTOR,
    Tile,
    TileType,
    constant,
    emit_splat,
    emitter,
    load,
    load_tile,
    max_lanes,
    reordering,
    retyped,
    shuffle,
    store,
    store_tile,
    sum_lanes,
    zeros,
)

# The weights of a group and a row are `SCORE_PITCH` int16. After the keys' come two floats, at these places.
WEIGHT_FLOATS = SCORE_PITCH // 2
_UNIT, _OFFSET = DECODE_KEYS // 2, DECODE_KEYS // 2 + 1
_MIDDLE_CODE = np.float32(8)  # rounding a weight errs by a value's distance from this code, which is least
_LEAST_PEAK = np.float32(2.0**-112)  # dividing by less would overflow
_SUMMED_ORDER = [first + at for first in (0, 8, 4, 12) for at in range(4)]  # of int8 channels: cheapest to interleave
_in_order = reordering([_SUMMED_ORDER.index(channel) for channel in range(CHUNK)])

_steps = lanewise(1, lambda builder, both: decode_bfloat16_pairs(builder, bits_of(builder, both))[0])
_zeros = lanewise(1, lambda builder, both: decode_bfloat16_pairs(builder, bits_of(builder, both))[1])


@inlined
def _chunk(floats: Floats) -> Tile:
    return load_tile(zeros(1, CHUNK_VECTORS), floats, 0)


@inlined
def _load_groups(values: Side, tile: Sweep, head: int, widest: Floats) -> None:
    """Leave each key's widest step, and after that for each group the keys' steps and their middle codes' values."""
    count = tile.stop - tile.start
    fill(widest, DECODE_KEYS, ZERO)
    for group in range(values.rows.dim // GROUP):
        steps = widest + (1 + 2 * group) * SCORE_PITCH
        load_scales(values, values.scaling.groups, tile.table, group, head, tile.start, tile.stop, steps)
        fill(steps + count, CHUNK, ZERO)
        for key in range(0, count, CHUNK):
            step, zero = _steps(_chunk(steps + key)), _zeros(_chunk(steps + key))
            store(steps + key, step)
            store(steps + (SCORE_PITCH + key), fma(step, _MIDDLE_CODE, zero))
            store(widest + key, maximum(abs(step), _chunk(widest + key)))


@inlined
def _round_row(values: Side, weights: Floats, count: int, widest: Floats, int16s: Floats, group_pitch: int) -> None:
    blank, grouped = zeros(1, CHUNK_VECTORS), values.scaling.groups.address != 0
    peaks = blank + _LEAST_PEAK
    for key in range(0, count, CHUNK):
        peaks = maximum(abs(_chunk(weights + key)) * _chunk(widest + key), peaks)
    peak = max_lanes(peaks)
    factor, unit = np.float32(INT16_MAX) / peak, peak / np.float32(INT16_MAX)
    for group in range(values.rows.dim // GROUP if grouped else 1):
        steps, offsets, totals = widest + (1 + 2 * group) * SCORE_PITCH, blank, blank
        for key in range(0, count, CHUNK):
            weight = _chunk(weights + key)
            rounded = fma(weight * factor, _chunk(steps + key), ROUNDER)
            store_int16(int16s + key // 2, rounded)
            offsets = fma(weight, _chunk(steps + (SCORE_PITCH + key)), offsets)  # NaN if a weight or a step is
            totals += rounded - ROUNDER
        int16s[_UNIT], int16s[_OFFSET] = unit, sum_lanes(offsets - totals * (unit * _MIDDLE_CODE if grouped else ZERO))
        int16s = int16s + group_pitch


@helper
def round_weights(values: Side, tile: Sweep) -> None:
    """Turn `tile.scores` into int16, `[group, row, key]`, and point the tile at those."""
    count, group_pitch = tile.stop - tile.start, tile.heads * tile.rows * WEIGHT_FLOATS
    int16s, spare = tile.int16s, tile.spare
    fill(spare, 2 * SCORE_PITCH, ONE)  # int8 is one group with a step of 1
    fill(spare + 2 * SCORE_PITCH, SCORE_PITCH, ZERO)
    for head in range(tile.heads):
        if values.scaling.groups.address:
            _load_groups(values, tile, tile.first_head + head, spare)
        for row in range(head * tile.rows, (head + 1) * tile.rows):
            _round_row(values, tile.scores + row * SCORE_PITCH, count, spare, int16s + row * WEIGHT_FLOATS, group_pitch)
    tile.scores = int16s


@helper
def restore_sums(values: Side, tile: Sweep) -> None:
    """Turn the integer sums at `tile.vectors` into float32."""
    dim, rows, grouped = values.rows.dim, tile.heads * tile.rows, values.scaling.groups.address != 0
    for row in range(rows):
        for channel in range(0, dim, CHUNK):
            int16s = tile.scores + ((channel // GROUP * rows if grouped else 0) + row) * WEIGHT_FLOATS
            sums = tile.vectors + (row * dim + channel)
            first, second = from_sums(load(sums)), from_sums(load(sums + LANES))
            if grouped:  # the second half was summed as whole bytes, which saves a shift
                second = (second - first) * (1 / 16)
            store(sums, fma(first, int16s[_UNIT], int16s[_OFFSET]))
            store(sums + LANES, fma(second, int16s[_UNIT], int16s[_OFFSET]))
    if not grouped:
        for at in range(0, rows * dim, CHUNK):
            _in_order(tile.vectors + at)


@intrinsic(prefer_literal=True)
def _add_pair(typing: Any, codec: CodecType, sums: TileType, first: Any, second: Any, weights: Any, keys: Any) -> Any:
    """sums[r] + the chunks at `first` and `second`, times `keys` (a constant, 1 or 2) int16 weights of row r."""

    def emit(builder: Any, _: Any, totals: Any, first: Any, second: Any, weights: Any, __: Any) -> Any:
        kind = ir.VectorType(I8, codec.conversions.elements)
        chunks = [load_as(builder, kind, address) for address in (first, second)]
        if codec.conversions.grouped:
            low, high = (builder.zext(chunk, retyped(chunk, I32)) for chunk in chunks)
            whole = builder.bitcast(builder.or_(low, builder.shl(high, constant(high, 16))), INT16_VECTOR)
            stored = [builder.and_(whole, constant(whole, 15)), whole]
        else:
            one, other = (builder.sext(chunk, INT16_VECTOR) for chunk in chunks)
            halves = _SUMMED_ORDER[:LANES], _SUMMED_ORDER[LANES:]
            stored = [shuffle(builder, one, other, [n + at for at in half for n in (0, CHUNK)]) for half in halves]
        result: list[Any] = []
        for r in range(sums.rows):
            address = builder.add(weights, I64(2 * SCORE_PITCH * r))
            pair = builder.zext(load_as(builder, ir.IntType(16 * keys.literal_value), address), I32)
            weight = emit_splat(builder, builder.bitcast(pair, VECTOR.element))
            result += [add_products(builder, totals[2 * r + n], weight, half) for n, half in enumerate(stored)]
        return result

    return sums(codec, sums, types.int64, types.int64, types.int64, keys), emitter(emit)


@inlined
def weigh_pairs(codec: Codec, blank: Tile, values: Side, run: Run, sums: Floats, weights: Floats) -> None:
    """sums[r] += weights[r, j] * values[j], for blank.rows rows and one chunk at a time."""
    dim, token_stride, tile = values.rows.dim, values.rows.token_stride, run.tile
    int16s = (address_of(weights) + address_of(tile.scores)) // 2  # half as far from their start as floats would be
    group_bytes = 4 * WEIGHT_FLOATS * tile.heads * tile.rows if values.scaling.groups.address else 0
    fetched = advance(run.ahead, run.keys * (dim // CHUNK) * values.rows.chunk_bytes, run.address)
    for channel in range(0, dim, CHUNK):
        chunk, pair = run.address + channel // CHUNK * values.rows.chunk_stride, int16s + channel // GROUP * group_bytes
        totals, stop = load_tile(blank, sums + channel, dim), pair + 2 * (run.keys & -2)
        while pair != stop:
            fetched = prefetch_chunks(codec, fetched, 1, 2)
            totals = _add_pair(codec, totals, chunk, chunk + token_stride, pair, 2)
            chunk, pair = chunk + 2 * token_stride, pair + 4
        if run.keys & 1:
            totals = _add_pair(codec, totals, chunk, chunk, pair, 1)
        store_tile(sums + channel, dim, totals)
