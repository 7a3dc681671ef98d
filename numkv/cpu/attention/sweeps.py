"""The two inner loops of decode, compiled for each format: scoring keys and weighing values, both read in place."""

from collections.abc import Callable
from typing import Any

from numkv.core.formats import GROUP, TILE
from numkv.core.operands import CHUNK
from numkv.cpu.attention.channel_keys import scale_queries, score_channel_codes
from numkv.cpu.attention.common import stage
from numkv.cpu.attention.integer_keys import interleave_keys, score_codes
from numkv.cpu.attention.integer_values import restore_sums, round_weights, weigh_codes
from numkv.cpu.attention.job import DECODE_KEYS, DOTS_PITCH, RUN_KEYS, SCORE_PITCH, Run, Side, Sweep
from numkv.cpu.attention.lookahead import LEAD, advance, aim, aim_at, place_of, prefetch_scales
from numkv.cpu.attention.micro_kernels import FLOATS, INTEGERS, ROUNDED_INTEGERS, micro_kernel
from numkv.cpu.compiler.jit import call, inlined
from numkv.cpu.compiler.structs import Floats, address_of, local
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.channels import steps_address
from numkv.cpu.formats.codecs import Codec, PerCodec, dequantised, load_chunks_quickly, prefetch_chunks
from numkv.cpu.formats.rows import row_address, row_floats
from numkv.cpu.simd.tiles import (
    Tile,
    add_dots,
    add_outer,
    lane_sums,
    load_tile,
    one_chunk_wide,
    store,
    store_lane_sums,
    store_tile,
    zeros,
)

_GROUP_CHUNKS = GROUP // CHUNK


@inlined
def _sum_dots(dots: Floats, rows: int, keys: int, scores: Floats) -> None:
    """Add up the lanes of a run's dot products. The loop that made them would have had to wait for each sum."""
    for row in range(rows):
        for key in range(0, keys, LANES):
            store(scores + (row * SCORE_PITCH + key), lane_sums(dots + (row * DOTS_PITCH + key * LANES)))


