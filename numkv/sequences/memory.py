"""The bytes behind a pool's blocks, and each layer's view of them."""

import math
from typing import Protocol

import numpy as np

from numkv.core.layouts import Geometry
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends
from numkv.models.footprint import Head, Layout
from numkv.models.layers import state_of
from numkv.paged.cache import PagedCache, _assemble
from numkv.paged.storage import Storage

LAYOUT = "HND"  # in which a block's rows, and their scales, are evenly spaced


class Memory(Protocol):
    """`caches` has a view for each layer that stores keys, whose blocks are the places of its group."""

    caches: dict[int, PagedCache]

    @property
    def nbytes(self) -> int: ...

    @property
    def device(self) -> str: ...

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy blocks of a size class from some places to others."""

    def state(self, layer: int, place: int | None) -> dict[str, Array]:
        """Views of a layer's arrays in the state at this place. For None, new zeros."""


class Arena:
    """One array, which every size class sees whole, as places of its own size. The pool keeps their blocks apart."""

    def __init__(self, layout: Layout, nbytes: int, device: str) -> None:
        self.nbytes, self.device, self._layout, self._backend = nbytes, device, layout, backends[device]
        memory = self._backend.zeros((nbytes,), np.dtype(np.uint8))
        self._places = []
        for number, size in enumerate(layout.sizes):
            start = nbytes % size if number == layout.order[-1] else 0
            self._places.append(memory[start : start + nbytes // size * size].reshape(nbytes // size, size))
        self.caches = {
            layer: _view(places[:, start:], group.head, layout.layers[layer].num_kv_heads, layout.block_size)  # type: ignore[union-attr]
            for group, places in zip(layout.groups, self._places, strict=False)
            for layer, start in group.starts.items()
        }

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        blocks = [self._places[number][:, None, None]]
        self._backend.copy_blocks(blocks, blocks, Indices(sources), Indices(targets))

    def state(self, layer: int, place: int | None) -> dict[str, Array]:
        arrays = state_of(self._layout.layers[layer]).arrays  # type: ignore[union-attr]
        if place is None:
            return {name: self._backend.zeros(shape, dtype) for name, (shape, dtype) in arrays.items()}
        state, starts = self._places[-1][place], self._layout.state_starts[layer]
        return {
            name: state[starts[name] : starts[name] + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for name, (shape, dtype) in arrays.items()
        }


def _view(places: Array, head: Head, heads: int, block_size: int) -> PagedCache:
    """The layer whose parts lie at the start of each of the `places`, which are rows of bytes."""
    rows, arrays = (len(places), heads, block_size), {}
    for part, start in zip(head.parts, head.offsets(heads * block_size), strict=False):
        own = places[:, start : start + heads * block_size * part.nbytes]
        arrays[part.name] = own.view(part.dtype).reshape(*rows, part.items)

    def storage(side: str) -> Storage:
        stored, scales = getattr(head, f"{side}_format"), arrays.get(f"{side}_scales")
        return Storage(arrays[f"{side}s"], stored, None, scales if scales is None or stored.grouped else scales[..., 0])

    geometry = Geometry(len(places), block_size, heads, head.head_dim)
    values = None if head.latent else storage("value")
    return _assemble(PagedCache, storage("key"), values, LAYOUT, geometry, head.value_dim)
