"""ONNX Runtime's `GroupQueryAttention`."""

from typing import Any, NamedTuple

import numpy as np

from numkv.arrays import arrays_among, as_array, check_axes, check_destination, check_dtype, check_shape
from numkv.compat._shared import (
    COMPUTE_FORMATS,
    as_choice,
    as_index_array,
    as_one_integer,
    as_tables,
    both_or_neither,
    not_implemented,
    remembered,
    runs,
    split_heads,
    tokens_first,
)
from numkv.compat.onnx._attention import as_bias, as_softcap
from numkv.compat.onnx._lengths import Request, Step, plan_step
from numkv.compat.onnx._storage import Storage, check_storage
from numkv.dispatch import backends
from numkv.errors import BoundsError, InvalidArgumentError, ShapeError
from numkv.formats import FLOAT32, format_of
from numkv.indices import check_range, describe_range, refuse_first
from numkv.operands import UNBOUNDED, Array, Indices, Scoring
from numkv.ops.scoring import check_scoring
from numkv.scalars import as_flag, as_float, as_size

_NO_QK, _BEFORE_SOFTMAX, _AFTER_SOFTMAX = _QK_OUTPUTS = range(3)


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
    if heads % kv_heads:
        raise ShapeError("num_heads", f"num_heads is {heads}, but must be a multiple of kv_num_heads, {kv_heads}")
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


def _check_past(past: list[Array], new: Array, stores: tuple[Storage, Storage]) -> None:
    count, _, heads, dim = new.shape
    for arg, array, storage in zip(("past_key", "past_value"), past, stores, strict=True):
        check_axes(arg, array, "[sequences, kv_heads, capacity, head_dim]", 4)
        check_shape(arg, array, (count, heads, past[0].shape[2], dim), "[sequences, kv_heads, capacity, head_dim]")
        check_dtype(arg, array, storage.format.dtype, "query, unless it is quantised")


def _as_lengths(arg: str, given: Any, count: int, least: int, most: int) -> tuple[int, ...]:
    exact = as_index_array(arg, given)
    if exact.shape != (count, 1):
        check_shape(arg, exact, (count,), "one for each sequence")
    lengths = tuple(exact.ravel().tolist())
    if lengths and (min(lengths) < least or max(lengths) > most):
        raise refuse_first(arg, exact, (exact < least) | (exact > most), f"must be from {least} to {most}")
    return lengths


