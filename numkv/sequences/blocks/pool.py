"""Block numbers and their reference counts. It holds no arrays, and nothing here grows with the size of the pool."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from numkv.core.errors import OutOfBlocksError
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.prefixes import PrefixIndex


class BlockPool:
    """A block is *held* by sequences or a step, *cached* if only the prefix index knows it, or else *empty*."""

    def __init__(self, size: int, journal: Journal) -> None:
        self.size = size
        self.index = PrefixIndex(journal)
        self.holders: dict[int, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.shared = 0
        self.evictions = 0
        self._journal = journal
        self._emptied: list[int] = []
        self._first_unused = 0  # the blocks from here on are empty too, and need no list

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def make_room(self, count: int) -> None:
        """Evict cached blocks until `count` are empty."""
        if count > self.available:
            raise OutOfBlocksError(count, self.available)
        if (lacking := count - (self.available - len(self.cached))) <= 0:
            return
        evicted = list(itertools.islice(self.cached, lacking))
        self._journal.note(self._restore_oldest, evicted)
        self._journal.assign(self, "evictions", self.evictions + lacking)
        for block in evicted:
            del self.cached[block]
            self.index.forget(block)
        self._put_empty(evicted)

    def _restore_oldest(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self.cached[block] = None
            self.cached.move_to_end(block, last=False)

    def _put_empty(self, blocks: list[int]) -> None:
        self._journal.replace_tail(self._emptied, len(self._emptied), blocks)

    def take(self, count: int) -> list[int]:
        if not count:
            return []
        self.make_room(count)
        start = max(len(self._emptied) - count, 0)
        blocks = self._emptied[start:][::-1]
        blocks += range(self._first_unused, unused := self._first_unused + count - len(blocks))
        self._journal.replace_tail(self._emptied, start, [])
        self._journal.assign(self, "_first_unused", unused)
        for block in blocks:
            self._journal.put(self.holders, block, 1)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held or cached."""
        shared = self.shared
        for block in blocks:
            holders = self.holders.get(block, 0)
            if not holders:
                self._journal.remove(self.cached, block)
            shared += holders == 1
            self._journal.put(self.holders, block, holders + 1)
        self._journal.assign(self, "shared", shared)

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, so that a prefix is evicted from its end and what remains can still be found."""
        shared, emptied = self.shared, []
        for block in reversed(blocks):
            if (holders := self.holders[block]) > 1:
                shared -= holders == 2
                self._journal.put(self.holders, block, holders - 1)
                continue
            self._journal.remove(self.holders, block)
            if block in self.index and len(self.index.equals_of(block)) > 1:
                self.index.forget(block)
            if block in self.index:
                self._journal.put(self.cached, block, None)
            else:
                emptied.append(block)
        self._journal.assign(self, "shared", shared)
        self._put_empty(emptied)

    def publish(self, key: bytes, block: int) -> None:
        """Let a held block be found. Like `release`, it leaves no cached block that has an equal."""
        self.index.insert(key, block)
        if (earlier := self.index.equals_of(block)[0]) in self.cached:
            self._journal.remove(self.cached, earlier)
            self.index.forget(earlier)
            self._put_empty([earlier])
