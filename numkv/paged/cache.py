"""One layer's paged storage, checked once."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from numkv.checks.arrays import check_distinct_elements, check_native_order, check_writable, overlaps, starts_like
from numkv.checks.scalars import INT64_MAX, as_flag, as_size
from numkv.core.backend import HOST, Backend
from numkv.core.errors import BoundsError, DeviceError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.core.formats import FLOAT32, WRAPPED_FORMATS, Format, format_of, parse_cache_formats
from numkv.core.headroom import require, require_for_later
from numkv.core.layouts import Geometry, as_rows, check_layout, check_same_slots, geometry_of
from numkv.core.operands import CHUNK, Array, Plane
from numkv.dispatch import backends, parse_device
from numkv.interop import torch_tensors
from numkv.interop.views import as_array
from numkv.paged.storage import Storage, allocate_storage, plane_of, rows_of, static_scales

_FASTEST_LAYOUT = "HND"


class PagedCache:
    """The keys and values of one layer, in blocks of `block_size` tokens.

    The constructor wraps the caller's arrays, or strided views of them, without a copy. A NumPy array must not be
    resized while wrapped; a torch tensor that has moved is refused. `num_kv_heads` is needed for the NZ layout. A
    static scale is a positive number, or one for each KV head: an int8 array needs one, and a float8 array's is 1 by
    default. For latent attention, `value_cache` is a slice of the leading channels of `key_cache`.

    >>> storage = np.zeros((64, 2, 16, 8, 128), np.float16)
    >>> PagedCache(storage[:, 0], storage[:, 1]).block_size
    16
    """

    __slots__ = (
        "_arrays",
        "_backend",
        "_device",
        "_geometry",
        "_given",
        "_keys",
        "_latent",
        "_layout",
        "_self_overlap",
        "_signature",
        "_storage",
        "_value_dim",
        "_values",
        "_watched",
    )

    def __init__(
        self,
        key_cache: Any,
        value_cache: Any,
        *,
        layout: str = "NHD",
        num_kv_heads: int | None = None,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> None:
        layout = check_layout(layout)
        heads = None if num_kv_heads is None else as_size("num_kv_heads", num_kv_heads)
        if layout == "NZ" and heads is None:
            raise InvalidArgumentError("num_kv_heads", "num_kv_heads must be given: an NZ cache's shape does not tell")
        key_view = as_array("key_cache", key_cache)
        value_view = as_array("value_cache", value_cache, key_view.device)
        check_native_order("key_cache", key_view)
        check_native_order("value_cache", value_view)
        key_rows, value_rows = (
            as_rows("key_cache", key_view, layout, heads),
            as_rows("value_cache", value_view, layout, heads),
        )
        check_same_slots("value_cache", value_rows, "key_cache", key_rows)
        if heads not in (None, key_rows.shape[2]):
            raise ShapeError("num_kv_heads", f"num_kv_heads is {heads}, but key_cache has {key_rows.shape[2]} KV heads")
        latent = overlaps(key_rows, value_rows)
        if latent and (
            value_cache is key_cache or value_rows.shape[3] > key_rows.shape[3] or not starts_like(value_rows, key_rows)
        ):
            raise OverlapError(
                "value_cache", "value_cache overlaps key_cache, but is not a slice of its leading channels"
            )
        key_format = format_of("key_cache", key_rows.dtype, WRAPPED_FORMATS)
        value_format = format_of("value_cache", value_rows.dtype, WRAPPED_FORMATS)
        static = _check_scales(k_scale, v_scale, (key_format, value_format), key_rows.shape[2], latent)
        keys = _wrap("k_scale", key_view, key_format, static[0], key_rows.shape[2])
        values = _wrap("v_scale", value_view, value_format, static[1], key_rows.shape[2])
        sizes = geometry_of(key_rows), geometry_of(value_rows).dim
        self._adopt((keys, values), (key_rows, value_rows), (key_cache, value_cache), layout, *sizes, latent)

    def _adopt(
        self,
        storage: tuple[Storage, Storage],
        rows: tuple[Array, Array],
        given: tuple[Any, Any],
        layout: str,
        geometry: Geometry,
        value_dim: int,
        latent: bool,
    ) -> None:
        self._device: str = rows[0].device
        self._backend: Backend = backends[self._device]
        self._storage, self._layout, self._latent = storage, layout, latent
        self._geometry, self._value_dim = geometry, value_dim
        self._given = given
        found = zip(("key_cache", "value_cache"), map(torch_tensors.whereabouts, given), strict=True)
        self._watched = {arg: each for arg, each in found if each is not None}
        self._keys, self._values = planes = tuple(map(plane_of, storage, rows))
        self._sign(planes)
        self._self_overlap: OverlapError | None = None  # such storage can still be read
        try:
            check_distinct_elements("cache", rows[0])
            check_distinct_elements("cache", rows[1])
        except OverlapError as error:
            self._self_overlap = error

    def _sign(self, planes: Sequence[Plane]) -> None:
        """For replays: the arrays that a call may use or must find writable, and all else that tells caches apart."""
        arrays = [each for plane in planes for each in plane.arrays if each is not None]
        self._arrays = (*arrays, *(array for array in self._given if isinstance(array, np.ndarray)))
        kinds = [(plane.format.name, plane.dynamic) for plane in planes]
        self._signature = repr((self._device, kinds, tuple(self._geometry), self._value_dim, self._latent))

    @classmethod
    def allocate(
        cls,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: Any = "float16",
        layout: str | None = None,
        value_dim: int | None = None,
        latent: bool = False,
        k_scale: Any = None,
        v_scale: Any = None,
        device: str = "cpu",
    ) -> Self:
        """A zeroed, aligned cache; with `layout=None`, in the fastest layout, whose bytes are private.

        `dtype` is a format, or a pair of them for keys and values. A quantised format without a static scale
        keeps one for each token and head (int4: for each group of channels). With `latent`, the values are the keys'
        first `value_dim` channels. `device` is "cpu", "cuda" for the current GPU, or "cuda:N".
        """
        keys = Geometry(
            as_size("num_blocks", num_blocks, least=0),
            as_size("block_size", block_size),
            as_size("num_kv_heads", num_kv_heads),
            as_size("head_dim", head_dim),
        )
        values = keys if value_dim is None else keys._replace(dim=as_size("value_dim", value_dim))
        layout = _FASTEST_LAYOUT if layout is None else check_layout(layout)
        formats, latent = parse_cache_formats(dtype), as_flag("latent", latent)
        _check_allocation(keys, values, layout, formats, latent)
        static = _check_scales(k_scale, v_scale, formats, keys.heads, latent)
        device = parse_device(device)
        if device == HOST:
            halves = [_least_bytes(*half) for half in zip((keys, values), formats, strict=True)]
            require_for_later(f"a cache of {keys.blocks} blocks", halves[0] if latent else sum(halves))
        key_storage = allocate_storage(device, layout, keys, formats[0], static[0])
        value_storage = None if latent else allocate_storage(device, layout, values, formats[1], static[1])
        return _assemble(cls, key_storage, value_storage, layout, keys, values.dim)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._device != HOST:
            reason = f"a cache on {self._device} cannot be pickled or copied: use copy_blocks with a target on the host"
            raise DeviceError("cache", reason)
        self._check_unmoved("cache")
        # The private views would come back as copies that no longer share the storage.
        keys, values = self._storage
        return _assemble, (
            type(self),
            keys,
            None if self._latent else values,
            self._layout,
            self._geometry,
            self._value_dim,
        )

    def _has_moved(self) -> bool:
        return any(tensor.is_freed() or tensor.is_replaced() for tensor in self._watched.values())

    def _check_unmoved(self, arg: str, *, writes: bool = False) -> None:
        for name, tensor in self._watched.items():
            if tensor.is_freed() or (writes and tensor.is_replaced()):
                cause = "as by share_memory_(), resize_() or set_()"
                raise InvalidArgumentError(
                    arg, f"{arg}'s {name} has moved since it was wrapped, {cause}: wrap it again"
                )

    def _check_writable(self, arg: str) -> None:
        self._check_unmoved(arg, writes=True)
        if self._self_overlap:
            raise OverlapError(arg, self._self_overlap.reason)
        check_writable(arg, self._keys.rows)
        check_writable(arg, self._values.rows)
        for array in self._given:  # they may have been made read-only since they were wrapped
            if isinstance(array, np.ndarray):
                check_writable(arg, array)

    @property
    def key_cache(self) -> Any:
        return self._given[0]

    @property
    def value_cache(self) -> Any:
        return self._given[1]

    @property
    def dtype(self) -> np.dtype | tuple[np.dtype, np.dtype]:
        """The format, which compares equal to its name; a pair if keys and values differ."""
        keys, values = self._keys.format, self._values.format
        return keys.label if keys is values or keys.by_channel else (keys.label, values.label)

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def device(self) -> str:
        return self._device

    @property
    def latent(self) -> bool:
        return self._latent

    @property
    def num_blocks(self) -> int:
        return self._geometry.blocks

    @property
    def block_size(self) -> int:
        return self._geometry.block_size

    @property
    def num_kv_heads(self) -> int:
        return self._geometry.heads

    @property
    def head_dim(self) -> int:
        return self._geometry.dim

    @property
    def value_dim(self) -> int:
        return self._value_dim

    @property
    def k_scale(self) -> np.ndarray | None:
        """A copy of the keys' static scales, one for each KV head, if they have any."""
        return copy.copy(self._storage[0].static)

    @property
    def v_scale(self) -> np.ndarray | None:
        return copy.copy(self._storage[1].static)

    @property
    def nbytes(self) -> int:
        """The size of the storage, scales included."""
        planes = (self._keys,) if self._latent else (self._keys, self._values)
        arrays = [
            array for plane in planes for array in (plane.rows, plane.measured if plane.dynamic else plane.scales)
        ]
        return sum(array.nbytes for array in arrays if array is not None)

    def __repr__(self) -> str:
        formats = "/".join(dict.fromkeys(plane.format.name for plane in (self._keys, self._values)))
        blocks, block_size, heads, dim = self._geometry
        values = f" ({'latent ' * self._latent}values of {self._value_dim})" * (self._latent or self._value_dim != dim)
        return (
            f"<PagedCache: {blocks} blocks of {block_size} tokens, {heads} KV heads of {dim}{values}, "
            f"{formats}, {self._layout}, {self.nbytes / 2**20:.1f} MiB on {self._device}>"
        )


