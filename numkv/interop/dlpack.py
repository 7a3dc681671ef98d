"""DLPack capsules of any device, read and written through ctypes. NumPy's own support has no bfloat16 or float8."""

import contextlib
import ctypes
import struct
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from numkv.interop import torch_tensors

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_VERSION = (1, 1)  # the first with float8
_READ_ONLY, _COPIED = 1, 2

_IMMUTABLE = "jax", "jaxlib", "tensorflow"  # Their arrays never change, but their capsules do not say so.

_HEADER = struct.Struct("IIPPQ")  # of a versioned tensor: major, minor, context, deleter, flags
_TENSOR = struct.Struct("PiiiBBHPPQ")  # data, device type and id, ndim, code, bits, lanes, shape, strides, offset

_DTYPES_BY_CODE: dict[int, list[Any]] = {
    0: [np.int8, np.int16, np.int32, np.int64],
    1: [np.uint8, np.uint16, np.uint32, np.uint64],
    2: [np.float16, np.float32, np.float64],
    4: [ml_dtypes.bfloat16],
    5: [np.complex64, np.complex128],
    6: [np.bool_],
    7: [ml_dtypes.float8_e3m4],
    8: [ml_dtypes.float8_e4m3],
    9: [ml_dtypes.float8_e4m3b11fnuz],
    10: [ml_dtypes.float8_e4m3fn],
    11: [ml_dtypes.float8_e4m3fnuz],
    12: [ml_dtypes.float8_e5m2],
    13: [ml_dtypes.float8_e5m2fnuz],
    14: [ml_dtypes.float8_e8m0fnu],
}
_TYPES = {
    dtype: (code, 8 * dtype.itemsize, 1) for code, types in _DTYPES_BY_CODE.items() for dtype in map(np.dtype, types)
}
_DTYPES = {code_bits_lanes: dtype for dtype, code_bits_lanes in _TYPES.items()}

# Private prototypes: those of `ctypes.pythonapi` are shared with other libraries.
_CAPSULE_QUERY = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _CAPSULE_QUERY(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class Tensor(NamedTuple):
    """Strides are in bytes, or None for C order. `owner` keeps the memory alive."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype
    writeable: bool
    device: tuple[int, int]


class _Holder:
    """Becomes the base of the NumPy array that it describes, and so ties `owner` to it."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _bytes_at(address: int, count: int) -> Any:
    return (ctypes.c_char * count).from_address(address)


def _integers_at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _open(capsule: Any) -> tuple[Any, int]:
    """The bytes of a capsule's tensor structure, and its flags."""
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError(f"the capsule is named {name!r}")
    address, flags = _capsule_pointer(capsule, name), 0
    if name != b"dltensor":
        major, _, _, _, flags = _HEADER.unpack(_bytes_at(address, _HEADER.size))
        if major != _VERSION[0]:
            raise BufferError(f"it uses version {major} of the protocol")
        address += _HEADER.size
    return _bytes_at(address, _TENSOR.size), flags


def borrow(producer: Any, **options: Any) -> Tensor:
    """The producer's own memory. The capsule is never marked as used, so dropping it runs the producer's deleter."""
    if torch_tensors.is_tensor(producer):
        torch_tensors.check_resolved(producer)  # torch exports a lazily negated tensor with the wrong sign.
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, copy=False, **options)
    except TypeError:
        capsule = producer.__dlpack__(**options)
    fields, flags = _open(capsule)
    data, device_type, device_id, ndim, code, bits, lanes, shape, strides, offset = _TENSOR.unpack(fields)
    dtype = _DTYPES.get((code, bits, lanes))
    if dtype is None:
        raise BufferError(f"its type (code {code}, {lanes} x {bits} bits) is not one of NumPy's")
    if flags & _COPIED:
        raise BufferError("its library made a copy")
    sizes = tuple(_integers_at(shape, ndim)[:])
    if not data and 0 not in sizes:
        raise BufferError("it has no memory of its own")
    return Tensor(
        capsule,
        data + offset,
        sizes,
        tuple([step * (bits // 8) for step in _integers_at(strides, ndim)[:]]) if strides else None,
        dtype,
        not flags & _READ_ONLY and type(producer).__module__.partition(".")[0] not in _IMMUTABLE,
        (device_type, device_id),
    )


def host_view(producer: Any) -> np.ndarray:
    """NumPy's own reader takes a third of the time, but lacks dtypes, and makes every legacy capsule read-only."""
    if torch_tensors.is_tensor(producer):
        return torch_tensors.host_view(producer)
    try:
        if not str(getattr(producer, "dtype", "")).endswith("bfloat16"):  # A refusal is slow, and this one common.
            array = np.from_dlpack(producer, copy=False)
            if array.flags.writeable and not array.flags.owndata:  # For a null pointer it makes memory up.
                return array
    except (BufferError, RuntimeError, TypeError):
        pass
    owner, address, shape, strides, dtype, writeable, (device_type, _) = borrow(producer)
    if device_type not in (CPU, CUDA_HOST):
        raise BufferError(f"it is on a device of type {device_type}, which is neither the host nor CUDA")
    if 0 in shape:
        return np.empty(shape, dtype)
    data, typestr = (address, not writeable), f"|V{dtype.itemsize}"
    interface = {"data": data, "shape": shape, "strides": strides, "typestr": typestr, "version": 3}
    return np.asarray(_Holder(owner, interface)).view(dtype)


def export(tensor: Tensor, max_version: tuple[int, int] | None) -> Any:
    """A capsule for `tensor`, whose strides are given.

    It is NumPy's capsule of a placeholder, with the fields replaced. A deleter written in Python could not run
    while an exception is being raised or the interpreter is shutting down; NumPy's can.
    """
    owner, address, shape, strides, dtype, writeable, device = tensor
    if dtype not in _TYPES or strides is None or any(stride % dtype.itemsize for stride in strides):
        raise BufferError(f"DLPack cannot describe dtype {dtype} with strides {strides}")
    byte = np.zeros(1, np.uint8)
    interface = {"data": (byte.ctypes.data, not writeable), "shape": shape, "strides": (0,) * len(shape)}
    placeholder = np.asarray(_Holder((owner, byte), {**interface, "typestr": "|u1", "version": 3}))
    capsule = None
    with contextlib.suppress(TypeError):  # NumPy 2.0 has only the legacy capsule.
        capsule = placeholder.__dlpack__(max_version=max_version)
    capsule = capsule or placeholder.__dlpack__()
    fields, _ = _open(capsule)
    *_, shape_at, strides_at, _ = _TENSOR.unpack(fields)
    if strides_at:  # NumPy may leave them out where there is at most one element.
        _integers_at(strides_at, len(shape))[:] = [stride // dtype.itemsize for stride in strides]
    _TENSOR.pack_into(fields, 0, address, *device, len(shape), *_TYPES[dtype], shape_at, strides_at, 0)
    return capsule
