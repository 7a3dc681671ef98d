"""Joins the partial results of rows whose keys were split, always in the same order."""

from numkv.cuda.attention.job import Job, load_piece
from numkv.cuda.attention.softmax import (
    NO_PEAK,
    PARTIAL_HEADER,
    ZERO,
    conclude,
    exp,
    partial_address,
    store_channel,
)
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Int32
from numkv.cuda.compiler.tiles import tile

_THREADS = 128
_AT_ONCE = 8  # Splits whose loads a thread has in flight.


@kernel(threads=_THREADS, name="attention_merge")
def merge(job: Job, pieces: Address, most_rows: Int32) -> None:
    """A thread block takes one row. A piece's `stop` counts its splits, whose partial rows follow each other."""
    item, row = ptx.divmod32(ptx.block_x(), most_rows)
    piece = load_piece(job, pieces, item)
    if row >= piece.rows:
        return
    first = partial_address(job, piece, row)
    stride, splits = partial_address(job, piece, row + piece.rows) - first, piece.stop

    peak, total = NO_PEAK, ZERO
    for split in loop(ptx.lane_index(), splits, WARP):
        peak = ptx.fmax(peak, ptx.load_f32_nc(first + split * stride))
    peak = max_of_lanes(peak, 5)
    for split in loop(ptx.lane_index(), splits, WARP):
        total += ptx.load_f32_nc(first + split * stride + 4) * exp(ptx.load_f32_nc(first + split * stride) - peak)
    target = conclude(job, piece, row, peak, sum_of_lanes(total, 5), ptx.thread_index() == 0)

    for channel in loop(ptx.thread_index(), job.values.dim, _THREADS):
        sums = tile(_AT_ONCE, ZERO)
        for batch in loop(0, splits, _AT_ONCE):
            for i in unroll(_AT_ONCE):
                partial = first + min(batch + i, splits - 1) * stride
                term = exp(ptx.load_f32_nc(partial) - peak) * ptx.load_f32_nc(partial + PARTIAL_HEADER + channel * 4)
                sums[i] += term if batch + i < splits else ZERO
        for i in unroll(1, _AT_ONCE):
            sums[0] += sums[i]
        store_channel(target, channel, sums[0])
