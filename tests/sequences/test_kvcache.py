"""KVCache: blocks, prefixes, forks, windows and steps."""

import contextlib
import copy
import dataclasses
import pathlib
import re
import tracemalloc
import uuid

import numpy as np
import pytest
from support.sequences import (
    BLOCK,
    DIM,
    FORMATS,
    HEADS,
    KV_HEADS,
    LAYERS,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    dense_attention,
    hit_of,
    inputs,
    make_cache,
    marks,
    snapshot,
    start,
)
from support.values import QUANTISED_ACCURACY, assert_rows_close

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OutOfBlocksError, ShapeError

TEN = list(range(10))


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixed_step_attends_to_each_sequence_in_every_format(name):
    kv = make_cache(**FORMATS[name])
    start(kv, "a", TEN)
    histories = {"b": [*TEN[:5], 70, 71], "a": [*TEN, 10]}
    assert kv.add("b", histories["b"]) == 4
    outputs = advance(kv, histories, scale=0.2)
    for seq, rows in ("b", slice(0, 3)), ("a", slice(3, 4)):
        marked = marks(histories[seq])
        assert_holds(kv, seq, marked)
        for layer, output in enumerate(outputs):
            query = inputs(kv, marked[rows.start - rows.stop :], layer)[0]
            assert_rows_close(output[rows], dense_attention(query, *kv.read(seq, layer), scale=0.2), QUANTISED_ACCURACY)


def test_positions_and_last_tokens_follow_the_order_given():
    kv = make_cache()
    start(kv, None, TEN)
    kv.add(("b", 1), [7, 8, 9, 10])
    with kv.step({("b", 1): np.array([7, 8, 9], np.uint8), None: range(2)}) as step:
        for layer in 1, 0:
            attend(kv, step, layer, range(5))
        assert kv.length(None) == 10
    assert (step.positions.tolist(), step.last_token_indices.tolist()) == ([0, 1, 2, 10, 11], [2, 4])
    assert (kv.length(None), kv.held(("b", 1)), None in kv, "c" in kv) == (12, 3, True, False)


def test_a_step_may_have_no_sequences():
    kv = make_cache()
    assert [output.shape for output in advance(kv, {})] == [(0, HEADS, DIM)] * LAYERS


@pytest.mark.parametrize("name", FORMATS)
def test_max_bytes_is_filled_but_not_exceeded(name):
    size = make_cache(7, **FORMATS[name]).nbytes
    assert [make_cache(None, max_bytes=size + more, **FORMATS[name]).num_blocks for more in (-1, 0, 1)] == [6, 7, 7]


def test_bookkeeping_takes_no_memory_for_unused_blocks():
    start(make_cache(), "compiles", TEN)
    tracemalloc.start()
    try:
        kv = make_cache(200_000)
        start(kv, "a", TEN)
        kv._repr_html_()
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, 0)]).traces  # not arrays
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in traces) < 200_000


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

    @pytest.mark.parametrize("options", [{"mask": np.ones((), bool)}, {"causal": False}], ids=["mask", "not causal"])
    def test_masked_tokens_and_all_that_follow_are_never_served(self, options):
        kv, tokens = make_cache(), list(range(17))
        start(kv, "a", tokens[:7])
        with kv.step({"a": [7]}) as step:
            attend(kv, step, 0, [1], **options)
            attend(kv, step, 1, [1])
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


