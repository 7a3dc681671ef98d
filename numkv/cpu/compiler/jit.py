"""The compile policy: every kernel is compiled in nopython mode for the one signature that its annotations give."""

import functools
from collections.abc import Callable
from typing import Any, get_type_hints

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numkv.core.headroom import require
from numkv.cpu.compiler import disk_cache, pipeline
from numkv.cpu.compiler.compiler_thread import with_compiler
from numkv.cpu.compiler.numba_internals import address_in, cgutils
from numkv.cpu.compiler.structs import I64, numba_type

compiled: dict[str, Any] = {}  # by variant name; also keeps the machine code alive

_COMPILER_BYTES = 2**26


def _as_intrinsic(function: Callable[..., Any], inline: bool) -> Any:
    compile_for = functools.cache(lambda signature: pipeline.compile_helper(function, signature, inline))

    def typed_call(typing: Any, *args: Any) -> Any:
        result = compile_for(tuple(map(types.unliteral, args)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            arguments = cgutils.unpack_tuple(builder, values[0])
            return context.call_internal(builder, result.fndesc, result.signature, arguments)

        return result.signature.return_type(types.StarArgTuple.from_types(result.signature.args)), generate

    typed_call.__name__ = function.__name__
    return intrinsic(typed_call)


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call, with positional arguments. It is compiled for the types that they pass."""
    return _as_intrinsic(function, inline=False)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that is always inlined, as one that takes or returns a tile of registers must be."""
    return _as_intrinsic(function, inline=True)


def _compile(function: Callable[..., Any], how: Callable[..., Any], variant: str = "", given: Any = None) -> Any:
    """`given` maps annotations to the Numba types that replace them, and `variant` names that choice."""
    name = ".".join(filter(None, (function.__module__, function.__name__, variant)))

    def load_or_compile() -> None:
        if name not in compiled and (result := disk_cache.load(name)) is not None:
            compiled[name] = result
        if name not in compiled:
            require("compiling a kernel", _COMPILER_BYTES)  # LLVM aborts the process when it runs out
            hints = [hint for arg, hint in get_type_hints(function, include_extras=True).items() if arg != "return"]
            with pipeline.compiling():
                result = how(function, tuple((given or {}).get(hint) or numba_type(hint) for hint in hints))
            disk_cache.save(name, result)
            compiled[name] = result

    if name not in compiled:
        with_compiler(load_or_compile)
    return compiled[name]


def compile_address(function: Callable[..., None]) -> int:
    """The address of `function`, for `call`."""
    return address_in(_compile(function, pipeline.compile_kernel))


def compile_variant(function: Callable[..., None], variant: str, given: dict[Any, Any]) -> int:
    """The same, with the Numba types `given` in the place of some annotations. `variant` names that choice."""
    return address_in(_compile(function, pipeline.compile_kernel, variant, given))


def compile_callback(function: Callable[..., None]) -> int:
    """The address of `function`, for C to call."""
    return address_in(_compile(function, pipeline.compile_for_c, "c"), for_c=True)


def compile_entry(function: Callable[..., Any], struct: type | None = None) -> Callable[..., Any]:
    """`function` as Python calls it: without the GIL, and trusting that the arguments have the annotated types.

    `struct` is the type of the parameter that is annotated `Any`.
    """
    choice = (struct.__name__, {Any: numba_type(struct)}) if struct else ()
    entry: Callable[..., Any] = _compile(function, pipeline.compile_for_python, *choice).entry_point
    return entry


@intrinsic
def call(typing: Any, address: Any, *args: Any) -> Any:
    """Call a compiled function by its address. The arguments must have exactly its types; leave out a codec."""
    argument_types = [types.unliteral(arg) for arg in args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, argument_types).as_pointer())
        arguments = [builder.extract_value(values[1], index) for index in range(len(args))]
        convention.call_function(builder, function, types.none, argument_types, arguments)
        return context.get_dummy_value()

    return types.none(types.int64, types.StarArgTuple.from_types(args)), generate


@intrinsic(prefer_literal=True)
def call_c(typing: Any, function: Any, *args: Any) -> Any:
    """Call a C function, by name or address, on integers and pointers. An `int` result is in the low 32 bits."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        words = [builder.ptrtoint(each, I64) if isinstance(each.type, ir.PointerType) else each for each in given]
        kind = ir.FunctionType(I64, [I64] * len(words))
        if isinstance(function, types.StringLiteral):
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, function.literal_value), words)
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(function, types.StarArgTuple.from_types(args)), generate
