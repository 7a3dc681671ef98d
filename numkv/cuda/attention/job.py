"""What an attention kernel is given, and how it finds its rows and keys.

A *row* is one query of one head. The rows that share a KV head are numbered by query, and then by head of the group.
A thread block takes one *piece* (some rows of a sequence, and a range of its keys) for one KV head.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numkv.core.formats import BFLOAT16, BOOL, FLOAT16, FLOAT32, Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import Divisor, split32
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Float32, Int32, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import Tile
from numkv.cuda.formats.channels import steps_row
from numkv.cuda.formats.codes import code_of, switch
from numkv.cuda.formats.items import load_value
from numkv.cuda.formats.rows import Rows, row_address

VALUE_LANE = 16  # In `locate`, the lanes below this one find keys, and the others values.


class Side(NamedTuple):
    """The keys or the values. `width` is `dim` with any padding. In int4, `channel_offset` finds a chunk.

    A side that is scaled by channel has `steps`, and neither `scales` nor `groups`.
    """

    rows: Rows
    scales: Rows
    groups: Rows
    steps: Rows
    dim: Int32
    width: Int32
    rotated: Int32


class Job(NamedTuple):
    """Whatever is absent has address 0. `zeros` is 16 zero bytes, read in place of all that must not be read.

    Each piece is taken for `kv_heads` heads: for all, or for one if the heads have tables of their own.
    """

    query: Rows
    keys: Side
    values: Side
    out: Rows
    lse: Rows
    mask: Rows
    slopes: Address
    sinks: Address
    scale: Float32
    softcap: Float32
    left: Int32
    right: Int32
    tables: Address
    block_size: Divisor
    kv_heads: Int32
    group: Int32
    zeros: Address
    partials: Address


class Piece(NamedTuple):
    """`partial` is the first row of partial results, or negative if the keys are not split.

    `table` is the entry at which the sequence's block table starts. A plan holds the first `kv_head` of the piece, and
    counts partial rows for one head.
    """

    sequence: int
    first_token: int
    first_position: int
    first_row: int
    rows: int
    start: int
    stop: int
    partial: int
    table: int
    kv_head: int


PIECE_BYTES = 48  # Padded, to be loaded in vectors.


class Slot(NamedTuple):
    """Where a key is cached. The token is negative for a key outside the piece."""

    block: int
    token: int


@device
def load_piece(job: Job, pieces: int, item: int) -> Piece:
    index, head = ptx.divmod32(item, job.kv_heads)
    a, b, c, d = ptx.load128_nc(pieces + index * PIECE_BYTES)
    e, f, g, h = ptx.load128_nc(pieces + index * PIECE_BYTES + 16)
    table, first_head = ptx.load64_nc(pieces + index * PIECE_BYTES + 32)
    partial, kv_head = i32(i32(h) * job.kv_heads + head), i32(first_head + head)
    return Piece(i32(a), i32(b), i32(c), i32(d), i32(e), i32(f), i32(g), partial, i32(table), kv_head)


@device
def with_rows(piece: Piece, first_row: int, rows: int) -> Piece:
    sequence, first_token, first_position, _, _, start, stop, partial, table, kv_head = piece
    return Piece(sequence, first_token, first_position, i32(first_row), i32(rows), start, stop, partial, table, kv_head)


@device
def query_and_head(job: Job, piece: Piece, row: int) -> tuple[int, int]:
    query, member = ptx.divmod32(piece.first_row + row, job.group)
    return query, i32(piece.kv_head * job.group + member)


@device
def position_of(job: Job, piece: Piece, row: int) -> int:
    return i32(piece.first_position + query_and_head(job, piece, row)[0])


@device
def row_in(array: Rows, job: Job, piece: Piece, row: int) -> int:
    """A row's address in an array that is shaped like the query."""
    query, head = query_and_head(job, piece, row)
    return row_address(array, piece.sequence, i32(piece.first_token + query), head)


@device
def query_address(job: Job, piece: Piece, row: int) -> int:
    return row_in(job.query, job, piece, row) if row < piece.rows else 0


