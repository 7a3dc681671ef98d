"""Scoring keys that are scaled by channel, one head at a time. Their codes already lie with a key in each lane.

Each tile's steps are folded into the queries. The products keep 15 bits below the largest that a row has in the whole
sweep. Where that could move a score, a second pass adds 15 more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO
from numkv.cpu.attention.factors import CHANNELS, add_products, dot_for, field_of, terms_of
from numkv.cpu.attention.integer_keys import largest_factor, too_coarse
from numkv.cpu.attention.job import SCORE_PITCH, Run, Side, Sweep
from numkv.cpu.attention.lookahead import advance
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import I64, Floats, address_of, floats_at
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.channels import load_halves, steps_address, wider_halves
from numkv.cpu.formats.codecs import Codec, CodecType, is_grouped
from numkv.cpu.formats.rows import fill
from numkv.cpu.simd.dots import ROUNDER, Dot, from_sums
from numkv.cpu.simd.lanewise import fma, maximum, where
from numkv.cpu.simd.tiles import (
    Tile,
    TileType,
    add_dots,
    emit_prefetch,
    emitter,
    load,
    load_column,
    load_tile,
    max_lanes,
    one_vector_wide,
    shuffle,
    store,
    store_lane_sums,
    store_tile,
    zeros,
)

_NAN = np.float32(np.nan)
_LEAST = np.float32(2.0**-60)  # dividing by less could overflow
_LARGEST_NIBBLE = np.float32(15 / 127)  # as a part of the largest byte
_VECTORS = CHANNELS // LANES
_ROW_BYTES = 2 * CHANNELS  # of factors


def _order(dot: Dot) -> list[int]:
    """The channel of each factor. A lane of int16 meets every other byte of an item; shuffles stay within 128 bits."""
    if dot.depth != 2:
        return [*range(CHANNELS)]
    return [first + vector + at for first in range(0, LANES, 4) for vector in (0, LANES) for at in (0, 2, 1, 3)]


@intrinsic
def _store_rows(typing: Any, codec: CodecType, address: Any, tile: TileType) -> Any:
    """`store_factors` in `_order`, for each row of `CHANNELS`."""
    dot = dot_for(codec)

    def emit(builder: Any, _: Any, address: Any, vectors: Any) -> None:
        for at in range(0, len(vectors), tile.cols):
            for term in terms_of(builder, dot.depth, vectors[at : at + tile.cols]):
                parts = builder.bitcast(term, ir.VectorType(dot.integers.element, dot.depth * CHANNELS))
                lowest = shuffle(builder, parts, parts, [dot.depth * channel for channel in _order(dot)])
                builder.store(lowest, builder.inttoptr(address, lowest.type.as_pointer()), align=1)
                address = builder.add(address, I64(CHANNELS * dot.bits // 8))

    return types.none(codec, types.int64, tile), emitter(emit)


@intrinsic
def _add_channels(typing: Any, codec: CodecType, sums: TileType, factors: Any, items: Any, stride: Any, at: Any) -> Any:
    """sums[r] + the dots of row r of `factors` with `CHANNELS` of the keys. It prefetches as many bytes from `at`."""
    dot, bits = dot_for(codec), codec.conversions.code_bits
    places = {codec.conversions.channel_at(place): divmod(place, 32 // bits) for place in range(CHANNELS)}

    def emit(builder: Any, _: Any, totals: Any, factors: Any, items: Any, stride: Any, fetched: Any) -> Any:
        unfetched = [builder.add(fetched, I64(line)) for line in range(0, sums.cols * LANES * CHANNELS * bits // 8, 64)]

        def codes() -> Iterator[Any]:
            for item, field in map(places.__getitem__, _order(dot)[:: dot.depth]):
                if unfetched and (bits == 8 or field % 2 == 0):
                    emit_prefetch(builder, unfetched.pop(0))
                address = builder.add(items, builder.mul(stride, I64(item)))
                starts = (builder.add(address, I64(4 * n * LANES)) for n in range(sums.cols))
                yield [field_of(builder, codec, start, field) for start in starts]

        return add_products(builder, dot, totals, codes, factors, I64(_ROW_BYTES), CHANNELS)

    return sums(codec, sums, *[types.int64] * 4), emitter(emit)


@inlined
def _load_widest_steps(keys: Side, tile: Sweep, widest: Floats) -> None:
    """As float16."""
    groups, floats, block_size = keys.scaling.groups, keys.rows.dim // 2, keys.rows.block_size
    fill(widest, floats, ZERO)
    entry, token = divmod(tile.start & -TILE, block_size)
    for _ in range(tile.start & -TILE, tile.stop, TILE):
        steps = floats_at(steps_address(groups, tile.table[entry], token, tile.first_head))
        for at in range(0, floats, LANES):
            store(widest + at, wider_halves(load(steps + at), load(widest + at)))
        entry, token = (entry + 1, 0) if token + TILE == block_size else (entry, token + TILE)


@helper
def scale_queries(codec: Codec, keys: Side, tile: Sweep) -> None:
    """Leave in `tile.spare` the queries in their units, and after them a row with each unit."""
    dim, blank = keys.rows.dim, zeros(1, _VECTORS)
    widest = tile.spare + 2 * tile.rows * dim
    _load_widest_steps(keys, tile, widest)
    tile.passes = 1
    for row in range(tile.rows):
        query, scaled, largest = tile.vectors + row * dim, tile.spare + row * dim, blank + _LEAST
        for at in range(0, dim, CHANNELS):
            products = load_tile(blank, query + at, 0) * load_halves(blank, address_of(widest) + 2 * at)
            largest = maximum(abs(products), largest)
        scaled[tile.rows * dim] = unit = max_lanes(largest) / largest_factor(dim)
        for at in range(0, dim, CHANNELS):
            store(scaled + at, load_tile(blank, query + at, 0) * (ONE / unit))
        if too_coarse(unit, _LARGEST_NIBBLE if is_grouped(codec) else ONE, dim):
            tile.passes = 2


@inlined
def _fold(codec: Codec, blank: Tile, keys: Side, steps: int, scaled: Floats, factors: int, offsets: Floats) -> None:
    """Leave the rows' products with the steps in `factors`, `[CHANNELS, row, channel]`, and their dots with the zeros.

    Those are NaN unless the query is finite.
    """
    dim, row, dots = keys.rows.dim, zeros(1, _VECTORS), one_vector_wide(blank)
    zeros_at = steps + keys.scaling.groups.token_stride
    for at in range(0, dim, CHANNELS):
        dots = add_dots(dots, scaled + at, dim, load_halves(row, zeros_at + 2 * at))
        rounded = fma(load_tile(dots + row, scaled + at, dim), abs(load_halves(row, steps + 2 * at)), ROUNDER)
        _store_rows(codec, factors + 2 * blank.rows * at, rounded)
    store_lane_sums(offsets, 1, dots)


@inlined
def _fold_finely(codec: Codec, blank: Tile, keys: Side, steps: int, scaled: Floats, factors: int) -> None:
    """The factors of what `_fold`'s miss."""
    dim, row = keys.rows.dim, zeros(1, _VECTORS)
    for at in range(0, dim, CHANNELS):
        queries, step = load_tile(one_vector_wide(blank) + row, scaled + at, dim), abs(load_halves(row, steps + 2 * at))
        missed = fma(queries, step, ROUNDER - fma(queries, step, ROUNDER))
        _store_rows(codec, factors + 2 * blank.rows * at, fma(missed, largest_factor(dim), ROUNDER))


