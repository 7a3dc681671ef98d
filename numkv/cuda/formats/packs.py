"""A thread's pack of adjacent channels, between float32 registers and memory of any format, chosen at run time.

Fetching is apart from decoding so that a thread can have several loads in flight before it waits for the first.
"""

import functools
from dataclasses import dataclass
from typing import Any

from numkv.core import formats
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import i64, u32
from numkv.cuda.formats.codecs import CODECS, Floats, Words
from numkv.cuda.formats.codes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UNALIGNED
from numkv.cuda.formats.items import decode_value, load_bits, store_value
from numkv.cuda.formats.rows import VECTOR_BYTES, Rows, in_vectors

# Added to the code of float64 that is bound for 16 bits, which would otherwise be rounded twice.
ROUND_TO_ODD = 1 << 16


@functools.cache
def vector_codec(stored: formats.Format) -> tuple[Any, Any]:
    """One helper makes a tuple of floats from the four words of a vector, and the other does the reverse."""
    unpack, pack, _ = CODECS[stored]
    a, b, c = (words * 32 // stored.bits for words in (1, 2, 3))

    @device
    def decode(words: Words) -> Floats:
        return unpack(words[0]) + unpack(words[1]) + unpack(words[2]) + unpack(words[3])

    @device
    def encode(values: Floats) -> Words:
        return pack(*values[:a]), pack(*values[a:b]), pack(*values[b:c]), pack(*values[c:])

    return decode, encode


_decode_float16, _encode_float16 = vector_codec(formats.FLOAT16)
_decode_bfloat16, _encode_bfloat16 = vector_codec(formats.BFLOAT16)
decode_float32, encode_float32 = vector_codec(formats.FLOAT32)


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
def decode_single(code: int, words: Words) -> Floats:
    low, high = words
    if code & ROUND_TO_ODD:
        below = ptx.narrow_f64_down(low, high)
        return (below if ptx.float_to_bits(below) & 1 else ptx.narrow_f64_up(low, high),)
    return (decode_value(code, low, high),)


@device
def _store_single(code: int, address: int, values: Floats) -> None:
    if address and code & ~UNALIGNED == FLOAT64:  # Only rotating in place stores it, so bytes will do.
        low, high = ptx.widen_f64_low(values[0]), ptx.widen_f64_high(values[0])
        for byte in unroll(4):
            ptx.store8(address + byte, low >> 8 * byte)
            ptx.store8(address + 4 + byte, high >> 8 * byte)
    elif address:
        store_value(code, address, values[0])


# Eight channels are one vector of 16-bit values. They are two of float32, so there neighbouring lanes trade words,
# and each access still covers whole sectors.


@device
def _is_odd_lane() -> bool:
    return ptx.thread_index() & 1 == 1


@device
def _neighbours(word: int) -> int:
    return u32(ptx.shuffle_xor_i32(word, 1))


@device
def halves_of_both_packs(address: int) -> tuple[int, int]:
    """This lane's half of the even lane's float32 pack and of the odd lane's: the first halves, for the even lane."""
    other = i64(_neighbours(address >> 32)) << 32 | i64(_neighbours(address))
    if _is_odd_lane():
        return other + VECTOR_BYTES, address + VECTOR_BYTES
    return address, other


@device
def transposed(first: Words, second: Words) -> tuple[Words, Words]:
    """The even lane's second vector changes places with the odd lane's first."""
    a, b, c, d = first if _is_odd_lane() else second
    received = _neighbours(a), _neighbours(b), _neighbours(c), _neighbours(d)
    return (received, second) if _is_odd_lane() else (first, received)


@device
def _fetch_eight(code: int, address: int) -> Words:
    if code == FLOAT32:
        even, odd = halves_of_both_packs(address)
        return ptx.load128(even) + ptx.load128(odd)
    return ptx.load128(address) + (u32(0), u32(0), u32(0), u32(0))  # noqa: RUF005


@device
def _decode_eight(code: int, words: Words) -> Floats:
    if code == FLOAT16:
        return _decode_float16(words[:4])
    if code == BFLOAT16:
        return _decode_bfloat16(words[:4])
    first, second = transposed(words[:4], words[4:])
    return decode_float32(first) + decode_float32(second)


@device
def _store_eight(code: int, address: int, values: Floats) -> None:
    if code == FLOAT32:
        first, second = transposed(encode_float32(values[:4]), encode_float32(values[4:]))
        even, odd = halves_of_both_packs(address)
        if even > VECTOR_BYTES:
            ptx.store128(even, first)
        if odd > VECTOR_BYTES:
            ptx.store128(odd, second)
    elif address:
        ptx.store128(address, _encode_float16(values) if code == FLOAT16 else _encode_bfloat16(values))


SINGLE = Pack("single", 1, 2, load_bits, decode_single, _store_single)
VECTOR = Pack("vector", 8, 8, _fetch_eight, _decode_eight, _store_eight)
PACKS = SINGLE, VECTOR


def widest_pack(channels: int, *arrays: Rows) -> Pack:
    """The pack that serves the first `channels` of all these arrays."""
    are_floats = all(rows.format in (FLOAT16, BFLOAT16, FLOAT32) for rows in arrays)
    return VECTOR if are_floats and in_vectors(channels, *arrays) else SINGLE
