"""`GroupQueryAttention`'s lengths: from a mask, and to the places that a step reads and writes."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.arrays import check_axes, check_shape
from numkv.checks.indices import refuse_first
from numkv.checks.scalars import is_real_dtype
from numkv.compat._shared import Frozen, dense_sequences, runs, thawed
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.operands import UNBOUNDED, Indices, Sequences
from numkv.interop.views import as_array, is_array, on_host


def lengths_from_mask(attention_mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """`(seqlens_k, total_sequence_length)` for `group_query_attention`: int32 `[B]` and a scalar, on the host.

    `attention_mask` is `[B, total]`, with ones for each sequence's tokens, cached and new, and then zeros.
    """
    arg = "attention_mask"
    try:
        mask = on_host(as_array(arg, attention_mask)) if is_array(attention_mask) else np.array(attention_mask)
    except InvalidArgumentError:
        raise
    except ValueError:
        raise ShapeError(arg, f"{arg} has rows of different lengths") from None
    if mask.dtype != bool and not is_real_dtype(mask.dtype):
        raise DTypeError(arg, f"{arg} has dtype {mask.dtype}, but must be booleans or numbers")
    check_axes(arg, mask, "[sequences, tokens]", 2)
    real = mask == 1
    if (wrong := ~real & (mask != 0)).any():
        raise InvalidArgumentError(arg, refuse_first(arg, mask, wrong, "must be 0 or 1").reason)
    if (resumes := real[:, 1:] > real[:, :-1]).any():
        row, column = np.argwhere(resumes)[0]
        fault = "a gap" if real[row, 0] else "left padding"
        reason = f"{arg}[{row}] has {fault} before column {column + 1}, but only right padding can be told by lengths"
        raise InvalidArgumentError(arg, reason)
    return real.sum(axis=1, dtype=np.int32) - 1, np.array(mask.shape[1], np.int32)


class Request(NamedTuple):
    """`last` is `seqlens_k`, and `window` is that of a sliding-window cache, or 0."""

    last: Frozen
    query_lens: Frozen | None
    total: int
    sequences: int
    tokens: int
    appends: bool
    past_capacity: int
    in_place: bool
    window: int
    sees_keys: bool


class CachePlan(NamedTuple):
    """Attention reads a buffer of `capacity` rows, in which `kept` past tokens are followed by the new ones.

    A sliding-window cache evicts its first `dropped` rows before a single new token, which sees none of them. If it
    evicts for several, the buffer is not the present, and `survivors` are its tokens' slots there.
    """

    sequences: Sequences
    slots: Indices
    positions: Indices
    capacity: int
    kept: np.ndarray
    dropped: np.ndarray | None
    survivors: Indices | None
    longest: int
    most_held: int
    padded: bool
    idle: bool
    first_prompt: bool


def _as_lengths(arg: str, given: Frozen, count: int, least: int, most: int) -> np.ndarray:
    exact = thawed(given)
    if exact.shape not in ((count, 1), (1, count)):
        check_shape(arg, exact, (count,), "one for each sequence")
    if (wrong := (exact < least) | (exact > most)).any():
        raise refuse_first(arg, exact, wrong, f"must be from {least} to {most}")
    return exact.astype(np.int64).ravel()


def _evicted(lengths: np.ndarray, request: Request) -> np.ndarray:
    """How many of so many tokens have left a sliding-window cache, which drops all that it can when it is full."""
    if not request.window:
        return np.zeros_like(lengths)
    at_once = request.past_capacity - request.window + 1
    return -(-np.maximum(lengths - request.past_capacity, 0) // at_once) * at_once


def _query_lens(request: Request, last: np.ndarray, first_prompt: bool) -> np.ndarray:
    tokens, most = request.tokens, np.minimum(last + 1, request.tokens)
    if request.query_lens is not None:
        given = _as_lengths("query_seqlens", request.query_lens, len(last), 0, tokens)
        if (wrong := given > most).any():
            raise refuse_first(
                "query_seqlens", given, wrong, f"the sequence has {most[np.argmax(wrong)]} tokens in all"
            )
        return given
    if (continued := last >= tokens).any() and request.appends:
        if first_prompt:
            allowed = f"total_sequence_length is the query's {tokens} tokens, which marks a first prompt"
            raise refuse_first("seqlens_k", last, continued, allowed)
        if tokens > 1 and len(last) > 1:
            reason = f"query_seqlens must say how many of the {tokens} tokens are padding when a batch has past context"
            raise InvalidArgumentError("query_seqlens", reason)
    return most


def plan_step(request: Request) -> CachePlan:
    last = _as_lengths("seqlens_k", request.last, request.sequences, -1, UNBOUNDED - 2)
    tokens, past_capacity = request.tokens, request.past_capacity
    first_prompt = request.query_lens is None and request.total == tokens
    lengths, queries = last + 1, _query_lens(request, last, first_prompt)
    before = lengths - queries if request.appends else lengths
    gone, going = _evicted(before, request), _evicted(lengths, request)
    dropped = going - gone if tokens == 1 and (going > gone).any() else None
    gone = gone if dropped is None else going
    kept, held = before - gone, lengths - gone
    capacity = past_capacity if request.in_place or request.window else max(past_capacity, request.total)
    if (wrong := lengths - going > capacity).any():
        raise refuse_first("seqlens_k", last, wrong, f"the present holds {capacity} tokens, so it must be below that")
    if (wrong := kept > past_capacity).any():
        allowed = f"that leaves {kept[np.argmax(wrong)]} past tokens, and past_key holds {past_capacity}"
        raise refuse_first("seqlens_k", last, wrong, allowed)
    if capacity * len(last) >= 2**60:
        raise BoundsError("total_sequence_length", f"total_sequence_length is {request.total}, which overflows 64 bits")

    blocks, survivors = np.arange(len(last)), None
    if (going > gone).any():
        capacity = int(held.max())
        survivors = runs(blocks * past_capacity, capacity, going - gone, held)
    return CachePlan(
        sequences=dense_sequences(len(last), held if request.sees_keys else 0, queries, held - queries),
        slots=runs(blocks * capacity + kept, tokens, stop=queries),
        positions=runs(lengths - queries, tokens, stop=queries),
        capacity=capacity,
        kept=kept,
        dropped=dropped,
        survivors=survivors,
        longest=int(lengths.max(initial=0)),
        most_held=int(held.max(initial=0)),
        padded=bool((queries < tokens).any()),
        idle=not queries.any(),
        first_prompt=first_prompt,
    )
