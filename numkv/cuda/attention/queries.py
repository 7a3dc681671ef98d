"""Queries of any dtype and size, made fit for 16-bit operands."""

from numkv.cuda.attention.job import Job, Piece, gather, or_zeros, query_address
from numkv.cuda.attention.softmax import ZERO
from numkv.cuda.attention.terms import unit_and_inverse
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.lanes import max_of_lanes
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import i32
from numkv.cuda.compiler.tiles import Tile
from numkv.cuda.formats.rotation import RUN, rotate

ROW_LANES = 16


@device
def query_channel(i: int) -> int:
    """The channel of this lane's value i. The lanes of a row take runs of channels in turn."""
    return i32((i & -RUN) * ROW_LANES + (ptx.lane_index() & ROW_LANES - 1) * RUN + (i & RUN - 1))


@device
def load_query(job: Job, piece: Piece, row: int, values: Tile, addresses: Tile) -> float:
    """Half a warp shares a row. Gives the unit that the row was divided by."""
    query, count = query_address(job, piece, row), len(values[()])
    for i in unroll(count):
        channel = query_channel(i)
        wanted = (query != 0) & (channel < job.keys.dim)
        addresses[i] = or_zeros(job, query + channel * job.query.channel_stride, wanted)
    gather(job.query.format, (addresses, values))
    if job.keys.rotated:
        rotate(values)
    largest = ZERO
    for i in unroll(count):
        largest = ptx.fmax(largest, ptx.fabs(values[i]))
    unit, inverse = unit_and_inverse(max_of_lanes(largest, 4))
    for i in unroll(count):
        values[i] *= inverse
    return unit
