"""Scaling a row of float32 scratch to what a quantised format stores, and back."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.formats import GROUP, ROTATION_SIGNS
from numkv.core.operands import CHUNK, Plane
from numkv.cpu.compiler.jit import compile_address, helper, inlined
from numkv.cpu.compiler.structs import I32, Float32, Floats, Strided, floats_at
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.channels import apply_channels, widen_items
from numkv.cpu.formats.codecs import coded_as
from numkv.cpu.formats.minifloats import I16, decode_bfloat16, encode_bfloat16
from numkv.cpu.formats.rows import fill, multiply, row_address, row_floats, widen
from numkv.cpu.simd.lanewise import fma, maximum, minimum, rint
from numkv.cpu.simd.tiles import (
    F32,
    VECTOR,
    Tile,
    TileType,
    emitter,
    hadamard,
    load,
    load_tile,
    max_lanes,
    store,
    sum_lanes,
    zeros,
)

_GROUP_VECTORS = GROUP // LANES
_ZERO, _ONE = np.float32(0), np.float32(1)


class Scaling(NamedTuple):
    """A `Plane`'s scales and groups, either of which may be absent."""

    scales: Strided = None
    groups: Strided = None
    dynamic: int = 0
    rotated: int = 0
    by_channel: int = 0
    limit: Float32 = 0.0


UNSCALED = Scaling()


def scaling_of(plane: Plane) -> Scaling:
    return Scaling(
        scales=plane.scales,
        groups=plane.groups,
        dynamic=plane.dynamic,
        rotated=plane.rotated,
        by_channel=plane.format.by_channel,
        limit=plane.format.limit,
    )


