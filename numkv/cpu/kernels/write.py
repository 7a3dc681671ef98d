"""Writing tokens to a cache and reading them back."""

import functools
from typing import Any

import numpy as np

from numkv.core.formats import ALL_FORMATS, FLOAT32, FLOAT64
from numkv.core.operands import Indices, Plane
from numkv.core.replays import Recorder
from numkv.cpu.formats.rows import narrow, widen
from numkv.cpu.formats.scales import channel_rows, rescaler, scaling_of
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer
from numkv.cpu.runtime.replay import record

_COPY_BITS = NO_MOVE[2:]


def scatter(
    key: np.ndarray, value: np.ndarray, key_rows: np.ndarray, value_rows: np.ndarray, slots: Indices
) -> Recorder:
    keys, values = (key, key_rows, *_COPY_BITS), (value, value_rows, *_COPY_BITS)
    launched = transfer(keys, values, None, slots.values, len(slots.values), key.nbytes + value.nbytes)
    return functools.partial(record, launched, slots)


def _into(plane: Plane, tokens: np.ndarray) -> tuple[Any, ...]:
    stored = plane.format
    if tokens.dtype == stored.dtype and plane.scales is None:
        return (tokens, plane.rows, *_COPY_BITS)  # a plain tuple: building a Move would slow a one-token write
    given = ALL_FORMATS[tokens.dtype]
    if given is FLOAT64 and stored is not FLOAT32 and not stored.quantised:
        with np.errstate(all="ignore"):
            return _into(plane, tokens.astype(stored.dtype))  # going through float32 would round twice
    rescale = rescaler(False) if stored.quantised else 0
    return Move(tokens, channel_rows(plane), widen[given], narrow[stored], scaling_of(plane), rescale)


def write_kv(key: np.ndarray, value: np.ndarray | None, keys: Plane, values: Plane, slots: Indices) -> Recorder:
    value_move = NO_MOVE if value is None else _into(values, value)
    launched = transfer(_into(keys, key), value_move, None, slots.values, len(key), 2 * key.nbytes)
    return functools.partial(record, launched, slots)


def _out_of(plane: Plane, tokens: np.ndarray) -> tuple[Any, ...]:
    if plane.format.quantised:
        convert = widen[plane.format], narrow[FLOAT32]
        return Move(channel_rows(plane), tokens, *convert, scaling_of(plane), rescaler(True), reads=True)
    return (plane.rows, tokens, *_COPY_BITS)


def read_kv(keys: Plane, values: Plane, slots: Indices, key: np.ndarray, value: np.ndarray) -> None:
    transfer(_out_of(keys, key), _out_of(values, value), slots.values, None, len(key), key.nbytes + value.nbytes)
