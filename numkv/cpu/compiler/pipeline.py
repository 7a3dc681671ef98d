"""Numba's compiler, with LLVM run once for each kernel.

By default every helper is optimised and turned into machine code on its own, and then again in each caller.
LLVM would also unroll and vectorise loops that are tiled by hand, which spills their registers.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core import compiler, cpu_options, target_extension
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target


class _Fragment(JITCodeLibrary):
    """Unoptimised IR, to be linked into callers."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Program(_Fragment):
    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)

    _finalize_final_module = JITCodeLibrary._finalize_final_module


class _LeanCompiler(compiler.Compiler):
    """Without the passes for arrays, closures and overloads, which no kernel has. They take a tenth of the time."""

    _SKIPPED = "nopython_rewrites", "generic_rewrites", "inline_closure_likes", "inline_overloads", "with_lifting"

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [(each, summary) for each, summary in manager.passes if each.name() not in self._SKIPPED]
        manager.finalize()
        return [manager]


def _compile(function: Callable[..., Any], signature: tuple[Any, ...], library_class: Any, **options: Any) -> Any:
    # No fastmath: it assumes that there are no infinities, and masks are made of them.
    flags = compiler.Flags()
    flags.error_model, flags.no_cfunc_wrapper, flags.no_cpython_wrapper = "numpy", True, True
    for name, value in options.items():
        setattr(flags, name, value)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = library_class(target.codegen(), function.__qualname__)
    library.enable_object_caching()
    with target_extension.target_override("cpu"):
        passes = compiler.Compiler if library_class is JITCodeLibrary else _LeanCompiler
        return compiler.compile_extra(typing, target, function, signature, None, flags, {}, library, passes)


def compile_helper(function: Callable[..., Any], signature: tuple[Any, ...], inline: bool) -> Any:
    return _compile(function, signature, _Fragment, no_compile=True, forceinline=inline)


def compile_kernel(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _Program)


def compile_for_c(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _Program, no_cfunc_wrapper=False)


def compile_for_python(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _Program, no_cpython_wrapper=False, release_gil=True)


def compile_parallel(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, JITCodeLibrary, nrt=True, auto_parallel=cpu_options.ParallelOptions(True))
