"""Compiling kernels ahead of time, in a process for each core."""

import multiprocessing
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from numkv.core.formats import Format
from numkv.cuda.runtime import driver
from numkv.cuda.variants import variants

_MOST_PROCESSES = 16  # Each takes some of the GPU's memory.


def _compile(name: str, capability: tuple[int, int], ordinal: int | None) -> tuple[str, float, Path | None]:
    started = time.perf_counter()
    (kernel,) = (each for each in variants(capability) if each.name == name)  # Kernels are closures: none pickles.
    kernel.ptx(capability)
    if ordinal is not None:  # The driver turns PTX into machine code, and keeps that on disk too.
        with driver.use_device(ordinal):
            driver.launcher(kernel, (1, 1, 1), 0)
    return name, time.perf_counter() - started, kernel.folder(capability)


def compile_all(
    capability: tuple[int, int], formats: Collection[Format], ordinal: int | None
) -> tuple[int, Iterator[tuple[str, float, Path | None]]]:
    """How many kernels caches of these formats can need. Then each one's name, seconds, and folder if it was saved."""
    names = [kernel.name for kernel in variants(capability, formats)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def results() -> Iterator[tuple[str, float, Path | None]]:
        with ProcessPoolExecutor(min(cores, _MOST_PROCESSES), multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(_compile, names, [capability] * len(names), [ordinal] * len(names))

    return len(names), results()
