"""Attention for many rows on tensor cores: the query and the cache are one 16-bit format, or the cache is quantised.

A thread block keeps its queries in shared memory, and copies the next tile of keys and values while it works on this
one. A warp takes 16 or 32 rows. With `g, t = divmod(lane, 4)`, a lane has rows g, g + 8, ... of those, and columns
2t and 2t + 1 of every 8 keys or channels. The sums of a latent row are too many for one warp, so two score it alike
and take half of its channels each.
"""

import dataclasses
import functools
from typing import Any

from numkv.core.formats import BFLOAT16, FLOAT16, Format
from numkv.cuda.attention import widening
from numkv.cuda.attention.job import Job, Piece, load_piece, look_up, position_of, unless_hidden
from numkv.cuda.attention.softmax import (
    HIDDEN,
    LOG2_E,
    NO_PEAK,
    ONE,
    SLACK,
    ZERO,
    Target,
    describe_row,
    finish,
    needs_shaping,
    normalised,
    plain_keys,
    shape,
)
from numkv.cuda.attention.staging import TileShape, copiers, moved, swizzled
from numkv.cuda.attention.steps import fetch_steps, is_marked, steps_bytes, times_steps
from numkv.cuda.attention.terms import OPERANDS, Half
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, Kernel, device, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.channels import NAN
from numkv.cuda.formats.items import store_value

FORMATS = FLOAT16, BFLOAT16


# As many rows to a warp, and then keys to a tile, as 255 registers hold.
TILINGS = {
    64: TileShape(64, 4, 64),
    128: TileShape(128, 4, 32),
    256: TileShape(256, 8, 32),
    576: TileShape(576, 8, 32, rows=64, parts=2, latent_dim=512),
}


