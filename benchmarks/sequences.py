"""What KVCache adds to the kernels. `python -m benchmarks.sequences` prints the comparisons that the manual gives."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import numkv

from .common import BLOCK_SIZE, HEAD_DIM, KV_HEADS, normal

LAYERS, SMALL_HEADS, SMALL_KV_HEADS, SMALL_DIM = 30, 9, 3, 64  # SmolLM2-135M: its attention hides the least


def fill(kv, seq, length):
    """A sequence that shares no block."""
    prompt, rows = np.arange(length), normal(length, kv.num_kv_heads, kv.head_dim)
    kv.add(seq, prompt, salt=seq)
    with kv.step({seq: prompt}) as step:
        for layer in range(kv.num_layers):
            step.attend(layer, rows, rows, rows, sliding_window=1)  # so that filling takes no time


def seconds(call, *args):
    started = time.perf_counter()
    call(*args)
    return time.perf_counter() - started


class Decode:
    """The time inside `attend` is taken apart from the rest of a step, so that neither is a small difference."""

    def setup(self, sequences=64, length=256, layers=2):
        blocks = sequences * (length // BLOCK_SIZE + 32)
        self.kv = numkv.KVCache(layers, SMALL_KV_HEADS, SMALL_DIM, num_blocks=blocks)
        self.sequences, self.length = range(sequences), length
        for seq in self.sequences:
            fill(self.kv, seq, length)
        self.query, self.rows = normal(sequences, SMALL_HEADS, SMALL_DIM), normal(sequences, SMALL_KV_HEADS, SMALL_DIM)
        self.step()

    def attend(self, step):
        for layer in range(self.kv.num_layers):
            step.attend(layer, self.query, self.rows, self.rows)

    def attend_bare(self, batch):
        for cache in self.kv._manager.memory.caches.values():
            numkv.write_kv(self.rows, self.rows, cache, batch)
            numkv.paged_attention(self.query, cache, batch)

    def step(self, bare_first=None):
        """The seconds of bookkeeping, of `attend` and, if asked, of the bare operations on the same memory."""
        started, bare = time.perf_counter(), 0.0
        with self.kv.step({seq: [7] for seq in self.sequences}) as step:
            entered = time.perf_counter()
            if bare_first is not None:  # with a batch of its own, since the first call on each makes a plan
                batch = numkv.Batch(step._batches[0].block_tables, step._batches[0].seq_lens, block_size=BLOCK_SIZE)
                batch.positions  # noqa: B018
            if bare_first:
                bare = seconds(self.attend_bare, batch)
            attend = seconds(self.attend, step)
            if bare_first is False:
                bare = seconds(self.attend_bare, batch)
            leaving = time.perf_counter()
        return time.perf_counter() - leaving + entered - started, attend, bare

    def track_bookkeeping(self):
        return statistics.fmean(self.step()[0] for _ in range(BLOCK_SIZE))

    track_bookkeeping.unit = "seconds"


class Pool:
    """Each operation on a 256-token sequence, with some of the pool's blocks, or all, cached as prefixes."""

    params = ([10_000, 1_000_000],)
    param_names = ("blocks",)

    def setup(self, blocks, cached=10_000):
        self.kv, self.salts = self.construct(blocks), itertools.count()
        for seq in range(cached // 10_000):
            fill(self.kv, seq, 10_000 * BLOCK_SIZE)
            self.kv.free(seq)
        self.folder = tempfile.TemporaryDirectory()
        self.round()

    def teardown(self, blocks):
        self.folder.cleanup()

    def construct(self, blocks):
        return numkv.KVCache(1, 1, 1, num_blocks=blocks)

    def round(self):
        kv, salt, path = self.kv, next(self.salts), Path(self.folder.name) / "saved"
        calls = {
            "construct": lambda: self.construct(kv.num_blocks),
            "add and prefill": lambda: fill(kv, ("a", salt), 256),
            "add with a hit": lambda: kv.add("hit", np.arange(257), salt=("a", salt)),
            "fork": lambda: kv.fork("hit", "fork"),
            "truncate": lambda: kv.truncate("fork", 200),
            "keep": lambda: kv.keep("fork", np.arange(0, 200, 2)[None, None]),
            "read": lambda: kv.read("hit", 0),
            "save": lambda: kv.save("hit", path),
            "load": lambda: kv.load("loaded", path),
            "stats": kv.stats,
            "free": lambda: [kv.free(seq) for seq in ("loaded", "fork", "hit", ("a", salt))],
        }
        return {name: seconds(call) for name, call in calls.items()}

    def time_every_operation(self, blocks):
        self.round()


class Keep:
    """A quarter of 4,096 tokens, in 4 layers."""

    params = (["float16", "int8", "int4"],)
    param_names = ("format",)

    def setup(self, dtype):
        self.kv = numkv.KVCache(4, KV_HEADS, HEAD_DIM, num_blocks=320, dtype=dtype)
        fill(self.kv, "whole", 4096)
        self.indices = np.sort(normal(4, KV_HEADS, 4096).argsort()[..., :1024])
        self.time_keep(dtype)

    def time_keep(self, dtype):
        self.kv.fork("whole", "kept")
        self.kv.keep("kept", self.indices)
        self.kv.free("kept")


def main():
    for sequences, length, steps in (64, 2048, 32), (1, 2048, 400), (1, 256, 160):
        decode = Decode()
        decode.setup(sequences, length, LAYERS)
        bookkeeping, attend, bare = np.array([decode.step(bare_first=index % 2 == 0) for index in range(steps)]).T
        times = f"bookkeeping {1e3 * bookkeeping.mean():.2f} ms, attend {1e3 * attend.mean():.2f} ms"
        ratios = f"{bookkeeping.mean() / attend.mean():.1%}; attend / bare: {np.median(attend / bare):.3f}"
        print(f"{sequences} x {length}: {times}: {ratios}")
    pools = {blocks: Pool() for blocks in Pool.params[0]}
    for blocks, pool in pools.items():
        pool.setup(blocks, cached=blocks)
    rounds = [[pool.round() for pool in pools.values()] for _ in range(101)]
    for name in rounds[0][0]:
        medians = np.median([[each[name] for each in both] for both in rounds], axis=0)
        print(f"{name}:", ", ".join(f"{1e6 * t:.0f} us at {n:,} blocks" for n, t in zip(pools, medians, strict=True)))
    for dtype in Keep.params[0]:
        keep = Keep()
        keep.setup(dtype)
        print(f"keep, {dtype}: {1e3 * statistics.median(seconds(keep.time_keep, dtype) for _ in range(21)):.1f} ms")


if __name__ == "__main__":
    main()
