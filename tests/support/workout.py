"""Calls that reach every CPU kernel. This imports quickly, for use in subprocesses."""

import hashlib

import numpy as np

import numkv

HEADS, KV_HEADS, DIM = 6, 2, 64
SEQ_LENS, QUERY_LENS = [2500, 700, 1300, 33], [1, 300, 20, 2]


class Workout:
    """A step large enough for every kernel to use its threads."""

    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.batch = numkv.Batch(rng.permutation(640).reshape(4, -1), SEQ_LENS, QUERY_LENS, block_size=16)
        self.key, self.value = rng.standard_normal((2, 640 * 16, KV_HEADS, DIM), np.float32)
        self.query = rng.standard_normal((sum(QUERY_LENS), HEADS, DIM), np.float32)

    def digest(self):
        """A hash of the bits of every result."""
        cache = numkv.PagedCache.allocate(640, 16, KV_HEADS, DIM, dtype="float16")
        numkv.write_kv(self.key, self.value, cache, np.arange(len(self.key)))
        results = [cache.key_cache, *numkv.paged_attention(self.query, cache, self.batch, return_lse=True)]
        results.append(numkv.paged_attention(self.query, cache, self.batch, sliding_window=600, softcap=5.0))
        results.append(numkv.attention_mass(self.query, cache, self.batch))
        return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


class Decode:
    """One call that is worth several threads, with the result that one thread gave."""

    def __init__(self, length=8192):
        rng, threads = np.random.default_rng(0), numkv.get_num_threads()
        self.cache = numkv.PagedCache(*rng.standard_normal((2, 512, 16, KV_HEADS, DIM), np.float32).astype(np.float16))
        self.batch = numkv.Batch([range(512)], [length], block_size=16)
        self.query = rng.standard_normal((1, HEADS, DIM), np.float32)
        numkv.set_num_threads(1)
        self.expected = self.run()
        numkv.set_num_threads(threads)

    def run(self):
        return numkv.paged_attention(self.query, self.cache, self.batch)

    def check(self):
        assert self.run().tobytes() == self.expected.tobytes()


def use_every_operation(dtype, query_dtype, layout, dim, index_dtype):
    cache = numkv.PagedCache.allocate(8, 16, 2, dim, dtype=dtype, layout=layout)
    batch = numkv.Batch(np.arange(8, dtype=index_dtype).reshape(2, 4), [60, 9], [40, 1], block_size=16)
    query = np.broadcast_to(np.ones(dim, query_dtype), (41, 4, dim))
    numkv.write_kv(query[:, :2], query[:, ::2], cache, batch)
    numkv.read_kv(cache, batch)
    numkv.copy_blocks(cache, [0], [1])
    for mask in None, np.ones(60, bool), np.zeros((4, 60), query_dtype):
        out, lse = numkv.paged_attention(query, cache, batch, mask=mask, softcap=3.0, return_lse=True)
    numkv.attention_mass(query, cache, batch)
    numkv.merge_attention([out, out], [lse, lse])
    numkv.apply_rope(query, batch.positions.astype(index_dtype), *numkv.rope_tables(dim, 60))


def use_rounded_blocks(dtype, query_dtype, dim, block_size):
    kv = numkv.KVCache(1, 2, dim, max_bytes=2**22, dtype=dtype, block_size=block_size)
    kv.add("a", [0])
    for count in 150, 40, 1:
        query = np.ones((count, 4, dim), query_dtype)
        with kv.step({"a": [0] * count}) as step:
            step.attend(0, query, query[:, :2], query[:, 2:])
    kv.read("a", 0)
    kv.keep("a", np.tile(np.arange(1, 180), (1, 2, 1)))


def use_other_systems_operators(dtype):
    from numkv.compat import onnx, paddle

    rows, scales = np.ones((1, 1, 1, 16), dtype), np.ones((4, 1), np.float32)
    onnx.attention(rows, rows, rows, return_qk=True)
    caches, indices = np.zeros((2, 1, 1, 64, 16), np.uint8), ([0], [1], [1], [0], [0], [0, 1], [0, 1], [[0]])
    inputs = np.ones((1, 48), np.int32), *caches, *indices, None, None, *scales, np.ones(48, dtype)
    paddle.block_multihead_attention(*inputs, out_scale=1.0, compute_dtype="bf16")
