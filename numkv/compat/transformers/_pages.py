"""Which blocks hold a padded batch's tokens. One value serves every layer, and is replaced rather than changed.

Transformers sees a rectangle of *columns*, padding included. Only the real tokens are stored, packed.
"""

from typing import NamedTuple, Self

import numpy as np

from numkv.core.errors import BoundsError

BLOCK_SIZE = 32


def _blocks(tokens: np.ndarray) -> np.ndarray:
    return -(-tokens // BLOCK_SIZE)


class Pages(NamedTuple):
    """`tables` is `[B, blocks]`, padded with -1. `real` is `[B, columns]`, False for padding. `held` is `[B]`.

    A block is free when no table has it. The first `fixed` columns lost tokens to compression.
    """

    tables: np.ndarray
    real: np.ndarray
    held: np.ndarray
    capacity: int = 0
    fixed: int = 0

    @classmethod
    def empty(cls, sequences: int = 0) -> Self:
        return cls(np.zeros((sequences, 0), np.int64), np.zeros((sequences, 0), bool), np.zeros(sequences, np.int64))

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def selected(self, rows: np.ndarray) -> "Pages":
        """Sequences that are repeated share their blocks."""
        return self._replace(tables=self.tables[rows], real=self.real[rows], held=self.held[rows])

    def cropped(self, count: int) -> "Pages":
        columns = self.columns - count
        if columns < self.fixed:
            why = "those before them were compressed" if self.fixed else "the cache has no more"
            reason = f"tokens_to_remove is {-count}, but only {self.columns - self.fixed} can be removed: {why}"
            raise BoundsError("tokens_to_remove", reason)
        held = self.held - self.real[:, columns:].sum(axis=1)
        tables = np.where(np.arange(self.tables.shape[1]) < _blocks(held)[:, None], self.tables, -1)
        return self._replace(tables=tables, real=self.real[:, :columns], held=held)

    def extended(self, real: np.ndarray) -> "Extension":
        """Make room for new columns `[B, S]`, in slots where no sequence holds a token."""
        counts = real.sum(axis=1)
        held = self.held + counts
        tables = np.full((len(held), _blocks(held).max(initial=0)), -1)
        tables[:, : self.tables.shape[1]] = self.tables[:, : tables.shape[1]]
        holders = np.bincount(tables[tables >= 0], minlength=self.capacity)

        writers = np.flatnonzero((counts > 0) & (self.held % BLOCK_SIZE > 0))
        entries = self.held[writers] // BLOCK_SIZE
        shared = holders[tables[writers, entries]] > 1
        copied = writers[shared], entries[shared]
        sources = tables[copied]
        tables[copied] = -1

        wanted = (tables < 0) & (np.arange(tables.shape[1]) < _blocks(held)[:, None])
        free, capacity = np.flatnonzero(holders == 0), self.capacity
        if (short := int(wanted.sum()) - len(free)) > 0:
            capacity += short + max((capacity + short) // 8, len(held))
            free = np.concatenate([free, np.arange(self.capacity, capacity)])
        tables[wanted] = free[: wanted.sum()]
        after = Pages(tables, np.hstack([self.real, real]), held, capacity, self.fixed)
        return Extension(after, sources, tables[copied])


class Extension(NamedTuple):
    """`pages` with room for new tokens. Before they are written, the shared blocks `sources` go to `copies`."""

    pages: Pages
    sources: np.ndarray
    copies: np.ndarray
