"""`block_multihead_attention`: every check, and then the phases."""

import math
from typing import Any

import numpy as np

from numkv.checks.arrays import check_axes, check_dtype, check_shape
from numkv.checks.scalars import as_flag, as_float, as_integer
from numkv.compat._shared import (
    COMPUTE_FORMATS,
    as_choice,
    both_or_neither,
    check_destinations,
    check_reach,
    checked_once,
    not_implemented,
    tokens_first,
)
from numkv.compat.paddle._bytes import SCALE_ARGS, Scales, check_scales
from numkv.compat.paddle._phases import Call, Rope, run_decode, run_prefill
from numkv.compat.paddle._step import BatchPlan, Lengths, check_step
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import (
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT16,
    FLOAT32,
    FLOAT_FORMATS,
    INT8,
    INT32,
    MASK_FORMATS,
    UINT8,
    format_of,
)
from numkv.core.layouts import Geometry, as_rows
from numkv.core.operands import Array, Transform
from numkv.dispatch import backends
from numkv.interop.views import as_array, on_host

_DEFAULT_THETA = 10000.0
_ROPE_AXES = "[cos or sin, sequences or 1, positions, 1, angles]"
_COMPUTE_DTYPES = {"default": None, "fp16": FLOAT16.dtype, "bf16": BFLOAT16.dtype, "fp32": FLOAT32.dtype}
_QKV_FORMATS = COMPUTE_FORMATS | {INT32.dtype: INT32}


def _as_qkv(given: Any, device: str, cache: Geometry) -> Array:
    qkv = as_array("qkv", given, device)
    check_axes("qkv", qkv, "[tokens, (heads + 2 * kv_heads) * head_dim]", 2)
    groups, rest = divmod(qkv.shape[1], cache.heads * cache.dim)
    if rest or groups < 3:
        wanted = f"heads of {cache.dim}: a multiple of the cache's {cache.heads} KV heads, and then keys and values"
        raise ShapeError("qkv", f"qkv has {qkv.shape[1]} channels, but must have {wanted}")
    return qkv.reshape(len(qkv), groups * cache.heads, cache.dim)


def _compute_dtype(given: Any, qkv: Array, is_scaled: bool) -> np.dtype:
    named = _COMPUTE_DTYPES[as_choice("compute_dtype", given, _COMPUTE_DTYPES)]
    is_integer = format_of("qkv", qkv.dtype, _QKV_FORMATS) is INT32
    if is_integer != is_scaled:
        reason = (
            f"qkv_out_scale goes with an int32 qkv, but it is {'given' if is_scaled else 'missing'} for {qkv.dtype}"
        )
        raise InvalidArgumentError("qkv_out_scale", reason)
    if is_integer and named is None:
        raise InvalidArgumentError("compute_dtype", "compute_dtype must be 'fp16', 'bf16' or 'fp32' for an int32 qkv")
    if not is_integer and named is not None and named != qkv.dtype:
        raise DTypeError("compute_dtype", f"compute_dtype is {given!r}, but qkv has dtype {qkv.dtype}")
    return qkv.dtype if named is None else named


def _as_channels(arg: str, given: Any, device: str, heads: int, dim: int) -> Array | None:
    """A number for each channel of a token, as rows."""
    if given is None:
        return None
    array = as_array(arg, given, device)
    check_shape(arg, array, (heads * dim,), f"one for each channel of {heads} heads")
    format_of(arg, array.dtype, FLOAT_FORMATS)
    return array.reshape(1, heads, dim)


def _as_prefixes(keys: Any, values: Any, device: str, cache: Geometry, dtype: np.dtype) -> list[Array]:
    if not both_or_neither("pre_key_cache", keys, "pre_value_cache", values):
        return []
    keys, values = as_array("pre_key_cache", keys, device), as_array("pre_value_cache", values, device)
    for arg, array in ("pre_key_cache", keys), ("pre_value_cache", values):
        check_axes(arg, array, "[sequences, kv_heads, prefix, head_dim]", 4)
        check_shape(
            arg, array, (len(keys), cache.heads, keys.shape[2], cache.dim), "[sequences, kv_heads, prefix, head_dim]"
        )
        check_dtype(arg, array, dtype, "the computation")
    return [tokens_first(keys), tokens_first(values)]


