"""`RotaryEmbedding`."""

from typing import Any

import numpy as np

from numkv.checks.arrays import check_shape
from numkv.checks.indices import check_range, describe_range
from numkv.checks.scalars import as_flag, as_size
from numkv.compat._shared import as_index_array, as_tables, split_heads, tokens_first
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Array, Indices, Transform
from numkv.dispatch import backends
from numkv.interop.views import as_array


def _by_token(table: Array) -> Array:
    """A float32 copy `[sequences * tokens, pairs]`: those two axes of a strided table need not form one."""
    backend, (count, tokens, pairs) = backends[table.device], table.shape
    flat = backend.empty((count * tokens, pairs), FLOAT32.dtype)
    backend.transform(table[:, :, None], Transform(), flat[:, None], None)
    return flat


def rotary_embedding(
    X: Any,
    cos_cache: Any,
    sin_cache: Any,
    position_ids: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> tuple[Any]:
    """ONNX's `RotaryEmbedding`. Returns `(Y,)`, shaped like `X`: `[B, H, S, D]`, or `[B, S, H * D]` with `num_heads`.

    It rotates the first R = `rotary_embedding_dim` channels, or all. With `position_ids` `[B or 1, S]` the tables are
    `[positions, R / 2]`, and without them `[B or 1, S, R / 2]`.
    """
    x = as_array("X", X)
    dtype = result_dtype(format_of("X", x.dtype, FLOAT_FORMATS))
    heads = 0 if num_heads is None else as_size("num_heads", num_heads, least=0)
    if x.ndim not in (3, 4):
        raise ShapeError("X", f"X has shape {x.shape}, but must be [B, H, S, D] or [B, S, H * D]")
    if x.ndim == 3 and not heads:
        raise InvalidArgumentError("num_heads", "num_heads must be given, since X has 3 axes")
    if x.ndim == 4 and heads not in (0, x.shape[1]):
        raise ShapeError("num_heads", f"num_heads is {heads}, but X has {x.shape[1]} heads")

    def as_rows(array: Array) -> Array:
        return tokens_first(array) if x.ndim == 4 else split_heads("X", array, heads)

    rows = as_rows(x)
    count, tokens, _, dim = rows.shape
    rotated = as_size("rotary_embedding_dim", rotary_embedding_dim, least=0) or dim
    if rotated % 2 or rotated > dim:
        arg = "rotary_embedding_dim" if rotary_embedding_dim else "X"
        raise ShapeError(arg, f"{arg} has {rotated} channels to rotate, but needs an even number up to {dim}")
    if position_ids is None:
        cos, sin = as_tables(
            cos_cache, sin_cache, x.device, "[sequences, tokens, pairs], as there are no position_ids", 3
        )
        shape = 1 if len(cos) == 1 else count, tokens
        check_shape("cos_cache", cos, (*shape, rotated // 2), "[sequences, tokens, pairs]")
        positions = np.arange(shape[0] * tokens).reshape(shape)
    else:
        cos, sin = as_tables(cos_cache, sin_cache, x.device, "[positions, pairs]", 2)
        check_shape("cos_cache", cos, (len(cos), rotated // 2), "[positions, pairs]")
        exact = as_index_array("position_ids", position_ids)
        if exact.shape != (1, tokens):
            check_shape("position_ids", exact, (count, tokens), "[sequences, tokens]")
        positions = check_range("position_ids", exact, len(cos), describe_range("cos_cache", "positions", len(cos)))
    interleaved = as_flag("interleaved", interleaved)

    backend = backends[x.device]
    out = backend.empty(x.shape, dtype)
    if out.size:
        if position_ids is None:
            cos, sin = _by_token(cos), _by_token(sin)
        every = Indices(positions.repeat(count // len(positions), axis=0).ravel())
        backend.apply_rope(rows, every, cos[:, None], sin[:, None], interleaved, as_rows(out))
    return (out,)
