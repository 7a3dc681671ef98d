"""Attention for many rows: they lie along the vector lanes in panels, so no sum or maximum crosses lanes.

A tile of keys and values is decoded once into scratch and then serves all of the piece's panels.
"""

from numkv.cpu.attention.common import (
    HIDDEN,
    NO_PEAK,
    ZERO,
    finish,
    load_mask,
    load_query,
    load_scales,
    needs_shaping,
    position_of,
    shaped,
    slope_of,
    stage,
    state_of,
    state_pitch,
)
from numkv.cpu.attention.job import (
    PANEL_HEIGHT,
    PANEL_ROWS,
    PANEL_VECTORS,
    PEAK,
    PREFILL_KEYS,
    TOTAL,
    Job,
    Piece,
    Side,
)
from numkv.cpu.claims import Queue, claims
from numkv.cpu.jit import helper, inlined
from numkv.cpu.rows import fill, multiply, row_floats
from numkv.cpu.simd import Tile, add_outer, exp, fma, load_tile, maximum, store, where, zeros
from numkv.cpu.structs import Floats
from numkv.cpu.threads import Kernel
from numkv.operands import CHUNK

# What a panel keeps for each of its rows. A row's lead is its position less that of the panel's first row.
_PEAKS, _TOTALS, _LEADS, _SLOPES, PANEL_RECORD = range(0, 5 * PANEL_ROWS, PANEL_ROWS)


@inlined
def _lanes(floats: Floats) -> Tile:
    """One number for each row of a panel."""
    return load_tile(zeros(1, PANEL_VECTORS), floats, 0)


@inlined
def _product(matrix: Floats, pitch: int, step: int, panel: Floats, depth: int) -> Tile:
    """Row r is the sum over k of matrix[r * pitch + k * step] * panel[k]."""
    sums = zeros(PANEL_HEIGHT, PANEL_VECTORS)
    for k in range(depth):
        sums = add_outer(sums, matrix + k * step, pitch, _lanes(panel + k * PANEL_ROWS))
    return sums


@inlined
def _staged_pitch(side: Side) -> int:
    return int(row_floats(side.rows.dim) + CHUNK)  # a power of two would put a column in a few cache sets


@helper
def _stage_scaled(job: Job, piece: Piece, side: Side, start: int, stop: int, floats: Floats, scales: Floats) -> None:
    table, pitch = job.work.tables + piece.table, _staged_pitch(side)
    stage(side, table, piece.first_head, start, stop, floats, pitch)
    if side.scaling.scales.address:
        load_scales(side, side.scaling.scales, table, piece.sequence, piece.first_head, start, stop, scales)
        for key in range(stop - start):
            multiply(floats + key * pitch, side.rows.dim, scales[key])


@inlined
def _begin(job: Job, piece: Piece, panels: int, scratch: Floats) -> None:
    regions, dim = job.work.regions, job.keys.rows.dim
    query = scratch + regions.keys
    fill(scratch + regions.sums, panels * PANEL_ROWS * row_floats(job.values.rows.dim), ZERO)
    for index in range(panels * PANEL_ROWS):
        panel, lane = divmod(index, PANEL_ROWS)
        row = piece.first_row + min(index, piece.rows - 1)  # spare lanes repeat the last row
        load_query(job, piece, piece.first_head, row, query)
        column = scratch + (regions.queries + panel * dim * PANEL_ROWS + lane)
        for channel in range(dim):
            column[channel * PANEL_ROWS] = query[channel]
        record = scratch + (regions.per_row + panel * PANEL_RECORD + lane)
        record[_PEAKS], record[_TOTALS], record[_SLOPES] = NO_PEAK, ZERO, slope_of(job, piece.first_head, row)
        record[_LEADS] = position_of(job, piece, row) - position_of(job, piece, piece.first_row + index - lane)


@inlined
def _shape_panel(
    job: Job, piece: Piece, first_row: int, rows: int, start: int, stop: int, record: Floats, scratch: Floats
) -> None:
    regions, options = job.work.regions, job.options
    scores, bias, mask_row = scratch + regions.scores, scratch + regions.bias, scratch + regions.per_key
    if options.mask.address:
        for lane in range(PANEL_ROWS):
            if lane < rows:
                load_mask(job, piece, piece.first_head, first_row + lane, start, stop, mask_row)
            for key in range(stop - start):
                bias[key * PANEL_ROWS + lane] = mask_row[key]
    leads, slopes = _lanes(record + _LEADS), _lanes(record + _SLOPES)
    own_key = position_of(job, piece, first_row) - start
    for key in range(stop - start):
        at, past = key * PANEL_ROWS, key - own_key
        lanes = shaped(job, _lanes(scores + at), slopes, leads - past, _lanes(bias + at))
        lanes = where(leads < past - options.right, HIDDEN, lanes)
        store(scores + at, where(past + options.left < leads, HIDDEN, lanes))


