"""What the kernels share of the softmax: shaping scores, and finishing rows.

A row's state is its *peak*, the *total* of `exp(score - peak)`, and the sum of values under those weights.
Where weights times their values' scales go through float16, they and the sum are in units of the row's *bound*.
"""

import math
from typing import NamedTuple

import numpy as np

from numkv.cuda.attention.job import Job, Piece, gather, or_zeros, position_of, query_and_head, row_in
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.lanes import max_of_lanes
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import f32, i32
from numkv.cuda.compiler.tiles import Tile
from numkv.cuda.formats.codes import FLOAT32
from numkv.cuda.formats.items import store_value
from numkv.cuda.formats.rotation import rotate_back

# The peak of a row that has seen no key. Being finite, it makes exp(-inf - peak) zero and not NaN.
NO_PEAK = np.finfo(np.float32).min
HIDDEN, ZERO, ONE = f32("-inf"), f32(0), f32(1)
LOG2_E, LN_2 = f32(math.log2(math.e)), f32(math.log(2))
_LEAST_BOUND, _GREATEST_BOUND = f32(2.0**-110), f32(2.0**126)  # Both have a reciprocal, with room to be lifted.
SLACK = 8  # A weight may pass its row's peak or bound by this many powers of two before the sums are rescaled.
PARTIAL_HEADER = 16  # A partial row's peak and total, and padding that aligns its sums.


class Row(NamedTuple):
    """What shapes a row's scores. It sees the keys from `start` to `stop`."""

    start: int
    stop: int
    position: int
    slope: float
    mask: int


class Target(NamedTuple):
    """Where a row's sums go, and what they are multiplied by on the way."""

    address: int
    stride: int
    format: int
    factor: float


@device
def exp(difference: float) -> float:
    """Subtract the peak first: the lowest float, as a mask, would overflow in base 2."""
    return ptx.exp2(difference * LOG2_E)


@device
def tanh(x: float) -> float:
    """The hardware's is good to 11 bits. Near 0, where the closed form cancels, this takes the series."""
    square = x * x
    series = f32(-1 / 3) + square * (f32(2 / 15) + square * (f32(-17 / 315) + square * f32(62 / 2835)))
    closed = ONE - f32(2) * ptx.reciprocal(ptx.exp2(x * f32(2 * LOG2_E)) + ONE)
    return x + x * square * series if square < f32(0.09) else closed


@device
def outgrows(highest: float, bound: float) -> bool:
    return ptx.fmax(highest * f32(2.0**-SLACK), _LEAST_BOUND) > bound


@device
def raise_bound(bound: float, highest: float) -> tuple[float, float]:
    """A bound that also covers the highest scaled weight of four lanes, and by how much the sum shrinks under it."""
    raised = ptx.fmin(ptx.fmax(ptx.fmax(bound, max_of_lanes(highest, 2)), _LEAST_BOUND), _GREATEST_BOUND)
    return raised, bound * ptx.reciprocal(raised)


@device
def describe_row(job: Job, piece: Piece, row: int) -> Row:
    """A row beyond the piece's last sees nothing."""
    position, real = position_of(job, piece, row), row < piece.rows
    stop = min(piece.stop, i32(position + job.right + 1)) if real else i32(0)
    slope = ptx.load_f32_nc(
        or_zeros(job, job.slopes + query_and_head(job, piece, row)[1] * 4, real & (job.slopes != 0))
    )
    return Row(i32(position - job.left), stop, position, slope, row_in(job.mask, job, piece, row))


@device
def needs_shaping(job: Job) -> bool:
    return (job.softcap != ZERO) | (job.slopes != 0) | (job.mask.address != 0)


@device
def plain_keys(job: Job, piece: Piece, earliest: int, latest: int, plain: bool) -> tuple[int, int]:
    """The range of keys that the queries at all these positions see; none, unless their scores are `plain`."""
    return i32(latest - job.left), i32(min(earliest + job.right + 1, piece.stop) if plain else 0)


