"""What ties one cache to a store: it hands published blocks to the writer, and brings stored ones into the pool.

Every method but `flush` runs under the manager's lock. It keeps no reference to the manager, so that a cache which is
dropped gives its memory back as soon as its blocks are written.
"""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from numkv.sequences.blocks.hits import Search
from numkv.sequences.blocks.prefixes import is_portable
from numkv.sequences.blocks.record import Record
from numkv.sequences.blocks.size_class import SizeClass
from numkv.sequences.manager import Manager
from numkv.sequences.storage.memory import Arena
from numkv.sequences.store.entries import Naming, codecs_of
from numkv.sequences.store.folder import STATE, Folder, entry_name
from numkv.sequences.store.index import Transaction
from numkv.sequences.store.writer import Job, Source, Write, Writer

_STORED = -1  # in place of a block that only the store has


class _Need(NamedTuple):
    """A block or state of a hit. `number` is its block's in the prompt."""

    kind: SizeClass
    number: int
    block: int


class Link:
    def __init__(self, folder: Folder, max_bytes: int, model: str, manager: Manager, memory: Arena) -> None:
        self._folder, self._journal, self._block_size = folder, manager.journal, manager.block_size
        self._naming, self._codecs = Naming(model, manager.layout), codecs_of(manager.layout, memory)
        lag = (manager.recent // manager.block_size + 2) * any(group.is_rounded for group in manager.groups)
        self.writer = Writer(folder, max_bytes, self._naming, lag if manager.full_groups else None)
        self.is_open = True
        # By part and key. A job is dropped from here when it is done.
        self._writes: weakref.WeakValueDictionary[tuple[str, bytes], Write] = weakref.WeakValueDictionary()
        self._uses: weakref.WeakValueDictionary[bytes, Job] = weakref.WeakValueDictionary()

    def flush(self) -> None:
        self.writer.flush()
        self._folder.trouble.report()

    def _serves(self, record: Record) -> bool:
        return self.is_open and is_portable(record.digest_after(0))

    def _name(self, kind: SizeClass, digest: bytes) -> str:
        return entry_name(self._naming.prefix(digest), self._codecs[kind.number].part)

    def _submit(self, job: Job) -> None:
        self._journal.note(self.writer.finish, job)
        self.writer.jobs[job] = True

    # ---- Writing

    def _waiting(self, kind: SizeClass, key: bytes) -> Write | None:
        write = self._writes.get((self._codecs[kind.number].part, key))
        return None if write is None or write.is_done else write

    def offer(self, record: Record, blocks: Iterable[tuple[SizeClass, int, int]], is_lasting: bool) -> None:
        """Have these written: each is a size class, a block's number in the sequence, and the published block."""
        for kind, number, block in sorted(blocks, key=lambda each: each[1]) if self._serves(record) else ():
            codec, key = self._codecs[kind.number], kind.index.keys[block]
            lasts = is_lasting and codec.part == STATE
            if (earlier := self._waiting(kind, key)) is None:
                write = Write(codec, Source(block, kind.places.item(block)), record.digests, number + 1, lasts)
                self._submit(write)
                self._writes[codec.part, key] = write
            elif lasts and not earlier.is_lasting:
                self._use(record.digest_after(number + 1))
        self.writer.wake()

    def _use(self, digest: bytes) -> None:
        if (earlier := self._uses.get(digest)) is not None:
            self.writer.finish(earlier)
        self._submit(job := Job(functools.partial(_use, self._naming.prefix(digest))))
        self._uses[digest] = job

    def used(self, manager: Manager, record: Record) -> None:
        """A sequence starts with this prefix. What the store has lost of it meanwhile is written again."""
        if not self._serves(record) or not record.offered:
            return
        held = []
        for group, [holding] in zip(manager.groups, record.holdings, strict=True):
            numbered = enumerate(holding.blocks.tolist(), holding.dropped // self._block_size)
            held += [(group.serving(number), number, block) for number, block in numbered]
        if manager.states is not None and record.recurrence.current is not None:
            held.append((manager.states.blocks, record.offered - 1, record.recurrence.current))
        lost = [
            (kind, number, block)
            for kind, number, block in held
            if number < record.offered
            and kind.index.keys.get(block) == record.key_of(number, self._block_size)
            and not self._folder.has(self._name(kind, record.digest_after(number + 1)))
        ]
        self._use(record.digest_after(record.offered))
        self.offer(record, lost, is_lasting=True)

    def superseded(self, kind: SizeClass, key: bytes) -> None:
        """A state that was reached while generating makes way for a later one."""
        if (write := self._waiting(kind, key)) is not None:
            self.writer.finish(write)
        if self.is_open and (write is None or write.is_noted):
            prefix = self._naming.prefix(hashlib.sha256(key).digest())
            self._submit(Job(functools.partial(Transaction.supersede, prefix=prefix)))

    def leaving(self, kind: SizeClass, blocks: Iterable[int]) -> None:
        """Published blocks are about to be forgotten. One that is not written yet needs an equal, or a wait."""
        needed = []
        for block in blocks if self.writer.jobs else ():
            write = self._waiting(kind, key := kind.index.keys[block])
            if write is None or write.source.block != block:
                continue
            if (equal := kind.index.find(key, (block,))) is None:
                needed.append(write)
            else:
                self._journal.assign(write, "source", Source(equal, kind.places.item(equal)))
        self.writer.hurry(needed)

    def moved(self, kind: SizeClass) -> None:
        """Some blocks were copied to new places, and are still at their old ones too."""
        codec = self._codecs.get(kind.number)
        for write in self.writer.jobs.copy():
            if isinstance(write, Write) and write.codec is codec:
                block, place = write.source
                if kind.places.item(block) != place:
                    self._journal.assign(write, "source", Source(block, kind.places.item(block)))

    # ---- Reading

    def match(self, manager: Manager, record: Record) -> int:
        """The length of the hit that `load` would make possible, if that needs the store."""
        return self._attempt(manager, record, self._check)[0]

    def load(self, manager: Manager, record: Record) -> int:
        """Make cached blocks of all that the pool lacks of the longest hit. Nothing may come before in the change.

        Returns how many tokens the attention layers have, here or in the store.
        """
        return self._attempt(manager, record, functools.partial(self._load, manager))[1]

    def _attempt(
        self, manager: Manager, record: Record, fetch: Callable[[Search, list[_Need]], str | None]
    ) -> tuple[int, int]:
        """`fetch` returns the name of an entry that turned out a miss, and then a shorter hit is tried."""
        misses: set[str] = set()

        def find(kind: SizeClass, digest: bytes) -> int | None:
            if (name := self._name(kind, digest)) in misses or not self._folder.has(name):
                return None
            # After several misses every file is checked, since a search for each damaged one would take quadratic time.
            return _STORED if len(misses) < 2 or self._folder.is_whole(name, self._codecs[kind.number].nbytes) else None

        while self._serves(record):
            search = manager.search(record, find)
            count, needs = _longest_that_fits(manager, search, record.length // self._block_size)
            if not any(need.block == _STORED for need in needs) or (missed := fetch(search, needs)) is None:
                self._folder.trouble.report()
                return count * self._block_size, search.attended * self._block_size
            misses.add(missed)
        return 0, 0

    def _check(self, search: Search, needs: list[_Need]) -> str | None:
        for kind, number, block in needs:
            name = self._name(kind, search.digests[number])
            if block == _STORED and not self._folder.is_whole(name, self._codecs[kind.number].nbytes):
                return name
        return None

    def _load(self, manager: Manager, search: Search, needs: list[_Need]) -> str | None:
        stored, classes = [need for need in needs if need.block == _STORED], manager.pool.classes
        counts = [sum(need.kind is kind for need in stored) for kind in classes]
        found = [
            (kind, np.array([need.block for need in needs if need.kind is kind and need.block != _STORED], np.int64))
            for kind in classes
        ]
        manager.make_room(counts, sparing=found)
        taken = [kind.take(count) for kind, count in zip(classes, counts, strict=True)]
        fresh, missed = [iter(blocks.tolist()) for blocks in taken], None
        for kind, number, _ in stored:
            codec, name = self._codecs[kind.number], self._name(kind, search.digests[number])
            if (data := self._folder.read(name, codec.nbytes)) is None:
                missed = name
                break
            codec.copy_in(kind.places.item(block := next(fresh[kind.number])), data)
            kind.publish(search.keys[number], block)
        for kind, blocks in zip(classes, taken, strict=True):
            kind.release(blocks)
        if missed is not None:
            self._journal.settle()  # since the next attempt makes room again
        return missed


def _use(prefix: bytes, transaction: Transaction) -> None:
    transaction.use(prefix)
    transaction.make_lasting(prefix)


def _longest_that_fits(manager: Manager, search: Search, least: int) -> tuple[int, list[_Need]]:
    """The blocks in the longest hit beyond `least` for which the pool has room, and what that needs, in order."""
    pool, size, fixed = manager.pool, manager.block_size, manager.fixed_states

    def is_free(kind: SizeClass, block: int | None) -> bool:
        return block is not None and (block == _STORED or not kind.holders.item(block))

    free = [  # by group, how many of the first blocks a hit would take from the free ones
        [0, *itertools.accumulate(is_free(group.serving(at), block) for at, block in enumerate(found))]
        for group, found in zip(manager.groups, search.found, strict=True)
    ]
    for count, state in itertools.takewhile(lambda end: end[0] > least, reversed(search.ends)):
        counts = [0] * len(pool.classes)
        # A hit is found by its last block, even under a window of one token, which does not read it.
        firsts = [min(each.first_needed(count * size) // size, count - 1) for each in manager.groups]
        for group, own, first in zip(manager.groups, free, firsts, strict=True):
            second = max(first, 1)
            counts[group.serving(0).number] += own[second] - own[first]
            counts[group.serving(1).number] += own[count] - own[second]
        counts[-1] += is_free(pool.classes[-1], state)
        if pool.lacking(counts, fixed) <= 0:
            needs = [
                _Need(group.serving(at), at, found[at])  # type: ignore[arg-type]
                for group, found, first in zip(manager.groups, search.found, firsts, strict=True)
                for at in range(first, count)
            ]
            needs += [] if state is None else [_Need(pool.classes[-1], count - 1, state)]
            return count, sorted(needs, key=lambda need: need.number)
    return 0, []