@inlined
def _absorb(scores: Floats, count: int, record: Floats) -> Tile:
    """One step of online softmax. Turns scores into weights, and returns the factors by which older sums shrink."""
    before = peaks = _lanes(record + _PEAKS)
    for key in range(count):
        peaks = maximum(_lanes(scores + key * PANEL_ROWS), peaks)
    totals = zeros(1, PANEL_VECTORS)
    for key in range(count):
        weights = exp(_lanes(scores + key * PANEL_ROWS) - peaks)
        store(scores + key * PANEL_ROWS, weights)
        totals += weights
    shrinks = exp(before - peaks)
    store(record + _PEAKS, peaks)
    store(record + _TOTALS, fma(_lanes(record + _TOTALS), shrinks, totals))
    return shrinks


@inlined
def _attend_panel(job: Job, piece: Piece, panel: int, tile_start: int, staged_from: int, scratch: Floats) -> None:
    regions, options = job.work.regions, job.options
    first_row, rows = piece.first_row + panel * PANEL_ROWS, min(PANEL_ROWS, piece.rows - panel * PANEL_ROWS)
    earliest, latest = position_of(job, piece, first_row), position_of(job, piece, first_row + rows - 1)
    start = max(staged_from, earliest - options.left)
    stop = min(min(tile_start + PREFILL_KEYS, piece.stop), latest + options.right + 1)
    if start >= stop:
        return
    scores, record = scratch + regions.scores, scratch + (regions.per_row + panel * PANEL_RECORD)

    dim, pitch = job.keys.rows.dim, _staged_pitch(job.keys)
    keys = scratch + (regions.keys + (start - staged_from) * pitch)
    queries = scratch + (regions.queries + panel * dim * PANEL_ROWS)
    for key in range(0, stop - start, PANEL_HEIGHT):
        store(scores + key * PANEL_ROWS, _product(keys + key * pitch, pitch, 1, queries, dim))

    if needs_shaping(job) or start < latest - options.left or stop > earliest + options.right + 1:
        _shape_panel(job, piece, first_row, rows, start, stop, record, scratch)
    shrinks = _absorb(scores, stop - start, record)

    pitch = _staged_pitch(job.values)
    values = scratch + (regions.values + (start - staged_from) * pitch)
    sums = scratch + (regions.sums + panel * row_floats(job.values.rows.dim) * PANEL_ROWS)
    for channel in range(0, job.values.rows.dim, PANEL_HEIGHT):
        newer, older = _product(values + channel, 1, pitch, scores, stop - start), sums + channel * PANEL_ROWS
        store(older, fma(load_tile(newer, older, PANEL_ROWS), shrinks, newer))


@inlined
def _leave_state(job: Job, piece: Piece, queue: Queue, scratch: Floats) -> None:
    regions, pitch = job.work.regions, state_pitch(job)
    width, state = pitch - CHUNK, state_of(job, piece, queue, scratch)
    for index in range(piece.rows):
        panel, lane = divmod(index, PANEL_ROWS)
        column = scratch + (regions.sums + panel * width * PANEL_ROWS + lane)
        for channel in range(width):
            state[channel] = column[channel * PANEL_ROWS]
        record = scratch + (regions.per_row + panel * PANEL_RECORD + lane)
        fill(state + width, CHUNK, ZERO)
        state[width + PEAK], state[width + TOTAL] = record[_PEAKS], record[_TOTALS]
        state = state + pitch


@Kernel
def prefill(job: Job, queue: Queue, scratch: Floats) -> None:
    regions = job.work.regions
    for item in claims(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        panels = (piece.rows + PANEL_ROWS - 1) // PANEL_ROWS
        _begin(job, piece, panels, scratch)
        # Tiles start at multiples of their size, so a panel's sums do not depend on which piece it is in.
        for tile_start in range(piece.start & -PREFILL_KEYS, piece.stop, PREFILL_KEYS):
            start, stop = max(tile_start, piece.start), min(tile_start + PREFILL_KEYS, piece.stop)
            _stage_scaled(job, piece, job.keys, start, stop, scratch + regions.keys, scratch + regions.per_key)
            _stage_scaled(job, piece, job.values, start, stop, scratch + regions.values, scratch + regions.per_key)
            for panel in range(panels):
                _attend_panel(job, piece, panel, tile_start, start, scratch)
        _leave_state(job, piece, queue, scratch)
        finish(job, piece, queue, scratch)
