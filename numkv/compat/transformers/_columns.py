"""Transformers sees a batch as a rectangle of *columns*, padding included. Only the real tokens are stored."""

from typing import NamedTuple

import numpy as np


class Columns(NamedTuple):
    """So many columns, `width`, of which each row has `lengths` real ones. `real` says which, or is None for all.

    The first `fixed` columns lost tokens to compression. `in_prompt` says that more of the prompt is to come.
    """

    width: int = 0
    lengths: np.ndarray = np.zeros(0, np.int64)
    real: np.ndarray | None = None
    fixed: int = 0
    in_prompt: bool = True

    def last(self, count: int) -> np.ndarray:
        """`[B, count]`, False for padding."""
        return np.ones((len(self.lengths), count), bool) if self.real is None else self.real[:, self.width - count :]

    def is_unbroken(self, count: int) -> bool:
        """Whether no padding in the last `count` columns follows a token. Then a window of tokens is one of columns."""
        if self.real is None:
            return True
        tokens = np.minimum(self.lengths, count)
        return np.array_equal(self.last(count), np.arange(count)[::-1] < tokens[:, None])

    def extended(self, new: np.ndarray) -> "Columns":
        real = None if self.real is None and new.all() else np.hstack([self.last(self.width), new])
        return self._replace(width=self.width + new.shape[1], lengths=self.lengths + new.sum(axis=1), real=real)

    def cropped(self, count: int) -> "Columns":
        width, lengths = self.width - count, self.lengths - self.last(count).sum(axis=1)
        return self._replace(width=width, lengths=lengths, real=None if self.real is None else self.real[:, :width])

    def selected(self, rows: np.ndarray) -> "Columns":
        return self._replace(lengths=self.lengths[rows], real=None if self.real is None else self.real[rows])

    def after(self, row: int, tokens: int) -> int:
        """The columns that a row's first `tokens` take."""
        return tokens if self.real is None or not tokens else int(np.flatnonzero(self.real[row])[tokens - 1]) + 1

    def positions(self, row: int, stored: np.ndarray) -> np.ndarray:
        """A pickle of the first release counts only the tokens that it kept. Which those were is not known: -1."""
        if self.real is None or not (lost := self.real[row].sum() - self.lengths[row]):
            return stored
        return np.where(stored >= self.lengths[row] - self.real[row, self.fixed :].sum(), stored + lost, -1)
