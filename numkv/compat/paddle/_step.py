"""Paddle's lengths, offsets and block tables: checked against each other, and turned into slots and sequences."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import check_range, describe_range, find_repeat, refuse_first
from numkv.checks.scalars import as_size
from numkv.compat._shared import Frozen, as_one_integer, frozen, remembered, runs, sequences_of, thawed
from numkv.core.errors import BoundsError, InvalidArgumentError, OverlapError, ShapeError
from numkv.core.layouts import Geometry
from numkv.core.operands import Indices, Sequences
from numkv.interop.views import as_array, is_array

_LIMIT = 2**31  # Paddle's indices are int32


def _as_column(arg: str, given: Frozen) -> np.ndarray:
    exact = thawed(given)
    if not exact.ndim or exact.shape[1:] not in ((), (1,)):
        raise ShapeError(arg, f"{arg} has shape {exact.shape}, but must be [n] or [n, 1]")
    return exact.ravel()


def _as_counts(arg: str, column: np.ndarray, count: int, per: str) -> np.ndarray:
    if len(column) != count:
        raise ShapeError(arg, f"{arg} has {len(column)} entries, but must have {count}: {per}")
    return check_range(arg, column, _LIMIT, f"must be from 0 to {_LIMIT - 1}")


def blha_get_max_len(seq_lens_encoder: Any, seq_lens_decoder: Any, batch_size: Any) -> tuple[np.ndarray, np.ndarray]:
    """The largest of the first n of each array of lengths, `[B]` or `[B, 1]`, as two int32 `[1]` on the host.

    n is the length of the array `batch_size`, whose values do not matter; or `batch_size` itself, if it is an integer.
    """
    if isinstance(batch_size, list | tuple):
        count = len(batch_size)
    elif is_array(batch_size):
        shape = as_array("batch_size", batch_size).shape
        if not shape:
            raise ShapeError("batch_size", "batch_size has no axes, but its length is the number of sequences")
        count = shape[0]
    else:
        count = as_size("batch_size", batch_size, least=0)

    def largest(arg: str, given: Any) -> np.ndarray:
        lengths = _as_counts(arg, _as_column(arg, frozen(arg, given))[:count], count, "one for each of batch_size's")
        return np.array([lengths.max(initial=0)], np.int32)

    return largest("seq_lens_encoder", seq_lens_encoder), largest("seq_lens_decoder", seq_lens_decoder)


class Lengths(NamedTuple):
    """The arguments that tell how a step's tokens are packed."""

    seq_lens_encoder: Any
    seq_lens_decoder: Any
    seq_lens_this_time: Any
    padding_offsets: Any
    cum_offsets: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any


class Prefill(NamedTuple):
    """The prompts of a step. Slots and positions have an entry for each token of qkv, or of the prefix caches.

    Attention reads keys that lie one after the other, each a block: qkv's own, or with a prefix `joined_tokens` copies.
    """

    members: np.ndarray
    rows: list[slice]
    longest: int
    positions: Indices
    slots: Indices
    prefix_slots: Indices
    joined_tokens: int
    joined_slots: Indices
    joined_prefix_slots: Indices
    together: Sequences
    apart: list[Sequences]


class Decode(NamedTuple):
    """The decoding sequences of a step, whose tokens are the `rows` of qkv. `gathered` is the reverse of that.

    The others stay in `sequences` without queries, so that masks and scales keep their numbers. `cached` leaves each
    new token out. `own` finds it alone in a block, and `repeated` in one that repeats it up to its place.
    """

    members: np.ndarray
    rows: Indices
    gathered: Indices
    longest: int
    positions: Indices
    slots: Indices
    sequences: Sequences
    cached: Sequences
    own: Sequences
    repeated: Sequences


class BatchPlan(NamedTuple):
    size: int
    prefix: int
    prefill: Prefill | None
    decode: Decode | None
    skips: bool


def _check_equal(arg: str, column: np.ndarray, expected: np.ndarray, per: str, source: str) -> None:
    given = _as_counts(arg, column, len(expected), per)
    if (wrong := given != expected).any():
        raise refuse_first(arg, given, wrong, f"must be {expected[np.argmax(wrong)]}, going by {source}")


