"""Attention for a few rows on many keys: the keys lie along the vector lanes, and the cache is read in place."""

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import (
    HIDDEN,
    NO_PEAK,
    PARTS,
    ROUNDED,
    ZERO,
    finish,
    keys_of,
    load_mask,
    load_query,
    needs_shaping,
    part_of,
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
    Side,
    Sweep,
)
from numkv.cpu.attention.lookahead import Lookahead, aim, fetch, prefetch_lead, prefetch_scales
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, Ints, Rows, as_struct, ints_at, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import fill, put_evens_first, put_in_order, row_address, row_floats
from numkv.cpu.formats.scales import Scaling, rotate
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import exp, fma, maximum
from numkv.cpu.simd.tiles import lane_numbers, load, load_tile, max_lanes, splat, store, sum_lanes, zeros

# exp is one long chain of dependent instructions, so softmax takes several vectors at a time.
_BATCH_VECTORS = 4
_BATCH = _BATCH_VECTORS * LANES
_BYTES_PER_SOFTMAX = 4 * DECODE_KEYS  # about what memory delivers while one row is absorbed


@inlined
def begin(job: Job, piece: Piece, keys: Side, tile: Sweep, first_row: int, rows: int, scratch: Floats) -> None:
    """Point `tile` at some rows of the piece's heads, and load their queries as these keys need them."""
    tile.table, tile.dots = job.work.tables + piece.table, scratch + job.work.regions.dots
    tile.first_head, tile.heads, tile.first_row, tile.rows = piece.first_head, piece.heads, first_row, rows
    queries, pitch = scratch + job.work.regions.queries, row_floats(keys.rows.dim)
    for index in range(piece.heads * rows):
        head, row = piece.first_head + index // rows, first_row + index % rows
        load_query(job, piece, keys, head, row, queries + index * pitch)
    if keys.evens_first:
        put_evens_first(queries, piece.heads * rows * pitch)
    if keys.round_queries:
        units, spare = scratch + job.work.regions.query_units, scratch + job.work.regions.keys
        call(keys.round_queries, queries, piece.heads * rows, pitch, units, spare)


@inlined
def _key_address(rows: Rows, tile: Sweep, key: int) -> int:
    entry, token = divmod(key, rows.block_size)
    return int(row_address(rows, tile.table[entry], token, tile.first_head))


@inlined
def announce(tile: Sweep, side: Side, start: int, stop: int, first_head: int) -> None:
    """Say what will be swept next: from key `start`, unless that is past the last, which is before `stop`."""
    upcoming = tile.upcoming
    upcoming.side, upcoming.start, upcoming.stop, upcoming.first_head = side, start, stop, first_head
    tile.following = _key_address(side.rows, tile, min(start, stop - 1))


@helper
def score_tile(job: Job, piece: Piece, keys: Side, tile: Sweep, scratch: Floats) -> None:
    """Fill `tile.scores`: -inf for keys that a row does not see, and on to the end of the last batch."""
    regions, count, done = job.work.regions, tile.stop - tile.start, (tile.first_head - piece.first_head) * tile.rows
    tile.vectors = scratch + (regions.queries + done * row_floats(keys.rows.dim))
    tile.scores, tile.spare = scratch + regions.scores, scratch + regions.keys
    call(keys.sweep, keys, tile)
    if keys.fold_scales:
        call(keys.fold_scales, keys, piece, tile, regions, scratch)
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


@inlined
def _fetch_steps(keys: Side, table: Ints, head: int, start: int, stop: int, share: int, shares: int) -> None:
    """Those of a share of the tiles in the sweep that begins at `start`."""
    for key in range(start + share * TILE, min(start + DECODE_KEYS, stop), shares * TILE):
        entry, token = divmod(key, keys.rows.block_size)
        prefetch_scales(keys.scaling, table[entry], token, head, TILE)


