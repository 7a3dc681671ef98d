"""Loops that say whether to unroll. Left to itself NVVM stops at a size limit, and tiles fall into local memory."""

import functools
from typing import Any

from llvmlite import ir

from numkv.cuda.compiler.toolkit import (
    RefType,
    cgutils,
    intrinsic,
    iternext_impl,
    lower_builtin,
    models,
    register_model,
    types,
)


class _Loop(types.SimpleIteratorType):
    def __init__(self, hint: str) -> None:
        self.hint = hint
        super().__init__(f"Loop({hint})", types.int32)


@register_model(_Loop)
class _LoopModel(models.StructModel):
    def __init__(self, manager: Any, loop_type: _Loop) -> None:
        members = [("counter", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, loop_type, members)


def _counted_loop(hint: str) -> Any:
    def counted_loop(typing_context: Any, *args: Any) -> Any:
        if not (1 <= len(args) <= 3 and all(isinstance(arg, types.Integer) for arg in args)):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            bounds = cgutils.unpack_tuple(builder, values[0])
            zero, one = ir.IntType(32)(0), ir.IntType(32)(1)
            start, stop, step = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one][:3]
            return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

        return _Loop(hint)(types.StarArgTuple.from_types([types.int32] * len(args))), generate

    return intrinsic(counted_loop)


# Both count like `range`, in int32 and with a positive step. `unroll` needs bounds that fold to constants.
unroll = _counted_loop("llvm.loop.unroll.full")
loop = _counted_loop("llvm.loop.unroll.disable")


@lower_builtin("getiter", _Loop)
def _getiter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.before_loop = builder.block
    return values[0]


@lower_builtin("iternext", _Loop)
@iternext_impl(RefType.UNTRACKED)
def _iternext(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    _hint_back_edges(builder, signature.args[0].hint)
    counter, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    index = builder.load(counter)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    builder.store(builder.add(index, step, flags=["nsw"]), counter)


def _hint_back_edges(builder: Any, hint: str) -> None:
    """LLVM reads loop hints from the jumps back to the header, which Numba has yet to emit: tag them as it does."""
    # Where the body is long, an EXTENDED_ARG comes first in a block of its own, and the jumps go back to that.
    (header,), module = builder.before_loop.terminator.operands, builder.module
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, module.add_metadata([hint]))

    def emit_tagged(emit: Any, *operands: Any) -> Any:
        jump = emit(*operands)
        if any(operand is header for operand in operands):
            jump.set_metadata("llvm.loop", identity)
        return jump

    builder.branch = functools.partial(emit_tagged, builder.branch)
    builder.cbranch = functools.partial(emit_tagged, builder.cbranch)
