"""Attention for 8 rows at a time, at the speed of memory.

Each warp takes every fourth step of 16 keys and shares nothing until the end. It streams a step through its
registers in slabs, those of the keys and then those of the values, and loads two slabs ahead of the one that it uses.
Even the products of 8 rows need tensor cores: scalar ones would take all that an H100 can issue while a channel loads.
"""

import functools

from numkv.core.formats import CHANNEL_FORMATS, GROUP, INT4, INT8, Format
from numkv.cuda.attention.groups import fetch_groups, post_groups, table_pitch
from numkv.cuda.attention.job import (
    VALUE_LANE,
    Job,
    Piece,
    Slot,
    load_piece,
    load_scale,
    locate,
    look_up,
    or_zeros,
    position_of,
    unless_hidden,
)
from numkv.cuda.attention.products import query_bytes, scale_sums, scorer, shift_sums, weigher
from numkv.cuda.attention.softmax import (
    LN_2,
    NO_PEAK,
    ONE,
    SLACK,
    ZERO,
    describe_row,
    exp,
    finish,
    needs_shaping,
    outgrows,
    plain_keys,
    raise_bound,
    shape,
    store_group,
)
from numkv.cuda.attention.steps import fetch_steps, is_marked, steps_bytes
from numkv.cuda.attention.terms import OPERANDS, ROUNDED_OPERANDS
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import split32
from numkv.cuda.compiler.jit import WARP, Kernel, device, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.channels import NAN
from numkv.cuda.formats.rows import row_address

ROWS = 8
_WARPS, STEP = 4, 16
KEYS = _WARPS * STEP
_SLABS_AHEAD = 2


@device
def _join_warps(job: Job, piece: Piece, row: int, state: int, pitch: int) -> None:
    """Each warp has left a state for every row: its sums and, in the last 8 bytes, its peak and total."""
    lane, stride = ptx.lane_index(), ROWS * pitch
    peak, total, shrinks = NO_PEAK, ZERO, tile(_WARPS, ZERO)
    for warp in unroll(_WARPS):
        peak = ptx.fmax(peak, ptx.shared_load_f32(state + warp * stride + pitch - 8))
    for warp in unroll(_WARPS):
        shrinks[warp] = exp(ptx.shared_load_f32(state + warp * stride + pitch - 8) - peak)
        total += shrinks[warp] * ptx.shared_load_f32(state + warp * stride + pitch - 4)
    target = finish(job, piece, row, peak, total, lane == 0)
    for first in loop(0, job.values.dim, GROUP):
        weighted_sum = ZERO
        for warp in unroll(_WARPS):
            weighted_sum += shrinks[warp] * ptx.shared_load_f32(state + warp * stride + (first + lane) * 4)
        store_group(job, target, first, weighted_sum)


@device
def _load_group(job: Job, piece: Piece, slot: Slot) -> float:
    """The bits of the one step and zero of a value."""
    address = row_address(job.values.groups, slot.block, u32(slot.token), piece.kv_head)
    return ptx.load_f32_nc(or_zeros(job, address, slot.token >= 0))


@device
def _highest(values: Tile) -> float:
    return ptx.fmax(ptx.fmax(values[0], values[1]), ptx.fmax(values[2], values[3]))


def pairs(dim: int) -> list[tuple[Format, Format]]:
    """The formats of keys and values that have a kernel. Heads of over 256 channels are latent, and so have one."""
    rounded = [(keys, keys.values if keys.values and dim <= 256 else keys) for keys in CHANNEL_FORMATS.values()]
    return [(stored, stored) for stored in OPERANDS] + [(INT8, INT4)] * (dim <= 256) + rounded


def _blocks_at_once(key_bits: int, dim: int) -> int:
    """On a multiprocessor: as many as leave a thread the registers that it needs."""
    return 2 if dim > 128 or dim * key_bits > 2048 else 3 if dim * key_bits > 1024 else 4


