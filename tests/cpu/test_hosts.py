"""numkv as a guest: beside BLAS, torch and multiprocessing, through signals, forks and the interpreter's exit."""

import importlib.util
import os
import sys

import pytest
from support.processes import run
from support.workout import Workout

from numkv.cpu.runtime.borrowed_threads import _find_openblas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals and /proc")
needs_openblas = pytest.mark.skipif(
    _find_openblas() is None or len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2,
    reason="needs NumPy's own OpenBLAS, and two cores for it",
)
needs_torch = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
TWO_THREADS = {"NUMBA_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 2, "NUMKV_THREAD_STRATEGY": None}


@pytest.fixture(scope="module", autouse=True)
def expected():
    """It also leaves the kernels on disk for the subprocesses."""
    return Workout().digest()


# `pool_used()` makes a parallel call, checks its bits, and names the threads that ran it. A hang prints its stacks.
PRELUDE = """
    import faulthandler, os, signal, sys, threading, time
    faulthandler.dump_traceback_later(240, exit=True)
    import numpy as np, numkv
    from numkv.cpu.runtime import borrowed_threads, thread_pool, workers
    from support.workout import Decode
    decode, square, used, run_on = Decode(), np.ones((256, 256), np.float32), [], thread_pool._Scheduler.run

    def spy(scheduler, pool, *arguments):
        used.append(["own", "blas", "openmp"][pool[workers.KIND]])
        return run_on(scheduler, pool, *arguments)

    def pool_used():
        used.clear()
        decode.check()
        return used[-1] if used else "none"

    def after_matmul():
        assert (square @ square == 256).all()
        return pool_used()

    def until(call, wanted):
        while call() != wanted:
            pass

    def forever(call):
        threading.Thread(target=until, args=(call, "never"), daemon=True).start()

    def in_child(call):
        if (child := os.fork()) == 0:
            signal.alarm(240)
            call()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def always_borrow():
        # A worker that waits for a core does not look as if it spins.
        borrowed_threads.Lender.is_spinning = lambda _: True
        borrowed_threads._SPIN_SECONDS = 0

    thread_pool._Scheduler.run = spy
"""


def run_with_pools(code, **variables):
    return run(PRELUDE + code, quiet=True, **TWO_THREADS | variables)


@needs_openblas
def test_openblas_threads_are_borrowed_while_matmuls_keep_them_awake_and_within_their_limit():
    run_with_pools("""
    until(pool_used, "own")
    borrowed_threads._BORROW_SECONDS = 0.3
    until(after_matmul, "blas")
    until(pool_used, "own")

    always_borrow()
    import ctypes
    linked = ctypes.CDLL(np._core._multiarray_umath.__file__)
    names = [name.format("set_num_threads") for name in borrowed_threads._OPENBLAS_NAMES]
    limit = next(linked[name] for name in names if hasattr(linked, name))  # as threadpoolctl does
    until(after_matmul, "blas")
    limit(1)
    assert "blas" not in {after_matmul() for _ in range(20)}
    limit(5)
    until(after_matmul, "blas")
    assert thread_pool._scheduler.choose()[workers.SIZE] == 2
    numkv.set_num_threads(1)
    assert after_matmul() == "none"
    """)


@needs_openblas
def test_borrowing_stops_as_soon_as_the_workers_have_no_core():
    run_with_pools("""
    always_borrow()
    borrowed_threads._BORROW_SECONDS = 1000
    until(after_matmul, "blas")
    borrowed_threads.Lender.is_spinning = lambda _: False
    assert after_matmul() == "own"
    """)


def test_a_serial_openblas_is_never_borrowed():
    run_with_pools('    assert {after_matmul() for _ in range(20)} == {"own"}', OPENBLAS_NUM_THREADS=1)


@needs_openblas
def test_borrowing_beside_blas_calls_of_other_threads_which_may_hold_the_gil():
    run_with_pools("""
    import ctypes
    holding_gil = ctypes.PyDLL(np._core._multiarray_umath.__file__)
    forever(lambda: holding_gil.gotoblas_pthread(2, holding_gil.getpid, None, 0))
    forever(lambda: (square @ square).sum())
    blas = borrowed_threads._find_openblas()
    always_borrow()
    for _ in range(5):
        blas.watch(2)
        until(pool_used, "blas")
    os._exit(0)  # NumPy itself can hang at exit during a matmul
    """)


@needs_openblas
def test_forks_and_subprocesses_while_another_thread_borrows():
    run_with_pools("""
    import subprocess
    always_borrow()
    until(after_matmul, "blas")
    in_child(lambda: [pool_used(), until(after_matmul, "blas")])
    assert pool_used() != "blas" and not borrowed_threads._find_openblas().threads()  # numkv does not start them again
    forever(decode.check)
    for _ in range(3):
        square @ square
        used.clear()
        while "blas" not in used:
            time.sleep(0.001)
        subprocess.run(["true"], check=True)
        in_child(pool_used)
    """)


@pytest.mark.parametrize("threads", ["own", pytest.param("blas", marks=needs_openblas)])
def test_exit_while_daemon_threads_are_in_kernels(threads):
    code = f"""
    {"always_borrow()" * (threads == "blas")}
    until({"pool_used" if threads == "own" else "after_matmul"}, "{threads}")
    forever(decode.check), forever(decode.check)
    time.sleep(0.05)
    """
    run_with_pools(code)


def test_a_forked_child_of_any_thread_starts_threads_of_its_own():
    code = """
    until(pool_used, "own")
    in_child(lambda: [until(pool_used, "own"), in_child(lambda: until(pool_used, "own"))])
    from concurrent.futures import ThreadPoolExecutor
    ThreadPoolExecutor().submit(in_child, lambda: until(pool_used, "own")).result()
    until(pool_used, "own")
    """
    run_with_pools(code, OPENBLAS_NUM_THREADS=1)


def test_a_fork_while_another_thread_imports_the_back_end_or_compiles(expected):
    code = """
        import os, signal, sys, threading, time
        import numkv
        from support.workout import Workout

        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(240)
                print(Workout().digest(), flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        threading.Thread(target=numkv.PagedCache.allocate, args=(1, 1, 1, 1)).start()
        while "numba" not in sys.modules:
            time.sleep(0.001)
        fork()

        from numba.core.compiler_lock import global_compiler_lock
        compiling = threading.Event()
        threading.Thread(target=global_compiler_lock(lambda: [compiling.set(), time.sleep(0.2)])).start()
        compiling.wait()
        fork()
    """
    assert run(code, quiet=True, **TWO_THREADS).split() == [expected] * 2


def test_multiprocessing_in_each_start_method_after_use(expected):
    code = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from support.workout import Workout
        workout = Workout()
        workout.digest()
        multiprocessing.set_start_method("spawn")  # raises if something has settled it
        for method in multiprocessing.get_all_start_methods():
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                print(pool.submit(workout.digest).result(240))
    """
    assert run(code, quiet=True, **TWO_THREADS).split() == [expected] * 3


def test_beside_a_prange_of_another_thread_in_numbas_work_queue():
    code = """
    import numba
    assert pool_used() == "own"

    @numba.njit(parallel=True, nogil=True)
    def busy(count):
        total = 0.0
        for index in numba.prange(count):
            total += index**0.5
        return total

    busy(1)
    forever(lambda: busy(10**6))
    assert {pool_used() for _ in range(30)} == {"own"}
    os._exit(0)
    """
    run_with_pools(code, NUMBA_THREADING_LAYER="workqueue", OPENBLAS_NUM_THREADS=1)


def test_interrupts_anywhere_leave_the_threads_usable():
    code = """
    pool_used()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    thread_pool.PARALLEL_NANOSECONDS, small = 0, Decode(length=16)
    for delay in np.random.default_rng(0).uniform(1e-6, 1e-4, 3000):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                small.run()
        except KeyboardInterrupt:
            assert not thread_pool._lock._is_owned()

    signal.signal(signal.SIGALRM, lambda *_: [small.check(), signal.setitimer(signal.ITIMER_REAL, 0.002)])
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    assert {pool_used() for _ in range(30)} == {"own"}
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """
    run_with_pools(code, OPENBLAS_NUM_THREADS=1)


def test_compiling_survives_interrupts_a_small_stack_and_a_disabled_jit(tmp_path):
    code = """
        import signal, threading
        import numpy as np, numkv
        cache, key = numkv.PagedCache.allocate(1, 1, 1, 16), np.ones((1, 1, 16), np.float16)
        threading.stack_size(2**16)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts = 0
        while not cache.value_cache.all():
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                numkv.write_kv(key, key, cache, [0])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        numkv.write_kv(key, key, cache, [0])  # waits for whatever is still being compiled
        import gc, numba
        print(interrupts > 0, threading.stack_size(), gc.isenabled(), numba.config.DISABLE_JIT)
    """
    assert run(code, quiet=True, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1) == "True 65536 True 1"


def test_kernels_release_the_gil():
    run_with_pools("""
    numkv.set_num_threads(1)
    sys.setswitchinterval(1000)  # so only a thread that gives the GIL up lets another run
    cache, batch = numkv.PagedCache.allocate(1, 2**20, 1, 16), numkv.Batch([[0]], [2**20], block_size=2**20)
    query = np.ones((1, 4, 16), np.float32)
    out, calls = numkv.paged_attention(query, cache, batch), []
    worker = threading.Thread(
        target=lambda: [calls.append(numkv.paged_attention(query, cache, batch, out=out)) for _ in range(20)]
    )
    worker.start()
    assert len(calls) < 20
    """)


def test_small_thread_stacks(expected):
    code = """
        import threading
        from support.workout import Workout
        threading.stack_size(2**15)  # numkv's own threads get it too
        Workout().digest()
        threading.stack_size(2**16)
        threading.Thread(target=lambda: print(Workout().digest())).start()
    """
    assert run(code, quiet=True, **TWO_THREADS) == expected


@needs_torch
@pytest.mark.parametrize("first", ["import torch; torch.ones(10**6).sum()", "Workout().digest()"])
def test_beside_the_openmp_of_torch_whose_thread_count_stays(expected, first):
    code = f"""
        import os
        from support.workout import Workout
        {first}
        import torch
        before, digests = torch.get_num_threads(), set()
        for _ in range(3):
            assert torch.ones(10**6).sum() == 10**6
            digests.add(Workout().digest())
        assert torch.get_num_threads() == before <= 2
        if (child := os.fork()) == 0:
            os._exit(Workout().digest() not in digests)
        print(*digests, os.waitpid(child, 0)[1])
    """
    assert run(code, quiet=True, NUMBA_NUM_THREADS=3, OMP_NUM_THREADS=2).split() == [expected, "0"]


@needs_torch
def test_torchs_threads_are_borrowed_by_each_thread_that_can_have_a_team_but_not_after_a_fork():
    code = """
    assert pool_used() == "own"
    import torch
    from concurrent.futures import ThreadPoolExecutor
    always_borrow()
    until(pool_used, "openmp")
    numkv.set_num_threads(2)  # of a team of three
    assert pool_used() == "openmp"
    ThreadPoolExecutor(1).submit(until, pool_used, "openmp").result()
    in_child(lambda: os._exit({pool_used() for _ in range(5)} != {"own"}))

    borrowed_threads.thread_room = lambda: 1
    assert ThreadPoolExecutor(1).submit(lambda: {pool_used() for _ in range(5)}).result() == {"own"}

    keys = decode.cache.key_cache.astype(np.float32)
    decode.cache = numkv.PagedCache(keys, keys * np.float32(1e-36))
    decode.expected = decode.run()
    assert torch.set_flush_denormal(True)
    assert {pool_used() for _ in range(50)} == {"openmp"}
    """
    run_with_pools(code, NUMBA_NUM_THREADS=3, OMP_NUM_THREADS=3, MKL_DYNAMIC="false", OPENBLAS_NUM_THREADS=1)


def test_with_no_thread_to_be_had_a_second_thread_compiles_and_runs_alone():
    code = """
    import contextlib, ctypes, resource
    from concurrent.futures import ThreadPoolExecutor
    from numkv.cpu.compiler import disk_cache, jit

    def nothing(argument: int) -> None:
        pass

    with contextlib.suppress(OSError):
        ctypes.CDLL("libgomp.so.1")  # as torch does
    always_borrow()
    thread_pool.compile_pools()  # the user below may be unable to read files
    disk_cache.load, disk_cache.save = lambda name: None, lambda name, result: None
    jit.compile_address(nothing)
    second = ThreadPoolExecutor(1)
    second.submit(int).result()
    if os.getuid() == 0:  # the limit does not bind root
        os.setuid(65534)
    limits = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, limits[1]))
    assert second.submit(lambda: {pool_used() for _ in range(5)}).result() == {"none"}
    assert second.submit(jit.compile_callback, nothing).result()
    resource.setrlimit(resource.RLIMIT_NPROC, limits)
    while second.submit(pool_used).result() == "none":
        time.sleep(0.05)
    """
    run_with_pools(code, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)


def test_the_isolated_strategy_borrows_and_patches_nothing():
    code = """
    import contextlib, ctypes, gc, numba, pytest
    from numkv.cpu.compiler import disk_cache, jit, pipeline

    with contextlib.suppress(OSError):
        ctypes.CDLL("libgomp.so.1")
    borrowed_threads.Lender.__init__ = None
    assert {after_matmul() for _ in range(20)} == {"own"}

    def state():
        return gc.isenabled(), dict(os.environ), *map(dict, map(vars, (np, numba.config)))

    def nothing(argument: int) -> None:
        pass

    states, compile_ = [], pipeline._compile
    pipeline._compile = lambda *args, **flags: states.append(state()) or compile_(*args, **flags)
    disk_cache.load, disk_cache.save = lambda name: None, lambda name, result: None
    before = state()
    jit.compile_address(nothing)
    assert states == [before]
    numba.config.DISABLE_JIT = 1
    with pytest.raises(numkv.BackendUnavailableError, match="unset NUMBA_DISABLE_JIT"):
        jit.compile_callback(nothing)
    """
    run_with_pools(code, NUMKV_THREAD_STRATEGY="isolated")


def test_an_unknown_strategy_is_refused_by_name_until_it_is_put_right():
    code = """
        import os, numkv
        for call in numkv.get_num_threads, lambda: numkv.PagedCache.allocate(1, 1, 1, 1):
            try:
                call()
            except numkv.InvalidArgumentError as error:
                print(error)
        os.environ["NUMKV_THREAD_STRATEGY"] = "shared"
        from support.workout import Decode
        Decode().check()
    """
    refusal = "NUMKV_THREAD_STRATEGY is 'openmp', but must be 'shared' or 'isolated'"
    assert run(code, NUMKV_THREAD_STRATEGY="openmp").splitlines() == [refusal] * 2
