"""PaddlePaddle's block attention, with the argument names and order of `paddle.incubate.nn.functional`."""

from numkv.compat.paddle._attention import block_multihead_attention
from numkv.compat.paddle._step import blha_get_max_len

__all__ = ["blha_get_max_len", "block_multihead_attention"]
