"""Elementwise scale, bias and rounding, from rows of one format to rows of another."""

from typing import NamedTuple

import numpy as np

from numkv.core.formats import ARRAY_FORMATS, INT8
from numkv.core.operands import Indices, Transform
from numkv.cpu.compiler.jit import call, helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, Ints, Strided, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import FULL_INT8
from numkv.cpu.formats.rows import narrow, padded, row_address, row_floats, widener
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue
from numkv.cpu.simd.lanewise import maximum, minimum, rint, where
from numkv.cpu.simd.tiles import load, splat, store

_TOKENS_PER_ITEM = 16
_CHANNELS_PER_NANOSECOND = 2
_ONE, _HALF, _MINUS_ZERO = np.float32(1), np.float32(0.5), np.float32(-0.0)


class Operand(NamedTuple):
    rows: Strided
    widen: int


_NO_OPERAND = Operand(rows=None, widen=0)


class Transformation(NamedTuple):
    source: Operand
    scale: Operand
    bias: Operand
    gain: Operand
    target: Strided
    narrow: int
    factor: Float32
    slots: Ints
    low: Float32
    ties_away: int
    high: Float32
    tokens: int


@inlined
def _repeat(floats: Floats, count: int, value: Float32) -> None:
    """Unlike `rows.fill`, it keeps a zero's sign."""
    for at in range(0, count, LANES):
        store(floats + at, splat(value))


@helper
def _load(operand: Operand, block: int, token: int, heads: int, pitch: int, absent: Float32, floats: Floats) -> None:
    """One token's heads, broadcast."""
    rows = operand.rows
    if not rows.address:
        _repeat(floats, heads * pitch, absent)
        return
    call(operand.widen, rows, row_address(rows, block, token, 0), rows.head_stride, heads, rows.dim, floats, pitch, 0)
    if rows.dim == 1:
        for head in range(heads):
            _repeat(floats + head * pitch, pitch, floats[head * pitch])


@inlined
def _varies(operand: Operand) -> bool:
    return bool(operand.rows.block_stride != 0 or operand.rows.token_stride != 0)


@Kernel
def transform_rows(job: Transformation, queue: Queue, scratch: Floats) -> None:
    source, target, loaded = job.source.rows, job.target, False
    heads, pitch = source.heads, row_floats(source.dim)
    size = heads * pitch
    values, scales, biases, gains = scratch, scratch + size, scratch + 2 * size, scratch + 3 * size
    factor, low, high, ties_away = job.factor, job.low, job.high, job.ties_away
    for first in dequeue(queue, job.tokens, _TOKENS_PER_ITEM):
        for index in range(first, min(first + _TOKENS_PER_ITEM, job.tokens)):
            slot = job.slots[index] if address_of(job.slots) else index
            if slot < 0:
                continue
            block, token = divmod(index, source.block_size)
            _load(job.source, block, token, heads, pitch, _ONE, values)
            if not loaded or _varies(job.scale):
                _load(job.scale, block, token, heads, pitch, _ONE, scales)
            if not loaded or _varies(job.bias):
                _load(job.bias, block, token, heads, pitch, _MINUS_ZERO, biases)  # adding it keeps a zero's sign
            if not loaded or _varies(job.gain):
                _load(job.gain, block, token, heads, pitch, _ONE, gains)
            loaded = True
            for at in range(0, size, LANES):
                x = (load(values + at) * load(scales + at) + load(biases + at)) * load(gains + at) * factor
                x = minimum(high, maximum(low, x))
                if ties_away:
                    x = where(abs(x - rint(x)) == _HALF, x + where(x < 0, -_HALF, _HALF), x)
                store(values + at, x)
            block, token = divmod(slot, target.block_size)
            call(job.narrow, target, row_address(target, block, token, 0), target.head_stride, heads, values, pitch)


def _operand(rows: np.ndarray | None) -> Operand:
    return _NO_OPERAND if rows is None else Operand(rows=rows, widen=widener(rows))


def transform(source: np.ndarray, steps: Transform, target: np.ndarray, slots: Indices | None) -> None:
    (heads, dim), stored = source.shape[-2:], ARRAY_FORMATS[target.dtype]
    job = Transformation(
        source=_operand(source),
        scale=_operand(steps.scale),
        bias=_operand(steps.bias),
        gain=_operand(steps.gain),
        target=target,
        narrow=narrow[FULL_INT8 if stored is INT8 else stored],
        factor=steps.factor,
        slots=None if slots is None else slots.values,
        low=steps.low,
        ties_away=steps.ties_away,
        high=steps.high,
        tokens=source.size // (heads * dim),
    )
    transform_rows.launch(job, source.size / _CHANNELS_PER_NANOSECOND, 4 * heads * padded(dim))
