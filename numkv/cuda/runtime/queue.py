"""One operation's work on a GPU: its device, its stream, and its place among other work on the same memory."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from numkv.core.errors import NumKVError
from numkv.core.memo import Owner, once
from numkv.core.operands import Array
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation, allocate
from numkv.cuda.runtime.streams import Memory, Stream, current_stream

if TYPE_CHECKING:
    from numkv.cuda.compiler.jit import Kernel


class Launch(NamedTuple):
    kernel: "Kernel"
    run: driver.Launcher
    parameters: "array[int]"


def _no_copies(*_: Any) -> dict[int, Memory]:
    return {}


class Queue:
    """Inside a `with` block, queues work on all the `memories` of one device. Nothing here waits for the GPU.

    It runs on a stream that their libraries are using: the first that is not the default one, if there is one.
    It comes after earlier work on them, and before their libraries' later work.
    """

    __slots__ = (
        "_awaited",
        "_device",
        "_memories",
        "_peers",
        "launches",
        "ordinal",
        "residents",
        "scratches",
        "stream",
    )

    def __init__(self, memories: list[Memory]) -> None:
        self._memories, self.ordinal = memories, memories[0].ordinal
        self.launches: list[Launch] = []
        self.residents: list[Memory] = []
        self.scratches: list[tuple[int, int]] = []  # Addresses and sizes.

    def __enter__(self) -> Self:
        self._device = driver.use_device(self.ordinal)
        self._device.__enter__()
        try:
            self._begin()
        except BaseException:
            self._device.__exit__(None, None, None)
            raise
        return self

    def _begin(self) -> None:
        chosen, asked, self._peers = None, None, []
        for memory in self._memories:
            if memory.peer is not None and memory.peer is not asked:
                asked = memory.peer
                if (stream := asked(self.ordinal)) is not None:
                    self._peers.append(stream)
                    if memory.borrowable and not chosen:
                        chosen = stream
        self.stream = stream = current_stream(self.ordinal) if chosen is None else chosen
        if stream and driver.is_capturing(stream):
            raise NumKVError("numkv cannot be captured in a CUDA graph: a replay would use plans that have been freed")
        self._awaited = {stream, None}
        for peer_stream in self._peers:
            self._wait_for(peer_stream)
        self._use(self._memories)

    def __exit__(self, *error: object) -> None:
        stream = self.stream
        try:
            # Peers may read what was written, or reuse what was read. Another thread may have moved memory meanwhile.
            others = [memory.last for memory in self._memories if memory.last != stream] + self._peers
            for other in set(others) - {stream} if others else ():
                driver.wait_for(other, stream)  # type: ignore[arg-type]
            for address, nbytes in self.scratches:
                driver.free(address, nbytes, self.ordinal, stream)
        finally:
            self._device.__exit__(None, None, None)

    def _wait_for(self, stream: Stream | None) -> None:
        if stream not in self._awaited:
            self._awaited.add(stream)
            driver.wait_for(self.stream, stream)  # type: ignore[arg-type]

    def _use(self, memories: Iterable[Memory]) -> None:
        stream = self.stream
        for memory in memories:
            if (last := memory.last) is None:
                memory.last = stream
            elif last != stream:
                self._wait_for(last)
                memory.move_to(stream)

    def launch(self, kernel: "Kernel", grid: int | tuple[int, ...], shared_bytes: int, /, **arguments: Any) -> None:
        """With so much dynamic shared memory a block. An empty grid does nothing."""
        if math.prod(shape := driver.grid_shape(grid)):
            launch = Launch(kernel, driver.launcher(kernel, shape, shared_bytes), kernel.parameters.pack(arguments))
            launch.run(self.stream, launch.parameters)
            self.launches.append(launch)

    def scratch(self, nbytes: int) -> int:
        """The address of memory that lasts until this call's work is done."""
        address = allocate(nbytes, self.ordinal, self.stream)
        self.scratches.append((address, nbytes))
        return address

    def upload(self, values: np.ndarray) -> int:
        """The address of a copy of contiguous `values` in scratch memory."""
        driver.upload(address := self.scratch(values.nbytes), values, self.stream)
        return address

    def resident(self, build: Callable[..., np.ndarray], owner: Owner, *args: Hashable) -> int:
        """The address of the contiguous array `build(owner, *args)`, which is uploaded once for each device."""
        copies = once(_no_copies, owner, build, args)
        memory = copies.get(self.ordinal)
        if memory is None:
            values = build(owner, *args)
            allocation = Allocation(values.nbytes, self.ordinal, self.stream)
            driver.upload(allocation.address, values, self.stream)
            memory = copies[self.ordinal] = Memory(allocation, self.ordinal, self.stream)
        elif memory.last != self.stream:
            self._awaited.discard(memory.last)  # Another thread may have uploaded it after this call's earlier wait.
        self._use([memory])
        self._memories.append(memory)
        self.residents.append(memory)
        return int(memory.owner.address)


def call(*arrays: Array | None) -> Queue:
    """For every array that an operation reads or writes, inputs before caches."""
    return Queue([each.memory for each in arrays if each is not None])
