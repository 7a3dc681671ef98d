"""The kernel behind every write, read and block copy: it moves tokens from slots of one array to slots of another."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import I8, I32, I64, Floats, Ints, Rows, Strided, address_of
from numkv.cpu.formats.rows import channel_offset, row_address, row_floats
from numkv.cpu.formats.scales import UNSCALED, Scaling
from numkv.cpu.runtime.kernel import Kernel, Launched
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.tiles import emitter, prefetch

_TOKENS_PER_ITEM, _ROWS_PER_ITEM, _ROWS_AHEAD = 64, 512, 16
_BYTES_PER_NANOSECOND = 8
_STREAMED_BYTES = 2**22  # so much would not stay in a core's caches anyway
_LINE = 64


class Move(NamedTuple):
    """Bits are copied unless there is a `widen`. A move without a source is skipped."""

    source: Strided
    target: Strided
    widen: int = 0
    narrow: int = 0
    scaling: Scaling = UNSCALED
    rescale: int = 0
    reads: int = False  # whether the scaling is the source's


NO_MOVE = Move(source=None, target=None)


class Transfer(NamedTuple):
    """Without slots, token t is at slot t."""

    keys: Move
    values: Move
    source_slots: Ints
    target_slots: Ints
    tokens: int
    streams: int  # whether copies bypass the processor's caches
    plain_rows: int


@intrinsic(prefer_literal=True)
def _copy_exactly(typing: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(builder: Any, source: Any, target: Any, _: Any) -> None:
        pointer = ir.VectorType(I8, size.literal_value).as_pointer()
        builder.store(builder.load(builder.inttoptr(source, pointer), align=1), builder.inttoptr(target, pointer), 1)

    return types.none(types.int64, types.int64, size), emitter(emit)


@intrinsic
def _stream_line(typing: Any, source: Any, target: Any) -> Any:
    """Write a whole cache line straight to memory, which saves reading it first. The next dequeue orders the write."""

    def emit(builder: Any, source: Any, target: Any) -> None:
        pointer = ir.VectorType(I64, _LINE // 8).as_pointer()
        line = builder.load(builder.inttoptr(source, pointer), align=1)
        store = builder.store(line, builder.inttoptr(target, pointer), _LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none(types.int64, types.int64), emitter(emit)


@inlined
def _copy_bytes(source: int, target: int, size: int, streams: int) -> None:
    done = 0
    if streams and (target | size) % _LINE == 0:
        while done < size:
            _stream_line(source + done, target + done)
            done += _LINE
    while done + 64 <= size:
        _copy_exactly(source + done, target + done, 64)
        done += 64
    while done + 16 <= size:
        _copy_exactly(source + done, target + done, 16)
        done += 16
    while done + 2 <= size:
        _copy_exactly(source + done, target + done, 2)
        done += 2
    if done < size:
        _copy_exactly(source + done, target + done, 1)


@inlined
def _contiguous_channels(rows: Rows) -> int:
    if rows.channel_stride != rows.itemsize:
        return 1
    return rows.dim if rows.chunk_stride == CHUNK * rows.itemsize else CHUNK


@inlined
def _copy_tokens(source: Rows, read: int, target: Rows, written: int, tokens: int, streams: int) -> None:
    """Copy adjacent tokens in the order of the target's addresses, and in as few pieces as both sides allow."""
    channels = min(_contiguous_channels(source), _contiguous_channels(target))
    size = channels * source.itemsize
    outer, read_outer, written_outer = tokens, source.token_stride, target.token_stride
    inner, read_inner, written_inner = source.heads, source.head_stride, target.head_stride
    if tokens > 1 and abs(written_outer) < abs(written_inner):
        outer, read_outer, written_outer, inner, read_inner, written_inner = (
            inner, read_inner, written_inner, outer, read_outer, written_outer
        )  # fmt: skip
    if read_inner == size and written_inner == size:
        inner, size = 1, size * inner
    for piece in range(outer):
        channel = 0
        while channel < source.dim:
            first_read = read + piece * read_outer + channel_offset(source, channel)
            first_written = written + piece * written_outer + channel_offset(target, channel)
            for row in range(inner):
                _copy_bytes(first_read + row * read_inner, first_written + row * written_inner, size, streams)
            channel += channels


