"""Every layer's storage, and moving its rows bit for bit: the kernel of compaction, saving and loading."""

from collections.abc import Sequence

import numpy as np

from numkv.core.operands import Array, Indices
from numkv.ops.blocks import _stored_arrays
from numkv.paged.cache import PagedCache
from numkv.sequences.blocks.journal import Journal

LAYOUT = "HND"  # in which the rows of all heads, and their scales, are evenly spaced


def _as_single_rows(array: Array) -> Array:
    """Each (block, head, token) row as a block of its own, so that the back ends' block copy can move it."""
    blocks, block_size, heads, channels = array.shape
    return array.transpose(0, 2, 1, 3).reshape(blocks * heads * block_size, 1, 1, channels)


def _first(count: int) -> Indices:
    return Indices(np.arange(count, dtype=np.int64))


class Layers:
    """A layer's *parts* are the arrays that it stores: keys, values, and the scales of each."""

    def __init__(self, caches: list[PagedCache]) -> None:
        self.caches = caches
        self.backend = caches[0]._backend
        self._block_size, self._heads = caches[0].block_size, caches[0].num_kv_heads
        self._parts = [_stored_arrays(cache) for cache in caches]
        self._rows = [[_as_single_rows(part) for part in parts] for parts in self._parts]
        self.row_types: list[tuple[int, np.dtype]] = [(part.shape[-1], part.dtype) for part in self._parts[0]]

    def slots(self, blocks: Sequence[int], count: int) -> np.ndarray:
        """Of the first `count` tokens in `blocks`."""
        starts = np.array(blocks, np.int64)[:, None] * self._block_size
        return (starts + np.arange(self._block_size)).ravel()[:count]

    def rows(self, slots: np.ndarray) -> Indices:
        """`slots` is `[tokens, G]`, or `[tokens, 1]` if all heads have the same."""
        blocks, offsets = np.divmod(slots, self._block_size)
        return Indices(((blocks * self._heads + np.arange(self._heads)) * self._block_size + offsets).ravel())

    def gather(self, layer: int, rows: Indices) -> list[Array]:
        """For each part, a copy `[rows, 1, 1, channels]`."""
        count, parts = len(rows.values), self._rows[layer]
        copies = [self.backend.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        if count:
            self.backend.copy_blocks(parts, copies, rows, _first(count))
        return copies

    def scatter(self, layer: int, rows: Indices, copies: list[Array]) -> None:
        if count := len(rows.values):
            self.backend.copy_blocks(copies, self._rows[layer], _first(count), rows)

    def copy_blocks(self, src: list[int], dst: list[int]) -> None:
        read, written = Indices(np.array(src, np.int64)), Indices(np.array(dst, np.int64))
        for parts in self._parts:
            self.backend.copy_blocks(parts, parts, read, written)

    def compact(self, sources: np.ndarray, targets: list[int], journal: Journal) -> None:
        """Move the rows at slots `sources` `[layers, G, n]` to the blocks `targets`, which may hold some of them.

        Rows are gathered into scratch blocks, since whole blocks move faster. What the targets held is saved first:
        a rollback may hand them back to a sequence or a cached prefix.
        """
        count, size, heads, copy = len(targets), self._block_size, self._heads, self.backend.copy_blocks
        scratch, written = _first(count), Indices(np.array(targets, np.int64))
        filled = np.pad(sources, ((0, 0), (0, 0), (0, count * size - sources.shape[2])), "edge")

        def as_blocks(rows: Array) -> Array:
            return rows.reshape(count, heads, size, -1).transpose(0, 2, 1, 3)

        for layer, (parts, slots) in enumerate(zip(self._parts, filled, strict=True)):
            rows = self.rows(slots.T).values.reshape(count, size, heads).transpose(0, 2, 1).ravel()
            kept = self.gather(layer, Indices(rows))
            saved = [as_blocks(self.backend.empty(part.shape, part.dtype)) for part in kept]
            copy(parts, saved, written, scratch)
            journal.note(copy, saved, parts, scratch, written)
            copy([as_blocks(part) for part in kept], parts, scratch, written)