def _products(half: Half, tiling: TileShape) -> tuple[Any, Any]:
    mma, pack, keys, dim, row_bytes = half.mma, half.pack, tiling.keys, tiling.dim, tiling.dim * 2
    panels, warp_channels = tiling.warp_rows // 16, tiling.warp_channels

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
    def score(queries: int, key_tile: int, by_channel: bool, table: int, scores: Tile) -> None:
        """Keys that are scaled `by_channel` are codes, with a `table` of steps."""
        lane = ptx.lane_index()
        in_queries = swizzled(lane & 15, lane >> 4, row_bytes)
        in_keys = swizzled((lane >> 4 << 3) + (lane & 7), lane >> 3 & 1, row_bytes)
        in_table = table + (lane >> 4) * row_bytes + (lane >> 3 & 1) * 16  # All rows of a matrix are the same.
        left, rest, offsets = tile(panels, 4, u32(0)), tile(panels, 4, u32(0)), tile(panels, 4, ZERO)
        for channel in unroll(0, dim, 16):
            for panel in unroll(panels):
                left[panel] = ptx.load_matrices(queries + moved(in_queries, panel * 16, channel >> 3, row_bytes))
                if by_channel:
                    fitted = ptx.load_matrices(in_table + channel * 2)
                    offsets[panel] = mma(left[panel], fitted[2:], offsets[panel])
                    for word in unroll(4):
                        steps = fitted[1] if word & 2 else fitted[0]
                        left[panel, word], rest[panel, word] = times_steps(left[panel, word], steps)
            for key in unroll(0, keys, 16):
                right = ptx.load_matrices(key_tile + moved(in_keys, key, channel >> 3, row_bytes))
                for panel in unroll(panels):
                    add_product(scores, panel, key >> 2, left[panel], right)
                    if by_channel:
                        add_product(scores, panel, key >> 2, rest[panel], right)
        for j in unroll(keys // 4 if by_channel else 0):
            marked = is_marked(table, (j >> 1) * 8 + 2 * (lane & 3) + (j & 1))
            for i in unroll(2 * panels):
                scores[i, j] = NAN if marked else scores[i, j] + offsets[i >> 1, 2 * (i & 1)]

    @device
    def weigh(weights: Tile, value_tile: int, sums: Tile) -> None:
        lane = ptx.lane_index()
        in_values = swizzled(lane & 15, lane >> 4, row_bytes)
        left = tile(panels, 4, u32(0))
        for key in unroll(0, keys, 16):
            for panel in unroll(panels):
                for word in unroll(4):
                    i, j = 2 * panel + (word & 1), (key >> 2) + (word & 2)
                    left[panel, word] = pack(weights[i, j], weights[i, j + 1])
            for channel in unroll(0, warp_channels, 16):
                right = ptx.load_matrices_transposed(value_tile + moved(in_values, key, channel >> 3, row_bytes))
                for panel in unroll(panels):
                    add_product(sums, panel, channel >> 2, left[panel], right)

    return score, weigh


def _softmax(half: Half, tiling: TileShape) -> tuple[Any, Any, Any]:
    pack, lift, drop = half.pack, f32(half.headroom - SLACK), f32(2.0 ** (SLACK - half.headroom))
    rows, columns, channels = tiling.warp_rows // 8, tiling.keys // 4, tiling.warp_channels // 4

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
        if ptx.any_lane(excess * rate > f32(SLACK)):
            for i in unroll(rows):
                peak = ptx.fmax(peaks[i], max_of_lanes(highest[i], 2))
                peaks[i], shrink = peak, ptx.exp2((peaks[i] - peak) * rate)
                totals[i] *= shrink
                for j in unroll(len(sums[0])):
                    sums[i, j] *= shrink
        for i in unroll(rows):
            for j in unroll(columns):
                scores[i, j] = ptx.exp2((scores[i, j] - peaks[i]) * rate + lift)
            total = scores[i, 0]
            for j in unroll(1, columns):
                total += scores[i, j]
            totals[i] += total

    @device
    def store_row(job: Job, piece: Piece, target: Target, first_channel: int, sums: Tile, i: int) -> None:
        first, left = first_channel + (ptx.lane_index() & 3) * 2, i32(job.values.dim - first_channel)
        address = target.address + first * target.stride
        for j in unroll(channels):
            sums[i, j] = normalised(target, sums[i, j] * drop)
        if piece.partial >= 0:
            for j in unroll(0, channels, 2):
                if 4 * j < left:
                    ptx.store64(address + j * 16, (ptx.float_to_bits(sums[i, j]), ptx.float_to_bits(sums[i, j + 1])))
        elif (target.stride == 2) & (address & 3 == 0):
            for j in unroll(0, channels, 2):
                if 4 * j < left:
                    ptx.store32(address + j * 8, pack(sums[i, j], sums[i, j + 1]))
        else:  # Registers cannot be indexed, so they move past one copy of the code.
            for _ in loop(0, min(left, 4 * channels), 8):
                store_value(target.format, address, sums[i, 0])
                store_value(target.format, address + target.stride, sums[i, 1])
                address += 8 * target.stride
                for j in unroll(channels - 2):
                    sums[i, j] = sums[i, j + 2]

    @device
    def store_rows(
        job: Job, piece: Piece, first_row: int, first_channel: int, unit: float, peaks: Tile, totals: Tile, sums: Tile
    ) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for i in unroll(rows):
            row, total = first_row + 8 * i + g, sum_of_lanes(totals[i], 2) * drop
            if row < piece.rows:
                peak = NO_PEAK if total == ZERO else peaks[i] * unit
                target = finish(job, piece, row, peak, total, t + first_channel == 0)
                store_row(job, piece, target, first_channel, sums, i)

    return shape_tile, absorb, store_rows


@functools.cache
def prefill(stored: Format | None, dim: int) -> Kernel:
    """For keys and values of up to `dim` channels, in aligned vectors.

    None stands for any quantised formats, and for float16 with a query of another dtype. If keys are scaled by channel,
    pieces and blocks start at multiples of `TILE`.
    """
    widened = stored is None
    if stored is None:  # Weights need no lift before they meet their values' scales.
        half = dataclasses.replace(OPERANDS[FLOAT16].half, headroom=SLACK)
        tiling = TileShape(dim, widening.WARPS, widening.KEYS)
    else:
        half, tiling = OPERANDS[stored].half, TILINGS[dim]
    keys, warp_rows, warp_keys = tiling.keys, tiling.warp_rows, tiling.keys // tiling.warps
    rows, columns, channels = warp_rows // 8, keys // 4, tiling.warp_channels // 4
    query_bytes, tile_bytes = tiling.rows * dim * 2, keys * dim * 2
    parts, values_at = tiling.parts, 0 if tiling.latent_dim else tile_bytes
    steps_at = 2 * tile_bytes + widening.SCALE_BYTES
    buffer_bytes = steps_at + steps_bytes(dim) if widened else values_at + tile_bytes
    held_chunks, held_words = dim // 64, widening.HELD_WORDS
    copy_queries, copy_tile = copiers(tiling)
    stage_queries, store_widened_rows = widening.row_movers(dim)
    score, weigh = _products(half, tiling)
    shape_tile, absorb, store_rows = _softmax(half, tiling)

    @kernel(
        threads=tiling.warps * WARP,
        name=f"attention_prefill_{stored.name if stored else 'quantised'}_{dim}",
        min_blocks=2 if widened and dim == 64 else 8 // tiling.warps,
        shared_bytes=query_bytes + 2 * buffer_bytes,
    )
    def attend(job: Job, pieces: Address) -> None:
        piece = load_piece(job, pieces, ptx.block_x())
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        panel, part = ptx.divmod32(warp, parts)
        first_row, first_channel = i32(panel * warp_rows), i32(part * 4 * channels)
        own_key = widening.own_key() if widened else i32(warp * warp_keys + (lane & warp_keys - 1))
        queries, current = ptx.shared_base(), i32(ptx.shared_base() + query_bytes)
        slot = look_up(job, piece, piece.start + own_key)
        gains, held, held_scale = tile(rows, ONE), tile(held_chunks, held_words, u32(0)), ONE
        if widened:
            stage_queries(job, piece, first_row, queries, gains)
            if job.keys.steps.address and warp == 0:
                fetch_steps(job, piece, piece.start, slot, current + steps_at, dim)
            slot = unless_hidden(job, piece, piece.start + own_key, slot)
            held_scale = widening.fetch_tile(job, piece, slot, held, current)
        else:
            copy_queries(job, piece, queries)
            copy_tile(job, piece, slot, current)
        slot = look_up(job, piece, piece.start + keys + own_key)

        # The keys that some of the warp's rows see, and those that all of them see with nothing to shape.
        earliest = position_of(job, piece, first_row)
        latest = position_of(job, piece, min(first_row + warp_rows, piece.rows) - 1)
        seen = i32(earliest - job.left), i32(latest + job.right + 1 if first_row < piece.rows else 0)
        plain = (widened | (job.scale > ZERO)) & (not needs_shaping(job))
        interior = plain_keys(job, piece, earliest, latest, plain)
        # Plain scores stay unscaled until the exponential, unless `gains` bring the scale.
        gain, unit = (ONE, ONE) if widened else (ONE, job.scale) if plain else (job.scale, ONE)

        peaks, totals, sums = tile(rows, NO_PEAK), tile(rows, ZERO), tile(rows, channels, ZERO)
        bounds = tile(rows, 1, ZERO)
        for first_key in loop(piece.start, piece.stop, keys):
            if widened:
                widening.widen_tile(job, held, held_scale, current)
            ptx.wait_copies(0)
            ptx.sync_block()
            following = i32(2 * (queries + query_bytes) + buffer_bytes - current)  # The other buffer.
            stop, scales = i32(first_key + keys), current + 2 * tile_bytes
            if stop < piece.stop:
                if widened:
                    if job.keys.steps.address and warp == 0:
                        fetch_steps(job, piece, stop, slot, following + steps_at, dim)
                    held_scale = widening.fetch_tile(job, piece, slot, held, following)
                else:
                    copy_tile(job, piece, slot, following)
                slot = look_up(job, piece, stop + keys + own_key)
            if (stop > seen[0]) & (first_key < seen[1]):
                scores = tile(rows, columns, ZERO)
                if widened and job.keys.steps.address:
                    score(queries + first_row * dim * 2, current, True, current + steps_at, scores)
                else:
                    score(queries + first_row * dim * 2, current, False, 0, scores)
                if widened:
                    widening.scale_columns(scales, scores)
                    widening.scale_rows(gains, scores)
                if (first_key < interior[0]) | (stop > interior[1]):
                    shape_tile(job, piece, first_row, first_key, gain, scores)
                if widened:
                    absorb(scores, LOG2_E, peaks, totals, bounds)
                    widening.scale_columns(scales + keys * 4, scores)
                    widening.fit_weights(scores, bounds, sums)
                else:
                    absorb(scores, unit * LOG2_E, peaks, totals, sums)
                weigh(scores, current + values_at + first_channel * 2, sums)
            current = following
        ptx.wait_copies(0)  # A piece without keys has yet to wait for its first copies.
        if widened:
            store_widened_rows(job, piece, first_row, queries, peaks, totals, bounds, sums)
        else:
            store_rows(job, piece, first_row, first_channel, unit, peaks, totals, sums)

    return attend
