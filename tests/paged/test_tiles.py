"""Blocks that are scaled by channel, below the manager: rounding them, and attending to tables that mix two formats."""

import numpy as np
import pytest
from support.tiles import HEADS, assert_attends, assert_attends_as_stored, blank_tiles, read, slots_of, store, tokens

import numkv
from numkv import reference
from numkv.core.formats import CHANNEL_FORMATS
from numkv.core.operands import Indices
from numkv.paged.tiles import write_tiles
from numkv.paged.views import stored_arrays, with_tiles
from numkv.reference._tiles import round_keys, round_values

each_format = pytest.mark.parametrize("name", CHANNEL_FORMATS)


def rounded(backend, name, key, value, size=32, again=False):
    blocks = np.arange(len(key) // size)[::-1].copy()
    tiles = blank_tiles(backend, name, len(blocks), size, key.shape[2], value.shape[2], heads=key.shape[1])
    write_tiles(backend.put(key), backend.put(value), tiles, blocks, again=again)
    return read(backend, tiles, slots_of(blocks, size))


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


@each_format
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(("size", "dim", "value_dim"), [(32, 64, 64), (16, 80, 24), (40, 7, 128), (1, 32, 32)])
def test_blocks_are_rounded_as_the_reference_rounds_them(backend, rng, name, again, size, dim, value_dim):
    key, value, bits = tokens(rng, 3 * size, dim), tokens(rng, 3 * size, value_dim), CHANNEL_FORMATS[name].bits
    key[..., 1] += 200
    key[..., 2] *= 50
    keys, values = rounded(backend, name, key, value, size, again)
    by_block = key.reshape(3, size, HEADS, dim)
    expected = [np.stack([round_keys(block[:, head], bits, again) for head in range(HEADS)], 1) for block in by_block]
    for got, wanted, given in (keys, np.concatenate(expected), key), (values, round_values(value, bits), value):
        # float32 may break a tie the other way, which changes a few numbers and makes them no worse.
        assert np.isclose(got, wanted, rtol=1e-5, atol=1e-5).mean() > 0.95
        assert rms(got - given) <= 1.02 * rms(wanted - given) + 1e-6


@pytest.mark.parametrize(("name", "bound"), [("int8_channel", 0.006), ("int4_channel", 0.08)])
def test_a_large_or_biased_channel_spoils_no_other(backend, rng, name, bound):
    key = tokens(rng, 128, 64)
    odd = key.copy()
    odd[..., 0] += 200
    odd[..., 1] *= 1000
    plain, outlying = rounded(backend, name, key, key)[0], rounded(backend, name, odd, key)[0]
    np.testing.assert_array_equal(outlying[..., 2:], plain[..., 2:])
    assert rms(plain - key) < bound
    assert rms((outlying - odd)[..., 0]) < 1.1 * bound


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("token", [0, 13, 31])
def test_a_token_that_is_not_finite_spoils_no_other(backend, rng, name, bad, token):
    key, value = tokens(rng, 32, 40), tokens(rng, 32, 40)
    key[token, 1, 35] = value[token, 1, 2] = bad
    keys, values = rounded(backend, name, key, value)
    spoilt = np.zeros((32, HEADS), bool)
    spoilt[token, 1] = True
    for got, given in (keys, key), (values, value):
        assert np.isnan(got[spoilt]).all()
        assert rms(got[~spoilt] - given[~spoilt]) < (0.1 if name == "int4_channel" else 0.007)


@each_format
@pytest.mark.parametrize("number", [0, 65504, -65504, 6e-8, np.nan])
def test_a_constant_tile_is_kept(backend, name, number):
    key = np.full((32, HEADS, 32), number, np.float16)
    np.testing.assert_array_equal(rounded(backend, name, key, np.zeros_like(key))[0], key)


@each_format
def test_rounding_again_does_not_pile_up(backend, rng, name):
    key = tokens(rng, backend.size(256, 64), 32).astype(np.float32) + 3
    keys, errors = rounded(backend, name, key, key)[0], []
    for _ in range(backend.size(100, 6)):
        key, keys = np.roll(key, 1, axis=0), rounded(backend, name, np.roll(keys, 1, axis=0), key, again=True)[0]
        errors.append(rms(keys - key))
    assert errors[-1] < 1.5 * errors[0]


@each_format
def test_a_copied_block_reads_as_its_source(backend, rng, name):
    tiles, key = blank_tiles(backend, name, 3, 64, 48), tokens(rng, 64, 48)
    write_tiles(backend.put(key), backend.put(key), tiles, np.array([1]))
    stored, first, second = stored_arrays(tiles), Indices(np.array([0])), Indices(np.array([1]))
    outside = [tiles._backend.empty((1, *each.shape[1:]), each.dtype) for each in stored]
    tiles._backend.copy_blocks(stored, outside, second, first)
    tiles._backend.copy_blocks(outside, stored, first, first)
    np.testing.assert_array_equal(read(backend, tiles, range(64)), read(backend, tiles, range(64, 128)))


@each_format
def test_strided_tokens_of_many_heads_are_rounded_as_each_head_alone(backend, rng, name):
    heads = backend.size(300, 5)
    key, value = (tokens(rng, heads, 40, heads=64).transpose(1, 0, 2) for _ in range(2))
    together = rounded(backend, name, key, value)
    for head in 0, heads // 2, heads - 1:
        alone = rounded(backend, name, key[:, head : head + 1].copy(), value[:, head : head + 1].copy())
        for whole, part in zip(together, alone, strict=True):
            np.testing.assert_array_equal(whole[:, head], part[:, 0])


def mixed_step(backend, rng, name, sequences, **options):
    """For sequences of (tokens, queries, first rounded block, blocks rounded)."""
    stored = store(backend, rng, name, [(length, *blocks) for length, _, *blocks in sequences], **options)
    return stored, *stored.batches([each[0] for each in sequences], [each[1] for each in sequences])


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
def test_attention_reads_each_block_in_its_own_format(backend, rng, name, group, sizes):
    every = [{}, {"sliding_window": 77, "softcap": 5.0}, {"alibi_slopes": 0.01, "sinks": 1.0}]
    size = sizes.get("size", 32)
    short = [(40, 1, 0, 0), (2 * size - 3, 1, 1, 1)]
    long = [(1100, 1, 1, 1050 // size - 1), (200, 2, 0, 2), (300, 45, 1, 2), (700, 1, 3, 0), (600, 3, 0, 999)]
    sequences = short + backend.size(long, [(2 * size + 30, 2, 1, 1), (size + 20, 18, 0, 1)])
    step = mixed_step(backend, rng, name, sequences, **sizes)
    query = rng.standard_normal((sum(each[1] for each in sequences), HEADS * group, sizes.get("dim", 64)), np.float32)
    for options in backend.size(every, [every[group % 3]]):
        by_head = {name: np.full(HEADS * group, options[name]) for name in ("alibi_slopes", "sinks") if name in options}
        assert_attends_as_stored(backend, query, *step, **options | by_head)


@each_format
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_mask_and_queries_beyond_the_last_key(backend, rng, name, queries, dtype):
    stored, *batches = mixed_step(backend, rng, name, [(128, queries, 1, 3)])
    query = rng.standard_normal((queries, 4 * HEADS, 64), np.float32)
    mask = (rng.random((queries, 4 * HEADS, 128)) < 0.5).astype(dtype)
    assert_attends_as_stored(backend, query, stored, *batches, mask=mask)
    expected = reference.paged_attention(query, stored.plain, batches[1], causal=False, return_lse=True)
    later = stored.batches([128], [queries])[0]
    later._sequences.query_offsets[:] = 500
    assert_attends(backend, query, stored.cache, later, *expected)


@each_format
def test_the_next_step_may_have_other_blocks_rounded(backend, rng, name):
    exact, tiles = backend.allocate(5, 32, HEADS, 64), blank_tiles(backend, name, 5, 32, 64)
    numkv.write_kv(*(backend.put(tokens(rng, 160, 64)) for _ in range(2)), exact, range(160))
    write_tiles(*(backend.put(tokens(rng, 160, 64)) for _ in range(2)), tiles, np.arange(5))
    cache, plain = with_tiles(exact, tiles), numkv.PagedCache.allocate(5, 32, HEADS, 64, dtype="float32")
    held, query = [read(backend, each, range(160)) for each in (exact, tiles)], tokens(rng, 1, 64, 4 * HEADS)
    query = query.astype(np.float32)
    for length, (first, stop) in enumerate([(32, 32), (32, 64), (32, 128), (0, 160), (0, 0)], 150):
        numkv.write_kv(*held[0], plain, range(160))
        numkv.write_kv(*(each[first:stop] for each in held[1]), plain, np.arange(first, stop))
        given = np.arange(5), [5], [length], [1], 32
        expected = reference.paged_attention(query, plain, numkv.Batch._trusted(*given))
        got = numkv.paged_attention(backend.put(query), cache, numkv.Batch._trusted(*given, np.array([[first, stop]])))
        assert rms(backend.get(got) - expected) < 8e-3 * rms(expected)


@each_format
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("gain", "bias", "weight"), [(1, 300, 1), (100, 0, 1), (3000, 0, 1), (100, 0, 0.01)])
def test_a_dominant_key_channel_keeps_the_accuracy(backend, rng, name, queries, gain, bias, weight):
    def alter(key):
        key[..., 5] = key[..., 5] * gain + bias

    sequence = backend.size((400, queries, 1, 10), (110, queries, 1, 2))
    step = mixed_step(backend, rng, name, [sequence], alter=alter)
    query = rng.standard_normal((queries, 4 * HEADS, 64), np.float32)
    query[..., 5] *= weight
    query[:, ::4, 5] = 1e-4  # a row that must see the other channels, beside rows that the one decides
    assert_attends_as_stored(backend, query, *step)


@each_format
@pytest.mark.parametrize("queries", [1, 20])
def test_a_key_that_is_not_finite_spoils_only_the_rows_that_see_it(backend, rng, name, queries):
    def alter(key):
        key[:, 7, 1, 3] = np.inf

    stored, batch, plain_batch = mixed_step(backend, rng, name, [(128, queries, 0, 4)], alter=alter)
    query = rng.standard_normal((queries, 4 * HEADS, 64), np.float32)
    got = backend.get(numkv.paged_attention(backend.put(query), stored.cache, batch))
    assert np.isnan(got[:, 4:]).all()
    assert np.isfinite(got[:, :4]).all()
    assert_attends_as_stored(backend, query, stored, batch, plain_batch, sliding_window=4)


@each_format
def test_a_paged_cache_says_where_to_go(name):
    with pytest.raises(numkv.DTypeError, match="KVCache"):
        numkv.PagedCache.allocate(1, 32, 1, 64, dtype=name)
