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
from typing import Any, NamedTuple, get_type_hints

import numba
import numpy as np

from numkv.cpu import teams
from numkv.cpu.jit import compile_address, compile_callback, compile_entry
from numkv.cpu.memory import Scratch
from numkv.cpu.openblas import find_openblas
from numkv.cpu.structs import Floats, Ints, address_of, copy_struct
from numkv.cpu.teams import Needs, whole_pages

THREADS: int = numba.config.NUMBA_NUM_THREADS  # the most that Numba can start
PARALLEL_NANOSECONDS = 60_000  # below this, waking the pool costs more than it saves

# An idle OpenMP thread spins for milliseconds by default, on a core that the BLAS call after ours needs.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
_MOST_CREDIT_SECONDS = 0.02
_REST_PER_SECOND_LOST = 50
_LONGEST_REST_SECONDS = 2.0
# Our own jobs keep OpenBLAS's threads awake too, so now and then we leave them for longer than they spin.
_BORROW_SECONDS = 5.0
_BLAS_SPIN_SECONDS = 0.15

Enter = Callable[[Any, Any, np.ndarray | None, np.ndarray | None], Any]  # two arguments of its own, scratch and team


def _enter(needs: Needs, job: Any, scratch: Floats, team: Ints) -> None:
    """Without a worker, the job is not run but copied to `scratch`."""
    if needs.worker:
        teams.start(needs, job, scratch, team)
    else:
        copy_struct(address_of(scratch), job)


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
    """The threads, used by one call at a time: Numba's workqueue layer aborts the process on a second."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a signal handler may fork on the thread that holds it
        self.resting_until = 0.0
        self._borrowing_until = self._blas_asleep_at = 0.0
        self._credit = _MOST_CREDIT_SECONDS
        self._blas = find_openblas()
        self._own: np.ndarray | None = None
        self._borrowed: np.ndarray | None = None

    def _numba_team(self) -> np.ndarray | None:
        if self._own is None:
            team = np.zeros(teams.BUSY + THREADS, np.int64)
            if not _inherited_openmp():
                _start_numba_threads()
                team[teams.RUN] = compile_address(teams.run_on_numba, parallel=True)
                team[teams.MEMBER] = compile_address(teams.member)
            self._own = team
        self._own[teams.SIZE] = _threads
        return self._own if self._own[teams.RUN] else None

    def _blas_team(self, now: float) -> np.ndarray | None:
        """OpenBLAS's threads, if the program keeps them awake and there are about as many as we would use."""
        blas = self._blas
        if blas is None or self._borrowing_until <= now < self._blas_asleep_at:
            return None
        if now >= self._borrowing_until and blas.is_watched() and not blas.is_spinning():
            return None
        size = min(blas.threads(), _threads)
        if 2 * size <= _threads:
            return None
        if not blas.is_watched():
            blas.watch()
            self._blas = blas if blas.is_watched() else None
            self._blas_asleep_at = time.perf_counter() + _BLAS_SPIN_SECONDS
            return None
        if now >= self._borrowing_until:
            self._borrowing_until = now + _BORROW_SECONDS
        if self._borrowed is None:
            team = np.zeros(teams.BUSY + THREADS, np.int64)
            team[teams.SPAWN], team[teams.MEMBER] = blas.spawn_address, compile_callback(teams.member)
            self._borrowed = team
        self._borrowed[teams.SIZE] = size
        return self._borrowed

    def choose(self, nanoseconds: float) -> np.ndarray | None:
        now = time.perf_counter()
        if (team := self._blas_team(now)) is not None:
            return team
        is_crowded = now < self.resting_until or now + nanoseconds * 1e-9 < self._blas_asleep_at
        return None if is_crowded else self._numba_team()

    def run(self, team: np.ndarray, enter: Enter, first: Any, second: Any, needs: Needs) -> Any:
        team[teams.ELAPSED] = 0  # a replay may decline
        scratch = _scratch.reserve(needs.shared_floats + whole_pages(needs.scratch_floats) * THREADS)
        started = time.perf_counter()
        result = enter(first, second, scratch, team)
        self._settle(team, started, time.perf_counter())
        return result

    def _settle(self, team: np.ndarray, started: float, ended: float) -> None:
        """Rest the pool once it has lost more time than it saved: threads that wait for a core stall the caller."""
        words = team.tolist()
        if words[teams.SPAWN]:
            self._blas_asleep_at = ended + _BLAS_SPIN_SECONDS
        elif started < self._blas_asleep_at:
            return  # what it lost to threads that we woke says nothing of later calls
        if words[teams.ELAPSED] > 0:
            busy = sum(words[teams.BUSY : teams.BUSY + words[teams.SIZE]])
            saved = (ended - started) * (busy / words[teams.ELAPSED] - 1)
            self._credit = min(self._credit + saved, _MOST_CREDIT_SECONDS)
            if self._credit < 0:
                self.resting_until = ended + min(-self._credit * _REST_PER_SECOND_LOST, _LONGEST_REST_SECONDS)
                self._credit = self._borrowing_until = 0.0


