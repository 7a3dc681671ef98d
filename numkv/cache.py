"""One layer's paged storage, checked once."""

import math
from typing import Any, Self

import numpy as np

from numkv.arrays import as_array, check_distinct_elements, check_writable, overlaps, starts_like
from numkv.dispatch import HOST, Backend, backends, parse_device
from numkv.errors import BoundsError, DeviceError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.formats import CACHE_FORMATS, FLOAT32, Format, format_of, parse_cache_formats
from numkv.layouts import Geometry, as_rows, check_layout, check_same_slots, geometry_of, storage_shape
from numkv.operands import CHUNK, Array, Plane
from numkv.scalars import INT64_MAX, as_flag, as_floats, as_size, check_each

_FASTEST_LAYOUT = "HND"


def _static_scales(arg: str, given: Any, stored: Format, heads: int) -> np.ndarray | None:
    if given is None:
        return None
    if not stored.quantised:
        raise InvalidArgumentError(arg, f"{arg} is given, but {stored.name} is stored without a scale")
    scales = as_floats(arg, given)
    if scales.shape not in ((), (1,), (heads,)):
        raise ShapeError(
            arg, f"{arg} has shape {scales.shape}, but must be one number, or one for each of {heads} KV heads"
        )
    check_each(arg, scales, np.isfinite(scales) & (scales > 0), "a positive, finite float32")
    return np.full(heads, scales)


