"""Attention mass, in two passes over the keys: each row's softmax denominator, then each key's weights.

`job.lse` carries each row's (peak, factor) from the first pass to the second. `job.out` is `[sequence, 1, head, key]`.
"""

from numkv.cpu.attention.common import NO_PEAK, ZERO, normaliser, position_of, row_in
from numkv.cpu.attention.decode import absorb, begin, key_address, score_tile
from numkv.cpu.attention.job import DECODE_KEYS, DECODE_ROWS, PEAK, SCORE_PITCH, TOTAL, Job, Piece, Sweep
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import Floats, floats_at, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import fill, row_address
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import exp, fma
from numkv.cpu.simd.tiles import load, store


@inlined
def _score_from(job: Job, piece: Piece, tile: Sweep, start: int, stop: int, scratch: Floats) -> int:
    """Score the tile of keys that begins at `start`, and return its length."""
    tile.start, tile.stop = start, min(start + DECODE_KEYS, stop)
    tile.following = key_address(job.keys.rows, tile, min(tile.stop, stop - 1))
    score_tile(job, piece, tile, scratch)
    return tile.stop - start


@Kernel
def measure_rows(job: Job, queue: Queue, scratch: Floats) -> None:
    tile, running = local(Sweep), scratch + job.work.regions.state
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        begin(job, piece, tile, piece.first_row, piece.rows, scratch)
        for index in range(piece.rows):
            running[2 * index + PEAK], running[2 * index + TOTAL] = NO_PEAK, ZERO
        for start in range(piece.start, piece.stop, DECODE_KEYS):
            count = _score_from(job, piece, tile, start, piece.stop, scratch)
            for index in range(piece.rows):
                absorb(tile.scores + index * SCORE_PITCH, count, running + 2 * index)
        for index in range(piece.rows):
            row, peak, total = piece.first_row + index, running[2 * index + PEAK], running[2 * index + TOTAL]
            kept = floats_at(row_in(job.lse, job, piece, piece.first_head, row))
            kept[0], kept[1] = peak, normaliser(job, piece.first_head, row, peak, total)[0]


@Kernel
def weigh_keys(job: Job, queue: Queue, scratch: Floats) -> None:
    tile, sums = local(Sweep), scratch + job.work.regions.per_key
    for item in dequeue(queue, job.work.piece_count, 1):
        piece = job.work.pieces[item]
        mass = floats_at(row_address(job.out, piece.sequence, 0, piece.first_head))
        for first_row in range(0, piece.rows, DECODE_ROWS):
            rows = min(DECODE_ROWS, piece.rows - first_row)
            first = max(piece.start, position_of(job, piece, first_row) - job.options.left)
            stop = min(piece.stop, position_of(job, piece, first_row + rows - 1) + job.options.right + 1)
            if first < stop:
                begin(job, piece, tile, first_row, rows, scratch)
            for start in range(first, stop, DECODE_KEYS):
                count = _score_from(job, piece, tile, start, stop, scratch)
                fill(sums, count, ZERO)
                for index in range(rows):
                    kept = floats_at(row_in(job.lse, job, piece, piece.first_head, first_row + index))
                    scores, peak, factor = tile.scores + index * SCORE_PITCH, kept[0], kept[1]
                    for key in range(0, count, LANES):
                        store(sums + key, fma(exp(load(scores + key) - peak), factor, load(sums + key)))
                for key in range(count):
                    mass[start + key] += sums[key]
