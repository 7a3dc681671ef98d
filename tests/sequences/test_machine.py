"""Every operation of KVCache in any order, in a tiny pool and with failures, against plain lists."""

import contextlib
import copy
import itertools
import zlib
from dataclasses import dataclass

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from support.sequences import (
    FORMATS,
    KV_HEADS,
    LAYERS,
    Halves,
    assert_accounted,
    assert_holds,
    attend,
    dense_attention,
    failing_compaction,
    inputs,
    kept,
    make_cache,
    marks,
    stored,
    succeeds,
)
from support.values import QUANTISED_ACCURACY, assert_rows_close, rngs

import numkv
from numkv.sequences.blocks import prefixes

pytest.importorskip("safetensors")

SIZE, BLOCKS, WINDOW = 3, 9, 2
SETTINGS = {
    "plain": {},
    "window": {"sliding_window": 4, **FORMATS["pair"]},
    "compression": {"compression": Halves(WINDOW), **FORMATS["int8"]},
}
# Few and mostly equal tokens, so that prefixes meet.
tokens_of = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=11)
chunks_of = st.lists(st.integers(0, 2), min_size=1, max_size=4)
picks = st.integers(0, 99)
interrupts = st.sampled_from([None] * 3) | st.integers(1, 400)


@dataclass
class Expected:
    salt: object
    tokens: list  # seen
    pending: list  # the rest of the prompt
    rows: list  # for each token held, a mark for each layer and head
    prompt_end: int
    compacted_at: int = 0
    masked_from: float = np.inf

    def keep(self, indices):
        if len(indices[0][0]) < len(self.rows):
            self.rows, self.compacted_at = list(kept(self.marks, indices).transpose(1, 0, 2)), len(self.tokens)

    @property
    def marks(self):
        return np.array(self.rows, np.int64).reshape(-1, LAYERS, KV_HEADS).transpose(1, 0, 2)


def as_rows(marked):
    return [np.full((LAYERS, KV_HEADS), mark) for mark in marked]


