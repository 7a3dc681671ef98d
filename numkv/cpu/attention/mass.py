"""Attention mass, in two passes over the keys: each row's softmax denominator, then each key's weights.

`job.lse` carries each row's (peak, factor) from the first pass to the second. `job.out` is `[sequence, 1, head, key]`.
"""

from numkv.cpu.attention.common import NO_PEAK, PARTS, ZERO, keys_of, normaliser, part_of, position_of, row_in
from numkv.cpu.attention.decode import absorb, announce, begin, score_tile
from numkv.cpu.attention.job import DECODE_KEYS, DECODE_ROWS, PEAK, SCORE_PITCH, TOTAL, Job, Piece, Side, Sweep
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import Floats, floats_at, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import fill, row_address
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import exp, fma
from numkv.cpu.simd.tiles import load, store


@inlined
def _score_from(job: Job, piece: Piece, keys: Side, tile: Sweep, start: int, stop: int, scratch: Floats) -> int:
    """Score the tile of keys that begins at `start`, and return its length."""
    tile.start, tile.stop = start, min(start + DECODE_KEYS, stop)
    announce(tile, keys, tile.stop, stop, tile.first_head)
    score_tile(job, piece, keys, tile, scratch)
    return tile.stop - start


@Kernel
def measure_rows(job: Job, queue: Queue, scratch: Floats) -> None:
    tile, running = local(Sweep), scratch + job.work.regions.state
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        for index in range(piece.rows):
            running[2 * index + PEAK], running[2 * index + TOTAL] = NO_PEAK, ZERO
        for part in range(PARTS):
            first, stop = part_of(job, piece, part, piece.start, piece.stop)
            if first < stop:
                begin(job, piece, keys_of(job, part), tile, piece.first_row, piece.rows, scratch)
            for start in range(first, stop, DECODE_KEYS):
                count = _score_from(job, piece, keys_of(job, part), tile, start, stop, scratch)
                for index in range(piece.rows):
                    absorb(tile.scores + index * SCORE_PITCH, count, running + 2 * index)
        for index in range(piece.rows):
            row, peak, total = piece.first_row + index, running[2 * index + PEAK], running[2 * index + TOTAL]
            kept = floats_at(row_in(job.lse, job, piece, piece.first_head, row))
            kept[0], kept[1] = peak, normaliser(job, piece.first_head, row, peak, total)[0]


@inlined
def _add_weights(job: Job, piece: Piece, tile: Sweep, count: int, sums: Floats) -> None:
    fill(sums, count, ZERO)
    for index in range(tile.rows):
        kept = floats_at(row_in(job.lse, job, piece, piece.first_head, tile.first_row + index))
        scores, peak, factor = tile.scores + index * SCORE_PITCH, kept[0], kept[1]
        for key in range(0, count, LANES):
            store(sums + key, fma(exp(load(scores + key) - peak), factor, load(sums + key)))
    mass = floats_at(row_address(job.out, piece.sequence, 0, piece.first_head))
    for key in range(count):
        mass[tile.start + key] += sums[key]


@Kernel
def weigh_keys(job: Job, queue: Queue, scratch: Floats) -> None:
    tile = local(Sweep)
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        for first_row in range(0, piece.rows, DECODE_ROWS):
            rows = min(DECODE_ROWS, piece.rows - first_row)
            earliest = max(piece.start, position_of(job, piece, first_row) - job.options.left)
            unseen = min(piece.stop, position_of(job, piece, first_row + rows - 1) + job.options.right + 1)
            for part in range(PARTS):
                first, stop = part_of(job, piece, part, earliest, unseen)
                if first < stop:
                    begin(job, piece, keys_of(job, part), tile, first_row, rows, scratch)
                for start in range(first, stop, DECODE_KEYS):
                    count = _score_from(job, piece, keys_of(job, part), tile, start, stop, scratch)
                    _add_weights(job, piece, tile, count, scratch + job.work.regions.per_key)
