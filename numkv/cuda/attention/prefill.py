"""Attention for many rows on tensor cores, where the query and the cache are the same 16-bit format.

A thread block keeps 128 queries in shared memory, and copies the next tile of keys and values while it works on this
one. A warp takes 16 or 32 rows. With `g, t = divmod(lane, 4)`, a lane has rows g, g + 8, ... of those, and columns
2t and 2t + 1 of every 8 keys or channels.
"""

import functools
from typing import Any, NamedTuple

from numkv.cuda import ptx
from numkv.cuda.attention.job import (
    VALUE_LANE,
    Job,
    Piece,
    Side,
    Slot,
    Tile,
    address_from,
    load_piece,
    locate,
    look_up,
    position_of,
    query_address,
)
from numkv.cuda.attention.softmax import (
    HIDDEN,
    LOG2_E,
    NO_PEAK,
    ONE,
    ZERO,
    Target,
    describe_row,
    finish,
    max_of_lanes,
    needs_shaping,
    normalised,
    shape,
    sum_of_lanes,
)
from numkv.cuda.attention.terms import OPERANDS, Half
from numkv.cuda.codecs import load_bits, store_value
from numkv.cuda.jit import WARP, Address, Kernel, device, f32, i32, i64, kernel, loop, tile, u32, unroll
from numkv.cuda.rows import VECTOR_BYTES, channel_offset
from numkv.formats import BFLOAT16, FLOAT16, Format

FORMATS = FLOAT16, BFLOAT16
ROWS = 128
_SLACK = 8  # A score may pass its row's peak by this many powers of two before the sums are rescaled.


class _Tiling(NamedTuple):
    dim: int
    warps: int
    keys: int


# As many rows to a warp, and then keys to a tile, as 255 registers hold.
_TILINGS = {64: _Tiling(64, 4, 64), 128: _Tiling(128, 4, 32), 256: _Tiling(256, 8, 32)}


@device
def _swizzled(row: int, vector: int, row_bytes: int) -> int:
    """Any 8 rows keep one vector in 8 different groups of banks."""
    return i32(row * row_bytes + ((vector ^ row & 7) << 4))


@device
def _moved(offset: int, rows: int, vectors: int, row_bytes: int) -> int:
    """From a swizzled offset in vector 0 or 1, by a multiple of 8 rows and of 2 vectors, mostly as a constant."""
    return i32((offset ^ (vectors & 7) << 4) + (vectors >> 3 << 7) + rows * row_bytes)


@device
def _is_vector(address: int, stride: int) -> bool:
    return (stride == 2) & (address & VECTOR_BYTES - 1 == 0)


def _copiers(tiling: _Tiling) -> tuple[Any, Any]:
    """8 lanes copy 128 bytes of a row. Whatever is not there becomes zeros: a copy of 0 bytes reads nothing."""
    dim, row_bytes, tile_bytes = tiling.dim, tiling.dim * 2, tiling.keys * tiling.dim * 2
    warp_rows, warp_keys = ROWS // tiling.warps, tiling.keys // tiling.warps

    @device
    def copy_queries(job: Job, piece: Piece, target: int) -> None:
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        stride = job.query.channel_stride
        for row in loop(warp * warp_rows + (lane >> 3), (warp + 1) * warp_rows, 4):
            query = query_address(job, piece, row)
            for channel in loop((lane & 7) * 8, dim, 64):
                vector, wanted = (
                    target + _swizzled(row, channel >> 3, row_bytes),
                    (query != 0) & (channel < job.keys.dim),
                )
                if _is_vector(query, stride) or not wanted:
                    ptx.copy_async16(vector, query + channel * 2, 16 if wanted else 0)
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
            vector = target + _swizzled(warp * warp_keys + first + (lane >> 3), lane & 7, row_bytes)
            for skip in unroll(0, dim, 64):
                wanted = (source != 0) & (i32(channel + skip) < side.dim)
                address = source + channel_offset(side.rows, channel) + channel_offset(side.rows, skip)
                ptx.copy_async16(vector + skip * 2, address, 16 if wanted else 0)

    @device
    def copy_tile(job: Job, piece: Piece, slot: Slot, target: int) -> None:
        located = locate(job, piece, slot)
        copy_side(job, job.keys, located, 0, target)
        copy_side(job, job.values, located, VALUE_LANE, target + tile_bytes)
        ptx.commit_copies()

    return copy_queries, copy_tile


