"""Blocks that are scaled by channel, below the manager: rounding them, and attending to tables that mix two formats."""

import numpy as np
import pytest

import numkv
from numkv import reference
from numkv.core.formats import CHANNEL_FORMATS
from numkv.core.operands import Indices
from numkv.ops.blocks import _stored_arrays
from numkv.paged.tiles import Tiling, view_tiles, write_tiles
from numkv.paged.views import with_tiles
from numkv.reference._tiles import round_keys, round_values

each_format = pytest.mark.parametrize("name", CHANNEL_FORMATS)
HEADS = 2


def blank_tiles(name, blocks, size, dim, value_dim=None, latent=False):
    """Its bytes start as NaN, as a block's may that held something else."""
    tiling = Tiling(CHANNEL_FORMATS[name], HEADS, size, dim, value_dim or dim, latent)
    return view_tiles(np.full((blocks, tiling.nbytes), 255, np.uint8), tiling)


def tokens(rng, count, dim):
    return rng.standard_normal((count, HEADS, dim), np.float32).astype(np.float16)


def slots_of(blocks, size):
    return (np.array(blocks, np.int64)[:, None] * size + np.arange(size)).ravel()


def rounded(name, key, value, size=32, again=False):
    blocks = np.arange(len(key) // size)[::-1].copy()
    tiles = blank_tiles(name, len(blocks), size, key.shape[2], value.shape[2])
    write_tiles(key, value, tiles, blocks, again=again)
    return numkv.read_kv(tiles, slots_of(blocks, size))


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


@each_format
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(("size", "dim", "value_dim"), [(32, 64, 64), (16, 80, 24), (40, 7, 128), (1, 32, 32)])
def test_blocks_are_rounded_as_the_reference_rounds_them(rng, name, again, size, dim, value_dim):
    key, value, bits = tokens(rng, 3 * size, dim), tokens(rng, 3 * size, value_dim), CHANNEL_FORMATS[name].bits
    key[..., 1] += 200
    key[..., 2] *= 50
    keys, values = rounded(name, key, value, size, again)
    by_block = key.reshape(3, size, HEADS, dim)
    expected = [np.stack([round_keys(block[:, head], bits, again) for head in range(HEADS)], 1) for block in by_block]
    for got, wanted, given in (keys, np.concatenate(expected), key), (values, round_values(value, bits), value):
        # float32 may break a tie the other way, which changes a few numbers and makes them no worse.
        assert np.isclose(got, wanted, rtol=1e-5, atol=1e-5).mean() > 0.95
        assert rms(got - given) <= 1.02 * rms(wanted - given) + 1e-6


@pytest.mark.parametrize(("name", "bound"), [("int8_channel", 0.006), ("int4_channel", 0.08)])
def test_a_large_or_biased_channel_spoils_no_other(rng, name, bound):
    key = tokens(rng, 128, 64)
    odd = key.copy()
    odd[..., 0] += 200
    odd[..., 1] *= 1000
    plain, outlying = rounded(name, key, key)[0], rounded(name, odd, key)[0]
    np.testing.assert_array_equal(outlying[..., 2:], plain[..., 2:])
    assert rms(plain - key) < bound
    assert rms((outlying - odd)[..., 0]) < 1.1 * bound


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("token", [0, 13, 31])
def test_a_token_that_is_not_finite_spoils_no_other(rng, name, bad, token):
    key, value = tokens(rng, 32, 40), tokens(rng, 32, 40)
    key[token, 1, 35] = value[token, 1, 2] = bad
    keys, values = rounded(name, key, value)
    spoilt = np.zeros((32, HEADS), bool)
    spoilt[token, 1] = True
    for got, given in (keys, key), (values, value):
        assert np.isnan(got[spoilt]).all()
        assert rms(got[~spoilt] - given[~spoilt]) < (0.1 if name == "int4_channel" else 0.007)


@each_format
@pytest.mark.parametrize("number", [0, 65504, -65504, 6e-8, np.nan])
def test_a_constant_tile_is_kept(name, number):
    key = np.full((32, HEADS, 32), number, np.float16)
    np.testing.assert_array_equal(rounded(name, key, np.zeros_like(key))[0], key)


@each_format
def test_rounding_again_does_not_pile_up(rng, name):
    key = tokens(rng, 256, 32).astype(np.float32) + 3
    keys, errors = rounded(name, key, key)[0], []
    for _ in range(100):
        key, keys = np.roll(key, 1, axis=0), rounded(name, np.roll(keys, 1, axis=0), key, again=True)[0]
        errors.append(rms(keys - key))
    assert errors[-1] < 1.5 * errors[0]


@each_format
def test_a_copied_block_reads_as_its_source(rng, name):
    tiles, key = blank_tiles(name, 3, 64, 48), tokens(rng, 64, 48)
    write_tiles(key, key, tiles, np.array([1]))
    stored, first, second = _stored_arrays(tiles), Indices(np.array([0])), Indices(np.array([1]))
    outside = [np.empty((1, *each.shape[1:]), each.dtype) for each in stored]
    tiles._backend.copy_blocks(stored, outside, second, first)
    tiles._backend.copy_blocks(outside, stored, first, first)
    np.testing.assert_array_equal(numkv.read_kv(tiles, range(64)), numkv.read_kv(tiles, range(64, 128)))


def mixed_step(rng, name, sequences, size=32, dim=64, value_dim=None, latent=False, alter=lambda key: None):
    """For (tokens, queries, first rounded block, blocks rounded): a cache and a batch, then the same in float32."""
    widths = [-(-length // size) for length, *_ in sequences]
    shape, sizes = (sum(widths), size, HEADS, dim), {"value_dim": value_dim, "latent": latent}
    exact, plain = (numkv.PagedCache.allocate(*shape, dtype=dtype, **sizes) for dtype in ("float16", "float32"))
    exact.key_cache[:] = exact.value_cache[:] = np.nan
    tiles, tables = blank_tiles(name, sum(widths), size, dim, **sizes), rng.permutation(sum(widths))
    for (_, _, first, count), table in zip(sequences, np.split(tables, np.cumsum(widths)[:-1]), strict=True):
        for number, block in enumerate(table):
            key, value = tokens(rng, size, dim), None if latent else tokens(rng, size, value_dim or dim)
            alter(key)
            holder, slots = tiles if first <= number < first + count else exact, slots_of([block], size)
            if holder is tiles:
                write_tiles(key, value, tiles, np.array([block]))
            else:
                numkv.write_kv(key, value, exact, slots)
            key, value = numkv.read_kv(holder, slots)
            numkv.write_kv(key, None if latent else value, plain, slots)
    lengths, queries, firsts, counts = (list(column) for column in zip(*sequences, strict=True))
    ranges = np.array([firsts, np.add(firsts, counts)]).T * size
    batch = numkv.Batch._trusted(tables, widths, lengths, queries, size, np.ascontiguousarray(ranges))
    return with_tiles(exact, tiles), batch, plain, numkv.Batch._trusted(tables, widths, lengths, queries, size)


def assert_attends_as_stored(query, cache, batch, plain, plain_batch, **options):
    expected, lse = reference.paged_attention(query, plain, plain_batch, return_lse=True, **options)
    got, got_lse = numkv.paged_attention(query, cache, batch, return_lse=True, **options)
    assert (np.linalg.norm(got - expected, axis=-1) <= 8e-3 * np.linalg.norm(expected, axis=-1)).all()
    np.testing.assert_allclose(got_lse, lse, atol=8e-3, rtol=1e-5)
    for _ in range(2):  # the second is a replay
        np.testing.assert_array_equal(numkv.paged_attention(query, cache, batch, **options), got)
    masses = numkv.attention_mass(query, cache, batch, **options)
    np.testing.assert_allclose(masses, reference.attention_mass(query, plain, plain_batch, **options), 8e-3, 1e-6)


@each_format
@pytest.mark.parametrize(
    ("group", "sizes"),
    [
        (4, {}),
        (3, {"dim": 128, "size": 64}),
        (1, {"dim": 80, "value_dim": 40}),
        (2, {"dim": 24, "size": 7}),
        (9, {"dim": 72, "value_dim": 40, "latent": True}),
    ],
)
@pytest.mark.parametrize("options", [{}, {"sliding_window": 77, "softcap": 5.0}, {"alibi_slopes": 0.01, "sinks": 1.0}])
def test_attention_reads_each_block_in_its_own_format(rng, name, group, sizes, options):
    size = sizes.get("size", 32)
    sequences = [
        (1100, 1, 1, 1050 // size - 1),
        (200, 2, 0, 2),
        (40, 1, 0, 0),
        (300, 45, 1, 2),
        (2 * size - 3, 1, 1, 1),
    ]
    step = mixed_step(rng, name, sequences, **sizes)
    query = rng.standard_normal((50, HEADS * group, sizes.get("dim", 64)), np.float32)
    by_head = {name: np.full(HEADS * group, options[name]) for name in ("alibi_slopes", "sinks") if name in options}
    assert_attends_as_stored(query, *step, **options | by_head)


@each_format
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("gain", "bias", "weight"), [(1, 300, 1), (100, 0, 1), (3000, 0, 1), (100, 0, 0.01)])
def test_a_dominant_key_channel_keeps_the_accuracy(rng, name, queries, gain, bias, weight):
    def alter(key):
        key[..., 5] = key[..., 5] * gain + bias

    step = mixed_step(rng, name, [(400, queries, 1, 10)], alter=alter)
    query = rng.standard_normal((queries, 4 * HEADS, 64), np.float32)
    query[..., 5] *= weight
    query[:, ::4, 5] = 1e-4  # a row that must see the other channels, beside rows that the one decides
    assert_attends_as_stored(query, *step)


@each_format
@pytest.mark.parametrize("queries", [1, 20])
def test_a_key_that_is_not_finite_spoils_only_the_rows_that_see_it(rng, name, queries):
    def alter(key):
        key[7, 1, 3] = np.inf

    cache, batch, plain, plain_batch = mixed_step(rng, name, [(128, queries, 0, 4)], alter=alter)
    query = rng.standard_normal((queries, 4 * HEADS, 64), np.float32)
    got = numkv.paged_attention(query, cache, batch)
    assert np.isnan(got[:, 4:]).all()
    assert np.isfinite(got[:, :4]).all()
    assert_attends_as_stored(query, cache, batch, plain, plain_batch, sliding_window=4)


@each_format
def test_a_paged_cache_says_where_to_go(name):
    with pytest.raises(numkv.DTypeError, match="KVCache"):
        numkv.PagedCache.allocate(1, 32, 1, 64, dtype=name)
