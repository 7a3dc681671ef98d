"""Scoring int8 and int4 keys in integers, with a key in each lane, so that no sum crosses lanes.

A *span* is 16 stored bytes of a key. A run's spans are first *interleaved*, four bytes of each key at a time. That
takes under a tenth of the time, and serves every layout, callers' own arrays too.

A query keeps 15 bits below its largest channel. Where that could move a score, a second pass adds 15 more. For
grouped keys each group of the query is rounded apart; the rotation has evened its channels out, so one pass will do.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.attention.factors import (
    LARGEST_FACTOR,
    SCORE_ERROR,
    add_products,
    depth_of,
    dot_for,
    field_of,
    store_factors,
)
from numkv.cpu.attention.job import RUN_KEYS, SCORE_PITCH, Run, Side
from numkv.cpu.attention.lookahead import advance
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import I64, Float32, Floats, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import Codec, CodecType, PerCodec, is_grouped, steps_of, zeros_of
from numkv.cpu.formats.scales import largest_magnitude
from numkv.cpu.simd.dots import ROUNDER, add_sums, from_sums
from numkv.cpu.simd.gathers import gather_channels, gather_four
from numkv.cpu.simd.lanewise import fma, rint
from numkv.cpu.simd.tiles import (
    VECTOR,
    Tile,
    TileType,
    emit_prefetch,
    emitter,
    joined,
    load,
    load_column,
    load_tile,
    shuffle,
    split,
    store,
    store_tile,
    sum_lanes,
)

_SPAN_BYTES = 16
# An interleaved span is four rows with four bytes of each of a run's keys, and then a row with their groups.
_GROUPS, _SPAN_FLOATS = 4 * RUN_KEYS, 5 * RUN_KEYS


def _span_channels(codec: CodecType) -> int:
    return 8 * _SPAN_BYTES // codec.conversions.code_bits


@intrinsic
def _blank_span(typing: Any, codec: CodecType) -> Any:
    cols = _span_channels(codec) // LANES
    return TileType(1, cols)(codec), emitter(lambda builder, _: [VECTOR(None)] * cols)


@intrinsic
def _in_dot_order(typing: Any, codec: CodecType, span: TileType) -> Any:
    """A span of a query's channels, in the order in which `_add_row` meets their codes."""
    dot = dot_for(codec)
    fields = dot.bits // codec.conversions.code_bits
    places = [
        (lane * dot.depth + at) * fields + field
        for lane in range(4)
        for field in range(fields)
        for at in range(dot.depth)
    ]

    def emit(builder: Any, _: Any, vectors: Any) -> Any:
        channels = joined(builder, vectors)
        return split(builder, shuffle(builder, channels, channels, [*map(codec.conversions.channel_at, places)]))

    return span(codec, span), emitter(emit)


