"""Dot-product instructions: each multiplies the narrow numbers in a 32-bit lane of two vectors, and adds them all up.

Narrow numbers and integer sums travel in tiles of float32, as bits. Where the processor lacks an instruction it is
spelt out, which lets the tests run the kernels of any instruction set.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import I32
from numkv.cpu.compiler.target import INSTRUCTIONS, LANES
from numkv.cpu.simd.lanewise import lanewise
from numkv.cpu.simd.tiles import VECTOR, call_llvm, constant, joined, opaque, shuffle, split

ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
INT32S = ir.VectorType(I32, LANES)


class Dot(NamedTuple):
    """`add(builder, total, first, second)` works on vectors of float32, whose lanes hold numbers of `bits`."""

    bits: int
    add: Callable[[Any, Any, Any, Any], Any]

    @property
    def depth(self) -> int:
        """The products in a lane."""
        return 32 // self.bits

    @property
    def integers(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.depth * LANES)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _add_integers(bits: int, builder: Any, total: Any, *factors: Any) -> Any:
    depth, total = 32 // bits, builder.bitcast(total, INT32S)
    narrow = [builder.bitcast(each, ir.VectorType(ir.IntType(bits), depth * LANES)) for each in factors]
    if (bits, LANES) == (8, 4) and "sdot" in INSTRUCTIONS:
        return builder.bitcast(_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT32S, total, *narrow), VECTOR)
    if bits == 16 and LANES == 16 and "vpmaddwd 512" in INSTRUCTIONS:  # with VNNI, LLVM fuses it with the addition
        parts = [_call(builder, "llvm.x86.avx512.pmaddw.d.512", INT32S, *narrow)]
    elif bits == 16 and "vpmaddwd 256" in INSTRUCTIONS:
        halves = zip(*(split(builder, each, 16) for each in narrow), strict=True)
        parts = [
            joined(builder, [_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), *each) for each in halves])
        ]
    else:
        products = builder.mul(*(builder.sext(each, ir.VectorType(I32, depth * LANES)) for each in narrow))
        parts = [shuffle(builder, products, products, range(at, depth * LANES, depth)) for at in range(depth)]
    return builder.bitcast(opaque(builder, builder.add(total, functools.reduce(builder.add, parts))), VECTOR)


def _add_nibbles(builder: Any, total: Any, *factors: Any) -> Any:
    """Bytes, of which the first vector's are not negative: x86's instruction takes those for unsigned."""
    if LANES != 16 or "vpdpbusd" not in INSTRUCTIONS:
        return _add_integers(8, builder, total, *factors)
    lanes = (builder.bitcast(each, INT32S) for each in (total, *factors))
    return builder.bitcast(_call(builder, "llvm.x86.avx512.vpdpbusd.512", INT32S, *lanes), VECTOR)


def _add_bfloat16(builder: Any, total: Any, *factors: Any) -> Any:
    pairs = [builder.bitcast(each, INT32S) for each in factors]
    if LANES == 16 and "vdpbf16ps" in INSTRUCTIONS:
        return opaque(builder, _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, *pairs), 512)
    for half, operand in (builder.and_, -(2**16)), (builder.shl, 16):
        floats = [builder.bitcast(half(each, constant(each, operand)), VECTOR) for each in pairs]
        total = call_llvm(builder, "fmuladd", *floats, total)
    return total


INT16_DOT = Dot(16, functools.partial(_add_integers, 16))
INT8_DOT = Dot(8, functools.partial(_add_integers, 8))
NIBBLE_DOT = Dot(8, _add_nibbles)
BFLOAT16_DOT = Dot(16, _add_bfloat16)  # the instruction takes subnormal numbers for 0

from_sums = lanewise(1, lambda builder, sums: builder.sitofp(builder.bitcast(sums, INT32S), VECTOR))
add_sums = lanewise(
    2, lambda builder, *sums: builder.bitcast(builder.add(*(builder.bitcast(each, INT32S) for each in sums)), VECTOR)
)
