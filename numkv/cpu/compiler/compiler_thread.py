"""Running the compiler on a thread of its own.

A KeyboardInterrupt inside it leaves LLVM's objects half freed, which crashes a later compilation, and Python delivers
signals only to the main thread. LLVM also needs a larger stack than the caller's thread may have.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from numkv.core.forks import hold_during_forks
from numkv.core.headroom import address_room
from numkv.cpu.compiler.numba_internals import compiler_lock

_STACK_BYTES = 2**24
_THREAD_BYTES = 2**28  # with its own heap. glibc aborts if a thread that has started cannot allocate
_starting = threading.RLock()  # the size of new stacks is one setting for the process

hold_during_forks(_starting)
hold_during_forks(compiler_lock)


def with_compiler(task: Callable[[], None]) -> None:
    """Run `task` under Numba's lock, and wait. If the wait is interrupted, the task still runs to its end."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            with compiler_lock:
                task()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    thread = threading.Thread(target=run, name="numkv compiler", daemon=False)
    if not compiler_lock.is_locked() and address_room() > _THREAD_BYTES and _start(thread):
        outcome.exception()
        thread.join()
    else:
        run()
    outcome.result()


def _start(thread: threading.Thread) -> bool:
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to give, or the interpreter is shutting down
            return False
        finally:
            threading.stack_size(usual)
    return True
