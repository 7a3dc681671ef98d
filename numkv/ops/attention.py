"""Attention on paged and on contiguous caches."""

import functools
from typing import Any

import numpy as np

from numkv.checks.arrays import (
    arrays_among,
    as_out,
    check_axes,
    check_destination,
    check_heads_and_channels,
    check_shape,
)
from numkv.checks.indices import as_vector, check_range
from numkv.checks.scalars import as_flag
from numkv.core.backend import HOST
from numkv.core.errors import ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT32, FLOAT_FORMATS, format_of, result_dtype
from numkv.core.headroom import require
from numkv.core.operands import Array, Plane, Sequences
from numkv.core.replays import Recorder
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.ops.checked import Outcome, run
from numkv.ops.scoring import check_scoring
from numkv.paged.batch import Batch, check_batch
from numkv.paged.cache import PagedCache, check_cache
from numkv.paged.storage import unit_scale

_LARGE_QUERY = 2**20
# About what a back end's plan takes: a piece for some rows of queries, and for each split of a sequence's keys.
_PLAN_BYTES_PER_ROW, _PLAN_BYTES_PER_SPLIT = 32, 512
_SPLIT_KEYS, _MOST_SPLITS = 512, 16


def _require_plan(rows: int, sequences: int, longest: int) -> None:
    splits = sequences * min(longest // _SPLIT_KEYS + 1, _MOST_SPLITS)
    require("the plan of this step", rows * _PLAN_BYTES_PER_ROW + splits * _PLAN_BYTES_PER_SPLIT)


def _check_heads(query: Array, kv_heads: int, dim: int) -> None:
    heads = query.shape[1]
    if heads % kv_heads or not heads:
        raise ShapeError(
            "query", f"query has {heads} heads, but must have a multiple of the cache's {kv_heads} KV heads"
        )
    if query.shape[-1] != dim:
        raise ShapeError("query", f"query has head size {query.shape[-1]}, but the cache's keys have {dim}")


def _as_query(query: Any, cache: PagedCache, tokens: int) -> Array:
    query = as_array("query", query, cache._device)
    check_axes("query", query, "[tokens, heads, head_dim]", 3)
    if query.shape[0] != tokens:
        raise ShapeError("query", f"query has {query.shape[0]} tokens, but the batch has {tokens}")
    _check_heads(query, cache._geometry.heads, cache._geometry.dim)
    return query


def _as_paged_query(query: Any, cache: PagedCache, batch: Batch) -> Array:
    check_cache("cache", cache)
    check_batch(batch, cache._geometry)
    query = _as_query(query, cache, batch._tokens)
    if not batch._sequences._memo or query.size >= _LARGE_QUERY:
        _require_plan(query.size // query.shape[-1], len(batch._widths), batch._max_seq_len)
    return query


def _results(
    query: Array, value_dim: int, out: Any, return_lse: Any, inputs: dict[str, Any]
) -> tuple[Array, Array | None]:
    """Arrays for the output and, if it is wanted, the log-sum-exp."""
    backend, rows = backends[query.device], query.shape[:-1]
    dtype = result_dtype(format_of("query", query.dtype, FLOAT_FORMATS))
    lse = backend.empty(rows, FLOAT32.dtype) if as_flag("return_lse", return_lse) else None
    if out is None:
        return backend.empty((*rows, value_dim), dtype), lse
    out = as_out(out, (*rows, value_dim), dtype, query.device)
    check_destination("out", out, inputs)
    return out, lse


def _outcome(out: Any, result: Array, lse: Array | None, record: Recorder | None, *inputs: Array) -> Outcome:
    returned = result if out is None else out
    if lse is not None:
        return Outcome((returned, lse))
    new_result = functools.partial(backends[result.device].empty, result.shape, result.dtype)
    return Outcome(returned, record, (result, *inputs), range(1), None, new_result)


def paged_attention(
    query: Any,
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """Attend with a step's queries `[T, H, D]` to their sequences: prefill, decode or any mix. Returns `[T, H, Dv]`.

    For the query at position p and key j, in this order: `s = scale * q.k` (default `D ** -0.5`);
    `s = softcap * tanh(s / softcap)`; `s -= alibi_slopes[h] * abs(p - j)`; `mask`; softmax.

    `causal` keeps `j <= p`, and `sliding_window=W` keeps `j > p - W`: W keys, the token itself included.
    `sinks[h]` is one more logit, in the denominator only. `mask` is boolean (True attends) or additive, and
    broadcasts to `[T, H, max_seq_len]`.

    The result has the query's dtype (float32 for float64). `return_lse` gives `(out, lse)`, with the natural
    log-sum-exp as float32 `[T, H]`. A row that sees no key is zeros, with an lse of -inf or its sink.
    """
    options = scale, causal, sliding_window, softcap, alibi_slopes, sinks, mask, return_lse
    return run(_attend, (out, query), options, cache, batch)


def _attend(
    out: Any,
    query: Any,
    scale: Any,
    causal: Any,
    sliding_window: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    mask: Any,
    return_lse: Any,
    cache: PagedCache,
    batch: Batch,
) -> Outcome:
    query = _as_paged_query(query, cache, batch)
    scoring = check_scoring(
        query, batch._max_seq_len, scale, causal, sliding_window, softcap, alibi_slopes, sinks, mask
    )
    keys, values = cache._keys, cache._values
    inputs = {"query": query, "the cache's keys": keys.rows, "the cache's values": values.rows, "mask": scoring.mask}
    if alibi_slopes is not None or sinks is not None:
        inputs |= arrays_among(query.device, alibi_slopes=alibi_slopes, sinks=sinks)
    result, lse = _results(query, cache._value_dim, out, return_lse, inputs)
    record = None
    if batch._tokens:
        lse_rows = None if lse is None else lse[..., None]
        record = cache._backend.attend(query, keys, values, batch._sequences, scoring, result, lse_rows)
    check_step = functools.partial(_check_step, batch._tokens, batch._tokens * query.shape[1])
    return _outcome(out, result, lse, record, query)._replace(check_step=check_step)


def _check_step(tokens: int, rows: int, cache: PagedCache, batch: Batch) -> Sequences | None:
    check_batch(batch, cache._geometry)
    _require_plan(rows, len(batch._widths), batch._max_seq_len)
    return batch._sequences if batch._tokens == tokens else None


@functools.lru_cache(maxsize=4)
def _dense_sequences(lengths: tuple[int, ...], queries: int) -> Sequences:
    """One block for each sequence. Remembered, so that the layers of a step share a plan as they do with a Batch."""
    seq_lens = np.array(lengths, np.int64)
    tables, query_lens = np.arange(len(lengths), dtype=np.int64), np.full_like(seq_lens, queries)
    return Sequences(tables, tables, seq_lens, query_lens, np.zeros_like(seq_lens), seq_lens - queries)


def _tokens_first(array: Array) -> Array:
    return array.transpose(0, 2, 1, 3)


def attention(
    query: Any,
    k_cache: Any,
    v_cache: Any,
    seq_lens: Any = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """`paged_attention` on contiguous caches `[B, G, capacity, D]`, for queries `[B, H, S, D]`.

    The queries are the last S of each sequence's `seq_lens` tokens, by default the capacity. `mask` broadcasts
    to `[B, H, S, capacity]`. float8 caches have a scale of 1. Returns `[B, H, S, Dv]`, and with
    `return_lse` also `[B, H, S]`.
    """
    options = seq_lens, scale, causal, sliding_window, softcap, alibi_slopes, sinks, mask, return_lse
    return run(_attend_dense, (out, query, k_cache, v_cache), options)


def _attend_dense(
    out: Any,
    query: Any,
    k_cache: Any,
    v_cache: Any,
    seq_lens: Any,
    scale: Any,
    causal: Any,
    sliding_window: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    mask: Any,
    return_lse: Any,
) -> Outcome:
    k_cache = as_array("k_cache", k_cache)
    query, v_cache = as_array("query", query, k_cache.device), as_array("v_cache", v_cache, k_cache.device)
    check_axes("query", query, "[sequences, heads, tokens, head_dim]", 4)
    planes = []
    for arg, array in ("k_cache", k_cache), ("v_cache", v_cache):
        check_axes(arg, array, "[sequences, kv_heads, capacity, head_dim]", 4)
        check_heads_and_channels(arg, array)
        stored = format_of(arg, array.dtype, BARE_FORMATS)
        planes.append(Plane(_tokens_first(array), stored, unit_scale(array.device) if stored.quantised else None))
    sequences, kv_heads, capacity, dim = k_cache.shape
    value_dim = v_cache.shape[3]
    check_shape("v_cache", v_cache, (sequences, kv_heads, capacity, value_dim), "k_cache's, but for the head size")
    if query.shape[0] != sequences:
        raise ShapeError("query", f"query has {query.shape[0]} sequences, but k_cache has {sequences}")
    _check_heads(query, kv_heads, dim)
    _require_plan(query.size // dim, sequences, capacity)
    lengths = [capacity] * sequences
    if seq_lens is not None:
        exact = as_vector("seq_lens", seq_lens, sequences, "sequence")
        lengths = check_range("seq_lens", exact, capacity + 1, f"the cache holds 0 to {capacity} tokens").tolist()
    scoring = check_scoring(query, capacity, scale, causal, sliding_window, softcap, alibi_slopes, sinks, mask)
    inputs = {"query": query, "k_cache": k_cache, "v_cache": v_cache, "mask": scoring.mask}
    inputs |= arrays_among(query.device, seq_lens=seq_lens, alibi_slopes=alibi_slopes, sinks=sinks)
    result, lse = _results(query, value_dim, out, return_lse, inputs)
    record = None
    if result.size:
        record = backends[query.device].attend(
            _tokens_first(query),
            planes[0],
            planes[1],
            _dense_sequences(tuple(lengths), query.shape[2]),
            scoring if scoring.mask is None else scoring._replace(mask=_tokens_first(scoring.mask)),
            _tokens_first(result),
            None if lse is None else _tokens_first(lse[..., None]),
        )
    # No step owns this call's replay, and on a GPU it would keep its plan's memory for ever.
    return _outcome(out, result, lse, record if query.device == HOST else None, query, k_cache, v_cache)


def attention_mass(
    query: Any,
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
) -> Any:
    """Each key's softmax weight, summed over the step's queries and the query heads of its group.

    The options are `paged_attention`'s. Returns float32 `[B, G, max_seq_len]`, with 0 past a sequence's end.
    """
    query = _as_paged_query(query, cache, batch)
    format_of("query", query.dtype, FLOAT_FORMATS)
    scoring = check_scoring(
        query, batch._max_seq_len, scale, causal, sliding_window, softcap, alibi_slopes, sinks, mask
    )
    mass = cache._backend.zeros((len(batch.seq_lens), cache.num_kv_heads, batch.max_seq_len), FLOAT32.dtype)
    if batch._tokens and mass.size:
        cache._backend.attention_mass(query, cache._keys, batch._sequences, scoring, mass)
    return mass
