"""The whole matrix of attention scores, which the attention kernels never hold."""

import math
from typing import NamedTuple

import numpy as np

from numkv.core.formats import ARRAY_FORMATS
from numkv.core.operands import Plane, Scoring, Sequences
from numkv.cpu.attention.common import HIDDEN, NO_PEAK, ONE, ZERO, shaped
from numkv.cpu.attention.job import Options, as_options
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, Ints, Rows, Strided, address_of, floats_at
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import multiply, narrow, padded, row_address, row_floats, widen, widener
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import exp, fma, maximum
from numkv.cpu.simd.tiles import lane_numbers, load, max_lanes, splat, store, sum_lanes, zeros

_ROWS = 16  # (query, head) pairs that share each decoded key
_PRODUCTS_PER_NANOSECOND = LANES


class Scores(NamedTuple):
    """An item of work is one of the `tiles` tiles of rows of a sequence and a KV head."""

    query: Strided
    widen_query: int
    keys: Strided
    widen_keys: int
    key_scales: Strided
    tables: Ints
    table_starts: Ints
    seq_lens: Ints
    query_lens: Ints
    first_queries: Ints
    query_offsets: Ints
    options: Options
    widen_mask: int
    softmax: int
    unseen: Float32
    out: Strided
    narrow_out: int
    tiles: int
    items: int


@inlined
def _row_in(array: Rows, job: Scores, sequence: int, query: int, head: int) -> int:
    return row_address(array, sequence, job.first_queries[sequence] + query, head)


@helper
def _multiply_keys(job: Scores, sequence: int, kv_head: int, rows: int, scratch: Floats, scores: Floats) -> None:
    """`scratch` has room for a key, and then the rows' queries."""
    keys, scales, width, pitch = job.keys, job.key_scales, row_floats(job.keys.dim), row_floats(job.out.dim)
    for key in range(job.seq_lens[sequence]):
        entry, token = divmod(key, keys.block_size)
        block, scale = job.tables[job.table_starts[sequence] + entry], job.options.scale
        call(job.widen_keys, keys, row_address(keys, block, token, kv_head), 0, 1, keys.dim, scratch, 0, 0)
        if scales.address:
            scale *= floats_at(row_address(scales, block, token, kv_head) + sequence * scales.channel_stride)[0]
        for row in range(rows):
            sums = zeros(1, 1)
            for at in range(0, width, LANES):
                sums = fma(load(scratch + at), load(scratch + ((row + 1) * width + at)), sums)
            scores[row * pitch + key] = sum_lanes(sums) * scale


@helper
def _shape(job: Scores, sequence: int, query: int, head: int, scores: Floats, bias: Floats) -> None:
    position, length = job.query_offsets[sequence] + query, job.seq_lens[sequence]
    options = job.options
    slope = splat(options.slopes[head] if address_of(options.slopes) else ZERO)
    if options.mask.address:
        call(job.widen_mask, options.mask, _row_in(options.mask, job, sequence, query, head), 0, 1, length, bias, 0, 0)
    for key in range(0, length, LANES):
        distance = lane_numbers() + (key - position)
        store(scores + key, shaped(options, load(scores + key), slope, distance, load(bias + key)))
    for key in range(min(position - options.left, length)):
        scores[key] = job.unseen
    for key in range(max(min(position + options.right + 1, length), 0), row_floats(job.out.dim)):
        scores[key] = job.unseen


@helper
def _softmax(scores: Floats, count: int, sink: Float32) -> None:
    peaks = zeros(1, 1) + max(sink, NO_PEAK)
    for key in range(0, count, LANES):
        peaks = maximum(load(scores + key), peaks)
    peak = max_lanes(peaks)
    total = np.float64(math.exp(sink - peak))
    for key in range(0, count, LANES):
        weights = exp(load(scores + key) - peak)
        store(scores + key, weights)
        total += sum_lanes(weights)
    if total != 0:
        multiply(scores, count, ONE / np.float32(total))


@Kernel
def store_scores(job: Scores, queue: Queue, scratch: Floats) -> None:
    dim, width, pitch = job.keys.dim, row_floats(job.keys.dim), row_floats(job.out.dim)
    group, bias = job.query.heads // job.keys.heads, scratch + (_ROWS + 1) * width
    scores = bias + pitch
    for item in dequeue(queue, job.items, 1):
        sequence, kv_head = divmod(item // job.tiles, job.keys.heads)
        first = item % job.tiles * _ROWS
        rows = min(_ROWS, job.query_lens[sequence] * group - first)
        for row in range(rows):
            query, member = divmod(first + row, group)
            address = _row_in(job.query, job, sequence, query, kv_head * group + member)
            call(job.widen_query, job.query, address, 0, 1, dim, scratch + (row + 1) * width, 0, 0)
        if rows > 0:
            _multiply_keys(job, sequence, kv_head, rows, scratch, scores)
        for row in range(rows):
            query, member = divmod(first + row, group)
            head, own = kv_head * group + member, scores + row * pitch
            _shape(job, sequence, query, head, own, bias)
            if job.softmax:
                _softmax(own, pitch, job.options.sinks[head] if address_of(job.options.sinks) else HIDDEN)
            call(job.narrow_out, job.out, _row_in(job.out, job, sequence, query, head), 0, 1, own, 0)


def attention_scores(
    query: np.ndarray, keys: Plane, sequences: Sequences, scoring: Scoring, unseen: float | None, scores: np.ndarray
) -> None:
    (heads, dim), kv_heads = query.shape[-2:], keys.rows.shape[2]
    tiles = -(-int(sequences.query_lens.max()) * (heads // kv_heads) // _ROWS)
    job = Scores(
        query=query,
        widen_query=widener(query),
        keys=keys.rows,
        widen_keys=widen[keys.format],
        key_scales=keys.scales,
        tables=sequences.block_tables,
        table_starts=sequences.table_starts,
        seq_lens=sequences.seq_lens,
        query_lens=sequences.query_lens,
        first_queries=sequences.first_queries,
        query_offsets=sequences.query_offsets,
        options=as_options(scoring),
        widen_mask=widener(scoring.mask),
        softmax=unseen is None,
        unseen=-math.inf if unseen is None else unseen,
        out=scores,
        narrow_out=narrow[ARRAY_FORMATS[scores.dtype]],
        tiles=tiles,
        items=len(sequences.seq_lens) * kv_heads * tiles,
    )
    scratch_floats = (_ROWS + 1) * (padded(dim) + padded(scores.shape[-1]))
    store_scores.launch(job, scores.size * dim / _PRODUCTS_PER_NANOSECOND, scratch_floats)
