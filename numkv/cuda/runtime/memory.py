"""New device arrays, and copies to and from the host. `ordinal` defaults to the current device's."""

import math

import numpy as np

from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.cuda.runtime.array import DeviceArray, dense_strides
from numkv.cuda.runtime.queue import call
from numkv.cuda.runtime.streams import Memory, current_stream


def empty(shape: tuple[int, ...], dtype: np.dtype, ordinal: int | None = None) -> DeviceArray:
    if ordinal is None:
        ordinal = driver.current_device()
    dtype = np.dtype(dtype)
    with driver.use_device(ordinal):
        stream = current_stream(ordinal)
        allocation = Allocation(math.prod(shape) * dtype.itemsize, ordinal, stream)
    memory = Memory(allocation, ordinal, stream)
    return DeviceArray(memory, allocation.address, shape, dense_strides(shape, dtype.itemsize), dtype)


def zeros(shape: tuple[int, ...], dtype: np.dtype, ordinal: int | None = None) -> DeviceArray:
    array = empty(shape, dtype, ordinal)
    with call(array) as queue:
        driver.zero(array.address, array.nbytes, queue.stream)
    return array


def from_host(source: np.ndarray, ordinal: int | None = None) -> DeviceArray:
    """A copy of a contiguous array in ordinary, pageable memory."""
    array = empty(source.shape, source.dtype, ordinal)
    with call(array) as queue:
        driver.upload(array.address, source, queue.stream)
    return array


def to_host(array: DeviceArray) -> np.ndarray:
    """A contiguous copy. The gaps of a strided array are downloaded too, which needs no kernel."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = array.byte_bounds()
    span = np.empty(high - low, np.uint8)
    with call(array) as queue:
        driver.download(span, low, queue.stream)
    view: np.ndarray = np.ndarray(array.shape, array.dtype, span, array.address - low, array.strides)
    return view if view.flags.c_contiguous else view.copy()
