"""What one launch did."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from .machine import WARP

_SECTOR_BYTES = 32
_BANKS, _BANK_BYTES = 32, 4


@dataclass
class Launch:
    """Opcodes are always counted. Memory traffic is kept only if `profiled`, since it holds every address."""

    name: str
    stream: int
    grid: tuple[int, ...]
    shared_bytes: int
    profiled: bool = False
    opcodes: Counter = field(default_factory=Counter, repr=False)  # Executions, by a thread each.
    _accesses: list[tuple] = field(default_factory=list, repr=False)

    def count(self, *parts: str) -> int:
        """Executions of the opcodes that have all these parts, as in `count("ld", "global", "v4")`."""
        return sum(n for opcode, n in self.opcodes.items() if all(f".{part}." in f".{opcode}." for part in parts))

    def access(self, space: str, direction: str, lanes: np.ndarray, addresses: np.ndarray, sizes) -> None:
        if self.profiled:
            self._accesses.append((space, direction, lanes, addresses.astype(np.int64), sizes))

    def _requests(self, space: str, *directions: str) -> list[tuple]:
        if not self.profiled:
            raise RuntimeError("set `profile = True` on the interpreted GPU before the launch")
        return [access[2:] for access in self._accesses if access[0] == space and access[1] in directions]

    def _bytes_within(self, address: int, nbytes: int, direction: str):
        """For each instruction executed: the offset of every byte that it touched in the range, and by which warp."""
        for lanes, addresses, sizes in self._requests("global", direction):
            within = np.arange(np.max(sizes))
            offsets = addresses[:, None] - address + within
            touched = (within < np.reshape(sizes, (-1, 1))) & (offsets >= 0) & (offsets < nbytes)
            yield offsets[touched], np.broadcast_to(lanes[:, None] // WARP, offsets.shape)[touched]

    def accesses_per_byte(self, address: int, nbytes: int, direction: str = "read") -> np.ndarray:
        """How many times a thread read (or wrote) each byte of a range of global memory."""
        counts = np.zeros(nbytes, np.int64)
        for offsets, _ in self._bytes_within(address, nbytes, direction):
            np.add.at(counts, offsets, 1)
        return counts

    def sector_use(self, address: int, nbytes: int, direction: str = "read") -> float:
        """Of the 32-byte sectors that each warp request moved in a range, the fraction of bytes that it used."""
        used = sectors = 0
        for offsets, warps in self._bytes_within(address, nbytes, direction):
            distinct = np.unique(warps << 40 | offsets + address % _SECTOR_BYTES)
            used += len(distinct)
            sectors += len(np.unique(distinct // _SECTOR_BYTES))
        return used / (sectors * _SECTOR_BYTES)

    def worst_bank_conflict(self) -> int:
        """The most turns that any shared access took for want of a bank: 1 is free of conflicts."""
        worst = 1
        for lanes, addresses, size in self._requests("shared", "read", "write"):
            unit = max(size, _BANK_BYTES)
            together = _BANKS * _BANK_BYTES // unit  # Wide accesses are served a half or a quarter warp at a time.
            distinct = np.unique(lanes // together << 32 | addresses // unit)
            worst = max(worst, int(np.bincount((distinct >> 32) * together + distinct % together).max()))
        return worst
