"""Rounding blocks to a format that is scaled by channel, and reading them back, as `numkv.reference._tiles` says.

A warp takes one token's head, and a lane one channel of each group. The warp of a tile's first token rounds all its
keys. Each pass reads the tokens again, which the L1 cache holds by then.
"""

from typing import NamedTuple

from numkv.core.formats import GROUP, TILE
from numkv.core.operands import Array, Indices, Plane, block_slots
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, Divisor, blocks_for, divisor, grid_thread, split
from numkv.cuda.compiler.jit import WARP, Kernel, device, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Int32, Int64, f32, i32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.channels import NAN, byte_offset, describe_plane, is_spoilt, load_code, load_half, steps_row
from numkv.cuda.formats.codes import GROUPED
from numkv.cuda.formats.items import load_value, store_value
from numkv.cuda.formats.rotation import rotate, rotate_back
from numkv.cuda.formats.rows import Rows, describe, describe_as, row_address
from numkv.cuda.kernels.transfer import resident
from numkv.cuda.runtime.queue import Queue, call

_LEAST_STEP, _LARGEST = f32(2.0**-24), f32(65504)  # of float16
_ZERO, _INFINITY = f32(0), f32("inf")
_LANE_BITS = WARP.bit_length() - 1


class Leg(NamedTuple):
    """The keys or the values of a call. `tokens` is the array that is not the cache, and has `dim` channels."""

    tokens: Rows
    codes: Rows
    measured: Rows
    dim: Int32
    by_channel: Int32


class Slots(NamedTuple):
    address: Address
    tokens: Int64
    block_size: Divisor
    heads: Divisor


class Place(NamedTuple):
    """A warp's token and head, and where in the cache they are."""

    token: int
    head: int
    block: int
    offset: int


@device
def _locate(slots: Slots) -> Place:
    """The token is -1 past the last."""
    token, head = split(grid_thread() >> _LANE_BITS, slots.heads)
    block, offset = split(ptx.load_i64_nc(slots.address + 8 * min(token, slots.tokens - 1)), slots.block_size)
    return Place(token if token < slots.tokens else -1, head, block, offset)


@device
def _load(leg: Leg, place: Place, later: int, channel: int) -> float:
    """From a token that is `later` than the warp's. Padding is zeros."""
    row = row_address(leg.tokens, 0, place.token + later, place.head)
    return load_value(leg.tokens.format, row + channel * leg.tokens.channel_stride) if channel < leg.dim else _ZERO


@device
def _code_range(leg: Leg) -> tuple[int, int]:
    return (i32(0), i32(15)) if leg.codes.format == GROUPED else (i32(-127), i32(127))


@device
def _store_code(leg: Leg, place: Place, later: int, channel: int, exact: float) -> None:
    least, most = _code_range(leg)
    code, packed = ptx.min_i32(ptx.max_i32(ptx.round_to_i32(exact), least), most), leg.codes.format == GROUPED
    high = ptx.shuffle_xor_i32(code, 8) << 4
    if not (packed and channel & 8):
        row = row_address(leg.codes, place.block, place.offset + later, place.head)
        ptx.store8(row + byte_offset(leg.codes, channel), code | (high if packed else 0))


@device
def _add_point(sums: Tile, exact: float) -> None:
    """To the sums for the least-squares line through the codes that sixteen even levels give."""
    code = f32(ptx.round_to_i32(exact))
    sums[()] = sums[0] + exact, sums[1] + code, sums[2] + code * code, sums[3] + code * exact


@device
def _slope(sums: Tile, count: float) -> float:
    spread = sums[2] * count - sums[1] * sums[1]
    return ptx.divide(sums[3] * count - sums[1] * sums[0], spread) if spread != _ZERO else _ZERO


@device
def _intercept(sums: Tile, count: float, unit: float, step: float) -> float:
    return ptx.divide(unit * sums[0] - step * sums[1], count)


@device
def _clipped(value: float) -> float:
    return ptx.fmin(ptx.fmax(value, -_LARGEST), _LARGEST)


@device
def _as_float16(value: float) -> float:
    return ptx.unpack_f16(ptx.pack_f16(_clipped(value), _ZERO))[0]


