"""Tiles of float32 vector registers for njit code.

A tile is rows x cols vectors of LANES floats, and a vector is a 1 x 1 tile. `numkv.cpu.simd.lanewise` gives them
their arithmetic. A function that takes a tile is compiled for its shape, with the loops over it unrolled.
The IR is portable: LLVM picks the instructions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from numkv.core.operands import CHUNK
from numkv.cpu.compiler.numba_internals import AttributeTemplate, cgutils, infer_getattr
from numkv.cpu.compiler.structs import BYTE_POINTER, I32, I64
from numkv.cpu.compiler.target import INSTRUCTIONS, IS_ZEN, LANES

F32 = ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
CHUNK_VECTORS = CHUNK // LANES

Tile = Any


class TileType(types.Type):
    """Kernels see `rows`, `cols` and `chunks` (a row's length in chunks of channels) as constants."""

    def __init__(self, rows: int, cols: int, boolean: bool = False) -> None:
        self.rows, self.cols, self.boolean = rows, cols, boolean
        self.chunks = cols // CHUNK_VECTORS
        super().__init__(f"numkv.{'Mask' if boolean else 'Tile'}({rows}, {cols})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        vector = ir.VectorType(ir.IntType(1), LANES) if tile.boolean else VECTOR
        super().__init__(manager, tile, ir.ArrayType(vector, tile.rows * tile.cols))


@infer_getattr
class _TileAttributes(AttributeTemplate):
    key = TileType

    def generic_resolve(self, tile: TileType, name: str) -> Any:
        return types.literal(getattr(tile, name))


@lower_getattr_generic(TileType)
def _get_size(context: Any, builder: Any, tile: TileType, value: Any, name: str) -> Any:
    return I64(getattr(tile, name))


def emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit(builder, *args)`, which returns a value, a tile's vectors or nothing, to Numba's lowering."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tiles = [isinstance(kind, TileType) for kind in signature.args]
        unpacked = [cgutils.unpack_tuple(builder, arg) if tile else arg for arg, tile in zip(args, tiles, strict=True)]
        result = emit(builder, *unpacked)
        if result is None:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, result) if isinstance(result, list) else result

    return generate


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [like.type.element(value)] * like.type.count)


def retyped(like: Any, element: Any) -> Any:
    """The type of a vector with as many lanes as `like`."""
    return ir.VectorType(element, like.type.count)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def joined(builder: Any, vectors: Sequence[Any]) -> Any:
    """One vector of 1, 2, 4 or more."""
    while len(vectors) > 1:
        twos = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, one, other, range(2 * one.type.count)) for one, other in twos]
    return vectors[0]


def split(builder: Any, vector: Any, count: int = LANES) -> list[Any]:
    return [shuffle(builder, vector, vector, range(at, at + count)) for at in range(0, vector.type.count, count)]


def load_as(builder: Any, kind: Any, address: Any) -> Any:
    """From an integer address, however it is aligned."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def opaque(builder: Any, vector: Any, bits: int = 256) -> Any:
    """The same vector. If it fills an x86 register of `bits`, LLVM must make it as written, and in this order.

    Left to itself it merges cheap shuffles into dear ones, and regroups sums until their registers spill.
    """
    width = 32 if vector.type.element == F32 else vector.type.element.width
    if f"vpmaddwd {bits}" not in INSTRUCTIONS or vector.type.count * width != bits:
        return vector
    place = "=x,0" if bits == 256 else "=v,0"
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", place, [vector], side_effect=True)


def emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


def call_llvm(builder: Any, name: str, *args: Any) -> Any:
    """An LLVM intrinsic whose result and arguments are float32 vectors of one length."""
    kind = args[0].type
    full_name = f"llvm.{name}.v{kind.count}f32"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * len(args)), full_name), args
    )


def _vector_at(builder: Any, pointer: Any, offset: int, lanes: int = LANES) -> Any:
    return builder.bitcast(builder.gep(pointer, [I64(offset)]), ir.VectorType(F32, lanes).as_pointer())


def _row_pointers(builder: Any, pointer: Any, pitch: Any, rows: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(pitch, I64(row))]) for row in range(rows)]


def _tile_pointers(builder: Any, tile: TileType, pointer: Any, pitch: Any) -> list[Any]:
    rows = _row_pointers(builder, pointer, pitch, tile.rows)
    return [_vector_at(builder, row, col * LANES) for row in rows for col in range(tile.cols)]


@intrinsic(prefer_literal=True)
def zeros(typing: Any, rows: Any, cols: Any) -> Any:
    tile = TileType(rows.literal_value, cols.literal_value)
    return tile(rows, cols), emitter(lambda builder, *_: [ir.Constant(VECTOR, None)] * (tile.rows * tile.cols))


@intrinsic
def one_chunk_wide(typing: Any, like: TileType) -> Any:
    """Zeros with the rows of `like`."""
    vectors = [ir.Constant(VECTOR, None)] * (like.rows * CHUNK_VECTORS)
    return TileType(like.rows, CHUNK_VECTORS)(like), emitter(lambda builder, _: vectors)


@intrinsic
def one_vector_wide(typing: Any, like: TileType) -> Any:
    return TileType(like.rows, 1)(like), emitter(lambda builder, _: [ir.Constant(VECTOR, None)] * like.rows)


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return TileType(1, 1)(types.float32), emitter(lambda builder, value: [emit_splat(builder, value)])


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return TileType(1, 1)(), emitter(lambda builder: [ir.Constant(VECTOR, [float(lane) for lane in range(LANES)])])


@intrinsic
def load(typing: Any, pointer: Any) -> Any:
    return TileType(1, 1)(pointer), emitter(lambda builder, at: [builder.load(_vector_at(builder, at, 0), align=1)])


@intrinsic
def store(typing: Any, pointer: Any, tile: TileType) -> Any:
    """Store a tile's vectors one after the other."""

    def emit(builder: Any, pointer: Any, vectors: Any) -> None:
        for index, vector in enumerate(vectors):
            builder.store(vector, _vector_at(builder, pointer, index * LANES), align=1)

    return types.none(pointer, tile), emitter(emit)


@intrinsic
def load_tile(typing: Any, like: TileType, pointer: Any, pitch: Any) -> Any:
    """A tile shaped like `like`, whose rows are `pitch` floats apart."""

    def emit(builder: Any, _: Any, pointer: Any, pitch: Any) -> Any:
        return [builder.load(at, align=1) for at in _tile_pointers(builder, like, pointer, pitch)]

    return like(like, pointer, types.int64), emitter(emit)


@intrinsic
def load_column(typing: Any, like: TileType, pointer: Any, pitch: Any) -> Any:
    """A number for each row of `like`, in every lane."""

    def emit(builder: Any, _: Any, pointer: Any, pitch: Any) -> Any:
        return [emit_splat(builder, builder.load(at)) for at in _row_pointers(builder, pointer, pitch, like.rows)]

    return TileType(like.rows, 1)(like, pointer, types.int64), emitter(emit)


@intrinsic
def store_tile(typing: Any, pointer: Any, pitch: Any, tile: TileType) -> Any:
    def emit(builder: Any, pointer: Any, pitch: Any, vectors: Any) -> None:
        for vector, at in zip(vectors, _tile_pointers(builder, tile, pointer, pitch), strict=True):
            builder.store(vector, at, align=1)

    return types.none(pointer, types.int64, tile), emitter(emit)


def outer_adder(add: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """`add_outer` with another product: `add(builder, total, first, second)`."""

    def add_outer(typing: Any, sums: TileType, column: Any, pitch: Any, row: TileType) -> Any:
        def emit(builder: Any, totals: Any, column: Any, pitch: Any, vectors: Any) -> Any:
            result: list[Any] = []
            for at in _row_pointers(builder, column, pitch, sums.rows):
                weight = emit_splat(builder, builder.load(at))
                for vector in vectors:
                    result.append(add(builder, totals[len(result)], weight, vector))
            return result

        return sums(sums, column, types.int64, row), emitter(emit)

    return intrinsic(add_outer)


# sums[r] + column[r * pitch] * row, where `row` is any tile of sums.cols vectors.
add_outer = outer_adder(lambda builder, total, first, second: call_llvm(builder, "fmuladd", first, second, total))


@intrinsic
def add_dots(typing: Any, sums: TileType, left: Any, pitch: Any, right: TileType) -> Any:
    """sums[r, n] + left[r] * right[n], whose lanes are not yet added up. `left` is a pointer, and `right` a tile."""

    def emit(builder: Any, totals: Any, left: Any, pitch: Any, vectors: Any) -> Any:
        result = list(totals)
        for part in range(right.cols):
            for r, row in enumerate(_row_pointers(builder, left, pitch, sums.rows)):
                factor = builder.load(_vector_at(builder, row, part * LANES), align=1)
                for n in range(sums.cols):
                    at = r * sums.cols + n
                    result[at] = call_llvm(builder, "fmuladd", factor, vectors[n * right.cols + part], result[at])
        return result

    return sums(sums, left, types.int64, right), emitter(emit)


def _fold(builder: Any, vector: Any, lanes: int, combine: Callable[..., Any]) -> Any:
    """Combine a vector's halves until `lanes` are left."""
    while (count := vector.type.count) > lanes:
        halves = (shuffle(builder, vector, vector, range(start, start + count // 2)) for start in (0, count // 2))
        vector = combine(builder, *halves)
    return vector


def _add(builder: Any, first: Any, second: Any) -> Any:
    return builder.fadd(first, second)


def _merged_sums(builder: Any, vectors: Sequence[Any]) -> Any:
    """Of n vectors, one whose lanes i, i + n, ... add up to the sum of vector i's lanes.

    Shuffles stay within 128 bits while they can: those are the cheap ones.
    """
    half = len(vectors) // 2
    if not half:
        return vectors[0]
    if half == 1:
        patterns = [[0, LANES, 1, LANES + 1], [2, LANES + 2, 3, LANES + 3]]
    else:
        patterns = [[*range(at, at + half), *range(LANES + at, LANES + at + half)] for at in (0, half)]
    first, second = _merged_sums(builder, vectors[:half]), _merged_sums(builder, vectors[half:])
    picks = ([base + lane for base in range(0, LANES, len(pattern)) for lane in pattern] for pattern in patterns)
    return builder.fadd(*(shuffle(builder, first, second, pick) for pick in picks))


@intrinsic
def lane_sums(typing: Any, pointer: Any) -> Any:
    """Lane n is the sum of the lanes of the n-th vector at `pointer`."""

    def emit(builder: Any, pointer: Any) -> Any:
        vectors = [builder.load(_vector_at(builder, pointer, n * LANES), align=1) for n in range(LANES)]
        return [_merged_sums(builder, vectors)]

    return TileType(1, 1)(pointer), emitter(emit)


@intrinsic
def store_lane_sums(typing: Any, pointer: Any, pitch: Any, tile: TileType) -> Any:
    """pointer[r * pitch + n] = the sum of the lanes of tile[r, n], for a tile of 1, 2 or 4 columns."""

    def emit(builder: Any, pointer: Any, pitch: Any, vectors: Any) -> None:
        padded = [*vectors, *vectors[-1:] * 3]
        sums = [_fold(builder, _merged_sums(builder, padded[at : at + 4]), 4, _add) for at in range(0, len(vectors), 4)]
        for r, row in enumerate(_row_pointers(builder, pointer, pitch, tile.rows)):
            quad, first = divmod(r * tile.cols, 4)
            part = shuffle(builder, sums[quad], sums[quad], range(first, first + tile.cols))
            builder.store(part, _vector_at(builder, row, 0, tile.cols), align=1)

    return types.none(pointer, types.int64, tile), emitter(emit)


def larger(builder: Any, first: Any, second: Any) -> Any:
    """`second` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def smaller(builder: Any, first: Any, second: Any) -> Any:
    """`second` if either is NaN."""
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


def _reduction(combine: Callable[..., Any]) -> Any:
    def reduce_lanes(typing: Any, tile: TileType) -> Any:
        def emit(builder: Any, vectors: Any) -> Any:
            vector = functools.reduce(functools.partial(combine, builder), vectors)
            return builder.extract_element(_fold(builder, vector, 1, combine), I32(0))

        return types.float32(tile), emitter(emit)

    return intrinsic(reduce_lanes)


sum_lanes = _reduction(_add)
max_lanes = _reduction(larger)


@intrinsic
def hadamard(typing: Any, row: TileType) -> Any:
    """The Walsh-Hadamard transform of a row of vectors, in Sylvester's order and not normalised."""

    def emit(builder: Any, vectors: Any) -> Any:
        for bit in (1 << level for level in range((LANES - 1).bit_length())):
            signs = VECTOR([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            partners = [shuffle(builder, own, own, [lane ^ bit for lane in range(LANES)]) for own in vectors]
            vectors = [call_llvm(builder, "fmuladd", own, signs, partners[at]) for at, own in enumerate(vectors)]
        for bit in (1 << level for level in range((row.cols - 1).bit_length())):
            combine = builder.fadd, builder.fsub
            vectors = [combine[bool(at & bit)](vectors[at & ~bit], vectors[at | bit]) for at in range(row.cols)]
        return vectors

    return row(row), emitter(emit)


def _emit_reorder(builder: Any, pointer: Any, order: Sequence[int]) -> None:
    """The float at `order[i]` goes to place i."""
    at = _vector_at(builder, pointer, 0, len(order))
    floats = builder.load(at, align=1)
    builder.store(shuffle(builder, floats, floats, order), at, align=1)


def reordering(order: Sequence[int]) -> Any:
    """A function that reorders the floats at a pointer."""
    return intrinsic(lambda typing, at: (types.none(at), emitter(functools.partial(_emit_reorder, order=order))))


def emit_prefetch(builder: Any, address: Any, nbytes: int = 1) -> Any:
    """Start to fetch some bytes, and return the address after them. Any address is safe."""
    kind = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, locality, data = I32(0), I32(3 if IS_ZEN else 2), I32(1)  # into the L1 cache on Zen, and else into L2
    for line in range(0, nbytes, 64):
        builder.call(function, [builder.inttoptr(builder.add(address, I64(line)), BYTE_POINTER), read, locality, data])
    return builder.add(address, I64(nbytes))


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    return types.int64(types.int64), emitter(emit_prefetch)
