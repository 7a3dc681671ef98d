"""`keep`, and compression by a policy."""

import re

import numpy as np
import pytest
from support.sequences import (
    DIM,
    FORMATS,
    HEADS,
    KV_HEADS,
    LAYERS,
    Halves,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    dense_attention,
    hit_of,
    inputs,
    kept,
    make_cache,
    marks,
    on_host,
    snapshot,
    start,
)
from support.values import assert_rows_close

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OutOfBlocksError, ShapeError

TOKENS = list(range(22))
PROMPT = TOKENS[:18]


def random_indices(rng, held, count):
    return np.sort(rng.random((LAYERS, KV_HEADS, held)).argsort()[..., :count])


def everywhere(indices):
    return np.broadcast_to(np.array(indices, int), (LAYERS, KV_HEADS, len(indices)))


def halved(tokens, window=2):
    return kept(marks(tokens), [Halves(window).indices(layer, len(tokens)) for layer in range(LAYERS)])


@pytest.mark.parametrize("name", FORMATS)
def test_each_layer_and_head_keeps_its_own_tokens_bit_for_bit_in_a_full_pool(backend, rng, tmp_path, name):
    source, kv = make_cache(**FORMATS[name]), make_cache(5, device=backend.device, **FORMATS[name])
    start(source, "a", PROMPT)
    source.save("a", tmp_path / "a")
    kv.load("a", tmp_path / "a")  # so that both back ends start from the same bits
    indices = random_indices(rng, 18, 11)
    kv.keep("a", backend.put(indices))
    assert (kv.length("a"), kv.held("a"), kv.free_blocks) == (18, 11, 2)
    kv.save("a", tmp_path / "a")
    source.load("kept", tmp_path / "a")
    assert_holds(source, "kept", kept(marks(PROMPT), indices))
    assert_accounted(kv)


@pytest.mark.parametrize("count", [0, 1, 8, 17])
def test_positions_go_on_and_attention_sees_what_was_kept(rng, count):
    kv, indices = make_cache(), random_indices(rng, 18, count)
    start(kv, "a", PROMPT)
    kv.keep("a", indices.tolist())
    new = marks(TOKENS)[18:]
    with kv.step({"a": TOKENS[18:]}) as step:
        assert step.positions.tolist() == [18, 19, 20, 21]
        outputs = [attend(kv, step, layer, new, mask=np.ones(count + 4, bool)) for layer in range(LAYERS)]
    assert_holds(kv, "a", kept(marks(TOKENS), np.dstack([indices, everywhere([18, 19, 20, 21])])))
    for layer, output in enumerate(outputs):
        assert_rows_close(output, dense_attention(inputs(kv, new, layer)[0], *kv.read("a", layer)), 2e-5)


@pytest.mark.parametrize("indices", [[0, 1, 2, 3, 4, 9, 17], [0, 1, 2, 3, 4, 5], [5, 6, 7, 8]], ids=str)
def test_forks_and_cached_prefixes_are_unharmed_and_compacted_blocks_are_not_served(indices):
    kv = make_cache()
    start(kv, "a", PROMPT)
    kv.fork("a", "fork")
    kv.keep("a", everywhere(indices))
    advance(kv, {"a": TOKENS})
    assert_holds(kv, "fork", marks(PROMPT))
    kv.keep("fork", everywhere(indices))
    advance(kv, {"fork": TOKENS})
    assert hit_of(kv, TOKENS) == 16
    assert hit_of(kv, [*indices, *TOKENS[18:], 0]) == (4 if indices[0] == 0 else 0)


def test_shared_tokens_need_room_only_if_they_move():
    kv = make_cache(5)
    start(kv, "a", PROMPT)
    kv.fork("a", "fork")
    before = snapshot(kv)
    with pytest.raises(OutOfBlocksError, match="2 blocks are needed, but 0"):
        kv.keep("a", everywhere([0, 1, 2, 3, 5, 6, 7, 8, 9]))
    assert snapshot(kv) == before
    kv.keep("a", everywhere(range(9)))
    assert_holds(kv, "a", marks(PROMPT)[:9])


def test_keeping_everything_is_no_compaction():
    kv = make_cache()
    start(kv, "a", PROMPT)
    before = snapshot(kv)
    kv.keep("a", everywhere(range(18)))
    assert snapshot(kv) == before


