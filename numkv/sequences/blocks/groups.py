"""What a group of attention layers needs of a sequence's blocks, and which of them it can give back."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from numkv.models.footprint import Kind, Layout, blocks_for
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.record import Holding, Holdings
from numkv.sequences.blocks.size_class import SizeClass


class Pager(NamedTuple):
    """The size classes from which a table's entries come: blocks, or pages."""

    exact: SizeClass
    rounded: SizeClass | None

    def split(self, holding: Holding, start: int = 0, stop: int | None = None) -> list[tuple[SizeClass, np.ndarray]]:
        """Some of a table's entries, in runs of one size class."""
        blocks, _, rounded = holding
        if self.rounded is None or not rounded:
            return [(self.exact, blocks[start:stop])]
        stop = len(blocks) if stop is None else stop
        runs = (
            (self.exact, 0, rounded.start),
            (self.rounded, rounded.start, rounded.stop),
            (self.exact, rounded.stop, stop),
        )
        return [(kind, blocks[max(first, start) : min(last, stop)]) for kind, first, last in runs]

    def places(self, holding: Holding) -> np.ndarray:
        if not holding.rounded:
            return self.exact.places[holding.blocks]
        return np.concatenate([kind.places[blocks] for kind, blocks in self.split(holding)])

    def hold(self, holding: Holding) -> None:
        for kind, blocks in self.split(holding):
            kind.hold(blocks)

    def release(self, holding: Holding, start: int = 0, stop: int | None = None) -> None:
        """From the end. An entry is -1 if a step staged its tokens, and no block was ever taken for them."""
        for kind, blocks in reversed(self.split(holding, start, stop)):
            if len(blocks):
                kind.release(blocks[blocks >= 0])

    def counts(self, blocks: int, rounded: range, first: int = 0) -> list[tuple[SizeClass, int]]:
        """What a table of so many blocks takes from its `first` entry on."""
        count = len(range(max(rounded.start, first), rounded.stop))
        return [(self.exact, blocks - first - count), *([(self.rounded, count)] if self.rounded else [])]

    def extended(self, tables: Sequence[tuple[Holding, int, range]]) -> Holdings:
        """Each with new entries, up to so many, of which these are rounded. The pool must have made room."""
        counts = [
            [count for _, count in self.counts(blocks, rounded, len(own.blocks))] for own, blocks, rounded in tables
        ]
        fresh = [
            np.split(kind.take(sum(own)), list(itertools.accumulate(own))[:-1])
            for kind, own in zip(filter(None, self), zip(*counts, strict=True), strict=True)
        ]
        extended = []
        for (holding, _, rounded), exact, *others in zip(tables, *fresh, strict=True):
            before = max(rounded.start - len(holding.blocks), 0)
            entries = np.concatenate([holding.blocks, exact[:before], *others, exact[before:]])
            extended.append(Holding(entries, holding.dropped, rounded))
        return tuple(extended)


def leading(holding: Holding, count: int) -> Holding:
    """A table's first entries."""
    blocks, dropped, rounded = holding
    return Holding(blocks[:count], dropped, range(rounded.start, max(min(rounded.stop, count), rounded.start)))


class Group:
    """Layers with one window and one kind of head, which share each sequence's block table."""

    def __init__(self, number: int, layout: Layout, pool: BlockPool) -> None:
        def pager(is_page: bool) -> Pager:
            classes = dict(zip(layout.kinds, pool.classes, strict=False))
            return Pager(classes[Kind(number, is_page)], classes.get(Kind(number, is_page, is_rounded=True)))

        self.number, self.block_size = number, layout.block_size
        self.window, self.layers = layout.groups[number].window, tuple(layout.groups[number].heads)
        self.blocks = pager(is_page=False)
        self.pages = pager(is_page=True) if Kind(number, is_page=True) in layout.kinds else self.blocks
        self.is_rounded = self.blocks.rounded is not None

    def pager(self, holdings: Holdings) -> Pager:
        return self.blocks if len(holdings) == 1 else self.pages

    def hold(self, holdings: Holdings) -> None:
        for holding in holdings:
            self.pager(holdings).hold(holding)

    def release(self, holdings: Holdings) -> None:
        for holding in holdings:
            self.pager(holdings).release(holding)

    def first_needed(self, length: int) -> int:
        """The first position that the token after `length` others attends to."""
        return 0 if self.window is None else max(length - self.window + 1, 0)

    def shortest(self, holdings: Holdings) -> int:
        """The least length whose window is still held."""
        dropped = holdings[0].dropped
        return dropped + self.window - 1 if self.window is not None and dropped else 0

    def first_rounded(self, dropped: int) -> int:
        """The first entry of a new table that may be rounded. The block of a sequence's first tokens is not."""
        return int(self.window is None or not dropped)

    def ripe(self, first: int, held: int, recent: int) -> range:
        """The entries from `first` on that may be rounded, in a table of so many tokens."""
        return range(first, max((held - recent) // self.block_size, first) if self.is_rounded else first)

    def passed(self, holding: Holding, length: int) -> int:
        """How many leading blocks no token from position `length` on attends to.

        One that is still to be rounded does not count, since it is not yet served as a prefix.
        """
        passed = max(self.first_needed(length) - holding.dropped, 0) // self.block_size
        return min(passed, holding.rounded.stop) if self.is_rounded else passed

    def cut(self, holdings: Holdings, length: int) -> Holdings:
        """Release the blocks that hold only tokens from position `length` on."""
        counts = [blocks_for(length - each.dropped, self.block_size) for each in holdings]
        for holding, count in zip(holdings, counts, strict=True):
            self.pager(holdings).release(holding, count)
        # After a `drop`, a window's first block may be a rounded one. A fresh start must not inherit that.
        return tuple(map(leading, holdings, counts)) if length else (Holding(),)

    def slide(self, holdings: Holdings, length: int) -> Holdings:
        """Release the blocks that no token from position `length` on attends to."""
        if self.window is None or not (passed := self.passed(holding := holdings[0], length)):
            return holdings
        self.blocks.release(holding, 0, passed)
        rounded = range(0, max(holding.rounded.stop - passed, 0))
        return (Holding(holding.blocks[passed:].copy(), holding.dropped + passed * self.block_size, rounded),)

    # ---- Prefixes

    def serving(self, block: int) -> SizeClass:
        """The class in which a prompt's block of this number is found."""
        return (block and self.blocks.rounded) or self.blocks.exact

    def holdings_of_hit(self, found: Sequence[int | None]) -> Holdings:
        """From a block for each of a prompt's leading ones. Those that the window has passed may be missing."""
        first = self.first_needed(len(found) * self.block_size) // self.block_size
        rounded = self.ripe(self.first_rounded(first), (len(found) - first) * self.block_size, 0)
        return (Holding(np.array(found[first:], np.int64), first * self.block_size, rounded),)

    def unpublished(self, holding: Holding, offered: int) -> Iterable[tuple[int, int]]:
        """The number and the entry of each of a sequence's first `offered` blocks that has become fit to serve."""
        gone, misaligned = divmod(holding.dropped, self.block_size)
        stop = min(offered - gone, holding.rounded.stop if self.is_rounded else offered)
        if misaligned or stop <= 0:  # as it may be after loading a file with another block size
            return ()
        start = stop
        while start and holding.blocks.item(start - 1) not in self.serving(gone + start - 1).index.keys:
            start -= 1
        return enumerate(holding.blocks[start:stop].tolist(), gone + start)
