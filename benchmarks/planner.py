"""The measurement behind the planner's advice on speed: `python -m benchmarks.planner`.

Decode from each format, for several numbers of query heads on each KV head. The caches are too large for the
processor's own, and the formats take turns.
"""

import time

import numpy as np

import numkv

from .common import HEAD_DIM, KV_HEADS, filled_cache, normal, scattered_batch

SEQUENCES, LENGTH, TURNS = 16, 4096, 45
GROUPS = [1, 2, 3, 4, 8, 16]
FORMATS = ["float16", "float32", "int8", "int8,int4", "float8_e4m3fn", "int4"]


def seconds(query, cache, batch):
    started = time.perf_counter()
    numkv.paged_attention(query, cache, batch)
    return time.perf_counter() - started


def main():
    caches, batch = [filled_cache(SEQUENCES * LENGTH, dtype) for dtype in FORMATS], scattered_batch(SEQUENCES, LENGTH)
    print("Decode's speed, as a multiple of float16's")
    print("| H/G | float16, ms |", " | ".join(FORMATS[1:]), "|")
    for group in GROUPS:
        query = normal(SEQUENCES, KV_HEADS * group, HEAD_DIM)
        times = np.array([[seconds(query, cache, batch) for cache in caches] for _ in range(TURNS)])
        ratios = np.median(times[:, :1] / times[:, 1:], axis=0)
        print(f"| {group} | {np.median(times[:, 0]) * 1e3:.1f} |", " | ".join(f"{r:.2f}" for r in ratios), "|")


if __name__ == "__main__":
    main()
