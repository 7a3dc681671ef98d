"""Layers of different kinds in one cache: windows, shared keys and recurrent states."""

import re

import numpy as np
import pytest
from support.hybrids import (
    HYBRID,
    RECURRENT,
    WINDOW,
    WINDOWED,
    Evens,
    advance,
    assert_holds,
    expected_attention,
    hit_of,
    inputs,
    make_cache,
    prefill,
    run_layer,
    source_of,
)
from support.sequences import BLOCK, DIM, assert_accounted, marks, on_host, snapshot
from support.values import QUANTISED_ACCURACY, assert_rows_close

import numkv
from numkv import (
    AttentionLayer,
    BoundsError,
    DTypeError,
    InvalidArgumentError,
    OutOfBlocksError,
    ShapeError,
    StateLayer,
)
from numkv.models import footprint

TOKENS = list(range(100))
FULL, SLIDING = AttentionLayer(2, DIM), AttentionLayer(2, DIM, sliding_window=WINDOW)


def test_every_kind_of_layer_attends_to_its_own_keys_and_keeps_its_own_state(backend):
    kv, other = make_cache(device=backend.device), [7, *TOKENS]
    kv.add("a", TOKENS[:13])
    kv.add("b", other[:2])
    for before, length in backend.size([(0, 2), (2, 13), (13, 14), (14, 17)], [(0, 13), (13, 14)]):
        outputs = advance(kv, {"b": other[: length + 1], "a": TOKENS[:length]})
        for index, output in enumerate(outputs):
            if source_of(HYBRID, index) is not None:
                expected = expected_attention(HYBRID, marks(TOKENS[:length]), length - before, index)
                assert_rows_close(on_host(output)[before - length :], expected, QUANTISED_ACCURACY)
    assert_holds(kv, "a", marks(TOKENS[:length]))
    assert_accounted(kv)


def test_a_cache_tells_its_layers_and_what_each_holds():
    kv = make_cache()
    prefill(kv, "a", TOKENS[:18])
    assert (kv.layers, kv.num_layers, kv.num_kv_heads, kv.head_dim, kv.dtype) == (HYBRID, 9, None, DIM, None)
    assert [kv.held("a", layer) for layer in (*range(9), None)] == [6, 18, 0, 18, 0, 6, 0, 0, 18, 18]
    assert kv.used_bytes == (kv.num_blocks - kv.free_blocks) * kv._manager.layout.unit
    assert repr(kv).splitlines()[:8] == [
        "KVCache: 0.1 MiB on cpu",
        "  1 layer, 2 KV heads of 16, float32, a window of 5",
        "  1 layer, 3 KV heads of 16, float32, a window of 5",
        "  1 layer, 1 KV head of 16 (latent values of 8), float32",
        "  1 layer, 2 KV heads of 16, int8",
        "  1 layer, 1 KV head of 16, int8",
        "  2 layers, sharing keys",
        "  2 layers, 0.0 MiB of state in all",
    ]
    assert kv._repr_html_().count(": &#x27;a&#x27;") == 2 + 5 + 5 + 2
    assert numkv.KVCache(2, 2, DIM, num_blocks=1, sliding_window=WINDOW).layers == [SLIDING] * 2


def test_a_cache_is_made_from_a_configuration():
    config = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 8}
    kv = numkv.KVCache.from_config(config, max_bytes=2**20, dtype="int8", block_size=8)
    assert (kv.layers, kv.dtype, kv.block_size) == (numkv.layers_of(config), "int8", 8)
    assert [layer.sliding_window for layer in kv.layers] == [8] * 5 + [None]


