"""The blocks of one size, and their reference counts. Nothing here grows with the part of the pool that is unused."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from numkv.checks.scalars import INT64_MAX
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.prefixes import PrefixIndex
from numkv.sequences.blocks.region import Region

NO_BLOCKS = np.zeros(0, np.int64)


class Watcher(Protocol):
    """It reads published blocks from another thread, so it is told before their memory can be used again."""

    def leaving(self, kind: "SizeClass", blocks: Iterable[int]) -> None: ...

    def moved(self, kind: "SizeClass") -> None: ...

    def superseded(self, kind: "SizeClass", key: bytes) -> None: ...


class SizeClass:
    """Blocks of `size` grains. One is *held* by sequences or a step, or *cached* if only the prefix index knows it.

    A block keeps its number for life. Its *place* in memory, which is one of its class's `region`, may change.
    """

    def __init__(self, number: int, size: int, journal: Journal, clock: list[int], *, at_end: bool = False) -> None:
        self.number, self.size = number, size
        self.region = Region(journal, grows_down=at_end)
        self.index = PrefixIndex(journal)
        self.holders = np.zeros(0, np.int64)  # by block
        self.places = np.zeros(0, np.int64)  # by block; -1 for a number that is not in use
        self.cached: OrderedDict[int, int] = OrderedDict()  # when each was released, the earliest first
        self.held = self.shared = self.evicted = 0
        self.watcher: Watcher | None = None
        self._journal, self._clock = journal, clock
        self._numbers = Region(journal, INT64_MAX)

    @property
    def occupied(self) -> int:
        return self.held + len(self.cached)

    def take(self, count: int) -> np.ndarray:
        """New blocks, with one holder. Where the region lacks room, cached blocks make it."""
        if not count:
            return NO_BLOCKS
        if (lacking := count - self.region.room) > 0:
            self.evict(lacking)
        blocks, journal = self._numbers.take(count), self._journal
        if (missing := blocks.item(-1) + 1 - len(self.places)) > 0:  # new numbers come last
            more = max(missing, len(self.places), 64)
            journal.assign(self, "holders", np.append(self.holders, np.zeros(more, np.int64)))
            journal.assign(self, "places", np.append(self.places, np.full(more, -1)))
        journal.write(self.holders, blocks, 1)
        journal.write(self.places, blocks, self.region.take(count))
        journal.assign(self, "held", self.held + count)
        return blocks

    def hold(self, blocks: np.ndarray) -> None:
        """Add a holder to distinct blocks that are held or cached."""
        if not len(blocks):
            return
        before, journal = self.holders[blocks], self._journal
        journal.write(self.holders, blocks, before + 1)
        journal.assign(self, "shared", self.shared + int(np.count_nonzero(before == 1)))
        if revived := blocks[before == 0].tolist():
            journal.remove_all(self.cached, revived)
            journal.assign(self, "held", self.held + len(revived))

    def release(self, blocks: np.ndarray) -> None:
        """The last goes first, so that a prefix is evicted from its end and what remains can still be found."""
        if not len(blocks):
            return
        before, journal = self.holders[blocks], self._journal
        journal.note(self.holders.__setitem__, blocks, before)
        np.subtract.at(self.holders, blocks, 1)  # a block may be named once for each of its holders
        after = self.holders[blocks]
        if self.shared:
            journal.assign(self, "shared", self.shared - len(set(blocks[(before > 1) & (after < 2)].tolist())))
        if not (freed := list(dict.fromkeys(blocks[after == 0][::-1].tolist()))):
            return
        journal.assign(self, "held", self.held - len(freed))
        for block in self.index.with_equals(freed):
            self.forget(block)
        if found := list(filter(self.index.keys.__contains__, freed)):
            journal.add_all(self.cached, dict(zip(found, itertools.count(self._clock[0]))))
            self._clock[0] += len(found)
        self._empty(list(itertools.filterfalse(self.index.keys.__contains__, freed)))

    def _empty(self, blocks: list[int]) -> None:
        if blocks:
            numbers = np.array(blocks, np.int64)
            self._numbers.give(blocks)
            self.region.give(self.places[numbers].tolist())
            self._journal.write(self.places, numbers, -1)

    def publish(self, key: bytes, block: int) -> None:
        """Let a held block be found. Like `release`, it leaves no cached block that has an equal."""
        earlier = self.index.find(key)
        self.index.insert(key, block)
        if earlier in self.cached:
            self.unpublish(earlier)  # type: ignore[arg-type]

    def forget(self, block: int) -> None:
        """Let a published block be overwritten."""
        if self.watcher is not None:
            self.watcher.leaving(self, (block,))
        self.index.forget(block)

    def unpublish(self, block: int) -> None:
        self.forget(block)
        if block in self.cached:
            self._journal.remove(self.cached, block)
            self._empty([block])

    def refresh(self, blocks: np.ndarray) -> None:
        """Make those of them that are cached the last to be evicted."""
        self.hold(cached := blocks[self.holders[blocks] == 0])
        self.release(cached)

    def clear(self) -> None:
        """Forget the cached blocks. That does not count as eviction."""
        evicted = self.evicted
        self.evict(len(self.cached))
        self._journal.assign(self, "evicted", evicted)

    def ages(self) -> Iterator[int]:
        """When each cached block was released, in the order of eviction."""
        return iter(self.cached.values())

    def evict(self, count: int) -> None:
        """The cached blocks that were used least recently."""
        if not count:
            return
        evicted = dict(itertools.islice(self.cached.items(), count))
        if self.watcher is not None:
            self.watcher.leaving(self, evicted)
        self._journal.note(self._restore_oldest, evicted)
        self._journal.assign(self, "evicted", self.evicted + count)
        for block in evicted:
            del self.cached[block]
            self.index.forget(block)
        self._empty(list(evicted))

    def _restore_oldest(self, blocks: dict[int, int]) -> None:
        for block, age in reversed(blocks.items()):
            self.cached[block] = age
            self.cached.move_to_end(block, last=False)

    def move_to(self, floor: int, ceiling: int) -> tuple[np.ndarray, np.ndarray]:
        """Take another region. Returns the old and the new places of the blocks whose contents must follow."""
        leaving = NO_BLOCKS
        if self.occupied and (floor > self.region.floor or ceiling < self.region.ceiling):
            leaving = np.flatnonzero((self.places >= ceiling) | ((self.places >= 0) & (self.places < floor)))
        self.region.move_to(floor, ceiling)
        old, new = self.places[leaving], self.region.take(len(leaving))
        self._journal.write(self.places, leaving, new)
        return old, new