@functools.cache
def decode(key_format: Format, value_format: Format, dim: int, value_dim: int) -> Kernel:
    """For one of `pairs(dim)`, and keys and values of up to so many channels, in aligned vectors.

    If keys are scaled by channel, pieces and blocks start at multiples of `STEP`, so a step's keys share a tile.
    """
    scaled, by_channel, group_count = key_format.quantised, key_format.by_channel, dim // GROUP
    key, value = ((ROUNDED_OPERANDS if by_channel else OPERANDS)[stored] for stored in (key_format, value_format))
    packed_keys, packed_values = key.format.grouped, value.format.grouped
    shifted = by_channel and value_format.grouped  # A value's step is its scale, and its zero is summed apart.
    has_scales = scaled and not value_format.by_channel
    names = dict.fromkeys([key_format.name] if by_channel else [key_format.name, value_format.name])
    key_slabs, stage_queries, score = scorer(key, dim, table_pitch(group_count))
    value_slabs, weigh, publish = weigher(value, value_dim, table_pitch(group_count), dim)
    key_count, key_width, _, key_tokens, key_words, fetch_keys, finish_keys = key_slabs
    value_count, value_width, _, value_tokens, value_words, fetch_values, finish_values = value_slabs
    key_rows, value_rows, slabs = key_count * key_tokens, value_count * value_tokens, key_count + value_count
    lift = f32(2.0 ** (value.half.headroom - SLACK))
    drop = ONE / lift
    pitch, blocks, table_bytes = value_dim * 4 + 8, value_dim // 16, WARP * table_pitch(group_count)
    units_at = query_bytes(key, dim)
    tables_at = units_at + ROWS * 4
    steps_at, turn_bytes = tables_at + _WARPS * table_bytes * packed_values, steps_bytes(dim) * by_channel

    @device
    def fetch(job: Job, located: int, following: int, slab: int, keys: Tile, values: Tile) -> None:
        """Slabs are counted on from the keys to the values, and from those to the following step."""
        rows, slab = (located, slab) if slab < slabs else (following, slab - slabs)
        if slab < key_count:
            fetch_keys(job, job.keys, rows, slab, keys)
        else:
            fetch_values(job, job.values, rows, slab - key_count, values)

    @device
    def find(job: Job, piece: Piece, slot: Slot, first_key: int, groups: Tile) -> tuple[int, float, Slot]:
        """The row and the scale of this lane's token, whose groups start to load, and its slot in the step after."""
        located = locate(job, piece, slot)
        scale = _load_group(job, piece, slot) if shifted else load_scale(job, piece, slot) if has_scales else ONE
        if packed_values:
            fetch_groups(job, piece, slot, groups)
        return located, scale, look_up(job, piece, first_key + KEYS + (ptx.lane_index() & 15))

    @device
    def steps_for(first_key: int) -> int:
        """Each warp has two tables of steps, and takes them in turn."""
        warp, turn = ptx.divmod32(ptx.thread_index(), WARP)[0], ptx.divmod32(first_key, KEYS)[0] & 1
        return i32(ptx.shared_base() + steps_at + (2 * warp + turn) * turn_bytes)

    @kernel(
        threads=_WARPS * WARP,
        name=f"attention_decode_{'_'.join(names)}_{dim}",
        min_blocks=_blocks_at_once(key_format.bits, dim),
        shared_bytes=max(steps_at + _WARPS * 2 * turn_bytes, _WARPS * ROWS * pitch),
    )
    def attend(job: Job, pieces: Address) -> None:
        piece = load_piece(job, pieces, ptx.block_x())
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        g, t = ptx.divmod32(lane, 4)
        start, shared = i32(piece.start + warp * STEP), ptx.shared_base()
        keys, values = tile(key_rows, key_words, u32(0)), tile(value_rows, value_words, u32(0))
        groups, table = tile(group_count, 1, u32(0)), i32(shared + tables_at + warp * table_bytes)

        slot = look_up(job, piece, start + (lane & 15))
        if by_channel:
            fetch_steps(job, piece, start, slot, steps_for(start), dim)
            slot = unless_hidden(job, piece, start + (lane & 15), slot)
        following, following_scale, slot = find(job, piece, slot, start, groups)
        for slab in unroll(_SLABS_AHEAD):
            fetch(job, following, following, slab, keys, values)
        stage_queries(job, piece, shared + units_at, shared)
        ptx.sync_block()
        gain = ptx.shared_load_f32(shared + units_at + g * 4) * job.scale
        earliest, latest = position_of(job, piece, 0), position_of(job, piece, piece.rows - 1)
        plain = plain_keys(job, piece, earliest, latest, not needs_shaping(job))

        peak, total, bound, offset, sums = NO_PEAK, ZERO, ZERO, ZERO, tile(blocks, 4, ZERO)
        for first_key in loop(start, piece.stop, KEYS):
            located, scale, steps = following, following_scale, steps_for(first_key)
            if by_channel:
                ptx.wait_copies(0)
                ptx.sync_warp()
                fetch_steps(job, piece, first_key + KEYS, slot, steps_for(first_key + KEYS), dim)
                marked = is_marked(steps, split32(first_key, job.block_size)[1] + (lane & 15))
                scale = scale if lane >= VALUE_LANE else NAN if marked else ONE
            if packed_values:
                unit = post_groups(job, groups, table)
                scale *= unit if packed_keys or lane >= VALUE_LANE else ONE
            if value_count < _SLABS_AHEAD:  # The following step is found as late as it can be, to spare registers.
                following, following_scale, slot = find(job, piece, slot, first_key + KEYS, groups)

            scores = tile(4, f32(-0.0))
            for slab in unroll(key_count):
                # This branch also stops ptxas from starting every slab at once, for which it lacks the registers.
                if i32(slab * key_width) < job.keys.dim:
                    finish_keys(job.keys, table, slab, keys)
                    score(shared, steps, slab, keys, scores)
                fetch(job, located, following, slab + _SLABS_AHEAD, keys, values)
            for j in unroll(4):
                scores[j] *= gain * ptx.shuffle_from(scale, t + 4 * j) if scaled else gain
            if (first_key < plain[0]) | (i32(first_key + STEP) > plain[1]):
                positions = tile(4, i32(0))
                for j in unroll(4):
                    positions[j] = first_key + t + 4 * j
                shape(job, describe_row(job, piece, g), positions, scores, tile(4, i64(0)), tile(4, ZERO))

            if ptx.any_lane(_highest(scores) - peak > f32(SLACK) * LN_2):
                highest = ptx.fmax(peak, max_of_lanes(_highest(scores), 2))
                peak, shrink = highest, exp(peak - highest)
                total, bound, offset = total * shrink, bound * shrink, offset * shrink
                if not scaled:
                    scale_sums(sums, shrink)
            weights = tile(4, ZERO)
            for j in unroll(4):
                weights[j] = exp(scores[j] - peak)
            total += (weights[0] + weights[1]) + (weights[2] + weights[3])
            if scaled:
                for j in unroll(4):
                    value_scale = ptx.shuffle_from(scale, VALUE_LANE + t + 4 * j)
                    if shifted:
                        value_scale, zero = ptx.unpack_bf16(ptx.float_to_bits(value_scale))
                        offset += weights[j] * zero
                    weights[j] *= value_scale
                if ptx.any_lane(outgrows(_highest(weights), bound)):
                    bound, shrink = raise_bound(bound, _highest(weights))
                    scale_sums(sums, shrink)
            for j in unroll(4):
                weights[j] *= lift * ptx.reciprocal(bound) if scaled else lift

            for slab in unroll(value_count):
                if i32(slab * value_width) < job.values.dim:
                    finish_values(job.values, table, slab, values)
                    weigh(steps, slab, values, weights, sums)
                if slab + _SLABS_AHEAD == value_count:
                    following, following_scale, slot = find(job, piece, slot, first_key + KEYS, groups)
                fetch(job, located, following, key_count + slab + _SLABS_AHEAD, keys, values)

        scale_sums(sums, bound * drop if scaled else drop)
        if shifted:
            shift_sums(sums, sum_of_lanes(offset, 2))
        rows, total = shared + warp * ROWS * pitch, sum_of_lanes(total, 2)
        if by_channel:
            ptx.wait_copies(0)
        ptx.sync_block()  # The warps' states take the place of the queries and the tables.
        publish(sums, rows, pitch)
        if t == 0:
            ptx.shared_store64(rows + g * pitch + pitch - 8, (ptx.float_to_bits(peak), ptx.float_to_bits(total)))
        ptx.sync_block()
        for own_row in loop(warp, piece.rows, _WARPS):
            _join_warps(job, piece, own_row, shared + own_row * pitch, pitch)

    return attend