class TestBudget:
    def test_no_kind_of_layer_has_a_fixed_share(self, backend):
        """One long sequence fills the pool with full attention, many short ones with states, and then back."""
        layers = [FULL, SLIDING, StateLayer(ssm=((700,), "float32"))]
        kv = make_cache(layers, backend.size(40_000, 20_000), device=backend.device, prefix_caching=False)
        most_needed = sum(kv._manager.layout.sizes)

        def fill(histories_at):
            for count in range(1, 1000):
                histories = histories_at(count)
                for seq in histories.keys() - kv._manager.records.keys():
                    kv.add(seq, histories[seq])
                tokens = {seq: each[kv.length(seq) :] for seq, each in histories.items()}
                if kv.blocks_needed(tokens) > kv.free_blocks:
                    with pytest.raises(OutOfBlocksError):
                        advance(kv, histories)
                    break
                advance(kv, histories)
            assert kv.nbytes - kv._manager.layout.slack - most_needed < kv.used_bytes <= kv.nbytes
            for seq in list(kv._manager.records):
                assert_holds(kv, seq, marks(([seq] if seq else range(1000))[: kv.length(seq)]))
                if seq != 1:
                    kv.free(seq)
            assert_accounted(kv)

        fill(lambda count: {0: list(range(BLOCK * count))})
        fill(lambda count: {count: [count]})
        fill(lambda count: {0: list(range(BLOCK * count))})
        assert kv._manager.pool.moves

    def test_blocks_move_out_of_the_way_of_a_load_while_a_step_is_open(self, tmp_path):
        layers = [FULL, AttentionLayer(1, DIM, sliding_window=WINDOW), RECURRENT]
        source = make_cache(layers)
        prefill(source, "long", TOKENS[:60])
        source.save("long", tmp_path / "long")
        kv = make_cache(layers, 28_000)
        prefill(kv, "a", [9] * 6)
        marked, moves = marks([9] * 7), kv._manager.pool.moves
        with kv.step({"a": [9]}) as step:
            for index in 2, 0:
                run_layer(kv, step, index, {"a": marked[6:]}, {"a": marked[5]})
            kv.load("long", tmp_path / "long")
            output = run_layer(kv, step, 1, {"a": marked[6:]}, {})
        assert kv._manager.pool.moves > moves
        assert_rows_close(output, expected_attention(kv.layers, marked, 1, 1), 2e-5)
        assert_holds(kv, "a", marked)
        assert_holds(kv, "long", marks(TOKENS[:60]))

    def test_states_that_a_step_has_handed_out_stay_where_they_are(self, tmp_path):
        layers = [FULL, StateLayer(ssm=((256,), "float32"))]  # a block and a state are one unit each
        source, kv = make_cache(layers), make_cache(layers, 20 * 1024, prefix_caching=False)
        source.add("long", TOKENS[:52])
        advance(source, {"long": TOKENS[:52]})
        source.save("long", tmp_path / "long")
        for seq in range(8):
            prefill(kv, seq, [seq])
        for seq in range(7):
            kv.free(seq)
        with kv.step({7: [7]}) as step:
            for index in 0, 1:
                run_layer(kv, step, index, {7: marks([7, 7])[1:]}, {7: marks([7])[0]})
            with pytest.raises(OutOfBlocksError):
                kv.load("long", tmp_path / "long")
        kv.load("long", tmp_path / "long")
        assert_holds(kv, 7, marks([7, 7]))
        assert_holds(kv, "long", marks(TOKENS[:52]))

    def test_what_was_used_least_recently_is_evicted_whatever_its_kind(self):
        kv = make_cache([FULL, StateLayer(ssm=((256,), "float32"))], 8 * 1024)
        for seq in range(3):
            prefill(kv, seq, [seq] * BLOCK)
            kv.free(seq)
        assert hit_of(kv, [0] * 5) == 4
        kv.add("new", [9] * 12)
        advance(kv, {"new": [9] * 12})
        assert [hit_of(kv, [seq] * 5) for seq in range(3)] == [4, 0, 4]

    @pytest.mark.parametrize("layers", [HYBRID, WINDOWED, [RECURRENT], [SLIDING]], ids=range(4))
    @pytest.mark.parametrize("chunk", [None, 7])
    def test_the_footprint_suffices_and_is_not_much_more(self, layers, chunk):
        layout, load = footprint.layout_of(layers, "float32", BLOCK), footprint.Load(40, 2, rollback=3, chunk=chunk)
        size = footprint.pool_bytes(layout, load)
        kv, peak = make_cache(layers, size, rollback=3), 0
        for seq in 0, 1:
            kv.add(seq, [seq] * 38)
        for length in [*range(chunk or 38, 38, chunk or 1), 38, 39, 40]:
            needed = kv.blocks_needed({seq: [seq] * (length - kv.length(seq)) for seq in (0, 1)})
            peak = max(peak, kv.used_bytes + needed * layout.unit)
            advance(kv, {seq: [seq] * length for seq in (0, 1)})
        assert 0.85 * size <= peak <= kv.nbytes == size
        assert 0.85 * size <= np.sum(footprint.bytes_by_layer(layout, load)) <= size


