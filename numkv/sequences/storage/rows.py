"""Moving stored tokens: bit for bit with their scales, or between exact and rounded blocks.

A *row* is what one head stores for one token.
"""

import numpy as np

from numkv.core.formats import BOOL
from numkv.core.operands import Array, Indices, Plane, block_slots
from numkv.dispatch import backends
from numkv.ops.write import read_kv, write_kv
from numkv.paged.cache import PagedCache
from numkv.paged.tiles import write_tiles
from numkv.paged.views import byte_rows, stored_arrays

BITS = BOOL.dtype  # every back end copies it unchanged
_ROUNDED_AT_ONCE = 2**22  # channels


def _in_pairs(arrays: list[Array]) -> list[tuple[Array, Array]]:
    """A back end moves two arrays at a time."""
    return list(zip(arrays[::2], [*arrays[1::2], arrays[-1][..., :0]], strict=False))


def rows_at(cache: PagedCache, slots: np.ndarray) -> np.ndarray:
    """The numbers `[n, G]` of the rows at `slots`."""
    heads, size = cache.num_kv_heads, cache.block_size
    return (slots + slots // size * ((heads - 1) * size))[:, None] + np.arange(0, heads * size, size)


def gather(cache: PagedCache, rows: np.ndarray, into: list[Array] | None = None) -> list[Array]:
    """For each part, a copy `[rows, 1, bytes]`."""
    parts, numbers = byte_rows(cache), Indices(rows.ravel())
    copies = into or [cache._backend.empty((rows.size, *part.shape[2:]), BITS) for part in parts]
    for (first, second), pair in zip(_in_pairs(parts), _in_pairs(copies), strict=True) if rows.size else ():
        cache._backend.read_kv(Plane(first, BOOL), Plane(second, BOOL), numbers, *pair)
    return copies


def scatter(cache: PagedCache, rows: np.ndarray, copies: list[Array], sources: Indices | None = None) -> None:
    """A negative row is skipped. With `sources`, the `copies` are those of other `byte_rows`."""
    numbers = Indices(rows.ravel())
    for into, pair in zip(_in_pairs(byte_rows(cache)), _in_pairs(copies), strict=True) if rows.size else ():
        cache._backend.scatter(*pair, *into, numbers, sources)


def copy_blocks(source: PagedCache, target: PagedCache, sources: np.ndarray, targets: np.ndarray) -> None:
    if len(sources):
        source._backend.copy_blocks(stored_arrays(source), stored_arrays(target), Indices(sources), Indices(targets))


def convert_blocks(
    source: PagedCache, target: PagedCache, sources: np.ndarray, targets: np.ndarray, *, again: bool = False
) -> None:
    """Round exact blocks, or turn rounded ones into exact ones."""
    size = source.block_size
    at_once = max(_ROUNDED_AT_ONCE // (size * source.num_kv_heads * source.head_dim), 1)
    for first in range(0, len(sources), at_once):
        key, value = read_kv(source, block_slots(Indices(sources[first : first + at_once]), size))
        value, blocks = None if source.latent else value, targets[first : first + at_once]
        if target._keys.format.by_channel:
            write_tiles(key, value, target, blocks, again=again)
        else:
            write_kv(key, value, target, block_slots(Indices(blocks), size))


def copy_whole(source: Array, target: Array) -> None:
    """Between two vectors on one device."""
    first = Indices(np.zeros(1, np.int64))
    backends[target.device].copy_blocks([source[None, None, None]], [target[None, None, None]], first, first)
