"""Single codes of int8 and int4, and the steps and zeros of keys that are scaled by channel."""

from numkv.core.formats import TILE
from numkv.core.operands import CHUNK, Plane
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import f32, i32
from numkv.cuda.formats.codes import GROUPED
from numkv.cuda.formats.rows import Rows, channel_offset, describe_as

NAN = f32("nan")


def describe_plane(plane: Plane) -> Rows:
    """Rows in which `channel_offset` finds a channel, whatever the items. In int4 it finds the channel's chunk."""
    rows, stored = describe_as(plane.rows, plane.format), plane.format
    if stored.grouped:
        return rows._replace(chunk_stride=rows.channel_stride, channel_stride=0)
    if stored.by_channel:  # Items are adjacent, since this back end does not interleave them.
        return rows._replace(chunk_stride=CHUNK * stored.bits // 8, channel_stride=stored.bits // 8)
    return rows


@device
def byte_offset(rows: Rows, channel: int) -> int:
    return channel_offset(rows, channel) + (channel & 7 if rows.format == GROUPED else 0)


@device
def load_code(rows: Rows, address: int, channel: int) -> float:
    """From the byte that holds the channel."""
    byte = i32(ptx.load8_nc(address))
    return f32(i32(byte >> (channel >> 1 & 4) & 15 if rows.format == GROUPED else (byte ^ 128) - 128))


@device
def steps_row(token: int) -> int:
    """The row with the steps of a token's tile. The next has its zeros."""
    return i32(2 * ptx.divmod32(token, TILE)[0])


@device
def load_half(address: int) -> float:
    return ptx.unpack_f16(ptx.load16(address))[0]


@device
def is_spoilt(steps: int, token: int) -> bool:
    """Whether a token of the tile was not finite."""
    return ptx.load16(steps + 2 * (token & TILE - 1)) >= 0x8000
