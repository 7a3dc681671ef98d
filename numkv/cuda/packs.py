"""A thread's pack of adjacent channels, between float32 registers and memory of any format, chosen at run time.

Fetching is apart from decoding so that a thread can have several loads in flight before it waits for the first.
"""

from dataclasses import dataclass
from typing import Any

from numkv import formats
from numkv.cuda import codecs, ptx
from numkv.cuda.codecs import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT8, Floats, Words
from numkv.cuda.jit import device, i64, u32, unroll
from numkv.cuda.rows import VECTOR_BYTES, Rows, widest_access

# Added to the code of float64 that is bound for 16 bits, which would otherwise be rounded twice.
ROUND_TO_ODD = 1 << 8

_FLOAT16, _BFLOAT16 = codecs.CODECS[formats.FLOAT16], codecs.CODECS[formats.BFLOAT16]
_decode_float16, _encode_float16 = _FLOAT16.decode, _FLOAT16.encode
_decode_bfloat16, _encode_bfloat16 = _BFLOAT16.decode, _BFLOAT16.encode
_VECTOR_CODES = INT8, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, BFLOAT16, FLOAT32


@dataclass(frozen=True)
class Pack:
    """`fetch(code, address)` gives `words` words, of which `decode(code, words)` makes `channels` floats.

    `store(code, address, floats)` skips address 0. Every lane of a warp must call each of them.
    """

    name: str
    channels: int
    words: int
    fetch: Any
    decode: Any
    store: Any


@device
def _decode_single(code: int, words: Words) -> Floats:
    low, high = words
    if code & ROUND_TO_ODD:
        below = ptx.narrow_f64_down(low, high)
        return (below if ptx.float_to_bits(below) & 1 else ptx.narrow_f64_up(low, high),)
    return (codecs.decode_value(code, low, high),)


@device
def _store_single(code: int, address: int, values: Floats) -> None:
    if address and codecs.is_format(code, codecs.FLOAT64):  # Only rotating in place stores it, so bytes will do.
        low, high = ptx.widen_f64_low(values[0]), ptx.widen_f64_high(values[0])
        for byte in unroll(4):
            ptx.store8(address + byte, low >> 8 * byte)
            ptx.store8(address + 4 + byte, high >> 8 * byte)
    elif address:
        codecs.store_value(code, address, values[0])


# Eight channels are one vector of 16-bit values. They are half a vector of bytes and two of float32, so there
# neighbouring lanes trade words, and each access is still 128 bits wide and covers whole sectors.


@device
def _is_odd_lane() -> bool:
    return ptx.thread_index() & 1 == 1


@device
def _neighbours(word: int) -> int:
    return u32(ptx.shuffle_xor_i32(word, 1))


@device
def _halves_of_both_packs(address: int) -> tuple[int, int]:
    """This lane's half of the even lane's float32 pack and of the odd lane's: the first halves, for the even lane."""
    other = i64(_neighbours(address >> 32)) << 32 | i64(_neighbours(address))
    if _is_odd_lane():
        return other + VECTOR_BYTES, address + VECTOR_BYTES
    return address, other


@device
def _transposed(first: Words, second: Words) -> tuple[Words, Words]:
    """The even lane's second vector changes places with the odd lane's first."""
    a, b, c, d = first if _is_odd_lane() else second
    received = _neighbours(a), _neighbours(b), _neighbours(c), _neighbours(d)
    return (received, second) if _is_odd_lane() else (first, received)


@device
def _fetch_eight(code: int, address: int) -> Words:
    if code == FLOAT32:
        even, odd = _halves_of_both_packs(address)
        return ptx.load128(even) + ptx.load128(odd)
    return ptx.load128(address & -VECTOR_BYTES) + (u32(0), u32(0), u32(0), u32(0))  # noqa: RUF005


@device
def _decode_eight(code: int, words: Words) -> Floats:
    if code == FLOAT16:
        return _decode_float16(words[:4])
    if code == BFLOAT16:
        return _decode_bfloat16(words[:4])
    if code == FLOAT32:
        first, second = _transposed(words[:4], words[4:])
        return codecs.decode_float32(first) + codecs.decode_float32(second)
    low, high = words[2:4] if _is_odd_lane() else words[:2]
    if code == INT8:
        return ptx.unpack_int8(low) + ptx.unpack_int8(high)
    if code == FLOAT8_E4M3:
        return codecs.unpack_e4m3(low) + codecs.unpack_e4m3(high)
    return codecs.unpack_e5m2(low) + codecs.unpack_e5m2(high)


@device
def _store_eight(code: int, address: int, values: Floats) -> None:
    if code == FLOAT32:
        first, second = _transposed(codecs.encode_float32(values[:4]), codecs.encode_float32(values[4:]))
        even, odd = _halves_of_both_packs(address)
        if even > VECTOR_BYTES:
            ptx.store128(even, first)
        if odd > VECTOR_BYTES:
            ptx.store128(odd, second)
    elif codecs.item_bytes(code) == 1:
        if code == INT8:
            low, high = codecs.pack_int8s(values[:4]), codecs.pack_int8s(values[4:])
        else:
            low, high = codecs.pack_float8s(code, values[:4]), codecs.pack_float8s(code, values[4:])
        vector = low, high, _neighbours(low), _neighbours(high)
        if address and not _is_odd_lane():
            ptx.store128(address, vector)
    elif address:
        ptx.store128(address, _encode_float16(values) if code == FLOAT16 else _encode_bfloat16(values))


SINGLE = Pack("single", 1, 2, codecs.load_bits, _decode_single, _store_single)
VECTOR = Pack("vector", 8, 8, _fetch_eight, _decode_eight, _store_eight)  # Odd packs of bytes must be in odd lanes.
PACKS = SINGLE, VECTOR


def widest_pack(channels: int, *arrays: Rows) -> Pack:
    """The pack that serves the first `channels` of all these arrays."""
    if channels % VECTOR.channels:
        return SINGLE
    for rows in arrays:
        if (
            rows.format not in _VECTOR_CODES
            or widest_access(rows, codecs.ITEM_BYTES[rows.format], channels) < VECTOR_BYTES
        ):
            return SINGLE
    return VECTOR
