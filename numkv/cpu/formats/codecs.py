"""How each format's stored values become float32 vectors, and back. No kernel knows a format's bits.

Scales are not applied here: kernels fold them out of their loops.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NewType

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from numkv.core.formats import FLOAT8_E4M3, INT4, INT8, Format
from numkv.core.operands import CHUNK, Plane
from numkv.cpu.compiler.jit import compile_variant
from numkv.cpu.compiler.structs import I8, I32, I64
from numkv.cpu.formats import minifloats
from numkv.cpu.formats.minifloats import I16, bits_of, is_nan
from numkv.cpu.simd.lanewise import lanewise
from numkv.cpu.simd.tiles import (
    CHUNK_VECTORS,
    F32,
    TileType,
    call_llvm,
    constant,
    emit_prefetch,
    emit_splat,
    emitter,
    larger,
    load_as,
    retyped,
    shuffle,
    smaller,
    split,
)

Codec = NewType("Codec", object)


class CodecType(types.Type):
    """A format as a compile-time constant. It takes no room among a function's arguments."""

    def __init__(self, format_name: str) -> None:
        self.format_name = format_name
        super().__init__(f"numkv.Codec({format_name})")

    @property
    def conversions(self) -> "_Conversions":
        return _CODECS[self.format_name]


@register_model(CodecType)
class _CodecModel(models.StructModel):
    def __init__(self, manager: Any, codec: CodecType) -> None:
        super().__init__(manager, codec, [])


class PerCodec(dict[Format, int]):
    """Decorates a function whose first parameter is a `Codec`; maps a format to the address of its variant.

    Kernels call it through that address, so compiled variants are the sum, not the product, of kernels and formats.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __missing__(self, stored: Format) -> int:
        self[stored] = compile_variant(self._function, stored.name, {Codec: CodecType(stored.name)})
        return self[stored]


class _Conversions(NamedTuple):
    """Both take an IR builder and a vector: a chunk of `elements`, or unless the format is `grouped`, one channel.

    A decoded value is `gain` times too small. A grouped format decodes to codes, which `dequantised` finishes.
    `decode_evens_first` is a quicker way, which puts a chunk's even channels before its odd ones.
    A format with `code_bits` stores integers, which kernels may multiply as they are: 8 are signed, and 4 are not.
    """

    element: Any
    decode: Callable[[Any, Any], Any]
    encode: Callable[[Any, Any], Any] | None = None
    gain: float = 1.0
    elements: int = CHUNK
    grouped: bool = False
    decode_evens_first: Callable[[Any, Any], Any] | None = None
    code_bits: int = 0

    def channel_at(self, place: int) -> int:
        """The channel of a row's code number `place`, counting from its lowest bits."""
        return place - place % CHUNK + place % 2 * CHUNK // 2 + place % CHUNK // 2 if self.code_bits == 4 else place

    def decode_exactly(self, builder: Any, stored: Any) -> Any:
        floats = self.decode(builder, stored)
        return floats if self.gain == 1 else builder.fmul(floats, constant(floats, self.gain))


def _round_to_bytes(builder: Any, floats: Any, lowest: int, highest: int, offset: int = 0) -> Any:
    numbers = builder.select(is_nan(builder, floats), constant(floats, 0.0), floats)
    clipped = smaller(builder, larger(builder, numbers, constant(floats, lowest)), constant(floats, highest))
    rounded = builder.fadd(clipped, constant(floats, 1.5 * 2**23 + offset))  # the integer is now in the low bits
    return builder.trunc(bits_of(builder, rounded), retyped(floats, I8))


def _decode_signed(builder: Any, stored: Any) -> Any:
    return builder.sitofp(stored, retyped(stored, F32))


def _decode_uint8(builder: Any, stored: Any) -> Any:
    return _decode_signed(builder, builder.xor(stored, constant(stored, -128)))


def _decode_int4(builder: Any, stored: Any) -> Any:
    pairs = builder.zext(stored, retyped(stored, I32))
    low, high = builder.and_(pairs, constant(pairs, 15)), builder.lshr(pairs, constant(pairs, 4))
    codes = shuffle(builder, low, high, range(CHUNK))
    return builder.sitofp(codes, retyped(codes, F32))