@inlined
def _absorb_tile(job: Job, values: Side, tile: Sweep, state: Floats, scratch: Floats) -> None:
    """Leave the weights in `tile.scores`, and in `per_row` the factors by which older sums shrink."""
    pitch, ahead, upcoming = state_pitch(job), local(Lookahead), tile.upcoming
    by_channel = upcoming.side.scaling.by_channel
    if not by_channel:
        # Scoring has fetched the values' first run. Fetch the second now, or memory idles through the softmax.
        second_run = _key_address(values.rows, tile, min(tile.start + RUN_KEYS, tile.stop - 1))
        aim(ahead, values.rows, second_run, RUN_KEYS, tile.heads)
    for row in range(tile.heads * tile.rows):
        if by_channel:
            _fetch_steps(upcoming.side, tile.table, upcoming.first_head, upcoming.start, upcoming.stop, row, tile.rows)
        else:
            fetch(ahead, _BYTES_PER_SOFTMAX)
        scores, running = tile.scores + row * SCORE_PITCH, state + ((row + 1) * pitch - CHUNK)
        scratch[job.work.regions.per_row + row] = absorb(scores, tile.stop - tile.start, running)


@inlined
def _weigh_tile(job: Job, piece: Piece, values: Side, tile: Sweep, state: Floats, scratch: Floats) -> None:
    regions, pitch, width = job.work.regions, state_pitch(job), row_floats(values.rows.dim)
    if values.fold_scales:
        call(values.fold_scales, values, piece, tile, regions, scratch)
    sums = scratch + regions.sums
    fill(sums, tile.heads * tile.rows * width, ZERO)
    tile.vectors, tile.spare = sums, scratch + regions.values
    call(values.sweep, values, tile)
    for row in range(tile.heads * tile.rows):
        older, newer, shrink = state + row * pitch, sums + row * width, scratch[regions.per_row + row]
        for at in range(0, width, LANES):
            store(older + at, fma(load(older + at), shrink, load(newer + at)))


@inlined
def _attend_part(job: Job, piece: Piece, part: int, tile: Sweep, state: Floats, scratch: Floats) -> None:
    keys, values = keys_of(job, part), job.values if part == ROUNDED else job.exact_values
    first, last = part_of(job, piece, part, piece.start, piece.stop)
    if keys.scaling.by_channel:  # one head's work then stays in the first cache
        tile.heads = 1
    for start in range(first, last, DECODE_KEYS):
        tile.start, tile.stop = start, min(start + DECODE_KEYS, last)
        for head in range(0, piece.heads, tile.heads):
            tile.first_head, own = piece.first_head + head, state + head * piece.rows * state_pitch(job)
            announce(tile, values, start, tile.stop, tile.first_head)
            if values.scaling.dynamic:
                tile.scales = values.scaling
            score_tile(job, piece, keys, tile, scratch)
            tile.scales = as_struct(Scaling, ints_at(0))
            is_last = head + tile.heads == piece.heads
            following, first_head = (tile.stop, piece.first_head) if is_last else (start, tile.first_head + 1)
            announce(tile, keys, following, last, first_head)
            _absorb_tile(job, values, tile, own, scratch)
            _weigh_tile(job, piece, values, tile, own, scratch)


@Kernel
def decode(job: Job, queue: Queue, scratch: Floats) -> None:
    tile, pitch = local(Sweep), state_pitch(job)
    tile.factors, width = scratch + job.work.regions.weight_factors, pitch - CHUNK
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        rows, state = piece.heads * piece.rows, state_of(job, piece, queue, scratch)
        fill(state, rows * pitch, ZERO)
        for row in range(rows):
            state[row * pitch + width + PEAK] = NO_PEAK
        has_exact = False
        for part in range(PARTS):  # the exact keys come first, so that their sums are rotated only once
            for row in range(rows if part == ROUNDED and has_exact and job.values.scaling.rotated else 0):
                rotate(state + row * pitch, width)
            first, last = part_of(job, piece, part, piece.start, piece.stop)
            if first < last:
                keys, table = keys_of(job, part), job.work.tables + piece.table
                if keys.scaling.by_channel:
                    _fetch_steps(keys, table, piece.first_head, first, last, 0, 1)
                    prefetch_lead(keys.rows, table, piece.first_head, first, last)
                if part == ROUNDED or not has_exact:
                    begin(job, piece, keys, tile, piece.first_row, piece.rows, scratch)
                _attend_part(job, piece, part, tile, state, scratch)
                has_exact = True
        if job.values.evens_first:
            for row in range(rows):
                put_in_order(state + row * pitch, width)
        finish(job, piece, queue, scratch)
