"""What a store holds, and what it evicts next, in SQLite.

Prefixes form trees, and only a leaf is evicted, so a prefix goes from its end. An entry's row is committed before its
file is made, and the file is removed before the row. So whenever a process is killed, the index counts every file.
"""

import collections
import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from numkv.core import forks
from numkv.sequences.store.folder import (
    CHECK_BYTES,
    ENTRY,
    INDEX,
    JOURNAL,
    PARTIAL,
    STATE,
    VERSION,
    Folder,
    entry_name,
    open_private,
)

T = TypeVar("T")
PATIENCE = 20.0  # seconds for which another process may hold the lock
_DISK_BLOCK = 4096
_ROW_BYTES = 640  # more than a row takes in the index, in SQLite's journal and in the folder's list of names
_SCHEMA = (
    "CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT UNIQUE)",
    "CREATE TABLE prefixes (name BLOB PRIMARY KEY, parent BLOB, model INTEGER, tokens INTEGER, used INTEGER,"
    " is_leaf INTEGER) WITHOUT ROWID",
    "CREATE INDEX children ON prefixes (parent)",
    "CREATE INDEX leaves ON prefixes (used) WHERE is_leaf",
    "CREATE TABLE entries (prefix BLOB, part TEXT, nbytes INTEGER, is_lasting INTEGER, is_written INTEGER,"
    " PRIMARY KEY (prefix, part)) WITHOUT ROWID",
    "CREATE TABLE totals (clock INTEGER, nbytes INTEGER, footprint INTEGER)",
    "INSERT INTO totals VALUES (0, 0, 0)",
    f"PRAGMA user_version = {VERSION}",
)
_SHARES = f"""
    SELECT models.name, sum(tokens * has_keys), sum(has_state), sum(nbytes)
    FROM (
        SELECT prefix, max(part != '{STATE}') has_keys, max(part = '{STATE}') has_state, sum(nbytes) nbytes
        FROM entries WHERE is_written GROUP BY prefix
    ) JOIN prefixes ON prefixes.name = prefix JOIN models ON id = model
    GROUP BY model ORDER BY models.name
"""
_IS_LEAF = "NOT EXISTS (SELECT 1 FROM prefixes WHERE parent = :name)"
_OUTSIDE_CAUSES = "BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM"
DAMAGE_ERRORS = sqlite3.DatabaseError, ArithmeticError, AttributeError, TypeError, ValueError  # a row may hold anything
_locks: dict[str, Any] = {}  # by folder


class Share(NamedTuple):
    """What a store holds for one model."""

    model: str
    tokens: int
    states: int
    nbytes: int


