"""A contender in a process of its own, because thread pools spin and disturb each other.

Run as a script, this is that process. It lives for many rows, so that a peer is imported once.
"""

import contextlib
import gc
import importlib
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from contenders import Case
from inputs import expected, worst_token_error
from rows import Entry, Work

ROOT = Path(__file__).resolve().parent.parent
SETTLE_SECONDS = 0.15  # for the last contender's threads to stop spinning
WARM_SECONDS, TIMED_SECONDS, SAMPLE_SECONDS = 0.05, 0.25, 2e-4


class RefusedError(Exception):
    """A contender is not installed, has no kernel for the work on this processor, or died."""


def seconds_per_call(run: Callable[[], object]) -> float:
    """One turn: a warm-up, then the median of at least three samples."""
    clock = time.perf_counter
    start, calls = clock(), 0
    while clock() - start < WARM_SECONDS:
        run()
        calls += 1
    repeats = max(1, int(SAMPLE_SECONDS * calls / (clock() - start)))
    samples: list[float] = []
    start = clock()
    while len(samples) < 3 or clock() - start < TIMED_SECONDS:
        before = clock()
        for _ in range(repeats):
            run()
        samples.append((clock() - before) / repeats)
    return statistics.median(samples)


class _Server:
    def __init__(self) -> None:
        self._held: tuple[Any, Case, float] | None = None

    def prepare(self, work: Work, entry: Entry) -> tuple[str, float]:
        """The contender's version, and its error against float64."""
        module = importlib.import_module(f"contenders.{entry.contender}")
        request = work, entry.contender, entry.dtype, entry.options
        if self._held is None or self._held[0] != request:
            self.release()
            case = module.prepare(work, entry.dtype, **entry.options)
            case.run()
            self._held = request, case, worst_token_error(case.read(), expected(work)) if case.read else 0.0
        return module.VERSION, self._held[2]

    def time(self) -> float:
        if self._held is None:
            raise RuntimeError("nothing is prepared")
        return seconds_per_call(self._held[1].run)

    def release(self) -> None:
        self._held = None
        gc.collect()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a peer prints must not be taken for an answer.
    server = _Server()
    answer: tuple[Any, str | None]
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(server, method)(*arguments), None
            except Exception as error:
                answer = None, f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
            pickle.dump(answer, answers)


class Worker:
    """The caller's end. `ask` returns at once, so that several workers can prepare together."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        paths = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))  # installed or not
        self._environment = {**environment, "PYTHONPATH": paths, "ORT_DISABLE_TELEMETRY": "1"}
        self._process: Any = None

    def ask(self, method: str, *arguments: Any) -> None:
        if self._process is None:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, __file__], env=self._environment, **pipes)
        with contextlib.suppress(BrokenPipeError):  # `answer` reports it.
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()

    def answer(self) -> Any:
        try:
            result, refusal = pickle.load(self._process.stdout)
        except EOFError:
            refusal = f"its process ended with status {self._process.wait()}"
            self.close()
        if refusal:
            raise RefusedError(refusal)
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def take_turns(workers: Sequence[Worker], rounds: int) -> list[list[float]]:
    """Each prepared worker's seconds for a call, in each round."""
    times: list[list[float]] = [[] for _ in workers]
    for _ in range(rounds):
        for worker, own in zip(workers, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            own.append(worker.call("time"))
    return times


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Round by round, because a shared machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


if __name__ == "__main__":
    _serve()