def _check_scales(
    k_scale: Any, v_scale: Any, formats: tuple[Format, Format], heads: int, latent: bool
) -> tuple[np.ndarray | None, np.ndarray | None]:
    if any(stored.quantised for stored in formats):
        require(f"the scales of {heads} KV heads", 2 * heads * FLOAT32.dtype.itemsize)
    keys, values = (
        static_scales("k_scale", k_scale, formats[0], heads),
        static_scales("v_scale", v_scale, formats[1], heads),
    )
    if latent and values is not None and (keys is None or not np.array_equal(keys, values)):
        raise InvalidArgumentError("v_scale", "v_scale must be left out or equal k_scale: latent values are the keys")
    return keys, keys if latent else values


def _check_allocation(
    keys: Geometry, values: Geometry, layout: str, formats: tuple[Format, Format], latent: bool
) -> None:
    for arg, geometry in ("head_dim", keys), ("value_dim", values):
        if layout == "NZ" and geometry.dim % CHUNK:
            raise ShapeError(arg, f"{arg} is {geometry.dim}, but the NZ layout needs a multiple of {CHUNK}")
        if max(geometry.blocks, 1) * math.prod(geometry[1:]) * FLOAT32.dtype.itemsize > INT64_MAX // 2:
            raise BoundsError("num_blocks", f"num_blocks is {keys.blocks}, and the cache's size would overflow 64 bits")
    if latent and values.dim > keys.dim:
        raise ShapeError("value_dim", f"value_dim is {values.dim}, but latent values are among {keys.dim} key channels")
    if latent and formats[0] is not formats[1]:
        raise DTypeError("dtype", "dtype is a pair, but a latent cache stores its values as keys")


