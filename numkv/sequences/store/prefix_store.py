"""Public: `PrefixStore`."""

import os
import sqlite3
import weakref
from typing import Any, Self

from numkv.checks.scalars import as_size
from numkv.core.errors import DTypeError, InvalidArgumentError
from numkv.sequences.manager import Manager
from numkv.sequences.storage.memory import Arena
from numkv.sequences.store.folder import Folder
from numkv.sequences.store.index import Index, Transaction
from numkv.sequences.store.link import Link
from numkv.sequences.store.writer import Writer


def as_folder(given: Any, *, create: bool) -> Folder:
    if not isinstance(given, str | bytes | os.PathLike):
        raise DTypeError("folder", f"folder is a {type(given).__name__}, but must be a string or a path")
    if not (name := os.fsdecode(given)) or "\0" in name:
        raise InvalidArgumentError("folder", f"folder is {name!r}, which is no folder's name")
    path = os.path.realpath(os.path.expanduser(name))
    if create and not os.path.exists(path):
        os.makedirs(path, 0o700, exist_ok=True)
    if not os.path.isdir(path):
        found = "is not a folder" if os.path.exists(path) else "does not exist"
        raise InvalidArgumentError("folder", f"folder is {path}, which {found}")
    folder = Folder(path)
    folder.check_is_store()
    return folder


class PrefixStore:
    """A folder in which caches keep their prefixes, so that those outlive the pool and the process.

    Give it to a `KVCache` as `store=`. `model` names the weights: a prefix is found only under the same name, layers,
    formats and block size. The folder takes at most `max_bytes`, and 1 MiB and 2% more for its index; the prefix that
    was used least recently goes first. It is made if it is missing, and refused if it holds other files.

    Caches and processes may share a folder. A full disk or a damaged file costs hits, and gives one `RuntimeWarning`.
    """

    def __init__(self, folder: Any, *, max_bytes: int, model: str) -> None:
        self._max_bytes = as_size("max_bytes", max_bytes)
        if not isinstance(model, str):
            raise DTypeError("model", f"model is a {type(model).__name__}, but must be a string that names the weights")
        if not model:
            raise InvalidArgumentError("model", "model is empty, but must name the weights")
        self._model, self._folder, self._is_open = model, as_folder(folder, create=True), True
        self._links: list[weakref.ref[Link]] = []
        self._writers: list[weakref.ref[Writer]] = []  # One outlives its cache until it has written all.
        Index(self._folder).open(self._max_bytes)
        self._folder.trouble.report()
        weakref.finalize(self._folder, self._folder.trouble.report)  # what no later call could

    def _link(self, manager: Manager, memory: Arena) -> Link:
        link = Link(self._folder, self._max_bytes, self._model, manager, memory)
        self._links.append(weakref.ref(link, self._links.remove))
        self._writers.append(weakref.ref(link.writer, self._writers.remove))
        return link

    def _flush(self) -> None:
        for writer in filter(None, [each() for each in self._writers.copy()]):
            writer.flush()

    @property
    def nbytes(self) -> int:
        """The size of the blocks and states in the folder, those of other models included."""
        return self._folder.nbytes()

    def clear(self) -> None:
        """Remove every prefix from the folder, those of other models included. It raises `OSError` if it cannot."""
        self._flush()
        clear(self._folder)
        self._folder.trouble.report()

    def close(self) -> None:
        """Flush its caches, which then go on without it. A `with` block ends with this."""
        self._is_open = False
        for link in filter(None, [each() for each in self._links.copy()]):
            link.is_open = False
        self._flush()
        self._folder.trouble.report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a PrefixStore cannot be pickled or copied: open its folder again")

    def __repr__(self) -> str:
        settings = f"{self._folder.path!r}, max_bytes={self._max_bytes}, model={self._model!r}"
        return f"PrefixStore({settings})" if self._is_open else f"<closed PrefixStore({settings})>"


def clear(folder: Folder) -> None:
    try:
        Index(folder).change(Transaction.clear)
    except sqlite3.Error as error:
        raise OSError(f"{folder.path} cannot be cleared: {error}") from error


def check_store(given: Any, prefix_caching: bool) -> None:
    if given is None:
        return
    if not isinstance(given, PrefixStore):
        raise DTypeError("store", f"store is a {type(given).__name__}, but must be a PrefixStore")
    if not given._is_open:
        raise InvalidArgumentError("store", "store is closed")
    if not prefix_caching:
        raise InvalidArgumentError("store", "store is given, but prefix_caching is off")
