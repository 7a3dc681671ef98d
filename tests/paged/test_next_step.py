"""A call on a new `Batch` takes over the last step's replay, if the batch passes its own checks."""

import gc
import weakref

import numpy as np
import pytest
from support.replayed_calls import forget

import numkv
from numkv import BoundsError, OverlapError, ShapeError
from numkv.ops import attention, write


@pytest.fixture
def checked(monkeypatch):
    """The calls that were checked in full."""
    calls = []
    for module, name in (write, "_write"), (attention, "_as_paged_query"):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=function, n=name: (calls.append(n), f(*args))[1])
    forget()
    return calls


def layer(cache, batch, tokens, **options):
    numkv.write_kv(tokens[:, :2], tokens[:, 2:4], cache, batch)
    return numkv.paged_attention(tokens, cache, batch, **options)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 700}])
def test_decode_is_checked_once_and_gives_the_bits_of_a_checked_call(rng, checked, options):
    caches = [numkv.PagedCache.allocate(200, 16, 2, 32) for _ in range(2)]
    stored, tables = rng.standard_normal((3200, 2, 32)), rng.permutation(200)
    for cache in caches:
        numkv.write_kv(stored, -stored, cache, np.arange(3200))
    steps = [([tables[:190], tables[190:]], [length, 1 + length % 40]) for length in range(1000, 1600, 7)]
    tokens = rng.standard_normal((len(steps), 2, 8, 32), np.float32)
    outputs = [
        layer(caches[0], numkv.Batch(*step, block_size=16), each, **options)
        for step, each in zip(steps, tokens, strict=True)
    ]
    assert checked.count("_write") <= 3
    assert checked.count("_as_paged_query") < len(steps) / 8
    for step, each, output in zip(steps, tokens, outputs, strict=True):
        forget()
        assert layer(caches[1], numkv.Batch(*step, block_size=16), each, **options).tobytes() == output.tobytes()
    assert caches[0].key_cache.tobytes() == caches[1].key_cache.tobytes()


@pytest.mark.parametrize(
    ("batch", "write_error", "attention_error"),
    [
        (numkv.Batch([[4, 0], [1]], [5, 2], block_size=4), BoundsError, BoundsError),
        (numkv.Batch([[3, 0], [1]], [5, 2], block_size=8), ShapeError, ShapeError),
        (numkv.Batch([[3, 0], [1]], [5, 2], [1, 2], block_size=4), ShapeError, ShapeError),
        (numkv.Batch([[3, 0]], [5], block_size=4), ShapeError, ShapeError),
        (numkv.Batch([[3, 0], [0]], [5, 1], block_size=4), OverlapError, None),
        (numkv.Batch([[3, 0], []], [5, 0], block_size=4), BoundsError, None),
    ],
)
def test_a_batch_that_would_be_refused_at_first_is_refused_later(checked, batch, write_error, attention_error):
    cache, tokens = numkv.PagedCache.allocate(4, 4, 2, 32), np.ones((2, 8, 32), np.float32)
    for length in 5, 6:
        layer(cache, numkv.Batch([[3, 0], [1]], [length, 2], block_size=4), tokens)
    assert len(checked) == 2
    before = cache.key_cache.copy()
    with pytest.raises(write_error):
        numkv.write_kv(2 * tokens[:, :2], tokens[:, 2:4], cache, batch)
    np.testing.assert_array_equal(cache.key_cache, before)
    if attention_error:
        with pytest.raises(attention_error):
            numkv.paged_attention(tokens, cache, batch)
    else:
        expected = numkv.reference.paged_attention(tokens, cache, batch)
        np.testing.assert_allclose(numkv.paged_attention(tokens, cache, batch), expected, atol=1e-5)


def test_nothing_of_an_earlier_step_is_kept_alive():
    cache, tokens = numkv.PagedCache.allocate(4, 4, 2, 32), np.ones((1, 8, 32), np.float32)
    batch = numkv.Batch([[3, 0]], [5], block_size=4)
    forget()
    output = layer(cache, batch, tokens)
    references = [weakref.ref(each) for each in (tokens, output, batch._sequences.block_tables, cache.key_cache.base)]
    del cache, tokens, batch, output
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
