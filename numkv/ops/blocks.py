"""Copying whole blocks."""

from typing import Any

import numpy as np

from numkv.checks.arrays import arrays_among, check_apart, starts_like
from numkv.checks.indices import as_vector, check_distinct, check_range, describe_range
from numkv.core.errors import DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.core.operands import Indices
from numkv.interop.views import on_host
from numkv.paged.cache import PagedCache, check_cache
from numkv.paged.views import stored_arrays


def _check_same_format(cache: PagedCache, target: PagedCache) -> None:
    for name in "block_size", "num_kv_heads", "head_dim", "value_dim", "latent":
        if getattr(target, name) != getattr(cache, name):
            raise ShapeError(
                "target", f"target has {name} {getattr(target, name)}, but cache has {getattr(cache, name)}"
            )
    for side, mine, theirs in ("keys", cache._keys, target._keys), ("values", cache._values, target._values):
        if theirs.format is not mine.format:
            raise DTypeError("target", f"target has {theirs.format.name} {side}, but cache has {mine.format.name}")
    for name in "k_scale", "v_scale":
        mine_scales, their_scales = getattr(cache, name), getattr(target, name)
        if not np.array_equal(mine_scales, their_scales):
            raise InvalidArgumentError("target", f"target has {name} {their_scales}, but cache has {mine_scales}")


def _as_blocks(arg: str, given: Any, count: int | None, holder: str, cache: PagedCache) -> np.ndarray:
    exact = as_vector(arg, given, count, "block of src")
    return check_range(arg, exact, cache.num_blocks, describe_range(holder, "blocks", cache.num_blocks))


def _copy_across(cache: PagedCache, target: PagedCache, src: Indices, dst: Indices) -> None:
    """Gather on one device and scatter on the other, once everything has arrived."""
    sources, staging = stored_arrays(cache), Indices(np.arange(len(src.values), dtype=np.int64))
    gathered = [cache._backend.empty((len(src.values), *array.shape[1:]), array.dtype) for array in sources]
    cache._backend.copy_blocks(sources, gathered, src, staging)
    arrived = [target._backend.from_host(on_host(array)) for array in gathered]
    target._backend.copy_blocks(arrived, stored_arrays(target), staging, dst)


def copy_blocks(cache: PagedCache, src: Any, dst: Any, *, target: PagedCache | None = None) -> None:
    """Copy block `src[i]` to block `dst[i]`, scales included, within `cache` or into `target`.

    `target` has the same format and static scales, and any device, layout and number of blocks. No block may be
    written twice, or be both read and written. A copy out of a GPU waits for it.
    """
    check_cache("cache", cache)
    arg, target = ("cache", cache) if target is None else ("target", target)
    check_cache(arg, target)
    if target is not cache:
        _check_same_format(cache, target)
    read = _as_blocks("src", src, None, "the cache", cache)
    written = _as_blocks("dst", dst, len(read), f"the {arg}", target)
    check_distinct("dst", written)
    target._check_writable(arg)
    if indices := arrays_among(target._device, src=src, dst=dst):
        for rows in target._keys.rows, target._values.rows:
            check_apart(arg, rows, indices)
    if target._device != cache._device:
        if len(read):
            _copy_across(cache, target, Indices(read), Indices(written))
        return
    sources, targets = stored_arrays(cache), stored_arrays(target)
    if target is cache or (target.layout == cache.layout and all(map(starts_like, sources, targets))):
        if both := set(read.tolist()).intersection(written.tolist()):
            raise OverlapError("dst", f"dst writes block {min(both)}, but src reads it")
    else:
        for array in targets:
            for source in sources:
                check_apart("target", array, {"cache": source})
    if len(read):
        target._backend.copy_blocks(sources, targets, Indices(read), Indices(written))
