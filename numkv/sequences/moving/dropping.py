"""Forgetting a range of a sequence's positions, and moving the later tokens down."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from numkv.checks.arrays import check_axes, check_shape
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import FLOAT16, FLOAT32, FLOAT_FORMATS, format_of
from numkv.core.operands import UNBOUNDED
from numkv.interop.views import as_array, is_array, on_host
from numkv.models.footprint import Head, blocks_for
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.blocks.record import TOKEN_BYTES, Record, Turn
from numkv.sequences.manager import Manager
from numkv.sequences.moving.rewrite import Job, Rewrite
from numkv.sequences.storage.tables import Rotation


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and all(map(is_array, given))


def _angles_at(pair: Any, distance: int, head: Head) -> np.ndarray:
    """An angle is the same whatever attention factor is in the tables."""
    if not _is_pair(pair):
        raise DTypeError("rope", "rope must be (cos, sin), a list with such a pair or None for each layer, or None")
    cos, sin = (as_array("rope", table) for table in pair)
    check_axes("rope", cos, "[max_position, rotary_dim // 2]", 2)
    check_shape("rope", sin, cos.shape, "that of its cos")
    for table in cos, sin:
        format_of("rope", table.dtype, FLOAT_FORMATS)
    most = head.head_dim - head.latent * head.value_dim
    if not 0 < 2 * cos.shape[1] <= most:
        raise ShapeError(
            "rope", f"rope rotates {2 * cos.shape[1]} channels, but must rotate from 2 to the keys' {most}"
        )
    if distance >= len(cos):
        raise BoundsError("rope", f"rope has {len(cos)} positions, but tokens move by {distance}")
    cos, sin = (on_host(table[distance]).astype(np.float64) for table in (cos, sin))
    if not np.isfinite([cos, sin]).all():
        raise InvalidArgumentError("rope", f"rope is not finite at position {distance}")
    return np.asarray(np.arctan2(sin, cos))


def _angles(manager: Manager, rope: Any, distance: int) -> dict[int, np.ndarray]:
    """For each layer that stores keys and rotates them."""
    layers = len(manager.layout.layers)
    pairs = rope if isinstance(rope, tuple | list) and not _is_pair(rope) else [rope] * layers
    if len(pairs) != layers:
        raise ShapeError(
            "rope", f"rope has {len(pairs)} entries, but must be (cos, sin) or have one for {layers} layers"
        )
    caches = manager.memory.caches
    return {at: _angles_at(pairs[at], distance, each.head) for at, each in caches.items() if pairs[at] is not None}


def _is_coarse(head: Head) -> bool:
    """Whether keys would lose too much by being rotated at every drop."""
    return head.rounded is not None or head.key_format not in (FLOAT32, FLOAT16)


def _check(manager: Manager, seq: Hashable, record: Record, start: int, stop: int) -> None:
    if manager.states is not None:
        raise InvalidArgumentError("seq", f"seq {seq!r} cannot drop tokens: a layer's state has taken them in")
    if record.compacted_at:
        raise InvalidArgumentError("seq", f"seq {seq!r} cannot drop tokens: it was compacted")
    manager.check_policy_can_spare(seq, record, "drop tokens")
    if not 0 <= stop <= record.length:
        raise BoundsError("stop", f"stop is {stop}, but must be from 0 to the sequence's {record.length}")
    if not 0 <= start <= stop:
        raise BoundsError("start", f"start is {start}, but must be from 0 to stop, which is {stop}")
    for group in manager.groups:
        if group.window is not None and start < stop > (first := group.first_needed(record.length)):
            raise BoundsError("stop", f"stop is {stop}, but a sliding window still attends from position {first}")


def _turned(turn: Turn | None, start: int, angles: dict[int, np.ndarray], interleaved: bool) -> Turn | None:
    """After one more drop."""
    if turn is None:
        return Turn(start, angles, interleaved) if angles else None
    if angles and interleaved != turn.interleaved:
        raise InvalidArgumentError("interleaved", f"interleaved is {interleaved}, but was not in an earlier drop")
    if any(len(each) != len(turn.angles.get(layer, each)) for layer, each in angles.items()):
        raise ShapeError("rope", "rope rotates other channels than it did in an earlier drop")
    sums = {layer: (turn.angles.get(layer, 0) + each) % (2 * np.pi) for layer, each in angles.items()}
    return Turn(start, {**turn.angles, **sums}, turn.interleaved)


def _rotations(
    layer: int, gap: range, angles: np.ndarray | None, before: Turn | None, after: Turn | None, interleaved: bool
) -> list[Rotation]:
    """Of a layer's stored keys, by their indices before the `gap` closes. Turned keys that stay turned need none."""
    was, will_be = (
        turn if turn and layer in turn.angles else Turn(UNBOUNDED, {}, interleaved) for turn in (before, after)
    )
    turned_from = will_be.start + len(gap) * (will_be.start >= gap.start)
    rotations = []
    for start, stop in itertools.pairwise(sorted({0, was.start, gap.start, gap.stop, turned_from, UNBOUNDED})):
        is_turned = start >= turned_from
        terms = (is_turned - (start >= was.start), was.angles.get(layer)), (is_turned - (start >= gap.stop), angles)
        if start not in gap and (own := [sign * each for sign, each in terms if sign and each is not None]):
            rotations.append(Rotation(start, stop, np.sum(own, axis=0), was.interleaved))
    return rotations


def drop(manager: Manager, seq: Hashable, start: int, stop: int, rope: Any, interleaved: bool) -> None:
    record, caches, distance, size = manager.get_idle(seq), manager.memory.caches, stop - start, manager.block_size
    _check(manager, seq, record, start, stop)
    angles = _angles(manager, rope, distance if stop < record.length else 0)
    if not distance:
        return
    length, holdings, jobs = record.length - distance, list(record.holdings), []
    served = start if record.masked_from is None else min(start, record.masked_from)
    # A tile must not mix turned keys with others: a biased channel would then span a wide range.
    first = min(blocks_for(start, size) * size, length) if any(each.is_rounded for each in manager.groups) else start
    coarse = {layer: each for layer, each in angles.items() if _is_coarse(caches[layer].head)}
    turn = _turned(record.turn, first, coarse, interleaved) if served < length else None
    for group in manager.groups:
        [holding], turns = holdings[group.number], [record.turn, turn]
        gap = range(start, stop) if group.window is None else range(max(stop - holding.dropped, 0))
        if group.window is not None:  # All that it holds moves.
            turns = [each and each._replace(start=0) for each in turns]
        rotations = {at: _rotations(at, gap, angles.get(at), turns[0], turns[1], interleaved) for at in group.layers}
        indices = np.r_[: gap.start, gap.stop : record.length - holding.dropped]
        if gap or any(rotations.values()):
            kept = {layer: [indices] * caches[layer].heads for layer in group.layers}
            jobs.append(Job(seq, group, (holding,), record.length, length, kept, rotations))
        else:
            holdings[group.number] = (holding._replace(dropped=holding.dropped - distance),)
    chores = Rewrite(manager, jobs).chores
    record = record._replace(
        tokens=record.tokens.cut(start * TOKEN_BYTES).extended(record.tokens.read(stop * TOKEN_BYTES)),
        digests=record.digests.cut((1 + start // manager.block_size) * DIGEST_BYTES),
        length=length,
        holdings=tuple(holdings),
        masked_from=served if served < length else None,
        prompt_end=record.prompt_end and record.prompt_end - distance,
        queries=(),
        started=True,
        turn=turn,
        reworked=length,
    )
    manager.journal.put(manager.records, seq, record)
    manager.finish(chores)
