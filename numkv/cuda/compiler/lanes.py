"""Reductions over the lanes of a warp. Every lane must call them, and gets the result."""

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll


@device
def max_of_lanes(value: float, bits: int) -> float:
    """Over each run of `2**bits` lanes."""
    for bit in unroll(bits):
        value = ptx.fmax(value, ptx.shuffle_xor(value, 1 << bit))
    return value


@device
def sum_of_lanes(value: float, bits: int) -> float:
    for bit in unroll(bits):
        value += ptx.shuffle_xor(value, 1 << bit)
    return value
