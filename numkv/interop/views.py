"""Callers' arrays in, private views out: NumPy's on the host, and the back end's own on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numkv.core.backend import HOST
from numkv.core.errors import DeviceError, DTypeError, NumKVError
from numkv.core.headroom import require
from numkv.core.operands import Array
from numkv.interop import dlpack

# Such a view is tied to a back end's streams, so `numkv.dispatch` says how to make one.
view_on_gpu: Callable[[str, Any, str | None], Array] = NotImplemented


def as_array(arg: str, given: Any, device: str | None = None) -> Array:
    """A view of `given` whose shape and strides nobody else can change. It must live on `device`, if one is named.

    An array in the other byte order is the exception: it becomes a read-only copy, which `is_byte_swapped` knows.
    """
    if type(given) is np.ndarray and (device is HOST or device is None) and given.dtype.isnative:
        return given.view()
    array = _native(arg, given.view(np.ndarray)) if isinstance(given, np.ndarray) else _foreign(arg, given, device)
    if device is not None and array.device != device:
        raise DeviceError(arg, f"{arg} is on {array.device}, but the call's other arrays are on {device}")
    return array


class _Swapped(np.ndarray):
    """Owns a copy in native byte order, and so marks the views of it."""


def _native(arg: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.isnative:
        return array
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    require(f"a copy of {arg} in native byte order", distinct.nbytes)
    native = distinct.view(_Swapped).byteswap()
    return np.broadcast_to(native.view(array.dtype.newbyteorder("="), np.ndarray), array.shape)


def is_byte_swapped(array: Array) -> bool:
    """Whether this is only a copy of the caller's array, or a view of one."""
    while type(array) is np.ndarray:
        array = array.base
    return type(array) is _Swapped


def is_array(given: Any) -> bool:
    return hasattr(given, "__dlpack__") or hasattr(given, "__cuda_array_interface__")


def is_on_gpu(given: Any) -> bool:
    if (is_cuda := getattr(given, "is_cuda", None)) is not None:  # torch's, and much quicker than its DLPack device
        return bool(is_cuda)
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(given, "__cuda_array_interface__")


def _foreign(arg: str, given: Any, device: str | None) -> Array:
    if getattr(given, "requires_grad", False):
        raise DTypeError(arg, f"{arg} requires a gradient, which numkv does not compute: pass {arg}.detach()")
    try:
        if is_on_gpu(given):
            if device == HOST:
                raise DeviceError(arg, f"{arg} is on a GPU, but the call's other arrays are on {HOST}")
            return view_on_gpu(arg, given, device)
        if hasattr(given, "__dlpack__"):
            return dlpack.host_view(given)
    except NumKVError:
        raise
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(arg, f"{arg} cannot be shared without a copy: {error}") from error
    raise DTypeError(arg, f"{arg} is a {type(given).__name__}, but must be an array")


def on_host(array: Array) -> np.ndarray:
    """A checked array itself, or a copy of it from its GPU, which waits for the work that produces it."""
    return array if type(array) is np.ndarray else array.copy_to_host()
