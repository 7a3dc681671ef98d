"""How many threads the CPU kernels use."""

import importlib
from types import ModuleType

from numkv.checks.scalars import as_size
from numkv.core import forks
from numkv.core.errors import BoundsError


def _launcher() -> ModuleType:
    with forks.importing:
        return importlib.import_module("numkv.cpu.runtime.thread_pool")


def get_num_threads() -> int:
    """The most threads that a call on the host uses.

    At first it is `NUMBA_NUM_THREADS` if that is set, and otherwise the cores, or a container's CPU quota if lower.
    """
    return int(_launcher().get_num_threads())


def set_num_threads(count: int) -> None:
    """Use at most `count` threads in every later call of this process. Results do not depend on it.

    It can be from 1 to `NUMBA_NUM_THREADS`, which defaults to the cores. No other library's setting changes.
    """
    count, threads = as_size("count", count), _launcher()
    if count > threads.THREADS:
        raise BoundsError(
            "count", f"count is {count}, but must be at most NUMBA_NUM_THREADS, which is {threads.THREADS}"
        )
    threads.set_num_threads(count)
