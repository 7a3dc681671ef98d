"""A thread's run of 32 adjacent channels, between float32 registers and a row of any format, chosen at run time.

Two neighbouring lanes have neighbouring runs of one row. They take the vectors of both in turn and trade them, so
that each access covers whole sectors. Every lane of a warp must make each call.
"""

from typing import Any, NamedTuple

from numkv.core.formats import GROUP, Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import f32, i32, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.codecs import WRITABLE
from numkv.cuda.formats.codes import switch
from numkv.cuda.formats.items import load_bits, store_value
from numkv.cuda.formats.packs import decode_single, transposed, vector_codec
from numkv.cuda.formats.rows import VECTOR_BYTES, Rows, channel_offset

RUN = GROUP


class Run(NamedTuple):
    """It starts at `channel` of the row at the address `row`, and has nothing from `stop` on."""

    rows: Rows
    row: int
    channel: int
    stop: int


@device
def further(run: Run, channels: int) -> Run:
    return Run(run.rows, run.row, i32(run.channel + channels), run.stop)


def _vector_movers(stored: Format) -> tuple[Any, Any]:
    width, (decode, encode) = 8 * VECTOR_BYTES // stored.bits, vector_codec(stored)
    vectors, half = RUN // width, RUN // width // 2

    @device
    def place(run: Run, turn: int) -> tuple[int, bool]:
        """The address of the vector that this lane takes on a turn, and whether the row has it."""
        first, skip = i32(run.channel & ~RUN | (width if run.channel & RUN else 0)), 2 * width * turn
        return run.row + channel_offset(run.rows, first) + channel_offset(run.rows, skip), i32(first + skip) < run.stop

    @device
    def load(run: Run, values: Tile) -> None:
        words = tile(vectors, 4, u32(0))
        for turn in unroll(vectors):
            words[turn] = ptx.load128_or_zeros(*place(run, turn))
        for turn in unroll(half):
            first, second = transposed(words[turn], words[turn + half])
            decoded = decode(first) + decode(second)
            for j in unroll(2 * width):
                values[2 * width * turn + j] = decoded[j]

    @device
    def store(run: Run, values: Tile) -> None:
        for turn in unroll(half):
            parts = tile(2, width, f32(0))
            for j in unroll(2 * width):
                parts[j // width, j % width] = values[2 * width * turn + j]
            traded = transposed(encode(parts[0]), encode(parts[1]))
            for k in unroll(2):
                address, wanted = place(run, turn + k * half)
                if wanted:
                    ptx.store128(address, traded[k])

    return load, store


_MOVERS = {stored: _vector_movers(stored) for stored in WRITABLE}
_load_vectors = switch({stored: load for stored, (load, _) in _MOVERS.items()})
_store_vectors = switch({stored: store for stored, (_, store) in _MOVERS.items()})


@device
def _shift_in(values: Tile, value: float) -> None:
    """Registers cannot be indexed, so they move past one copy of the code."""
    for j in unroll(RUN - 1):
        values[j] = values[j + 1]
    values[RUN - 1] = value


@device
def load_run(run: Run, in_vectors: int, values: Tile) -> None:
    """What the row does not have becomes zeros."""
    if in_vectors:
        _load_vectors(run.rows.format, (run, values))
        return
    code = run.rows.format
    for channel in loop(run.channel, run.channel + RUN):
        address = run.row + channel_offset(run.rows, channel)
        _shift_in(values, decode_single(code, load_bits(code, address))[0] if channel < run.stop else f32(0))


@device
def store_run(run: Run, in_vectors: int, values: Tile) -> None:
    if in_vectors:
        _store_vectors(run.rows.format, (run, values))
        return
    for channel in loop(run.channel, min(run.channel + RUN, run.stop)):
        store_value(run.rows.format, run.row + channel_offset(run.rows, channel), values[0])
        _shift_in(values, f32(0))
