"""Every operation in plain NumPy: the definition that the kernels are tested against.

The functions take the same arguments as their namesakes in `numkv`, on the host, and return unrounded float64.
They are slow and check nothing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from numkv.reference._policies import SnapKV
from numkv.reference._storage import float64, halves, scatter

if TYPE_CHECKING:
    from numkv.paged.batch import Batch
    from numkv.paged.cache import PagedCache

__all__ = [
    "SnapKV",
    "apply_rope",
    "attention",
    "attention_mass",
    "copy_blocks",
    "kv_cache_update",
    "merge_attention",
    "paged_attention",
    "read_kv",
    "reshape_and_cache",
    "rope_tables",
    "shard_heads",
    "write_kv",
]


def kv_cache_update(
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    new_k: np.ndarray,
    new_v: np.ndarray,
    position: ArrayLike,
    *,
    circular: bool = False,
) -> None:
    """Write rows `[B, G, S, D]` into caches `[B, G, capacity, D]`, from `position`."""
    num_seqs, _, capacity, _ = k_cache.shape
    for seq, start in enumerate(np.broadcast_to(position, num_seqs).tolist()):
        for token in range(new_k.shape[2]):
            row = (start + token) % capacity if circular else start + token
            k_cache[seq, :, row] = new_k[seq, :, token]
            v_cache[seq, :, row] = new_v[seq, :, token]


def reshape_and_cache(
    key: np.ndarray,
    value: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    slot_mapping: ArrayLike,
    block_size: int | None = None,
    *,
    layout: str = "NHD",
    pad_slot: int | None = None,
) -> None:
    """Write `key[t]` and `value[t]`, both `[G, D]`, to slot `slot_mapping[t]`."""
    slots = _slots(slot_mapping)
    kept = slots != pad_slot
    scatter(key_cache, layout, slots[kept], key[kept])
    scatter(value_cache, layout, slots[kept], value[kept])


def write_kv(
    key: np.ndarray,
    value: np.ndarray | None,
    cache: PagedCache,
    slots: ArrayLike | Batch,
    *,
    pad_slot: int | None = None,
) -> None:
    """Convert rows `[T, G, D]` to the cache's format and store them. A latent cache takes `value=None`."""
    slots = _slots(slots)
    kept = slots != pad_slot
    given = [key] if value is None else [key, value]
    for rows, half in zip(given, halves(cache), strict=True):
        half.write(slots[kept], rows[kept])


