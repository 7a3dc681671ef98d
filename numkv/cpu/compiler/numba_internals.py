"""Every part of Numba that `numba.extending` and the top of the package do not offer. Any release may change them."""

import copy
import functools
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar

import numba

from numkv.core.errors import BackendUnavailableError

used: list[str] = []


def _missing(name: str) -> BackendUnavailableError:
    remedy = "install a version that numkv's requirements allow"
    return BackendUnavailableError(f"numkv needs {name}, which Numba {numba.__version__} lacks: {remedy}")


def _part(name: str, *members: str) -> Any:
    """Something in `numba.core`, which must have the members that numkv uses."""
    for each in name, *(f"{name}.{member}" for member in members):
        used.append(f"numba.core.{each}")
        try:
            pkgutil.resolve_name(used[-1])
        except (ImportError, AttributeError) as error:
            raise _missing(used[-1]) from error
    return pkgutil.resolve_name(f"numba.core.{name}")


cgutils = _part(
    "cgutils",
    *("alloca_once", "alloca_once_value", "for_range", "get_or_insert_function", "make_anonymous_struct"),
    *("memset", "pack_array", "raw_memcpy", "unpack_tuple"),
)
AttributeTemplate: Any = _part("typing.templates.AttributeTemplate")
infer_getattr = _part("typing.templates.infer_getattr")
iternext_impl, UNTRACKED = _part("imputils.iternext_impl"), _part("imputils.RefType.UNTRACKED")
compiler_lock = _part("compiler_lock.global_compiler_lock", "acquire", "release", "is_locked")

_cpu = _part("registry.cpu_target", "typing_context", "target_context")
_part("base.BaseContext", "add_linking_libs", "call_internal", "cast", "get_abi_sizeof", "get_dummy_value", "subtarget")
_part("typing.context.BaseContext", "resolve_value_type")
_part("types.Function", "get_call_type")
_part("codegen.JITCPUCodegen", "magic_tuple")
_compiler = _part("compiler", "Compiler", "Flags", "compile_extra", "DefaultPassBuilder.define_nopython_pipeline")
_Result = _part("compiler.CompileResult", "_rebuild", "_reduce")
_dumps, _target_override = _part("serialize.dumps"), _part("target_extension.target_override")
_Library: Any = _part(
    "codegen.JITCodeLibrary",
    *("_optimize_functions", "_optimize_final_module", "_finalize_final_module"),
    *("add_linking_library", "finalize", "enable_object_caching", "get_pointer_to_function", "has_dynamic_globals"),
)


def processor() -> tuple[str, str, str]:
    """The triple, the name and the features of what Numba compiles for."""
    return _cpu.target_context.codegen().magic_tuple()


class _Fragment(_Library):
    """Unoptimised IR. The fragments that it calls are linked in only once, by the program."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.callees: dict[Any, None] = {}

    def add_linking_library(self, library: Any) -> None:
        for each in library, *getattr(library, "callees", ()):
            self.callees.pop(each, None)  # the linker drops a function that comes before its caller
            self.callees[each] = None

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Program(_Fragment):
    optimise: Callable[[Any, Any], None]

    def finalize(self) -> None:
        for each in self.callees:
            _Library.add_linking_library(self, each)
        super().finalize()

    def _optimize_final_module(self) -> None:
        self.optimise(self._final_module, self._codegen._tm)

    _finalize_final_module = _Library._finalize_final_module


class _LeanCompiler(_compiler.Compiler):  # type: ignore[name-defined]
    """Without the passes for arrays, closures and overloads, which no kernel has. They take a tenth of the time."""

    _SKIPPED = "nopython_rewrites", "generic_rewrites", "inline_closure_likes", "inline_overloads", "with_lifting"
    _managers: ClassVar[list[Any]] = []

    def define_pipelines(self) -> list[Any]:
        if not self._managers:
            manager = _compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            manager.passes = [(each, summary) for each, summary in manager.passes if each.name() not in self._SKIPPED]
            manager.finalize()
            self._managers.append(manager)
        return self._managers


class _Operator(numba.types.Function):
    """For every `+`, Numba would try each of its rules again, those for arrays included: a sixth of the time."""

    @functools.cached_property
    def _signatures(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if (key := tuple(args)) not in self._signatures:
            self._signatures[key] = super().get_call_type(context, args, kws)
        return self._signatures[key]


@functools.cache
def _contexts() -> tuple[Any, Any]:
    """Copies of Numba's typing and target contexts that use `_Operator`. Other programs' functions never meet it."""
    typing, operator_for = copy.copy(_cpu.typing_context), functools.cache(_Operator)

    def resolve_value_type(value: Any) -> Any:
        found = _cpu.typing_context.resolve_value_type(value)
        return operator_for(found.templates) if getattr(value, "__module__", None) == "_operator" else found

    typing.resolve_value_type = resolve_value_type
    return typing, _cpu.target_context.subtarget(typing_context=typing)


def compile_function(
    function: Callable[..., Any], signature: tuple[Any, ...], optimise: Callable[[Any, Any], None] | None, **flags: Any
) -> Any:
    """`optimise(module, target_machine)` replaces Numba's LLVM passes. Without it, no machine code is made."""
    (typing, target), options = _contexts(), _compiler.Flags()
    for name, value in flags.items():
        if not hasattr(options, name):
            raise _missing(f"numba.core.compiler.Flags.{name}")
        setattr(options, name, value)
    library: Any = (_Program if optimise else _Fragment)(target.codegen(), function.__qualname__)
    library.optimise = optimise
    library.enable_object_caching()
    with _target_override("cpu"):
        return _compiler.compile_extra(typing, target, function, signature, None, options, {}, library, _LeanCompiler)


def address_in(result: Any, for_c: bool = False) -> int:
    name = result.fndesc.llvm_cfunc_wrapper_name if for_c else result.fndesc.llvm_func_name
    return int(result.library.get_pointer_to_function(name))


def serialise(result: Any) -> bytes | None:
    """None if the code holds addresses of this process."""
    return None if result.library.has_dynamic_globals else _dumps(result._reduce())


def deserialise(payload: bytes) -> Any:
    return _Result._rebuild(_cpu.target_context, *pickle.loads(payload))
