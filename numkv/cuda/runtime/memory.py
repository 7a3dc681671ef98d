"""New device arrays. `ordinal` defaults to the current device's."""

import math
import operator

import numpy as np

from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.cuda.runtime.array import DeviceArray, dense_strides
from numkv.cuda.runtime.queue import call
from numkv.cuda.runtime.streams import Memory, current_stream


def empty(shape: tuple[int, ...], dtype: np.dtype, ordinal: int | None = None) -> DeviceArray:
    if ordinal is None:
        ordinal = driver.current_device()
    shape, dtype = tuple(map(operator.index, shape)), np.dtype(dtype)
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
