"""Neighbouring sequences of a step that one launch can serve, in one group of layers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkv.core.errors import InvalidArgumentError
from numkv.core.formats import FLOAT32
from numkv.core.memo import once
from numkv.core.operands import Array, Scoring
from numkv.interop.views import on_host
from numkv.ops.write import convert, write_kv
from numkv.paged.batch import Batch
from numkv.paged.cache import PagedCache
from numkv.paged.views import as_heads
from numkv.sequences.blocks.groups import Group
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.manager import Manager
from numkv.sequences.reserving.allocation import Append
from numkv.sequences.reserving.reservation import Reservation
from numkv.sequences.storage import rows
from numkv.sequences.storage.memory import Caches
from numkv.sequences.storage.tables import Rotation, Table


def batch_of(
    places: list[np.ndarray],
    held: list[int],
    rounded: list[range] | None,
    queries: list[int],
    size: int,
    heads: int = 1,
) -> Batch:
    """Its positions count held tokens. Windows and ALiBi depend only on distances, which releasing blocks keeps."""
    entries = places[0] if len(places) == 1 else np.concatenate([NO_BLOCKS, *places])
    ranges = None
    if rounded is not None:
        ranges = np.array([(each.start * size, each.stop * size) for each in rounded], np.int64).reshape(-1, 2)
    return Batch._trusted(entries, list(map(len, places)), held, queries, size, ranges, heads)


class _Staging(NamedTuple):
    """Exact `blocks` outside the pool. Some are copies of the pool's; others are rounded into it."""

    blocks: int
    copied: tuple[np.ndarray, np.ndarray]  # their places in the pool, and here
    rounded: tuple[np.ndarray, np.ndarray]  # their places here, and in the pool
    pool_slots: np.ndarray


class _Plan(NamedTuple):
    """For each of the run's tables in a layer. A staged one's exact places, and `slots`, are not the pool's."""

    places: list[np.ndarray]
    held: list[int]
    rounded: list[range]
    slots: np.ndarray  # `[token, table of its sequence]`
    staging: _Staging | None
    batches: dict[tuple[int, ...], Batch]


def _flat(tokens: Array) -> Array:
    """With each head as a token of its own."""
    count, heads, dim = tokens.shape
    if count > 1 and heads > 1 and tokens.strides[0] != heads * tokens.strides[1]:
        tokens = convert(tokens)
    return tokens.reshape(count * heads, 1, dim)


def _pages_as_heads(pages: Caches, heads: int) -> PagedCache:
    return as_heads(pages.both, heads)