def _encode_int4(builder: Any, floats: Any) -> Any:
    """From -8 to 7, as codes 0 to 15."""
    codes = _round_to_bytes(builder, floats, -8, 7, offset=8)
    low, high = (shuffle(builder, codes, codes, range(first, first + CHUNK // 2)) for first in (0, CHUNK // 2))
    return builder.or_(low, builder.shl(high, constant(high, 4)))


def _decode_bool(builder: Any, stored: Any) -> Any:
    """A boolean mask as an additive one."""
    attends = builder.icmp_unsigned("!=", stored, constant(stored, 0))
    visible, hidden = (ir.Constant(retyped(stored, F32), [bias] * stored.type.count) for bias in (0.0, -math.inf))
    return builder.select(attends, visible, hidden)


_FINITE_E4M3 = dataclasses.replace(FLOAT8_E4M3, name="finite_e4m3")
FULL_INT8 = dataclasses.replace(INT8, name="full_int8")  # also stores -128
_CODECS = {
    "float32": _Conversions(F32, lambda builder, stored: stored, lambda builder, floats: floats),
    "float16": _Conversions(I16, minifloats.decode_float16, minifloats.encode_float16),
    "bfloat16": _Conversions(
        I16,
        minifloats.decode_bfloat16,
        minifloats.encode_bfloat16,
        decode_evens_first=minifloats.decode_bfloat16_evens_first if CHUNK_VECTORS > 1 else None,
    ),
    "float8_e4m3fn": _Conversions(I8, minifloats.decode_e4m3, minifloats.encode_e4m3, gain=minifloats.E4M3_GAIN),
    _FINITE_E4M3.name: _Conversions(I8, minifloats.decode_finite_e4m3, gain=minifloats.E4M3_GAIN),
    "float8_e5m2": _Conversions(I8, minifloats.decode_e5m2, minifloats.encode_e5m2),
    "int8": _Conversions(
        I8, _decode_signed, lambda builder, floats: _round_to_bytes(builder, floats, -127, 127), code_bits=8
    ),
    FULL_INT8.name: _Conversions(
        I8, _decode_signed, lambda builder, floats: _round_to_bytes(builder, floats, -128, 127)
    ),
    "uint8": _Conversions(I8, _decode_uint8, lambda builder, floats: _round_to_bytes(builder, floats, -128, 127, 128)),
    "int32": _Conversions(I32, _decode_signed),
    "int4": _Conversions(I8, _decode_int4, _encode_int4, elements=CHUNK // 2, grouped=True, code_bits=4),
    "float64": _Conversions(
        ir.DoubleType(),
        lambda builder, stored: builder.fptrunc(stored, retyped(stored, F32)),
        lambda builder, floats: builder.fpext(floats, retyped(floats, ir.DoubleType())),
    ),
    "bool": _Conversions(I8, _decode_bool),
}


def coded_as(stored: Format) -> Format:
    """The format whose codec serves this one, which may only be scaled or rotated differently."""
    return (INT4 if stored.bits == 4 else INT8) if stored.by_channel or stored.rotated else stored


def swept_as(plane: Plane) -> Format:
    """Under dynamic scales only a row with a NaN scale holds NaN, so decode need not look for it."""
    return _FINITE_E4M3 if plane.format is FLOAT8_E4M3 and plane.dynamic else coded_as(plane.format)


def gain_of(stored: Format) -> float:
    return _CODECS[stored.name].gain


def loads_evens_first(stored: Format) -> bool:
    return _CODECS[stored.name].decode_evens_first is not None


def stores_integers(stored: Format) -> bool:
    return _CODECS[stored.name].code_bits > 0


@intrinsic
def is_grouped(typing: Any, codec: CodecType) -> Any:
    return types.boolean(codec), emitter(lambda builder, _: ir.IntType(1)(codec.conversions.grouped))


# Of vectors of groups, as bits.
steps_of = lanewise(1, lambda builder, both: minifloats.decode_bfloat16_pairs(builder, bits_of(builder, both))[0])
zeros_of = lanewise(1, lambda builder, both: minifloats.decode_bfloat16_pairs(builder, bits_of(builder, both))[1])


def _load(builder: Any, codec: CodecType, address: Any, elements: int) -> Any:
    return load_as(builder, ir.VectorType(codec.conversions.element, elements), address)


def _decode_chunk(builder: Any, codec: CodecType, address: Any, decode: Callable[[Any, Any], Any]) -> list[Any]:
    return split(builder, decode(builder, _load(builder, codec, address, codec.conversions.elements)))


def _encode(builder: Any, codec: CodecType, address: Any, floats: Any) -> None:
    if codec.conversions.encode is None:
        raise TypeError(f"kernels never store {codec.format_name}")
    stored = codec.conversions.encode(builder, floats)
    builder.store(stored, builder.inttoptr(address, stored.type.as_pointer()), align=1)


@intrinsic
def load_chunk(typing: Any, codec: CodecType, address: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any) -> Any:
        return _decode_chunk(builder, codec, address, codec.conversions.decode_exactly)

    return TileType(1, CHUNK_VECTORS)(codec, types.int64), emitter(emit)


@intrinsic(prefer_literal=True)
def load_chunks_quickly(typing: Any, codec: CodecType, address: Any, stride: Any, count: Any) -> Any:
    """A row for each of `count` (a constant) chunks, `stride` bytes apart. See `loads_evens_first` and `gain_of`."""

    def emit(builder: Any, _: Any, address: Any, stride: Any, __: Any) -> Any:
        decode = codec.conversions.decode_evens_first or codec.conversions.decode
        starts = [builder.add(address, builder.mul(stride, I64(row))) for row in range(count.literal_value)]
        return [vector for start in starts for vector in _decode_chunk(builder, codec, start, decode)]

    return TileType(count.literal_value, CHUNK_VECTORS)(codec, types.int64, types.int64, count), emitter(emit)


@intrinsic(prefer_literal=True)
def dequantised(typing: Any, codec: CodecType, codes: TileType, groups: Any, stride: Any, share: Any) -> Any:
    """A grouped format's values: each `share` (a constant) rows of chunks take the next group, `stride` bytes on."""

    def emit(builder: Any, _: Any, vectors: Any, groups: Any, stride: Any, __: Any) -> Any:
        if not codec.conversions.grouped:
            return list(vectors)
        values = []
        for index, vector in enumerate(vectors):
            address = builder.add(groups, builder.mul(stride, I64(index // codes.cols // share.literal_value)))
            both = bits_of(builder, emit_splat(builder, builder.load(builder.inttoptr(address, F32.as_pointer()))))
            values.append(call_llvm(builder, "fmuladd", vector, *minifloats.decode_bfloat16_pairs(builder, both)))
        return values

    return codes(codec, codes, types.int64, types.int64, share), emitter(emit)


@intrinsic(prefer_literal=True)
def prefetch_chunks(typing: Any, codec: CodecType, address: Any, chunks: Any, keys: Any) -> Any:
    """Start to fetch as many adjacent bytes as `chunks` of `keys` (constants) take; return the address after them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = chunks.literal_value * keys.literal_value * codec.conversions.elements
        return emit_prefetch(builder, args[1], elements * context.get_abi_sizeof(codec.conversions.element))

    return types.int64(codec, types.int64, chunks, keys), generate


@intrinsic
def store_chunk(typing: Any, codec: CodecType, address: Any, floats: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any, floats: Any) -> None:
        chunk = builder.load(builder.bitcast(floats, ir.VectorType(F32, CHUNK).as_pointer()), align=1)
        _encode(builder, codec, address, chunk)

    return types.none(codec, types.int64, floats), emitter(emit)


@intrinsic
def load_channel(typing: Any, codec: CodecType, address: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any) -> Any:
        if codec.conversions.grouped:  # its rows are whole chunks, so this is never reached
            return F32(0)
        return builder.extract_element(
            codec.conversions.decode_exactly(builder, _load(builder, codec, address, 1)), I32(0)
        )

    return types.float32(codec, types.int64), emitter(emit)


@intrinsic
def store_channel(typing: Any, codec: CodecType, address: Any, value: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any, value: Any) -> None:
        if not codec.conversions.grouped:
            _encode(builder, codec, address, builder.bitcast(value, ir.VectorType(F32, 1)))

    return types.none(codec, types.int64, types.float32), emitter(emit)
