"""numba-cuda, which compiles the kernels. Every part of it that numkv uses is imported here, the private ones too."""

import contextlib
import importlib
import importlib.metadata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numkv.core import strategy
from numkv.core.errors import BackendUnavailableError


@contextlib.contextmanager
def _row_stack_supplied() -> Iterator[None]:
    """numba-cuda 0.30 names `np.row_stack` while it loads, and NumPy 2.5 has none."""
    missing = not hasattr(np, "row_stack")
    if missing:
        strategy.require_shared("lend NumPy a `row_stack` while numba-cuda loads", "unset it, or install NumPy 2.4")
    vars(np).setdefault("row_stack", np.vstack)
    try:
        yield
    finally:
        if missing:
            del vars(np)["row_stack"]


importlib.import_module("numba_cuda")  # Without it, `numba.cuda` is Numba's deprecated built-in target.

with _row_stack_supplied():
    from numba.cuda import config

    if config.ENABLE_CUDASIM:
        raise BackendUnavailableError("Numba's CUDA simulator cannot run inline PTX: unset NUMBA_ENABLE_CUDASIM")

    importlib.import_module("numba.cuda.np.arrayobj")
    from numba.cuda import cgutils, types
    from numba.cuda.compiler import _compile_pyfunc_with_fixup, compile_cuda
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.core.imputils import RefType, iternext_impl
    from numba.cuda.cudadrv.libs import get_cudalib
    from numba.cuda.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Numba asks a driver for the compute capability unless it is given one, though its LLVM IR does not depend on it.
_ANY_CAPABILITY = 8, 0


def nvvm_path() -> Path:
    """The library that makes PTX: a wheel's, or the system toolkit's."""
    try:
        return Path(get_cudalib("nvvm")).resolve(strict=True)
    except (OSError, RuntimeError, TypeError) as error:
        remedy = "install the numkv[cuda] extra, or set CUDA_HOME"
        raise BackendUnavailableError(f"CUDA needs the toolkit's NVVM and NVRTC ({error}): {remedy}") from error


def describe_compiler() -> tuple[object, ...]:
    """All that decides what a kernel's source compiles to."""
    versions = (importlib.metadata.version(package) for package in ("numba", "numba-cuda", "llvmlite", "numpy"))
    nvvm = nvvm_path()  # It does not tell its release, but its size does.
    return *versions, nvvm.name, nvvm.stat().st_size


@global_compiler_lock
def lower_kernel(
    function: Callable[..., None], arg_types: tuple[Any, ...], launch_bounds: tuple[int, ...]
) -> Callable[[tuple[int, int]], str]:
    """Lower a kernel to LLVM IR. The result translates that to the PTX for a compute capability."""
    options = {"device": False, "abi": "numba", "debug": False, "opt": True, "cc": _ANY_CAPABILITY}
    library, _ = _compile_pyfunc_with_fixup(function, arg_types, launch_bounds=launch_bounds, **options)
    return global_compiler_lock(library.get_asm_str)


def lower_helper(function: Callable[..., Any], arg_types: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
    """Lower a helper to LLVM IR. Gives its signature, and a function that emits a call of it."""
    result = compile_cuda(function, None, arg_types, forceinline=True, cc=_ANY_CAPABILITY)

    def emit_call(context: Any, builder: Any, values: Any) -> Any:
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, result.signature, values)

    return result.signature, emit_call


def constant_string(context: Any, builder: Any, text: str) -> Any:
    return context.insert_string_const_addrspace(builder, text)


__all__ = [
    "RefType",
    "cgutils",
    "constant_string",
    "describe_compiler",
    "intrinsic",
    "iternext_impl",
    "lower_builtin",
    "lower_helper",
    "lower_kernel",
    "models",
    "nvvm_path",
    "register_model",
    "type_callable",
    "types",
]
