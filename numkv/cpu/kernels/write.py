"""Writing tokens to a cache and reading them back."""

import functools

import numpy as np

from numkv.core.formats import FLOAT32, FLOAT64
from numkv.core.memo import once
from numkv.core.operands import Indices, Plane
from numkv.core.replays import Recorder
from numkv.cpu.formats.codecs import coded_as
from numkv.cpu.formats.rows import narrow, widener
from numkv.cpu.formats.scales import channel_rows, rescaler, scaling_of, widener_of
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer
from numkv.cpu.runtime.replay import Renewal, record


def scatter(
    key: np.ndarray,
    value: np.ndarray,
    key_rows: np.ndarray,
    value_rows: np.ndarray,
    slots: Indices,
    sources: Indices | None = None,
) -> Recorder:
    keys, values = Move(source=key, target=key_rows), Move(source=value, target=value_rows)
    read, tokens, nbytes = None, len(slots.values), key.nbytes + value.nbytes
    if sources is not None:
        read, nbytes = sources.values, tokens * (key[0, 0].nbytes + value[0, 0].nbytes)
    launched = transfer(keys, values, read, slots.values, tokens, nbytes)
    return functools.partial(record, launched, slots)


def move_into(plane: Plane, tokens: np.ndarray) -> Move:
    stored = plane.format
    if tokens.dtype == stored.dtype and plane.scales is None:
        return Move(source=tokens, target=plane.rows)
    if tokens.dtype == FLOAT64.dtype and stored is not FLOAT32 and not stored.quantised:
        with np.errstate(all="ignore"):
            return move_into(plane, tokens.astype(stored.dtype))  # going through float32 would round twice
    return Move(
        source=tokens,
        target=channel_rows(plane),
        widen=widener(tokens),
        narrow=narrow[coded_as(stored)],
        scaling=once(scaling_of, plane),
        rescale=rescaler(False) if stored.quantised else 0,
    )


def _other_slots(slots: Indices) -> Renewal:
    return Renewal({"target_slots": slots.values})


def write_kv(key: np.ndarray, value: np.ndarray | None, keys: Plane, values: Plane, slots: Indices) -> Recorder:
    value_move = NO_MOVE if value is None else move_into(values, value)
    launched = transfer(move_into(keys, key), value_move, None, slots.values, len(key), 2 * key.nbytes)
    return functools.partial(record, launched, slots, renew=_other_slots)


def _out_of(plane: Plane, tokens: np.ndarray) -> Move:
    if not plane.format.quantised and tokens.dtype == plane.format.dtype:
        return Move(source=plane.rows, target=tokens)
    return Move(
        source=channel_rows(plane),
        target=tokens,
        widen=widener_of(plane),
        narrow=narrow[FLOAT32],
        scaling=once(scaling_of, plane),
        rescale=rescaler(True) if plane.format.quantised else 0,
        reads=True,
    )


def read_kv(keys: Plane, values: Plane, slots: Indices, key: np.ndarray, value: np.ndarray) -> None:
    transfer(_out_of(keys, key), _out_of(values, value), slots.values, None, len(key), key.nbytes + value.nbytes)