def _least_bytes(geometry: Geometry, stored: Format) -> int:
    """Without scales."""
    return math.prod(geometry[:3]) * stored.row_items(geometry.dim) * stored.item.itemsize


def _wrap(arg: str, array: Any, stored: Format, static: np.ndarray | None, heads: int) -> Storage:
    if static is None and stored.needs_scale:
        raise InvalidArgumentError(arg, f"{arg} must be given to wrap an {stored.name} array")
    return Storage(array, stored, np.ones(heads, np.float32) if static is None and stored.quantised else static)


def _leading_channels(keys: Storage, key_rows: Array, layout: str, dim: int) -> tuple[Storage, Array]:
    """A latent cache's values."""
    if keys.format.grouped or keys.format.by_channel:  # decoded whole; the spare channels are dropped afterwards
        return keys, key_rows[..., : keys.format.row_items(dim)]
    if layout != "NZ":
        rows = key_rows[..., :dim]
        return keys._replace(array=rows[:] if layout == "NHD" else rows.transpose(0, 2, 1, 3)), rows
    rows = key_rows[:, :, :, : dim // CHUNK]
    by_head = rows.transpose(0, 2, 3, 1, 4)  # several heads' chunks do not form one axis
    return keys._replace(array=by_head[:, 0] if rows.shape[2] == 1 else by_head), rows


def _assemble(
    cls: type[PagedCache], keys: Storage, values: Storage | None, layout: str, geometry: Geometry, value_dim: int
) -> Any:
    """A cache from checked parts. Without values it is latent."""
    cache, key_rows, latent = cls.__new__(cls), rows_of(keys, layout, geometry.heads), values is None
    if values is None:
        values, value_rows = _leading_channels(keys, key_rows, layout, value_dim)
    else:
        value_rows = rows_of(values, layout, geometry.heads)
    given = keys.array[:], values.array[:]  # callers may reshape these; the storage is private
    cache._adopt((keys, values), (key_rows, value_rows), given, layout, geometry, value_dim, latent)
    return cache


def check_cache(arg: str, given: Any) -> None:
    if not isinstance(given, PagedCache):
        raise DTypeError(arg, f"{arg} is a {type(given).__name__}, but must be a PagedCache")
    given._check_unmoved(arg)
