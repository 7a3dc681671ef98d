"""Other ways to see a cache's storage."""

import dataclasses
from collections.abc import Callable

import numpy as np

from numkv.core.formats import BOOL
from numkv.core.memo import Memo, keep
from numkv.core.operands import Array, Plane
from numkv.paged.cache import PagedCache, _assemble


def stored_arrays(cache: PagedCache) -> list[Array]:
    """The keys and the values, and then the scales that writes measure."""
    planes = (cache._keys,) if cache._latent else (cache._keys, cache._values)
    return [plane.rows for plane in planes] + [plane.measured for plane in planes if plane.dynamic]


def byte_rows(cache: PagedCache) -> list[Array]:
    """Those arrays as bytes, for a cache in the layout HND. All of a block's rows are tokens of a single head."""
    if (parts := cache._keys._memo.get(byte_rows)) is None:
        shape = cache.num_blocks, cache.num_kv_heads * cache.block_size, 1
        parts = [each.transpose(0, 2, 1, 3).reshape(*shape, each.shape[3]) for each in stored_arrays(cache)]
        parts = keep(cache._keys._memo, byte_rows, [each.view(BOOL.dtype) for each in parts])
    return parts


def some_heads(cache: PagedCache, heads: range) -> PagedCache:
    """Of a cache in the layout HND, with no static scales."""
    own = slice(heads.start, heads.stop)
    keys, values = (
        each._replace(array=each.array[:, own], dynamic=None if each.dynamic is None else each.dynamic[:, own])
        for each in cache._storage
    )
    geometry = cache._geometry._replace(heads=len(heads))
    return _assemble(PagedCache, keys, None if cache.latent else values, cache.layout, geometry, cache.value_dim)


def _with_planes(cache: PagedCache, keys: Plane, values: Plane) -> PagedCache:
    """It can be read and attended to, but not written."""
    view = PagedCache.__new__(PagedCache)
    for name in PagedCache.__slots__:
        setattr(view, name, getattr(cache, name))
    view._keys, view._values, view._geometry = keys, values, cache._geometry._replace(heads=keys.rows.shape[2])
    view._sign([plane for plane in (keys, values, keys.rounded, values.rounded) if plane is not None])
    return view


def with_tiles(exact: PagedCache, tiles: PagedCache) -> PagedCache:
    """`exact`, of float16, for attention with batches that say which of their blocks are in `tiles` instead."""
    keys = dataclasses.replace(exact._keys, rounded=tiles._keys, _memo=Memo())
    return _with_planes(exact, keys, dataclasses.replace(exact._values, rounded=tiles._values, _memo=Memo()))


def _changed(plane: Plane, change: Callable[[Array], Array]) -> Plane:
    rows, scales, groups = (None if array is None else change(array) for array in plane.arrays)
    return Plane(rows, plane.format, scales, plane.dynamic, groups, plane.rounded and _changed(plane.rounded, change))


def as_heads(cache: PagedCache, heads: int) -> PagedCache:
    """A cache with one KV head, as one with so many equal ones. A batch can then give each a table of its own."""

    def repeated(array: Array) -> Array:
        return np.broadcast_to(array, (*array.shape[:2], heads, *array.shape[3:]))

    return _with_planes(cache, _changed(cache._keys, repeated), _changed(cache._values, repeated))


def head_of(plane: Plane, head: int) -> Plane:
    """One KV head of a plane whose scales, if it has any, are dynamic."""
    return _changed(plane, lambda array: array[:, :, head : head + 1])
