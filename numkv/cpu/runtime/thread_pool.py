"""The one launcher. A kernel is a worker that takes items from a queue; a pool runs one on each of its threads.

Results never depend on who takes what, so any call may run on the calling thread alone. It does so when it is
small, when another Python thread has the pool, and when the system has no thread to give. The pool is another
library's threads while those are awake, and otherwise numkv's own.
"""

import atexit
import functools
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

_OWNERS = {workers.OWN: "numkv", workers.OPENBLAS: "OpenBLAS", workers.OPENMP: "OpenMP"}

Enter = Callable[[np.ndarray | None, np.ndarray | None, Any, Any], Any]  # scratch, pool, and two arguments of its own

kernel_names: dict[int, str] = {}  # by the address of the worker


def compile_pools() -> None:
    """Those that this process may never use, too."""
    compile_address(own_threads.run)
    compile_callback(own_threads.serve)
    compile_callback(workers.thread_main)
    if hasattr(time, "pthread_getcpuclockid"):
        compile_callback(report_clock)


@functools.cache
def _pool(kind: int, spawn: int, size: int, mailboxes: int = 0) -> np.ndarray:
    return np.array([kind, spawn, size, mailboxes, compile_callback(workers.thread_main)], np.int64)


class _Scheduler:
    """The threads. Only the holder of `_lock` uses them."""

    def __init__(self) -> None:
        self.lenders: Callable[[], list[Lender]] = Lenders() if strategy.chosen() == strategy.SHARED else list
        self._own: own_threads.OwnThreads | None = None

    def choose(self) -> np.ndarray | None:
        for lender in self.lenders():
            if size := lender.lend(_threads):
                return _pool(lender.kind, lender.spawn_address, size)
        if self._own is None:
            self._own = own_threads.OwnThreads(THREADS)
        size = self._own.grow(_threads)
        return _pool(workers.OWN, self._own.spawn_address, size, self._own.mailboxes) if size > 1 else None

    def run(self, pool: np.ndarray, enter: Enter, first: Any, second: Any, plan: LaunchPlan) -> Any:
        scratch = scratch_memory.reserve(plan.shared_floats + whole_pages(plan.scratch_floats) * THREADS)
        result = enter(scratch, pool, first, second)
        if not muted:
            _log(plan, f"{pool[workers.SIZE]} of {_OWNERS[pool[workers.KIND]]}'s threads")
        return result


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


def run(plan: LaunchPlan, nanoseconds: float, enter: Enter, first: Any, second: Any) -> Any:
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
    result = enter(scratch_memory.reserve(floats) if floats else None, None, first, second)
    if not muted:
        _log(plan, "the calling thread")
    return result
