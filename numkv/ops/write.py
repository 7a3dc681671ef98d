"""Writing tokens to caches, and reading them back."""

import functools
from typing import Any

import numpy as np

from numkv.checks.arrays import (
    arrays_among,
    check_apart,
    check_axes,
    check_destination,
    check_dtype,
    check_numeric,
    check_shape,
    overlaps,
)
from numkv.checks.indices import (
    INDEX_BYTES,
    as_slots,
    as_vector,
    check_distinct,
    check_starts,
)
from numkv.checks.scalars import as_flag, as_integer
from numkv.core.errors import BoundsError, InvalidArgumentError, OverlapError, ShapeError
from numkv.core.formats import FLOAT32, TOKEN_FORMATS, format_of
from numkv.core.headroom import require
from numkv.core.layouts import as_rows, check_layout, check_same_slots, geometry_of
from numkv.core.operands import Array, Indices, Plane
from numkv.core.replays import SlotRule
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.ops.checked import Outcome, private_view, replayable_indices, run
from numkv.paged.batch import Batch
from numkv.paged.cache import PagedCache, check_cache

_TOKEN_AXES = "[tokens, kv_heads, head_dim]"


def _check_bit_copy(arrays: dict[str, Array], indices: dict[str, Any]) -> None:
    """`arrays` holds the key cache, the value cache, the new keys and the new values, by argument name."""
    (first, keys), (second, values), *sources = arrays.items()
    check_numeric(first, keys)
    for arg, array in arrays.items():
        check_dtype(arg, array, keys.dtype, first)
    inputs = dict(sources) | arrays_among(keys.device, **indices)
    check_destination(first, keys, inputs)
    check_destination(second, values, inputs | {first: keys})


def kv_cache_update(
    k_cache: Any, v_cache: Any, new_k: Any, new_v: Any, position: Any, *, circular: bool = False
) -> None:
    """Copy new rows `[B, G, S, D]` into contiguous caches `[B, G, capacity, D]`, bit for bit, in any numeric dtype.

    They are written from `position`: an integer, or one for each sequence. They must fit, unless `circular`
    wraps them around the end.
    """
    run(_update, (position, k_cache, v_cache, new_k, new_v), (circular,))


def _update(position: Any, k_cache: Any, v_cache: Any, new_k: Any, new_v: Any, circular: Any) -> Outcome:
    k_cache = as_array("k_cache", k_cache)
    device = k_cache.device
    v_cache, new_k, new_v = (
        as_array(*named, device) for named in (("v_cache", v_cache), ("new_k", new_k), ("new_v", new_v))
    )
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "new_k": new_k, "new_v": new_v}
    for arg, array in arrays.items():
        check_axes(arg, array, "[sequences, kv_heads, tokens, head_dim]", 4)
    sequences, heads, capacity, key_dim = k_cache.shape
    tokens, value_dim = new_k.shape[2], v_cache.shape[3]
    check_shape("v_cache", v_cache, (sequences, heads, capacity, value_dim), "k_cache's, but for the head size")
    check_shape("new_k", new_k, (sequences, heads, tokens, key_dim), "k_cache's, but for the tokens")
    check_shape("new_v", new_v, (sequences, heads, tokens, value_dim), "v_cache's, with new_k's tokens")
    _check_bit_copy(arrays, {"position": position})
    circular = as_flag("circular", circular)
    exact = as_vector("position", position, sequences, "sequence", or_one=True)
    if tokens > capacity:
        raise BoundsError("new_k", f"new_k has {tokens} tokens, but the cache has room for {capacity}")
    starts = check_starts("position", exact, tokens, capacity, circular)
    if not (new_k.size or new_v.size):
        return Outcome()
    require("the slots of new_k", sequences * tokens * INDEX_BYTES)
    rows = (starts.reshape(-1, 1) + np.arange(tokens)) % capacity
    slots = (rows + np.arange(0, sequences * capacity, capacity)[:, None]).ravel()
    key_rows, value_rows, key, value = (array.transpose(0, 2, 1, 3) for array in arrays.values())
    record = backends[device].scatter(key, value, key_rows, value_rows, Indices(slots))
    if circular or type(position) is not int:
        return Outcome()
    rule = SlotRule(sequences * tokens, capacity - tokens + 1)
    return Outcome(record=record, operands=(position, *arrays.values()), written=range(1, 3), rule=rule)


