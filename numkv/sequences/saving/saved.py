"""A sequence outside the pool: its record, and what its tables hold as bytes."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from numkv.core.headroom import require
from numkv.core.operands import Indices
from numkv.interop.views import on_host
from numkv.models.footprint import Head, Layout, blocks_for
from numkv.paged.views import stored_arrays
from numkv.sequences.blocks.record import Holdings, Record, Recurrence
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.manager import Manager
from numkv.sequences.storage import rows
from numkv.sequences.storage.tables import Table

State = dict[tuple[int, str], np.ndarray]  # by layer and name, an array's bytes
Parts = dict[str, np.ndarray]  # by name, what a table holds of one layer: `[rows, heads, bytes]`
ROUNDED = "rounded_"  # before the names of the parts of rounded blocks


class Saved(NamedTuple):
    """A record whose tables have no entries, and by layer and table, what those held, as bytes on the host.

    A state that is None is zeros, or is not held. `block_size` matters only to rounded blocks.
    """

    record: Record
    parts: dict[int, list[Parts]]
    states: tuple[State | None, State | None]  # the current one, and the previous one
    block_size: int


def is_uniform(layout: Layout) -> bool:
    """Whether the constructor could have made such layers."""
    return layout.is_one_group and len({getattr(layer, "num_kv_heads", None) for layer in layout.layers}) == 1


def _shapes(head: Head, heads: int, held: int, rounded: range, size: int) -> dict[str, tuple[int, int, int]]:
    """Exact tokens go by themselves, and rounded ones in whole blocks."""
    exact = held - len(range(rounded.start * size, min(rounded.stop * size, held)))
    shapes = {part.name: (exact, heads, part.nbytes) for part in head.parts}
    for name, ((_, count, items), dtype) in head.tiling(heads, size).parts.items() if head.rounded else ():
        shapes[ROUNDED + name] = len(rounded) * count, heads, items * dtype.itemsize
    return shapes


def part_shapes(layout: Layout, record: Record, size: int) -> dict[int, list[dict[str, tuple[int, int, int]]]]:
    """Those of `Saved.parts`."""
    shapes = {}
    for group, holdings in zip(layout.groups, record.holdings, strict=True):
        for layer, heads in group.heads.items():
            own, width = (holdings, len(heads)) if len(holdings) == 1 else (holdings[heads.start : heads.stop], 1)
            shapes[layer] = [
                _shapes(group.head, width, record.length - each.dropped, each.rounded, size) for each in own
            ]
    return shapes


def _exact_rows(table: Table, start: int) -> np.ndarray:
    exact = table.caches.exact
    slots = [table.slots(first, last) for cache, first, last in table.stretches(start, table.held) if cache is exact]
    return rows.rows_at(exact, np.concatenate([NO_BLOCKS, *slots]))


def parts_of(table: Table) -> Parts:
    caches = table.caches
    copies, backend = rows.gather(caches.exact, _exact_rows(table, 0)), caches.exact._backend
    if caches.rounded is not None:
        places, stored = table.places[table.rounded.start : table.rounded.stop], stored_arrays(caches.rounded)
        copies += (blocks := [backend.empty((len(places), *each.shape[1:]), each.dtype) for each in stored])
        if len(places):
            backend.copy_blocks(stored, blocks, Indices(places), Indices(np.arange(len(places))))
    shapes = _shapes(caches.head, caches.heads, table.held, table.rounded, table.block_size)
    return {name: on_host(copy).view(np.uint8).reshape(shapes[name]) for name, copy in zip(shapes, copies, strict=True)}


def fill(table: Table, parts: Parts, first: int = 0) -> None:
    """Its blocks from the `first` on."""
    caches, targets = table.caches, _exact_rows(table, first * table.block_size)
    backend = caches.exact._backend
    if len(targets):
        own = (parts[part.name][-len(targets) :] for part in caches.head.parts)
        rows.scatter(
            caches.exact,
            targets,
            [backend.from_host(each.view(rows.BITS).reshape(-1, 1, each.shape[2])) for each in own],
        )
    places = table.places[max(table.rounded.start, first) : table.rounded.stop]
    if caches.rounded is not None and len(places):
        stored, own = stored_arrays(caches.rounded), (each for name, each in parts.items() if name.startswith(ROUNDED))
        blocks = [
            part.view(to.dtype).reshape(-1, *to.shape[1:])[-len(places) :] for part, to in zip(own, stored, strict=True)
        ]
        backend.copy_blocks(
            list(map(backend.from_host, blocks)), stored, Indices(np.arange(len(places))), Indices(places)
        )


def blocks_of(manager: Manager, record: Record, shared: list[Holdings] | None = None) -> list[int]:
    """What a sequence takes in each size class, beside the leading entries that are `shared`."""
    counts = [0] * len(manager.pool.classes)
    for group, holdings in zip(manager.groups, record.holdings, strict=True):
        for number, (_, dropped, rounded) in enumerate(holdings):
            first = len(shared[group.number][number].blocks) if shared else 0
            for kind, count in group.pager(holdings).counts(
                blocks_for(record.length - dropped, group.block_size), rounded, first
            ):
                counts[kind.number] += count
    if manager.states is not None:
        counts[-1] = bool(record.length) + bool(record.recurrence.previous_length)
    return counts


def copy_out(manager: Manager, seq: Hashable) -> Saved:
    record, layout, memory = manager.get(seq), manager.layout, manager.memory
    holdings = tuple(tuple(each._replace(blocks=NO_BLOCKS) for each in own) for own in record.holdings)
    require(f"a copy of sequence {seq!r}", manager.pool.grains(blocks_of(manager, record)) * layout.grain)
    parts = {
        layer: list(map(parts_of, manager.tables(layer, own, record.length)))
        for group, own in zip(manager.groups, record.holdings, strict=True)
        for layer in group.layers
    }

    def state(block: int | None) -> State | None:
        if block is None:
            return None
        place = manager.pool.classes[-1].places.item(block)
        return {
            (layer, name): on_host(array).reshape(-1).view(np.uint8).copy()
            for layer in layout.state_starts
            for name, array in memory.state(layer, place).items()
        }

    current, previous, previous_length, _ = record.recurrence
    record = record._replace(holdings=holdings, recurrence=Recurrence(previous_length=previous_length))
    return Saved(record, parts, (state(current), state(previous)), manager.block_size)
