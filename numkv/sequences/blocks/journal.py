"""All-or-nothing changes to plain Python state, even if KeyboardInterrupt arrives between any two bytecodes."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from numkv.core import forks
from numkv.core.errors import NumKVError

T = TypeVar("T")


def _discard_all(table: dict[Any, Any], keys: Iterable[Any]) -> None:
    list(map(table.pop, keys, itertools.repeat(None)))


class Journal:
    """Before each write, a change notes how to undo it.

    An undo restores a value and never adjusts one, so it is right whether or not its write happened, and however
    often it runs. A single store commits the change. A rollback that is itself interrupted is finished by the next run.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.forks = 0  # how many lie between the process that made it and this one
        self._undos: list[tuple[Any, ...]] | None = None
        self._latest: Any = None  # the generator in which the latest change ran
        forks.renew_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def is_idle(self) -> bool:
        """Whether no change is running or half undone, so that the holder of the lock may read the state."""
        return self._undos is None

    def run(self, change: Callable[..., T], *args: object) -> T:
        # Python knows whether a generator is running. A flag could not tell, since clearing it can be interrupted.
        def running() -> Iterator[T]:
            yield self._run_in(generator, change, args)

        with self.lock:
            generator = running()
            [result] = generator
            return result

    def _run_in(self, generator: Any, change: Callable[..., T], args: tuple[object, ...]) -> T:
        if self._latest is not None and self._latest.gi_running:
            raise NumKVError("a KVCache cannot be used from a finaliser or signal handler that interrupts it")
        self._latest = generator
        if self._undos is not None:
            self._roll_back()
        try:
            self._undos = []
            result = change(*args)
            self._undos = None
        except BaseException:
            self._roll_back()
            raise
        return result

    def after_fork(self) -> None:
        """A thread that was left behind counts as interrupted, so the next run undoes its change."""
        self.forks += 1
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock, self._latest = threading.RLock(), None

    def _roll_back(self) -> None:
        while self._undos:
            undo, *args = self._undos[-1]
            undo(*args)
            self._undos.pop()
        self._undos = None

    def settle(self) -> None:
        """Commit what the running change has done so far."""
        self._undos = []

    def note(self, *undo: Any) -> None:
        """A function and its arguments."""
        self._undos.append(undo)  # type: ignore[union-attr]

    def put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if key in table:
            self._undos.append((table.__setitem__, key, table[key]))  # type: ignore[union-attr]
        else:
            self.note(table.pop, key, None)
        table[key] = value

    def remove(self, table: dict[Any, Any], key: Any) -> None:
        self.note(table.__setitem__, key, table[key])
        del table[key]

    def add_all(self, table: dict[Any, Any], new: dict[Any, Any]) -> None:
        """None of their keys is in the table."""
        self.note(_discard_all, table, new)
        table.update(new)

    def remove_all(self, table: dict[Any, Any], keys: list[Any]) -> None:
        self.note(table.update, dict(zip(keys, map(table.__getitem__, keys), strict=True)))
        _discard_all(table, keys)

    def write(self, array: Any, indices: Any, values: Any) -> None:
        self.note(array.__setitem__, indices, array[indices])
        array[indices] = values

    def assign(self, holder: object, name: str, value: Any) -> None:
        self._undos.append((setattr, holder, name, getattr(holder, name)))  # type: ignore[union-attr]
        setattr(holder, name, value)

    def replace_tail(self, stack: list[Any], start: int, tail: list[Any]) -> None:
        self.note(stack.__setitem__, slice(start, None), stack[start:])
        stack[start:] = tail
