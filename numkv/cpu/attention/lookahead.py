"""Prefetching the next run of keys while this one is computed on.

Its lines are asked for in the order of their addresses, whatever order the arithmetic will take them in: that
keeps the hardware's stream prefetcher engaged, and reads half as fast again as prefetching down the columns.
The run's two halves take turns, since two streams keep more reads in flight than one.
"""

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import Ints, MutableStruct, Rows
from numkv.cpu.formats.rows import row_address
from numkv.cpu.formats.scales import Scaling
from numkv.cpu.simd.tiles import prefetch

LEAD = 3 * TILE  # how many keys ahead rounded blocks are fetched. From 2 to 6 tiles is about as quick


class Lookahead(MutableStruct):
    """A place in some contiguous segments of memory that are `stride` bytes apart."""

    address: int
    segment: int
    segment_bytes: int
    stride: int
    segments_left: int
    to_second_half: int
    second_is_next: int
    paused: int


@inlined
def aim(ahead: Lookahead, rows: Rows, address: int, tokens: int, heads: int) -> None:
    """Point at the rows of some tokens and heads, of which the first is at `address`."""
    row_bytes = rows.dim // CHUNK * rows.chunk_bytes
    if rows.dim > CHUNK and rows.chunk_stride != rows.chunk_bytes:
        size, stride, segments = tokens * rows.chunk_bytes, rows.chunk_stride, heads * rows.dim // CHUNK
    elif rows.token_stride == row_bytes:
        size, stride, segments = tokens * row_bytes, rows.head_stride, heads
    else:
        size, stride, segments = heads * row_bytes, rows.token_stride, tokens
    if stride == size or segments == 1:
        size, segments = size * segments // 2, 1
        ahead.to_second_half = size
    else:
        segments = (segments + 1) // 2
        ahead.to_second_half = segments * stride
    ahead.second_is_next = 0
    ahead.address, ahead.segment = address, address
    ahead.segment_bytes, ahead.stride, ahead.segments_left = size, stride, segments


@inlined
def aim_at(ahead: Lookahead, address: int) -> None:
    """Point at memory that one `advance` will take whole."""
    ahead.address, ahead.segments_left, ahead.second_is_next = address, 1, 0


@inlined
def advance(ahead: Lookahead, nbytes: int, spent: int) -> int:
    """The address of the next `nbytes` to prefetch; once there are none, `spent`."""
    address = ahead.address
    if ahead.paused or not ahead.segments_left:
        return spent
    ahead.second_is_next ^= 1
    if ahead.second_is_next:
        return address
    ahead.address = address + nbytes
    if ahead.address >= ahead.segment + ahead.segment_bytes:
        ahead.address = ahead.segment = ahead.segment + ahead.stride
        ahead.segments_left -= 1
    return address + ahead.to_second_half


@inlined
def fetch(ahead: Lookahead, nbytes: int) -> None:
    if ahead.segments_left:
        first = advance(ahead, nbytes, 0)
        for line in range(first, first + nbytes, 64):
            prefetch(line)


@inlined
def prefetch_scales(scaling: Scaling, block: int, token: int, head: int, tokens: int) -> None:
    measured = scaling.groups if scaling.groups.address else scaling.scales
    if scaling.by_channel:
        token, tokens = 2 * (token // TILE), 2
    first = row_address(measured, block, token, head)
    for line in range(first, first + tokens * measured.token_stride, 64):
        prefetch(line)


@inlined
def place_of(rows: Rows, table: Ints, key: int, head: int) -> int:
    """Where the key's share of a head's rounded block starts, however its bytes lie in that."""
    entry, token = divmod(key, rows.block_size)
    return int(row_address(rows, table[entry], 0, head) + token * (rows.dim // CHUNK) * rows.chunk_bytes)


@inlined
def prefetch_lead(rows: Rows, table: Ints, head: int, start: int, stop: int) -> None:
    """The first rounded keys, which no earlier sweep has asked for."""
    for key in range(start, min(start + LEAD, stop), TILE):
        first = place_of(rows, table, key, head)
        for line in range(first, first + TILE * (rows.dim // CHUNK) * rows.chunk_bytes, 64):
            prefetch(line)
