"""torch's host tensors as NumPy arrays, in a fraction of DLPack's time and without importing torch.

`Tensor.numpy()` has no bfloat16 or float8, and would forbid the caller ever to resize the tensor.
"""

import ctypes
import sys
from typing import Any

import numpy as np


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """All that follows an address, since a ctypes type for each length would be slow. It keeps `storage` alive."""

    __slots__ = ("storage",)


class _Dtypes(dict[Any, np.dtype]):
    """By torch's dtype, whose name is the same."""

    def __missing__(self, dtype: Any) -> np.dtype:
        name = str(dtype).removeprefix("torch.")
        # NumPy's types of under 8 bits take a byte for each element, and torch's do not.
        if name not in np.sctypeDict or name.endswith(("int1", "int2", "int4")):
            raise BufferError(f"its type {dtype} is not one of NumPy's")
        self[dtype] = np.dtype(name)
        return self[dtype]


_DTYPES = _Dtypes()


def is_tensor(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_resolved(tensor: Any) -> None:
    if tensor.is_neg() or tensor.is_conj():
        raise BufferError("its memory is yet to be negated or conjugated: call resolve_neg() and resolve_conj()")


def host_view(tensor: Any) -> np.ndarray:
    if not tensor.is_cpu:
        raise BufferError(f"it is on the device {tensor.device}, which is neither the host nor CUDA")
    check_resolved(tensor)
    dtype, storage = _DTYPES[tensor.dtype], tensor.untyped_storage()
    address, nbytes, itemsize = storage.data_ptr(), storage.nbytes(), dtype.itemsize
    if not (address and nbytes):
        if tensor.numel():
            raise BufferError("it has no memory of its own")
        return np.empty(tensor.shape, dtype)
    memory = _Memory.from_address(address)
    memory.storage = storage  # Not the tensor, which can be given other storage.
    strides = None if tensor.is_contiguous() else [itemsize * step for step in tensor.stride()]
    offset = itemsize * tensor.storage_offset() if tensor.numel() else 0
    return np.ndarray(tensor.shape, dtype, memoryview(memory)[:nbytes], offset, strides)  # NumPy checks the bounds.