class TestWindows:
    @pytest.mark.parametrize("how", ["from_layers", "constructor"])
    def test_drafts_can_be_dropped_at_every_length(self, how):
        layer = AttentionLayer(1, DIM, sliding_window=32)
        kv = numkv.KVCache.from_layers([layer], max_bytes=2**15, dtype="float32")
        if how == "constructor":
            kv = numkv.KVCache(1, 1, DIM, num_blocks=8, dtype="float32", sliding_window=32, rollback=4)
        prefill(kv, "a", TOKENS[:64])
        for length in range(64, 96):
            advance(kv, {"a": TOKENS[:length] + [0] * 4})
            kv.truncate("a", length)
            [output] = advance(kv, {"a": TOKENS[: length + 1]})
            assert_rows_close(output, expected_attention([layer], marks(TOKENS[: length + 1]), 1, 0), 2e-5)
            assert kv.held("a") < 32 + 16 + (16 if how == "from_layers" else 4)

    def test_a_hit_is_the_longest_prefix_whose_window_is_there_too(self):
        kv = make_cache([FULL, SLIDING], 15 * 1024)
        prefill(kv, "a", TOKENS[:40], most=BLOCK)
        assert [hit_of(kv, TOKENS[:length]) for length in (41, 37, 25, 24, 21)] == [40, 36, 24, 0, 0]
        assert (kv.add("b", TOKENS), kv.held("b", 0), kv.held("b", 1)) == (40, 40, 4)
        with pytest.raises(BoundsError, match="the least is 40"):
            kv.truncate("b", 39)

    def test_options_follow_the_layer(self):
        kv = make_cache([FULL, SLIDING, numkv.SharedLayer(1)])
        prefill(kv, "a", TOKENS[:20])
        query = np.zeros((1, 4, DIM), np.float32)
        with kv.step({"a": [0]}) as step:
            run_layer(kv, step, 0, {"a": [0]}, {}, mask=np.ones(21, bool), sliding_window=99)
            run_layer(kv, step, 1, {"a": [0]}, {}, mask=np.ones(5, bool))
            with pytest.raises(BoundsError, match="keeps a window of only 5"):
                step.attend(2, query, sliding_window=6)
            step.attend(2, query, sliding_window=2)
            assert [step.attention_mass(layer, query).shape[2] for layer in range(3)] == [21, 5, 5]


