"""numkv's own threads. They never run Python, and sleep between calls.

Each has a mailbox, in which it is offered a launch. An offer that has not been taken when the work is done is
withdrawn, so a thread that is slow to get a core delays nobody. CPython's C API supplies portable threads and locks.
"""

import ctypes
import time
from typing import Any

from numba import types
from numba.extending import intrinsic

from numkv.core.headroom import address_room
from numkv.cpu.compiler.jit import call_c, compile_address, compile_callback, inlined
from numkv.cpu.compiler.structs import Ints
from numkv.cpu.runtime.processor import pause

_IDLE, _ASLEEP, _OFFERED, _RUNNING, _AWAITED = range(5)  # a mailbox's states
# A mailbox's words: its state and number, the locks that its thread and a waiting one sleep on, and the offer.
_STATE, _NUMBER, _WAKE, _DONE, _MAIN, _LAUNCH, _SIZE = range(7)
_MAILBOX_WORDS = 16  # so that no two share a cache line
_FAN_OUT = 8  # each thread wakes so many others, since a wake-up takes microseconds
_SPINS = 1000  # some tens of microseconds: enough to catch a call that follows at once
_SPARE_BYTES = 2**28  # of address space, for a stack and a heap. glibc aborts if a new thread cannot allocate
_RETRY_SECONDS = 1.0

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


@intrinsic
def _state(typing: Any, mailbox: Any) -> Any:
    return types.int64(mailbox), lambda context, builder, signature, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _swap(typing: Any, mailbox: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", *args, "acq_rel")

    return types.int64(mailbox, types.int64), generate


@intrinsic
def _change(typing: Any, mailbox: Any, old: Any, new: Any) -> Any:
    """Whether the state was `old`, in which case it is now `new`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(mailbox, types.int64, types.int64), generate


@inlined
def _spin_while(mailbox: Ints, state: int) -> None:
    spins = 0
    while spins < _SPINS and _state(mailbox) == state:
        pause()
        spins += 1


def run(mailbox: Ints, main: int, launch: int, size: int) -> None:
    """Run the C function `main(launch)` on this thread, whose mailbox is given, and on those below it in the tree."""
    number = mailbox[_NUMBER]
    first, stop = _FAN_OUT * number + 1, min(_FAN_OUT * (number + 1) + 1, size)
    for child in range(first, stop):
        other = mailbox + (child - number) * _MAILBOX_WORDS
        other[_MAIN], other[_LAUNCH], other[_SIZE] = main, launch, size
        if _swap(other, _OFFERED) == _ASLEEP:
            call_c("PyThread_release_lock", other[_WAKE])
    call_c(main, launch)
    for child in range(first, stop):
        other = mailbox + (child - number) * _MAILBOX_WORDS
        if not _change(other, _OFFERED, _IDLE):
            _spin_while(other, _RUNNING)
            if _change(other, _RUNNING, _AWAITED):
                call_c("PyThread_acquire_lock", other[_DONE], 1)


_run = inlined(run)


def serve(mailbox: Ints) -> None:
    call_c("PyThread_acquire_lock", mailbox[_WAKE], 1)  # a new lock is free
    call_c("PyThread_acquire_lock", mailbox[_DONE], 1)
    while mailbox[_NUMBER]:
        _spin_while(mailbox, _IDLE)
        if _change(mailbox, _OFFERED, _RUNNING):
            _run(mailbox, mailbox[_MAIN], mailbox[_LAUNCH], mailbox[_SIZE])
            if _swap(mailbox, _IDLE) == _AWAITED:
                call_c("PyThread_release_lock", mailbox[_DONE])
        elif _change(mailbox, _IDLE, _ASLEEP):
            call_c("PyThread_acquire_lock", mailbox[_WAKE], 1)


class OwnThreads:
    """Mailbox 0 is the caller's. Nothing is ever freed, since the threads outlive the interpreter."""

    def __init__(self, most: int) -> None:
        self.mailboxes: int = _calloc(most * _MAILBOX_WORDS, 8)
        self.spawn_address = compile_address(run)
        self._serve, self._size, self._retry_at = compile_callback(serve), 1, 0.0

    def grow(self, size: int) -> int:
        """Start threads until there are `size` with the caller, or the system has no more. Returns how many to use."""
        while self._size < size and time.monotonic() >= self._retry_at:
            number, self._size = self._size, self._size + 1  # first, since an interrupt must not give a mailbox two
            if not self._start(number):
                self._size, self._retry_at = number, time.monotonic() + _RETRY_SECONDS
        return min(self._size, size)

    def _start(self, number: int) -> bool:
        if not self.mailboxes or address_room() < _SPARE_BYTES:
            return False
        mailbox = (ctypes.c_void_p * _MAILBOX_WORDS).from_address(self.mailboxes + 8 * _MAILBOX_WORDS * number)
        mailbox[_NUMBER] = number
        mailbox[_WAKE], mailbox[_DONE] = mailbox[_WAKE] or _new_lock(), mailbox[_DONE] or _new_lock()
        return bool(mailbox[_WAKE] and mailbox[_DONE]) and _start_thread(self._serve, mailbox) != -1
