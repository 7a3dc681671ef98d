"""Attention in each phase and format, and the operations built on its scores."""

import numkv

from .common import FORMATS, HEAD_DIM, HEADS, KV_HEADS, filled_cache, normal, scattered_batch


class PagedDecode:
    params = ([*FORMATS, "float8_e5m2", "int8,int4"],)
    param_names = ("format",)

    def setup(self, dtype):
        self.arguments = normal(8, HEADS, HEAD_DIM), filled_cache(8 * 2048, dtype), scattered_batch(8, 2048)
        self.time_paged_attention(dtype)

    def time_paged_attention(self, dtype):
        numkv.paged_attention(*self.arguments)


class PagedPrefill:
    params = (FORMATS,)
    param_names = ("format",)

    def setup(self, dtype):
        self.arguments = normal(512, HEADS, HEAD_DIM), filled_cache(512, dtype), scattered_batch(1, 512, 512)
        self.time_paged_attention(dtype)

    def time_paged_attention(self, dtype):
        numkv.paged_attention(*self.arguments)


class Contiguous:
    params = ([1, 128],)
    param_names = ("queries",)

    def setup(self, queries):
        self.query = normal(1, HEADS, queries, HEAD_DIM)
        self.key, self.value = normal(2, 1, KV_HEADS, 2048, HEAD_DIM, dtype="float16")
        self.time_attention(queries)

    def time_attention(self, queries):
        numkv.attention(self.query, self.key, self.value)


class Merge:
    def setup(self):
        self.outputs, self.lses = list(normal(2, 256, HEADS, HEAD_DIM)), list(normal(2, 256, HEADS))
        self.time_merge_attention()

    def time_merge_attention(self):
        numkv.merge_attention(self.outputs, self.lses)


class Mass:
    def setup(self):
        self.arguments = normal(32, HEADS, HEAD_DIM), filled_cache(2048, "float16"), scattered_batch(1, 2048, 32)
        self.time_attention_mass()

    def time_attention_mass(self):
        numkv.attention_mass(*self.arguments)
