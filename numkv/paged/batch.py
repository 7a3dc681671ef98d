"""One step's sequences, checked once for all layers."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from numkv.checks.arrays import count_of
from numkv.checks.indices import (
    INDEX_BYTES,
    as_integers,
    as_vector,
    check_range,
    describe_range,
    find_repeat,
    refuse_first,
)
from numkv.checks.scalars import INT64_MAX, as_size
from numkv.core.errors import BoundsError, DTypeError, OverlapError, ShapeError
from numkv.core.headroom import require
from numkv.core.layouts import Geometry
from numkv.core.memo import Memo
from numkv.core.operands import UNBOUNDED, Indices, Sequences

_BYTES_PER_SEQUENCE, _BYTES_PER_TOKEN = 512, 80  # at the peak, while their arrays are made
_SMALL = 2**16  # entries that are copied without asking whether they fit
_Value = TypeVar("_Value")


class Once(Generic[_Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which a fork could leave held."""

    def __init__(self, make: Callable[[Any], _Value]) -> None:
        self._make, self._name = make, make.__name__

    def __get__(self, holder: Any, owner: type) -> _Value:
        return self if holder is None else holder.__dict__.setdefault(self._name, self._make(holder))  # type: ignore[return-value]


def _require_tables(sequences: int, entries: int) -> None:
    require("block_tables", sequences * _BYTES_PER_SEQUENCE + entries * INDEX_BYTES)


def _frozen(array: np.ndarray) -> np.ndarray:
    """A copy on immutable bytes, whose flags cannot be set to writable."""
    return np.frombuffer(array.astype(np.int64, copy=False).tobytes(), np.int64).reshape(array.shape)


