"""Numba's compile results, to and from the cache of kernels."""

from typing import Any

import llvmlite
import numba
import numpy as np

from numkv.core.kernel_cache import KernelCache
from numkv.cpu.compiler import target
from numkv.cpu.compiler.numba_internals import deserialise, serialise

_PROCESSOR = target.TRIPLE, target.CPU_NAME, target.FEATURES, target.LANES, target.INSTRUCTION_SET
_VERSIONS = numba.__version__, llvmlite.__version__, np.__version__
_SETTINGS = numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.DEBUGINFO_DEFAULT

cache = KernelCache(_PROCESSOR, (_VERSIONS, _SETTINGS))


def load(name: str) -> Any:
    payload = cache.load(name)
    return None if payload is None else deserialise(payload)


def save(name: str, result: Any) -> None:
    if payload := serialise(result):
        cache.save(name, payload)
