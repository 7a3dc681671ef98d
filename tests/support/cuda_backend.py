"""The CUDA side of the test seam: a GPU if there is one, and otherwise the PTX interpreter."""

import contextlib
import ctypes
import functools
import weakref
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

import numkv
from numkv.cuda.compiler.jit import Kernel
from numkv.cuda.runtime import driver, memory
from numkv.cuda.runtime.array import DeviceArray
from numkv.cuda.variants import variants
from support.ptx import interpreted_gpu


@functools.cache
def has_gpu():
    try:
        driver.require()
    except numkv.BackendUnavailableError:
        return False
    return True


def _outermost(array):
    holder = array
    while (holder := getattr(holder, "base", None)) is not None:
        array = holder if isinstance(holder, np.ndarray) else array
    return array


class CudaBackend:
    """The methods are those of `CpuBackend`. `gpu` is the interpreter, or None on hardware."""

    device = "cuda:0"

    def __init__(self, gpu):
        self.gpu = gpu
        self.examples = 8 if gpu else 30
        self._uploaded = {}

    def put(self, array):
        base = _outermost(array)
        low, high = byte_bounds(base) if base.size else (base.ctypes.data,) * 2
        if id(base) not in self._uploaded:
            with self._unlogged():
                span = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
                self._uploaded[id(base)] = memory.from_host(span, 0)
            weakref.finalize(base, self._uploaded.pop, id(base))
        whole = self._uploaded[id(base)]
        address = whole.address + array.ctypes.data - low
        return DeviceArray(whole.memory, address, array.shape, array.strides, array.dtype, array.flags.writeable)

    def get(self, array):
        assert isinstance(array, DeviceArray)
        with self._unlogged():
            return array.copy_to_host()

    def size(self, large, small):
        return small if self.gpu else large

    def allocate(self, *args, **options):
        return numkv.PagedCache.allocate(*args, device=self.device, **options)

    @contextlib.contextmanager
    def _unlogged(self):
        events = self.gpu.events if self.gpu else []
        logged = len(events)
        yield
        del events[logged:]


@functools.cache
def _names_by_target():
    return {target: {each.name for each in variants(target)} for target in driver.ARCHITECTURES.values()}


def _ptx_with_other_targets(kernel, capability, ptx=Kernel.ptx):
    """The suite needs every target's PTX in the end, and making them together shares most of the work."""
    kernel.prepare([capability, *(target for target, names in _names_by_target().items() if kernel.name in names)])
    return ptx(kernel, capability)


@contextlib.contextmanager
def cuda_backend(*, interpreted=False, capability=None, **options):
    """`options` are those of `interpreted_gpu`. A GPU also runs the PTX of any earlier `capability` than its own."""
    if interpreted or not has_gpu():
        together = mock.patch.object(Kernel, "ptx", _ptx_with_other_targets)
        with together, interpreted_gpu(capability or (8, 0), **options) as gpu:
            yield CudaBackend(gpu)
    else:
        target = capability or driver.capability()
        with mock.patch.object(driver, "capability", return_value=target):
            yield CudaBackend(None)
