"""Handing out the numbers of a range, with no list of those that were never used."""

import numpy as np

from numkv.sequences.blocks.journal import Journal


class Region:
    """The numbers from `floor` up to `ceiling`. Those in use lie within a *span*, which grows when it has no holes."""

    def __init__(self, journal: Journal, ceiling: int = 0, *, grows_down: bool = False) -> None:
        self.floor, self.ceiling = 0, ceiling
        self._journal, self._grows_down = journal, grows_down
        self._span = 0, 0
        self._holes: list[int] = []

    @property
    def room(self) -> int:
        start, stop = self._span
        return self.ceiling - self.floor - (stop - start) + len(self._holes)

    def take(self, count: int) -> np.ndarray:
        """There must be room."""
        first = max(len(self._holes) - count, 0)
        if numbers := self._holes[first:][::-1]:
            self._journal.replace_tail(self._holes, first, [])
        if lacking := count - len(numbers):
            start, stop = self._span
            above = min(lacking, self.ceiling - stop)
            self._journal.assign(self, "_span", span := (start - (lacking - above), stop + above))
            numbers += range(stop, span[1])
            numbers += range(span[0], start)
        return np.array(numbers, np.int64)

    def give(self, numbers: list[int]) -> None:
        """The last of them is taken first."""
        self._journal.replace_tail(self._holes, len(self._holes), numbers)

    def move_to(self, floor: int, ceiling: int) -> None:
        """Numbers in use that fall outside are forgotten, so their users need others."""
        start, stop = max(self._span[0], floor), min(self._span[1], ceiling)
        if start >= stop:
            start = stop = ceiling if self._grows_down else floor
        holes = np.array(self._holes, np.int64)
        self._journal.assign(self, "_holes", holes[(holes >= start) & (holes < stop)].tolist())
        self._journal.assign(self, "_span", (start, stop))
        self._journal.assign(self, "floor", floor)
        self._journal.assign(self, "ceiling", ceiling)
