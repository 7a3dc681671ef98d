"""Floats narrower than float32, converted by bit operations. Each function takes an IR builder and any vector."""

from typing import Any

from llvmlite import ir

from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import I8, I32
from numkv.cpu.compiler.target import CONVERTS_HALF, LANES
from numkv.cpu.simd.tiles import F32, call_llvm, constant, retyped, shuffle, smaller

I16 = ir.IntType(16)
E4M3_GAIN = 256.0  # `decode_e4m3` keeps float16's exponent bias, so its results are this much too small


def bits_of(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, retyped(floats, I32))


def floats_of(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, retyped(bits, F32))


def is_nan(builder: Any, floats: Any) -> Any:
    return builder.fcmp_unordered("uno", floats, floats)


def _shift_to_nearest_even(builder: Any, bits: Any, shift: int) -> Any:
    odd = builder.and_(builder.lshr(bits, constant(bits, shift)), constant(bits, 1))
    rounded = builder.add(builder.add(bits, odd), constant(bits, 2 ** (shift - 1) - 1))
    return builder.lshr(rounded, constant(bits, shift))


def _encode(builder: Any, floats: Any, element: Any, mantissa_bits: int, ceiling: float, nan: int) -> Any:
    """Round to nearest even, after limiting the magnitude to `ceiling`."""
    bias, bits = 2 ** (element.width - mantissa_bits - 2) - 1, bits_of(builder, floats)
    magnitude = smaller(builder, call_llvm(builder, "fabs", floats), constant(floats, ceiling))
    rebiased = builder.sub(bits_of(builder, magnitude), constant(bits, (127 - bias) << 23))
    normal = _shift_to_nearest_even(builder, rebiased, 23 - mantissa_bits)
    shifter = constant(floats, 2.0 ** (24 - bias - mantissa_bits))  # its last bit is worth the smallest subnormal
    subnormal = builder.sub(bits_of(builder, builder.fadd(magnitude, shifter)), bits_of(builder, shifter))
    tiny = builder.fcmp_ordered("<", magnitude, constant(floats, 2.0 ** (1 - bias)))
    unsigned = builder.select(is_nan(builder, floats), constant(bits, nan), builder.select(tiny, subnormal, normal))
    sign = builder.shl(builder.lshr(bits, constant(bits, 31)), constant(bits, element.width - 1))
    return builder.trunc(builder.or_(unsigned, sign), retyped(bits, element))


def decode_bfloat16(builder: Any, stored: Any) -> Any:
    bits = builder.zext(stored, retyped(stored, I32))
    return floats_of(builder, builder.shl(bits, constant(bits, 16)))


def decode_bfloat16_pairs(builder: Any, pairs: Any) -> tuple[Any, Any]:
    """The low and the high halves of 32-bit integers."""
    low, high = builder.shl(pairs, constant(pairs, 16)), builder.and_(pairs, constant(pairs, -(2**16)))
    return floats_of(builder, low), floats_of(builder, high)


def decode_bfloat16_evens_first(builder: Any, stored: Any) -> Any:
    """One instruction for each vector, where keeping the order takes two."""
    evens, odds = decode_bfloat16_pairs(builder, builder.bitcast(stored, ir.VectorType(I32, stored.type.count // 2)))
    return shuffle(builder, evens, odds, range(stored.type.count))


def encode_bfloat16(builder: Any, floats: Any) -> Any:
    bits = bits_of(builder, floats)
    quiet_nan = builder.or_(builder.lshr(bits, constant(bits, 16)), constant(bits, 0x40))
    rounded = builder.select(is_nan(builder, floats), quiet_nan, _shift_to_nearest_even(builder, bits, 16))
    return builder.trunc(rounded, retyped(bits, I16))


def decode_float16(builder: Any, stored: Any) -> Any:
    if CONVERTS_HALF:
        return builder.fpext(builder.bitcast(stored, retyped(stored, ir.HalfType())), retyped(stored, F32))
    bits, rebias = builder.zext(stored, retyped(stored, I32)), (127 - 15) << 23
    magnitude = builder.and_(bits, constant(bits, 0x7FFF))
    special = builder.icmp_signed(">=", magnitude, constant(bits, 0x7C00))
    exponent = builder.select(special, constant(bits, 2 * rebias), constant(bits, rebias))
    normal = builder.add(builder.shl(magnitude, constant(bits, 13)), exponent)
    steps = builder.sitofp(magnitude, retyped(bits, F32))
    subnormal = bits_of(builder, builder.fmul(steps, constant(steps, 2.0**-24)))
    unsigned = builder.select(builder.icmp_signed("<", magnitude, constant(bits, 0x400)), subnormal, normal)
    return floats_of(builder, builder.or_(unsigned, builder.shl(builder.xor(bits, magnitude), constant(bits, 16))))


def encode_float16(builder: Any, floats: Any) -> Any:
    if CONVERTS_HALF:
        return builder.bitcast(builder.fptrunc(floats, retyped(floats, ir.HalfType())), retyped(floats, I16))
    return _encode(builder, floats, I16, 10, ceiling=2.0**16, nan=0x7E00)  # the ceiling encodes as infinity


def _decode_made_float16(builder: Any, halves: Any) -> Any:
    """On AVX2 it is quicker to store a whole register and convert each half from memory than to split it."""
    if LANES == 8 and halves.type.count == 16 and CONVERTS_HALF:
        slot = cgutils.alloca_once_value(builder, halves)
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], side_effect=True)
        halves = builder.load(slot)
    return decode_float16(builder, halves)


def decode_e5m2(builder: Any, stored: Any) -> Any:
    halves = builder.zext(stored, retyped(stored, I16))
    return _decode_made_float16(builder, builder.shl(halves, constant(halves, 8)))


def encode_e5m2(builder: Any, floats: Any) -> Any:
    return _encode(builder, floats, I8, 2, ceiling=57344.0, nan=0x7E)


def decode_e4m3(builder: Any, stored: Any) -> Any:
    extended = builder.sext(stored, retyped(stored, I16))
    halves = builder.shl(extended, constant(extended, 7))
    # The exponent's top bit now copies the sign. It must be 0, or 1 for NaN: the only code that carries into it.
    top = builder.and_(builder.add(halves, constant(halves, 0x80)), constant(halves, 0x4000))
    return _decode_made_float16(builder, builder.xor(halves, top))


def decode_finite_e4m3(builder: Any, stored: Any) -> Any:
    extended = builder.sext(stored, retyped(stored, I16))
    return _decode_made_float16(
        builder, builder.and_(builder.shl(extended, constant(extended, 7)), constant(extended, ~0x4000))
    )


def encode_e4m3(builder: Any, floats: Any) -> Any:
    return _encode(builder, floats, I8, 3, ceiling=448.0, nan=0x7F)
