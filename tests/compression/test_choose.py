"""`Eviction.choose` tells what a cache keeps."""

import types

import numpy as np
import pytest

import numkv
from numkv import Eviction


@pytest.mark.parametrize("guaranteed", [0, 0.5, 1])
def test_it_agrees_with_a_cache(guaranteed):
    scores = np.random.default_rng(0).integers(0, 6, (2, 3, 40)) + np.array([[0.0], [1], [2]])
    scores[:, 2, :9] = np.nan
    scorer = types.SimpleNamespace(window=2, score=lambda query, key, context: scores[context.layer])
    policy, tokens = Eviction(scorer, [10, 50], guaranteed=guaranteed), np.ones((40, 3, 8), np.float32)
    kv = numkv.KVCache(2, 3, 8, num_blocks=16, compression=policy)
    kv.add("a", range(40))
    with kv.step({"a": range(40)}) as step:
        for layer in range(2):
            step.attend(layer, tokens, tokens, tokens)
    for layer, total in enumerate([30, 120]):
        chosen = [own.tolist() for own in policy.choose(scores[layer], layer)]
        assert chosen == [own.tolist() for own in kv.positions("a", layer)]
        assert sum(map(len, chosen)) == total


@pytest.mark.parametrize(
    ("error", "message", "scores", "layer"),
    [
        (numkv.ShapeError, r"must be \[KV heads, tokens\]", [1.0, 2.0], 0),
        (numkv.DTypeError, "real numbers", [[1.0], [1.0, 2.0]], 0),
        (numkv.BoundsError, "budgets for 2 layers", [[1.0]], 2),
        (numkv.BoundsError, "layer is -1", [[1.0]], -1),
    ],
)
def test_bad_arguments_are_refused(error, message, scores, layer):
    with pytest.raises(error, match=message):
        Eviction(numkv.KeyDiff(), [4, 4]).choose(scores, layer)
