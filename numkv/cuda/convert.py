"""Moving tokens from one format to another, with their scales."""

import functools
from typing import Any, NamedTuple

from numkv.cuda import ptx
from numkv.cuda.codecs import Floats, Words
from numkv.cuda.grid import THREADS, divisor
from numkv.cuda.jit import WARP, Float32, Int32, Kernel, device, f32, i32, i64, kernel, loop, tile, u32, unroll
from numkv.cuda.packs import Pack
from numkv.cuda.rows import NO_ROWS, Rows, channel_offset
from numkv.cuda.transfer import TOKENS, Move, Side, copy_bits, load_slots, locate, slot_address

UNSCALED, DEQUANTISE, QUANTISE, MEASURE_AND_QUANTISE = range(4)

_INFINITY_BITS = 0x7F800000
_NAN = f32("nan")


class Conversion(NamedTuple):
    """Without `channels`, the move's bits are copied. `scales` has the slots of the quantised side.

    Rotated int4 is UNSCALED, with its groups as `scales`. `move.piece_bytes` is the widest access to int4 rows.
    """

    move: Move
    channels: Int32 = 0
    scaling: Int32 = UNSCALED
    scales: Rows = NO_ROWS
    limit: Float32 = 0.0


def converting_move(source: Side, target: Side, tokens: int, heads: int, channels: int, pack: Pack) -> Move:
    """A head's pieces are lanes of one warp, a power of two of them, so that shuffles can find its largest value."""
    lanes = min(WARP, 1 << (channels // pack.channels - 1).bit_length())
    return Move(source, target, tokens, divisor(heads * lanes), divisor(lanes), 0, 0)


@device
def _largest_magnitude(earlier: float, values: Floats) -> float:
    """Compared as bits, whose order is that of the magnitudes with NaN on top: `fmax` would drop a NaN."""
    largest = i32(ptx.float_to_bits(earlier))
    for i in unroll(len(values)):
        largest = max(largest, i32(ptx.float_to_bits(values[i]) & 0x7FFFFFFF))
    return ptx.bits_to_float(largest)


@device
def _row_scale(lanes_largest: float, lanes: int, limit: float) -> float:
    largest = i32(ptx.float_to_bits(lanes_largest))
    for step in unroll(5):  # A step beyond the row's lanes is masked to 0, and a lane meets itself.
        largest = max(largest, ptx.shuffle_xor_i32(largest, 1 << step & lanes - 1))
    return ptx.divide(ptx.bits_to_float(largest), limit) if largest < _INFINITY_BITS else _NAN


def row_walker(width: int, words: int, fetch: Any, finish: Any) -> Any:
    """A device function that takes a thread's packs of `width` channels through a `Conversion`.

    `fetch(job, slot, head, channel)` loads `words` words. `finish(job, words, scale, turn, slot, head, channel)` stores
    them, unless the slot is negative, and returns the row's scale. Whole warps call both, even past a row's end.
    """

    @device
    def walk(job: Conversion) -> None:
        move, source = job.move, job.move.source
        first, head, lane = locate(move)
        if ptx.all_lanes(first >= move.tokens):
            return
        source_slots, target_slots = load_slots(move, first)
        scales = tile(TOKENS, f32(0))
        if job.scaling in (DEQUANTISE, QUANTISE):
            for i in unroll(TOKENS):  # Static scales are the same in every slot.
                scales[i] = ptx.load_f32(slot_address(job.scales, source.block_size, source_slots[i], head))

        # A row longer than a warp's packs takes several turns. To be measured, it is first read backwards to turn 0.
        last_turn = (job.channels - 1) // (WARP * width)
        for turn in loop(-last_turn if job.scaling == MEASURE_AND_QUANTISE else 0, last_turn + 1):
            channel = i32((abs(turn) * WARP + lane) * width)
            fetched = tile(TOKENS, words, u32(0))
            for i in unroll(TOKENS):
                fetched[i] = fetch(job, source_slots[i], head, channel)
            for i in unroll(TOKENS):
                scales[i] = finish(job, fetched[i], scales[i], turn, target_slots[i], head, channel)

    return walk


def pack_fetcher(pack: Pack) -> Any:
    width, fetch = pack.channels, pack.fetch

    @device
    def fetch_pack(job: Conversion, slot: int, head: int, channel: int) -> Words:
        """Past the end of the row, its last pack again."""
        source = job.move.source
        offset = channel_offset(source.rows, min(channel, i32(job.channels - width)))
        return fetch(source.rows.format, slot_address(source.rows, source.block_size, slot, head) + offset)

    return fetch_pack


def pack_storer(pack: Pack) -> Any:
    store = pack.store

    @device
    def store_pack(job: Conversion, values: Floats, slot: int, head: int, channel: int) -> None:
        target = job.move.target
        address = slot_address(target.rows, target.block_size, slot, head) + channel_offset(target.rows, channel)
        store(target.rows.format, address if slot >= 0 and channel < job.channels else i64(0), values)

    return store_pack


@functools.cache
def plane_converter(pack: Pack) -> Any:
    """A device function that does a `Conversion` between formats with a value in each item."""
    width, decode, store = pack.channels, pack.decode, pack_storer(pack)

    @device
    def rescaled(values: Floats, scaling: int, scale: float) -> Floats:
        result = tile(width, f32(0))
        if scaling == DEQUANTISE:
            for j in unroll(width):
                result[j] = values[j] * scale
        else:
            for j in unroll(width):  # A row whose scale is 0 must not be stored as NaNs.
                result[j] = ptx.divide(values[j], scale if scale != f32(0) else f32(1))
        return result[()]

    @device
    def finish(job: Conversion, fetched: Words, scale: float, turn: int, slot: int, head: int, channel: int) -> float:
        """Before turn 0, the scale is the largest magnitude yet."""
        values = decode(job.move.source.rows.format, fetched)
        if job.scaling == MEASURE_AND_QUANTISE and turn <= 0:
            scale = _largest_magnitude(scale, values)
            if turn < 0:
                return scale
            scale = _row_scale(scale, job.move.pieces.value, job.limit)
            if slot >= 0 and channel == 0:
                ptx.store_f32(slot_address(job.scales, job.move.target.block_size, slot, head), scale)
        if job.scaling != UNSCALED:
            values = rescaled(values, job.scaling, scale)
        store(job, values, slot, head, channel)
        return scale

    convert = row_walker(width, pack.words, pack_fetcher(pack), finish)

    @device
    def copy_or_convert(job: Conversion) -> None:
        if job.channels:
            convert(job)
        else:
            copy_bits(job.move)

    return copy_or_convert


def conversion_kernel(name: str, convert: Any, min_blocks: int) -> Kernel:
    @kernel(threads=THREADS, name=name, min_blocks=min_blocks)
    def convert_tokens(keys: Conversion, values: Conversion) -> None:
        if ptx.block_y() == 0:
            convert(keys)
        else:
            convert(values)

    return convert_tokens


@functools.cache
def converter(pack: Pack) -> Kernel:
    return conversion_kernel(f"convert_{pack.name}", plane_converter(pack), min_blocks=5)
