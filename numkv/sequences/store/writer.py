"""The thread that writes one cache's blocks to a store. It lives only while it has work, and an exit waits for it.

The cache's threads may be interrupted anywhere, so they share no lock with it.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from numkv.core import forks
from numkv.sequences.blocks.history import History
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.store.entries import Codec, Naming
from numkv.sequences.store.folder import Folder, entry_name
from numkv.sequences.store.index import Index, Transaction

_BATCH_JOBS, _BATCH_BYTES = 64, 2**22  # for one transaction
_LONGEST_GAP = 1024  # blocks between two states that still count as one prefix


class Source(NamedTuple):
    """Where a block is. Before that memory is used for anything else, its job gets another source, or is done."""

    block: int
    place: int


class Job:
    """It is `noted` in the index in its turn. If it is a `Write`, its file can then be made at any time."""

    def __init__(self, note: Callable[[Transaction], None] | None = None) -> None:
        self.note, self.is_noted, self.is_done = note, False, False
        self.gate = threading.Lock()  # opens when it is done
        self.gate.acquire()


class Write(Job):
    """The entry that ends after `count` blocks of a sequence with these `digests`."""

    def __init__(self, codec: Codec, source: Source, digests: History, count: int, is_lasting: bool) -> None:
        super().__init__()
        self.codec, self.source, self.digests, self.count, self.is_lasting = codec, source, digests, count, is_lasting
        self.is_urgent = False

    def copy(self) -> np.ndarray | None:
        """None if it was withdrawn."""
        while not self.is_done:
            data = self.codec.copy_out((source := self.source).place)
            if self.source is source and not self.is_done:
                return data
        return None


class Writer:
    """Where a hit needs every block, `lag` is how many of them may be offered only after a later entry."""

    def __init__(self, folder: Folder, max_bytes: int, naming: Naming, lag: int | None) -> None:
        self._folder, self._index, self._max_bytes = folder, Index(folder), max_bytes
        self._naming, self._lag = naming, lag
        self.jobs: dict[Job, bool] = {}  # in their order, until they are done
        self._turn, self._is_hurried = threading.Lock(), False
        self._patience: float | None = None  # short after a failure, so that steps wait out a stuck lock only once
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._turn = threading.Lock()

    def wake(self) -> None:
        if self.jobs and not self._turn.locked():
            try:
                threading.Thread(target=self._work, name="numkv-store", daemon=False).start()
            except RuntimeError:  # Python is exiting, or the system has no more threads
                self._work()

    def finish(self, job: Job) -> None:
        """Whether it was done or not."""
        job.is_done = True
        if self.jobs.pop(job, False):
            job.gate.release()

    def wait(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            while not job.is_done:
                self.wake()
                if job.gate.acquire(timeout=0.1):
                    job.gate.release()

    def hurry(self, writes: list[Write]) -> None:
        """Write these before all others, and wait for them."""
        for write in writes:
            write.is_urgent = self._is_hurried = True
        self.wait(writes)

    def flush(self) -> None:
        self.wait(self.jobs.copy())

    # ---- In the thread

    def _work(self) -> None:
        while self.jobs and self._turn.acquire(blocking=False):
            try:
                self._is_hurried = False
                self._round(list(self.jobs.copy()))
                self._patience = None
            except Exception as error:
                self._folder.trouble.unwritable(error)
                self._patience = 0.1
                for job in self.jobs.copy():
                    self.finish(job)
            finally:
                self._turn.release()

    def _round(self, jobs: list[Job]) -> None:
        new = [job for job in jobs if not job.is_noted]
        for first in range(0, len(new), _BATCH_JOBS):
            self._index.change(functools.partial(self._note, new[first : first + _BATCH_JOBS]), self._patience)
        for job in jobs:
            if job.is_done or not isinstance(job, Write):
                self.finish(job)
        writes = [job for job in jobs if isinstance(job, Write) and not job.is_done]
        queue = deque([each for each in writes if each.is_urgent] or writes)
        while queue and not self._is_hurried:
            batch: dict[Write, np.ndarray] = {}
            nbytes = 0
            while queue and len(batch) < _BATCH_JOBS and nbytes < _BATCH_BYTES:
                if (data := queue[0].copy()) is not None:
                    batch[queue[0]], nbytes = data, nbytes + len(data)
                queue.popleft()
            for write in self._index.change(functools.partial(self._write, batch), self._patience):
                self.finish(write)

    def _prefix(self, write: Write, count: int) -> bytes:
        return self._naming.prefix(write.digests.read(count * DIGEST_BYTES, (count + 1) * DIGEST_BYTES))

    def _note(self, jobs: list[Job], transaction: Transaction) -> None:
        for job in jobs:
            job.is_noted = True
            if job.note is not None and not job.is_done:
                job.note(transaction)
            elif isinstance(job, Write) and not job.is_done:
                self._reserve(job, transaction)
        transaction.evict(self._max_bytes)

    def _reserve(self, write: Write, transaction: Transaction) -> None:
        """With the prefixes that lead to it, which need not have entries. One that no hit could reach is left out."""
        if write.codec.nbytes > self._max_bytes:
            self._folder.trouble.note("is too small", f"an entry takes {write.codec.nbytes} bytes")
            return
        new: list[bytes] = []
        parent = None
        for count in range(write.count, 0, -1):
            if transaction.has(prefix := self._prefix(write, count)):
                parent = prefix
                break
            if len(new) > (_LONGEST_GAP if self._lag is None else self._lag):
                if self._lag is not None:
                    return
                new, parent = new[:1], new[1]
                break
            new.append(prefix)
        transaction.add(reversed(new), parent, self._naming.model, self._naming.block_size)
        transaction.use(prefix := self._prefix(write, write.count))
        transaction.reserve(prefix, write.codec.part, write.codec.nbytes)
        if write.is_lasting:
            transaction.make_lasting(prefix)

    def _write(self, batch: dict[Write, np.ndarray], transaction: Transaction) -> list[Write]:
        """Returns those that it got to."""
        done = []
        for write, data in batch.items():
            prefix, part = self._prefix(write, write.count), write.codec.part
            if (was_written := transaction.is_written(prefix, part)) is not None:
                if not self._folder.is_whole(name := entry_name(prefix, part), len(data)):
                    if was_written and not self._folder.has(name):
                        self._folder.trouble.damaged(f"{name} is missing")
                    self._folder.write(name, data)
                transaction.set_written(prefix, part)
            done.append(write)
            if self._is_hurried:
                break
        return done
