"""A step's tokens as a tree of drafts, of which one path is accepted."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_vector, refuse_first
from numkv.core.headroom import require


class Tree(NamedTuple):
    """`sees[i, j]` says whether token j is token i or one of its ancestors."""

    depths: np.ndarray
    sees: np.ndarray

    def path(self, last: int | None) -> np.ndarray:
        return np.zeros(0, np.int64) if last is None else np.flatnonzero(self.sees[last])

    @property
    def lead(self) -> int:
        """The most by which a token's index is ahead of its depth. A chain's is 0."""
        return int((np.arange(len(self.depths)) - self.depths).max())

    def visible(self, past: int, reach: int, width: int) -> np.ndarray:
        """`[tokens, width]`, with `past` committed tokens first. A token sees `reach` positions back."""
        positions = np.concatenate([np.arange(-past, 0), self.depths])
        visible = np.zeros((len(self.depths), width), bool)
        visible[:, :past], visible[:, past : len(positions)] = True, self.sees
        if reach < len(positions):
            visible[:, : len(positions)] &= positions >= self.depths[:, None] - reach
        return visible


def as_tree(name: str, given: Any, tokens: int) -> Tree:
    exact = as_vector(name, given, tokens, "token")
    if (wrong := (exact < -1) | (exact >= np.arange(tokens))).any():
        raise refuse_first(name, exact, wrong, "a parent must be an earlier index, or -1 for the sequence's end")
    require(f"a tree of {tokens} tokens", tokens**2)
    sees = np.eye(tokens, dtype=bool)
    for token, parent in enumerate(exact.tolist()):
        if parent >= 0:
            sees[token] |= sees[parent]
    return Tree(sees.sum(axis=1) - 1, sees)
