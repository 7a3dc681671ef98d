"""One value between a float32 register and memory of any format and alignment, chosen at run time."""

from typing import Any

from numkv.core.formats import Format
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import loop
from numkv.cuda.compiler.scalars import i32, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codecs import CODECS, WRITABLE, Words
from numkv.cuda.formats.codes import FLOAT64, UNALIGNED, item_bytes, switch

_item_bytes = device(item_bytes)


def _decoder(stored: Format) -> Any:
    unpack = CODECS[stored].unpack
    return device(lambda word: unpack(word)[0])


def _encoder(stored: Format) -> Any:
    pack, count = CODECS[stored].pack, 32 // stored.bits
    return device(lambda value: pack(*tile(count, value)[()]))


_decode = switch({stored: _decoder(stored) for stored in CODECS})
_encode = switch({stored: _encoder(stored) for stored in WRITABLE})


@device
def load_bits(code: int, address: int) -> Words:
    """An item's low and high word."""
    size = i32(_item_bytes(code))
    if code & UNALIGNED:
        low = high = u32(0)
        for byte in loop(size):
            low, high = u32(low << 8 | ptx.load8(address + size - 1 - byte)), u32(high << 8 | low >> 24)
        return low, high
    if size == 2:
        return ptx.load16(address), u32(0)
    if size == 4:
        return ptx.load32(address), u32(0)
    if size == 1:
        return ptx.load8(address), u32(0)
    return ptx.load64(address)


@device
def decode_value(code: int, low: int, high: int) -> float:
    aligned = i32(code & ~UNALIGNED)
    return ptx.narrow_f64(low, high) if aligned == FLOAT64 else _decode(aligned, (low,))


@device
def load_value(code: int, address: int) -> float:
    low, high = load_bits(code, address)
    return decode_value(code, low, high)


@device
def store_value(code: int, address: int, value: float) -> None:
    """To one of the `WRITABLE` formats."""
    bits, size = _encode(i32(code & ~UNALIGNED), (value,)), i32(_item_bytes(code))
    if code & UNALIGNED or size == 1:
        for byte in loop(size):
            ptx.store8(address + byte, bits >> 8 * byte)
    elif size == 2:
        ptx.store16(address, bits)
    else:
        ptx.store32(address, bits)
