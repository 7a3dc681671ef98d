"""Numba's compile results, to and from the cache of kernels."""

import pickle
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from numkv.core.kernel_cache import KernelCache
from numkv.cpu.compiler import target

_PROCESSOR = target.TRIPLE, target.CPU_NAME, target.FEATURES, target.LANES, target.REGISTERS
_VERSIONS = numba.__version__, llvmlite.__version__, np.__version__
_SETTINGS = numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.DEBUGINFO_DEFAULT

cache = KernelCache(_PROCESSOR, (_VERSIONS, _SETTINGS))


def load(name: str) -> Any:
    payload = cache.load(name)
    return None if payload is None else CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def save(name: str, result: Any) -> None:
    if not result.library.has_dynamic_globals:  # addresses of this process
        cache.save(name, serialize.dumps(result._reduce()))
