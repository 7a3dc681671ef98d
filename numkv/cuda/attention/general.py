"""Attention for any sizes, strides and formats, in float32: a thread block shares 64 keys among 16 rows.

To score, a warp takes 4 rows and a lane 2 keys. To weigh values, a thread takes a channel of every row.
"""

from numkv.core.formats import GROUP
from numkv.cuda.attention.job import (
    Job,
    Piece,
    Side,
    gather,
    gatherer,
    load_piece,
    load_scale,
    locate,
    locate_groups,
    locate_steps,
    look_up,
    or_zeros,
    query_address,
)
from numkv.cuda.attention.softmax import (
    NO_PEAK,
    ZERO,
    describe_row,
    exp,
    finish,
    shape,
    store_group,
)
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import WARP, device, kernel
from numkv.cuda.compiler.lanes import max_of_lanes, sum_of_lanes
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, i32, i64, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.channels import NAN, byte_offset, is_spoilt, load_code, load_half
from numkv.cuda.formats.codecs import CODECS
from numkv.cuda.formats.codes import GROUPED
from numkv.cuda.formats.rotation import rotate

THREADS, ROWS, KEYS = 128, 16, 64
WARP_ROWS, LANE_KEYS = 4, 2
_WARP_KEYS = 16  # that each warp finds and stages
_MOST_CHANNELS = 512  # Wider values take another pass over the keys.
_QUADS = ROWS // 4
_AT_ONCE = 8  # Values whose loads a thread has in flight.

# Shared memory, in bytes. Each pitch has 16 to spare, which spreads a column over the banks.
_STAGE_PITCH, _ROWS_PITCH = WARP * 4 + 16, ROWS * 4 + 16
_QUERIES = 0  # [row, 32 channels]
_KEYS = _QUERIES + ROWS * _STAGE_PITCH  # [key, 32 channels]
_SCALES = _KEYS + KEYS * _STAGE_PITCH  # [keys or values, key]
_ADDRESSES = _SCALES + 2 * KEYS * 4  # [keys or values, key, row, or its groups or steps]
SCORING_BYTES = _ADDRESSES + 2 * KEYS * 16
_SHRINKS = SCORING_BYTES  # [row]
_WEIGHTS = _SHRINKS + ROWS * 4  # [key, row]
_SUMS = _WEIGHTS + KEYS * _ROWS_PITCH  # [channel, row]

_gather_cached = gatherer([stored for stored in CODECS if stored.quantised], gather)


