"""The stand-in for `numkv.cuda.runtime.driver`. Work runs at once, whatever its stream, and is logged."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from numkv.compat._shared import _plans
from numkv.core.backend import HOST
from numkv.core.errors import BackendUnavailableError
from numkv.cuda.runtime import allocations, driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.dispatch import backends
from numkv.ops.attention import _dense_sequences
from numkv.ops.checked import ABSENT
from numkv.ops.scoring import _ONLY_SLOT, _uploaded
from numkv.paged.storage import unit_scale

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
    "capability",
    "device_name",
    "allocate",
    "free",
    "zero",
    "upload",
    "download",
    "wait_for",
    "is_capturing",
    "synchronize",
    "synchronize_device",
    "launcher",
)
_MAX_SHARED_BYTES = {(7, 5): 64 * 1024, (8, 0): 163 * 1024, (9, 0): 227 * 1024}

decoded = functools.cache(Program)


class Event(NamedTuple):
    """`kind` is the driver function's name. `detail` is a size, the producer stream or the kernel's name."""

    kind: str
    stream: int | None
    detail: int | str | None = None


class InterpretedGPU:
    def __init__(self, capability: tuple[int, int] = (8, 0), devices: int = 1) -> None:
        self.target = capability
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

    def to_device(self, array: np.ndarray) -> Allocation:
        """A test's own copy of an array, in C order."""
        allocation = Allocation(array.nbytes, self.current_device(), 0)
        self.memory.view(allocation.address, array.nbytes)[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return allocation

    def to_host(self, allocation: Allocation, dtype) -> np.ndarray:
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
        return _MAX_SHARED_BYTES[self.target]

    def capability(self) -> tuple[int, int]:
        return self.target

    def device_name(self) -> str:
        return "the PTX interpreter"

    def allocate(self, nbytes: int, ordinal: int, stream: int) -> int:
        assert ordinal == self.current_device()
        self.events.append(Event("allocate", stream, nbytes))
        return self.memory.allocate(nbytes)

    def free(self, address: int, nbytes: int, ordinal: int, stream: int) -> None:
        self.events.append(Event("free", stream, nbytes))
        self.memory.free(address)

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

    def synchronize_device(self) -> None:
        self.events.append(Event("synchronize", None))

    def launcher(self, kernel, grid: tuple[int, ...], shared_bytes: int) -> driver.Launcher:
        if shared_bytes > self.max_shared_bytes():
            raise Fault(f"{kernel.name} asks for {shared_bytes} shared bytes, of {self.max_shared_bytes()}")
        program = decoded(kernel.ptx(self.target))

        def run(stream, parameters):
            record = Launch(kernel.name, stream, grid, shared_bytes, self.profile)
            self.events.append(Event("launch", stream, kernel.name))
            self.launches.append(record)
            program.run(self.memory, parameters.tobytes()[: kernel.parameters.nbytes], kernel.threads, record)

        return run


def launch(kernel, grid: int | tuple[int, ...], shared_bytes: int, stream: int, *args) -> None:
    """A test's own kernel, on whatever stands behind the driver. An empty grid does nothing."""
    if math.prod(shape := driver.grid_shape(grid)):
        arguments = dict(zip(kernel.parameters.names, args, strict=True))
        driver.launcher(kernel, shape, shared_bytes)(stream, kernel.parameters.pack(arguments))


@contextlib.contextmanager
def interpreted_gpu(capability: tuple[int, int] = (8, 0), devices: int = 1) -> Iterator[InterpretedGPU]:
    """Inside the block, `numkv.cuda.runtime.driver` runs on the interpreter."""
    gpu = InterpretedGPU(capability, devices)
    with mock.patch.multiple(driver, **{name: getattr(gpu, name) for name in REPLACED}), own_allocations():
        yield gpu


def _disown(allocation: Allocation) -> None:
    with contextlib.suppress(AttributeError):
        del allocation.address


@contextlib.contextmanager
def own_allocations() -> Iterator[None]:
    """For a stand-in of the driver, whose addresses mean nothing to the driver before it or to the one after."""
    made, identities, postponed = weakref.WeakSet(), set(), []
    allocate, release = Allocation.__init__, Allocation.__del__

    def allocate_here(allocation, *args):
        made.add(allocation)
        identities.add(id(allocation))  # The collector clears weak references before it calls `__del__`.
        allocate(allocation, *args)

    def release_here(allocation):
        (release if id(allocation) in identities else postponed.append)(allocation)

    forget_uploads()
    try:
        with (
            mock.patch.multiple(Allocation, __init__=allocate_here, __del__=release_here),
            mock.patch.object(allocations, "_retired", {}),
        ):
            try:
                yield
            finally:
                forget_uploads()
                for allocation in made:
                    _disown(allocation)
    finally:
        for allocation in postponed:
            release(allocation)
            _disown(allocation)


def forget_uploads() -> None:
    """What numkv remembers between calls."""
    for remembered in _dense_sequences, _plans, _uploaded, unit_scale:
        remembered.cache_clear()
    for store in _ONLY_SLOT._memo, ABSENT._memo:
        store.clear()
    for device in backends.keys() - {HOST}:
        del backends[device]
