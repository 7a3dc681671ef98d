"""What the attention kernels share: reading queries, masks and the cache, shaping scores, and finishing rows."""

import math

import numpy as np

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK, UNBOUNDED
from numkv.cpu.attention.job import PEAK, SCORE_PITCH, TOTAL, Job, Options, Piece, Side
from numkv.cpu.attention.lookahead import prefetch_scales
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, Ints, Rows, address_of, floats_at
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import add_scaled, fill, multiply, row_address, row_floats
from numkv.cpu.formats.scales import apply_groups, rotate, rotate_back
from numkv.cpu.runtime.work_queue import Queue, count_up
from numkv.cpu.simd.gathers import gather_channels
from numkv.cpu.simd.lanewise import tanh, where
from numkv.cpu.simd.tiles import Tile, load, store

# The peak of a row that has seen no key. Being finite, it makes exp(-inf - peak) zero and not NaN.
NO_PEAK = np.finfo(np.float32).min
HIDDEN = np.float32(-np.inf)
ZERO, ONE = np.float32(0), np.float32(1)
# A sequence's exact keys lie before and after its rounded ones. With one format, the last part has them all.
ROUNDED, PARTS = 2, 3


@inlined
def query_head(job: Job, kv_head: int, row: int) -> int:
    return kv_head * job.work.group + row % job.work.group


@inlined
def position_of(job: Job, piece: Piece, row: int) -> int:
    return piece.first_position + row // job.work.group


@inlined
def row_in(array: Rows, job: Job, piece: Piece, kv_head: int, row: int) -> int:
    """A row's address in an array that is shaped like the query."""
    token = piece.first_token + row // job.work.group
    return row_address(array, piece.sequence, token, query_head(job, kv_head, row))


@inlined
def part_of(job: Job, piece: Piece, part: int, start: int, stop: int) -> tuple[int, int]:
    """Those of the keys that lie in one of the `PARTS`. If there are none, the stop may be before the start."""
    first, last = 0, UNBOUNDED
    if address_of(job.work.rounded):
        first, last = job.work.rounded[2 * piece.sequence], job.work.rounded[2 * piece.sequence + 1]
    if part == ROUNDED:
        return max(start, first), min(stop, last)
    return (start, min(stop, first)) if part == 0 else (max(start, max(first, last)), stop)


@inlined
def keys_of(job: Job, part: int) -> Side:
    return job.keys if part == ROUNDED else job.exact_keys


@inlined
def load_query(job: Job, piece: Piece, keys: Side, kv_head: int, row: int, floats: Floats) -> None:
    address, ahead = row_in(job.query, job, piece, kv_head, row), 2 * job.query.token_stride
    call(job.widen_query, job.query, address, 0, 1, job.query.dim, floats, 0, ahead)
    given, width = row_floats(job.query.dim), row_floats(keys.rows.dim)
    multiply(floats, given, job.options.scale)
    fill(floats + given, width - given, ZERO)
    if keys.scaling.rotated:
        rotate(floats, width)


@inlined
def load_mask(job: Job, piece: Piece, kv_head: int, row: int, start: int, stop: int, floats: Floats) -> None:
    mask = job.options.mask
    address = row_in(mask, job, piece, kv_head, row) + start * mask.channel_stride
    call(job.widen_mask, mask, address, 0, 1, stop - start, floats, 0, 0)


@helper
def stage(side: Side, table: Ints, head: int, start: int, stop: int, floats: Floats, pitch: int) -> None:
    """Decode one head's rows from `start` to `stop`, without their scales."""
    rows = side.rows
    entry, token = divmod(start, rows.block_size)
    address = row_address(rows, table[entry], token, head)
    while start < stop:
        count = min(rows.block_size - token, stop - start)
        following = row_address(rows, table[entry + 1], 0, head) if start + count < stop else address
        call(side.widen, rows, address, rows.token_stride, count, rows.dim, floats, pitch, following - address)
        if side.scaling.groups.address:
            if start + count < stop:
                prefetch_scales(side.scaling, table[entry + 1], 0, head, min(rows.block_size, TILE))
            for key in range(count):
                apply_groups(side.scaling, table[entry], token + key, head, floats + key * pitch, rows.dim)
        start, entry, token, address, floats = start + count, entry + 1, 0, following, floats + count * pitch


