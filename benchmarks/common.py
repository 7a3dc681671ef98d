"""One layer of a Llama-3-8B-sized model, on random data."""

import numba  # noqa: F401  (with --launch-method=forkserver it then loads once, not once for each benchmark)
import numpy as np

import numkv

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 16
FORMATS = ["float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "int4"]
LAYOUTS = ["NHD", "HND", "NZ"]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype, copy=False)


def shuffled(count):
    return np.random.default_rng(0).permutation(count)


def filled_cache(tokens, dtype, layout=None):
    """Written throughout: untouched memory is one shared page of zeros, which is unrealistically fast to read."""
    dtype = tuple(dtype.split(",")) if "," in dtype else dtype
    cache = numkv.PagedCache.allocate(tokens // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype=dtype, layout=layout)
    rows = np.resize(normal(251, KV_HEADS, HEAD_DIM), (tokens, KV_HEADS, HEAD_DIM))
    numkv.write_kv(rows, rows, cache, np.arange(tokens))
    return cache


def scattered_batch(sequences, length, queries=1):
    """Equally long sequences on shuffled blocks, which fill a cache of `sequences * length` tokens."""
    tables = shuffled(sequences * length // BLOCK_SIZE).reshape(sequences, -1)
    return numkv.Batch(tables, [length] * sequences, [queries] * sequences, block_size=BLOCK_SIZE)
