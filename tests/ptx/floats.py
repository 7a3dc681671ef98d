"""Floating-point arithmetic, and conversions between all number types."""

import numpy as np

from .machine import DTYPES, Operands, decodes

INTEGER = r"([su](?:8|16|32|64))"
FLOAT = r"(f16|bf16|f32|f64)"

_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.fmin, "max": np.fmax}
_UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
}
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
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
    return low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16


@decodes(r"fma\.rn\.(f16|bf16)x2")
def paired_multiply_add(operands: Operands, kind):
    def function(*words):
        halves = zip(*(_halves(word, kind) for word in words), strict=True)
        return _packed(*((a * b + c).astype(DTYPES[kind]) for a, b, c in halves))

    return operands.apply(function, "b32", "b32", "b32", "b32")


@decodes(r"cvt\.(rn|rz)\.(f16|bf16)x2\.f32")
def pack_pair(operands: Operands, mode, kind):
    def function(high, low):
        halves = (_round(value, DTYPES[kind], mode) for value in (low, high))
        canonical_nan = np.uint16(0x7FFF)
        return _packed(*(np.where(half != half, canonical_nan, half.view(np.uint16)) for half in halves))

    return operands.apply(function, "b32", "f32", "f32")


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
