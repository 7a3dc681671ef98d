"""The compiled side of a launch: one worker on the calling thread, or one on each thread of a pool."""

from typing import Any, NamedTuple

from numkv.cpu.compiler.jit import call, call_c, inlined
from numkv.cpu.compiler.structs import Floats, Ints, MutableStruct, address_of, ints_at, local
from numkv.cpu.runtime.processor import swap_float_mode
from numkv.cpu.runtime.work_queue import STARTED_THREADS, Queue, count_up

# A thread pool is an int64 array. It runs the C function MAIN on SIZE threads, by calling SPAWN as its KIND wants.
KIND, SPAWN, SIZE, MAILBOXES, MAIN = range(5)
OWN, OPENBLAS, OPENMP = range(3)
_PAGE_FLOATS = 1024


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
    threads: int


@inlined
def _work(worker: int, job: Any, queue: Any, scratch: Floats) -> None:
    """In the default floating-point mode, or a result would depend on the thread that made it."""
    mode = swap_float_mode(0)
    call(worker, job, queue, scratch)
    if mode:
        swap_float_mode(mode)


def thread_main(launch: ParallelLaunch) -> None:
    thread = count_up(ints_at(launch.queue) + STARTED_THREADS)
    if thread < launch.threads:  # OpenMP runs its whole team
        _work(launch.worker, ints_at(launch.job), ints_at(launch.queue), launch.scratch + thread * launch.pitch)


@inlined
def start(plan: LaunchPlan, job: Any, scratch: Floats, pool: Ints) -> None:
    queue, own = local(Queue), scratch + plan.shared_floats
    queue.shared = scratch
    for counter in range(plan.counters):
        ints_at(address_of(scratch))[counter] = 0
    if not address_of(pool):
        _work(plan.worker, job, queue, own)
        return
    launch = local(ParallelLaunch)
    launch.worker, launch.job, launch.queue, launch.scratch = plan.worker, address_of(job), address_of(queue), own
    launch.threads, launch.pitch = pool[SIZE], _whole_pages(plan.scratch_floats)
    if pool[KIND] == OWN:
        call(pool[SPAWN], ints_at(pool[MAILBOXES]), pool[MAIN], address_of(launch), pool[SIZE])
    elif pool[KIND] == OPENBLAS:
        call_c(pool[SPAWN], pool[SIZE], pool[MAIN], launch, 0)  # the last is the stride of the argument
    else:
        call_c(pool[SPAWN], pool[MAIN], launch, 0, 0)
