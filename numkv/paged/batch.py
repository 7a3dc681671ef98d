"""One step's sequences, checked once for all layers."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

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

_BYTES_PER_SEQUENCE, _BYTES_PER_TOKEN = 128, 80  # at the peak, while their arrays are made
_Value = TypeVar("_Value")


class _Once(Generic[_Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which a fork could leave held."""

    def __init__(self, make: Callable[[Any], _Value]) -> None:
        self._make = make

    def __get__(self, batch: Any, owner: type) -> _Value:
        return self if batch is None else vars(batch).setdefault(self._make.__name__, self._make(batch))  # type: ignore[return-value]


def _require_tables(sequences: int, width: int) -> None:
    require("block_tables", sequences * _BYTES_PER_SEQUENCE + max(sequences, 1) * width * INDEX_BYTES)


def _frozen(array: np.ndarray) -> np.ndarray:
    """A copy on immutable bytes, whose flags cannot be set to writable."""
    return np.frombuffer(array.astype(np.int64).tobytes(), np.int64).reshape(array.shape)


def _as_tables(given: Any) -> tuple[np.ndarray, np.ndarray]:
    """The tables as a rectangle of exact integers, and how many entries each sequence was given."""
    if not isinstance(given, list | tuple):
        tables = as_integers("block_tables", given)
        if tables.ndim != 2:
            raise ShapeError("block_tables", f"block_tables has shape {tables.shape}, but must be [sequences, blocks]")
        _require_tables(*tables.shape)
        return tables, np.full(len(tables), tables.shape[1])
    _require_tables(len(given), max(map(count_of, given), default=0))
    rows = [as_vector("block_tables", row) for row in given]
    widths = np.array([len(row) for row in rows], np.int64)
    narrow = all(np.can_cast(row.dtype, np.int64) for row in rows)
    tables = np.full((len(rows), widths.max(initial=0)), -1, np.int64 if narrow else object)
    for table, row in zip(tables, rows, strict=True):
        table[: len(row)] = row
    return tables, widths


def _as_lengths(arg: str, given: Any, sequences: int) -> np.ndarray:
    exact = as_vector(arg, given, sequences, "row of block_tables")
    return check_range(arg, exact, UNBOUNDED, "must be a length from 0 to 2**61 - 1")