class TestWindow:
    @pytest.mark.parametrize("window", [1, 4, 6])
    def test_released_blocks_do_not_change_attention(self, window):
        kv, whole = make_cache(4, sliding_window=window), make_cache()
        options = {"alibi_slopes": [0.5, 0.25, 0.1, 0.0]}
        for cache in kv, whole:
            cache.add("a", [0])
        for length in range(3, 40, 3):
            tokens = {"a": list(range(length))}
            expected = advance(whole, tokens, sliding_window=window, **options)
            np.testing.assert_allclose(advance(kv, tokens, **options), expected, atol=1e-5)
            assert window - 1 <= kv.held("a") < window - 1 + BLOCK or length < window
        with kv.step({"a": [0]}) as step:
            assert step.positions.tolist() == [39]
            for layer in range(LAYERS):
                attend(kv, step, layer, [0], sliding_window=1, mask=np.ones(kv.held("a") + 1, bool))

    def test_a_wider_window_and_a_truncation_past_it_are_refused(self):
        kv = make_cache(sliding_window=4)
        start(kv, "a", list(range(13)))
        with pytest.raises(BoundsError, match="sliding_window is 5"):
            advance(kv, {"a": list(range(14))}, sliding_window=5)
        with pytest.raises(BoundsError, match="window was released: the least is 11"):
            kv.truncate("a", 10)
        kv.truncate("a", 11)
        assert_holds(kv, "a", marks(range(11))[8:])

    def test_a_hit_needs_and_holds_only_its_window(self):
        kv, tokens = make_cache(4, sliding_window=6), list(range(41))
        kv.add("a", tokens)
        for length in range(4, 41, 4):
            advance(kv, {"a": tokens[:length]})
        kv.free("a")
        assert [hit_of(kv, tokens[:length]) for length in (41, 40, 33, 32, 9)] == [40, 36, 32, 0, 0]
        assert hit_of(kv, [99, *tokens[1:]]) == 0
        assert (kv.add("b", tokens), kv.held("b"), kv.free_blocks) == (40, 8, 2)


