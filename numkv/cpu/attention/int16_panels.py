"""Prefill's two products in int16, for calls whose query or cache has far fewer digits than that.

Queries and keys are scaled to a length of 15 bits, so no dot product overflows; where that could move a score
noticeably, the panel takes float32 for that tile. A value keeps 12 bits below its largest channel, and a row's weights
as many as then fit; a tile with an outlier channel in an unquantised value takes float32 too.
"""

import math
from typing import Any

import numpy as np

from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO
from numkv.cpu.attention.factors import SCORE_ERROR, store_factors
from numkv.cpu.attention.job import PANEL_ROWS, PANEL_VECTORS, Side
from numkv.cpu.attention.micro_kernels import INTEGERS, micro_kernel
from numkv.cpu.attention.panels import add_to_shrunk, lanes, panel_product
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats, address_of
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.minifloats import bits_of, floats_of
from numkv.cpu.formats.rows import fill
from numkv.cpu.formats.scales import largest_magnitude
from numkv.cpu.simd.dots import INT16_DOT, ROUNDER, from_sums
from numkv.cpu.simd.lanewise import fma, lanewise, maximum, minimum, sqrt, where
from numkv.cpu.simd.tiles import (
    CHUNK_VECTORS,
    Tile,
    constant,
    load,
    load_column,
    load_tile,
    max_lanes,
    store,
    sum_lanes,
    zeros,
)

_HEIGHT, _DEPTH = micro_kernel(INTEGERS).panel, INT16_DOT.depth
_INT16_MAX = 2**15 - 1
_LENGTH = np.float32(_INT16_MAX - 7)  # with room for the rounding of a norm
_LARGEST_VALUE = np.float32(127 * 32)  # int8 stays exact
_MOST_WEIGHT = np.float32(2**31 / _LARGEST_VALUE - 256)  # the sum of a row's weights, before each is rounded
_LEAST = np.float32(2.0**-108)  # dividing by less would overflow
_LEAST_CHANNEL = _LEAST * np.float32(256)
_WIDEST_RANGE = np.float32(32)  # of a value's largest channel over the mean of its others
FAINTEST = np.float32(2.0**-96)  # a smaller value's weights would lose bits
_COARSEST = np.float32(SCORE_ERROR * math.sqrt(6) / _LENGTH)  # the product of a query's unit and a key's


