"""One operation's work on a GPU: its device, its stream, and its place among other work on the same memory."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from numkv.cuda import driver
from numkv.cuda.array import DeviceArray
from numkv.cuda.streams import Memory, Stream, current_stream
from numkv.errors import NumKVError

if TYPE_CHECKING:
    from numkv.cuda.jit import Kernel


class Queue:
    """Queues work on the stream of one `call`. Nothing here waits for the GPU."""

    def __init__(self, ordinal: int, stream: Stream) -> None:
        self.ordinal = ordinal
        self.stream = stream
        self._awaited = {stream}
        self._used: list[Memory] = []
        self._scratch: list[driver.Allocation] = []

    def launch(self, kernel: "Kernel", grid: int | tuple[int, ...], shared_bytes: int, *args: Any) -> None:
        driver.launch(kernel, grid, shared_bytes, self.stream, *args)

    def scratch(self, nbytes: int, zeroed: bool = False) -> int:
        """The address of memory that lasts until this call's work is done."""
        allocation = driver.allocate(nbytes, self.stream)
        self._scratch.append(allocation)
        if zeroed:
            driver.zero(allocation.address, nbytes, self.stream)
        return allocation.address

    def resident(self, memo: dict[Any, Any], key: Hashable, build: Callable[[], np.ndarray]) -> int:
        """The address of the contiguous array `build()`, which is uploaded once for each device and kept in `memo`."""
        entry = Memory, self.ordinal, key
        memory = memo.get(entry)
        if memory is None:
            values = build()
            allocation = driver.allocate(values.nbytes, self.stream)
            driver.upload(allocation.address, values, self.stream)
            memory = memo[entry] = Memory(allocation, self.ordinal, self.stream)
        elif memory.last is not None and memory.last != self.stream:
            self._awaited.discard(memory.last)  # Another thread may have uploaded it after this call's earlier wait.
        self._use(memory)
        return int(memory.owner.address)

    def _wait_for(self, stream: Stream | None) -> None:
        if stream is not None and stream not in self._awaited:
            self._awaited.add(stream)
            driver.wait_for(self.stream, stream)

    def _use(self, memory: Memory) -> None:
        self._wait_for(memory.last)
        memory.move_to(self.stream)
        self._used.append(memory)

    def _finish(self, peers: set[Stream]) -> None:
        # Peers may read what was written, or reuse what was read. Another thread may have moved memory meanwhile.
        for stream in peers.union(memory.last for memory in self._used if memory.last is not None):
            driver.wait_for(stream, self.stream)
        self._used.clear()
        self._scratch.clear()


@contextlib.contextmanager
def call(*arrays: DeviceArray | None) -> Iterator[Queue]:
    """Work on every array that an operation reads or writes, all of one device, inputs before caches.

    It runs on a stream that the arrays' libraries are using: the first that is not the default one, if there is one.
    It comes after earlier work on the arrays, and before their libraries' later work.
    """
    memories = dict.fromkeys(array.memory for array in arrays if array is not None)
    ordinal = next(iter(memories)).ordinal
    with driver.use_device(ordinal):
        sources = dict.fromkeys((memory.peer, memory.borrowable) for memory in memories)
        streams = [(peer(ordinal), borrowable) for peer, borrowable in sources if peer is not None]
        offered = [stream for stream, borrowable in streams if borrowable and stream is not None]
        queue = Queue(ordinal, next(filter(None, offered), offered[0]) if offered else current_stream(ordinal))
        if queue.stream and driver.is_capturing(queue.stream):
            raise NumKVError("numkv cannot be captured in a CUDA graph: a replay would use plans that have been freed")
        peers = {stream for stream, _ in streams if stream is not None}
        for stream in peers:
            queue._wait_for(stream)
        for memory in memories:
            queue._use(memory)
        try:
            yield queue
        finally:
            queue._finish(peers)
