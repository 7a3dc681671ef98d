"""A step through other systems' operators. With 16 cached tokens the time is nearly all the cost of the call."""

import numpy as np

import numkv
from numkv.compat import onnx, paddle

from .common import HEAD_DIM, HEADS, KV_HEADS, normal, shuffled

_PACKED = (HEADS + 2 * KV_HEADS) * HEAD_DIM
_PADDLE_BLOCK = 64


class OnnxDecode:
    params = ([16, 4096],)
    param_names = ("length",)

    def setup(self, length):
        self.packed, self.query = normal(1, 1, _PACKED, dtype="float16"), normal(1, HEADS, 1, HEAD_DIM, dtype="float16")
        self.past = tuple(normal(2, 1, KV_HEADS, length, HEAD_DIM, dtype="float16"))
        self.rest = *onnx.lengths_from_mask(np.ones((1, length))), *numkv.rope_tables(HEAD_DIM, length)
        self.time_attention(length)
        self.time_group_query_attention(length)

    def time_attention(self, length):
        onnx.attention(self.query, *self.past)

    def time_group_query_attention(self, length):
        inputs = self.packed, None, None, *self.past, *self.rest
        onnx.group_query_attention(*inputs, num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=1, in_place=True)


def _paddle_step(cache, prompt, cached):
    """One sequence: its inputs by position, and its options."""
    new, blocks = prompt or 1, (prompt + cached) // _PADDLE_BLOCK + 1
    caches = normal(2, blocks, KV_HEADS, _PADDLE_BLOCK, HEAD_DIM, dtype="float16")
    indices = [[prompt], [cached], [new], [0] * new, [0], [0, new], [0, new], [shuffled(blocks)]]
    options = {"rope_emb": np.stack(numkv.rope_tables(HEAD_DIM, new + cached))[:, None, :, None], "max_seq_len": new}
    if cache == "uint8":
        caches = (caches * 20 + 128).astype(np.uint8)
        for kind, scale in ("quant", 20), ("dequant", 0.05):
            options |= {f"cache_{side}_{kind}_scales": np.full(KV_HEADS, scale, np.float32) for side in "kv"}
    return (normal(new, _PACKED, dtype="float16"), *caches, *(np.array(each, np.int32) for each in indices)), options


class PaddleDecode:
    params = (["float16", "uint8"], [16, 4096])
    param_names = ("cache", "length")

    def setup(self, cache, length):
        self.inputs, self.options = _paddle_step(cache, 0, length - 1)
        self.time_block_multihead_attention(cache, length)

    def time_block_multihead_attention(self, cache, length):
        paddle.block_multihead_attention(*self.inputs, **self.options)


class PaddlePrefill:
    params = (["float16", "uint8"],)
    param_names = ("cache",)

    def setup(self, cache):
        self.inputs, self.options = _paddle_step(cache, 512, 0)
        self.time_block_multihead_attention(cache)

    def time_block_multihead_attention(self, cache):
        paddle.block_multihead_attention(*self.inputs, **self.options)
