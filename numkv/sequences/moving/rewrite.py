"""Keeping some of a sequence's tokens, and giving back the blocks of the others.

Tokens may move within the memory that they leave, which cannot be undone. So all that can fail is done first, and
the rest is left to the manager as chores, which it finishes even after an interrupt.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numkv.core.headroom import require
from numkv.models.footprint import Head, blocks_for
from numkv.paged.cache import PagedCache
from numkv.sequences.blocks.groups import Group, leading
from numkv.sequences.blocks.record import Holding, Holdings
from numkv.sequences.manager import Manager
from numkv.sequences.storage.memory import Caches
from numkv.sequences.storage.tables import Loose, Rotation, Table, copy_tokens, put_back, room_for, take_out, take_tiles

Kept = Mapping[int, Sequence[np.ndarray]]  # by layer and head, ascending indices of held tokens


class Job(NamedTuple):
    """One sequence in one group: `before` holds `length` tokens, less those dropped, and there will be `new_length`.

    `loose` has the kept tokens of every layer, if a step took them out of its staging. For `again`, see `write_tiles`.
    """

    seq: Hashable
    group: Group
    before: Holdings
    length: int
    new_length: int
    kept: Kept
    rotations: Mapping[int, Sequence[Rotation]]
    loose: Mapping[int, Loose] | None = None
    again: bool = True

    @property
    def is_verbatim(self) -> bool:
        return not (self.group.is_rounded or self.loose or any(map(self.rotations.get, self.group.layers)))


class _Target(NamedTuple):
    """A new table: its tokens, its leading entries that stay as they are, and those that are rounded."""

    held: int
    staying: int
    rounded: range


def _unmoved(job: Job, layer: int, indices: np.ndarray) -> int:
    """Indices ascend, so those that equal their own place come first."""
    low, high = 0, len(indices)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if indices.item(middle) == middle else (low, middle)
    return min([low, *(each.start for each in job.rotations.get(layer, ()))])


def _targets(job: Job, recent: int) -> list[_Target]:
    group, size = job.group, job.group.block_size
    heads = [(len(own), _unmoved(job, layer, own)) for layer in group.layers for own in job.kept[layer]]
    if len(job.before) == 1 and len({held for held, _ in heads}) == 1:
        heads = [min(heads)]
    can_stay = len(heads) == len(job.before) and job.loose is None
    targets = []
    for number, (held, unmoved) in enumerate(heads):
        staying = can_stay * (blocks_for(held, size) if unmoved == held else unmoved // size)
        old = job.before[number if can_stay else 0].rounded
        first = old.start if staying else group.first_rounded(job.new_length - held)
        staying = min(staying, old.stop) if group.is_rounded and not recent else staying
        stop = old.stop if staying > old.stop else max(group.ripe(first, held, recent).stop, staying)
        targets.append(_Target(held, staying, range(first, stop if group.is_rounded else first)))
    return targets


def _take(
    tables: Sequence[Table],
    indices: list[np.ndarray],
    rotations: Sequence[Rotation],
    unmoved: list[int],
    room: PagedCache | None,
) -> Loose:
    """Each head's `unmoved` blocks become pages bit for bit."""
    tiles = [take_tiles(tables[0], head, blocks) for head, blocks in enumerate(unmoved)]
    return take_out(tables, indices, rotations, room)._replace(tiles=tiles)


class _Move:
    """One layer's tokens, on their way. It may be repeated after an interrupt."""

    def __init__(self, take: Callable[[PagedCache | None], Loose], loose: Loose | None, rows: int) -> None:
        self._take, self.loose, self.rows = take, loose, rows
        self.room: PagedCache | None = None

    def take_out(self) -> Loose:
        if self.loose is None:
            self.loose = self._take(self.room)
        return self.loose


