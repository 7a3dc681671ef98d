"""ONNX's attention operators, and ONNX Runtime's `GroupQueryAttention`.

Inputs go by position in ONNX's order, with `None` for an absent one, and attributes by keyword. Each operator returns
a tuple of its outputs.
"""

from numkv.compat.onnx._attention import attention
from numkv.compat.onnx._group_query import group_query_attention
from numkv.compat.onnx._lengths import lengths_from_mask
from numkv.compat.onnx._rotary import rotary_embedding
from numkv.compat.onnx._scatter import tensor_scatter

__all__ = ["attention", "group_query_attention", "lengths_from_mask", "rotary_embedding", "tensor_scatter"]
