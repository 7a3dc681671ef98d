"""How `numkv.reference` finds a token in a cache's arrays, and what the bytes of each format mean."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from numkv.paged.cache import PagedCache

_RANGES = {"int8": (-127, 127), "int4": (-8, 7), "float8_e4m3fn": (-448, 448), "float8_e5m2": (-57344, 57344)}

_GROUP = 32
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)
_SIGNS = np.where(0x9E3779B9 >> np.arange(_GROUP, dtype=np.int64) & 1, -1, 1)
_ROTATION = _HADAMARD * _SIGNS / math.sqrt(_GROUP)  # Orthogonal, so its transpose undoes it.


class Half(NamedTuple):
    """The keys or the values of a cache.

    `static` is a scale for each head. `dynamic` is `[blocks, G, block_size, n]`: one scale, or for int4 the step and
    zero of each group.
    """

    array: np.ndarray
    layout: str
    format: str
    heads: int
    dim: int
    static: np.ndarray | None
    dynamic: np.ndarray | None

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            stored, measured = self._encode(rows.astype(np.float32)) if self.format in _RANGES else (rows, None)
            scatter(self.array, self.layout, slots, stored.astype(self.array.dtype))
        if self.dynamic is not None and measured is not None:
            scatter(self.dynamic, "HND", slots, measured)

    def read(self, slots: np.ndarray) -> np.ndarray:
        stored = gather(self.array, self.layout, slots, self.heads)
        measured = None if self.dynamic is None else gather(self.dynamic, "HND", slots, self.heads)
        if self.format != "int4":
            rows = float64(stored) if measured is None else float64(stored) * measured
        else:
            rows = _unpack(stored) - 8.0 if measured is None else _decode_groups(_unpack(stored), measured)
        return rows[..., : self.dim] * (1 if self.static is None else self.static[:, None])

    def copy_to(self, target: Half, src: np.ndarray, dst: np.ndarray) -> None:
        scatter(target.array, target.layout, dst, gather(self.array, self.layout, src, self.heads))
        if self.dynamic is not None and target.dynamic is not None:
            scatter(target.dynamic, "HND", dst, gather(self.dynamic, "HND", src, self.heads))

    def _encode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return what a quantised format stores for float32 rows, and any scales that it measured."""
        if self.format == "int4":
            rows = np.pad(rows, [(0, 0), (0, 0), (0, -self.dim % _GROUP)])
            if self.static is not None:
                return _pack(self._round(rows / self.static[:, None]) + 8), None
            codes, parameters = _encode_groups(rows)
            return _pack(codes), parameters
        if self.static is not None:
            return self._round(rows / self.static[:, None]), None
        absmax = np.abs(rows).max(axis=-1, keepdims=True)
        scales = np.where(np.isfinite(absmax), absmax / np.float32(_RANGES[self.format][1]), np.float32("nan"))
        return self._round(rows / np.where(scales == 0, np.float32(1), scales)), scales

    def _round(self, scaled: np.ndarray) -> np.ndarray:
        """Saturate, and round to nearest even. An integer format has no NaN, and stores 0 for one."""
        clipped = np.clip(scaled, *_RANGES[self.format])
        return np.nan_to_num(np.rint(clipped)) if self.format.startswith("int") else clipped.astype(self.format)


def halves(cache: PagedCache) -> list[Half]:
    """Return the keys, and the values unless the cache is latent."""
    cache._check_unmoved("cache")
    found = []
    for (array, stored, static, dynamic), dim in zip(cache._storage, (cache.head_dim, cache.value_dim), strict=True):
        if dynamic is not None and stored.name != "int4":
            dynamic = dynamic[..., None]
        found.append(Half(array, cache.layout, stored.name, cache.num_kv_heads, dim, static, dynamic))
    return found[:1] if cache.latent else found


def gather(array: np.ndarray, layout: str, slots: np.ndarray, heads: int) -> np.ndarray:
    tokens = _by_token(array, layout)
    return tokens[np.divmod(slots, tokens.shape[1])].reshape(len(slots), heads, math.prod(tokens.shape[2:]) // heads)


def scatter(array: np.ndarray, layout: str, slots: np.ndarray, rows: np.ndarray) -> None:
    tokens = _by_token(array, layout)
    tokens[np.divmod(slots, tokens.shape[1])] = rows.reshape(len(slots), *tokens.shape[2:])


def float64(array: ArrayLike) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        return np.array(array, np.float64)


def _by_token(array: np.ndarray, layout: str) -> np.ndarray:
    """View storage as `[blocks, block_size, ...]`; in every layout the other axes then flatten to `g * D + d`."""
    return array if layout == "NHD" else array.swapaxes(1, 2)


def _split(rows: np.ndarray, size: int) -> np.ndarray:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // size, size)


def _join(parts: np.ndarray) -> np.ndarray:
    return parts.reshape(*parts.shape[:-2], parts.shape[-2] * parts.shape[-1])


_NIBBLE_SHIFTS = np.array([8 * (channel % 8) + 4 * (channel // 8) for channel in range(16)], np.uint64)


def _pack(codes: np.ndarray) -> np.ndarray:
    """Put 16 codes in a word: byte i holds channel i in its low four bits, and channel 8 + i in its high ones."""
    return (_split(codes.astype(np.uint64), 16) << _NIBBLE_SHIFTS).sum(axis=-1)


def _unpack(words: np.ndarray) -> np.ndarray:
    return _join(words[..., None] >> _NIBBLE_SHIFTS & np.uint64(15)).astype(np.float64)


def _fit_levels(rotated: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return codes from 0 to 15, and the step and zero in bfloat16 that those along the last axis share."""

    def mean(x: np.ndarray) -> np.ndarray:
        return x.mean(axis=-1, keepdims=True)

    def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return np.where(denominator == 0, 0, numerator / denominator)

    def bfloat16(x: np.ndarray) -> np.ndarray:
        return float64(x.astype(ml_dtypes.bfloat16))

    lowest = rotated.min(axis=-1, keepdims=True)
    unit = (rotated.max(axis=-1, keepdims=True) - lowest) / 15

    # Sixteen even levels give first codes; the step and zero are the least-squares line through those.
    exact = ratio(rotated - lowest, unit)
    first = np.rint(exact)
    slope = ratio(mean(first * exact) - mean(first) * mean(exact), mean(first * first) - mean(first) ** 2)
    step = bfloat16(slope * unit)
    zero = bfloat16(lowest + unit * mean(exact) - step * mean(first))
    return np.nan_to_num(np.clip(np.rint((rotated - zero) / step), 0, 15)), step, zero


def _encode_groups(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of rotated groups, and each group's step and zero as two bfloat16 in one word."""
    groups = _split(float64(rows), _GROUP)
    rotated = np.where(np.isfinite(groups).all(axis=-1, keepdims=True), groups @ _ROTATION.T, np.nan)
    codes, step, zero = _fit_levels(rotated)
    parameters = np.concatenate([step, zero], axis=-1).astype(ml_dtypes.bfloat16)
    return _join(codes), parameters.view(np.uint32)[..., 0]


def _decode_groups(codes: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    step, zero = np.split(float64(np.ascontiguousarray(parameters[..., None]).view(ml_dtypes.bfloat16)), 2, axis=-1)
    with np.errstate(invalid="ignore"):
        return _join((_split(codes, _GROUP) * step + zero) @ _ROTATION)