def _check_theta(theta: float, rope: Rope, dim: int) -> None:
    """Paddle's decode takes its angles from theta, and numkv's from the table: they must not differ silently."""
    angles = theta ** (-np.arange(0, dim, 2) / dim)
    if rope.table.shape[2] < 2:
        return
    if not (abs(on_host(rope.table[1, :, 1, 0]).astype(float) - np.sin(angles)) <= 1e-2 * angles + 1e-7).all():
        reason = f"rope_theta is {theta}, but rope_emb has other angles: leave it out, as numkv rotates by the table"
        raise InvalidArgumentError("rope_theta", reason)


def _as_rope(given: Any, neox: bool, theta: float, device: str, dim: int, step: BatchPlan) -> Rope | None:
    if given is None:
        return None
    table, pairs = as_array("rope_emb", given, device), dim // 2
    format_of("rope_emb", table.dtype, FLOAT_FORMATS)
    check_axes("rope_emb", table, _ROPE_AXES, 5)
    if dim % 2:
        raise ShapeError("rope_emb", f"rope_emb rotates whole heads, but they have an odd size, {dim}")
    count, known = 1 if table.shape[1] == 1 else step.size, table.shape[2]
    if table.shape != (2, count, known, 1, pairs):
        check_shape("rope_emb", table, (2, count, known, 1, dim if neox else pairs), _ROPE_AXES)
    needed = max(step.prefill.longest if step.prefill else 0, step.decode.longest + 1 if step.decode else 0)
    if needed > known:
        raise BoundsError("rope_emb", f"rope_emb has {known} positions, but a sequence has {needed} tokens")
    rope = Rope(table[..., :pairs], not neox)
    if theta != _DEFAULT_THETA and not neox:
        _check_theta(theta, rope, dim)
    return rope


def _as_mask(arg: str, given: Any, device: str, step: BatchPlan, heads: int, queries: int, keys: int) -> Array | None:
    if given is None:
        return None
    mask = as_array(arg, given, device)
    check_axes(arg, mask, "[sequences, heads, queries, keys]", 4)
    format_of(arg, mask.dtype, MASK_FORMATS)
    count, mask_heads, rows, columns = mask.shape
    if count not in (1, step.size) or mask_heads not in (1, heads) or rows < queries or columns < keys:
        wanted = f"[{step.size} or 1, {heads} or 1, at least {queries}, at least {keys}]"
        raise ShapeError(arg, f"{arg} has shape {mask.shape}, but must be {wanted}")
    return tokens_first(mask)


def _as_roundings(
    round_type: Any, max_bound: Any, min_bound: Any, out_scale: Any
) -> tuple[Transform, Transform | None]:
    """Those of a static prefill, and of the output if it is quantised."""
    high, low = as_float("quant_max_bound", max_bound), as_float("quant_min_bound", min_bound)
    if high == FLOAT8_E4M3.limit:
        raise not_implemented("quant_max_bound", "a float8 output")
    for arg, bound in ("quant_max_bound", high), ("quant_min_bound", low):
        if bound != math.floor(bound) or not -128 <= bound <= 127:
            raise BoundsError(arg, f"{arg} is {bound}, but must be a whole number from -128 to 127")
    if low > high:
        raise BoundsError("quant_min_bound", f"quant_min_bound is {low}, but must be at most quant_max_bound, {high}")
    rounding = Transform(low=low, high=high, ties_away=as_choice("quant_round_type", round_type, (0, 1)) == 1)
    if as_float("out_scale", out_scale) <= 0:
        return rounding, None
    return rounding, rounding._replace(factor=as_float("out_scale", float(out_scale) * high))


