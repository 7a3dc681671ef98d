"""The products of queries and keys. On AVX2, int8 keys meet an int16 query, which takes half the instructions.

The query then keeps 15 bits below its largest channel. Where that could move a score, a second pass adds 15 more.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.operands import CHUNK
from numkv.cpu.attention.int16_dot import (
    DECODES_IN_INT16,
    INT16_MAX,
    INT16_VECTOR,
    ROUNDER,
    SCORE_ERROR,
    add_products,
    load_as,
    store_int16,
)
from numkv.cpu.attention.job import DOTS_PITCH, SCORE_PITCH
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import I32, I64, Float32, Floats
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import CodecType
from numkv.cpu.formats.minifloats import bits_of
from numkv.cpu.formats.scales import largest_magnitude
from numkv.cpu.simd.lanewise import rint
from numkv.cpu.simd.tiles import (
    CHUNK_VECTORS,
    VECTOR,
    TileType,
    emit_products,
    emitter,
    lane_sums,
    load_tile,
    shuffle,
    store,
    zeros,
)

REMAINDERS = CHUNK // 2


def takes_integers(format_name: str) -> bool:
    return format_name == "int8" and DECODES_IN_INT16


def _as_int16(builder: Any, whole_numbers: Any) -> Any:
    low, high = whole_numbers
    chunk = shuffle(builder, low, high, range(CHUNK))
    return builder.trunc(builder.fptosi(chunk, ir.VectorType(I32, CHUNK)), INT16_VECTOR)


@inlined
def largest_integer(dim: int) -> Float32:
    return np.float32(min(INT16_MAX, 2**23 // (dim // CHUNK) - 1))  # a lane's sum must fit 32 bits


@helper
def make_integers(query: Floats, dim: int) -> Float32:
    """Put int16 in each chunk of a query, then what they miss from `REMAINDERS` on. Return what one is worth."""
    largest, most, blank = largest_magnitude(query, dim), largest_integer(dim), zeros(1, CHUNK_VECTORS)
    for at in range(0, dim, CHUNK):
        exact = load_tile(blank, query + at, 0) / largest * most if largest > 0 else blank
        store_int16(query + at, exact + ROUNDER)
        store_int16(query + (at + REMAINDERS), (exact - rint(exact)) * most + ROUNDER)
    return largest / most


@inlined
def too_coarse(query_unit: Float32, key_scale: Float32, dim: int) -> bool:
    """Whether rounding the query could move a score noticeably, were every channel of a key at its limit."""
    return not query_unit * key_scale * 127 * math.sqrt(dim / 12) < SCORE_ERROR


@intrinsic
def add_dots(typing: Any, codec: CodecType, sums: TileType, queries: Any, pitch: Any, keys: TileType) -> Any:
    """sums[r, n] + queries[r] * keys[n] for one chunk: dot products whose lanes are not yet added up."""

    def emit_integers(builder: Any, totals: Any, queries: Any, pitch: Any, vectors: Any) -> Any:
        # LLVM cancels this against the codec's conversion to float32, which leaves one widening load.
        int16s = [_as_int16(builder, vectors[n * keys.cols : (n + 1) * keys.cols]) for n in range(keys.rows)]
        result: list[Any] = []
        for r in range(sums.rows):
            query = load_as(builder, INT16_VECTOR, builder.gep(queries, [builder.mul(pitch, I64(r))]))
            result += [add_products(builder, totals[r * len(int16s) + n], query, key) for n, key in enumerate(int16s)]
        return result

    def emit(builder: Any, _: Any, *operands: Any) -> Any:
        return (
            emit_integers(builder, *operands)
            if takes_integers(codec.format_name)
            else emit_products(builder, sums, *operands)
        )

    return sums(codec, sums, queries, types.int64, keys), emitter(emit)


@inlined
def sum_dots(dots: Floats, rows: int, keys: int, scores: Floats) -> None:
    """Add up the lanes of a run's dot products. The loop that made them would have had to wait for each sum."""
    for row in range(rows):
        for key in range(0, keys, LANES):
            store(scores + (row * SCORE_PITCH + key), lane_sums(dots + (row * DOTS_PITCH + key * LANES)))


@intrinsic
def as_floats(typing: Any, codec: CodecType, sums: TileType) -> Any:
    """What `add_dots` has summed, as float32."""

    def emit(builder: Any, _: Any, totals: Any) -> Any:
        if takes_integers(codec.format_name):
            return [builder.sitofp(bits_of(builder, total), VECTOR) for total in totals]
        return list(totals)

    return sums(codec, sums), emitter(emit)
