"""One layer of a Llama-3-8B-sized model, on random data."""

import importlib.util
import shutil

import numpy as np
from numba.core.registry import cpu_target

import numkv

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 16
FORMATS = ["float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "int4"]
EVERY_FORMAT = [*FORMATS, "float8_e5m2"]
LAYOUTS = ["NHD", "HND", "NZ"]
# The driver is not asked, because it would not survive a fork.
DEVICES = ["cpu", "cuda"] if shutil.which("nvidia-smi") and importlib.util.find_spec("numba_cuda") else ["cpu"]

cpu_target.target_context.refresh()  # Numba then starts once in asv's fork server, not for each benchmark.


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype, copy=False)


def on(device, array):
    if device == "cpu":
        return array
    from numkv.cuda.runtime import memory

    return memory.from_host(np.ascontiguousarray(array), 0)


def shuffled(count):
    return np.random.default_rng(0).permutation(count)


def filled_cache(tokens, dtype, layout=None, device="cpu"):
    """Written throughout: untouched memory is one shared page of zeros, which is unrealistically fast to read."""
    dtype = tuple(dtype.split(",")) if "," in dtype else dtype
    shape = tokens // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS, HEAD_DIM
    cache = numkv.PagedCache.allocate(*shape, dtype=dtype, layout=layout, device=device)
    rows = on(device, normal(min(tokens, 251), KV_HEADS, HEAD_DIM))
    for start in range(0, tokens, len(rows)):
        some = rows[: tokens - start]
        numkv.write_kv(some, some, cache, np.arange(start, start + len(some)))
    return cache


def scattered_batch(sequences, length, queries=1):
    """Equally long sequences on shuffled blocks, which fill a cache of `sequences * length` tokens."""
    tables = shuffled(sequences * length // BLOCK_SIZE).reshape(sequences, -1)
    return numkv.Batch(tables, [length] * sequences, [queries] * sequences, block_size=BLOCK_SIZE)
