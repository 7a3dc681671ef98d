"""Data that is hard for the narrow arithmetic of decode and prefill, against float64 on the stored values."""

import numpy as np
import pytest

import numkv

BOUND, CLOSE = 8e-3, 5e-4
FORMATS = ["int8", "int4"]


@pytest.fixture(params=[1, 35], ids=["decode", "prefill"])
def attend(request):
    """Enough copies of each query head make the rows of a prefill."""
    return lambda query, *rest, **options: attend_once(query.repeat(request.param, axis=1), *rest, **options)


def attend_once(query, key, value, dtype, block_size=16, cache_options=None, **options):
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
def test_every_width_with_odd_runs_and_starts(attend, rng, dtype, dim, block_size, window, group):
    key, value = rng.standard_normal((2, 301, 2, dim))
    query = rng.standard_normal((2, 2 * group, dim))
    actual, expected = attend(query, key, value, dtype, block_size, sliding_window=window)
    assert worst_error(actual, expected) < CLOSE


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tile_of_equal_weights_on_the_largest_codes_does_not_overflow(attend, dtype, sign):
    scales = {"k_scale": 1.0, "v_scale": 1.0}
    value = np.full((256, 1, 64), sign * 1000.0)
    actual, expected = attend(np.zeros((1, 1, 64)), value, value, dtype, cache_options=scales)
    assert worst_error(actual, expected) < CLOSE


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("gap", np.arange(8, 14, 0.25))
def test_many_weights_that_round_away_beside_one_that_dominates(attend, rng, dtype, gap):
    value = np.tile(rng.standard_normal((1, 1, 64)), (256, 1, 1))
    mask = np.where(np.arange(256) == 0, 0, -gap).astype("f4")
    actual, expected = attend(np.zeros((1, 1, 64)), value, value, dtype, mask=mask)
    assert worst_error(actual, expected) < BOUND


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("scales", [{}, {"v_scale": 0.5}], ids=["dynamic", "static"])
def test_a_sink_with_a_small_value_leaves_the_others_their_precision(attend, rng, dtype, scales):
    key, value = rng.standard_normal((2, 256, 1, 128))
    value[0] *= 1e-3
    mask = np.where(np.arange(256) == 0, 9, 0).astype("f4")
    actual, expected = attend(rng.standard_normal((1, 4, 128)), key, value, dtype, cache_options=scales, mask=mask)
    assert worst_error(actual, expected) < 1e-3


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_values_of_any_size(attend, rng, dtype, size):
    key, value = rng.standard_normal((2, 300, 1, 64))
    actual, expected = attend(rng.standard_normal((1, 2, 64)) * size, key / size, value * size, dtype)
    assert worst_error(actual, expected) < CLOSE


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_huge_value_that_is_masked_does_not_coarsen_the_others(attend, rng, dtype):
    key, value = rng.standard_normal((2, 100, 1, 64))
    value[7] *= 1e9
    actual, expected = attend(rng.standard_normal((1, 2, 64)), key, value, dtype, mask=np.arange(100) != 7)
    assert worst_error(actual, expected) < CLOSE


