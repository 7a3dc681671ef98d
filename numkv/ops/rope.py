"""Rotary position embedding."""

from typing import Any

from numkv.checks.arrays import arrays_among, check_axes, check_destination, check_dtype, check_shape, starts_like
from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_flag
from numkv.core.errors import ShapeError
from numkv.core.formats import FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Indices
from numkv.dispatch import backends
from numkv.interop.views import as_array


def apply_rope(x: Any, positions: Any, cos: Any, sin: Any, *, interleaved: bool = False, out: Any = None) -> Any:
    """Rotate each token of `x` `[T, heads, D]` by the angles of its position. `out=x` rotates in place.

    Channel i is paired with `i + rotary_dim // 2`, or with its neighbour if `interleaved`; channels past
    `rotary_dim` pass through. The arithmetic is float32, and so is the result for a float64 `x`, unless it
    is rotated in place.
    """
    x = as_array("x", x)
    cos, sin = as_array("cos", cos, x.device), as_array("sin", sin, x.device)
    check_axes("x", x, "[tokens, heads, head_dim]", 3)
    dtype = result_dtype(format_of("x", x.dtype, FLOAT_FORMATS))
    check_axes("cos", cos, "[max_position, rotary_dim // 2]", 2)
    format_of("cos", cos.dtype, FLOAT_FORMATS)
    check_shape("sin", sin, cos.shape, "that of cos")
    check_dtype("sin", sin, cos.dtype, "cos")
    known, pairs = cos.shape
    if 2 * pairs > x.shape[2]:
        raise ShapeError("cos", f"cos rotates {2 * pairs} channels, but x has only {x.shape[2]}")
    exact = as_vector("positions", positions, x.shape[0], "token")
    checked = Indices(check_range("positions", exact, known, describe_range("the table", "positions", known)))
    interleaved = as_flag("interleaved", interleaved)
    backend = backends[x.device]
    if out is None:
        result = backend.empty(x.shape, dtype)
    else:
        result = as_array("out", out, x.device)
        check_shape("out", result, x.shape, "that of x")
        in_place = starts_like(result, x)
        check_dtype("out", result, x.dtype if in_place else dtype, "the result")
        inputs = {"x": None if in_place else x, "cos": cos, "sin": sin}
        check_destination("out", result, inputs | arrays_among(x.device, positions=positions))
        if in_place and 2 * pairs < x.shape[2]:
            x = result = result[..., : 2 * pairs]
    if x.size:
        backend.apply_rope(x, checked, cos[:, None], sin[:, None], interleaved, result)
    return result if out is None else out
