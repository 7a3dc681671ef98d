"""What decode multiplies integer codes by: queries and weights, rounded to *factors* of 16 bits.

An instruction for bytes takes each factor in two *terms*, its low byte and then its high one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.operands import CHUNK
from numkv.cpu.attention.micro_kernels import INTEGERS, micro_kernel
from numkv.cpu.compiler.structs import I64
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import CodecType
from numkv.cpu.formats.minifloats import bits_of, floats_of
from numkv.cpu.simd.dots import INT16_DOT, Dot
from numkv.cpu.simd.tiles import F32, TileType, constant, emit_splat, emitter, joined, load_as, retyped

CHANNELS = max(CHUNK, 2 * LANES)  # that are taken at a time
LARGEST_FACTOR = 127 * 256 + 127  # that two signed bytes can hold
SCORE_ERROR = 2e-3  # a quarter of the accuracy that is promised for a quantised cache


def dot_for(codec: CodecType) -> Dot:
    kernel = micro_kernel(INTEGERS)
    return (kernel.nibble_dot if codec.conversions.code_bits == 4 else None) or kernel.dot or INT16_DOT


@intrinsic
def depth_of(typing: Any, codec: CodecType) -> Any:
    """Of its dot, as a constant. A lane of four bytes holds so many terms."""
    depth = dot_for(codec).depth
    return types.IntegerLiteral(depth)(codec), emitter(lambda builder, _: I64(depth))


def terms_of(builder: Any, depth: int, vectors: Sequence[Any]) -> list[Any]:
    """Of whole numbers to which `ROUNDER` was added. Each term is in the low bits of a vector's lanes."""
    whole = bits_of(builder, joined(builder, vectors))
    high = builder.lshr(builder.add(whole, constant(whole, 128)), constant(whole, 8))  # the low byte is signed
    return [whole, high][: depth // 2]


def field_of(builder: Any, codec: CodecType, address: Any, field: int) -> Any:
    """Code number `field` of each of the dot's numbers at `address`, counting from its lowest bits."""
    dot, bits = dot_for(codec), codec.conversions.code_bits
    packed, spare = load_as(builder, dot.integers, address), dot.bits - bits
    if bits == 4:
        return builder.and_(builder.lshr(packed, constant(packed, 4 * field)), constant(packed, 15))
    return builder.ashr(builder.shl(packed, constant(packed, spare - 8 * field)), constant(packed, spare))


@intrinsic(prefer_literal=True)
def store_factors(typing: Any, depth: Any, address: Any, term_stride: Any, tile: TileType) -> Any:
    """Store, in order, whole numbers to which `ROUNDER` was added, for a dot of this `depth` (a constant)."""

    def emit(builder: Any, _: Any, address: Any, term_stride: Any, vectors: Any) -> None:
        for term in terms_of(builder, depth.literal_value, vectors):
            narrow = builder.trunc(term, retyped(term, ir.IntType(32 // depth.literal_value)))
            builder.store(narrow, builder.inttoptr(address, narrow.type.as_pointer()), align=1)
            address = builder.add(address, term_stride)

    return types.none(depth, types.int64, types.int64, tile), emitter(emit)


def add_products(
    builder: Any,
    dot: Dot,
    totals: Any,
    codes: Callable[[], Iterator[Sequence[Any]]],
    factors: Any,
    pitch: Any,
    term_stride: int,
) -> list[Any]:
    """totals[r, n] plus, for each i, the dot of codes[i][n] with the i-th lane of row r of `factors`, an address.

    `codes` emits each list as late as it can, so that few registers are in use.
    """

    def add_term(sums: list[Any], term: int) -> list[Any]:
        for index, vectors in enumerate(codes()):
            for r in range(len(sums) // len(vectors)):
                address = builder.add(builder.add(factors, builder.mul(pitch, I64(r))), I64(term + 4 * index))
                lane = emit_splat(builder, load_as(builder, F32, address))
                for at, vector in enumerate(vectors, r * len(vectors)):
                    sums[at] = dot.add(builder, sums[at], vector, lane)
        return sums

    if dot.bits == 16:
        return add_term(list(totals), 0)
    highs = [bits_of(builder, each) for each in add_term([each.type(None) for each in totals], term_stride)]
    shifted = (builder.shl(high, constant(high, 8)) for high in highs)
    return add_term(
        [floats_of(builder, builder.add(bits_of(builder, a), b)) for a, b in zip(totals, shifted, strict=True)], 0
    )
