"""The kernel behind every write, read and block copy: it moves tokens from slots of one array to slots of another."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.cpu.claims import Queue, claims
from numkv.cpu.jit import call, helper, inlined
from numkv.cpu.rows import channel_offset, fill, row_address, row_floats
from numkv.cpu.scales import UNSCALED, Scaling, dequantise, quantise
from numkv.cpu.simd import emitter
from numkv.cpu.structs import I8, Floats, Ints, Rows, Strided, address_of
from numkv.cpu.threads import Kernel
from numkv.formats import GROUP
from numkv.operands import CHUNK

_TOKENS_PER_ITEM = 64
_BYTES_PER_NANOSECOND = 8


class Move(NamedTuple):
    """Bits are copied unless there is a `widen`. A move without a source is skipped."""

    source: Strided
    target: Strided
    widen: int = 0
    narrow: int = 0
    scaling: Scaling = UNSCALED
    reads: int = False  # whether the scaling is the source's


NO_MOVE = Move(None, None)


class Transfer(NamedTuple):
    """Without slots, token t is at slot t."""

    keys: Move
    values: Move
    source_slots: Ints
    target_slots: Ints
    tokens: int


@intrinsic(prefer_literal=True)
def _copy_exactly(typing: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(builder: Any, source: Any, target: Any, _: Any) -> None:
        pointer = ir.VectorType(I8, size.literal_value).as_pointer()
        builder.store(builder.load(builder.inttoptr(source, pointer), align=1), builder.inttoptr(target, pointer), 1)

    return types.none(types.int64, types.int64, size), emitter(emit)


@inlined
def _copy_bytes(source: int, target: int, size: int) -> None:
    done = 0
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
def _copy_token(source: Rows, source_address: int, target: Rows, target_address: int) -> None:
    dim, itemsize, source_stride, target_stride = source.dim, source.itemsize, source.head_stride, target.head_stride
    channels = min(_contiguous_channels(source), _contiguous_channels(target))
    channel = 0
    while channel < dim:
        read, written = (
            source_address + channel_offset(source, channel),
            target_address + channel_offset(target, channel),
        )
        for head in range(source.heads):
            _copy_bytes(read + head * source_stride, written + head * target_stride, channels * itemsize)
        channel += channels


@helper
def _move_token(move: Move, source_slot: int, target_slot: int, scratch: Floats) -> None:
    source, target = move.source, move.target
    source_block, source_token = divmod(source_slot, source.block_size)
    target_block, target_token = divmod(target_slot, target.block_size)
    read = row_address(source, source_block, source_token, 0)
    written = row_address(target, target_block, target_token, 0)
    if not move.widen:
        _copy_token(source, read, target, written)
        return
    pitch = row_floats(max(source.dim, target.dim))
    call(move.widen, source, read, source.head_stride, source.heads, source.dim, scratch, pitch, 0)
    if move.scaling.limit:
        for head in range(source.heads):
            row = scratch + head * pitch
            if move.reads:
                dequantise(move.scaling, source_block, source_token, head, row, pitch)
            else:
                fill(row + row_floats(source.dim), pitch - row_floats(source.dim), np.float32(0))
                quantise(move.scaling, target_block, target_token, head, row, pitch)
    call(move.narrow, target, written, target.head_stride, target.heads, scratch, pitch)


@Kernel
def transfer_tokens(job: Transfer, queue: Queue, scratch: Floats) -> None:
    for first in claims(queue, job.tokens, _TOKENS_PER_ITEM):
        for token in range(first, min(first + _TOKENS_PER_ITEM, job.tokens)):
            source_slot = job.source_slots[token] if address_of(job.source_slots) else token
            target_slot = job.target_slots[token] if address_of(job.target_slots) else token
            if target_slot >= 0:
                _move_token(job.keys, source_slot, target_slot, scratch)
                if job.values.source.address:
                    _move_token(job.values, source_slot, target_slot, scratch)


def transfer(
    keys: tuple[Any, ...],
    values: tuple[Any, ...],
    source_slots: np.ndarray | None,
    target_slots: np.ndarray | None,
    tokens: int,
    nbytes: int,
) -> None:
    """Run two `Move`s, which together carry about `nbytes`."""
    scratch = max(_scratch_floats(keys), _scratch_floats(values)) if keys[2] or values[2] else 0
    transfer_tokens.launch((keys, values, source_slots, target_slots, tokens), nbytes / _BYTES_PER_NANOSECOND, scratch)


def _scratch_floats(move: tuple[Any, ...]) -> int:
    source, target, converts = move[:3]
    if not converts:
        return 0
    _, heads, dim = (source if source.ndim == 3 else target).shape  # one side of a conversion is a step's tokens
    return int(heads * -(-dim // GROUP) * GROUP)