def reshape_and_cache(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    block_size: int | None = None,
    *,
    layout: str = "NHD",
    pad_slot: int | None = None,
) -> None:
    """Copy `key[t]` and `value[t]`, of `[T, G, D]`, to slot `slot_mapping[t]` of paged arrays, bit for bit.

    A slot is `block * block_size + offset`. A negative or repeated slot is refused; tokens whose slot is exactly
    `pad_slot` are skipped.
    """
    if type(slot_mapping) is list:
        slot_mapping = replayable_indices(slot_mapping)
    run(_scatter, (slot_mapping, key_cache, value_cache, key, value), (block_size, layout, pad_slot))


def _scatter(
    slot_mapping: Any,
    key_cache: Any,
    value_cache: Any,
    key: Any,
    value: Any,
    block_size: Any,
    layout: Any,
    pad_slot: Any,
) -> Outcome:
    layout, slot_mapping = check_layout(layout), private_view(slot_mapping)
    key_cache = as_array("key_cache", key_cache)
    device = key_cache.device
    value_cache = as_array("value_cache", value_cache, device)
    key, value = as_array("key", key, device), as_array("value", value, device)
    check_axes("key", key, _TOKEN_AXES, 3)
    tokens, heads, _ = key.shape
    key_rows, value_rows = (
        as_rows("key_cache", key_cache, layout, heads),
        as_rows("value_cache", value_cache, layout, heads),
    )
    check_same_slots("value_cache", value_rows, "key_cache", key_rows)
    blocks, size, heads, key_dim = geometry_of(key_rows)
    check_shape("key", key, (tokens, heads, key_dim), _TOKEN_AXES)
    check_shape("value", value, (tokens, heads, geometry_of(value_rows).dim), _TOKEN_AXES)
    if block_size is not None and as_integer("block_size", block_size) != size:
        raise ShapeError("block_size", f"block_size is {block_size}, but the cache has blocks of {size}")
    arrays = {"key_cache": key_cache, "value_cache": value_cache, "key": key, "value": value}
    _check_bit_copy(arrays, {"slot_mapping": slot_mapping})
    slots = as_slots("slot_mapping", slot_mapping, tokens, blocks * size, pad_slot)
    check_distinct("slot_mapping", slots)
    if not tokens:
        return Outcome()
    return Outcome(
        record=backends[device].scatter(key, value, key_rows, value_rows, Indices(slots)),
        operands=(slot_mapping, *arrays.values()),
        written=range(1, 3),
        rule=SlotRule(tokens, blocks * size, pad_slot),
    )


def _as_tokens(arg: str, given: Any, cache: PagedCache, tokens: int | None, dim: int) -> Array:
    array = as_array(arg, given, cache._device)
    if array.shape != (tokens, cache._geometry.heads, dim) or array.dtype not in TOKEN_FORMATS:
        check_axes(arg, array, _TOKEN_AXES, 3)
        check_shape(arg, array, (array.shape[0] if tokens is None else tokens, cache._geometry.heads, dim), _TOKEN_AXES)
        format_of(arg, array.dtype, TOKEN_FORMATS)
    if overlaps(array, cache._keys.rows) or overlaps(array, cache._values.rows):
        raise OverlapError(arg, f"{arg} shares memory with the cache")
    return array


def write_kv(key: Any, value: Any, cache: PagedCache, slots: Any, *, pad_slot: int | None = None) -> None:
    """Store `key` `[T, G, D]` and `value` `[T, G, Dv]`, of any float dtype, in the cache's format.

    `slots` is a `Batch`, or one slot for each token; tokens whose slot is exactly `pad_slot` are skipped.
    A latent cache takes `value=None`.
    """
    if isinstance(slots, Batch):
        run(_write_step, (key, value), (pad_slot,), cache, slots)
    else:
        run(_write_slots, (replayable_indices(slots) if type(slots) is list else slots, key, value), (pad_slot,), cache)


