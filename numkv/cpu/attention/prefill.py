"""Attention for many rows: they lie along the vector lanes in panels, so no sum or maximum crosses lanes.

A tile of keys and values is decoded once into scratch and then serves all of the piece's panels.
"""

from numkv.core.operands import CHUNK
from numkv.cpu.attention.bfloat16_panels import (
    pack_keys,
    pack_queries,
    pack_values,
    score_in_bfloat16,
    weigh_in_bfloat16,
)
from numkv.cpu.attention.common import (
    HIDDEN,
    NO_PEAK,
    PARTS,
    ROUNDED,
    ZERO,
    finish,
    load_mask,
    load_query,
    load_scales,
    needs_shaping,
    part_of,
    position_of,
    shaped,
    slope_of,
    stage,
    state_of,
    state_pitch,
)
from numkv.cpu.attention.int16_panels import (
    are_fine_enough,
    are_unspoilt,
    round_keys,
    round_panel,
    round_queries,
    round_values,
    score_in_int16,
    weigh_in_int16,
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
from numkv.cpu.attention.micro_kernels import BFLOAT16S, FLOATS, INTEGERS, micro_kernel
from numkv.cpu.attention.panels import add_to_shrunk, lanes, panel_product
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import Floats, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import fill, multiply, row_floats
from numkv.cpu.formats.scales import rotate
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.gathers import gather
from numkv.cpu.simd.lanewise import exp, fma, maximum, where
from numkv.cpu.simd.tiles import Tile, store, zeros

# What a panel keeps for each of its rows. A row's lead is its position less that of the panel's first row.
_PEAKS, _TOTALS, _LEADS, _SLOPES, _UNITS, PANEL_RECORD = range(0, 6 * PANEL_ROWS, PANEL_ROWS)
_product = panel_product(micro_kernel(FLOATS))
# Constants, so that what this processor has no instruction for is not compiled.
HAS_INT16, HAS_BFLOAT16 = (micro_kernel(numbers).panel > 0 for numbers in (INTEGERS, BFLOAT16S))


@inlined
def _staged_pitch(side: Side) -> int:
    return int(row_floats(side.rows.dim) + CHUNK)  # a power of two would put a column in a few cache sets


@helper
def _stage_scaled(
    job: Job, piece: Piece, main: Side, exact: Side, first: int, last: int, floats: Floats, scales: Floats
) -> None:
    """Exact rows are padded and rotated as the `main` ones are."""
    table, pitch, head = job.work.tables + piece.table, _staged_pitch(main), piece.first_head
    for part in range(PARTS):
        start, stop = part_of(job, piece, part, first, last)
        side, rows = main if part == ROUNDED else exact, floats + (start - first) * pitch
        if start < stop:
            stage(side, table, head, start, stop, rows, pitch)
        if start < stop and side.scaling.scales.address:
            load_scales(side, side.scaling.scales, table, piece.sequence, 1, head, start, stop, scales)
            for key in range(stop - start):
                multiply(rows + key * pitch, side.rows.dim, scales[key])
        for key in range(0 if part == ROUNDED else stop - start):
            fill(rows + (key * pitch + row_floats(exact.rows.dim)), CHUNK, ZERO)
            if main.scaling.rotated:
                rotate(rows + key * pitch, main.rows.dim)


@inlined
def _narrow_tile(job: Job, count: int, scratch: Floats) -> None:
    at, key_pitch, value_pitch = job.work.regions, _staged_pitch(job.keys), _staged_pitch(job.values)
    keys, values, units = scratch + at.keys, scratch + at.values, scratch + at.value_units
    if HAS_INT16 and job.numbers == INTEGERS:
        round_keys(keys, key_pitch, count, scratch + at.narrow_keys, scratch + at.key_units)
        round_values(job.values, values, value_pitch, count, scratch + at.narrow_values, units)
    if HAS_BFLOAT16 and job.numbers == BFLOAT16S:
        pack_keys(keys, key_pitch, count, scratch + at.narrow_keys)
        pack_values(values, job.values.rows.dim, value_pitch, count, scratch + at.narrow_values, units)


@inlined
def _begin(job: Job, piece: Piece, panels: int, scratch: Floats) -> None:
    regions, dim = job.work.regions, job.keys.rows.dim
    loaded, pitch = scratch + regions.keys, _staged_pitch(job.keys)
    fill(scratch + regions.sums, panels * PANEL_ROWS * row_floats(job.values.rows.dim), ZERO)
    for index in range(panels * PANEL_ROWS):
        panel, lane = divmod(index, PANEL_ROWS)
        row = piece.first_row + min(index, piece.rows - 1)  # spare lanes repeat the last row
        load_query(job, piece, job.keys, piece.first_head, row, loaded + lane % LANES * pitch)
        if lane % LANES == LANES - 1:
            columns = scratch + (regions.queries + panel * dim * PANEL_ROWS + lane + 1 - LANES)
            for channel in range(dim):
                store(columns + channel * PANEL_ROWS, gather(address_of(loaded + channel), 4 * pitch, LANES))
        record = scratch + (regions.per_row + panel * PANEL_RECORD + lane)
        record[_PEAKS], record[_TOTALS], record[_SLOPES] = NO_PEAK, ZERO, slope_of(job, piece.first_head, row)
        record[_LEADS] = position_of(job, piece, row) - position_of(job, piece, piece.first_row + index - lane)
    for panel in range(panels):
        at, units = panel * dim * PANEL_ROWS, scratch + (regions.per_row + panel * PANEL_RECORD + _UNITS)
        queries, narrow = scratch + (regions.queries + at), scratch + (regions.narrow_queries + at)
        if HAS_INT16 and job.numbers == INTEGERS:
            round_queries(queries, dim, narrow, units)
        if HAS_BFLOAT16 and job.numbers == BFLOAT16S:
            pack_queries(queries, dim, job.options.scale, narrow)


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
    leads, slopes = lanes(record + _LEADS), lanes(record + _SLOPES)
    own_key = position_of(job, piece, first_row) - start
    for key in range(stop - start):
        at, past = key * PANEL_ROWS, key - own_key
        seen = shaped(options, lanes(scores + at), slopes, leads - past, lanes(bias + at))
        seen = where(leads < past - options.right, HIDDEN, seen)
        store(scores + at, where(past + options.left < leads, HIDDEN, seen))


@inlined
def _absorb(scores: Floats, count: int, record: Floats) -> Tile:
    """One step of online softmax. Turns scores into weights, and returns the factors by which older sums shrink."""
    before = peaks = lanes(record + _PEAKS)
    for key in range(count):
        peaks = maximum(lanes(scores + key * PANEL_ROWS), peaks)
    totals = zeros(1, PANEL_VECTORS)
    for key in range(count):
        weights = exp(lanes(scores + key * PANEL_ROWS) - peaks)
        store(scores + key * PANEL_ROWS, weights)
        totals += weights
    shrinks = exp(before - peaks)
    store(record + _PEAKS, peaks)
    store(record + _TOTALS, fma(lanes(record + _TOTALS), shrinks, totals))
    return shrinks


@inlined
def _score_panel(job: Job, panel: int, first: int, count: int, unspoilt: bool, record: Floats, scratch: Floats) -> None:
    """Against `count` of the staged keys."""
    regions, dim, pitch = job.work.regions, job.keys.rows.dim, _staged_pitch(job.keys)
    scores, units, at = scratch + regions.scores, scratch + (regions.key_units + first), panel * dim * PANEL_ROWS
    keys, queries = scratch + (regions.narrow_keys + first * pitch // 2), scratch + (regions.narrow_queries + at)
    # An outlier among the values would magnify a score's error.
    if HAS_INT16 and job.numbers == INTEGERS and unspoilt and are_fine_enough(record + _UNITS, units, count):
        score_in_int16(keys, pitch // 2, count, dim, units, queries, record + _UNITS, scores)
        return
    if HAS_BFLOAT16 and job.numbers == BFLOAT16S:
        score_in_bfloat16(keys, pitch // 2, count, dim, queries, job.options.scale, scores)
        return
    keys, queries = scratch + (regions.keys + first * pitch), scratch + (regions.queries + at)
    for key in range(0, count, PANEL_HEIGHT):
        store(scores + key * PANEL_ROWS, _product(keys + key * pitch, pitch, 1, queries, dim))


@inlined
def _weigh_panel(job: Job, panel: int, first: int, count: int, unspoilt: bool, shrinks: Tile, scratch: Floats) -> None:
    regions, dim, pitch = job.work.regions, job.values.rows.dim, _staged_pitch(job.values)
    weights, sums = scratch + regions.scores, scratch + (regions.sums + panel * row_floats(dim) * PANEL_ROWS)
    value_units = scratch + (regions.value_units + first)
    narrow, values = scratch + regions.bias, scratch + (regions.narrow_values + first // 2 * pitch)
    if HAS_INT16 and job.numbers == INTEGERS and unspoilt:
        units = round_panel(weights, count, first & 1, value_units, narrow)
        weigh_in_int16(values, pitch, ((first & 1) + count + 1) // 2, dim, narrow, units, shrinks, sums)
        return
    if HAS_BFLOAT16 and job.numbers == BFLOAT16S and unspoilt:
        weigh_in_bfloat16(values, pitch, first & 1, count, dim, weights, narrow, shrinks, sums)
        return
    values = scratch + (regions.values + first * pitch)
    for channel in range(0, dim, PANEL_HEIGHT):
        add_to_shrunk(sums + channel * PANEL_ROWS, shrinks, _product(values + channel, 1, pitch, weights, count))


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
    first, count = start - staged_from, stop - start
    unspoilt = job.numbers != FLOATS and are_unspoilt(scratch + (regions.value_units + first), count)
    _score_panel(job, panel, first, count, unspoilt, record, scratch)
    if needs_shaping(job) or start < latest - options.left or stop > earliest + options.right + 1:
        _shape_panel(job, piece, first_row, rows, start, stop, record, scratch)
    _weigh_panel(job, panel, first, count, unspoilt, _absorb(scores, count, record), scratch)


@inlined
def _leave_state(job: Job, piece: Piece, queue: Queue, scratch: Floats) -> None:
    regions, pitch = job.work.regions, state_pitch(job)
    width, state = pitch - CHUNK, state_of(job, piece, queue, scratch)
    for index in range(piece.rows):
        panel, lane = divmod(index, PANEL_ROWS)
        column = scratch + (regions.sums + panel * width * PANEL_ROWS + lane)
        for channel in range(0, width, LANES):
            store(state + channel, gather(address_of(column + channel * PANEL_ROWS), 4 * PANEL_ROWS, LANES))
        record = scratch + (regions.per_row + panel * PANEL_RECORD + lane)
        fill(state + width, CHUNK, ZERO)
        state[width + PEAK], state[width + TOTAL] = record[_PEAKS], record[_TOTALS]
        state = state + pitch


@Kernel
def prefill(job: Job, queue: Queue, scratch: Floats) -> None:
    regions, scales = job.work.regions, scratch + job.work.regions.per_key
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        panels = (piece.rows + PANEL_ROWS - 1) // PANEL_ROWS
        _begin(job, piece, panels, scratch)
        # Tiles start at multiples of their size, so a panel's sums do not depend on which piece it is in.
        for tile_start in range(piece.start & -PREFILL_KEYS, piece.stop, PREFILL_KEYS):
            start, stop = max(tile_start, piece.start), min(tile_start + PREFILL_KEYS, piece.stop)
            _stage_scaled(job, piece, job.keys, job.exact_keys, start, stop, scratch + regions.keys, scales)
            _stage_scaled(job, piece, job.values, job.exact_values, start, stop, scratch + regions.values, scales)
            _narrow_tile(job, stop - start, scratch)
            for panel in range(panels):
                _attend_panel(job, piece, panel, tile_start, start, scratch)
        _leave_state(job, piece, queue, scratch)
        finish(job, piece, queue, scratch)
