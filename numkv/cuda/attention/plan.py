"""Cutting a step's attention into pieces, each the work of a thread block for every KV head of its sequence.

Which kernel a sequence takes, and where its keys are split, depend on that sequence alone, because they change its
rounding. Keys are also split where their format changes, so that each launch reads one format. A plan is made once
and serves every layer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numkv.core.errors import BoundsError
from numkv.core.formats import TILE
from numkv.core.operands import Sequences
from numkv.cuda.attention import decode, general, prefill
from numkv.cuda.attention.job import PIECE_BYTES
from numkv.cuda.attention.mass import weigh_keys
from numkv.cuda.attention.scores import store_scores
from numkv.cuda.attention.softmax import partial_bytes
from numkv.cuda.compiler.jit import Kernel

LONGEST = 2**29  # Positions are int32, and a bound of twice this is added to them.
_MOST_PARTIAL_BYTES = 2**25  # They stay in the L2 cache. More are made and merged in several launches.
_KEY_TILE = 64  # Splits are a multiple of every kernel's tile.
_SEQUENCE, _FIRST_TOKEN, _FIRST_POSITION, _FIRST_ROW, _ROWS, _START, _STOP, _PARTIAL, _TABLE, _HEAD = range(10)
_ROUNDED = 10  # This column of a piece only picks its launch.


class Tiling(NamedTuple):
    """A sequence's keys are split until it has about `blocks` thread blocks, enough to fill a GPU by itself.

    The shortest split repays its partial results. The longest keeps a running sum short enough to be accurate.
    A piece of rounded keys starts at a multiple of `grain`.
    """

    rows: int
    blocks: int
    shortest: int
    longest: int
    grain: int = 1


_GENERAL = Tiling(general.ROWS, 512, 256, 2**13)
_DECODE = Tiling(decode.ROWS, 512, 512, 2**13, decode.STEP)
_PREFILL = Tiling(prefill.TILINGS[128].rows, 128, 1024, 2**14, TILE)
_LATENT = Tiling(prefill.TILINGS[576].rows, 128, 512, 2**14)
_MOST_SPLITS = 128  # for the sake of parallelism: the merge goes through them in turn


class Kernels(NamedTuple):
    """The fast kernels, each None where it does not apply. For `wide` heads, prefill is the quicker on any rows.

    If there are rounded blocks, each has a partner for those.
    """

    decode: Kernel | None = None
    prefill: Kernel | None = None
    wide: bool = False
    rounded_decode: Kernel | None = None
    rounded_prefill: Kernel | None = None


class Problem(NamedTuple):
    """All that a plan depends on, beside the sequences."""

    group: int
    kv_heads: int
    value_dim: int
    left: int
    right: int
    kernels: Kernels


class Launch(NamedTuple):
    """A kernel's pieces, and then those that merge its splits, as ranges of the plan's table."""

    kernel: Kernel
    shared_bytes: int
    pieces: range
    rounded: bool = False
    merges: range = range(0)
    most_merged_rows: int = 0


class Plan:
    """The table's first row is zeros, for `Job.zeros`."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.partial_bytes = 0
        self._parts = [np.zeros((1, PIECE_BYTES // 4), np.int64)]

    def add(self, pieces: np.ndarray) -> range:
        first = sum(map(len, self._parts))
        self._parts.append(pieces)
        return range(first, first + len(pieces))

    def launch(self, kernels: tuple[Kernel, Kernel | None], shared_bytes: int | None, pieces: np.ndarray) -> None:
        """The second kernel takes the pieces of rounded keys."""
        for rounded, kernel in enumerate(kernels):
            if kernel and len(own := pieces[pieces[:, _ROUNDED] == rounded]):
                self.launches.append(Launch(kernel, shared_bytes or kernel.shared_bytes, self.add(own), bool(rounded)))

    def table(self) -> np.ndarray:
        return np.concatenate(self._parts).astype(np.int32)


def heads_each(sequences: Sequences, kv_heads: int) -> int:
    """The KV heads that a piece is taken for."""
    return kv_heads if sequences.kv_heads is None else 1


def _ceil_div(count: np.ndarray, size: np.ndarray | int) -> np.ndarray:
    return -(-count // size)


def _repeat(pieces: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each piece so many times, and every copy's number."""
    return pieces.repeat(counts, axis=0), np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def _wholes(sequences: Sequences, group: int) -> np.ndarray:
    """Each sequence that has queries, as one piece."""
    count, rows = len(sequences.seq_lens), sequences.query_lens * group
    zeros = np.zeros(count, np.int64)
    columns = np.arange(count), sequences.first_queries, sequences.query_offsets, zeros, rows, zeros, sequences.seq_lens
    heads = zeros if sequences.kv_heads is None else sequences.kv_heads
    wholes = np.stack([*columns, zeros - 1, sequences.table_starts, heads, zeros, zeros], axis=1)[rows > 0]
    if (largest := np.abs(wholes[:, _FIRST_TOKEN:_TABLE]).max(initial=0)) >= LONGEST:
        raise BoundsError("seq_lens", f"a sequence has {largest} keys or rows, but a GPU takes fewer than {LONGEST}")
    if (entries := len(sequences.block_tables)) >= LONGEST:
        raise BoundsError("block_tables", f"block_tables has {entries} entries, but a GPU takes fewer than {LONGEST}")
    return wholes


def _keep_visible_keys(pieces: np.ndarray, problem: Problem) -> None:
    first_row, position = pieces[:, _FIRST_ROW], pieces[:, _FIRST_POSITION]
    earliest = position + first_row // problem.group
    latest = position + (first_row + pieces[:, _ROWS] - 1) // problem.group
    pieces[:, _STOP] = np.maximum(np.minimum(pieces[:, _STOP], latest + problem.right + 1), 0)
    pieces[:, _START] = np.minimum(np.maximum(earliest - problem.left, 0), pieces[:, _STOP])


def _split_rows(wholes: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Tiles of up to `rows` rows, and how many each whole has."""
    counts = _ceil_div(wholes[:, _ROWS], rows)
    tiles, numbers = _repeat(wholes, counts)
    tiles[:, _FIRST_ROW] = numbers * rows
    tiles[:, _ROWS] = np.minimum(tiles[:, _ROWS] - tiles[:, _FIRST_ROW], rows)
    return tiles, counts


def _row_tiles(wholes: np.ndarray, tiling: Tiling, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The tiles, and the keys in each of their splits."""
    tiles, counts = _split_rows(wholes, tiling.rows)
    _keep_visible_keys(tiles, problem)
    keys = tiles[:, _STOP] - tiles[:, _START]
    wanted = np.minimum(tiling.blocks // (counts * problem.kv_heads), _MOST_SPLITS).repeat(counts)
    splits = np.maximum(np.minimum(wanted, keys // tiling.shortest), keys // tiling.longest + 1)
    return tiles, np.maximum(_ceil_div(keys, splits * _KEY_TILE), 1) * _KEY_TILE


def _runs(tiles: np.ndarray, rounded: np.ndarray | None, grain: int) -> np.ndarray:
    """`[tile, run, column]`: each tile's keys before, in and after its rounded blocks. Any of those may be empty."""
    if rounded is None:
        return tiles[:, None]
    runs, starts, stops = tiles[:, None].repeat(3, axis=1), tiles[:, _START, None], tiles[:, _STOP, None]
    cuts = rounded[tiles[:, _SEQUENCE]].clip(starts, stops)
    has_rounded = cuts[:, 0] < cuts[:, 1]
    runs[:, 1:, _START] = runs[:, :2, _STOP] = np.where(has_rounded[:, None], cuts, stops)
    runs[has_rounded, 1, _START] &= -grain
    runs[:, 1, _ROUNDED] = True
    return runs


def _split_keys(runs: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's pieces, of up to so many keys, and how many it has: at least one."""
    counts = _ceil_div(runs[..., _STOP] - runs[..., _START], spans[:, None])
    counts[:, 0] += ~counts.any(axis=1)
    pieces, numbers = _repeat(runs.reshape(-1, runs.shape[2]), counts.ravel())
    lengths = spans.repeat(splits := counts.sum(axis=1))
    pieces[:, _START] += numbers * lengths
    pieces[:, _STOP] = np.minimum(pieces[:, _STOP], pieces[:, _START] + lengths)
    return pieces, splits


def _largest_first(pieces: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Thread blocks start in order, so the small ones fill the gaps at the end."""
    return pieces[np.argsort(-sizes, kind="stable")]


def _waves(sizes: np.ndarray) -> Iterator[slice]:
    """Runs of tiles whose partial results fit the limit. A tile that exceeds it takes none with it that have any."""
    ends, first = sizes.cumsum(), 0
    while first < len(sizes):
        most = max(ends[first] - sizes[first] + _MOST_PARTIAL_BYTES, ends[first])
        stop = int(ends.searchsorted(most, "right"))
        yield slice(first, stop)
        first = stop


def _add_launches(
    plan: Plan,
    kernels: tuple[Kernel, Kernel | None],
    tiling: Tiling,
    wholes: np.ndarray,
    sequences: Sequences,
    problem: Problem,
) -> None:
    shared_bytes = general.shared_bytes(problem.value_dim) if tiling is _GENERAL else None
    row_bytes = heads_each(sequences, problem.kv_heads) * partial_bytes(problem.value_dim)
    all_tiles, spans = _row_tiles(wholes, tiling, problem)
    all_pieces, all_splits = _split_keys(_runs(all_tiles, sequences.rounded, tiling.grain), spans)
    all_partials = np.where(all_splits > 1, all_splits * all_tiles[:, _ROWS], 0)
    for wave in _waves(all_partials * row_bytes):
        tiles, splits, partials = all_tiles[wave], all_splits[wave], all_partials[wave]
        pieces, all_pieces = all_pieces[: splits.sum()], all_pieces[splits.sum() :]
        rows = pieces[:, _ROWS] * (splits > 1).repeat(splits)
        pieces[:, _PARTIAL] = np.where(rows, rows.cumsum() - rows, -1)
        plan.launch(kernels, shared_bytes, _largest_first(pieces, pieces[:, _STOP] - pieces[:, _START]))
        tiles[:, _PARTIAL], tiles[:, _STOP] = partials.cumsum() - partials, splits
        merges = tiles[splits > 1]
        most_rows = int(merges[:, _ROWS].max(initial=0))
        plan.launches[-1] = plan.launches[-1]._replace(merges=plan.add(merges), most_merged_rows=most_rows)
        plan.partial_bytes = max(plan.partial_bytes, int(partials.sum()) * row_bytes)


def plan_attention(sequences: Sequences, problem: Problem) -> Plan:
    plan, wholes, fast = Plan(), _wholes(sequences, problem.group), problem.kernels
    tall = (fast.wide | (wholes[:, _ROWS] > 2 * decode.ROWS)) & (fast.prefill is not None)
    if fast.prefill and tall.any():
        tiling = _LATENT if fast.wide else _PREFILL
        _add_launches(plan, (fast.prefill, fast.rounded_prefill), tiling, wholes[tall], sequences, problem)
    if not tall.all():
        kernels = (fast.decode, fast.rounded_decode) if fast.decode else (general.general, general.general)
        _add_launches(plan, kernels, _DECODE if fast.decode else _GENERAL, wholes[~tall], sequences, problem)
    return plan


def plan_mass(sequences: Sequences, problem: Problem) -> Plan:
    """The general kernel's plan, and then each tile of keys with all the rows that see it."""
    plan, wholes = plan_attention(sequences, problem), _wholes(sequences, problem.group)
    _keep_visible_keys(wholes, problem)
    wholes = wholes[wholes[:, _START] < wholes[:, _STOP]]
    pieces, _ = _split_keys(_runs(wholes, sequences.rounded, _GENERAL.grain), np.full(len(wholes), general.KEYS))
    first_query = pieces[:, _START] - problem.right - pieces[:, _FIRST_POSITION]
    stop_query = pieces[:, _STOP] + problem.left - pieces[:, _FIRST_POSITION]
    pieces[:, _FIRST_ROW] = np.maximum(first_query, 0) * problem.group
    pieces[:, _ROWS] = np.minimum(pieces[:, _ROWS], stop_query * problem.group) - pieces[:, _FIRST_ROW]
    plan.launch((weigh_keys, weigh_keys), None, _largest_first(pieces, pieces[:, _ROWS]))
    return plan


def plan_scores(sequences: Sequences, problem: Problem) -> Plan:
    plan, (tiles, _) = Plan(), _split_rows(_wholes(sequences, problem.group), general.ROWS)
    plan.launches.append(Launch(store_scores, store_scores.shared_bytes, plan.add(tiles)))
    return plan
