"""Stand-ins for other libraries' GPU arrays. Each offers only what its library does, over a `DeviceArray`'s bytes."""

import sys
import types

from numkv.interop import dlpack


def _interface(array, version, **fields):
    is_numpys = array.dtype.type.__module__ == "numpy"
    return {
        "version": version,
        "shape": array.shape,
        "strides": None if array.flags.c_contiguous else array.strides,
        "typestr": array.dtype.str if is_numpys else f"<V{array.itemsize}",
        "data": (array.address if array.size else 0, not array.flags.writeable),
        **fields,
    }


class InterfaceArray:
    """Only the CUDA array interface. `fields` add to or replace its entries."""

    def __init__(self, array, version=3, **fields):
        self.array, self.version, self.fields = array, version, fields

    @property
    def __cuda_array_interface__(self):
        return _interface(self.array, self.version, **self.fields)


class DLPackArray:
    """Only DLPack. `consumers` are the streams that it was asked to order its work before."""

    def __init__(self, array):
        self.array, self.consumers = array, []

    def __dlpack_device__(self):
        return 2, self.array.memory.ordinal

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert type(stream) is int
        assert stream != 0
        self.consumers.append(stream)
        array, device = self.array, self.__dlpack_device__()
        described = array.address, array.shape, array.strides, array.dtype, array.flags.writeable
        return dlpack.export(dlpack.Tensor(array, *described, device), max_version)


class LegacyDLPackArray(DLPackArray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Library:
    """Takes the place of a module. `current` is the handle of its current stream."""

    def __init__(self, monkeypatch, name):
        self.current = 0
        monkeypatch.setitem(sys.modules, name, self)


class Torch(Library):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, "torch")
        self.cuda = types.SimpleNamespace(
            is_initialized=lambda: True, current_stream=lambda device: types.SimpleNamespace(cuda_stream=self.current)
        )

    class Tensor(DLPackArray):
        is_cuda = True
        requires_grad = False

        def __init__(self, array):
            super().__init__(array)
            self.shape, self.dtype = array.shape, f"torch.{array.dtype}"
            self._strides = tuple(stride // array.itemsize for stride in array.strides)

        def is_neg(self):
            return False

        def is_conj(self):
            return False

        def get_device(self):
            return self.array.memory.ordinal

        def untyped_storage(self):
            return self

        def nbytes(self):
            return self.array.nbytes

        def data_ptr(self):
            return self.array.address if 0 not in self.shape else 0

        def stride(self):
            return self._strides


class CuPy(Library):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, "cupy")
        self.cuda = types.SimpleNamespace(get_current_stream=lambda device_id: types.SimpleNamespace(ptr=self.current))

    class ndarray(DLPackArray):
        flags = types.SimpleNamespace(c_contiguous=True, owndata=True)

        def __init__(self, array):
            super().__init__(array)
            self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype
            self.data = types.SimpleNamespace(ptr=array.address, device_id=array.memory.ordinal)


def numba_stream(handle):
    from cuda.bindings.driver import CUstream
    from numba.cuda.cudadrv.driver import Stream

    return Stream(CUstream(handle), external=True)


def numba_array(array, stream=0):
    """Numba's own class, which needs no driver to describe memory that it was given."""
    from cuda.bindings.driver import CUdeviceptr
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.cudadrv.driver import MemoryPointer

    pointer = MemoryPointer(None, CUdeviceptr(array.address), array.nbytes, owner=array)
    return DeviceNDArray(array.shape, array.strides, array.dtype, stream=stream, gpu_data=pointer)
