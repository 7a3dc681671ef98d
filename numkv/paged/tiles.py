"""One layer's storage in a format that is scaled by channel. Only a manager of sequences uses it.

Tokens are first written to an ordinary cache of float16. A finished block is then *rounded* into one of these, whole.
"""

import math
from typing import NamedTuple

import numpy as np

from numkv.core.formats import FLOAT16, FLOAT32, GROUP, TILE, Format
from numkv.core.layouts import Geometry
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends
from numkv.paged.cache import PagedCache, _assemble
from numkv.paged.storage import Storage

_ALIGNMENT = 16


class Tiling(NamedTuple):
    """What a layer stores in a rounded block."""

    format: Format
    heads: int
    block_size: int
    head_dim: int
    value_dim: int
    latent: bool

    @property
    def parts(self) -> dict[str, tuple[tuple[int, int, int], np.dtype]]:
        """Each array's shape `[heads, rows, items]` in a block, and its dtype, in the order of `stored_arrays`."""
        keys, values, rows = self.format, self.format.values, (self.heads, self.block_size)
        assert values is not None
        tiles, width = -(-self.block_size // TILE), -(-self.head_dim // GROUP) * GROUP
        parts = {
            "keys": ((*rows, keys.row_items(self.head_dim)), keys.item),
            "values": ((*rows, values.row_items(self.value_dim)), values.item),
            "key_scales": ((self.heads, 2 * tiles, width), FLOAT16.dtype),
            "value_scales": ((*rows, 1), np.dtype(np.uint32) if values.grouped else FLOAT32.dtype),
        }
        return {name: part for name, part in parts.items() if name.startswith("key") or not self.latent}

    @property
    def nbytes(self) -> int:
        used = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts.values())
        return -(-used // _ALIGNMENT) * _ALIGNMENT


def view_tiles(places: Array, tiling: Tiling) -> PagedCache:
    """The layer whose blocks are the first `tiling.nbytes` of each of the `places`, which are rows of bytes."""
    arrays, start = {}, 0
    for name, ((heads, rows, items), dtype) in tiling.parts.items():
        own = places[:, start : (start := start + heads * rows * items * dtype.itemsize)].view(dtype)
        if name == "keys" and backends[places.device].INTERLEAVES:
            arrays[name] = own.reshape(len(places), heads, items, rows).transpose(0, 1, 3, 2)
        else:
            arrays[name] = own.reshape(len(places), heads, rows, items)
    keys, values = Storage(arrays["keys"], tiling.format, None, arrays["key_scales"]), None
    if not tiling.latent and (stored := tiling.format.values):
        scales = arrays["value_scales"]
        values = Storage(arrays["values"], stored, None, scales if stored.grouped else scales[..., 0])
    geometry = Geometry(len(places), tiling.block_size, tiling.heads, tiling.head_dim)
    cache: PagedCache = _assemble(PagedCache, keys, values, "HND", geometry, tiling.value_dim)
    return cache


def write_tiles(key: Array, value: Array | None, tiles: PagedCache, blocks: np.ndarray, *, again: bool = False) -> None:
    """Round float32 or float16 tokens `[len(blocks) * block_size, G, D]` into whole blocks. Nothing is checked.

    A latent cache takes no `value`. Keys that are rounded `again` get coarser steps, on which rounding them any
    number of times loses little more.
    """
    if len(blocks):
        tiles._backend.write_tiles(key, value, tiles._keys, tiles._values, Indices(blocks), again)
