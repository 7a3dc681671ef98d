"""SnapKV: the policy that keeps what a prompt's last queries attend to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from numkv.checks.arrays import check_axes
from numkv.checks.scalars import as_floats, as_size
from numkv.compression.eviction import best
from numkv.compression.scorers import as_key
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT_FORMATS, format_of
from numkv.core.operands import Array
from numkv.interop.views import as_array, is_on_gpu, on_host
from numkv.ops.attention import attention_mass
from numkv.ops.write import write_kv
from numkv.paged.batch import Batch
from numkv.paged.cache import PagedCache

_SHARED_OPTIONS = "scale", "softcap", "sliding_window"
PER_HEAD_OPTIONS = "alibi_slopes", "sinks"


@dataclass(frozen=True)
class SnapKV:
    """Keep, for each KV head, the `budget` tokens that the prompt's last `window` queries attend to most.

    Each query head's attention is summed over those queries. It is then pooled, by "max" or "avg", over the heads
    of a group and over `kernel_size` neighbouring tokens, so that a token is kept with its surroundings.

    >>> equal = np.ones((16, 1, 8), np.float32)
    >>> SnapKV(budget=6, window=4).select(equal, equal).tolist()
    [[0, 1, 12, 13, 14, 15]]
    """

    budget: int = 1024
    window: int = 32
    kernel_size: int = 7
    pooling: str = "max"

    def __post_init__(self) -> None:
        for name in "budget", "window", "kernel_size":
            object.__setattr__(self, name, as_size(name, getattr(self, name)))
        if self.budget < self.window:
            raise BoundsError("budget", f"budget is {self.budget}, but must hold the window of {self.window} tokens")
        if self.kernel_size % 2 == 0:
            raise InvalidArgumentError("kernel_size", f"kernel_size is {self.kernel_size}, but must be odd")
        if not isinstance(self.pooling, str) or self.pooling not in ("max", "avg"):
            raise InvalidArgumentError("pooling", f"pooling is {self.pooling!r}, but must be 'max' or 'avg'")

    def select(self, query: Any, key: Any, context: Any = None) -> np.ndarray:
        """Ascending indices `[G, min(budget, L)]` into `key` `[L, G, D]`, as int64 on the host.

        `query` is `[at least window, H, D]`, and ends with the query of the last key. The last `window` tokens are
        always kept, and among equal scores the earlier token wins. Scores are causal and use no mask; they follow
        the `scale`, `softcap`, `sinks`, `alibi_slopes` and `sliding_window` of `context.options`.
        """
        query, key, options = _checked(query, key, context)
        length, kv_heads, _ = key.shape
        if length <= self.budget:
            return np.tile(np.arange(length), (kv_heads, 1))
        older, last = length - self.window, np.arange(length - self.window, length)
        scores = np.fmax(self._score(query, key, options)[:, :older], -np.inf)
        return np.array([np.append(np.flatnonzero(best(each, self.budget - self.window)), last) for each in scores])

    def score(self, query: Any, key: Any, context: Any = None) -> np.ndarray:
        """The pooled attention `[G, L]` by which `select` chooses, for `Eviction`. The last `window` tie for best."""
        return self._score(*_checked(query, key, context))

    def _score(self, query: Array, key: Array, options: Mapping[str, Any]) -> np.ndarray:
        if (older := len(key) - self.window) <= 0:
            return np.zeros((key.shape[1], len(key)))
        if len(query) < self.window:
            raise ShapeError("query", f"query has {len(query)} tokens, but must have the last {self.window}")
        pooled = self._pool(_mass_by_head(query[-self.window :], key, options)[..., :older])
        return np.pad(pooled, ((0, 0), (0, self.window)), constant_values=pooled.max())

    def _pool(self, mass: np.ndarray) -> np.ndarray:
        """`[H / G, G, n]` to `[G, n]`. Sums rank as averages do, and no weight is below the padding's 0."""
        combine = np.max if self.pooling == "max" else np.sum
        reach = min(self.kernel_size // 2, mass.shape[-1] - 1)
        padded = np.pad(combine(mass.astype(np.float64), axis=0), ((0, 0), (reach, reach)))
        return combine(sliding_window_view(padded, 2 * reach + 1, axis=1), axis=2)


def _checked(query: Any, key: Any, context: Any) -> tuple[Array, Array, Mapping[str, Any]]:
    key = as_key(key)
    query = as_array("query", query, key.device)
    check_axes("query", query, "[tokens, heads, head_dim]", 3)
    format_of("query", query.dtype, FLOAT_FORMATS)
    _, kv_heads, dim = key.shape
    if not query.shape[1] or query.shape[1] % kv_heads or query.shape[2] != dim:
        wanted = f"a multiple of key's {kv_heads} KV heads, of size {dim}"
        raise ShapeError("query", f"query has shape {query.shape}, but must have {wanted}")
    options = {} if context is None else getattr(context, "options", None)
    if not isinstance(options, Mapping):
        raise DTypeError("context", f"context is a {type(context).__name__}, but must have a dict of `options`")
    return query, key, options


def _as_one_block(key: Array) -> PagedCache:
    """A latent cache, because attention mass reads no values."""
    if key.dtype in BARE_FORMATS:
        return PagedCache(key[None], key[None, ..., :1])
    cache = PagedCache.allocate(1, *key.shape, dtype="float32", latent=True, device=key.device)
    write_kv(key, None, cache, np.arange(len(key)))
    return cache


def _mass_by_head(query: Array, key: Array, options: Mapping[str, Any]) -> np.ndarray:
    """`[H / G, G, L]`. `attention_mass` sums over a group, so each call gets one query head of every group."""
    heads, group = query.shape[1], query.shape[1] // key.shape[1]
    batch = Batch([[0]], [len(key)], [len(query)], block_size=len(key))
    cache = _as_one_block(key)
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    by_head = {name: per_head(name, options[name], heads) for name in PER_HEAD_OPTIONS if options.get(name) is not None}
    masses = []
    for member in range(group):
        own = {name: floats[member::group] for name, floats in by_head.items()}
        masses.append(attention_mass(query[:, member::group], cache, batch, **shared, **own))
    return np.concatenate([on_host(mass) for mass in masses])


def per_head(arg: str, given: Any, heads: int) -> Array:
    floats = as_array(arg, given) if is_on_gpu(given) else as_floats(arg, given)
    if floats.shape != (heads,):
        raise ShapeError(arg, f"{arg} has shape {floats.shape}, but must have ({heads},): one for each query head")
    return floats
