"""Decode's two products for a step of 16 keys, from the cache straight into tensor-core operands.

A product does not care in which order its channels or keys come, so each lane uses the vectors that it loaded as
they are. With `g, t = divmod(lane, 4)`, a lane scores row g against keys t, t + 4, t + 8 and t + 12 of the step. It
loads vectors g, g + 8, ... of those four values, and sums their channels for rows 2t and 2t + 1. A vector has 128
bits at most, and one chunk of channels at most.

The channels of a step are cut into *slabs*, as far as the registers that the sums leave free require.
"""

from typing import Any, NamedTuple

from numkv.core.formats import GROUP, INT8
from numkv.core.operands import CHUNK
from numkv.cuda.attention.job import VALUE_LANE, Job, Piece, Side, address_from, or_zeros
from numkv.cuda.attention.queries import ROW_LANES, load_query, query_channel
from numkv.cuda.attention.softmax import ZERO
from numkv.cuda.attention.steps import times_steps
from numkv.cuda.attention.terms import Operand, int4_channel
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import i32, i64, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.codecs import Floats, Words
from numkv.cuda.formats.codes import UINT8
from numkv.cuda.formats.rows import VECTOR_BYTES, channel_offset

_FRAGMENT_BYTES = WARP * 16


class Slabs(NamedTuple):
    """A lane holds `tokens` of each of `number` slabs, in a tile of `[number * tokens, words]`.

    `fetch(job, side, located, slab, tile)` starts to load one, and `finish(side, table, slab, tile)` readies it.
    """

    number: int
    width: int
    vector_channels: int
    tokens: int
    words: int
    fetch: Any
    finish: Any


@device
def _load_word(address: int) -> Words:
    return (ptx.load32_nc(address),)


@device
def _key_place(token: int) -> tuple[int, int]:
    """The lane of `locate` that has one of this lane's tokens, and this lane's turn among those that share it."""
    g, t = ptx.divmod32(ptx.lane_index(), 4)
    return i32(8 * token + 4 * (g & 1) + (g >> 1)), t


@device
def _value_place(token: int) -> tuple[int, int]:
    g, t = ptx.divmod32(ptx.lane_index(), 4)
    return i32(VALUE_LANE + t + 4 * token), g


