"""Where torch's tensors are, in a fraction of DLPack's time and without importing torch.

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


class Whereabouts:
    """Where a tensor's memory was when it was wrapped. Holding its storage does not stop torch from moving that."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._address, self._storage = tensor, tensor.data_ptr(), tensor.untyped_storage()
        self._extent = self._storage.data_ptr(), self._storage.nbytes()

    def is_freed(self) -> bool:
        return (self._storage.data_ptr(), self._storage.nbytes()) != self._extent

    def is_replaced(self) -> bool:
        """The memory is still there, but the tensor has other memory now."""
        return bool(self._tensor.data_ptr() != self._address)


def whereabouts(given: Any) -> Whereabouts | None:
    """Of a tensor, or of the one that a NumPy array views."""
    while isinstance(given, np.ndarray):
        given = given.base
    return Whereabouts(given) if is_tensor(given) else None


def stream_handle(ordinal: int) -> int:
    """torch's current stream on a GPU, or 0 if torch is not using CUDA."""
    torch = sys.modules.get("torch")
    cuda = getattr(torch, "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return 0
    try:  # What torch's own compiled code calls. The public way takes microseconds.
        return torch._C._cuda_getCurrentRawStream(ordinal)  # type: ignore[union-attr]
    except AttributeError:
        return cuda.current_stream(ordinal).cuda_stream


def device_view(tensor: Any) -> tuple[Any, int, tuple[int, ...], tuple[int, ...], np.dtype]:
    """The storage, address, shape, strides in bytes and dtype of a tensor on a GPU."""
    check_resolved(tensor)
    dtype, storage, address, shape = _DTYPES[tensor.dtype], tensor.untyped_storage(), tensor.data_ptr(), tensor.shape
    if not storage.data_ptr() and 0 not in shape:
        raise BufferError("it has no memory of its own")
    itemsize = dtype.itemsize
    return storage, address, tuple(shape), tuple([itemsize * step for step in tensor.stride()]), dtype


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
