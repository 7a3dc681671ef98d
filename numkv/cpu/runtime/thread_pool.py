"""The one launcher. A kernel is a worker that claims items from a counter; a team runs one on each of its threads.

Results never depend on who claims what, so any call may run on the calling thread alone. It does so when it is
small, when another Python thread has the pool, and while the cores are busy with other work. The team is OpenBLAS's
threads while those are awake, else Numba's, or where these are not safe, threads that are started for the call.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from numkv.core import forks
from numkv.cpu.compiler.jit import compile_address, compile_callback, compile_entry
from numkv.cpu.compiler.structs import Floats, Ints, address_of, copy_struct
from numkv.cpu.runtime import numba_threads, workers
from numkv.cpu.runtime.memory import Scratch
from numkv.cpu.runtime.openblas import find_openblas, report_clock
from numkv.cpu.runtime.workers import Needs, whole_pages

THREADS = numba_threads.THREADS
PARALLEL_NANOSECONDS = 60_000  # below this, waking the pool costs more than it saves

_HAS_PTHREADS = os.name == "posix"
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
        workers.start(needs, job, scratch, team)
    else:
        copy_struct(address_of(scratch), job)


def _team(*, run: int = 0, spawn: int = 0, member: int) -> np.ndarray:
    team = np.zeros(workers.BUSY + THREADS, np.int64)
    team[workers.RUN], team[workers.SPAWN], team[workers.MEMBER] = run, spawn, member
    return team


def _numba_team() -> np.ndarray:
    return _team(run=compile_address(workers.run_on_numba, parallel=True), member=compile_address(workers.member))


def _passing_team() -> np.ndarray:
    return _team(run=compile_address(workers.run_on_new_threads), member=compile_callback(workers.member))


def compile_teams() -> None:
    """Those that this process may never use, too."""
    if numba_threads.start():
        _numba_team()
    if _HAS_PTHREADS:
        _passing_team()
    if find_openblas():
        compile_callback(report_clock)


class _Pool:
    """The threads. Only the holder of `_lock` uses them."""

    def __init__(self, forked: bool = False) -> None:
        self.resting_until = 0.0
        self._borrowing_until = self._blas_asleep_at = 0.0
        self._credit = _MOST_CREDIT_SECONDS
        self._blas, self._layer = find_openblas(), numba_threads.Layer(forked)
        self._own: np.ndarray | None = None
        self._passing: np.ndarray | None = None
        self._borrowed: np.ndarray | None = None

    def _own_team(self, nanoseconds: float) -> np.ndarray | None:
        if self._layer.is_safe():
            if self._own is None:
                self._own = _numba_team()
            self._own[workers.SIZE] = _threads
            return self._own
        size = min(_threads, int(nanoseconds / PARALLEL_NANOSECONDS))  # each has to earn its start
        if size < 2 or not _HAS_PTHREADS:
            return None
        if self._passing is None:
            self._passing = _passing_team()
        self._passing[workers.SIZE] = size
        return self._passing

    def _blas_team(self, now: float) -> np.ndarray | None:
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
            self._borrowed = _team(spawn=blas.spawn_address, member=compile_callback(workers.member))
        self._borrowed[workers.SIZE] = size
        return self._borrowed

    def choose(self, nanoseconds: float) -> np.ndarray | None:
        now = time.perf_counter()
        if (team := self._blas_team(now)) is not None:
            return team
        is_crowded = now < self.resting_until or now + nanoseconds * 1e-9 < self._blas_asleep_at
        return None if is_crowded else self._own_team(nanoseconds)

    def run(self, team: np.ndarray, enter: Enter, first: Any, second: Any, needs: Needs) -> Any:
        team[workers.ELAPSED] = 0  # a replay may decline
        scratch = _scratch.reserve(needs.shared_floats + whole_pages(needs.scratch_floats) * THREADS)
        started = time.perf_counter()
        result = enter(first, second, scratch, team)
        self._settle(team, started, time.perf_counter())
        return result

    def _settle(self, team: np.ndarray, started: float, ended: float) -> None:
        """Rest the pool once it has lost more time than it saved: threads that wait for a core stall the caller."""
        words = team.tolist()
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


_pool = _Pool()
_lock = threading.RLock()  # a signal handler may fork, or call a kernel, on the thread that holds it
_scratch = Scratch()
_threads = THREADS
kernels: list["Kernel"] = []


def get_num_threads() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """It waits for the call that has the pool."""
    global _threads
    _threads = count
    with _lock:
        pass


def _after_fork() -> None:
    global _pool
    _pool = _Pool(forked=True)


# OpenBLAS ends its threads before a fork and at exit, and can hang if one is running a job.
forks.hold_during_forks(_lock)
atexit.register(set_num_threads, 1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(enter: Enter, first: Any, second: Any, needs: Needs, nanoseconds: float) -> Any:
    """Call `enter` with scratch and, if `nanoseconds` on one thread are worth it, a team."""
    if nanoseconds >= PARALLEL_NANOSECONDS and _threads > 1 and not forks.pending:  # a busy loop would starve a fork
        try:
            if _lock.acquire(False) and _threads > 1 and (team := _pool.choose(nanoseconds)) is not None:
                return _pool.run(team, enter, first, second, needs)
        finally:
            # Asking first whether we hold it would leave a gap for a KeyboardInterrupt, which would keep it held.
            try:  # noqa: SIM105
                _lock.release()
            except RuntimeError:
                pass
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
        kernels.append(self)
        self.worker = worker
        self.struct: type = get_type_hints(worker)["job"]
        self._compiled: tuple[Enter, int] | None = None

    def compile(self) -> tuple[Enter, int]:
        if self._compiled is None:
            self._compiled = compile_entry(_enter, self.struct), compile_address(self.worker)
        return self._compiled

    def prepare(self, scratch_floats: int, shared_floats: int) -> None:
        """Do now whatever could make the launch run out of memory."""
        self.compile()
        _scratch.reserve(whole_pages(shared_floats) + whole_pages(scratch_floats) * THREADS)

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
