"""Moving tokens into and out of int4. Adjacent lanes share a group, and rotate and measure it with shuffles."""

import functools
from typing import Any

from numkv.cuda import ptx
from numkv.cuda.codecs import INT4, INT4_GROUPS, Floats, Words
from numkv.cuda.convert import Conversion, conversion_kernel, pack_fetcher, pack_storer, plane_converter, row_walker
from numkv.cuda.grid import Divisor
from numkv.cuda.jit import Kernel, device, f32, i32, i64, tile, u32, unroll
from numkv.cuda.packs import Pack
from numkv.cuda.rows import VECTOR_BYTES, Rows, channel_offset
from numkv.cuda.transfer import slot_address
from numkv.formats import GROUP, ROTATION_SIGNS
from numkv.operands import CHUNK

_TOP_CODE, _STATIC_ZERO_CODE = 15, 8
_NORMALISER = f32(GROUP**-0.5)
_WHOLE = f32(2**23)  # From here on, every float32 is an integer.


@device
def _sign(channel: int) -> float:
    return f32(-1) if u32(ROTATION_SIGNS) >> (channel & GROUP - 1) & 1 else f32(1)


@device
def _code(value: float, offset: int) -> int:
    """NaN gives `offset`."""
    return i32(min(max(ptx.round_to_i32(value), i32(-offset)), i32(_TOP_CODE - offset)) + offset)


@device
def _bit_in_chunk(channel: int) -> int:
    return i32(8 * (channel & 7) + (channel >> 1 & 4))


@device
def _from_lane(mask: int, words: Words) -> Words:
    return u32(ptx.shuffle_xor_i32(words[0], mask)), u32(ptx.shuffle_xor_i32(words[1], mask))


