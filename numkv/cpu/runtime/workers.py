"""The compiled side of a launch: one worker on the calling thread, or one on each thread of a pool."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numkv.cpu.compiler.jit import call, call_c, inlined
from numkv.cpu.compiler.structs import I64, Floats, Ints, MutableStruct, address_of, ints_at, local, stack_ints
from numkv.cpu.runtime.work_queue import STARTED_THREADS, Queue, count_up

# A thread pool is an int64 array: these words, then the time that each thread was busy.
RUN, MAIN, SPAWN, SIZE, ELAPSED, BUSY = range(6)
_PAGE_FLOATS = 1024
_MOST_NEW_THREADS = 64


def whole_pages(floats: int) -> int:
    return (floats + _PAGE_FLOATS - 1) & -_PAGE_FLOATS


_whole_pages = inlined(whole_pages)


class LaunchPlan(NamedTuple):
    """What a job is run with. The first `counters` int64 of the `shared_floats` start at zero."""

    worker: int
    scratch_floats: int
    shared_floats: int
    counters: int


class ParallelLaunch(MutableStruct):
    """One launch, as each thread of a pool sees it."""

    worker: int
    job: int
    queue: int
    scratch: Floats
    pitch: int
    pool: Ints


@intrinsic
def _ticks(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        clock = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, []), "llvm.readcyclecounter")
        return builder.call(clock, [])

    return types.int64(), generate


def thread_main(launch: ParallelLaunch) -> None:
    started, thread = _ticks(), count_up(ints_at(launch.queue) + STARTED_THREADS)
    call(launch.worker, ints_at(launch.job), ints_at(launch.queue), launch.scratch + thread * launch.pitch)
    launch.pool[BUSY + thread] = _ticks() - started


def run_on_numba(launch: ParallelLaunch, main: int, size: int) -> None:
    for _ in numba.prange(size):
        call(main, launch)


def run_on_new_threads(launch: ParallelLaunch, main: int, size: int) -> None:
    """`main` is a C function. If the system has no more threads to give, fewer do the work."""
    handles, started = stack_ints(_MOST_NEW_THREADS), 0
    while started < min(size - 1, _MOST_NEW_THREADS):
        if call_c("pthread_create", handles + started, 0, main, launch) & 0xFFFF_FFFF:
            break
        started += 1
    call_c(main, launch)
    for thread in range(started):
        call_c("pthread_join", handles[thread], 0)
    launch.pool[SIZE] = started + 1


@inlined
def start(plan: LaunchPlan, job: Any, scratch: Floats, pool: Ints) -> None:
    queue, own = local(Queue), scratch + plan.shared_floats
    queue.shared = scratch
    for counter in range(plan.counters):
        ints_at(address_of(scratch))[counter] = 0
    if not address_of(pool):
        call(plan.worker, job, queue, own)
        return
    launch, started = local(ParallelLaunch), _ticks()
    launch.worker, launch.job, launch.queue, launch.scratch = plan.worker, address_of(job), address_of(queue), own
    launch.pool, launch.pitch = pool, _whole_pages(plan.scratch_floats)
    if pool[SPAWN]:
        call_c(pool[SPAWN], pool[SIZE], pool[MAIN], launch, 0)  # the last is the stride of the argument
    else:
        call(pool[RUN], launch, pool[MAIN], pool[SIZE])
    pool[ELAPSED] = _ticks() - started
