"""An entry's name and bytes, and where those lie in a pool. The pool's layout may change; an entry's may not."""

import hashlib
import json
import math
from typing import NamedTuple

import numpy as np

from numkv.core.backend import HOST
from numkv.core.operands import Array
from numkv.dispatch import backends
from numkv.interop.views import on_host
from numkv.models.footprint import Kind, Layout
from numkv.models.layers import state_of
from numkv.sequences.saving.file_format import _describe_each
from numkv.sequences.storage.memory import Arena
from numkv.sequences.storage.rows import copy_whole
from numkv.sequences.store.folder import STATE, VERSION


class Naming:
    """Everything but the salt and the tokens under which a prefix is found."""

    def __init__(self, model: str, layout: Layout) -> None:
        described = [VERSION, model, layout.block_size, _describe_each(layout)]
        self._space = hashlib.sha256(json.dumps(described, sort_keys=True, separators=(",", ":")).encode()).digest()
        self.model, self.block_size = model.encode(errors="backslashreplace").decode(), layout.block_size

    def prefix(self, digest: bytes) -> bytes:
        return hashlib.sha256(self._space + digest).digest()


class _Piece(NamedTuple):
    """An array in a place. One that `is_interleaved` lies there with its last two axes swapped."""

    start: int
    shape: tuple[int, ...]
    itemsize: int
    is_interleaved: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def view(self, memory: np.ndarray) -> np.ndarray:
        own = memory[self.start : self.start + self.nbytes]
        if not self.is_interleaved:
            return own
        heads, rows, items = self.shape
        return own.view(f"u{self.itemsize}").reshape(heads, items, rows).transpose(0, 2, 1)


class Codec:
    """Between the places of one size class and the data of the entries called `part`."""

    def __init__(self, part: str, places: Array, pieces: list[_Piece]) -> None:
        self.part, self._places, self._pieces = part, places, pieces
        self.nbytes = sum(each.nbytes for each in pieces)

    def _pairs(self, memory: np.ndarray, data: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs, start = [], 0
        for piece in self._pieces:
            view = piece.view(memory)
            pairs.append((view, data[start : (start := start + view.nbytes)].view(view.dtype).reshape(view.shape)))
        return pairs

    def copy_out(self, place: int) -> np.ndarray:
        data = np.empty(self.nbytes, np.uint8)
        for source, target in self._pairs(on_host(self._places[place]), data):
            target[...] = source
        return data

    def copy_in(self, place: int, data: np.ndarray) -> None:
        own = self._places[place]
        memory = own if own.device == HOST else np.zeros(own.shape, np.uint8)
        for target, source in self._pairs(memory, data):
            target[...] = source
        if memory is not own:
            copy_whole(backends[own.device].from_host(memory), own)


def _block_pieces(layout: Layout, kind: Kind, device: str) -> list[_Piece]:
    head, heads, size = layout.groups[kind.group].head, layout.groups[kind.group].width, layout.block_size
    if not kind.is_rounded:
        starts = head.offsets(heads * size)
        return [_Piece(start, (heads, size, part.nbytes), 1) for part, start in zip(head.parts, starts, strict=False)]
    pieces, start = [], 0
    for name, (shape, dtype) in head.tiling(heads, size).parts.items():
        pieces.append(_Piece(start, shape, dtype.itemsize, name == "keys" and backends[device].INTERLEAVES))
        start += pieces[-1].nbytes
    return pieces


def codecs_of(layout: Layout, memory: Arena) -> dict[int, Codec]:
    """By size class, for those that serve prefixes."""
    codecs = {
        number: Codec(
            str(min(layout.groups[kind.group].heads)), memory.places[number], _block_pieces(layout, kind, memory.device)
        )
        for number, kind in enumerate(layout.kinds)
        if not kind.is_page
    }
    pieces = [
        _Piece(starts[name], shape, dtype.itemsize)
        for layer, starts in layout.state_starts.items()
        for name, (shape, dtype) in sorted(state_of(layout.layers[layer]).arrays.items())  # type: ignore[union-attr]
    ]
    return codecs | ({len(layout.kinds): Codec(STATE, memory.places[-1], pieces)} if pieces else {})
