"""Which sequence holds which blocks. Every method runs inside `Manager.atomically`."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, OutOfBlocksError
from numkv.sequences.allocation import Append, MostKept, as_append, plan_allocation
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import DIGEST_BYTES, chain
from numkv.sequences.layers import Layers
from numkv.sequences.record import TOKEN_BYTES, Record, blocks_for, window_start

T = TypeVar("T")


class Reservation(NamedTuple):
    """What the open step holds. Records change only when it commits."""

    appends: list[Append]
    tables: dict[Hashable, tuple[int, ...]]
    taken: list[int]
    spare: list[int]
    outgrown: list[int]  # last blocks that were copied
    pinned: set[int]
    is_abandoned: Callable[[], bool]


class Manager:
    def __init__(self, layers: Layers, window: int | None, prefix_caching: bool, most_kept: MostKept | None) -> None:
        self.layers, self.window = layers, window
        self.block_size = layers.caches[0].block_size
        self.journal = Journal()
        self.pool = BlockPool(layers.caches[0].num_blocks, self.journal)
        self.records: dict[Hashable, Record] = {}
        self.open: Reservation | None = None
        self.prompt_tokens = self.hit_tokens = 0
        self._prefix_caching, self._most_kept = prefix_caching, most_kept

    def atomically(self, change: Callable[..., T], *args: object) -> T:
        return self.journal.run(functools.partial(self._after_tidying, change, args))

    def _after_tidying(self, change: Callable[..., T], args: tuple[object, ...]) -> T:
        self.tidy()
        return change(*args)

    def tidy(self) -> None:
        """Give back the blocks of a step that will never commit."""
        if self.open is not None and self.open.is_abandoned():
            self.pool.release(self.open.taken)
            self.journal.assign(self, "open", None)
            self.journal.settle()

    # ---- Looking up

    def has(self, seq: Hashable, arg: str = "seq") -> bool:
        try:
            return seq in self.records
        except TypeError:
            raise DTypeError(arg, f"{arg} is a {type(seq).__name__}, but a sequence's id must be hashable") from None

    def get(self, seq: Hashable, arg: str = "seq") -> Record:
        if not self.has(seq, arg):
            raise InvalidArgumentError(arg, f"{arg} names {seq!r}, but the cache has no such sequence")
        return self.records[seq]

    def get_idle(self, seq: Hashable) -> Record:
        record = self.get(seq)
        if self.open is not None and seq in self.open.tables:
            raise InvalidArgumentError("seq", f"seq is {seq!r}, which is in the open step: end the step first")
        return record

    def check_new(self, seq: Hashable, arg: str) -> None:
        if self.has(seq, arg):
            raise InvalidArgumentError(arg, f"{arg} is {seq!r}, but the cache already has that sequence")

    # ---- Sequences

    def add(self, seq: Hashable, prompt: bytes, salt: bytes, least_computed: int) -> int:
        self.check_new(seq, "seq")
        length = len(prompt) // TOKEN_BYTES
        record = Record(prompt, salt, prompt_end=length)
        if self._prefix_caching:
            record = self._longest_hit(record, max(length - least_computed, 0))
        self.pool.hold(record.blocks)
        self.journal.put(self.records, seq, record)
        self.journal.assign(self, "prompt_tokens", self.prompt_tokens + length)
        self.journal.assign(self, "hit_tokens", self.hit_tokens + record.length)
        return record.length

    def _longest_hit(self, record: Record, most: int) -> Record:
        """Under a sliding window, only the blocks that the next token sees have to be there."""
        size, pinned = self.block_size, () if self.open is None else self.open.pinned
        digests, blocks, hit, first_present = [record.digests], [], 0, 0
        for key, digest in chain(record.digests, record.tokens[: most * TOKEN_BYTES], size * TOKEN_BYTES):
            block = self.pool.index.find(key, but=pinned)
            digests.append(digest)
            blocks.append(-1 if block is None else block)
            if block is None:
                if self.window is None:
                    break
                first_present = len(blocks)
            elif window_start(len(blocks) * size, self.window) >= first_present * size:
                hit = len(blocks)
        first = window_start(hit * size, self.window) // size
        return record._replace(
            digests=b"".join(digests[: hit + 1]),
            length=hit * size,
            blocks=tuple(blocks[first:hit]),
            dropped=first * size,
        )

    def fork(self, seq: Hashable, new_seq: Hashable) -> None:
        record = self.get_idle(seq)
        self.check_new(new_seq, "new_seq")
        self.pool.hold(record.blocks)
        self.journal.put(self.records, new_seq, record)

    def free(self, seq: Hashable) -> None:
        self.pool.release(self.get_idle(seq).blocks)
        self.journal.remove(self.records, seq)

    def truncate(self, seq: Hashable, length: int) -> None:
        record = self.get_idle(seq)
        if not 0 <= length <= record.length:
            raise BoundsError("length", f"length is {length}, but must be from 0 to the sequence's {record.length}")
        if length < record.compacted_at:
            reason = f"the sequence was compacted at {record.compacted_at} tokens, and only later ones can be dropped"
            raise BoundsError("length", f"length is {length}, but {reason}")
        if self.window is not None and window_start(length, self.window) < record.dropped:
            least = record.dropped + self.window - 1
            raise BoundsError("length", f"length is {length}, but its window was released: the least is {least}")
        if not (removed := record.length - length):
            return
        count = blocks_for(length - record.dropped, self.block_size)
        self.pool.release(record.blocks[count:])
        record = record._replace(
            tokens=record.tokens[: length * TOKEN_BYTES],
            digests=record.digests[: (1 + length // self.block_size) * DIGEST_BYTES],
            length=length,
            blocks=record.blocks[:count],
            masked_from=None if record.masked_from is None or record.masked_from >= length else record.masked_from,
            queries=tuple(queries[:-removed] for queries in record.queries),
        )
        self.journal.put(self.records, seq, record)

    def compact(self, seq: Hashable, indices: np.ndarray) -> None:
        """Keep the held tokens `indices` `[layers, G, n]`.

        The old blocks are released before the new ones are taken. So with room to spare they stay cached, and in a
        full pool the sequence is compacted within them.
        """
        record, size, count = self.records[seq], self.block_size, indices.shape[2]
        if count == record.held:
            return
        unmoved = int((indices == np.arange(count)).all(axis=(0, 1)).sum())  # ascending, so these lead
        staying = blocks_for(count, size) if unmoved == count else unmoved // size
        available = self.pool.available
        self.pool.release(record.blocks[staying:])
        if (moving := blocks_for(count, size) - staying) > self.pool.available:
            raise OutOfBlocksError(moving - (self.pool.available - available), available)
        if targets := self.pool.take(moving):
            sources = self.layers.slots(record.blocks, record.held)[indices[..., staying * size :]]
            self.layers.compact(sources, targets, self.journal)
        blocks = (*record.blocks[:staying], *targets)
        record = record._replace(blocks=blocks, dropped=record.length - count, compacted_at=record.length)
        self.journal.put(self.records, seq, record)

    def take_empty(self, count: int) -> list[int]:
        """Blocks that can be written with no undo. What is evicted for them stays so, and nothing may come before."""
        self.pool.make_room(count)
        self.journal.settle()
        return self.pool.take(count)

    def store(self, seq: Hashable, record: Record) -> None:
        """Make `record`, whose blocks are held and written, the sequence's."""
        size = self.block_size
        if self._prefix_caching and not record.compacted_at and not record.dropped % size:
            record = self._publish(record)
        if (passed := (window_start(record.length, self.window) - record.dropped) // size) > 0:
            self.pool.release(record.blocks[:passed])
            record = record._replace(blocks=record.blocks[passed:], dropped=record.dropped + passed * size)
        self.journal.put(self.records, seq, record)

    def _publish(self, record: Record) -> Record:
        size, offered = self.block_size, len(record.digests) // DIGEST_BYTES - 1
        servable = record.length if record.masked_from is None else record.masked_from
        if servable // size <= offered:
            return record
        tokens, digests = record.tokens[offered * size * TOKEN_BYTES : servable * TOKEN_BYTES], [record.digests]
        keys = chain(record.digests[-DIGEST_BYTES:], tokens, size * TOKEN_BYTES)
        for entry, (key, digest) in enumerate(keys, offered - record.dropped // size):
            digests.append(digest)
            if entry >= 0:
                self.pool.publish(key, record.blocks[entry])
        return record._replace(digests=b"".join(digests))

    # ---- Steps

    def appends(self, tokens: Mapping[Hashable, bytes]) -> list[Append]:
        return [as_append(seq, self.get(seq, "tokens"), new) for seq, new in tokens.items()]

    def check_step(self, tokens: Mapping[Hashable, bytes]) -> list[Append]:
        if self.open is not None:
            raise InvalidArgumentError("tokens", "another step is open, but a cache runs one step at a time")
        return self.appends(tokens)

    def blocks_needed(self, tokens: Mapping[Hashable, bytes]) -> int:
        return plan_allocation(self.appends(tokens), self.pool, self.block_size, self._most_kept).needed

    def reserve(self, tokens: Mapping[Hashable, bytes], is_abandoned: Callable[[], bool]) -> Reservation:
        appends = self.check_step(tokens)
        plan = plan_allocation(appends, self.pool, self.block_size, self._most_kept)
        taken = self.take_empty(plan.needed)
        for block in plan.reclaimed:
            self.pool.index.forget(block)
        fresh, tables, outgrown, copies = iter(taken), {}, [], []
        for index, (append, growth) in enumerate(zip(appends, plan.growth, strict=True)):
            table = append.record.blocks
            if index in plan.copying:
                outgrown.append(table[-1])
                copies.append(next(fresh))
                table = (*table[:-1], copies[-1])
            tables[append.seq] = (*table, *itertools.islice(fresh, growth)) if growth else table
        if copies:
            self.layers.copy_blocks(outgrown, copies)
        reservation = Reservation(appends, tables, taken, list(fresh), outgrown, plan.pinned, is_abandoned)
        self.journal.assign(self, "open", reservation)
        return reservation

    def commit(
        self,
        reservation: Reservation,
        masked: bool,
        queries: Mapping[Hashable, tuple[np.ndarray, ...]],
        selections: Mapping[Hashable, np.ndarray],
    ) -> None:
        self.pool.release(reservation.outgrown + reservation.spare)
        for append in reservation.appends:
            seq, record, tokens, count = append
            record = record._replace(
                tokens=record.tokens + tokens[len(record.tokens) - record.length * TOKEN_BYTES :],
                length=record.length + count,
                blocks=reservation.tables[seq],
                masked_from=record.length if masked and record.masked_from is None else record.masked_from,
                prompt_end=0 if append.completes_prompt else record.prompt_end,
                queries=queries.get(seq, ()),
            )
            self.store(seq, record)
        for seq, indices in selections.items():
            self.compact(seq, indices)
        self.journal.assign(self, "open", None)