@helper
def _move_tokens(move: Move, source_slot: int, target_slot: int, most: int, streams: int, scratch: Floats) -> int:
    """Move up to `most` tokens of consecutive slots, as far as the end of a block, and return how many."""
    source, target = move.source, move.target
    source_block, source_token = divmod(source_slot, source.block_size)
    target_block, target_token = divmod(target_slot, target.block_size)
    read = row_address(source, source_block, source_token, 0)
    written = row_address(target, target_block, target_token, 0)
    if not move.widen:
        tokens = min(most, min(source.block_size - source_token, target.block_size - target_token))
        _copy_tokens(source, read, target, written, tokens, streams)
        return tokens
    pitch = row_floats(max(source.dim, target.dim))
    call(move.widen, source, read, source.head_stride, source.heads, source.dim, scratch, pitch, 0)
    if move.rescale:
        block, token = (source_block, source_token) if move.reads else (target_block, target_token)
        call(move.rescale, move.scaling, block, token, source.heads, source.dim, scratch, pitch)
    call(move.narrow, target, written, target.head_stride, target.heads, scratch, pitch)
    return 1


@inlined
def _slot(slots: Ints, token: int) -> int:
    return slots[token] if address_of(slots) else token


@inlined
def _place(rows: Rows, slots: Ints, token: int) -> tuple[int, int]:
    return divmod(slots[token], rows.block_size) if address_of(slots) else (0, token)


@helper
def _move_rows(job: Transfer, move: Move, first: int, stop: int) -> None:
    """Compaction's case. A row is short and seldom next to the last one, so each must cost little and come early."""
    source, target = move.source, move.target
    for token in range(first, stop):
        if address_of(job.source_slots) and token + _ROWS_AHEAD < stop:
            block, row = _place(source, job.source_slots, token + _ROWS_AHEAD)
            for at in range(0, source.dim, _LINE):
                prefetch(row_address(source, block, row, 0) + at)
        if _slot(job.target_slots, token) >= 0:
            block, row = _place(source, job.source_slots, token)
            read = row_address(source, block, row, 0)
            block, row = _place(target, job.target_slots, token)
            _copy_bytes(read, row_address(target, block, row, 0), source.dim, job.streams)


@Kernel
def transfer_tokens(job: Transfer, queue: Queue, scratch: Floats) -> None:
    if job.plain_rows:
        for first in dequeue(queue, job.tokens, _ROWS_PER_ITEM):
            _move_rows(job, job.keys, first, min(first + _ROWS_PER_ITEM, job.tokens))
            _move_rows(job, job.values, first, min(first + _ROWS_PER_ITEM, job.tokens))
        return
    for first in dequeue(queue, job.tokens, _TOKENS_PER_ITEM):
        token, stop = first, min(first + _TOKENS_PER_ITEM, job.tokens)
        while token < stop:
            source, target, run = _slot(job.source_slots, token), _slot(job.target_slots, token), 1
            if target >= 0:
                while (
                    token + run < stop
                    and _slot(job.source_slots, token + run) == source + run
                    and _slot(job.target_slots, token + run) == target + run
                ):
                    run += 1
                for side in range(2 if job.values.source.address else 1):
                    move, done = job.keys[side], 0  # the values are the next Move
                    while done < run:
                        done += _move_tokens(move, source + done, target + done, run - done, job.streams, scratch)
            token += run


def _has_plain_rows(move: Move) -> bool:
    """Whether it is the bytes of one head."""
    if move.widen or move.source is None or max(move.source.ndim, move.target.ndim) != 4:
        return False
    return all(
        rows.dtype == bool and rows.shape[-2] == 1 and rows.strides[-1] == 1 for rows in (move.source, move.target)
    )


def transfer(
    keys: Move,
    values: Move,
    source_slots: np.ndarray | None,
    target_slots: np.ndarray | None,
    tokens: int,
    nbytes: int,
) -> Launched:
    """Run two `Move`s, which together carry about `nbytes`."""
    job = Transfer(
        keys=keys,
        values=values,
        source_slots=source_slots,
        target_slots=target_slots,
        tokens=tokens,
        streams=nbytes >= _STREAMED_BYTES and target_slots is not None,
        plain_rows=_has_plain_rows(keys) and _has_plain_rows(values),
    )
    scratch = max(_scratch_floats(keys), _scratch_floats(values)) if keys.widen or values.widen else 0
    return transfer_tokens.launch(job, nbytes / _BYTES_PER_NANOSECOND, scratch)


def _scratch_floats(move: Move) -> int:
    if not move.widen:
        return 0
    _, heads, dim = (move.source if move.source.ndim == 3 else move.target).shape  # one side is a step's tokens
    return int(heads * -(-dim // GROUP) * GROUP)
