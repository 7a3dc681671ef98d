"""The work of a call that has been checked: its prompts, and then its decoding sequences."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from numkv.compat._shared import attend
from numkv.compat.paddle._bytes import Scales, planes_of, store_decoded, store_prompts
from numkv.compat.paddle._step import BatchPlan, Decode, Prefill
from numkv.core.formats import ARRAY_FORMATS, FLOAT32
from numkv.core.operands import UNBOUNDED, Array, Indices, Plane, Scoring, Transform
from numkv.dispatch import backends


class Rope(NamedTuple):
    """`table` is `[cos or sin, sequence or 1, position, 1, pair]`."""

    table: Array
    interleaved: bool

    def apply(self, x: Array, positions: Indices, rows: Iterable[tuple[int, slice]], out: Array) -> None:
        """`rows` has each sequence's number and its tokens."""
        rotate, table = backends[x.device].apply_rope, self.table
        if table.shape[1] == 1:
            rotate(x, positions, table[0, 0], table[1, 0], self.interleaved, out)
            return
        for seq, own in rows:
            rotate(x[own], Indices(positions.values[own]), table[0, seq], table[1, seq], self.interleaved, out[own])


class Call(NamedTuple):
    """Every array is rows, as a back end takes them. The lists have keys and then values; `prefixes` may be empty."""

    step: BatchPlan
    heads: int
    caches: list[Array]
    prefixes: list[Array]
    scales: Scales | None
    rope: Rope | None
    mask: Array | None
    tgt_mask: Array | None


def _unquantised(rows: Array) -> Plane:
    return Plane(rows, ARRAY_FORMATS[rows.dtype])


def run_prefill(call: Call, prefill: Prefill, qkv: Array, out: Array) -> None:
    backend, (_, _, kv_heads, dim), prefixes = backends[qkv.device], call.caches[0].shape, call.prefixes
    if call.rope:
        rotated = qkv[:, :-kv_heads]
        call.rope.apply(rotated, prefill.positions, zip(prefill.members, prefill.rows, strict=True), rotated)
    query, key, value = qkv[:, : call.heads], qkv[:, call.heads : -kv_heads], qkv[:, -kv_heads:]
    key_rows, value_rows = key[:, None], value[:, None]
    if prefixes:
        key_rows, value_rows = backend.empty((2, prefill.joined_tokens, 1, kv_heads, dim), qkv.dtype)
        backend.scatter(prefixes[0], prefixes[1], key_rows, value_rows, prefill.joined_prefix_slots)
        backend.scatter(key, value, key_rows, value_rows, prefill.joined_slots)
    keys, values = _unquantised(key_rows), _unquantised(value_rows)
    scoring = Scoring(dim**-0.5, right=UNBOUNDED if prefixes or call.mask is not None else 0)
    if call.mask is None:
        attend(query, keys, values, prefill.together, scoring, out)
    else:  # its rows count from each sequence's start, and those of qkv from the batch's
        for member, rows, sequence in zip(prefill.members, prefill.rows, prefill.apart, strict=True):
            own_mask = call.mask[member if len(call.mask) > 1 else 0]
            attend(query[rows], keys, values, sequence, scoring._replace(mask=own_mask), out[rows])

    if call.scales:
        store_prompts(call.scales, [key, value], prefixes, call.caches, prefill)
        return
    backend.scatter(key, value, call.caches[0], call.caches[1], prefill.slots)
    if prefixes:
        backend.scatter(prefixes[0], prefixes[1], call.caches[0], call.caches[1], prefill.prefix_slots)


def _attend_to_bytes(call: Call, scales: Scales, decode: Decode, query: Array, new: list[Array], out: Array) -> None:
    """A new token meets its own key and value unquantised, so it is a part of its own, merged with the cache's."""
    backend, (tokens, heads, dim) = backends[query.device], query.shape
    parts = backend.empty((2, 1, tokens, heads, dim), FLOAT32.dtype)
    lses = backend.empty((3, 1, tokens, heads, 1), FLOAT32.dtype)
    outputs, sums, scoring = [parts[0], parts[1]], [lses[0], lses[1]], Scoring(dim**-0.5, mask=call.tgt_mask)
    attend(query, *planes_of(scales, call.caches), decode.cached, scoring, outputs[0], sums[0])
    own, key, value = decode.own, new[0][:, None], new[1][:, None]
    if call.tgt_mask is not None:  # At its own place the token meets its column; a window of one hides the repeats.
        shape = tokens, call.step.prefix + decode.longest + 1, *key.shape[2:]
        own, key, value = decode.repeated, np.broadcast_to(key, shape), np.broadcast_to(value, shape)
        scoring = scoring._replace(left=0)
    attend(query, _unquantised(key), _unquantised(value), own, scoring, outputs[1], sums[1])
    backend.merge_attention(outputs, sums, out[None], lses[2])


def run_decode(call: Call, decode: Decode, qkv: Array, out: Array) -> None:
    """Unlike a prefill, it leaves qkv unrotated."""
    backend, (_, _, kv_heads, dim), tokens = backends[qkv.device], call.caches[0].shape, len(decode.members)
    own, own_out = qkv, out
    if tokens < len(qkv):
        own, own_out = (backend.empty((tokens, *each.shape[1:]), qkv.dtype) for each in (qkv, out))
        backend.transform(qkv, Transform(), own, decode.gathered)
    rotated = own[:, :-kv_heads]
    if call.rope:
        given, rotated = rotated, backend.empty(rotated.shape, qkv.dtype)
        rows = ((member, slice(row, row + 1)) for row, member in enumerate(decode.members))
        call.rope.apply(given, decode.positions, rows, rotated)
    query, new = rotated[:, : call.heads], [rotated[:, call.heads :], own[:, -kv_heads:]]
    if call.scales:
        _attend_to_bytes(call, call.scales, decode, query, new, own_out)
        store_decoded(call.scales, new, call.caches, decode)
    else:
        backend.scatter(new[0], new[1], call.caches[0], call.caches[1], decode.slots)
        keys, values = map(_unquantised, call.caches)
        attend(query, keys, values, decode.sequences, Scoring(dim**-0.5, mask=call.tgt_mask), own_out)
    if own_out is not out:
        backend.transform(own_out, Transform(), out, decode.rows)
