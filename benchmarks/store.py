"""The prefix store. `python -m benchmarks.store [NAME ...]` prints the comparisons that the manual gives."""

import concurrent.futures
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

import numkv

from .common import normal
from .sequences import LAYERS, SMALL_DIM, SMALL_KV_HEADS, seconds

TOKENS = 4096


def open_store(folder):
    return numkv.PrefixStore(folder, max_bytes=2**32, model="benchmark")


def fill(kv, prompt):
    kv.add("filled", prompt)
    while chunk := kv.next_chunk("filled", 1024):
        rows = normal(len(chunk), kv.num_kv_heads, kv.head_dim)
        with kv.step({"filled": chunk}) as step:
            for layer in range(kv.num_layers):
                step.attend(layer, rows, rows, rows, sliding_window=1)  # so that filling takes no time
    kv.free("filled")


def smollm2_cache(store):
    return numkv.KVCache(LAYERS, SMALL_KV_HEADS, SMALL_DIM, num_blocks=TOKENS // 16 + 1, store=store)


def warm_up():
    fill(numkv.KVCache(1, SMALL_KV_HEADS, SMALL_DIM, num_blocks=2), [1, 2])
    np.ones(2**28, np.uint8)  # A virtual machine is slow to get back the free pages that it gave its host.


def load(folder):
    """With the store's opening, and the first touch of the cache's memory."""
    assert smollm2_cache(open_store(folder)).add("a", range(TOKENS + 1)) == TOKENS


def read_and_check(folder):
    for path in Path(folder).glob("*.0"):
        zlib.crc32(path.read_bytes())


class Load:
    """4,096 tokens of SmolLM2-135M, whose files are in the page cache. Each round of asv is a new process."""

    number, repeat, warmup_time = 1, 1, 0

    def setup_cache(self, folder="load"):
        with open_store(folder) as store:
            fill(smollm2_cache(store), np.arange(TOKENS))
        return str(Path(folder).resolve())

    def setup(self, folder):
        warm_up()

    def time_load(self, folder):
        load(folder)

    def time_read_and_check(self, folder):
        read_and_check(folder)


class Entries:
    """A store of small entries, in prompts of 100 blocks."""

    params = ([1000, 10_000],)
    param_names = ("entries",)

    @staticmethod
    def cache(store):
        return numkv.KVCache(1, 1, 16, num_blocks=1024, block_size=4, store=store)

    @staticmethod
    def prompt(number):
        return np.arange(401) + number

    def setup_cache(self, parent="entries", sizes=params[0]):
        for entries in sizes:
            with open_store(Path(parent, str(entries))) as store:
                kv = self.cache(store)
                for number in range(entries // 100):
                    fill(kv, self.prompt(number))
        return str(Path(parent).resolve())

    def setup(self, parent, entries):
        self.store = open_store(Path(parent, str(entries)))
        self.kv, self.numbers = self.cache(self.store), itertools.cycle(range(0, entries // 100, entries // 1000))

    def teardown(self, parent, entries):
        self.store.close()

    def time_open(self, parent, entries):
        open_store(Path(parent, str(entries)))

    def time_add(self, parent, entries):
        """Of 100 blocks that only the store has, until their use is in the index."""
        assert self.kv.add("a", self.prompt(next(self.numbers))) == 400
        self.kv.free("a")
        self.kv.clear_prefixes()
        self.kv.flush()


def in_new_process(call, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up) as process:
        return process.submit(seconds, call, *args).result()


def compare_loading(folder):
    Load().setup_cache(folder)
    pairs = [[in_new_process(call, folder) for call in (load, read_and_check)] for _ in range(5)]
    loading, reading = map(statistics.median, zip(*pairs, strict=True))
    print(f"load: {loading * 1e3:.0f} ms; read and CRC: {reading * 1e3:.0f} ms; {loading / reading:.2f} times")


def compare_entries(folder, sizes=(1000, 100_000)):
    (benchmark := Entries()).setup_cache(folder, sizes)
    for entries in sizes:
        benchmark.setup(folder, entries)
        opening, adding = (
            statistics.median(seconds(call, folder, entries) for _ in range(count))
            for call, count in ((benchmark.time_open, 5), (benchmark.time_add, 51))
        )
        print(f"{entries:,} entries: open {opening * 1e3:.1f} ms, add {adding * 1e3:.2f} ms")


def compare_model(folder, chunk=512, decoded=32):
    """SmolLM2 runs with a store and without, in turns, which each end with a flush."""
    from examples import llama

    model = llama.load_model(llama.find_model(llama.DEFAULT_MODEL))
    prompt = np.random.default_rng(0).integers(len(model.embedding), size=TOKENS).tolist()

    def run(kv, chunks):
        for tokens in chunks:
            llama.next_logits(model, kv, {"a": tokens})
        kv.flush()

    with open_store(folder) as store:
        caches = [llama.new_cache(model, 2 * TOKENS // 16, store=each) for each in (None, None, store)]
        for kv in caches:
            kv.add("a", prompt)
        run(caches[0], [prompt[:chunk]])  # loads the kernels
        prefill = [[prompt[at : at + chunk]] for at in range(0, TOKENS, chunk)]
        for name, turns in ("prefill", prefill), ("decode", [[[7]] * decoded] * 12):
            pairs = []
            for order, chunks in zip(itertools.cycle((1, -1)), turns):
                pairs.append([seconds(run, kv, chunks) for kv in caches[1:][::order]][::order])
            plain, stored = map(sum, zip(*pairs, strict=True))
            median = statistics.median(second / first for first, second in pairs)
            print(f"{name}: {plain:.2f} s, and {stored:.2f} s with a store; the median pair's ratio is {median:.3f}")


COMPARISONS = {"loading": compare_loading, "entries": compare_entries, "model": compare_model}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or COMPARISONS:
        with tempfile.TemporaryDirectory() as temporary:
            COMPARISONS[chosen](temporary)
