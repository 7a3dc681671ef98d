"""One budget for blocks of several sizes. It counts in *grains*, of which every size is a multiple.

Each size class has a region of the memory, where its blocks lie side by side. When a class outgrows its region, the
memory is divided again, and the blocks that are in the way move. So no class has a fixed share, and whatever is free
can be used, however it was scattered.
"""

import heapq
import itertools
from collections.abc import Callable, Container, Sequence

import numpy as np

from numkv.core.errors import OutOfBlocksError
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.size_class import SizeClass

Copy = Callable[[int, np.ndarray, np.ndarray], None]  # of a class's blocks, from some places to others


class BlockPool:
    """`order` lists the classes as they lie in `capacity + slack` grains of memory.

    A class's place p starts at grain `p * size`. The last class's places are shifted to end with the memory. The `rare`
    classes get no room until they are used. Users count in units of `unit` grains.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        order: Sequence[int],
        capacity: int,
        slack: int,
        journal: Journal,
        copy: Copy,
        *,
        rare: Container[int] = (),
        unit: int = 1,
    ) -> None:
        self.capacity, self._extent, self.unit = capacity, capacity + slack, unit
        self.promised = 0  # grains that the open step may need when it commits
        self.moves = 0  # tables of places are stale once this has changed
        self.journal, self._order, self._copy, self._rare = journal, order, copy, rare
        clock, last = [0], order[-1] if len(order) > 1 else None
        self.classes = [SizeClass(n, size, journal, clock, at_end=n == last) for n, size in enumerate(sizes)]
        journal.run(lambda: self._divide([0] * len(sizes)))

    @property
    def used(self) -> int:
        return sum([each.held * each.size for each in self.classes]) + self.promised

    @property
    def free_units(self) -> int:
        return (self.capacity - self.used) // self.unit

    def grains(self, counts: Sequence[int]) -> int:
        """Of so many blocks in each class."""
        return sum([count * each.size for count, each in zip(counts, self.classes, strict=True)])

    def units(self, grains: int) -> int:
        return -(-grains // self.unit)

    def _least(self, fixed: int | None) -> list[int]:
        least = [0] * len(self.classes)
        if fixed is not None:
            least[self._order[-1]] = self.classes[self._order[-1]].region.ceiling - fixed
        return least

    def lacking(self, counts: Sequence[int], fixed: int | None = None) -> int:
        """The grains that are missing for so many more blocks, or fewer; negative if some are left."""
        held = [each.held + count for each, count in zip(self.classes, counts, strict=True)]
        return self._demand(held, self._least(fixed)) - self.capacity

    def require(self, counts: Sequence[int], fixed: int | None = None) -> None:
        if (lacking := self.lacking(counts, fixed)) > 0:
            raise OutOfBlocksError(self.units(needed := self.grains(counts)), (needed - lacking) // self.unit)

    def make_room(self, counts: Sequence[int], hoped: Sequence[int] | None = None, fixed: int | None = None) -> None:
        """Let each class take so many blocks, and write them with no undo; or as many as `hoped`, if that evicts none.

        What is evicted or moved stays so, and nothing may come before in the running change. The last class's
        blocks stay where they are from the place `fixed` on.
        """
        wanted = [each.occupied + count for each, count in zip(self.classes, counts, strict=True)]
        least = self._least(fixed)
        if self._demand(wanted, least) > self.capacity:
            self.require(counts, fixed)
            self._evict(wanted, least)
            self.journal.settle()
        elif hoped is not None:
            more = [each.occupied + count for each, count in zip(self.classes, hoped, strict=True)]
            counts = hoped if self._demand(more, least) <= self.capacity else counts
        for each, count in zip(self.classes, counts, strict=True):
            if each.region.room < count:
                self._divide([max(o.occupied + n, at) for o, n, at in zip(self.classes, counts, least, strict=True)])

    def _demand(self, wanted: list[int], least: list[int]) -> int:
        return self.grains(list(map(max, wanted, least))) + self.promised

    def _evict(self, wanted: list[int], least: list[int]) -> None:
        """Evict what was used least recently, in any class, until the `wanted` blocks fit."""
        excess, evicted = self._demand(wanted, least) - self.capacity, [0] * len(wanted)
        ages = (zip(each.ages(), itertools.repeat(number)) for number, each in enumerate(self.classes))
        for _, number in heapq.merge(*ages):
            if wanted[number] - evicted[number] > least[number]:
                evicted[number] += 1
                if (excess := excess - self.classes[number].size) <= 0:
                    break
        for each, count in zip(self.classes, evicted, strict=True):
            each.evict(count)

    def start_of(self, number: int) -> int:
        """The grain at which a class's place 0 starts."""
        return self._extent % self.classes[number].size if number == self._order[-1] else 0

    def _divide(self, demands: list[int]) -> None:
        """Give each class a region for so many blocks, and an equal share of what is left."""
        sharing = [number for number, demand in enumerate(demands) if demand or number not in self._rare]
        share, end, regions = (self.capacity - self.grains(demands)) // len(sharing), 0, {}
        for number in self._order:
            size = self.classes[number].size
            floor = -((self.start_of(number) - end) // size)
            ceiling = floor + demands[number] + (share // size if number in sharing else 0)
            ceiling = self._extent // size if number == self._order[-1] else ceiling
            regions[number], end = (floor, ceiling), ceiling * size
        # Regions keep their order, so some class can always go where no other still is.
        while regions:
            number = next(each for each in regions if not any(self._meets(each, regions[each], o) for o in regions))
            self._move(number, *regions.pop(number))

    def _meets(self, number: int, places: tuple[int, int], other: int) -> bool:
        """Whether these places of one class reach into the present region of another, or pass it."""
        region = self.classes[other].region
        if other == number or not region.ceiling:
            return False
        low, high = (self.start_of(number) + place * self.classes[number].size for place in places)
        start, stop = (self.start_of(other) + p * self.classes[other].size for p in (region.floor, region.ceiling))
        return high > start if self._order.index(other) > self._order.index(number) else low < stop

    def _move(self, number: int, floor: int, ceiling: int) -> None:
        old, new = self.classes[number].move_to(floor, ceiling)
        if len(old):
            self._copy(number, old, new)
            if (watcher := self.classes[number].watcher) is not None:
                watcher.moved(self.classes[number])
            self.journal.assign(self, "moves", self.moves + 1)
        self.journal.settle()