def _products(half: Half, tiling: _Tiling) -> tuple[Any, Any]:
    mma, pack, keys, dim, row_bytes = half.mma, half.pack, tiling.keys, tiling.dim, tiling.dim * 2
    panels = ROWS // tiling.warps // 16

    @device
    def add_product(sums: Tile, panel: int, column: int, left: Any, right: Any) -> None:
        """To the 16 x 16 block whose first element, in this lane, is `[2 * panel, column]`."""
        i = 2 * panel
        for n in unroll(2):
            j = column + 2 * n
            earlier = sums[i, j], sums[i, j + 1], sums[i + 1, j], sums[i + 1, j + 1]
            later = mma(left, (right[2 * n], right[2 * n + 1]), earlier)
            sums[i, j], sums[i, j + 1], sums[i + 1, j], sums[i + 1, j + 1] = later

    @device
    def score(queries: int, key_tile: int, scores: Tile) -> None:
        lane = ptx.lane_index()
        in_queries = _swizzled(lane & 15, lane >> 4, row_bytes)
        in_keys = _swizzled((lane >> 4 << 3) + (lane & 7), lane >> 3 & 1, row_bytes)
        left = tile(panels, 4, u32(0))
        for channel in unroll(0, dim, 16):
            for panel in unroll(panels):
                left[panel] = ptx.load_matrices(queries + _moved(in_queries, panel * 16, channel >> 3, row_bytes))
            for key in unroll(0, keys, 16):
                right = ptx.load_matrices(key_tile + _moved(in_keys, key, channel >> 3, row_bytes))
                for panel in unroll(panels):
                    add_product(scores, panel, key >> 2, left[panel], right)

    @device
    def weigh(weights: Tile, value_tile: int, sums: Tile) -> None:
        lane = ptx.lane_index()
        in_values = _swizzled(lane & 15, lane >> 4, row_bytes)
        left = tile(panels, 4, u32(0))
        for key in unroll(0, keys, 16):
            for panel in unroll(panels):
                for word in unroll(4):
                    i, j = 2 * panel + (word & 1), (key >> 2) + (word & 2)
                    left[panel, word] = pack(weights[i, j], weights[i, j + 1])
            for channel in unroll(0, dim, 16):
                right = ptx.load_matrices_transposed(value_tile + _moved(in_values, key, channel >> 3, row_bytes))
                for panel in unroll(panels):
                    add_product(sums, panel, channel >> 2, left[panel], right)

    return score, weigh


