"""Other ways to see a cache's storage, for a manager of sequences."""

import dataclasses
from collections.abc import Callable

import numpy as np

from numkv.core.memo import Memo
from numkv.core.operands import Array, Plane
from numkv.paged.cache import PagedCache, _assemble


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
