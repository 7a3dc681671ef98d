"""Times the workloads beside a device copy and torch's SDPA, and says whether they meet their targets."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from workloads import Workload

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
        return f"{self.name:<32} {self.seconds * 1e6:9.1f} us  {share}  {verdict}"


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


def measure(workloads: Iterable[Workload], time: Timer, bandwidth: float) -> Iterator[Result]:
    """`bandwidth` is the bytes that a device copy reads and writes in a second."""
    for workload in workloads:
        seconds = time(workload.run)
        if workload.sdpa:
            against = time(workload.sdpa) / seconds, SHARE_OF_SDPA, "SDPA's speed"
        else:
            against = workload.traffic / seconds / bandwidth, SHARE_OF_COPY, "copy bandwidth"
        yield Result(workload.name, workload.is_correct(), seconds, *against)
