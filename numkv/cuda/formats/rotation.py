"""The Hadamard rotation of groups, across a warp. A product of two rotated rows is that of the rows, and a sum of
rotated rows is the rotated sum, so attention turns only queries and results.
"""

from numkv.core.formats import GROUP, ROTATION_SIGNS
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import f32
from numkv.cuda.compiler.tiles import Tile

RUN = 4
_GROUP_BITS = GROUP.bit_length() - 1
_NORM = f32(GROUP**-0.5)


@device
def _signed(value: float, channel: int) -> float:
    return value * (-_NORM if ROTATION_SIGNS >> (channel & GROUP - 1) & 1 else _NORM)


@device
def _butterfly(value: float, lanes_apart: int) -> float:
    other = ptx.shuffle_xor(value, lanes_apart)
    return other - value if ptx.lane_index() & lanes_apart else other + value


@device
def rotate(values: Tile) -> None:
    """A lane has one value, or runs of `RUN`. Their channels follow those of the lane before."""
    count = len(values[()])
    run = min(count, RUN)
    for i in unroll(count):
        values[i] = _signed(values[i], ptx.lane_index() * run + i % run)
    for bit in unroll(_GROUP_BITS):
        apart = 1 << bit
        for i in unroll(count):
            if apart >= run:
                values[i] = _butterfly(values[i], apart // run)
            elif i & apart:
                values[i ^ apart], values[i] = values[i ^ apart] + values[i], values[i ^ apart] - values[i]


@device
def rotate_back(value: float) -> float:
    """A warp has a group, a channel to a lane."""
    for bit in unroll(_GROUP_BITS):
        value = _butterfly(value, 1 << bit)
    return _signed(value, ptx.lane_index())