@inlined
def _multiply(codec: Codec, blank: Tile, keys: Side, items: int, factors: int, fetched: int) -> Tile:
    stride, sums, count = keys.rows.channel_stride, blank, CHANNELS // 8 if is_grouped(codec) else CHANNELS // 4
    stop = factors + 2 * blank.rows * keys.rows.dim
    while factors != stop:
        sums = _add_channels(codec, sums, factors, items, stride, fetched)
        factors, items = factors + blank.rows * _ROW_BYTES, items + count * stride
        fetched += 4 * count * blank.cols * LANES
    return from_sums(sums)


@inlined
def score_channel_codes(codec: Codec, blank: Tile, keys: Side, run: Run, queries: Floats, scores: Floats) -> None:
    """scores[r, j] = queries[r] . keys[j], for blank.rows queries and blank.cols vectors of keys at a time."""
    tile, dim, skipped = run.tile, keys.rows.dim, run.token % TILE
    scaled = floats_at(address_of(tile.spare) + address_of(queries) - address_of(tile.vectors))
    offsets, steps = tile.spare + 2 * tile.rows * dim, run.groups
    factors, units = address_of(offsets + CHUNK), scaled + tile.rows * dim
    whole = scores if run.keys == TILE else offsets + (CHUNK + 2 * dim)  # a part is scored as its whole tile
    row_bytes = dim // 2 if is_grouped(codec) else dim
    upcoming = advance(run.ahead, TILE * row_bytes, run.address)
    _fold(codec, blank, keys, steps, scaled, factors, offsets)
    for finer in range(tile.passes):
        if finer:
            _fold_finely(codec, blank, keys, steps, scaled, factors)
        for key in range(0, TILE, blank.cols * LANES):
            sums = _multiply(codec, blank, keys, run.address + 4 * (key - skipped), factors, upcoming + key * row_bytes)
            if finer:
                unit = load_column(blank, units, dim) / largest_factor(dim)
                sums = fma(sums, unit, load_tile(blank, whole + key, SCORE_PITCH))
            else:
                spoilt = where(load_halves(blank, steps + 2 * key) < 0, _NAN, ZERO)
                sums = fma(sums + load_column(blank, offsets, 1), load_column(blank, units, dim), spoilt)
            store_tile(whole + key, SCORE_PITCH, sums)
    for row in range(blank.rows if run.keys < TILE else 0):
        for key in range(row * SCORE_PITCH, row * SCORE_PITCH + run.keys):
            scores[key] = whole[key + skipped]
