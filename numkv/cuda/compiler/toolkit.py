"""numba-cuda, which compiles the kernels. Every part of it that numkv uses is imported here, the private ones too."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path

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
    from numba.cuda import cgutils, compile_ptx, types
    from numba.cuda.compiler import compile_cuda
    from numba.cuda.core.imputils import RefType, iternext_impl
    from numba.cuda.cudadrv.libs import get_cudalib
    from numba.cuda.extending import intrinsic, lower_builtin, models, register_model, type_callable


def nvvm_path() -> Path:
    """The library that makes PTX: a wheel's, or the system toolkit's."""
    try:
        return Path(get_cudalib("nvvm")).resolve(strict=True)
    except (OSError, RuntimeError, TypeError) as error:
        remedy = "install the numkv[cuda] extra, or set CUDA_HOME"
        raise BackendUnavailableError(f"CUDA needs the toolkit's NVVM and NVRTC ({error}): {remedy}") from error


__all__ = [
    "RefType",
    "cgutils",
    "compile_cuda",
    "compile_ptx",
    "intrinsic",
    "iternext_impl",
    "lower_builtin",
    "models",
    "nvvm_path",
    "register_model",
    "type_callable",
    "types",
]
