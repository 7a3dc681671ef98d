"""What prefill adds for a quantised cache: its tiles and any queries become float16, with their scales kept apart.

Codes are exact in float16, and int4's values good to 11 bits. The format is a run-time value. Half of a thread block
takes the keys of a tile and half the values, four lanes to a token. A thread holds its part of the next tile in
registers while this one is worked on: for every fourth chunk, four words of codes and its group. The float16 blocks
beside rounded ones need no widening, and are copied straight to their tile.
"""

from typing import Any

from numkv.core.formats import GROUP, INT4
from numkv.core.operands import CHUNK
from numkv.cuda.attention.job import Job, Piece, Side, Slot, or_zeros
from numkv.cuda.attention.queries import ROW_LANES, load_query, query_channel
from numkv.cuda.attention.softmax import (
    NO_PEAK,
    ONE,
    SLACK,
    ZERO,
    finish,
    outgrows,
    raise_bound,
    store_group,
)
from numkv.cuda.attention.staging import copy_vector, swizzled
from numkv.cuda.attention.terms import OPERANDS, Operand, narrow_groups
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, device
from numkv.cuda.compiler.lanes import sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import f32, i32, i64, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.codecs import CODECS
from numkv.cuda.formats.codes import FLOAT16, GROUPED, switch
from numkv.cuda.formats.rows import VECTOR_BYTES, channel_offset, row_address

WARPS, KEYS = 8, 32
SCALE_BYTES = 2 * KEYS * 4  # They follow a tile's keys and values.
HELD_WORDS = 5
_WARP_ROWS = 16
_SIDE_THREADS = WARPS * WARP // 2
_STRIDE = 4 * CHUNK  # The channels from one of a thread's chunks to the next.
_LIFT = 15 - SLACK
_BARE_CODES = 0x3F80  # A group with step 1 and zero 0.


@device
def own_key() -> int:
    return i32(ptx.thread_index() >> 2 & KEYS - 1)


@device
def _takes_keys() -> bool:
    return ptx.thread_index() < _SIDE_THREADS


@device
def _own_vector(held: Tile, chunk: int, half: int) -> int:
    """The offset in a tile of half of one of this thread's chunks."""
    return swizzled(own_key(), 8 * chunk + 2 * (ptx.lane_index() & 3) + half, len(held[()]) * _STRIDE * 2)


@device
def _tile_bytes(held: Tile) -> int:
    return KEYS * len(held[()]) * _STRIDE * 2


@device
def _fetch_side(job: Job, piece: Piece, side: Side, slot: Slot, held: Tile, target: int) -> float:
    first, inside = (ptx.lane_index() & 3) * CHUNK, slot.token >= 0
    row = row_address(side.rows, slot.block, u32(slot.token), piece.kv_head)
    groups = row_address(side.groups, slot.block, u32(slot.token), piece.kv_head)
    for i in unroll(len(held[()])):
        channel = i32(first + i * _STRIDE)
        wanted = inside & (channel < side.width)
        address = or_zeros(job, row + channel_offset(side.rows, channel), wanted)
        if side.rows.format == GROUPED:
            held[i, 0], held[i, 1] = ptx.load64_nc(address)
            group = groups + ptx.divmod32(channel, GROUP)[0] * side.groups.channel_stride
            held[i, 4] = ptx.load32_nc(or_zeros(job, group, wanted)) if side.groups.address else u32(_BARE_CODES)
        elif side.rows.format == FLOAT16:
            for half in unroll(2):
                is_there = wanted & (i32(channel + 8 * half) < side.width)
                copy_vector(job, target + _own_vector(held, i, half), address + VECTOR_BYTES * half, is_there)
            ptx.commit_copies()
        else:
            held[i, 0], held[i, 1], held[i, 2], held[i, 3] = ptx.load128_nc(address)
    scale = row_address(side.scales, slot.block, u32(slot.token), piece.kv_head)
    scale += piece.sequence * side.scales.channel_stride
    return ptx.load_f32_nc(or_zeros(job, scale, inside)) if side.scales.address else ONE


@device
def fetch_tile(job: Job, piece: Piece, slot: Slot, held: Tile, target: int) -> float:
    """Gives the token's scale. Whatever is not there becomes zeros."""
    if _takes_keys():
        return _fetch_side(job, piece, job.keys, slot, held, target)
    return _fetch_side(job, piece, job.values, slot, held, target + _tile_bytes(held))


def _widener(operand: Operand) -> Any:
    along = operand.along

    @device
    def widen(held: Tile, target: int) -> None:
        words = tile(4, u32(0))
        for i in unroll(len(held[()])):
            for half in unroll(2):
                for word in unroll(4):
                    words[word] = along(held, i, 4 * half + word)[0]
                ptx.shared_store128(target + _own_vector(held, i, half), words[()])

    return widen


_widen_groups = _widener(OPERANDS[INT4])
_widen_bytes = switch({stored: _widener(OPERANDS[stored]) for stored, codec in CODECS.items() if codec.widen})


