"""Cutting a step's attention into pieces of work. A plan is made once and serves every layer.

Which kernel a sequence takes, and where its keys are split, depend on that sequence alone, because they change
its rounding. How heads and panels are grouped does not change it, so that is what balances the threads.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numkv.core.operands import CHUNK, Sequences
from numkv.cpu.attention.decode import decode
from numkv.cpu.attention.job import (
    DECODE_KEYS,
    DECODE_ROWS,
    PANEL_ROWS,
    Piece,
    Regions,
    Work,
)
from numkv.cpu.attention.mass import measure_rows, weigh_keys
from numkv.cpu.attention.prefill import prefill
from numkv.cpu.attention.scratch import row_pitch, scratch_sizes
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import padded
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.thread_pool import PARALLEL_NANOSECONDS, THREADS

_SHORTEST_SPLIT = 512
_MOST_SPLITS = 16  # keeps the partial results of any length within a fixed size
_MOST_DECODE_ROWS = 64  # over all of a piece's heads
_MOST_PREFILL_ROWS = 288
_PIECES_PER_THREAD = 4
_PRODUCTS_PER_NANOSECOND = 3 * LANES


class Problem(NamedTuple):
    """All that a plan depends on, beside the sequences."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    left: int
    right: int


class Launch(NamedTuple):
    kernel: Kernel
    work: Work
    nanoseconds: float
    scratch_floats: int
    shared_floats: int
    arrivals: int


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _wholes(sequences: Sequences, problem: Problem) -> Iterator[Piece]:
    """Each sequence that has queries, as one piece."""
    group, heads = problem.heads // problem.kv_heads, problem.kv_heads
    columns = zip(
        sequences.table_starts.tolist(),
        sequences.first_queries.tolist(),
        sequences.query_offsets.tolist(),
        sequences.query_lens.tolist(),
        sequences.seq_lens.tolist(),
        strict=True,
    )
    for index, (table, token, position, queries, length) in enumerate(columns):
        if queries:
            start, stop = max(position - problem.left, 0), min(position + queries + problem.right, length)
            keys = (start, stop) if start < stop else (0, 0)
            yield Piece(index, table, token, position, 0, heads, 0, queries * group, *keys)


