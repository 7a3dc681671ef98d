"""Decode's use of a cache's scales. It is compiled apart, as only quantised caches need it."""

from numkv.core.operands import CHUNK
from numkv.cpu.attention.common import ONE, ZERO, load_scales
from numkv.cpu.attention.integer_keys import largest_factor, too_coarse
from numkv.cpu.attention.job import SCORE_PITCH, Piece, Regions, Side, Sweep
from numkv.cpu.compiler.jit import call, inlined
from numkv.cpu.compiler.structs import Floats, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.rows import add_scaled, fill
from numkv.cpu.formats.scales import largest_magnitude
from numkv.cpu.simd.tiles import load, store


@inlined
def _refine(keys: Side, tile: Sweep, head: int, regions: Regions, scratch: Floats) -> None:
    """Add the products of the integer queries' remainders to one head's scores, if they matter."""
    count, dim, first = tile.stop - tile.start, keys.rows.dim, head * tile.rows
    scales, unit = scratch + regions.per_key, ZERO
    for row in range(tile.rows):
        unit = max(unit, scratch[regions.query_units + first + row])
    if too_coarse(unit, largest_magnitude(scales, count), dim):
        rest = local(Sweep)
        rest.table, rest.start, rest.stop, rest.following = tile.table, tile.start, tile.stop, tile.following
        rest.first_head, rest.heads, rest.rows, rest.dots = tile.first_head + head, 1, tile.rows, tile.dots
        rest.vectors = tile.vectors + (first * dim + dim // 2)
        rest.scores = scratch + regions.keys
        rest.spare = rest.scores + tile.rows * SCORE_PITCH
        call(keys.sweep, keys, rest)
        for row in range(tile.rows):
            finer = rest.scores + row * SCORE_PITCH
            add_scaled(tile.scores + (first + row) * SCORE_PITCH, finer, count, ONE / largest_factor(dim))


def fold_scales(side: Side, piece: Piece, tile: Sweep, regions: Regions, scratch: Floats) -> None:
    """Multiply scores or weights by their keys' scales, which is cheaper than scaling every channel."""
    scales, count, first = scratch + regions.per_key, tile.stop - tile.start, tile.first_head
    for head in range(tile.heads):
        load_scales(
            side, side.scaling.scales, tile.table, piece.sequence, 1, first + head, tile.start, tile.stop, scales
        )
        fill(scales + count, CHUNK, ZERO)  # so that the weights past the last key stay zero
        if side.round_queries:
            _refine(side, tile, head, regions, scratch)
        for index in range(head * tile.rows, (head + 1) * tile.rows):
            scores = tile.scores + index * SCORE_PITCH
            unit = scratch[regions.query_units + index] if side.round_queries else side.gain
            for key in range(0, count, LANES):
                store(scores + key, load(scores + key) * unit * load(scales + key))
