"""What a group of attention layers needs of a sequence's blocks, and which of them it can give back."""

from collections.abc import Sequence

import numpy as np

from numkv.models import footprint
from numkv.sequences.blocks.size_class import SizeClass
from numkv.sequences.record import Holding


class Group:
    """Layers with one window and one kind of head, which share each sequence's block table."""

    def __init__(self, number: int, described: footprint.Group, blocks: SizeClass, block_size: int) -> None:
        self.number, self.blocks, self.block_size = number, blocks, block_size
        self.window, self.layers = described.window, tuple(described.starts)

    def first_needed(self, length: int) -> int:
        """The first position that the token after `length` others attends to."""
        return 0 if self.window is None else max(length - self.window + 1, 0)

    def shortest(self, holding: Holding) -> int:
        """The least length whose window is still held."""
        return holding.dropped + self.window - 1 if self.window is not None and holding.dropped else 0

    def passed(self, holding: Holding, length: int) -> int:
        """How many leading blocks no token from position `length` on attends to."""
        return max(self.first_needed(length) - holding.dropped, 0) // self.block_size

    def slots(self, blocks: np.ndarray, count: int) -> np.ndarray:
        """Where the first `count` tokens in `blocks` are now."""
        starts = self.blocks.places[blocks][:, None] * self.block_size
        return (starts + np.arange(self.block_size)).ravel()[:count]

    def cut(self, holding: Holding, length: int) -> Holding:
        """Release the blocks that hold only tokens from position `length` on."""
        count = footprint.blocks_for(length - holding.dropped, self.block_size)
        self.blocks.release(holding.blocks[count:])
        return Holding(holding.blocks[:count], holding.dropped)

    def slide(self, holding: Holding, length: int) -> Holding:
        """Release the blocks that no token from position `length` on attends to."""
        if not (passed := self.passed(holding, length)):
            return holding
        self.blocks.release(holding.blocks[:passed])
        return Holding(holding.blocks[passed:].copy(), holding.dropped + passed * self.block_size)

    def publish(self, holding: Holding, first: int, keys: Sequence[bytes]) -> None:
        """Offer the sequence's blocks from its `first` on, which are full and will not change, under these keys."""
        gone, misaligned = divmod(holding.dropped, self.block_size)
        if not misaligned:  # as it may be after loading a file with another block size
            blocks = holding.blocks[max(first - gone, 0) : max(first - gone + len(keys), 0)].tolist()
            for key, block in zip(keys[max(gone - first, 0) :], blocks, strict=True):
                self.blocks.publish(key, block)
