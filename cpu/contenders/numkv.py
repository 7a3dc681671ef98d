"""numkv through its public API. The Batch is built outside the timing, as layers share it."""

import numpy as np
from inputs import DTYPES, draw, is_new, paging
from rows import FORMATS, Work

import numkv
from contenders import Case, replicate, rotate

VERSION = numkv.__version__
BLOCK_SIZE = 16


def prepare(work: Work, dtype: str, layout: str | None = None) -> Case:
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
