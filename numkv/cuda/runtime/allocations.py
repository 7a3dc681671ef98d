"""Who owns a piece of device memory, and when it may be freed."""

import sys
from collections.abc import Callable

from numkv.core.errors import OutOfMemoryError
from numkv.cuda.runtime import driver

# Memory that another library has seen may be in use on any stream, so it is freed only when the device is idle. To
# make that wait rare, so many bytes gather first, with each allocation counted as at least the smaller number.
_MOST_RETIRED_BYTES, _LEAST_COUNTED_BYTES = 64 << 20, 64 << 10


class _Retired(list[tuple[int, int, int]]):
    """Addresses, sizes and devices."""

    nbytes = 0


_retired: dict[int, _Retired] = {}  # by device


def _free_when_idle(retired: _Retired | None) -> None:
    if retired:
        driver.synchronize_device()
        for arguments in retired:
            driver.free(*arguments, 0)  # Its own stream may have ended by now.


def allocate(nbytes: int, device: int, stream: int) -> int:
    """`driver.allocate`, which gives up only after freeing all that it can."""
    try:
        return driver.allocate(nbytes, device, stream)
    except OutOfMemoryError:
        _free_when_idle(_retired.pop(device, None))
        return driver.allocate(nbytes, device, stream)


class Allocation:
    """Uninitialised memory of the current `device`, for work queued on `stream`, which must outlive it.

    When this object is dropped, it is freed after the work on its `last` stream, which has waited for every earlier
    one. If it was `exported`, it is freed after all work.
    """

    __slots__ = ("__weakref__", "address", "device", "exported", "last", "nbytes", "stream")

    def __init__(self, nbytes: int, device: int, stream: int) -> None:
        self.nbytes, self.device, self.stream, self.last, self.exported = nbytes, device, stream, stream, False
        self.address = allocate(nbytes, device, stream)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not hasattr(self, "address"):
            return
        with driver.use_device(self.device):  # The last reference may be dropped on any thread.
            if not self.exported:
                if self.last is not self.stream:
                    driver.wait_for(self.stream, self.last)
                driver.free(self.address, self.nbytes, self.device, self.stream)
                return
            # Taken out while it changes, so that no other thread frees it meanwhile.
            retired = _retired.pop(self.device, None) or _Retired()
            retired.append((self.address, self.nbytes, self.device))
            retired.nbytes += max(self.nbytes, _LEAST_COUNTED_BYTES)
            if retired.nbytes >= _MOST_RETIRED_BYTES or _retired.setdefault(self.device, retired) is not retired:
                _free_when_idle(retired)
