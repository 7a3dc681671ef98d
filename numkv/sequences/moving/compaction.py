"""Compacting a sequence: each head of its layers with full attention keeps some of its tokens."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from numkv.sequences.blocks.record import Record
from numkv.sequences.manager import Manager
from numkv.sequences.moving.rewrite import Job, Kept, Rewrite
from numkv.sequences.storage.tables import Loose


class Choice(NamedTuple):
    """A layer that `kept` does not name keeps all. Up to `undoable` last tokens that all keep may be truncated."""

    kept: Kept
    undoable: int = 0
    loose: Mapping[int, Loose] = {}  # see `Job`
    again: bool = True


def _whole_tail(indices: np.ndarray, held: int, most: int) -> int:
    last = indices[len(indices) - min(most, len(indices)) :]
    return int(np.count_nonzero(last == np.arange(held - len(last), held)))


def compacted(manager: Manager, seq: Hashable, record: Record, choice: Choice) -> tuple[dict[str, Any], list[Job]]:
    """The fields of the record that change, but for its blocks, and the work on those."""
    held = {layer: manager.held_by_head(record, layer) for layer in manager.full_layers}
    kept = {layer: choice.kept.get(layer) or list(map(np.arange, counts)) for layer, counts in held.items()}
    shrinking = {layer for layer, counts in held.items() if list(map(len, kept[layer])) != counts}
    rotations = {layer: manager.rotations(record, layer) for layer in kept}
    jobs = []
    for group in manager.full_groups:
        loose = {layer: choice.loose[layer] for layer in group.layers if layer in choice.loose} or None
        if loose or any(layer in shrinking or (shrinking and rotations[layer]) for layer in group.layers):
            before = record.holdings[group.number]
            jobs.append(Job(seq, group, before, record.length, record.length, kept, rotations, loose, choice.again))
    if not shrinking:
        return {}, jobs
    tail = min(choice.undoable, record.length - record.compacted_at)
    for layer, counts in held.items() if tail else ():
        tail = min(_whole_tail(own, count, tail) for own, count in zip(kept[layer], counts, strict=True))
    positions = {layer: [own[: len(own) - tail] for own in heads] for layer, heads in kept.items()}
    for layer, heads in positions.items() if record.compacted_at else ():
        heads[:] = [known[own] for known, own in zip(manager.positions(record, layer), heads, strict=True)]
    turn = record.turn
    if turn is not None:  # Heads part ways, so the tokens are rotated back for good.
        angles = {layer: each for layer, each in turn.angles.items() if layer not in kept}
        turn = turn._replace(angles=angles) if angles else None
    changed = {"positions": positions, "turn": turn, "reworked": record.length, "started": True}
    return {"compacted_at": record.length - tail, **changed}, jobs


def keep(manager: Manager, seq: Hashable, kept: Kept) -> None:
    record = manager.records[seq]
    fields, jobs = compacted(manager, seq, record, Choice(kept))
    if jobs:
        chores = Rewrite(manager, jobs).chores
        manager.journal.put(manager.records, seq, record._replace(**fields))
        manager.finish(chores)
