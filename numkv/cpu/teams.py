"""The compiled side of a launch: one worker on the calling thread, or one on each thread of a team."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numkv.cpu.claims import JOINED, Queue, count_up
from numkv.cpu.jit import call, inlined
from numkv.cpu.structs import I32, I64, Floats, Ints, MutableStruct, address_of, ints_at, local

# A team is an int64 array: these words, then the time that each thread was busy.
RUN, MEMBER, SPAWN, SIZE, ELAPSED, BUSY = range(6)
_PAGE_FLOATS = 1024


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


@intrinsic
def _spawn(typing: Any, spawn: Any, size: Any, function: Any, argument: Any) -> Any:
    """Call `int spawn(int size, void (*function)(void *), void *argument, int stride)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = builder.inttoptr(args[0], ir.FunctionType(I32, [I32, I64, I64, I32]).as_pointer())
        builder.call(callee, [builder.trunc(args[1], I32), args[2], args[3], I32(0)])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), generate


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
        _spawn(team[SPAWN], team[SIZE], team[MEMBER], address_of(shift))
    else:
        call(team[RUN], shift, team[MEMBER], team[SIZE])
    team[ELAPSED] = _ticks() - started
