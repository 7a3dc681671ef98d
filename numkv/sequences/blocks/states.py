"""Which states of the recurrent layers are held, and which are kept as prefixes.

A state is never changed: a step writes the next one into a new block. So forks share one, and a failed step has
nothing to undo.
"""

from typing import NoReturn

import numpy as np

from numkv.core.errors import BoundsError
from numkv.sequences.blocks.record import Record, Recurrence
from numkv.sequences.blocks.size_class import SizeClass


class States:
    def __init__(self, blocks: SizeClass, block_size: int) -> None:
        self.blocks, self._block_size = blocks, block_size

    def publish(self, recurrence: Recurrence, key: bytes, in_prompt: bool) -> Recurrence:
        """Keep the current state as a prefix. One reached while generating takes the place of the last such one."""
        index = self.blocks.index
        is_new = index.find(key) is None
        self.blocks.publish(key, recurrence.current)  # type: ignore[arg-type]
        index.set_provisional(key, is_new and not in_prompt)
        if in_prompt:
            return recurrence
        if recurrence.provisional != key and (replaced := index.find_provisional(recurrence.provisional)) is not None:
            if self.blocks.watcher is not None:
                self.blocks.watcher.superseded(self.blocks, index.keys[replaced])
            self.blocks.unpublish(replaced)
        return recurrence._replace(provisional=key)

    def share(self, recurrence: Recurrence) -> None:
        """Hold them for one more sequence, which may want the provisional one after the first has moved on."""
        self.blocks.hold(recurrence.blocks)
        if recurrence.provisional is not None:
            self.blocks.index.set_provisional(recurrence.provisional, False)

    def _kept(self, record: Record, length: int) -> int | None:
        """The state at this length of the sequence, if the prefix index has it."""
        blocks, rest = divmod(length, self._block_size)
        if rest or not 0 < blocks <= record.offered:
            return None
        return self.blocks.index.find(record.key_of(blocks - 1, self._block_size))

    def has(self, record: Record, length: int) -> bool:
        return length in (0, record.length, record.recurrence.previous_length) or self._kept(record, length) is not None

    def refuse(self, record: Record, length: int, least: int) -> NoReturn:
        """The attention layers allow any length from `least` on."""
        lengths = {record.length, record.recurrence.previous_length or 0, *range(0, record.length, self._block_size)}
        by_distance = sorted(lengths, key=lambda each: (abs(each - length), each))
        nearest = next(each for each in by_distance if each >= least and self.has(record, each))
        cause = "the keys that it needs are gone" if length < least else "its state is not kept"
        raise BoundsError("length", f"length is {length}, but {cause}: the nearest that works is {nearest}")

    def rewind(self, record: Record, length: int) -> Recurrence:
        """Go back to a shorter length that it `has`."""
        recurrence = record.recurrence
        state = recurrence.previous if length == recurrence.previous_length else self._kept(record, length)
        if state is not None:
            self.blocks.hold(np.array([state]))
        self.blocks.release(recurrence.blocks)
        return Recurrence(state, provisional=recurrence.provisional)
