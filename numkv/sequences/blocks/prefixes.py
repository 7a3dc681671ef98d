"""Which blocks hold which prefixes.

A block's *key* is the SHA-256 digest of the key before it (for the first block, of the salt), followed by the block's
own tokens. Those are compared exactly, and no chosen prompt can pass for another one's beginning. Unlike a path in a
tree, a key can be worked out after the blocks before it have gone, as they do under a sliding window.
"""

import functools
import hashlib
import numbers
import secrets
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from numkv.core.errors import DTypeError
from numkv.interop.views import is_array
from numkv.sequences.blocks.journal import Journal

DIGEST_BYTES = 32
_LOCAL = bytes(8)  # how the digest of a salt starts if only one process knows it


def digest_of_salt(salt: Any) -> bytes:
    """Equal for equal salts. Saved files hold it, so no encoding here may ever change."""
    if isinstance(salt, np.bool_ | np.float16 | np.float32):
        salt = salt.item()
    if salt is None:
        encoded = b"n"
    elif isinstance(salt, str):
        encoded = b"s" + salt.encode("utf-8", "surrogatepass")
    elif isinstance(salt, bytes):
        encoded = b"b" + salt
    elif isinstance(salt, numbers.Integral) or (isinstance(salt, float) and salt.is_integer()):
        encoded = b"i%x" % int(salt)
    elif isinstance(salt, float):
        encoded = b"f" + salt.hex().encode()
    elif isinstance(salt, tuple):
        encoded = b"t" + b"".join(items := list(map(digest_of_salt, salt)))
        if not all(map(is_portable, items)):
            return _LOCAL + hashlib.blake2s(encoded).digest()[len(_LOCAL) :]
    elif _is_comparable(salt):
        return _name_in_this_process(salt)
    else:
        allowed = "hashable, and no array: give a digest of its contents"
        raise DTypeError("salt", f"salt is or holds a {type(salt).__name__}, but must be {allowed}")
    return hashlib.blake2s(encoded).digest()  # another hash than the keys', so that no salt stands for a prefix


def is_portable(digest: bytes) -> bool:
    """Whether another process can have the salt with this digest."""
    return not digest.startswith(_LOCAL)


def _is_comparable(salt: Any) -> bool:
    """A tensor hashes by identity, so one that is filled again would pass for what it held before."""
    try:
        hash(salt)
    except TypeError:
        return False
    return not is_array(salt)


@functools.lru_cache(maxsize=2**16)
def _name_in_this_process(salt: Hashable) -> bytes:
    """Only `==` tells whether two such objects are equal. To forget one can lose a hit, but never make a wrong one."""
    return _LOCAL + secrets.token_bytes(DIGEST_BYTES - len(_LOCAL))


def chain(digest: bytes, tokens: bytes, block_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The key, and its digest, of each full block of the tokens that follow `digest`."""
    for start in range(0, len(tokens) - block_bytes + 1, block_bytes):
        key = digest + tokens[start : start + block_bytes]
        digest = hashlib.sha256(key).digest()
        yield key, digest


class PrefixIndex:
    """A key has several blocks while sequences that each computed it are alive. `keys` has each block's."""

    def __init__(self, journal: Journal) -> None:
        self.keys: dict[int, bytes] = {}
        self._journal = journal
        self._first: dict[bytes, int] = {}
        self._others: dict[bytes, OrderedDict[int, None]] = {}
        self._provisional: dict[bytes, None] = {}

    def find(self, key: bytes, but: Container[int] = ()) -> int | None:
        if (block := self._first.get(key)) is None or block not in but:
            return block
        return next((other for other in self._others.get(key, ()) if other not in but), None)

    def insert(self, key: bytes, block: int) -> None:
        self._journal.put(self.keys, block, key)
        if key not in self._first:
            self._journal.put(self._first, key, block)
        elif key in self._others:
            self._journal.put(self._others[key], block, None)
        else:
            self._journal.put(self._others, key, OrderedDict({block: None}))

    def forget(self, block: int) -> None:
        key, journal = self.keys[block], self._journal
        journal.remove(self.keys, block)
        if (others := self._others.get(key)) is None:
            journal.remove(self._first, key)
            self.set_provisional(key, False)
            return
        if self._first[key] == block:
            journal.put(self._first, key, block := next(iter(others)))
        journal.remove(others, block)
        if not others:
            journal.remove(self._others, key)

    def with_equals(self, blocks: list[int]) -> Iterable[int]:
        """Those that still have an equal when their turn comes."""
        return (block for block in blocks if self.keys.get(block) in self._others) if self._others else ()

    def set_provisional(self, key: bytes, provisional: bool) -> None:
        """Whether a key that is in the index matters only to the sequence that put it there."""
        if provisional:
            self._journal.put(self._provisional, key, None)
        elif key in self._provisional:
            self._journal.remove(self._provisional, key)

    def find_provisional(self, key: bytes | None) -> int | None:
        return self._first[key] if key in self._provisional else None