class TestSteps:
    @pytest.fixture
    def kv(self):
        kv = make_cache()
        start(kv, "a", TEN)
        kv.fork("a", "fork")
        kv.add("new", [20, 21, 22])
        return kv

    @pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
    def test_an_exception_undoes_the_step(self, kv, error):
        before = snapshot(kv)
        with pytest.raises(error), kv.step({"a": [10, 11, 12], "new": [20]}) as step:  # noqa: PT012
            for layer in range(LAYERS):
                attend(kv, step, layer, range(4))
            assert kv.free_blocks == before[0] - 3
            raise error
        assert (snapshot(kv), hit_of(kv, list(range(14)))) == (before, 8)

    @pytest.mark.parametrize(
        ("call", "error", "message"),
        [
            (lambda kv: kv.add("a", [1]), InvalidArgumentError, "already has"),
            (lambda kv: kv.add([], [1]), DTypeError, "hashable"),
            (lambda kv: kv.add("b", []), InvalidArgumentError, "prompt_ids is empty"),
            (lambda kv: kv.add("b", [1.0]), DTypeError, "prompt_ids[0] is 1.0"),
            (lambda kv: kv.add("b", "text"), DTypeError, "prompt_ids"),
            (lambda kv: kv.add("b", [[1]]), ShapeError, "too many axes"),
            (lambda kv: kv.add("b", [0, 2**63]), BoundsError, "prompt_ids[1]"),
            (lambda kv: kv.add("b", np.array([2**63], np.uint64)), BoundsError, "64 bits"),
            (lambda kv: kv.add("b", TEN, salt=("a", [1])), DTypeError, "salt is or holds a list"),
            (lambda kv: kv.add("b", TEN, salt=type("Tensor", (), {"__dlpack__": None})()), DTypeError, "no array"),
            (lambda kv: kv.step([1]), DTypeError, "must map"),
            (lambda kv: kv.step({"a": [1], "b": [1]}), InvalidArgumentError, "'b', but the cache has no such"),
            (lambda kv: kv.step({"a": []}), InvalidArgumentError, "tokens['a'] is empty"),
            (lambda kv: kv.step({"a": 3}), ShapeError, "one axis"),
            (lambda kv: kv.step({"a": [True]}), DTypeError, "tokens['a'][0] is True"),
            (lambda kv: kv.step({"new": [20, 5, 22, 0]}), InvalidArgumentError, "[1] is 5, but the prompt has 21"),
            (lambda kv: kv.blocks_needed({"new": [21]}), InvalidArgumentError, "the prompt has 20"),
            (lambda kv: kv.step({"a": [1]}).positions, InvalidArgumentError, "not been entered"),
            (lambda kv: attend(kv, kv.step({"a": [1]}), 0, [1]), InvalidArgumentError, "not been entered"),
            (lambda kv: kv.fork("a", "new"), InvalidArgumentError, "new_seq is 'new'"),
            (lambda kv: kv.fork("b", "c"), InvalidArgumentError, "no such"),
            (lambda kv: kv.truncate("a", 11), BoundsError, "from 0 to the sequence's 10"),
            (lambda kv: kv.truncate("a", -1), BoundsError, "length is -1"),
            (lambda kv: kv.truncate("a", 2.0), DTypeError, "length"),
            (lambda kv: kv.read("a", -1), BoundsError, "layers 0 to 1"),
            (lambda kv: kv.read("a", 2), BoundsError, "layers 0 to 1"),
            (lambda kv: kv.free("b"), InvalidArgumentError, "no such"),
            (lambda kv: kv.length("b"), InvalidArgumentError, "no such"),
            (copy.copy, TypeError, "cannot be pickled"),
        ],
    )
    def test_a_refused_call_changes_nothing(self, kv, call, error, message):
        before = snapshot(kv), kv.stats()
        with pytest.raises(error, match=re.escape(message)):
            call(kv)
        assert (snapshot(kv), kv.stats()) == before

    def test_what_is_refused_inside_a_step_leaves_it_usable(self, kv):
        waiting, marked = kv.step({"new": [20]}), marks([*TEN, 10])
        query, key, value = inputs(kv, marked[-1:], 1)
        with kv.step({"a": [10]}) as step:
            attend(kv, step, 0, marked[-1:])
            for call, message in [
                (lambda: kv.free("a"), "open step"),
                (lambda: kv.truncate("a", 1), "open step"),
                (lambda: kv.fork("a", "b"), "open step"),
                (lambda: kv.keep("a", np.zeros((LAYERS, KV_HEADS, 1), int)), "open step"),
                (lambda: kv.step({"new": [20]}), "another step"),
                (waiting.__enter__, "another step"),
                (step.__enter__, "entered before"),
                (lambda: step.attend(0, query, key, value), "already written"),
                (lambda: step.attend(2, query, key, value), "layers 0 to 1"),
                (lambda: step.attend(1, query[..., :3], -key, value, mask=np.ones(1, bool)), "head size"),
                (lambda: step.attend(1, query, key), "value"),
                (lambda: step.attention_mass(1, query), "attend first"),
            ]:
                with pytest.raises(InvalidArgumentError, match=message):
                    call()
            kv.free("fork")
            assert_holds(kv, "a", marked[:-1])
            step.attend(1, query, key, value)
        for call in lambda: step.attend(0, query, key, value), lambda: step.attention_mass(0, query):
            with pytest.raises(InvalidArgumentError, match="closed"):
                call()
        advance(kv, {"a": list(range(13))})
        assert hit_of(kv, list(range(13))) == 12
        assert_accounted(kv)

    def test_out_may_lie_between_keys_and_values_but_not_on_them(self, backend):
        kv, fused = make_cache(device=backend.device), np.ones((1, 4 * KV_HEADS, DIM), np.float32)
        on_device = backend.put(fused)
        query, key, out, value = (on_device[:, at : at + KV_HEADS] for at in range(0, 4 * KV_HEADS, KV_HEADS))
        kv.add("a", [1])
        with kv.step({"a": [1]}) as step:
            for layer, (name, array) in enumerate({"key": key, "value": value}.items()):
                with pytest.raises(numkv.OverlapError, match=f"out shares memory with {name}"):
                    step.attend(layer, query, key, value, out=array)
                assert step.attend(layer, query, key, value, out=out) is out

    def test_a_step_is_checked_again_when_it_is_entered(self, kv):
        step = kv.step({"new": [20]})
        kv.free("new")
        with pytest.raises(InvalidArgumentError, match="no such"), step:
            pass

    def test_a_step_works_without_a_with_statement_and_is_undone_if_dropped(self, kv):
        with contextlib.ExitStack() as stack:
            step = stack.enter_context(kv.step({"new": [20]}))
            for layer in range(LAYERS):
                attend(kv, step, layer, marks([20]))
        assert_holds(kv, "new", marks([20]))
        before = snapshot(kv)
        step = kv.step({"a": TEN}).__enter__()
        assert kv.free_blocks < before[0]
        del step
        assert snapshot(kv) == before

    def test_attention_mass_counts_held_tokens(self):
        kv = make_cache(sliding_window=4)
        start(kv, "a", TEN)
        with kv.step({"a": [10]}) as step:
            for layer in range(LAYERS):
                attend(kv, step, layer, [0])
            mass = step.attention_mass(1, np.zeros((1, HEADS, DIM), np.float32))
        np.testing.assert_allclose(mass, [[[0, 0, 0, 0.5, 0.5, 0.5, 0.5]] * KV_HEADS], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "arg"),
    [
        ({"num_blocks": None}, InvalidArgumentError, "num_blocks"),
        ({"max_bytes": 2**20}, InvalidArgumentError, "num_blocks"),
        ({"num_blocks": 0}, BoundsError, "num_blocks"),
        ({"num_blocks": 2**62}, BoundsError, "num_blocks"),
        ({"num_blocks": None, "max_bytes": 100}, BoundsError, "max_bytes"),
        ({"num_blocks": None, "max_bytes": 1e9}, DTypeError, "max_bytes"),
        ({"block_size": 0}, BoundsError, "block_size"),
        ({"dtype": "int3"}, DTypeError, "dtype"),
        ({"sliding_window": 0}, BoundsError, "sliding_window"),
        ({"prefix_caching": "no"}, DTypeError, "prefix_caching"),
        ({"compression": "snapkv"}, DTypeError, "compression"),
        ({"compression": numkv.SnapKV(), "sliding_window": 8}, InvalidArgumentError, "compression"),
        ({"device": "tpu"}, numkv.DeviceError, "device"),
    ],
)
def test_bad_settings_are_refused(options, error, arg):
    with pytest.raises(error) as caught:
        make_cache(**options)
    assert caught.value.arg == arg