@device
def widen_tile(job: Job, held: Tile, scale: float, target: int) -> None:
    tile_bytes = _tile_bytes(held)
    stored, rows = (
        (job.keys.rows.format, target) if _takes_keys() else (job.values.rows.format, i32(target + tile_bytes))
    )
    if stored == GROUPED:
        scale *= narrow_groups(held, 4, 2)
        _widen_groups(held, rows)
    elif stored != FLOAT16:
        _widen_bytes(stored, (held, rows))
    if ptx.lane_index() & 3 == 0:
        ptx.shared_store_f32(target + 2 * tile_bytes + ptx.thread_index(), scale)


@device
def scale_columns(scales: int, scores: Tile) -> None:
    for j in unroll(0, KEYS // 4, 2):
        pair = ptx.shared_load64(scales + (4 * j + 2 * (ptx.lane_index() & 3)) * 4)
        for i in unroll(2):
            scores[i, j] *= ptx.bits_to_float(pair[0])
            scores[i, j + 1] *= ptx.bits_to_float(pair[1])


@device
def scale_rows(factors: Any, scores: Tile) -> None:
    for i in unroll(2):
        for j in unroll(len(scores[0])):
            scores[i, j] *= factors[i]


@device
def fit_weights(weights: Tile, bounds: Tile, sums: Tile) -> None:
    """Divide weights that carry their values' scales by their row's bound, `bounds[row, 0]`."""
    highest, outgrown = tile(2, ZERO), False
    for i in unroll(2):
        for j in unroll(KEYS // 4):
            highest[i] = ptx.fmax(highest[i], weights[i, j])
        outgrown |= outgrows(highest[i], bounds[i, 0])
    if ptx.any_lane(outgrown):
        bounds[0, 0], near = raise_bound(bounds[0, 0], highest[0])
        bounds[1, 0], far = raise_bound(bounds[1, 0], highest[1])
        scale_rows((near, far), sums)
    lift = f32(2.0**_LIFT)
    scale_rows((lift * ptx.reciprocal(bounds[0, 0]), lift * ptx.reciprocal(bounds[1, 0])), weights)


def row_movers(dim: int) -> tuple[Any, Any]:
    """Both use only the warp's own rows of the queries' shared memory."""
    row_bytes, own_channels, columns = dim * 2, dim // ROW_LANES, dim // 4

    @device
    def stage_queries(job: Job, piece: Piece, first_row: int, queries: int, gains: Tile) -> None:
        """`gains` get the unit and the softmax scale of this lane's two rows."""
        side = ptx.divmod32(ptx.lane_index(), ROW_LANES)[0]
        for g in loop(_WARP_ROWS // 2):
            row, values = i32(first_row + 8 * side + g), tile(own_channels, ZERO)
            gain = load_query(job, piece, row, values, tile(own_channels, i64(0))) * job.scale
            near, far = ptx.shuffle_from(gain, 0), ptx.shuffle_from(gain, ROW_LANES)
            if ptx.lane_index() >> 2 == g:
                gains[()] = near, far
            for i in unroll(0, own_channels, 4):
                vector, channel = ptx.divmod32(query_channel(i), 8)
                words = ptx.pack_f16(values[i], values[i + 1]), ptx.pack_f16(values[i + 2], values[i + 3])
                ptx.shared_store64(queries + swizzled(row, vector, row_bytes) + channel * 2, words)

    @device
    def store_rows(
        job: Job, piece: Piece, first_row: int, queries: int, peaks: Tile, totals: Tile, bounds: Tile, sums: Tile
    ) -> None:
        """Eight rows at a time pass through shared memory, from which a warp reads a group."""
        lane, own = ptx.lane_index(), queries + first_row * row_bytes
        g, t = ptx.divmod32(lane, 4)
        for i in unroll(2):
            total = sum_of_lanes(totals[i], 2)
            peak = NO_PEAK if total == ZERO else peaks[i]
            ptx.sync_warp()
            for j in unroll(0, columns, 2):
                pair = ptx.float_to_bits(sums[i, j]), ptx.float_to_bits(sums[i, j + 1])
                ptx.shared_store64(own + (g * dim + (4 * j + 2 * t ^ (g & 3) << 3)) * 4, pair)
            ptx.sync_warp()
            for row in loop(min(piece.rows - first_row - 8 * i, 8)):
                row_peak, row_total = ptx.shuffle_from(peak, 4 * row), ptx.shuffle_from(total, 4 * row)
                unit = ptx.shuffle_from(bounds[i, 0], 4 * row) * f32(2.0**-_LIFT)
                target = finish(job, piece, first_row + 8 * i + row, row_peak, row_total, lane == 0)
                for first in loop(0, job.values.dim, GROUP):
                    weighted_sum = ptx.shared_load_f32(own + (row * dim + (first + lane ^ (row & 3) << 3)) * 4)
                    store_group(job, target, first, weighted_sum * unit)

    return stage_queries, store_rows