def test_a_huge_query_group_on_keys_that_are_zero_there(attend, rng):
    key, value = rng.standard_normal((2, 100, 1, 128))
    query = rng.standard_normal((1, 2, 128))
    key[..., :32], query[..., :32] = 0, 1e6
    assert worst_error(*attend(query, key, value, "int4")) < CLOSE


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("spoilt", ["query", "key", "value"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_its_own_head_alone(attend, rng, dtype, spoilt, junk):
    arrays = {name: rng.standard_normal((1 if name == "query" else 20, 2, 64)) for name in ("query", "key", "value")}
    arrays[spoilt][0, 0, 3] = junk
    actual, expected = attend(*arrays.values(), dtype)
    assert np.isnan(actual[0, 0, 3])
    assert worst_error(actual[:, -1], expected[:, -1]) < CLOSE


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("dim", [1, 7, 33, 64, 256])
def test_a_query_along_its_key_does_not_overflow(attend, rng, dtype, dim):
    for key in np.ones((40, 1, dim)), np.eye(dim)[rng.integers(dim, size=(40, 1))]:
        key *= rng.choice([-1, 1], (40, 1, 1))
        value = rng.standard_normal((40, 1, 64))
        assert worst_error(*attend(key[:1], key, value, dtype)) < CLOSE


@pytest.mark.parametrize("size", [1e1, 1e2, 1e3, 1e6])
def test_a_huge_query_channel_on_keys_that_are_zero_there(attend, rng, size):
    key, value = rng.standard_normal((2, 200, 1, 64))
    query = rng.standard_normal((1, 2, 64))
    key[..., 5], query[..., 5] = 0, size
    assert worst_error(*attend(query, key, value, "int8")) < BOUND / 2


@pytest.mark.parametrize("window", [None, 1, 2, 77])
def test_a_long_prompt_with_panels_that_start_on_odd_and_even_keys(rng, window):
    key, value = rng.standard_normal((2, 300, 1, 40))
    actual, expected = attend_once(rng.standard_normal((299, 1, 40)), key, value, "int8", sliding_window=window)
    assert worst_error(actual, expected) < CLOSE


@pytest.mark.parametrize("window", [None, 45])
@pytest.mark.parametrize(("dtype", "query_dtype"), [("int8", "f4"), ("bfloat16", "bfloat16")])
def test_a_prompt_has_the_same_bits_however_its_neighbours_cut_it_into_pieces(rng, window, dtype, query_dtype):
    cache = numkv.PagedCache.allocate(120, 16, 1, 64, dtype=dtype)
    key, value, query = rng.standard_normal((3, 1920, 1, 64), "f4")
    query = query.astype(query_dtype)
    key[::50] *= 300  # some tiles of some panels take float32
    numkv.write_kv(key, value, cache, range(1920))
    alone = numkv.Batch([range(120)], [400], [399], block_size=16)
    among = numkv.Batch([range(120)] * 2, [400, 1920], [399, 1521], block_size=16)
    expected = numkv.paged_attention(query[:399], cache, alone, sliding_window=window)
    assert np.array_equal(numkv.paged_attention(query, cache, among, sliding_window=window)[:399], expected)


def bfloat16_prefill(rng, value):
    query, key = rng.standard_normal((2, 1, 1, *value.shape), "f4")
    arrays = query.astype("bfloat16"), key, value[None, None].astype("f4")
    with np.errstate(all="ignore"):
        return numkv.attention(*arrays).astype("f8")[0, 0], numkv.reference.attention(*arrays)[0, 0]


@pytest.mark.parametrize("outlier", [10, 30, 300, 3000, np.inf])
def test_an_outlier_channel_of_unquantised_values_leaves_the_others_their_precision(rng, outlier):
    value = rng.standard_normal((256, 128))
    value[:, 0] = outlier
    actual, expected = bfloat16_prefill(rng, value)
    assert worst_error(actual[:, 1:], expected[:, 1:]) < BOUND / 2


@pytest.mark.parametrize("size", [1e-28, 1e-30, 1e-33, 1e-36])
def test_tiny_unquantised_values(rng, size):
    assert worst_error(*bfloat16_prefill(rng, rng.standard_normal((256, 128)) * size)) < BOUND / 2


def all_in_bfloat16(query, key, value, **options):
    arrays = [array[None, None].astype("bfloat16") for array in (query, key, value)]
    with np.errstate(all="ignore"):
        return numkv.attention(*arrays, **options).astype("f8")[0, 0], numkv.reference.attention(*arrays, **options)[
            0, 0
        ]


@pytest.mark.parametrize(("dim", "window"), [(1, None), (33, 2), (48, 77), (128, None)])
@pytest.mark.parametrize(("size", "scale"), [(1, None), (1e-36, -0.3), (1e30, 0.0), (1, 1e-42)])
def test_a_prompt_that_is_all_bfloat16(rng, dim, window, size, scale):
    query, key = rng.standard_normal((2, 301, dim))
    value = rng.standard_normal((301, 40)) * size
    assert worst_error(*all_in_bfloat16(query[2:], key, value, sliding_window=window, scale=scale)) < BOUND


@pytest.mark.parametrize("outlier", [10, 30, 100, 3000])
def test_a_prompt_in_bfloat16_with_a_dominant_channel_of_values(rng, outlier):
    query, key, value = rng.standard_normal((3, 512, 128))
    value[:, 5] *= outlier
    assert worst_error(*all_in_bfloat16(query, key, value)) < BOUND


@pytest.mark.parametrize("spoilt", [100, 101])
def test_a_bfloat16_value_that_is_not_finite_spoils_no_panel_that_does_not_see_it(rng, spoilt):
    query, key, value = rng.standard_normal((3, 300, 64))
    expected = all_in_bfloat16(query, key, value, sliding_window=44)[1]
    value[spoilt, 3] = np.inf
    actual = all_in_bfloat16(query, key, value, sliding_window=44)[0]
    assert not np.isfinite(actual[spoilt : spoilt + 44, 3]).any()
    assert worst_error(actual[192:], expected[192:]) < BOUND
    assert worst_error(actual[:96], expected[:96]) < BOUND
