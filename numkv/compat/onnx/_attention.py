"""`Attention`, of opsets 23 to 25."""

from typing import Any

import numpy as np

from numkv.checks.arrays import check_axes, check_dtype, check_heads_and_channels, check_shape
from numkv.checks.indices import as_vector, check_range
from numkv.checks.scalars import as_flag, as_float, as_size
from numkv.compat._shared import (
    as_choice,
    attend,
    bare_plane,
    both_or_neither,
    check_reach,
    dense_sequences,
    remembered,
    runs,
    split_heads,
    tokens_first,
)
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT_FORMATS, MASK_FORMATS, format_of, result_dtype
from numkv.core.operands import UNBOUNDED, Array, Scoring
from numkv.dispatch import backends
from numkv.interop.views import as_array

_SCALED, _CAPPED, _MASKED, _SOFTMAXED = _QK_MODES = range(4)
_FLOAT_TYPES = 1, 10, 11, 16  # as ONNX numbers them


def as_softcap(given: Any) -> float:
    return 0.0 if given is None or as_float("softcap", given) == 0 else as_float("softcap", given, positive=True)


def as_bias(arg: str, given: Any, query: Array) -> Array:
    """A mask as rows like the query's. The caller checks its columns."""
    mask, (sequences, tokens, heads, _) = as_array(arg, given, query.device), query.shape
    format_of(arg, mask.dtype, MASK_FORMATS)
    wanted = sequences, heads, tokens
    if not 0 < mask.ndim <= 4 or any(
        n not in (1, full) for n, full in zip(mask.shape[-2::-1], wanted[::-1], strict=False)
    ):
        raise ShapeError(arg, f"{arg} has shape {mask.shape}, but must broadcast to {wanted} with an axis of keys")
    return tokens_first(mask[(None,) * (4 - mask.ndim)])


def _as_rows(arg: str, array: Array, axes: int, count_arg: str, count: Any) -> Array:
    check_axes(arg, array, "as many as Q", axes)
    heads = None if count is None else as_size(count_arg, count)
    if axes == 3:
        if heads is None:
            raise InvalidArgumentError(count_arg, f"{count_arg} must be given, since {arg} has 3 axes")
        return split_heads(arg, array, heads)
    check_heads_and_channels(arg, array)
    if heads not in (None, array.shape[1]):
        raise ShapeError(count_arg, f"{count_arg} is {heads}, but {arg} has {array.shape[1]} heads")
    return tokens_first(array)


def _check_sizes(query: Array, key: Array, value: Array) -> None:
    (sequences, _, heads, dim), (key_sequences, _, kv_heads, key_dim) = query.shape, key.shape
    if (key_sequences, key_dim) != (sequences, dim):
        raise ShapeError(
            "K", f"K has {key_sequences} sequences and head size {key_dim}, but Q has {sequences} and {dim}"
        )
    if value.shape[:3] != key.shape[:3]:
        mine, theirs = ("{} sequences of {} tokens and {} heads".format(*each.shape) for each in (value, key))
        raise ShapeError("V", f"V has {mine}, but K has {theirs}")
    if heads % kv_heads:
        raise ShapeError("Q", f"Q has {heads} heads, but must have a multiple of K's {kv_heads}")


def _as_past(arg: str, given: Any, new_arg: str, new: Array, tokens: int | None = None) -> Array:
    past, (sequences, _, heads, dim) = as_array(arg, given, new.device), new.shape
    check_axes(arg, past, "[sequences, kv_heads, tokens, head_dim]", 4)
    shape = sequences, heads, past.shape[2] if tokens is None else tokens, dim
    check_shape(arg, past, shape, f"{new_arg}'s sequences, heads and head size, and past_key's tokens")
    check_dtype(arg, past, new.dtype, new_arg)
    return tokens_first(past)


def _joined(past: list[Array], new: list[Array]) -> list[Array]:
    backend, (sequences, before, heads, _) = backends[past[0].device], past[0].shape
    total = before + new[0].shape[1]
    keys, values = (tokens_first(backend.empty((sequences, heads, total, x.shape[3]), x.dtype)) for x in new)
    for (key, value), first in (past, 0), (new, before):
        if key.size:
            backend.scatter(key, value, keys, values, runs(np.arange(sequences) * total + first, key.shape[1]))
    return [keys, values]


def _reach(arg: str, given: Any) -> int:
    size = -1 if given is None else as_size(arg, given, least=-1)
    return UNBOUNDED if size < 0 else min(size, UNBOUNDED)