class Batch:
    """Which blocks each sequence of a step holds, how long it is, and how many of its tokens are new.

    `block_tables` is `[sequences, max_blocks]`, or lists of unequal length; entries past a sequence's end may hold
    anything. `seq_lens` includes the new tokens. `query_lens` defaults to one each, and 0 is an idle sequence.
    A batch copies its arguments and cannot be changed.

    >>> batch = Batch([[7, 2], [5]], seq_lens=[6, 3], query_lens=[3, 1], block_size=4)
    >>> batch.positions.tolist(), batch.slot_mapping.tolist()
    ([3, 4, 5, 2], [31, 8, 9, 22])
    """

    def __init__(self, block_tables: Any, seq_lens: Any, query_lens: Any = None, *, block_size: int) -> None:
        block_size = as_size("block_size", block_size)
        tables, widths = _as_tables(block_tables)
        lengths = _as_lengths("seq_lens", seq_lens, len(tables))
        queries = np.ones_like(lengths) if query_lens is None else _as_lengths("query_lens", query_lens, len(tables))
        tokens = sum(queries.tolist())
        if tokens > INT64_MAX // 8:
            raise BoundsError("query_lens", f"query_lens adds up to {tokens} tokens, but must stay below 2**60")
        blocks = -(-lengths // block_size)
        if (short := blocks > widths).any():
            held = widths[np.argmax(short)]
            raise refuse_first("seq_lens", lengths, short, f"its table has {held} blocks of {block_size} tokens")
        used = np.arange(tables.shape[1]) < blocks[:, None]
        addressable = INT64_MAX // block_size
        if (wrong := used & ((tables < 0) | (tables >= addressable))).any():
            raise refuse_first("block_tables", tables, wrong, f"a block in use must be from 0 to {addressable - 1}")
        if tables.dtype == object:
            tables = tables.clip(-1, INT64_MAX)

        self._block_size, self._tokens, self._used = block_size, tokens, used
        self._cu_seqlens_q = _frozen(np.concatenate(([0], np.cumsum(queries))))
        self._sequences = Sequences(
            _frozen(tables), _frozen(lengths), _frozen(queries), self._cu_seqlens_q[:-1], _frozen(lengths - queries)
        )
        self._blocks_needed = int(self._sequences.block_tables.max(where=used, initial=-1)) + 1
        self._max_seq_len, self._max_query_len = int(lengths.max(initial=0)), int(queries.max(initial=0))
        self._memo = Memo()

    def _check_fits(self, arg: str, cache: Geometry) -> None:
        if self._block_size != cache.block_size:
            raise ShapeError(arg, f"{arg} has block_size {self._block_size}, but the cache has {cache.block_size}")
        if self._blocks_needed > cache.blocks:
            tables, allowed = self._sequences.block_tables, describe_range("the cache", "blocks", cache.blocks)
            raise BoundsError(
                arg, refuse_first("block_tables", tables, self._used & (tables >= cache.blocks), allowed).reason
            )

    @_Once
    def _owners(self) -> np.ndarray:
        """The sequence of each token."""
        require(f"the positions and slots of a batch of {self._tokens} tokens", self._tokens * _BYTES_PER_TOKEN)
        return np.repeat(np.arange(len(self._sequences.seq_lens)), self._sequences.query_lens)

    @_Once
    def _positions(self) -> np.ndarray:
        shifts = self._sequences.query_offsets - self._sequences.first_queries
        return _frozen(shifts[self._owners] + np.arange(self._tokens))

    @_Once
    def _slots(self) -> Indices:
        held = self._positions >= 0
        entries, offsets = np.divmod(self._positions[held], self._block_size)
        slots = np.full(self._tokens, -1)
        slots[held] = self._sequences.block_tables[self._owners[held], entries] * self._block_size + offsets
        return Indices(_frozen(slots))

    @_Once
    def _readable_slots(self) -> Indices:
        sequences = self._sequences
        if (beyond := sequences.query_offsets < 0).any():
            allowed = f"the sequence has only {sequences.seq_lens[np.argmax(beyond)]} tokens"
            raise BoundsError("slots", refuse_first("query_lens", sequences.query_lens, beyond, allowed).reason)
        return self._slots

    @_Once
    def _writable_slots(self) -> Indices:
        slots = self._readable_slots
        if repeat := find_repeat(slots.values):
            first, second = repeat
            raise OverlapError(
                "slots", f"tokens {first} and {second} of the batch both go to slot {slots.values[first]}"
            )
        return slots

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses of this process, and arrays come back writable.
        return functools.partial(type(self), block_size=self._block_size), (
            self.block_tables,
            self.seq_lens,
            self.query_lens,
        )

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def block_tables(self) -> np.ndarray:
        """`[sequences, max_blocks]`; lists of unequal length are padded with -1."""
        return self._sequences.block_tables.view()

    @property
    def seq_lens(self) -> np.ndarray:
        return self._sequences.seq_lens.view()

    @property
    def query_lens(self) -> np.ndarray:
        return self._sequences.query_lens.view()

    @property
    def cu_seqlens_q(self) -> np.ndarray:
        """`[sequences + 1]`: where each sequence's tokens start, and the number of tokens."""
        return self._cu_seqlens_q.view()

    @property
    def positions(self) -> np.ndarray:
        """Each token's position. With more queries than keys the first are negative."""
        return self._positions.view()

    @property
    def slot_mapping(self) -> np.ndarray:
        """Each token's slot, or -1 at a negative position."""
        return self._slots.values.view()

    @property
    def max_query_len(self) -> int:
        return self._max_query_len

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
