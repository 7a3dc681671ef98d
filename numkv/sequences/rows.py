"""Moving a layer's rows bit for bit, scales included: the kernel of compaction, saving and loading."""

import numpy as np

from numkv.core.formats import BOOL
from numkv.core.operands import Array, Indices, Plane
from numkv.dispatch import backends
from numkv.ops.blocks import _stored_arrays
from numkv.paged.cache import PagedCache

BYTE = BOOL.dtype  # every back end copies it unchanged


def _parts(cache: PagedCache) -> list[Array]:
    """The keys, the values and their scales, as bytes. All of a block's rows are tokens of a single head."""
    shape = cache.num_blocks, cache.num_kv_heads * cache.block_size, 1
    return [part.transpose(0, 2, 1, 3).reshape(*shape, part.shape[3]).view(BYTE) for part in _stored_arrays(cache)]


def _in_pairs(arrays: list[Array]) -> list[tuple[Array, Array]]:
    """A back end moves two arrays at a time."""
    return list(zip(arrays[::2], [*arrays[1::2], arrays[-1][..., :0]], strict=False))


def rows_at(cache: PagedCache, slots: np.ndarray) -> np.ndarray:
    """The numbers `[G, n]` of the rows at `slots`, which are `[G, n]`, or `[n]` if all heads have the same."""
    heads, size = cache.num_kv_heads, cache.block_size
    blocks, offsets = np.divmod(slots, size)
    return (blocks * heads + np.arange(heads)[:, None]) * size + offsets


def gather(cache: PagedCache, rows: np.ndarray) -> list[Array]:
    """For each part, a copy `[rows, 1, bytes]`."""
    parts, numbers = _parts(cache), Indices(rows.ravel())
    copies = [cache._backend.empty((rows.size, *part.shape[2:]), BYTE) for part in parts]
    for (first, second), into in zip(_in_pairs(parts), _in_pairs(copies), strict=True) if rows.size else ():
        cache._backend.read_kv(Plane(first, BOOL), Plane(second, BOOL), numbers, *into)
    return copies


def scatter(cache: PagedCache, rows: np.ndarray, copies: list[Array]) -> None:
    numbers = Indices(rows.ravel())
    for into, pair in zip(_in_pairs(_parts(cache)), _in_pairs(copies), strict=True) if rows.size else ():
        cache._backend.scatter(*pair, *into, numbers)


def copy_whole(source: Array, target: Array) -> None:
    """Between two vectors on one device."""
    first = Indices(np.zeros(1, np.int64))
    backends[target.device].copy_blocks([source[None, None, None]], [target[None, None, None]], first, first)