class TestStates:
    def test_a_step_that_fails_leaves_the_state_and_the_one_before_it(self):
        kv = make_cache()
        prefill(kv, "a", TOKENS[:6])
        before = snapshot(kv)
        with pytest.raises(InvalidArgumentError, match="layer 8 got no new state for 'a'"), kv.step({"a": [6]}) as step:  # noqa: PT012
            for index in range(8):
                run_layer(kv, step, index, {"a": [1]}, {"a": marks(TOKENS)[5]})
            step.attend(8, *inputs(HYBRID, [1], 8))
        assert snapshot(kv) == before
        kv.truncate("a", 4)
        assert_holds(kv, "a", marks(TOKENS[:4]))

    def test_before_is_read_only_and_so_is_after_once_the_step_has_ended(self):
        kv = make_cache([RECURRENT])
        kv.add("a", [1])
        for token in 1, 2:
            with kv.step({"a": [token]}) as step:
                before, after = step.state(0, "a")
                assert (list(before), before["count"], after["conv"].shape) == (["conv", "count"], token - 1, (3, 50))
                with pytest.raises(ValueError, match="read-only"):
                    before["count"][...] = 9
                step.state(0, "a")[1]["count"][...] = token
            with pytest.raises(ValueError, match="read-only"):
                after["count"][...] = 9

    def test_forks_share_a_state_until_one_of_them_steps(self):
        kv = make_cache([RECURRENT])
        prefill(kv, "a", TOKENS[:3])
        size = kv.used_bytes
        kv.fork("a", "b")
        assert kv.used_bytes == size
        advance(kv, {"b": [0, 1, 2, 9]})
        assert kv.used_bytes == 2 * size
        assert_holds(kv, "a", marks(TOKENS[:3]))

    def test_truncation_needs_a_state_and_names_the_nearest(self):
        kv = make_cache([FULL, RECURRENT])
        assert prefill(kv, "a", TOKENS[:19], most=9) == [0, 8, 16, 19]
        advance(kv, {"a": TOKENS[:23]})
        for length, nearest in (22, 23), (20, 19), (17, 16), (12, 8), (4, 0), (5, 8):
            with pytest.raises(BoundsError, match=f"the nearest that works is {nearest}$"):
                kv.truncate("a", length)
        for length in 23, 19, 16, 8, 0:
            kv.truncate("a", length)
            assert_holds(kv, "a", marks(TOKENS[:length]))
        assert kv.used_bytes == 0

    def test_the_nearest_length_has_its_window_too(self):
        kv = make_cache([SLIDING, RECURRENT], rollback=6)
        prefill(kv, "a", TOKENS[:22], most=BLOCK)
        with pytest.raises(BoundsError, match="keys that it needs are gone: the nearest that works is 16"):
            kv.truncate("a", 12)
        kv.truncate("a", 16)

    def test_a_hit_needs_the_state_at_exactly_its_length(self):
        kv = make_cache()
        kv.add("a", TOKENS[:24])
        for length in 8, 14, 20, 24:
            advance(kv, {"a": TOKENS[:length]})
        assert [hit_of(kv, TOKENS[:length]) for length in (8, 9, 20, 21, 25)] == [0, 8, 8, 20, 24]

    @pytest.mark.parametrize("wanted", [None, "hit", "fork"])
    def test_of_the_states_reached_while_generating_the_latest_is_kept(self, wanted):
        kv = make_cache()
        prefill(kv, "a", TOKENS[:5])
        for length in range(6, 19):
            advance(kv, {"a": TOKENS[:length]})
            if length == 9 and wanted:
                hit_of(kv, TOKENS) if wanted == "hit" else kv.fork("a", "b")
        kv.free("a")
        assert [hit_of(kv, TOKENS[:length]) for length in (9, 16, 17)] == [8 if wanted else 4] * 2 + [16]

    def test_a_state_after_a_mask_is_not_served(self):
        kv = make_cache([FULL, RECURRENT])
        kv.add("a", TOKENS[:9])
        advance(kv, {"a": TOKENS[:4]})
        advance(kv, {"a": TOKENS[:8]}, causal=False)
        assert hit_of(kv, TOKENS) == 4


