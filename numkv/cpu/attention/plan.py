"""Cutting a step's attention into pieces of work. A plan is made once and serves every layer.

Which kernel a sequence takes, and where its keys are split, depend on that sequence alone, because they change
its rounding. How heads and panels are grouped does not change it, so that is what balances the threads.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from numkv.core.memo import once
from numkv.core.operands import CHUNK, Sequences
from numkv.cpu.attention.decode import decode
from numkv.cpu.attention.job import (
    DECODE_KEYS,
    DECODE_ROWS,
    PANEL_ROWS,
    Regions,
    Work,
)
from numkv.cpu.attention.mass import measure_rows, weigh_keys
from numkv.cpu.attention.prefill import prefill
from numkv.cpu.attention.scratch import row_pitch, scratch_sizes
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import padded
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.replay import Renewal
from numkv.cpu.runtime.thread_pool import PARALLEL_NANOSECONDS, THREADS

_SHORTEST_SPLIT = 512
_SHORTEST_LONE_SPLIT = 1024  # of a head that has its own table, and so shares no piece with the others
_MOST_SPLITS = 16  # keeps the partial results of any length within a fixed size
_MOST_DECODE_ROWS = 64  # over all of a piece's heads
_MOST_PREFILL_ROWS = 12 * PANEL_ROWS  # more would share a decoded tile for little gain, and outgrow the L2 cache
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


# A small step's plan takes as long as its attention, so these are plain tuples, which are quicker to make.
_Origin = tuple[int, int, int, int]  # a `Piece`'s first fields, which say whose it is
_Keys = tuple[int, int]  # a start and a stop
_Whole = tuple[_Origin, int, _Keys, range]  # a sequence that has queries: its rows, the keys that they see, its heads
_Cut = tuple[_Origin, int, int, int, int, list[_Keys]]  # first head, heads, first row and rows; a piece for each split


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _wholes(sequences: Sequences, problem: Problem) -> list[_Whole]:
    heads, kv_heads, _, _, left, right = problem
    columns = zip(
        sequences.table_starts.tolist(),
        sequences.first_queries.tolist(),
        sequences.query_offsets.tolist(),
        sequences.query_lens.tolist(),
        sequences.seq_lens.tolist(),
        strict=True,
    )
    wholes, every_head = [], range(kv_heads)
    own_heads = None if sequences.kv_heads is None else sequences.kv_heads.tolist()
    for index, (table, token, position, queries, length) in enumerate(columns):
        if queries:
            start, stop = max(position - left, 0), min(position + queries + right, length)
            keys = (start, stop) if start < stop else (0, 0)
            own = every_head if own_heads is None else range(own_heads[index], own_heads[index] + 1)
            wholes.append(((index, table, token, position), queries * heads // kv_heads, keys, own))
    return wholes


def _seen_by(origin: _Origin, first_row: int, rows: int, keys: _Keys, problem: Problem) -> _Keys:
    """Those of the keys that some of a sequence's rows see."""
    group, position = problem.heads // problem.kv_heads, origin[3]
    start = max(keys[0], position + first_row // group - problem.left)
    stop = min(keys[1], position + (first_row + rows - 1) // group + problem.right + 1)
    return (start, stop) if start < stop else (0, 0)


def _split(keys: _Keys, most: int, shortest: int = _SHORTEST_SPLIT) -> list[_Keys]:
    start, stop = keys
    if (splits := min((stop - start) // shortest, most)) < 2:
        return [keys]
    span = _ceil_div(stop - start, splits * DECODE_KEYS) * DECODE_KEYS
    return list(itertools.pairwise([*range(start, stop, span), stop]))


def _effort(rows: int, keys: _Keys) -> int:
    """For one head. Below four rows the time goes in memory traffic, not in arithmetic."""
    return (rows if rows > 4 else 4) * (keys[1] - keys[0] + CHUNK)


def _nanoseconds(effort: float, problem: Problem) -> float:
    return effort * (problem.key_dim + problem.value_dim) / _PRODUCTS_PER_NANOSECOND


def _share(wholes: list[_Whole], problem: Problem) -> float:
    """The most effort that a piece should take for the threads to finish together."""
    total = sum([len(heads) * _effort(rows, keys) for _, rows, keys, heads in wholes])
    return total if _nanoseconds(total, problem) < PARALLEL_NANOSECONDS else total / (THREADS * _PIECES_PER_THREAD)


def _largest_first(whole: _Whole) -> int:
    """So that small ones fill the gaps."""
    _, rows, (start, stop), _ = whole
    return (start - stop) * rows


def _cut_for_decode(wholes: list[_Whole], problem: Problem, has_rounded: bool) -> list[_Cut]:
    share, all_heads, cuts = _share(wholes, problem), problem.kv_heads, []
    # Rounded blocks are read one head at a time, so it costs less to share out the heads than the keys.
    shortest = _SHORTEST_SPLIT * min(max(all_heads // 2, 1), 4) if has_rounded else _SHORTEST_SPLIT
    for origin, rows, keys, own in sorted(wholes, key=_largest_first) if len(wholes) > 1 else wholes:
        if len(own) < all_heads:
            cuts.append((origin, own[0], 1, 0, rows, _split(keys, _MOST_SPLITS, _SHORTEST_LONE_SPLIT)))
            continue
        splits = _split(keys, _MOST_SPLITS, shortest)
        heads = min(_MOST_DECODE_ROWS // rows, round(share / _effort(rows, splits[0])))
        if heads >= all_heads:
            cuts.append((origin, 0, all_heads, 0, rows, splits))
            continue
        heads = _ceil_div(all_heads, _ceil_div(all_heads, max(heads, 1)))
        cuts += [
            (origin, first, min(heads, all_heads - first), 0, rows, splits) for first in range(0, all_heads, heads)
        ]
    return cuts


def _cut_rows(whole: _Whole, most: int, splits: list[_Keys], problem: Problem) -> list[tuple[int, int, list[_Keys]]]:
    """The first row and the rows of each part, with only the keys that they see."""
    origin, all_rows, _, _ = whole
    parts = ((first, min(most, all_rows - first)) for first in range(0, all_rows, most))
    return [(first, rows, [_seen_by(origin, first, rows, keys, problem) for keys in splits]) for first, rows in parts]


def _cut_for_prefill(wholes: list[_Whole], problem: Problem) -> list[_Cut]:
    share, cuts = _share(wholes, problem), []
    for whole in wholes:
        origin, all_rows, keys, heads = whole
        splits = _split(keys, _MOST_SPLITS * DECODE_ROWS // all_rows)
        rows = min(_MOST_PREFILL_ROWS, all_rows * share / _effort(all_rows, splits[0]))
        panels = _ceil_div(all_rows, PANEL_ROWS)
        most = _ceil_div(panels, _ceil_div(panels, max(int(rows) // PANEL_ROWS, 1))) * PANEL_ROWS
        latest_first = _cut_rows(whole, most, splits, problem)[::-1]  # under a causal mask they take longest
        cuts += [(origin, head, 1, *part) for head in heads for part in latest_first]
    return cuts


@functools.lru_cache(maxsize=256)
def _regions(kernel: Kernel, rows: int, key_dim: int, value_dim: int) -> tuple[Regions, int]:
    """With the floats that they take in all."""
    *starts, floats = itertools.accumulate(map(padded, scratch_sizes(kernel, rows, key_dim, value_dim)), initial=0)
    return Regions._make(starts), floats


def _launch(kernel: Kernel, cuts: list[_Cut], sequences: Sequences, problem: Problem) -> Launch:
    fields: list[int] = []  # those of a `Piece`, again and again
    partial_floats = arrivals = count = effort = most_rows = 0
    for (sequence, table, token, position), first_head, heads, first_row, rows, splits in cuts:
        shared = sequence, table, token, position, first_head, heads, first_row, rows
        for split, (start, stop) in enumerate(splits):
            fields += shared
            fields += start, stop, split, len(splits), partial_floats, arrivals
        if len(splits) > 1:
            partial_floats += len(splits) * heads * rows * row_pitch(problem.value_dim)
            arrivals += 1
        count, effort = count + len(splits), effort + len(splits) * heads * _effort(rows, splits[0])
        most_rows = heads * rows if heads * rows > most_rows else most_rows
    most_rows = DECODE_ROWS if kernel is weigh_keys else most_rows
    regions, scratch_floats = _regions(kernel, most_rows, problem.key_dim, problem.value_dim)
    pieces, first_partial = np.array(fields, np.int64), padded(2 * arrivals)
    work = Work(
        pieces=pieces,
        piece_count=count,
        tables=sequences.block_tables,
        rounded=None if sequences.rounded is None else np.ascontiguousarray(sequences.rounded, np.int64),
        group=problem.heads // problem.kv_heads,
        partials=first_partial,
        regions=regions,
    )
    nanoseconds = _nanoseconds(effort, problem) if count > 1 else 0
    return Launch(kernel, work, nanoseconds, scratch_floats, first_partial + partial_floats, arrivals)


def plan_attention(sequences: Sequences, problem: Problem) -> list[Launch]:
    wholes, launches = _wholes(sequences, problem), []
    if short := [whole for whole in wholes if whole[1] <= DECODE_ROWS]:
        cuts = _cut_for_decode(short, problem, sequences.rounded is not None)
        launches.append(_launch(decode, cuts, sequences, problem))
    if len(short) < len(wholes):
        tall = [whole for whole in wholes if whole[1] > DECODE_ROWS]
        launches.append(_launch(prefill, _cut_for_prefill(tall, problem), sequences, problem))
    return launches


def outline_of(launches: list[Launch]) -> list[tuple[object, ...]]:
    """What a replay cannot change of a plan."""
    return [(each.kernel, each.work.regions, each.scratch_floats) for each in launches]


def renew_plan(problem: Problem, outline: list[tuple[object, ...]], sequences: Sequences) -> Renewal | None:
    """A `Renew`. One step of decoding has much the same plan as the last."""
    launches = once(plan_attention, sequences, problem)
    if outline_of(launches) != outline:
        return None
    _, work, nanoseconds, _, shared_floats, arrivals = launches[0]
    arrays = {"work.pieces": work.pieces, "work.tables": work.tables}
    if work.rounded is not None:
        arrays["work.rounded"] = work.rounded
    numbers = ("work.piece_count", work.piece_count), ("work.partials", work.partials)
    return Renewal(arrays, numbers, (nanoseconds, shared_floats, arrivals))


def plan_mass(sequences: Sequences, problem: Problem) -> list[Launch]:
    measured: list[_Cut] = []
    weighed: list[_Cut] = []
    for whole in _wholes(sequences, problem):
        origin, rows, keys, _ = whole
        parts, spans = _cut_rows(whole, DECODE_ROWS, [keys], problem), _split(keys, _MOST_SPLITS)
        measured += [(origin, head, 1, *part) for head in range(problem.kv_heads) for part in parts]
        weighed += [(origin, head, 1, 0, rows, [span]) for head in range(problem.kv_heads) for span in spans]
    both = (measure_rows, measured), (weigh_keys, weighed)
    return [_launch(kernel, cuts, sequences, problem) for kernel, cuts in both if cuts]