def test_what_has_no_meaning_after_compaction_is_refused():
    kv = make_cache()
    for seq in "ab":
        start(kv, seq, PROMPT)
    kv.keep("a", everywhere([0, 9, 17]))
    advance(kv, {"a": TOKENS[:20]})
    for options in {"sliding_window": 100}, {"alibi_slopes": [1.0] * HEADS}:
        with pytest.raises(InvalidArgumentError, match="'a' was compacted"):
            advance(kv, {"b": TOKENS, "a": TOKENS}, **options)
    advance(kv, {"b": TOKENS}, sliding_window=100)
    with pytest.raises(BoundsError, match="compacted at 18 tokens"):
        kv.truncate("a", 17)
    kv.truncate("a", 18)
    assert_holds(kv, "a", kept(marks(PROMPT), everywhere([0, 9, 17])))

    windowed = make_cache(sliding_window=100)
    start(windowed, "a", PROMPT)
    with pytest.raises(InvalidArgumentError, match="sliding_window"):
        windowed.keep("a", everywhere([0]))


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        (everywhere([0, 18]), BoundsError, "indices[0, 0, 1] is 18, but the sequence has held tokens 0 to 17"),
        (everywhere([-1, 3]), BoundsError, "indices[0, 0, 0] is -1"),
        ([[[1, 2], [1, 2]], [[1, 2], [1, 2**64]]], BoundsError, "indices[1, 1, 1]"),
        ([[[1, 2], [1, 2]], [[1, 2], [2, 1]]], InvalidArgumentError, "indices[1, 1, 1] is 1, but they must ascend"),
        (everywhere([3, 3]), InvalidArgumentError, "must ascend"),
        (everywhere([3, 1]).astype(np.uint8), InvalidArgumentError, "must ascend"),
        (everywhere([0, 1]).astype(float), DTypeError, "float64"),
        ([[[True]] * 2] * 2, DTypeError, "True"),
        ([[[1], [1], [1]], [[1], [1]]], ShapeError, "indices[0] has 3 entries, but must have 2, one for each KV head"),
        ([[[1], 1], [[1], [1]]], ShapeError, "indices[0, 1] has shape (), but must be [tokens kept]"),
        (everywhere([1])[:1], ShapeError, "must have 2, one for each layer"),
        (np.array([1, 2]), ShapeError, "shape (2,), but must be [layers, KV heads, tokens kept]"),
        ([], ShapeError, "0 entries"),
        (None, DTypeError, "None"),
    ],
)
def test_bad_indices_change_nothing(indices, error, message):
    kv = make_cache()
    start(kv, "a", PROMPT)
    before = snapshot(kv)
    with pytest.raises(error, match=re.escape(message)):
        kv.keep("a", indices)
    assert snapshot(kv) == before


