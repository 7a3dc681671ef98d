"""Products of int16, sixteen in an instruction: on AVX2, twice float32's rate, and with no conversion before them."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from numkv.cpu.minifloats import I16
from numkv.cpu.structs import I32
from numkv.cpu.target import LANES, VECTOR_UNIT
from numkv.operands import CHUNK

HAS_WORDS = VECTOR_UNIT == "AVX2" and 2 * LANES == CHUNK
LARGEST_WORD = 2**15 - 1
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
WORDS, _PAIR_SUMS = ir.VectorType(I16, CHUNK), ir.VectorType(I32, CHUNK // 2)


def multiply_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Lane n is first[2n] * second[2n] + first[2n + 1] * second[2n + 1]."""
    kind = ir.FunctionType(_PAIR_SUMS, [WORDS, WORDS])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.wd"), [first, second])


def load_as(builder: Any, kind: Any, address: Any) -> Any:
    """From a pointer or an integer address, however it is aligned."""
    cast = builder.inttoptr if isinstance(address.type, ir.IntType) else builder.bitcast
    return builder.load(cast(address, kind.as_pointer()), align=1)
