"""ONNX Runtime's `GroupQueryAttention`."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.arrays import check_axes, check_dtype, check_shape
from numkv.checks.indices import check_range, describe_range
from numkv.checks.scalars import as_size
from numkv.compat._shared import (
    COMPUTE_FORMATS,
    as_index_array,
    as_one_integer,
    as_tables,
    attend,
    both_or_neither,
    check_destinations,
    check_reach,
    checked_once,
    frozen,
    not_implemented,
    remembered,
    runs,
    split_heads,
    tokens_first,
)
from numkv.compat.onnx._attention import as_bias
from numkv.compat.onnx._attributes import AFTER_SOFTMAX, Attributes, check_attributes
from numkv.compat.onnx._lengths import CachePlan, Request, plan_step
from numkv.compat.onnx._storage import Storage, check_storage
from numkv.core.errors import BoundsError, InvalidArgumentError, ShapeError
from numkv.core.formats import FLOAT32, format_of
from numkv.core.operands import Array, Indices, Scoring
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.ops.scoring import check_scoring

_MOVED_ROWS = 256  # at a time, when a cache evicts in place


class _Rotary(NamedTuple):
    positions: Indices
    cos: Array
    sin: Array
    interleaved: bool

    def rotated(self, x: Array) -> Array:
        if not x.size:
            return x
        backend = backends[x.device]
        out = backend.empty(x.shape, x.dtype)
        backend.apply_rope(x, *self, out)
        return out


def _as_tokens(query: Any, key: Any, value: Any, heads: int, kv_heads: int) -> tuple[Array, Array, Array]:
    """Each as `[sequence, token, head, channel]`."""
    query = as_array("query", query)
    check_axes("query", query, "[sequences, tokens, channels]", 3)
    format_of("query", query.dtype, COMPUTE_FORMATS)
    if not both_or_neither("key", key, "value", value):
        packed = split_heads("query", query, heads + 2 * kv_heads)
        return packed[:, :, :heads], packed[:, :, heads:-kv_heads], packed[:, :, -kv_heads:]
    query = split_heads("query", query, heads)
    key, value = as_array("key", key, query.device), as_array("value", value, query.device)
    count, tokens, _, dim = query.shape
    shape = count, 0 if key.shape[1:2] == (0,) else tokens, kv_heads, dim
    for arg, array in ("key", key), ("value", value):
        check_shape(arg, array, (*shape[:2], kv_heads * dim), "the query's tokens or none, and its head size")
        check_dtype(arg, array, query.dtype, "query")
    return query, key.reshape(shape), value.reshape(shape)


def _check_past(past: list[Array], new: Array, stores: tuple[Storage, Storage]) -> int:
    """Returns its capacity."""
    (count, _, heads, dim), axes = new.shape, "[sequences, kv_heads, capacity, head_dim]"
    check_axes("past_key", past[0], axes, 4)
    capacity: int = past[0].shape[2]
    for arg, array, storage in zip(("past_key", "past_value"), past, stores, strict=True):
        check_shape(arg, array, (count, heads, capacity, dim), axes)
        check_dtype(arg, array, storage.format.dtype, "query, unless it is quantised")
    return capacity


def _as_rotary(
    query: Array, step: CachePlan, cos_cache: Any, sin_cache: Any, position_ids: Any, interleaved: bool
) -> _Rotary:
    for arg, given in ("cos_cache", cos_cache), ("sin_cache", sin_cache):
        if given is None:
            raise InvalidArgumentError(arg, f"{arg} must be given with do_rotary")
    cos, sin = as_tables(cos_cache, sin_cache, query.device, "[positions, pairs]", 2)
    (count, tokens, _, dim), (known, pairs) = query.shape, cos.shape
    if not 0 < 2 * pairs <= dim:
        raise ShapeError("cos_cache", f"cos_cache rotates {2 * pairs} channels, but must rotate 2 to {dim}")
    positions = step.positions
    if position_ids is not None:
        exact = as_index_array("position_ids", position_ids)
        check_shape("position_ids", exact, (count, tokens), "[sequences, tokens]")
        real = positions.values.reshape(count, tokens) >= 0
        if step.first_prompt and real.any():
            allowed = (
                f"a prompt of {step.longest} tokens that starts there must end within cos_cache's {known} positions"
            )
            first = check_range("position_ids", exact[:1, :1], known - step.longest + 1, allowed)
            exact = first + np.arange(tokens)
        checked = check_range(
            "position_ids", np.where(real, exact, 0), known, describe_range("cos_cache", "positions", known)
        )
        positions = Indices(np.where(real, checked, -1).ravel())
    elif step.longest > known:
        raise BoundsError("cos_cache", f"cos_cache has {known} positions, but a sequence has {step.longest} tokens")
    return _Rotary(positions, cos[:, None], sin[:, None], interleaved)


def _as_sinks(query: Array, head_sink: Any) -> Array | None:
    """A smooth softmax is one with sinks of 0."""
    sinks = np.zeros(query.shape[2], np.float32) if head_sink is None else head_sink
    try:
        return check_scoring(tokens_first(query), 0, None, True, None, None, None, sinks, None).sinks
    except InvalidArgumentError as error:
        raise type(error)("head_sink", error.reason.replace("sinks", "head_sink")) from None


def _as_scoring(query: Array, options: Attributes, step: CachePlan, head_sink: Any, attention_bias: Any) -> Scoring:
    bias = None if attention_bias is None else as_bias("attention_bias", attention_bias, query)
    if bias is not None and bias.shape[3] < step.longest:
        reason = f"attention_bias has {bias.shape[3]} columns, but a sequence has {step.longest} tokens"
        raise ShapeError("attention_bias", reason)
    sinks = _as_sinks(query, head_sink) if options.smooth or head_sink is not None else None
    scale = options.scale or query.shape[3] ** -0.5
    return Scoring(scale, max(options.left, 0), options.right, options.softcap, None, sinks, bias)


def _new_cache(like: Array, capacity: int, stores: tuple[Storage, Storage]) -> list[Array]:
    count, _, heads, dim = like.shape
    zeros = backends[like.device].zeros
    return [tokens_first(zeros((count, heads, capacity, dim), storage.format.dtype)) for storage in stores]


def _copy(sources: list[Array], targets: list[Array], slots: Indices) -> None:
    """Keys and values, which take one launch if they have one dtype."""
    (key, value), (keys, values), scatter = sources, targets, backends[sources[0].device].scatter
    if key.dtype == value.dtype:
        scatter(key, value, keys, values, slots)
    else:
        scatter(key, key[..., :0], keys, keys[..., :0], slots)
        scatter(value, value[..., :0], values, values[..., :0], slots)


def _evict(rows: list[Array], dropped: np.ndarray, kept: np.ndarray) -> None:
    """Move the kept rows to the front, in the sequences that drop any: all of those drop equally many."""
    (count, capacity, *_), shift = rows[0].shape, int(dropped.max())
    empty, moved = backends[rows[0].device].empty, np.where(dropped > 0, kept, 0)
    for first in range(0, int(moved.max()), _MOVED_ROWS):
        part = [each[:, shift + first :][:, :_MOVED_ROWS] for each in rows]
        staged, size = [empty(each.shape, each.dtype) for each in part], part[0].shape[1]  # it may overlap its target
        _copy(part, staged, Indices(np.arange(count * size)))
        _copy(staged, rows, runs(np.arange(count) * capacity + first, size, stop=moved - first))


def _append(
    new: list[Array], past: list[Array], stores: tuple[Storage, Storage], step: CachePlan, in_place: bool
) -> list[Array]:
    """The rows that attention reads."""
    rows = past
    if not in_place or step.survivors is not None:
        rows, start = _new_cache(new[0], step.capacity, stores), 0 if step.dropped is None else step.dropped
        if most := int((start + step.kept).max(initial=0)):
            firsts = np.arange(len(step.kept)) * step.capacity
            _copy([each[:, :most] for each in past], rows, runs(firsts, most, start, start + step.kept))
    elif step.dropped is not None:
        _evict(rows, step.dropped, step.kept)
    if new[0].size and step.capacity:
        if stores[0].scales is None and stores[1].scales is None:
            _copy(new, rows, step.slots)
        else:
            for storage, tokens, target in zip(stores, new, rows, strict=True):
                storage.store(tokens, target, step.slots)
    return rows


def _attend(
    query: Array, rows: list[Array], stores: tuple[Storage, Storage], step: CachePlan, scoring: Scoring, out: Array
) -> Array:
    """Returns the query as the stored keys meet it."""
    backend, (keys, values) = backends[query.device], stores
    if keys.per_channel:
        given, query = query, backend.empty(query.shape, FLOAT32.dtype)
        backend.transform(given, keys.channel_scales(given), query, None)
    sums = backend.zeros(out.shape, FLOAT32.dtype) if values.per_channel else out
    attend(query, keys.plane(rows[0]), values.plane(rows[1]), step.sequences, scoring, sums)
    if values.per_channel:
        backend.transform(sums, values.channel_scales(out), out, None)
    return query


def group_query_attention(
    query: Any,
    key: Any = None,
    value: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    seqlens_k: Any = None,
    total_sequence_length: Any = None,
    cos_cache: Any = None,
    sin_cache: Any = None,
    position_ids: Any = None,
    attention_bias: Any = None,
    head_sink: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    q_norm_weight: Any = None,
    k_norm_weight: Any = None,
    query_seqlens: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
    qk_norm_epsilon: float | None = None,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    in_place: bool = False,
) -> tuple[Any, ...]:
    """ONNX Runtime's operator. Returns `(output, present_key, present_value)`, and with `qk_output` also the scores.

    `query` and `output` are `[B, S, H * D]`, and `key` and `value` `[B, S, G * D]`; without those two, `query` is
    `[B, S, (H + 2 * G) * D]`. The past is `[B, G, C, D]`. The present is a copy with `max(C, total_sequence_length)`
    rows, or with `in_place` the past itself. `seqlens_k` `[B]` is each length after this step, less one. The first
    `query_seqlens[b]` of a sequence's S tokens are real, by default as many as it has; the others' output is zeros.

    The tables are `[positions, pairs]`, `position_ids` `[B, S]`, `head_sink` `[H]`, `attention_bias`
    `[B or 1, H or 1, S, total_sequence_length]`, and the scores likewise for every sequence and head. An int8 or
    float8_e4m3fn cache has scales `[1]` or `[1, G, 1, D]`. A window counts the token itself.
    """
    for arg, given in ("q_norm_weight", q_norm_weight), ("k_norm_weight", k_norm_weight):
        if given is not None:
            raise not_implemented(arg, "normalised queries and keys")
    options = checked_once(
        check_attributes,
        *(num_heads, kv_num_heads, scale, causal, local_window_size, softcap, do_rotary, rotary_interleaved),
        *(smooth_softmax, qk_output, k_quant_type, v_quant_type, kv_cache_bit_width, sliding_window_cache, in_place),
        *(qk_norm_epsilon, q_norm_epsilon, k_norm_epsilon),
    )
    query, key, value = _as_tokens(query, key, value, options.heads, options.kv_heads)
    device, (count, tokens, heads, dim) = query.device, query.shape
    in_place, window, appends, past = options.in_place, options.cache_window, key.shape[1] == tokens, []
    if both_or_neither("past_key", past_key, "past_value", past_value):
        past = [as_array("past_key", past_key, device), as_array("past_value", past_value, device)]
    elif in_place:
        raise InvalidArgumentError("in_place", "in_place needs past_key and past_value to write to")
    stores = (
        check_storage("k", options.k_quant_type, k_scale, "past_key", past[0] if past else None, key),
        check_storage("v", options.v_quant_type, v_scale, "past_value", past[1] if past else None, value),
    )
    past_capacity = _check_past(past, key, stores) if past else 0
    if window > past_capacity:
        reason = f"local_window_size is {local_window_size}, but the sliding-window cache has {past_capacity} rows"
        raise BoundsError("local_window_size", reason)
    if window and (options.qk_output or attention_bias is not None or not appends):
        raise not_implemented("sliding_window_cache", "a window's cache with attention_bias, qk_output or no new keys")

    total = as_size("total_sequence_length", as_one_integer("total_sequence_length", total_sequence_length), least=0)
    lengths = frozen("seqlens_k", seqlens_k), None if query_seqlens is None else frozen("query_seqlens", query_seqlens)
    request = Request(*lengths, total, count, tokens, appends, past_capacity, in_place, window, options.left >= 0)
    step = remembered(plan_step, request)
    check_reach(device, "seqlens_k", step.most_held, "query", tokens * heads // options.kv_heads)
    if options.qk_output and total < step.longest:
        reason = f"total_sequence_length is {total}, but the scores need a column for each of {step.longest} tokens"
        raise BoundsError("total_sequence_length", reason)
    scoring = _as_scoring(query, options, step, head_sink, attention_bias)
    rotary = None
    if options.rotary:
        rotary = _as_rotary(query, step, cos_cache, sin_cache, position_ids, options.interleaved)
    if in_place:
        arguments = {
            "query": query,
            "key": key,
            "value": value,
            "seqlens_k": seqlens_k,
            "total_sequence_length": total_sequence_length,
            "cos_cache": rotary and rotary.cos,
            "sin_cache": rotary and rotary.sin,
            "position_ids": position_ids,
            "attention_bias": scoring.mask,
            "head_sink": head_sink,
            "k_scale": k_scale,
            "v_scale": v_scale,
            "query_seqlens": query_seqlens,
        }
        check_destinations(device, {"past_key": past[0], "past_value": past[1]}, arguments)

    backend, past = backends[device], list(map(tokens_first, past))
    out = (backend.zeros if step.padded else backend.empty)((count, tokens, heads * dim), query.dtype)
    scores = backend.zeros((count, heads, tokens, total), query.dtype) if options.qk_output else None
    if rotary:
        query, key = rotary.rotated(query), rotary.rotated(key)
    present = rows = _append([key, value], past, stores, step, in_place)
    if not step.idle:
        query = _attend(query, rows, stores, step, scoring, out.reshape(query.shape))
        if scores is not None:
            unseen = None if options.qk_output == AFTER_SOFTMAX else 0.0
            backend.attention_scores(
                query, stores[0].plane(rows[0]), step.sequences, scoring, unseen, tokens_first(scores)
            )
    if step.survivors is not None:
        present = past if in_place else _new_cache(key, past_capacity, stores)
        _copy(rows, present, step.survivors)
    outputs = (out, past_key, past_value) if in_place else (out, *map(tokens_first, present))
    return outputs if scores is None else (*outputs, scores)
