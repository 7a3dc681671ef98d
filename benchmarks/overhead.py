"""The cost of a call on one token, which is mostly its checks."""

import numpy as np

import numkv

from .common import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, filled_cache, normal, scattered_batch


def _calls():
    cache, batch = filled_cache(2 * BLOCK_SIZE, "float16", "NHD"), scattered_batch(1, BLOCK_SIZE)
    query, row = normal(1, HEADS, HEAD_DIM, dtype="float16"), normal(1, KV_HEADS, HEAD_DIM, dtype="float16")
    keys, values = normal(2, 1, KV_HEADS, BLOCK_SIZE, HEAD_DIM, dtype="float16")
    dense_query, dense_row, lse = query[:, :, None], row[:, :, None], normal(1, HEADS)
    zero, one, (cos, sin) = np.array([0]), np.array([1]), numkv.rope_tables(HEAD_DIM, 1)
    return {
        "write_kv": (row, row, cache, batch),
        "read_kv": (cache, batch),
        "copy_blocks": (cache, zero, one),
        "kv_cache_update": (keys, values, dense_row, dense_row, 3),
        "reshape_and_cache": (row, row, cache.key_cache, cache.value_cache, one),
        "paged_attention": (query, cache, batch),
        "attention": (dense_query, keys, values),
        "attention_mass": (query, cache, batch),
        "merge_attention": ([query, query], [lse, lse]),
        "apply_rope": (query, zero, cos, sin),
    }


class Call:
    params = (
        [
            *("write_kv", "read_kv", "copy_blocks", "kv_cache_update", "reshape_and_cache"),
            *("paged_attention", "attention", "attention_mass", "merge_attention", "apply_rope"),
        ],
    )
    param_names = ("function",)

    def setup(self, name):
        self.function, self.arguments = getattr(numkv, name), _calls()[name]
        self.time_call(name)

    def time_call(self, name):
        self.function(*self.arguments)


class TorchArguments:
    """`write_kv` of two tensors, to set beside `Call`'s of two NumPy arrays."""

    params = (["float16", "bfloat16"],)
    param_names = ("dtype",)

    def setup(self, dtype):
        try:
            import torch
        except ImportError:
            raise NotImplementedError("needs torch") from None  # asv's sign to skip
        row = torch.ones(1, KV_HEADS, HEAD_DIM, dtype=getattr(torch, dtype))
        self.arguments = row, row, filled_cache(BLOCK_SIZE, dtype), scattered_batch(1, BLOCK_SIZE)
        self.time_write_kv(dtype)

    def time_write_kv(self, dtype):
        numkv.write_kv(*self.arguments)
