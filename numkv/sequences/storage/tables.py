"""One sequence's tokens in one layer, wherever they are: reading them, taking some out, and putting them back."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numkv.checks.indices import INDEX_BYTES
from numkv.core.headroom import require
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends
from numkv.models.footprint import blocks_for
from numkv.ops.rope import apply_rope
from numkv.ops.write import _read_dtype, read_kv
from numkv.paged.cache import PagedCache
from numkv.paged.tiles import write_tiles
from numkv.paged.views import byte_rows, head_of, some_heads
from numkv.sequences.storage import rows
from numkv.sequences.storage.memory import Caches


class Table(NamedTuple):
    """The places of `held` tokens. A layer has one table for all its heads, or one for each."""

    caches: Caches
    places: np.ndarray
    held: int
    rounded: range

    @property
    def block_size(self) -> int:
        return self.caches.exact.block_size

    @property
    def rounded_tokens(self) -> slice:
        return slice(self.rounded.start * self.block_size, self.rounded.stop * self.block_size)

    def slots(self, start: int, stop: int, heads: int = 1) -> np.ndarray:
        """With the cache's `heads`, the rows of its first head instead."""
        size = self.block_size
        starts = self.places[start // size : blocks_for(stop, size), None] * (size * heads)
        return (starts + np.arange(size)).ravel()[start % size : start % size + stop - start]

    def stretches(self, start: int, stop: int) -> Iterator[tuple[PagedCache, int, int]]:
        """Those tokens, in ranges that each lie in one cache."""
        exact, rounded, middle = self.caches.exact, self.caches.rounded, self.rounded_tokens
        ranges = (exact, 0, middle.start), (rounded, middle.start, middle.stop), (exact, middle.stop, stop)
        for cache, first, last in ranges if self.rounded else [(exact, 0, stop)]:
            if cache is not None and max(first, start) < min(last, stop):
                yield cache, max(first, start), min(last, stop)


def by_head(tables: Sequence[Table]) -> list[tuple[Table, int]]:
    """For each of a layer's heads, its table, and its number in that table's caches."""
    return [(table, head) for table in tables for head in range(table.caches.heads)]


class Rotation(NamedTuple):
    """A turn of the keys from `start` to `stop`, by an angle for each pair of channels."""

    start: int
    stop: int
    angles: np.ndarray
    interleaved: bool

    def apply(self, tokens: Array, latent: bool) -> None:
        """To all these tokens, in place. A latent layer's rotary channels are its last, after the values."""
        tables = (np.array([each(self.angles)], np.float32) for each in (np.cos, np.sin))
        rotary = tokens[..., -2 * len(self.angles) :] if latent else tokens
        cos, sin = map(backends[tokens.device].from_host, tables)
        apply_rope(rotary, np.zeros(len(tokens), np.int64), cos, sin, interleaved=self.interleaved, out=rotary)


def read(
    tables: Sequence[Table], start: int, stop: int, head: int | None = None, rotations: Sequence[Rotation] = ()
) -> tuple[Array, Array]:
    """Copies of keys and values `[n, G, D]`, with a single head if `head` is given. float32 if they are quantised."""
    caches = tables[0].caches
    if len(tables) == 1 and head is None and caches.rounded is None:
        key, value = read_kv(caches.exact, tables[0].slots(start, stop))
    else:
        sources: Sequence[tuple[Table, int | None]] = [(table, None) for table in tables]
        sources = sources if head is None else [by_head(tables)[head]]
        width, like = caches.heads if head is None else 1, caches.rounded or caches.exact
        key, value = (
            like._backend.empty((stop - start, len(sources) * width, dim), _read_dtype(plane))
            for plane, dim in ((like._keys, like.head_dim), (like._values, like.value_dim))
        )
        for number, (table, own) in enumerate(sources):
            for cache, first, last in table.stretches(start, stop):
                where = slice(first - start, last - start), slice(number * width, (number + 1) * width)
                _read_into(cache, own, table.slots(first, last), key[where], value[where])
    for each in rotations:
        each.apply(key[max(each.start - start, 0) : max(each.stop - start, 0)], caches.head.latent)
    return key, value


def _read_into(cache: PagedCache, head: int | None, slots: np.ndarray, key: Array, value: Array) -> None:
    keys, values = (plane if head is None else head_of(plane, head) for plane in (cache._keys, cache._values))
    cache._backend.read_kv(keys, values, Indices(slots), key, value)


class Loose(NamedTuple):
    """Tokens outside the pool, as exact rows in one block, one head after the other. Head g's start at `starts[g]`.

    If heads leave their blocks for pages, `tiles` has each one's leading rounded blocks in which nothing moves.
    """

    cache: PagedCache
    starts: list[int]
    tiles: Sequence[PagedCache | None] = ()

    @property
    def parts(self) -> list[Array]:
        return [part[0, : self.starts[-1]] for part in byte_rows(self.cache)]


def room_for(caches: Caches, count: int) -> PagedCache:
    """For so many loose rows."""
    return caches.scratch(1, max(count, 1), 1).exact


def _first_rows(tables: Sequence[Table], elsewhere: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each head, the exact row of each token less an offset, and that offset. A rounded token has `elsewhere`."""
    for table in tables:
        first = table.slots(0, table.held, table.caches.heads)
        first[table.rounded_tokens] = elsewhere
        yield from ((first, head * table.block_size) for head in range(table.caches.heads))


def _rows_at(tables: Sequence[Table], indices: Sequence[np.ndarray]) -> np.ndarray:
    """Of each head's tokens at these `indices`, one head after the other. Any row stands for a rounded token."""
    heads = zip(_first_rows(tables, 0), indices, strict=True)
    return np.concatenate([first[own] + offset for (first, offset), own in heads])


def _last_rows(tables: Sequence[Table], counts: Sequence[int]) -> np.ndarray:
    """Of so many last tokens of each head. That of a rounded token is negative."""
    heads = zip(_first_rows(tables, -tables[0].caches.heads * tables[0].block_size), counts, strict=True)
    return np.concatenate([first[len(first) - count :] + offset for (first, offset), count in heads])


def copy_tokens(sources: Sequence[Table], indices: Sequence[np.ndarray], targets: Sequence[Table]) -> None:
    """`take_out` and `put_back` in one pass, for exact tokens that go to other blocks."""
    counts = list(map(len, indices))
    require("the numbers of the rows that move", INDEX_BYTES * sum(counts))
    read, written = _rows_at(sources, indices), _last_rows(targets, counts)
    rows.scatter(targets[0].caches.exact, written, byte_rows(sources[0].caches.exact), Indices(read))


def take_out(
    tables: Sequence[Table],
    indices: Sequence[np.ndarray],
    rotations: Sequence[Rotation],
    room: PagedCache | None = None,
) -> Loose:
    """Copy each head's tokens at these ascending `indices`, and rotate those that the `rotations` name."""
    caches, starts = tables[0].caches, list(itertools.accumulate(map(len, indices), initial=0))
    loose = Loose(room or room_for(caches, starts[-1]), starts)
    cache, backend = loose.cache, loose.cache._backend
    if caches.exact.num_blocks:
        rows.gather(caches.exact, _rows_at(tables, indices), loose.parts)
    for (table, head), own, start in zip(by_head(tables), indices, starts, strict=False):
        first, last = (
            own.searchsorted([table.rounded_tokens.start, table.rounded_tokens.stop]) if table.rounded else (0, 0)
        )
        if caches.rounded is not None and first < last:
            key, value = (backend.empty((last - first, 1, dim), np.dtype(np.float32)) for dim in caches.head[:2])
            _read_into(caches.rounded, head, table.slots(0, table.held)[own[first:last]], key, value)
            targets = Indices(np.arange(start + first, start + last))
            backend.write_kv(key, None if cache.latent else value, cache._keys, cache._values, targets)
    for each in rotations:
        ranges = [
            start + own.searchsorted([each.start, each.stop]) for own, start in zip(indices, starts, strict=False)
        ]
        if len(slots := np.concatenate([np.arange(*bounds) for bounds in ranges])):
            key, _ = read_kv(cache, slots)
            each.apply(key, cache.latent)
            backend.write_kv(key, None, cache._keys, cache._values, Indices(slots))
    return loose


def take_tiles(table: Table, head: int, blocks: int) -> PagedCache | None:
    """A copy of one head's rounded blocks among a table's first."""
    places = table.places[table.rounded.start : min(table.rounded.stop, blocks)]
    if table.caches.rounded is None or not len(places):
        return None
    tiles = table.caches.scratch(0, table.block_size, 1, rounded=len(places)).rounded
    rows.copy_blocks(some_heads(table.caches.rounded, range(head, head + 1)), tiles, places, np.arange(len(places)))  # type: ignore[arg-type]
    return tiles


def put_back(loose: Loose, tables: Sequence[Table], again: bool) -> None:
    """Make the loose tokens each head's last ones. They start at the start of a block. See `write_tiles`."""
    caches, counts, cache = tables[0].caches, np.diff(loose.starts).tolist(), loose.cache
    rows.scatter(caches.exact, _last_rows(tables, counts), loose.parts)
    for number, table in enumerate(tables if caches.rounded is not None else ()):
        heads, count, size = caches.heads, counts[number], table.block_size
        staying, start = blocks_for(table.held - count, size), loose.starts[number]
        if blocks := range(max(table.rounded.start, staying), table.rounded.stop):
            tokens = slice((blocks.start - staying) * size, (blocks.stop - staying) * size)
            key, value = (
                plane.rows[0, start : start + heads * count, 0].reshape(heads, count, -1)[:, tokens].transpose(1, 0, 2)
                for plane in (cache._keys, cache._values)
            )
            places = table.places[blocks.start : blocks.stop]
            write_tiles(key, None if cache.latent else value, caches.rounded, places, again=again)  # type: ignore[arg-type]
    for table, tiles in zip(tables, loose.tiles, strict=False):
        if tiles is not None and caches.rounded is not None:
            places = table.places[table.rounded.start : table.rounded.stop][: tiles.num_blocks]
            rows.copy_blocks(tiles, caches.rounded, np.arange(len(places)), places)
