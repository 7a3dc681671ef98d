"""Scorers for `Eviction` that need no queries."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from numkv.checks.arrays import check_axes, check_heads_and_channels
from numkv.checks.scalars import as_size
from numkv.core.formats import TOKEN_FORMATS, format_of
from numkv.core.operands import Array
from numkv.interop.views import as_array, on_host
from numkv.ops.write import convert


def as_key(given: Any) -> Array:
    key = as_array("key", given)
    check_axes("key", key, "[tokens, kv_heads, head_dim]", 3)
    format_of("key", key.dtype, TOKEN_FORMATS)
    check_heads_and_channels("key", key)
    return key


def _inverse(lengths: np.ndarray) -> np.ndarray:
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)


@dataclass(frozen=True)
class KeyDiff:
    """Prefers keys that are unlike the others: a key's score is minus its cosine with the mean of its head's
    normalised keys. A key that is not finite has no part in the mean, and scores lowest.
    """

    window: ClassVar[int] = 0

    def score(self, query: Any, key: Any, context: Any = None) -> np.ndarray:
        """`[G, L]` for `key` `[L, G, D]`."""
        keys = on_host(convert(as_key(key))).transpose(1, 0, 2)
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.einsum("gld,gld->gl", keys, keys))
        spoilt = ~np.isfinite(lengths)
        keys[spoilt] = lengths[spoilt] = 0
        weights = _inverse(lengths)
        mean = np.einsum("gl,gld->gd", weights, keys)
        cosines = np.einsum("gld,gd->gl", keys, mean * _inverse(np.linalg.norm(mean, axis=1, keepdims=True))) * weights
        return np.where(spoilt, -np.inf, -cosines)


@dataclass(frozen=True)
class Recent:
    """Prefers the first `sinks` tokens, and then the latest, as StreamingLLM does.

    >>> Recent(sinks=1).score(None, np.ones((4, 1, 8), np.float32)).tolist()
    [[4.0, 1.0, 2.0, 3.0]]
    """

    sinks: int = 4
    window: ClassVar[int] = 0

    def __post_init__(self) -> None:
        vars(self)["sinks"] = as_size("sinks", self.sinks, least=0)

    def score(self, query: Any, key: Any, context: Any = None) -> np.ndarray:
        """`[G, L]` for `key` `[L, G, D]`. They go by `context.positions`, so that unequal heads compare."""
        length, heads, _ = as_key(key).shape
        positions = getattr(context, "positions", None)
        scores = np.array(np.tile(np.arange(length), (heads, 1)) if positions is None else positions, np.float64)
        scores[:, : self.sinks] = scores.max(initial=0) + 1
        return scores
