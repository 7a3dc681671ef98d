"""The launcher: the same bits on any number of threads, and no way for threads or fork to end the process."""

import ctypes.util
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run
from support.workout import Workout

import numkv
from numkv.cpu.compiler.structs import Floats, Ints, MutableStruct
from numkv.cpu.runtime import thread_pool, workers
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, count_up, dequeue

LAYERS = ["default", "workqueue"]  # the default is TBB if that is installed, and else OpenMP
LAYERS += ["omp"] * bool(ctypes.util.find_library("tbb"))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")


@pytest.fixture(autouse=True)
def _serial_blas(monkeypatch):
    """Otherwise a short subprocess would end before it has used Numba's threads."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def expected():
    return Workout().digest()


@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_same_bits_on_any_number_of_threads(expected, count):
    code = "from support.workout import Workout, numkv; print(Workout().digest(), numkv.get_num_threads())"
    assert run(code, NUMBA_NUM_THREADS=count).split() == [expected, str(count)]


def test_a_threading_layer_that_cannot_be_loaded_is_done_without(expected):
    code = """
        import sys
        sys.modules["numba.np.ufunc.omppool"] = None
        from support.workout import Workout
        print(Workout().digest())
    """
    assert run(code, NUMBA_THREADING_LAYER="omp", NUMBA_NUM_THREADS=2) == expected


@pytest.mark.parametrize("layer", LAYERS)
def test_calls_from_several_python_threads(expected, layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from support.workout import Workout
        workout = Workout()
        with ThreadPoolExecutor(4) as pool:
            print(*set(pool.map(lambda _: workout.digest(), range(24))))
    """
    assert run(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2) == expected


FORK = """
    import os
    from support.workout import Workout
    {before}
    if (child := os.fork()) == 0:
        print(Workout().digest(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    print(Workout().digest())
"""
USE_PRANGE = """import numba, numpy
    numba.njit(lambda x: x + 1, parallel=True)(numpy.ones(100))"""
KEEP_BUSY = """import threading, time
    Workout().digest()
    threading.Thread(target=lambda: [Workout().digest() for _ in range(5)]).start()
    time.sleep(0.05)"""


@needs_fork
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "before",
    ["", "Workout().digest()", USE_PRANGE, KEEP_BUSY],
    ids=["unused", "used", "only the program used Numba's threads", "in use by another thread"],
)
def test_parent_and_child_work_after_a_fork(expected, layer, before):
    assert run(FORK.format(before=before), NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2).split() == [expected] * 2


def test_starting_the_threads_leaves_the_environment_as_it_was():
    code = """
        import os, numba
        from support.workout import Workout
        before = dict(os.environ)
        Workout().digest()
        print(numba.threading_layer() in ("omp", "tbb", "workqueue"), dict(os.environ) == before)
    """
    assert run(code, NUMBA_NUM_THREADS=2) == "True True"


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's settings")
@pytest.mark.parametrize(("chosen", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_idle_openmp_threads_spin_briefly_unless_the_user_chose(chosen, spins):
    code = """
        import os
        os.dup2(1, 2)
        from support.workout import Workout
        Workout().digest()
    """
    unset = {"GOMP_SPINCOUNT": None, "OMP_WAIT_POLICY": None}
    output = run(code, OMP_DISPLAY_ENV="verbose", NUMBA_NUM_THREADS=2, **unset | chosen)
    assert f"GOMP_SPINCOUNT = '{spins}'" in output or "OPENMP" not in output  # Numba may have another layer.


def test_a_small_call_starts_no_threads():
    code = """
        import numba, numpy as np, numkv
        cache = numkv.PagedCache.allocate(16, 16, 3, 64)
        batch = numkv.Batch([range(16)], [256], block_size=16)
        key = np.ones((1, 3, 64), np.float32)
        numkv.write_kv(key, key, cache, batch)
        numkv.paged_attention(np.ones((1, 9, 64), np.float32), cache, batch)
        try:
            numba.threading_layer()
        except ValueError:
            print("not started")
    """
    assert run(code, NUMBA_NUM_THREADS=2) == "not started"


class Tally(MutableStruct):
    counts: Ints
    items: int


@Kernel
def tally(job: Tally, queue: Queue, scratch: Floats) -> None:
    count_up(job.counts + job.items)
    for item in dequeue(queue, job.items, 1):
        count_up(job.counts + item)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(thread_pool, "_scheduler", thread_pool._Scheduler())
    thread_pool._scheduler._blas = None
    return thread_pool._scheduler


def workers_in_a_launch(nanoseconds):
    counts = np.zeros(1001, np.int64)
    tally.launch(Tally(counts=counts, items=1000), nanoseconds)
    assert (counts[:-1] == 1).all()
    return counts[-1]


def test_every_item_is_taken_once_by_one_thread_or_by_all(pool):
    assert workers_in_a_launch(0) == 1
    with thread_pool._lock, ThreadPoolExecutor(1) as other:
        assert other.submit(workers_in_a_launch, 1e9).result() == 1
    assert workers_in_a_launch(1e9) == thread_pool.THREADS


@pytest.mark.parametrize("is_safe", [True, False], ids=["Numba's threads", "new threads"])
def test_set_num_threads_limits_every_later_call(pool, monkeypatch, is_safe):
    monkeypatch.setattr(thread_pool, "_threads", thread_pool.THREADS)
    monkeypatch.setattr(thread_pool, "_LONGEST_REST_SECONDS", 0)
    if not is_safe:
        pool._layer.is_safe = lambda: False
    for count in {1, min(2, thread_pool.THREADS), min(64, thread_pool.THREADS)}:
        numkv.set_num_threads(np.int8(count))
        with ThreadPoolExecutor(1) as other:
            assert other.submit(workers_in_a_launch, 1e9).result() == numkv.get_num_threads() == count


@pytest.mark.parametrize("count", [0, -1, thread_pool.THREADS + 1, 2**70, 1.0, True, None, "1"])
def test_a_refused_thread_count_changes_nothing(count):
    with pytest.raises(numkv.BoundsError if type(count) is int else numkv.DTypeError, match="count is"):
        numkv.set_num_threads(count)
    assert numkv.get_num_threads() == thread_pool.THREADS


def test_the_pool_rests_only_once_it_has_lost_more_than_it_saved(pool):
    def settle(seconds, busy_share):
        words = np.zeros(workers.BUSY + 2, np.int64)
        words[workers.SIZE], words[workers.ELAPSED], words[workers.BUSY :] = 2, 1000, 500 * busy_share
        now = time.perf_counter()
        pool._settle(words, now - seconds, now)

    settle(0.01, busy_share=2)
    settle(0.004, busy_share=0.1)
    assert pool.resting_until == 0
    settle(1.0, busy_share=0.1)
    assert pool.resting_until > 0
    pool.resting_until = float("inf")
    assert workers_in_a_launch(1e9) == 1