def shared_bytes(value_dim: int) -> int:
    return _SUMS + min(-(-value_dim // GROUP) * GROUP, _MOST_CHANNELS) * _ROWS_PITCH


@device
def _listed(index: int, field: int) -> int:
    low, high = ptx.shared_load64(ptx.shared_base() + _ADDRESSES + index * 16 + field * 8)
    return i64(high) << 32 | i64(low)


@device
def _load_channel(job: Job, side: Side, first: int, channel: int, addresses: Tile, values: Tile) -> None:
    """One channel, not yet scaled, of the rows that are listed from `first` on."""
    count, real, code = len(values[()]), channel < side.width, side.rows.format
    offset = byte_offset(side.rows, channel)
    for i in unroll(count):
        row = _listed(first + i, 0)
        addresses[i] = or_zeros(job, row + offset, real & (row != 0))
    if side.groups.address:
        offset = ptx.divmod32(channel, GROUP)[0] * side.groups.channel_stride
        for i in unroll(count):
            groups = _listed(first + i, 1)
            step, zero = ptx.unpack_bf16(ptx.load32_nc(or_zeros(job, groups + offset, real & (groups != 0))))
            values[i] = ptx.fma(load_code(side.rows, addresses[i], channel), step, zero)
    elif code == GROUPED:
        for i in unroll(count):
            values[i] = load_code(side.rows, addresses[i], channel)
    else:  # What is not there reads as zero bits, whose value meets a zero in the query or the weights.
        _gather_cached(code, (addresses, values))
    if side.steps.address:
        for i in unroll(count):
            steps = _listed(first + i, 1)
            address, wanted = steps + 2 * channel, real & (steps != 0)
            step = ptx.fabs(load_half(or_zeros(job, address, wanted)))
            values[i] = ptx.fma(values[i], step, load_half(or_zeros(job, address + side.steps.token_stride, wanted)))


@device
def _stage(job: Job, piece: Piece, channel: int) -> None:
    """Widen 32 channels of the queries and of the keys, a channel to a lane."""
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    column, real = ptx.shared_base() + lane * 4, channel < job.keys.dim
    keys = tile(_WARP_KEYS, ZERO)
    _load_channel(job, job.keys, warp * _WARP_KEYS, channel, tile(_WARP_KEYS, i64(0)), keys)
    for i in unroll(_WARP_KEYS):
        ptx.shared_store_f32(column + _KEYS + (warp * _WARP_KEYS + i) * _STAGE_PITCH, keys[i])

    query_addresses, queries = tile(WARP_ROWS, i64(0)), tile(WARP_ROWS, ZERO)
    for i in unroll(WARP_ROWS):
        query = query_address(job, piece, warp * WARP_ROWS + i)
        query_addresses[i] = or_zeros(job, query + channel * job.query.channel_stride, real & (query != 0))
    gather(job.query.format, (query_addresses, queries))
    for i in unroll(WARP_ROWS):
        own = tile(1, queries[i])
        if job.keys.rotated:
            rotate(own)
        ptx.shared_store_f32(column + _QUERIES + (warp * WARP_ROWS + i) * _STAGE_PITCH, own[0])


@device
def _add_products(scores: Tile) -> None:
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    queries = ptx.shared_base() + _QUERIES + warp * WARP_ROWS * _STAGE_PITCH
    keys = ptx.shared_base() + _KEYS + lane * _STAGE_PITCH
    for offset in loop(0, WARP * 4, 16):
        near, far = ptx.shared_load_f32x4(keys + offset), ptx.shared_load_f32x4(keys + WARP * _STAGE_PITCH + offset)
        for i in unroll(WARP_ROWS):
            query = ptx.shared_load_f32x4(queries + i * _STAGE_PITCH + offset)
            for channel in unroll(4):
                scores[i, 0] = ptx.fma(query[channel], near[channel], scores[i, 0])
                scores[i, 1] = ptx.fma(query[channel], far[channel], scores[i, 1])


@device
def score(job: Job, piece: Piece, first_key: int, scores: Tile) -> None:
    """Fill zeroed `scores[i, j]`, of row `4 * warp + i` and key `first_key + lane + 32 * j`. Also finds the values."""
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    side, own = lane >> 4, warp * _WARP_KEYS + (lane & 15)
    slot = look_up(job, piece, first_key + own)
    located, groups, scale = locate(job, piece, slot), locate_groups(job, piece, slot), load_scale(job, piece, slot)
    steps = locate_steps(job, piece, slot) if job.keys.steps.address else 0
    if steps:
        groups = steps
        if side == 0 and is_spoilt(steps, slot.token):
            scale = NAN
    ptx.sync_block()
    ptx.shared_store_f32(ptx.shared_base() + _SCALES + (side * KEYS + own) * 4, scale)
    addresses = u32(located), u32(located >> 32), u32(groups), u32(groups >> 32)
    ptx.shared_store128(ptx.shared_base() + _ADDRESSES + (side * KEYS + own) * 16, addresses)
    ptx.sync_warp()
    for channel in loop(0, job.keys.dim, WARP):
        _stage(job, piece, i32(channel + lane))
        ptx.sync_block()
        _add_products(scores)
        ptx.sync_block()

    keys, row_scores = tile(LANE_KEYS, i32(0)), tile(LANE_KEYS, ZERO)
    for i in unroll(WARP_ROWS):
        for j in unroll(LANE_KEYS):
            keys[j] = first_key + lane + j * WARP
            key_scale = ptx.shared_load_f32(ptx.shared_base() + _SCALES + (lane + j * WARP) * 4)
            row_scores[j] = ptx.multiply(scores[i, j], key_scale * job.scale)
        row = describe_row(job, piece, warp * WARP_ROWS + i)
        shape(job, row, keys, row_scores, tile(LANE_KEYS, i64(0)), tile(LANE_KEYS, ZERO))
        scores[i] = row_scores[()]


@device
def _absorb(scores: Tile, peaks: Tile, totals: Tile) -> None:
    """Add the scores to their rows' state, and publish the weights and by how much the earlier sums shrink."""
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    shrinks, weights = tile(WARP_ROWS, ZERO), tile(LANE_KEYS, WARP_ROWS, ZERO)
    for i in unroll(WARP_ROWS):
        peak = ptx.fmax(peaks[i], max_of_lanes(ptx.fmax(scores[i, 0], scores[i, 1]), 5))
        shrinks[i], weights[0, i], weights[1, i] = (
            exp(peaks[i] - peak),
            exp(scores[i, 0] - peak),
            exp(scores[i, 1] - peak),
        )
        peaks[i], totals[i] = peak, totals[i] * shrinks[i] + (weights[0, i] + weights[1, i])
    for j in unroll(LANE_KEYS):
        key = lane + j * WARP
        value_scale = ptx.shared_load_f32(ptx.shared_base() + _SCALES + (KEYS + key) * 4)
        for i in unroll(WARP_ROWS):
            weights[j, i] *= value_scale
        ptx.shared_store_f32x4(ptx.shared_base() + _WEIGHTS + key * _ROWS_PITCH + warp * 16, weights[j])
    if lane == 0:
        ptx.shared_store_f32x4(ptx.shared_base() + _SHRINKS + warp * 16, shrinks[()])


@device
def _weigh_values(job: Job, channel: int, count: int, running: int) -> None:
    """Add one channel of `count` values to every row's sum, which is at `running`."""
    sums, addresses, values = tile(_QUADS, 4, ZERO), tile(_AT_ONCE, i64(0)), tile(_AT_ONCE, ZERO)
    for first in loop(0, count, _AT_ONCE):
        _load_channel(job, job.values, KEYS + first, channel, addresses, values)
        for j in unroll(_AT_ONCE):
            for quad in unroll(_QUADS):
                weights = ptx.shared_load_f32x4(ptx.shared_base() + _WEIGHTS + (first + j) * _ROWS_PITCH + quad * 16)
                for i in unroll(4):
                    sums[quad, i] += weights[i] * values[j]
    for quad in unroll(_QUADS):
        shrinks = ptx.shared_load_f32x4(ptx.shared_base() + _SHRINKS + quad * 16)
        earlier = ptx.shared_load_f32x4(running + quad * 16)
        for i in unroll(4):
            sums[quad, i] += earlier[i] * shrinks[i]
        ptx.shared_store_f32x4(running + quad * 16, sums[quad])


@kernel(threads=THREADS, name="attention_general", min_blocks=3, shared_bytes=shared_bytes(_MOST_CHANNELS))
def general(job: Job, pieces: Address) -> None:
    piece = load_piece(job, pieces, ptx.block_x())
    warp, lane = ptx.divmod32(ptx.thread_index(), WARP)
    sums = ptx.shared_base() + _SUMS
    for first_channel in loop(0, max(job.values.dim, 1), _MOST_CHANNELS):
        channels = min(job.values.width - first_channel, _MOST_CHANNELS)
        for channel in loop(ptx.thread_index(), channels, THREADS):
            for offset in unroll(0, ROWS * 4, 16):
                ptx.shared_store_f32x4(sums + channel * _ROWS_PITCH + offset, (ZERO, ZERO, ZERO, ZERO))

        peaks, totals = tile(WARP_ROWS, NO_PEAK), tile(WARP_ROWS, ZERO)
        for first_key in loop(piece.start, piece.stop, KEYS):
            scores = tile(WARP_ROWS, LANE_KEYS, ZERO)
            score(job, piece, first_key, scores)
            _absorb(scores, peaks, totals)
            ptx.sync_block()
            count = min(piece.stop - first_key, KEYS)
            for channel in loop(ptx.thread_index(), channels, THREADS):
                _weigh_values(job, first_channel + channel, count, sums + channel * _ROWS_PITCH)
        ptx.sync_block()

        for i in unroll(WARP_ROWS):
            row, total = warp * WARP_ROWS + i, sum_of_lanes(totals[i], 5)
            if row < piece.rows:
                target = finish(job, piece, row, peaks[i], total, lane == 0)
                for first in loop(0, channels, GROUP):
                    address = sums + min(first + lane, channels - 1) * _ROWS_PITCH + row * 4
                    store_group(job, target, first_channel + first, ptx.shared_load_f32(address))
        ptx.sync_block()