def read_kv(cache: PagedCache, slots: ArrayLike | Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys `[T, G, D]` and values `[T, G, Dv]` that the slots stand for."""
    rows = [half.read(_slots(slots)) for half in halves(cache)]
    return rows[0], rows[0][..., : cache.value_dim].copy() if cache.latent else rows[1]


def copy_blocks(cache: PagedCache, src: ArrayLike, dst: ArrayLike, *, target: PagedCache | None = None) -> None:
    """Copy block `src[i]` to block `dst[i]`, scales included, in `cache` or into `target`."""
    target = cache if target is None else target
    src_slots, dst_slots = (
        (_slots(blocks)[:, None] * cache.block_size + np.arange(cache.block_size)).ravel() for blocks in (src, dst)
    )
    for source, destination in zip(halves(cache), halves(target), strict=True):
        source.copy_to(destination, src_slots, dst_slots)


def paged_attention(
    query: np.ndarray,
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: np.ndarray | None = None,
    out: np.ndarray | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend queries `[T, H, D]` to their sequences. Return `[T, H, Dv]`, or that and the lse `[T, H]`."""
    result = np.zeros((*query.shape[:2], cache.value_dim))
    lse = np.zeros(query.shape[:2])
    mask = None if mask is None else np.broadcast_to(mask, (*query.shape[:2], batch.max_seq_len))
    for seq, tokens in enumerate(_token_ranges(batch)):
        key, value = _read_sequence(cache, batch, seq)
        seq_mask = None if mask is None else mask[tokens]
        result[tokens], lse[tokens], _ = _attend(
            query[tokens], key, value, scale, causal, sliding_window, softcap, alibi_slopes, sinks, seq_mask
        )
    _fill(out, result)
    return (result, lse) if return_lse else result


def attention(
    query: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    seq_lens: ArrayLike | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: np.ndarray | None = None,
    out: np.ndarray | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend queries `[B, H, S, D]` to caches `[B, G, capacity, D]`. Return `[B, H, S, Dv]`, or that and the lse."""
    num_seqs, _, capacity, value_dim = v_cache.shape
    result = np.zeros((*query.shape[:3], value_dim))
    lse = np.zeros(query.shape[:3])
    mask = None if mask is None else np.broadcast_to(mask, (*query.shape[:3], capacity))
    for seq, length in enumerate(np.broadcast_to(capacity if seq_lens is None else seq_lens, num_seqs)):
        key, value = (float64(cache[seq, :, :length]).swapaxes(0, 1) for cache in (k_cache, v_cache))
        seq_mask = None if mask is None else mask[seq].swapaxes(0, 1)
        seq_result, seq_lse, _ = _attend(
            query[seq].swapaxes(0, 1), key, value, scale, causal, sliding_window, softcap, alibi_slopes, sinks, seq_mask
        )
        result[seq], lse[seq] = seq_result.swapaxes(0, 1), seq_lse.T
    _fill(out, result)
    return (result, lse) if return_lse else result


def attention_mass(
    query: np.ndarray,
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """Return each key's softmax weight `[B, G, max_seq_len]`, summed over queries and the heads of its group."""
    mass = np.zeros((len(batch.seq_lens), cache.num_kv_heads, batch.max_seq_len))
    mask = None if mask is None else np.broadcast_to(mask, (*query.shape[:2], batch.max_seq_len))
    for seq, tokens in enumerate(_token_ranges(batch)):
        key, value = _read_sequence(cache, batch, seq)
        seq_mask = None if mask is None else mask[tokens]
        _, _, mass[seq, :, : len(key)] = _attend(
            query[tokens], key, value, scale, causal, sliding_window, softcap, alibi_slopes, sinks, seq_mask
        )
    return mass


def merge_attention(outputs: Sequence[np.ndarray], lses: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Join outputs `[..., Dv]` and lses `[...]` that were computed over disjoint sets of keys."""
    part_lses = np.stack([float64(lse) for lse in lses], axis=-1)
    parts = np.stack([float64(output) for output in outputs], axis=-2)
    parts[part_lses == -np.inf] = 0  # An empty part counts for nothing, whatever it holds.
    weights, lse = _softmax(part_lses)
    return (weights[..., None] * parts).sum(axis=-2), lse


def rope_tables(
    rotary_dim: int | None,
    max_position: int,
    *,
    theta: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    head_dim: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines and sines `[max_position, rotary_dim // 2]`, with Hugging Face's `rope_parameters`."""
    scaling = {name: value for name, value in (scaling or {}).items() if value is not None}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    context = scaling.get("max_position_embeddings", max(max_position, 1))
    original = scaling.setdefault("original_max_position_embeddings", context)
    factor = scaling.setdefault("factor", 1 if kind == "proportional" else context / original)
    proportion = scaling.get("partial_rotary_factor", 1)
    dim = rotary_dim or int((head_dim or 0) * (1 if kind == "proportional" else proportion))
    theta = scaling.get("rope_theta") or theta
    if kind == "dynamic" and dim > 2:
        theta *= (factor * max(max_position, context) / context - (factor - 1)) ** (dim / (dim - 2))
    frequencies = float(theta) ** (-np.arange(0, dim, 2) / dim)
    amplitude = 1.0
    if kind in ("longrope", "su"):
        frequencies /= scaling["long_factor" if max_position > original else "short_factor"]
        amplitude = scaling.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    elif kind not in ("default", "mrope", "dynamic"):
        # Each kind says how much of a pair's frequency is slowed down by the factor.
        slowed = np.ones_like(frequencies)
        if kind == "proportional":
            frequencies[int(proportion * dim // 2) :] = 0
        elif kind == "llama3":
            turns = original * frequencies / (2 * math.pi)
            slowed = 1 - _ramp(turns, scaling["low_freq_factor"], scaling["high_freq_factor"])
        elif kind == "yarn":
            slowed = _ramp(np.arange(len(frequencies)), *_yarn_pair_range(dim, theta, scaling))
            amplitude = _yarn_amplitude(scaling)
        elif kind != "linear":
            raise NotImplementedError(f"rope scaling {kind!r}")
        frequencies = frequencies * (1 - slowed + slowed / factor)
    angles = np.outer(np.arange(max_position), frequencies)
    return amplitude * np.cos(angles), amplitude * np.sin(angles)


def apply_rope(
    x: np.ndarray,
    positions: ArrayLike,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    interleaved: bool = False,
    sections: ArrayLike | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Rotate pairs of the leading channels of `x`, `[T, heads, D]`, by each token's angles."""
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    rows = np.asarray(positions, np.int64)
    rows = rows[:, None] if sections is None else np.repeat(rows, np.asarray(sections), axis=0).T
    cos, sin = float64(cos[rows, pairs])[:, None], float64(sin[rows, pairs])[:, None]
    result = float64(x)
    a, b = result[..., first], result[..., second]
    result[..., first] = a * cos - b * sin
    result[..., second] = b * cos + a * sin
    _fill(out, result)
    return result


def shard_heads(num_heads: int, num_kv_heads: int, rank: int, world_size: int) -> tuple[slice, slice]:
    """Return a rank's equal share of the query heads, and the KV heads that those read."""
    share, group = num_heads // world_size, num_heads // num_kv_heads
    first, last = rank * share, (rank + 1) * share - 1
    return slice(first, last + 1), slice(first // group, last // group + 1)


def _attend(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    scale: float | None,
    causal: bool,
    sliding_window: int | None,
    softcap: float | None,
    alibi_slopes: ArrayLike | None,
    sinks: ArrayLike | None,
    mask: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Attend one sequence's last queries `[S, H, D]` to its keys `[L, G, D]`. Return the output, lse and mass."""
    num_queries, num_heads, head_dim = query.shape
    length, num_kv_heads, value_dim = value.shape
    grouped = (num_kv_heads, num_heads // num_kv_heads)
    scale = head_dim**-0.5 if scale is None else scale
    sink_logits = np.full(num_heads, -np.inf) if sinks is None else float64(sinks)

    result = np.zeros((num_queries, num_heads, value_dim))
    lse = np.zeros((num_queries, num_heads))
    mass = np.zeros((num_kv_heads, length))
    for token, position in enumerate(range(length - num_queries, length)):
        start = 0 if sliding_window is None else max(position - int(sliding_window) + 1, 0)
        stop = max(position + 1, 0) if causal else length
        seen = slice(start, stop)

        scores = float64(query[token]).reshape(*grouped, head_dim) @ key[seen].transpose(1, 2, 0)
        scores = scale * scores.reshape(num_heads, stop - start)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= np.outer(float64(alibi_slopes), np.abs(position - np.arange(start, stop)))
        if mask is not None:
            row = mask[token, :, seen]
            scores = np.where(row, scores, -np.inf) if mask.dtype == bool else scores + float64(row)

        weights, lse[token] = _softmax(np.column_stack([scores, sink_logits]))
        weights = weights[:, :-1].reshape(*grouped, stop - start)
        result[token] = (weights @ value[seen].swapaxes(0, 1)).reshape(num_heads, value_dim)
        mass[:, seen] += weights.sum(axis=1)
    return result, lse, mass


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and the log-sum-exp along the last axis: zeros and -inf where every logit is -inf."""
    peak = logits.max(axis=-1, keepdims=True)
    empty = peak == -np.inf
    weights = np.exp(logits - np.where(empty, 0, peak))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total, (peak + np.log(total))[..., 0]


def _token_ranges(batch: Batch) -> list[slice]:
    stops = np.cumsum(batch.query_lens)
    return [slice(stop - count, stop) for stop, count in zip(stops, batch.query_lens, strict=True)]


def _read_sequence(cache: PagedCache, batch: Batch, seq: int) -> tuple[np.ndarray, np.ndarray]:
    entries, offsets = np.divmod(np.arange(batch.seq_lens[seq]), cache.block_size)
    return read_kv(cache, batch.block_tables[seq, entries] * cache.block_size + offsets)


def _slots(slots: Any) -> np.ndarray:
    return np.asarray(getattr(slots, "slot_mapping", slots), np.int64)


def _ramp(x: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Rise in a line from 0 at `start` to 1 at `stop`; a step where the two are equal."""
    return (x > start).astype(np.float64) if start == stop else np.clip((x - start) / (stop - start), 0, 1)


def _yarn_pair_range(rotary_dim: int, theta: float, scaling: Mapping[str, Any]) -> tuple[float, float]:
    """Return the pairs that turn `beta_fast` and `beta_slow` times within the original context."""
    context = scaling["original_max_position_embeddings"]
    fast, slow = (
        rotary_dim / 2 * math.log(context / (2 * math.pi * turns), theta)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), min(slow, rotary_dim - 1)


def _yarn_amplitude(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def _fill(out: np.ndarray | None, result: np.ndarray) -> None:
    if out is not None:
        out[...] = result.astype(out.dtype)
