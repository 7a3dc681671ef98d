"""The two inner loops of decode, compiled for each format: scoring keys and weighing values, both read in place."""

from collections.abc import Callable

from numkv.cpu.attention.job import SCORE_PITCH, Sweep
from numkv.cpu.attention.lookahead import Lookahead, advance, aim
from numkv.cpu.codecs import Codec, load_chunks, prefetch_chunks
from numkv.cpu.jit import PerCodec, inlined
from numkv.cpu.rows import row_address
from numkv.cpu.simd import (
    CHUNK_VECTORS,
    Tile,
    add_outer,
    add_products,
    load_tile,
    one_chunk_wide,
    store_lane_sums,
    store_tile,
    zeros,
)
from numkv.cpu.structs import Floats, Rows, local
from numkv.cpu.target import REGISTERS
from numkv.operands import CHUNK

# Every head takes this many keys before any takes more, so that each layout is read nearly in order.
_RUN = 16
_SUMS = REGISTERS // 2


@inlined
def score_keys(
    codec: Codec, blank: Tile, keys: Rows, address: int, count: int, ahead: Lookahead, queries: Floats, scores: Floats
) -> None:
    """scores[r, j] = queries[r] . keys[j], for blank.rows queries and blank.cols keys at a time."""
    dim, token_stride, chunk_stride = keys.dim, keys.token_stride, keys.chunk_stride
    key = 0
    while key < count:
        # The last few keys each fill a tile alone, so nothing beyond them is read.
        taken, stride = (blank.cols, token_stride) if key + blank.cols <= count else (1, 0)
        chunk = address + key * token_stride
        fetched = advance(ahead, taken * dim * keys.itemsize, chunk)
        sums = blank
        for channel in range(0, dim, CHUNK):
            fetched = prefetch_chunks(codec, fetched, blank.cols)
            sums = add_products(sums, queries + channel, dim, load_chunks(codec, chunk, stride, blank.cols))
            chunk += chunk_stride
        store_lane_sums(scores + key, SCORE_PITCH, sums)
        key += taken


@inlined
def _weigh_channels(
    codec: Codec, sums: Tile, values: Rows, address: int, count: int, ahead: Lookahead, weights: Floats
) -> Tile:
    token_stride, chunk_stride = values.token_stride, values.chunk_stride
    fetched = advance(ahead, count * sums.chunks * CHUNK * values.itemsize, address)
    for key in range(count):
        fetched = prefetch_chunks(codec, fetched, sums.chunks)
        sums = add_outer(sums, weights + key, SCORE_PITCH, load_chunks(codec, address, chunk_stride, sums.chunks))
        address += token_stride
    return sums


@inlined
def weigh_values(
    codec: Codec, blank: Tile, values: Rows, address: int, count: int, ahead: Lookahead, sums: Floats, weights: Floats
) -> None:
    """sums[r] += weights[r, j] * values[j], for blank.rows rows and blank.chunks chunks at a time."""
    dim, channel = values.dim, 0
    while channel + blank.chunks * CHUNK <= dim:
        wide = load_tile(blank, sums + channel, dim)
        store_tile(sums + channel, dim, _weigh_channels(codec, wide, values, address, count, ahead, weights))
        channel += blank.chunks * CHUNK
        address += blank.chunks * values.chunk_stride
    while blank.chunks > 1 and channel < dim:
        slim = load_tile(one_chunk_wide(blank), sums + channel, dim)
        store_tile(sums + channel, dim, _weigh_channels(codec, slim, values, address, count, ahead, weights))
        channel += CHUNK
        address += values.chunk_stride


def _sweep_with(step: Callable[..., None], columns: Callable[[int], int]) -> PerCodec:
    """Walk a tile's keys through the block table. `columns(rows)` is the width of a register tile for `step`."""
    for_one, for_two, for_three, for_four = map(columns, (1, 2, 3, 4))

    def sweep(codec: Codec, plane: Rows, tile: Sweep) -> None:
        entry, token = divmod(tile.start, plane.block_size)
        run = row_address(plane, tile.table[entry], token, tile.first_head)
        done, keys, ahead = 0, tile.stop - tile.start, local(Lookahead)
        while done < keys:
            count = min(min(_RUN, plane.block_size - token), keys - done)
            token += count
            if token == plane.block_size:
                entry, token = entry + 1, 0
            following = tile.following
            if done + count < keys:
                following = row_address(plane, tile.table[entry], token, tile.first_head)
            aim(ahead, plane, following, min(_RUN, plane.block_size - token), tile.heads)
            vectors, scores = tile.vectors, tile.scores + done
            for _ in range(tile.heads):
                for first in range(0, tile.rows, 4):
                    rows = min(4, tile.rows - first)
                    if rows == 4:
                        step(codec, zeros(4, for_four), plane, run, count, ahead, vectors, scores)
                    elif rows == 3:
                        step(codec, zeros(3, for_three), plane, run, count, ahead, vectors, scores)
                    elif rows == 2:
                        step(codec, zeros(2, for_two), plane, run, count, ahead, vectors, scores)
                    else:
                        step(codec, zeros(1, for_one), plane, run, count, ahead, vectors, scores)
                    vectors, scores = vectors + rows * plane.dim, scores + rows * SCORE_PITCH
                run += plane.head_stride
            done, run = done + count, following

    sweep.__name__ = sweep.__qualname__ = f"sweep_{step.__name__}"
    return PerCodec(sweep)


key_sweep = _sweep_with(score_keys, lambda rows: 4 if 4 * rows <= _SUMS else 2)
value_sweep = _sweep_with(weigh_values, lambda rows: CHUNK_VECTORS * max(1, min(4, _SUMS // (rows * CHUNK_VECTORS))))
