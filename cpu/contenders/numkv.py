"""numkv through its public API. The Batch is built outside the timing, as layers share it."""

import contextlib
from collections.abc import Iterator

import numpy as np
from inputs import DTYPES, draw, is_new, paging
from rows import BY_CHANNEL, FORMATS, Work

import numkv
from contenders import Case, replicate, rotate

VERSION = numkv.__version__
BLOCK_SIZE = 16
_CHUNK = 256


class _AbandonedError(Exception):
    """Leaves a step without keeping its tokens."""


def prepare(work: Work, dtype: str, layout: str | None = None) -> Case:
    if dtype in BY_CHANNEL:
        if layout is not None:
            raise ValueError(f"{FORMATS[dtype].name} has no layout but its own")
        return _managed(work, dtype)
    query, key, value = (x.astype(DTYPES.get(dtype, np.float32)) for x in draw(work))
    table, slots, blocks = paging(work, BLOCK_SIZE)
    new = is_new(work)
    new_key, new_value = key[new], value[new]
    if work.call in ("reshape_and_cache", "kv_cache_update"):
        return _plain_write(work, dtype, new_key, new_value, slots[new])

    batch = numkv.Batch(table, work.lengths, [work.new] * len(work.lengths), block_size=BLOCK_SIZE)
    shape = blocks, BLOCK_SIZE, work.kv_heads, work.head_dim
    first, *others = (
        numkv.PagedCache.allocate(*shape, dtype=FORMATS[dtype].name, layout=layout) for _ in range(work.copies(dtype))
    )
    key[new] = value[new] = 0  # The timed call has to write these itself.
    numkv.write_kv(key, value, first, slots)
    for other in others:
        numkv.copy_blocks(first, np.arange(blocks), np.arange(blocks), target=other)
    following = rotate([first, *others])
    if work.phase == "write":
        return Case(
            lambda: numkv.write_kv(new_key, new_value, following(), batch),
            lambda: np.stack(numkv.read_kv(first, slots[new])),
        )

    query = query.reshape(-1, work.heads, work.head_dim)
    out = np.empty_like(query)

    def attend() -> None:
        cache = following()
        numkv.write_kv(new_key, new_value, cache, batch)
        numkv.paged_attention(query, cache, batch, out=out)

    return Case(attend, lambda: out)


def filled_cache(work: Work, dtype: str, layers: int, spare: int = 0) -> numkv.KVCache:
    """Every layer holds each sequence's tokens but for the new ones, and has room for some `spare` ones more."""
    room = layers * int(work.kv_bytes(dtype) + len(work.lengths) * work.kv_bytes("fp16", 2 * _CHUNK + spare))
    shape = layers, work.kv_heads, work.head_dim
    kv = numkv.KVCache(*shape, max_bytes=room, dtype=FORMATS[dtype].name, prefix_caching=False)
    ends = np.cumsum([length - work.new for length in work.lengths])
    keys, values = (np.split(x[~is_new(work)], ends[:-1]) for x in draw(work)[1:])
    for sequence in range(len(ends)):
        kv.add(sequence, [0])
    for first in range(0, max(work.lengths), _CHUNK):  # in turns, which interleaves the sequences' blocks
        for sequence in (each for each in kv if first < len(keys[each])):
            key, value = keys[sequence][first : first + _CHUNK], values[sequence][first : first + _CHUNK]
            with kv.step({sequence: [0] * len(key)}) as step:
                for layer in range(layers):
                    step.attend(layer, key, key, value, sliding_window=1)  # only the write matters
    return kv


def _managed(work: Work, dtype: str) -> Case:
    """Through a `KVCache` whose layers are the copies. A call is one layer of a step, which is then abandoned."""
    (query, key, value), layers = draw(work), work.copies(dtype)
    kv, query = filled_cache(work, dtype, layers), query.reshape(-1, work.heads, work.head_dim).copy()
    key, value, out = key[is_new(work)], value[is_new(work)], np.empty_like(query)

    def calls() -> Iterator[object]:
        while True:
            with contextlib.suppress(_AbandonedError), kv.step({each: [0] * work.new for each in kv}) as step:
                for layer in range(layers):
                    yield step.attend(layer, query, key, value, out=out)
                raise _AbandonedError

    return Case(calls().__next__, lambda: out)


def _plain_write(work: Work, dtype: str, key: np.ndarray, value: np.ndarray, slots: np.ndarray) -> Case:
    (capacity,), row = work.lengths, (work.kv_heads, work.head_dim)
    store = replicate(np.zeros((2, capacity, *row), key.dtype), work.copies(dtype))
    if work.call == "reshape_and_cache":
        following = rotate(tuple(copy.reshape(2, -1, BLOCK_SIZE, *row)) for copy in store)
        return Case(lambda: numkv.reshape_and_cache(key, value, *following(), slots), lambda: store[0][:, slots])
    store = store.reshape(-1, 2, 1, work.kv_heads, capacity, work.head_dim)
    key, value = (np.ascontiguousarray(x.transpose(1, 0, 2))[None] for x in (key, value))
    following = rotate(tuple(copy) for copy in store)
    return Case(
        lambda: numkv.kv_cache_update(*following(), key, value, 0), lambda: store[0, :, 0].transpose(0, 2, 1, 3)
    )