class TestChunks:
    def test_without_states_a_chunk_is_as_long_as_allowed(self):
        assert prefill(make_cache(WINDOWED), "a", TOKENS[:15], most=6) == [0, 6, 12, 15]
        assert prefill(make_cache(prefix_caching=False), "a", TOKENS[:15], most=6) == [0, 6, 12, 15]

    @pytest.mark.parametrize(
        ("length", "most", "ends"),
        [(15, 6, [4, 8, 12, 15]), (16, 99, [12, 16]), (17, 99, [16, 17]), (9, 3, [3, 4, 7, 8, 9]), (4, 99, [4])],
    )
    def test_with_states_it_ends_on_a_boundary_and_before_the_last_block(self, length, most, ends):
        assert prefill(make_cache(), "a", TOKENS[:length], most) == [0, *ends]

    @pytest.mark.parametrize("layers", [HYBRID, [RECURRENT]], ids=["hybrid", "recurrent"])
    def test_the_third_request_with_a_system_prompt_gets_a_hit_and_so_does_a_second_turn(self, layers):
        kv = make_cache(layers)
        found = [prefill(kv, user, TOKENS[:18] + [user] * 9) for user in range(3)]
        assert found == [[0, 24, 27], [0, 16, 24, 27], [16, 24, 27]]
        assert prefill(kv, "again", TOKENS[:18] + [0] * 9 + [5] * 3) == [24, 28, 30]

    def test_a_sequence_takes_a_longer_hit_until_its_first_step(self):
        kv = make_cache()
        prefill(kv, "short", TOKENS[:5])
        assert [kv.add(seq, TOKENS[:22]) for seq in ("waiting", "started")] == [4, 4]
        advance(kv, {"started": TOKENS[:6]})
        prefill(kv, "long", TOKENS[:18])
        assert (kv.next_chunk("waiting", 3), kv.next_chunk("started", 3)) == ([16, 17, 18], [6, 7])
        assert_holds(kv, "waiting", marks(TOKENS[:16]))
        assert kv.stats().hit_tokens == 16 + 4 + 4
        assert_accounted(kv)

    def test_a_prompt_that_was_truncated_has_no_next_chunk(self):
        kv = make_cache([FULL])
        kv.add("a", TOKENS)
        advance(kv, {"a": TOKENS[:6]})
        kv.truncate("a", 5)
        assert kv.next_chunk("a", 9) == []


class TestCompaction:
    def test_a_policy_compresses_only_full_attention(self):
        kv, marked = make_cache(compression=Evens()), marks(TOKENS[:22])
        prefill(kv, "a", TOKENS[:22], most=7)
        assert_holds(kv, "a", marked, kept=Evens().kept(HYBRID, marked))
        assert (kv.held("a", 0), kv.held("a"), hit_of(kv, TOKENS)) == (6, 12, 20)
        outputs = advance(kv, {"a": TOKENS[:23]})
        assert_rows_close(outputs[4], expected_attention(HYBRID, marks(TOKENS[:23]), 1, 4), 2e-5)
        kv.truncate("a", 22)

    def test_keep_takes_none_for_the_other_layers(self):
        kv, marked = make_cache(), marks(TOKENS[:22])
        prefill(kv, "a", TOKENS[:22])
        good = [Evens().indices(at, HYBRID[at].num_kv_heads, 22) if at in (1, 3, 8) else None for at in range(9)]
        for indices, error, message in [
            (np.zeros((9, 2, 1)), DTypeError, "float64"),
            (good[:8], ShapeError, "must have 9"),
            ([[[0], [0]], *good[1:]], InvalidArgumentError, "indices[0] must be None"),
            ([None, [[22]], *good[2:]], BoundsError, "indices[1, 0, 0] is 22"),
            ([None, [[2], [2]], *good[2:]], ShapeError, "must have 1, one for each KV head"),
        ]:
            with pytest.raises(error, match=re.escape(message)) as caught:
                kv.keep("a", indices)
            assert caught.value.arg == "indices"
        kv.keep("a", good)
        assert_holds(kv, "a", marked, kept=Evens().kept(HYBRID, marked))
        assert_accounted(kv)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda kv, step, q: step.attend(4, q), InvalidArgumentError, "layer 0, must attend first"),
        (lambda kv, step, q: step.attend(6, q, q), InvalidArgumentError, "key is given, but layer 6 shares"),
        (lambda kv, step, q: step.attend(0, q), DTypeError, "key is a NoneType"),
        (lambda kv, step, q: step.attend(2, q), InvalidArgumentError, "None, which does not attend"),
        (lambda kv, step, q: step.attention_mass(7, q), InvalidArgumentError, "does not attend"),
        (lambda kv, step, q: step.attention_mass(4, q), InvalidArgumentError, "attend first"),
        (lambda kv, step, q: step.state(0, "a"), InvalidArgumentError, "which has no state"),
        (lambda kv, step, q: step.state(9, "a"), BoundsError, "layers 0 to 8"),
        (lambda kv, step, q: step.state(7, "idle"), InvalidArgumentError, "the step has no such sequence"),
        (lambda kv, step, q: step.state(7, []), DTypeError, "hashable"),
        (lambda kv, step, q: kv.read("a", 4), InvalidArgumentError, "SharedLayer(0), which stores no keys"),
        (lambda kv, step, q: kv.held("a", -1), BoundsError, "layers 0 to 8"),
        (lambda kv, step, q: kv.next_chunk("a", 1), InvalidArgumentError, "open step"),
        (lambda kv, step, q: kv.next_chunk("idle", 0), BoundsError, "most is 0"),
    ],
)
def test_a_call_that_does_not_suit_its_layer_is_refused(call, error, message):
    kv, query = make_cache(), np.ones((1, 2, DIM), np.float32)
    kv.add("a", [1])
    kv.add("idle", [1])
    with kv.step({"a": [1]}) as step:
        with pytest.raises(error, match=re.escape(message)):
            call(kv, step, query)
        for index in range(kv.num_layers):
            run_layer(kv, step, index, {"a": marks([1])}, {"a": None})
    assert_holds(kv, "a", marks([1]))
    with pytest.raises(InvalidArgumentError, match="closed"):
        step.state(7, "a")