class TestCompression:
    @pytest.mark.parametrize("ends", [[18], [3, 18], [14, 15, 17, 18], [16, 20]], ids=str)
    def test_a_policy_sees_the_last_queries_once_however_the_prompt_is_cut(self, ends):
        policy = Halves(window=5)
        kv, tokens = make_cache(compression=policy), TOKENS[: ends[-1]]
        start(kv, "short", TOKENS[:3])
        kv.add("a", PROMPT)
        for index, end in enumerate(ends):
            assert kv.held("a") == kv.length("a")
            advance(kv, {"short": [0, 1, 2] + [7] * (index + 1), "a": TOKENS[:end]}, scale=0.5, return_lse=True)
        assert_holds(kv, "a", halved(tokens, 5))
        advance(kv, {"a": TOKENS})
        assert [(context.seq, context.layer, context.options) for *_, context in policy.calls] == [
            ("a", layer, {"scale": 0.5}) for layer in range(LAYERS)
        ]
        for query, key, context in policy.calls:
            expected = inputs(kv, marks(tokens), context.layer)
            for actual, wanted in zip((query, key, context.value), (expected[0][-5:], *expected[1:]), strict=True):
                np.testing.assert_array_equal(actual, wanted)

    def test_snapkv_keeps_the_same_with_chunks_a_prefix_hit_a_fork_or_a_truncation(self, backend):
        policy = numkv.SnapKV(budget=9, window=3, kernel_size=3)
        kv = make_cache(compression=policy, device=backend.device)
        indices = [policy.select(*inputs(kv, marks(PROMPT), layer)[:2]) for layer in range(LAYERS)]
        assert start(kv, "whole", PROMPT) == 0
        assert kv.add("hit", PROMPT) == 12
        advance(kv, {"hit": PROMPT[:17]})
        kv.fork("hit", "fork")
        kv.truncate("hit", 16)
        advance(kv, {"hit": PROMPT, "fork": PROMPT})
        for seq in "whole", "hit", "fork":
            assert_holds(kv, seq, kept(marks(PROMPT), indices))
        assert kv.free_blocks == 16 - 3 * 3

    def test_a_prompt_within_the_budget_is_not_compacted(self):
        kv = make_cache(compression=numkv.SnapKV(budget=18, window=2))
        start(kv, "a", PROMPT)
        advance(kv, {"a": TOKENS}, sliding_window=4)
        assert (kv.held("a"), hit_of(kv, TOKENS)) == (22, 20)

    def test_a_prompt_that_fills_the_pool_is_compacted_within_its_own_blocks(self):
        kv = make_cache(5, compression=Halves())
        kv.add("a", PROMPT)
        advance(kv, {"a": PROMPT[:16]})
        assert kv.blocks_needed({"a": PROMPT[16:]}) == 1
        with kv.step({"a": PROMPT[16:]}) as step:
            assert kv.add("meanwhile", PROMPT) == 0  # a hit would take the blocks that the step counts on
            for layer in range(LAYERS):
                attend(kv, step, layer, marks(PROMPT)[16:])
        assert_holds(kv, "a", halved(PROMPT))
        assert (kv.free_blocks, hit_of(kv, PROMPT)) == (2, 8)

    @pytest.mark.parametrize(("policy", "needed"), [(numkv.SnapKV(budget=8, window=2), 2), (Halves(), 5)])
    def test_room_to_compact_a_shared_prompt_is_reserved_on_entering(self, policy, needed):
        for num_blocks in 3 + needed, 4 + needed:
            kv = make_cache(num_blocks, compression=policy)
            kv.add("holder", TOKENS)
            advance(kv, {"holder": TOKENS[:16]})
            assert (kv.add("a", PROMPT), kv.blocks_needed({"a": PROMPT[16:]})) == (16, needed)
            if num_blocks < 4 + needed:
                with pytest.raises(OutOfBlocksError):
                    kv.step({"a": PROMPT[16:]}).__enter__()
            else:
                advance(kv, {"a": PROMPT})
                assert kv.held("a") < 18
            assert_holds(kv, "holder", marks(TOKENS[:16]))
            assert_accounted(kv)

    @pytest.mark.parametrize(
        ("policy", "shared"),
        [(numkv.SnapKV(budget=18, window=2), 16), (Halves(window=19), 12)],
        ids=["budget", "window"],
    )
    def test_no_room_is_reserved_for_a_prompt_that_is_kept_whole(self, policy, shared):
        kv = make_cache(5, compression=policy)
        kv.add("holder", PROMPT)
        advance(kv, {"holder": PROMPT[:shared]})
        kv.fork("holder", "a")
        assert kv.blocks_needed({"a": PROMPT[shared:]}) == kv.free_blocks
        advance(kv, {"a": PROMPT})
        assert_holds(kv, "a", marks(PROMPT))

    def test_a_policy_gets_its_own_part_of_a_mask(self, rng):
        policy, mask = Halves(), rng.random((9, 1, 6)) < 0.8
        kv = make_cache(compression=policy)
        histories = {"a": TOKENS[:6], "b": TOKENS[:3]}
        for seq, tokens in histories.items():
            kv.add(seq, tokens)
        advance(kv, histories, mask=mask)
        masks = {context.seq: on_host(context.options["mask"]).tolist() for *_, context in policy.calls}
        assert masks == {"a": mask[:6].tolist(), "b": mask[6:, :, :3].tolist()}

    @pytest.mark.parametrize(
        ("select", "error"),
        [
            (lambda layer: 1 // (1 - layer) * [[0], [0]], ZeroDivisionError),
            (lambda layer: [range(2 + layer)] * KV_HEADS, ShapeError),
            (lambda layer: [[17 + layer]] * KV_HEADS, BoundsError),
        ],
    )
    def test_a_policy_that_fails_changes_nothing(self, select, error):
        policy, out = Halves(), np.zeros((LAYERS, 18, HEADS, DIM), np.float32)
        policy.select = lambda query, key, context: select(context.layer)
        kv = make_cache(compression=policy)
        kv.add("a", PROMPT)
        before = snapshot(kv)
        with pytest.raises(error), kv.step({"a": PROMPT}) as step:  # noqa: PT012
            for layer in range(LAYERS):
                attend(kv, step, layer, marks(PROMPT), out=out[layer])
        assert (snapshot(kv), hit_of(kv, PROMPT), out[0].any(), out[1].any()) == (before, 0, True, False)

    def test_keep_waits_while_the_policy_holds_queries(self):
        kv = make_cache(compression=Halves(window=4))
        kv.add("a", PROMPT)
        advance(kv, {"a": PROMPT[:14]})
        kv.keep("a", everywhere(range(2, 14)))
        advance(kv, {"a": PROMPT[:15]})
        with pytest.raises(InvalidArgumentError, match="unfinished prompt"):
            kv.keep("a", everywhere([0]))
        advance(kv, {"a": PROMPT})
        assert kv.held("a") == 10
