"""Moving keys and values into, out of and within caches."""

import numkv

from .common import BLOCK_SIZE, FORMATS, HEAD_DIM, KV_HEADS, LAYOUTS, filled_cache, normal, scattered_batch, shuffled


class KVCacheUpdate:
    params = ([1, 256],)
    param_names = ("tokens",)

    def setup(self, tokens):
        self.caches = normal(2, 4, KV_HEADS, 512, HEAD_DIM, dtype="float16")
        self.new = normal(4, KV_HEADS, tokens, HEAD_DIM, dtype="float16")
        self.time_kv_cache_update(tokens)

    def time_kv_cache_update(self, tokens):
        numkv.kv_cache_update(self.caches[0], self.caches[1], self.new, self.new, 100)


class ReshapeAndCache:
    params = (LAYOUTS,)
    param_names = ("layout",)

    def setup(self, layout):
        cache = filled_cache(4096, "float16", layout)
        self.caches = cache.key_cache, cache.value_cache
        self.rows = normal(512, KV_HEADS, HEAD_DIM, dtype="float16")
        self.slots = shuffled(4096)[:512]
        self.time_reshape_and_cache(layout)

    def time_reshape_and_cache(self, layout):
        numkv.reshape_and_cache(self.rows, self.rows, *self.caches, self.slots, layout=layout)


class WriteKV:
    params = (FORMATS, [1, 512])
    param_names = ("format", "tokens")

    def setup(self, dtype, tokens):
        self.cache = filled_cache(2048, dtype)
        self.batch = scattered_batch(1, 2048, tokens)
        self.key, self.value = normal(2, tokens, KV_HEADS, HEAD_DIM)
        self.time_write_kv(dtype, tokens)

    def time_write_kv(self, dtype, tokens):
        numkv.write_kv(self.key, self.value, self.cache, self.batch)


class ReadKV:
    params = (FORMATS,)
    param_names = ("format",)

    def setup(self, dtype):
        self.cache = filled_cache(2048, dtype)
        self.slots = scattered_batch(1, 2048, 512).slot_mapping
        self.time_read_kv(dtype)

    def time_read_kv(self, dtype):
        numkv.read_kv(self.cache, self.slots)


class CopyBlocks:
    params = (["float16", "int8", "int4"],)
    param_names = ("format",)

    def setup(self, dtype):
        self.cache = filled_cache(128 * BLOCK_SIZE, dtype)
        self.src, self.dst = shuffled(128).reshape(2, -1)
        self.time_copy_blocks(dtype)

    def time_copy_blocks(self, dtype):
        numkv.copy_blocks(self.cache, self.src, self.dst)
