"""A sequence outside the pool: copying it out, and into a cache with any block size."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from numkv.core.headroom import require
from numkv.dispatch import backends
from numkv.interop.views import on_host
from numkv.models.footprint import Layout, blocks_for
from numkv.sequences import rows
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.manager import Manager
from numkv.sequences.record import Holding, Record, Recurrence

State = dict[tuple[int, str], np.ndarray]  # by layer and name, an array's bytes


class Saved(NamedTuple):
    """A record without blocks, and what those held, as bytes on the host.

    `parts` has, by layer and name, rows `[held, G, bytes]`. A state that is None is zeros, or is not held.
    """

    record: Record
    parts: dict[tuple[int, str], np.ndarray]
    states: tuple[State | None, State | None] = None, None  # the current one, and the previous one


def is_uniform(layout: Layout) -> bool:
    """Whether the constructor could have made such layers."""
    heads = {getattr(layer, "num_kv_heads", None) for layer in layout.layers}
    return len(layout.sizes) == len(layout.groups) == len(heads) == 1


def part_shapes(layout: Layout, record: Record) -> dict[tuple[int, str], tuple[int, int, int]]:
    return {
        (layer, part.name): (record.held(number), layout.layers[layer].num_kv_heads, part.nbytes)  # type: ignore[union-attr]
        for number, group in enumerate(layout.groups)
        for layer in group.starts
        for part in group.head.parts
    }


def blocks_of(layout: Layout, record: Record) -> list[int]:
    """What a saved sequence takes in each size class."""
    counts = [blocks_for(record.held(number), layout.block_size) for number in range(len(layout.groups))]
    states = bool(record.length) + bool(record.recurrence.previous_length)
    return [*counts, states] if layout.state_starts else counts


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def copy_out(manager: Manager, seq: Hashable) -> Saved:
    record, layout, memory = manager.get(seq), manager.layout, manager.memory
    require(f"a copy of sequence {seq!r}", manager.pool.units(blocks_of(layout, record)) * layout.unit)
    parts, shapes = {}, part_shapes(layout, record)
    for group, holding, described in zip(manager.groups, record.holdings, layout.groups, strict=True):
        slots = group.slots(holding.blocks, record.held(group.number))
        for layer in group.layers:
            copies = rows.gather(memory.caches[layer], rows.rows_at(memory.caches[layer], slots).T)
            for part, copy in zip(described.head.parts, copies, strict=True):
                parts[layer, part.name] = on_host(copy).view(np.uint8).reshape(shapes[layer, part.name])

    def state(block: int | None) -> State | None:
        if block is None:
            return None
        place = manager.pool.classes[-1].places.item(block)
        return {
            (layer, name): _as_bytes(on_host(array)).copy()
            for layer in layout.state_starts
            for name, array in memory.state(layer, place).items()
        }

    current, previous, previous_length, _ = record.recurrence
    holdings = tuple(Holding(NO_BLOCKS, each.dropped) for each in record.holdings)
    record = record._replace(holdings=holdings, recurrence=Recurrence(previous_length=previous_length))
    return Saved(record, parts, (state(current), state(previous)))


def copy_in(manager: Manager, seq: Hashable, saved: Saved) -> None:
    manager.check_new(seq, "new_seq")
    record, layout, backend = saved.record, manager.layout, backends[manager.memory.device]
    manager.make_room(counts := blocks_of(layout, record))
    holdings = []
    for group, count, described in zip(manager.groups, counts, layout.groups, strict=False):
        holdings.append(Holding(group.blocks.take(count), record.holdings[group.number].dropped))
        slots = group.slots(holdings[-1].blocks, record.held(group.number))
        for layer in group.layers if count else ():
            cache, parts = (
                manager.memory.caches[layer],
                [saved.parts[layer, part.name] for part in described.head.parts],
            )
            copies = [backend.from_host(part.view(rows.BYTE).reshape(-1, 1, part.shape[2])) for part in parts]
            rows.scatter(cache, rows.rows_at(cache, slots).T, copies)
    current, previous = (None if state is None else _state_block(manager, state) for state in saved.states)
    recurrence = Recurrence(current, previous, record.recurrence.previous_length)
    manager.store(seq, record._replace(holdings=tuple(holdings), recurrence=recurrence), in_prompt=True)


def _state_block(manager: Manager, state: State) -> int:
    blocks, backend = manager.pool.classes[-1], backends[manager.memory.device]
    block = blocks.take(1).item()
    for layer in manager.layout.state_starts:
        for name, array in manager.memory.state(layer, blocks.places.item(block)).items():
            rows.copy_whole(backend.from_host(state[layer, name]), array.reshape(-1).view(np.uint8))
    return int(block)
