"""The arrays behind the keys or the values of a cache, and how a back end sees them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.scalars import as_floats, check_each
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.formats import FLOAT32, GROUP, Format
from numkv.core.layouts import Geometry, as_rows, storage_shape
from numkv.core.operands import CHUNK, Array, Plane
from numkv.dispatch import backends
from numkv.interop.views import as_array

# Under a static scale a group has step 1 and zero -8, so code 8 stands for 0.
_STATIC_GROUP = np.full((1, 1, 1, 1), 0xC100_3F80, np.uint32)
_STATIC_ZEROS = 0x8888_8888_8888_8888


class Storage(NamedTuple):
    """`static` is float32 `[kv_heads]` on the host. `dynamic` is `[blocks, kv_heads, block_size]` of float32 scales,
    or has steps and zeros: a `Plane`'s `groups`, with heads before tokens.
    """

    array: Any
    format: Format
    static: np.ndarray | None = None
    dynamic: Array | None = None


def static_scales(arg: str, given: Any, stored: Format, heads: int) -> np.ndarray | None:
    if given is None:
        return None
    if not stored.quantised:
        raise InvalidArgumentError(arg, f"{arg} is given, but {stored.name} is stored without a scale")
    scales = as_floats(arg, given)
    if scales.shape not in ((), (heads,)):
        wanted = f"one number, or one for each of {heads} KV heads"
        raise ShapeError(arg, f"{arg} has shape {scales.shape}, but must be {wanted}")
    check_each(arg, scales, np.isfinite(scales) & (scales > 0), "a positive, finite float32")
    return np.full(heads, scales)


def allocate_storage(
    device: str, layout: str, geometry: Geometry, stored: Format, static: np.ndarray | None
) -> Storage:
    """Storage that reads back as zeros."""
    backend, (blocks, block_size, heads, dim) = backends[device], geometry
    shape = storage_shape(layout, geometry._replace(dim=stored.row_items(dim)), CHUNK // stored.item_channels)
    if stored.grouped and static is not None:
        return Storage(backend.from_host(np.full(shape, _STATIC_ZEROS, stored.item)), stored, static)
    array, rows = backend.zeros(shape, stored.item), (blocks, heads, block_size)
    if static is not None or not stored.quantised:
        return Storage(array, stored, static)
    if stored.grouped:
        return Storage(array, stored, None, backend.zeros((*rows, -(-dim // GROUP)), _STATIC_GROUP.dtype))
    return Storage(array, stored, None, backend.zeros(rows, FLOAT32.dtype))


def rows_of(storage: Storage, layout: str, heads: int) -> Array:
    array = as_array("cache", storage.array)
    if storage.format.grouped and layout == "NZ":
        blocks, chunks, block_size, _ = array.shape
        return array.reshape(blocks, heads, chunks // heads, block_size).transpose(0, 3, 1, 2)
    return as_rows("cache", array, layout, heads)


def plane_of(storage: Storage, rows: Array) -> Plane:
    _, stored, static, dynamic = storage
    if dynamic is not None:
        if stored.grouped or stored.by_channel:
            return Plane(rows, stored, dynamic=True, groups=dynamic.transpose(0, 2, 1, 3))
        return Plane(rows, stored, dynamic.transpose(0, 2, 1)[..., None], dynamic=True)
    from_host = backends[rows.device].from_host
    scales = None if static is None else from_host(static.reshape(1, 1, -1, 1))
    return Plane(rows, stored, scales, groups=from_host(_STATIC_GROUP) if stored.grouped else None)


@functools.cache
def unit_scale(device: str) -> Array:
    """The scales of a float8 array that comes without any."""
    return backends[device].from_host(np.ones((1, 1, 1, 1), np.float32))