def _take_rows(piece: Piece, first_row: int, most: int, problem: Problem) -> Piece:
    """Some of a piece's rows, with only the keys that they see."""
    group, rows = problem.heads // problem.kv_heads, min(most, piece.rows - first_row)
    start = max(piece.start, piece.first_position + first_row // group - problem.left)
    stop = min(piece.stop, piece.first_position + (first_row + rows - 1) // group + problem.right + 1)
    return Piece(*piece[:6], first_row, rows, *((start, stop) if start < stop else (0, 0)), *piece[10:])


def _split_keys(whole: Piece, most: int) -> list[Piece]:
    keys = whole.stop - whole.start
    splits = min(keys // _SHORTEST_SPLIT, most)
    if splits < 2:
        return [whole]
    span = _ceil_div(keys, splits * DECODE_KEYS) * DECODE_KEYS
    starts = range(whole.start, whole.stop, span)
    return [Piece(*whole[:8], at, min(at + span, whole.stop), split, len(starts)) for split, at in enumerate(starts)]


def _take_heads(piece: Piece, first_head: int, most: int) -> Piece:
    return Piece(*piece[:4], first_head, min(most, piece.heads - first_head), *piece[6:])


def _nanoseconds(piece: Piece, problem: Problem) -> float:
    """Below four rows the time goes in memory traffic, not in arithmetic."""
    products = piece.heads * max(piece.rows, 4) * (piece.stop - piece.start + CHUNK)
    return products * (problem.key_dim + problem.value_dim) / _PRODUCTS_PER_NANOSECOND


def _share(wholes: list[Piece], problem: Problem) -> float:
    """The longest that a piece should take for the threads to finish together."""
    total = sum(_nanoseconds(whole, problem) for whole in wholes)
    return total if total < PARALLEL_NANOSECONDS else total / (THREADS * _PIECES_PER_THREAD)


def _decode_pieces(wholes: list[Piece], problem: Problem) -> Iterator[list[Piece]]:
    """Lists of the splits that share their rows."""
    share = _share(wholes, problem)
    for whole in sorted(wholes, key=lambda whole: (whole.start - whole.stop) * whole.rows):  # small ones fill the gaps
        splits = _split_keys(whole, _MOST_SPLITS)
        heads = min(_MOST_DECODE_ROWS // whole.rows, round(whole.heads * share / _nanoseconds(splits[0], problem)))
        if heads >= whole.heads:
            yield splits
            continue
        heads = _ceil_div(whole.heads, _ceil_div(whole.heads, max(heads, 1)))
        for first_head in range(0, whole.heads, heads):
            yield [_take_heads(split, first_head, heads) for split in splits]


def _prefill_pieces(wholes: list[Piece], problem: Problem) -> Iterator[list[Piece]]:
    share = _share(wholes, problem)
    for whole in wholes:
        splits = _split_keys(whole, _MOST_SPLITS * DECODE_ROWS // whole.rows)
        rows = min(_MOST_PREFILL_ROWS, whole.rows * whole.heads * share / _nanoseconds(splits[0], problem))
        panels = _ceil_div(whole.rows, PANEL_ROWS)
        most = _ceil_div(panels, _ceil_div(panels, max(int(rows) // PANEL_ROWS, 1))) * PANEL_ROWS
        latest_first = reversed(range(0, whole.rows, most))  # under a causal mask they take longest
        groups = [[_take_rows(split, first_row, most, problem) for split in splits] for first_row in latest_first]
        for head, group in itertools.product(range(whole.heads), groups):
            yield [_take_heads(split, head, 1) for split in group]


def _launch(kernel: Kernel, groups: list[list[Piece]], sequences: Sequences, problem: Problem) -> Launch:
    fields: list[int] = []
    partial_floats = arrivals = 0
    for group in groups:
        for piece in group:
            fields += (*piece[:-2], partial_floats, arrivals)
        if len(group) > 1:
            partial_floats += len(group) * group[0].heads * group[0].rows * row_pitch(problem.value_dim)
            arrivals += 1
    rows = DECODE_ROWS if kernel is weigh_keys else max(group[0].heads * group[0].rows for group in groups)
    sizes = scratch_sizes(kernel, rows, problem.key_dim, problem.value_dim)
    *starts, scratch_floats = itertools.accumulate(map(padded, sizes), initial=0)
    count, group_size = len(fields) // len(Piece._fields), problem.heads // problem.kv_heads
    first_partial = padded(2 * arrivals)
    work = Work(
        pieces=np.array(fields, np.int64),
        piece_count=count,
        tables=sequences.block_tables,
        group=group_size,
        partials=first_partial,
        regions=Regions._make(starts),
    )
    nanoseconds = sum(len(group) * _nanoseconds(group[0], problem) for group in groups) if count > 1 else 0
    return Launch(kernel, work, nanoseconds, scratch_floats, first_partial + partial_floats, arrivals)


def plan_attention(sequences: Sequences, problem: Problem) -> list[Launch]:
    wholes = list(_wholes(sequences, problem))
    groups = {
        decode: list(_decode_pieces([whole for whole in wholes if whole.rows <= DECODE_ROWS], problem)),
        prefill: list(_prefill_pieces([whole for whole in wholes if whole.rows > DECODE_ROWS], problem)),
    }
    return [_launch(kernel, some, sequences, problem) for kernel, some in groups.items() if some]


def plan_mass(sequences: Sequences, problem: Problem) -> list[Launch]:
    heads = [_take_heads(whole, head, 1) for whole in _wholes(sequences, problem) for head in range(whole.heads)]
    groups = {
        measure_rows: [
            [_take_rows(head, first_row, DECODE_ROWS, problem)]
            for head in heads
            for first_row in range(0, head.rows, DECODE_ROWS)
        ],
        weigh_keys: [[span] for head in heads for span in _split_keys(head, _MOST_SPLITS)],
    }
    return [_launch(kernel, some, sequences, problem) for kernel, some in groups.items() if some]
