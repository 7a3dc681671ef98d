"""The threads of NumPy's OpenBLAS, to run kernels on while they are awake.

After a matmul they spin for a tenth of a second without yielding, so any other pool has to fight them for the cores,
and is slower than one thread. OpenBLAS exports a function that runs a caller's code on them. No setting is changed.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable

import numpy as np

_PTHREADS = 1  # as `openblas_get_parallel` names that build
_NAMES = "scipy_openblas_{}64_", "scipy_openblas_{}", "openblas_{}64_", "openblas_{}"
_JOB = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class OpenBlas:
    def __init__(self, spawn: Callable[..., int], threads: Callable[[], int]) -> None:
        self._spawn, self.threads = spawn, threads
        self.spawn_address = ctypes.cast(spawn, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        self._clock: int | None = None

    def is_watched(self) -> bool:
        return self._clock is not None

    def watch(self) -> None:
        """Learn the CPU clock of the first worker, which every threaded call uses. This wakes it."""
        caller = threading.get_ident()

        def report(_: int) -> None:
            if threading.get_ident() != caller:
                self._clock = time.pthread_getcpuclockid(threading.get_ident())

        self._spawn(2, _JOB(report), None, 0)

    def is_spinning(self) -> bool:
        if self._clock is not None:
            try:
                return time.clock_gettime_ns(self._clock) < time.clock_gettime_ns(self._clock)
            except OSError:  # OpenBLAS replaces its threads when the process forks
                self._clock = None
        return False


def find_openblas() -> OpenBlas | None:
    """None if NumPy has another BLAS, or one that shares OpenMP's threads with Numba anyway."""
    if hasattr(time, "pthread_getcpuclockid"):
        for name in _NAMES:
            with contextlib.suppress(AttributeError, OSError):
                linked = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
                if linked[name.format("get_parallel")]() == _PTHREADS:
                    return OpenBlas(linked.gotoblas_pthread, linked[name.format("get_num_threads")])
    return None
