"""Moving tokens from slots of one array to slots of another, bit for bit: the heart of every write, read and copy."""

import operator
from typing import Any, NamedTuple

from numkv.core.formats import Format
from numkv.core.operands import Array, Indices
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, Divisor, blocks_for, divisor, grid_thread, split
from numkv.cuda.compiler.jit import device, kernel
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import Address, Int32, Int64, i32, i64
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.rows import NO_ROWS, Rows, channel_offset, describe_as, row_address, widest_access
from numkv.cuda.runtime.queue import Queue

# A thread copies the same piece of this many tokens. Its loads overlap, and it finds its place in a row only once.
TOKENS = 4
Slots = tuple[int, ...]  # Or addresses: one for each of those tokens.


class Side(NamedTuple):
    """`slots` is the address of an int64 for each token. Without it, token t is at slot t."""

    rows: Rows
    block_size: Divisor
    slots: Address


class Move(NamedTuple):
    """A thread takes one of a head's `pieces`, and so one of a token's `columns`, of `tokens_each` tokens.

    A negative target slot is skipped.
    """

    source: Side
    target: Side
    tokens: Int64
    columns: Divisor
    pieces: Divisor
    piece_bytes: Int32 = 0
    item_shift: Int32 = 0
    tokens_each: Int32 = TOKENS


def move_of(source: Side, target: Side, tokens: int, heads: int, pieces: int, **rest: int) -> Move:
    columns = divisor(heads * pieces)
    return Move(source=source, target=target, tokens=tokens, columns=columns, pieces=divisor(pieces), **rest)


_NO_SIDE = Side(rows=NO_ROWS, block_size=divisor(1), slots=0)
NO_MOVE = move_of(_NO_SIDE, _NO_SIDE, tokens=0, heads=1, pieces=1)


_values_of = operator.attrgetter("values")


def resident(queue: Queue, indices: Indices) -> int:
    return queue.resident(_values_of, indices)


def side(array: Array, stored: Format | None, slots: int = 0) -> Side:
    """An array whose bits are only copied needs no format."""
    block_size = array.shape[0 if array.ndim == 3 else 1]
    return Side(rows=describe_as(array, stored), block_size=divisor(block_size), slots=slots)


def bit_copy(source: Side, target: Side, tokens: int, heads: int, channels: int, itemsize: int) -> Move:
    if not channels:
        return NO_MOVE
    width = min(widest_access(source.rows, itemsize, channels), widest_access(target.rows, itemsize, channels))
    pieces = channels * itemsize // width
    return move_of(source, target, tokens, heads, pieces, piece_bytes=width, item_shift=itemsize.bit_length() - 1)


def grid_for(*moves: Move) -> tuple[int, int]:
    """A row of thread blocks for each move. The moves that have no tokens must come last."""
    threads = [-(-move.tokens // move.tokens_each) * move.columns.value for move in moves if move.tokens]
    return blocks_for(max(threads, default=0)), len(threads)


@device
def locate(move: Move) -> tuple[int, int, int]:
    """This thread's first token, its head, and its piece of the head."""
    group, column = split(grid_thread(), move.columns)
    head, piece = split(column, move.pieces)
    return group * move.tokens_each, head, piece


@device
def slot_of(side: Side, token: int, tokens: int, past_the_end: int) -> int:
    if token >= tokens:
        return i64(past_the_end)
    return ptx.load_i64_nc(side.slots + 8 * token) if side.slots else token


@device
def load_slots(move: Move, first: int) -> tuple[Slots, Slots]:
    """Sources and targets. Past the last token a source is slot 0, so that loads need no guard, and a target is -1."""
    sources, targets = tile(TOKENS, i64(0)), tile(TOKENS, i64(0))
    for i in unroll(TOKENS):
        sources[i] = slot_of(move.source, first + i, move.tokens, 0)
        targets[i] = slot_of(move.target, first + i, move.tokens, -1)
    return sources[()], targets[()]


@device
def slot_address(rows: Rows, block_size: Divisor, slot: int, head: int) -> int:
    block, token = split(slot, block_size)
    return row_address(rows, block, token, head)


def _piece_copier(load: Any, store: Any) -> Any:
    @device
    def copy(sources: Slots, target: Side, slots: Slots, head: int, offset: int) -> None:
        pieces = tile(TOKENS, load(sources[0]))
        for i in unroll(1, TOKENS):
            pieces[i] = load(sources[i])
        for i in unroll(TOKENS):
            if slots[i] >= 0:
                store(slot_address(target.rows, target.block_size, slots[i], head) + offset, pieces[i])

    return copy


_copy128 = _piece_copier(ptx.load128, ptx.store128)
_copy64 = _piece_copier(ptx.load64, ptx.store64)
_copy32 = _piece_copier(ptx.load32, ptx.store32)
_copy16 = _piece_copier(ptx.load16, ptx.store16)
_copy8 = _piece_copier(ptx.load8, ptx.store8)


@device
def copy_bits(move: Move) -> None:
    first, head, piece = locate(move)
    if first >= move.tokens:
        return
    source, width = move.source, i32(move.piece_bytes)
    source_slots, target_slots = load_slots(move, first)
    channel = piece * width >> move.item_shift
    within_item = piece * width - (channel << move.item_shift)  # A piece of a misaligned array is less than an item.
    sources = tile(TOKENS, channel_offset(source.rows, channel) + within_item)
    for i in unroll(TOKENS):
        sources[i] += slot_address(source.rows, source.block_size, source_slots[i], head)
    job = sources[()], move.target, target_slots, head, channel_offset(move.target.rows, channel) + within_item
    if width == 16:
        _copy128(*job)
    elif width == 8:
        _copy64(*job)
    elif width == 4:
        _copy32(*job)
    elif width == 2:
        _copy16(*job)
    else:
        _copy8(*job)


@kernel(threads=THREADS)
def copy_tokens(keys: Move, values: Move) -> None:
    # A branch for each move leaves its fields in constant memory. Selecting one would copy them all to registers.
    if ptx.block_y() == 0:
        copy_bits(keys)
    else:
        copy_bits(values)
