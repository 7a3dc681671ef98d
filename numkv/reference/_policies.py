"""The reference's eviction policy, token by token in float64."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numkv.reference._storage import float64


@dataclass(frozen=True)
class SnapKV:
    """Keep the last `window` tokens, and those that their queries attend to most."""

    budget: int = 1024
    window: int = 32
    kernel_size: int = 7
    pooling: str = "max"

    def select(self, query: np.ndarray, key: np.ndarray, context: Any = None) -> np.ndarray:
        """Return ascending indices `[G, min(budget, L)]` for the last queries `[S, H, D]` and keys `[L, G, D]`."""
        length, num_kv_heads, _ = key.shape
        if length <= self.budget:
            return np.tile(np.arange(length), (num_kv_heads, 1))
        kept = []
        for scores in self._scores(query, key, context):
            ranked = sorted((-score, token) for token, score in enumerate(scores))
            best = sorted(token for _, token in ranked[: self.budget - self.window])
            kept.append([*best, *range(length - self.window, length)])
        return np.array(kept)

    def _scores(self, query: np.ndarray, key: np.ndarray, context: Any = None) -> np.ndarray:
        """Return the pooled scores `[G, L - window]` by which `select` ranks the tokens before the window."""
        length, num_kv_heads, _ = key.shape
        older, reach = length - self.window, self.kernel_size // 2
        options = {} if context is None else context.options
        votes = sum(_weights(query[-1 - age], key[: length - age], options)[:, :older] for age in range(self.window))
        grouped = np.reshape(votes, (num_kv_heads, -1, older))
        scores = np.zeros((num_kv_heads, older))
        for token in range(older):
            near = grouped[:, :, max(token - reach, 0) : token + reach + 1]
            average = near.sum(axis=(1, 2)) / (self.kernel_size * grouped.shape[1])
            scores[:, token] = near.max(axis=(1, 2)) if self.pooling == "max" else average
        return scores


def _weights(query: np.ndarray, key: np.ndarray, options: Any) -> np.ndarray:
    """Return the softmax weights `[H, L]` of the last key's query `[H, D]`."""
    (num_heads, head_dim), (length, num_kv_heads, _) = query.shape, key.shape
    given = {name: value for name, value in options.items() if value is not None}
    ages = np.arange(length)[::-1]
    logits = np.einsum("hd,lhd->hl", float64(query), float64(key).repeat(num_heads // num_kv_heads, axis=1))
    logits *= given.get("scale", head_dim**-0.5)
    if "softcap" in given:
        logits = given["softcap"] * np.tanh(logits / given["softcap"])
    logits -= np.outer(float64(given.get("alibi_slopes", np.zeros(num_heads))), ages)
    logits[:, ages >= (given.get("sliding_window") or length)] = -np.inf
    sinks = float64(given.get("sinks", np.full(num_heads, -np.inf)))
    return np.exp(logits - np.logaddexp(np.logaddexp.reduce(logits, axis=1), sinks)[:, None])
