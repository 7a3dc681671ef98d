"""Showing a policy each prompt's last queries, whichever steps they come in, and collecting what it keeps."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from numkv.compression.policies import Context, check_policy, check_selection
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import ShapeError
from numkv.core.formats import FLOAT_FORMATS, format_of
from numkv.interop.views import as_array, on_host
from numkv.ops.attention import _as_paged_query, attention_mass
from numkv.ops.scoring import check_scoring
from numkv.ops.write import read_kv
from numkv.paged.batch import Batch
from numkv.sequences.allocation import Append
from numkv.sequences.layers import Layers
from numkv.sequences.manager import Reservation
from numkv.sequences.record import Record

_DEFAULT_SCORING = dict(attention_mass.__kwdefaults__ or {})


class Compression(NamedTuple):
    policy: Any
    window: int
    budget: int | None  # if it is known to keep that many tokens, and all of a prompt that has no more

    def wanted_queries(self, record: Record, count: int = 0) -> int:
        """How many of the last queries the policy will need, once the sequence has seen `count` more tokens."""
        if not record.prompt_end:
            return 0
        return min(max(record.length + count - max(record.prompt_end - self.window, 0), 0), self.window)

    def selects(self, append: Append) -> bool:
        """Whether the policy is asked in this step. A prompt shorter than its window is kept whole."""
        if not append.completes_prompt or self.wanted_queries(append.record, append.added) < self.window:
            return False
        return self.budget is None or append.held > self.budget

    def most_kept(self, append: Append) -> int:
        return (self.budget or append.held) if self.selects(append) else 0


def as_compression(policy: Any) -> Compression:
    # Another policy's `budget`, if it has one, may mean anything.
    return Compression(policy, check_policy(policy), policy.budget if type(policy) is SnapKV else None)


class Selector:
    """One step's work for a policy. A layer that is observed again, after a failure, replaces what it had left."""

    def __init__(self, compression: Compression, layers: Layers, reservation: Reservation) -> None:
        self._compression, self._layers, self._tables = compression, layers, reservation.tables
        self._watched: list[tuple[Append, slice, int]] = []
        self._queries: dict[Hashable, dict[int, np.ndarray]] = {}
        self._selections: dict[Hashable, dict[int, np.ndarray]] = {}
        start = 0
        for append in reservation.appends:
            wanted = compression.wanted_queries(append.record, append.added)
            if compression.selects(append) if append.completes_prompt else wanted:
                self._watched.append((append, slice(start, start + append.added), wanted))
                (self._selections if append.completes_prompt else self._queries)[append.seq] = {}
            start += append.added

    def observe(self, layer: int, query: Any, batch: Batch, options: dict[str, Any]) -> None:
        """The layer's keys are written. `query` and the `options` of `paged_attention` are not yet checked."""
        if not self._watched:
            return
        query = _as_paged_query(query, self._layers.caches[layer], batch)
        format_of("query", query.dtype, FLOAT_FORMATS)
        options = {name: given for name, given in options.items() if name not in ("out", "return_lse")}
        check_scoring(query, batch.max_seq_len, **(_DEFAULT_SCORING | options))
        for append, rows, wanted in self._watched:
            last = np.array(on_host(query[max(rows.start, rows.stop - wanted) : rows.stop]))
            if len(last) < wanted:
                last = _joined(append.record.queries[layer][len(last) - wanted :], last)
            if append.completes_prompt:
                self._select(append, layer, last, _own_options(options, rows, append.held))
            else:
                self._queries[append.seq][layer] = last.astype(np.float32, copy=False)

    def _select(self, append: Append, layer: int, query: np.ndarray, options: dict[str, Any]) -> None:
        cache, held = self._layers.caches[layer], append.held
        key, value = read_kv(cache, self._layers.slots(self._tables[append.seq], held))
        context = Context(append.seq, layer, value, options)
        selection = self._compression.policy.select(self._layers.backend.from_host(query), key, context)
        chosen = self._selections[append.seq]
        count = next((indices.shape[1] for other, indices in chosen.items() if other != layer), None)
        chosen[layer] = check_selection(selection, cache.num_kv_heads, held, count)

    def results(self) -> tuple[dict[Hashable, tuple[np.ndarray, ...]], dict[Hashable, np.ndarray]]:
        """By sequence: the queries to remember for a later step, and the indices to keep."""
        layers = range(len(self._layers.caches))
        return (
            {seq: tuple(map(queries.__getitem__, layers)) for seq, queries in self._queries.items()},
            {seq: np.stack([chosen[layer] for layer in layers]) for seq, chosen in self._selections.items()},
        )


def _joined(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    if earlier.shape[1] != later.shape[1]:
        raise ShapeError("query", f"query has {later.shape[1]} heads, but the prompt began with {earlier.shape[1]}")
    return np.concatenate([earlier.astype(later.dtype), later])


def _own_options(options: dict[str, Any], rows: slice, held: int) -> dict[str, Any]:
    """With a mask cut down to one sequence's queries and keys."""
    own = dict(options)
    if own.get("mask") is not None:
        mask = as_array("mask", own["mask"])
        mask = mask[(None,) * (3 - mask.ndim)]
        own["mask"] = mask[rows if len(mask) > 1 else slice(None), :, :held]
    return own
