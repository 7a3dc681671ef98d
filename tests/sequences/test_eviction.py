"""Eviction in a KVCache: unequal heads, slack, and the memory that comes back."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from support import hybrids
from support.sequences import assert_accounted, failing_compaction, on_host, snapshot
from support.twin import Twin

import numkv
from numkv import (
    AttentionLayer,
    BoundsError,
    Eviction,
    InvalidArgumentError,
    KeyDiff,
    KVCache,
    OutOfBlocksError,
    Recent,
)
from numkv.sequences.moving import rewrite

TOKENS = list(range(400))
LAYERS = [AttentionLayer(3, 16)] * 2
ROW = 2 * 16 * 4  # the bytes of one head's token


class ByPosition:
    """Scores that depend only on the layer, the head and the position. It logs its calls."""

    TABLE = np.random.default_rng(0).random((2, 3, 400)) * [[1], [2], [4]]

    def __init__(self, window=0):
        self.window, self.calls = window, []

    def score(self, query, key, context):
        self.calls.append((query, key, context))
        heads = range(key.shape[1]) if context.head is None else [context.head]
        return [self.TABLE[context.layer, head, own] for head, own in zip(heads, context.positions, strict=True)]


def twin_of(policy=None, num_blocks=64, dtype="float32", device="cpu", **options):
    kv = KVCache(
        2, 3, 16, num_blocks=num_blocks, block_size=4, dtype=dtype, compression=policy, device=device, **options
    )
    return Twin(kv, dtype, None, device)


def started(policy=None, length=40, **options):
    twin = twin_of(policy, **options)
    twin.add("a", TOKENS[:length])
    twin.step({"a": TOKENS[:length]})
    return twin


def positions(kv, layer, seq="a"):
    return [each.tolist() for each in kv.positions(seq, layer)]


def expected_positions(held, layer, budget, guaranteed, last):
    """The contract, in plain Python."""
    scores, kept = ByPosition.TABLE[layer], set()
    for head, own in enumerate(held):
        older = sorted(own[: len(own) - last], key=lambda at: -scores[head, at])
        kept |= {(head, at) for at in own[len(older) :] + older[: max(int(guaranteed * budget) - last, 0)]}
    others = [(head, at) for head, own in enumerate(held) for at in own if (head, at) not in kept]
    kept |= set(sorted(others, key=lambda each: -scores[each])[: len(held) * budget - len(kept)])
    return [[at for at in own if (head, at) in kept] for head, own in enumerate(held)]


def test_unequal_heads_attend_to_what_they_keep_beside_whole_sequences(backend):
    twin = started(Eviction(ByPosition(2), 10, guaranteed=0.2), 24, device=backend.device)
    for layer in 0, 1:
        assert positions(twin.kv, layer) == expected_positions([TOKENS[:24]] * 3, layer, 10, 0.2, 2)
    twin.step({"a": [1]}, sinks=True)
    twin.add("b", [9] * 50)
    twin.step({"b": [9] * 3, "a": [1, 2]}, checks_mass=True)
    twin.check()


@pytest.mark.parametrize(("guaranteed", "budget"), [(1, 12), (0.25, 12), (1, [16, 8]), (0, [9, 14])])
def test_with_slack_it_runs_whenever_a_layer_is_over_and_drafts_can_be_undone(guaranteed, budget):
    twin = twin_of(Eviction(scorer := ByPosition(2), budget, guaranteed=guaranteed, slack=5), 10, rollback=3)
    budgets, held, kv = np.broadcast_to(budget, 2).tolist(), [[[]] * 3] * 2, twin.kv
    twin.add("a", TOKENS[:60])
    for count in [5] * 12 + [1, 1, 4] * 8:
        length = kv.length("a")
        twin.step({"a": TOKENS[length : length + count]})
        held = [[own + TOKENS[length : length + count] for own in heads] for heads in held]
        if length + count == 60 or any(sum(map(len, held[at])) > 3 * (budgets[at] + 5) for at in (0, 1)):
            held = [expected_positions(held[at], at, budgets[at], guaranteed, 3) for at in (0, 1)]
        if count == 4:
            twin.truncate("a", length + 1)
            held = [[own[:-3] for own in heads] for heads in held]
        assert [positions(kv, 0), positions(kv, 1)] == held
        assert kv.used_bytes <= ROW * sum(len(own) + 3 for heads in held for own in heads)
    assert {len(query) for query, _, _ in scorer.calls} == {2}
    twin.check()


def test_a_scorer_is_shown_unequal_heads_one_at_a_time_and_can_change_nothing():
    twin = started(Eviction(scorer := ByPosition(2), 10, guaranteed=0.2, slack=1))
    assert [(key.shape, context.head) for _, key, context in scorer.calls] == [((40, 3, 16), None)] * 2
    before, scorer.calls = twin.read("a", 1), []
    twin.step({"a": [1, 2]}, sinks=True)
    for head, ((query, key, context), (own, keys, values)) in enumerate(zip(scorer.calls[3:], before, strict=True)):
        assert (query.shape, context.head, context.positions.tolist()) == ((2, 2, 16), head, [[*own, 40, 41]])
        np.testing.assert_array_equal([key[:-2, 0], context.value[:-2, 0]], [keys, values])
        np.testing.assert_allclose(context.options["sinks"], np.linspace(0, 2, 6)[2 * head : 2 * head + 2])
        assert not any(each.flags.writeable for each in (query, key, context.value, context.positions))


def test_a_tree_is_scored_as_its_accepted_path():
    twins = [started(Eviction(numkv.SnapKV(window=4), 12, slack=2, guaranteed=0.5)) for _ in range(2)]
    for twin in twins:
        twin._after = lambda mark, token, is_private: token  # so that both get the same keys
    for _ in range(4):
        twins[0].step({"a": [5, 6, 7, 8]}, {"a": [-1, -1, 1, 0]}, {"a": 2})
        twins[1].step({"a": [6, 7]})
        assert snapshot(twins[0].kv) == snapshot(twins[1].kv)


def test_snapkv_as_a_scorer_keeps_what_it_keeps_alone():
    alone, scored = started(numkv.SnapKV(13, 4, 3)), started(Eviction(numkv.SnapKV(99, 4, 3), 13))
    assert snapshot(alone.kv) == snapshot(scored.kv)


@pytest.mark.parametrize("dtype", ["float32", "int4", "int8_channel"])
@pytest.mark.parametrize("by", ["policy", "keep"])
def test_it_works_in_a_full_pool(dtype, by):
    policy = Eviction(KeyDiff(), 150, guaranteed=0.2) if by == "policy" else None
    probe = KVCache.from_layers([AttentionLayer(3, 64)] * 2, max_bytes=2**22, dtype=dtype)
    probe.add("a", TOKENS[:160])
    kv = KVCache(2, 3, 64, num_blocks=probe.blocks_needed({"a": TOKENS[:160]}), dtype=dtype, compression=policy)
    (twin := Twin(kv, dtype)).add("a", TOKENS[:160])
    twin.step({"a": TOKENS[:160]})
    if by == "keep":
        assert kv.free_blocks == 0
        twin.keep("a", [[range(1, 160), range(2, 160), range(159)], None])
    assert len(set(map(len, kv.positions("a", 0)))) > 1
    twin.check()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("num_blocks", "copies"), [(10, 0), (20, 3)])
def test_tokens_move_once_if_there_are_free_blocks(backend, monkeypatch, dtype, num_blocks, copies):
    monkeypatch.setattr(rewrite, "copy_tokens", copy_tokens := mock.Mock(wraps=rewrite.copy_tokens))
    twin = started(num_blocks=num_blocks, dtype=dtype, device=backend.device, prefix_caching=False)
    twin.keep("a", [[np.delete(np.arange(40), 9 + head) for head in range(3)]] * 2)
    twin.keep("a", [[range(1, 39), range(37), range(3, 39)], None])
    twin.keep("a", [[range(1, 38), [*range(5), *range(6, 37)], range(35)], [range(1, 39)] * 3])
    twin.check()
    assert copy_tokens.call_count == copies


def test_shared_blocks_are_never_changed_and_leaving_them_is_reserved():
    twin = twin_of(Eviction(KeyDiff(), 16, guaranteed=0), 13)
    twin.add("a", TOKENS[:41])
    twin.step({"a": TOKENS[:40]})
    twin.fork("a", "b")
    before, needed = twin.kv.read("b", 0), twin.kv.blocks_needed({"a": [40]})
    assert needed > twin.kv.free_blocks == 3
    with pytest.raises(OutOfBlocksError):
        twin.step({"a": [40]})
    twin.truncate("b", 28)
    twin.step({"a": [40]})
    np.testing.assert_array_equal(twin.kv.read("b", 0), np.array(before)[:, :28])
    twin.check()


def test_a_step_whose_eviction_fails_does_not_count():
    twin = started(Eviction(KeyDiff(), 10, guaranteed=0.2, slack=1))
    before = snapshot(twin.kv)
    with pytest.raises(MemoryError), failing_compaction(MemoryError):
        twin.step({"a": [1, 2]})
    assert snapshot(twin.kv) == before
    assert_accounted(twin.kv)


def test_keep_leaves_a_layer_alone_and_gives_back_the_rest():
    twin = started(prefix_caching=False)
    twin.keep("a", [None, [[], [0, 39], range(5)]])
    kv = twin.kv
    assert (kv.held("a"), kv.held("a", 1), kv.used_bytes) == (40, 5, ROW * (3 * 40 + 4 + 8))
    assert (kv.free_blocks, kv.blocks_needed({"a": [1]}), kv.read("a", 0)[0].shape) == (58, 1, (40, 3, 16))
    np.testing.assert_array_equal(kv.read("a", 0, 3, 9, head=2), np.array(kv.read("a", 0))[:, 3:9, 2])
    with pytest.raises(InvalidArgumentError, match=r"head must be given: those of layer 1 hold \[0, 2, 5\]"):
        kv.read("a", 1)
    with pytest.raises(BoundsError, match="compacted at 40"):
        kv.truncate("a", 39)
    rows = np.ones((1, 3, 16), np.float32)
    with pytest.raises(InvalidArgumentError, match="share no columns"), kv.step({"a": [1]}) as step:  # noqa: PT012
        assert (on_host(step.attend(0, rows, rows, rows, mask=np.arange(41) == 40)) == 1).all()
        step.attend(1, rows, rows, rows, mask=np.ones(1, bool))
    twin.step({"a": [1]})
    twin.check()
    assert "single heads" in kv._repr_html_()


def test_a_compacted_sequence_takes_no_later_hit():
    twin = started(length=8)
    assert twin.add("b", TOKENS[:30]) == 8
    twin.keep("b", [[[0, 7]] * 3] * 2)
    twin.step({"a": TOKENS[8:24]})
    assert (twin.kv.next_chunk("b", 2), twin.kv.held("b")) == ([8, 9], 2)
    twin.check()


def test_a_scorer_may_call_the_cache_in_a_tree_s_step():
    twin = started(Eviction(scorer := ByPosition(), 10, slack=0), 10)
    scorer.score = lambda query, key, context: context.positions + len(twin.kv.tokens(context.seq))
    twin.step({"a": [5, 6]}, {"a": [-1, -1]}, {"a": 1})
    assert positions(twin.kv, 0) == [TOKENS[1:11]] * 3


@pytest.mark.parametrize("pools", [1, 2])
def test_keep_needs_memory_for_no_more_than_the_tokens_that_move(pools):
    kv, rows = KVCache(8, 2, 128, num_blocks=64 * pools), np.ones((1024, 2, 128), np.float16)
    for seq in "warm", "a":
        kv.add(seq, [0])
        with kv.step({seq: [0] * 1024}) as step:
            for layer in range(8):
                step.attend(layer, rows, rows, rows, sliding_window=1)
        indices = np.broadcast_to(np.delete(np.arange(1024), 512), (8, 2, 1023))
        tracemalloc.start()
        kv.keep(seq, indices)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        kv.free(seq)
    assert peak < kv.nbytes / pools / 2 / 3


def test_a_long_prompt_runs_in_a_small_pool():
    kv = KVCache(1, 2, 8, num_blocks=128, compression=Eviction(Recent(), 1024, slack=128))
    rows = np.ones((512, 2, 8), np.float32)
    kv.add("a", np.arange(65536))
    while chunk := kv.next_chunk("a", 512):
        with kv.step({"a": chunk}) as step:
            step.attend(0, rows, rows, rows)
    assert positions(kv, 0) == [[*range(4), *range(65536 - 1020, 65536)]] * 2


def test_only_layers_with_full_attention_are_compacted():
    kv = hybrids.make_cache(compression=Eviction(KeyDiff(), 8, guaranteed=0.25, slack=2))
    hybrids.prefill(kv, "a", TOKENS[:30], most=5)
    assert [sum(map(len, kv.positions("a", at))) for at in (1, 3, 8)] == [8, 16, 8]
    assert positions(kv, 0) == [list(range(24, 30))] * 2
    assert_accounted(kv)


def test_eviction_waits_for_its_queries_after_a_hit():
    twin = twin_of(Eviction(scorer := ByPosition(4), 8, slack=0))
    twin.add("a", TOKENS[:40])
    twin.step({"a": TOKENS[:40]})
    assert twin.add("b", TOKENS[:60]) == 40
    for token, held in zip(TOKENS[40:], [41, 42, 43, 8, 8], strict=False):
        twin.step({"b": [token]})
        assert twin.kv.held("b") == held
    assert len(scorer.calls[-1][0]) == 4


@pytest.mark.parametrize(
    ("scores", "error", "message"),
    [
        (np.ones((3, 39)), numkv.ShapeError, r"must be \[3 KV heads, 40 tokens\]"),
        ([[1.0], [1.0, 2.0]], numkv.DTypeError, "real numbers"),
        (None, numkv.DTypeError, "NoneType"),
        (np.ones((3, 40), complex), numkv.DTypeError, "real numbers"),
    ],
)
def test_bad_scores_are_refused(scores, error, message):
    scorer = ByPosition()
    scorer.score = lambda *_: scores
    with pytest.raises(error, match=message) as caught:
        started(Eviction(scorer, 8))
    assert caught.value.arg == "compression"


@pytest.mark.parametrize("count", [1, 3])
def test_budgets_must_be_one_for_each_layer(count):
    with pytest.raises(numkv.ShapeError, match=f"{count} budgets, but the model has 2 layers"):
        twin_of(Eviction(KeyDiff(), [8] * count))


def test_a_step_that_is_split_into_runs_checks_its_arguments_too():
    kv, rows = KVCache(1, 2, 16, num_blocks=9, latent=True, value_dim=8), np.ones((2, 2, 16), np.float32)
    kv.add("a", [1, 2])
    with kv.step({"a": [1, 2]}) as step:
        step.attend(0, rows, rows)
    kv.fork("a", "b")
    with pytest.raises(numkv.ShapeError, match=r"must be \[layers, KV heads, tokens kept\]"):
        kv.keep("a", np.zeros((1, 2, 1, 1), np.int64))
    kv.keep("a", [[[0], [0, 1]]])
    with kv.step({"a": [3], "b": [3]}) as step:
        with pytest.raises(numkv.OverlapError, match="value must be None"):
            step.attend(0, rows, rows, 0.0)
        with pytest.raises(InvalidArgumentError, match="share no columns"):
            step.attend(0, rows, rows, mask=np.ones(1, bool))
        step.attend(0, rows, rows)


class TestDynamicCache:
    @pytest.mark.parametrize("budget", [12, [12, 7]])
    def test_it_keeps_what_a_kvcache_keeps(self, rng, budget):
        policy = Eviction(numkv.SnapKV(window=3), budget, slack=4)
        dynamic, kv = numkv.DynamicCache(compression=policy), twin_of(policy).kv
        kv.add("a", [0] * 30)
        for count in [30, *[1] * 12]:
            with kv.step({"a": [0] * count}) as step:
                for layer in 0, 1:
                    tokens = rng.standard_normal((3, count, 3, 16), np.float32)
                    query, key, value = tokens.transpose(0, 2, 1, 3)[:, None].repeat(2, axis=1)
                    found = numkv.attention(query, *dynamic.update(key, value, layer, query))
                    np.testing.assert_allclose(found[1].transpose(1, 0, 2), step.attend(layer, *tokens), atol=1e-5)
            dynamic.reorder([1, 0])
            assert [dynamic.held(0), dynamic.held(1)] == [kv.held("a", 0), kv.held("a", 1)]

    def test_unequal_heads_and_layers_without_a_budget_are_refused(self):
        with pytest.raises(InvalidArgumentError, match=r"guaranteed=0\.2"):
            numkv.DynamicCache(compression=Eviction(KeyDiff(), 8, guaranteed=0.2))
        with pytest.raises(BoundsError, match="budgets for 1 layers"):
            numkv.DynamicCache(compression=Eviction(KeyDiff(), [8])).update(*np.ones((2, 1, 1, 9, 4), "f4"), 1)
