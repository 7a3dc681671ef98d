"""Caches and batches as only a manager of sequences builds them: with rounded blocks, or with a table for each head."""

from typing import NamedTuple

import numpy as np

import numkv
from numkv import reference
from numkv.core.formats import CHANNEL_FORMATS
from numkv.paged.tiles import Tiling, view_tiles, write_tiles
from numkv.paged.views import with_tiles

HEADS = 2


def blank_tiles(backend, name, blocks, size, dim, value_dim=None, latent=False, heads=HEADS):
    """Its bytes start as NaN, as a block's may that held something else."""
    tiling = Tiling(CHANNEL_FORMATS[name], heads, size, dim, value_dim or dim, latent)
    return view_tiles(backend.put(np.full((blocks, tiling.nbytes), 255, np.uint8)), tiling)


def tokens(rng, count, dim, heads=HEADS):
    return rng.standard_normal((count, heads, dim), np.float32).astype(np.float16)


def slots_of(blocks, size):
    return (np.array(blocks, np.int64)[:, None] * size + np.arange(size)).ravel()


def read(backend, cache, slots):
    return tuple(map(backend.get, numkv.read_kv(cache, slots)))


class Stored(NamedTuple):
    """A `cache` on the back end, and a `plain` one of float32, on the host, with what that reads back as."""

    cache: numkv.PagedCache
    plain: numkv.PagedCache
    tables: list
    rounded: np.ndarray | None

    def batches(self, lengths, queries, heads=1, rounded=None):
        """One for each of the two caches. The plain one has a sequence for each table."""
        given = np.concatenate(self.tables), list(map(len, self.tables)), lengths, queries, self.plain.block_size
        ranges = self.rounded if rounded is None else rounded
        return numkv.Batch._trusted(*given, ranges, heads), numkv.Batch._trusted(*given)


def _blank_exact(backend, name, shape, value_dim, latent):
    blocks, size, heads, dim = shape
    if name not in CHANNEL_FORMATS:
        return backend.allocate(*shape, dtype=name, value_dim=value_dim, latent=latent)
    keys = np.full((blocks, heads, size, dim), np.nan, np.float16)
    values = keys[..., :value_dim] if latent else np.full((blocks, heads, size, value_dim), np.nan, np.float16)
    return numkv.PagedCache(backend.put(keys), backend.put(values), layout="HND")


def store(backend, rng, name, tables, size=32, dim=64, value_dim=None, latent=False, heads=HEADS, alter=None):
    """Random tokens in shuffled blocks, for tables of (tokens, first rounded block, blocks rounded).

    Only a format that is scaled by channel rounds blocks. `alter` may change the keys `[block, token, head, D]`.
    """
    widths, value_dim = [-(-length // size) for length, *_ in tables], value_dim or dim
    shape, sizes = (sum(widths), size, heads, dim), {"value_dim": value_dim, "latent": latent}
    exact, plain = _blank_exact(backend, name, shape, **sizes), numkv.PagedCache.allocate(*shape, dtype="f4", **sizes)
    blocks, ranges = rng.permutation(sum(widths)), np.array([(first, first + count) for _, first, count in tables])
    numbers, (firsts, stops) = np.concatenate(list(map(np.arange, widths))), ranges.repeat(widths, axis=0).T
    parts, cache, rounded = [(exact, blocks)], exact, None
    if name in CHANNEL_FORMATS:
        tiles = blank_tiles(backend, name, sum(widths), size, dim, heads=heads, **sizes)
        in_tiles = (firsts <= numbers) & (numbers < stops)
        parts = [(exact, blocks[~in_tiles]), (tiles, blocks[in_tiles])]
        cache, rounded = with_tiles(exact, tiles), ranges * size
    for holder, own in parts:
        slots = slots_of(own, size)
        key, value = tokens(rng, len(slots), dim, heads), tokens(rng, len(slots), value_dim, heads)
        if alter:
            alter(key.reshape(-1, size, heads, dim))
        key, value = backend.put(key), None if latent else backend.put(value)
        if holder is exact:
            numkv.write_kv(key, value, exact, slots)
        else:
            write_tiles(key, value, holder, own)
        key, value = read(backend, holder, slots)
        numkv.write_kv(key, None if latent else value, plain, slots)
    return Stored(cache, plain, np.split(blocks, np.cumsum(widths)[:-1]), rounded)


def on_device(backend, options):
    return {name: backend.put(each) if isinstance(each, np.ndarray) else each for name, each in options.items()}


def assert_attends(backend, query, cache, batch, expected, lse, tolerance=8e-3, **options):
    query, options = backend.put(query), on_device(backend, options)
    got, got_lse = map(backend.get, numkv.paged_attention(query, cache, batch, return_lse=True, **options))
    assert (np.linalg.norm(got - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()
    np.testing.assert_allclose(got_lse, lse, atol=tolerance, rtol=1e-5)
    for _ in range(2):  # the second is a replay
        np.testing.assert_array_equal(backend.get(numkv.paged_attention(query, cache, batch, **options)), got)


def assert_attends_as_stored(backend, query, stored, batch, plain_batch, **options):
    expected = reference.paged_attention(query, stored.plain, plain_batch, return_lse=True, **options)
    assert_attends(backend, query, stored.cache, batch, *expected, **options)
    masses = backend.get(numkv.attention_mass(backend.put(query), stored.cache, batch, **on_device(backend, options)))
    expected = reference.attention_mass(query, stored.plain, plain_batch, **options)
    np.testing.assert_allclose(masses, expected, 8e-3, 1e-6)
