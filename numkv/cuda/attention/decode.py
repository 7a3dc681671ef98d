"""Attention for 8 rows at a time, at the speed of memory: the cache streams straight into tensor-core operands.

Each warp takes every fourth step of 16 keys and shares nothing until the end. A product does not care in which order
its channels or keys come, so each lane uses the 128-bit vectors that it loaded as they are. Scalar arithmetic would
cost 8 instructions a channel at 8 rows, which is about all that an H100 can issue in the time that the channel loads.

With `g, t = divmod(lane, 4)`, a lane scores row g against keys t, t + 4, t + 8 and t + 12 of the step. It loads
vectors g, g + 8, ... of those four values, and sums their channels for rows 2t and 2t + 1.
"""

import functools
from typing import Any

from numkv.cuda import ptx
from numkv.cuda.attention.job import (
    VALUE_LANE,
    Job,
    Piece,
    Side,
    Tile,
    address_from,
    gather,
    load_piece,
    load_scale,
    locate,
    look_up,
    or_zeros,
    query_address,
)
from numkv.cuda.attention.softmax import (
    NO_PEAK,
    ONE,
    ZERO,
    describe_row,
    exp,
    finish,
    max_of_lanes,
    shape,
    store_channel,
    sum_of_lanes,
)
from numkv.cuda.attention.terms import OPERANDS, Operand
from numkv.cuda.codecs import Floats, Words
from numkv.cuda.jit import WARP, Address, Kernel, device, f32, i32, i64, kernel, loop, tile, u32, unroll
from numkv.cuda.rows import VECTOR_BYTES, channel_offset
from numkv.formats import Format

ROWS = 8
_WARPS, _STEP = 4, 16
KEYS = _WARPS * _STEP
_ROW_LANES = 16  # Threads to a row, when the block reads queries or writes results.
_FRAGMENT_BYTES = WARP * 16
_EXPONENT = 0x7F800000


