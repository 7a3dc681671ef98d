"""Writing tokens to a cache and reading them back: keys, values and scales in one launch."""

import functools
from typing import NamedTuple

from numkv.core.formats import ARRAY_FORMATS, FLOAT64, Format
from numkv.core.operands import Array, Indices, Plane
from numkv.core.replays import Recorder
from numkv.cuda.formats.codes import GROUPED
from numkv.cuda.formats.packs import ROUND_TO_ODD
from numkv.cuda.formats.rows import describe_as, in_vectors, widest_access
from numkv.cuda.kernels.convert import (
    BY_GROUP,
    DEQUANTISE,
    MEASURE_AND_QUANTISE,
    QUANTISE,
    UNSCALED,
    Conversion,
    converter,
    converting_move,
)
from numkv.cuda.kernels.tiles import read_tiles
from numkv.cuda.kernels.transfer import NO_MOVE, Move, Side, bit_copy, copy_tokens, grid_for, resident, side
from numkv.cuda.runtime.queue import Queue, call
from numkv.cuda.runtime.replay import record


class _Leg(NamedTuple):
    """The keys or the values of a call. `tokens` is the array that is not the cache, and `given` is its format."""

    source: Side
    target: Side
    tokens: Array
    given: Format
    plane: Plane
    scaling: int

    @property
    def converts(self) -> bool:
        return self.plane.format.quantised or self.given is not self.plane.format

    @property
    def in_vectors(self) -> bool:
        ungrouped = [each.rows for each in (self.source, self.target) if each.rows.format != GROUPED]
        return in_vectors(self.tokens.shape[2], *ungrouped)


def _scales_of(plane: Plane) -> Array | None:
    return plane.groups if plane.rotated else plane.scales


def _copy(source: Side, target: Side, tokens: Array) -> Move:
    *blocks, count, heads, channels = tokens.shape
    return bit_copy(source, target, count * blocks[0] if blocks else count, heads, channels, tokens.itemsize)


def _conversion(leg: _Leg, vectors: bool) -> Conversion:
    source, target, tokens, given, plane, scaling = leg
    if not leg.converts:
        return Conversion(move=_copy(source, target, tokens))
    if given is FLOAT64 and plane.format.bits == 16 and not plane.format.quantised:
        source = source._replace(rows=source.rows._replace(format=source.rows.format | ROUND_TO_ODD))
    count, heads, channels = tokens.shape
    move = converting_move(source, target, count, heads, channels)
    if plane.format.grouped:
        chunks = describe_as(plane.rows, None)
        move = move._replace(piece_bytes=widest_access(chunks, plane.rows.itemsize, plane.rows.shape[3]))
    scales, limit = describe_as(_scales_of(plane), None), plane.format.limit
    return Conversion(move=move, channels=channels, in_vectors=vectors, scaling=scaling, scales=scales, limit=limit)


def _launch_copies(queue: Queue, moves: list[Move]) -> None:
    keys, values, *_ = *(move for move in moves if move.tokens), NO_MOVE, NO_MOVE
    queue.launch(copy_tokens, grid_for(keys, values), 0, keys=keys, values=values)


def _launch(queue: Queue, legs: list[_Leg]) -> None:
    converted = [leg for leg in legs if leg.converts]
    if not converted:
        _launch_copies(queue, [_copy(leg.source, leg.target, leg.tokens) for leg in legs])
        return
    vectors = all(leg.in_vectors for leg in converted)
    keys, values, *_ = *(_conversion(leg, vectors) for leg in legs), Conversion(move=NO_MOVE)
    with_groups = any(leg.plane.format.grouped for leg in legs)
    queue.launch(converter(with_groups), grid_for(keys.move, values.move), 0, keys=keys, values=values)


def scatter(
    key: Array, value: Array, key_rows: Array, value_rows: Array, slots: Indices, sources: Indices | None = None
) -> Recorder:
    with call(key, value, key_rows, value_rows) as queue:
        read, written = 0 if sources is None else resident(queue, sources), resident(queue, slots)
        moves = []
        for tokens, rows in (key, key_rows), (value, value_rows):
            (heads, channels), sides = tokens.shape[-2:], (side(tokens, None, read), side(rows, None, written))
            moves.append(bit_copy(*sides, len(slots.values), heads, channels, tokens.itemsize))
        _launch_copies(queue, moves)
    return functools.partial(record, queue, slots)


def _into(plane: Plane, tokens: Array, slots: int) -> _Leg:
    by_scale = UNSCALED if plane.scales is None else MEASURE_AND_QUANTISE if plane.dynamic else QUANTISE
    given, scaling = ARRAY_FORMATS[tokens.dtype], BY_GROUP if plane.rotated else by_scale
    return _Leg(side(tokens, given), side(plane.rows, plane.format, slots), tokens, given, plane, scaling)


def write_kv(key: Array, value: Array | None, keys: Plane, values: Plane, slots: Indices) -> Recorder:
    with call(key, value, keys.rows, values.rows, _scales_of(keys), _scales_of(values)) as queue:
        address = resident(queue, slots)
        pairs = (keys, key), (values, value)
        _launch(queue, [_into(plane, tokens, address) for plane, tokens in pairs if tokens is not None])
    return functools.partial(record, queue, slots)


def _out_of(plane: Plane, tokens: Array, slots: int) -> _Leg:
    given, scaling = ARRAY_FORMATS[tokens.dtype], BY_GROUP if plane.rotated else DEQUANTISE
    return _Leg(side(plane.rows, plane.format, slots), side(tokens, given), tokens, given, plane, scaling)


def read_kv(keys: Plane, values: Plane, slots: Indices, key: Array, value: Array) -> None:
    if keys.format.by_channel:
        read_tiles(keys, values, slots, key, value)
        return
    with call(keys.rows, values.rows, _scales_of(keys), _scales_of(values), key, value) as queue:
        address = resident(queue, slots)
        _launch(queue, [_out_of(keys, key, address), _out_of(values, value, address)])
