"""Dividing many values by one divisor, to the bits of IEEE division, in three instructions each instead of ten."""

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import f32, i32
from numkv.cuda.compiler.tiles import Tile

_LEAST, _GREATEST = f32(2.0**-50), f32(2.0**50)


@device
def largest_magnitude(earlier: float, values: Tile) -> float:
    """Compared as bits, whose order is that of the magnitudes with NaN on top: `fmax` would drop a NaN."""
    largest = i32(ptx.float_to_bits(earlier))
    for i in unroll(len(values[()])):
        largest = max(largest, i32(ptx.float_to_bits(values[i]) & 0x7FFFFFFF))
    return ptx.bits_to_float(largest)


@device
def divide_each(values: Tile, divisor: float, largest: float) -> None:
    """`largest` is about the values' largest magnitude. Only a quotient under 2**-25 may be off in its last bit.

    Where nothing overflows or underflows, `div.rn` itself corrects a product with the refined reciprocal once. Here
    the reciprocal is shared. The remainder is taken negated, which keeps the sign of a zero.
    """
    if (divisor >= _LEAST) & (divisor <= _GREATEST) & (largest <= _GREATEST):
        inverse = ptx.reciprocal(divisor)
        inverse = ptx.fma(ptx.fma(inverse, -divisor, f32(1)), inverse, inverse)
        for i in unroll(len(values[()])):
            estimate = ptx.multiply(values[i], inverse)
            values[i] = ptx.fma(ptx.fma(estimate, divisor, -values[i]), -inverse, estimate)
    else:
        for i in unroll(len(values[()])):
            values[i] = ptx.divide(values[i], divisor)
