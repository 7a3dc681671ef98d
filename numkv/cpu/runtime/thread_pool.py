"""The one launcher. A kernel is a worker that takes items from a queue; a pool runs one on each of its threads.

Results never depend on who takes what, so any call may run on the calling thread alone. It does so when it is
small, when another Python thread has the pool, and while the cores are busy with other work. The pool is another
library's threads while those are awake, and otherwise numkv's own.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from numkv.core import forks, strategy
from numkv.core.headroom import cpu_quota
from numkv.core.log import logger, muted
from numkv.cpu.compiler.jit import compile_address, compile_callback
from numkv.cpu.runtime import own_threads, workers
from numkv.cpu.runtime.borrowed_threads import Lender, Lenders, report_clock
from numkv.cpu.runtime.memory import Scratch
from numkv.cpu.runtime.workers import LaunchPlan, whole_pages

THREADS: int = numba.config.NUMBA_NUM_THREADS  # the most that `set_num_threads` allows
PARALLEL_NANOSECONDS = 60_000  # below this, waking the pool costs more than it saves

_MOST_CREDIT_SECONDS = 0.02
_REST_PER_SECOND_LOST = 50
_LONGEST_REST_SECONDS = 2.0
_OWNERS = {workers.OWN: "numkv", workers.OPENBLAS: "OpenBLAS", workers.OPENMP: "OpenMP"}

Enter = Callable[[Any, Any, np.ndarray | None, np.ndarray | None], Any]  # two arguments of its own, scratch and pool

kernel_names: dict[int, str] = {}  # by the address of the worker


def compile_pools() -> None:
    """Those that this process may never use, too."""
    compile_address(own_threads.run)
    compile_callback(own_threads.serve)
    compile_callback(workers.thread_main)
    if hasattr(time, "pthread_getcpuclockid"):
        compile_callback(report_clock)


class _Scheduler:
    """The threads. Only the holder of `_lock` uses them."""

    def __init__(self) -> None:
        self.lenders: Callable[[], list[Lender]] = Lenders() if strategy.chosen() == strategy.SHARED else list
        self.resting_until = 0.0
        self._credit = _MOST_CREDIT_SECONDS
        self._own: own_threads.OwnThreads | None = None
        self._pools: dict[int, np.ndarray] = {}

    def _add_pool(self, kind: int, spawn: int, mailboxes: int = 0) -> None:
        pool = np.zeros(workers.BUSY + THREADS, np.int64)
        pool[: workers.SIZE] = kind, spawn, mailboxes, compile_callback(workers.thread_main)
        self._pools[kind] = pool

    def _sized(self, kind: int, size: int) -> np.ndarray:
        pool = self._pools[kind]
        pool[workers.SIZE] = size
        return pool

    def choose(self) -> np.ndarray | None:
        for lender in self.lenders():
            if size := lender.lend(_threads):
                if lender.kind not in self._pools:
                    self._add_pool(lender.kind, lender.spawn_address)
                return self._sized(lender.kind, size)
        if time.perf_counter() < self.resting_until:
            return None
        if self._own is None:
            own = own_threads.OwnThreads(THREADS)
            self._add_pool(workers.OWN, compile_address(own_threads.run), own.mailboxes)
            self._own = own
        size = self._own.grow(_threads)
        return self._sized(workers.OWN, size) if size > 1 else None

    def run(self, pool: np.ndarray, enter: Enter, first: Any, second: Any, plan: LaunchPlan) -> Any:
        pool[workers.ELAPSED] = 0  # a replay may decline
        scratch = scratch_memory.reserve(plan.shared_floats + whole_pages(plan.scratch_floats) * THREADS)
        started = time.perf_counter()
        result = enter(first, second, scratch, pool)
        ended, words = time.perf_counter(), pool.tolist()
        if words[workers.ELAPSED] > 0:
            self._settle(words, started, ended)
            if not muted:
                _log(plan, f"{words[workers.SIZE]} of {_OWNERS[words[workers.KIND]]}'s threads")
        return result

    def _settle(self, words: list[int], started: float, ended: float) -> None:
        """Rest the pool once it has lost more time than it saved: a thread that loses its core stalls the caller."""
        lenders = self.lenders()
        if words[workers.KIND] == workers.OWN and any(started < lender.woken_until for lender in lenders):
            return  # what it lost to threads that we woke says nothing of later calls
        busy = sum(words[workers.BUSY : workers.BUSY + words[workers.SIZE]])
        saved = (ended - started) * (busy / words[workers.ELAPSED] - 1)
        self._credit = min(self._credit + saved, _MOST_CREDIT_SECONDS)
        if self._credit < 0:
            self.resting_until = ended + min(-self._credit * _REST_PER_SECOND_LOST, _LONGEST_REST_SECONDS)
            self._credit = 0.0
            for lender in lenders:
                if lender.kind == words[workers.KIND]:
                    lender.give_back()


def _log(plan: LaunchPlan, threads: str) -> None:
    logger.debug("%s ran on %s (strategy %s)", kernel_names[plan.worker], threads, strategy.chosen())


def _default_threads() -> int:
    """More threads than a quota pays for would all be stopped for the rest of each period."""
    return THREADS if "NUMBA_NUM_THREADS" in os.environ else min(THREADS, cpu_quota() or THREADS)


_scheduler = _Scheduler()
_lock = threading.RLock()  # a signal handler may fork, or call a kernel, on the thread that holds it
scratch_memory = Scratch()
_threads = _default_threads()


def get_num_threads() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """It waits for the call that has the pool."""
    global _threads
    _threads = count
    with _lock:
        pass


def lender_names() -> list[str]:
    """The libraries whose threads may be borrowed."""
    return [_OWNERS[lender.kind] for lender in _scheduler.lenders()]


def _after_fork() -> None:
    global _scheduler
    _scheduler = _Scheduler()


# OpenBLAS ends its threads before a fork and at exit, and can hang if one is running a job.
forks.hold_during_forks(_lock)
atexit.register(set_num_threads, 1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(enter: Enter, first: Any, second: Any, plan: LaunchPlan, nanoseconds: float) -> Any:
    """Call `enter` with scratch and, if `nanoseconds` on one thread are worth it, a pool."""
    if nanoseconds >= PARALLEL_NANOSECONDS and _threads > 1 and not forks.pending:  # a busy loop would starve a fork
        try:
            if _lock.acquire(False) and _threads > 1 and (pool := _scheduler.choose()) is not None:
                return _scheduler.run(pool, enter, first, second, plan)
        finally:
            # Asking first whether we hold it would leave a gap for a KeyboardInterrupt, which would keep it held.
            try:  # noqa: SIM105
                _lock.release()
            except RuntimeError:
                pass
    floats = plan.shared_floats + plan.scratch_floats
    result = enter(first, second, scratch_memory.reserve(floats) if floats else None, None)
    if not muted and result is not False:
        _log(plan, "the calling thread")
    return result
