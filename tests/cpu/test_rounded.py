"""Shapes and data that are hard for the CPU's kernels on formats that are scaled by channel."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support.cpu_backend import CpuBackend
from support.tiles import HEADS, assert_attends_as_stored, blank_tiles, store

import numkv
from numkv import reference
from numkv.core.formats import CHANNEL_FORMATS
from numkv.ops import attention
from numkv.paged.tiles import write_tiles
from numkv.paged.views import as_heads, with_tiles

CPU = CpuBackend()
each_format = pytest.mark.parametrize("name", CHANNEL_FORMATS)


@each_format
@hypothesis.seed(0)
@hypothesis.settings(max_examples=25, deadline=None, database=None, phases=[hypothesis.Phase.generate])
@hypothesis.given(st.data())
def test_any_shape_and_any_rounded_range(name, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    size, dim, value_dim = (int(rng.choice(each)) for each in ([32, 32, 64, 96, 7, 40], *[[32, 48, 64, 72, 160]] * 2))
    latent, heads, group = rng.random() < 0.2, int(rng.integers(1, 5)), int(rng.integers(1, 10))
    lengths, queries = rng.integers(1, 700, 2).tolist(), rng.choice([1, 1, 2, 3, 12], 2).tolist()
    tables = [(length, rng.integers(3), rng.integers(length // size + 3)) for length in lengths]
    stored = store(CPU, rng, name, tables, size, dim, min(dim, value_dim) if latent else value_dim, latent, heads)
    query = rng.standard_normal((sum(queries), heads * group, dim), np.float32)
    window = int(rng.integers(1, 400)) if rng.random() < 0.5 else None
    assert_attends_as_stored(CPU, query, stored, *stored.batches(lengths, queries), sliding_window=window)


def attend(name, query, key, value):
    """To one head whose blocks are all rounded. Also what the result should be."""
    blocks = np.arange(len(key) // 32)
    write_tiles(key, value, tiles := blank_tiles(CPU, name, len(blocks), 32, key.shape[2], heads=1), blocks)
    cache = with_tiles(numkv.PagedCache.allocate(1, 32, 1, key.shape[2]), tiles)
    batch = numkv.Batch._trusted(blocks, [len(blocks)], [len(key)], [1], 32, np.array([[0, len(key)]]))
    dense = [each.astype("f8").transpose(1, 0, 2)[None] for each in (query, *numkv.read_kv(tiles, range(len(key))))]
    with np.errstate(all="ignore"):
        return numkv.paged_attention(query, cache, batch)[0], reference.attention(*dense)[0, :, 0]


def worst_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@each_format
def test_equal_weights_on_the_largest_codes_do_not_overflow(name):
    value = np.zeros((256, 1, 32), np.float32)
    value[..., 0] = 1
    value[..., 1] = 1e-3  # rotated, the row then has two levels, and half of its channels the largest code
    for sign in 1, -1:
        assert worst_error(*attend(name, np.zeros((1, 4, 32), np.float32), value, sign * value)) < 5e-4


@each_format
@pytest.mark.parametrize("gain", [1e-4, 1, 30])
def test_tiles_whose_steps_differ_widely(rng, name, gain):
    key, value = rng.standard_normal((2, 512, 1, 64), np.float32)
    key *= np.repeat(10.0 ** rng.uniform(-4, 0, (16, 1, 64)), 32, axis=0) * 10
    query = rng.standard_normal((1, 4, 64), np.float32) * np.float32(gain)
    assert worst_error(*attend(name, query, key, value)) < 4e-3


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_query_that_is_not_finite_spoils_only_its_row(rng, name, bad):
    key, value = rng.standard_normal((2, 64, 1, 64), np.float32)
    query = rng.standard_normal((1, 4, 64), np.float32)
    query[0, 3, 9], query[0, 0] = bad, 0
    actual, expected = attend(name, query, key, value)
    assert np.isnan(actual[3]).all()
    assert worst_error(actual[:3], expected[:3]) < 5e-4


def test_layers_whose_heads_differ_in_length_are_checked_once(rng, monkeypatch):
    stored = store(CPU, rng, "int4_channel", [(5000, 1, 100)] * HEADS, heads=1)
    cache, query, checked = as_heads(stored.cache, HEADS), rng.standard_normal((1, 6, 64), np.float32), []
    check = attention._as_paged_query
    monkeypatch.setattr(attention, "_as_paged_query", lambda *args: checked.append(1) or check(*args))
    layers = [[5000, 40], [3000, 2500], [7, 1], [2100, 5000]]
    carried = [numkv.paged_attention(query, cache, stored.batches(each, [1, 1], HEADS)[0]) for each in layers]
    assert len(checked) <= 1
    for lengths, out in zip(layers, carried, strict=True):
        batch = stored.batches(lengths, [1, 1], HEADS)[0]
        np.testing.assert_array_equal(numkv.paged_attention(query, cache, batch, return_lse=True)[0], out)