@device
def _fit_channel(keys: Leg, place: Place, channel: int, count: int, finite: int, again: int) -> tuple[float, float]:
    """A step and a zero for those of `count` keys that have a bit in `finite`."""
    (least, most), usable = _code_range(keys), _ZERO
    lowest, highest = (_INFINITY, -_INFINITY) if finite else (_ZERO, _ZERO)
    for key in loop(count):
        if finite >> key & 1:
            value = _clipped(_load(keys, place, key, channel))
            lowest, highest, usable = ptx.fmin(lowest, value), ptx.fmax(highest, value), usable + f32(1)
    unit = ptx.fmax(ptx.divide(highest - lowest, f32(i32(most - least))), _LEAST_STEP)
    if again or not finite:
        step = ptx.bits_to_float(ptx.float_to_bits(unit) + 0x7FFFFF & 0x7F800000)  # The next power of two.
        steps = ptx.divide(lowest, step)
        whole = f32(ptx.round_to_i32(steps)) if ptx.fabs(steps) < f32(2**23) else steps
        return step, _as_float16((whole - f32(least)) * step)
    if keys.codes.format != GROUPED:
        zero = _as_float16((lowest + highest) * f32(0.5))
        return _as_float16(ptx.divide(ptx.fmax(highest - zero, zero - lowest), f32(most)) + _LEAST_STEP), zero
    sums = tile(4, _ZERO)
    for key in loop(count):
        if finite >> key & 1:
            _add_point(sums, ptx.divide(_clipped(_load(keys, place, key, channel)) - lowest, unit))
    step = _as_float16(ptx.fmax(_slope(sums, usable) * unit, _LEAST_STEP))
    return step, _as_float16(lowest + _intercept(sums, usable, unit, step))


@device
def _round_keys(keys: Leg, place: Place, count: int, again: int) -> None:
    lane, spoilt = ptx.lane_index(), False
    for channel in loop(keys.dim if lane < count else 0):  # Here a lane takes a key.
        spoilt |= not ptx.fabs(_load(keys, place, lane, channel)) < _INFINITY
    finite = ptx.ballot((lane < count) & (not spoilt))
    steps = row_address(keys.measured, place.block, steps_row(place.offset), place.head)
    for first in loop(0, keys.dim, GROUP):
        channel = i32(first + lane)
        step, zero = _fit_channel(keys, place, channel, count, finite, again)
        halves = ptx.pack_f16(-step if spoilt and first == 0 else step, zero)
        ptx.store16(steps + 2 * channel, halves)
        ptx.store16(steps + 2 * channel + keys.measured.token_stride, halves >> 16)
        for key in loop(count):
            _store_code(keys, place, key, channel, ptx.divide(_load(keys, place, key, channel) - zero, step))


@device
def _rotated(values: Leg, place: Place, first: int) -> float:
    own = tile(1, _load(values, place, 0, first + ptx.lane_index()))
    rotate(own)
    return own[0]


@device
def _fit_row(values: Leg, place: Place, lowest: float, highest: float) -> int:
    """A step and a zero for int4, as stored."""
    unit, sums, count = ptx.divide(highest - lowest, f32(15)), tile(4, _ZERO), _ZERO
    for first in loop(0, values.dim, GROUP):
        _add_point(sums, ptx.divide(_rotated(values, place, first) - lowest, unit if unit != _ZERO else f32(1)))
        count += f32(GROUP)
    for i in unroll(4):
        sums[i] = sum_of_lanes(sums[i], _LANE_BITS)
    step = ptx.unpack_bf16(ptx.pack_bf16(_slope(sums, count) * unit, _ZERO))[0]
    return ptx.pack_bf16(step, lowest + _intercept(sums, count, unit, step))


