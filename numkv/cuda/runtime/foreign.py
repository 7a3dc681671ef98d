"""Other libraries' GPU arrays in, without copies.

Taking an array in works without a driver, so that a call is checked alike everywhere; running it does not.
"""

import contextlib
import functools
import operator
import sys
from typing import Any

import numpy as np

from numkv.core.errors import BackendUnavailableError, BoundsError, DeviceError
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.array import DeviceArray, dense_strides
from numkv.cuda.runtime.streams import Memory, Stream, cupy_stream, current_stream, torch_stream
from numkv.interop import dlpack, torch_tensors


def as_device_array(arg: str, given: Any, expected: str | None) -> DeviceArray:
    """An array with no elements has no address to say where it is, and is taken to be on the `expected` device."""
    if isinstance(given, DeviceArray):
        return given.view()
    if (array := quick_view(given)) is None:
        needs_dlpack = hasattr(given, "__dlpack__") and not _interface_says_enough(given)
        array = _borrowed(given) if needs_dlpack else _from_interface(arg, given, expected)
    low, high = array.byte_bounds()
    if low < 0 or max(high, array.nbytes, *map(abs, array.strides)) >= 2**63:
        raise BoundsError(arg, f"{arg} has shape {array.shape} and strides {array.strides}, which overflow 64 bits")
    return array


def quick_view(given: Any) -> DeviceArray | None:
    """The arrays of torch and CuPy, whose attributes say in a microsecond what their protocols say in ten."""
    if torch_tensors.is_tensor(given):
        if not given.is_cuda or given.requires_grad:
            return None
        storage, address, shape, strides, dtype = torch_tensors.device_view(given)
        return DeviceArray(
            Memory(storage, given.get_device(), None, torch_stream, True), address, shape, strides, dtype
        )
    if _is_cupys(given) and _is_number(given.dtype):
        memory = Memory(given, given.data.device_id, None, cupy_stream, True)
        if memory.ordinal >= 0:
            return DeviceArray(memory, given.data.ptr, given.shape, given.strides, given.dtype)
    return None


def _is_cupys(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def _interface_says_enough(given: Any) -> bool:
    """The array interface names a stream, which DLPack does not; but it has no bfloat16 or float8."""
    try:
        interface = given.__cuda_array_interface__
        return "stream" in interface and _dtype(given, interface) is not None
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return False


def _dtype(given: Any, interface: dict[str, Any]) -> np.dtype | None:
    own = getattr(given, "dtype", None)
    if isinstance(own, np.dtype) and own.type.__module__ == "ml_dtypes":
        return own
    dtype = np.dtype(interface["typestr"])
    return dtype if dtype.kind in "biufc" else None


def _from_interface(arg: str, given: Any, expected: str | None) -> DeviceArray:
    interface = given.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    dtype = _dtype(given, interface)
    if dtype is None:
        raise TypeError(f"its type {interface['typestr']!r} is not a number's")
    shape, strides = tuple(map(operator.index, interface["shape"])), interface.get("strides")
    strides = dense_strides(shape, dtype.itemsize) if strides is None else tuple(map(operator.index, strides))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"it has shape {shape} and strides {strides}")
    address, read_only = interface["data"]
    address = 0 if 0 in shape else operator.index(address)
    if 0 in shape and expected is not None:
        ordinal: int | None = int(expected.removeprefix("cuda:"))
    else:
        try:
            ordinal = driver.current_device() if 0 in shape else driver.device_of(address)
        except BackendUnavailableError:
            ordinal = 0
    if ordinal is None:
        raise DeviceError(arg, f"{arg} is at address {address:#x}, which is on no GPU")
    if hasattr(given, "__cuda_ndarray__"):  # Numba's
        memory = Memory(given, ordinal, peer=lambda _: Stream(int(given.stream), given.stream), borrowable=True)
    else:
        memory = Memory(given, ordinal, peer=functools.partial(_interface_stream, given))
    return DeviceArray(memory, address, shape, strides, dtype, not read_only)


def _interface_stream(given: Any, ordinal: int) -> Stream | None:
    handle = given.__cuda_array_interface__.get("stream")
    return None if handle is None else Stream(handle)


def _exported_stream(given: Any, ordinal: int) -> Stream:
    """A DLPack producer does not name its stream, but each export orders its work before the consumer's."""
    stream = current_stream(ordinal)
    given.__dlpack__(stream=stream.exported)
    return stream


def _borrowed(given: Any) -> DeviceArray:
    ordinal = int(given.__dlpack_device__()[1])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(BackendUnavailableError):
            stack.enter_context(driver.use_device(ordinal))  # Some export only from the current device.
        stream = current_stream(ordinal).exported
        owner, address, shape, strides, dtype, writeable, _ = dlpack.borrow(given, stream=stream)
    memory = Memory(owner, ordinal, peer=functools.partial(_exported_stream, given), borrowable=True)
    return DeviceArray(memory, address, shape, strides or dense_strides(shape, dtype.itemsize), dtype, writeable)
