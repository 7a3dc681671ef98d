"""The whole matrix of scores, which the attention kernels never hold. A thread block takes 16 rows through all keys."""

from numkv.cuda.attention.general import KEYS, LANE_KEYS, SCORING_BYTES, THREADS, WARP_ROWS, score
from numkv.cuda.attention.job import Job, load_piece, row_in
from numkv.cuda.attention.softmax import NO_PEAK, ZERO, conclude, describe_row, exp, sees
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Float32, Int32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.items import store_value


@kernel(threads=THREADS, name="attention_scores", min_blocks=2, shared_bytes=SCORING_BYTES)
def store_scores(job: Job, pieces: Address, columns: Int32, softmax: Int32, unseen: Float32) -> None:
    """A softmax scores the keys twice: first to find each row's peak and total, which then becomes its factor."""
    piece = load_piece(job, pieces, ptx.block_x())
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    peaks, totals = tile(WARP_ROWS, NO_PEAK), tile(WARP_ROWS, ZERO)
    for stores in loop(1 - softmax, 2):
        for first_key in loop(0, columns, KEYS):
            scores = tile(WARP_ROWS, LANE_KEYS, ZERO)
            score(job, piece, first_key, scores)
            for i in unroll(WARP_ROWS):
                row = warp * WARP_ROWS + i
                if not stores:
                    peak = ptx.fmax(peaks[i], max_of_lanes(ptx.fmax(scores[i, 0], scores[i, 1]), 5))
                    totals[i] = totals[i] * exp(peaks[i] - peak) + (exp(scores[i, 0] - peak) + exp(scores[i, 1] - peak))
                    peaks[i] = peak
                elif row < piece.rows:
                    view, target = describe_row(job, piece, row), row_in(job.out, job, piece, row)
                    for j in unroll(LANE_KEYS):
                        key = first_key + lane + j * WARP
                        value = scores[i, j] if sees(view, key) else unseen
                        if softmax:
                            value = exp(scores[i, j] - peaks[i]) * totals[i]
                        if key < columns:
                            store_value(job.out.format, target + key * job.out.channel_stride, value)
        if not stores:
            for i in unroll(WARP_ROWS):
                row = min(warp * WARP_ROWS + i, piece.rows - 1)
                totals[i] = conclude(job, piece, row, peaks[i], sum_of_lanes(totals[i], 5), False).factor
