"""The second pass of attention mass. The general kernel has left each row's peak and factor in `job.lse`.

A thread block owns 64 keys and goes through every row that sees them, so no sum needs an atomic.
"""

from numkv.cuda.attention.general import KEYS, LANE_KEYS, ROWS, SCORING_BYTES, THREADS, WARP_ROWS, score
from numkv.cuda.attention.job import Job, load_piece, or_zeros, row_in, with_rows
from numkv.cuda.attention.softmax import ZERO, exp
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.rows import row_address

_WARPS = THREADS // WARP


@kernel(threads=THREADS, name="attention_mass", min_blocks=3, shared_bytes=SCORING_BYTES + _WARPS * KEYS * 4)
def weigh_keys(job: Job, pieces: Address) -> None:
    """`job.out` is `[sequence, 1, head, key]`."""
    whole = load_piece(job, pieces, ptx.block_x())
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    sums, lost = tile(LANE_KEYS, ZERO), tile(LANE_KEYS, ZERO)
    for done in loop(0, whole.rows, ROWS):
        piece = with_rows(whole, whole.first_row + done, min(whole.rows - done, ROWS))
        scores, weights = tile(WARP_ROWS, LANE_KEYS, ZERO), tile(LANE_KEYS, ZERO)
        score(job, piece, piece.start, scores)
        for i in unroll(WARP_ROWS):
            row = warp * WARP_ROWS + i
            peak, factor = ptx.load64_nc(or_zeros(job, row_in(job.lse, job, piece, row), row < piece.rows))
            for j in unroll(LANE_KEYS):
                weights[j] += exp(scores[i, j] - ptx.bits_to_float(peak)) * ptx.bits_to_float(factor)
        for j in unroll(LANE_KEYS):  # Kahan's sum: a long prompt has millions of rows.
            term = weights[j] + lost[j]
            grown = sums[j] + term
            sums[j], lost[j] = grown, term - (grown - sums[j])

    by_warp = ptx.shared_base() + SCORING_BYTES
    for j in unroll(LANE_KEYS):
        ptx.shared_store_f32(by_warp + (warp * KEYS + lane + j * WARP) * 4, sums[j])
    ptx.sync_block()
    key = whole.start + ptx.thread_index()
    if key < whole.stop:
        mass = ZERO
        for each in unroll(_WARPS):
            mass += ptx.shared_load_f32(by_warp + (each * KEYS + ptx.thread_index()) * 4)
        ptx.store_f32(row_address(job.out, whole.sequence, 0, whole.kv_head) + key * 4, mass)
