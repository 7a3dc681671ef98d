"""Keys that are scaled by channel: fitting a tile's steps and zeros, and turning its codes back into keys.

A key's bytes lie in *items* of four. The same item of a block's tokens is side by side, as a dot instruction wants.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import Floats, Rows, address_of, int32s_at
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import Codec, PerCodec, is_grouped, load_chunk, store_chunk
from numkv.cpu.formats.minifloats import I16, bits_of, decode_float16, encode_float16, floats_of
from numkv.cpu.formats.rows import fill, row_address
from numkv.cpu.simd.gathers import gather_columns
from numkv.cpu.simd.lanewise import fma, lanewise, maximum, minimum, rint, where
from numkv.cpu.simd.tiles import (
    Tile,
    TileType,
    constant,
    emitter,
    load,
    load_as,
    prefetch,
    split,
    store,
    sum_lanes,
    zeros,
)

_LEAST_STEP, _LARGEST = np.float32(2.0**-24), np.float32(65504)  # of float16
_NAN = np.float32(np.nan)


@intrinsic
def load_halves(typing: Any, like: TileType, address: Any) -> Any:
    """A row of float16, as wide as `like`."""

    def emit(builder: Any, _: Any, address: Any) -> Any:
        return split(builder, decode_float16(builder, load_as(builder, ir.VectorType(I16, like.cols * LANES), address)))

    return TileType(1, like.cols)(like, types.int64), emitter(emit)


@inlined
def _halves(address: int) -> Tile:
    return load_halves(zeros(1, 1), address)


@intrinsic
def _store_halves(typing: Any, address: Any, vector: TileType) -> Any:
    def emit(builder: Any, address: Any, vectors: Any) -> None:
        stored = encode_float16(builder, vectors[0])
        builder.store(stored, builder.inttoptr(address, stored.type.as_pointer()), align=1)

    return types.none(types.int64, vector), emitter(emit)


def _emit_next_power(builder: Any, positive: Any) -> Any:
    bits = bits_of(builder, positive)
    return floats_of(builder, builder.and_(builder.add(bits, constant(bits, 2**23 - 1)), constant(bits, -(2**23))))


def _emit_wider(builder: Any, given: Any, widest: Any) -> Any:
    first, second = (builder.bitcast(each, ir.VectorType(I16, 2 * LANES)) for each in (given, widest))
    first = builder.and_(first, constant(first, 0x7FFF))
    return builder.bitcast(builder.select(builder.icmp_signed(">", first, second), first, second), given.type)


_next_power_of_two = lanewise(1, _emit_next_power)
wider_halves = lanewise(2, _emit_wider)  # of vectors of float16, as bits: the first's magnitude, or the second


@inlined
def steps_address(groups: Rows, block: int, token: int, head: int) -> int:
    """Those of the token's tile. Its zeros are `groups.token_stride` bytes on."""
    return row_address(groups, block, 2 * (token // TILE), head)


@inlined
def _kept(address: int, exact: Tile) -> Tile:
    """Store a vector as float16, and return what it was rounded to."""
    _store_halves(address, minimum(maximum(exact, -_LARGEST), _LARGEST))
    return _halves(address)


@inlined
def _fit_line(keys: Floats, pitch: int, count: int, lowest: Tile, unit: Tile, steps: int, zeros_at: int) -> None:
    """The least-squares line through the codes that sixteen even levels give."""
    exacts = codes = squares = products = zeros(1, 1)
    for at in range(0, count * pitch, pitch):
        exact = (load(keys + at) - lowest) / unit
        code = rint(exact)
        exacts, codes, squares, products = exacts + exact, codes + code, squares + code * code, products + code * exact
    spread = squares * count - codes * codes
    slope = (products * count - codes * exacts) / where(spread == 0, 1, spread)
    step = _kept(steps, maximum(slope * unit, _LEAST_STEP))
    _kept(zeros_at, lowest + (unit * exacts - step * codes) / count)


@inlined
def _fit(codec: Codec, keys: Floats, pitch: int, count: int, steps: int, zeros_at: int, again: int) -> None:
    """One vector of channels of `count` finite keys, as `numkv.reference._tiles` says."""
    least, most = (0, 15) if is_grouped(codec) else (-127, 127)
    lowest = highest = load(keys) if count else zeros(1, 1)
    for at in range(0, count * pitch, pitch):
        lowest, highest = minimum(load(keys + at), lowest), maximum(load(keys + at), highest)
    unit = maximum((highest - lowest) / (most - least), _LEAST_STEP)
    if again or not count:
        step = _kept(steps, _next_power_of_two(unit))
        whole = where(abs(lowest / step) < 2**22, rint(lowest / step), lowest / step)
        _kept(zeros_at, (whole - least) * step)
    elif is_grouped(codec):
        _fit_line(keys, pitch, count, lowest, unit, steps, zeros_at)
    else:
        zero = _kept(zeros_at, (lowest + highest) / 2)
        _kept(steps, maximum(highest - zero, zero - lowest) / most + _LEAST_STEP)


@PerCodec
def round_tile(
    codec: Codec, rows: Rows, address: int, groups: Rows, steps: int, count: int, keys: Floats, again: int
) -> None:
    """Store `count` keys, which are `rows.dim` floats apart and are followed by room for as many more."""
    dim, zeros_at = rows.dim, steps + groups.token_stride
    finite, usable, spoilt = keys + TILE * dim, 0, 0
    for key in range(count):
        poison = zeros(1, 1)
        for at in range(0, dim, LANES):
            channels = load(keys + (key * dim + at))
            store(finite + (usable * dim + at), minimum(maximum(channels, -_LARGEST), _LARGEST))
            poison += channels * 0
        is_finite = sum_lanes(poison) == 0
        usable, spoilt = usable + is_finite, spoilt | (not is_finite) << key
    for at in range(0, dim, LANES):
        _fit(codec, finite + at, dim, usable, steps + 2 * at, zeros_at + 2 * at, again)
        step, zero = _halves(steps + 2 * at), _halves(zeros_at + 2 * at)
        for key in range(count):
            code = (load(keys + (key * dim + at)) - zero) / step
            store(keys + (key * dim + at), code - 8 if is_grouped(codec) else code)
    for key in range(count):
        for channel in range(0, dim, CHUNK):
            store_chunk(codec, address_of(finite), keys + (key * dim + channel))
            chunk = address + key * rows.token_stride + channel // CHUNK * rows.chunk_stride
            for item in range(rows.chunk_bytes // 4):
                int32s_at(chunk + item * rows.channel_stride)[0] = int32s_at(address_of(finite))[item]
        if spoilt >> key & 1:
            int32s_at(steps + key // 2 * 4)[0] |= 0x8000 << key % 2 * 16


@PerCodec
def widen_items(
    codec: Codec, rows: Rows, address: int, stride: int, count: int, dim: int, floats: Floats, pitch: int, ahead: int
) -> None:
    """`rows.widen`, to codes."""
    items, item_stride = 2 if is_grouped(codec) else 4, rows.channel_stride
    for item in range(0, dim // CHUNK * items, LANES):  # to the start of each row, which is then widened from its end
        last = dim // CHUNK * items - item - 1
        gather_columns(address + item * item_stride, item_stride, last, stride, count, floats + item, pitch)
    for row in range(count):
        target = floats + row * pitch
        for line in range(0, 4 * items * (dim // CHUNK), 64):
            prefetch(address + ahead + row * 4 * items * (dim // CHUNK) + line)
        for chunk in range(dim // CHUNK - 1, -1, -1):
            store(target + chunk * CHUNK, load_chunk(codec, address_of(target + chunk * items)))


@helper
def apply_channels(groups: Rows, block: int, token: int, head: int, row: Floats, width: int) -> None:
    """Turn a row of codes into its key."""
    steps = steps_address(groups, block, token, head)
    if int32s_at(steps + token % TILE // 2 * 4)[0] & 0x8000 << token % 2 * 16:
        fill(row, width, _NAN)
    for at in range(0, width, LANES):
        step, zero = abs(_halves(steps + 2 * at)), _halves(steps + groups.token_stride + 2 * at)
        store(row + at, fma(load(row + at), step, zero))