def _footprint(nbytes: int) -> int:
    return -(-(nbytes + CHECK_BYTES) // _DISK_BLOCK) * _DISK_BLOCK + _ROW_BYTES


def _lock_of(path: str) -> Any:
    """No connection is open without it: one must not cross a fork, and to close a file is to lose the locks on it."""
    if _locks.setdefault(path, lock := threading.RLock()) is lock:
        forks.hold_during_forks(lock)
    return _locks[path]


def _code_of(error: Exception) -> str:
    """Such as BUSY, if it is one of SQLite's."""
    return getattr(error, "sqlite_errorname", "_").split("_")[1]


class Transaction:
    """The changes that the holder of the lock can make."""

    def __init__(self, folder: Folder, connection: sqlite3.Connection) -> None:
        self._folder, self._execute = folder, connection.execute
        self._execute("BEGIN IMMEDIATE")
        folder.remove(PARTIAL)
        if self._one("PRAGMA user_version") != VERSION:
            for statement in _SCHEMA:
                self._execute(statement)
            self._remove_unlisted(folder.entries(), "its index was missing")
        [(self._clock, self._nbytes, self._footprint)] = self._execute("SELECT * FROM totals")

    def commit(self) -> None:
        totals = self._clock + 1, self._nbytes, self._footprint
        self._execute("UPDATE totals SET clock = ?, nbytes = ?, footprint = ?", totals)
        self._execute("COMMIT")

    def _one(self, query: str, *values: object) -> Any:
        rows = self._execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def _remove_unlisted(self, names: set[str], cause: str) -> None:
        for name in names:
            self._folder.trouble.damaged(cause)
            self._folder.remove(name)

    def has(self, prefix: bytes) -> bool:
        return bool(self._one("SELECT 1 FROM prefixes WHERE name = ?", prefix))

    def add(self, prefixes: Iterable[bytes], parent: bytes | None, model: str, tokens: int) -> None:
        """New prefixes, each of which is so many `tokens` longer than the one before."""
        self._execute("INSERT OR IGNORE INTO models (name) VALUES (?)", (model,))
        row = {"model": self._one("SELECT id FROM models WHERE name = ?", model), "tokens": tokens}
        for name in prefixes:
            values = row | {"name": name, "parent": parent}
            self._execute(f"INSERT INTO prefixes VALUES (:name, :parent, :model, :tokens, 0, {_IS_LEAF})", values)
            self._execute("UPDATE prefixes SET is_leaf = 0 WHERE name = ?", (parent,))
            parent, self._footprint = name, self._footprint + _ROW_BYTES

    def use(self, prefix: bytes) -> None:
        self._clock += 1
        self._execute("UPDATE prefixes SET used = ? WHERE name = ?", (self._clock, prefix))

    def reserve(self, prefix: bytes, part: str, nbytes: int) -> None:
        """Count an entry that is about to be written."""
        if self._execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, 0, 0)", (prefix, part, nbytes)).rowcount:
            self._nbytes += nbytes
            self._footprint += _footprint(nbytes)

    def make_lasting(self, prefix: bytes) -> None:
        self._execute("UPDATE entries SET is_lasting = 1 WHERE prefix = ? AND part = ?", (prefix, STATE))

    def supersede(self, prefix: bytes) -> None:
        """Remove its state, unless that is lasting."""
        self._remove_entries(f"prefix = ? AND part = '{STATE}' AND NOT is_lasting", prefix)

    def is_written(self, prefix: bytes, part: str) -> int | None:
        """None if it is not reserved."""
        return self._one("SELECT is_written FROM entries WHERE prefix = ? AND part = ?", prefix, part)

    def set_written(self, prefix: bytes, part: str, is_written: bool = True) -> None:
        self._execute("UPDATE entries SET is_written = ? WHERE prefix = ? AND part = ?", (is_written, prefix, part))

    def _remove_entries(self, condition: str, prefix: bytes) -> None:
        found = self._execute(f"SELECT part, nbytes FROM entries WHERE {condition}", (prefix,)).fetchall()
        for part, nbytes in found:
            if not ENTRY.fullmatch(name := entry_name(prefix, part)):
                raise sqlite3.DatabaseError("an entry has a wrong name")
            self._folder.remove(name)
            self._nbytes -= nbytes
            self._footprint -= _footprint(nbytes)
        self._execute(f"DELETE FROM entries WHERE {condition}", (prefix,))  # last, so that a full disk has room for it

    def evict(self, max_bytes: int) -> None:
        """Until the data fit, and all that they take on disk is within half of what a store may have beyond that."""
        while self._nbytes > max_bytes or self._footprint > max_bytes + max_bytes // 100 + 2**19:
            oldest = "SELECT name, parent, used FROM prefixes WHERE is_leaf ORDER BY used LIMIT 1"
            [(name, parent, used)] = self._execute(oldest)
            self._remove_entries("prefix = ?", name)
            if not self._execute("DELETE FROM prefixes WHERE name = ?", (name,)).rowcount:
                raise sqlite3.DatabaseError("a prefix is not where it should be")
            self._footprint -= _ROW_BYTES
            inherit = f"UPDATE prefixes SET used = max(used, :used), is_leaf = {_IS_LEAF} WHERE name = :name"
            self._execute(inherit, {"name": parent, "used": used})

    def clear(self) -> None:
        for name in self._folder.entries():  # first, since on a full disk the index cannot change
            self._folder.remove(name)
        for table in "entries", "prefixes", "models":
            self._execute(f"DELETE FROM {table}")
        self._nbytes = self._footprint = 0

    def reconcile(self, was_killed: bool) -> None:
        """Make the index agree with the files. A process that `was_killed` may have been removing some."""
        files = set(os.listdir(self._folder.path))
        listed = dict(self._execute("SELECT lower(hex(prefix)) || '.' || part, is_written FROM entries"))
        self._remove_unlisted(set(filter(ENTRY.fullmatch, files.difference(listed))), "its index lacked some files")
        for name in listed.keys() - files:
            if listed[name]:
                prefix, part = name.split(".")
                self.set_written(bytes.fromhex(prefix), part, False)
                if not was_killed:
                    self._folder.trouble.damaged(f"{name} is missing")
        self._execute("DELETE FROM models WHERE NOT EXISTS (SELECT 1 FROM prefixes WHERE model = id)")
        sizes = collections.Counter(self._execute("SELECT nbytes FROM entries")).items()
        self._nbytes = sum(nbytes * count for [nbytes], count in sizes)
        self._footprint = sum(_footprint(nbytes) * count for [nbytes], count in sizes)
        self._footprint += _ROW_BYTES * self._one("SELECT count(*) FROM prefixes")


