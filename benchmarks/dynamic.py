"""The growing cache, and choosing the tokens to keep."""

from numkv import DynamicCache, SnapKV

from .common import HEAD_DIM, HEADS, KV_HEADS, normal


class DynamicAppend:
    """The time must not depend on what is held."""

    params = (["float16", "float8_e4m3fn"], [16, 4096])
    param_names = ("format", "held")

    def setup(self, dtype, held):
        self.cache, prompt = DynamicCache(dtype=dtype), normal(1, KV_HEADS, held, HEAD_DIM)
        self.cache.update(prompt, prompt, 0)
        self.token = normal(1, KV_HEADS, 1, HEAD_DIM)
        self.time_update(dtype, held)

    def time_update(self, dtype, held):
        self.cache.update(self.token, self.token, 0)
        self.cache.truncate(held)


class SnapKVSelect:
    def setup(self):
        self.query, self.key = normal(32, HEADS, HEAD_DIM), normal(4096, KV_HEADS, HEAD_DIM, dtype="float16")
        self.time_select()

    def time_select(self):
        SnapKV().select(self.query, self.key)
