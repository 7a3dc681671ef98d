"""Every operation on layers of different kinds, in any order, in a tiny pool and with failures, against plain lists."""

import contextlib
import copy
import itertools
import zlib
from dataclasses import dataclass, field

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from support.hybrids import (
    HYBRID,
    RECURRENT,
    WINDOW,
    WINDOWED,
    Evens,
    assert_holds,
    expected_attention,
    make_cache,
    run_layer,
    source_of,
)
from support.sequences import DIM, assert_accounted, marks, succeeds
from support.values import QUANTISED_ACCURACY, assert_rows_close

import numkv
from numkv import AttentionLayer, BoundsError, OutOfBlocksError
from numkv.models.layers import state_of

pytest.importorskip("safetensors")

SIZE, ROLLBACK, MOST_SEQUENCES = 3, 2, 4
SLIDING, FULL = AttentionLayer(1, DIM, sliding_window=WINDOW), AttentionLayer(2, DIM)
SETTINGS = {
    "every kind": {"layers": HYBRID, "max_bytes": 30_000},
    "no states": {"layers": WINDOWED, "max_bytes": 20_000},
    "compression": {"layers": [SLIDING, RECURRENT, FULL], "max_bytes": 14_000, "compression": Evens()},
    "only states": {"layers": [RECURRENT], "max_bytes": 5_000},
}
tokens_of = st.lists(st.sampled_from([0] * 7 + [1]), min_size=1, max_size=16)  # mostly equal, so that prefixes meet
picks = st.integers(0, 99)
interrupts = st.sampled_from([None] * 3) | st.integers(1, 400)


@dataclass
class Expected:
    tokens: list  # seen
    marks: list
    pending: list  # the rest of the prompt
    prompt_end: int
    first: int  # the first position that the windows hold
    started: bool = False
    previous: int | None = None  # the length before the last step
    private_from: float = np.inf  # where it was masked or compacted
    compacted_at: int = 0
    kept: dict = field(default_factory=dict)  # by layer, the marks that compaction left

    def compacted_layers(self):
        since = np.array(self.marks[self.compacted_at :], np.int64)[:, None]
        return {at: np.vstack([each, since.repeat(each.shape[1], axis=1)]) for at, each in self.kept.items()}


def first_held(length):
    return max(length - WINDOW + 1, 0) // SIZE * SIZE


