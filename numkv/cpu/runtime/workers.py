"""The compiled side of a launch: one worker on the calling thread, or one on each thread of a team."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numkv.cpu.compiler.jit import call, call_c, inlined
from numkv.cpu.compiler.structs import I64, Floats, Ints, MutableStruct, address_of, ints_at, local, stack_ints
from numkv.cpu.runtime.work_queue import JOINED, Queue, count_up

# A team is an int64 array: these words, then the time that each thread was busy.
RUN, MEMBER, SPAWN, SIZE, ELAPSED, BUSY = range(6)
_PAGE_FLOATS = 1024
_MOST_NEW_THREADS = 64


def whole_pages(floats: int) -> int:
    return (floats + _PAGE_FLOATS - 1) & -_PAGE_FLOATS


_whole_pages = inlined(whole_pages)


class Needs(NamedTuple):
    """What a job is run with. The first `counters` int64 of the `shared_floats` start at zero."""

    worker: int
    scratch_floats: int
    shared_floats: int
    counters: int


class Shift(MutableStruct):
    """One launch, as each thread of a team sees it."""

    worker: int
    job: int
    queue: int
    scratch: Floats
    pitch: int
    team: Ints


@intrinsic
def _ticks(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        clock = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, []), "llvm.readcyclecounter")
        return builder.call(clock, [])

    return types.int64(), generate


def member(shift: Shift) -> None:
    started, thread = _ticks(), count_up(ints_at(shift.queue) + JOINED)
    call(shift.worker, ints_at(shift.job), ints_at(shift.queue), shift.scratch + thread * shift.pitch)
    shift.team[BUSY + thread] = _ticks() - started


def run_on_numba(shift: Shift, member: int, size: int) -> None:
    for _ in numba.prange(size):
        call(member, shift)


def run_on_new_threads(shift: Shift, member: int, size: int) -> None:
    """`member` is a C function. If the system has no more threads to give, fewer do the work."""
    handles, started = stack_ints(_MOST_NEW_THREADS), 0
    while started < min(size - 1, _MOST_NEW_THREADS):
        if call_c("pthread_create", handles + started, 0, member, shift) & 0xFFFF_FFFF:
            break
        started += 1
    call_c(member, shift)
    for thread in range(started):
        call_c("pthread_join", handles[thread], 0)
    shift.team[SIZE] = started + 1


@inlined
def start(needs: Needs, job: Any, scratch: Floats, team: Ints) -> None:
    queue, own = local(Queue), scratch + needs.shared_floats
    queue.shared = scratch
    for counter in range(needs.counters):
        ints_at(address_of(scratch))[counter] = 0
    if not address_of(team):
        call(needs.worker, job, queue, own)
        return
    shift, started = local(Shift), _ticks()
    shift.worker, shift.job, shift.queue, shift.scratch = needs.worker, address_of(job), address_of(queue), own
    shift.team, shift.pitch = team, _whole_pages(needs.scratch_floats)
    if team[SPAWN]:
        call_c(team[SPAWN], team[SIZE], team[MEMBER], shift, 0)  # the last is the stride of the argument
    else:
        call(team[RUN], shift, team[MEMBER], team[SIZE])
    team[ELAPSED] = _ticks() - started
