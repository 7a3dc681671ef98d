"""The blocks that an open step holds, and what its sequences' tables become when it commits."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from numkv.models.footprint import blocks_for
from numkv.sequences.blocks.groups import Group, Pager, leading
from numkv.sequences.blocks.record import Holding, Holdings
from numkv.sequences.blocks.size_class import NO_BLOCKS, SizeClass
from numkv.sequences.reserving.allocation import Allocation, Append, Growth
from numkv.sequences.storage import rows
from numkv.sequences.storage.memory import Caches, Memory


class Ripening(NamedTuple):
    """The rounded blocks that take the place of a table's `entries`; -1 for one that its window passes."""

    entries: range
    blocks: np.ndarray


def _spans(memory: Memory, group: Group, pager: Pager) -> list[Caches]:
    return memory.spans(group.number) if pager is group.blocks else [memory.pages[group.number]]


class Reservation:
    """Records change only when it commits. Until then `holdings` has the tables, with room for the new tokens.

    `taken` has its blocks in each size class, the states in the order of the appends. `unwanted` are those to release
    after the commit. `ripening` is by sequence, group and table, and `staged` has each sequence and group that stages.
    """

    __slots__ = "appends", "holdings", "is_abandoned", "pinned", "reworked", "ripening", "staged", "taken", "unwanted"

    def __init__(self, appends: list[Append], plan: Allocation, is_abandoned: Callable[[], bool]) -> None:
        self.appends, self.is_abandoned, self.pinned = appends, is_abandoned, plan.pinned
        self.holdings = {each.seq: each.record.holdings for each in appends}
        self.taken = [NO_BLOCKS] * len(plan.counts)
        self.unwanted: list[tuple[SizeClass, np.ndarray]] = []
        self.ripening: dict[tuple[Hashable, Group, int], Ripening] = {}
        self.reworked: dict[Hashable, int] = {}  # `Record.reworked`, where the step unrounds a block
        self.staged: set[tuple[Hashable, Group]] = set()

    def _replace(self, changed: Mapping[tuple[Hashable, Group, int], Holding]) -> None:
        tables: dict[tuple[Hashable, int], list[Holding]] = {}
        for (seq, group, table), holding in changed.items():
            if (seq, group.number) not in tables:
                tables[seq, group.number] = list(self.holdings[seq][group.number])
            tables[seq, group.number][table] = holding
        for (seq, number), own in tables.items():
            self.holdings[seq] = (*self.holdings[seq][:number], tuple(own), *self.holdings[seq][number + 1 :])

    def deal(self, growths: list[Growth], memory: Memory) -> None:
        """Hand the blocks that were taken to the tables."""
        dealt, changed = [0] * len(self.taken), {}
        outgrown: dict[tuple[Group, Pager, SizeClass], list[tuple[int, int]]] = {}

        def fresh(kind: SizeClass, count: int) -> np.ndarray:
            dealt[kind.number] += count
            return self.taken[kind.number][dealt[kind.number] - count : dealt[kind.number]]

        for growth in growths:
            seq, group, pager = self.appends[growth.number].seq, growth.group, growth.pager
            blocks, dropped, rounded = self.holdings[seq][group.number][growth.table]
            new = fresh(pager.exact, growth.exact)
            if growth.copies or growth.unrounds:
                kind = pager.rounded if growth.unrounds and pager.rounded else pager.exact
                outgrown.setdefault((group, pager, kind), []).append((blocks.item(-1), new.item(0)))
                blocks, new = np.append(blocks[:-1], new[0]), new[1:]
                rounded = range(rounded.start, rounded.stop - growth.unrounds)
            if growth.unrounds:
                self.reworked[seq] = self.appends[growth.number].record.length
            if growth.stored is not None:
                stored, new = new, np.full(growth.added, -1)
                new[growth.stored] = stored
                self.staged.add((seq, group))
            changed[seq, group, growth.table] = Holding(np.concatenate([blocks, new]), dropped, rounded)
            if growth.ripe and pager.rounded is not None:
                passed = np.full(len(growth.ripe) - growth.rounded, -1)
                targets = np.concatenate([passed, fresh(pager.rounded, growth.rounded)])
                self.ripening[seq, group, growth.table] = Ripening(growth.ripe, targets)
        self._replace(changed)
        for (group, pager, kind), pairs in outgrown.items():
            old, new = np.array(pairs).T
            self.unwanted.append((kind, old))
            if kind is pager.exact:
                memory.copy(kind.number, kind.places[old], kind.places[new])
                continue
            for span in _spans(memory, group, pager):
                rows.convert_blocks(span.rounded, span.exact, kind.places[old], pager.exact.places[new])  # type: ignore[arg-type]

    def accept(
        self, number: int, append: Append, path: np.ndarray, groups: list[Group], memory: Memory, recent: int
    ) -> None:
        """Make it as if the step had only this `path` of a tree, which `append` describes."""
        seq, size, changed = append.seq, groups[0].block_size, {}
        moving = np.flatnonzero(path != np.arange(len(path)))
        for group, holdings in zip(groups, self.holdings[seq], strict=True):
            pager, slots = group.pager(holdings), []
            for table, holding in enumerate(holdings):
                blocks, offsets = np.divmod(
                    append.record.length - holding.dropped + np.array([path[moving], moving]), size
                )
                slots.append(pager.exact.places[holding.blocks[blocks]] * size + offsets)
                count = blocks_for(append.length - holding.dropped, size)
                changed[seq, group, table] = leading(holding, count)
                self.unwanted.append((pager.exact, holding.blocks[count:]))
                if (planned := self.ripening.get((seq, group, table))) and pager.rounded is not None:
                    ripe = group.ripe(planned.entries.start, append.length - holding.dropped, recent)
                    self.ripening[seq, group, table] = Ripening(ripe, planned.blocks[: len(ripe)])
                    self.unwanted.append((pager.rounded, planned.blocks[len(ripe) :]))
            sources, targets = np.concatenate(slots, axis=1)
            for span in _spans(memory, group, pager) if len(moving) else ():
                moved = rows.gather(span.exact, rows.rows_at(span.exact, sources))
                rows.scatter(span.exact, rows.rows_at(span.exact, targets), moved)
        self._replace(changed)
        self.appends[number] = append

    def ripen(self, memory: Memory) -> None:
        """Round the blocks that have left the latest tokens, and put them in the tables. Staged ones are written."""
        records, changed = {each.seq: each.record for each in self.appends}, {}
        work: dict[tuple[Group, Pager, bool], list[tuple[int, int]]] = {}
        for (seq, group, table), (entries, targets) in self.ripening.items():
            holdings: Holdings = self.holdings[seq][group.number]
            pager, (blocks, dropped, rounded) = group.pager(holdings), holdings[table]
            blocks, sources = blocks.copy(), blocks[entries.start : entries.stop]
            for at in np.flatnonzero((sources >= 0) & (targets >= 0)).tolist():
                again = entries[at] * group.block_size + dropped < self.reworked.get(seq, records[seq].reworked)
                work.setdefault((group, pager, again), []).append((sources.item(at), targets.item(at)))
            self.unwanted.append((pager.exact, sources[sources >= 0]))
            blocks[entries.start : entries.stop] = targets
            changed[seq, group, table] = Holding(blocks, dropped, range(rounded.start, entries.stop))
        for (group, pager, again), pairs in work.items():
            sources, targets = np.array(pairs).T
            places = pager.exact.places[sources], pager.rounded.places[targets]  # type: ignore[union-attr]
            for span in _spans(memory, group, pager):
                rows.convert_blocks(span.exact, span.rounded, *places, again=again)  # type: ignore[arg-type]
        self._replace(changed)
