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
    """The most threads that a call on the host uses: at first `NUMBA_NUM_THREADS`, which defaults to the cores."""
    return int(_launcher().get_num_threads())


def set_num_threads(count: int) -> None:
    """Use at most `count` threads in every later call of this process. Results do not depend on it.

    It can be from 1 to `NUMBA_NUM_THREADS`. The settings of Numba and of other libraries stay as they are.
    """
    count, threads = as_size("count", count), _launcher()
    if count > threads.THREADS:
        raise BoundsError(
            "count", f"count is {count}, but must be at most NUMBA_NUM_THREADS, which is {threads.THREADS}"
        )
    threads.set_num_threads(count)