@inlined
def score_keys(codec: Codec, blank: Tile, keys: Side, run: Run, queries: Floats, scores: Floats) -> None:
    """scores[r, j] = queries[r] . keys[j], for blank.rows queries and blank.cols keys at a time."""
    dim, token_stride, chunk_stride = keys.rows.dim, keys.rows.token_stride, keys.rows.chunk_stride
    groups_stride, group_stride = keys.scaling.groups.token_stride, keys.scaling.groups.channel_stride
    row_bytes, key = dim // CHUNK * keys.rows.chunk_bytes, 0
    # Summing later is quicker, but leaves gaps in the prefetching, which cost more where memory is the bound.
    dots, sums_later = run.tile.dots, keys.rows.chunk_bytes <= CHUNK or run.tile.rows > 4
    while key < run.keys:
        # The last few keys each fill a tile alone, so nothing beyond them is read.
        taken, step = (blank.cols, 1) if key + blank.cols <= run.keys else (1, 0)
        chunk, groups = run.address + key * token_stride, run.groups + key * groups_stride
        fetched = advance(run.ahead, taken * row_bytes, chunk)
        sums, channel = blank, 0
        while channel != dim:
            fetched = prefetch_chunks(codec, fetched, 1, blank.cols)
            codes = load_chunks_quickly(codec, chunk, step * token_stride, blank.cols)
            stored = dequantised(codec, codes, groups + channel // GROUP * group_stride, step * groups_stride, 1)
            sums = add_dots(sums, queries + channel, dim, stored)
            chunk, channel = chunk + chunk_stride, channel + CHUNK
        if sums_later:
            store_tile(dots + key * LANES, DOTS_PITCH, sums)
        else:
            store_lane_sums(scores + key, SCORE_PITCH, sums)
        key += taken
    if sums_later:
        _sum_dots(dots, blank.rows, run.keys, scores)


@inlined
def _weigh_key(codec: Codec, sums: Tile, values: Side, chunk: int, group: int, weight: Floats) -> Tile:
    codes = load_chunks_quickly(codec, chunk, values.rows.chunk_stride, sums.chunks)
    stored = dequantised(codec, codes, group, values.scaling.groups.channel_stride, _GROUP_CHUNKS)
    return add_outer(sums, weight, SCORE_PITCH, stored)


@inlined
def _weigh_chunks(
    codec: Codec, blank: Tile, values: Side, run: Run, channel: int, sums: Floats, weights: Floats
) -> None:
    dim, token_stride, groups_stride = values.rows.dim, values.rows.token_stride, values.scaling.groups.token_stride
    chunk = run.address + channel // CHUNK * values.rows.chunk_stride
    group = run.groups + channel // GROUP * values.scaling.groups.channel_stride
    fetched = advance(run.ahead, run.keys * blank.chunks * values.rows.chunk_bytes, chunk)
    tile, key = load_tile(blank, sums + channel, dim), 0
    while key != run.keys & -2:  # with one key a turn, the loop's own instructions would hold up the arithmetic
        fetched = prefetch_chunks(codec, fetched, blank.chunks, 2)
        tile = _weigh_key(codec, tile, values, chunk, group, weights + key)
        tile = _weigh_key(codec, tile, values, chunk + token_stride, group + groups_stride, weights + key + 1)
        chunk, group, key = chunk + 2 * token_stride, group + 2 * groups_stride, key + 2
    if key < run.keys:
        tile = _weigh_key(codec, tile, values, chunk, group, weights + key)
    store_tile(sums + channel, dim, tile)


@inlined
def weigh_values(codec: Codec, blank: Tile, values: Side, run: Run, sums: Floats, weights: Floats) -> None:
    """sums[r] += weights[r, j] * values[j], for blank.rows rows and blank.chunks chunks at a time."""
    channel = 0
    while channel + blank.chunks * CHUNK <= values.rows.dim:
        _weigh_chunks(codec, blank, values, run, channel, sums, weights)
        channel += blank.chunks * CHUNK
    while blank.chunks > 1 and channel < values.rows.dim:
        _weigh_chunks(codec, one_chunk_wide(blank), values, run, channel, sums, weights)
        channel += CHUNK


@inlined
def _nothing(codec: Codec, side: Side, work: Any) -> None:
    pass


@inlined
def _aim_far(side: Side, tile: Sweep, run: Run) -> None:
    """At the run that is `LEAD` keys on, perhaps in the next sweep. The very next of one head would come too soon."""
    key, head = tile.start + run.first + LEAD, tile.first_head
    if key >= tile.stop:
        upcoming = tile.upcoming
        side, key, head = upcoming.side, min(upcoming.start + key - tile.stop, upcoming.stop - 1), upcoming.first_head
    aim_at(run.ahead, place_of(side.rows, tile.table, key, head))


def _sweep_with(
    step: Callable[..., None],
    columns: tuple[int, ...],
    before: Any = _nothing,
    after: Any = _nothing,
    prepare: Any = _nothing,
    rounded: bool = False,
) -> PerCodec:
    """Walk a tile's keys through the block table. `columns` are the widths of the register tiles for `step`.

    `rounded` blocks are taken one head at a time, in runs that end at the multiples of `TILE`.
    """
    for_one, for_two, for_three, for_four = columns
    reads_keys = step in (score_keys, score_codes, score_channel_codes)

    def sweep(codec: Codec, side: Side, tile: Sweep) -> None:
        before(codec, side, tile)
        plane, run = side.rows, local(Run)
        entry, token = divmod(tile.start, plane.block_size)
        done, keys, run.tile = 0, tile.stop - tile.start, tile
        fetches_scales = reads_keys and side.scaling.dynamic != 0
        while done < keys:
            block, run.token, run.first = tile.table[entry], token, done
            run.keys = min(min(TILE - token % TILE if rounded else RUN_KEYS, plane.block_size - token), keys - done)
            token += run.keys
            if token == plane.block_size:
                entry, token = entry + 1, 0
            if rounded:
                _aim_far(side, tile, run)
            else:
                following = tile.following
                if done + run.keys < keys:
                    following = row_address(plane, tile.table[entry], token, tile.first_head)
                aim(run.ahead, plane, following, min(RUN_KEYS, plane.block_size - token), tile.heads)
            vectors, scores = tile.vectors, tile.scores + done
            for head in range(tile.first_head, tile.first_head + (1 if rounded else tile.heads)):
                run.address = row_address(plane, block, run.token, head)
                run.groups = row_address(side.scaling.groups, block, run.token, head)
                if rounded and side.scaling.by_channel:
                    run.groups = steps_address(side.scaling.groups, block, run.token, head)
                if fetches_scales and done + run.keys < keys:
                    prefetch_scales(side.scaling, tile.table[entry], token, head, RUN_KEYS)
                if address_of(tile.scales):
                    prefetch_scales(tile.scales, block, run.token, head, TILE if rounded else RUN_KEYS)
                prepare(codec, side, run)
                for row in range(0, tile.rows, 4):
                    run.ahead.paused = row  # or the first heads would ask for everything, and then memory would idle
                    rows = min(4, tile.rows - row)
                    if rows == 4:
                        step(codec, zeros(4, for_four), side, run, vectors, scores)
                    elif rows == 3:
                        step(codec, zeros(3, for_three), side, run, vectors, scores)
                    elif rows == 2:
                        step(codec, zeros(2, for_two), side, run, vectors, scores)
                    else:
                        step(codec, zeros(1, for_one), side, run, vectors, scores)
                    vectors, scores = vectors + rows * plane.dim, scores + rows * SCORE_PITCH
            done += run.keys
        after(codec, side, tile)

    sweep.__name__ = sweep.__qualname__ = f"sweep_{'rounded_' * rounded}{step.__name__}"
    return PerCodec(sweep)


def sweep_staged(side: Side, tile: Sweep) -> None:
    """For rows that cannot be read in place: copy each head's to `tile.spare`, and sweep those."""
    staged_side, one_head = local(Side), local(Sweep)
    staged = staged_side.rows
    staged.address, staged.dim, staged.block_size = address_of(tile.spare), row_floats(side.rows.dim), DECODE_KEYS
    staged.token_stride, staged.chunk_stride, staged.chunk_bytes = 4 * staged.dim, 4 * CHUNK, 4 * CHUNK
    one_head.table, one_head.following = tile.table, staged.address  # with no block stride, any entry will do
    one_head.stop, one_head.heads, one_head.rows, one_head.dots = tile.stop - tile.start, 1, tile.rows, tile.dots
    for head in range(tile.heads):
        stage(side, tile.table, tile.first_head + head, tile.start, tile.stop, tile.spare, staged.dim)
        one_head.vectors = tile.vectors + head * tile.rows * staged.dim
        one_head.scores = tile.scores + head * tile.rows * SCORE_PITCH
        call(side.float_sweep, staged_side, one_head)


_floats, _integers = micro_kernel(FLOATS), micro_kernel(INTEGERS)
# By what they take the stored numbers for.
key_sweeps = {FLOATS: _sweep_with(score_keys, _floats.keys)}
value_sweeps = {FLOATS: _sweep_with(weigh_values, _floats.values)}
if _integers.keys:
    key_sweeps[INTEGERS] = _sweep_with(score_codes, _integers.keys, prepare=interleave_keys)
    value_sweeps[INTEGERS] = _sweep_with(weigh_codes, _integers.values, round_weights, restore_sums)
    key_sweeps[ROUNDED_INTEGERS] = _sweep_with(score_channel_codes, _integers.tiles, scale_queries, rounded=True)
    value_sweeps[ROUNDED_INTEGERS] = _sweep_with(
        weigh_codes, _integers.values, round_weights, restore_sums, rounded=True
    )
