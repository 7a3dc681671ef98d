"""Strict stand-ins for the calls of NVIDIA's bindings, which run kernels on the PTX interpreter."""

import contextlib
import ctypes
import sys
import types
from unittest import mock

from cuda.bindings import driver as bindings

from numkv.cuda.runtime import driver
from support.ptx import Launch
from support.ptx.gpu import forget_uploads, own_allocations
from support.ptx.memory import GlobalMemory
from support.ptx.scheduler import Program

Status = bindings.CUresult
OK = Status.CUDA_SUCCESS
MAX_SHARED_BYTES = 163 * 1024


class FakeCuda:
    """Two GPUs. Methods have the bindings' names and parameters, and return the bindings' own handle types."""

    def __init__(self):
        self.memory = GlobalMemory()
        self.contexts = []  # The thread's stack. The context of device n has the handle n + 1.
        self.capabilities = [(8, 6), (10, 0)]
        self.thresholds, self.peers = {}, {}  # By pool.
        self.modules = []
        self.calls = []

    def cuInit(self, Flags):
        return (OK,)

    def cuDeviceGetCount(self):
        return OK, len(self.capabilities)

    def cuDeviceGet(self, ordinal):
        return OK, bindings.CUdevice(ordinal)

    def cuDeviceGetName(self, length, dev):
        return OK, b"A fake\0".ljust(length)

    def cuDeviceGetAttribute(self, attrib, dev):
        values = {
            "COMPUTE_CAPABILITY_MAJOR": self.capabilities[int(dev)][0],
            "COMPUTE_CAPABILITY_MINOR": self.capabilities[int(dev)][1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MAX_SHARED_BYTES,
        }
        return OK, values[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, bindings.CUcontext(int(dev) + 1)

    def cuCtxGetCurrent(self):
        return OK, bindings.CUcontext(self.contexts[-1] if self.contexts else 0)

    def cuCtxSetCurrent(self, ctx):
        self.contexts[-1:] = [int(ctx)]
        return (OK,)

    def cuCtxPushCurrent(self, ctx):
        self.contexts.append(int(ctx))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, bindings.CUcontext(self.contexts.pop())

    def cuCtxGetDevice(self):
        return OK, bindings.CUdevice(self._device())

    def _device(self):
        self.memory.current_device = self.contexts[-1] - 1
        return self.memory.current_device

    def _log(self, *call):
        self.calls.append((self._device(), *call))
        return (OK,)

    def cuPointerGetAttribute(self, attribute, ptr):
        assert attribute.name == "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"
        ordinal = self.memory.device_of(ptr)
        return (Status.CUDA_ERROR_INVALID_VALUE, None) if ordinal is None else (OK, ordinal)

    def cuMemPoolCreate(self, poolProps):
        return OK, bindings.CUmemoryPool(poolProps.location.id + 1)

    def cuMemPoolSetAttribute(self, pool, attr, value):
        assert isinstance(value, bindings.cuuint64_t)
        assert attr.name == "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD"
        self.thresholds[int(pool)] = int(value)
        return (OK,)

    def cuDeviceCanAccessPeer(self, dev, peerDev):
        return OK, 1

    def cuMemPoolSetAccess(self, pool, map, count):
        assert len(map) == count
        assert all(each.flags.name == "CU_MEM_ACCESS_FLAGS_PROT_READWRITE" for each in map)
        self.peers.setdefault(int(pool), []).extend(each.location.id for each in map)
        return (OK,)

    def cuMemAllocFromPoolAsync(self, bytesize, pool, hStream):
        assert bytesize > 0
        assert int(pool) == self._device() + 1
        if bytesize > 2**30:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        return OK, bindings.CUdeviceptr(self.memory.allocate(bytesize))

    def cuMemFreeAsync(self, dptr, hStream):
        assert int(bindings.CUstream(hStream)) == hStream
        self.memory.free(dptr)
        return self._log("free", hStream)

    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        self.memory.view(dstDevice, N)[:] = uc
        return self._log("fill", hStream)

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        ctypes.memmove(self.memory.view(dstDevice, ByteCount).ctypes.data, srcHost, ByteCount)
        return self._log("upload", hStream)

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        ctypes.memmove(dstHost, self.memory.view(srcDevice, ByteCount).ctypes.data, ByteCount)
        return self._log("download", hStream)

    def cuStreamIsCapturing(self, hStream):
        return OK, bindings.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def cuStreamSynchronize(self, hStream):
        return self._log("synchronize", hStream)

    def cuCtxSynchronize(self):
        return self._log("synchronize device")

    def cuEventCreate(self, Flags):
        return OK, bindings.CUevent(1)

    def cuEventRecord(self, hEvent, hStream):
        assert isinstance(hEvent, bindings.CUevent)
        return self._log("record", hStream)

    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        assert isinstance(hEvent, bindings.CUevent)
        return self._log("wait", hStream)

    def cuEventDestroy(self, hEvent):
        return self._log("destroy event")

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        self.modules.append(types.SimpleNamespace(text=image[:-1].decode(), device=self._device(), shared=48 * 1024))
        return OK, bindings.CUmodule(len(self.modules))

    def cuModuleGetFunction(self, hmod, name):
        assert f".entry {name.decode()}(" in self.modules[int(hmod) - 1].text
        return OK, bindings.CUfunction(int(hmod))

    def cuFuncSetAttribute(self, hfunc, attrib, value):
        assert attrib.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        self.modules[int(hfunc) - 1].shared = value
        return self._log("opt in")

    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        module, grid = self.modules[int(f) - 1], (gridDimX, gridDimY, gridDimZ)
        if sharedMemBytes > module.shared or 0 in grid:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        buffer_key, buffer, size_key, size, end = (ctypes.c_size_t * 5).from_address(extra)
        assert buffer_key == bindings.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
        assert size_key == bindings.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
        assert (end, kernelParams, blockDimY, blockDimZ, module.device) == (0, 0, 1, 1, self._device())
        parameters = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        Program(module.text).run(self.memory, parameters, blockDimX, Launch("", hStream, grid, sharedMemBytes))
        return self._log("launch", hStream)


FAKED = [name for name in vars(FakeCuda) if name.startswith("cu")]


def _forget_driver_state():
    for value in vars(driver).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@contextlib.contextmanager
def fake_cuda(allocations=own_allocations):
    """Only the bindings' types and the faked calls are in reach, so nothing gets to a real driver."""
    driver.require_compiler()  # It imports the real bindings.
    cuda = FakeCuda()
    cuda.api = types.SimpleNamespace(
        **{name: value for name, value in vars(bindings).items() if isinstance(value, type)}
    )
    vars(cuda.api).update({name: getattr(cuda, name) for name in FAKED})
    with mock.patch.object(driver, "_pools", {}), allocations():
        sys.modules["cuda.bindings.driver"] = cuda.api
        _forget_driver_state()
        try:
            yield cuda
        finally:
            forget_uploads()
            sys.modules["cuda.bindings.driver"] = bindings
            _forget_driver_state()