class Rewrite:
    """Make it before anything else in a change: it may evict and move blocks. Its `chores` then do the work.

    Tokens whose bits stay the same go straight to free blocks, if there are enough. Otherwise they are taken out and
    put back, a layer at a time. In a full pool, blocks of one size may have to make way for others: then all tokens
    are taken out first.
    """

    def __init__(self, manager: Manager, jobs: Sequence[Job], *, is_reserved: bool = False) -> None:
        self._manager, self._jobs, pool, fixed = manager, jobs, manager.pool, manager.fixed_states
        needed, lacking, net = self._plan(manager.recent)
        if pool.lacking(net, None if is_reserved else fixed) > 0:  # Exact blocks are larger, so round the latest too.
            needed, lacking, net = self._plan(0)
        if not is_reserved:
            pool.require(net, fixed)
        if has_room := pool.lacking(lacking, fixed) <= 0:
            manager.make_room(lacking, needed)
        is_free = has_room and all(kind.region.room >= count for kind, count in zip(pool.classes, needed, strict=True))
        if is_free and all(job.is_verbatim for job in jobs):
            self.chores: list[Callable[[], None]] = list(map(self._copy, jobs, self._targets))
            return
        moves = list(map(self._moves, jobs, self._targets))
        self._prepare(moves, at_once=not has_room)
        making_room = [] if has_room else [self._release, functools.partial(manager.make_room, needed)]
        finishing = [
            functools.partial(_finish, manager, job, layer, move)
            for job, by_layer in zip(jobs, moves, strict=True)
            for layer, move in by_layer.items()
        ]
        self.chores = [*making_room, self._place, *finishing]  # type: ignore[list-item]

    def _plan(self, recent: int) -> tuple[list[int], list[int], list[int]]:
        """By size class: the blocks to fill; those beyond what each table gives back; and the net change."""
        self._targets = [_targets(job, recent) for job in self._jobs]
        needed, lacking, net = ([0] * len(self._manager.pool.classes) for _ in range(3))
        for job, targets in zip(self._jobs, self._targets, strict=True):
            group, in_place = job.group, len(targets) == len(job.before)
            own: list[dict[int, int]] = [{} for _ in job.before]
            for number, holding in enumerate(job.before):
                for kind, blocks in group.pager(job.before).split(holding, targets[number].staying):
                    count = int(np.count_nonzero(kind.holders[blocks[blocks >= 0]] == 1))
                    own[number][kind.number] = own[number].get(kind.number, 0) + count
                    net[kind.number] -= count
            pager = group.blocks if len(targets) == 1 else group.pages
            for number, (held, staying, rounded) in enumerate(targets):
                for kind, count in pager.counts(blocks_for(held, group.block_size), rounded, staying):
                    needed[kind.number] += count
                    net[kind.number] += count
                    lacking[kind.number] += max(count - (own[number].get(kind.number, 0) if in_place else 0), 0)
        return needed, lacking, net

    def _copy(self, job: Job, targets: list[_Target]) -> Callable[[], None]:
        """Fill new blocks. The chore that it returns gives them to the sequence, in place of the old ones."""
        manager, group, size = self._manager, job.group, self._manager.block_size
        tables = []
        for number, (held, staying, rounded) in enumerate(targets):
            blocks = job.before[number if staying else 0].blocks[:staying]
            tables.append((Holding(blocks, job.new_length - held), blocks_for(held, size), rounded))
        after = (group.blocks if len(targets) == 1 else group.pages).extended(tables)
        heads = (own for layer in group.layers for own in job.kept[layer])
        indices, first = [own[each.staying * size :] for own, each in zip(heads, itertools.cycle(targets))], 0
        for span in manager.memory.spans(group.number):
            sources = manager.tables_in(span, first, group, job.before, job.length)
            written = manager.tables_in(span, first, group, after, job.new_length)
            copy_tokens(sources, indices[first : (first := first + span.heads)], written)

        def exchange() -> None:
            for holding, target in zip(job.before, targets, strict=False):
                group.pager(job.before).release(holding, target.staying)
            self._put(job, after)

        return exchange

    def _moves(self, job: Job, targets: list[_Target]) -> dict[int, _Move]:
        manager, moves = self._manager, {}
        for layer, heads in manager.memory.heads(job.group.number).items():
            firsts = [targets[head if len(targets) > 1 else 0].staying * manager.block_size for head in heads]
            indices = [own[first:] for own, first in zip(job.kept[layer], firsts, strict=True)]
            if rows := sum(map(len, indices)):
                tables = () if job.loose else manager.tables(layer, job.before, job.length)
                unmoved = []
                if job.group.is_rounded and len(targets) > len(job.before):
                    unmoved = [_unmoved(job, layer, own) // manager.block_size for own in indices]
                take = functools.partial(_take, tables, indices, job.rotations.get(layer, ()), unmoved)
                moves[layer] = _Move(take, job.loose[layer] if job.loose else None, rows)
        return moves

    def _prepare(self, moves: list[dict[int, _Move]], *, at_once: bool) -> None:
        """Get the memory that the moves need. Layers that move in turn share it."""
        caches = self._manager.memory.caches
        by_head: dict[Head, tuple[Caches, list[_Move]]] = {}
        for by_layer in moves:
            for layer, move in by_layer.items():
                if move.loose is None:
                    by_head.setdefault(caches[layer].head, (caches[layer], []))[1].append(move)
        rows = {head: (sum if at_once else max)(move.rows for move in own) for head, (_, own) in by_head.items()}
        require("the tokens that move", sum(head.nbytes(count, 1, False) for head, count in rows.items()))
        for head, (like, own) in by_head.items():
            room = None if at_once else room_for(like, rows[head])
            for move in own:
                move.room = room
            for move in own if at_once else own[:1]:  # The first also shows that the kernels work.
                move.take_out()

    def _put(self, job: Job, holdings: Sequence[Holding]) -> None:
        manager, number = self._manager, job.group.number
        before = (record := manager.records[job.seq]).holdings
        after = (*before[:number], tuple(holdings), *before[number + 1 :])
        manager.journal.put(manager.records, job.seq, record._replace(holdings=after))

    def _staying(self, job: Job, count: int, number: int) -> Holding:
        """A table's first entries. The others are released."""
        holdings = self._manager.records[job.seq].holdings[job.group.number]
        if number >= len(holdings):
            return Holding()
        job.group.pager(holdings).release(holdings[number], count)
        return leading(holdings[number], count)

    def _release(self) -> None:
        for job, targets in zip(self._jobs, self._targets, strict=True):
            self._put(job, [self._staying(job, target.staying, number) for number, target in enumerate(targets)])

    def _place(self) -> None:
        """Pages serve any layer, so one that is rewritten in them takes only from those before it, which move first."""
        for job, targets in zip(self._jobs, self._targets, strict=True):
            group = job.group
            holdings: list[Holding] = []
            pager, is_paged = group.blocks if len(targets) == 1 else group.pages, len(job.before) > 1
            for numbers in self._manager.memory.heads(group.number).values() if is_paged else [range(len(targets))]:
                tables = []
                for number, (held, staying, rounded) in zip(numbers, targets[numbers.start :], strict=False):
                    holding = self._staying(job, staying, number)._replace(dropped=job.new_length - held)
                    tables.append((holding, blocks_for(held, group.block_size), rounded))
                holdings += pager.extended(tables)
            self._put(job, holdings)


def _finish(manager: Manager, job: Job, layer: int, move: _Move) -> None:
    tables = manager.tables(layer, manager.records[job.seq].holdings[job.group.number], job.new_length)
    put_back(move.take_out(), tables, job.again)