class Machine(stateful.RuleBasedStateMachine):
    def __init__(self, options, folder):
        super().__init__()
        self.kv, self.path = make_cache(BLOCKS, block_size=SIZE, **options), folder / "saved"
        self.window, self.policy = options.get("sliding_window"), options.get("compression")
        self.expected, self.ids, self.saved, self.servable = {}, itertools.count(), None, set()
        self.marks_by_key = {}

    def pick(self, number):
        seq = list(self.expected)[number % len(self.expected)]
        return seq, self.expected[seq]

    def first_needed(self, length):
        return max(length - self.window + 1, 0) if self.window else 0

    @stateful.precondition(lambda self: len(self.expected) < 4)
    @stateful.rule(prompt=tokens_of, salt=st.sampled_from([None, None, "b"]), interrupt=interrupts)
    def add(self, prompt, salt, interrupt):
        seq = next(self.ids)
        if not succeeds(self.kv, lambda: self.kv.add(seq, prompt, salt), interrupt):
            return
        hit, most = self.kv.length(seq), len(prompt) - (WINDOW if self.policy else 1)
        known = [end for end in range(SIZE, most + 1, SIZE) if (salt, *prompt[:end]) in self.servable]
        assert hit in [0, *known]
        if not self.kv.stats().evicted_blocks:
            assert hit == max(known, default=0)
        rows = as_rows(marks(prompt, salt)[self.first_needed(hit) // SIZE * SIZE : hit])
        self.expected[seq] = Expected(salt, prompt[:hit], prompt[hit:], rows, len(prompt))

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(
        chunks=st.lists(st.tuples(picks, chunks_of), min_size=1, max_size=3),
        kind=st.sampled_from(["plain"] * 5 + ["masked", "raises", "skips"]),
        interrupt=interrupts.map(lambda at: at and at * 3),
    )
    def step(self, chunks, kind, interrupt):
        tokens, marked, after = {}, {}, {}
        for number, chunk in chunks:
            seq, each = self.pick(number)
            tokens[seq] = (each.pending + chunk[len(each.pending) :])[: len(chunk)]
            each = after[seq] = copy.deepcopy(each)
            start = len(each.tokens)
            each.masked_from = min(each.masked_from, start) if kind == "masked" else each.masked_from
            each.tokens, each.pending = each.tokens + tokens[seq], each.pending[len(chunk) :]
            # What must never be served gets marks that no prompt has.
            honest = kind == "plain" and each.masked_from > start and not each.compacted_at
            marked[seq] = marks(each.tokens, each.salt if honest else "private")[start:]
            each.rows += as_rows(marked[seq])
        needed, free, outputs = self.kv.blocks_needed(tokens), self.kv.free_blocks, []

        def run():
            with self.kv.step(tokens) as step:
                assert self.kv.free_blocks == free - needed
                seen = [range(len(self.expected[seq].tokens), len(each.tokens)) for seq, each in after.items()]
                assert step.positions.tolist() == list(itertools.chain(*seen))
                for layer in range(kind == "skips", LAYERS):
                    mask = np.full(1, -0.5) if kind == "masked" else None
                    outputs.append(attend(self.kv, step, layer, list(itertools.chain(*marked.values())), mask=mask))
                if kind == "raises":
                    raise numkv.NumKVError

        refusals = {"raises": numkv.NumKVError, "skips": numkv.InvalidArgumentError}
        if not succeeds(self.kv, run, interrupt, numkv.OutOfBlocksError if needed > free else refusals.get(kind)):
            return
        assert needed <= free
        for seq, each in after.items():
            self.commit(seq, each)
        if not self.window and not each.compacted_at:
            expected = dense_attention(inputs(self.kv, marked[seq], 1)[0], *self.kv.read(seq, 1))
            assert_rows_close(outputs[1][-len(expected) :], expected, QUANTISED_ACCURACY)

    @stateful.initialize(prompt=tokens_of)
    def begin(self, prompt):
        self.add([0] * 4 + prompt, None, None)
        self.step([(0, prompt + [0] * 3)], "plain", None)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(rng=rngs)
    def branch_and_go_on(self, rng):
        """Rules that only meet by chance would seldom write into a shared or cached block."""
        number = rng.integers(len(self.expected))
        if len(self.expected) < 4 and rng.random() < 0.5:
            self.fork(number, None)
        for each in number, -1:
            if rng.random() < 0.3:
                self.truncate(each, rng.integers(1, 3), None)
            chunk = rng.integers(3, size=rng.integers(1, 4)).tolist()
            self.step([(each, chunk)], "masked" if rng.random() < 0.15 else "plain", None)

    def commit(self, seq, each):
        self.expected[seq], length = each, len(each.tokens)
        if not each.compacted_at:
            ends = range(SIZE, min(length, each.masked_from) + 1, SIZE)
            self.servable.update((each.salt, *each.tokens[:end]) for end in ends)
            keys = prefixes.chain(prefixes.digest_of_salt(each.salt), np.int64(each.tokens).tobytes(), 8 * SIZE)
            marked = marks(each.tokens, each.salt)
            self.marks_by_key |= {key: marked[end - SIZE : end] for end, (key, _) in zip(ends, keys, strict=False)}
        del each.rows[: max(self.first_needed(length) // SIZE * SIZE - (length - len(each.rows)), 0)]
        if 0 < each.prompt_end <= length:
            each.prompt_end = 0
            if self.policy and length >= WINDOW:
                each.keep([self.policy.indices(layer, len(each.rows)) for layer in range(LAYERS)])

    @stateful.precondition(lambda self: 0 < len(self.expected) < 4)
    @stateful.rule(number=picks, interrupt=interrupts)
    def fork(self, number, interrupt):
        (seq, each), new_seq = self.pick(number), next(self.ids)
        if succeeds(self.kv, lambda: self.kv.fork(seq, new_seq), interrupt):
            self.expected[new_seq] = copy.deepcopy(each)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(number=picks, removed=st.integers(1, 7), interrupt=interrupts)
    def truncate(self, number, removed, interrupt):
        seq, each = self.pick(number)
        length = len(each.tokens) - removed
        released = self.window and self.first_needed(length) < len(each.tokens) - len(each.rows)
        refusal = numkv.BoundsError if length < each.compacted_at or released else None
        if succeeds(self.kv, lambda: self.kv.truncate(seq, length), interrupt, refusal):
            each.tokens, each.pending, each.rows = each.tokens[:length], [], each.rows[:-removed]
            each.masked_from = each.masked_from if each.masked_from < length else np.inf

    @stateful.precondition(lambda self: self.expected and not self.window)
    @stateful.rule(number=picks, removed=st.integers(0, 6), leading=st.integers(0, 7), late=st.booleans())
    def keep(self, number, removed, leading, late):
        seq, each = self.pick(number)
        scores = np.random.default_rng(number).random((LAYERS, KV_HEADS, len(each.rows)))
        scores[..., :leading] = 0
        indices = np.sort(scores.argsort(kind="stable")[..., : max(len(each.rows) - removed, 0)])
        refusal = numkv.OutOfBlocksError if self.kv.stats().shared_blocks else None
        if self.policy and each.prompt_end and len(each.tokens) > max(each.prompt_end - WINDOW, 0):
            refusal = numkv.InvalidArgumentError
        with failing_compaction(KeyboardInterrupt) if late else contextlib.nullcontext():
            done = succeeds(self.kv, lambda: self.kv.keep(seq, indices), None, refusal)
        if done:
            each.keep(indices)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(number=picks, save=st.booleans(), interrupt=interrupts)
    def free(self, number, save, interrupt):
        seq, each = self.pick(number)
        if save:
            self.kv.save(seq, self.path)
            self.saved = copy.deepcopy(each)
        if succeeds(self.kv, lambda: self.kv.free(seq), interrupt):
            del self.expected[seq]

    @stateful.precondition(lambda self: self.saved and len(self.expected) < 4)
    @stateful.rule(interrupt=interrupts)
    def load(self, interrupt):
        seq, lacks_room = next(self.ids), len(self.saved.rows) > self.kv.free_blocks * SIZE
        if succeeds(
            self.kv, lambda: self.kv.load(seq, self.path), interrupt, numkv.OutOfBlocksError if lacks_room else None
        ):
            self.commit(seq, copy.deepcopy(self.saved))

    @stateful.invariant()
    def contents_agree_and_blocks_add_up(self):
        assert_accounted(self.kv)
        assert self.kv.stats().sequences == len(self.expected)
        for seq, each in self.expected.items():
            assert (self.kv.length(seq), self.kv.held(seq)) == (len(each.tokens), len(each.rows))
            assert_holds(self.kv, seq, each.marks)

    @stateful.invariant()
    def every_block_that_can_be_found_holds_its_prefix(self):
        [group] = self.kv._manager.groups
        keys = group.blocks.exact.index.keys
        slots = group.blocks.exact.places[list(keys)][:, None] * SIZE + np.arange(SIZE)
        found = numkv.read_kv(self.kv._manager.memory.caches[1].exact, slots.ravel())
        expected = stored(self.kv, [mark for key in keys.values() for mark in self.marks_by_key[key]], 1)
        assert found[0].tobytes() == expected[0].tobytes()

    def teardown(self):
        for seq in list(self.kv._manager.records):
            self.kv.free(seq)
        assert self.kv.free_blocks == BLOCKS


@pytest.mark.parametrize("name", SETTINGS)
def test_contents_agree_with_lists_and_no_block_is_lost(name, tmp_path):
    settings = hypothesis.settings(
        max_examples=45,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = hypothesis.seed(zlib.crc32(name.encode()))(lambda: Machine(SETTINGS[name], tmp_path))
    stateful.run_state_machine_as_test(machine, settings=settings)
