import pickle
import types

import numpy as np
import pytest
from hypothesis import strategies as st
from support.values import INPUT_FLOATS, normal, one_of, property_test, rngs

import numkv
from numkv.compression.policies import Context, check_policy, check_selection
from numkv.compression.snapkv import SnapKV


def context_with(**options):
    return Context("a", 0, None, options)


@property_test
def test_snapkv_keeps_the_references_best_tokens(backend, draw):
    rng, kv_heads, group = draw(rngs), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    window, heads, dim = draw(st.integers(1, backend.size(40, 3))), kv_heads * group, draw(one_of(5, 32))
    budget = window + draw(st.integers(0, 12))
    length = budget + draw(st.integers(1, backend.size(300, 12)))
    settings = budget, window, draw(one_of(1, 3, 7, 1001)), draw(one_of("max", "avg"))
    query = normal(rng, (window + draw(st.integers(0, 2)), heads, dim), draw(one_of("float32", "float64")))
    key = normal(rng, (kv_heads, length, dim), draw(one_of(*backend.size(INPUT_FLOATS, ["float32", "float64"]))))
    key = key.transpose(1, 0, 2)
    options = {
        "scale": 0.5,
        "softcap": 1.5,
        "sliding_window": window + 5,
        "sinks": 3 * normal(rng, heads),
        "alibi_slopes": (rng.random(heads) / 10).tolist(),
    }
    context = context_with(**{name: value if draw(st.booleans()) else None for name, value in options.items()})

    kept = SnapKV(*settings).select(backend.put(query), backend.put(key), context)

    assert (kept.shape, kept.dtype) == ((kv_heads, budget), np.int64)
    assert (np.diff(kept) > 0).all()
    assert (kept[:, -window:] == np.arange(length - window, length)).all()
    expected = numkv.reference.SnapKV(*settings)
    scores = expected._scores(query, key, context)
    mine, theirs = (
        np.sort(np.take_along_axis(scores, indices[:, :-window], axis=1))
        for indices in (kept, expected.select(query, key, context))
    )
    np.testing.assert_allclose(mine, theirs, rtol=2e-4)  # float32 may order two nearly equal scores the other way


@pytest.mark.parametrize(("pooling", "first"), [("max", [0, 1]), ("avg", [3, 4])])
@pytest.mark.parametrize("length", [16, 700])
def test_ties_go_to_the_earlier_token_and_never_evict_the_window(backend, rng, pooling, first, length):
    length = backend.size(length, min(length, 70))
    query, key = normal(rng, (4, 2, 32)), np.broadcast_to(normal(rng, (1, 1, 32)), (length, 1, 32))
    expected = [[*first, *range(length - 4, length)]]
    assert SnapKV(6, 4, pooling=pooling).select(backend.put(query), backend.put(key)).tolist() == expected
    assert numkv.reference.SnapKV(6, 4, pooling=pooling).select(query, key).tolist() == expected


@pytest.mark.parametrize(("pooling", "best"), [("max", 0), ("avg", 2)])
def test_max_pooling_sees_each_query_head_and_not_their_sum(backend, pooling, best):
    weights = np.float32([[0.55, 0.01, 0.43, 0.01], [0.01, 0.5, 0.48, 0.01]])
    query, key = np.eye(2, dtype=np.float32)[None], np.log(weights).T[:, None]
    for policy, put in (SnapKV, backend.put), (numkv.reference.SnapKV, np.asarray):
        assert policy(2, 1, 1, pooling).select(put(query), put(key), context_with(scale=1.0)).tolist() == [[best, 3]]


def test_each_head_keeps_its_own_token_with_its_neighbours(backend):
    query, key = np.ones((2, 2, 16), np.float32), np.zeros((20, 2, 16), np.float32)
    key[4, 0] = key[11, 1] = 1
    sinks = backend.put(np.zeros(2, np.float32))
    kept = SnapKV(5, 2, 3).select(backend.put(query), backend.put(key), context_with(sinks=sinks))
    assert kept.tolist() == [[3, 4, 5, 18, 19], [10, 11, 12, 18, 19]]


