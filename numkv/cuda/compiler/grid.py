"""One-dimensional grids of threads, and how a thread takes its 64-bit index apart without a division."""

import functools
from typing import NamedTuple

import numpy as np

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import Int32, Int64, i32, i64, u32

THREADS = 128


class Divisor(NamedTuple):
    value: Int64
    reciprocal: Int64
    shift: Int32


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    """A rounded-up reciprocal of 64 bits gives the exact quotient of any 63-bit number (Granlund and Montgomery)."""
    shift = (value - 1).bit_length()
    reciprocal = -(-(1 << 63 + shift) // value)
    signed = reciprocal - 2**64  # Its top bit is always set, and parameters are signed.
    return Divisor(value=value, reciprocal=signed, shift=shift)


def blocks_for(threads: int) -> int:
    return -(-threads // THREADS)


@device
def split(number: int, by: Divisor) -> tuple[int, int]:
    """`divmod`, for a number that is not negative."""
    quotient = i64(np.uint64(ptx.multiply_high(number << 1, by.reciprocal)) >> u32(by.shift))
    return quotient, number - quotient * by.value


@device
def split32(number: int, by: Divisor) -> tuple[int, int]:
    """The same for an int32, and a divisor of up to 2**30. The reciprocal's high half, rounded up, is enough."""
    reciprocal = u32(by.reciprocal + 0xFFFFFFFF >> 32)
    quotient = i32(np.uint64(u32(number)) * np.uint64(reciprocal) >> u32(31 + by.shift))
    return quotient, i32(number - quotient * by.value)


@device
def grid_thread() -> int:
    return i64(ptx.block_x()) * THREADS + ptx.thread_index()
