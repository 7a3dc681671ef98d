"""Loads that give each lane a row of an array. Rows are `stride` bytes apart; lanes after number `last` repeat it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import I32, I64, Floats, Rows
from numkv.cpu.compiler.target import LANES
from numkv.cpu.simd.tiles import F32, VECTOR, TileType, emitter, joined, load_as, shuffle, store, store_tile


def lane_addresses(builder: Any, first: Any, stride: Any, last: Any, count: int = LANES) -> list[Any]:
    numbers = [builder.select(builder.icmp_signed("<", last, I64(at)), last, I64(at)) for at in range(1, count)]
    return [first, *(builder.add(first, builder.mul(stride, number)) for number in numbers)]


@intrinsic
def gather(typing: Any, address: Any, stride: Any, last: Any) -> Any:
    """A vector with a float of each row."""

    def emit(builder: Any, *where: Any) -> Any:
        vector = ir.Constant(VECTOR, ir.Undefined)
        for lane, at in enumerate(lane_addresses(builder, *where)):
            vector = builder.insert_element(vector, load_as(builder, F32, at), I32(lane))
        return [vector]

    return TileType(1, 1)(*[types.int64] * 3), emitter(emit)


def _transposed(builder: Any, spans: list[Any]) -> list[Any]:
    """Shuffles within 128 bits are the cheap ones."""

    def zipped(first: Any, second: Any, lanes: list[int]) -> list[Any]:
        return [shuffle(builder, first, second, [b + h + n for b in range(0, LANES, 4) for n in lanes]) for h in (0, 2)]

    rows = [joined(builder, spans[at::4]) for at in range(4)]
    singly, in_twos = [0, LANES, 1, LANES + 1], [0, 1, LANES, LANES + 1]
    firsts, seconds = zipped(rows[0], rows[1], singly), zipped(rows[2], rows[3], singly)
    return [column for one, other in zip(firsts, seconds, strict=True) for column in zipped(one, other, in_twos)]


@intrinsic
def gather_four(typing: Any, address: Any, stride: Any, last: Any) -> Any:
    """Four vectors, from four adjacent floats of each row. It costs about as much as one `gather`."""

    def emit(builder: Any, *where: Any) -> Any:
        spans = [load_as(builder, ir.VectorType(I32, 4), each) for each in lane_addresses(builder, *where)]
        return [builder.bitcast(column, VECTOR) for column in _transposed(builder, spans)]

    return TileType(4, 1)(*[types.int64] * 3), emitter(emit)


@inlined
def gather_columns(address: int, stride: int, last: int, step: int, columns: int, floats: Floats, pitch: int) -> None:
    """Store a vector for each of some columns, which are `step` bytes apart, `pitch` floats apart."""
    while columns >= 4 and step == 4:
        store_tile(floats, pitch, gather_four(address, stride, last))
        address, floats, columns = address + 16, floats + 4 * pitch, columns - 4
    while columns > 0:
        store(floats, gather(address, stride, last))
        address, floats, columns = address + step, floats + pitch, columns - 1


@inlined
def gather_channels(rows: Rows, address: int, last: int, channels: int, floats: Floats, pitch: int) -> None:
    """The same, for some channels of the tokens at `address`."""
    gather_columns(address, rows.token_stride, last, rows.channel_stride, channels, floats, pitch)