@device
def sees(row: Row, key: int) -> bool:
    return (i32(key) >= row.start) & (i32(key) < row.stop)


@device
def shape(job: Job, row: Row, keys: Tile, scores: Tile, addresses: Tile, biases: Tile) -> None:
    """Softcap, ALiBi, the mask and then the visible range, on scaled scores. The last two tiles are to work in."""
    count = len(scores[()])
    if job.softcap != ZERO:
        inverse = ptx.reciprocal(job.softcap)
        for i in unroll(count):
            scores[i] = tanh(scores[i] * inverse) * job.softcap
    if job.slopes:
        for i in unroll(count):
            scores[i] -= row.slope * ptx.fabs(f32(i32(row.position - keys[i])))
    if job.mask.address:
        for i in unroll(count):
            addresses[i] = or_zeros(job, row.mask + keys[i] * job.mask.channel_stride, sees(row, keys[i]))
        gather(job.mask.format, (addresses, biases))
        for i in unroll(count):
            scores[i] = HIDDEN if biases[i] == HIDDEN else scores[i] + biases[i]
    for i in unroll(count):
        scores[i] = scores[i] if sees(row, keys[i]) else HIDDEN


def partial_bytes(value_dim: int) -> int:
    return PARTIAL_HEADER + (value_dim + 3 >> 2) * 16


_partial_bytes = device(partial_bytes)


@device
def partial_address(job: Job, piece: Piece, row: int) -> int:
    return job.partials + (piece.partial + row * job.kv_heads) * _partial_bytes(job.values.dim)


@device
def conclude(job: Job, piece: Piece, row: int, peak: float, total: float, leads: bool) -> Target:
    """Add the sink and write the lse. Of the threads that share a row, one `leads`.

    A job without values is the first pass of attention mass. For an lse it gets the peak and the factor.
    """
    sink = ptx.load_f32_nc(job.sinks + query_and_head(job, piece, row)[1] * 4) if job.sinks else HIDDEN
    highest = ptx.fmax(peak, sink)
    shrink = exp(peak - highest)
    denominator = total * shrink + exp(sink - highest)
    factor = ZERO if total == ZERO else shrink * ptx.reciprocal(denominator)
    if leads and job.lse.address:
        lse = row_in(job.lse, job, piece, row)
        if job.values.dim:
            ptx.store_f32(lse, highest + ptx.log2(denominator) * LN_2)
        else:
            ptx.store64(lse, (ptx.float_to_bits(peak), ptx.float_to_bits(factor)))
    return Target(row_in(job.out, job, piece, row), job.out.channel_stride, job.out.format, factor)


@device
def finish(job: Job, piece: Piece, row: int, peak: float, total: float, leads: bool) -> Target:
    """Conclude the row or, if its keys are split, leave its state for the merge."""
    if piece.partial >= 0:
        partial = partial_address(job, piece, row)
        if leads:
            ptx.store64(partial, (ptx.float_to_bits(peak), ptx.float_to_bits(total)))
        return Target(partial + PARTIAL_HEADER, 4, i32(FLOAT32), ZERO if total == ZERO else ONE)
    return conclude(job, piece, row, peak, total, leads)


@device
def normalised(target: Target, weighted_sum: float) -> float:
    """A row that saw no key is zeros, even if a value that it did not see was NaN."""
    return ZERO if target.factor == ZERO else weighted_sum * target.factor


@device
def store_channel(target: Target, channel: int, weighted_sum: float) -> None:
    store_value(target.format, target.address + channel * target.stride, normalised(target, weighted_sum))


@device
def store_group(job: Job, target: Target, first_channel: int, weighted_sum: float) -> None:
    """A warp stores 32 channels, as far as the row goes. Partial results are rotated back too, so merges need not."""
    if job.values.rotated:
        weighted_sum = rotate_back(weighted_sum)
    if first_channel + ptx.lane_index() < job.values.dim:
        store_channel(target, first_channel + ptx.lane_index(), weighted_sum)