class Machine(stateful.RuleBasedStateMachine):
    def __init__(self, options, folder):
        super().__init__()
        self.kv, self.path = make_cache(block_size=SIZE, rollback=ROLLBACK, **options), folder / "saved"
        self.layers, self.policy = options["layers"], options.get("compression")
        self.windows = [at for at, each in enumerate(self.layers) if getattr(each, "sliding_window", None)]
        self.has_states = any(map(state_of, self.layers))
        self.expected, self.ids, self.saved = {}, itertools.count(), None
        self.servable, self.lasting, self.was_full = set(), set(), False  # prefixes that may be found, and that must

    def pick(self, number):
        seq = list(self.expected)[number % len(self.expected)]
        return seq, self.expected[seq]

    def took_hit(self, seq, prompt, before=0):
        hit, ends = self.kv.length(seq), range(SIZE, len(prompt) - (self.policy.window if self.policy else 1) + 1, SIZE)
        assert hit in [before, *(end for end in ends if tuple(prompt[:end]) in self.servable and end > before)]
        if not self.was_full and not self.kv.stats().evicted_blocks:
            assert hit >= max((end for end in ends if tuple(prompt[:end]) in self.lasting), default=0)
        self.expected[seq] = Expected(prompt[:hit], marks(prompt[:hit]), prompt[hit:], len(prompt), first_held(hit))

    @stateful.precondition(lambda self: len(self.expected) < MOST_SEQUENCES)
    @stateful.rule(prompt=tokens_of, interrupt=interrupts)
    def add(self, prompt, interrupt):
        seq = next(self.ids)
        if succeeds(self.kv, lambda: self.kv.add(seq, prompt), interrupt):
            self.took_hit(seq, prompt)

    @stateful.initialize(prompt=tokens_of)
    def begin(self, prompt):
        self.add([0] * 6 + prompt, None)
        self.prefill(0, 7, None)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(number=picks, most=st.integers(1, 9), interrupt=interrupts)
    def prefill(self, number, most, interrupt):
        seq, each = self.pick(number)
        succeeds(self.kv, lambda: self.kv.next_chunk(seq, most), interrupt)
        chunk = self.kv.next_chunk(seq, most)
        if not each.started:
            self.took_hit(seq, each.tokens + each.pending, len(each.tokens))
        pending = self.expected[seq].pending
        assert chunk == pending[: len(chunk)]
        assert min(len(pending), 1 if self.has_states else most) <= len(chunk) <= most
        if chunk:
            self.step([(number, chunk)], "plain", None)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(
        chunks=st.lists(st.tuples(picks, st.lists(st.integers(0, 1), min_size=1, max_size=4)), min_size=1, max_size=3),
        kind=st.sampled_from(["plain"] * 4 + ["loads meanwhile"] * 2 + ["masked", "raises", "skips"]),
        interrupt=interrupts.map(lambda at: at and at * 4),
    )
    def step(self, chunks, kind, interrupt):
        kv, tokens, marked, last, after, outputs = self.kv, {}, {}, {}, {}, {}
        is_masked = kind == "masked" and source_of(self.layers, 0) is not None
        for number, chunk in chunks:
            seq, each = self.pick(number)
            tokens[seq] = (each.pending + chunk[len(each.pending) :])[: len(chunk)]
            each = after[seq] = copy.deepcopy(each)
            each.previous, last[seq] = len(each.tokens), ([None, *each.marks])[-1]
            each.private_from = min(each.private_from, each.previous) if is_masked else each.private_from
            each.tokens, each.pending = each.tokens + tokens[seq], each.pending[len(chunk) :]
            # What must never be served gets marks that no prompt has.
            honest = kind not in ("raises", "skips") and each.private_from > each.previous
            marked[seq] = marks(each.tokens, None if honest else "private")[each.previous :]
            each.marks += marked[seq]
        needed, free = kv.blocks_needed(tokens), kv.free_blocks
        self.was_full |= free - needed < max(each.size for each in kv._manager.pool.classes)

        def run():
            with kv.step(tokens) as step:
                assert kv.free_blocks == free - needed
                assert step.positions.tolist() == [p for e in after.values() for p in range(e.previous, len(e.tokens))]
                for index in range(len(self.layers) - (kind == "skips")):
                    outputs[index] = run_layer(
                        kv, step, index, marked, last, mask=np.full(1, -0.5) if is_masked else None
                    )
                    if kind == "loads meanwhile" and self.saved and not interrupt and index == len(self.layers) // 2:
                        self.load_and_free()
                if kind == "raises":
                    raise numkv.NumKVError

        refusals = {"raises": numkv.NumKVError, "skips": numkv.InvalidArgumentError}
        if not succeeds(kv, run, interrupt, OutOfBlocksError if needed > free else refusals.get(kind)):
            return
        assert needed <= free
        if not is_masked:
            seq, each = list(after.items())[-1]
            for index, output in outputs.items():
                if output is not None and not each.compacted_at:
                    expected = expected_attention(self.layers, each.marks, len(marked[seq]), index)
                    assert_rows_close(output[-len(expected) :], expected, QUANTISED_ACCURACY)
        for seq, each in after.items():
            self.commit(seq, each)

    def load_and_free(self):
        with contextlib.suppress(OutOfBlocksError):
            self.kv.load("meanwhile", self.path)
            assert_holds(self.kv, "meanwhile", self.saved.marks, kept=self.saved.compacted_layers())
            self.kv.free("meanwhile")
            self.offer(self.saved)

    def offer(self, each):
        ends = range(SIZE, min(len(each.tokens), each.private_from) + 1, SIZE)
        prefixes = {tuple(each.tokens[:end]) for end in ends if end == len(each.tokens) or not self.has_states}
        self.servable |= prefixes
        return prefixes

    def commit(self, seq, each):
        self.expected[seq], length, each.started = each, len(each.tokens), True
        if (
            (prefixes := self.offer(each))
            and not each.compacted_at
            and (length <= each.prompt_end or not self.has_states)
        ):
            self.lasting |= prefixes
        each.first = max(each.first, first_held(length - ROLLBACK))
        if 0 < each.prompt_end <= length:
            each.prompt_end = 0
            if self.policy and length > self.policy.window:
                each.kept = self.policy.kept(self.layers, each.marks)
                each.compacted_at, each.private_from = length, min(each.private_from, length)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(count=st.integers(1, 4))
    def decode(self, count):
        """Rules that only meet by chance would seldom fill the pool."""
        for _ in range(count):
            self.step([(number, [0]) for number in range(len(self.expected))], "plain", None)

    @stateful.precondition(lambda self: 0 < len(self.expected) < MOST_SEQUENCES)
    @stateful.rule(number=picks, interrupt=interrupts)
    def fork(self, number, interrupt):
        (seq, each), new_seq = self.pick(number), next(self.ids)
        if succeeds(self.kv, lambda: self.kv.fork(seq, new_seq), interrupt):
            self.expected[new_seq] = copy.deepcopy(each)

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(number=picks, removed=st.integers(1, 7), interrupt=interrupts)
    def truncate(self, number, removed, interrupt):
        seq, each = self.pick(number)
        length = max(len(each.tokens) - removed, 0)
        least = max(each.compacted_at, each.first + WINDOW - 1 if each.first and self.windows else 0)
        certain = length >= least and (length in (0, each.previous) or not self.has_states)
        if self.has_states and not certain:
            try:
                self.kv.truncate(seq, length)
            except BoundsError as error:
                nearest = int(error.reason.split()[-1])
                for known in len(each.tokens), each.previous:
                    assert known is None or known < least or abs(nearest - length) <= abs(known - length)
                self.kv.truncate(seq, length := nearest)
            assert length >= least
            assert length in (0, each.previous, len(each.tokens)) or tuple(each.tokens[:length]) in self.servable
        elif not succeeds(self.kv, lambda: self.kv.truncate(seq, length), interrupt, None if certain else BoundsError):
            return
        if length < len(each.tokens):
            each.tokens, each.marks, each.pending = each.tokens[:length], each.marks[:length], []
            each.previous, each.started = None, True
            each.private_from = each.private_from if each.private_from < length or each.compacted_at else np.inf

    @stateful.precondition(lambda self: self.expected)
    @stateful.rule(number=picks, save=st.booleans(), interrupt=interrupts)
    def free(self, number, save, interrupt):
        seq, each = self.pick(number)
        if save:
            self.kv.save(seq, self.path)
            self.saved = copy.deepcopy(each)
        if succeeds(self.kv, lambda: self.kv.free(seq), interrupt):
            del self.expected[seq]

    @stateful.precondition(lambda self: self.saved and len(self.expected) < MOST_SEQUENCES)
    @stateful.rule(interrupt=interrupts.map(lambda at: at and at * 4))
    def load(self, interrupt):
        seq, free = next(self.ids), self.kv.free_blocks
        if succeeds(self.kv, lambda: self.kv.load(seq, self.path), interrupt, OutOfBlocksError):
            self.expected[seq] = each = copy.deepcopy(self.saved)
            each.started, each.first = bool(each.tokens), max(each.first, first_held(len(each.tokens) - ROLLBACK))
            self.offer(each)
        else:
            assert self.kv.free_blocks == free

    @stateful.invariant()
    def contents_agree_and_blocks_add_up(self):
        assert_accounted(self.kv)
        assert self.kv.stats().sequences == len(self.expected)
        for seq, each in self.expected.items():
            assert {self.kv.held(seq, at) for at in self.windows} <= {len(each.tokens) - each.first}
            assert_holds(self.kv, seq, each.marks, kept=each.compacted_layers())

    def teardown(self):
        for seq in list(self.kv._manager.records):
            self.kv.free(seq)
        assert (self.kv.free_blocks, self.kv.used_bytes) == (self.kv.num_blocks, 0)


@pytest.mark.parametrize("name", SETTINGS)
def test_contents_agree_with_lists_and_no_block_is_lost(name, tmp_path):
    settings = hypothesis.settings(
        max_examples=15,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    pools = []

    @hypothesis.seed(zlib.crc32(name.encode()))
    def make_machine():
        machine = Machine(SETTINGS[name], tmp_path)
        pools.append(machine.kv._manager.pool)
        return machine

    stateful.run_state_machine_as_test(make_machine, settings=settings)
    assert any(each.evicted for pool in pools for each in pool.classes), "the pool was never full"
    assert any(pool.moves for pool in pools) or name == "only states"
