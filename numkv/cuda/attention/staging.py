"""How prefill lays 16-bit rows out in shared memory, and copies them there from a cache of the same format."""

from typing import Any, NamedTuple

from numkv.cuda.attention.job import VALUE_LANE, Job, Piece, Side, Slot, address_from, locate, or_zeros, query_address
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, device
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import i32
from numkv.cuda.formats.items import load_bits
from numkv.cuda.formats.rows import VECTOR_BYTES, channel_offset


class TileShape(NamedTuple):
    """A thread block takes `rows` rows, and `keys` keys at a time. `parts` warps share a row, and split its sums."""

    dim: int
    warps: int
    keys: int
    rows: int = 128
    parts: int = 1
    latent_dim: int = 0  # If it is given, the values are so many leading channels of the keys, and share their tile.

    @property
    def warp_rows(self) -> int:
        return self.rows * self.parts // self.warps

    @property
    def warp_channels(self) -> int:
        return (self.latent_dim or self.dim) // self.parts


@device
def swizzled(row: int, vector: int, row_bytes: int) -> int:
    """Any 8 rows keep one vector in 8 different groups of banks."""
    return i32(row * row_bytes + ((vector ^ row & 7) << 4))


@device
def moved(offset: int, rows: int, vectors: int, row_bytes: int) -> int:
    """From a swizzled offset in vector 0 or 1, by a multiple of 8 rows and of 2 vectors, mostly as a constant."""
    return i32((offset ^ (vectors & 7) << 4) + (vectors >> 3 << 7) + rows * row_bytes)


@device
def _is_vector(address: int, stride: int) -> bool:
    return (stride == 2) & (address & VECTOR_BYTES - 1 == 0)


@device
def copy_vector(job: Job, target: int, source: int, wanted: bool) -> None:
    """A copy of 0 bytes reads nothing and leaves zeros, but the manual still asks for a valid address."""
    ptx.copy_async16(target, or_zeros(job, source, wanted), VECTOR_BYTES if wanted else 0)


def copiers(tiling: TileShape) -> tuple[Any, Any]:
    """8 lanes copy 128 bytes of a row. Whatever is not there becomes zeros."""
    dim, row_bytes, tile_bytes = tiling.dim, tiling.dim * 2, tiling.keys * tiling.dim * 2
    warp_rows, warp_keys, latent = tiling.rows // tiling.warps, tiling.keys // tiling.warps, bool(tiling.latent_dim)

    @device
    def copy_queries(job: Job, piece: Piece, target: int) -> None:
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        stride = job.query.channel_stride
        for row in loop(warp * warp_rows + (lane >> 3), (warp + 1) * warp_rows, 4):
            query = query_address(job, piece, row)
            for channel in loop((lane & 7) * 8, dim, 64):
                vector, wanted = (
                    target + swizzled(row, channel >> 3, row_bytes),
                    (query != 0) & (channel < job.keys.dim),
                )
                if _is_vector(query, stride) or not wanted:
                    copy_vector(job, vector, query + channel * 2, wanted)
                else:
                    for i in loop(8):
                        ptx.shared_store16(
                            vector + i * 2, load_bits(job.query.format, query + (channel + i) * stride)[0]
                        )

    @device
    def copy_side(job: Job, side: Side, located: int, first_lane: int, target: int) -> None:
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        channel = i32((lane & 7) * 8)
        for first in unroll(0, warp_keys, 4):
            source = address_from(located, first_lane + first + (lane >> 3))
            vector = target + swizzled(warp * warp_keys + first + (lane >> 3), lane & 7, row_bytes)
            for skip in unroll(0, dim, 64):
                wanted = (source != 0) & (i32(channel + skip) < side.dim)
                address = source + channel_offset(side.rows, channel) + channel_offset(side.rows, skip)
                copy_vector(job, vector + skip * 2, address, wanted)

    @device
    def copy_tile(job: Job, piece: Piece, slot: Slot, target: int) -> None:
        located = locate(job, piece, slot)
        copy_side(job, job.keys, located, 0, target)
        if not latent:
            copy_side(job, job.values, located, VALUE_LANE, target + tile_bytes)
        ptx.commit_copies()

    return copy_queries, copy_tile
