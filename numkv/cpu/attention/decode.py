"""Attention for a few rows on many keys: the keys lie along the vector lanes, and the cache is read in place."""

from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import (
    HIDDEN,
    NO_PEAK,
    ZERO,
    finish,
    load_mask,
    load_query,
    needs_shaping,
    position_of,
    shaped,
    slope_of,
    state_of,
    state_pitch,
)
from numkv.cpu.attention.job import (
    DECODE_KEYS,
    PEAK,
    RUN_KEYS,
    SCORE_PITCH,
    TOTAL,
    Job,
    Piece,
    Sweep,
)
from numkv.cpu.attention.lookahead import Lookahead, aim, fetch
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, Rows, as_struct, ints_at, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import fill, put_evens_first, put_in_order, row_address, row_floats
from numkv.cpu.formats.scales import Scaling
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import exp, fma, maximum
from numkv.cpu.simd.tiles import lane_numbers, load, load_tile, max_lanes, splat, store, sum_lanes, zeros

# exp is one long chain of dependent instructions, so softmax takes several vectors at a time.
_BATCH_VECTORS = 4
_BATCH = _BATCH_VECTORS * LANES
_BYTES_PER_SOFTMAX = 4 * DECODE_KEYS  # about what memory delivers while one row is absorbed


@inlined
def begin(job: Job, piece: Piece, tile: Sweep, first_row: int, rows: int, scratch: Floats) -> None:
    """Point `tile` at some rows of the piece's heads, and load their queries."""
    tile.table, tile.dots = job.work.tables + piece.table, scratch + job.work.regions.dots
    tile.first_head, tile.heads, tile.first_row, tile.rows = piece.first_head, piece.heads, first_row, rows
    queries, pitch = scratch + job.work.regions.queries, row_floats(job.keys.rows.dim)
    for index in range(piece.heads * rows):
        load_query(job, piece, piece.first_head + index // rows, first_row + index % rows, queries + index * pitch)
    if job.keys.evens_first:
        put_evens_first(queries, piece.heads * rows * pitch)
    if job.keys.round_queries:
        units, spare = scratch + job.work.regions.query_units, scratch + job.work.regions.keys
        call(job.keys.round_queries, queries, piece.heads * rows, pitch, units, spare)


@inlined
def key_address(rows: Rows, tile: Sweep, key: int) -> int:
    entry, token = divmod(key, rows.block_size)
    return int(row_address(rows, tile.table[entry], token, tile.first_head))


@helper
def score_tile(job: Job, piece: Piece, tile: Sweep, scratch: Floats) -> None:
    """Fill `tile.scores`: -inf for keys that a row does not see, and on to the end of the last batch."""
    regions, count = job.work.regions, tile.stop - tile.start
    tile.vectors, tile.scores = scratch + regions.queries, scratch + regions.scores
    tile.spare = scratch + regions.keys
    call(job.keys.sweep, job.keys, tile)
    if job.keys.fold_scales:
        call(job.keys.fold_scales, job.keys, piece, tile, regions, scratch)
    for index in range(tile.heads * tile.rows):
        kv_head, row = tile.first_head + index // tile.rows, tile.first_row + index % tile.rows
        scores, own_key = tile.scores + index * SCORE_PITCH, position_of(job, piece, row) - tile.start
        if needs_shaping(job):
            bias, slope = scratch + regions.bias, splat(slope_of(job, kv_head, row))
            if job.options.mask.address:
                load_mask(job, piece, kv_head, row, tile.start, tile.stop, bias)
            for key in range(0, count, LANES):
                distance = lane_numbers() + (key - own_key)
                store(scores + key, shaped(job.options, load(scores + key), slope, distance, load(bias + key)))
        for key in range(min(own_key - job.options.left, count)):
            scores[key] = HIDDEN
        seen = max(min(own_key + job.options.right + 1, count), 0)
        fill(scores + seen, ((count + _BATCH - 1) & -_BATCH) - seen, HIDDEN)


@inlined
def absorb(scores: Floats, count: int, running: Floats) -> Float32:
    """One step of online softmax. Turns scores into weights, and returns the factor by which older sums shrink."""
    before = running[PEAK]
    totals = zeros(1, _BATCH_VECTORS)
    peaks = totals + before
    for key in range(0, count, _BATCH):
        peaks = maximum(load_tile(totals, scores + key, 0), peaks)
    peak = max_lanes(peaks)
    for key in range(0, count, _BATCH):
        weights = exp(load_tile(totals, scores + key, 0) - peak)
        store(scores + key, weights)
        totals += weights
    shrink = max_lanes(exp(splat(before - peak)))
    running[PEAK], running[TOTAL] = peak, running[TOTAL] * shrink + sum_lanes(totals)
    return shrink


@Kernel
def decode(job: Job, queue: Queue, scratch: Floats) -> None:
    regions, tile, ahead, pitch = job.work.regions, local(Sweep), local(Lookahead), state_pitch(job)
    tile.factors = scratch + regions.weight_factors
    width, sums, shrinks = pitch - CHUNK, scratch + regions.sums, scratch + regions.per_row
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        rows, state = piece.heads * piece.rows, state_of(job, piece, queue, scratch)
        begin(job, piece, tile, piece.first_row, piece.rows, scratch)
        fill(state, rows * pitch, ZERO)
        for row in range(rows):
            state[row * pitch + width + PEAK] = NO_PEAK

        for start in range(piece.start, piece.stop, DECODE_KEYS):
            tile.start, tile.stop = start, min(start + DECODE_KEYS, piece.stop)
            tile.following = key_address(job.values.rows, tile, start)
            if job.values.scaling.dynamic:
                tile.upcoming = job.values.scaling
            score_tile(job, piece, tile, scratch)
            tile.upcoming = as_struct(Scaling, ints_at(0))
            # Scoring has fetched the values' first run. Fetch the second now, or memory idles through the softmax.
            second_run = key_address(job.values.rows, tile, min(start + RUN_KEYS, tile.stop - 1))
            aim(ahead, job.values.rows, second_run, RUN_KEYS, tile.heads)
            for row in range(rows):
                fetch(ahead, _BYTES_PER_SOFTMAX)
                shrinks[row] = absorb(tile.scores + row * SCORE_PITCH, tile.stop - start, state + row * pitch + width)
            if job.values.fold_scales:
                call(job.values.fold_scales, job.values, piece, tile, regions, scratch)
            fill(sums, rows * width, ZERO)
            tile.vectors, tile.following = sums, key_address(job.keys.rows, tile, min(tile.stop, piece.stop - 1))
            tile.spare = scratch + regions.values
            call(job.values.sweep, job.values, tile)
            for row in range(rows):
                older, newer, shrink = state + row * pitch, sums + row * width, shrinks[row]
                for at in range(0, width, LANES):
                    store(older + at, fma(load(older + at), shrink, load(newer + at)))
        if job.values.evens_first:
            for row in range(rows):
                put_in_order(state + row * pitch, width)
        finish(job, piece, queue, scratch)
