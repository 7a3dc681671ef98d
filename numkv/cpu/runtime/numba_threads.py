"""Numba's threading layer: when it is safe to run on, and starting it with no effect on the rest of the program."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numba

from numkv.core.headroom import address_room

THREADS: int = numba.config.NUMBA_NUM_THREADS  # the most that Numba can start

# An idle OpenMP thread spins for milliseconds by default, on a core that the BLAS call after ours needs.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
_BYTES_PER_THREAD = 2**25  # a stack, with room to spare
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def _gnu_openmp(*, load: bool = False) -> ctypes.CDLL | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return ctypes.CDLL("libgomp.so.1", mode=0 if load else os.RTLD_NOLOAD)
    return None


def _started_layer() -> str | None:
    try:
        return str(numba.threading_layer())
    except ValueError:
        return None


def _was_forked() -> bool:
    """Also before numkv was imported."""
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Numba's start would settle multiprocessing's start method, and reset the OpenMP thread count that torch uses."""
    import multiprocessing

    ours = {} if "OMP_WAIT_POLICY" in os.environ else {k: v for k, v in _BRIEF_SPIN.items() if k not in os.environ}
    os.environ.update(ours)
    with contextlib.ExitStack() as afterwards:
        for name in ours:
            afterwards.callback(os.environ.pop, name, None)
        if multiprocessing.get_start_method(allow_none=True) is None:
            afterwards.callback(multiprocessing.set_start_method, None, force=True)
        if openmp := _gnu_openmp(load=numba.config.THREADING_LAYER in ("default", "omp")):
            afterwards.callback(openmp.omp_set_num_threads, openmp.omp_get_max_threads())
        yield


def start() -> str | None:
    """The layer's name, or None if the one that the user chose is not installed."""
    if _started_layer() is None:
        with _leaving_no_trace(), contextlib.suppress(ValueError):
            numba.get_num_threads()
    return _started_layer()


class Layer:
    """It ends the process in three cases: OpenMP or TBB after a fork, a thread that cannot be started, and two
    threads in the work queue at once.
    """

    def __init__(self, forked: bool) -> None:
        self._name: str | None = None
        self._is_lost = (forked or _was_forked()) and bool(_gnu_openmp() or _started_layer() in ("omp", "tbb"))
        self._caller = threading.local()  # OpenMP starts a team for each

    def is_safe(self) -> bool:
        if not hasattr(self._caller, "has_team"):
            if self._is_lost or address_room() < (THREADS + 4) * _BYTES_PER_THREAD:
                return False
            self._name = start()
            if self._name is None:
                self._is_lost = True
                return False
            self._caller.has_team = True
        # Another thread may be in a `prange` of the program's own.
        return self._name != "workqueue" or threading.active_count() == 1