@inlined
def largest_factor(channels: int) -> Float32:
    return np.float32(min(LARGEST_FACTOR, 2**24 // channels - 1))  # their sum must fit 32 bits


@PerCodec
def round_queries(codec: Codec, queries: Floats, rows: int, dim: int, units: Floats, spare: Floats) -> None:
    """Put each row's factors in its first half, and in `units` what 1 is worth.

    The second half gets the factors of what those miss, or for each group its unit and the sum of its channels.
    """
    blank, width = _blank_span(codec), GROUP if is_grouped(codec) else dim
    most, span = largest_factor(width), blank.cols * LANES
    for row in range(rows):
        query = queries + row * dim
        for at in range(0, dim, LANES):
            store(spare + at, load(query + at))
        for first in range(0, dim, width):
            largest, total = largest_magnitude(spare + first, width), blank
            units[row] = largest / most
            for at in range(first, first + width, span):
                exact = _in_dot_order(codec, load_tile(blank, spare + at, 0)) / largest * most if largest > 0 else blank
                store_factors(depth_of(codec), address_of(query) + 2 * at, span, exact + ROUNDER)
                if is_grouped(codec):
                    total += rint(exact)
                else:
                    missed = (exact - rint(exact)) * most + ROUNDER
                    store_factors(depth_of(codec), address_of(query) + 2 * (dim + at), span, missed)
            if is_grouped(codec):
                kept = query + (dim // 2 + 2 * first // GROUP)
                kept[0], kept[1] = units[row], sum_lanes(total) * units[row]  # NaN if the query is not finite


@inlined
def too_coarse(query_unit: Float32, key_scale: Float32, dim: int) -> bool:
    """Whether rounding the query could move a score noticeably, were every channel of a key at its limit."""
    return not query_unit * key_scale * 127 * math.sqrt(dim / 12) < SCORE_ERROR


@intrinsic
def _add_row(typing: Any, codec: CodecType, sums: TileType, factors: Any, pitch: Any, staged: Any) -> Any:
    """sums[r] + the dots of row r of `factors` with a row of an interleaved span."""
    dot = dot_for(codec)
    fields = range(dot.bits // codec.conversions.code_bits)

    def emit(builder: Any, _: Any, totals: Any, factors: Any, pitch: Any, staged: Any) -> Any:
        def codes() -> Iterator[Any]:
            starts = [builder.add(staged, I64(4 * n * LANES)) for n in range(sums.cols)]
            return ([field_of(builder, codec, start, field) for start in starts] for field in fields)

        return add_products(builder, dot, totals, codes, factors, builder.mul(pitch, I64(4)), _span_channels(codec))

    return sums(codec, sums, *[types.int64] * 3), emitter(emit)


@intrinsic
def _prefetch_spans(typing: Any, sums: TileType, address: Any) -> Any:
    """Start to fetch as many bytes as a span of the tile's keys takes; return the address after them."""

    def emit(builder: Any, _: Any, address: Any) -> Any:
        return emit_prefetch(builder, address, sums.cols * LANES * _SPAN_BYTES)

    return types.int64(sums, types.int64), emitter(emit)


@inlined
def interleave_keys(codec: Codec, keys: Side, run: Run) -> None:
    """Into the tile's `spare`, where they serve all of a head's rows."""
    rows, groups, span = keys.rows, keys.scaling.groups, _blank_span(codec)
    spans, span_stride = rows.dim // (span.chunks * CHUNK), span.chunks * rows.chunk_stride
    token_stride = rows.token_stride
    for key in range(0, run.keys, LANES):
        address, staged, last = run.address + key * token_stride, run.tile.spare + key, run.keys - key - 1
        if is_grouped(codec):
            gather_channels(groups, run.groups + key * groups.token_stride, last, spans, staged + _GROUPS, _SPAN_FLOATS)
        for _ in range(spans):
            store_tile(staged, RUN_KEYS, gather_four(address, token_stride, last))
            address, staged = address + span_stride, staged + _SPAN_FLOATS


@inlined
def score_codes(codec: Codec, blank: Tile, keys: Side, run: Run, queries: Floats, scores: Floats) -> None:
    """scores[r, j] = queries[r] . keys[j], for blank.rows queries and blank.cols vectors of keys at a time."""
    dim, span, taken = keys.rows.dim, _blank_span(codec), blank.cols * LANES
    for key in range(0, run.keys, taken):
        fetched = advance(run.ahead, taken * (dim // CHUNK) * keys.rows.chunk_bytes, run.address)
        sums, factors, kept, staged = blank, address_of(queries), queries + dim // 2, run.tile.spare + key
        while factors != address_of(queries + dim // 2):
            fetched = _prefetch_spans(blank, fetched)
            dots = blank if is_grouped(codec) or blank.cols == 1 else sums  # one chain a row would wait on itself
            for row in range(4):
                lanes = factors + row * span.cols * LANES // depth_of(codec)
                dots = _add_row(codec, dots, lanes, dim, address_of(staged + row * RUN_KEYS))
            if is_grouped(codec):
                groups = load_tile(blank, staged + _GROUPS, 0)
                sums = fma(load_column(blank, kept + 1, dim), zeros_of(groups), sums)
                dots = fma(from_sums(dots) * load_column(blank, kept, dim), steps_of(groups), sums)
            elif blank.cols == 1:
                dots = add_sums(sums, dots)
            sums = dots
            factors, kept, staged = factors + 2 * span.chunks * CHUNK, kept + 2, staged + _SPAN_FLOATS
        store_tile(scores + key, SCORE_PITCH, sums if is_grouped(codec) else from_sums(sums))