class PagedCache:
    """The keys and values of one layer, in blocks of `block_size` tokens.

    The constructor wraps the caller's arrays, or strided views of them, without a copy; they must not be resized
    while wrapped. `num_kv_heads` is needed for the NZ layout. An int8 array needs its static scale: a positive
    number, or one for each KV head. For latent attention, `value_cache` is a slice of the leading channels of
    `key_cache`.

    >>> storage = np.zeros((64, 2, 16, 8, 128), np.float16)
    >>> PagedCache(storage[:, 0], storage[:, 1]).block_size
    16
    """

    __slots__ = (
        "_backend",
        "_device",
        "_geometry",
        "_key_cache",
        "_key_scales",
        "_keys",
        "_latent",
        "_layout",
        "_self_overlap",
        "_static",
        "_value_cache",
        "_value_dim",
        "_value_scales",
        "_values",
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
        formats = (
            format_of("key_cache", key_rows.dtype, CACHE_FORMATS),
            format_of("value_cache", value_rows.dtype, CACHE_FORMATS),
        )
        static = _check_scales(k_scale, v_scale, formats, key_rows.shape[2], latent)
        for arg, stored, scales in zip(("k_scale", "v_scale"), formats, static, strict=True):
            if stored.quantised and scales is None:
                raise InvalidArgumentError(arg, f"{arg} must be given to wrap an {stored.name} array")
        self._adopt((key_cache, value_cache), (key_rows, value_rows), layout, latent, static, (None, None))

    def _adopt(
        self,
        storage: tuple[Any, Any],
        rows: tuple[Array, Array],
        layout: str,
        latent: bool,
        static: tuple[np.ndarray | None, np.ndarray | None],
        dynamic: tuple[Array | None, Array | None],
    ) -> None:
        """Take checked parts. Dynamic scales are `[blocks, kv_heads, block_size]`."""
        self._device: str = rows[0].device
        self._backend: Backend = backends[self._device]
        self._key_cache, self._value_cache = storage
        self._key_scales, self._value_scales = dynamic
        self._layout, self._latent, self._static = layout, latent, static
        self._geometry, self._value_dim = geometry_of(rows[0]), geometry_of(rows[1]).dim
        self._keys, self._values = map(self._plane, rows, static, dynamic)
        self._self_overlap: OverlapError | None = None  # such storage can still be read
        try:
            check_distinct_elements("cache", rows[0])
            check_distinct_elements("cache", rows[1])
        except OverlapError as error:
            self._self_overlap = error

    def _plane(self, rows: Array, static: np.ndarray | None, dynamic: Array | None) -> Plane:
        stored = CACHE_FORMATS[rows.dtype]
        if dynamic is not None:
            return Plane(rows, stored, dynamic.transpose(0, 2, 1)[..., None], dynamic=True)
        return Plane(rows, stored, None if static is None else self._backend.from_host(static.reshape(1, 1, -1, 1)))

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
        keeps one for each token and head. With `latent`, the values are the keys' first `value_dim` channels.
        `device` is "cpu", "cuda" for the current GPU, or "cuda:N".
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
        backend = backends[parse_device(device)]

        def zeros(geometry: Geometry, stored: Format, scale: np.ndarray | None) -> tuple[Array, Array | None]:
            storage = backend.zeros(storage_shape(layout, geometry), stored.dtype)
            dynamic = stored.quantised and scale is None
            return storage, backend.zeros(
                (keys.blocks, keys.heads, keys.block_size), FLOAT32.dtype
            ) if dynamic else None

        key_cache, key_scales = zeros(keys, formats[0], static[0])
        value_cache, value_scales = (None, key_scales) if latent else zeros(values, formats[1], static[1])
        return _assemble(cls, (key_cache, value_cache), layout, values, static, (key_scales, value_scales))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._device != HOST:
            reason = f"a cache on {self._device} cannot be pickled or copied: use copy_blocks with a target on the host"
            raise DeviceError("cache", reason)
        # The private views would come back as copies that no longer share the storage.
        storage = self._key_cache, None if self._latent else self._value_cache
        parts = self._layout, geometry_of(self._values.rows), self._static, (self._key_scales, self._value_scales)
        return _assemble, (type(self), storage, *parts)

    def _check_writable(self, arg: str) -> None:
        if self._self_overlap:
            raise OverlapError(arg, self._self_overlap.reason)
        check_writable(arg, self._keys.rows)
        check_writable(arg, self._values.rows)
        for array in self._key_cache, self._value_cache:  # they may have been made read-only since they were wrapped
            if isinstance(array, np.ndarray):
                check_writable(arg, array)

    @property
    def key_cache(self) -> Any:
        return self._key_cache

    @property
    def value_cache(self) -> Any:
        return self._value_cache

    @property
    def dtype(self) -> np.dtype | tuple[np.dtype, np.dtype]:
        """The format, which compares equal to its name; a pair if keys and values differ."""
        keys, values = self._keys.format, self._values.format
        return keys.dtype if keys is values else (keys.dtype, values.dtype)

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
        return None if self._static[0] is None else self._static[0].copy()

    @property
    def v_scale(self) -> np.ndarray | None:
        return None if self._static[1] is None else self._static[1].copy()

    @property
    def nbytes(self) -> int:
        """The size of the storage, scales included."""
        planes = (self._keys,) if self._latent else (self._keys, self._values)
        return sum(plane.rows.nbytes + (0 if plane.scales is None else plane.scales.nbytes) for plane in planes)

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
    keys, values = (
        _static_scales("k_scale", k_scale, formats[0], heads),
        _static_scales("v_scale", v_scale, formats[1], heads),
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


def _assemble(
    cls: type[PagedCache], storage: tuple[Any, Any], layout: str, values: Geometry, static: Any, dynamic: Any
) -> Any:
    """A cache from checked parts. Without storage for values it is latent."""
    key_cache, value_cache = storage
    key_rows = as_rows("key_cache", as_array("key_cache", key_cache), layout, values.heads)
    if value_cache is not None:
        value_rows = as_rows("value_cache", as_array("value_cache", value_cache), layout, values.heads)
    elif layout == "NZ":
        value_rows = key_rows[:, :, :, : values.dim // CHUNK]
        by_head = value_rows.transpose(0, 2, 3, 1, 4)
        value_cache = by_head[:, 0] if values.heads == 1 else by_head  # several heads' chunks do not form one axis
    else:
        value_rows = key_rows[..., : values.dim]
        value_cache = value_rows[:] if layout == "NHD" else value_rows.transpose(0, 2, 1, 3)
    cache = cls.__new__(cls)
    cache._adopt((key_cache, value_cache), (key_rows, value_rows), layout, storage[1] is None, static, dynamic)
    return cache


def check_cache(arg: str, given: Any) -> None:
    if not isinstance(given, PagedCache):
        raise DTypeError(arg, f"{arg} is a {type(given).__name__}, but must be a PagedCache")