def _write_step(key: Any, value: Any, pad_slot: Any, cache: PagedCache, batch: Batch) -> Outcome:
    check_cache("cache", cache)
    if pad_slot is not None and as_integer("pad_slot", pad_slot) >= 0:
        raise InvalidArgumentError("pad_slot", f"pad_slot is {pad_slot}, but no slot of a Batch is padding")
    batch._check_fits("slots", cache._geometry)
    key = _as_tokens("key", key, cache, batch._tokens, cache._geometry.dim)
    outcome = _write(key, value, cache, batch._writable_slots)
    return outcome._replace(check_step=functools.partial(_check_step, batch._tokens))


def _check_step(tokens: int, cache: PagedCache, batch: Batch) -> Indices | None:
    batch._check_fits("slots", cache._geometry)
    return batch._writable_slots if batch._tokens == tokens else None


def _write_slots(slots: Any, key: Any, value: Any, pad_slot: Any, cache: PagedCache) -> Outcome:
    check_cache("cache", cache)
    blocks, block_size, _, dim = cache._geometry
    key, slots = _as_tokens("key", key, cache, None, dim), private_view(slots)
    checked = as_slots("slots", slots, key.shape[0], blocks * block_size, pad_slot)
    check_distinct("slots", checked)
    for rows in cache._keys.rows, cache._values.rows:
        check_apart("cache", rows, arrays_among(cache._device, slots=slots))
    return _write(key, value, cache, Indices(checked), (slots,), SlotRule(len(checked), blocks * block_size, pad_slot))


def _write(
    key: Array, value: Any, cache: PagedCache, slots: Indices, given: tuple[Any, ...] = (), rule: SlotRule | None = None
) -> Outcome:
    """A replay checks the slots, as the caller has `given` them, by the `rule`."""
    tokens = len(slots.values)
    if not cache._latent:
        value = _as_tokens("value", value, cache, tokens, cache._value_dim)
    elif value is not None:
        raise OverlapError("value", "value must be None: a latent cache's values are its keys' leading channels")
    cache._check_writable("cache")
    if not tokens:
        return Outcome()
    record, operands = cache._backend.write_kv(key, value, cache._keys, cache._values, slots), (*given, key, value)
    written = range(len(operands), len(operands) + len(cache._arrays))
    return Outcome(record=record, operands=operands, written=written, rule=rule)


def convert(tokens: Array, into: Array | None = None) -> Array:
    """Copy checked tokens `[T, G, D]` of any float dtype into others, by default new ones of float32."""
    backend = backends[tokens.device]
    into = backend.empty(tokens.shape, FLOAT32.dtype) if into is None else into
    if into.size:
        plane = Plane(into[None], TOKEN_FORMATS[into.dtype])
        backend.write_kv(tokens, None, plane, plane, Indices(np.arange(len(tokens))))
    return into


def _read_dtype(plane: Plane) -> np.dtype:
    return FLOAT32.dtype if plane.format.quantised else plane.format.dtype


def read_kv(cache: PagedCache, slots: Any) -> tuple[Any, Any]:
    """Copies of the keys `[T, G, D]` and values `[T, G, Dv]` at `slots`, or at a `Batch`'s new tokens.

    They have the cache's dtype, or float32 if it is quantised.
    """
    check_cache("cache", cache)
    blocks, block_size, heads, key_dim = cache._geometry
    if isinstance(slots, Batch):
        slots._check_fits("slots", cache._geometry)
        checked = slots._readable_slots
    else:
        checked = Indices(as_slots("slots", slots, None, blocks * block_size))
    tokens, backend = len(checked.values), cache._backend
    key = backend.empty((tokens, heads, key_dim), _read_dtype(cache._keys))
    value = backend.empty((tokens, heads, cache._value_dim), _read_dtype(cache._values))
    if tokens:
        backend.read_kv(cache._keys, cache._values, checked, key, value)
    return key, value