@pytest.mark.parametrize(
    ("options", "error", "arg"),
    [
        ({"layers": []}, InvalidArgumentError, "layers"),
        ({"layers": [3]}, DTypeError, "layers"),
        ({"max_bytes": 4000}, BoundsError, "max_bytes"),
        ({"max_bytes": None}, DTypeError, "max_bytes"),
        ({"rollback": -1}, BoundsError, "rollback"),
        ({"block_size": 0}, BoundsError, "block_size"),
        ({"dtype": ("int8", "int4")}, DTypeError, "dtype"),
        ({"layers": [RECURRENT], "dtype": "int3"}, DTypeError, "dtype"),
        ({"layers": [SLIDING, RECURRENT], "compression": Evens()}, InvalidArgumentError, "compression"),
    ],
)
def test_bad_settings_are_refused(options, error, arg):
    with pytest.raises(error) as caught:
        make_cache(**options)
    assert caught.value.arg == arg


def test_a_budget_one_byte_short_of_a_block_is_refused():
    layers = [AttentionLayer(1, DIM)]
    least = 2 * BLOCK * DIM * 4
    assert make_cache(layers, least).num_blocks == 1
    with pytest.raises(BoundsError, match=f"one block takes {least}"):
        make_cache(layers, least - 1)


def test_entries_for_too_many_layers_and_unhashable_ids_are_refused():
    kv = make_cache([AttentionLayer(1, DIM), RECURRENT])
    prefill(kv, "a", TOKENS[:6])
    with pytest.raises(numkv.ShapeError, match="3 entries"):
        kv.keep("a", [[[0, 1]], None, None])
    with pytest.raises(numkv.DTypeError, match="hashable"), kv.step({"a": [1]}) as step:
        step.state(1, [])


def test_a_truncation_one_token_past_the_window_is_refused_with_a_length_that_has_a_state():
    kv = make_cache([AttentionLayer(1, DIM, sliding_window=WINDOW), RECURRENT])
    prefill(kv, "a", TOKENS[:14], most=BLOCK)
    least = 14 - kv.held("a") + WINDOW - 1
    with pytest.raises(BoundsError, match="keys that it needs are gone: the nearest"):
        kv.truncate("a", least - 1)
