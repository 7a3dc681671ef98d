"""Attention for 8 rows at a time, at the speed of memory: the cache streams straight into tensor-core operands.

Each warp takes every fourth step of 16 keys and shares nothing until the end. A product does not care in which order
its channels or keys come, so each lane uses the vectors that it loaded as they are. Scalar arithmetic would
cost 8 instructions a channel at 8 rows, which is about all that an H100 can issue in the time that the channel loads.

With `g, t = divmod(lane, 4)`, a lane scores row g against keys t, t + 4, t + 8 and t + 12 of the step. It loads
vectors g, g + 8, ... of those four values, and sums their channels for rows 2t and 2t + 1. A vector has 128 bits
at most, and one chunk of channels at most.
"""

import functools
from typing import Any

from numkv.cuda import ptx
from numkv.cuda.attention.groups import dealer
from numkv.cuda.attention.job import (
    VALUE_LANE,
    Job,
    Piece,
    Side,
    Tile,
    address_from,
    load_piece,
    load_scale,
    locate,
    locate_groups,
    look_up,
    or_zeros,
)
from numkv.cuda.attention.queries import ROW_LANES, load_query
from numkv.cuda.attention.softmax import (
    NO_PEAK,
    ONE,
    ZERO,
    describe_row,
    exp,
    finish,
    max_of_lanes,
    raise_bound,
    shape,
    store_group,
    sum_of_lanes,
)
from numkv.cuda.attention.terms import OPERANDS, Operand, int4_channel
from numkv.cuda.codecs import UINT8, Floats, Words
from numkv.cuda.jit import WARP, Address, Kernel, device, f32, i32, i64, kernel, loop, tile, u32, unroll
from numkv.cuda.rows import VECTOR_BYTES, channel_offset
from numkv.formats import GROUP, INT4, INT8, Format
from numkv.operands import CHUNK

PAIRS = (*((stored, stored) for stored in OPERANDS), (INT8, INT4))
ROWS = 8
_WARPS, _STEP = 4, 16
KEYS = _WARPS * _STEP
_FRAGMENT_BYTES = WARP * 16