@helper
def load_scales(
    side: Side, scales: Rows, table: Ints, channel: int, channels: int, head: int, start: int, stop: int, floats: Floats
) -> None:
    """Each key's `scales` in some channels, which are sequences or int4's groups. It may overrun by a vector.

    Their rows are `2 * SCORE_PITCH` floats apart.
    """
    block_size, first = side.rows.block_size, row_address(scales, 0, 0, head) + channel * scales.channel_stride
    entry, token = divmod(start, block_size)
    while start < stop:
        count = min(block_size - token, stop - start)
        address = first + table[entry] * scales.block_stride + token * scales.token_stride
        if count >= LANES and channels == 1 and scales.token_stride == 4:
            count &= -LANES
            for key in range(0, count, LANES):
                store(floats + key, load(floats_at(address) + key))
        else:
            count = min(count, LANES)
            gather_channels(scales, address, count - 1, channels, floats, 2 * SCORE_PITCH)
        start, token, floats = start + count, token + count, floats + count
        if token == block_size:
            entry, token = entry + 1, 0


@inlined
def needs_shaping(job: Job) -> bool:
    options = job.options
    return bool(options.softcap != 0 or address_of(options.slopes) != 0 or options.mask.address != 0)


@inlined
def shaped(options: Options, scores: Tile, slope: Tile, distance: Tile, bias: Tile) -> Tile:
    """Softcap, then ALiBi, then the mask. An argument of an option that is off may hold anything."""
    if options.softcap != 0:
        scores = tanh(scores * (ONE / options.softcap)) * options.softcap
    if address_of(options.slopes):
        scores -= slope * abs(distance)
    if options.mask.address:
        scores = where(bias == HIDDEN, HIDDEN, scores + bias)
    return scores


@inlined
def slope_of(job: Job, kv_head: int, row: int) -> Float32:
    return job.options.slopes[query_head(job, kv_head, row)] if address_of(job.options.slopes) else ZERO


@inlined
def normaliser(job: Job, kv_head: int, row: int, peak: Float32, total: Float32) -> tuple[Float32, Float32]:
    """(factor, lse): a key's weight is factor * exp(score - peak). The sink joins the denominator here."""
    shrink: Float32 = ONE
    if address_of(job.options.sinks):
        sink = job.options.sinks[query_head(job, kv_head, row)]
        highest = max(peak, sink)
        shrink = math.exp(peak - highest)
        peak, total = highest, total * shrink + math.exp(sink - highest)
    return ZERO if total == 0 else shrink / total, peak + math.log(total)


@inlined
def state_pitch(job: Job) -> int:
    return int(row_floats(job.values.rows.dim) + CHUNK)


@inlined
def state_of(job: Job, piece: Piece, queue: Queue, scratch: Floats) -> Floats:
    """Where a kernel leaves the state of the piece's rows for `finish`."""
    if piece.splits == 1:
        return scratch + job.work.regions.state
    return queue.shared + (
        job.work.partials + piece.partials + piece.split * piece.heads * piece.rows * state_pitch(job)
    )


@inlined
def _join_splits(first: Floats, stride: int, splits: int, width: int, joined: Floats) -> None:
    peak = NO_PEAK
    for split in range(splits):
        peak = max(peak, first[split * stride + width + PEAK])
    fill(joined, width + CHUNK, ZERO)
    for split in range(splits):
        state = first + split * stride
        add_scaled(joined, state, width + CHUNK, math.exp(state[width + PEAK] - peak))
    joined[width + PEAK] = peak


@helper
def finish(job: Job, piece: Piece, queue: Queue, scratch: Floats) -> None:
    """Write the rows' results. Of a split sequence the last piece to arrive does so, always summing in one order."""
    if piece.splits > 1 and count_up(queue.shared + 2 * piece.arrival) + 1 < piece.splits:
        return
    pitch = state_pitch(job)
    width = pitch - CHUNK
    for index in range(piece.heads * piece.rows):
        kv_head, row = piece.first_head + index // piece.rows, piece.first_row + index % piece.rows
        state = scratch + (job.work.regions.state + index * pitch)
        if piece.splits > 1:
            first = queue.shared + (job.work.partials + piece.partials + index * pitch)
            _join_splits(first, piece.heads * piece.rows * pitch, piece.splits, width, state)
        factor, lse = normaliser(job, kv_head, row, state[width + PEAK], state[width + TOTAL])
        if state[width + TOTAL] == 0:
            fill(state, width, ZERO)
        multiply(state, width, factor)
        if job.values.scaling.rotated:
            rotate_back(state, width)
        call(job.narrow_out, job.out, row_in(job.out, job, piece, kv_head, row), 0, 1, state, 0)
        if job.lse.address:
            floats_at(row_in(job.lse, job, piece, kv_head, row))[0] = lse
