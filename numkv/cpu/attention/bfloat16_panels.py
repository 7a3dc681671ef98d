"""Prefill's two products in bfloat16, for calls whose query and cache are all in that format.

The scores are then as exact as float32's. Each weight is rounded to 8 bits, as the result will be.
"""

from typing import Any

from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO
from numkv.cpu.attention.int16_panels import FAINTEST, has_outlier
from numkv.cpu.attention.job import PANEL_ROWS, PANEL_VECTORS
from numkv.cpu.attention.micro_kernels import BFLOAT16S, micro_kernel
from numkv.cpu.attention.panels import add_to_shrunk, lanes, panel_product
from numkv.cpu.compiler.jit import helper, inlined
from numkv.cpu.compiler.structs import Float32, Floats
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.minifloats import bits_of, floats_of
from numkv.cpu.formats.rows import fill
from numkv.cpu.formats.scales import largest_magnitude
from numkv.cpu.simd.lanewise import lanewise
from numkv.cpu.simd.tiles import Tile, constant, load, shuffle, store, zeros

_HEIGHT = micro_kernel(BFLOAT16S).panel
_product = panel_product(micro_kernel(BFLOAT16S))


def _emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Rounded to nearest. The instruction adds the high half first, so a sum is the same however it is paired."""
    high, low = (
        builder.add(bits, constant(bits, 0x8000)) for bits in (bits_of(builder, first), bits_of(builder, second))
    )
    return floats_of(
        builder, builder.or_(builder.and_(high, constant(high, -(2**16))), builder.lshr(low, constant(low, 16)))
    )


def _emit_neighbours(builder: Any, first: Any, second: Any) -> Any:
    return _emit_pairs(builder, *(shuffle(builder, first, second, range(at, 2 * LANES, 2)) for at in (0, 1)))


_pairs, _pairs_of_neighbours = lanewise(2, _emit_pairs), lanewise(2, _emit_neighbours)


@helper
def pack_queries(queries: Floats, dim: int, scale: Float32, packed: Floats) -> None:
    """A panel `[channel, row]`. Without its `scale`, a query is bfloat16 again."""
    for channel in range(0, dim, 2):
        first = lanes(queries + channel * PANEL_ROWS)
        second = lanes(queries + (channel + 1) * PANEL_ROWS) if channel + 1 < dim else zeros(1, PANEL_VECTORS)
        store(packed + channel // 2 * PANEL_ROWS, _pairs(first / scale, second / scale))


@helper
def pack_keys(keys: Floats, pitch: int, count: int, packed: Floats) -> None:
    """Staged rows, to rows that are half as far apart."""
    for first in range(0, count * pitch, pitch):
        for at in range(first, first + pitch - CHUNK, 2 * LANES):
            store(packed + at // 2, _pairs_of_neighbours(load(keys + at), load(keys + (at + LANES))))


@helper
def pack_values(values: Floats, dim: int, pitch: int, count: int, packed: Floats, units: Floats) -> None:
    """Staged rows, to a row of pairs for every two keys. One that bfloat16 weights would spoil has a unit of 0.

    That is a row which is tiny, is not finite, or has an outlier channel, whose terms may cancel.
    """
    width = pitch - CHUNK
    fill(values + count * pitch, width, ZERO)
    for key in range(count + 1):
        largest = largest_magnitude(values + key * pitch, width)
        fits = largest == 0 or (largest >= FAINTEST and not has_outlier(values + key * pitch, dim, largest))
        units[key] = ONE if fits else ZERO
    for key in range(0, count, 2):
        for at in range(key * pitch, key * pitch + width, LANES):
            first = load(values + at) if units[key] else zeros(1, 1)
            second = load(values + (at + pitch)) if units[key + 1] else zeros(1, 1)
            store(packed + (at - key // 2 * pitch), _pairs(first, second))


@inlined
def score_in_bfloat16(
    keys: Floats, pitch: int, count: int, dim: int, queries: Floats, scale: Float32, scores: Floats
) -> None:
    for key in range(0, count, _HEIGHT):
        store(scores + key * PANEL_ROWS, _product(keys + key * pitch, pitch, 1, queries, (dim + 1) // 2) * scale)


@inlined
def weigh_in_bfloat16(
    values: Floats,
    pitch: int,
    lead: int,
    count: int,
    dim: int,
    weights: Floats,
    packed: Floats,
    shrinks: Tile,
    sums: Floats,
) -> None:
    """The first `lead` (0 or 1) of the values have no weight."""
    for key in range(-lead, count, 2):
        first = lanes(weights + key * PANEL_ROWS) if key >= 0 else zeros(1, PANEL_VECTORS)
        second = lanes(weights + (key + 1) * PANEL_ROWS) if key + 1 < count else zeros(1, PANEL_VECTORS)
        store(packed + (key + lead) // 2 * PANEL_ROWS, _pairs(first, second))
    for channel in range(0, dim, _HEIGHT):
        newer = _product(values + channel, 1, pitch, packed, (lead + count + 1) // 2)
        add_to_shrunk(sums + channel * PANEL_ROWS, shrinks, newer)