def channel_rows(plane: Plane) -> np.ndarray:
    """The plane's rows, such that `Rows.dim` counts channels even where an item holds several."""
    rows: np.ndarray = plane.rows
    if plane.groups is None:
        return rows
    items = CHUNK // plane.format.item_channels
    return rows.reshape(*rows.shape[:3], rows.shape[3] // items, items)


def widener_of(plane: Plane) -> int:
    """The address of a function like `widen` for the plane's rows."""
    return (widen_items if plane.format.by_channel else widen)[coded_as(plane.format)]


@intrinsic
def _signs(typing: Any) -> Any:
    """The rotation's signs, over the square root of a group's size, which makes it orthogonal."""
    factors = [(-1 if ROTATION_SIGNS >> channel & 1 else 1) / math.sqrt(GROUP) for channel in range(GROUP)]
    vectors = [VECTOR(factors[first : first + LANES]) for first in range(0, GROUP, LANES)]
    return TileType(1, _GROUP_VECTORS)(), emitter(lambda builder: vectors)


@inlined
def _group(floats: Floats) -> Tile:
    return load_tile(zeros(1, _GROUP_VECTORS), floats, 0)


@helper
def rotate(row: Floats, width: int) -> None:
    for at in range(0, width, GROUP):
        store(row + at, hadamard(_group(row + at) * _signs()))


@helper
def rotate_back(row: Floats, width: int) -> None:
    for at in range(0, width, GROUP):
        store(row + at, hadamard(_group(row + at)) * _signs())


@intrinsic
def _keep_as_bfloat16(typing: Any, address: Any, value: Any) -> Any:
    """Store a number as bfloat16, and return what it was rounded to."""

    def emit(builder: Any, address: Any, value: Any) -> Any:
        stored = encode_bfloat16(builder, builder.bitcast(value, ir.VectorType(F32, 1)))
        builder.store(stored, builder.inttoptr(address, stored.type.as_pointer()), align=2)
        return builder.extract_element(decode_bfloat16(builder, stored), I32(0))

    return types.float32(types.int64, types.float32), emitter(emit)


@intrinsic
def _bfloat16_at(typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        stored = builder.load(builder.inttoptr(address, ir.VectorType(I16, 1).as_pointer()), align=2)
        return builder.extract_element(decode_bfloat16(builder, stored), I32(0))

    return types.float32(types.int64), emitter(emit)


@inlined
def _fit_group(floats: Floats, width: int, parameters: int) -> None:
    """Store a group's step and zero, and leave its values in steps from code 8.

    The range gives the first codes. A least-squares line through those gives up a little of the two extremes
    for the other values, which lowers a model's KL divergence by a tenth or more.
    """
    least = most = _group(floats)
    for at in range(GROUP, width, GROUP):
        least, most = minimum(_group(floats + at), least), maximum(_group(floats + at), most)
    lowest, count = -max_lanes(0 - least), np.float32(width)
    unit = (max_lanes(most) - lowest) / np.float32(15)
    exacts = codes = squares = products = zeros(1, _GROUP_VECTORS)
    for at in range(0, width, GROUP):
        exact = (_group(floats + at) - lowest) / (_ONE if unit == 0 else unit)
        code = rint(exact)
        exacts, codes, squares, products = exacts + exact, codes + code, squares + code * code, products + code * exact
    mean_exact, mean_code = sum_lanes(exacts) / count, sum_lanes(codes) / count
    spread = sum_lanes(squares) / count - mean_code * mean_code
    slope = _ZERO if spread == 0 else (sum_lanes(products) / count - mean_code * mean_exact) / spread
    step = _keep_as_bfloat16(parameters, slope * unit)
    zero = _keep_as_bfloat16(parameters + 2, lowest + unit * mean_exact - step * mean_code)
    for at in range(0, width, GROUP):
        store(floats + at, (_group(floats + at) - zero) / step - 8)


@inlined
def largest_magnitude(row: Floats, width: int) -> Float32:
    """NaN unless the row is finite."""
    largest = poison = zeros(1, 1)
    for at in range(0, width, LANES):
        channels = load(row + at)
        largest = maximum(abs(channels), largest)
        poison += channels * 0
    return max_lanes(largest) + sum_lanes(poison)


@inlined
def quantise(scaling: Scaling, block: int, token: int, head: int, row: Floats, width: int) -> None:
    """Make a row ready to be encoded, and store its dynamic scales."""
    if scaling.rotated:
        rotate(row, width)
    if scaling.rotated and scaling.groups.address:
        parameters = row_address(scaling.groups, block, token, head)
        for group in range(width // GROUP if scaling.groups.channel_stride else 0):
            _fit_group(row + group * GROUP, GROUP, parameters + group * scaling.groups.channel_stride)
        if not scaling.groups.channel_stride:
            _fit_group(row, width, parameters)
        return
    scale = floats_at(row_address(scaling.scales, block, token, head))
    if scaling.dynamic:
        scale[0] = largest_magnitude(row, width) / scaling.limit
    divisor = _ONE if scale[0] == 0 else scale[0]
    for at in range(0, width, LANES):
        store(row + at, load(row + at) / divisor)


@inlined
def apply_groups(scaling: Scaling, block: int, token: int, head: int, row: Floats, width: int) -> None:
    """Turn a row of codes into its stored values."""
    if scaling.by_channel:
        apply_channels(scaling.groups, block, token, head, row, width)
        return
    parameters = row_address(scaling.groups, block, token, head)
    for at in range(0, width, GROUP):
        store(row + at, fma(_group(row + at), _bfloat16_at(parameters), _bfloat16_at(parameters + 2)))
        parameters += scaling.groups.channel_stride


@inlined
def dequantise(scaling: Scaling, block: int, token: int, head: int, row: Floats, width: int) -> None:
    """Turn a decoded row into the values that it stands for."""
    if scaling.groups.address:
        apply_groups(scaling, block, token, head, row, width)
    if scaling.rotated:
        rotate_back(row, width)
    if scaling.scales.address:
        multiply(row, width, floats_at(row_address(scaling.scales, block, token, head))[0])


def _quantise_heads(scaling: Scaling, block: int, token: int, heads: int, dim: int, rows: Floats, pitch: int) -> None:
    for head in range(heads):
        fill(rows + (head * pitch + row_floats(dim)), pitch - row_floats(dim), _ZERO)
        quantise(scaling, block, token, head, rows + head * pitch, pitch)


def _dequantise_heads(scaling: Scaling, block: int, token: int, heads: int, dim: int, rows: Floats, pitch: int) -> None:
    for head in range(heads):
        dequantise(scaling, block, token, head, rows + head * pitch, pitch)


@functools.cache
def rescaler(reads: bool) -> int:
    """The address of a function for all heads of a token. It is compiled apart, as only quantised caches need it."""
    return compile_address(_dequantise_heads if reads else _quantise_heads)
