"""Showing a policy each prompt's last queries, whichever steps they come in, and collecting what it keeps."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from numkv.compression.policies import Compression, Context, check_selection
from numkv.core.errors import ShapeError
from numkv.core.formats import FLOAT_FORMATS, format_of
from numkv.interop.views import as_array, on_host
from numkv.ops.attention import _as_paged_query, attention_mass
from numkv.ops.scoring import check_scoring
from numkv.ops.write import read_kv
from numkv.paged.batch import Batch
from numkv.sequences.allocation import Append
from numkv.sequences.manager import Manager, Reservation

_DEFAULT_SCORING = dict(attention_mass.__kwdefaults__ or {})


class Selector:
    """One step's work for a policy. A layer that is observed again, after a failure, replaces what it had left.

    `selections` has, by sequence and layer, the indices to keep. Only layers with full attention take part.
    """

    def __init__(self, compression: Compression, manager: Manager, reservation: Reservation) -> None:
        self._policy, self._manager, self._holdings = compression.policy, manager, reservation.holdings
        self.watched: list[tuple[Append, slice, int]] = []
        self.selections: dict[Hashable, dict[int, np.ndarray]] = {}
        self._queries: dict[Hashable, dict[int, np.ndarray]] = {}
        start, group = 0, manager.full_groups[0].number
        for append in reservation.appends:
            wanted = compression.wanted_queries(append.length, append.record.prompt_end)
            if append.is_compressed(compression, group) if append.completes_prompt else wanted:
                self.watched.append((append, slice(start, start + append.added), wanted))
                (self.selections if append.completes_prompt else self._queries)[append.seq] = {}
            start += append.added

    def observe(self, layer: int, query: Any, batch: Batch, options: dict[str, Any]) -> None:
        """The layer's keys are written. `query` and the `options` of `paged_attention` are not yet checked."""
        query = _as_paged_query(query, self._manager.memory.caches[layer], batch)
        format_of("query", query.dtype, FLOAT_FORMATS)
        options = {name: given for name, given in options.items() if name not in ("out", "return_lse")}
        check_scoring(query, batch.max_seq_len, **(_DEFAULT_SCORING | options))
        for append, rows, wanted in self.watched:
            last = np.array(on_host(query[max(rows.start, rows.stop - wanted) : rows.stop]))
            if len(last) < wanted:
                earlier = append.record.queries[self._manager.full_layers.index(layer)]
                last = _joined(earlier[len(last) - wanted :], last)
            if append.completes_prompt:
                self._select(append, layer, last, rows, options)
            else:
                self._queries[append.seq][layer] = last.astype(np.float32, copy=False)

    def _select(self, append: Append, layer: int, query: np.ndarray, rows: slice, options: dict[str, Any]) -> None:
        cache, (_, group) = self._manager.memory.caches[layer], self._manager.routes[layer]
        held = append.held(group.number)
        key, value = read_kv(cache, group.slots(self._holdings[append.seq][group.number].blocks, held))
        context = Context(append.seq, layer, value, _own_options(options, rows, held))
        selection = self._policy.select(cache._backend.from_host(query), key, context)
        chosen = self.selections[append.seq]
        count = next((indices.shape[1] for other, indices in chosen.items() if other != layer), None)
        chosen[layer] = check_selection(selection, cache.num_kv_heads, held, count)

    def queries(self) -> dict[Hashable, tuple[np.ndarray, ...]]:
        """By sequence, those to remember for a later step."""
        return {seq: tuple(map(each.__getitem__, self._manager.full_layers)) for seq, each in self._queries.items()}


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
