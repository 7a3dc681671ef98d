"""The stand-in for `numkv.cuda.driver`. Work runs at once, whatever its stream, and is logged."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from numkv.compat._shared import _plans
from numkv.cuda import driver
from numkv.dispatch import HOST, backends
from numkv.errors import BackendUnavailableError
from numkv.ops.attention import _dense_sequences
from numkv.ops.scoring import _ONLY_SLOT, _uploaded
from numkv.storage import unit_scale

from .fault import Fault
from .memory import GlobalMemory
from .record import Launch
from .scheduler import Program

REPLACED = (
    "require",
    "device_count",
    "current_device",
    "use_device",
    "device_of",
    "max_shared_bytes",
    "allocate",
    "zero",
    "upload",
    "download",
    "wait_for",
    "is_capturing",
    "synchronize",
    "launch",
)
_MAX_SHARED_BYTES = {(8, 0): 163 * 1024, (9, 0): 227 * 1024}

decoded = functools.cache(Program)


class Event(NamedTuple):
    """`kind` is the driver function's name, or "free". `detail` is a size, the producer stream or the kernel's name."""

    kind: str
    stream: int
    detail: int | str | None = None


class InterpretedGPU:
    def __init__(self, capability: tuple[int, int] = (8, 0), devices: int = 1) -> None:
        self.capability = capability
        self.devices = devices
        self.memory = GlobalMemory()
        self.profile = False
        self.capturing: set[int] = set()
        self.events: list[Event] = []
        self.launches: list[Launch] = []

    def clear_log(self) -> None:
        self.events.clear()
        self.launches.clear()

    def logged(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def to_device(self, array: np.ndarray) -> driver.Allocation:
        """A test's own copy of an array, in C order. Like `to_host`, it leaves no trace in the log."""
        address = self.memory.allocate(array.nbytes)
        self.memory.view(address, array.nbytes)[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return driver.Allocation(address, array.nbytes, self.current_device(), lambda _: self.memory.free(address))

    def to_host(self, allocation: driver.Allocation, dtype) -> np.ndarray:
        return self.memory.view(allocation.address, allocation.nbytes).view(dtype).copy()

    def require(self) -> None:
        pass

    def device_count(self) -> int:
        return self.devices

    def current_device(self) -> int:
        return self.memory.current_device

    def use_device(self, ordinal: int) -> contextlib.AbstractContextManager:
        if not 0 <= ordinal < self.devices:
            raise BackendUnavailableError(f"there is no GPU {ordinal}: the driver sees {self.devices}")
        return self._selected(ordinal)

    @contextlib.contextmanager
    def _selected(self, ordinal: int) -> Iterator[None]:
        previous, self.memory.current_device = self.memory.current_device, ordinal
        try:
            yield
        finally:
            self.memory.current_device = previous

    def device_of(self, address: int) -> int | None:
        return self.memory.device_of(address)

    def max_shared_bytes(self) -> int:
        return _MAX_SHARED_BYTES[self.capability]

    def allocate(self, nbytes: int, stream: int) -> driver.Allocation:
        address = self.memory.allocate(nbytes)
        self.events.append(Event("allocate", stream, nbytes))

        def release(other_streams: set[int]) -> None:
            if driver.ANY_STREAM in other_streams:
                self.synchronize(driver.ANY_STREAM)
            else:
                for other in other_streams:
                    self.wait_for(stream, other)
            self.events.append(Event("free", stream, nbytes))
            self.memory.free(address)

        return driver.Allocation(address, nbytes, self.current_device(), release)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        if nbytes:
            self.events.append(Event("zero", stream, nbytes))
            self.memory.zero(address, nbytes)

    def upload(self, address: int, source: np.ndarray, stream: int) -> None:
        driver.check_host_array(source, writable=False)
        if source.nbytes:
            self.events.append(Event("upload", stream, source.nbytes))
            self.memory.view(address, source.nbytes)[:] = source.reshape(-1).view(np.uint8)

    def download(self, destination: np.ndarray, address: int, stream: int) -> None:
        driver.check_host_array(destination, writable=True)
        if destination.nbytes:
            self.events.append(Event("download", stream, destination.nbytes))
            destination.reshape(-1).view(np.uint8)[:] = self.memory.view(address, destination.nbytes)

    def wait_for(self, stream: int, producer: int) -> None:
        if stream != producer:
            self.events.append(Event("wait_for", stream, producer))

    def is_capturing(self, stream: int) -> bool:
        return stream in self.capturing

    def synchronize(self, stream: int) -> None:
        self.events.append(Event("synchronize", stream))

    def launch(self, kernel, grid: int | tuple[int, ...], shared_bytes: int, stream: int, *args) -> None:
        shape = driver.grid_shape(grid)
        if math.prod(shape) == 0:
            return
        if shared_bytes > self.max_shared_bytes():
            raise Fault(f"{kernel.name} asks for {shared_bytes} shared bytes, of {self.max_shared_bytes()}")
        record = Launch(kernel.name, stream, shape, shared_bytes, self.profile)
        self.events.append(Event("launch", stream, kernel.name))
        self.launches.append(record)
        decoded(kernel.ptx(self.capability)).run(self.memory, kernel.pack(args), kernel.threads, record)


@contextlib.contextmanager
def interpreted_gpu(capability: tuple[int, int] = (8, 0), devices: int = 1) -> Iterator[InterpretedGPU]:
    """Inside the block, `numkv.cuda.driver` runs on the interpreter."""
    gpu = InterpretedGPU(capability, devices)
    forget_uploads()
    try:
        with mock.patch.multiple(driver, **{name: getattr(gpu, name) for name in REPLACED}):
            yield gpu
    finally:
        forget_uploads()


def forget_uploads() -> None:
    """What numkv remembers between calls holds addresses of one GPU, which mean nothing to the next."""
    _dense_sequences.cache_clear()
    _plans.cache_clear()
    _uploaded.cache_clear()
    unit_scale.cache_clear()
    _ONLY_SLOT.memo.clear()
    for device in backends.keys() - {HOST}:
        del backends[device]