@device
def _round_values(values: Leg, place: Place) -> None:
    lowest, highest, spoilt = _INFINITY, -_INFINITY, False
    for first in loop(0, values.dim, GROUP):
        value = _rotated(values, place, first)
        lowest, highest = ptx.fmin(lowest, value), ptx.fmax(highest, value)
        spoilt |= not ptx.fabs(value) < _INFINITY
    lowest, highest = -max_of_lanes(-lowest, _LANE_BITS), max_of_lanes(highest, _LANE_BITS)
    if ptx.any_lane(spoilt):
        lowest = highest = NAN
    if values.codes.format == GROUPED:
        word = _fit_row(values, place, lowest, highest)
        step, zero = ptx.unpack_bf16(word)
    else:
        step, zero = ptx.divide(ptx.fmax(ptx.fabs(lowest), ptx.fabs(highest)), f32(127)), _ZERO
        word = ptx.float_to_bits(step)
    if ptx.lane_index() == 0:
        ptx.store32(row_address(values.measured, place.block, place.offset, place.head), word)
    for first in loop(0, values.dim, GROUP):
        _store_code(values, place, 0, first + ptx.lane_index(), ptx.divide(_rotated(values, place, first) - zero, step))


@kernel(threads=THREADS, min_blocks=6)
def round_tiles(keys: Leg, values: Leg, slots: Slots, again: Int32) -> None:
    place = _locate(slots)
    if place.token >= 0:
        if place.offset & TILE - 1 == 0:
            _round_keys(keys, place, i32(min(slots.block_size.value - place.offset, TILE)), again)
        if values.dim:
            _round_values(values, place)


@device
def _read_row(leg: Leg, place: Place) -> None:
    row = row_address(leg.codes, place.block, place.offset, place.head)
    target = row_address(leg.tokens, 0, place.token, place.head)
    own = steps_row(place.offset) if leg.by_channel else place.offset
    measured = row_address(leg.measured, place.block, own, place.head)
    zeros = measured + leg.measured.token_stride
    for first in loop(0, leg.dim, GROUP):
        channel = i32(first + ptx.lane_index())
        code = load_code(leg.codes, row + byte_offset(leg.codes, channel), channel)
        if leg.by_channel:
            step, zero = load_half(measured + 2 * channel), load_half(zeros + 2 * channel)
            value = NAN if is_spoilt(measured, place.offset) else ptx.fma(code, ptx.fabs(step), zero)
        else:
            word = ptx.load32_nc(measured)
            step, zero = ptx.unpack_bf16(word) if leg.codes.format == GROUPED else (ptx.bits_to_float(word), _ZERO)
            value = rotate_back(ptx.fma(code, step, zero))
        if channel < leg.dim:
            store_value(leg.tokens.format, target + channel * leg.tokens.channel_stride, value)


@kernel(threads=THREADS)
def widen_tiles(keys: Leg, values: Leg, slots: Slots) -> None:
    place = _locate(slots)
    if place.token >= 0:
        _read_row(keys, place)
        _read_row(values, place)


def _leg(plane: Plane, tokens: Array | None) -> Leg:
    return Leg(
        tokens=describe(tokens),
        codes=describe_plane(plane),
        measured=describe_as(plane.measured, None),
        dim=0 if tokens is None else tokens.shape[2],
        by_channel=plane.format.by_channel,
    )


def _launch(
    queue: Queue, which: Kernel, key: Array, value: Array | None, keys: Plane, values: Plane, slots: int, **extra: int
) -> None:
    tokens, heads, _ = key.shape
    where = Slots(address=slots, tokens=tokens, block_size=divisor(keys.rows.shape[1]), heads=divisor(heads))
    legs = {"keys": _leg(keys, key), "values": _leg(values, value)}
    queue.launch(which, blocks_for(tokens * heads * WARP), 0, **legs, slots=where, **extra)


def write_tiles(key: Array, value: Array | None, keys: Plane, values: Plane, blocks: Indices, again: bool) -> None:
    with call(key, value, *keys.arrays, *values.arrays) as queue:
        slots = queue.resident(block_slots, blocks, keys.rows.shape[1])
        _launch(queue, round_tiles, key, value, keys, values, slots, again=again)


def read_tiles(keys: Plane, values: Plane, slots: Indices, key: Array, value: Array) -> None:
    with call(*keys.arrays, *values.arrays, key, value) as queue:
        _launch(queue, widen_tiles, key, value, keys, values, resident(queue, slots))
