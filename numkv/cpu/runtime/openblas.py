"""The threads of NumPy's OpenBLAS, to run kernels on while they are awake.

After a matmul they spin for a tenth of a second without yielding, so any other pool has to fight them for the cores,
and is slower than one thread. OpenBLAS exports a function that runs a caller's code on them. No setting is changed.
"""

import contextlib
import ctypes
import time

import numpy as np

from numkv.cpu.compiler.jit import call_c, compile_callback
from numkv.cpu.compiler.structs import Ints

_PTHREADS = 1  # as `openblas_get_parallel` names that build
_NAMES = "scipy_openblas_{}64_", "scipy_openblas_{}", "openblas_{}64_", "openblas_{}"


def report_clock(clock: Ints) -> None:
    """Not in Python: a worker that waited for the GIL would deadlock with a BLAS call that holds it."""
    call_c("pthread_getcpuclockid", call_c("pthread_self"), clock)


class OpenBlas:
    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self._spawn, self.threads = library.gotoblas_pthread, library[name.format("get_num_threads")]
        self._has_workers = ctypes.c_int.in_dll(library, "blas_server_avail")
        self.spawn_address = ctypes.cast(self._spawn, ctypes.c_void_p).value or 0
        self._clock: int | None = None

    def has_workers(self) -> bool:
        """A fork ends them in both processes, until the next matmul."""
        if not self._has_workers.value:
            self._clock = None
        return bool(self._has_workers.value)

    def is_watched(self) -> bool:
        return self._clock is not None

    def watch(self) -> None:
        """Learn the CPU clock of the first worker, which every threaded call uses. This wakes it."""
        clocks = (ctypes.c_int * 2)()  # the caller's, and the worker's
        self._spawn(2, ctypes.c_void_p(compile_callback(report_clock)), clocks, ctypes.sizeof(ctypes.c_int))
        self._clock = clocks[1] if clocks[1] not in (0, clocks[0]) else None

    def is_spinning(self) -> bool:
        if self._clock is not None:
            try:
                return time.clock_gettime_ns(self._clock) < time.clock_gettime_ns(self._clock)
            except OSError:  # that worker has been replaced
                self._clock = None
        return False


def find_openblas() -> OpenBlas | None:
    """None if NumPy has another BLAS, or one that shares OpenMP's threads with Numba anyway."""
    if hasattr(time, "pthread_getcpuclockid"):
        for name in _NAMES:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                linked = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
                if linked[name.format("get_parallel")]() == _PTHREADS:
                    return OpenBlas(linked, name)
    return None
