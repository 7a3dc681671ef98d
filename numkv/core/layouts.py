"""The layouts of a paged cache, each as a view in the one axis order that back ends see."""

from typing import Any, NamedTuple

from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.operands import CHUNK, Array

AXES = {
    "NHD": "[blocks, block_size, kv_heads, head_dim]",
    "HND": "[blocks, kv_heads, block_size, head_dim]",
    "NZ": "[blocks, kv_heads * head_dim // 16, block_size, 16]",
}


class Geometry(NamedTuple):
    blocks: int
    block_size: int
    heads: int
    dim: int


def check_layout(layout: Any) -> str:
    if not isinstance(layout, str) or layout not in AXES:
        raise InvalidArgumentError("layout", f"layout is {layout!r}, but must be 'NHD', 'HND' or 'NZ'")
    return layout


def storage_shape(layout: str, geometry: Geometry, chunk: int) -> tuple[int, int, int, int]:
    """`chunk` is how many of the array's items hold a chunk of channels."""
    blocks, block_size, heads, dim = geometry
    if layout == "NZ":
        return blocks, heads * dim // chunk, block_size, chunk
    return (blocks, block_size, heads, dim) if layout == "NHD" else (blocks, heads, block_size, dim)


def as_rows(arg: str, storage: Array, layout: str, heads: int | None) -> Array:
    """A view `[block, token, head, channel]`, or for NZ, which needs `heads`, `[block, token, head, chunk, 16]`."""
    if storage.ndim != 4:
        raise ShapeError(arg, f"{arg} has shape {storage.shape}, but must have 4 axes: {AXES[layout]}")
    if 0 in storage.shape[1:]:
        raise ShapeError(arg, f"{arg} has shape {storage.shape}, but only the number of blocks may be 0")
    if layout != "NZ":
        return storage if layout == "NHD" else storage.transpose(0, 2, 1, 3)
    blocks, chunks, block_size, width = storage.shape
    if width != CHUNK or not heads or chunks % heads:
        wanted = f"{AXES[layout]}, with {heads} KV heads whose size is a multiple of 16"
        raise ShapeError(arg, f"{arg} has shape {storage.shape}, but must be {wanted}")
    return storage.reshape(blocks, heads, chunks // heads, block_size, CHUNK).transpose(0, 3, 1, 2, 4)


def geometry_of(rows: Array) -> Geometry:
    blocks, block_size, heads, dim, *chunk = rows.shape
    return Geometry(blocks, block_size, heads, dim * CHUNK if chunk else dim)


def check_same_slots(arg: str, rows: Array, other: str, other_rows: Array) -> None:
    """Keys and values may differ only in their head size."""
    if rows.shape[:3] != other_rows.shape[:3]:
        mine, theirs = ("{} blocks of {} tokens and {} KV heads".format(*each.shape) for each in (rows, other_rows))
        raise ShapeError(arg, f"{arg} has {mine}, but {other} has {theirs}")
