"""Moving tokens from one format to another, with their scales. A thread takes a run of one token's head."""

import functools
from typing import NamedTuple

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import THREADS, split
from numkv.cuda.compiler.jit import WARP, Kernel, device, kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Float32, Int32, f32, i32, i64
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codes import GROUPED
from numkv.cuda.formats.division import divide_each, largest_magnitude
from numkv.cuda.formats.int4 import load_int4, store_int4
from numkv.cuda.formats.rows import NO_ROWS, Rows, row_address
from numkv.cuda.formats.runs import RUN, Run, further, load_run, store_run
from numkv.cuda.kernels.transfer import Move, Side, copy_bits, locate, move_of, slot_of

UNSCALED, DEQUANTISE, QUANTISE, MEASURE_AND_QUANTISE, BY_GROUP = range(5)

_INFINITY_BITS = 0x7F800000
_NAN = f32("nan")


class Conversion(NamedTuple):
    """Without `channels`, the move's bits are copied. `scales` has the slots of the cache; a read may have none.

    Rotated rows are scaled BY_GROUP, with their groups as `scales`. `move.piece_bytes` is the widest access to grouped
    rows, and `in_vectors` says that all other rows are aligned vectors.
    """

    move: Move
    channels: Int32 = 0
    in_vectors: Int32 = False
    scaling: Int32 = UNSCALED
    scales: Rows = NO_ROWS
    limit: Float32 = 0.0


def converting_move(source: Side, target: Side, tokens: int, heads: int, channels: int) -> Move:
    """Runs come in pairs. To find a head's largest value by shuffles, they are a power of two of a warp's lanes."""
    pairs = -(-channels // (2 * RUN))
    grouped = GROUPED in (source.rows.format, target.rows.format)
    lanes = 2 * pairs if grouped else min(WARP, 2 << (pairs - 1).bit_length())
    return move_of(source, target, tokens, heads, lanes, tokens_each=1)


@device
def _row_scale(lanes_largest: float, lanes: int, limit: float) -> float:
    largest = i32(ptx.float_to_bits(lanes_largest))
    for step in unroll(5):  # A step beyond the row's lanes is masked to 0, and a lane meets itself.
        largest = max(largest, ptx.shuffle_xor_i32(largest, 1 << step & lanes - 1))
    return ptx.divide(ptx.bits_to_float(largest), limit) if largest < _INFINITY_BITS else _NAN


@device
def _token_run(job: Conversion, side: Side, token: int, head: int, channel: int) -> Run:
    """On the side that is not the cache."""
    return Run(
        side.rows, row_address(side.rows, 0, token, head), channel, i32(job.channels if token < job.move.tokens else 0)
    )


@device
def _cached_run(job: Conversion, side: Side, token: int, head: int, channel: int) -> tuple[Run, int]:
    """Also gives the address of the row's scales."""
    slot = slot_of(side, token, job.move.tokens, -1)
    block, offset = split(slot, side.block_size)
    run = Run(side.rows, row_address(side.rows, block, offset, head), channel, i32(job.channels if slot >= 0 else 0))
    return run, row_address(job.scales, block, offset, head)


@device
def _group_scales(job: Conversion, run: Run, scales: int) -> tuple[int, float]:
    """The address of the run's step and zero, or else the static scale."""
    if job.scaling == BY_GROUP:
        return scales + ptx.divmod32(run.channel, RUN)[0] * job.scales.channel_stride, f32(0)
    return i64(0), ptx.load_f32(scales) if run.stop else f32(0)


@device
def _write_group(job: Conversion, token: int, head: int, channel: int) -> None:
    values, (run, scales) = tile(RUN, f32(0)), _cached_run(job, job.move.target, token, head, channel)
    load_run(_token_run(job, job.move.source, token, head, channel), job.in_vectors, values)
    parameters, scale = _group_scales(job, run, scales)
    store_int4(run, job.move.piece_bytes, job.in_vectors, parameters, scale, values)


@device
def _read_group(job: Conversion, token: int, head: int, channel: int) -> None:
    values, (run, scales) = tile(RUN, f32(0)), _cached_run(job, job.move.source, token, head, channel)
    parameters, scale = _group_scales(job, run, scales)
    load_int4(run, job.move.piece_bytes, parameters, scale, values)
    store_run(_token_run(job, job.move.target, token, head, channel), job.in_vectors, values)


@device
def _read(job: Conversion, token: int, head: int, channel: int) -> None:
    source, scales = _cached_run(job, job.move.source, token, head, channel)
    target = _token_run(job, job.move.target, token, head, channel)
    scale = ptx.load_f32(scales) if source.stop and scales else f32(1)
    for skip in loop(0, job.channels, WARP * RUN):
        values = tile(RUN, f32(0))
        load_run(further(source, skip), job.in_vectors, values)
        for j in unroll(RUN):
            values[j] *= scale
        store_run(further(target, skip), job.in_vectors, values)


@device
def _write(job: Conversion, token: int, head: int, channel: int) -> None:
    """A row longer than a warp's runs takes several turns. To be measured, it is first read backwards to turn 0."""
    source = _token_run(job, job.move.source, token, head, channel)
    target, scales = _cached_run(job, job.move.target, token, head, channel)
    scale, largest = ptx.load_f32(scales) if job.scaling == QUANTISE and target.stop else f32(0), f32(0)
    measures, last_turn = job.scaling == MEASURE_AND_QUANTISE, ptx.divmod32(job.channels - 1, WARP * RUN)[0]
    for turn in loop(-last_turn if measures else 0, last_turn + 1):
        skip, values = i32(abs(turn) * WARP * RUN), tile(RUN, f32(0))
        load_run(further(source, skip), job.in_vectors, values)
        if job.scaling != UNSCALED:
            largest = largest_magnitude(largest, values)
            if turn < 0:
                continue
            if measures and turn == 0:
                scale = _row_scale(largest, job.move.pieces.value, job.limit)
                if target.stop and channel == 0:
                    ptx.store_f32(scales, scale)
            divide_each(values, scale if scale != f32(0) else f32(1), largest)  # A row of zeros must not become NaNs.
        store_run(further(target, skip), job.in_vectors, values)


@device
def _convert(job: Conversion, with_groups: bool) -> None:
    if not job.channels:
        copy_bits(job.move)
        return
    token, head, lane = locate(job.move)
    place = job, token, head, i32(lane * RUN)
    if with_groups and job.move.target.rows.format == GROUPED:
        _write_group(*place)
    elif with_groups and job.move.source.rows.format == GROUPED:
        _read_group(*place)
    elif job.scaling == DEQUANTISE:
        _read(*place)
    else:
        _write(*place)


@functools.cache
def converter(with_groups: bool) -> Kernel:
    """Groups take twice the registers, so calls without them have a kernel that leaves room for more threads."""

    @kernel(threads=THREADS, name="convert_int4" if with_groups else "convert", min_blocks=4 if with_groups else 6)
    def convert_tokens(keys: Conversion, values: Conversion) -> None:
        if ptx.block_y() == 0:
            _convert(keys, with_groups)
        else:
            _convert(values, with_groups)

    return convert_tokens
