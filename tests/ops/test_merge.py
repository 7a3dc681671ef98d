import math

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.guarded import INPUT_VIEWS, Memory, on_both, on_device
from support.values import (
    ACCURACY,
    FLOATS,
    assert_lse_close,
    assert_rows_close,
    normal,
    one_of,
    property_test,
    rngs,
)

import numkv
from numkv import reference


def merge(memory, outputs, lses):
    placed = ([memory.place(np.asarray(part, np.float32)) for part in parts] for parts in (outputs, lses))
    return map(memory.backend.get, on_device("merge_attention", *placed))


@pytest.mark.parametrize("dtype", FLOATS)
@property_test
def test_merge_matches_the_reference(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    rows = tuple(draw(st.lists(st.integers(0, backend.size(6, 3)), min_size=1, max_size=3)))
    value_dim = draw(one_of(32, 64) | st.integers(1, 70))
    outputs, lses = [], []
    for _ in range(draw(st.integers(1, 5))):
        lse = np.where(rng.random(rows) < 0.3, -np.inf, 3 * normal(rng, rows))
        outputs.append(memory.place(normal(rng, (*rows, value_dim), dtype), draw(st.sampled_from(INPUT_VIEWS))))
        lses.append(memory.place(lse, draw(st.sampled_from(INPUT_VIEWS))))
    sequence = draw(one_of(list, tuple))

    results, (expected, expected_lse) = on_both("merge_attention", sequence(outputs), sequence(lses))

    result, lse = map(backend.get, results)
    assert result.dtype == dtype
    largest = np.max([np.linalg.norm(output.host.astype(np.float64), axis=-1) for output in outputs], axis=0)
    assert_rows_close(result, expected, ACCURACY[dtype], largest if value_dim < 32 else None)
    assert_lse_close(lse, expected_lse, ACCURACY["float32"])
    memory.assert_equals_twins()


def test_merged_parts_equal_attention_over_all_keys(backend, memory, rng):
    query = memory.place(normal(rng, (2, 4, 3, 32)))
    key, value = (memory.place(normal(rng, (2, 2, 25, 32))) for _ in range(2))
    parts = [
        on_device("attention", query, key[:, :, keys], value[:, :, keys], causal=False, return_lse=True)
        for keys in (slice(0, 7), slice(7, 7), slice(7, 25))
    ]
    result, lse = map(backend.get, on_device("merge_attention", *zip(*parts, strict=True)))
    expected, expected_lse = reference.attention(query.host, key.host, value.host, causal=False, return_lse=True)
    assert_rows_close(result, expected, ACCURACY["float32"])
    assert_lse_close(lse, expected_lse, ACCURACY["float32"])


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_empty_parts_count_for_nothing_whatever_they_hold(memory, junk):
    result, lse = merge(memory, [[[junk], [junk]], [[2], [junk]]], [[-np.inf, -np.inf], [1.5, -np.inf]])
    assert_allclose(result, [[2], [0]], rtol=2e-5)
    assert_allclose(lse, [1.5, -np.inf], rtol=2e-5)


@pytest.mark.parametrize("offset", [0, -1000, 1000])
def test_lses_are_natural_logs_of_any_size(memory, offset):
    result, lse = merge(memory, [[[0]], [[1]]], [[offset], [offset + 1]])
    assert_allclose(result, [[math.e / (1 + math.e)]], rtol=2e-5)
    assert_allclose(lse, [offset + math.log(1 + math.e)], rtol=0, atol=2e-4)


def test_a_stack_of_single_rows(backend):
    out, lse = numkv.merge_attention(backend.put(np.eye(2, dtype=np.float32)), backend.put(np.zeros(2, np.float32)))
    np.testing.assert_allclose([*backend.get(out), backend.get(lse)], [0.5, 0.5, np.log(2)], rtol=1e-6)