class _Tables(NamedTuple):
    """Block tables, one after the other. `widths` are how many of the `entries` each has."""

    entries: np.ndarray
    widths: list[int]
    widest: int

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each entry."""
        widths = np.array(self.widths, np.int64)
        rows = np.arange(len(widths)).repeat(widths)
        return rows, np.arange(len(rows)) - (widths.cumsum() - widths)[rows]

    def check_used(self, arg: str, lengths: Any, block_size: int, stop: int, allowed: str) -> int:
        """The entries that so many tokens use must be from 0 to `stop - 1`. Returns one more than the largest."""
        rows, columns = self.places()
        used = columns < -(-np.array(lengths, np.int64) // block_size)[rows]
        if (wrong := used & ((self.entries < 0) | (self.entries >= stop))).any():
            at = np.argmax(wrong)
            raise BoundsError(arg, f"block_tables[{rows[at]}, {columns[at]}] is {self.entries[at]}, but {allowed}")
        return int(self.entries[used].max()) + 1 if used.any() else 0


def _as_tables(given: Any) -> _Tables:
    """With private, exact integers."""
    if not isinstance(given, list | tuple):
        is_plain = type(given) is np.ndarray and given.dtype == np.int64 and given.size < _SMALL
        tables = given.copy() if is_plain else as_integers("block_tables", given)
        if tables.ndim != 2:
            raise ShapeError("block_tables", f"block_tables has shape {tables.shape}, but must be [sequences, blocks]")
        sequences, width = tables.shape
        _require_tables(sequences, max(sequences, 1) * width)
        return _Tables(tables.ravel(), [width] * sequences, width)
    _require_tables(len(given), sum(map(count_of, given)))
    rows = [as_vector("block_tables", row) for row in given]
    widths = list(map(len, rows))
    if len(rows) == 1:
        return _Tables(rows[0], widths, widths[0])
    narrow = all(np.can_cast(dtype, np.int64) for dtype in {row.dtype for row in rows})
    entries = np.concatenate([np.zeros(0, np.int64), *rows], dtype=np.int64 if narrow else object)
    return _Tables(entries, widths, max(widths, default=0))


def _as_lengths(arg: str, given: Any, sequences: int) -> list[int]:
    plain = given[:] if type(given) is list and len(given) == sequences else []
    if set(map(type, plain)) == {int} and min(plain) >= 0 and max(plain) < UNBOUNDED:
        return plain
    exact = as_vector(arg, given, sequences, "row of block_tables")
    return check_range(arg, exact, UNBOUNDED, "must be a length from 0 to 2**61 - 1").tolist()


class Batch:
    """Which blocks each sequence of a step holds, how long it is, and how many of its tokens are new.

    `block_tables` is `[sequences, max_blocks]`, or lists of unequal length; entries past a sequence's end may hold
    anything. `seq_lens` includes the new tokens. `query_lens` defaults to one each, and 0 is an idle sequence.
    A batch copies its arguments and cannot be changed.

    >>> batch = Batch([[7, 2], [5]], seq_lens=[6, 3], query_lens=[3, 1], block_size=4)
    >>> batch.positions.tolist(), batch.slot_mapping.tolist()
    ([3, 4, 5, 2], [31, 8, 9, 22])
    """

    _widest = 0  # of the array that it was given, even if that has no rows
    _bound = 0  # no block in use is as large

    def __init__(self, block_tables: Any, seq_lens: Any, query_lens: Any = None, *, block_size: int) -> None:
        block_size = as_size("block_size", block_size)
        entries, widths, widest = tables = _as_tables(block_tables)
        lengths = _as_lengths("seq_lens", seq_lens, len(widths))
        queries = [1] * len(widths) if query_lens is None else _as_lengths("query_lens", query_lens, len(widths))
        if (tokens := sum(queries)) > INT64_MAX // 8:
            raise BoundsError("query_lens", f"query_lens adds up to {tokens} tokens, but must stay below 2**60")
        for length, width in zip(lengths, widths, strict=True):
            if length > width * block_size:
                short = [length > width * block_size for length, width in zip(lengths, widths, strict=True)]
                allowed = f"its table has {width} blocks of {block_size} tokens"
                raise refuse_first("seq_lens", np.array(lengths), short, allowed)
        if entries.dtype != np.int64:
            entries = (entries.clip(-1, INT64_MAX) if entries.dtype == object else entries).astype(np.int64)
        # Unsigned, a negative entry is the largest. Only if that is no block does it matter which entries are in use.
        unsigned, addressable = entries.view(np.uint64), INT64_MAX // block_size
        if (bound := unsigned.item(unsigned.argmax()) + 1 if len(entries) else 0) > addressable:
            allowed = f"a block in use must be from 0 to {addressable - 1}"
            bound = tables.check_used("block_tables", lengths, block_size, addressable, allowed)
        self._adopt(entries, widths, lengths, queries, block_size)
        self._widest, self._bound = widest, bound

    def _adopt(self, entries: np.ndarray, widths: list[int], lengths: list[int], queries: list[int], size: int) -> None:
        starts, firsts, offsets, start, tokens = [], [], [], 0, 0
        longest, decodes = (
            0,
            True,
        )  # in a step of decoding each sequence has one new token, and its arithmetic is simple
        for width, length, count in zip(widths, lengths, queries, strict=True):
            starts.append(start)
            firsts.append(tokens)
            offsets.append(length - count)
            start, tokens = start + width, tokens + count
            longest, decodes = length if length > longest else longest, decodes and count == 1 <= length
        columns = np.array([starts, lengths, queries, firsts, offsets], np.int64)
        self._sequences = Sequences(entries, columns[0], columns[1], columns[2], columns[3], columns[4])
        self._widths, self._block_size, self._tokens, self._memo = widths, size, tokens, Memo()
        self._max_seq_len, self._decodes = longest, decodes

    @classmethod
    def _trusted(
        cls,
        entries: np.ndarray,
        widths: list[int],
        lengths: list[int],
        queries: list[int],
        block_size: int,
        rounded: np.ndarray | None = None,
        heads: int = 1,
    ) -> Self:
        """From the private int64 tables of a manager, which vouches for their blocks. See `Sequences.rounded`.

        With several `heads`, each sequence has so many tables in a row, one for each KV head. Only attention takes it.
        """
        batch = cls.__new__(cls)
        batch._adopt(entries, widths, lengths, queries, block_size)
        sequences = batch._sequences
        sequences.rounded = rounded
        if heads > 1:
            sequences.kv_heads = np.arange(len(widths)) % heads
            sequences.first_queries = sequences.first_queries[::heads].repeat(heads) // heads
            batch._tokens //= heads
        return batch

    @property
    def _tables(self) -> _Tables:
        return _Tables(self._sequences.block_tables, self._widths, max([self._widest, *self._widths]))

    def _check_fits(self, arg: str, cache: Geometry) -> None:
        if self._block_size != cache.block_size:
            raise ShapeError(arg, f"{arg} has block_size {self._block_size}, but the cache has {cache.block_size}")
        if self._bound > cache.blocks:
            allowed = describe_range("the cache", "blocks", cache.blocks)
            self._bound = self._tables.check_used(
                arg, self._sequences.seq_lens, cache.block_size, cache.blocks, allowed
            )

    @Once
    def _owners(self) -> np.ndarray:
        """The sequence of each token."""
        require(f"the positions and slots of a batch of {self._tokens} tokens", self._tokens * _BYTES_PER_TOKEN)
        return np.repeat(np.arange(len(self._sequences.seq_lens)), self._sequences.query_lens)

    @Once
    def _positions(self) -> np.ndarray:
        if self._decodes:
            return self._sequences.query_offsets
        shifts = self._sequences.query_offsets - self._sequences.first_queries
        return shifts[self._owners] + np.arange(self._tokens)

    @Once
    def _slots(self) -> Indices:
        tables, starts, size = self._sequences.block_tables, self._sequences.table_starts, self._block_size
        if self._decodes:
            places = zip(starts.tolist(), self._sequences.query_offsets.tolist(), strict=True)
            return Indices(np.array([tables.item(at + p // size) * size + p % size for at, p in places], np.int64))
        held = self._positions >= 0
        entries, offsets = np.divmod(self._positions[held], size)
        slots = np.full(self._tokens, -1)
        slots[held] = tables[starts[self._owners[held]] + entries] * size + offsets
        return Indices(slots)

    @Once
    def _readable_slots(self) -> Indices:
        sequences = self._sequences
        if (beyond := sequences.query_offsets < 0).any():
            allowed = f"the sequence has only {sequences.seq_lens[np.argmax(beyond)]} tokens"
            raise BoundsError("slots", refuse_first("query_lens", sequences.query_lens, beyond, allowed).reason)
        return self._slots

    @Once
    def _writable_slots(self) -> Indices:
        slots = self._slots if self._decodes else self._readable_slots
        if self._tokens > 1 and (repeat := find_repeat(slots.values)):
            first, second = repeat
            raise OverlapError(
                "slots", f"tokens {first} and {second} of the batch both go to slot {slots.values[first]}"
            )
        return slots

    @Once
    def _rectangle(self) -> np.ndarray:
        entries, widths, widest = self._tables
        _require_tables(len(widths), len(widths) * widest)
        rectangle = np.full((len(widths), widest), -1)
        rectangle[self._tables.places()] = entries
        return _frozen(rectangle)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses of this process.
        entries, widths, widest = self._tables
        is_ragged = len(entries) < len(widths) * widest
        tables = np.split(entries, self._sequences.table_starts[1:]) if is_ragged else self.block_tables
        return functools.partial(type(self), block_size=self._block_size), (tables, self.seq_lens, self.query_lens)

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def block_tables(self) -> np.ndarray:
        """`[sequences, max_blocks]`; lists of unequal length are padded with -1, only here."""
        return self._rectangle.view()

    @property
    def seq_lens(self) -> np.ndarray:
        return _frozen(self._sequences.seq_lens)

    @property
    def query_lens(self) -> np.ndarray:
        return _frozen(self._sequences.query_lens)

    @property
    def cu_seqlens_q(self) -> np.ndarray:
        """`[sequences + 1]`: where each sequence's tokens start, and the number of tokens."""
        return _frozen(np.append(self._sequences.first_queries, self._tokens))

    @property
    def positions(self) -> np.ndarray:
        """Each token's position. With more queries than keys the first are negative."""
        return _frozen(self._positions)

    @property
    def slot_mapping(self) -> np.ndarray:
        """Each token's slot, or -1 at a negative position."""
        return _frozen(self._slots.values)

    @property
    def max_query_len(self) -> int:
        return int(self._sequences.query_lens.max(initial=0))

    @property
    def max_seq_len(self) -> int:
        return self._max_seq_len

    def __repr__(self) -> str:
        return (
            f"<Batch: {len(self.seq_lens)} sequences of up to {self._max_seq_len} tokens, "
            f"{self._tokens} new, in blocks of {self._block_size}>"
        )


def check_batch(given: Any, cache: Geometry) -> None:
    if not isinstance(given, Batch):
        raise DTypeError("batch", f"batch is a {type(given).__name__}, but must be a Batch")
    given._check_fits("batch", cache)
