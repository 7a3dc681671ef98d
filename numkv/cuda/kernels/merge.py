"""Joining attention results over disjoint sets of keys, with a running softmax over the parts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numkv.core.operands import Array
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, Divisor, blocks_for, divisor, grid_thread, split
from numkv.cuda.compiler.jit import Kernel, device, kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Int32, Int64, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.items import load_bits
from numkv.cuda.formats.packs import Pack, widest_pack
from numkv.cuda.formats.rows import Rows, channel_offset, describe, row_address
from numkv.cuda.runtime.queue import call

_PACKS = 2  # Of one row, for each thread.
_ROWS_BYTES = 64  # A `Rows` in the table of parts: its fields as int64, padded to whole vectors.
_LOG2_E, _LN_2, _MINUS_INFINITY = f32(math.log2(math.e)), f32(math.log(2)), f32("-inf")


class Merge(NamedTuple):
    """`parts` is a table with the `Rows` of each part's output and lse."""

    parts: Address
    part_count: Int32
    part_format: Int32
    out: Rows
    lse: Rows
    rows: Int64
    tokens: Divisor
    heads: Divisor
    columns: Divisor
    channels: Int32


@device
def _load_two(address: int) -> tuple[int, int]:
    a, b, c, d = ptx.load128_nc(address)
    return i64(b) << 32 | i64(a), i64(d) << 32 | i64(c)


@device
def _load_rows(table: int, index: int) -> Rows:
    entry = table + index * _ROWS_BYTES
    address, block = _load_two(entry)
    token, head = _load_two(entry + 16)
    chunk, channel = _load_two(entry + 32)
    return Rows(address, block, token, head, chunk, channel, ptx.load_i32_nc(entry + 48))


@functools.cache
def merger(pack: Pack) -> Kernel:
    width, words, fetch, decode, store = pack.channels, pack.words, pack.fetch, pack.decode, pack.store

    @device
    def fetch_part(job: Merge, part: int, where: tuple[int, int, int], channels: tuple[int, ...]) -> tuple[float, Any]:
        """Its lse and its packs. Past the last part, one that is empty."""
        entry = 2 * min(part, job.part_count - 1)
        output, lse = _load_rows(job.parts, entry), _load_rows(job.parts, entry + 1)
        bits, row = load_bits(lse.format, row_address(lse, *where))[0], row_address(output, *where)
        fetched = tile(_PACKS, words, u32(0))
        for k in unroll(_PACKS):
            fetched[k] = fetch(job.part_format, row + channel_offset(output, min(channels[k], job.channels - width)))
        return ptx.bits_to_float(bits) if part < job.part_count else _MINUS_INFINITY, fetched[()]

    @device
    def add_part(code: int, sums: Any, peak: float, total: float, lse: float, fetched: Any) -> tuple[float, float]:
        """Returns the new peak and total."""
        values = tile(_PACKS, width, f32(0))
        for k in unroll(_PACKS):
            values[k] = decode(code, fetched[k])
        if lse == _MINUS_INFINITY:  # An empty part's output may hold anything.
            return peak, total
        higher = ptx.fmax(peak, lse)
        shrink, weight = ptx.exp2((peak - higher) * _LOG2_E), ptx.exp2((lse - higher) * _LOG2_E)
        for k in unroll(_PACKS):
            for j in unroll(width):
                sums[k, j] = sums[k, j] * shrink + values[k, j] * weight
        return higher, total * shrink + weight

    @kernel(threads=THREADS, name=f"merge_{pack.name}", min_blocks=5)
    def merge(job: Merge) -> None:
        row, column = split(grid_thread(), job.columns)
        slot, head = split(min(row, job.rows - 1), job.heads)  # Spare lanes still take part in shuffles.
        block, token = split(slot, job.tokens)
        channels = tile(_PACKS, i32(0))
        for k in unroll(_PACKS):
            channels[k] = (k * job.columns.value + column) * width

        peak, total, sums = _MINUS_INFINITY, f32(0), tile(_PACKS, width, f32(0))
        for part in loop(0, job.part_count, 2):  # Two parts' loads are in flight together.
            first = fetch_part(job, part, (block, token, head), channels[()])
            second = fetch_part(job, part + 1, (block, token, head), channels[()])
            peak, total = add_part(job.part_format, sums, peak, total, first[0], first[1])
            peak, total = add_part(job.part_format, sums, peak, total, second[0], second[1])

        factor = ptx.reciprocal(total) if total != f32(0) else f32(0)
        out, stored = job.out, job.channels if row < job.rows else 0
        for k in unroll(_PACKS):
            for j in unroll(width):
                sums[k, j] *= factor
        for k in unroll(_PACKS):
            address = row_address(out, block, token, head) + channel_offset(out, channels[k])
            store(out.format, address if channels[k] < stored else i64(0), sums[k])
        if row < job.rows and column == 0:
            ptx.store_f32(row_address(job.lse, block, token, head), peak + ptx.log2(total) * _LN_2)

    return merge


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array], out: Array, lse: Array) -> None:
    _, tokens, heads, channels = out.shape
    out_rows, output_rows = describe(out), list(map(describe, outputs))
    pack = widest_pack(channels, out_rows, *output_rows)
    table = np.array([[*rows, 0, *describe(each), 0] for rows, each in zip(output_rows, lses, strict=True)], np.int64)
    columns = -(-channels // (_PACKS * pack.channels))
    with call(*outputs, *lses, out, lse) as queue:
        job = Merge(
            parts=queue.upload(table),
            part_count=len(outputs),
            part_format=max(rows.format for rows in output_rows),  # Misaligned, if any of them is.
            out=out_rows,
            lse=describe(lse),
            rows=lse.size,
            tokens=divisor(tokens),
            heads=divisor(heads),
            columns=divisor(columns),
            channels=channels,
        )
        queue.launch(merger(pack), blocks_for(lse.size * columns), 0, job=job)