def _slabs(operand: Operand, dim: int, lanes: int, place: Any, table_pitch: int) -> Slabs:
    """`lanes` lanes share a token, and take its vectors in turn."""
    bits, grouped, integers = operand.format.bits, operand.format.grouped, operand.format is INT8
    packed = bits == 4
    channels, tokens = min(8 * VECTOR_BYTES // bits, CHUNK, dim // lanes), lanes // 2
    step = lanes * channels
    widest = dim if dim <= 128 else 2048 // bits if dim <= 256 else min(1536 // bits, 192)
    width = max(each for each in range(step, widest + 1, step) if dim % each == 0)
    vectors, vector_words = width // step, channels * bits // 32
    load, words = {4: ptx.load128_nc, 2: ptx.load64_nc, 1: _load_word}[vector_words], vectors * (vector_words + grouped)

    @device
    def fetch(job: Job, side: Side, located: int, slab: int, held: Tile) -> None:
        for token in unroll(tokens):
            lane, turn = place(token)
            row, first = address_from(located, lane), i32(turn * channels)
            address = row + channel_offset(side.rows, first) + (first >> 1 & 7 if packed else 0)
            address += channel_offset(side.rows, slab * width)
            channels_left = i32(side.width - first if row else 0)
            for i in unroll(vectors):
                vector = load(or_zeros(job, address, i32(slab * width + i * step) < channels_left))
                address += channel_offset(side.rows, step)
                for j in unroll(vector_words):
                    held[slab * tokens + token, i * vector_words + j] = vector[j]

    @device
    def finish(side: Side, table: int, slab: int, held: Tile) -> None:
        if grouped:
            for token in unroll(tokens):
                lane, turn = place(token)
                own = table + lane * table_pitch + ptx.divmod32(turn * channels, GROUP)[0] * 4
                for i in unroll(vectors):
                    group = (slab * width + i * step) // GROUP
                    held[slab * tokens + token, words - 1 - i] = ptx.shared_load32(own + 4 * group)
        # int8's kernels serve uint8. What is not there becomes -128, but meets a zero query or weight.
        if integers and side.rows.format == UINT8:
            for token in unroll(tokens):
                for word in unroll(words):
                    held[slab * tokens + token, word] ^= 0x80808080

    return Slabs(dim // width, width, channels, tokens, words, fetch, finish)


@device
def _fold(high: int, low: int, steps: int) -> Words:
    """Two terms of two channels of a query, times their steps."""
    product, rest = times_steps(high, steps)
    return product, ptx.fma_f16x2(low, ptx.abs_f16x2(steps), rest)


@device
def _apply_steps(codes: Words, steps: int, zeros: int, second: bool) -> Words:
    """To one channel of two values: the first or the `second` of those whose steps and zeros are given."""
    half = 0x3232 if second else 0x1010
    step = ptx.abs_f16x2(ptx.permute_bytes(steps, 0, half))
    return (ptx.fma_f16x2(codes[0], step, ptx.permute_bytes(zeros, 0, half)),)


def query_bytes(operand: Operand, dim: int) -> int:
    return dim // 16 * ((operand.precision + 1) // 2) * _FRAGMENT_BYTES


def scorer(operand: Operand, dim: int, table_pitch: int) -> tuple[Slabs, Any, Any]:
    """`q.k`, with two terms of the 8 queries stacked as the 16 rows of the left operand."""
    along, split, mma, terms = operand.along, operand.half.split, operand.half.mma, operand.terms
    slabs = _slabs(operand, dim, 4, _key_place, table_pitch)
    channels, own_channels, by_channel = slabs.vector_channels, dim // ROW_LANES, operand.format.by_channel
    width, vector_steps, stacks = slabs.width, channels // 4, (operand.precision + 1) // 2
    steps = width // 16

    @device
    def stage_queries(job: Job, piece: Piece, units: int, fragments: int) -> None:
        row, part = ptx.divmod32(ptx.thread_index(), ROW_LANES)
        values = tile(own_channels, ZERO)
        unit = load_query(job, piece, row, values, tile(own_channels, i64(0)))
        if part == 0:
            ptx.shared_store_f32(units + row * 4, unit)
        for i in unroll(0, own_channels, 4):
            first, second = split(values[i], values[i + 1]), split(values[i + 2], values[i + 3])
            vector, channel = ptx.divmod32(query_channel(i), channels)
            step, lane = (vector >> 2) * vector_steps + (channel >> 2), row * 4 + (vector & 3)
            for stack in unroll(stacks):
                fragment = first[2 * stack], first[2 * stack + 1], second[2 * stack], second[2 * stack + 1]
                ptx.shared_store128(fragments + (step * stacks + stack) * _FRAGMENT_BYTES + lane * 16, fragment)

    @device
    def score(fragments: int, table: int, slab: int, held: Tile, scores: Tile) -> None:
        own = fragments + slab * steps * stacks * _FRAGMENT_BYTES + ptx.lane_index() * 16
        # Tensor cores truncate their sums, so the small products are kept apart from the large ones.
        large, small, offsets = tile(2, 4, ZERO), tile(2, 4, ZERO), tile(4, ZERO)
        own_steps, fitted = table + (slab * width + (ptx.lane_index() & 3) * channels) * 2, tile(2, 4, u32(0))
        for step in unroll(steps):
            if by_channel and not step & 1:  # The steps and the zeros of this lane's next 8 channels.
                vector, within = ptx.divmod32(step, vector_steps)
                for side in unroll(2):
                    fitted[side] = ptx.shared_load128(own_steps + (side * dim + 4 * (vector * channels + within)) * 2)
            for stack in unroll(stacks):
                query = ptx.shared_load128(own + (step * stacks + stack) * _FRAGMENT_BYTES)
                if by_channel:
                    near, far = 2 * (step & 1), 2 * (step & 1) + 1
                    offsets[()] = mma(query, (fitted[1, near], fitted[1, far]), offsets[()])
                    query = _fold(query[0], query[1], fitted[0, near]) + _fold(query[2], query[3], fitted[0, far])
                for half in unroll(2):
                    first, second = along(held, 2 * slab + half, 2 * step), along(held, 2 * slab + half, 2 * step + 1)
                    for term in unroll(terms):
                        if stack + term == 0:
                            large[half] = mma(query, (first[term], second[term]), large[half])
                        elif 2 * stack + term < 3:
                            small[half] = mma(query, (first[term], second[term]), small[half])
        for j in unroll(4):
            half, column = j >> 1, j & 1
            scores[j] += large[half, column] + large[half, column + 2]
            if by_channel:
                scores[j] += offsets[0] + offsets[2]
            if stacks > 1:
                scores[j] += small[half, column] + small[half, column + 2]

    return slabs, stage_queries, score


@device
def _of_summed_rows(value: float) -> Floats:
    """It comes from the lanes that score a row, and goes to those that sum it."""
    t = ptx.lane_index() & 3
    return ptx.shuffle_from(value, 8 * t), ptx.shuffle_from(value, 8 * t + 4)


@device
def shift_sums(sums: Tile, offset: float) -> None:
    offsets = _of_summed_rows(offset)
    for block in unroll(len(sums[()])):
        for k in unroll(4):
            sums[block, k] += offsets[k & 1]


@device
def scale_sums(sums: Tile, factor: float) -> None:
    factors = _of_summed_rows(factor)
    for block in unroll(len(sums[()])):
        for k in unroll(4):
            sums[block, k] *= factors[k & 1]


def weigher(operand: Operand, dim: int, table_pitch: int, key_dim: int) -> tuple[Slabs, Any, Any]:
    """The weighted sum, transposed: 16 channels of the values are the left operand, and the weights the right."""
    across, split, mma, packed = operand.across, operand.half.split, operand.half.mma, operand.format.bits == 4
    by_channel = operand.format.by_channel  # Latent values, which take the keys' table of steps.
    ranks = reversed(range(operand.precision))
    products = tuple((term, rank - term) for rank in ranks for term in range(min(rank + 1, operand.terms)))
    slabs = _slabs(operand, dim, 8, _value_place, table_pitch)
    channels, blocks, slab_blocks = slabs.vector_channels, dim // 16, slabs.width // 16

    @device
    def first_channel(block: int) -> int:
        """Of the two that this lane sums in a block."""
        i, channel = ptx.divmod32(2 * block, channels)
        counted = (i * 8 + ptx.divmod32(ptx.lane_index(), 4)[0]) * channels + channel
        return i32(int4_channel(counted) if packed else counted)

    @device
    def add_product(held: Tile, key: int, channel: int, fitted: Tile, near: Words, far: Words, sums: Floats) -> Floats:
        a, b = across(held, key, channel), across(held, key, channel + 1)
        c, d = across(held, key + 2, channel), across(held, key + 2, channel + 1)
        if by_channel:
            steps, zeros = fitted[0, channel >> 1 & 1], fitted[1, channel >> 1 & 1]
            a, b = _apply_steps(a, steps, zeros, False), _apply_steps(b, steps, zeros, True)
            c, d = _apply_steps(c, steps, zeros, False), _apply_steps(d, steps, zeros, True)
        for i in unroll(len(products)):
            value, weight = products[i]
            sums = mma((a[value], b[value], c[value], d[value]), (near[weight], far[weight]), sums)
        return sums

    @device
    def weigh(table: int, slab: int, held: Tile, weights: Tile, sums: Tile) -> None:
        near, far = split(weights[0], weights[1]), split(weights[2], weights[3])
        own_steps, fitted = table + 2 * first_channel(0), tile(2, 2, u32(0))
        for i in unroll(slab_blocks):
            block = slab * slab_blocks + i
            if by_channel and not i & 1:
                vector, channel = ptx.divmod32(2 * block, channels)
                skip = vector * 8 * channels + (int4_channel(channel) if packed else channel)
                for side in unroll(2):
                    fitted[side] = ptx.shared_load64(own_steps + (side * key_dim + skip) * 2)
            if len(products) == 1:
                sums[block] = add_product(held, 4 * slab, 2 * i, fitted, near, far, sums[block])
            else:  # Tensor cores truncate, so a sum that must keep float32's bits starts afresh, from the smallest.
                step = add_product(held, 4 * slab, 2 * i, fitted, near, far, (ZERO, ZERO, ZERO, ZERO))
                for k in unroll(4):
                    sums[block, k] += step[k]

    @device
    def publish(sums: Tile, rows: int, pitch: int) -> None:
        t = ptx.lane_index() & 3
        for block in unroll(blocks):
            column = rows + first_channel(block) * 4
            for k in unroll(2):
                pair = ptx.float_to_bits(sums[block, k]), ptx.float_to_bits(sums[block, k + 2])
                ptx.shared_store64(column + (2 * t + k) * pitch, pair)

    return slabs, weigh, publish
