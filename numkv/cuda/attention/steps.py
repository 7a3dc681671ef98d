"""The steps and zeros of keys that are scaled by channel, on tensor cores.

Codes are exact in float16, where the keys that they stand for are not. So a query is multiplied by a tile's steps,
without rounding, and then by the codes; and its product with the zeros is added to every score. A *table* in shared
memory has `dim` steps, and then `dim` zeros.
"""

from numkv.core.formats import TILE
from numkv.cuda.attention.job import Job, Piece, Slot, address_from
from numkv.cuda.attention.staging import copy_vector
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import i32, u32
from numkv.cuda.formats.channels import steps_row
from numkv.cuda.formats.rows import VECTOR_BYTES, row_address

_SIDE_LANES = 16


def steps_bytes(dim: int) -> int:
    return 4 * dim


@device
def fetch_steps(job: Job, piece: Piece, first_key: int, slot: Slot, table: int, dim: int) -> None:
    """A warp starts to copy those of `first_key`, whose slot its first lane has. What is not there becomes zeros."""
    steps, (side, turn) = job.keys.steps, ptx.divmod32(ptx.lane_index(), _SIDE_LANES)
    row = address_from(row_address(steps, slot.block, steps_row(slot.token), piece.kv_head), 0)
    source = row + (steps.token_stride if side else 0)
    for first in unroll(0, 2 * dim, _SIDE_LANES * VECTOR_BYTES):
        offset = i32(first + turn * VECTOR_BYTES)
        if offset < i32(2 * dim):
            wanted = (i32(first_key) < piece.stop) & (offset < i32(2 * job.keys.width))
            copy_vector(job, table + side * 2 * dim + offset, source + offset, wanted)
    ptx.commit_copies()


@device
def times_steps(query: int, steps: int) -> tuple[int, int]:
    """Two channels, as two terms. Queries are below 2, and steps are at most 2**14."""
    high = ptx.fma_f16x2(query, ptx.abs_f16x2(steps), 0)
    return high, ptx.fma_f16x2(query, ptx.abs_f16x2(steps), ptx.negate_f16x2(high))


@device
def is_marked(table: int, token: int) -> bool:
    """Whether a token of the tile was not finite."""
    return ptx.shared_load16(table + 2 * (token & TILE - 1)) >= u32(0x8000)