def attention(
    Q: Any,
    K: Any,
    V: Any,
    attn_mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    nonpad_kv_seqlen: Any = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    return_qk: bool = False,
) -> tuple[Any, ...]:
    """ONNX's `Attention`. Returns `(Y, present_key, present_value)`, and with `return_qk` also `qk_matmul_output`.

    `Q` is `[B, H, S, D]`, `K` `[B, G, L, D]`, `V` `[B, G, L, Dv]` and `Y` `[B, H, S, Dv]`; or, given the numbers of
    heads, they are `[B, tokens, heads * size]`. The past is `[B, G, P, size]`, and the present `[B, G, P + L, size]`:
    without a past, views of `K` and `V`. `attn_mask` broadcasts to `[B, H, S, columns]`, and hides the keys that it
    has no column for, as `nonpad_kv_seqlen` `[B]` does those from it on. The scores are `[B, H, S, P + L]`.

    Query i is at position i + P, or `i + nonpad_kv_seqlen[b] - S`. The softmax is float32, whatever its precision.
    """
    given = as_array("Q", Q)
    device, axes = given.device, given.ndim
    if axes not in (3, 4):
        raise ShapeError("Q", f"Q has shape {given.shape}, but must be [B, H, S, D] or [B, S, H * D]")
    query = _as_rows("Q", given, axes, "q_num_heads", q_num_heads)
    key = _as_rows("K", as_array("K", K, device), axes, "kv_num_heads", kv_num_heads)
    value = _as_rows("V", as_array("V", V, device), axes, "kv_num_heads", kv_num_heads)
    _check_sizes(query, key, value)
    dtype = result_dtype(format_of("Q", query.dtype, FLOAT_FORMATS))
    format_of("K", key.dtype, BARE_FORMATS)
    format_of("V", value.dtype, BARE_FORMATS)
    count, tokens, heads, dim = query.shape

    past, before = [], 0
    if both_or_neither("past_key", past_key, "past_value", past_value):
        past.append(_as_past("past_key", past_key, "K", key))
        before = past[0].shape[1]
        past.append(_as_past("past_value", past_value, "V", value, before))
    total = before + key.shape[1]
    mask = None if attn_mask is None else as_bias("attn_mask", attn_mask, query)
    columns = total if mask is None else mask.shape[3]
    if columns > total:
        raise ShapeError("attn_mask", f"attn_mask has {columns} columns, but there are only {total} keys")
    lengths: Any = columns  # one for all, or a tuple
    offsets: Any = before
    if nonpad_kv_seqlen is not None:
        if past:
            raise InvalidArgumentError("nonpad_kv_seqlen", "nonpad_kv_seqlen cannot be given with past_key")
        exact = as_vector("nonpad_kv_seqlen", nonpad_kv_seqlen, count, "sequence")
        held = check_range("nonpad_kv_seqlen", exact, total + 1, f"K holds 0 to {total} tokens").tolist()
        lengths, offsets = tuple([min(n, columns) for n in held]), tuple([n - tokens for n in held])
    right = _reach("right_window_size", right_window_size)
    scoring = Scoring(
        scale=dim**-0.5 if scale is None else as_float("scale", scale),
        left=_reach("left_window_size", left_window_size),
        right=0 if as_flag("is_causal", is_causal) else right,
        softcap=as_softcap(softcap),
        mask=mask,
    )
    if softmax_precision is not None:
        as_choice("softmax_precision", softmax_precision, _FLOAT_TYPES)
    mode, return_qk = (
        as_choice("qk_matmul_output_mode", qk_matmul_output_mode, _QK_MODES),
        as_flag("return_qk", return_qk),
    )

    check_reach(device, "K", total, "Q", tokens * heads // key.shape[2])

    backend, value_dim = backends[device], value.shape[3]
    if past:
        key, value = _joined(past, [key, value])
    keys, sequences = bare_plane("K", key), remembered(dense_sequences, count, lengths, tokens, offsets)
    out = backend.empty((count, heads, tokens, value_dim) if axes == 4 else (count, tokens, heads * value_dim), dtype)
    if out.size:
        rows = tokens_first(out) if axes == 4 else split_heads("Y", out, heads)
        attend(query, keys, bare_plane("V", value), sequences, scoring, rows)
    outputs = out, tokens_first(key), tokens_first(value)
    if not return_qk:
        return outputs
    if mode < _MASKED:
        sequences = remembered(dense_sequences, count, total, tokens, 0)
        scoring = Scoring(scoring.scale, right=UNBOUNDED, softcap=scoring.softcap if mode == _CAPPED else 0.0)
    scores = backend.empty((count, heads, tokens, total), dtype)
    if scores.size:
        unseen = None if mode == _SOFTMAXED else -np.inf
        backend.attention_scores(query, keys, sequences, scoring, unseen, tokens_first(scores))
    return (*outputs, scores)
