"""Random calls that mix rounded blocks, unequal heads, trees, drops, forks and files, in a pool that is often full."""

import contextlib
import itertools
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support.sequences import snapshot
from support.twin import Twin, depths_of

import numkv
from numkv import AttentionLayer, BoundsError, Eviction, InvalidArgumentError, OutOfBlocksError, SharedLayer
from numkv.sequences.growing import GrowingCache

pytest.importorskip("safetensors")

LAYERS = {
    "full": [AttentionLayer(2, 32), AttentionLayer(3, 32)],
    "mixed": [
        AttentionLayer(2, 32, sliding_window=11),
        AttentionLayer(2, 40, value_dim=32, latent=True),
        SharedLayer(0),
        SharedLayer(1),
    ],
}
POLICIES = {
    "none": None,
    "equal": Eviction(numkv.SnapKV(window=3), 40, slack=9),
    "unequal": Eviction(numkv.KeyDiff(), 30, guaranteed=0.2, slack=12),
    "once": Eviction(numkv.SnapKV(window=2), 20, guaranteed=0),
}
SIZE, ROLLBACK = 8, 3


class Workout:
    def __init__(self, rng, layers, dtype, policy, grows):
        self.rng, self.ids, self.grows, self.prompts = rng, itertools.count(), grows, {}
        self.options = {"dtype": dtype, "rollback": ROLLBACK, "compression": policy}
        if grows:
            self.kv = GrowingCache(layers, block_size=SIZE, **self.options)
        else:
            size = numkv.KVCache.from_layers(
                layers, max_bytes=2**20, block_size=SIZE, **self.options
            )._manager.layout.least
            self.kv = numkv.KVCache.from_layers(
                layers, max_bytes=size * rng.integers(9, 30), block_size=SIZE, **self.options
            )
        self.twin = Twin(self.kv, dtype, layers)

    def pick(self):
        return int(self.rng.choice(list(self.kv)))

    def add(self):
        prompt = [0] * self.rng.integers(1, 60) + self.rng.integers(2, size=self.rng.integers(20)).tolist()
        self.twin.add(seq := next(self.ids), prompt)
        self.prompts[seq] = prompt

    def step(self):
        rng, tokens, parents, accepted = self.rng, {}, {}, {}
        for seq in {self.pick() for _ in range(3)}:
            count = int(rng.choice([1, 1, 4, 7, 45]))
            tree = [int(rng.integers(-1, at)) for at in range(count)] if count < 9 and rng.random() < 0.4 else None
            pending = self.prompts[seq][self.kv.length(seq) :]
            depths = range(count) if tree is None else depths_of(tree)
            tokens[seq] = [pending[depth] if depth < len(pending) else int(rng.integers(2)) for depth in depths]
            if tree is not None:
                parents[seq], accepted[seq] = tree, None if rng.random() < 0.1 else int(rng.integers(count))
        if self.kv.blocks_needed(tokens, parents) > self.kv.free_blocks:
            with pytest.raises(OutOfBlocksError):
                self.twin.step(tokens, parents, accepted)
            self.free()
            return
        self.twin.step(tokens, parents, accepted, rng.random() < 0.3 and not self.grows, rng.random() < 0.3)
        policy = self.kv.compression
        for seq, at in itertools.product(tokens, self.twin.storing) if policy and policy.slack else ():
            if not self.twin.layers[at].sliding_window and seq not in parents and len(tokens[seq]) >= policy.window:
                assert np.mean(list(map(len, self.kv.positions(seq, at)))) <= policy.budget + policy.slack

    def fork(self):
        self.twin.fork(seq := self.pick(), new := next(self.ids))
        self.prompts[new] = self.prompts[seq]

    def free(self):
        self.twin.free(self.pick())

    @contextlib.contextmanager
    def refusable(self, *errors):
        before = snapshot(self.kv)
        try:
            yield
        except errors:
            assert snapshot(self.kv) == before

    def truncate(self):
        length = self.kv.length(seq := self.pick())
        with self.refusable(BoundsError):
            self.twin.truncate(seq, shorter := max(length - int(self.rng.choice([1, 3, 30])), 0))
            self.prompts[seq] = self.prompts[seq] if shorter == length else []

    def keep(self):
        rng, seq, indices = self.rng, self.pick(), [None] * len(self.twin.layers)
        is_equal, lead = rng.random() < 0.5, rng.integers(40)
        for at in (at for at in self.twin.storing if not self.twin.layers[at].sliding_window):
            held = list(map(len, self.kv.positions(seq, at)))
            shares = [0.8 if is_equal else rng.random() for _ in held]
            indices[at] = [
                np.sort(np.argsort(rng.random(n) - (np.arange(n) < lead))[: int(n * share)])
                for n, share in zip(held, shares, strict=True)
            ]
        is_shared = (
            self.kv.stats().shared_blocks or "channel" in self.twin.dtype
        )  # whose tiny rounded blocks are larger
        with self.refusable(InvalidArgumentError, *[OutOfBlocksError] * bool(is_shared)):
            self.twin.keep(seq, indices)

    def drop(self):
        seq = self.pick()
        start = min(int(self.rng.choice([0, 4, 4, 19])), self.kv.length(seq))
        stop = min(start + int(self.rng.choice([1, 8, 13])), self.kv.length(seq))
        with self.refusable(InvalidArgumentError, OutOfBlocksError):
            self.twin.drop(seq, start, stop)
            self.prompts[seq] = self.prompts[seq][:start] + self.prompts[seq][stop:]

    def swap(self):
        if self.grows:
            return
        file, new = self.twin.saved(seq := self.pick()), next(self.ids)
        if is_foreign := self.rng.random() < 0.3:
            other = numkv.KVCache.from_layers(self.twin.layers, max_bytes=2**21, block_size=12, **self.options)
            other.load(seq, file)
            file = Twin(other, self.twin.dtype).saved(seq)
        with self.refusable(OutOfBlocksError, *[numkv.FormatError] * is_foreign):
            self.kv.load(new, file)
            self.twin.copy(seq, new)
            self.prompts[new] = self.prompts[seq]
            contents = snapshot(self.kv)[1]
            assert is_foreign or contents[new][1] == contents[seq][1]

    def run(self, calls):
        choices = [
            self.add,
            *[self.step] * 7,
            self.fork,
            self.free,
            self.truncate,
            self.keep,
            self.drop,
            self.drop,
            self.swap,
        ]
        for _ in range(calls):
            (self.rng.choice(choices) if len(self.kv) else self.add)()
            self.twin.check()
            if len(self.kv) > 3:
                self.free()


