"""How each format's stored values become float32 vectors, and back. No other CPU code knows a format's bits.

To add a format, add its entry to `_CODECS`. Scales are not applied here: kernels fold them out of their loops.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NewType

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from numkv.cpu.simd import (
    CHUNK_VECTORS,
    F32,
    TileType,
    call_llvm,
    constant,
    emit_prefetch,
    emitter,
    larger,
    retyped,
    smaller,
)
from numkv.cpu.structs import I8, I32, I64
from numkv.cpu.target import CONVERTS_HALF, LANES
from numkv.operands import CHUNK

I16 = ir.IntType(16)

Codec = NewType("Codec", object)


class CodecType(types.Type):
    """A format as a compile-time constant. It takes no room among a function's arguments."""

    def __init__(self, format_name: str) -> None:
        self.format_name = format_name
        super().__init__(f"numkv.Codec({format_name})")


@register_model(CodecType)
class _CodecModel(models.StructModel):
    def __init__(self, manager: Any, codec: CodecType) -> None:
        super().__init__(manager, codec, [])


class _Conversions(NamedTuple):
    """Both take an IR builder and a vector of any length."""

    element: Any
    decode: Callable[[Any, Any], Any]
    encode: Callable[[Any, Any], Any] | None = None


def _bits(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, retyped(floats, I32))


def _floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, retyped(bits, F32))


def _is_nan(builder: Any, floats: Any) -> Any:
    return builder.fcmp_unordered("uno", floats, floats)


def _shift_to_nearest_even(builder: Any, bits: Any, shift: int) -> Any:
    odd = builder.and_(builder.lshr(bits, constant(bits, shift)), constant(bits, 1))
    rounded = builder.add(builder.add(bits, odd), constant(bits, 2 ** (shift - 1) - 1))
    return builder.lshr(rounded, constant(bits, shift))


def _decode_bfloat16(builder: Any, stored: Any) -> Any:
    bits = builder.zext(stored, retyped(stored, I32))
    return _floats(builder, builder.shl(bits, constant(bits, 16)))


def _encode_bfloat16(builder: Any, floats: Any) -> Any:
    bits = _bits(builder, floats)
    quiet_nan = builder.or_(builder.lshr(bits, constant(bits, 16)), constant(bits, 0x40))
    rounded = builder.select(_is_nan(builder, floats), quiet_nan, _shift_to_nearest_even(builder, bits, 16))
    return builder.trunc(rounded, retyped(bits, I16))


_HALF_REBIAS = (127 - 15) << 23


def _decode_float16(builder: Any, stored: Any) -> Any:
    if CONVERTS_HALF:
        return builder.fpext(builder.bitcast(stored, retyped(stored, ir.HalfType())), retyped(stored, F32))
    bits = builder.zext(stored, retyped(stored, I32))
    magnitude = builder.and_(bits, constant(bits, 0x7FFF))
    special = builder.icmp_signed(">=", magnitude, constant(bits, 0x7C00))
    rebias = builder.select(special, constant(bits, 2 * _HALF_REBIAS), constant(bits, _HALF_REBIAS))
    normal = builder.add(builder.shl(magnitude, constant(bits, 13)), rebias)
    steps = builder.sitofp(magnitude, retyped(bits, F32))
    subnormal = _bits(builder, builder.fmul(steps, constant(steps, 2.0**-24)))
    unsigned = builder.select(builder.icmp_signed("<", magnitude, constant(bits, 0x400)), subnormal, normal)
    return _floats(builder, builder.or_(unsigned, builder.shl(builder.xor(bits, magnitude), constant(bits, 16))))


def _encode_float16(builder: Any, floats: Any) -> Any:
    if CONVERTS_HALF:
        return builder.bitcast(builder.fptrunc(floats, retyped(floats, ir.HalfType())), retyped(floats, I16))
    bits = _bits(builder, floats)
    magnitude = smaller(builder, call_llvm(builder, "fabs", floats), constant(floats, 2.0**16))  # 2**16 encodes inf
    normal = _shift_to_nearest_even(builder, builder.sub(_bits(builder, magnitude), constant(bits, _HALF_REBIAS)), 13)
    half = constant(floats, 0.5)  # its last bit is worth 2**-24, so adding it rounds to a subnormal's steps
    subnormal = builder.sub(_bits(builder, builder.fadd(magnitude, half)), _bits(builder, half))
    unsigned = builder.select(builder.fcmp_ordered("<", magnitude, constant(floats, 2.0**-14)), subnormal, normal)
    unsigned = builder.select(_is_nan(builder, floats), constant(bits, 0x7E00), unsigned)
    sign = builder.and_(builder.lshr(bits, constant(bits, 16)), constant(bits, 0x8000))
    return builder.trunc(builder.or_(unsigned, sign), retyped(bits, I16))


