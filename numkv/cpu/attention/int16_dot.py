"""Products of int16, two in each lane: nearly twice float32's rate on x86, and exact.

The pairs and their int32 sums travel in tiles of float32, as bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.operands import CHUNK
from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import I32, I64
from numkv.cpu.compiler.target import CPU_NAME, LANES, VECTOR_UNIT
from numkv.cpu.formats.minifloats import I16, bits_of, floats_of
from numkv.cpu.simd.lanewise import lanewise
from numkv.cpu.simd.tiles import VECTOR, TileType, constant, emit_splat, emitter, retyped, shuffle

HAS_INT16_DOT = VECTOR_UNIT in ("AVX2", "AVX-512") and LANES >= 8 and CPU_NAME not in ("knl", "knm")
DECODES_IN_INT16 = HAS_INT16_DOT and 2 * LANES == CHUNK  # where a chunk of channels is one vector of int16
INT16_MAX = 2**15 - 1
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
SCORE_ERROR = 2e-3  # a quarter of the accuracy that is promised for a quantised cache
INT16_VECTOR = ir.VectorType(I16, 2 * LANES)


def multiply_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Lane n is first[2n] * second[2n] + first[2n + 1] * second[2n + 1]."""
    count = first.type.count
    sums = ir.VectorType(I32, count // 2)
    if not HAS_INT16_DOT:  # then no call takes this path
        return sums(None)
    if count == 32 and VECTOR_UNIT == "AVX2":  # AVX-512's tiles, as the tests run them
        halves = ([shuffle(builder, x, x, range(at, at + 16)) for x in (first, second)] for at in (0, 16))
        low, high = (multiply_pairs(builder, *half) for half in halves)
        return shuffle(builder, low, high, range(16))
    name = "llvm.x86.avx2.pmadd.wd" if count == 16 else "llvm.x86.avx512.pmaddw.d.512"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(sums, [first.type] * 2), name)
    return builder.call(function, [first, second])


def add_products(builder: Any, total: Any, first: Any, second: Any) -> Any:
    products = multiply_pairs(builder, builder.bitcast(first, INT16_VECTOR), builder.bitcast(second, INT16_VECTOR))
    return floats_of(builder, builder.add(bits_of(builder, total), products))


def emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Of whole numbers to which `ROUNDER` was added."""
    low, high = bits_of(builder, first), bits_of(builder, second)
    both = builder.or_(builder.and_(low, constant(low, 0xFFFF)), builder.shl(high, constant(high, 16)))
    return floats_of(builder, both)


def load_as(builder: Any, kind: Any, address: Any) -> Any:
    """From a pointer or an integer address, however it is aligned."""
    cast = builder.inttoptr if isinstance(address.type, ir.IntType) else builder.bitcast
    return builder.load(cast(address, kind.as_pointer()), align=1)


as_pairs = lanewise(2, emit_pairs)
from_sums = lanewise(1, lambda builder, sums: builder.sitofp(bits_of(builder, sums), VECTOR))


@intrinsic
def store_int16(typing: Any, pointer: Any, tile: TileType) -> Any:
    """Store, in order, whole numbers to which `ROUNDER` was added."""

    def emit(builder: Any, pointer: Any, vectors: Any) -> None:
        while len(vectors) > 1:
            twos = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [shuffle(builder, one, other, range(2 * one.type.count)) for one, other in twos]
        int16s = builder.trunc(bits_of(builder, vectors[0]), retyped(vectors[0], I16))
        builder.store(int16s, builder.bitcast(pointer, int16s.type.as_pointer()), align=1)

    return types.none(pointer, tile), emitter(emit)


@intrinsic
def add_outer_pairs(typing: Any, sums: TileType, column: Any, pitch: Any, row: TileType) -> Any:
    """`add_outer` for pairs of int16."""

    def emit(builder: Any, totals: Any, column: Any, pitch: Any, vectors: Any) -> Any:
        result: list[Any] = []
        for r in range(sums.rows):
            pair = emit_splat(builder, builder.load(builder.gep(column, [builder.mul(pitch, I64(r))])))
            result += [add_products(builder, totals[r * sums.cols + n], pair, vectors[n]) for n in range(sums.cols)]
        return result

    return sums(sums, column, types.int64, row), emitter(emit)
