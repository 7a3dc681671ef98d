"""The threads of NumPy's OpenBLAS and of GNU OpenMP (torch's), to run kernels on while they are awake.

After a matmul they spin without yielding, so any other pool has to fight them for the cores. Each library exports a
function that runs a caller's code on them. No setting is changed. Every use of their private symbols is here, and
where one is missing, those threads are not borrowed.
"""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
from pathlib import Path

from numkv.core.headroom import thread_room
from numkv.cpu.compiler.jit import call_c, compile_callback
from numkv.cpu.compiler.numpy_internals import linked_libraries
from numkv.cpu.compiler.structs import Ints
from numkv.cpu.runtime import workers
from numkv.cpu.runtime.work_queue import count_up

# Our own jobs keep the threads awake too, so now and then we leave them for longer than they spin.
_BORROW_SECONDS, _SPIN_SECONDS = 5.0, 0.15
_PTHREADS = 1  # as `openblas_get_parallel` names that build
_OPENBLAS_NAMES = "scipy_openblas_{}64_", "scipy_openblas_{}", "openblas_{}64_", "openblas_{}"
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def report_clock(clocks: Ints) -> None:
    """Not in Python: a worker that waited for the GIL would deadlock with a BLAS call that holds it."""
    call_c("pthread_getcpuclockid", call_c("pthread_self"), clocks + 1 + count_up(clocks))


class Lender:
    """A library with a pool of threads."""

    kind: int  # how `workers.start` calls `spawn`

    def __init__(self, spawn: "ctypes._NamedFuncPointer") -> None:
        self.spawn, self.spawn_address = spawn, ctypes.cast(spawn, ctypes.c_void_p).value or 0
        self._clock: int | None = None  # the CPU time of one worker
        self._borrowing_until = self._next_look = 0.0

    def threads(self) -> int:
        """How many can be used safely now, with the caller."""
        raise NotImplementedError

    def _run(self, main: ctypes.c_void_p, argument: object, threads: int) -> None:
        raise NotImplementedError

    def watch(self, threads: int) -> None:
        """Learn a worker's clock. This wakes it."""
        clocks = (ctypes.c_int64 * (1 + threads))()
        self._run(ctypes.c_void_p(compile_callback(report_clock)), clocks, threads)
        others = {ctypes.c_int(each).value for each in clocks[1:]} - {0}
        self._clock = max(others - {time.pthread_getcpuclockid(threading.get_ident())}, default=None)
        self._next_look = math.inf if self._clock is None else time.perf_counter() + _SPIN_SECONDS

    def is_spinning(self) -> bool:
        if self._clock is not None:
            try:
                return time.clock_gettime_ns(self._clock) < time.clock_gettime_ns(self._clock)
            except OSError:  # that worker has been replaced
                self._clock = None
        return False

    def lend(self, wanted: int) -> int:
        """How many threads to use: none, unless the program keeps them awake and there are about enough."""
        now = time.perf_counter()
        if self._borrowing_until <= now < self._next_look or (self._clock is not None and not self.is_spinning()):
            return 0  # their pools wait for every thread, so one that has no core would stall the call
        threads = self.threads()
        if threads < 2 or 2 * threads <= wanted:
            return 0
        if self._clock is None:
            self.watch(threads)
            return 0
        if now >= self._borrowing_until:
            self._borrowing_until = now + _BORROW_SECONDS
            self._next_look = self._borrowing_until + _SPIN_SECONDS
        return min(threads, wanted)


class OpenBlas(Lender):
    kind = workers.OPENBLAS

    def __init__(self, library: ctypes.CDLL, pattern: str) -> None:
        super().__init__(library.gotoblas_pthread)
        self._threads = library[pattern.format("get_num_threads")]
        self._has_workers = ctypes.c_int.in_dll(library, "blas_server_avail")

    def threads(self) -> int:
        if self._has_workers.value:
            return int(self._threads())
        self._clock = None  # a fork ends them in both processes, until the next matmul
        return 0

    def _run(self, main: ctypes.c_void_p, argument: object, threads: int) -> None:
        self.spawn(2, main, argument, 0)  # every threaded call uses the first worker


class OpenMp(Lender, threading.local):
    """Each calling thread has a team of its own. Asking for fewer than all of it would end the others."""

    kind = workers.OPENMP

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library.GOMP_parallel)
        self._threads, self._team = library.omp_get_max_threads, 1

    def threads(self) -> int:
        team = int(self._threads())
        if team > self._team and thread_room() < 2 * team:  # OpenMP ends the process if it cannot start a thread
            self._borrowing_until, self._next_look = 0.0, time.perf_counter() + _BORROW_SECONDS
            return 0
        self._team = team
        return team

    def _run(self, main: ctypes.c_void_p, argument: object, threads: int) -> None:
        self.spawn(main, argument, threads, 0)


def _find_openblas() -> OpenBlas | None:
    """None if NumPy has another BLAS, or one that is built on OpenMP."""
    if library := linked_libraries():
        for pattern in _OPENBLAS_NAMES:
            with contextlib.suppress(AttributeError, ValueError):
                if library[pattern.format("get_parallel")]() == _PTHREADS:
                    return OpenBlas(library, pattern)
    return None


def _find_openmp() -> OpenMp | None:
    """None unless the program has loaded it. After a fork, even before numkv's import, it would wait for ever."""
    with contextlib.suppress(OSError, AttributeError):
        if not int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return OpenMp(ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD))
    return None


class Lenders:
    """Those that the process has."""

    def __init__(self) -> None:
        self._found: dict[object, Lender] = {}
        self._modules = 0

    def __call__(self) -> list[Lender]:
        if self._modules != len(sys.modules) and hasattr(time, "pthread_getcpuclockid"):  # an import may bring one
            self._modules = len(sys.modules)
            for find in _find_openblas, _find_openmp:
                if find not in self._found and (lender := find()):
                    self._found[find] = lender
        return list(self._found.values())