@pytest.mark.parametrize(
    ("layers", "dtype", "policy", "grows"),
    [
        ("full", "float32", "none", False),
        ("full", "float32", "unequal", False),
        ("mixed", "float16", "equal", False),
        ("mixed", "int8", "none", False),
        ("full", "int4", "once", False),
        ("full", "int8_channel", "none", False),
        ("mixed", "int8_channel", "none", False),
        ("mixed", "int8_channel", "unequal", False),
        ("full", "int4_channel", "equal", False),
        ("mixed", "int8_channel", "none", True),
        ("full", "int8_channel", "unequal", True),
        ("mixed", "float32", "once", True),
    ],
)
@hypothesis.settings(
    max_examples=int(os.environ.get("WORKOUTS", 2)), deadline=None, database=None, derandomize=True, phases=["generate"]
)
@hypothesis.given(seed=st.integers(0, 2**32))
def test_contents_and_attention_agree_with_an_account_and_no_block_is_lost(layers, dtype, policy, grows, seed):
    Workout(np.random.default_rng(seed), LAYERS[layers], dtype, POLICIES[policy], grows).run(40)


def test_a_sequence_is_served_again_once_all_that_moved_is_dropped():
    twin = Twin(numkv.KVCache.from_layers(LAYERS["full"], max_bytes=2**18, dtype="float32", block_size=SIZE), "float32")
    twin.add("a", [0] * 6)
    twin.step({"a": [0] * 6})
    for _ in range(2):
        twin.drop("a", 4, 5)
    twin.step({"a": [0] * 12})
    assert twin.add("b", [0] * 17) == 16
    twin.check()
