"""What KVCache adds to the kernels. `python -m benchmarks.sequences` prints the comparisons that the manual gives."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import numkv

from .common import BLOCK_SIZE, normal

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
        self.sequences = range(sequences)
        for seq in self.sequences:
            fill(self.kv, seq, length)
        self.query, self.rows = normal(sequences, SMALL_HEADS, SMALL_DIM), normal(sequences, SMALL_KV_HEADS, SMALL_DIM)
        self.step()

    def attend(self, step):
        for layer in range(self.kv.num_layers):
            step.attend(layer, self.query, self.rows, self.rows)

    def step(self):
        """The seconds of entering and committing, and of `attend`."""
        started = time.perf_counter()
        with self.kv.step({seq: [7] for seq in self.sequences}) as step:
            attend = seconds(self.attend, step)
        return time.perf_counter() - started - attend, attend

    def track_bookkeeping(self):
        return statistics.fmean(self.step()[0] for _ in range(BLOCK_SIZE))

    track_bookkeeping.unit = "seconds"


class Windows:
    """Five layers with a window of 1,024 to one with full attention, in Gemma 3 12B's shapes, at 32,768 tokens."""

    LENGTH, WINDOW, CHUNK, HEADS, KV_HEADS, DIM = 32768, 1024, 256, 16, 8, 256

    def setup(self):
        from numkv.models import footprint

        shape, self.windows = (self.KV_HEADS, self.DIM), [self.WINDOW] * 5 + [None]
        layers = [numkv.AttentionLayer(*shape, sliding_window=window) for window in self.windows]
        load = footprint.Load(self.LENGTH + BLOCK_SIZE, chunk=self.CHUNK)
        max_bytes = footprint.pool_bytes(footprint.layout_of(layers, "float16", BLOCK_SIZE), load)
        self.kv, rows = numkv.KVCache.from_layers(layers, max_bytes=max_bytes), normal(self.CHUNK, *shape)
        self.kv.add(0, np.arange(self.LENGTH))
        while chunk := self.kv.next_chunk(0, self.CHUNK):
            with self.kv.step({0: chunk}) as step:
                for layer in range(len(layers)):
                    step.attend(layer, rows, rows, rows, sliding_window=1)
        self.lengths = [window or self.LENGTH for window in self.windows]
        self.ideal = sum(self.lengths) * 2 * rows[0].astype(np.float16).nbytes
        self.caches = [numkv.PagedCache.allocate(n // BLOCK_SIZE, BLOCK_SIZE, *shape) for n in self.lengths]
        for cache, length in zip(self.caches, self.lengths, strict=True):
            for start in range(0, length, self.CHUNK):
                numkv.write_kv(rows, rows, cache, np.arange(start, start + self.CHUNK))
        self.tables = {n: np.arange(n // BLOCK_SIZE)[None] for n in self.lengths}
        self.query, self.rows = normal(1, self.HEADS, self.DIM), rows[:1]
        self.managed()
        self.bare(self.new_batches())

    def managed(self):
        with self.kv.step({0: [7]}) as step:
            for layer in range(len(self.windows)):
                step.attend(layer, self.query, self.rows, self.rows)

    def new_batches(self):
        return {n: numkv.Batch(table, [n], block_size=BLOCK_SIZE) for n, table in self.tables.items()}

    def bare(self, batches):
        """On caches that hold exactly what is attended to."""
        for cache, length in zip(self.caches, self.lengths, strict=True):
            numkv.write_kv(self.rows, self.rows, cache, batches[length])
            numkv.paged_attention(self.query, cache, batches[length])

    def over(self, bare):
        ratios = []
        for _ in range(4):
            self.kv.truncate(0, self.LENGTH)
            ratios += [seconds(self.managed) / seconds(bare) for _ in range(BLOCK_SIZE)]
        return statistics.median(ratios)

    def track_pool_over_ideal(self):
        return self.kv.nbytes / self.ideal

    def track_decode_over_bare(self):
        return self.over(lambda: self.bare(self.new_batches()))

    def track_decode_over_bare_with_plans_made_beforehand(self):
        batches = self.new_batches()
        return self.over(lambda: self.bare(batches))

    track_pool_over_ideal.unit = track_decode_over_bare.unit = "ratio"
    track_decode_over_bare_with_plans_made_beforehand.unit = "ratio"


class Extremes:
    """Work that must cost only what it touches, with one channel. Each is a ratio that should be near 1."""

    def step(self, kv, tokens, **options):
        with kv.step(tokens) as step:
            rows = np.broadcast_to(np.float32(1), (len(step.positions), 1, 1))
            step.attend(0, rows, rows, rows, **options)

    def decode(self, kv, sequences):
        return statistics.median(seconds(self.step, kv, {seq: [7] for seq in sequences}) for _ in range(17))

    def crowd(self, salt_of):
        kv, prompt = numkv.KVCache(1, 1, 1, num_blocks=40_000), np.arange(64)
        for seq in range(10_000):
            kv.add(seq, prompt, salt_of(seq))
        self.step(kv, dict.fromkeys(range(10_000), prompt), sliding_window=1)
        for seq in range(10_000):
            kv.free(seq)

    def track_equal_over_distinct_prompts(self):
        """10,000 prompts of 64 tokens in one step, and then freed."""
        fill(numkv.KVCache(1, 1, 1, num_blocks=4), 0, 64)
        return seconds(self.crowd, lambda seq: None) / seconds(self.crowd, lambda seq: seq)

    def track_short_and_long_together_over_apart(self):
        """A token for each of 1,000 short sequences and for one of 2**20 tokens."""
        kv, short = numkv.KVCache(1, 1, 1, num_blocks=2**16 + 5_000), range(1000)
        for seq in "long", *short:
            fill(kv, seq, 2**20 if seq == "long" else 4)
        return self.decode(kv, ["long", *short]) / (self.decode(kv, ["long"]) + self.decode(kv, short))

    def track_window_after_four_million_over_a_thousand(self):
        times = []
        for length in 4_000_000, 1_000:
            kv = numkv.KVCache(1, 1, 1, num_blocks=length // BLOCK_SIZE + 8, sliding_window=64)
            fill(kv, 0, length)
            times.append(self.decode(kv, [0]))
        return times[0] / times[1]

    track_equal_over_distinct_prompts.unit = track_short_and_long_together_over_apart.unit = "ratio"
    track_window_after_four_million_over_a_thousand.unit = "ratio"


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


def main():
    decode, windows, extremes = Decode(), Windows(), Extremes()
    decode.setup(64, 2048, LAYERS)
    bookkeeping, attend = 1e3 * np.mean([decode.step() for _ in range(BLOCK_SIZE)], axis=0)
    print(f"64 x 2,048: entering and committing {bookkeeping:.2f} ms, attend {attend:.0f} ms")
    windows.setup()
    print(f"5 windows to 1: held {windows.kv.used_bytes / windows.ideal:.3f} of the ideal")
    for benchmark in windows, extremes:
        for name in (name for name in dir(benchmark) if name.startswith("track_")):
            print(f"{name.removeprefix('track_').replace('_', ' ')}: {getattr(benchmark, name)():.3f}")
    pools = {blocks: Pool() for blocks in Pool.params[0]}
    for blocks, pool in pools.items():
        pool.setup(blocks, cached=blocks)
    rounds = [[pool.round() for pool in pools.values()] for _ in range(101)]
    for name in rounds[0][0]:
        medians = np.median([[each[name] for each in both] for both in rounds], axis=0)
        print(f"{name}:", ", ".join(f"{1e6 * t:.0f} us at {n:,} blocks" for n, t in zip(pools, medians, strict=True)))


if __name__ == "__main__":
    main()
