"""The launcher: the same bits on any number of threads, and no way for threads or fork to end the process."""

import ctypes
import logging
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run
from support.workout import Decode, Workout

import numkv
from numkv.core import log, strategy
from numkv.cpu.compiler.jit import call_c
from numkv.cpu.compiler.structs import Floats, Ints, MutableStruct
from numkv.cpu.runtime import thread_pool
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, count_up, dequeue

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")


@pytest.fixture(autouse=True)
def _serial_blas(monkeypatch):
    """Otherwise a short subprocess would end before it has used numkv's own threads."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def expected():
    return Workout().digest()


@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_same_bits_on_any_number_of_threads(expected, count):
    code = "from support.workout import Workout, numkv; print(Workout().digest(), numkv.get_num_threads())"
    assert run(code, NUMBA_NUM_THREADS=count).split() == [expected, str(count)]


def test_calls_from_several_python_threads(expected):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from support.workout import Workout
        workout = Workout()
        with ThreadPoolExecutor(4) as pool:
            print(*set(pool.map(lambda _: workout.digest(), range(24))))
    """
    assert run(code, NUMBA_NUM_THREADS=2) == expected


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
@pytest.mark.parametrize(
    "before",
    ["", "Workout().digest()", USE_PRANGE, KEEP_BUSY],
    ids=["unused", "used", "only the program used Numba's threads", "in use by another thread"],
)
def test_parent_and_child_work_after_a_fork(expected, before):
    assert run(FORK.format(before=before), NUMBA_NUM_THREADS=2).split() == [expected] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_a_large_call_starts_threads_and_none_loads_openmp_or_numbas_layer():
    code = """
        import os, time, numba, numkv, pytest
        from support.workout import Decode
        environment, before = dict(os.environ), set(os.listdir("/proc/self/task"))

        def started(count):
            while len(set(os.listdir("/proc/self/task")) - before) != count:  # the compiler's thread takes time to end
                assert time.process_time() < 120

        Decode(length=64).check()
        started(0)
        Decode().check()
        started(2)
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()
        print("libgomp" in open("/proc/self/maps").read(), dict(os.environ) == environment)
    """
    assert run(code, NUMBA_NUM_THREADS=3) == "False True"


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets x86's MXCSR")
@pytest.mark.parametrize("bits", [0x8040, 0x4000, 0x6000], ids=["flush to zero", "round up", "round to zero"])
def test_the_callers_floating_point_mode_changes_no_bit_and_stays(pool, bits):
    libm, (usual, changed, after) = ctypes.CDLL("libm.so.6"), ((ctypes.c_uint32 * 8)() for _ in range(3))
    calls = Decode(), Decode(length=16)
    for decode in calls:
        keys = decode.cache.key_cache.astype(np.float32)
        decode.cache = numkv.PagedCache(keys, keys * np.float32(1e-37))
        decode.expected = decode.run()
        assert decode.expected.all()
    libm.fegetenv(usual), libm.fegetenv(changed)
    changed[7] |= bits
    libm.fesetenv(changed)
    try:
        for decode in calls * 20:
            decode.check()
        libm.fegetenv(after)
    finally:
        libm.fesetenv(usual)
    assert after[7] >> 6 == changed[7] >> 6  # the low bits are flags


def test_the_logger_names_each_launch_from_the_moment_that_it_is_on_until_it_is_off(pool, caplog):
    decode, key = Decode(), np.ones((1, 2, 64), np.float32)
    threads = f"{min(2, thread_pool.THREADS)} of numkv's threads".replace("1 of numkv's threads", "the calling thread")
    numkv.set_num_threads(min(2, thread_pool.THREADS))

    def messages():
        caplog.clear()
        for _ in range(3):  # the first is checked, and the others are replayed
            numkv.write_kv(key, key, decode.cache, decode.batch)
            decode.run()
        with pytest.raises(numkv.ShapeError):
            numkv.write_kv(key[:, :1], key, decode.cache, decode.batch)
        with pytest.raises(numkv.ShapeError):
            numkv.paged_attention(decode.query[:, :3], decode.cache, decode.batch)
        return caplog.messages

    assert messages() == []
    assert log.muted
    for name in "numkv", None:
        with caplog.at_level(logging.DEBUG, name):
            said = ["transfer_tokens ran on the calling thread", f"decode ran on {threads}"]
            assert messages() == [f"{each} (strategy {strategy.chosen()})" for each in said] * 3
        assert messages() == []


class Tally(MutableStruct):
    counts: Ints
    items: int
    awaited: int


@Kernel
def tally(job: Tally, queue: Queue, scratch: Floats) -> None:
    count_up(job.counts + job.items)
    for _ in range(10**5):  # or the caller could finish before another thread has joined
        if job.counts[job.items] < job.awaited:
            call_c("usleep", 100)
    for item in dequeue(queue, job.items, 1):
        count_up(job.counts + item)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(thread_pool, "_scheduler", thread_pool._Scheduler())
    monkeypatch.setattr(thread_pool, "_threads", thread_pool.THREADS)
    thread_pool._scheduler.lenders = list
    return thread_pool._scheduler


def workers_in_a_launch(nanoseconds, awaited=1):
    counts = np.zeros(1001, np.int64)
    tally.launch(Tally(counts=counts, items=1000, awaited=awaited), nanoseconds)
    assert (counts[:-1] == 1).all()
    return counts[-1]


def test_every_item_is_taken_once_by_one_thread_or_by_all(pool):
    assert workers_in_a_launch(0) == 1
    with thread_pool._lock, ThreadPoolExecutor(1) as other:
        assert other.submit(workers_in_a_launch, 1e9).result() == 1
    assert workers_in_a_launch(1e9, thread_pool.THREADS) == thread_pool.THREADS


def test_set_num_threads_limits_every_later_call(pool, monkeypatch):
    monkeypatch.setattr(thread_pool, "THREADS", 20)  # so that threads wake each other
    for count in 1, 2, 20, 9, 10:
        numkv.set_num_threads(np.int8(count))
        with ThreadPoolExecutor(1) as other:
            assert other.submit(workers_in_a_launch, 1e9, count).result() == numkv.get_num_threads() == count


@pytest.mark.parametrize("count", [0, -1, thread_pool.THREADS + 1, 2**70, 1.0, True, None, "1"])
def test_a_refused_thread_count_changes_nothing(pool, count):
    with pytest.raises(numkv.BoundsError if type(count) is int else numkv.DTypeError, match="count is"):
        numkv.set_num_threads(count)
    assert numkv.get_num_threads() == thread_pool.THREADS
