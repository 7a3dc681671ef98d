"""Times the workloads beside a device copy and torch's SDPA. Exits with 1 if one is wrong or misses its target."""

import argparse
import contextlib
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = str(ROOT), str(ROOT / "tests")  # This checkout, installed or not.

from support.ptx import interpreted_gpu  # noqa: E402
from workloads import TINY, Sizes, Workload, workloads  # noqa: E402

from numkv.cuda.runtime import driver  # noqa: E402

SHARE_OF_COPY, SHARE_OF_SDPA = 0.8, 0.5
COPY_BYTES = 1 << 30
_ROUNDS, _CALLS, _HEAD_START_COPIES = 7, 5, 8

Timer = Callable[[Callable[[], Any]], float]


class Result(NamedTuple):
    name: str
    correct: bool
    seconds: float
    share: float
    target: float
    rival: str

    @property
    def passed(self) -> bool:
        return self.correct and self.share >= self.target

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "SLOW" if self.correct else "WRONG"
        share = f"{self.share:5.0%} of {self.rival:<14} (target {self.target:.0%})"
        return f"{self.name:<48} {self.seconds * 1e6:9.1f} us  {share}  {verdict}"


def copier(nbytes: int, device: str) -> Callable[[], Any]:
    source = torch.ones(nbytes, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def event_timer(copy: Callable[[], Any]) -> Timer:
    """The median seconds that the GPU spends on a call."""

    def time(run: Callable[[], Any]) -> float:
        run()  # Compiles.
        times = []
        for _ in range(_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            for _ in range(_HEAD_START_COPIES):  # The GPU is kept busy while Python queues the calls behind it.
                copy()
            start.record()
            for _ in range(_CALLS):
                run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / _CALLS)
        return statistics.median(times)

    return time


def measure(workloads: Iterable[tuple[str, Callable[[], Workload]]], time: Timer, bandwidth: float) -> Iterator[Result]:
    """`bandwidth` is the bytes that a device copy reads and writes in a second."""
    for name, build in workloads:
        workload = build()
        seconds = time(workload.run)
        if workload.sdpa:
            against = time(workload.sdpa) / seconds, SHARE_OF_SDPA, "SDPA's speed"
        else:
            against = workload.traffic / seconds / bandwidth, SHARE_OF_COPY * workload.has_target, "copy bandwidth"
        yield Result(name, workload.is_correct(), seconds, *against)


def wall_timer(run: Callable[[], Any]) -> float:
    started = perf_counter()
    run()
    return perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the workloads")
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes on the PTX interpreter; speed is not judged"
    )
    options = parser.parse_args()
    sizes, device, nbytes = (TINY, "cpu", 1 << 20) if options.rehearse else (Sizes(), "cuda:0", COPY_BYTES)
    chosen = [each for each in workloads(sizes, device) if re.search(options.pattern, each[0])]
    if not chosen:
        parser.error(f"no workload's name matches {options.pattern!r}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("the benchmarks need a GPU, and a CUDA build of torch")
    copy, passed = copier(nbytes, device), True
    time = wall_timer if options.rehearse else event_timer(copy)
    bandwidth = 2 * nbytes / time(copy)
    with interpreted_gpu() if options.rehearse else contextlib.nullcontext():
        print(f"{driver.device_name()}: a copy reads and writes {bandwidth / 1e9:.0f} GB/s", flush=True)
        for result in measure(chosen, time, bandwidth):
            print(result, flush=True)
            passed &= result.correct if options.rehearse else result.passed
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
