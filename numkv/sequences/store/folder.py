"""A store's files, each of which is whole or a miss, and the trouble that they gave."""

import contextlib
import functools
import itertools
import os
import re
import zlib

import numpy as np

from numkv.core.errors import FormatError, InvalidArgumentError
from numkv.sequences.steps.outliers import warn

VERSION = 1
INDEX = f"index-{VERSION}.sqlite3"
JOURNAL = f"{INDEX}-journal"
PARTIAL = "entry.partial"
STATE = "state"  # the part that is no group's
CHECK_BYTES = 4
ENTRY = re.compile(rf"[0-9a-f]{{64}}\.([0-9]+|{STATE})")
_NO_ENTRIES = {INDEX, JOURNAL, PARTIAL, "lost+found", ".DS_Store"}  # the system makes the last two
_MOST_REMEMBERED = 2**16

open_private = functools.partial(os.open, mode=0o600)


def entry_name(prefix: bytes, part: str) -> str:
    return f"{prefix.hex()}.{part}"


def _check_of(name: str, data: np.ndarray) -> bytes:
    """It covers the name, so that no file passes for another."""
    return zlib.crc32(data.data, zlib.crc32(name.encode())).to_bytes(CHECK_BYTES, "little")


def _signature(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_size, status.st_mtime_ns))


class Trouble:
    """Any thread notes it. A caller's thread reports the first of each kind."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._first: dict[str, list[str]] = {}  # by kind, the message until it is reported

    def note(self, kind: str, cause: object) -> None:
        self._first.setdefault(kind, [f"the prefix store {self._path} {kind}: {cause}"])

    def damaged(self, cause: object) -> None:
        self.note("was damaged, so some prefixes will be computed again", cause)

    def unwritable(self, cause: object) -> None:
        self.note("cannot be written, so new prefixes are not kept", cause)

    def report(self) -> None:
        for unreported in self._first.copy().values():
            with contextlib.suppress(IndexError):
                warn(unreported.pop())


class Folder:
    def __init__(self, path: str) -> None:
        self.path, self.trouble = path, Trouble(path)
        self._sound: dict[str, int] = {}  # the signatures of files that were last seen whole

    def path_of(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}"

    def entries(self) -> set[str]:
        return set(filter(ENTRY.fullmatch, os.listdir(self.path)))

    def nbytes(self) -> int:
        """Of the entries' data. It needs no index, so it waits for no lock."""
        total = 0
        for name in self.entries() if os.path.isdir(self.path) else ():
            with contextlib.suppress(FileNotFoundError):
                total += max(os.stat(self.path_of(name)).st_size - CHECK_BYTES, 0)
        return total

    def check_is_store(self) -> None:
        others = sorted(set(itertools.filterfalse(ENTRY.fullmatch, os.listdir(self.path))) - _NO_ENTRIES)
        for later in filter(None, (re.fullmatch(r"index-([0-9]+)\.sqlite3", name) for name in others)):
            raise FormatError(f"{self.path} is a store of version {later[1]}, but this numkv reads version {VERSION}")
        if others:
            reason = f"which holds {others[0]!r}, but a store needs a folder of its own"
            raise InvalidArgumentError("folder", f"folder is {self.path}, {reason}")

    def has(self, name: str) -> bool:
        return os.access(self.path_of(name), os.F_OK)

    def read(self, name: str, nbytes: int) -> np.ndarray | None:
        """An entry's data, if it is whole."""
        contents = np.empty(nbytes + CHECK_BYTES, np.uint8)
        self._sound.pop(name, None)
        try:
            with open(self.path_of(name), "rb") as file:
                status, count = os.fstat(file.fileno()), file.readinto(contents.data)
        except FileNotFoundError:  # it was evicted just now
            return None
        except OSError as error:
            self.trouble.note("cannot be read, so some prefixes will be computed again", error)
            return None
        data = contents[:nbytes]
        if not count == status.st_size == len(contents) or contents[nbytes:].tobytes() != _check_of(name, data):
            self.trouble.damaged(f"{name} has the wrong {'checksum' if status.st_size == len(contents) else 'size'}")
            return None
        self._remember(name, status)
        return data

    def is_whole(self, name: str, nbytes: int) -> bool:
        """It reads a file only if that has changed since it was last seen whole."""
        try:
            signature = _signature(os.stat(self.path_of(name)))
        except OSError:
            return False
        return self._sound.get(name) == signature or self.read(name, nbytes) is not None

    def _remember(self, name: str, status: os.stat_result) -> None:
        if len(self._sound) >= _MOST_REMEMBERED:
            self._sound.clear()
        self._sound[name] = _signature(status)

    # ---- Only for the holder of the index's lock

    def write(self, name: str, data: np.ndarray) -> None:
        self.remove(name)  # a damaged one, for which there is no room beside the new one
        try:
            with open(self.path_of(PARTIAL), "xb", opener=open_private) as file:
                file.write(data.data)
                file.write(_check_of(name, data))
            os.replace(self.path_of(PARTIAL), self.path_of(name))
        except OSError:
            self.remove(PARTIAL)
            raise
        self._remember(name, os.stat(self.path_of(name)))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path_of(name))