def _softmax(half: Half, tiling: _Tiling) -> tuple[Any, Any, Any]:
    pack, lift, drop = half.pack, f32(half.headroom - _SLACK), f32(2.0 ** (_SLACK - half.headroom))
    rows, columns, channels = ROWS // tiling.warps // 8, tiling.keys // 4, tiling.dim // 4

    @device
    def shape_tile(job: Job, piece: Piece, first_row: int, first_key: int, gain: float, scores: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        keys, row_scores = tile(columns, i32(0)), tile(columns, ZERO)
        for i in unroll(rows):
            for j in unroll(columns):
                keys[j], row_scores[j] = first_key + (j >> 1) * 8 + 2 * t + (j & 1), scores[i, j] * gain
            row = describe_row(job, piece, first_row + 8 * i + g)
            shape(job, row, keys, row_scores, tile(columns, i64(0)), tile(columns, ZERO))
            scores[i] = row_scores[()]

    @device
    def absorb(scores: Tile, rate: float, peaks: Tile, totals: Tile, sums: Tile) -> None:
        """Turn scores into weights, `exp2((score - peak) * rate + lift)`."""
        highest, excess = tile(rows, HIDDEN), HIDDEN
        for i in unroll(rows):
            for j in unroll(columns):
                highest[i] = ptx.fmax(highest[i], scores[i, j])
            excess = ptx.fmax(excess, highest[i] - peaks[i])
        if ptx.any_lane(excess * rate > f32(_SLACK)):
            for i in unroll(rows):
                peak = ptx.fmax(peaks[i], max_of_lanes(highest[i], 2))
                peaks[i], shrink = peak, ptx.exp2((peaks[i] - peak) * rate)
                totals[i] *= shrink
                for j in unroll(channels):
                    sums[i, j] *= shrink
        for i in unroll(rows):
            for j in unroll(columns):
                scores[i, j] = ptx.exp2((scores[i, j] - peaks[i]) * rate + lift)
            total = scores[i, 0]
            for j in unroll(1, columns):
                total += scores[i, j]
            totals[i] += total

    @device
    def store_row(job: Job, piece: Piece, target: Target, sums: Tile, i: int) -> None:
        first = (ptx.lane_index() & 3) * 2
        address = target.address + first * target.stride
        for j in unroll(channels):
            sums[i, j] = normalised(target, sums[i, j] * drop)
        if piece.partial >= 0:
            for j in unroll(0, channels, 2):
                if 4 * j < job.values.dim:
                    ptx.store64(address + j * 16, (ptx.float_to_bits(sums[i, j]), ptx.float_to_bits(sums[i, j + 1])))
        elif (target.stride == 2) & (address & 3 == 0):
            for j in unroll(0, channels, 2):
                if 4 * j < job.values.dim:
                    ptx.store32(address + j * 8, pack(sums[i, j], sums[i, j + 1]))
        else:  # Registers cannot be indexed, so they move past one copy of the code.
            for _ in loop(0, job.values.dim, 8):
                store_value(target.format, address, sums[i, 0])
                store_value(target.format, address + target.stride, sums[i, 1])
                address += 8 * target.stride
                for j in unroll(channels - 2):
                    sums[i, j] = sums[i, j + 2]

    @device
    def store_rows(job: Job, piece: Piece, first_row: int, unit: float, peaks: Tile, totals: Tile, sums: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for i in unroll(rows):
            row, total = first_row + 8 * i + g, sum_of_lanes(totals[i], 2) * drop
            if row < piece.rows:
                peak = NO_PEAK if total == ZERO else peaks[i] * unit
                store_row(job, piece, finish(job, piece, row, peak, total, t == 0), sums, i)

    return shape_tile, absorb, store_rows


@functools.cache
def prefill(stored: Format, dim: int) -> Kernel:
    """For keys and values of up to `dim` channels, in aligned vectors."""
    half, tiling = OPERANDS[stored].half, _TILINGS[dim]
    keys, warp_rows, warp_keys = tiling.keys, ROWS // tiling.warps, tiling.keys // tiling.warps
    rows, columns, channels = warp_rows // 8, keys // 4, dim // 4
    query_bytes, tile_bytes = ROWS * dim * 2, keys * dim * 2
    copy_queries, copy_tile = _copiers(tiling)
    score, weigh = _products(half, tiling)
    shape_tile, absorb, store_rows = _softmax(half, tiling)

    @kernel(
        threads=tiling.warps * WARP,
        name=f"attention_prefill_{stored.name}_{dim}",
        min_blocks=8 // tiling.warps,
        shared_bytes=query_bytes + 4 * tile_bytes,
    )
    def attend(job: Job, pieces: Address) -> None:
        piece = load_piece(job, pieces, ptx.block_x())
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        first_row, own_key = i32(warp * warp_rows), i32(warp * warp_keys + (lane & warp_keys - 1))
        queries, current = ptx.shared_base(), i32(ptx.shared_base() + query_bytes)
        following = i32(current + 2 * tile_bytes)
        slot = look_up(job, piece, piece.start + own_key)
        copy_queries(job, piece, queries)
        copy_tile(job, piece, slot, current)
        slot = look_up(job, piece, piece.start + keys + own_key)

        # The keys that some of the warp's rows see, and those that all of them see with nothing to shape.
        earliest = position_of(job, piece, first_row)
        latest = position_of(job, piece, min(first_row + warp_rows, piece.rows) - 1)
        seen = i32(earliest - job.left), i32(latest + job.right + 1 if first_row < piece.rows else 0)
        plain = (job.scale > ZERO) & (not needs_shaping(job))
        interior = i32(latest - job.left), i32(min(earliest + job.right + 1, piece.stop) if plain else 0)
        # Plain scores stay unscaled until the exponential.
        gain, unit = (ONE, job.scale) if plain else (job.scale, ONE)

        peaks, totals, sums = tile(rows, NO_PEAK), tile(rows, ZERO), tile(rows, channels, ZERO)
        ptx.wait_copies(0)
        for first_key in loop(piece.start, piece.stop, keys):
            ptx.sync_block()
            stop = i32(first_key + keys)
            if stop < piece.stop:
                copy_tile(job, piece, slot, following)
                slot = look_up(job, piece, stop + keys + own_key)
            if (stop > seen[0]) & (first_key < seen[1]):
                scores = tile(rows, columns, ZERO)
                score(queries + first_row * dim * 2, current, scores)
                if (first_key < interior[0]) | (stop > interior[1]):
                    shape_tile(job, piece, first_row, first_key, gain, scores)
                absorb(scores, unit * LOG2_E, peaks, totals, sums)
                weigh(scores, current + tile_bytes, sums)
            current, following = following, current
            ptx.wait_copies(0)
        store_rows(job, piece, first_row, unit, peaks, totals, sums)

    return attend
