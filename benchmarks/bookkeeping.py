"""What a step costs beside its kernels.

`python -m benchmarks.bookkeeping [OTHER_CHECKOUT]` prints it, and compares it with another checkout's in one run.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import numkv

from .common import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, normal, shuffled
from .sequences import LAYERS, SMALL_DIM, SMALL_HEADS, SMALL_KV_HEADS, fill, seconds


class Batch:
    params = ([1, 64],)
    param_names = ("sequences",)

    def setup(self, sequences):
        self.tables = shuffled(sequences * 128).reshape(sequences, 128)
        self.lengths = [128 * BLOCK_SIZE] * sequences

    def time_batch(self, sequences):
        # Slots are worked out on first use, and every step uses them.
        return numkv.Batch(self.tables, self.lengths, block_size=BLOCK_SIZE).slot_mapping


class Allocate:
    def setup(self):
        self.time_allocate()

    def time_allocate(self):
        numkv.PagedCache.allocate(1024, BLOCK_SIZE, KV_HEADS, HEAD_DIM)


def time_shard_heads():
    numkv.shard_heads(HEADS, KV_HEADS, 3, 4)


class OneToken:
    """One sequence. The first layer makes the plan, so its time beyond a later layer's counts as bookkeeping."""

    def setup(self, length=256, layers=LAYERS, shape=(SMALL_HEADS, SMALL_KV_HEADS, SMALL_DIM)):
        heads, kv_heads, dim = shape
        self.length, self.layers = length, layers
        self.kv = numkv.KVCache(layers, kv_heads, dim, num_blocks=length // BLOCK_SIZE + 8)
        self.cache = numkv.PagedCache.allocate(length // BLOCK_SIZE, BLOCK_SIZE, kv_heads, dim)
        self.query, self.rows = normal(1, heads, dim), normal(1, kv_heads, dim)
        fill(self.kv, 0, length)
        self.steps()
        self.bare()

    def step(self):
        """The seconds of bookkeeping, and of all of it."""
        started = time.perf_counter()
        with self.kv.step({0: [7]}) as step:
            step.attend(0, self.query, self.rows, self.rows)
            planned = time.perf_counter()
            for layer in range(1, self.layers):
                step.attend(layer, self.query, self.rows, self.rows)
            others = time.perf_counter() - planned
        whole = time.perf_counter() - started
        return whole - others * self.layers / (self.layers - 1), whole

    def steps(self):
        """The means over two blocks, since some steps start or finish one."""
        self.kv.truncate(0, self.length)
        return np.mean([self.step() for _ in range(2 * BLOCK_SIZE)], axis=0)

    def layer(self, batch):
        numkv.write_kv(self.rows, self.rows, self.cache, batch)
        numkv.paged_attention(self.query, self.cache, batch)

    def bare(self):
        """The same for a `Batch`, its slots and its plan."""
        tables, started = np.arange(self.cache.num_blocks)[None], time.perf_counter()
        self.layer(batch := numkv.Batch(tables, [self.length], block_size=BLOCK_SIZE))
        return time.perf_counter() - started - seconds(self.layer, batch)

    def track_step(self):
        return statistics.median(self.steps()[0] for _ in range(9))

    def track_bare(self):
        return statistics.median(self.bare() for _ in range(301))

    track_step.unit = track_bare.unit = "seconds"


def measure():
    small, long, large = OneToken(), OneToken(), OneToken()
    small.setup()
    long.setup(2048)
    large.setup(4096, 8, (HEADS, KV_HEADS, HEAD_DIM))
    figures = {"a step's bookkeeping and plan": small.track_step(), "a Batch, its slots and plan": small.track_bare()}
    for name, each in ("3 heads of 64 x 256", small), ("3 heads of 64 x 2,048", long), ("8 of 128 x 4,096", large):
        figures[f"a whole step, {name}"] = min(each.steps()[1] for _ in range(2))
    return figures


def measure_in(checkout):
    """With this file, in a process that has imported the checkout's numkv."""
    code = (
        "import json, sys, benchmarks; sys.path.insert(0, sys.argv[1]); import benchmarks.bookkeeping as b;"
        "print(json.dumps(b.measure()))"
    )
    here = Path(__file__).parents[1]
    return json.loads(subprocess.check_output([sys.executable, "-c", code, str(checkout.resolve())], cwd=here))


def main():
    checkouts = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
    rounds = [[measure_in(checkout) for checkout in checkouts] for _ in range(5)]
    for name in rounds[0][0]:
        times = np.array([[each[name] for each in both] for both in rounds])
        ratios = "".join(f"; {ratio:.2f} of the other's" for ratio in np.median(times[:, :1] / times[:, 1:], axis=0))
        print(f"{name}:", ", ".join(f"{1e6 * each:,.0f} us" for each in np.median(times, axis=0)) + ratios)


if __name__ == "__main__":
    main()
