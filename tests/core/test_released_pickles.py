"""What was pickled with commit 1b2f3a8, whose modules have since moved, still loads."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import numkv


@pytest.fixture
def saved():
    return pickle.loads((Path(__file__).parent / "data" / "1b2f3a8.pickle").read_bytes())


def test_errors(saved):
    public = {each for each in vars(numkv).values() if isinstance(each, type) and issubclass(each, Exception)}
    assert public < set(map(type, saved["errors"]))
    [bounds] = (error for error in saved["errors"] if isinstance(error, numkv.BoundsError))
    assert (bounds.arg, bounds.reason) == ("slots", "slots[0] is 9")


def test_paged_caches_read_and_write_as_they_did(saved):
    rows = saved["rows"]
    for cache, expected in saved["caches"]:
        numkv.write_kv(rows, None if cache.latent else -rows, cache, [1, 2])
        for slots in [3, 0], [1, 2]:
            np.testing.assert_equal(numkv.read_kv(cache, slots), expected)


def test_the_other_objects(saved):
    new = saved["rows"][None]
    keys, _ = saved["dynamic"].update(new, -new, 0)
    np.testing.assert_array_equal(keys, np.concatenate([new, new], axis=2))
    assert saved["batch"].slot_mapping.tolist() == [3, 0]
    assert [(type(each), each.budget) for each in saved["policies"]] == [
        (numkv.SnapKV, 64),
        (numkv.reference.SnapKV, 64),
    ]
    assert isinstance(saved["plan"].compression, numkv.SnapKV)
    assert saved["stats"] == numkv.KVCache(1, 1, 8, num_blocks=4).stats()