def _emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Of whole numbers to which `ROUNDER` was added."""
    low, high = bits_of(builder, first), bits_of(builder, second)
    both = builder.or_(builder.and_(low, constant(low, 0xFFFF)), builder.shl(high, constant(high, 16)))
    return floats_of(builder, both)


_pairs = lanewise(2, _emit_pairs)
_product = panel_product(micro_kernel(INTEGERS))


@helper
def round_queries(queries: Floats, dim: int, int16s: Floats, units: Floats) -> None:
    """A panel `[channel, row]`. A row's unit, what 1 stands for, is NaN unless the row is finite."""
    blank = zeros(1, PANEL_VECTORS)
    largest, squares = blank + _LEAST_CHANNEL, blank + 1 / 4096
    for channel in range(dim):
        largest = maximum(abs(lanes(queries + channel * PANEL_ROWS)), largest)
    for channel in range(dim):
        part = lanes(queries + channel * PANEL_ROWS) / largest
        squares = fma(part, part, squares)
    unit = sqrt(squares) / _LENGTH * largest
    store(units, unit)
    for channel in range(0, dim, 2):
        first = lanes(queries + channel * PANEL_ROWS)
        second = lanes(queries + (channel + 1) * PANEL_ROWS) if channel + 1 < dim else blank
        store(int16s + channel // 2 * PANEL_ROWS, _pairs(first / unit + ROUNDER, second / unit + ROUNDER))


@helper
def round_keys(keys: Floats, pitch: int, count: int, int16s: Floats, units: Floats) -> None:
    """Staged rows, to rows of int16 that are half as far apart."""
    blank, width = zeros(1, CHUNK_VECTORS), pitch - CHUNK
    for key in range(count):
        row = keys + key * pitch
        largest, squares = largest_magnitude(row, width) + _LEAST_CHANNEL, blank
        for at in range(0, width, CHUNK):
            part = load_tile(blank, row + at, 0) * (ONE / largest)
            squares = fma(part, part, squares)
        units[key] = unit = np.float32(math.sqrt(sum_lanes(squares) + np.float32(1 / 4096))) / _LENGTH * largest
        for at in range(0, width, CHUNK):
            rounded = fma(load_tile(blank, row + at, 0), ONE / unit, ROUNDER)
            store_factors(_DEPTH, address_of(int16s) + 2 * (key * pitch + at), 0, rounded)


@inlined
def has_outlier(row: Floats, dim: int, largest: Float32) -> bool:
    total = zeros(1, 1)
    for at in range(0, dim, LANES):
        total += abs(load(row + at))
    return bool(largest * np.float32(dim - 1) > _WIDEST_RANGE * (sum_lanes(total) - largest))


@helper
def round_values(side: Side, values: Floats, pitch: int, count: int, int16s: Floats, units: Floats) -> None:
    """Staged rows, to a row of pairs for every two keys. The unit of a row that int16 would spoil is 0."""
    width, keeps_outliers = pitch - CHUNK, side.scaling.limit == 0 or side.scaling.by_channel != 0
    fill(values + count * pitch, width, ZERO)
    for key in range(count + 1):
        row = values + key * pitch
        largest = largest_magnitude(row, width)
        spoilt = 0 < largest < FAINTEST or (keeps_outliers and has_outlier(row, side.rows.dim, largest))
        units[key] = ZERO if spoilt else (largest + _LEAST) / _LARGEST_VALUE
    for key in range(0, count, 2):
        first, second = ONE / units[key], ONE / units[key + 1]
        for at in range(key * pitch, key * pitch + width, LANES):
            pairs = _pairs(fma(load(values + at), first, ROUNDER), fma(load(values + (at + pitch)), second, ROUNDER))
            store(int16s + (at - key // 2 * pitch), pairs)


@inlined
def _are_below(floats: Floats, count: int, factor: Float32, bound: Float32) -> bool:
    """Whether each times `factor` is, and so is not NaN."""
    others = zeros(1, 1)
    for at in range(0, count & -LANES, LANES):
        others = where(load(floats + at) * factor < bound, others, ONE)
    below = sum_lanes(others) == 0
    for at in range(count & -LANES, count):
        below &= floats[at] * factor < bound
    return bool(below)


@inlined
def are_fine_enough(query_units: Floats, key_units: Floats, count: int) -> bool:
    return bool(_are_below(key_units, count, max_lanes(lanes(query_units)), _COARSEST))


@inlined
def are_unspoilt(value_units: Floats, count: int) -> bool:
    return bool(_are_below(value_units, count, -ONE, ZERO))


@inlined
def score_in_int16(
    keys: Floats, pitch: int, count: int, dim: int, key_units: Floats, queries: Floats, units: Floats, scores: Floats
) -> None:
    for key in range(0, count, _HEIGHT):
        dots = from_sums(_product(keys + key * pitch, pitch, 1, queries, (dim + 1) // 2))
        store(scores + key * PANEL_ROWS, dots * lanes(units) * load_column(dots, key_units + key, 1))


@inlined
def round_panel(weights: Floats, count: int, lead: int, value_units: Floats, int16s: Floats) -> Tile:
    """Weights times their values' units, after `lead` (0 or 1) zeros. Returns what 1 stands for in each row."""
    blank = zeros(1, PANEL_VECTORS)
    largest, total = blank + _LEAST, blank
    for key in range(count):
        weight = lanes(weights + key * PANEL_ROWS) * value_units[key]
        store(weights + key * PANEL_ROWS, weight)
        largest, total = maximum(weight, largest), total + weight
    factor = minimum(_INT16_MAX / largest, _MOST_WEIGHT / maximum(_LEAST, total))  # NaN if the total is
    for key in range(-lead, count, 2):
        first = lanes(weights + key * PANEL_ROWS) if key >= 0 else blank
        second = lanes(weights + (key + 1) * PANEL_ROWS) if key + 1 < count else blank
        pairs = _pairs(fma(first, factor, ROUNDER), fma(second, factor, ROUNDER))
        store(int16s + (key + lead) // 2 * PANEL_ROWS, pairs)
    return 1 / factor


@inlined
def weigh_in_int16(
    values: Floats, pitch: int, pairs: int, dim: int, weights: Floats, units: Tile, shrinks: Tile, sums: Floats
) -> None:
    for channel in range(0, dim, _HEIGHT):
        newer = from_sums(_product(values + channel, 1, pitch, weights, pairs)) * units
        add_to_shrunk(sums + channel * PANEL_ROWS, shrinks, newer)