def _as_scales(
    given: tuple[Any, ...], dynamic: bool, rounding: Transform, cache: Array, dtype: np.dtype, step: BatchPlan
) -> Scales | None:
    if cache.dtype == UINT8.dtype:
        return check_scales(given, dynamic, rounding, cache, step)
    for arg, each in *zip(SCALE_ARGS, given, strict=True), ("use_dynamic_cachekv_quant", dynamic or None):
        if each is not None:
            raise DTypeError(arg, f"{arg} is for a uint8 cache, but key_cache has dtype {cache.dtype}")
    check_dtype("key_cache", cache, dtype, "the computation, unless it is uint8")
    return None


def block_multihead_attention(
    qkv: Any,
    key_cache: Any,
    value_cache: Any,
    seq_lens_encoder: Any,
    seq_lens_decoder: Any,
    seq_lens_this_time: Any,
    padding_offsets: Any,
    cum_offsets: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    block_tables: Any,
    pre_key_cache: Any = None,
    pre_value_cache: Any = None,
    cache_k_quant_scales: Any = None,
    cache_v_quant_scales: Any = None,
    cache_k_dequant_scales: Any = None,
    cache_v_dequant_scales: Any = None,
    qkv_out_scale: Any = None,
    qkv_bias: Any = None,
    out_shift: Any = None,
    out_smooth: Any = None,
    max_enc_len_this_time: Any = None,
    max_dec_len_this_time: Any = None,
    rope_emb: Any = None,
    mask: Any = None,
    tgt_mask: Any = None,
    max_seq_len: int = -1,
    block_size: int = 64,
    use_neox_style: bool = False,
    use_dynamic_cachekv_quant: bool = False,
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
    out_scale: float = -1,
    compute_dtype: str = "default",
    rope_theta: float = _DEFAULT_THETA,
) -> tuple[Any, Any, Any, Any]:
    """Store a step's N packed tokens and attend. Returns `(out [N, H * D], qkv, key_cache, value_cache)`.

    `qkv` is `[N, (H + 2 * G) * D]` and the caches `[blocks, G, block_size, D]`. A float `qkv` is changed in place: it
    gets `qkv_bias`, and its prompts are rotated. An int32 one is first multiplied by `qkv_out_scale`.

    Sequence b prefills `seq_lens_encoder[b]` tokens, decodes one after `seq_lens_decoder[b]`, or is idle, with
    `seq_lens_this_time[b]` 0. These are `[B]` or `[B, 1]`, and `padding_offsets` `[N]`, `cum_offsets` `[B]` and both
    `cu_seqlens` `[B + 1]` must agree with them. `block_tables` is `[B, max_blocks]`. A maximum length of 0 skips its
    phase. A prefill stores the prefix `[B, G, P, D]` before its prompt, and is causal only without prefix and `mask`.

    `rope_emb` is `[2, 1 or B, positions, 1, D / 2]`, cos and then sin, or D wide in the neox style. `mask`
    `[B, 1 or H, tokens, P + tokens]` is added in prefill, and `tgt_mask` `[B, 1 or H, 1, P + length + 1]` in decode;
    both may be larger. A uint8 cache takes four scales: `[G]`, or if dynamic `[B, G]`, which a prefill overwrites.
    With `out_scale > 0` the output is int8: `(out + out_shift) * out_smooth * out_scale * quant_max_bound`.
    """
    keys = as_array("key_cache", key_cache)
    device = keys.device
    values = as_array("value_cache", value_cache, device)
    caches = [as_rows("key_cache", keys, "HND", None), as_rows("value_cache", values, "HND", None)]
    check_shape("value_cache", values, keys.shape, "that of key_cache")
    check_dtype("value_cache", values, keys.dtype, "key_cache")
    cache = Geometry(*caches[0].shape)
    if as_integer("block_size", block_size) != cache.block_size:
        raise ShapeError("block_size", f"block_size is {block_size}, but the cache has blocks of {cache.block_size}")
    rows = _as_qkv(qkv, device, cache)
    tokens, all_heads, dim = rows.shape
    heads, dtype = all_heads - 2 * cache.heads, _compute_dtype(compute_dtype, rows, qkv_out_scale is not None)
    prefixes = _as_prefixes(pre_key_cache, pre_value_cache, device, cache, dtype)

    lengths = Lengths(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, padding_offsets, cum_offsets, cu_seqlens_q, cu_seqlens_k
    )
    prefix = prefixes[0].shape[1] if prefixes else 0
    step = check_step(
        lengths, block_tables, cache, tokens, prefix, max_seq_len, max_enc_len_this_time, max_dec_len_this_time
    )
    if prefixes and len(prefixes[0]) != step.size:
        raise ShapeError("pre_key_cache", f"pre_key_cache has {len(prefixes[0])} sequences, but there are {step.size}")
    prompt, cached = step.prefill.longest if step.prefill else 0, step.decode.longest if step.decode else 0
    longest = "seq_lens_encoder" if prompt > cached else "seq_lens_decoder"
    check_reach(device, longest, prefix + max(prompt, cached + 1), "qkv", tokens * heads // cache.heads)

    given_scales = cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales
    rounding, out_steps = checked_once(_as_roundings, quant_round_type, quant_max_bound, quant_min_bound, out_scale)
    dynamic = as_flag("use_dynamic_cachekv_quant", use_dynamic_cachekv_quant)
    neox, theta = as_flag("use_neox_style", use_neox_style), as_float("rope_theta", rope_theta, positive=True)
    call = Call(
        step=step,
        heads=heads,
        caches=caches,
        prefixes=prefixes if prefix else [],
        scales=_as_scales(given_scales, dynamic, rounding, caches[0], dtype, step),
        rope=_as_rope(rope_emb, neox, theta, device, dim, step),
        mask=_as_mask("mask", mask, device, step, heads, prompt, prompt and prefix + prompt),
        tgt_mask=_as_mask("tgt_mask", tgt_mask, device, step, heads, min(cached, 1), cached and prefix + cached + 1),
    )
    if call.tgt_mask is not None:
        call = call._replace(tgt_mask=call.tgt_mask[:, :1])
    scale = _as_channels("qkv_out_scale", qkv_out_scale, device, all_heads, dim)
    bias = _as_channels("qkv_bias", qkv_bias, device, all_heads, dim)
    shift = _as_channels("out_shift", out_shift, device, heads, dim)
    smooth = _as_channels("out_smooth", out_smooth, device, heads, dim)
    if out_steps and shift is not None and smooth is not None:
        out_steps = out_steps._replace(bias=shift, gain=smooth)

    destinations = {"key_cache": keys, "value_cache": values}
    if scale is None and (bias is not None or (call.rope and step.prefill)):
        destinations["qkv"] = rows
    if call.scales and step.prefill:
        destinations |= call.scales.dynamic
    arguments = {
        "qkv": rows,
        **lengths._asdict(),
        "block_tables": block_tables,
        **dict(zip(("pre_key_cache", "pre_value_cache"), prefixes, strict=False)),
        **(call.scales.dynamic or dict(zip(SCALE_ARGS, given_scales, strict=True)) if call.scales else {}),
        "qkv_out_scale": scale,
        "qkv_bias": bias,
        "out_shift": shift,
        "out_smooth": smooth,
        "rope_emb": call.rope and as_array("rope_emb", rope_emb),
        "mask": call.mask,
        "tgt_mask": call.tgt_mask,
    }
    check_destinations(device, destinations, arguments)

    backend = backends[device]
    out = (backend.zeros if step.skips else backend.empty)((tokens, heads, dim), dtype)
    result = backend.empty(out.shape, INT8.dtype) if out_steps else out
    if tokens and (scale is not None or bias is not None):
        given, rows = rows, rows if scale is None else backend.empty(rows.shape, dtype)
        backend.transform(given, Transform(scale, bias), rows, None)
    if step.prefill:
        run_prefill(call, step.prefill, rows, out)
    if step.decode:
        run_decode(call, step.decode, rows, out)
    if tokens and out_steps:
        backend.transform(out, out_steps, result, None)
    return result.reshape(tokens, heads * dim), qkv, key_cache, value_cache