@device
def or_zeros(job: Job, address: int, wanted: bool) -> int:
    """Choosing the address, where a branch would skip the load, keeps many loads in flight."""
    return address if wanted else job.zeros


@device
def look_up(job: Job, piece: Piece, key: int) -> Slot:
    entry, token = split32(key, job.block_size)
    inside = i32(key) < piece.stop
    address = job.tables + i64(u32(piece.table + entry)) * 8
    return Slot(ptx.load_i64_nc(or_zeros(job, address, inside)), token if inside else i32(-1))


@device
def unless_hidden(job: Job, piece: Piece, key: int, slot: Slot) -> Slot:
    """A piece of rounded keys may start before the window. Those keys are not read, since a value may be NaN."""
    return Slot(slot.block, slot.token if i32(key + job.left) >= position_of(job, piece, 0) else i32(-1))


@device
def _address_on_side(keys: Rows, values: Rows, piece: Piece, slot: Slot) -> int:
    rows = keys if ptx.lane_index() < VALUE_LANE else values
    return row_address(rows, slot.block, u32(slot.token), piece.kv_head)


@device
def locate(job: Job, piece: Piece, slot: Slot) -> int:
    """The address of the slot's key or, from `VALUE_LANE` on, of its value; 0 outside the piece."""
    # Both are computed: a loop would keep the chosen strides in registers, which the 16-bit kernels cannot spare.
    key = row_address(job.keys.rows, slot.block, u32(slot.token), piece.kv_head)
    value = row_address(job.values.rows, slot.block, u32(slot.token), piece.kv_head)
    return (key if ptx.lane_index() < VALUE_LANE else value) if slot.token >= 0 else 0


@device
def locate_groups(job: Job, piece: Piece, slot: Slot) -> int:
    """The address of the groups of what `locate` finds, if it has any; 0 outside the piece."""
    address = _address_on_side(job.keys.groups, job.values.groups, piece, slot)
    return address if slot.token >= 0 else 0


@device
def locate_steps(job: Job, piece: Piece, slot: Slot) -> int:
    """Likewise, that of the steps."""
    address = _address_on_side(job.keys.steps, job.values.steps, piece, Slot(slot.block, steps_row(slot.token)))
    return address if slot.token >= 0 else 0


@device
def load_scale(job: Job, piece: Piece, slot: Slot) -> float:
    """The scale of what `locate` finds; 0 outside the piece."""
    scales = job.keys.scales if ptx.lane_index() < VALUE_LANE else job.values.scales
    address = _address_on_side(job.keys.scales, job.values.scales, piece, slot) + piece.sequence * scales.channel_stride
    scale = ptx.load_f32_nc(or_zeros(job, address, (slot.token >= 0) & (scales.address != 0)))
    return scale if scales.address else f32(1)


@device
def address_from(address: int, lane: int) -> int:
    """Another lane's address."""
    return i64(ptx.shuffle_from_i32(address >> 32, lane)) << 32 | i64(u32(ptx.shuffle_from_i32(address, lane)))


def gatherer(common: Iterable[Format], otherwise: Any) -> Any:
    """A `switch` that loads a value from each address. One branch on the format lets the loads overlap."""

    def loader(code: int) -> Any:
        @device
        def load_each(addresses: Tile, values: Tile) -> None:
            for i in unroll(len(values[()])):
                values[i] = load_value(code, addresses[i])

        return load_each

    return switch({stored: loader(i32(code_of(stored))) for stored in common}, otherwise)


@device
def _load_in_turn(code: int, tiles: tuple[Tile, Tile]) -> None:
    """The rare formats share one copy of the code. Registers cannot be indexed, so they move past it."""
    addresses, values = tiles
    last = len(values[()]) - 1
    for _ in loop(last + 1):
        value = load_value(code, addresses[0])
        for i in unroll(last):
            addresses[i], values[i] = addresses[i + 1], values[i + 1]
        values[last] = value


# `gather(code, (addresses, values))` serves queries and masks. It spoils the addresses.
gather = gatherer([FLOAT16, BFLOAT16, FLOAT32, BOOL], _load_in_turn)
