"""Data that is hard for the int16 arithmetic of int8 and int4 decode, against float64 on the stored values."""

import numpy as np
import pytest

import numkv

BOUND = 8e-3
FORMATS = ["int8", "int4"]


def attend(query, key, value, dtype, block_size=16, cache_options=None, **options):
    """The result, and what it should be."""
    length, heads, dim = key.shape
    blocks = -(-length // block_size)
    sizes = {"value_dim": value.shape[-1], **(cache_options or {})}
    cache = numkv.PagedCache.allocate(blocks, block_size, heads, dim, dtype=dtype, **sizes)
    numkv.write_kv(key.astype("f4"), value.astype("f4"), cache, range(length))
    batch = numkv.Batch([range(blocks)], [length], [len(query)], block_size=block_size)
    stored = numkv.read_kv(cache, range(length))
    dense = [array.astype("f8").transpose(1, 0, 2)[None] for array in (query.astype("f4"), *stored)]
    with np.errstate(all="ignore"):
        expected = numkv.reference.attention(*dense, **options)[0].transpose(1, 0, 2)
    return numkv.paged_attention(query.astype("f4"), cache, batch, **options), expected


def worst_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("dim", [32, 48, 64, 96, 128, 160, 576])
@pytest.mark.parametrize(("block_size", "window", "group"), [(16, None, 4), (5, 290, 7), (1, 2, 1), (64, 257, 2)])
def test_every_width_with_odd_runs_and_starts(rng, dtype, dim, block_size, window, group):
    key, value = rng.standard_normal((2, 301, 2, dim))
    query = rng.standard_normal((2, 2 * group, dim))
    actual, expected = attend(query, key, value, dtype, block_size, sliding_window=window)
    assert worst_error(actual, expected) < 2e-4


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tile_of_equal_weights_on_the_largest_codes_does_not_overflow(dtype, sign):
    scales = {"k_scale": 1.0, "v_scale": 1.0}
    value = np.full((256, 1, 64), sign * 1000.0)
    actual, expected = attend(np.zeros((1, 1, 64)), value, value, dtype, cache_options=scales)
    assert worst_error(actual, expected) < 1e-5


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("gap", np.arange(8, 14, 0.25))
def test_many_weights_that_round_away_beside_one_that_dominates(rng, dtype, gap):
    value = np.tile(rng.standard_normal((1, 1, 64)), (256, 1, 1))
    mask = np.where(np.arange(256) == 0, 0, -gap).astype("f4")
    actual, expected = attend(np.zeros((1, 1, 64)), value, value, dtype, mask=mask)
    assert worst_error(actual, expected) < BOUND


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_sink_with_a_small_value_leaves_the_others_their_precision(rng, dtype):
    key, value = rng.standard_normal((2, 256, 1, 128))
    value[0] *= 1e-3
    mask = np.where(np.arange(256) == 0, 9, 0).astype("f4")
    actual, expected = attend(rng.standard_normal((1, 4, 128)), key, value, dtype, mask=mask)
    assert worst_error(actual, expected) < 1e-3


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_values_of_any_size(rng, dtype, size):
    key, value = rng.standard_normal((2, 300, 1, 64))
    actual, expected = attend(rng.standard_normal((1, 2, 64)) * size, key / size, value * size, dtype)
    assert worst_error(actual, expected) < 2e-4


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_huge_value_that_is_masked_does_not_coarsen_the_others(rng, dtype):
    key, value = rng.standard_normal((2, 100, 1, 64))
    value[7] *= 1e9
    actual, expected = attend(rng.standard_normal((1, 2, 64)), key, value, dtype, mask=np.arange(100) != 7)
    assert worst_error(actual, expected) < 2e-4


def test_a_huge_query_group_on_keys_that_are_zero_there(rng):
    key, value = rng.standard_normal((2, 100, 1, 128))
    query = rng.standard_normal((1, 2, 128))
    key[..., :32], query[..., :32] = 0, 1e6
    assert worst_error(*attend(query, key, value, "int4")) < 2e-4


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("spoilt", ["query", "key", "value"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_its_own_head_alone(rng, dtype, spoilt, junk):
    arrays = {name: rng.standard_normal((1 if name == "query" else 20, 2, 64)) for name in ("query", "key", "value")}
    arrays[spoilt][0, 0, 3] = junk
    actual, expected = attend(*arrays.values(), dtype)
    assert np.isnan(actual[0, 0, 3])
    assert worst_error(actual[:, 1], expected[:, 1]) < 2e-4
