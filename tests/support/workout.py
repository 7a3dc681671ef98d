"""A step large enough for every CPU kernel to use its threads. It imports quickly, for use in subprocesses."""

import hashlib

import numpy as np

import numkv

HEADS, KV_HEADS, DIM = 6, 2, 64
SEQ_LENS, QUERY_LENS = [2500, 700, 1300, 33], [1, 300, 20, 2]


class Workout:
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
