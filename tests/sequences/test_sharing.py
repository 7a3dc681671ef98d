"""Blocks that sequences of a KVCache share, as prefixes and through forks."""

import pathlib
import uuid

import numpy as np
import pytest
from support.sequences import (
    DIM,
    KV_HEADS,
    LAYERS,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    hit_of,
    make_cache,
    marks,
    snapshot,
    start,
)

from numkv import InvalidArgumentError, OutOfBlocksError

TEN = list(range(10))


class TestPrefixes:
    @pytest.mark.parametrize(
        ("prompt", "hit"),
        [(TEN, 8), (TEN[:9], 8), (TEN[:8], 4), (TEN[:4], 0), ([*TEN[:7], 99, 8], 4), ([99, *TEN[1:]], 0), (TEN[4:], 0)],
    )
    def test_a_hit_is_equal_whole_blocks_and_never_the_whole_prompt(self, prompt, hit):
        kv = make_cache()
        start(kv, "a", TEN)
        assert hit_of(kv, prompt) == hit
        kv.free("a")
        assert (kv.free_blocks, hit_of(kv, prompt)) == (16, hit)

    def test_tenants_do_not_share_a_prefix(self):
        kv = make_cache(64)
        salts = ["a", "b", None, "", b"a", 0, "0", 2**70, -1, 0.5, (), ("a",), ("a", "b"), ("ab",), (("a",), "b")]
        assert [start(kv, index, TEN, salt) for index, salt in enumerate(salts)] == [0] * len(salts)
        assert [hit_of(kv, TEN, salt) for salt in salts] == [8] * len(salts)
        assert [kv.add(repr(equal), TEN, equal) for equal in (np.int8(0), 0.0, False, np.False_)] == [8] * 4
        assert kv.add("narrow", TEN, np.float32(0.5)) == 8

    def test_any_hashable_value_is_a_salt(self):
        def salts():
            return [uuid.UUID(int=1), uuid.UUID(int=2), frozenset("ab"), ("adapter", pathlib.Path("a")), adapter]

        kv, adapter = make_cache(32), object()
        assert [start(kv, index, TEN, salt) for index, salt in enumerate(salts())] == [0] * 5
        assert [hit_of(kv, TEN, equal) for equal in salts()] == [8] * 5
        assert [hit_of(kv, TEN, other) for other in (None, 1, str(uuid.UUID(int=1)), object())] == [0] * 4

    def test_nothing_is_published_before_it_is_written(self):
        kv = make_cache()
        kv.add("a", TEN[:9])
        assert kv.free_blocks == 16
        kv.free("a")
        assert kv.add("a", TEN[:9]) == 0
        with kv.step({"a": TEN[:9]}) as step:
            for layer in range(LAYERS):
                attend(kv, step, layer, marks(TEN[:9]))
            assert hit_of(kv, TEN) == 0
        assert hit_of(kv, TEN) == 8

    def test_generated_tokens_are_found(self):
        kv = make_cache()
        start(kv, "a", TEN[:2])
        for length in range(3, 9):
            advance(kv, {"a": TEN[:length]})
        assert hit_of(kv, TEN) == 8

    def test_caching_can_be_turned_off(self):
        kv = make_cache(prefix_caching=False)
        assert (start(kv, "a", TEN), hit_of(kv, TEN)) == (0, 0)

    def test_the_least_recently_used_prefix_is_evicted_from_its_end(self):
        kv, prompts = make_cache(5), {"a": TEN[:8], "b": TEN[2:]}
        for seq, prompt in prompts.items():
            start(kv, seq, prompt)
            kv.free(seq)
        assert hit_of(kv, [*prompts["a"], 0]) == 8
        start(kv, "c", [9] * 8)
        assert [hit_of(kv, [*prompt, 0]) for prompt in prompts.values()] == [8, 4]
        assert kv.stats().evicted_blocks == 1

    def test_a_prefix_computed_twice_is_found_while_either_is_there_and_cached_once(self):
        kv = make_cache(6)
        for seq in "ab":
            kv.add(seq, TEN)
        advance(kv, {"a": TEN, "b": TEN})
        kv.free("a")
        start(kv, "c", [9] * 12)
        assert hit_of(kv, TEN) == 8
        for seq in "cb":
            kv.free(seq)
        for _ in range(5):
            start(kv, "d", TEN[:8])
            kv.free("d")
        assert (hit_of(kv, [9] * 13), kv.stats().cached_blocks) == (12, 5)

    @pytest.mark.parametrize("options", [{"mask": np.arange(9) > 0}, {"causal": False}], ids=["mask", "not causal"])
    def test_masked_tokens_and_all_that_follow_are_never_served(self, options):
        kv, tokens = make_cache(), list(range(17))
        start(kv, "a", tokens[:7])
        with kv.step({"a": [7, 8]}) as step:
            attend(kv, step, 0, [1, 2], **options)
            attend(kv, step, 1, [1, 2])
        kv.fork("a", "b")
        advance(kv, {"a": tokens, "b": tokens})
        assert hit_of(kv, tokens) == 4
        kv.truncate("a", 8)
        advance(kv, {"a": tokens})
        assert hit_of(kv, tokens) == 4
        kv.truncate("a", 7)
        advance(kv, {"a": tokens})
        assert hit_of(kv, tokens) == 16


