"""Moving keys and values into, out of and within caches."""

import numkv

from .common import (
    BLOCK_SIZE,
    DEVICES,
    EVERY_FORMAT,
    HEAD_DIM,
    KV_HEADS,
    LAYOUTS,
    filled_cache,
    normal,
    on,
    scattered_batch,
    shuffled,
)
from .operation import Operation


class KVCacheUpdate(Operation):
    params = (DEVICES,)
    param_names = ("device",)
    tokens = 1024

    def setup(self, device):
        caches = on(device, normal(2, 1, KV_HEADS, 2 * self.tokens, HEAD_DIM, dtype="float16"))
        new = on(device, normal(2, 1, KV_HEADS, self.tokens, HEAD_DIM, dtype="float16"))
        arguments = caches[0], caches[1], new[0], new[1], self.tokens // 2
        self.measure(device, lambda: numkv.kv_cache_update(*arguments), 2 * new.nbytes)


class ReshapeAndCache(Operation):
    params = (DEVICES, LAYOUTS)
    param_names = ("device", "layout")
    tokens = 1024

    def setup(self, device, layout):
        cache = filled_cache(2 * self.tokens, "float16", layout, device)
        new = on(device, normal(2, self.tokens, KV_HEADS, HEAD_DIM, dtype="float16"))
        arguments = new[0], new[1], cache.key_cache, cache.value_cache, shuffled(2 * self.tokens)[: self.tokens]
        self.measure(device, lambda: numkv.reshape_and_cache(*arguments, layout=layout), 2 * new.nbytes)


class WriteKV(Operation):
    params = (DEVICES, EVERY_FORMAT)
    param_names = ("device", "format")
    tokens = 1024

    def setup(self, device, dtype):
        new = on(device, normal(2, self.tokens, KV_HEADS, HEAD_DIM))
        cache = filled_cache(self.tokens, dtype, device=device)
        arguments = new[0], new[1], cache, scattered_batch(1, self.tokens, self.tokens)
        self.measure(device, lambda: numkv.write_kv(*arguments), new.nbytes + cache.nbytes)


class ReadKV(Operation):
    params = (DEVICES, EVERY_FORMAT)
    param_names = ("device", "format")
    tokens = 1024

    def setup(self, device, dtype):
        cache, batch = filled_cache(self.tokens, dtype, device=device), scattered_batch(1, self.tokens, self.tokens)
        written = sum(each.nbytes for each in numkv.read_kv(cache, batch))
        self.measure(device, lambda: numkv.read_kv(cache, batch), cache.nbytes + written)


class CopyBlocks(Operation):
    params = (DEVICES, EVERY_FORMAT)
    param_names = ("device", "format")
    tokens = 1024

    def setup(self, device, dtype):
        cache = filled_cache(2 * self.tokens, dtype, device=device)
        src, dst = shuffled(2 * self.tokens // BLOCK_SIZE).reshape(2, -1)
        self.measure(device, lambda: numkv.copy_blocks(cache, src, dst), cache.nbytes)
