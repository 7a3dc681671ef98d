"""What the system's limits leave to this process: memory, threads and processor time.

Linux grants more memory than it has, and kills the process that then touches it. So a size that does not fit is
refused before it is allocated.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from numkv.core.errors import OutOfMemoryError

UNCHECKED_BYTES = 2**25  # looking takes a tenth of a millisecond, so anything smaller is just tried
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# A control group's files of its limit and its use, and the prefix in `memory.stat` that covers its children.
_CGROUP_V1, _CGROUP_V2 = ("limit_in_bytes", "usage_in_bytes", "total_"), ("max", "current", "")
_NO_LIMIT = OSError, ValueError, IndexError  # from reading a group that is not here, or a limit of "max"
_THREAD_BYTES = 2**25  # a stack, with room to spare

_granted: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_granted_unchecked = 0


def _figures(path: Path, *names: str) -> list[int]:
    text = path.read_text()
    return [int(re.findall(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)[0]) for name in names]


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each enclosing control group, and whether it is of version 1. A container sees only some."""
    with contextlib.suppress(OSError, ValueError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUPS / controller if controllers else _CGROUPS
                for group in Path(path), *Path(path).parents:
                    yield root / group.relative_to("/"), bool(controllers)


def _cgroup_rooms(swap: int) -> Iterator[int]:
    """What each enclosing control group's limit leaves. The kernel drops cached files before it kills."""
    for folder, is_v1 in _cgroups("memory"):
        limit, use, prefix = _CGROUP_V1 if is_v1 else _CGROUP_V2
        with contextlib.suppress(*_NO_LIMIT):
            if (room := int((folder / f"memory.{limit}").read_text())) < 2**62:
                files = _figures(folder / "memory.stat", f"{prefix}active_file", f"{prefix}inactive_file")
                yield room - int((folder / f"memory.{use}").read_text()) + sum(files) + _swap_of(folder, swap)


def _swap_of(group: Path, swap: int) -> int:
    try:
        return min(swap, int((group / "memory.swap.max").read_text()))
    except (OSError, ValueError):
        return swap


def memory_room() -> int:
    """The bytes that can still be touched, as far as the system tells."""
    try:
        free, swap = (1024 * each for each in _figures(_PROC / "meminfo", "MemAvailable", "SwapFree"))
    except (OSError, IndexError):
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else sys.maxsize // 2
    return min([free + swap, *_cgroup_rooms(swap)])


def address_room() -> int:
    """The bytes that RLIMIT_AS and RLIMIT_DATA leave to be mapped."""
    room = sys.maxsize
    if sys.platform == "linux":
        import resource

        for kind, name in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                with contextlib.suppress(OSError, IndexError):
                    room = min(room, limit - 1024 * _figures(_PROC / "self/status", name)[0])
    return room


def thread_room() -> int:
    """How many more threads Linux is sure to grant. All of the machine's count against RLIMIT_NPROC here."""
    import resource

    rooms = [address_room() // _THREAD_BYTES]
    if (limit := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        try:
            rooms.append(limit - int((_PROC / "loadavg").read_text().split()[3].partition("/")[2]))
        except _NO_LIMIT:
            return 0
    for folder, _ in _cgroups("pids"):
        with contextlib.suppress(*_NO_LIMIT):
            rooms.append(int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text()))
    return min(rooms)


def cpu_quota() -> int | None:
    """How many processors' time the tightest control group allows, rounded up. None if none sets a quota."""
    quotas = []
    for folder, is_v1 in _cgroups("cpu"):
        with contextlib.suppress(*_NO_LIMIT):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                quotas.append(-(-quota // period))
    return min(quotas, default=None)


def _untouched(array: np.ndarray) -> int:
    """The bytes of a contiguous array that have no memory behind them yet."""
    pages = np.ones(array.nbytes // mmap.PAGESIZE, np.uint8)
    if sys.platform == "linux":
        start, size = array.ctypes.data & -mmap.PAGESIZE, len(pages) * mmap.PAGESIZE
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data))
    return (len(pages) - int(np.count_nonzero(pages & 1))) * mmap.PAGESIZE


def _room_beside_grants(nbytes: int) -> int:
    """Exact only if `nbytes` may not fit."""
    room, arrays = memory_room(), [array for ref in _granted.valuerefs() if (array := ref()) is not None]
    is_close = nbytes <= room < nbytes + sum(array.nbytes for array in arrays)
    return min(room - sum(map(_untouched, arrays)) if is_close else room, address_room())


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 6)
    return f"{min(nbytes, 2**100) / 1024**power:,.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def refusal(what: str, nbytes: int, room: int | None = None) -> OutOfMemoryError:
    reason = "the system refused it" if room is None else f"only {_size(max(room, 0))} is available"
    return OutOfMemoryError(f"{what} would take {_size(int(nbytes))} of memory, but {reason}")


def require(what: str, nbytes: int) -> None:
    """Before making something that is written at once."""
    if nbytes >= UNCHECKED_BYTES and nbytes > (room := min(memory_room(), address_room())):
        raise refusal(what, nbytes, room)


def require_for_later(what: str, nbytes: int) -> None:
    """Before making zeros, which take no memory until they are written. What was granted must fit as well."""
    global _granted_unchecked
    if nbytes + _granted_unchecked >= UNCHECKED_BYTES:
        if nbytes > _room_beside_grants(nbytes):
            gc.collect()  # a dropped cache may be part of a cycle
            if nbytes > (room := _room_beside_grants(nbytes)):
                raise refusal(what, nbytes, room)
        _granted_unchecked = 0


def note_grant(zeros: np.ndarray) -> None:
    global _granted_unchecked
    _granted[id(zeros)] = zeros
    _granted_unchecked += zeros.nbytes
