"""Floating-point arithmetic, and conversions between all number types."""

import ml_dtypes
import numpy as np

from .machine import DTYPES, Operands, decodes

INTEGER = r"([su](?:8|16|32|64))"
FLOAT = r"(f16|bf16|f32|f64)"


def _minimum(a, b):
    """Unlike NumPy's, it puts -0 below +0."""
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.fmin(a, b)))


def _maximum(a, b):
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.fmax(a, b)))


_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": _minimum, "max": _maximum}
_UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
}
_CANONICAL_NAN = np.uint16(0x7FFF)
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_FLOAT8S = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _flush(value):
    return value * (np.abs(value) >= _SMALLEST_NORMAL) if value.dtype == np.float32 else value


def _flushing(function, ftz):
    return (lambda *values: _flush(function(*map(_flush, values)))) if ftz else function


def _round(exact, dtype, mode):
    """`exact` as `dtype`, to nearest even (rn), toward zero (rz), down (rm) or up (rp)."""
    nearest = exact.astype(dtype)
    if mode in (None, "rn"):
        return nearest
    error = nearest.astype(np.float64).astype(np.longdouble) - exact.astype(np.longdouble)
    overshot = {"rm": error > 0, "rp": error < 0, "rz": np.where(exact > 0, error > 0, error < 0)}[mode]
    toward = np.array({"rm": -np.inf, "rp": np.inf, "rz": 0}[mode], dtype)
    return np.where(overshot, np.nextafter(nearest, toward), nearest)


@decodes(r"(add|sub|mul|div)(?:\.rn|\.approx|\.full)?(\.ftz)?\.(f32|f64)")
@decodes(r"(min|max)(\.ftz)?\.(f32|f64)")
def binary(operands: Operands, name, ftz, kind):
    return operands.apply(_flushing(_BINARY[name], ftz), kind, kind, kind)


@decodes(r"(neg|abs|ex2|lg2|rcp|sqrt|rsqrt)(?:\.rn|\.approx)?(\.ftz)?\.(f32|f64)")
def unary(operands: Operands, name, ftz, kind):
    return operands.apply(_flushing(_UNARY[name], ftz), kind, kind)


@decodes(r"copysign\.(f32|f64)")
def copy_sign(operands: Operands, kind):
    return operands.apply(lambda sign, value: np.copysign(value, sign), kind, kind, kind)


@decodes(r"(?:fma|mad)\.(rn|rz|rm|rp)(\.ftz)?\.f32")
def fused_multiply_add(operands: Operands, mode, ftz):
    def function(a, b, c):  # The product is exact in float64.
        return _round(a.astype(np.float64) * b + c, np.float32, mode)

    return operands.apply(_flushing(function, ftz), "f32", "f32", "f32", "f32")


def _halves(word, kind):
    return [half.astype(np.uint16).view(DTYPES[kind]).astype(np.float64) for half in (word, word >> 16)]


def _packed(low, high):
    low, high = (np.where(half != half, _CANONICAL_NAN, half.view(np.uint16)) for half in (low, high))
    return low | high.astype(np.uint32) << 16


@decodes(r"fma\.rn\.(f16)x2")
def paired_multiply_add(operands: Operands, kind):
    def function(*words):
        halves = zip(*(_halves(word, kind) for word in words), strict=True)
        return _packed(*((a * b + c).astype(DTYPES[kind]) for a, b, c in halves))

    return operands.apply(function, "b32", "b32", "b32", "b32")


@decodes(r"(neg|abs)\.(f16)x2")
def paired_unary(operands: Operands, name, kind):
    def function(word):
        return _packed(*(_UNARY[name](half).astype(DTYPES[kind]) for half in _halves(word, kind)))

    return operands.apply(function, "b32", "b32")


@decodes(r"cvt\.(rn|rz)\.(f16|bf16)x2\.f32")
def pack_pair(operands: Operands, mode, kind):
    def function(high, low):
        return _packed(*(_round(value, DTYPES[kind], mode) for value in (low, high)))

    return operands.apply(function, "b32", "f32", "f32")


@decodes(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def pack_float8_pair(operands: Operands, kind):
    dtype = _FLOAT8S[kind]
    limit = float(ml_dtypes.finfo(dtype).max)

    def byte(value):
        return np.where(value != value, 0x7F, np.clip(value, -limit, limit).astype(dtype).view(np.uint8))

    return operands.apply(lambda high, low: byte(high).astype(np.uint16) << 8 | byte(low), "b16", "f32", "f32")


@decodes(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def unpack_float8_pair(operands: Operands, kind):
    def function(pair):
        return _packed(*(byte.astype(np.uint8).view(_FLOAT8S[kind]).astype(np.float16) for byte in (pair, pair >> 8)))

    return operands.apply(function, "b32", "b16")


@decodes(r"cvt\.pack\.sat\.u4\.s32\.b32")
def push_nibbles(operands: Operands):
    def function(high, low, word):
        return word << 8 | (np.clip(high, 0, 15) << 4 | np.clip(low, 0, 15)).astype(np.uint32)

    return operands.apply(function, "b32", "s32", "s32", "b32")


@decodes(rf"cvt(\.sat)?\.{INTEGER}\.{INTEGER}")
def integer_to_integer(operands: Operands, saturate, target, source):
    dtype = DTYPES[target]
    if not saturate:
        return operands.apply(lambda value: value.astype(dtype), target, source)
    wanted, given = np.iinfo(dtype), np.iinfo(DTYPES[source])
    low, high = max(wanted.min, given.min), min(wanted.max, given.max)
    return operands.apply(lambda value: np.clip(value, low, high).astype(dtype), target, source)


@decodes(rf"cvt\.(rni|rzi|rmi|rpi)(\.ftz)?(?:\.sat)?\.{INTEGER}\.{FLOAT}")
def float_to_integer(operands: Operands, mode, ftz, target, source):
    dtype, limits = DTYPES[target], np.iinfo(DTYPES[target])

    def function(value):  # Always saturates, and NaN gives 0.
        whole = _TO_INTEGRAL[mode](value.astype(np.float64))
        inside = np.where(whole == whole, np.maximum(whole, limits.min), 0).astype(dtype)
        return np.where(whole >= limits.max, dtype.type(limits.max), inside)

    return operands.apply(_flushing(function, ftz), target, source)


@decodes(rf"cvt(?:\.(r[nzmp]i?))?(\.ftz)?(\.sat)?\.{FLOAT}\.([su](?:8|16|32|64)|f16|bf16|f32|f64)")
def to_float(operands: Operands, mode, ftz, saturate, target, source):
    def function(value):
        result = _TO_INTEGRAL[mode](value) if mode in _TO_INTEGRAL else _round(value, DTYPES[target], mode)
        return np.fmin(np.fmax(result, 0), 1) if saturate else result

    return operands.apply(_flushing(function, ftz), target, source)
