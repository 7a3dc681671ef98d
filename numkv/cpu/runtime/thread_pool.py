"""The one launcher. A kernel is a worker that takes items from a queue; a pool runs one on each of its threads.

Results never depend on who takes what, so any call may run on the calling thread alone. It does so when it is
small, when another Python thread has the pool, and while the cores are busy with other work. The pool is OpenBLAS's
threads while those are awake, else Numba's, or where these are not safe, threads that are started for the call.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from numkv.core import forks
from numkv.cpu.compiler.jit import compile_address, compile_callback
from numkv.cpu.runtime import numba_threads, workers
from numkv.cpu.runtime.memory import Scratch
from numkv.cpu.runtime.openblas import find_openblas, report_clock
from numkv.cpu.runtime.workers import LaunchPlan, whole_pages

THREADS = numba_threads.THREADS
PARALLEL_NANOSECONDS = 60_000  # below this, waking the pool costs more than it saves

_HAS_PTHREADS = os.name == "posix"
_MOST_CREDIT_SECONDS = 0.02
_REST_PER_SECOND_LOST = 50
_LONGEST_REST_SECONDS = 2.0
# Our own jobs keep OpenBLAS's threads awake too, so now and then we leave them for longer than they spin.
_BORROW_SECONDS = 5.0
_BLAS_SPIN_SECONDS = 0.15

Enter = Callable[[Any, Any, np.ndarray | None, np.ndarray | None], Any]  # two arguments of its own, scratch and pool


def _pool(*, run: int = 0, spawn: int = 0, main: int) -> np.ndarray:
    pool = np.zeros(workers.BUSY + THREADS, np.int64)
    pool[workers.RUN], pool[workers.SPAWN], pool[workers.MAIN] = run, spawn, main
    return pool


def _numba_pool() -> np.ndarray:
    return _pool(run=compile_address(workers.run_on_numba, parallel=True), main=compile_address(workers.thread_main))


def _passing_pool() -> np.ndarray:
    return _pool(run=compile_address(workers.run_on_new_threads), main=compile_callback(workers.thread_main))


def compile_pools() -> None:
    """Those that this process may never use, too."""
    if numba_threads.start():
        _numba_pool()
    if _HAS_PTHREADS:
        _passing_pool()
    if find_openblas():
        compile_callback(report_clock)


class _Scheduler:
    """The threads. Only the holder of `_lock` uses them."""

    def __init__(self, forked: bool = False) -> None:
        self.resting_until = 0.0
        self._borrowing_until = self._blas_asleep_at = 0.0
        self._credit = _MOST_CREDIT_SECONDS
        self._blas, self._layer = find_openblas(), numba_threads.Layer(forked)
        self._own: np.ndarray | None = None
        self._passing: np.ndarray | None = None
        self._borrowed: np.ndarray | None = None

    def _own_pool(self, nanoseconds: float) -> np.ndarray | None:
        if self._layer.is_safe():
            if self._own is None:
                self._own = _numba_pool()
            self._own[workers.SIZE] = _threads
            return self._own
        size = min(_threads, int(nanoseconds / PARALLEL_NANOSECONDS))  # each has to earn its start
        if size < 2 or not _HAS_PTHREADS:
            return None
        if self._passing is None:
            self._passing = _passing_pool()
        self._passing[workers.SIZE] = size
        return self._passing

    def _blas_pool(self, now: float) -> np.ndarray | None:
        """OpenBLAS's threads, if the program keeps them awake and there are about as many as we would use."""
        blas = self._blas
        if blas is None or self._borrowing_until <= now < self._blas_asleep_at:
            return None
        if now >= self._borrowing_until and blas.is_watched() and not blas.is_spinning():
            return None
        size = min(blas.threads(), _threads)
        if size < 2 or 2 * size <= _threads or not blas.has_workers():
            return None
        if not blas.is_watched():
            blas.watch()
            self._blas = blas if blas.is_watched() else None
            self._blas_asleep_at = time.perf_counter() + _BLAS_SPIN_SECONDS
            return None
        if now >= self._borrowing_until:
            self._borrowing_until = now + _BORROW_SECONDS
        if self._borrowed is None:
            self._borrowed = _pool(spawn=blas.spawn_address, main=compile_callback(workers.thread_main))
        self._borrowed[workers.SIZE] = size
        return self._borrowed

    def choose(self, nanoseconds: float) -> np.ndarray | None:
        now = time.perf_counter()
        if (pool := self._blas_pool(now)) is not None:
            return pool
        is_crowded = now < self.resting_until or now + nanoseconds * 1e-9 < self._blas_asleep_at
        return None if is_crowded else self._own_pool(nanoseconds)

    def run(self, pool: np.ndarray, enter: Enter, first: Any, second: Any, plan: LaunchPlan) -> Any:
        pool[workers.ELAPSED] = 0  # a replay may decline
        scratch = scratch_memory.reserve(plan.shared_floats + whole_pages(plan.scratch_floats) * THREADS)
        started = time.perf_counter()
        result = enter(first, second, scratch, pool)
        self._settle(pool, started, time.perf_counter())
        return result

    def _settle(self, pool: np.ndarray, started: float, ended: float) -> None:
        """Rest the pool once it has lost more time than it saved: threads that wait for a core stall the caller."""
        words = pool.tolist()
        if words[workers.SPAWN]:
            self._blas_asleep_at = ended + _BLAS_SPIN_SECONDS
        elif started < self._blas_asleep_at:
            return  # what it lost to threads that we woke says nothing of later calls
        if words[workers.ELAPSED] > 0:
            busy = sum(words[workers.BUSY : workers.BUSY + words[workers.SIZE]])
            saved = (ended - started) * (busy / words[workers.ELAPSED] - 1)
            self._credit = min(self._credit + saved, _MOST_CREDIT_SECONDS)
            if self._credit < 0:
                self.resting_until = ended + min(-self._credit * _REST_PER_SECOND_LOST, _LONGEST_REST_SECONDS)
                self._credit = self._borrowing_until = 0.0


_scheduler = _Scheduler()
_lock = threading.RLock()  # a signal handler may fork, or call a kernel, on the thread that holds it
scratch_memory = Scratch()
_threads = THREADS


def get_num_threads() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """It waits for the call that has the pool."""
    global _threads
    _threads = count
    with _lock:
        pass


def _after_fork() -> None:
    global _scheduler
    _scheduler = _Scheduler(forked=True)


# OpenBLAS ends its threads before a fork and at exit, and can hang if one is running a job.
forks.hold_during_forks(_lock)
atexit.register(set_num_threads, 1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(enter: Enter, first: Any, second: Any, plan: LaunchPlan, nanoseconds: float) -> Any:
    """Call `enter` with scratch and, if `nanoseconds` on one thread are worth it, a pool."""
    if nanoseconds >= PARALLEL_NANOSECONDS and _threads > 1 and not forks.pending:  # a busy loop would starve a fork
        try:
            if _lock.acquire(False) and _threads > 1 and (pool := _scheduler.choose(nanoseconds)) is not None:
                return _scheduler.run(pool, enter, first, second, plan)
        finally:
            # Asking first whether we hold it would leave a gap for a KeyboardInterrupt, which would keep it held.
            try:  # noqa: SIM105
                _lock.release()
            except RuntimeError:
                pass
    floats = plan.shared_floats + plan.scratch_floats
    return enter(first, second, scratch_memory.reserve(floats) if floats else None, None)
