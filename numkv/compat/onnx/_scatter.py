"""`TensorScatter`."""

from typing import Any

import numpy as np

from numkv.checks.arrays import arrays_among, check_destination, check_dtype, check_numeric, check_shape
from numkv.checks.indices import as_vector, check_starts
from numkv.checks.scalars import as_flag, as_integer
from numkv.compat._shared import as_choice, remembered
from numkv.core.errors import BoundsError, ShapeError
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends
from numkv.interop.views import as_array


def _slots(starts: tuple[int, ...], tokens: int, capacity: int) -> Indices:
    rows = (np.array(starts)[:, None] + np.arange(tokens)) % capacity
    return Indices((rows + np.arange(len(starts))[:, None] * capacity).ravel())


def _scatter(source: Array, target: Array, slots: Indices) -> None:
    """Both are `[sequence, token, ...]`, with any number of further axes."""
    if source.ndim > 4:
        for index in range(source.shape[2]):
            _scatter(source[:, :, index], target[:, :, index], slots)
        return
    as_rows = (slice(None), slice(None), *[None] * (4 - source.ndim))
    source, target = source[as_rows], target[as_rows]
    backends[source.device].scatter(source, source[..., :0], target, target[..., :0], slots)


def tensor_scatter(
    past_cache: Any,
    update: Any,
    write_indices: Any = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    in_place: bool = False,
) -> tuple[Any]:
    """ONNX's `TensorScatter`. Returns `(present_cache,)`: a copy, or with `in_place` the cache itself.

    `past_cache` is `[B, ..., capacity, ...]` of any numeric dtype, and `update` has S entries along that `axis`.
    They are written from `write_indices` `[B]`, by default 0, and must fit unless `mode` is "circular".
    """
    past = as_array("past_cache", past_cache)
    new = as_array("update", update, past.device)
    check_numeric("past_cache", past)
    check_dtype("update", new, past.dtype, "past_cache")
    if past.ndim < 2:
        raise ShapeError("past_cache", f"past_cache has shape {past.shape}, but needs axes of sequences and tokens")
    if abs(as_integer("axis", axis)) not in range(1, past.ndim):
        raise BoundsError("axis", f"axis is {axis}, but must be one of past_cache's {past.ndim} other than the first")
    axis = int(axis) % past.ndim
    count, capacity, tokens = past.shape[0], past.shape[axis], new.shape[axis] if new.ndim > axis else 1
    check_shape(
        "update", new, (*past.shape[:axis], tokens, *past.shape[axis + 1 :]), f"past_cache's, but for axis {axis}"
    )
    if tokens > capacity:
        raise BoundsError("update", f"update has {tokens} tokens, but past_cache has room for {capacity}")
    exact = as_vector("write_indices", [0] * count if write_indices is None else write_indices, count, "sequence")
    circular = as_choice("mode", mode, ("linear", "circular")) == "circular"
    starts = check_starts("write_indices", exact, tokens, capacity, circular)

    order = 0, axis, *range(1, axis), *range(axis + 1, past.ndim)
    if as_flag("in_place", in_place):
        check_destination("past_cache", past, {"update": new} | arrays_among(past.device, write_indices=write_indices))
        present = past
    else:
        present = backends[past.device].empty(past.shape, past.dtype)
        if past.size:
            _scatter(past.transpose(order), present.transpose(order), Indices(np.arange(count * capacity)))
    if new.size:
        _scatter(
            new.transpose(order), present.transpose(order), remembered(_slots, tuple(starts.tolist()), tokens, capacity)
        )
    return (past_cache if in_place else present,)
