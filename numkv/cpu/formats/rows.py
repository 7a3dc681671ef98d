"""Rows of channels between an array, in any format and strides, and float32 scratch."""

import numpy as np

from numkv.core.formats import ARRAY_FORMATS
from numkv.core.operands import CHUNK
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import Float32, Floats, Rows
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.codecs import (
    Codec,
    PerCodec,
    load_channel,
    load_chunk,
    prefetch_chunks,
    store_channel,
    store_chunk,
)
from numkv.cpu.simd.lanewise import fma
from numkv.cpu.simd.tiles import CHUNK_VECTORS, load, reordering, store, zeros

_EVENS_THEN_ODDS = [*range(0, CHUNK, 2), *range(1, CHUNK, 2)]
_evens_first = reordering(_EVENS_THEN_ODDS)
_in_order = reordering([_EVENS_THEN_ODDS.index(channel) for channel in range(CHUNK)])


def padded(dim: int) -> int:
    """The floats that a row takes in scratch: whole chunks."""
    return (dim + CHUNK - 1) & -CHUNK


row_floats = inlined(padded)


@inlined
def row_address(rows: Rows, block: int, token: int, head: int) -> int:
    return rows.address + block * rows.block_stride + token * rows.token_stride + head * rows.head_stride


@inlined
def channel_offset(rows: Rows, channel: int) -> int:
    return channel // CHUNK * rows.chunk_stride + channel % CHUNK * rows.channel_stride


@inlined
def _has_dense_chunks(rows: Rows) -> bool:
    return rows.channel_stride == rows.itemsize or rows.chunk_bytes == rows.itemsize


@inlined
def fill(floats: Floats, count: int, value: Float32) -> None:
    """Like the next two, it goes on to the end of the last vector."""
    for at in range(0, count, LANES):
        store(floats + at, zeros(1, 1) + value)


@inlined
def multiply(floats: Floats, count: int, factor: Float32) -> None:
    for at in range(0, count, LANES):
        store(floats + at, load(floats + at) * factor)


@inlined
def add_scaled(sums: Floats, floats: Floats, count: int, factor: Float32) -> None:
    for at in range(0, count, LANES):
        store(sums + at, fma(load(floats + at), factor, load(sums + at)))


@inlined
def put_evens_first(floats: Floats, count: int) -> None:
    for at in range(0, count, CHUNK):
        _evens_first(floats + at)


@inlined
def put_in_order(floats: Floats, count: int) -> None:
    for at in range(0, count, CHUNK):
        _in_order(floats + at)


@PerCodec
def widen(
    codec: Codec, rows: Rows, address: int, stride: int, count: int, dim: int, floats: Floats, pitch: int, ahead: int
) -> None:
    """Decode `dim` channels of `count` rows, `stride` bytes apart, to rows padded with zeros, `pitch` floats apart.

    It prefetches what lies `ahead` bytes after each load.
    """
    whole = dim & -CHUNK if _has_dense_chunks(rows) else 0
    chunk_stride = rows.chunk_stride
    for _ in range(count):
        source = address
        for channel in range(0, whole, CHUNK):
            prefetch_chunks(codec, source + ahead, 1, 1)
            store(floats + channel, load_chunk(codec, source))
            source += chunk_stride
        if whole < dim:
            store(floats + (row_floats(dim) - CHUNK), zeros(1, CHUNK_VECTORS))
            for channel in range(whole, dim):
                floats[channel] = load_channel(codec, address + channel_offset(rows, channel))
        address += stride
        floats = floats + pitch


@PerCodec
def narrow(codec: Codec, rows: Rows, address: int, stride: int, count: int, floats: Floats, pitch: int) -> None:
    """Encode `count` whole rows: the reverse of `widen`."""
    dim, chunk_stride = rows.dim, rows.chunk_stride
    whole = dim & -CHUNK if _has_dense_chunks(rows) else 0
    for _ in range(count):
        target = address
        for channel in range(0, whole, CHUNK):
            store_chunk(codec, target, floats + channel)
            target += chunk_stride
        for channel in range(whole, dim):
            store_channel(codec, address + channel_offset(rows, channel), floats[channel])
        address += stride
        floats = floats + pitch


def widener(array: np.ndarray | None) -> int:
    """The address of `widen` for a caller's array, or 0 for none."""
    return 0 if array is None else widen[ARRAY_FORMATS[array.dtype]]
