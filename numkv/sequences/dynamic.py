"""The contiguous, growing cache for simple loops. Public: `DynamicCache`."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.arrays import check_apart, check_axes, check_heads_and_channels, check_shape
from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_size
from numkv.compression.eviction import Eviction
from numkv.compression.policies import Compression, Context, Shown, as_compression, check_policy, copy_of
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT_FORMATS, TOKEN_FORMATS, format_of, parse_cache_formats, result_dtype
from numkv.core.operands import Array
from numkv.dispatch import backends
from numkv.interop.views import as_array, on_host
from numkv.ops.blocks import copy_blocks
from numkv.ops.write import read_kv, write_kv
from numkv.paged.cache import PagedCache

_LEAST_ROOM = 64  # tokens


class _Layer(NamedTuple):
    """`storage` has one block for each sequence. Its first `kept` tokens stand for the first `prompt` that it saw.

    A policy that runs again needs the `positions` `[B, G, kept]` of those, and the last `queries`.
    """

    storage: PagedCache
    held: int = 0
    prompt: int = 0
    kept: int = 0
    positions: np.ndarray | None = None
    queries: np.ndarray | None = None

    @property
    def seen(self) -> int:
        return self.held + self.prompt - self.kept

    def all_positions(self) -> np.ndarray:
        later = np.tile(np.arange(self.prompt, self.seen), (self.storage.num_blocks, self.storage.num_kv_heads, 1))
        return later if self.positions is None else np.concatenate([self.positions, later], axis=2)

    def views(self) -> tuple[Array, Array]:
        return self.storage.key_cache[:, :, : self.held], self.storage.value_cache[:, :, : self.held]


class DynamicCache:
    """Keys and values `[B, G, length, D]` for each layer, which grow in amortised constant time for each token.

    `dtype` is `float32`, `float16`, `bfloat16`, a float8 with a scale of 1, or a pair for keys and values. By default
    it is that of a layer's first tokens (float32 for float64), whose device the layer also takes. With `compression`,
    a policy such as `SnapKV` or an `Eviction` whose heads stay equal, the first tokens are the prompt, and are
    compressed. Use a cache from one thread at a time.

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
        if isinstance(compression, Eviction) and compression.guaranteed < 1:
            reason = "a DynamicCache hands out arrays, so its heads must hold equally many tokens: use KVCache"
            raise InvalidArgumentError(
                "compression", f"compression has guaranteed={compression.guaranteed}, but {reason}"
            )
        self._policy = compression
        self._layers: dict[int, _Layer] = {}

    def update(self, key: Any, value: Any, layer: int, query: Any = None) -> tuple[Any, Any]:
        """Append `key` `[B, G, S, D]` and `value` `[B, G, S, Dv]`, and return views of all that the layer holds.

        The views are what `attention` takes. They keep their values unless tokens are appended after a `truncate`.
        A prompt that is compressed is returned whole, so that it attends to all of itself, and needs its `query`
        `[B, H, S, D]`, or at least the last `compression.window` tokens of that. With `slack`, so do later tokens.
        """
        layer = as_size("layer", layer, least=0)
        before = self._layers.get(layer)
        key, value = _as_tokens(key, value, before)
        if before is None:
            dtypes = self._dtypes or tuple(result_dtype(TOKEN_FORMATS[array.dtype]) for array in (key, value))
            before = _Layer(_allocate(key, value, 1, dtypes))
        is_prompt = not before.seen
        if (
            self._policy is None
            or not key.size
            or not (is_prompt or (isinstance(self._policy, Eviction) and self._policy.slack is not None))
        ):
            self._layers[layer] = after = _appended(before, key, value)
            return after.views()
        compression = self._compression(layer)
        query = _last_queries(query, key, min(compression.window, key.shape[2]))
        if compression.slack is not None and query is not None:
            own = np.array(on_host(query))
            queries = own if before.queries is None else np.concatenate([before.queries.astype(own.dtype), own], axis=2)
            before = before._replace(queries=queries[:, :, max(queries.shape[2] - compression.window, 0) :])
            query = backends[key.device].from_host(np.ascontiguousarray(before.queries))
        after = kept = _appended(before, key, value)
        spare = compression.budgets[layer] - after.held
        if compression.is_asked(0 if query is None else query.shape[2], spare, is_prompt):
            indices = self._select(compression, layer, after, query, *((key, value) if is_prompt else after.views()))
            kept = after if indices.shape[2] == after.held else _compacted(after, indices)
        self._layers[layer] = kept
        return after.views()

    def _compression(self, layer: int) -> Compression:
        budgets = self._policy.budget if isinstance(self._policy, Eviction) else None
        if isinstance(budgets, tuple) and layer >= len(budgets):
            raise BoundsError("layer", f"layer is {layer}, but compression has budgets for {len(budgets)} layers")
        return as_compression(self._policy, len(budgets) if isinstance(budgets, tuple) else layer + 1)

    def _select(
        self, compression: Compression, layer: int, whole: _Layer, query: Array | None, key: Array, value: Array
    ) -> np.ndarray:
        """The tokens to keep, `[B, G, n]`. The policy is shown copies, since it may change them."""
        count = next((other.kept for other in self._layers.values() if other.prompt == whole.seen), None)
        chosen = []
        for seq, positions in enumerate(whole.all_positions()):
            queries, keys, values = (None if x is None else x[seq].transpose(1, 0, 2) for x in (query, key, value))
            shown = Shown(queries, keys, Context(seq, layer, values, {}, positions)).each(copy_of)
            chosen.append(compression.choose(layer, [shown], 0, count))
            count = len(chosen[-1][0])
        return np.array(chosen)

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
        self._layers = {index: _shortened(layer, layer.seen - length) for index, layer in self._layers.items()}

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
            raise InvalidArgumentError("query", "query must be given with tokens that may be compressed")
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
    positions = np.take_along_axis(layer.all_positions(), indices, axis=2)
    empty = _Layer(_allocate(key, value, 1, storage.dtype), 0, layer.seen, kept, positions, layer.queries)
    return _appended(empty, key, value)


def _shortened(layer: _Layer, removed: int) -> _Layer:
    queries = layer.queries[:, :, :-removed] if layer.queries is not None and removed else layer.queries
    return layer._replace(held=layer.held - removed, queries=queries)


def _reordered(layer: _Layer, sources: np.ndarray) -> _Layer:
    storage = _allocate(*layer.views(), layer.storage.block_size, layer.storage.dtype, len(sources))
    copy_blocks(layer.storage, sources, np.arange(len(sources)), target=storage)
    positions, queries = (None if each is None else each[sources] for each in (layer.positions, layer.queries))
    return layer._replace(storage=storage, positions=positions, queries=queries)
