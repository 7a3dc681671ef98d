"""Overruns planted in real kernels, which the bounds checker must catch. `campaign.py` runs these first."""

import bounds
import numpy as np
import pytest
from support.guarded import read_only

import numkv
from numkv.cpu.attention import plan
from numkv.cpu.attention.job import Regions
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer
from numkv.cpu.runtime.kernel import Kernel


def copy(source, target, slots):
    transfer(Move(source, target), NO_MOVE, None, np.array(slots), len(slots), 0)


def test_a_store_past_the_end_is_caught_and_does_not_land():
    source, buffer = np.ones((1, 1, 16), np.float32), np.zeros((3, 1, 1, 16), np.float32)
    copy(source, buffer[:2], [1])
    with pytest.raises(bounds.OutOfBounds, match=r"writes \d+ bytes at 128 of the 128"):
        copy(source, buffer[:2], [2])
    assert buffer[:, 0, 0, 0].tolist() == [0, 1, 0]


def test_a_store_in_a_gap_of_a_strided_array_is_caught():
    with pytest.raises(bounds.OutOfBounds, match="writes"):
        copy(np.ones((1, 3, 1), np.int8), np.zeros((2, 1, 4, 1), np.int8)[:, :, :2], [0])


def test_a_store_to_a_read_only_array_is_caught():
    with pytest.raises(bounds.OutOfBounds, match="writes"):
        copy(np.ones((1, 1, 4), np.int8), read_only(np.zeros((1, 1, 1, 4), np.int8)), [0])


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_a_vector_load_of_one_key_too_many_is_caught(dtype):
    cache = numkv.PagedCache.allocate(3, 16, 1, 64, dtype=dtype)
    cache._keys.rows = cache._keys.rows[:2]
    batch = numkv.Batch([[0, 1, 2]], [33], block_size=16)
    with pytest.raises(bounds.OutOfBounds, match=r"sweep_score_\w+ reads"):
        numkv.paged_attention(np.ones((1, 1, 64), np.float32), cache, batch)


def test_asking_for_one_float_of_scratch_too_few_is_caught(monkeypatch):
    launch, rows = Kernel.launch, np.ones((1, 1, 32), np.float32)
    monkeypatch.setattr(Kernel, "launch", lambda kernel, job, time, floats: launch(kernel, job, time, floats - 1))
    with pytest.raises(bounds.OutOfBounds, match="widen writes"):
        numkv.write_kv(rows, rows, numkv.PagedCache.allocate(1, 1, 1, 32), [0])


def test_a_region_of_attentions_scratch_that_is_too_small_is_caught(monkeypatch):
    sizes, scores = plan.scratch_sizes, Regions._fields.index("scores")
    monkeypatch.setattr(
        plan, "scratch_sizes", lambda *args: [n - 32 * (at == scores) for at, n in enumerate(sizes(*args))]
    )
    monkeypatch.setattr(plan, "_regions", plan._regions.__wrapped__)
    cache, batch = numkv.PagedCache.allocate(1, 256, 1, 64), numkv.Batch([[0]], [256], block_size=256)
    with pytest.raises(bounds.OutOfBounds, match="writes"):
        numkv.paged_attention(np.ones((1, 1, 64), np.float32), cache, batch)
