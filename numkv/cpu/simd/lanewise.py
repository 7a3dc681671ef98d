"""Operators and functions of tiles. They work on every lane, and broadcast scalars and single rows as NumPy does."""

import math
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import lower_builtin, type_callable

from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import I32
from numkv.cpu.compiler.target import LANES
from numkv.cpu.simd.tiles import Tile, TileType, call_llvm, constant, emit_splat, larger, retyped, shuffle, smaller


def _define(function: Any, arity: int, emit: Callable[..., Any], boolean: bool = False) -> Any:
    """Define `function` for tiles and scalars from `emit`, which works on one vector of each argument."""

    def result_type(*args: Any) -> Any:
        tiles = [arg for arg in args if isinstance(arg, TileType)]
        if tiles and all(isinstance(arg, TileType | types.Float | types.Integer) for arg in args):
            return TileType(max(tile.rows for tile in tiles), max(tile.cols for tile in tiles), boolean)
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = signature.return_type

        def broadcast(kind: Any, value: Any) -> list[Any]:
            if not isinstance(kind, TileType):
                return (
                    [emit_splat(builder, context.cast(builder, value, kind, types.float32))] * result.rows * result.cols
                )
            vectors = cgutils.unpack_tuple(builder, value)
            places = ((r % kind.rows, c % kind.cols) for r in range(result.rows) for c in range(result.cols))
            return [vectors[r * kind.cols + c] for r, c in places]

        operands = zip(*map(broadcast, signature.args, args), strict=True)
        return cgutils.pack_array(builder, [emit(builder, *vectors) for vectors in operands])

    # Numba binds arguments by the typer's parameters, so it cannot be variadic.
    typers = lambda a: result_type(a), lambda a, b: result_type(a, b), lambda a, b, c: result_type(a, b, c)
    type_callable(function)(lambda context: typers[arity - 1])
    for first_tile in range(arity):
        rest = [types.Any] * (arity - first_tile - 1)
        lower_builtin(function, *[types.Number] * first_tile, TileType, *rest)(generate)
    return function


def lanewise(arity: int, emit: Callable[..., Any]) -> Any:
    """A new function of tiles and scalars."""

    def only_in_kernels(*args: Tile) -> Tile:
        raise NotImplementedError("tiles exist only in compiled code")

    return _define(only_in_kernels, arity, emit)


def _exp_factors(builder: Any, x: Any) -> tuple[Any, Any, Any]:
    """(power, fraction, slope) with exp(x) = power * (1 + fraction * slope), for x <= 88."""
    x = larger(builder, constant(x, -88.0), x)  # there the power's exponent bits are 0, and so is exp
    shifter = constant(x, 1.5 * 2**23 + 127)  # leaves the biased, rounded exponent in the low bits
    shifted = call_llvm(builder, "fmuladd", x, constant(x, 1 / math.log(2)), shifter)
    doublings, fraction = builder.fsub(shifted, shifter), x
    for part_of_ln2 in 355 / 512, math.log(2) - 355 / 512:  # the first product is exact, even without FMA
        fraction = call_llvm(builder, "fmuladd", doublings, constant(x, -part_of_ln2), fraction)
    bits = builder.bitcast(shifted, retyped(x, I32))
    power = builder.bitcast(builder.shl(bits, constant(bits, 23)), x.type)
    slope, *lower_terms = (constant(x, 1 / math.factorial(k)) for k in range(6, 0, -1))
    for term in lower_terms:
        slope = call_llvm(builder, "fmuladd", slope, fraction, term)
    return power, fraction, slope


def _exp(builder: Any, x: Any) -> Any:
    power, fraction, slope = _exp_factors(builder, x)
    return builder.fmul(power, call_llvm(builder, "fmuladd", fraction, slope, constant(x, 1.0)))


def _round_small(builder: Any, x: Any) -> Any:
    """To nearest even, below 2**22. LLVM's own would call the C library on a processor without the instruction."""
    shifter = constant(x, 1.5 * 2**23)
    return builder.fsub(builder.fadd(x, shifter), shifter)


def _tanh(builder: Any, x: Any) -> Any:
    # Through expm1, which keeps the relative error small near 0, where a large softcap works.
    power, fraction, slope = _exp_factors(builder, builder.fmul(call_llvm(builder, "fabs", x), constant(x, -2.0)))
    expm1 = call_llvm(builder, "fmuladd", power, builder.fmul(fraction, slope), builder.fsub(power, constant(x, 1.0)))
    return call_llvm(builder, "copysign", builder.fdiv(expm1, builder.fadd(expm1, constant(x, 2.0))), x)


for _operators, _emit in {
    (operator.add, operator.iadd): lambda builder, a, b: builder.fadd(a, b),
    (operator.sub, operator.isub): lambda builder, a, b: builder.fsub(a, b),
    (operator.mul, operator.imul): lambda builder, a, b: builder.fmul(a, b),
    (operator.truediv, operator.itruediv): lambda builder, a, b: builder.fdiv(a, b),
}.items():
    for _operator in _operators:
        _define(_operator, 2, _emit)
_define(operator.lt, 2, lambda builder, a, b: builder.fcmp_ordered("<", a, b), boolean=True)
_define(operator.eq, 2, lambda builder, a, b: builder.fcmp_ordered("==", a, b), boolean=True)
_define(abs, 1, lambda builder, a: call_llvm(builder, "fabs", a))

fma = lanewise(3, lambda builder, a, b, c: call_llvm(builder, "fmuladd", a, b, c))
where = lanewise(3, lambda builder, mask, a, b: builder.select(mask, a, b))
maximum = lanewise(2, larger)
minimum = lanewise(2, smaller)
exp = lanewise(1, _exp)  # exactly 0 below -88, and NaN for NaN
tanh = lanewise(1, _tanh)
sqrt = lanewise(1, lambda builder, a: call_llvm(builder, "sqrt", a))
rint = lanewise(1, _round_small)
swap_pairs = lanewise(1, lambda builder, a: shuffle(builder, a, a, [lane ^ 1 for lane in range(LANES)]))
