"""Copying whole blocks on one device: keys, values and their scales in one launch."""

import math
from collections.abc import Sequence

from numkv.core.operands import CHUNK, Array, Indices, block_slots
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, divisor
from numkv.cuda.compiler.jit import kernel
from numkv.cuda.formats.rows import Rows, channels_of
from numkv.cuda.kernels.transfer import NO_MOVE, Move, Side, bit_copy, copy_bits, grid_for, resident, side
from numkv.cuda.runtime.queue import Queue, call


@kernel(threads=THREADS)
def copy_planes(first: Move, second: Move, third: Move, fourth: Move) -> None:
    if ptx.block_y() == 0:
        copy_bits(first)
    elif ptx.block_y() == 1:
        copy_bits(second)
    elif ptx.block_y() == 2:
        copy_bits(third)
    else:
        copy_bits(fourth)


def _is_one_run(source: Array, target: Array) -> bool:
    """Whether a block has no gaps, and the same order of bytes in both arrays."""
    if source.ndim != target.ndim:
        return False
    run, axes = source.itemsize, zip(source.strides[1:], target.strides[1:], source.shape[1:], strict=True)
    for stride, target_stride, size in sorted(axes):
        if size > 1 and not stride == target_stride == run:
            return False
        run *= size
    return True


def _as_runs(queue: Queue, array: Array, blocks: Indices) -> Side:
    """Each block as a single row of bytes, which moves in vectors whatever the layout and the head size."""
    rows = Rows(address=array.address, block_stride=array.strides[0], chunk_stride=CHUNK, channel_stride=1)
    return Side(rows=rows, block_size=divisor(1), slots=resident(queue, blocks))


def _as_tokens(queue: Queue, array: Array, blocks: Indices) -> Side:
    return side(array, None, queue.resident(block_slots, blocks, array.shape[1]))


def _move(queue: Queue, source: Array, target: Array, src: Indices, dst: Indices) -> Move:
    blocks, (block_size, heads) = len(src.values), source.shape[1:3]
    if _is_one_run(source, target):
        nbytes = math.prod(source.shape[1:]) * source.itemsize
        return bit_copy(_as_runs(queue, source, src), _as_runs(queue, target, dst), blocks, 1, nbytes, 1)
    sides = _as_tokens(queue, source, src), _as_tokens(queue, target, dst)
    return bit_copy(*sides, blocks * block_size, heads, channels_of(source), source.itemsize)


def copy_blocks(sources: Sequence[Array], targets: Sequence[Array], src: Indices, dst: Indices) -> None:
    with call(*sources, *targets) as queue:
        moves = [_move(queue, source, target, src, dst) for source, target in zip(sources, targets, strict=True)]
        first, second, third, fourth = moves + [NO_MOVE] * (4 - len(moves))
        queue.launch(copy_planes, grid_for(*moves), 0, first=first, second=second, third=third, fourth=fourth)
