"""What each thread strategy costs: a decode of 8,192 tokens, alone and between matmuls.

    python cpu/strategies.py [alone] [numpy] [torch] [crowded]

Each cell is the median over rounds of a new process's mean time. It needs torch.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # This checkout, installed or not.

import numpy as np

import numkv

SETTINGS = {
    "shared": {"NUMKV_THREAD_STRATEGY": "shared"},
    "isolated": {"NUMKV_THREAD_STRATEGY": "isolated"},
    "one thread": {"NUMKV_THREAD_STRATEGY": "isolated", "NUMBA_NUM_THREADS": "1"},
}
CASES = "alone", "numpy", "torch", "crowded"
ROUNDS, WARM_SECONDS, TIMED_SECONDS = 3, 0.3, 1.0


def mean_seconds(run: Callable[[], object], seconds: float) -> float:
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        run()
        calls += 1
    return elapsed / calls


def measure(case: str) -> float:
    rng = np.random.default_rng(0)
    cache = numkv.PagedCache(*rng.standard_normal((2, 512, 16, 8, 128), np.float32).astype(np.float16))
    batch, query = numkv.Batch([range(512)], [8192], block_size=16), np.ones((1, 32, 128), np.float32)
    numkv.paged_attention(query, cache, batch)  # compile before the clock starts
    size = 1024 if case in ("numpy", "torch") else 1
    hidden, weights = np.ones((4, size), np.float32), np.ones((size, size), np.float32)
    if case == "torch":
        import torch

        hidden, weights = torch.tensor(hidden), torch.tensor(weights)

    def layer() -> object:
        return hidden @ weights.T, numkv.paged_attention(query, cache, batch)

    with contextlib.ExitStack() as afterwards:
        for _ in range((os.cpu_count() or 1) * (case == "crowded")):  # a busy process for each core
            rival = afterwards.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            afterwards.callback(rival.kill)
        mean_seconds(layer, WARM_SECONDS)
        return mean_seconds(layer, TIMED_SECONDS)


def in_new_process(case: str, variables: dict[str, str]) -> float:
    return float(subprocess.check_output([sys.executable, __file__, "--measure", case], env=os.environ | variables))


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"there is no case {min(unknown)!r}: choose from {', '.join(CASES)}")
    print("| milliseconds |", " | ".join(SETTINGS), "|\n|---|---:|---:|---:|")
    for case in cases or CASES:
        rounds = [[in_new_process(case, variables) for variables in SETTINGS.values()] for _ in range(ROUNDS)]
        cells = (f"{statistics.median(times) * 1e3:.2f}" for times in zip(*rounds, strict=True))
        print(f"| {case} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(measure(sys.argv[2]))
    else:
        main(sys.argv[1:])
