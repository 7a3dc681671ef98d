"""The one launcher. A kernel is a worker that claims items from a counter; a `prange` runs one on each thread.

Results never depend on who claims what, so any call may run on the calling thread alone. It does so when it is
small, when another Python thread has the pool, in a forked child, and while the cores are busy with other work.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numkv.cpu.claims import Queue
from numkv.cpu.jit import call, compile_address, compile_entry
from numkv.cpu.memory import Scratch
from numkv.cpu.structs import I64, Floats, Ints, address_of, local

THREADS: int = numba.config.NUMBA_NUM_THREADS
PARALLEL_NANOSECONDS = 60_000  # below this, waking the pool costs more than it saves

# An idle OpenMP thread spins for milliseconds by default, on a core that the BLAS call after ours needs.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
_MOST_CREDIT_SECONDS = 0.02
_REST_PER_SECOND_LOST = 50
_LONGEST_REST_SECONDS = 2.0
_PAGE_FLOATS = 1024


@intrinsic
def _ticks(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        clock = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, []), "llvm.readcyclecounter")
        return builder.call(clock, [])

    return types.int64(), generate


def _run_team(worker: int, job: Queue, queue: Queue, scratch: Floats, pitch: int, threads: int, ticks: Ints) -> None:
    """`job` stands for a reference to any struct. Leaves each thread's busy time in `ticks`, then the whole time."""
    launched = _ticks()
    for thread in numba.prange(threads):
        started = _ticks()
        call(worker, job, queue, scratch + np.int64(thread) * pitch)
        ticks[thread] = _ticks() - started
    ticks[threads] = _ticks() - launched


def _enter(job: Any, worker: int, scratch: Floats, team: int, pitch: int, threads: int, ticks: Ints) -> None:
    queue = local(Queue)
    if address_of(ticks):
        call(team, worker, job, queue, scratch, pitch, threads, ticks)
    else:
        call(worker, job, queue, scratch)


def _inherited_openmp() -> bool:
    """Whether this is a forked child of a process with GNU OpenMP, whose first parallel region would kill it."""
    if sys.platform != "linux":
        return False
    try:
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return _forked
    return _forked or bool(flags & 0x40)  # PF_FORKNOEXEC also tells of a fork before numkv was imported


def _start_numba_threads() -> None:
    """Load Numba's threading layer with a brief spin, unless the user chose one. The environment is put back."""
    ours = {} if "OMP_WAIT_POLICY" in os.environ else {k: v for k, v in _BRIEF_SPIN.items() if k not in os.environ}
    os.environ.update(ours)
    try:
        numba.get_num_threads()
    finally:
        for name in ours:
            del os.environ[name]


class _Pool:
    """Numba's threads, used by one call at a time: its workqueue layer aborts the process on a second."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.resting_until = 0.0
        self._team: int | None = None
        self._credit = 0.0
        self._ticks = np.zeros(THREADS + 1, np.int64)

    def usable(self) -> bool:
        if self._team is None:
            if THREADS == 1 or _inherited_openmp():
                self._team = 0
            else:
                _start_numba_threads()
                self._team = compile_address(_run_team, parallel=True)
                self._credit = _MOST_CREDIT_SECONDS
        return self._team != 0

    def run(self, enter: Callable[..., None], job: tuple[Any, ...], worker: int, scratch_floats: int) -> None:
        pitch = -(-scratch_floats // _PAGE_FLOATS) * _PAGE_FLOATS
        scratch = _scratch.reserve(pitch * THREADS)
        started = time.perf_counter()
        enter(job, worker, scratch, self._team, pitch, THREADS, self._ticks)
        self._settle(started, time.perf_counter())

    def _settle(self, started: float, ended: float) -> None:
        """Rest the pool once it has lost more time than it saved: threads that wait for a core stall the caller."""
        *busy, whole = self._ticks.tolist()
        if whole > 0:
            saved = (ended - started) * (sum(busy) / whole - 1)
            self._credit = min(self._credit + saved, _MOST_CREDIT_SECONDS)
            if self._credit < 0:
                self.resting_until = ended + min(-self._credit * _REST_PER_SECOND_LOST, _LONGEST_REST_SECONDS)
                self._credit = 0.0


_pool = _Pool()
_scratch = Scratch()
_forked = False


def _after_fork() -> None:
    global _pool, _forked
    _pool, _forked = _Pool(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Kernel:
    """Decorates `worker(job: SomeStruct, queue: Queue, scratch: Floats)`, which is compiled on its first launch."""

    def __init__(self, worker: Callable[..., None]) -> None:
        self._worker = worker
        self._compiled: tuple[Callable[..., None], int] | None = None

    def compile(self) -> tuple[Callable[..., None], int]:
        if self._compiled is None:
            self._compiled = compile_entry(_enter, get_type_hints(self._worker)["job"]), compile_address(self._worker)
        return self._compiled

    def launch(self, job: tuple[Any, ...], nanoseconds: float, scratch_floats: int = 0) -> None:
        """`nanoseconds` is a rough time on one thread. Each thread gets `scratch_floats` of aligned, unset memory."""
        enter, worker = self._compiled or self.compile()
        if nanoseconds >= PARALLEL_NANOSECONDS and time.perf_counter() >= _pool.resting_until:
            pool = _pool
            if pool.lock.acquire(blocking=False):
                try:
                    if pool.usable():
                        pool.run(enter, job, worker, scratch_floats)
                        return
                finally:
                    pool.lock.release()
        enter(job, worker, _scratch.reserve(scratch_floats) if scratch_floats else None, 0, 0, 1, None)
