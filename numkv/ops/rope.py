"""Rotary position embedding."""

import functools
import itertools
from typing import Any

import numpy as np

from numkv.checks.arrays import arrays_among, check_axes, check_destination, check_dtype, check_shape, starts_like
from numkv.checks.indices import as_integers, as_vector, check_range, describe_range
from numkv.checks.scalars import as_flag
from numkv.core.errors import ShapeError
from numkv.core.formats import FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Array, Indices, Plane
from numkv.core.replays import SlotRule
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.ops.checked import Outcome, private_view, replayable_indices, run


def apply_rope(
    x: Any, positions: Any, cos: Any, sin: Any, *, interleaved: bool = False, sections: Any = None, out: Any = None
) -> Any:
    """Rotate each token of `x` `[T, heads, D]` by the angles of its position. `out=x` rotates in place.

    Channel i is paired with `i + rotary_dim // 2`, or with its neighbour if `interleaved`; channels past
    `rotary_dim` pass through. The arithmetic is float32, and so is the result for a float64 `x`, unless it
    is rotated in place.

    With `sections=(16, 24, 24)` (M-RoPE), `positions` is `[3, T]`: the first 16 pairs turn by its first row, the
    next 24 by its second, and so on. The sections add up to `rotary_dim // 2`.
    """
    if type(positions) is list:
        positions = replayable_indices(positions)
    return run(_rotate, (positions, out, x, cos, sin), (interleaved, sections))


def _as_positions(given: Any, tokens: int, known: int) -> Indices:
    exact = as_vector("positions", given, tokens, "token")
    return Indices(check_range("positions", exact, known, describe_range("the table", "positions", known)))


def _tables_by_token(positions: Any, cos: Array, sin: Array, sections: Any, tokens: int) -> tuple[Array, Array]:
    """Tables with a row for each token, in which each section comes from its own position."""
    (known, pairs), backend = cos.shape, backends[cos.device]
    sizes = check_range("sections", as_vector("sections", sections), pairs + 1, f"cos has {pairs} pairs").tolist()
    if sum(sizes) != pairs:
        raise ShapeError("sections", f"sections add up to {sum(sizes)}, but cos has {pairs} pairs")
    rows = positions if isinstance(positions, list | tuple) else as_integers("positions", positions)
    if getattr(rows, "ndim", 2) != 2 or len(rows) != len(sizes):
        raise ShapeError("positions", f"positions must be [sections, tokens], with a row for each of {len(sizes)}")
    checked = [_as_positions(row, tokens, known) for row in rows]
    picked = backend.empty((2, tokens, 1, pairs), cos.dtype)
    for indices, (start, stop) in zip(checked, itertools.pairwise(itertools.accumulate(sizes, initial=0)), strict=True):
        if tokens and start < stop:
            keys, values = (Plane(table[None, :, None, start:stop], FLOAT_FORMATS[cos.dtype]) for table in (cos, sin))
            backend.read_kv(keys, values, indices, picked[0, ..., start:stop], picked[1, ..., start:stop])
    return picked[0], picked[1]


def _rotate(positions: Any, out: Any, x: Any, cos: Any, sin: Any, interleaved: Any, sections: Any) -> Outcome:
    x, positions = as_array("x", x), private_view(positions)
    cos, sin = as_array("cos", cos, x.device), as_array("sin", sin, x.device)
    check_axes("x", x, "[tokens, heads, head_dim]", 3)
    dtype = result_dtype(format_of("x", x.dtype, FLOAT_FORMATS))
    check_axes("cos", cos, "[max_position, rotary_dim // 2]", 2)
    format_of("cos", cos.dtype, FLOAT_FORMATS)
    check_shape("sin", sin, cos.shape, "that of cos")
    check_dtype("sin", sin, cos.dtype, "cos")
    (tokens, _, dim), (known, pairs) = x.shape, cos.shape
    if 2 * pairs > dim:
        raise ShapeError("cos", f"cos rotates {2 * pairs} channels, but x has only {dim}")
    if sections is None:
        checked, tables = _as_positions(positions, tokens, known), (cos[:, None], sin[:, None])
    else:
        tables, checked = _tables_by_token(positions, cos, sin, sections, tokens), Indices(np.arange(tokens))
    interleaved = as_flag("interleaved", interleaved)
    backend, in_place = backends[x.device], False
    if out is None:
        out = result = backend.empty(x.shape, dtype)
    else:
        result = as_array("out", out, x.device)
        check_shape("out", result, x.shape, "that of x")
        in_place = starts_like(result, x)
        check_dtype("out", result, x.dtype if in_place else dtype, "the result")
        inputs = {"x": None if in_place else x, "cos": cos, "sin": sin}
        check_destination("out", result, inputs | arrays_among(x.device, positions=positions))
    if not x.size:
        return Outcome(out)
    source, target = (result[..., : 2 * pairs],) * 2 if in_place else (x, result)
    return Outcome(
        result=out,
        record=backend.apply_rope(source, checked, *tables, interleaved, target),
        operands=(positions, result, x, cos, sin),
        written=range(1, 2),
        rule=SlotRule(tokens, known, distinct=False),
        new_result=functools.partial(backend.empty, x.shape, dtype),
    )
