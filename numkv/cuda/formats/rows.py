"""How a kernel finds the channels of an array, whatever its layout."""

from typing import NamedTuple

from numkv.core.formats import ARRAY_FORMATS, Format, format_of
from numkv.core.operands import CHUNK, Array
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import Address, Int32, Int64, i64
from numkv.cuda.formats.codecs import WRITABLE
from numkv.cuda.formats.codes import UNALIGNED, code_of, item_bytes
from numkv.cuda.runtime.array import VECTOR_BYTES

_CHUNK_BITS = CHUNK.bit_length() - 1
_VECTOR_CODES = set(map(code_of, WRITABLE))


class Rows(NamedTuple):
    """A strided array, as `numkv.core.operands` describes, with its format as a code of `numkv.cuda.formats.codes`.

    Strides are in bytes, and 0 along an axis of size 1, which therefore broadcasts.
    """

    address: Address = 0
    block_stride: Int64 = 0
    token_stride: Int64 = 0
    head_stride: Int64 = 0
    chunk_stride: Int64 = 0
    channel_stride: Int64 = 0
    format: Int32 = 0


NO_ROWS = Rows()


def describe(array: Array | None) -> Rows:
    """An array whose dtype tells its format, which a cache's need not. None has address 0."""
    return NO_ROWS if array is None else describe_as(array, format_of("array", array.dtype, ARRAY_FORMATS))


def describe_as(array: Array | None, stored: Format | None) -> Rows:
    """Rows of three, four or five axes. Without a format they are only bits."""
    if array is None:
        return NO_ROWS
    strides = [0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True)]
    if len(strides) == 3:
        strides.insert(0, 0)
    if len(strides) == 4:
        strides.insert(3, CHUNK * strides[3])
    block, token, head, chunk, channel = strides
    misaligned = (array.address | block | token | head | chunk | channel) % array.itemsize
    code = (code_of(stored) if stored else 0) | (UNALIGNED if misaligned else 0)
    return Rows(
        address=array.address,
        block_stride=block,
        token_stride=token,
        head_stride=head,
        chunk_stride=chunk,
        channel_stride=channel,
        format=code,
    )


def channels_of(array: Array) -> int:
    return int(array.shape[3] * CHUNK if array.ndim == 5 else array.shape[-1])


def widest_access(rows: Rows, itemsize: int, channels: int) -> int:
    """The most bytes, a power of two up to a vector's, that aligned accesses can move to cover `channels` of a row."""
    run = channels * itemsize if rows.channel_stride == itemsize else itemsize | rows.channel_stride
    chunk_stride = rows.chunk_stride if channels > CHUNK else 0
    bits = VECTOR_BYTES | run | rows.address | rows.block_stride | rows.token_stride | rows.head_stride | chunk_stride
    return bits & -bits


def allows_vectors(array: Array) -> bool:
    """Whether every row is a whole number of aligned 128-bit vectors of adjacent channels."""
    return widest_access(describe_as(array, None), array.itemsize, channels_of(array)) == VECTOR_BYTES


def in_vectors(channels: int, *arrays: Rows) -> bool:
    """Whether the first `channels` of these arrays come in eights, and in aligned vectors that a codec takes."""
    return channels % 8 == 0 and all(
        rows.format in _VECTOR_CODES and widest_access(rows, item_bytes(rows.format), channels) == VECTOR_BYTES
        for rows in arrays
    )


@device
def row_address(rows: Rows, block: int, token: int, head: int) -> int:
    return rows.address + i64(block) * rows.block_stride + i64(token) * rows.token_stride + i64(head) * rows.head_stride


@device
def channel_offset(rows: Rows, channel: int) -> int:
    return i64(channel >> _CHUNK_BITS) * rows.chunk_stride + i64(channel & CHUNK - 1) * rows.channel_stride
