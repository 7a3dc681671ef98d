"""The compile policy: every function is compiled for the one signature that its annotations give.

Code that depends on a format is a `PerCodec` function. Kernels call it through its address, so the number
of compiled variants is the sum, not the product, of kernels and formats.
"""

import os
from collections.abc import Callable
from typing import Any, get_type_hints

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from numkv.cpu import disk_cache
from numkv.cpu.codecs import Codec, CodecType
from numkv.cpu.structs import numba_type
from numkv.formats import Format

# No fastmath: it assumes that there are no infinities, and masks are made of them.
_BARE = {"nopython": True, "error_model": "numpy", "boundscheck": False, "no_cfunc_wrapper": True}
_INTERNAL = _BARE | {"_nrt": False, "no_cpython_wrapper": True}

compiled: dict[str, Any] = {}  # by variant name; also keeps the machine code alive

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for that thread's lock for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _Helper(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile a helper again for each constant that it is called with.
        return super().get_call_template(tuple(types.unliteral(arg) for arg in args), kws)


def helper(function: Callable[..., Any]) -> Any:
    """An njit function for kernels to call."""
    return _Helper(function, targetoptions=dict(_INTERNAL))


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that is always inlined, as one that takes or returns a tile of registers must be."""
    return _Helper(function, targetoptions=_INTERNAL | {"forceinline": True})


def _compile(function: Callable[..., Any], variant: str, given: dict[Any, Any], options: dict[str, Any]) -> Any:
    """`given` replaces annotations with Numba types, and `variant` names that choice."""
    name = ".".join(filter(None, (function.__module__, function.__name__, variant)))
    with global_compiler_lock:
        if name not in compiled:
            result = disk_cache.load(name)
            if result is None:
                hints = get_type_hints(function, include_extras=True)
                signature = tuple(given.get(hint) or numba_type(hint) for arg, hint in hints.items() if arg != "return")
                dispatcher = numba.jit(**options)(function)
                dispatcher.compile(signature)
                result = dispatcher.overloads[signature]
                disk_cache.save(name, result)
            compiled[name] = result
        return compiled[name]


def _address(result: Any) -> int:
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def compile_address(function: Callable[..., None], *, parallel: bool = False) -> int:
    """The address of `function`, for `call`."""
    options = _BARE | {"parallel": True, "no_cpython_wrapper": True} if parallel else _INTERNAL
    return _address(_compile(function, "", {}, options))


def compile_entry(function: Callable[..., Any], struct: type | None = None) -> Callable[..., Any]:
    """`function` as Python calls it: without the GIL, and trusting that the arguments have the annotated types.

    `struct` is the type of the parameter that is annotated `Any`.
    """
    variant, given = (struct.__name__, {Any: numba_type(struct)}) if struct else ("", {})
    entry: Callable[..., Any] = _compile(function, variant, given, _BARE | {"_nrt": False, "nogil": True}).entry_point
    return entry


class PerCodec(dict[Format, int]):
    """Decorates a function whose first parameter is a `Codec`; maps a format to the address of its variant."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __missing__(self, stored: Format) -> int:
        self[stored] = _address(_compile(self._function, stored.name, {Codec: CodecType(stored.name)}, _INTERNAL))
        return self[stored]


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
