"""An array on a GPU: an address, a shape and strides."""

import functools
import math
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.cuda.runtime.queue import call
from numkv.cuda.runtime.streams import Memory, Stream, current_stream
from numkv.interop import dlpack

Shape = tuple[int, ...]

VECTOR_BYTES = 16  # The widest access. An array that is aligned to it takes the fast kernels.
_UNORDERED = -1  # As a DLPack stream: the consumer orders its own work.


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool


@functools.lru_cache(maxsize=256)
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


class DeviceArray:
    """A strided view of GPU memory, with strides in bytes. Its methods are NumPy's, but never copy.

    Give it to torch or CuPy with their `from_dlpack`, or to Numba with `as_cuda_array`; `copy_to_host` downloads it.
    """

    __slots__ = ("__weakref__", "_writeable", "address", "dtype", "memory", "shape", "strides")
    __array_ufunc__ = None

    def __init__(
        self, memory: Memory, address: int, shape: Shape, strides: Shape, dtype: np.dtype, writeable: bool = True
    ) -> None:
        self.memory = memory
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self._writeable = writeable

    @property
    def device(self) -> str:
        return f"cuda:{self.memory.ordinal}"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> Flags:
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return Flags(self._writeable, 0 in self.shape or all(size == 1 or a == b for size, a, b in axes))

    def byte_bounds(self) -> tuple[int, int]:
        """The lowest address in use, and the one after the highest."""
        if 0 in self.shape:
            return self.address, self.address
        low, high = self.address, self.address + self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<DeviceArray: {self.shape} {self.dtype} on {self.device}>"

    def _like(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "DeviceArray":
        address = self.address + offset
        return DeviceArray(self.memory, address, tuple(shape), tuple(strides), self.dtype, self._writeable)

    def view(self, dtype: Any = None) -> "DeviceArray":
        """The same bytes, as `dtype` if one is given. To change the item size, the last axis must be contiguous."""
        view = self._like(self.shape, self.strides)
        if dtype is not None:
            view.dtype = np.dtype(dtype)
        if view.itemsize != self.itemsize:
            row = self.shape[-1] * self.itemsize if self.shape else 0
            if not self.shape or row % view.itemsize or (self.shape[-1] > 1 and self.strides[-1] != self.itemsize):
                raise ValueError(f"the last axis of {self} cannot be viewed as {view.dtype}")
            view.shape, view.strides = (*self.shape[:-1], row // view.itemsize), (*self.strides[:-1], view.itemsize)
        return view

    def transpose(self, *axes: Any) -> "DeviceArray":
        order = _as_tuple(axes) or range(self.ndim)[::-1]
        shape = [self.shape[axis] for axis in order]
        if sorted(axis % self.ndim for axis in order) != list(range(self.ndim)):
            raise ValueError(f"{axes} is not an order of {self.ndim} axes")
        return self._like(shape, [self.strides[axis] for axis in order])

    def reshape(self, *sizes: Any) -> "DeviceArray":
        """Raises `ValueError` where NumPy would copy."""
        shape = _as_tuple(sizes)
        if shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {_as_tuple(sizes)}")
        if not self.size:
            return self._like(shape, dense_strides(shape, self.itemsize))
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides, left, step = [], 1, self.itemsize  # `left` elements, `step` bytes apart, are yet to be given an axis
        for size in reversed(shape):
            while left % size:
                outer_size, outer_stride = axes.pop()
                if left == 1:
                    step = outer_stride
                elif outer_stride != left * step:
                    raise ValueError(f"reshaping {self.shape} with strides {self.strides} to {shape} needs a copy")
                left *= outer_size
            strides.append(step)
            left, step = left // size, step * size
        return self._like(shape, strides[::-1])

    def __getitem__(self, index: Any) -> "DeviceArray":
        """Basic indexing. Even a single element is a view."""
        entries = index if isinstance(index, tuple) else (index,)
        unindexed = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        if unindexed < 0:
            raise IndexError(f"too many indices for {self}")
        axis, offset = 0, 0
        shape: list[int] = []
        strides: list[int] = []
        for entry in entries:
            if entry is None:
                shape.append(1)
                strides.append(0)
            elif entry is ...:
                shape += self.shape[axis : axis + unindexed]
                strides += self.strides[axis : axis + unindexed]
                axis, unindexed = axis + unindexed, 0
            elif isinstance(entry, slice):
                chosen = range(self.shape[axis])[entry]
                shape.append(len(chosen))
                strides.append(self.strides[axis] * (chosen.step if chosen else 1))
                offset += self.strides[axis] * (chosen.start if chosen else 0)
                axis += 1
            elif isinstance(entry, int | np.integer) and not isinstance(entry, bool):
                offset += self.strides[axis] * range(self.shape[axis])[entry]
                axis += 1
            else:
                raise IndexError("a device array is indexed only by integers, slices, None and ...")
        return self._like([*shape, *self.shape[axis:]], [*strides, *self.strides[axis:]], offset)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the array is on {self.device}, and is not copied silently: call its copy_to_host()")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"an array on {self.device} cannot be pickled or copied: call its copy_to_host()")

    def __array_function__(self, function: Any, classes: Any, args: Any, options: Any) -> Any:
        """Answers `np.shares_memory` and `np.broadcast_to`, so that the code that uses them serves every device."""
        if function is np.broadcast_to:
            outline = np.broadcast_to(self._outline(), *args[1:], **options)
            return DeviceArray(self.memory, self.address, outline.shape, outline.strides, self.dtype, writeable=False)
        if function is not np.shares_memory:
            return NotImplemented
        first, second, *effort = args
        if not (isinstance(first, DeviceArray) and isinstance(second, DeviceArray)):
            return False
        (low, high), (other_low, other_high) = first.byte_bounds(), second.byte_bounds()
        if max(low, other_low) >= min(high, other_high):
            return False
        return np.shares_memory(first._outline(), second._outline(), *effort, **options)

    def _outline(self) -> np.ndarray:
        """A NumPy array at the same addresses. Its items are cut down to no fields, so it cannot even be printed."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        holder = types.SimpleNamespace(__array_interface__={**interface, "data": (self.address, True), "version": 3})
        return np.asarray(holder).view(np.dtype({"names": [], "formats": [], "itemsize": self.itemsize}))

    def copy_to_host(self) -> np.ndarray:
        """A contiguous NumPy copy. It waits for the work that produces the array."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        low, high = self.byte_bounds()
        span = np.empty(high - low, np.uint8)  # With a strided array's gaps, so that no kernel is needed.
        with call(self) as queue:
            driver.download(span, low, queue.stream)
        view: np.ndarray = np.ndarray(self.shape, self.dtype, span, self.address - low, self.strides)
        return view if view.flags.c_contiguous else view.copy()

    def _share(self, consumer: Stream | None = None) -> Stream:
        """Make the array ready on the caller's stream, which is returned, and on `consumer`."""
        memory = self.memory
        if memory.peer is None:
            memory.peer, memory.borrowable = current_stream, True
        if isinstance(memory.owner, Allocation):
            memory.owner.exported = True
        with call(self) as queue:
            if consumer is not None and consumer != _UNORDERED:
                driver.wait_for(consumer, queue.stream)
        return queue.stream

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        is_numpys = self.dtype.type.__module__ != "ml_dtypes"
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if self.flags.c_contiguous else self.strides,
            "typestr": self.dtype.str if is_numpys else f"<V{self.itemsize}",
            "data": (self.address if self.size else 0, not self._writeable),
            "stream": self._share().exported,
        }

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"the array is on {self.device}, and is exported without a copy: see copy_to_host()")
        if stream is not None and stream < _UNORDERED:
            raise ValueError(f"stream is {stream}, but must be a CUDA stream's handle, or -1")
        tensor = dlpack.Tensor(self.memory, self.address, self.shape, self.strides, self.dtype, self._writeable, device)
        capsule = dlpack.export(tensor, max_version)
        self._share(Stream(stream or 0))
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.memory.ordinal


def _as_tuple(args: tuple[Any, ...]) -> Shape:
    """Integers that were given one by one, or as a sequence."""
    return tuple(map(operator.index, args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args))
