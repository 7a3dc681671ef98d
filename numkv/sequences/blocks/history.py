"""A sequence's past, kept so that adding to it or cutting it costs the same at any length."""

from typing import NamedTuple

_CHUNK = 2**14


class History(NamedTuple):
    """Immutable bytes: full chunks, which forks share, and a shorter tail."""

    chunks: tuple[bytes, ...] = ()
    tail: bytes = b""

    @property
    def size(self) -> int:
        return len(self.chunks) * _CHUNK + len(self.tail)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """As a slice does, it ends early at the end."""
        in_chunks = len(self.chunks) * _CHUNK
        stop = self.size if stop is None else stop
        if start >= in_chunks:
            return self.tail[start - in_chunks : max(stop - in_chunks, 0)]
        first = start // _CHUNK
        joined = b"".join([*self.chunks[first : -(-stop // _CHUNK)], self.tail if stop > in_chunks else b""])
        return joined[start - first * _CHUNK : max(stop - first * _CHUNK, 0)]

    def extended(self, more: bytes) -> "History":
        tail = self.tail + more
        if not (full := len(tail) // _CHUNK * _CHUNK):
            return History(self.chunks, tail)
        return History((*self.chunks, *[tail[at : at + _CHUNK] for at in range(0, full, _CHUNK)]), tail[full:])

    def cut(self, size: int) -> "History":
        count, rest = divmod(min(size, self.size), _CHUNK)
        return History(self.chunks[:count], (self.chunks[count] if count < len(self.chunks) else self.tail)[:rest])
