"""A kernel: a function that every thread of a launch runs, taking items from one work queue."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from numkv.cpu.compiler.jit import compile_address, compile_entry
from numkv.cpu.compiler.structs import Floats, Ints, address_of, check_fields, copy_struct
from numkv.cpu.runtime import workers
from numkv.cpu.runtime.thread_pool import THREADS, Enter, kernel_names, run, scratch_memory
from numkv.cpu.runtime.workers import LaunchPlan, whole_pages

kernels: list["Kernel"] = []


def _enter(scratch: Floats, pool: Ints, plan: LaunchPlan, job: Any) -> None:
    """Without a worker, the job is not run but copied to `scratch`."""
    if plan.worker:
        workers.start(plan, job, scratch, pool)
    else:
        copy_struct(address_of(scratch), job)


class Launched(NamedTuple):
    """A launch that has run."""

    kernel: "Kernel"
    job: tuple[Any, ...]
    plan: LaunchPlan
    nanoseconds: float


class Kernel:
    """Decorates `worker(job: SomeStruct, queue: Queue, scratch: Floats)`, which is compiled on its first launch."""

    def __init__(self, worker: Callable[..., None]) -> None:
        kernels.append(self)
        self.worker = worker
        self.struct: type = get_type_hints(worker)["job"]
        self._compiled: tuple[Enter, int] | None = None
        self._checked: type | None = None  # the type of a job whose fields have been checked

    def compile(self) -> tuple[Enter, int]:
        if self._compiled is None:
            enter, address = compile_entry(_enter, self.struct), compile_address(self.worker)
            kernel_names[address] = self.worker.__name__
            self._compiled = enter, address
        return self._compiled

    def prepare(self, scratch_floats: int, shared_floats: int) -> None:
        """Do now whatever could make the launch run out of memory."""
        self.compile()
        scratch_memory.reserve(whole_pages(shared_floats) + whole_pages(scratch_floats) * THREADS)

    def launch(
        self,
        job: tuple[Any, ...],
        nanoseconds: float,
        scratch_floats: int = 0,
        shared_floats: int = 0,
        counters: int = 0,
    ) -> Launched:
        """`nanoseconds` is a rough time on one thread. Each thread gets `scratch_floats` of aligned, unset memory.

        All threads see `shared_floats` more at `queue.shared`, which start with `counters` zeroed int64.
        """
        if type(job) is not self._checked:
            check_fields(self.struct, job)
            self._checked = type(job)
        enter, worker = self._compiled or self.compile()
        plan = LaunchPlan(worker, scratch_floats, whole_pages(shared_floats), counters)
        run(plan, nanoseconds, enter, plan, job)
        return Launched(self, job, plan, nanoseconds)

    def pack(self, job: tuple[Any, ...], words: np.ndarray) -> None:
        """Lay the job out in `words` as the worker sees it."""
        self.compile()[0](words, None, (0, 0, 0, 0), job)