def _slab_channels(operand: Operand, dim: int) -> int:
    """How many channels of 16 keys, or of their values, are loaded at once: at most 64 registers' worth."""
    return min(dim, 4096 // operand.bits)


def _vector_channels(operand: Operand, dim: int, lanes: int) -> int:
    return min(8 * VECTOR_BYTES // operand.bits, CHUNK, dim // lanes)


def _row_words(operand: Operand, dim: int, lanes: int) -> int:
    """A lane's share of a slab of a row, with a word for the group of each int4 vector."""
    own = _slab_channels(operand, dim) // lanes
    return own * operand.bits // 32 + (own // _vector_channels(operand, dim, lanes) if operand.packed else 0)


@device
def _load_word(address: int) -> Words:
    return (ptx.load32_nc(address),)


def _row_fetcher(operand: Operand, dim: int, lanes: int) -> tuple[Any, Any]:
    """`lanes` lanes share a slab of a row, and take its vectors in turn."""
    channels, width, packed = _vector_channels(operand, dim, lanes), _slab_channels(operand, dim), operand.packed
    load = {128: ptx.load128_nc, 64: ptx.load64_nc, 32: _load_word}[channels * operand.bits]
    step, count, group_of = lanes * channels, width // (lanes * channels), dealer(dim).group_of

    @device
    def fetch_row(job: Job, side: Side, row: int, slab: int, turn: int, words: Tile, key: int) -> None:
        first = i32(slab * width + turn * channels)
        address, channels_left = row + channel_offset(side.rows, first), i32(side.width - first if row else 0)
        if packed:
            address += first >> 1 & 7
        for i in unroll(count):
            vector = load(or_zeros(job, address, i32(i * step) < channels_left))
            address += channel_offset(side.rows, step)
            for j in unroll(len(vector)):
                words[key, i * len(vector) + j] = vector[j]

    @device
    def add_groups(table: int, lane: int, turn: int, words: Tile, key: int) -> None:
        for i in unroll(count):
            words[key, len(words[0]) - 1 - i] = group_of(table, lane, turn * channels + i * step)

    return fetch_row, add_groups


def _scorer(operand: Operand, dim: int) -> tuple[Any, Any, Any, Any]:
    """`q.k`, with two terms of the 8 queries stacked as the 16 rows of the left operand."""
    along, split, mma, terms = operand.along, operand.half.split, operand.half.mma, operand.terms
    channels, width = _vector_channels(operand, dim, 4), _slab_channels(operand, dim)
    steps, vector_steps, stacks = width // 16, channels // 4, (operand.precision + 1) // 2
    own_channels, (fetch_row, add_groups) = dim // ROW_LANES, _row_fetcher(operand, dim, 4)

    @device
    def stage_queries(job: Job, piece: Piece, units: int, fragments: int) -> None:
        row, part = ptx.divmod32(ptx.thread_index(), ROW_LANES)
        values = tile(own_channels, ZERO)
        unit = load_query(job, piece, row, values, tile(own_channels, i64(0)))
        if part == 0:
            ptx.shared_store_f32(units + row * 4, unit)
        for i in unroll(0, own_channels, 4):
            first, second = split(values[i], values[i + 1]), split(values[i + 2], values[i + 3])
            vector, channel = ptx.divmod32(part * own_channels + i, channels)
            step, lane = (vector >> 2) * vector_steps + (channel >> 2), row * 4 + (vector & 3)
            for stack in unroll(stacks):
                fragment = first[2 * stack], first[2 * stack + 1], second[2 * stack], second[2 * stack + 1]
                ptx.shared_store128(fragments + (step * stacks + stack) * _FRAGMENT_BYTES + lane * 16, fragment)

    @device
    def fetch_keys(job: Job, located: int, slab: int, words: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for half in unroll(2):
            fetch_row(job, job.keys, address_from(located, 8 * half + 4 * (g & 1) + (g >> 1)), slab, t, words, half)

    @device
    def add_key_groups(table: int, words: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for half in unroll(2):
            add_groups(table, 8 * half + 4 * (g & 1) + (g >> 1), t, words, half)

    @device
    def score(fragments: int, slab: int, words: Tile, scores: Tile) -> None:
        own = fragments + slab * steps * stacks * _FRAGMENT_BYTES + ptx.lane_index() * 16
        # Tensor cores truncate their sums, so the small products are kept apart from the large ones.
        large, small = tile(2, 4, ZERO), tile(2, 4, ZERO)
        for step in unroll(steps):
            for stack in unroll(stacks):
                query = ptx.shared_load128(own + (step * stacks + stack) * _FRAGMENT_BYTES)
                for half in unroll(2):
                    first, second = along(words, half, 2 * step), along(words, half, 2 * step + 1)
                    for term in unroll(terms):
                        if stack + term == 0:
                            large[half] = mma(query, (first[term], second[term]), large[half])
                        elif 2 * stack + term < 3:
                            small[half] = mma(query, (first[term], second[term]), small[half])
        for j in unroll(4):
            half, column = j >> 1, j & 1
            scores[j] += large[half, column] + large[half, column + 2]
            if stacks > 1:
                scores[j] += small[half, column] + small[half, column + 2]

    return stage_queries, fetch_keys, add_key_groups, score


@device
def _of_summed_rows(value: float) -> Floats:
    """From the lanes that score a row to those that sum it."""
    t = ptx.lane_index() & 3
    return ptx.shuffle_from(value, 8 * t), ptx.shuffle_from(value, 8 * t + 4)


def _weigher(operand: Operand, dim: int, pitch: int) -> tuple[Any, Any, Any, Any]:
    """The weighted sum, transposed: 16 channels of the values are the left operand, and the weights the right."""
    across, split, mma = operand.across, operand.half.split, operand.half.mma
    ranks = reversed(range(operand.precision))
    products = tuple((term, rank - term) for rank in ranks for term in range(min(rank + 1, operand.terms)))
    channels, width, packed = _vector_channels(operand, dim, 8), _slab_channels(operand, dim), operand.packed
    blocks, slab_blocks, (fetch_row, add_groups) = dim // 16, width // 16, _row_fetcher(operand, dim, 8)

    @device
    def fetch_values(job: Job, located: int, slab: int, words: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for j in unroll(4):
            fetch_row(job, job.values, address_from(located, VALUE_LANE + t + 4 * j), slab, g, words, j)

    @device
    def add_value_groups(table: int, words: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for j in unroll(4):
            add_groups(table, VALUE_LANE + t + 4 * j, g, words, j)

    @device
    def product(words: Tile, channel: int, near: Words, far: Words) -> Floats:
        """Tensor cores truncate their sums, so each step's starts afresh, and from the smallest product."""
        a, b = across(words, 0, channel), across(words, 0, channel + 1)
        c, d = across(words, 2, channel), across(words, 2, channel + 1)
        step = ZERO, ZERO, ZERO, ZERO
        for i in unroll(len(products)):
            value, weight = products[i]
            step = mma((a[value], b[value], c[value], d[value]), (near[weight], far[weight]), step)
        return step

    @device
    def weigh(slab: int, words: Tile, weights: Tile, shrink: float, sums: Tile) -> None:
        shrinks = _of_summed_rows(shrink)
        near, far = split(weights[0], weights[1]), split(weights[2], weights[3])
        for i in unroll(slab_blocks):
            block, step = slab * slab_blocks + i, product(words, 2 * i, near, far)
            for k in unroll(4):
                sums[block, k] = sums[block, k] * shrinks[k & 1] + step[k]

    @device
    def publish(sums: Tile, rows: int) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for block in unroll(blocks):
            i, channel = ptx.divmod32(2 * block, channels)
            counted = (i * 8 + g) * channels + channel
            column = rows + (int4_channel(counted) if packed else counted) * 4
            for k in unroll(2):
                pair = ptx.float_to_bits(sums[block, k]), ptx.float_to_bits(sums[block, k + 2])
                ptx.shared_store64(column + (2 * t + k) * pitch, pair)

    return fetch_values, add_value_groups, weigh, publish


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
def _make_signed(side: Side, words: Tile) -> None:
    """This lets int8's kernels serve uint8. What is not there becomes -128, but meets a zero query or weight."""
    if side.rows.format == UINT8:
        for key in unroll(len(words[()])):
            for word in unroll(len(words[0])):
                words[key, word] ^= 0x80808080


@device
def _highest(values: Tile) -> float:
    return ptx.fmax(ptx.fmax(values[0], values[1]), ptx.fmax(values[2], values[3]))


@functools.cache
def decode(key_format: Format, value_format: Format, dim: int) -> Kernel:
    """For one of `PAIRS`, and keys and values of up to `dim` channels, in aligned vectors."""
    key, value, scaled = OPERANDS[key_format], OPERANDS[value_format], key_format.quantised
    packed_keys, packed_values, integers = key.packed, value.packed, value_format is INT8
    row_bytes, pitch, blocks = dim * key.bits // 8, dim * 4 + 8, dim // 16
    width = _slab_channels(key, dim)
    slabs = dim // width
    key_words, value_words = _row_words(key, dim, 4), _row_words(value, dim, 8)
    both_fit = row_bytes <= 256  # Then keys and values are in flight together.
    lift, drop = f32(2.0**value.half.headroom), f32(value.gain * 2.0**-value.half.headroom)
    key_gain = f32(key.gain)
    stage_queries, fetch_keys, add_key_groups, score = _scorer(key, dim)
    fetch_values, add_value_groups, weigh, publish = _weigher(value, dim, pitch)
    table_bytes, group_words, fetch_groups, post_groups, _, unit_of = dealer(dim)
    states_at = blocks * ((key.precision + 1) // 2) * _FRAGMENT_BYTES
    units_at = states_at + _WARPS * ROWS * pitch
    tables_at = units_at + ROWS * 4

    @kernel(
        threads=_WARPS * WARP,
        name=f"attention_decode_{key.name if key is value else f'{key.name}_{value.name}'}_{dim}",
        min_blocks=2 if dim > 128 or row_bytes > 256 else 3 if dim > 64 or row_bytes > 128 else 4,
        shared_bytes=tables_at + (_WARPS * table_bytes if packed_values else 0),
    )
    def attend(job: Job, pieces: Address) -> None:
        piece = load_piece(job, pieces, ptx.block_x())
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        g, t = ptx.divmod32(lane, 4)
        start, fragments = i32(piece.start + warp * _STEP), ptx.shared_base()
        slot, row = look_up(job, piece, start + (lane & 15)), describe_row(job, piece, g)
        stage_queries(job, piece, fragments + units_at, fragments)
        ptx.sync_block()
        gain = ptx.shared_load_f32(fragments + units_at + g * 4) * job.scale * key_gain
        table = i32(fragments + tables_at + warp * table_bytes)

        peak, total, bound, sums = NO_PEAK, ZERO, ZERO, tile(blocks, 4, ZERO)
        for first_key in loop(start, piece.stop, KEYS):
            keys, values = tile(2, key_words, u32(0)), tile(4, value_words, u32(0))
            located, scale = locate(job, piece, slot), load_scale(job, piece, slot) if scaled else ONE
            key_groups, value_groups = tile(group_words, u32(0)), tile(group_words, u32(0))
            if packed_keys:
                fetch_groups(job, job.keys, locate_groups(job, piece, slot), 0, key_groups)
            if packed_values:
                fetch_groups(job, job.values, locate_groups(job, piece, slot), VALUE_LANE, value_groups)
            fetch_keys(job, located, 0, keys)
            if both_fit:
                fetch_values(job, located, 0, values)
            slot = look_up(job, piece, first_key + KEYS + (lane & 15))
            if packed_values:
                ptx.sync_warp()
                if packed_keys:
                    post_groups(key_groups, table, 0)
                post_groups(value_groups, table, VALUE_LANE)
                ptx.sync_warp()
                if packed_keys or lane >= VALUE_LANE:
                    scale *= unit_of(table, lane)
            if packed_keys:
                add_key_groups(table, keys)

            positions, scores, weights = tile(4, i32(0)), tile(4, ZERO), tile(4, ZERO)
            if integers:  # A row of bytes is one slab.
                _make_signed(job.keys, keys)
            score(fragments, 0, keys, scores)
            for slab in unroll(1, slabs):
                if slab * width < job.keys.dim:  # The branch also stops ptxas from loading every slab at once.
                    fetch_keys(job, located, slab, keys)
                    score(fragments, slab, keys, scores)
            for j in unroll(4):
                positions[j] = first_key + t + 4 * j
                scores[j] *= gain * ptx.shuffle_from(scale, t + 4 * j) if scaled else gain
            shape(job, row, positions, scores, tile(4, i64(0)), tile(4, ZERO))

            highest = ptx.fmax(peak, max_of_lanes(_highest(scores), 2))
            peak, shrink = highest, exp(peak - highest)
            for j in unroll(4):
                weights[j] = exp(scores[j] - peak)
            total = total * shrink + ((weights[0] + weights[1]) + (weights[2] + weights[3]))
            if scaled:
                for j in unroll(4):
                    weights[j] *= ptx.shuffle_from(scale, VALUE_LANE + t + 4 * j)
                bound, shrink = raise_bound(bound * shrink, _highest(weights))
            for j in unroll(4):
                weights[j] *= lift * ptx.reciprocal(bound) if scaled else lift
            if packed_values:
                add_value_groups(table, values)
            if not both_fit:
                fetch_values(job, located, 0, values)
            if integers:
                _make_signed(job.values, values)
            weigh(0, values, weights, shrink, sums)
            for slab in unroll(1, slabs):
                if slab * width < job.values.dim:
                    fetch_values(job, located, slab, values)
                    weigh(slab, values, weights, shrink, sums)

        units = _of_summed_rows(bound * drop) if scaled else (drop, drop)
        for block in unroll(blocks):
            for k in unroll(4):
                sums[block, k] *= units[k & 1]
        rows, total = fragments + states_at + warp * ROWS * pitch, sum_of_lanes(total, 2)
        publish(sums, rows)
        if t == 0:
            ptx.shared_store64(rows + g * pitch + pitch - 8, (ptx.float_to_bits(peak), ptx.float_to_bits(total)))
        ptx.sync_block()
        for own_row in loop(warp, piece.rows, _WARPS):
            _join_warps(job, piece, own_row, fragments + states_at + own_row * pitch, pitch)

    return attend
