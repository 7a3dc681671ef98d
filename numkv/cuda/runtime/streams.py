"""Which stream the caller is using, and the order of the work on a piece of memory."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

from numkv.cuda.runtime.allocations import Allocation
from numkv.interop import torch_tensors

_LEGACY_DEFAULT = 1


class Stream(int):
    """A stream's handle, which keeps alive the object whose end would destroy the stream."""

    owner: Any

    def __new__(cls, handle: int, owner: Any = None) -> Self:
        stream = super().__new__(cls, 0 if handle == _LEGACY_DEFAULT else handle)
        stream.owner = owner
        return stream

    @property
    def exported(self) -> int:
        """The handle as DLPack and the CUDA array interface write it. Both forbid 0."""
        return int(self) or _LEGACY_DEFAULT


DEFAULT = Stream(0)


_lasting_stream = functools.lru_cache(maxsize=256)(Stream)


def torch_stream(ordinal: int) -> Stream:
    return _lasting_stream(torch_tensors.stream_handle(ordinal))  # torch never destroys a stream.


def cupy_stream(ordinal: int) -> Stream:
    if "cupy" not in sys.modules or (cuda := getattr(sys.modules["cupy"], "cuda", None)) is None:
        return DEFAULT
    stream = cuda.get_current_stream(ordinal)
    return Stream(stream.ptr, stream) if stream.ptr else DEFAULT


def current_stream(ordinal: int) -> Stream:
    """The stream that the caller has made current in torch or in CuPy, or else the default one."""
    return torch_stream(ordinal) or cupy_stream(ordinal)


class Memory:
    """What all the views of one device array share. `owner` keeps the bytes alive.

    `last` is a stream that comes after all of numkv's work on them. For memory that another library uses too,
    `peer(ordinal)` is the stream that it is using now, or None if it has no work pending. numkv runs on that stream
    only if it is `borrowable`: if holding the `Stream` keeps it valid without holding an array.
    """

    __slots__ = ("borrowable", "last", "ordinal", "owner", "peer")

    def __init__(
        self,
        owner: Any,
        ordinal: int,
        last: Stream | None = None,
        peer: Callable[[int], Stream | None] | None = None,
        borrowable: bool = False,
    ) -> None:
        self.owner = owner
        self.ordinal = ordinal
        self.last = last
        self.peer = peer
        self.borrowable = borrowable

    def move_to(self, stream: Stream) -> None:
        """Note that `stream` now comes after all of numkv's work on this memory."""
        if stream != self.last:
            self.last = stream
            if isinstance(self.owner, Allocation):
                self.owner.last = stream