def _as_rotary(
    query: Array, step: Step, cos_cache: Any, sin_cache: Any, position_ids: Any, interleaved: bool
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


def _as_sinks(query: Array, head_sink: Any, smooth_softmax: Any) -> Array | None:
    smooth = as_choice("smooth_softmax", smooth_softmax, (-1, 0, 1)) == 1
    if head_sink is None and not smooth:
        return None
    sinks = np.zeros(query.shape[2], np.float32) if head_sink is None else head_sink
    try:
        return check_scoring(tokens_first(query), 0, None, True, None, None, None, sinks, None).sinks
    except InvalidArgumentError as error:
        raise type(error)("head_sink", error.reason.replace("sinks", "head_sink")) from None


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


def _append(
    new: list[Array], past: list[Array], stores: tuple[Storage, Storage], step: Step, in_place: bool
) -> list[Array]:
    """The rows that attention reads."""
    rows = past
    if not in_place or step.survivors is not None:
        rows, most = _new_cache(new[0], step.capacity, stores), int(step.kept.max(initial=0))
        if most:
            firsts = np.arange(len(step.kept)) * step.capacity
            _copy([each[:, :most] for each in past], rows, runs(firsts, most, stop=step.kept))
    if new[0].size and step.capacity:
        if stores[0].scales is None and stores[1].scales is None:
            _copy(new, rows, step.slots)
        else:
            for storage, tokens, target in zip(stores, new, rows, strict=True):
                storage.store(tokens, target, step.slots)
    return rows


def _attend(
    query: Array, rows: list[Array], stores: tuple[Storage, Storage], step: Step, scoring: Scoring, out: Array
) -> Array:
    """Returns the query as the stored keys meet it."""
    backend, (keys, values) = backends[query.device], stores
    if keys.per_channel:
        given, query = query, backend.empty(query.shape, FLOAT32.dtype)
        backend.transform(given, keys.channel_scales(given), query, None)
    sums = backend.zeros(out.shape, FLOAT32.dtype) if values.per_channel else out
    backend.attend(query, keys.plane(rows[0]), values.plane(rows[1]), step.sequences, scoring, sums, None)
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
    norms = {"q_norm_weight": q_norm_weight, "k_norm_weight": k_norm_weight}
    for arg, given in norms.items():
        if given is not None:
            raise not_implemented(arg, "normalised queries and keys")
    epsilons = {"qk_norm_epsilon": qk_norm_epsilon, "q_norm_epsilon": q_norm_epsilon, "k_norm_epsilon": k_norm_epsilon}
    for arg, given in epsilons.items():
        if given is not None:  # it belongs to the weights, and exporters write it even without them
            as_float(arg, given, positive=True)
    if as_choice("kv_cache_bit_width", kv_cache_bit_width, (0, 4, 8)) == 4:
        raise not_implemented("kv_cache_bit_width", "a cache of 4 bits")

    query, key, value = _as_tokens(
        query, key, value, as_size("num_heads", num_heads), as_size("kv_num_heads", kv_num_heads)
    )
    device, (count, tokens, heads, dim) = query.device, query.shape
    past = []
    if both_or_neither("past_key", past_key, "past_value", past_value):
        past = [as_array("past_key", past_key, device), as_array("past_value", past_value, device)]
    stores = (
        check_storage("k", k_quant_type, k_scale, "past_key", past[0] if past else None, key),
        check_storage("v", v_quant_type, v_scale, "past_value", past[1] if past else None, value),
    )
    if past:
        _check_past(past, key, stores)
    past_capacity = past[0].shape[2] if past else 0

    causal, in_place = as_flag("causal", causal), as_flag("in_place", in_place)
    window, slides = (
        as_size("local_window_size", local_window_size, least=-1),
        as_flag("sliding_window_cache", sliding_window_cache),
    )
    qk_output = as_choice("qk_output", qk_output, _QK_OUTPUTS)
    if window >= 0 and not causal:
        raise InvalidArgumentError("local_window_size", f"local_window_size is {window}, but must be -1 unless causal")
    if slides and not 0 < window <= past_capacity:
        reason = f"local_window_size is {window}, but a sliding-window cache needs 1 to past_key's {past_capacity} rows"
        raise BoundsError("local_window_size", reason)
    if slides and (qk_output or attention_bias is not None or key.shape[1] != tokens):
        raise not_implemented("sliding_window_cache", "a window's cache with attention_bias, qk_output or no new keys")
    if in_place and not past:
        raise InvalidArgumentError("in_place", "in_place needs past_key and past_value to write to")

    total = as_size("total_sequence_length", as_one_integer("total_sequence_length", total_sequence_length), least=0)
    last = _as_lengths("seqlens_k", seqlens_k, count, -1, UNBOUNDED - 2)
    real = None if query_seqlens is None else _as_lengths("query_seqlens", query_seqlens, count, 0, tokens)
    request = Request(
        last, real, total, tokens, key.shape[1] == tokens, past_capacity, in_place, window * slides, window != 0
    )
    step = remembered(plan_step, request)

    bias = None if attention_bias is None else as_bias("attention_bias", attention_bias, query)
    if bias is not None and bias.shape[3] < step.longest:
        reason = f"attention_bias has {bias.shape[3]} columns, but a sequence has {step.longest} tokens"
        raise ShapeError("attention_bias", reason)
    if qk_output and total < step.longest:
        reason = f"total_sequence_length is {total}, but the scores need a column for each of {step.longest} tokens"
        raise BoundsError("total_sequence_length", reason)
    scoring = Scoring(
        scale=(scale is not None and as_float("scale", scale)) or dim**-0.5,  # 0 also stands for the default
        left=min(window - 1, UNBOUNDED) if window > 0 else UNBOUNDED,
        right=0 if causal else UNBOUNDED,
        softcap=as_softcap(softcap),
        sinks=_as_sinks(query, head_sink, smooth_softmax),
        mask=bias,
    )
    rotary, interleaved = None, as_flag("rotary_interleaved", rotary_interleaved)
    if as_flag("do_rotary", do_rotary):
        rotary = _as_rotary(query, step, cos_cache, sin_cache, position_ids, interleaved)
    if in_place:
        inputs = {"query": query, "key": key, "value": value, "attention_bias": bias}
        inputs |= {"cos_cache": rotary.cos, "sin_cache": rotary.sin} if rotary else {}
        optional = {"seqlens_k": seqlens_k, "total_sequence_length": total_sequence_length, "head_sink": head_sink}
        optional |= {
            "position_ids": position_ids,
            "k_scale": k_scale,
            "v_scale": v_scale,
            "query_seqlens": query_seqlens,
        }
        inputs |= arrays_among(device, **{arg: given for arg, given in optional.items() if given is not None})
        check_destination("past_key", past[0], inputs)
        check_destination("past_value", past[1], inputs | {"past_key": past[0]})

    backend, past = backends[device], list(map(tokens_first, past))
    out = (backend.zeros if step.padded else backend.empty)((count, tokens, heads * dim), query.dtype)
    scores = backend.zeros((count, heads, tokens, total), query.dtype) if qk_output else None
    if rotary:
        query, key = rotary.rotated(query), rotary.rotated(key)
    present = rows = _append([key, value], past, stores, step, in_place)
    if step.sequences.query_lens.any():
        query = _attend(query, rows, stores, step, scoring, out.reshape(query.shape))
        if scores is not None:
            unseen = None if qk_output == _AFTER_SOFTMAX else 0.0
            backend.attention_scores(
                query, stores[0].plane(rows[0]), step.sequences, scoring, unseen, tokens_first(scores)
            )
    if step.survivors is not None:
        present = past if in_place else _new_cache(key, past_capacity, stores)
        _copy(rows, present, step.survivors)
    outputs = (out, past_key, past_value) if in_place else (out, *map(tokens_first, present))
    return outputs if scores is None else (*outputs, scores)
