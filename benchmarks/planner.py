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
MANAGED_FORMATS = ["float16", "int8_channel", "int4_channel"]


def attention(dtype):
    cache, batch = filled_cache(SEQUENCES * LENGTH, dtype), scattered_batch(SEQUENCES, LENGTH)
    return lambda query: numkv.paged_attention(query, cache, batch)


def whole_step(dtype):
    """Only a `KVCache` has the formats scaled by channel. Its steps also write tokens, and round finished blocks."""
    max_bytes = SEQUENCES * (LENGTH + 512) * KV_HEADS * HEAD_DIM * 4
    kv = numkv.KVCache(1, KV_HEADS, HEAD_DIM, max_bytes=max_bytes, dtype=dtype, prefix_caching=False)
    rows = normal(LENGTH, KV_HEADS, HEAD_DIM)
    for seq in range(SEQUENCES):
        kv.add(seq, [0])
        with kv.step({seq: [0] * (LENGTH - seq)}) as step:
            step.attend(0, rows[seq:], rows[seq:], rows[seq:], sliding_window=1)  # only fills the cache

    def decode(query):
        with kv.step({seq: [0] for seq in kv}) as step:
            step.attend(0, query, rows[:SEQUENCES], rows[:SEQUENCES])

    return decode


def seconds(decode, query):
    started = time.perf_counter()
    decode(query)
    return time.perf_counter() - started


def compare(what, prepare, formats):
    decoders = list(map(prepare, formats))
    print(f"The speed of {what}, as a multiple of float16's")
    print("| H/G | float16, ms |", " | ".join(formats[1:]), "|")
    for group in GROUPS:
        query = normal(SEQUENCES, KV_HEADS * group, HEAD_DIM)
        times = np.array([[seconds(decode, query) for decode in decoders] for _ in range(TURNS)])
        ratios = np.median(times[:, :1] / times[:, 1:], axis=0)
        print(f"| {group} | {np.median(times[:, 0]) * 1e3:.1f} |", " | ".join(f"{r:.2f}" for r in ratios), "|")


def main():
    compare("decode attention", attention, FORMATS)
    compare("a decode step through KVCache", whole_step, MANAGED_FORMATS)


if __name__ == "__main__":
    main()