class TestSharing:
    @pytest.mark.parametrize("together", [False, True])
    def test_a_shared_block_is_freed_once(self, backend, together):
        kv = make_cache(6, sliding_window=4, device=backend.device)
        start(kv, "a", TEN[:6])
        kv.fork("a", "b")
        histories = {"a": TEN[:6], "b": TEN[:6]}
        for count in backend.size([1] * 12, [1, 4]):
            histories = {seq: tokens + [ord(seq)] * count for seq, tokens in histories.items()}
            for some in [histories] if together else [{seq: histories[seq]} for seq in histories]:
                advance(kv, some)
        for seq, tokens in histories.items():
            assert_holds(kv, seq, marks(tokens)[-kv.held(seq) :])
            kv.free(seq)
            assert_accounted(kv)
        assert kv.free_blocks == 6

    def test_a_fork_cannot_write_in_a_full_pool(self, backend):
        kv = make_cache(2, sliding_window=4, device=backend.device)
        start(kv, "a", TEN[:6])
        kv.fork("a", "b")
        before = snapshot(kv)
        with pytest.raises(OutOfBlocksError) as caught:
            advance(kv, {"a": TEN[:7]})
        assert (caught.value.needed, caught.value.available, snapshot(kv)) == (1, 0, before)

    def test_the_longest_of_a_block_s_holders_writes_in_place(self):
        kv = make_cache(3)
        start(kv, "a", TEN[:7])
        kv.fork("a", "b")
        kv.truncate("b", 5)
        before, histories = snapshot(kv), {"b": [*TEN[:5], 50, 51], "a": TEN[:8]}
        assert kv.blocks_needed({"b": [50, 51], "a": [7]}) == 1
        with pytest.raises(InvalidArgumentError, match="layer 1"), kv.step({"b": [50, 51], "a": [7]}) as step:
            attend(kv, step, 0, [1, 2, 3])
        assert snapshot(kv) == before
        advance(kv, histories)
        for seq, tokens in histories.items():
            assert_holds(kv, seq, marks(tokens))

    @pytest.mark.parametrize(("num_blocks", "hit"), [(3, 8), (2, 4)])
    def test_writing_after_truncation_spares_a_cached_prefix_or_evicts_it(self, num_blocks, hit):
        kv, other = make_cache(num_blocks), [*TEN[:6], 60, 61]
        start(kv, "a", TEN[:8])
        kv.truncate("a", 6)
        assert kv.blocks_needed({"a": [60, 61]}) == num_blocks - 2
        advance(kv, {"a": other})
        assert (hit_of(kv, TEN), hit_of(kv, [*other, 0])) == (hit, 8)

    def test_a_refused_step_evicts_nothing(self):
        kv = make_cache(4)
        start(kv, "a", TEN)
        kv.free("a")
        kv.add("b", [9] * 17)
        assert kv.blocks_needed({"b": [9] * 17}) == 5
        with pytest.raises(OutOfBlocksError, match="5 blocks are needed, but 4 are available"):
            advance(kv, {"b": [9] * 17})
        assert hit_of(kv, TEN) == 8

    def test_a_sequence_can_be_truncated_to_nothing_and_go_on_with_other_tokens(self):
        kv = make_cache()
        kv.add("a", TEN)
        advance(kv, {"a": TEN[:6]})
        kv.truncate("a", 0)
        assert (kv.free_blocks, kv.read("a", 0)[0].shape) == (16, (0, KV_HEADS, DIM))
        advance(kv, {"a": [5] * 5})
        assert hit_of(kv, [5] * 5) == 4
