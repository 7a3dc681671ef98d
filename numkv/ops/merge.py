"""Joining attention results over disjoint sets of keys."""

from collections.abc import Iterable
from typing import Any

from numkv.checks.arrays import check_dtype, check_shape
from numkv.core.backend import HOST, Backend
from numkv.core.errors import DTypeError, ShapeError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, format_of, result_dtype
from numkv.core.headroom import require
from numkv.core.operands import Array
from numkv.dispatch import backends
from numkv.interop.views import as_array, is_array

_BYTES_PER_PART = 1024  # its views and its description


def _as_parts(arg: str, given: Any, device: str | None) -> list[Array]:
    """The arrays of a sequence, or of a stack, all on one device."""
    if not isinstance(given, list | tuple) and is_array(given):
        stack = as_array(arg, given, device)
        require(arg, len(stack) * _BYTES_PER_PART if stack.ndim else 0)
        given = [stack[at, ...] for at in range(len(stack))] if stack.ndim else stack
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise DTypeError(arg, f"{arg} is a {type(given).__name__}, but must be a sequence of arrays")
    parts = []
    for part in given:
        parts.append(as_array(arg, part, device))
        device = parts[0].device
    return parts


def _as_rows(array: Array) -> Array:
    """With the four axes of rows. Only beyond four can this copy, and the results are contiguous."""
    if array.ndim > 4:
        return array.reshape(-1, *array.shape[-3:])
    return array[(None,) * (4 - array.ndim)]


def _merge(backend: Backend, outputs: list[Array], lses: list[Array], out: Array, lse: Array) -> None:
    try:
        output_rows, lse_rows = list(map(_as_rows, outputs)), [_as_rows(each[..., None]) for each in lses]
    except ValueError:  # A device array does not copy to join axes.
        for at in range(len(out)):
            _merge(backend, [each[at] for each in outputs], [each[at] for each in lses], out[at], lse[at])
    else:
        backend.merge_attention(output_rows, lse_rows, _as_rows(out), _as_rows(lse[..., None]))


def merge_attention(outputs: Any, lses: Any) -> tuple[Any, Any]:
    """Join the `(out, lse)` results of the same queries over disjoint sets of keys into one `(out, lse)`.

    `outputs` is a sequence of arrays `[..., Dv]`, and `lses` one of float32 arrays `[...]`. A row whose lse is
    -inf saw no key, and counts for nothing. Give sinks to one part only.
    """
    outputs = _as_parts("outputs", outputs, None)
    if not outputs or outputs[0].ndim == 0 or outputs[0].shape[-1] == 0:
        raise ShapeError("outputs", "outputs must hold at least one array, with at least one channel")
    first = outputs[0]
    lses = _as_parts("lses", lses, first.device)
    if len(lses) != len(outputs):
        raise ShapeError("lses", f"lses has {len(lses)} arrays, but outputs has {len(outputs)}")
    dtype = result_dtype(format_of("outputs", first.dtype, FLOAT_FORMATS))
    for output, part_lse in zip(outputs, lses, strict=True):
        check_shape("outputs", output, first.shape, "that of outputs[0]")
        check_dtype("outputs", output, first.dtype, "outputs[0]")
        check_shape("lses", part_lse, first.shape[:-1], "the outputs', without their last axis")
        check_dtype("lses", part_lse, FLOAT32.dtype, "the lse that attention returns")
    backend = backends[first.device]
    out, lse = backend.empty(first.shape, dtype), backend.empty(first.shape[:-1], FLOAT32.dtype)
    if out.ndim > 4 and first.device == HOST:
        require("copies of outputs", sum(each.nbytes for each in outputs if not each.flags.c_contiguous))
    if out.size:
        _merge(backend, outputs, lses, out, lse)
    return out, lse