@pytest.mark.parametrize("length", [0, 3, 8])
def test_a_prompt_within_the_budget_is_kept_whole(backend, length):
    tokens = backend.put(np.ones((length, 2, 4), np.float32))
    assert SnapKV(8, 4).select(tokens, tokens).tolist() == [list(range(length))] * 2


def test_a_policy_is_a_value():
    assert pickle.loads(pickle.dumps(SnapKV(np.int32(64)))) == SnapKV(64, 32, 7, "max")


@pytest.mark.parametrize(
    ("arg", "value", "error"),
    [
        ("budget", 31, numkv.BoundsError),
        ("budget", 0.25, numkv.DTypeError),
        ("window", 0, numkv.BoundsError),
        ("window", True, numkv.DTypeError),
        ("kernel_size", 4, numkv.InvalidArgumentError),
        ("kernel_size", -1, numkv.BoundsError),
        ("pooling", "maxpool", numkv.InvalidArgumentError),
    ],
)
def test_bad_settings_are_refused(arg, value, error):
    with pytest.raises(error, match=f"{arg} is .?{value}") as caught:
        SnapKV(**{arg: value})
    assert caught.value.arg == arg


@pytest.mark.parametrize(
    ("arg", "value", "error"),
    [
        ("query", np.ones((3, 4, 8)), numkv.ShapeError),
        ("query", np.ones((4, 3, 8)), numkv.ShapeError),
        ("query", np.ones((4, 4, 7)), numkv.ShapeError),
        ("query", np.ones((4, 4, 8), int), numkv.DTypeError),
        ("key", np.ones((1, 9, 2, 8)), numkv.ShapeError),
        ("key", np.ones((9, 0, 8)), numkv.ShapeError),
        ("key", np.ones((9, 2, 8), np.int8), numkv.DTypeError),
        ("key", [[[1.0]]], numkv.DTypeError),
        ("context", context_with(sinks=[0.0] * 3), numkv.ShapeError),
        ("context", {"scale": 1.0}, numkv.DTypeError),
    ],
)
def test_bad_arguments_are_refused(arg, value, error):
    with pytest.raises(error):
        SnapKV(6, 4).select(**{"query": np.ones((4, 4, 8)), "key": np.ones((9, 2, 8)), arg: value})


@pytest.mark.parametrize(
    "policy",
    [
        SnapKV,
        "snapkv",
        types.SimpleNamespace(window=1),
        *(types.SimpleNamespace(window=w, select=len) for w in (-1, 1.0)),
    ],
    ids=["class", "name", "no select", "negative window", "float window"],
)
def test_what_is_no_policy_is_refused(policy):
    with pytest.raises(numkv.InvalidArgumentError) as caught:
        check_policy(policy)
    assert caught.value.arg == "compression"


def test_a_selection_may_be_lists_or_any_integer_array(backend):
    for selection in [range(2), (1, 4)], backend.put(np.uint8([[0, 1], [1, 4]])):
        checked = check_selection(selection, 2, 5, 2)
        assert (checked.tolist(), checked.dtype) == ([[0, 1], [1, 4]], np.int64)
    assert check_selection([[], []], 2, 5).shape == (2, 0)


@pytest.mark.parametrize(
    ("selection", "error", "message"),
    [
        (None, numkv.DTypeError, "is None"),
        ([0, 1], numkv.ShapeError, r"shape \(2,\)"),
        ([[0, 1]], numkv.ShapeError, "2 KV heads"),
        ([[0, 1], [0]], numkv.ShapeError, "equally many"),
        ([[0], [0]], numkv.ShapeError, "must keep 2"),
        ([[0, 1], [0, 5]], numkv.BoundsError, r"\[1, 1\] is 5"),
        ([[-1, 1], [0, 2**70]], numkv.BoundsError, r"\[0, 0\] is -1"),
        ([[0, 1], [3, 3]], numkv.InvalidArgumentError, "ascend"),
        (np.uint8([[2, 1], [0, 1]]), numkv.InvalidArgumentError, "ascend"),
        (np.ones((2, 2)), numkv.DTypeError, "integers"),
    ],
)
def test_a_bad_selection_is_refused(selection, error, message):
    with pytest.raises(error, match=message) as caught:
        check_selection(selection, 2, 5, 2)
    assert caught.value.arg == "compression"
