"""Elementwise scale, bias and rounding, from rows of one format to rows of another.

A thread takes one channel of several tokens, and stores only where it loaded, so working in place is free of races.
"""

import math
from typing import NamedTuple

from numkv.core.formats import ARRAY_FORMATS
from numkv.core.operands import Array, Indices, Transform
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, Divisor
from numkv.cuda.compiler.jit import device, kernel
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import Float32, Int32, f32, i32, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codes import INT8, UINT8
from numkv.cuda.formats.items import decode_value, load_bits, load_value, store_value
from numkv.cuda.formats.rows import Rows, describe
from numkv.cuda.kernels.transfer import (
    TOKENS,
    Move,
    grid_for,
    load_slots,
    locate,
    move_of,
    resident,
    side,
    slot_address,
)
from numkv.cuda.runtime.queue import call

_HALF = f32(0.5)


class Steps(NamedTuple):
    """`numkv.core.operands.Transform`, field for field."""

    scale: Rows
    bias: Rows
    gain: Rows
    factor: Float32
    low: Float32
    high: Float32
    ties_away: Int32


@device
def _address(rows: Rows, block_size: Divisor, slot: int, head: int, channel: int) -> int:
    return slot_address(rows, block_size, slot, head) + channel * rows.channel_stride


@device
def _operand(rows: Rows, block_size: Divisor, slot: int, head: int, channel: int, absent: float) -> float:
    return load_value(rows.format, _address(rows, block_size, slot, head, channel)) if rows.address else absent


@device
def _store(code: int, address: int, value: float, ties_away: int) -> None:
    if code not in (INT8, UINT8):
        store_value(code, address, value)
        return
    if ties_away and ptx.fabs(value - f32(ptx.round_to_i32(value))) == _HALF:
        value += -_HALF if value < f32(0) else _HALF
    nearest = max(min(ptx.round_to_i32(value), i32(127)), i32(-128))
    ptx.store8(address, nearest + (128 if code == UINT8 else 0))


@kernel(threads=THREADS, min_blocks=4)  # Left to choose, the assembler spills registers to fit more blocks.
def transform_rows(move: Move, steps: Steps) -> None:
    first, head, channel = locate(move)
    if first >= move.tokens:
        return
    source, target, size = move.source.rows, move.target.rows, move.source.block_size
    source_slots, target_slots = load_slots(move, first)
    words = tile(TOKENS, 2, u32(0))
    for i in unroll(TOKENS):
        words[i] = load_bits(source.format, _address(source, size, source_slots[i], head, channel))
    for i in unroll(TOKENS):
        if target_slots[i] >= 0:
            (low, high), slot = words[i], source_slots[i]
            x = decode_value(source.format, low, high)
            x = ptx.multiply(x, _operand(steps.scale, size, slot, head, channel, f32(1)))
            x += _operand(steps.bias, size, slot, head, channel, f32(-0.0))
            x = ptx.multiply(x * _operand(steps.gain, size, slot, head, channel, f32(1)), steps.factor)
            x = steps.low if x < steps.low else steps.high if x > steps.high else x
            address = _address(target, move.target.block_size, target_slots[i], head, channel)
            _store(target.format, address, x, steps.ties_away)


def transform(source: Array, steps: Transform, target: Array, slots: Indices | None) -> None:
    *tokens, heads, channels = source.shape
    with call(source, steps.scale, steps.bias, steps.gain, target) as queue:
        address = 0 if slots is None else resident(queue, slots)
        sides = side(source, ARRAY_FORMATS[source.dtype]), side(target, ARRAY_FORMATS[target.dtype], address)
        move = move_of(*sides, math.prod(tokens), heads, channels)
        given = Steps(
            scale=describe(steps.scale),
            bias=describe(steps.bias),
            gain=describe(steps.gain),
            factor=steps.factor,
            low=steps.low,
            high=steps.high,
            ties_away=steps.ties_away,
        )
        queue.launch(transform_rows, grid_for(move), 0, move=move, steps=given)
