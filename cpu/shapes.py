"""Attention in any shape, on random data, with what it must read and compute."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from contenders import rotate
from inputs import DTYPES
from rows import COLD_BYTES, FORMATS, QUANTISED

import numkv

_DISTINCT_TOKENS = 1024


@dataclasses.dataclass(frozen=True)
class Shape:
    """One sequence. The defaults are the race's row D1. `option` names one of attention's."""

    length: int = 8192
    queries: int = 1
    group: int = 4
    head_dim: int = 128
    kv_heads: int = 8
    block_size: int = 16
    own_arrays: bool = False
    window: int | None = None
    option: str | None = None
    cold: bool = True

    @property
    def visible(self) -> int:
        """The keys that any query sees."""
        return min(self.length, self.window + self.queries - 1) if self.window else self.length

    @property
    def flops(self) -> int:
        seen = np.arange(self.length - self.queries, self.length).clip(max=(self.window or self.length) - 1) + 1
        return 4 * int(seen.sum()) * self.group * self.kv_heads * self.head_dim

    def nbytes(self, dtype: str) -> float:
        return 2 * self.visible * self.kv_heads * self.head_dim * FORMATS[dtype].item_bytes


def _empty_cache(shape: Shape, blocks: int, dtype: str) -> numkv.PagedCache:
    sizes, name = (blocks, shape.block_size, shape.kv_heads, shape.head_dim), FORMATS[dtype].name
    if not shape.own_arrays or dtype == "int4":  # Only numkv makes int4 arrays.
        return numkv.PagedCache.allocate(*sizes, dtype=name, layout="NHD" if shape.own_arrays else None)
    scale = 0.04 if dtype in QUANTISED else None
    return numkv.PagedCache(np.zeros(sizes, name), np.zeros(sizes, name), k_scale=scale, v_scale=scale)


def _filled_caches(shape: Shape, blocks: int, dtype: str, rng: np.random.Generator) -> list[numkv.PagedCache]:
    copies = math.ceil(COLD_BYTES / shape.nbytes(dtype)) if shape.cold else 1
    first, *others = (_empty_cache(shape, blocks, dtype) for _ in range(copies))
    key, value = rng.standard_normal((2, _DISTINCT_TOKENS, shape.kv_heads, shape.head_dim), np.float32)
    for start in range(0, blocks * shape.block_size, _DISTINCT_TOKENS):
        slots = np.arange(start, min(start + _DISTINCT_TOKENS, blocks * shape.block_size))
        numkv.write_kv(key[: len(slots)], value[: len(slots)], first, slots)
    for other in others:
        numkv.copy_blocks(first, np.arange(blocks), np.arange(blocks), target=other)
    return [first, *others]


def prepare(shape: Shape, dtype: str) -> Callable[[], Any]:
    """A call of `paged_attention`, each time on the next copy of the cache."""
    rng, heads = np.random.default_rng(0), shape.group * shape.kv_heads
    hidden = (shape.length - shape.visible) // shape.block_size  # Blocks before the window need no memory.
    blocks = -(-shape.length // shape.block_size) - hidden
    table = np.r_[np.zeros(hidden, np.int64), rng.permutation(blocks)]
    batch = numkv.Batch([table], [shape.length], [shape.queries], block_size=shape.block_size)
    following = rotate(_filled_caches(shape, blocks, dtype, rng))
    query = rng.standard_normal((shape.queries, heads, shape.head_dim)).astype(DTYPES.get(dtype, np.float32))
    slopes = np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)
    values = {"softcap": 30.0, "alibi_slopes": slopes, "sinks": np.ones(heads, np.float32)}
    options: dict[str, Any] = {"out": np.empty_like(query), "sliding_window": shape.window}
    if shape.option:
        options[shape.option] = values[shape.option]
    return lambda: numkv.paged_attention(query, following(), batch, **options)