def _check_packing(lengths: Lengths, new: np.ndarray, tokens: int, max_seq_len: int) -> None:
    """The offsets say nothing that `new` does not, so any disagreement is a mistake."""
    ends = np.concatenate(([0], new.cumsum()))
    if ends[-1] != tokens:
        raise ShapeError("qkv", f"qkv has {tokens} tokens, but seq_lens_this_time adds up to {ends[-1]}")
    for arg, column in ("cu_seqlens_q", lengths.cu_seqlens_q), ("cu_seqlens_k", lengths.cu_seqlens_k):
        _check_equal(arg, column, ends, "one more than there are sequences", "seq_lens_this_time")
    longest, padded = int(new.max(initial=0)), max_seq_len
    if max_seq_len < 0:
        given = _as_counts("cum_offsets", lengths.cum_offsets, len(new), "one for each sequence")
        padded = max(longest, int(given[1] + new[0]) if len(new) > 1 else 0)
    if not longest <= padded < _LIMIT:
        raise BoundsError("max_seq_len", f"max_seq_len is {padded}, but must be from {longest} to {_LIMIT - 1}")
    offsets, source = np.arange(len(new)) * padded - ends[:-1], f"seq_lens_this_time and a max_seq_len of {padded}"
    _check_equal("cum_offsets", lengths.cum_offsets, offsets, "one for each sequence", source)
    _check_equal("padding_offsets", lengths.padding_offsets, offsets.repeat(new), "one for each token", source)


def _phase(arg: str, longest: int | None, lengths: np.ndarray) -> np.ndarray:
    """The lengths of a phase, or zeros if it is skipped."""
    if longest is not None and longest and longest < lengths.max(initial=0):
        raise BoundsError(arg, f"{arg} is {longest}, but must be 0 to skip the phase, or at least {lengths.max()}")
    return np.zeros_like(lengths) if longest == 0 else lengths


