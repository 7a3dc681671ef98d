"""KV heads that hold unequally many keys, below the manager: each has its own table of pages with one head."""

import numpy as np
import pytest
from support.tiles import assert_attends, blank_tiles, read, store, tokens

import numkv
from numkv import reference
from numkv.core.formats import CACHE_FORMATS, CHANNEL_FORMATS
from numkv.core.operands import Indices
from numkv.paged.tiles import write_tiles
from numkv.paged.views import as_heads, head_of

HEADS, GROUP, DIM = 3, 2, 64


def by_head(array, queries):
    """`[token, head, ...]`, for a batch in which each KV head of each sequence is a sequence."""
    parts = np.split(array, np.cumsum(queries)[:-1])
    return [rows for part in parts for rows in np.split(part, HEADS, axis=1)]


def expect(query, stored, lengths, queries, sinks=None, alibi_slopes=None, mask=None, **options):
    """The output and the lse, from one call of the reference for each table."""
    results = np.empty_like(query), np.empty(query.shape[:2], np.float32)
    masks = [None] * len(lengths) if mask is None else by_head(mask, queries)
    rows = zip(by_head(query, queries), masks, *(by_head(each, queries) for each in results), strict=True)
    for number, (own_query, own_mask, out, lse) in enumerate(rows):
        batch = numkv.Batch([stored.tables[number]], [lengths[number]], [len(out)], block_size=32)
        heads = slice(number % HEADS * GROUP, (number % HEADS + 1) * GROUP)
        own = {"sinks": sinks, "alibi_slopes": alibi_slopes}
        own = {name: each[heads] for name, each in own.items() if each is not None}
        own["mask"] = None if mask is None else own_mask[..., : lengths[number]]
        out[:], lse[:] = reference.paged_attention(own_query, stored.plain, batch, return_lse=True, **own, **options)
    return results


def store_pages(backend, rng, name, lengths):
    tables = [(length, 1, max(length - 48, 0) // 32) for length in lengths]
    stored = store(backend, rng, name, tables, heads=1)
    return stored, as_heads(stored.cache, HEADS)


def batch_of(stored, lengths, queries):
    return stored.batches(lengths, np.repeat(queries, HEADS).tolist(), HEADS)[0]


@pytest.mark.parametrize("name", CACHE_FORMATS | CHANNEL_FORMATS)
@pytest.mark.parametrize("queries", [[1, 1], [20, 0, 1]], ids=["decode", "mixed"])
def test_each_head_attends_to_its_own_keys(backend, rng, name, queries):
    lengths = [*backend.size([2500, 21, 700], [100, 21, 40]), *[1, 90, 33] * (len(queries) - 1)]
    stored, cache = store_pages(backend, rng, name, lengths)
    query = rng.standard_normal((sum(queries), HEADS * GROUP, DIM), np.float32)
    expected = expect(query, stored, lengths, queries)
    assert_attends(backend, query, cache, batch_of(stored, lengths, queries), *expected)


@pytest.mark.parametrize("name", ["float16", "int4_channel"])
@pytest.mark.parametrize("option", ["sinks", "alibi_slopes", "mask", "sliding_window"])
def test_options_go_by_the_querys_head(backend, rng, name, option):
    lengths, queries = [*backend.size([1500, 21, 700], [100, 21, 40]), 20, 90, 33], [1, 20]
    stored, cache = store_pages(backend, rng, name, lengths)
    query = rng.standard_normal((21, HEADS * GROUP, DIM), np.float32)
    choices = {
        "sinks": rng.normal(3, 1, HEADS * GROUP),
        "alibi_slopes": rng.random(HEADS * GROUP) / 10,
        "mask": rng.random((21, HEADS * GROUP, max(lengths))) < 0.5,
        "sliding_window": 30,
    }
    options = {option: choices[option]}
    expected = expect(query, stored, lengths, queries, **options)
    assert_attends(backend, query, cache, batch_of(stored, lengths, queries), *expected, **options)


@pytest.mark.parametrize("name", ["float16", "int8_channel"])
def test_each_layer_may_bring_a_batch_of_other_lengths(backend, rng, name):
    longest = backend.size(3000, 120)
    stored, cache = store_pages(backend, rng, name, [longest] * HEADS)
    query = rng.standard_normal((1, HEADS * GROUP, DIM), np.float32)
    for lengths in rng.integers(1, longest, (backend.size(12, 3), HEADS)).tolist():
        got = backend.get(numkv.paged_attention(backend.put(query), cache, batch_of(stored, lengths, [1])))
        expected = expect(query, stored, lengths, [1])[0]
        assert (np.linalg.norm(got - expected, axis=-1) <= 8e-3 * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize("name", ["float16", *CHANNEL_FORMATS])
def test_one_head_is_read_into_a_part_of_a_larger_array(backend, rng, name):
    key, value = (backend.put(tokens(rng, 64, dim, HEADS)) for dim in (40, 24))
    if name in CHANNEL_FORMATS:
        write_tiles(key, value, cache := blank_tiles(backend, name, 2, 32, 40, 24, heads=HEADS), np.arange(2))
    else:
        numkv.write_kv(key, value, cache := backend.allocate(2, 32, HEADS, 40, value_dim=24), range(64))
    slots, outs = rng.permutation(64)[:9], [backend.put(np.full((12, 4, dim), 7, np.float32)) for dim in (40, 24)]
    planes = head_of(cache._keys, 1), head_of(cache._values, 1)
    cache._backend.read_kv(*planes, Indices(slots), *(out[2:11, 2:3] for out in outs))
    for out, whole in zip(outs, read(backend, cache, slots), strict=True):
        expected = np.full(out.shape, 7, np.float32)
        expected[2:11, 2] = whole[:, 1]
        np.testing.assert_array_equal(backend.get(out), expected)
