"""Rotary position embedding.

A thread takes two packs, one from each half of the rotated channels, that between them hold whole pairs. It stores
only to the places that it loaded, so rotating in place is free of races.
"""

import functools
from typing import Any, NamedTuple

from numkv.core.operands import Array, Indices
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, Divisor, blocks_for, divisor, grid_thread, split
from numkv.cuda.compiler.jit import Kernel, device, kernel
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import Address, Int32, Int64, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codecs import Floats, Words
from numkv.cuda.formats.codes import FLOAT16, FLOAT32
from numkv.cuda.formats.items import load_value
from numkv.cuda.formats.packs import SINGLE, VECTOR, Pack, decode_float32, widest_pack
from numkv.cuda.formats.rows import Rows, channel_offset, describe, row_address
from numkv.cuda.kernels.transfer import resident
from numkv.cuda.runtime.queue import call

_HEADS = 2  # For each thread, which loads their angles once.


class Rotation(NamedTuple):
    """A head's `columns` are its packs of pairs, and then the packs that only pass through."""

    x: Rows
    out: Rows
    cos: Rows
    sin: Rows
    positions: Address
    tokens: Int64
    block_size: Divisor
    heads: Int64
    head_groups: Divisor
    columns: Divisor
    pairs: Int32
    interleaved: Int32


@device
def _single_angle(table: Rows, position: int, pair: int, _: int) -> Floats:
    return (load_value(table.format, row_address(table, 0, position, 0) + channel_offset(table, pair)),)


@device
def _four_halves(code: int, words: Words) -> Floats:
    if code == FLOAT16:
        return ptx.unpack_f16(words[0]) + ptx.unpack_f16(words[1])
    return ptx.unpack_bf16(words[0]) + ptx.unpack_bf16(words[1])


@device
def _eight_angles(table: Rows, position: int, first_pair: int, fifth_pair: int) -> Floats:
    row = row_address(table, 0, position, 0)
    first, fifth = row + first_pair * table.channel_stride, row + fifth_pair * table.channel_stride
    if table.format == FLOAT32:
        return decode_float32(ptx.load128_nc(first)) + decode_float32(ptx.load128_nc(fifth))
    low, high = ptx.load64_nc(first), ptx.load64_nc(fifth)
    return _four_halves(table.format, low) + _four_halves(table.format, high)


def _pair_rotator(width: int, partner: int) -> Any:
    """Rotates two packs laid end to end, in which the members of a pair are `partner` apart."""
    both, spacing = 2 * width, 2 if partner == 1 else 1

    @device
    def rotate_pairs(values: Floats, cos: Floats, sin: Floats) -> Floats:
        rotated = tile(both, f32(0))
        for pair in unroll(width):
            a, b = values[pair * spacing], values[pair * spacing + partner]
            rotated[pair * spacing] = a * cos[pair] - b * sin[pair]
            rotated[pair * spacing + partner] = b * cos[pair] + a * sin[pair]
        return rotated[()]

    return rotate_pairs


@functools.cache
def rotator(pack: Pack) -> Kernel:
    width, words, fetch, decode, store = pack.channels, pack.words, pack.fetch, pack.decode, pack.store
    load_angles = _eight_angles if pack is VECTOR else _single_angle
    rotate_neighbours, rotate_halves = _pair_rotator(width, 1), _pair_rotator(width, width)

    @device
    def place(channel: int, pairs: int, interleaved: int) -> tuple[int, int, int, int]:
        """The channels at which a column's packs start, and the pairs at which the two halves of its angles do.

        A column that only passes through has one pack, given twice.
        """
        if channel >= pairs:
            return i32(pairs + channel), i32(pairs + channel), i32(0), i32(0)
        if not interleaved:
            return channel, i32(channel + pairs), channel, i32(channel + (width >> 1))
        if width == 1:
            return i32(2 * channel), i32(2 * channel + 1), channel, channel
        return channel, i32(channel + pairs), i32(channel >> 1), i32(channel + pairs >> 1)

    @device
    def finish(job: Rotation, fetched: Any, cos: Floats, sin: Floats, row: int, first: int, second: int) -> None:
        """Rotate one head's packs and store them, unless `row` is 0."""
        out, rotates = job.out, first != second
        values = decode(job.x.format, fetched[0]) + decode(job.x.format, fetched[1])
        if rotates:
            values = rotate_neighbours(values, cos, sin) if job.interleaved else rotate_halves(values, cos, sin)
        store(out.format, row + channel_offset(out, first) if row else i64(0), values[:width])
        store(out.format, row + channel_offset(out, second) if row and rotates else i64(0), values[width:])

    @kernel(threads=THREADS, name=f"rope_{pack.name}", min_blocks=6)
    def rotate(job: Rotation) -> None:
        x, code = job.x, job.x.format
        group, column = split(grid_thread(), job.columns)
        token, head_group = split(group, job.head_groups)
        first_head = head_group * _HEADS
        slot = min(token, job.tokens - 1)  # Spare lanes still take part in shuffles.
        first, second, first_pair, middle_pair = place(i32(column * width), job.pairs, job.interleaved)
        position = ptx.load_i64_nc(job.positions + 8 * slot)
        heads = job.heads - first_head if (token < job.tokens) & (position >= 0) else 0
        block, token = split(slot, job.block_size)

        fetched = tile(_HEADS, 2, words, u32(0))
        for i in unroll(_HEADS):
            row = row_address(x, block, token, min(first_head + i, job.heads - 1))
            fetched[i] = fetch(code, row + channel_offset(x, first)), fetch(code, row + channel_offset(x, second))
        cos, sin = tile(width, f32(0)), tile(width, f32(0))
        if (first != second) & (position >= 0):
            cos[()] = load_angles(job.cos, position, first_pair, middle_pair)
            sin[()] = load_angles(job.sin, position, first_pair, middle_pair)
        for i in unroll(_HEADS):
            row = row_address(job.out, block, token, first_head + i) if i < heads else 0
            finish(job, fetched[i], cos[()], sin[()], row, first, second)

    return rotate


def apply_rope(x: Array, positions: Indices, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    (block_size, heads, channels), tokens, pairs = x.shape[-3:], len(positions.values), cos.shape[2]
    x_rows, out_rows, cos_rows, sin_rows = map(describe, (x, out, cos, sin))
    if x_rows == out_rows:
        channels = 2 * pairs
    if not channels:
        return
    packs = widest_pack(channels, x_rows, out_rows), widest_pack(pairs, cos_rows, sin_rows)
    pack = SINGLE if SINGLE in packs else VECTOR
    head_groups, columns = -(-heads // _HEADS), (channels - pairs) // pack.channels
    with call(x, cos, sin, out) as queue:
        job = Rotation(
            x=x_rows,
            out=out_rows,
            cos=cos_rows,
            sin=sin_rows,
            positions=resident(queue, positions),
            tokens=tokens,
            block_size=divisor(block_size),
            heads=heads,
            head_groups=divisor(head_groups),
            columns=divisor(columns),
            pairs=pairs,
            interleaved=interleaved,
        )
        queue.launch(rotator(pack), blocks_for(tokens * head_groups * columns), 0, job=job)
