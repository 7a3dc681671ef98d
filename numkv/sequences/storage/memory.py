"""The bytes behind a pool's blocks, and each layer's view of them."""

import math
from typing import Protocol

import numpy as np

from numkv.core.layouts import Geometry
from numkv.core.memo import Memo
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends
from numkv.models.footprint import Head, Kind, Layout
from numkv.models.layers import state_of
from numkv.paged.cache import PagedCache, _assemble
from numkv.paged.storage import Storage
from numkv.paged.tiles import view_tiles
from numkv.paged.views import some_heads, with_tiles

LAYOUT = "HND"  # in which a block's rows, and their scales, are evenly spaced
BYTE = np.dtype(np.uint8)


class Caches:
    """Some heads' blocks, by their places: `exact` ones and, in a format scaled by channel, `rounded` ones.

    Attention reads `both`.
    """

    __slots__ = "_memo", "both", "exact", "head", "heads", "rounded"

    def __init__(self, head: Head, exact: PagedCache, rounded: PagedCache | None) -> None:
        self.head, self.heads, self.exact, self.rounded = head, exact.num_kv_heads, exact, rounded
        self.both = exact if rounded is None else with_tiles(exact, rounded)
        self._memo = Memo()

    @classmethod
    def of(cls, head: Head, heads: int, block_size: int, exact: Array, rounded: Array | None) -> "Caches":
        """From rows of bytes, one for each place."""
        tiles = None if rounded is None else view_tiles(rounded, head.tiling(heads, block_size))
        return cls(head, _view(exact, head, heads, block_size), tiles)

    def some(self, heads: range) -> "Caches":
        return Caches(self.head, some_heads(self.exact, heads), self.rounded and some_heads(self.rounded, heads))

    def scratch(self, blocks: int, block_size: int, heads: int, *, rounded: int | None = None) -> "Caches":
        """Blocks of the same kind outside the pool, which hold anything."""
        exact, tiles = (
            None
            if count is None
            else self.exact._backend.empty((count, self.head.nbytes(heads, block_size, kind)), BYTE)
            for count, kind in ((blocks, False), (rounded, True))
        )
        return Caches.of(self.head, heads, block_size, exact, tiles)


class Memory(Protocol):
    """`caches` has the blocks of each layer that stores keys, and `pages` those of each group that may have any."""

    caches: dict[int, Caches]
    pages: dict[int, Caches]

    @property
    def nbytes(self) -> int: ...

    @property
    def device(self) -> str: ...

    def heads(self, group: int) -> dict[int, range]:
        """By layer, the numbers of its heads among the group's."""

    def spans(self, group: int) -> list[Caches]:
        """All heads of a group's blocks, in as few views as there can be."""

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy blocks of a size class from some places to others."""

    def state(self, layer: int, place: int | None) -> dict[str, Array]:
        """Views of a layer's arrays in the state at this place. For None, new zeros."""


def copy_places(source: Array, target: Array, sources: np.ndarray, targets: np.ndarray) -> None:
    """Between arrays with a row of bytes for each place."""
    if len(sources):
        blocks = [source[:, None, None]], [target[:, None, None]]
        backends[source.device].copy_blocks(*blocks, Indices(sources), Indices(targets))


class Arena:
    """One array, which every size class sees whole, as `places` of its own size. The pool keeps their blocks apart."""

    def __init__(self, layout: Layout, nbytes: int, device: str) -> None:
        self.nbytes, self.device, self._layout, self._backend = nbytes, device, layout, backends[device]
        memory = self._backend.zeros((nbytes,), BYTE)
        self.places = []
        for number, size in enumerate(layout.sizes):
            start = nbytes % size if number == layout.order[-1] else 0
            self.places.append(memory[start : start + nbytes // size * size].reshape(nbytes // size, size))
        by_kind = dict(zip(layout.kinds, self.places, strict=False))

        def view(number: int, is_page: bool) -> Caches:
            group, places = layout.groups[number], by_kind[Kind(number, is_page)]
            rounded = by_kind.get(Kind(number, is_page, is_rounded=True))
            return Caches.of(group.head, 1 if is_page else group.width, layout.block_size, places, rounded)

        self._spans = [view(number, is_page=False) for number in range(len(layout.groups))]
        self.pages = {kind.group: view(kind.group, is_page=True) for kind in layout.kinds if kind.is_page}
        self.caches = {
            layer: span.some(heads)
            for group, span in zip(layout.groups, self._spans, strict=True)
            for layer, heads in group.heads.items()
        }

    def heads(self, group: int) -> dict[int, range]:
        return self._layout.groups[group].heads

    def spans(self, group: int) -> list[Caches]:
        return [self._spans[group]]

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        copy_places(self.places[number], self.places[number], sources, targets)

    def state(self, layer: int, place: int | None) -> dict[str, Array]:
        arrays = state_of(self._layout.layers[layer]).arrays  # type: ignore[union-attr]
        if place is None:
            return {name: self._backend.zeros(shape, dtype) for name, (shape, dtype) in arrays.items()}
        state, starts = self.places[-1][place], self._layout.state_starts[layer]
        return {
            name: state[starts[name] : starts[name] + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for name, (shape, dtype) in arrays.items()
        }


def _view(places: Array, head: Head, heads: int, block_size: int) -> PagedCache:
    """The exact blocks whose parts lie at the start of each of the `places`."""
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
