"""A child of a fork would inherit locks held by threads that it does not have. So the fork waits, or it renews them."""

import logging  # noqa: F401  # so that a fork takes logging's lock after ours, since Numba logs while it holds them
import os
import threading
import weakref
from typing import Any

importing = threading.RLock()  # held while a back end is imported
pending: dict[int, list[Any]] = {}  # the threads that are about to fork, and the locks that each has so far
_locks: list[Any] = []
_renewed: weakref.WeakSet[Any] = weakref.WeakSet()


def hold_during_forks(lock: Any) -> None:
    """The lock is reentrant. A thread that holds it may take those that were registered earlier, but no later one."""
    _locks.insert(0, lock)


def renew_in_children(holder: Any) -> None:
    """For as long as `holder` lives, a child begins by calling its `after_fork`. The fork does not wait for it."""
    _renewed.add(holder)


def _acquire() -> None:
    pending[threading.get_ident()] = held = []  # an interrupt ends the wait, but not the fork
    importing.acquire()
    held.append(importing)
    for lock in _locks:
        lock.acquire()
        held.append(lock)


def _release() -> None:
    for lock in pending.pop(threading.get_ident(), ()):
        lock.release()


def _release_in_child() -> None:
    _release()
    pending.clear()
    for holder in _renewed:
        holder.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release_in_child)
