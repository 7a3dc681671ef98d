"""`GroupQueryAttention`'s attributes."""

from typing import Any, NamedTuple

from numkv.checks.scalars import as_flag, as_float, as_size
from numkv.compat._shared import as_choice, not_implemented
from numkv.compat.onnx._attention import as_softcap
from numkv.core.errors import BoundsError, InvalidArgumentError, ShapeError
from numkv.core.operands import UNBOUNDED

NO_QK, BEFORE_SOFTMAX, AFTER_SOFTMAX = _QK_OUTPUTS = range(3)
_QUANT_TYPES = "NONE", "PER_TENSOR", "PER_CHANNEL"


class Attributes(NamedTuple):
    """`scale` is 0 for the default, `left` -1 for a window of no keys, and `cache_window` 0 for a full cache."""

    heads: int
    kv_heads: int
    scale: float
    left: int
    right: int
    softcap: float
    rotary: bool
    interleaved: bool
    smooth: bool
    qk_output: int
    k_quant_type: str
    v_quant_type: str
    cache_window: int
    in_place: bool


def check_attributes(
    num_heads: Any,
    kv_num_heads: Any,
    scale: Any,
    causal: Any,
    local_window_size: Any,
    softcap: Any,
    do_rotary: Any,
    rotary_interleaved: Any,
    smooth_softmax: Any,
    qk_output: Any,
    k_quant_type: Any,
    v_quant_type: Any,
    kv_cache_bit_width: Any,
    sliding_window_cache: Any,
    in_place: Any,
    *epsilons: Any,
) -> Attributes:
    for arg, epsilon in zip(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), epsilons, strict=True):
        if epsilon is not None:  # it acts only with the weights, which are refused
            as_float(arg, epsilon, positive=True)
    if as_choice("kv_cache_bit_width", kv_cache_bit_width, (0, 4, 8)) == 4:
        raise not_implemented("kv_cache_bit_width", "a cache of 4 bits")
    heads, kv_heads = as_size("num_heads", num_heads), as_size("kv_num_heads", kv_num_heads)
    if heads % kv_heads:
        raise ShapeError("num_heads", f"num_heads is {heads}, but must be a multiple of kv_num_heads, {kv_heads}")
    window, causal = as_size("local_window_size", local_window_size, least=-1), as_flag("causal", causal)
    slides = as_flag("sliding_window_cache", sliding_window_cache)
    if window >= 0 and not causal:
        raise InvalidArgumentError("local_window_size", f"local_window_size is {window}, but must be -1 unless causal")
    if slides and window < 1:
        raise BoundsError("local_window_size", f"local_window_size is {window}, but a sliding-window cache needs one")
    return Attributes(
        heads=heads,
        kv_heads=kv_heads,
        scale=0.0 if scale is None else as_float("scale", scale),
        left=UNBOUNDED if window < 0 else min(window - 1, UNBOUNDED),
        right=0 if causal else UNBOUNDED,
        softcap=as_softcap(softcap),
        rotary=as_flag("do_rotary", do_rotary),
        interleaved=as_flag("rotary_interleaved", rotary_interleaved),
        smooth=as_choice("smooth_softmax", smooth_softmax, (-1, 0, 1)) == 1,
        qk_output=as_choice("qk_output", qk_output, _QK_OUTPUTS),
        k_quant_type=as_choice("k_quant_type", k_quant_type, _QUANT_TYPES),
        v_quant_type=as_choice("v_quant_type", v_quant_type, _QUANT_TYPES),
        cache_window=window if slides else 0,
        in_place=as_flag("in_place", in_place),
    )
