"""The keys or the values of `GroupQueryAttention`'s cache: their format and scales."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.scalars import as_floats, check_each
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.formats import ARRAY_FORMATS, FLOAT8_E4M3, INT8, Format, format_of
from numkv.core.operands import Array, Indices, Plane, Transform
from numkv.dispatch import backends
from numkv.paged.storage import unit_scale

_QUANTISED_FORMATS = {each.dtype: each for each in (INT8, FLOAT8_E4M3)}
_SMALLEST = np.finfo(np.float32).tiny


class Storage(NamedTuple):
    """`scales` is None, or float32 on the host: `[1, 1]`, or `[kv_heads, head_dim]` if they are `per_channel`."""

    format: Format
    scales: np.ndarray | None = None
    per_channel: bool = False

    def plane(self, rows: Array) -> Plane:
        """Scales of channels are left to `channel_scales`, on the query or the output."""
        if self.scales is None:
            return Plane(rows, self.format)
        from_host = backends[rows.device].from_host
        return Plane(
            rows, self.format, unit_scale(rows.device) if self.per_channel else from_host(self.scales[None, None])
        )

    def channel_scales(self, like: Array) -> Transform:
        """For rows with a query's heads."""
        scales: Any = self.scales
        return Transform(backends[like.device].from_host(scales.repeat(like.shape[2] // len(scales), axis=0)[None]))

    def store(self, tokens: Array, rows: Array, slots: Indices) -> None:
        backend = backends[rows.device]
        steps = Transform(None if self.scales is None else backend.from_host(1 / self.scales[None]))
        backend.transform(tokens, steps, rows, slots)


def check_storage(side: str, kind: str, scale: Any, past_arg: str, past: Array | None, new: Array) -> Storage:
    """`side` is "k" or "v". Without a past, a quantised cache is int8."""
    arg = f"{side}_scale"
    if (scale is None) != (kind == "NONE"):
        raise InvalidArgumentError(
            arg, f"{arg} is {'missing' if scale is None else 'given'}, but {side}_quant_type is {kind}"
        )
    if scale is None:
        return Storage(ARRAY_FORMATS[new.dtype])
    stored = INT8 if past is None else format_of(past_arg, past.dtype, _QUANTISED_FORMATS)
    scales, (heads, dim) = as_floats(arg, scale), new.shape[2:] if kind == "PER_CHANNEL" else (1, 1)
    if scales.size != heads * dim or scales.squeeze().shape not in ((), (scales.size,), (heads, dim)):
        raise ShapeError(arg, f"{arg} has shape {scales.shape}, but {kind} needs {(1, heads, 1, dim)}")
    check_each(arg, scales, np.isfinite(scales) & (scales >= _SMALLEST), "a positive, finite float32")
    return Storage(stored, scales.reshape(heads, dim), kind == "PER_CHANNEL")