class Run:
    """They all have blocks or all have pages, and all stage or none does. A tree or a turned sequence is alone."""

    def __init__(self, manager: Manager, reservation: Reservation, group: Group, appends: Sequence[Append]) -> None:
        self._manager, self._reservation, self._group, self.appends = manager, reservation, group, appends
        self._holdings = [reservation.holdings[each.seq][group.number] for each in appends]
        self._pager, self.is_paged = group.pager(self._holdings[0]), len(self._holdings[0]) > 1
        self.is_staged = (appends[0].seq, group) in reservation.staged
        self._decodes = all(each.added == 1 for each in appends)
        self._plans: dict[int | None, _Plan] = {}
        self._staged: dict[int, Caches] = {}
        self._shared = {source for layer, (source, _) in manager.routes.items() if layer != source}

    def _pool(self, layer: int) -> Caches:
        memory = self._manager.memory
        return memory.pages[self._group.number] if self.is_paged else memory.caches[layer]

    def _slots(self, places: list[np.ndarray], held: list[int]) -> np.ndarray:
        """Of the new tokens; negative where the place is."""
        size, width, slots = self._group.block_size, len(places) // len(self.appends), []
        if self._decodes:
            return np.array([own.item(-1) * size + (count - 1) % size for own, count in zip(places, held, strict=True)])
        for number, (own, count) in enumerate(zip(places, held, strict=True)):
            blocks, offsets = np.divmod(np.arange(count - self.appends[number // width].added, count), size)
            slots.append(own[blocks] * size + offsets)
        by_sequence = [np.array(slots[first : first + width]).T for first in range(0, len(slots), width)]
        return np.maximum(np.concatenate(by_sequence), -1).ravel()

    def plan(self, layer: int) -> _Plan:
        """All layers have the same blocks, but each has pages of its own."""
        if (key := layer if self.is_paged else None) not in self._plans:
            numbers = self._manager.memory.heads(self._group.number)[layer] if self.is_paged else range(1)
            own = [
                (each, n, holdings[n])
                for each, holdings in zip(self.appends, self._holdings, strict=True)
                for n in numbers
            ]
            held = [append.length - holding.dropped for append, _, holding in own]
            if self.is_staged:
                places, staging = self._plan_staging(own, held)
            else:
                places, staging = [self._pager.places(holding) for *_, holding in own], None
            rounded = [holding.rounded for *_, holding in own]
            self._plans[key] = _Plan(places, held, rounded, self._slots(places, held), staging, {})
        return self._plans[key]

    def _plan_staging(self, own: list, held: list[int]) -> tuple[list[np.ndarray], _Staging]:
        exact, rounded = self._pager
        places, in_pool, copied, ripe, count = [], [], [], [], 0
        for append, number, (blocks, _, done) in own:
            is_exact = np.ones(len(blocks), bool)
            is_exact[done.start : done.stop] = False
            stored, here, there = is_exact & (blocks >= 0), is_exact.cumsum() + (count - 1), np.full(len(blocks), -1)
            there[stored] = exact.places[blocks[stored]]
            copied.append(np.array([there[stored], here[stored]]))
            if rounded is not None:
                here[~is_exact] = rounded.places[blocks[~is_exact]]
                entries, targets = self._reservation.ripening.get(
                    (append.seq, self._group, number), (range(0), NO_BLOCKS)
                )
                staged = (blocks[entries.start : entries.stop] < 0) & (targets >= 0)
                ripe.append(np.array([here[entries.start : entries.stop][staged], rounded.places[targets[staged]]]))
            places.append(here)
            in_pool.append(there)
            count += int(is_exact.sum())
        pairs = (tuple(np.concatenate([NO_BLOCKS.reshape(2, 0), *each], axis=1)) for each in (copied, ripe))
        return places, _Staging(count, *pairs, self._slots(in_pool, held))  # type: ignore[call-arg, arg-type]

    def _stage(self, layer: int, staging: _Staging) -> Caches:
        """Only the latest layer stays staged, and those whose keys later ones share."""
        pool, spare = self._pool(layer), None
        for other in set(self._staged) - self._shared:
            spare = self._staged.pop(other)
        if spare is None or (spare.head, spare.heads, spare.exact.num_blocks) != (
            pool.head,
            pool.heads,
            staging.blocks,
        ):
            spare = None  # first, so that only one is held
            spare = pool.scratch(staging.blocks, self._group.block_size, pool.heads)
        rows.copy_blocks(pool.exact, spare.exact, *staging.copied)
        return Caches(pool.head, spare.exact, pool.rounded)

    def caches(self, layer: int) -> Caches:
        """Those that the plan's places are in, once the layer is written."""
        if (staging := self.plan(layer).staging) is None:
            return self._pool(layer)
        if layer not in self._staged:
            if len(staging.copied[0]) + len(staging.rounded[0]) < staging.blocks:
                reason = f"the step's keys in layer {layer} are gone: declare the layers that share them"
                raise InvalidArgumentError("layer", f"layer is {layer}, but {reason}")
            staged = self._stage(layer, staging)
            rows.convert_blocks(staged.rounded, staged.exact, *staging.rounded[::-1])  # type: ignore[arg-type]
            self._staged[layer] = staged
        return self._staged[layer]

    def tables(self, layer: int, number: int) -> list[Table]:
        """Those of one of the run's sequences."""
        plan, caches = self.plan(layer), self.caches(layer)
        width = len(plan.places) // len(self.appends)
        own = itertools.islice(
            zip(plan.places, plan.held, plan.rounded, strict=True), number * width, (number + 1) * width
        )
        return [Table(caches, *each) for each in own]

    def rotation(self, layer: int) -> Rotation | None:
        """If the run is a turned sequence, what brings this layer's stored keys to their positions."""
        return next(iter(self._manager.rotations(self.appends[0].record, layer)), None)

    def _turned(self, layer: int, tokens: Array, rotation: Rotation) -> Array:
        floats = convert(tokens)
        rotation._replace(angles=-rotation.angles).apply(floats, self._pool(layer).head.latent)
        return floats

    def write(self, layer: int, key: Array, value: Array | None) -> None:
        """The run's own checked tokens."""
        plan, pool = self.plan(layer), self._pool(layer)
        if rotation := self.rotation(layer):
            key = self._turned(layer, key, rotation)
        if self.is_paged:
            key, value = _flat(key), None if value is None else _flat(value)
        write_kv(key, value, pool.exact, plan.slots if plan.staging is None else plan.staging.pool_slots, pad_slot=-1)
        if plan.staging is not None:
            staged = self._stage(layer, plan.staging)
            write_kv(key, value, staged.exact, plan.slots)
            if pool.rounded is not None:
                rows.convert_blocks(staged.exact, pool.rounded, *plan.staging.rounded)
            self._staged[layer] = staged

    def launch(self, layer: int, counts: Sequence[int]) -> tuple[PagedCache, Batch]:
        """For attention with so many of each sequence's last queries."""
        plan, caches, counts = self.plan(layer), self.caches(layer), tuple(counts)
        width = len(plan.places) // len(self.appends)
        if counts not in plan.batches:
            queries, rounded = (
                [count for count in counts for _ in range(width)],
                plan.rounded if caches.rounded else None,
            )
            plan.batches[counts] = batch_of(plan.places, plan.held, rounded, queries, self._group.block_size, width)
        return once(_pages_as_heads, caches, width) if width > 1 else caches.both, plan.batches[counts]

    def restricted(self, layer: int, scoring: Scoring, heads: int) -> Scoring:
        """A tree's tokens see only their ancestors, and their windows go by depth."""
        [append, *_], held = self.appends, self.plan(layer).held
        if append.tree is None or (not append.tree.lead and not scoring.right):
            return scoring
        by_table = [
            append.tree.visible(count - append.added, scoring.left, max(held))
            for count in (held if len(set(held)) > 1 else held[:1])
        ]
        visible = np.stack(by_table, axis=1)
        visible = visible.repeat(heads // len(by_table), axis=1) if len(by_table) > 1 else visible
        return self._hiding(layer, scoring._replace(left=scoring.left + append.tree.lead), visible)

    def _hiding(self, layer: int, scoring: Scoring, visible: np.ndarray) -> Scoring:
        if scoring.mask is not None:
            given = on_host(scoring.mask[..., : visible.shape[2]])
            visible = given & visible if given.dtype == bool else np.where(visible, given.astype(np.float32), -np.inf)
        return scoring._replace(mask=self._pool(layer).exact._backend.from_host(visible))

    def attend(
        self, layer: int, query: Array, counts: Sequence[int], scoring: Scoring, out: Array, lse: Array | None
    ) -> None:
        """The arrays are checked, and cut down to the run's queries."""
        (cache, batch), scoring = self.launch(layer, counts), self.restricted(layer, scoring, query.shape[1])
        backend, planes, rotation = cache._backend, (cache._keys, cache._values), self.rotation(layer)
        if rotation is None or not rotation.start:
            query = query if rotation is None else self._turned(layer, query, rotation)
            partial = out if rotation is None else backend.empty(out.shape, FLOAT32.dtype)
            backend.attend(query, *planes, batch._sequences, scoring, partial, lse)
            if partial is not out:
                convert(partial, out)
            return
        # The keys on either side of the turn's start need queries of their own, and the two results are merged.
        plan, start = self.plan(layer), rotation.start
        outs, lses = (list(backend.empty((3, *out.shape[:2], dim), FLOAT32.dtype)) for dim in (out.shape[2], 1))
        early = batch_of(
            plan.places, [start], plan.rounded if cache._keys.rounded else None, list(counts), cache.block_size
        )._sequences
        early.query_offsets = batch._sequences.query_offsets
        backend.attend(convert(query), *planes, early, scoring._replace(sinks=None), outs[0], lses[0])
        if len(query) == 1:
            scoring = scoring._replace(left=min(scoring.left, plan.held[0] - 1 - start))
        else:
            scoring = self._hiding(layer, scoring, np.arange(plan.held[0])[None, None] >= start)
        backend.attend(self._turned(layer, query, rotation), *planes, batch._sequences, scoring, outs[1], lses[1])
        outs, lses = (
            [each[None] for each in arrays] for arrays in (outs, [*lses[:2], lses[2] if lse is None else lse])
        )
        backend.merge_attention(outs[:2], lses[:2], outs[2], lses[2])
        convert(outs[2][0], out)
