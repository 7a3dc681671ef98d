"""Which blocks hold which prefixes.

A block's *key* is the SHA-256 digest of the key before it (for the first block, of the salt), followed by the block's
own tokens. Those are compared exactly, and no chosen prompt can pass for another one's beginning. Unlike a path in a
tree, a key can be worked out after the blocks before it have gone, as they do under a sliding window.
"""

import functools
import hashlib
import numbers
import secrets
from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np

from numkv.core.errors import DTypeError
from numkv.interop.views import is_array
from numkv.sequences.blocks.journal import Journal

DIGEST_BYTES = 32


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
        encoded = b"t" + b"".join(map(digest_of_salt, salt))
    elif _is_comparable(salt):
        encoded = b"o" + _name_in_this_process(salt)
    else:
        allowed = "hashable, and no array: give a digest of its contents"
        raise DTypeError("salt", f"salt is or holds a {type(salt).__name__}, but must be {allowed}")
    return hashlib.blake2s(encoded).digest()  # another hash than the keys', so that no salt stands for a prefix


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
    return secrets.token_bytes(DIGEST_BYTES)


def chain(digest: bytes, tokens: bytes, block_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The key, and its digest, of each full block of the tokens that follow `digest`."""
    for start in range(0, len(tokens) - block_bytes + 1, block_bytes):
        key = digest + tokens[start : start + block_bytes]
        digest = hashlib.sha256(key).digest()
        yield key, digest


class PrefixIndex:
    """A key has several blocks while sequences that each computed it are alive."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._blocks: dict[bytes, tuple[int, ...]] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def find(self, key: bytes, but: Container[int]) -> int | None:
        for block in self._blocks.get(key, ()):
            if block not in but:
                return block
        return None

    def equals_of(self, block: int) -> tuple[int, ...]:
        """All the blocks with this one's key, itself included."""
        return self._blocks[self._keys[block]]

    def insert(self, key: bytes, block: int) -> None:
        self._journal.put(self._keys, block, key)
        self._journal.put(self._blocks, key, (*self._blocks.get(key, ()), block))

    def forget(self, block: int) -> None:
        key = self._keys[block]
        if others := tuple(other for other in self._blocks[key] if other != block):
            self._journal.put(self._blocks, key, others)
        else:
            self._journal.remove(self._blocks, key)
        self._journal.remove(self._keys, block)
