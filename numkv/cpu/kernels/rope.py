"""Rotary position embedding."""

import functools
from typing import NamedTuple

import numpy as np

from numkv.core.formats import ARRAY_FORMATS
from numkv.core.operands import Indices
from numkv.core.replays import Recorder
from numkv.cpu.compiler.jit import call, inlined
from numkv.cpu.compiler.structs import Floats, Ints, Strided
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import narrow, padded, row_address, row_floats, widener
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.replay import record
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import swap_pairs
from numkv.cpu.simd.tiles import load, store

_TOKENS_PER_ITEM = 16
_CHANNELS_PER_NANOSECOND = 2


class Rotation(NamedTuple):
    x: Strided
    widen_x: int
    cos: Strided
    sin: Strided
    widen_tables: int
    out: Strided
    narrow_out: int
    positions: Ints
    tokens: int
    interleaved: int


@inlined
def _rotate_halves(row: Floats, cos: Floats, sin: Floats, pairs: int) -> None:
    whole = pairs & -LANES
    for at in range(0, whole, LANES):
        a, b, c, s = load(row + at), load(row + pairs + at), load(cos + at), load(sin + at)
        store(row + at, a * c - b * s)
        store(row + pairs + at, b * c + a * s)
    for at in range(whole, pairs):
        x, y = row[at], row[pairs + at]
        row[at], row[pairs + at] = x * cos[at] - y * sin[at], y * cos[at] + x * sin[at]


@inlined
def _spread_over_pairs(cos: Floats, sin: Floats, pairs: int) -> None:
    """Give each channel its own entry, with the sign that its partner takes."""
    for pair in range(pairs - 1, -1, -1):
        c, s = cos[pair], sin[pair]
        cos[2 * pair], cos[2 * pair + 1], sin[2 * pair], sin[2 * pair + 1] = c, c, -s, s


@inlined
def _rotate_neighbours(row: Floats, cos: Floats, sin: Floats, pairs: int) -> None:
    whole = 2 * pairs & -LANES
    for at in range(0, whole, LANES):
        channels = load(row + at)
        store(row + at, channels * load(cos + at) + swap_pairs(channels) * load(sin + at))
    for at in range(whole, 2 * pairs, 2):
        x, y = row[at], row[at + 1]
        row[at], row[at + 1] = x * cos[at] + y * sin[at], y * cos[at] + x * sin[at + 1]


@Kernel
def rotate(job: Rotation, queue: Queue, scratch: Floats) -> None:
    x, out, tokens, pairs = job.x, job.out, job.tokens, job.cos.dim
    pitch = row_floats(x.dim)
    cos, sin, heads = scratch, scratch + pitch, scratch + 2 * pitch
    for first in dequeue(queue, tokens, _TOKENS_PER_ITEM):
        for slot in range(first, min(first + _TOKENS_PER_ITEM, tokens)):
            position = job.positions[slot]
            if position < 0:
                continue
            block, token = divmod(slot, x.block_size)
            call(job.widen_tables, job.cos, row_address(job.cos, 0, position, 0), 0, 1, pairs, cos, 0, 0)
            call(job.widen_tables, job.sin, row_address(job.sin, 0, position, 0), 0, 1, pairs, sin, 0, 0)
            call(job.widen_x, x, row_address(x, block, token, 0), x.head_stride, x.heads, x.dim, heads, pitch, 0)
            if job.interleaved:
                _spread_over_pairs(cos, sin, pairs)
                for head in range(x.heads):
                    _rotate_neighbours(heads + head * pitch, cos, sin, pairs)
            else:
                for head in range(x.heads):
                    _rotate_halves(heads + head * pitch, cos, sin, pairs)
            call(job.narrow_out, out, row_address(out, block, token, 0), out.head_stride, out.heads, heads, pitch)


def apply_rope(
    x: np.ndarray, positions: Indices, cos: np.ndarray, sin: np.ndarray, interleaved: bool, out: np.ndarray
) -> Recorder:
    job = Rotation(
        x=x,
        widen_x=widener(x),
        cos=cos,
        sin=sin,
        widen_tables=widener(cos),
        out=out,
        narrow_out=narrow[ARRAY_FORMATS[out.dtype]],
        positions=positions.values,
        tokens=len(positions.values),
        interleaved=interleaved,
    )
    launched = rotate.launch(job, x.size / _CHANNELS_PER_NANOSECOND, (x.shape[-2] + 2) * padded(x.shape[-1]))
    return functools.partial(record, launched, None, slots_field="positions")
