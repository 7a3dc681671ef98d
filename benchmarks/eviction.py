"""Moving and rounding tokens. `python -m benchmarks.eviction [NAME ...]` prints the manual's figures."""

import statistics
import sys
import time

import numpy as np

import numkv

from .common import HEAD_DIM, HEADS, KV_HEADS, normal
from .sequences import LAYERS, SMALL_DIM, SMALL_HEADS, SMALL_KV_HEADS, fill, seconds

SMALL, LARGE = (LAYERS, SMALL_HEADS, SMALL_KV_HEADS, SMALL_DIM), (8, HEADS, KV_HEADS, HEAD_DIM)


class Model:
    """A cache with room for so many float16 tokens, and the rows of a step."""

    def __init__(self, shape, tokens, **options):
        self.layers, self.heads, self.kv_heads, self.dim = shape
        max_bytes = self.layers * self.kv_heads * self.dim * 4 * tokens
        self.kv = numkv.KVCache(self.layers, self.kv_heads, self.dim, max_bytes=max_bytes, **options)
        self.query, self.rows = normal(1024, self.heads, self.dim), normal(1024, self.kv_heads, self.dim)

    def step(self, seq, tokens=(7,), parents=None, last=None):
        """The seconds in `attend`, and all the others."""
        first = self.kv.length(seq) % (1025 - len(tokens))
        query, rows = self.query[first : first + len(tokens)], self.rows[first : first + len(tokens)]
        started = time.perf_counter()
        with self.kv.step({seq: tokens}, parents and {seq: parents}) as step:
            attend = seconds(lambda: [step.attend(layer, query, rows, rows) for layer in range(self.layers)])
            if parents:
                step.accept(seq, last)
        return np.array([attend, time.perf_counter() - started - attend])

    def unequal(self, length, share):
        """Indices that keep about this share, with the longest head three times the shortest."""
        counts = np.linspace(0.5, 1.5, self.kv_heads) * length * share
        rng = np.random.default_rng(0)
        return [
            [np.sort(rng.permutation(length)[: int(n)]) for n in rng.permutation(counts)] for _ in range(self.layers)
        ]


def median_ratio(first, second, rounds):
    first(), second()
    return statistics.median(first() / second() for _ in range(rounds))


class Keep:
    """4,096 tokens of SmolLM2's shape, beside `np.copyto` of as many bytes as remain."""

    params = (["float16", "int8", "int4_channel"], ["all but one", "unequal half"])
    param_names = ("format", "kept")

    def setup(self, dtype, kept, pool_tokens=2 * 4096):
        self.model = model = Model(SMALL, pool_tokens, dtype=dtype, prefix_caching=False)
        every = np.broadcast_to(np.delete(np.arange(4096), 4), (model.layers, model.kv_heads, 4095))
        self.indices = every if kept == "all but one" else model.unequal(4096, 0.5)

    def keep(self):
        kv = self.model.kv
        fill(kv, 0, 4096)
        elapsed, self.moved = seconds(kv.keep, 0, self.indices), kv.used_bytes
        kv.free(0)
        return elapsed

    def track_over_a_plain_copy(self, dtype, kept, rounds=1):
        self.keep()
        source, target = np.ones((2, self.moved), np.uint8)
        return median_ratio(self.keep, lambda: seconds(np.copyto, target, source), rounds)

    track_over_a_plain_copy.unit = "ratio"


class Speeds:
    def track_decode_speedup_with_unequal_heads(self, length=4096, rounds=1):
        """A quarter of the tokens, beside all, in turns of 8 steps."""
        model = Model(LARGE, length * 3 // 2)
        fill(model.kv, "all", length)
        model.kv.fork("all", "kept")
        model.kv.keep("kept", model.unequal(length, 0.25))

        def attend(seq):
            return sum(model.step(seq)[0] for _ in range(8))

        return median_ratio(lambda: attend("all"), lambda: attend("kept"), rounds)

    def track_eviction_over_attention(self, evictions=1, guaranteed=1.0):
        """What the steps that evict take beyond the others, over the others' time in `attend`."""
        policy = numkv.Eviction(numkv.KeyDiff(), 1024, slack=128, guaranteed=guaranteed)
        model = Model(SMALL, 2048, compression=policy)
        fill(model.kv, 0, 1100)
        times = np.array([model.step(0) for _ in range(129 * evictions)]).reshape(evictions, 129, 2)
        usual = times[:, :-1].mean(axis=1)
        return np.median((times[:, -1] - usual).sum(axis=1) / (129 * usual[:, 0]))

    def track_accept_over_attention(self, rounds=3):
        """A path of 3 from a tree of 8, on 4,096 tokens. It counts all of the step outside `attend`."""
        model = Model(SMALL, 4608)
        fill(model.kv, 0, 4096)
        times = [model.step(0, [7] * 8, [-1, 0, 0, 1, 1, 2, 2, 5], 6) for _ in range(rounds + 1)]
        return statistics.median(rest / attend for attend, rest in times[1:])

    def track_rounding_over_attention(self, dtype="int4_channel", length=2048, rounds=1):
        """The whole time of 64 decode steps, over their time in `attend`."""
        model = Model(LARGE, length + 1024, dtype=dtype)
        fill(model.kv, 0, length)
        times = [np.sum([model.step(0) for _ in range(64)], axis=0) for _ in range(rounds + 1)]
        return statistics.median(each.sum() / each[0] for each in times[1:])

    track_decode_speedup_with_unequal_heads.unit = track_eviction_over_attention.unit = "ratio"
    track_accept_over_attention.unit = track_rounding_over_attention.unit = "ratio"


def long_prompt():
    """65,536 tokens in a pool of 2,048. Returns the seconds, and the most blocks in use."""
    model, most = Model((2, *SMALL[1:]), 2048, compression=numkv.Eviction(numkv.KeyDiff(), 1024, slack=128)), 0
    model.kv.add(0, np.arange(65536))
    started = time.perf_counter()
    while chunk := model.kv.next_chunk(0, 512):
        most = max(most, model.kv.num_blocks - model.kv.free_blocks + model.kv.blocks_needed({0: chunk}))
        model.step(0, chunk)
    return f"{time.perf_counter() - started:.1f} s, at most {most} of {model.kv.num_blocks} blocks"


def keep():
    formats = "float16", "int8", "int4", "int8_channel", "int4_channel"
    for dtype, pool_tokens in [*((each, 2 * 4096) for each in formats), ("float16", 4096 + 16)]:
        for kept in Keep.params[1]:
            (each := Keep()).setup(dtype, kept, pool_tokens)
            ratio = each.track_over_a_plain_copy(dtype, kept, rounds=9)
            times = f"{1e3 * each.keep():.0f} ms, {ratio:.2f} times a plain copy"
            yield f"{dtype}, {kept}, in a pool of {pool_tokens}: {times}"


def main(names):
    speeds = Speeds()
    reports = {
        "keep": lambda: "".join(f"\n  {line}" for line in keep()),
        "unequal": lambda: f"{speeds.track_decode_speedup_with_unequal_heads(16384, 9):.2f} times as fast",
        "eviction": lambda: [f"{speeds.track_eviction_over_attention(5, share):.3f}" for share in (1.0, 0.2)],
        "prompt": long_prompt,
        "accept": lambda: f"{speeds.track_accept_over_attention(31):.3f} of attention",
        "rounding": lambda: [f"{speeds.track_rounding_over_attention(f'int{n}_channel', 8192, 3):.3f}" for n in (8, 4)],
    }
    for name in names or reports:
        print(f"{name}:", reports[name]())


if __name__ == "__main__":
    main(sys.argv[1:])
