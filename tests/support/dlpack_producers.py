"""A stand-in for another library's host array, which offers nothing but DLPack."""

from numkv.interop import dlpack


class Exported:
    def __init__(self, array, device=(dlpack.CPU, 0), versioned=True):
        described = array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable
        self.tensor, self.versioned = dlpack.Tensor(array, *described, device), versioned

    def __dlpack_device__(self):
        return self.tensor.device

    def __dlpack__(self, *, max_version=None, **options):
        return dlpack.export(self.tensor, max_version if self.versioned else None)
