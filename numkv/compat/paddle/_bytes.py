"""Paddle's int8 cache: a byte is `clip(round(x * quant)) + 128`, and stands for `(byte - 128) * dequant`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.arrays import check_dtype, check_shape
from numkv.checks.indices import refuse_first
from numkv.checks.scalars import as_floats
from numkv.compat.paddle._step import BatchPlan, Decode, Prefill
from numkv.core.errors import InvalidArgumentError
from numkv.core.formats import FLOAT32, INT8, UINT8
from numkv.core.operands import Array, Indices, Plane, Transform
from numkv.dispatch import backends
from numkv.interop.views import as_array, on_host

SCALE_ARGS = "cache_k_quant_scales", "cache_v_quant_scales", "cache_k_dequant_scales", "cache_v_dequant_scales"
_LIMIT = np.float32(UINT8.limit)
_LEAST_PEAK = np.float32(2.0**-119)  # keeps both multipliers normal
_DECODE_ROUNDING = Transform(low=-UINT8.limit, high=UINT8.limit)
_DYNAMIC_ROUNDING = _DECODE_ROUNDING._replace(ties_away=True)
_MEASURED = dataclasses.replace(INT8, limit=1.0)  # a row's dynamic scale is then its largest magnitude


class Scales(NamedTuple):
    """`values` is a float32 copy on the host: `[quant or dequant, keys or values, sequence or 1, kv_head]`.

    `dynamic` has the caller's arrays by name, if a prefill sets the scales. `rounding` is that of a static prefill.
    """

    values: np.ndarray
    dynamic: dict[str, Array]
    rounding: Transform


def check_scales(given: tuple[Any, ...], dynamic: bool, rounding: Transform, cache: Array, step: BatchPlan) -> Scales:
    heads, arrays = cache.shape[2], {}
    values = np.empty((4, step.size if dynamic else 1, heads), np.float32)
    for arg, each, copy in zip(SCALE_ARGS, given, values, strict=True):
        if each is None:
            raise InvalidArgumentError(arg, f"{arg} must be given for a uint8 cache")
        if dynamic:
            array = arrays[arg] = as_array(arg, each, cache.device)
            check_shape(arg, array, copy.shape, "[sequences, kv_heads], as the scales are dynamic")
            check_dtype(arg, array, FLOAT32.dtype, "all dynamic scales")
            if step.decode and len(step.decode.members) == step.size:
                copy[:] = on_host(array)
            else:
                copy[:] = 1  # in the rows that nothing reads, or that a prefill is about to set
                if step.decode:
                    copy[step.decode.members] = on_host(array)[step.decode.members]
        else:
            floats = each if type(each) is np.ndarray and each.dtype == FLOAT32.dtype else as_floats(arg, each)
            check_shape(arg, floats, (heads,), "one for each KV head, as the scales are static")
            copy[0] = floats
    if values.size and not (values.min() > 0 and values.max() < np.inf):
        for arg, floats in zip(SCALE_ARGS, values if dynamic else values[:, 0], strict=True):
            # A prompt that was not finite has left NaN, which spoils that sequence alone.
            if (wrong := (floats <= 0) | (np.isinf(floats) if dynamic else ~np.isfinite(floats))).any():
                raise InvalidArgumentError(arg, refuse_first(arg, floats, wrong, "must be positive and finite").reason)
    return Scales(values.reshape(2, 2, *values.shape[1:]), arrays, rounding)


def _peaks(key: Array, value: Array, prefill: Prefill) -> np.ndarray:
    """The largest magnitudes of each prompt, `[keys or values, prompt, kv_head]`: NaN if one is not finite."""
    backend, (tokens, heads, dim) = backends[key.device], key.shape
    codes, peaks = (
        backend.empty((2, 1, tokens, heads, dim), INT8.dtype),
        backend.empty((2, 1, tokens, heads, 1), FLOAT32.dtype),
    )
    keys, values = (Plane(codes[side], _MEASURED, peaks[side], dynamic=True) for side in (0, 1))
    backend.write_kv(key, value, keys, values, Indices(np.where(prefill.positions.values < 0, -1, np.arange(tokens))))
    by_token = on_host(peaks)[:, 0, :, :, 0]
    return np.stack([by_token[:, rows].max(axis=1) for rows in prefill.rows], axis=1)


def _set_dynamic(scales: Scales, key: Array, value: Array, prefill: Prefill) -> None:
    backend, peaks, members = backends[key.device], _peaks(key, value, prefill), Indices(prefill.members)
    quant = _LIMIT / np.where(peaks == 0, _LIMIT, np.maximum(peaks, _LEAST_PEAK))
    fresh = np.stack([quant, 1 / quant])
    scales.values[:, :, prefill.members] = fresh
    for rows, target in zip(fresh.reshape(4, -1, 1, key.shape[1]), scales.dynamic.values(), strict=True):
        backend.transform(backend.from_host(np.ascontiguousarray(rows)), Transform(), target[:, None], members)


def _store(tokens: Array, multipliers: np.ndarray, rounding: Transform, rows: Array, slots: Indices | None) -> None:
    backend = backends[rows.device]
    steps = Transform(backend.from_host(multipliers[..., None]), *rounding[1:])
    backend.transform(tokens, steps, rows, slots)


def _store_statically(tokens: Array, quant: np.ndarray, rounding: Transform, rows: Array, slots: Indices) -> None:
    """Paddle rounds the multiplier, and then the product, to the tokens' dtype."""
    backend = backends[rows.device]
    products = backend.empty(tokens.shape, tokens.dtype)
    with np.errstate(all="ignore"):
        rounded = quant.astype(tokens.dtype).astype(np.float32)
    _store(tokens, np.where(np.isfinite(rounded), rounded, quant), Transform(), products, None)
    backend.transform(products, rounding, rows, slots)


def store_prompts(
    scales: Scales, new: list[Array], prefixes: list[Array], caches: list[Array], prefill: Prefill
) -> None:
    quant = scales.values[0]
    if scales.dynamic:
        _set_dynamic(scales, new[0], new[1], prefill)
        owners = np.zeros(len(new[0]), np.int64)
        for member, rows in zip(prefill.members, prefill.rows, strict=True):
            owners[rows] = member
    for side, (tokens, cache) in enumerate(zip(new, caches, strict=True)):
        if scales.dynamic:
            _store(tokens, quant[side, owners], _DYNAMIC_ROUNDING, cache, prefill.slots)
        else:
            _store_statically(tokens, quant[side], scales.rounding, cache, prefill.slots)
        if prefixes:
            rounding = _DYNAMIC_ROUNDING if scales.dynamic else scales.rounding
            _store(prefixes[side], quant[side, :, None], rounding, cache, prefill.prefix_slots)


def store_decoded(scales: Scales, new: list[Array], caches: list[Array], decode: Decode) -> None:
    quant = scales.values[0].take(decode.members, axis=1) if scales.dynamic else scales.values[0]
    for tokens, multipliers, cache in zip(new, quant, caches, strict=True):
        _store(tokens, multipliers, _DECODE_ROUNDING, cache, decode.slots)


def planes_of(scales: Scales, caches: list[Array]) -> tuple[Plane, Plane]:
    dequant = backends[caches[0].device].from_host(scales.values[1]).transpose(0, 2, 1)[:, None, None]
    return Plane(caches[0], UINT8, dequant[0]), Plane(caches[1], UINT8, dequant[1])