@pytest.mark.parametrize(("num_blocks", "error"), [(2**61, BoundsError), (2**61 - 1, numkv.OutOfMemoryError)])
def test_a_size_that_overflows_is_told_from_one_that_does_not_fit(num_blocks, error):
    with pytest.raises(error, match="num_blocks is" if error is BoundsError else "the cache"):
        numkv.KVCache(1, 1, 1, num_blocks=num_blocks, block_size=1, dtype="float16")


def test_an_id_may_refer_to_its_cache():
    request_type, kv = dataclasses.make_dataclass("Request", ["kv"], eq=False), make_cache()
    start(kv, request_type(kv), TEN)
    for shown in repr(kv), kv._repr_html_():
        assert "10 tokens in 3 blocks" in shown
    with pytest.raises(InvalidArgumentError, match="no such sequence"):
        kv.free(request_type(kv))


def test_stats_the_summary_and_the_map():
    kv = make_cache(8)
    start(kv, "gone", [9] * 4)
    kv.free("gone")
    start(kv, "<a>", TEN)
    start(kv, "b", TEN[:6])
    assert dataclasses.astuple(kv.stats()) == (8, 4, 1, 4, 1, 0, 2, 16, 20, 4, 0.2)
    assert repr(kv).splitlines() == [
        "KVCache: 2 layers, 2 KV heads of 16, float32, 0.0 MiB on cpu",
        "  8 blocks of 4 tokens: 4 used (1 shared), 4 free (1 cached)",
        "  2 sequences; prefix hits: 20% of 20 prompt tokens",
        "    '<a>': 10 tokens in 3 blocks",
        "    'b': 6 tokens in 2 blocks",
    ]
    page = kv._repr_html_()
    holders = re.findall(r'title="block \d+: (.*?)"', page.replace("&#x27;", ""))
    assert holders == ["cached", "&lt;a&gt;, b", "&lt;a&gt;", "&lt;a&gt;", "b", "empty", "empty", "empty"]
    assert "<a>" not in page
