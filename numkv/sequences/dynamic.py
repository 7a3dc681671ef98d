"""The contiguous, growing cache for simple loops. Public: `DynamicCache`."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.arrays import check_apart, check_axes, check_heads_and_channels, check_shape
from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_size
from numkv.compression.policies import Context, as_compression, check_policy, select_from_copies
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT_FORMATS, TOKEN_FORMATS, format_of, parse_cache_formats, result_dtype
from numkv.core.operands import Array
from numkv.interop.views import as_array
from numkv.ops.blocks import copy_blocks
from numkv.ops.write import read_kv, write_kv
from numkv.paged.cache import PagedCache

_LEAST_ROOM = 64  # tokens


class _Layer(NamedTuple):
    """`storage` has one block for each sequence. Its first `kept` tokens stand for a compressed `prompt`, if any."""

    storage: PagedCache
    held: int = 0
    prompt: int = 0
    kept: int = 0

    @property
    def seen(self) -> int:
        return self.held + self.prompt - self.kept

    def views(self) -> tuple[Array, Array]:
        return self.storage.key_cache[:, :, : self.held], self.storage.value_cache[:, :, : self.held]


class DynamicCache:
    """Keys and values `[B, G, length, D]` for each layer, which grow in amortised constant time for each token.

    `dtype` is `float32`, `float16`, `bfloat16`, a float8 with a scale of 1, or a pair for keys and values. By default
    it is that of a layer's first tokens (float32 for float64), whose device the layer also takes. With `compression`,
    a policy such as `SnapKV`, the first tokens are the prompt, and are compressed. Use a cache from one thread at a
    time.

    >>> cache, token = DynamicCache(dtype="float8_e4m3fn"), np.ones((1, 2, 1, 64), np.float32)
    >>> for _ in range(3):
    ...     k_all, v_all = cache.update(token, token, layer=0)
    >>> cache.length(), attention(token, k_all, v_all).shape
    (3, (1, 2, 1, 64))
    """

    def __init__(self, *, dtype: Any = None, compression: Any = None) -> None:
        self._dtypes = None if dtype is None else _as_dtypes(dtype)
        if compression is not None:
            check_policy(compression)
        self._policy = compression
        self._layers: dict[int, _Layer] = {}

    def update(self, key: Any, value: Any, layer: int, query: Any = None) -> tuple[Any, Any]:
        """Append `key` `[B, G, S, D]` and `value` `[B, G, S, Dv]`, and return views of all that the layer holds.

        The views are what `attention` takes. They keep their values unless tokens are appended after a `truncate`.
        A prompt that is compressed is returned whole, so that it attends to all of itself, and needs its `query`
        `[B, H, S, D]`, or at least the last `compression.window` tokens of that.
        """
        layer = as_size("layer", layer, least=0)
        before = self._layers.get(layer)
        key, value = _as_tokens(key, value, before)
        if before is None:
            dtypes = self._dtypes or tuple(result_dtype(TOKEN_FORMATS[array.dtype]) for array in (key, value))
            before = _Layer(_allocate(key, value, 1, dtypes))
        is_prompt = self._policy is not None and not before.seen and key.size > 0
        indices = self._select(key, value, layer, query) if is_prompt else None
        after = _appended(before, key, value)
        self._layers[layer] = after if indices is None or indices.shape[2] == after.held else _compacted(after, indices)
        return after.views()

    def _select(self, key: Array, value: Array, layer: int, query: Any) -> np.ndarray | None:
        """The tokens to keep, `[B, G, n]`, unless the prompt is kept whole."""
        tokens, compression = key.shape[2], as_compression(self._policy)
        query = _last_queries(query, key, compression.wanted_queries(tokens, tokens))
        if not compression.is_asked(tokens, tokens):
            return None
        count = next((other.kept for other in self._layers.values() if other.prompt == tokens), None)
        chosen = []
        for seq in range(len(key)):
            queries, keys, values = (None if x is None else x[seq].transpose(1, 0, 2) for x in (query, key, value))
            chosen.append(select_from_copies(self._policy, queries, keys, Context(seq, layer, values, {}), count))
            count = chosen[-1].shape[1]
        return np.stack(chosen)

    def length(self, layer: int = 0) -> int:
        """The tokens that a layer has seen, which is the next position."""
        found = self._layers.get(as_size("layer", layer, least=0))
        return found.seen if found else 0

    def held(self, layer: int = 0) -> int:
        """The tokens that a layer stores."""
        found = self._layers.get(as_size("layer", layer, least=0))
        return found.held if found else 0

    def truncate(self, length: int) -> None:
        """Drop every layer's tokens from position `length` on. A compressed prompt cannot be cut."""
        length = as_size("length", length, least=0)
        shortest = min((layer.seen for layer in self._layers.values()), default=0)
        if length > shortest:
            raise BoundsError("length", f"length is {length}, but the cache has seen {shortest} tokens")
        prompt = max((layer.prompt for layer in self._layers.values()), default=0)
        if length < prompt:
            allowed = f"the first {prompt} tokens were compressed: only those added since can be dropped"
            raise BoundsError("length", f"length is {length}, but {allowed}")
        self._layers = {
            index: layer._replace(held=layer.held - (layer.seen - length)) for index, layer in self._layers.items()
        }

    def reorder(self, batch_indices: Any) -> None:
        """Make sequence i a copy of sequence `batch_indices[i]`. Sequences may be repeated or left out."""
        exact = as_vector("batch_indices", batch_indices)
        count = min((layer.storage.num_blocks for layer in self._layers.values()), default=0)
        sources = check_range("batch_indices", exact, count, describe_range("the cache", "sequences", count))
        self._layers = {index: _reordered(layer, sources) for index, layer in self._layers.items()}

    @property
    def nbytes(self) -> int:
        """The size of the storage, with its room to grow."""
        return sum(layer.storage.nbytes for layer in self._layers.values())

    def __repr__(self) -> str:
        first = min(self._layers, default=0)
        return (
            f"<DynamicCache: {len(self._layers)} layers, {self.held(first)} of {self.length(first)} tokens held, "
            f"{self.nbytes / 2**20:.1f} MiB>"
        )