def _encode_int8(builder: Any, floats: Any) -> Any:
    finite = builder.select(_is_nan(builder, floats), constant(floats, 0.0), floats)
    clipped = smaller(builder, larger(builder, finite, constant(floats, -127.0)), constant(floats, 127.0))
    rounded = builder.fadd(clipped, constant(floats, 1.5 * 2**23))  # the integer is now in the low bits
    return builder.trunc(_bits(builder, rounded), retyped(floats, I8))


def _decode_bool(builder: Any, stored: Any) -> Any:
    """A boolean mask as an additive one."""
    attends = builder.icmp_unsigned("!=", stored, constant(stored, 0))
    visible, hidden = (ir.Constant(retyped(stored, F32), [bias] * stored.type.count) for bias in (0.0, -math.inf))
    return builder.select(attends, visible, hidden)


_CODECS = {
    "float32": _Conversions(F32, lambda builder, stored: stored, lambda builder, floats: floats),
    "float16": _Conversions(I16, _decode_float16, _encode_float16),
    "bfloat16": _Conversions(I16, _decode_bfloat16, _encode_bfloat16),
    "int8": _Conversions(I8, lambda builder, stored: builder.sitofp(stored, retyped(stored, F32)), _encode_int8),
    "float64": _Conversions(ir.DoubleType(), lambda builder, stored: builder.fptrunc(stored, retyped(stored, F32))),
    "bool": _Conversions(I8, _decode_bool),
}


def _stored_at(builder: Any, codec: CodecType, address: Any, index: int, lanes: int) -> Any:
    vector = ir.VectorType(_CODECS[codec.format_name].element, lanes)
    return builder.gep(builder.inttoptr(address, vector.as_pointer()), [I64(index)])


def _decode(builder: Any, codec: CodecType, address: Any, index: int, lanes: int) -> Any:
    stored = builder.load(_stored_at(builder, codec, address, index, lanes), align=1)
    return _CODECS[codec.format_name].decode(builder, stored)


def _encode(builder: Any, codec: CodecType, address: Any, index: int, floats: Any) -> None:
    encode = _CODECS[codec.format_name].encode
    if encode is None:
        raise TypeError(f"kernels never store {codec.format_name}")
    builder.store(encode(builder, floats), _stored_at(builder, codec, address, index, floats.type.count), align=1)


@intrinsic(prefer_literal=True)
def load_chunks(typing: Any, codec: CodecType, address: Any, stride: Any, count: Any) -> Any:
    """A tile with a row for each of `count` (a constant) chunks of channels, which are `stride` bytes apart."""

    def emit(builder: Any, _: Any, address: Any, stride: Any, __: Any) -> Any:
        starts = [builder.add(address, builder.mul(stride, I64(row))) for row in range(count.literal_value)]
        return [_decode(builder, codec, start, part, LANES) for start in starts for part in range(CHUNK_VECTORS)]

    return TileType(count.literal_value, CHUNK_VECTORS)(codec, types.int64, types.int64, count), emitter(emit)


@intrinsic(prefer_literal=True)
def prefetch_chunks(typing: Any, codec: CodecType, address: Any, count: Any) -> Any:
    """Start to fetch `count` (a constant) adjacent chunks, and return the address after them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = count.literal_value * CHUNK * context.get_abi_sizeof(_CODECS[codec.format_name].element)
        for line in range(0, size, 64):
            emit_prefetch(builder, builder.add(args[1], I64(line)))
        return builder.add(args[1], I64(size))

    return types.int64(codec, types.int64, count), generate


@intrinsic
def store_chunk(typing: Any, codec: CodecType, address: Any, chunk: TileType) -> Any:
    def emit(builder: Any, _: Any, address: Any, vectors: Any) -> None:
        for part, vector in enumerate(vectors):
            _encode(builder, codec, address, part, vector)

    return types.none(codec, types.int64, chunk), emitter(emit)


@intrinsic
def load_channel(typing: Any, codec: CodecType, address: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any) -> Any:
        return builder.extract_element(_decode(builder, codec, address, 0, 1), I32(0))

    return types.float32(codec, types.int64), emitter(emit)


@intrinsic
def store_channel(typing: Any, codec: CodecType, address: Any, value: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any, value: Any) -> None:
        _encode(builder, codec, address, 0, builder.bitcast(value, ir.VectorType(F32, 1)))

    return types.none(codec, types.int64, types.float32), emitter(emit)
