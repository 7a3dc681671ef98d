"""The instructions that a launch needs beside arithmetic: a pause, and the floating-point mode."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import I32, I64
from numkv.cpu.compiler.target import TRIPLE

_ARCHITECTURE = TRIPLE.partition("-")[0].replace("arm64", "aarch64")
_MXCSR_DEFAULT, _MXCSR_FLAGS = 0x1F80, 0x3F  # the flags record what has happened, and are no part of the mode
_VOID = ir.VoidType()


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _pause(builder: Any) -> None:
    if _ARCHITECTURE == "x86_64":
        _call(builder, "x86.sse2.pause", _VOID)
    elif _ARCHITECTURE == "aarch64":
        _call(builder, "aarch64.isb", _VOID, I32(15))


def _swap_float_mode(builder: Any, mode: Any) -> Any:
    """Writing the register is slow, so it is written only if it differs."""
    if _ARCHITECTURE == "x86_64":
        register = cgutils.alloca_once(builder, I32)
        _call(builder, "x86.sse.stmxcsr", _VOID, register)
        bits = builder.xor(builder.load(register), I32(_MXCSR_DEFAULT))
        old = builder.zext(builder.and_(bits, I32(~_MXCSR_FLAGS)), I64)
        with builder.if_then(builder.icmp_unsigned("!=", old, mode), likely=False):
            builder.store(builder.xor(builder.trunc(mode, I32), I32(_MXCSR_DEFAULT)), register)
            _call(builder, "x86.sse.ldmxcsr", _VOID, register)
        return old
    if _ARCHITECTURE == "aarch64":
        old = _call(builder, "aarch64.get.fpcr", I64)
        with builder.if_then(builder.icmp_unsigned("!=", old, mode), likely=False):
            _call(builder, "aarch64.set.fpcr", _VOID, mode)
        return old
    return mode


@intrinsic
def swap_float_mode(typing: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode, and return what it was.

    0 is IEEE 754's default: round to nearest, keep subnormals, and trap nothing.
    """
    return types.int64(types.int64), lambda context, builder, signature, args: _swap_float_mode(builder, args[0])


@intrinsic
def pause(typing: Any) -> Any:
    """One turn of a busy wait."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _pause(builder)
        return context.get_dummy_value()

    return types.none(), generate