def _check_tables(tables: np.ndarray, held: np.ndarray, cache: Geometry) -> None:
    blocks = -(-held // cache.block_size)
    if (short := blocks > tables.shape[1]).any():
        needs = f"sequence {np.argmax(short)} needs {blocks[np.argmax(short)]} blocks of {cache.block_size} tokens"
        raise BoundsError("block_tables", f"block_tables has {tables.shape[1]} columns, but {needs}")
    used = np.arange(tables.shape[1]) < blocks[:, None]
    if (wrong := used & ((tables < 0) | (tables >= cache.blocks))).any():
        raise refuse_first("block_tables", tables, wrong, describe_range("the cache", "blocks", cache.blocks))


def _slots(tables: np.ndarray, block_size: int, owners: np.ndarray, places: np.ndarray) -> Indices:
    """A negative place has no slot."""
    slots, real = np.full(len(places), -1), places >= 0
    entries, offsets = np.divmod(places[real], block_size)
    slots[real] = tables[owners[real], entries] * block_size + offsets
    return Indices(slots)


def _plan_prefill(prompts: np.ndarray, new: np.ndarray, prefix: int, tables: np.ndarray, block_size: int) -> Prefill:
    every, members, starts = np.arange(len(new)), np.flatnonzero(prompts), new.cumsum() - new
    owners, held = every.repeat(new), np.where(prompts > 0, prefix + prompts, 0)
    positions = np.where(prompts[owners] > 0, np.arange(len(owners)) - starts[owners], -1)
    places = np.where(positions >= 0, prefix + positions, -1)
    first_keys = held.cumsum() - held if prefix else starts
    key_tables = first_keys[members, None] + np.arange(held.max())
    prefix_places = runs(np.zeros_like(new), prefix, stop=held).values
    return Prefill(
        members=members,
        rows=[slice(starts[b], starts[b] + prompts[b]) for b in members],
        longest=int(prompts.max()),
        positions=Indices(positions),
        slots=_slots(tables, block_size, owners, places),
        prefix_slots=_slots(tables, block_size, every.repeat(prefix), prefix_places),
        joined_tokens=int(held.sum()),
        joined_slots=Indices(np.where(places >= 0, first_keys[owners] + places, -1)),
        joined_prefix_slots=runs(first_keys, prefix, stop=held),
        together=sequences_of(key_tables, held[members], prompts[members], starts[members], prefix),
        apart=[sequences_of([row], held[b], prompts[b], 0, prefix) for row, b in zip(key_tables, members, strict=True)],
    )


def _plan_decode(cached: np.ndarray, new: np.ndarray, prefix: int, tables: np.ndarray, block_size: int) -> Decode:
    members, queries = np.flatnonzero(cached), np.minimum(cached, 1)
    rows, numbers, places = (new.cumsum() - new)[members], queries.cumsum() - queries, (prefix + cached) * queries
    gathered = np.full(new.sum(), -1)
    gathered[rows] = np.arange(len(rows))
    return Decode(
        members=members,
        rows=Indices(rows),
        gathered=Indices(gathered),
        longest=int(cached.max()),
        positions=Indices(cached[members]),
        slots=_slots(tables, block_size, members, places[members]),
        sequences=sequences_of(tables, places + queries, queries, numbers, places),
        cached=sequences_of(tables, places, queries, numbers, places),
        own=sequences_of(numbers[:, None], queries, queries, numbers, 0),
        repeated=sequences_of(numbers[:, None], places + queries, queries, numbers, places),
    )


class Packing(NamedTuple):
    """For each sequence: the prompt to prefill, the tokens cached before one to decode, and its tokens in qkv."""

    prompts: tuple[int, ...]
    cached: tuple[int, ...]
    new: tuple[int, ...]
    longest: int


def _check_lengths(given: tuple[Frozen, ...], tokens: int, max_seq_len: int, *most: int | None) -> Packing:
    lengths = Lengths(*map(_as_column, Lengths._fields, given))
    count = len(lengths.seq_lens_encoder)
    prompts, cached, new = (
        _as_counts(arg, column, count, "one for each sequence")
        for arg, column in zip(Lengths._fields[:3], lengths[:3], strict=True)
    )
    # A skipped phase's lengths may be left over from another step, as they are in Paddle's own tests.
    if most[0] == 0:
        new = np.where((cached > 0) & (new == prompts), np.minimum(new, 1), new)
        prompts = np.where((cached > 0) | (new == 0), 0, prompts)
    if most[1] == 0:
        cached = np.where(prompts > 0, 0, cached)
    if (wrong := (prompts > 0) & (cached > 0)).any():
        allowed = "must be 0 beside a prompt in seq_lens_encoder, unless max_enc_len_this_time is 0 to skip the prefill"
        raise InvalidArgumentError("seq_lens_decoder", refuse_first("seq_lens_decoder", cached, wrong, allowed).reason)
    cached = np.where(new > 0, cached, 0)
    _check_equal("seq_lens_this_time", new, prompts + (cached > 0), "", "seq_lens_encoder and seq_lens_decoder")
    _check_packing(lengths, new, tokens, max_seq_len)
    prompts = _phase("max_enc_len_this_time", most[0], prompts)
    cached = _phase("max_dec_len_this_time", most[1], cached)
    longest = int((prompts + cached).max(initial=0))
    return Packing(tuple(prompts.tolist()), tuple(cached.tolist()), tuple(new.tolist()), longest)


def _plan(packing: Packing, block_tables: Frozen, cache: Geometry, prefix: int) -> BatchPlan:
    (prompts, cached, new), tables = np.array(packing[:3], np.int64), thawed(block_tables)
    if tables.ndim != 2 or len(tables) != len(new):
        raise ShapeError("block_tables", f"block_tables has shape {tables.shape}, but must be [{len(new)}, blocks]")
    written = prompts + (cached > 0)
    _check_tables(tables, np.where(written > 0, prefix + cached + written, 0), cache)
    if tables.dtype == object:
        tables = tables.clip(-1, cache.blocks)
    placing = new, prefix, tables.astype(np.int64), cache.block_size
    prefill = _plan_prefill(prompts, *placing) if any(packing.prompts) else None
    decode = _plan_decode(cached, *placing) if any(packing.cached) else None
    parts = [*([prefill.slots, prefill.prefix_slots] if prefill else []), *([decode.slots] if decode else [])]
    slots = np.concatenate([np.zeros(0, np.int64), *(part.values for part in parts)])
    if repeat := find_repeat(slots):
        block, offset = divmod(slots[repeat[0]], cache.block_size)
        raise OverlapError("block_tables", f"block_tables sends two tokens to row {offset} of block {block}")
    return BatchPlan(len(new), prefix, prefill, decode, skips=bool((written < new).any()))


def _as_longest(arg: str, given: Any) -> int | None:
    return None if given is None else as_size(arg, as_one_integer(arg, given), least=0)


def check_step(
    given: Lengths, tables: Any, cache: Geometry, tokens: int, prefix: int, max_seq_len: Any, max_enc: Any, max_dec: Any
) -> BatchPlan:
    lengths = tuple(map(frozen, Lengths._fields, given))
    most = _as_longest("max_enc_len_this_time", max_enc), _as_longest("max_dec_len_this_time", max_dec)
    packing = remembered(_check_lengths, lengths, tokens, as_size("max_seq_len", max_seq_len, least=-1), *most)
    if is_array(tables) and (tables := as_array("block_tables", tables)).ndim == 2:
        tables = tables[:, : (prefix + packing.longest) // cache.block_size + 1]  # the rest grows with the cache
    return remembered(_plan, packing, frozen("block_tables", tables), cache, prefix)
