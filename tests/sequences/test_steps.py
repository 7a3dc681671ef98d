"""A step of a KVCache as a transaction."""

import contextlib
import copy
import re

import numpy as np
import pytest
from support.sequences import (
    DIM,
    HEADS,
    KV_HEADS,
    LAYERS,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    hit_of,
    inputs,
    make_cache,
    marks,
    snapshot,
    start,
)

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, ShapeError

TEN = list(range(10))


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