@device
def _chunk_offset(rows: Rows, channel: int) -> int:
    return channel_offset(rows, channel // CHUNK)


@device
def _group_address(job: Conversion, block_size: Divisor, slot: int, head: int, channel: int) -> int:
    return slot_address(job.scales, block_size, slot, head) + channel_offset(job.scales, channel // GROUP)


def _lane_steps(channels: int, width: int) -> int:
    """The butterfly steps that join the lanes which hold so many channels."""
    return (channels // width).bit_length() - 1


def _hadamard(width: int) -> Any:
    """A group times Sylvester's matrix, not normalised. Each lane has `width` values, from `channel` on."""
    own_steps, steps = _lane_steps(width, 1), _lane_steps(GROUP, width)

    @device
    def hadamard(values: Floats, channel: int) -> Floats:
        result = tile(width, f32(0))
        result[()] = values
        for step in unroll(own_steps):
            for j in unroll(width):
                if not j >> step & 1:
                    a, b = result[j], result[j | 1 << step]
                    result[j], result[j | 1 << step] = a + b, a - b
        for step in unroll(steps):
            sign = f32(-1) if channel & width << step else f32(1)
            for j in unroll(width):
                result[j] = ptx.fma(result[j], sign, ptx.shuffle_xor(result[j], 1 << step))
        return result[()]

    return hadamard


def _fitter(width: int) -> Any:
    """A group's step and zero, as stored: its range in equal steps, and then the least-squares line through those."""
    steps = _lane_steps(GROUP, width)

    @device
    def total(own: float) -> float:
        for step in unroll(steps):
            own += ptx.shuffle_xor(own, 1 << step)
        return own

    @device
    def extremes(values: Floats) -> Floats:
        low = high = values[0]
        for j in unroll(1, width):
            low, high = ptx.fmin(low, values[j]), ptx.fmax(high, values[j])
        for step in unroll(steps):
            low = ptx.fmin(low, ptx.shuffle_xor(low, 1 << step))
            high = ptx.fmax(high, ptx.shuffle_xor(high, 1 << step))
        return low, high

    @device
    def fit(values: Floats) -> int:
        # Rotation spreads a NaN or an infinity over its whole group, so `unit` is not finite and the step is NaN.
        low, high = extremes(values)
        unit = ptx.divide(high - low, f32(_TOP_CODE))
        sum_t = sum_q = sum_qt = sum_qq = f32(0)
        for j in unroll(width):
            t = ptx.divide(values[j] - low, unit) if unit != f32(0) else f32(0)
            q = t + _WHOLE - _WHOLE
            sum_t, sum_q, sum_qt, sum_qq = sum_t + t, sum_q + q, ptx.fma(q, t, sum_qt), ptx.fma(q, q, sum_qq)
        sum_t, sum_q, sum_qt, sum_qq = total(sum_t), total(sum_q), total(sum_qt), total(sum_qq)
        spread = f32(GROUP) * sum_qq - sum_q * sum_q
        slope = ptx.divide(f32(GROUP) * sum_qt - sum_q * sum_t, spread) if spread != f32(0) else f32(0)
        step = ptx.unpack_bf16(ptx.pack_bf16(slope * unit, f32(0)))[0]
        return ptx.pack_bf16(step, low + unit * (sum_t * f32(1 / GROUP)) - step * (sum_q * f32(1 / GROUP)))

    return fit


def _code_storer(width: int) -> Any:
    """Stores a lane's codes, given as the bytes of an int64, together with those of its group's other lanes."""
    steps, other_chunk = _lane_steps(CHUNK, width), CHUNK // width

    @device
    def store_codes(job: Conversion, codes: int, is_stored: bool, slot: int, head: int, channel: int) -> None:
        target, placed = job.move.target, codes << _bit_in_chunk(channel)
        chunk = u32(placed), u32(placed >> 32)
        for step in unroll(steps):
            low, high = _from_lane(1 << step, chunk)
            chunk = u32(chunk[0] | low), u32(chunk[1] | high)
        group = chunk + _from_lane(other_chunk, chunk)
        if is_stored and channel & CHUNK - 1 == 0:
            address = slot_address(target.rows, target.block_size, slot, head) + _chunk_offset(target.rows, channel)
            if job.move.piece_bytes < VECTOR_BYTES:
                ptx.store64(address, chunk)
            elif not channel & CHUNK:
                ptx.store128(address, group)

    return store_codes


def _writer(pack: Pack) -> Any:
    width, decode = pack.channels, pack.decode
    hadamard, fit, store_codes = _hadamard(width), _fitter(width), _code_storer(width)

    @device
    def finish(job: Conversion, fetched: Words, scale: float, turn: int, slot: int, head: int, channel: int) -> float:
        values, given = tile(width, f32(0)), decode(job.move.source.rows.format, fetched)
        if channel < job.channels:
            values[()] = given
        is_stored = slot >= 0 and channel & -GROUP < job.channels
        step, zero, offset = scale, f32(0), i32(_STATIC_ZERO_CODE)
        if job.scales.format == INT4_GROUPS:
            for j in unroll(width):
                values[j] = ptx.multiply(values[j], _sign(channel + j) * _NORMALISER)
            values[()] = hadamard(values[()], channel)
            parameters = fit(values[()])
            if is_stored and channel & GROUP - 1 == 0:
                ptx.store32(_group_address(job, job.move.target.block_size, slot, head, channel), parameters)
            (step, zero), offset = ptx.unpack_bf16(parameters), i32(0)
        codes = i64(0)
        for j in unroll(width):
            codes |= i64(_code(ptx.divide(values[j] - zero, step), offset)) << 8 * j
        store_codes(job, codes, is_stored, slot, head, channel)
        return scale

    return row_walker(width, pack.words, pack_fetcher(pack), finish)


@device
def _fetch_chunk(job: Conversion, slot: int, head: int, channel: int) -> Words:
    """The two words of the chunk that has this channel, and its group's step and zero, if it has its own."""
    source, first = job.move.source, min(channel, i32(job.channels - 1)) & -GROUP
    row, parameters = slot_address(source.rows, source.block_size, slot, head), u32(0)
    if job.scales.format == INT4_GROUPS:
        parameters = ptx.load32(_group_address(job, source.block_size, slot, head, first))
    if job.move.piece_bytes < VECTOR_BYTES:
        low, high = ptx.load64(row + _chunk_offset(source.rows, first + (channel & CHUNK)))
    else:
        group = ptx.load128(row + _chunk_offset(source.rows, first))
        low, high = group[2:] if channel & CHUNK else group[:2]
    return low, high, parameters


def _reader(pack: Pack) -> Any:
    width, hadamard, store = pack.channels, _hadamard(pack.channels), pack_storer(pack)

    @device
    def finish(job: Conversion, fetched: Words, scale: float, turn: int, slot: int, head: int, channel: int) -> float:
        codes = (i64(fetched[1]) << 32 | i64(fetched[0])) >> _bit_in_chunk(channel)
        values = tile(width, f32(0))
        for j in unroll(width):
            values[j] = f32(i32(codes >> 8 * j & _TOP_CODE))
        if job.scales.format == INT4_GROUPS:
            step, zero = ptx.unpack_bf16(fetched[2])
            for j in unroll(width):
                values[j] = ptx.multiply(ptx.fma(values[j], step, zero), _NORMALISER)
            values[()] = hadamard(values[()], channel)
            for j in unroll(width):
                values[j] = ptx.fma(values[j], _sign(channel + j), f32(0))  # Adding 0 leaves no negative zeros.
        else:
            for j in unroll(width):
                values[j] = (values[j] - f32(_STATIC_ZERO_CODE)) * scale
        store(job, values[()], slot, head, channel)
        return scale

    return row_walker(width, 3, _fetch_chunk, finish)


@functools.cache
def int4_converter(pack: Pack) -> Kernel:
    """Either plane may have any other format. Calls without int4 have a smaller kernel, which compiles sooner."""
    write, read, convert_other = _writer(pack), _reader(pack), plane_converter(pack)

    @device
    def convert(job: Conversion) -> None:
        if job.move.target.rows.format == INT4:
            write(job)
        elif job.move.source.rows.format == INT4:
            read(job)
        else:
            convert_other(job)

    return conversion_kernel(f"convert_int4_{pack.name}", convert, min_blocks=4)
