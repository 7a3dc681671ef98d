"""Keeping some of a sequence's tokens in the layers with full attention, and giving back the blocks of the others."""

from collections.abc import Hashable, Mapping

import numpy as np

from numkv.models.footprint import blocks_for
from numkv.sequences import rows
from numkv.sequences.manager import Manager
from numkv.sequences.record import Holding

Kept = Mapping[int, np.ndarray]  # by layer, ascending indices `[G, n]` into the held tokens, with the same n in all


def _extent(kept: Kept, block_size: int) -> tuple[int, int, int]:
    """How many tokens are kept, how many leading blocks stay as they are, and how many others are filled."""
    count = next(iter(kept.values())).shape[1]
    unmoved = min(int((each == np.arange(count)).all(axis=0).sum()) for each in kept.values())  # these lead
    staying = blocks_for(count, block_size) if unmoved == count else unmoved // block_size
    return count, staying, blocks_for(count, block_size) - staying


def keep(manager: Manager, seq: Hashable, kept: Kept) -> None:
    """`compact`, outside a step that has made room for it."""
    _, staying, moving = _extent(kept, manager.block_size)
    lacking, hoped = [0] * len(manager.pool.classes), [0] * len(manager.pool.classes)
    for group in manager.full_groups:
        leaving = manager.records[seq].holdings[group.number].blocks[staying:]
        lacking[group.number] = max(moving - int(np.count_nonzero(group.blocks.holders[leaving] == 1)), 0)
        hoped[group.number] = moving
    manager.make_room(lacking, hoped)
    compact(manager, seq, kept)


def compact(manager: Manager, seq: Hashable, kept: Kept) -> None:
    """The old blocks are released before the new ones are taken.

    So with room to spare they stay cached, and in a full pool the sequence is compacted within them.
    """
    record, size = manager.records[seq], manager.block_size
    count, staying, moving = _extent(kept, size)
    if count == (held := record.held(manager.full_groups[0].number)):
        return
    holdings = list(record.holdings)
    for group in manager.full_groups:
        blocks = holdings[group.number].blocks
        sources = group.slots(blocks, held)
        group.blocks.release(blocks[staying:])
        targets = group.blocks.take(moving)
        if moving:
            moved = {layer: sources[kept[layer][:, staying * size :]] for layer in group.layers}
            move_rows(manager, moved, group.slots(targets, count - staying * size))
        holdings[group.number] = Holding(np.concatenate([blocks[:staying], targets]), record.length - count)
    manager.journal.put(manager.records, seq, record._replace(holdings=tuple(holdings), compacted_at=record.length))


def move_rows(manager: Manager, sources: Mapping[int, np.ndarray], targets: np.ndarray) -> None:
    """Move each layer's rows from its slots `[G, n]` to the slots `targets`, which may hold some of them.

    What the targets held is saved first: a rollback may hand them back to a sequence or a cached prefix.
    """
    for layer, slots in sources.items():
        cache = manager.memory.caches[layer]
        written = rows.rows_at(cache, targets)
        moved = rows.gather(cache, rows.rows_at(cache, slots))
        manager.journal.note(rows.scatter, cache, written, rows.gather(cache, written))
        rows.scatter(cache, written, moved)
