"""What a scheduler needs of a KVCache: looking, swapping, trees of drafts, and dropping a range of tokens."""

import io
import re
import types
from pathlib import Path

import numpy as np
import pytest
from support import hybrids
from support.sequences import (
    FORMATS,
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
from support.twin import ROPE, Twin

import numkv
from numkv import AttentionLayer, BoundsError, DTypeError, InvalidArgumentError, KVCache, ShapeError

TOKENS = list(range(400))
TREE = [-1, 0, 0, 1, 2, -1, 4]


def twin_of(dtype="float32", layers=None, length=20, device="cpu", **options):
    layers, options = layers or [AttentionLayer(2, 32)] * 2, {"max_bytes": 2**20, "block_size": 4} | options
    twin = Twin(KVCache.from_layers(layers, dtype=dtype, device=device, **options), dtype, None, device)
    twin.add("a", TOKENS[:length])
    twin.step({"a": TOKENS[:length]})
    return twin


class TestLooking:
    def test_a_cache_lists_its_sequences_and_their_tokens(self):
        kv = make_cache()
        assert (len(kv), list(kv), bool(kv)) == (0, [], True)
        start(kv, "b", TOKENS[:6])
        kv.add("a", TOKENS[:9])
        advance(kv, {"b": TOKENS[:7]})
        assert (len(kv), list(kv), kv.tokens("a").tolist(), kv.tokens("b").tolist()) == (
            2,
            ["b", "a"],
            TOKENS[:4],
            TOKENS[:7],
        )
        kv.tokens("b")[:] = 0
        assert (kv.tokens("b").dtype, kv.tokens("b")[6]) == (np.int64, 6)
        for seq in kv:
            kv.free(seq)
        assert not len(kv)

    def test_match_changes_nothing_not_even_what_is_evicted_first(self):
        kv = make_cache(4)
        for seq in 1, 2:
            start(kv, seq, [seq] * 8)
            kv.free(seq)
        before = kv.stats()
        assert (kv.match([1] * 9), kv.match([1] * 8), kv.match([1] * 9, salt="other"), kv.stats()) == (8, 4, 0, before)
        start(kv, 3, [3] * 8)
        assert (kv.match([1] * 9), kv.match([2] * 9)) == (0, 8)

    def test_clear_prefixes_forgets_only_what_no_sequence_holds(self):
        kv = hybrids.make_cache()
        for seq in 1, 2:
            hybrids.prefill(kv, seq, [seq] * 8)
        kv.free(1)
        kv.clear_prefixes()
        assert (kv.match([1] * 9), kv.match([2] * 9), kv.stats().cached_blocks, kv.stats().evicted_blocks) == (
            0,
            8,
            0,
            0,
        )
        assert_accounted(kv)

    @pytest.mark.parametrize(
        ("arguments", "options", "error", "arg"),
        [
            ((-1,), {}, BoundsError, "start"),
            ((5, 4), {}, BoundsError, "start"),
            ((0, 10), {}, BoundsError, "stop"),
            ((0, -1), {}, BoundsError, "stop"),
            ((0.0,), {}, DTypeError, "start"),
            ((0, 1.0), {}, DTypeError, "stop"),
            ((), {"head": 1.0}, DTypeError, "head"),
            ((), {"head": 2}, BoundsError, "head"),
            ((), {"head": -1}, BoundsError, "head"),
        ],
    )
    def test_read_takes_a_range_of_the_held_tokens(self, arguments, options, error, arg):
        start(kv := make_cache(), "a", TOKENS[:9])
        np.testing.assert_array_equal(kv.read("a", 1, 3, 9), np.array(kv.read("a", 1))[:, 3:])
        assert kv.read("a", 1, 9, head=1)[0].shape == (0, 16)
        with pytest.raises(error) as caught:
            kv.read("a", 1, *arguments, **options)
        assert caught.value.arg == arg


@pytest.mark.parametrize("kind", ["boolean", "additive", "causal"])
def test_a_mask_ends_prefix_caching_only_where_it_changes_something(kind):
    kv, prompts = make_cache(40), {"masked": [9] * 8, "plain": TOKENS[:65]}
    mask = np.vstack([np.ones((8, 65), bool), np.tri(65, dtype=bool) | (kind != "causal")])[:, None]
    mask[7, 0, 1] = False
    for seq, prompt in prompts.items():
        kv.add(seq, prompt)
    with kv.step(prompts) as step:
        for layer in 0, 1:
            given = np.where(mask, 0, -np.inf) if kind == "additive" else mask
            attend(kv, step, layer, marks([9] * 8) + marks(TOKENS[:65]), mask=given)
    assert (hit_of(kv, TOKENS[:65]), hit_of(kv, [9] * 9)) == (64, 0)


class TestSwapping:
    @pytest.fixture(autouse=True)
    def _needs_safetensors(self):
        pytest.importorskip("safetensors")

    @pytest.mark.parametrize("how", ["plain", "no prefixes", "compacted", "unequal", "dropped"])
    @pytest.mark.parametrize("dtype", ["float16", "int4_channel"])
    def test_a_fork_comes_back_for_the_blocks_that_it_owned(self, dtype, how):
        twin = twin_of(dtype, length=256, block_size=16, prefix_caching=how != "no prefixes")
        if how in ("compacted", "unequal"):
            twin.keep("a", [[range(32, 256), range(32 + 16 * (how == "unequal"), 256)]] * 2)
        twin.drop("a", 4, 20) if how == "dropped" else None
        twin.fork("a", "b")
        twin.step({"b": [7]})
        before, file = snapshot(twin.kv), twin.saved("b")
        twin.kv.free("b")
        twin.kv.load("b", file)
        free, contents = snapshot(twin.kv)
        assert (free, contents["b"][1]) == (before[0], before[1]["b"][1])
        twin.step({"a": [1], "b": [2]})
        twin.check()

    def test_it_needs_no_more_room_than_that(self):
        kv, file = make_cache(32, block_size=16), io.BytesIO()
        start(kv, "a", TOKENS[:256])
        kv.fork("a", "b")
        advance(kv, {"b": TOKENS[:257]})
        kv.save("b", file)
        kv.free("b")
        file.seek(0)
        kv.load("b", file)
        assert kv.free_blocks == 32 - 17

    def test_cached_blocks_are_shared_and_not_evicted_for_the_rest(self):
        twin = twin_of(length=18, max_bytes=6 * 4096)
        file = twin.saved("a")
        twin.kv.free("a")
        twin.add("b", [9] * 8)
        twin.step({"b": [9] * 8})
        twin.free("b")
        twin.kv.load("a", file)
        assert twin.kv.stats().evicted_blocks == 1
        twin.check()

    def test_cached_blocks_that_it_would_share_need_room_too(self):
        twin = twin_of(length=18, max_bytes=6 * 4096)
        file = twin.saved("a")
        twin.free("a")
        twin.add("b", [9] * 8)
        twin.step({"b": [9] * 8})
        with pytest.raises(numkv.OutOfBlocksError):
            twin.kv.load("a", file)
        assert twin.kv.match(TOKENS) == 16

    def test_equal_tokens_with_other_bytes_are_not_shared(self):
        kv, other, file = make_cache(), make_cache(), io.BytesIO()
        start(kv, "a", TOKENS[:12])
        start(other, "b", TOKENS[:5])
        advance(other, {"b": TOKENS[:12]}, salt="other keys")
        other.save("b", file)
        kv.load("b", io.BytesIO(file.getvalue()))
        assert_holds(kv, "b", marks(TOKENS[:5]) + marks(TOKENS[:12], "other keys")[5:])
        assert kv.stats().shared_blocks == 1

    def test_several_sequences_may_follow_each_other_in_a_file(self, tmp_path):
        kv = make_cache()
        with open(tmp_path / "both", "wb", buffering=0) as file:
            for seq in 1, 2:
                start(kv, seq, [seq] * 5)
                kv.save(seq, file)
        with open(tmp_path / "both", "rb") as file:
            for seq in 1, 2:
                kv.load(-seq, file)
                assert_holds(kv, -seq, marks([seq] * 5))
            with pytest.raises(numkv.FormatError, match="not rewound"):
                kv.load("none", file)
            with pytest.raises(InvalidArgumentError, match="not open to write"):
                kv.save(1, file)
        with pytest.raises(InvalidArgumentError, match="not open to read"):
            kv.load("closed", file)
        with pytest.raises(DTypeError, match="binary file object"):
            kv.save(1, io.StringIO())
        with pytest.raises(numkv.FormatError, match="ends before its tensors do"):
            kv.load("cut", io.BytesIO((tmp_path / "both").read_bytes()[:1500]))

    def test_a_file_object_that_lacks_one_byte_is_refused(self):
        whole = (Path(__file__).with_name("data") / "version1-float16.safetensors").read_bytes()
        with pytest.raises(numkv.FormatError, match="ends before its tensors do"):
            make_cache(**FORMATS["float16"]).load("cut", io.BytesIO(whole[:-1]))

    def test_a_fork_finds_the_sibling_that_kept_the_same_tokens(self):
        twin = twin_of(length=40)
        twin.fork("a", "other")
        twin.keep("other", [[range(1, 33)] * 2] * 2)
        twin.keep("a", [[range(2, 34)] * 2] * 2)
        twin.fork("a", "b")
        twin.fork("other", "younger")
        free, file = twin.kv.free_blocks, twin.saved("b")
        twin.kv.free("b")
        twin.kv.load("b", file)
        assert twin.kv.free_blocks == free

    def test_a_file_object_that_takes_nothing_is_an_error(self):
        with pytest.raises(OSError, match="no more bytes"):
            twin_of().kv.save("a", types.SimpleNamespace(write=lambda _: 0))


class TestTrees:
    def test_a_token_sees_its_ancestors_within_its_window(self, backend):
        twin = twin_of(
            layers=[AttentionLayer(1, 32), AttentionLayer(1, 32, sliding_window=3)], length=6, device=backend.device
        )
        twin.add("b", [5, 6])
        twin.step({"b": [5, 6], "a": TOKENS[50:57]}, {"a": TREE}, {"a": 6}, checks_mass=True)
        assert twin.kv.tokens("a").tolist() == [*TOKENS[:6], 50, 52, 54, 56]
        twin.check()

    @pytest.mark.parametrize("dtype", ["float32", "int8", "int4_channel"])
    @pytest.mark.parametrize(("last", "path"), [(6, [50, 52, 54, 56]), (5, [55]), (None, [])])
    def test_afterwards_it_is_as_if_only_the_path_had_been_stepped(self, dtype, last, path):
        layers = [AttentionLayer(2, 32), AttentionLayer(1, 32, sliding_window=9)]
        tree, chain = (twin_of(dtype, layers, 29, rollback=2) for _ in range(2))
        tree.step({"a": TOKENS[50:57]}, {"a": TREE}, {"a": last})
        chain.step({"a": path}) if path else None
        assert snapshot(tree.kv) == snapshot(chain.kv)
        assert tree.kv.stats() == chain.kv.stats()
        assert tree.kv.match(TOKENS[:29] + path + [0] * 20) == chain.kv.match(TOKENS[:29] + path + [0] * 20) > 0

    def test_it_may_begin_with_the_end_of_the_prompt(self):
        twin = twin_of()
        assert twin.add("b", TOKENS[:22]) == 20
        with pytest.raises(InvalidArgumentError, match=r"\[2\] is 7, but the prompt has 21 at position 21"):
            twin.kv.step({"b": [20, 21, 7]}, {"b": [-1, 0, 0]})
        twin.step({"b": [20, 21, 7, 8]}, {"b": [-1, 0, 1, 1]}, {"b": 3})
        assert (twin.kv.tokens("b").tolist(), twin.kv.next_chunk("b", 9)) == ([*TOKENS[:22], 8], [])

    def test_a_mask_and_an_lse_work_with_it(self):
        kv, rows = twin_of().kv, np.zeros((3, 2, 32), np.float32)
        with kv.step({"a": [1, 2, 3]}, {"a": [-1, -1, 1]}) as step:
            for layer, mask in enumerate([np.arange(23) >= 18, np.where(np.arange(23) >= 18, 0, -np.inf)]):
                out, lse = step.attend(layer, rows, rows, rows, mask=mask, return_lse=True, out=(given := rows.copy()))
                np.testing.assert_allclose(np.exp(lse[:, 0]), [3, 3, 4], rtol=1e-6)
                assert out is given
            step.accept("a", 2)

    @pytest.mark.parametrize(
        ("parents", "error", "message"),
        [
            ([-1, 0], DTypeError, "must map sequence ids"),
            ({"b": [-1, 0]}, InvalidArgumentError, "names 'b'"),
            ({"a": [-1]}, ShapeError, "parents['a']"),
            ({"a": [-1, 1]}, BoundsError, "parents['a'][1] is 1"),
            ({"a": [-2, 0]}, BoundsError, "parents['a'][0] is -2"),
            ({"a": [-1, 0.0]}, DTypeError, "parents['a']"),
        ],
    )
    def test_bad_parents_are_refused(self, parents, error, message):
        with pytest.raises(error, match=re.escape(message)) as caught:
            twin_of().kv.step({"a": [1, 2]}, parents)
        assert caught.value.arg == "parents"

    def test_each_tree_needs_one_accept_and_no_alibi_or_state(self):
        kv, rows = twin_of().kv, np.ones((3, 2, 32), np.float32)
        kv.fork("a", "b")
        before = snapshot(kv)

        def refused(message, call, *args, **options):
            with pytest.raises(InvalidArgumentError, match=message):
                call(*args, **options)

        def accept_only_b():
            with kv.step({"a": [1, 2], "b": [1]}, {"a": [-1, -1], "b": [-1]}) as step:
                refused("has a tree", step.attend, 0, rows, rows, rows, alibi_slopes=[1, 1])
                refused("no such", step.accept, "c", 0)
                refused("last is 2", step.accept, "a", 2)
                refused("last is -1", step.accept, "a", -1)
                refused("last", step.accept, "a", 0.0)
                step.accept("b", 0)
                refused("has been accepted", step.accept, "b", 0)
                for layer in 0, 1:
                    step.attend(layer, rows, rows, rows)

        refused("the tree of 'a' got no accept", accept_only_b)
        with pytest.raises(InvalidArgumentError, match="no parents"), kv.step({"a": [1]}) as step:
            step.accept("a", 0)
        refused("not been entered", kv.step({"a": [1]}, {"a": [-1]}).accept, "a", 0)
        assert snapshot(kv) == before
        with pytest.raises(InvalidArgumentError, match="only one path"):
            hybrids.make_cache().step({"a": [1]}, {"a": [-1]})


class TestDrop:
    @pytest.mark.parametrize("dtype", ["float32", "int8"])
    def test_later_tokens_move_down_and_their_keys_rotate_back(self, backend, dtype):
        twin = twin_of(dtype, [AttentionLayer(1, 32)], 14, device=backend.device)
        twin.drop("a", 5, 8)
        assert twin.kv.tokens("a").tolist() == [*range(5), *range(8, 14)]
        twin.step({"a": [1]}, sinks=True)
        twin.step({"a": [1, 2]}, checks_mass=True)
        twin.check()

    @pytest.mark.parametrize("dtype", ["float32", "int4", "int8_channel"])
    def test_earlier_blocks_stay_shared_and_findable_and_moved_ones_are_never_served(self, dtype):
        twin = twin_of(dtype, length=60)
        twin.fork("a", "b")
        before = twin.kv.read("a", 0)
        twin.drop("b", 10, 20)
        assert twin.kv.stats().shared_blocks > 0
        np.testing.assert_array_equal(twin.kv.read("b", 0, 0, 8), np.array(before)[:, :8])
        np.testing.assert_array_equal(twin.kv.read("a", 0), before)
        twin.step({"b": [1] * 30})
        twin.free("a")
        twin.kv.clear_prefixes()
        assert twin.kv.match(twin.kv.tokens("b")) == 8
        twin.truncate("b", 10)
        twin.step({"b": TOKENS[10:40]})
        assert twin.add("c", TOKENS[:60]) >= 24
        twin.check()

    def test_a_biased_channel_does_not_spoil_the_tile_in_which_drops_start(self, rng):
        kv, rope = KVCache(1, 1, 64, max_bytes=2**18, dtype="int4_channel"), numkv.rope_tables(64, 512)
        kv.add("a", [0])

        def feed(count):
            with kv.step({"a": [0] * count}) as step:
                key = rng.standard_normal((count, 1, 64), np.float32) + 200 * (np.arange(64) == 31)
                step.attend(0, *[key := numkv.apply_rope(key, step.positions, *rope)] * 3)
            return key

        prompt, errors = feed(300)[32:60], []
        for _ in range(40):
            kv.drop("a", 60, 188, rope=rope)
            feed(128)
            errors.append(np.linalg.norm(kv.read("a", 0, 32, 60)[0] - prompt))
        assert errors[-1] <= 2 * errors[0]

    def test_a_window_that_moves_to_position_0_can_be_saved_and_start_again(self):
        twin = twin_of("int8_channel", [AttentionLayer(1, 32, sliding_window=64)], 200, block_size=32, rollback=0)
        twin.drop("a", 0, 128)
        twin.kv.load("b", twin.saved("a"))
        twin.copy("a", "b")
        twin.truncate("a", 0)
        twin.step({"a": [7] * 60})
        assert twin.add("c", [7] * 60) == 32
        twin.check()

    def test_the_rotated_channels_must_fit_and_the_flag_be_one(self):
        kv = twin_of(layers=[AttentionLayer(1, 33)]).kv
        with pytest.raises(ShapeError, match="rope rotates 34 channels"):
            kv.drop("a", 0, 1, rope=numkv.rope_tables(34, 9))
        with pytest.raises(DTypeError, match="interleaved"):
            kv.drop("a", 0, 1, rope=None, interleaved="no")

    def test_dropping_the_end_needs_no_angle(self):
        (kv := twin_of().kv).drop("a", 0, 20, rope=numkv.rope_tables(8, 1))
        assert (kv.length("a"), kv.used_bytes) == (0, 0)

    @pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4", "int4_channel"])
    def test_repeated_drops_do_not_pile_up_rounding(self, dtype):
        twin, errors = twin_of(dtype, [AttentionLayer(1, 64)], 300, block_size=None), []
        for _ in range(60):
            twin.drop("a", 4, 5)
            errors.append(twin.error("a", 0))
        assert errors[-1] <= 1.3 * errors[0]

    def test_tables_may_be_by_layer_interleaved_and_have_a_factor(self):
        kv, other = twin_of().kv, numkv.rope_tables(32, 9)
        before = [kv.read("a", layer) for layer in (0, 1)]
        kv.drop("a", 0, 3, rope=[None, [1.5 * table for table in other]], interleaved=True)
        np.testing.assert_array_equal(kv.read("a", 0), np.array(before[0])[:, 3:])
        turned_again = numkv.apply_rope(kv.read("a", 1)[0], [3] * 17, *other, interleaved=True)
        np.testing.assert_allclose(turned_again, before[1][0][3:], atol=1e-5)
        kv.drop("a", 1, 2, rope=None)
        assert kv.length("a") == 16

    def test_a_window_moves_with_it(self):
        twin = twin_of(layers=[AttentionLayer(1, 32), AttentionLayer(1, 32, sliding_window=6)], length=30, rollback=9)
        with pytest.raises(BoundsError, match="still attends from position 25"):
            twin.drop("a", 25, 26)
        twin.drop("a", 4, 25)
        with pytest.raises(BoundsError, match="window was released"):
            twin.truncate("a", 8)
        twin.step({"a": [1, 2]})
        twin.check()

    @pytest.mark.parametrize(
        ("bounds", "rope", "error", "message"),
        [
            ((5, 4), ROPE, BoundsError, "start is 5"),
            ((-1, 4), ROPE, BoundsError, "start is -1"),
            ((4, 21), ROPE, BoundsError, "stop is 21"),
            ((0, -1), ROPE, BoundsError, "stop is -1"),
            ((4.0, 8), ROPE, DTypeError, "start"),
            ((4, 8.0), ROPE, DTypeError, "stop"),
            ((4, 8), [ROPE], ShapeError, "1 entries"),
            ((4, 8), (np.ones((9, 0)),) * 2, ShapeError, "rotates 0 channels"),
            ((4, 8), numkv.rope_tables(10, 9), ShapeError, "earlier drop"),
            ((4, 8), ROPE[0], DTypeError, r"must be \(cos, sin\)"),
            ((4, 8), [ROPE] * 3, ShapeError, "3 entries"),
            ((4, 8), (ROPE[0], ROPE[1][:9]), ShapeError, "that of its cos"),
            ((4, 8), (ROPE[0][0], ROPE[1][0]), ShapeError, "max_position"),
            ((4, 8), (np.ones((9, 4), int),) * 2, DTypeError, "int64"),
            ((4, 8), (np.full((9, 4), np.nan),) * 2, InvalidArgumentError, "not finite"),
            ((4, 8), numkv.rope_tables(34, 9), ShapeError, "34 channels"),
            ((4, 8), numkv.rope_tables(8, 4), BoundsError, "4 positions"),
            ((4, 8), numkv.rope_tables(6, 9), ShapeError, "earlier drop"),
        ],
    )
    def test_bad_arguments_change_nothing(self, bounds, rope, error, message):
        twin = twin_of("int8", length=21)
        twin.drop("a", 4, 5)
        before = snapshot(twin.kv)
        with pytest.raises(error, match=message):
            twin.kv.drop("a", *bounds, rope=rope)
        with pytest.raises(InvalidArgumentError, match="earlier drop"):
            twin.kv.drop("a", 4, 8, rope=ROPE, interleaved=True)
        assert snapshot(twin.kv) == before

    def test_states_compacted_sequences_and_a_policy_s_queries_are_refused(self):
        hybrids.prefill(kv := hybrids.make_cache(), "a", TOKENS[:20])
        with pytest.raises(InvalidArgumentError, match="state"):
            kv.drop("a", 0, 4, rope=None)
        start(kv := make_cache(compression=numkv.SnapKV(8, 4)), "a", TOKENS[:20])
        with pytest.raises(InvalidArgumentError, match="compacted"):
            kv.drop("a", 0, 4, rope=None)
        kv.add("b", [7] * 9)
        advance(kv, {"b": [7] * 8})
        with pytest.raises(InvalidArgumentError, match="cannot drop tokens yet"):
            kv.drop("b", 0, 4, rope=None)