class Index:
    """It connects for each transaction, so it holds nothing open, and notices a file that was replaced."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path, self._lock = folder, folder.path_of(INDEX), _lock_of(folder.path)

    def _connect(self, patience: float) -> contextlib.closing[sqlite3.Connection]:
        return contextlib.closing(sqlite3.connect(self._path, timeout=patience, isolation_level=None))

    def change(self, change: Callable[[Transaction], T], patience: float | None = None) -> T:
        """An index that turns out to be damaged is replaced by an empty one."""
        patience = PATIENCE if patience is None else patience
        with self._lock:
            try:
                return self._change(change, patience)
            except DAMAGE_ERRORS as error:
                is_writable = os.access(self._path, os.W_OK) and os.access(self._folder.path, os.W_OK)
                if _code_of(error) in _OUTSIDE_CAUSES or not is_writable:
                    raise
                self._folder.trouble.damaged(f"{INDEX}: {error}")
            os.truncate(self._path, 0)  # Other processes' locks are on this very file.
            return self._change(change, patience)

    def _change(self, change: Callable[[Transaction], T], patience: float) -> T:
        with open(self._path, "ab", opener=open_private) as file:  # SQLite would let others read it
            is_new = not file.tell()
        with self._connect(patience) as connection:
            connection.execute("PRAGMA synchronous = OFF")  # What a power cut damages is noticed, and is a miss.
            if is_new:
                connection.execute("PRAGMA auto_vacuum = FULL")
            result = change(transaction := Transaction(self._folder, connection))
            transaction.commit()
            return result

    def open(self, max_bytes: int) -> None:
        """Repair what happened while no process looked, and shrink to fit. If another is writing, that can wait."""
        was_killed = self._folder.has(JOURNAL)

        def repair(transaction: Transaction) -> None:
            transaction.reconcile(was_killed)
            transaction.evict(max_bytes)

        try:
            self.change(repair, PATIENCE / 10)
        except (OSError, sqlite3.Error) as error:
            if _code_of(error) != "BUSY":
                self._folder.trouble.unwritable(error)

    def shares(self) -> list[Share]:
        with self._lock:
            if not self._folder.has(INDEX):
                return []
            with self._connect(PATIENCE) as connection:
                is_empty = not connection.execute("SELECT 1 FROM sqlite_master").fetchall()
                return [] if is_empty else [Share(*row) for row in connection.execute(_SHARES)]