def _as_dtypes(dtype: Any) -> tuple[np.dtype, ...]:
    formats = parse_cache_formats(dtype)
    for stored in formats:
        if stored not in BARE_FORMATS.values():
            reason = f"a DynamicCache hands out arrays with no scales, so it stores floats: KVCache has {stored.name}"
            raise DTypeError("dtype", f"dtype is {dtype!r}, but {reason}")
    return tuple(stored.dtype for stored in formats)


def _as_tokens(key: Any, value: Any, layer: _Layer | None) -> tuple[Array, Array]:
    key = as_array("key", key, layer.storage.device if layer else None)
    value = as_array("value", value, key.device)
    for arg, array in ("key", key), ("value", value):
        check_axes(arg, array, "[sequences, kv_heads, tokens, head_dim]", 4)
        format_of(arg, array.dtype, TOKEN_FORMATS)
        check_heads_and_channels(arg, array)
        if layer:
            check_apart(arg, array, {"the cache's keys": layer.storage.key_cache})
            check_apart(arg, array, {"the cache's values": layer.storage.value_cache})
    if layer:
        storage = layer.storage
        shape = storage.num_blocks, storage.num_kv_heads, key.shape[2], storage.head_dim
        check_shape("key", key, shape, "that of the layer's keys, but for the tokens")
    value_dim = layer.storage.value_dim if layer else value.shape[3]
    check_shape("value", value, (*key.shape[:3], value_dim), "key's, with the head size of the layer's values")
    return key, value


def _last_queries(query: Any, key: Array, count: int) -> Array | None:
    if query is None:
        if count:
            raise InvalidArgumentError("query", "query must be given with a layer's first tokens, to compress them")
        return None
    query = as_array("query", query, key.device)
    check_axes("query", query, "[sequences, heads, tokens, head_dim]", 4)
    format_of("query", query.dtype, FLOAT_FORMATS)
    sequences, heads, tokens, dim = query.shape
    if sequences != len(key) or heads % key.shape[1] or tokens < count or dim != key.shape[3]:
        wanted = f"[{len(key)}, a multiple of {key.shape[1]}, at least {count}, {key.shape[3]}]"
        raise ShapeError("query", f"query has shape {query.shape}, but must have {wanted}")
    return query[:, :, tokens - count :]


def _allocate(key: Array, value: Array, capacity: int, dtype: Any, sequences: int | None = None) -> PagedCache:
    """Room for `capacity` tokens like `key` and `value`."""
    k_scale, v_scale = (1.0 if stored.quantised else None for stored in parse_cache_formats(dtype))
    return PagedCache.allocate(
        len(key) if sequences is None else sequences,
        capacity,
        key.shape[1],
        key.shape[3],
        dtype=dtype,
        layout="HND",
        value_dim=value.shape[3],
        k_scale=k_scale,
        v_scale=v_scale,
        device=key.device,
    )


def _write(storage: PagedCache, key: Array, value: Array, start: int) -> None:
    """`write_kv` takes one axis of tokens, so the shorter of the two is looped over."""
    slots = np.add.outer(np.arange(len(key)) * storage.block_size, np.arange(start, start + key.shape[2]))
    order, slots = ((0, 2, 1, 3), slots) if len(key) <= key.shape[2] else ((2, 0, 1, 3), slots.T)
    for keys, values, row in zip(key.transpose(order), value.transpose(order), slots, strict=True):
        write_kv(keys, values, storage, row)


def _appended(layer: _Layer, key: Array, value: Array) -> _Layer:
    storage, held = layer.storage, layer.held + key.shape[2]
    if held > storage.block_size:
        storage = _allocate(key, value, held + max(held // 4, _LEAST_ROOM), storage.dtype)
        _write(storage, *layer.views(), 0)
    _write(storage, key, value, layer.held)
    return layer._replace(storage=storage, held=held)


def _compacted(layer: _Layer, indices: np.ndarray) -> _Layer:
    """Each head keeps its own tokens, so it is read as a block of its own."""
    storage, (sequences, heads, kept) = layer.storage, indices.shape
    arrays = storage.key_cache, storage.value_cache
    by_head = PagedCache(*(array.reshape(sequences * heads, 1, *array.shape[2:]) for array in arrays), layout="HND")
    slots = indices + np.arange(sequences * heads).reshape(sequences, heads, 1) * storage.block_size
    key, value = (rows.reshape(*indices.shape, rows.shape[2]) for rows in read_kv(by_head, slots.ravel()))
    empty = _Layer(_allocate(key, value, 1, storage.dtype), prompt=layer.held, kept=kept)
    return _appended(empty, key, value)


def _reordered(layer: _Layer, sources: np.ndarray) -> _Layer:
    storage = _allocate(*layer.views(), layer.storage.block_size, layer.storage.dtype, len(sources))
    copy_blocks(layer.storage, sources, np.arange(len(sources)), target=storage)
    return layer._replace(storage=storage)
