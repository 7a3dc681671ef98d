"""Global memory, with exact bounds, and each thread's local memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .fault import Fault

POISON_BYTE = 0xFF  # NaN in every float format, and -1 as an index.
LARGEST_POISONED = 1 << 28  # Larger allocations start as zeros, whose pages cost nothing until they are touched.
_REGION_BITS = 40  # Each allocation has a terabyte of addresses to itself, never reused, so no overrun finds another.
_WIDEST_ACCESS = 16


def check_alignment(addresses: np.ndarray, size: int, space: str) -> None:
    if np.bitwise_or.reduce(addresses) & (size - 1):
        raise Fault(f"misaligned {size}-byte {space} access at {addresses[addresses % size != 0][0]:#x}")


@dataclass
class _Region:
    data: np.ndarray
    nbytes: int
    device: int
    all_zero: bool


class GlobalMemory:
    def __init__(self) -> None:
        self.current_device = 0
        self._regions: dict[int, _Region] = {}
        self._allocated = 0

    def allocate(self, nbytes: int) -> int:
        data = np.zeros((nbytes // _WIDEST_ACCESS + 1) * _WIDEST_ACCESS, np.uint8)
        if nbytes <= LARGEST_POISONED:
            data[:] = POISON_BYTE
        self._allocated += 1
        self._regions[self._allocated] = _Region(data, nbytes, self.current_device, nbytes > LARGEST_POISONED)
        return self._allocated << _REGION_BITS

    def free(self, address: int) -> None:
        del self._regions[address >> _REGION_BITS]

    def device_of(self, address: int) -> int | None:
        region = self._regions.get(address >> _REGION_BITS)
        return region and region.device

    def _find(self, start: int, stop: int) -> tuple[_Region, int]:
        """The allocation that holds the bytes from `start` to `stop`, and its address."""
        number = (start + (1 << _REGION_BITS - 1)) >> _REGION_BITS
        region, base = self._regions.get(number), number << _REGION_BITS
        if region is None:
            problem = "use after free" if 0 < number <= self._allocated else "out of bounds"
            raise Fault(f"global access at {start:#x}: {problem}")
        if start < base or stop > base + region.nbytes:
            raise Fault(f"global access out of bounds: bytes {start - base} to {stop - base} of {region.nbytes}")
        return region, base

    def view(self, address: int, nbytes: int) -> np.ndarray:
        region, base = self._find(address, address + nbytes)
        region.all_zero = False
        return region.data[address - base : address - base + nbytes]

    def zero(self, address: int, nbytes: int) -> None:
        if not self._find(address, address + nbytes)[0].all_zero:
            self.view(address, nbytes)[:] = 0

    def _locate(self, addresses: np.ndarray, size: int, extents: np.ndarray | None = None) -> Iterator[tuple]:
        """For each allocation that is touched: the allocation, which lanes touch it, and where in units of `size`."""
        check_alignment(addresses, size, "global")
        if addresses.min() >> _REGION_BITS == addresses.max() >> _REGION_BITS:
            groups = [slice(None)]
        else:
            numbers = addresses >> _REGION_BITS
            groups = [numbers == number for number in np.unique(numbers)]
        for group in groups:
            starts = addresses[group]
            stop = int(starts.max()) + size if extents is None else int((starts + extents[group]).max())
            region, base = self._find(int(starts.min()), stop)
            if region.device != self.current_device:
                raise Fault(f"a kernel on device {self.current_device} touched memory of device {region.device}")
            yield region, group, (starts - base) >> size.bit_length() - 1

    def load(self, addresses: np.ndarray, dtype: np.dtype, count: int, extents: np.ndarray | None = None) -> np.ndarray:
        """A row of `count` values for each address. Only its first `extents` bytes, if given, must be in bounds."""
        rows = np.empty((len(addresses), count), dtype)
        for region, group, units in self._locate(addresses, dtype.itemsize * count, extents):
            rows[group] = region.data.view(dtype).reshape(-1, count).take(units, axis=0)
        return rows

    def store(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        size = rows.itemsize * rows.shape[1]
        for region, group, units in self._locate(addresses, size):
            region.all_zero = False
            region.data.view(f"V{size}")[units] = rows.view(f"V{size}")[group, 0]


class LocalMemory:
    def __init__(self, lanes: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self.data = np.full((lanes, -(-nbytes // _WIDEST_ACCESS) * _WIDEST_ACCESS), POISON_BYTE, np.uint8)

    def _units(self, addresses: np.ndarray, size: int) -> np.ndarray:
        check_alignment(addresses, size, "local")
        if addresses.min() < 0 or addresses.max() + size > self.nbytes:
            raise Fault(f"local access out of bounds: {addresses.min()} to {addresses.max() + size} of {self.nbytes}")
        return addresses // size

    def load(self, lanes: np.ndarray, addresses: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
        rows = self.data.view(dtype).reshape(len(self.data), -1, count)
        return rows[lanes, self._units(addresses, dtype.itemsize * count)]

    def store(self, lanes: np.ndarray, addresses: np.ndarray, rows: np.ndarray) -> None:
        size = rows.itemsize * rows.shape[1]
        self.data.view(f"V{size}")[lanes, self._units(addresses, size)] = rows.view(f"V{size}")[:, 0]
