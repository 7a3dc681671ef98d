"""The options that attention and attention mass share."""

import functools
from typing import Any

import numpy as np

from numkv.checks.scalars import as_flag, as_float, as_floats, as_integer, as_size, check_each
from numkv.core.backend import HOST
from numkv.core.errors import ShapeError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, MASK_FORMATS, format_of
from numkv.core.operands import UNBOUNDED, Array, Indices, Plane, Scoring
from numkv.dispatch import backends
from numkv.interop.views import as_array, is_on_gpu

_ONLY_SLOT = Indices(np.zeros(1, np.int64))


@functools.lru_cache(maxsize=512)
def _uploaded(device: str, floats: bytes) -> Array:
    """Remembered by value, with room for a model whose every layer has its own."""
    return backends[device].from_host(np.frombuffer(floats, np.float32))


def _as_float32(array: Array) -> Array:
    """A vector on a GPU as contiguous float32. Any other is converted there, by writing it to a cache of one row."""
    if array.dtype == FLOAT32.dtype and array.flags.c_contiguous and array.address % array.itemsize == 0:
        return array
    backend = backends[array.device]
    floats = backend.empty(array.shape, FLOAT32.dtype)
    plane = Plane(floats[None, None, None], FLOAT32)
    backend.write_kv(array[None, None], None, plane, plane, _ONLY_SLOT)
    return floats


def _per_head(arg: str, given: Any, heads: int, device: str, *, may_be_off: bool = False) -> Array:
    on_gpu = type(given) is not np.ndarray and is_on_gpu(given)
    floats = as_array(arg, given, device) if on_gpu else as_floats(arg, given)
    if floats.shape != (heads,):
        raise ShapeError(arg, f"{arg} has shape {floats.shape}, but must have ({heads},): one for each query head")
    if on_gpu:  # Checking the values would wait for the GPU; they decide no address.
        format_of(arg, floats.dtype, FLOAT_FORMATS)
        return _as_float32(floats)
    if may_be_off:
        check_each(arg, floats, floats < np.inf, "a finite float32, or -inf for none")
    else:
        check_each(arg, floats, np.isfinite(floats), "a finite float32")
    return floats if device == HOST else _uploaded(device, floats.tobytes())


def _as_mask(given: Any, shape: tuple[int, ...], device: str) -> Array:
    """The mask with every axis of `shape`; those of size 1 broadcast."""
    mask = as_array("mask", given, device)
    format_of("mask", mask.dtype, MASK_FORMATS)
    if mask.ndim > len(shape) or any(
        size not in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError("mask", f"mask has shape {mask.shape}, but must broadcast to {shape}")
    return mask[(None,) * (len(shape) - mask.ndim)]


def check_scoring(
    query: Array,
    keys: int,
    scale: Any,
    causal: Any,
    sliding_window: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    mask: Any,
) -> Scoring:
    """`query` has its heads on axis 1, and the mask has a column for each of `keys`."""
    shape = query.shape
    window = UNBOUNDED if sliding_window is None else min(as_integer("sliding_window", sliding_window), UNBOUNDED)
    return Scoring(
        shape[-1] ** -0.5 if scale is None else as_float("scale", scale),
        UNBOUNDED if window == UNBOUNDED else as_size("sliding_window", window) - 1,
        0 if as_flag("causal", causal) else UNBOUNDED,
        0.0 if softcap is None else as_float("softcap", softcap, positive=True),
        None if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, shape[1], query.device),
        None if sinks is None else _per_head("sinks", sinks, shape[1], query.device, may_be_off=True),
        None if mask is None else _as_mask(mask, (*shape[:-1], keys), query.device),
    )
