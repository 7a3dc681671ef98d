"""Eviction's arguments and its choice among scores, and the scorers that need no queries."""

import pickle
import types

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import numkv
from numkv import BoundsError, DTypeError, Eviction, KeyDiff, Recent


@hypothesis.settings(max_examples=60, deadline=None, database=None, derandomize=True)
@hypothesis.given(
    scores=st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=4),
    budget=st.integers(2, 6),
    guaranteed=st.sampled_from([0, 0.5, 1]),
    last=st.integers(0, 2),
)
def test_among_equal_scores_the_earlier_token_wins_and_then_the_lower_head(scores, budget, guaranteed, last):
    def ranked(places):
        return sorted(places, key=lambda place: (-scores[place[0]][place[1]], place[1], place[0]))

    every, kept = [[(head, at) for at in range(len(own))] for head, own in enumerate(scores)], set()
    for own in every:
        kept |= {*own[len(own) - last :], *ranked(own[: len(own) - last])[: max(int(guaranteed * budget) - last, 0)]}
    kept |= set(ranked({place for own in every for place in own} - kept)[: budget * len(scores) - len(kept)])
    policy, positions = Eviction(KeyDiff(), budget, guaranteed=guaranteed), [np.arange(len(own)) for own in scores]
    found = policy._kept([np.array(own, float) for own in scores], positions, budget, last)
    assert {(head, at) for head, own in enumerate(found) for at in own.tolist()} == kept


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_keydiff_is_minus_the_cosine_with_the_mean_direction(backend, rng, dtype):
    key = (rng.standard_normal((20, 2, 8)) + 1).astype(dtype)
    unit = key.astype(np.float64) / np.linalg.norm(key.astype(np.float64), axis=2, keepdims=True)
    expected = -np.vecdot(unit, unit.mean(axis=0)) / np.linalg.norm(unit.mean(axis=0), axis=1)
    np.testing.assert_allclose(KeyDiff().score(None, backend.put(key)), expected.T, atol=1e-6)


def test_keydiff_is_not_misled_by_a_key_that_is_zero_or_not_finite(rng):
    key = rng.standard_normal((20, 1, 8), np.float32)
    odd = np.concatenate([key, np.multiply.outer(np.float32([0, np.nan, np.inf]), np.ones((1, 8), np.float32))])
    np.testing.assert_allclose(
        KeyDiff().score(None, odd)[0], [*KeyDiff().score(None, key)[0], 0, -np.inf, -np.inf], atol=1e-6
    )
    assert np.isnan(odd[21]).all()


def test_recent_prefers_the_sinks_and_then_the_latest():
    scores = Recent(2).score(None, np.ones((6, 2, 4), np.float32))
    assert np.argsort(-scores, axis=1, kind="stable").tolist() == [[0, 1, 5, 4, 3, 2]] * 2
    assert (Recent().window, KeyDiff().window, Recent().sinks) == (0, 0, 4)


@pytest.mark.parametrize(
    ("make", "error", "arg"),
    [
        (lambda: Eviction(KeyDiff, 8), DTypeError, "scorer"),
        (lambda: Eviction(types.SimpleNamespace(window=0), 8), DTypeError, "scorer"),
        (lambda: Eviction(types.SimpleNamespace(score=len), 8), DTypeError, "scorer"),
        (lambda: Eviction(KeyDiff(), 8).choose(np.ones((1, 2, 3))), numkv.ShapeError, "scores"),
        (lambda: Eviction(type("Odd", (), {"window": -1, "score": len})(), 8), BoundsError, "scorer"),
        (lambda: Eviction(numkv.SnapKV(), 31), BoundsError, "budget"),
        (lambda: Eviction(numkv.SnapKV(), [32, 31]), BoundsError, "budget"),
        (lambda: Eviction(KeyDiff(), 0), BoundsError, "budget"),
        (lambda: Eviction(KeyDiff(), []), BoundsError, "budget"),
        (lambda: Eviction(KeyDiff(), 0.5), DTypeError, "budget"),
        (lambda: Eviction(KeyDiff(), 8, guaranteed=1.1), BoundsError, "guaranteed"),
        (lambda: Eviction(KeyDiff(), 8, guaranteed=-0.1), BoundsError, "guaranteed"),
        (lambda: Eviction(KeyDiff(), 8, guaranteed="all"), DTypeError, "guaranteed"),
        (lambda: Eviction(KeyDiff(), 8, slack=-1), BoundsError, "slack"),
        (lambda: Recent(-1), BoundsError, "sinks"),
        (lambda: Recent().score(None, np.ones((4, 8))), numkv.ShapeError, "key"),
        (lambda: KeyDiff().score(None, np.ones((4, 1, 8), int)), DTypeError, "key"),
    ],
)
def test_bad_arguments_are_refused(make, error, arg):
    with pytest.raises(error) as caught:
        make()
    assert caught.value.arg == arg


def test_a_policy_is_a_value():
    policy = Eviction(Recent(), np.array([8, 4]), slack=np.int8(2))
    assert pickle.loads(pickle.dumps(policy)) == policy == Eviction(Recent(4), [8, 4], slack=2)