def _slab_channels(operand: Operand, dim: int) -> int:
    """How many channels of 16 keys, or of their values, are loaded at once: at most 64 registers' worth."""
    return min(dim, 512 // operand.itemsize)


def _row_fetcher(vector_bytes: int, channels: int, lanes: int, width: int) -> Any:
    """`lanes` lanes share a slab of `width` channels of a row, and take its vectors of `channels` in turn."""
    load = ptx.load128_nc if vector_bytes == VECTOR_BYTES else ptx.load64_nc
    step, count = lanes * channels, width // (lanes * channels)

    @device
    def fetch_row(job: Job, side: Side, row: int, slab: int, turn: int, words: Tile, key: int) -> None:
        first = i32(slab * width + turn * channels)
        address, channels_left = row + channel_offset(side.rows, first), i32(side.dim - first if row else 0)
        for i in unroll(count):
            vector = load(or_zeros(job, address, i32(i * step) < channels_left))
            address += channel_offset(side.rows, step)
            for j in unroll(len(vector)):
                words[key, i * len(vector) + j] = vector[j]

    return fetch_row


def _scorer(operand: Operand, dim: int) -> tuple[Any, Any, Any]:
    """`q.k`, with two terms of the 8 queries stacked as the 16 rows of the left operand."""
    along, split, mma, terms = operand.along, operand.half.split, operand.half.mma, operand.terms
    channels, width = VECTOR_BYTES // operand.itemsize, _slab_channels(operand, dim)
    steps, vector_steps, stacks = width // 16, channels // 4, (operand.precision + 1) // 2
    own_channels, fetch_row = dim // _ROW_LANES, _row_fetcher(VECTOR_BYTES, channels, 4, width)

    @device
    def stage_queries(job: Job, piece: Piece, units: int, fragments: int) -> None:
        """Each row is divided by a power of two, its unit, which brings any query within float16's range."""
        row, part = ptx.divmod32(ptx.thread_index(), _ROW_LANES)
        query = query_address(job, piece, row)
        addresses, values = tile(own_channels, i64(0)), tile(own_channels, ZERO)
        for i in unroll(own_channels):
            channel = part * own_channels + i
            wanted = (query != 0) & (channel < job.keys.dim)
            addresses[i] = or_zeros(job, query + channel * job.query.channel_stride, wanted)
        gather(job.query.format, addresses, values)
        largest = f32(2.0**-100)
        for i in unroll(own_channels):
            largest = ptx.fmax(largest, ptx.fabs(values[i]))
        exponent = ptx.float_to_bits(ptx.fmin(max_of_lanes(largest, 4), f32(2.0**126))) & _EXPONENT
        inverse = ptx.bits_to_float(0x7F000000 - exponent)
        if part == 0:
            ptx.shared_store32(units + row * 4, exponent)
        for i in unroll(0, own_channels, 4):
            first = split(values[i] * inverse, values[i + 1] * inverse)
            second = split(values[i + 2] * inverse, values[i + 3] * inverse)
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

    return stage_queries, fetch_keys, score


def _weigher(operand: Operand, dim: int, vector_bytes: int, pitch: int) -> tuple[Any, Any, Any]:
    """The weighted sum, transposed: 16 channels of the values are the left operand, and the weights the right."""
    across, split, mma = operand.across, operand.half.split, operand.half.mma
    ranks = reversed(range(operand.precision))
    products = tuple((term, rank - term) for rank in ranks for term in range(min(rank + 1, operand.terms)))
    channels, width = vector_bytes // operand.itemsize, _slab_channels(operand, dim)
    blocks, slab_blocks, fetch_row = dim // 16, width // 16, _row_fetcher(vector_bytes, channels, 8, width)

    @device
    def fetch_values(job: Job, located: int, slab: int, words: Tile) -> None:
        g, t = ptx.divmod32(ptx.lane_index(), 4)
        for j in unroll(4):
            fetch_row(job, job.values, address_from(located, VALUE_LANE + t + 4 * j), slab, g, words, j)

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
        t = ptx.lane_index() & 3
        shrinks = ptx.shuffle_from(shrink, 8 * t), ptx.shuffle_from(shrink, 8 * t + 4)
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
            for k in unroll(2):
                pair = ptx.float_to_bits(sums[block, k]), ptx.float_to_bits(sums[block, k + 2])
                ptx.shared_store64(rows + (2 * t + k) * pitch + ((i * 8 + g) * channels + channel) * 4, pair)

    return fetch_values, weigh, publish


@device
def _join_warps(job: Job, piece: Piece, states: int, pitch: int) -> None:
    """`states` is [warp, row], each row its sums and, in the last 8 bytes, its peak and total."""
    row, part = ptx.divmod32(ptx.thread_index(), _ROW_LANES)
    if row >= piece.rows:
        return
    state, stride = states + row * pitch, ROWS * pitch
    peak, total, shrinks = NO_PEAK, ZERO, tile(_WARPS, ZERO)
    for warp in unroll(_WARPS):
        peak = ptx.fmax(peak, ptx.shared_load_f32(state + warp * stride + pitch - 8))
    for warp in unroll(_WARPS):
        shrinks[warp] = exp(ptx.shared_load_f32(state + warp * stride + pitch - 8) - peak)
        total += shrinks[warp] * ptx.shared_load_f32(state + warp * stride + pitch - 4)
    target = finish(job, piece, row, peak, total, part == 0)
    for channel in loop(part, job.values.dim, _ROW_LANES):
        weighted_sum = ZERO
        for warp in unroll(_WARPS):
            weighted_sum += shrinks[warp] * ptx.shared_load_f32(state + warp * stride + channel * 4)
        store_channel(target, channel, weighted_sum)


@functools.cache
def decode(stored: Format, dim: int) -> Kernel:
    """For keys and values of up to `dim` channels, in aligned vectors."""
    operand, scaled = OPERANDS[stored], stored.quantised
    row_bytes, pitch, blocks = dim * operand.itemsize, dim * 4 + 8, dim // 16
    value_bytes = min(row_bytes // 8, VECTOR_BYTES)
    width = _slab_channels(operand, dim)
    slabs = dim // width
    key_words, value_words = row_bytes // slabs // 16, row_bytes // slabs // 32
    both_fit = row_bytes <= 256  # Then keys and values are in flight together.
    lift, drop = f32(2.0**operand.half.headroom), f32(2.0**-operand.half.headroom)
    stage_queries, fetch_keys, score = _scorer(operand, dim)
    fetch_values, weigh, publish = _weigher(operand, dim, value_bytes, pitch)
    states_at = blocks * ((operand.precision + 1) // 2) * _FRAGMENT_BYTES
    units_at = states_at + _WARPS * ROWS * pitch

    @kernel(
        threads=_WARPS * WARP,
        name=f"attention_decode_{operand.name}_{dim}",
        min_blocks=2 if dim > 128 or row_bytes > 256 else 3 if dim > 64 or row_bytes > 128 else 4,
        shared_bytes=units_at + ROWS * 4,
    )
    def attend(job: Job, pieces: Address) -> None:
        piece = load_piece(job, pieces, ptx.block_x())
        warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
        g, t = ptx.divmod32(lane, 4)
        start, fragments = i32(piece.start + warp * _STEP), ptx.shared_base()
        slot, row = look_up(job, piece, start + (lane & 15)), describe_row(job, piece, g)
        stage_queries(job, piece, fragments + units_at, fragments)
        ptx.sync_block()
        gain = ptx.shared_load_f32(fragments + units_at + g * 4) * job.scale

        peak, total, sums = NO_PEAK, ZERO, tile(blocks, 4, ZERO)
        for first_key in loop(start, piece.stop, KEYS):
            keys, values = tile(2, key_words, u32(0)), tile(4, value_words, u32(0))
            located, scale = locate(job, piece, slot), load_scale(job, piece, slot) if scaled else ONE
            fetch_keys(job, located, 0, keys)
            if both_fit:
                fetch_values(job, located, 0, values)
            slot = look_up(job, piece, first_key + KEYS + (lane & 15))

            positions, scores, weights = tile(4, i32(0)), tile(4, ZERO), tile(4, ZERO)
            score(fragments, 0, keys, scores)
            for slab in unroll(1, slabs):
                if slab * width < job.keys.dim:  # The branch also stops ptxas from loading every slab at once.
                    fetch_keys(job, located, slab, keys)
                    score(fragments, slab, keys, scores)
            for j in unroll(4):
                positions[j] = first_key + t + 4 * j
                scores[j] *= gain * ptx.shuffle_from(scale, t + 4 * j) if scaled else gain
            shape(job, row, positions, scores, tile(4, i64(0)), tile(4, ZERO))

            highest = ptx.fmax(ptx.fmax(scores[0], scores[1]), ptx.fmax(scores[2], scores[3]))
            highest = ptx.fmax(peak, max_of_lanes(highest, 2))
            peak, shrink = highest, exp(peak - highest)
            for j in unroll(4):
                weights[j] = exp(scores[j] - peak)
            total = total * shrink + ((weights[0] + weights[1]) + (weights[2] + weights[3]))
            for j in unroll(4):
                weights[j] *= lift * ptx.shuffle_from(scale, VALUE_LANE + t + 4 * j) if scaled else lift
            if not both_fit:
                fetch_values(job, located, 0, values)
            weigh(0, values, weights, shrink, sums)
            for slab in unroll(1, slabs):
                if slab * width < job.values.dim:
                    fetch_values(job, located, slab, values)
                    weigh(slab, values, weights, shrink, sums)

        for block in unroll(blocks):
            for k in unroll(4):
                sums[block, k] *= drop
        rows, total = fragments + states_at + warp * ROWS * pitch, sum_of_lanes(total, 2)
        publish(sums, rows)
        if t == 0:
            ptx.shared_store64(rows + g * pitch + pitch - 8, (ptx.float_to_bits(peak), ptx.float_to_bits(total)))
        ptx.sync_block()
        _join_warps(job, piece, fragments + states_at, pitch)

    return attend