_pool = _Pool()
_scratch = Scratch()
_threads = THREADS
_forked = False


def get_num_threads() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    global _threads
    with _pool.lock:
        _threads = count


def _after_fork() -> None:
    global _pool, _forked
    _pool, _forked = _Pool(), True


if hasattr(os, "register_at_fork"):
    # OpenBLAS ends its threads before a fork, and can hang if one is running a job.
    os.register_at_fork(
        before=lambda: _pool.lock.acquire(), after_in_parent=lambda: _pool.lock.release(), after_in_child=_after_fork
    )


def run(enter: Enter, first: Any, second: Any, needs: Needs, nanoseconds: float) -> Any:
    """Call `enter` with scratch and, if `nanoseconds` on one thread are worth it, a team."""
    if nanoseconds >= PARALLEL_NANOSECONDS and _threads > 1:
        pool = _pool
        if pool.lock.acquire(blocking=False):
            try:
                if (team := pool.choose(nanoseconds)) is not None:
                    return pool.run(team, enter, first, second, needs)
            finally:
                pool.lock.release()
    floats = needs.shared_floats + needs.scratch_floats
    return enter(first, second, _scratch.reserve(floats) if floats else None, None)


class Launched(NamedTuple):
    """A launch that has run."""

    kernel: "Kernel"
    job: tuple[Any, ...]
    needs: Needs
    nanoseconds: float


class Kernel:
    """Decorates `worker(job: SomeStruct, queue: Queue, scratch: Floats)`, which is compiled on its first launch."""

    def __init__(self, worker: Callable[..., None]) -> None:
        self._worker = worker
        self.struct: type = get_type_hints(worker)["job"]
        self._compiled: tuple[Enter, int] | None = None

    def compile(self) -> tuple[Enter, int]:
        if self._compiled is None:
            self._compiled = compile_entry(_enter, self.struct), compile_address(self._worker)
        return self._compiled

    def launch(
        self,
        job: tuple[Any, ...],
        nanoseconds: float,
        scratch_floats: int = 0,
        shared_floats: int = 0,
        counters: int = 0,
    ) -> Launched:
        """`nanoseconds` is a rough time on one thread. Each thread gets `scratch_floats` of aligned, unset memory.

        All threads see `shared_floats` more at `queue.shared`, which start with `counters` zeroed int64.
        """
        enter, worker = self._compiled or self.compile()
        needs = Needs(worker, scratch_floats, whole_pages(shared_floats), counters)
        run(enter, needs, job, needs, nanoseconds)
        return Launched(self, job, needs, nanoseconds)

    def pack(self, job: tuple[Any, ...], words: np.ndarray) -> None:
        """Lay the job out in `words` as the worker sees it."""
        self.compile()[0]((0, 0, 0, 0), job, words, None)
