"""Scoring rotated int4 keys in integers, a *span* of two groups at a time.

A span's codes fill one vector, eight to a lane. Each lane of the query is rounded to 15 bits below its largest
channel; the rotation has evened those out, so a score moves by about a ten-thousandth of the scores' spread.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.attention.dots import sum_dots
from numkv.cpu.attention.int16_dot import (
    DECODES_IN_INT16,
    INT16_MAX,
    INT16_VECTOR,
    ROUNDER,
    emit_pairs,
    load_as,
    multiply_pairs,
)
from numkv.cpu.attention.job import DOTS_PITCH, Run, Side
from numkv.cpu.attention.lookahead import advance
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import I32, I64, Floats
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import Codec
from numkv.cpu.formats.minifloats import decode_bfloat16_pairs
from numkv.cpu.simd.tiles import (
    F32,
    VECTOR,
    Tile,
    TileType,
    call_llvm,
    constant,
    emitter,
    larger,
    load,
    load_tile,
    prefetch,
    shuffle,
    store,
    store_tile,
)

SPAN = 2 * GROUP
_NIBBLES = 4  # in an int16
# What a query keeps for a span, in vectors: int16 for each nibble; then each lane's unit, and the sum of its channels.
_UNITS, _SUMS, _VECTORS = range(_NIBBLES, _NIBBLES + 3)


def _channel(lane: int, nibble: int) -> int:
    chunk, byte = divmod(2 * lane + nibble // 2, CHUNK // 2)
    return chunk * CHUNK + nibble % 2 * CHUNK // 2 + byte


def _vector_in(builder: Any, pointer: Any, index: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [I64(index * LANES)]), VECTOR.as_pointer())


@intrinsic
def _round_span(typing: Any, channels: Any, rounded: Any) -> Any:
    def emit(builder: Any, channels: Any, rounded: Any) -> None:
        if not DECODES_IN_INT16:
            return
        span = load_as(builder, ir.VectorType(F32, SPAN), channels)
        picks = [[_channel(2 * n + half, at) for n in range(LANES)] for at in range(_NIBBLES) for half in (0, 1)]
        exact = [shuffle(builder, span, span, pick) for pick in picks]
        largest = functools.reduce(functools.partial(larger, builder), [call_llvm(builder, "fabs", x) for x in exact])
        divisor = builder.select(builder.fcmp_ordered(">", largest, VECTOR(None)), largest, constant(largest, 1.0))
        scaled = [builder.fmul(builder.fdiv(x, divisor), constant(x, INT16_MAX)) for x in exact]
        shifted = [builder.fadd(x, constant(x, ROUNDER)) for x in scaled]
        whole = [builder.fsub(x, constant(x, ROUNDER)) for x in shifted]
        for nibble in range(_NIBBLES):
            pairs = emit_pairs(builder, shifted[2 * nibble], shifted[2 * nibble + 1])
            builder.store(pairs, _vector_in(builder, rounded, nibble), align=1)
        units = builder.fdiv(largest, constant(largest, INT16_MAX))
        builder.store(units, _vector_in(builder, rounded, _UNITS), align=1)
        sums = builder.fmul(functools.reduce(builder.fadd, whole), units)  # NaN if the query is not finite
        builder.store(sums, _vector_in(builder, rounded, _SUMS), align=1)

    return types.none(channels, rounded), emitter(emit)


@helper
def round_query(query: Floats, dim: int, spare: Floats) -> None:
    """In place. If half a span is left over, the last span starts a group early, with zeros for that group."""
    for at in range(0, dim, LANES):
        store(spare + at, load(query + at))
    for first in range(0, dim, SPAN):
        start = min(first, dim - SPAN)
        for at in range(start, first):
            spare[at] = 0
        _round_span(spare + start, query + first // SPAN * _VECTORS * LANES)


@intrinsic
def _add_span(typing: Any, sums: TileType, queries: Any, pitch: Any, codes: Any, groups: Any) -> Any:
    def emit(builder: Any, totals: Any, queries: Any, pitch: Any, codes: Any, groups: Any) -> Any:
        packed = load_as(builder, INT16_VECTOR, codes)
        nibbles = [
            builder.and_(builder.lshr(packed, constant(packed, 4 * at)), constant(packed, 15)) for at in range(_NIBBLES)
        ]
        both = load_as(builder, ir.VectorType(I32, 2), groups)
        both = shuffle(builder, both, both, [2 * lane // LANES for lane in range(LANES)])
        step, zero = decode_bfloat16_pairs(builder, both)
        result = []
        for r, total in enumerate(totals):
            query = builder.gep(queries, [builder.mul(pitch, I64(r))])
            kept = [builder.load(_vector_in(builder, query, at), align=1) for at in range(_VECTORS)]
            int16s = [builder.bitcast(vector, INT16_VECTOR) for vector in kept[:_NIBBLES]]
            products = map(functools.partial(multiply_pairs, builder), int16s, nibbles)
            dots = builder.fmul(builder.sitofp(functools.reduce(builder.add, products), VECTOR), kept[_UNITS])
            with_zeros = call_llvm(builder, "fmuladd", zero, kept[_SUMS], total)
            result.append(call_llvm(builder, "fmuladd", dots, step, with_zeros))
        return result

    return sums(sums, queries, types.int64, types.int64, types.int64), emitter(emit)


@inlined
def score_nibbles(codec: Codec, blank: Tile, keys: Side, run: Run, queries: Floats, scores: Floats) -> None:
    """scores[r, j] = queries[r] . keys[j], for blank.rows queries and one key at a time."""
    dim, token_stride, groups_stride = keys.rows.dim, keys.rows.token_stride, keys.scaling.groups.token_stride
    dots, fetched = run.tile.dots, advance(run.ahead, run.keys * dim // 2, run.address)
    for first in range(0, dim, SPAN):
        start = min(first, dim - SPAN)
        codes, groups = run.address + start // 2, run.groups + start // GROUP * keys.scaling.groups.channel_stride
        for at in range(0, run.keys * LANES, LANES):
            prefetch(fetched)
            sums = load_tile(blank, dots + at, DOTS_PITCH) if first else blank
            store_tile(dots + at, DOTS_PITCH, _add_span(sums, queries, dim, codes, groups))
            codes, groups, fetched = codes + token_stride, groups + groups_stride, fetched + SPAN // 2
        queries = queries + _VECTORS * LANES
    sum_dots(dots, blank.rows, run.keys, scores)
