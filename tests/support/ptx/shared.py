"""Shared memory that knows who last touched each cell, and when, and so finds every race that a run contains.

Two accesses are ordered if one thread made both, or if a barrier, or a `syncwarp` of their common warp, lies between.
"""

from typing import NamedTuple

import numpy as np

from .fault import Fault
from .machine import WARP
from .memory import check_alignment
from .parser import SHARED_BASE

_NEVER, _IN_FLIGHT = 0, np.iinfo(np.int32).max
_LONGEST_READ_LOG = 512


class _Access(NamedTuple):
    lanes: np.ndarray
    units: np.ndarray  # Positions, in units of `size` bytes.
    size: int
    time: int | np.ndarray  # For an asynchronous copy: each lane's commit group.

    def only(self, keep: np.ndarray) -> "_Access":
        time = self.time if isinstance(self.time, int) else self.time[keep]
        return _Access(self.lanes[keep], self.units[keep], self.size, time)


class SharedMemory:
    """The shared memory of several blocks. A cell is `cell_bytes` wide: the kernel's narrowest access."""

    def __init__(self, blocks: int, threads: int, nbytes: int, cell_bytes: int) -> None:
        self.nbytes, self.cell_bytes, self.threads = nbytes, cell_bytes, threads
        stride = -(-nbytes // 16) * 16
        self.data = np.zeros(blocks * stride, np.uint8)
        self.origin = np.arange(blocks * threads) // threads * stride - SHARED_BASE
        cells = np.zeros((5, len(self.data) // cell_bytes), np.int32)
        self.written_at, self.writer, self.read_at, self.lowest_reader, self.highest_reader = cells
        self.now = 1
        self.barrier_at, self.syncwarp_at = np.ones((2, blocks * threads), np.int32)
        # Most reads are followed by a barrier before any write, so they are entered in the cells only on demand.
        self.read_log: list[_Access] = []
        self.copies: list[_Access] = []
        self.committed = np.zeros(blocks * threads, np.int32)

    def barrier(self, lanes: np.ndarray, *, of_every_live_lane: bool) -> None:
        self.now += 1
        self.barrier_at[lanes] = self.now
        if of_every_live_lane:
            self.read_log.clear()

    def syncwarp(self, lanes: np.ndarray) -> None:
        self._enter_reads()
        self.now += 1
        self.syncwarp_at[lanes] = self.now

    def load(self, lanes: np.ndarray, addresses: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
        access = self._access(lanes, addresses, dtype.itemsize * count)
        written_at = self._get(self.written_at, access)
        if written_at.min() == _NEVER:
            self._fault("read of uninitialised shared memory", access, written_at == _NEVER)
        if written_at.max() >= self.barrier_at[lanes].min():
            self._check_writes(access, written_at, "read")
        self.read_log.append(access)
        if len(self.read_log) > _LONGEST_READ_LOG:
            self._enter_reads()
        return self.data.view(dtype).reshape(-1, count).take(access.units, axis=0)

    def store(self, lanes: np.ndarray, addresses: np.ndarray, rows: np.ndarray, *, asynchronous: bool = False) -> None:
        access = self._access(lanes, addresses, rows.itemsize * rows.shape[1])
        self._enter_reads()
        oldest_barrier = self.barrier_at[lanes].min()
        written_at, read_at = self._get(self.written_at, access), self._get(self.read_at, access)
        if written_at.max() >= oldest_barrier:
            self._check_writes(access, written_at, "write")
        if read_at.max() >= oldest_barrier:
            for readers in (self.lowest_reader, self.highest_reader):
                if (racing := self._unordered(access, self._get(readers, access), read_at)).any():
                    self._fault("shared-memory race: write after another thread's read", access, racing)
        self._set(self.writer, access, lanes[:, None])
        if (racing := self._get(self.writer, access) != lanes[:, None]).any():
            self._fault("shared-memory race: two threads write at once", access, racing)
        self._set(self.written_at, access, _IN_FLIGHT if asynchronous else self.now)
        self.data.view(f"V{access.size}")[access.units] = rows.view(f"V{access.size}")[:, 0]
        if asynchronous:
            self.copies.append(access._replace(time=self.committed[lanes]))

    def commit_copies(self, lanes: np.ndarray) -> None:
        self.committed[lanes] += 1

    def wait_copies(self, lanes: np.ndarray, pending: int) -> None:
        """A copy counts as its thread's write at the time of the wait: others need a barrier after that."""
        finished_groups = np.zeros_like(self.committed)
        finished_groups[lanes] = self.committed[lanes] - pending
        copies, self.copies = self.copies, []
        for copy in copies:
            done = copy.time < finished_groups[copy.lanes]
            self._set(self.written_at, copy.only(done), self.now)
            if not done.all():
                self.copies.append(copy.only(~done))

    def _access(self, lanes: np.ndarray, addresses: np.ndarray, size: int) -> _Access:
        check_alignment(addresses, size, "shared")
        start, stop = int(addresses.min()) - SHARED_BASE, int(addresses.max()) + size - SHARED_BASE
        if start < 0 or stop > self.nbytes:
            raise Fault(f"shared access out of bounds: bytes {start} to {stop} of {self.nbytes}")
        return _Access(lanes, (addresses + self.origin[lanes]) >> size.bit_length() - 1, size, self.now)

    def _get(self, state: np.ndarray, access: _Access) -> np.ndarray:
        return state.reshape(-1, access.size // self.cell_bytes).take(access.units, axis=0)

    def _set(self, state: np.ndarray, access: _Access, value) -> None:
        state.reshape(-1, access.size // self.cell_bytes)[access.units] = value

    def _unordered(self, access: _Access, other: np.ndarray, time: np.ndarray) -> np.ndarray:
        lanes = access.lanes[:, None]
        warp_ordered = (other // WARP == lanes // WARP) & (time < self.syncwarp_at[lanes])
        return (other != lanes) & (time >= self.barrier_at[lanes]) & ~warp_ordered

    def _check_writes(self, access: _Access, written_at: np.ndarray, verb: str) -> None:
        if written_at.max() == _IN_FLIGHT:
            self._fault(f"shared-memory race: {verb} before its cp.async was awaited", access, written_at == _IN_FLIGHT)
        if (racing := self._unordered(access, self._get(self.writer, access), written_at)).any():
            self._fault(f"shared-memory race: {verb} after another thread's write", access, racing)

    def _enter_reads(self) -> None:
        for logged in self.read_log:
            read = logged.only(logged.time >= self.barrier_at[logged.lanes])
            width = read.size // self.cell_bytes
            cells = (read.units[:, None] * width + np.arange(width)).ravel()
            lanes = read.lanes.astype(np.int32).repeat(width)
            then, warp = self.read_at[cells], lanes // WARP
            same_warp = (self.lowest_reader[cells] // WARP == warp) & (self.highest_reader[cells] // WARP == warp)
            superseded = (then < self.barrier_at[lanes]) | (same_warp & (then < self.syncwarp_at[lanes]))
            self.lowest_reader[cells[superseded]] = self.highest_reader[cells[superseded]] = lanes[superseded]
            np.minimum.at(self.lowest_reader, cells, lanes)
            np.maximum.at(self.highest_reader, cells, lanes)
            self.read_at[cells] = read.time
        self.read_log.clear()

    def _fault(self, problem: str, access: _Access, where: np.ndarray) -> None:
        first = where.any(axis=1).argmax()
        lane = access.lanes[first]
        offset = access.units[first] * access.size - self.origin[lane] - SHARED_BASE
        raise Fault(f"{problem} (thread {lane % self.threads}, byte {offset})")
