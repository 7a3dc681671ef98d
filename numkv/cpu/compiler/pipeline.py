"""Numba's compiler, with LLVM run once for each kernel.

By default every helper is optimised and turned into machine code on its own, and then again in each caller.
LLVM would also unroll and vectorise loops that are tiled by hand, which spills their registers.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from numba import config

from numkv.core import strategy
from numkv.cpu.compiler.numba_internals import compile_function


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """All that is changed in the process while one of our functions compiles, under Numba's lock, and then put back."""
    with contextlib.ExitStack() as afterwards:
        if config.DISABLE_JIT:  # a program may debug its own functions so, but no kernel can run as Python
            remedy = "unset NUMBA_DISABLE_JIT, or first run `python -m numkv warmup` without it"
            strategy.require_shared("switch Numba's compiler on", remedy)
            afterwards.callback(setattr, config, "DISABLE_JIT", config.DISABLE_JIT)
            config.DISABLE_JIT = False
        if strategy.chosen() == strategy.SHARED and gc.isenabled():  # it would walk Numba's objects again and again
            afterwards.callback(gc.enable)
            gc.disable()
        yield


def _optimise(module: Any, machine: Any) -> None:
    for function in module.functions:
        if function.linkage == llvm.Linkage.linkonce_odr:
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)


def _compile(function: Callable[..., Any], signature: tuple[Any, ...], optimise: Any, **flags: Any) -> Any:
    # No fastmath: it assumes that there are no infinities, and masks are made of them.
    usual = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
    return compile_function(function, signature, optimise, **usual | flags)


def compile_helper(function: Callable[..., Any], signature: tuple[Any, ...], inline: bool) -> Any:
    return _compile(function, signature, None, no_compile=True, forceinline=inline)


def compile_kernel(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _optimise)


def compile_for_c(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _optimise, no_cfunc_wrapper=False)


def compile_for_python(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    return _compile(function, signature, _optimise, no_cpython_wrapper=False, release_gil=True)
