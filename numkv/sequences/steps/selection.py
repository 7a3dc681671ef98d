"""Showing a policy each sequence's last queries, whichever steps they come in, and collecting what it keeps."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from numkv.compression.policies import Compression, Context, Shown
from numkv.core.errors import ShapeError
from numkv.core.operands import UNBOUNDED
from numkv.interop.views import on_host
from numkv.sequences.blocks.record import Record
from numkv.sequences.manager import Manager
from numkv.sequences.moving.compaction import Choice
from numkv.sequences.reserving.allocation import Append
from numkv.sequences.reserving.reservation import Reservation
from numkv.sequences.steps.masks import own_part
from numkv.sequences.steps.runs import Runs, scoring_options
from numkv.sequences.storage.tables import Loose, Table, by_head, read, take_out


class Outcome(NamedTuple):
    seq: Hashable
    queries: tuple[np.ndarray, ...]  # to remember for a later step
    choice: Choice | None


class _Watched:
    """What each layer has left of one sequence. One that is observed again, after a failure, replaces its entries."""

    def __init__(self, rows: slice) -> None:
        self.rows = rows
        self.queries: dict[int, np.ndarray] = {}
        self.options: dict[int, dict[str, Any]] = {}  # of a tree, whose policy must wait for the accepted path
        self.kept: dict[int, list[np.ndarray]] = {}
        self.loose: dict[int, Loose] = {}


class Selector:
    """One step's work for a policy. Only layers with full attention take part."""

    def __init__(self, compression: Compression, manager: Manager, reservation: Reservation) -> None:
        self._compression, self._manager, self._reservation = compression, manager, reservation
        self.watched: dict[int, _Watched] = {}
        self._evicting, start = set(), 0
        for number, append in enumerate(reservation.appends):
            rows = slice(start, start := start + append.added)
            if manager.planner.evicts(append):
                self._evicting.add(number)
            if (
                number in self._evicting
                or self._remembered(append, False)
                or (append.tree and append.record.prompt_end)
            ):
                self.watched[number] = _Watched(rows)

    def _remembered(self, append: Append, evicts: bool) -> int:
        """How many of the last queries a later step may need."""
        compression = self._compression
        wanted = 0 if append.completes_prompt else compression.prompt_queries(append.length, append.record.prompt_end)
        if compression.slack is None or not compression.window:
            return wanted
        spare = -1 if evicts else self._manager.planner.spare_tokens(append.record) - append.added + compression.slack
        return max(wanted, min(compression.window - 1 - spare, compression.window))

    def _last(self, append: Append, layer: int, own: np.ndarray, count: int) -> np.ndarray:
        """Up to `count` last queries, from the step's `own` and those before."""
        if len(own) >= count or not append.record.queries:
            return own[max(len(own) - count, 0) :]
        earlier = append.record.queries[self._manager.full_layers.index(layer)][len(own) - count :]
        if earlier.shape[1] != own.shape[1]:
            raise ShapeError("query", f"query has {own.shape[1]} heads, but the prompt began with {earlier.shape[1]}")
        return np.concatenate([earlier.astype(own.dtype), own])

    def observe(self, layer: int, query: Any, runs: Runs, options: dict[str, Any]) -> None:
        """The layer's keys are written. `query` and the `options` of `paged_attention` are not yet checked."""
        query, _ = runs.check(layer, query, options := scoring_options(options))
        window, manager = self._compression.window, self._manager
        for number, watched in self.watched.items():
            append, rows = self._reservation.appends[number], watched.rows
            if append.tree is not None:
                watched.queries[layer] = np.array(on_host(query[rows]))
                watched.options[layer] = {name: given for name, given in options.items() if name != "mask"}
                continue
            own = np.array(on_host(query[max(rows.start, rows.stop - window) : rows.stop]))
            watched.queries[layer] = last = self._last(append, layer, own, window)
            if number in self._evicting:
                tables, record = runs.tables(layer, number), append.record._replace(length=append.length)
                mask = {} if options.get("mask") is None else {"mask": own_part(options["mask"], rows, tables[0].held)}
                self._select(watched, append.seq, record, layer, tables, last, options | mask)
                if manager.IS_FRUGAL and (append.seq, manager.routes[layer][1]) in self._reservation.staged:
                    watched.loose[layer] = take_out(tables, watched.kept[layer], manager.rotations(record, layer))

    def _select(
        self,
        watched: _Watched,
        seq: Hashable,
        record: Record,
        layer: int,
        tables: list[Table],
        query: np.ndarray,
        options: dict[str, Any],
    ) -> None:
        manager, held = self._manager, [table.held for table, _ in by_head(tables)]
        if sum(held) <= len(held) * self._compression.budgets[layer]:
            watched.kept[layer] = list(map(np.arange, held))
            return
        positions, rotations = manager.positions(record, layer), manager.rotations(record, layer)
        query = tables[0].caches.exact._backend.from_host(query.copy())

        def shown(head: int | None) -> Shown:
            key, value = read(tables, 0, held[head or 0], head, rotations)
            own = np.array(positions if head is None else [positions[head]])
            return Shown(query, key, Context(seq, layer, value, dict(options), own)).of_head(head, len(held))

        is_equal = all(len(holdings) == 1 for holdings in record.holdings)
        count = next((len(own[0]) for other, own in watched.kept.items() if other != layer and is_equal), None)
        each = map(shown, [None] if len(set(held)) == 1 else range(len(held)))
        watched.kept[layer] = self._compression.choose(layer, each, manager.rollback, count)

    def follow(self, number: int, path: np.ndarray) -> None:
        """A tree has been cut down to this path."""
        if (watched := self.watched.get(number)) is None:
            return
        manager, append = self._manager, self._reservation.appends[number]
        if not manager.planner.evicts(append):
            self._evicting.discard(number)
        record = append.record._replace(length=append.length)
        for layer, options in watched.options.items():
            last = watched.queries[layer] = self._last(
                append, layer, watched.queries[layer][path], self._compression.window
            )
            if number in self._evicting:
                holdings = self._reservation.holdings[append.seq][manager.routes[layer][1].number]
                self._select(
                    watched, append.seq, record, layer, manager.tables(layer, holdings, append.length), last, options
                )

    def outcomes(self) -> dict[int, Outcome]:
        """By the number of each sequence."""
        manager, compression, outcomes = self._manager, self._compression, {}
        undoable = UNBOUNDED if manager.IS_FRUGAL else 0 if compression.slack is None else manager.rollback
        for number, watched in self.watched.items():
            append, evicts = self._reservation.appends[number], number in self._evicting
            layers = manager.full_layers if (count := self._remembered(append, evicts)) else ()
            remembered = tuple(watched.queries[layer][-count:].astype(np.float32) for layer in layers)
            choice = Choice(watched.kept, undoable, watched.loose, again=compression.slack is not None)
            outcomes[number] = Outcome(append.seq, remembered, choice if evicts else None)
        return outcomes
