"""The real driver module, over strict stand-ins for the binding calls that run kernels on the PTX interpreter."""

import ctypes
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from cuda_producers import Torch
from ptx import Launch
from ptx.gpu import forget_uploads
from ptx.memory import GlobalMemory
from ptx.scheduler import Program

import numkv
from numkv.cuda import driver, ptx
from numkv.cuda.jit import Address, Float32, Int32, kernel
from numkv.cuda.memory import from_host
from numkv.errors import BackendUnavailableError

pytestmark = pytest.mark.cuda

Status = bindings.CUresult
OK = Status.CUDA_SUCCESS
MAX_SHARED_BYTES = 163 * 1024


class FakeCuda:
    """Two GPUs. Methods have the bindings' names and parameters, and return the bindings' own handle types."""

    def __init__(self):
        self.memory = GlobalMemory()
        self.contexts = []  # The thread's stack. The context of device n has the handle n + 1.
        self.majors = [8, 10]
        self.modules = []
        self.calls = []

    def cuInit(self, Flags):
        return (OK,)

    def cuDeviceGetCount(self):
        return OK, len(self.majors)

    def cuDeviceGet(self, ordinal):
        return OK, bindings.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attrib, dev):
        values = {
            "COMPUTE_CAPABILITY_MAJOR": self.majors[int(dev)],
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


def forget_driver_state():
    forget_uploads()
    for value in vars(driver).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@pytest.fixture
def fake(monkeypatch):
    """Only the bindings' types and the faked calls are in reach, so nothing gets to a real driver."""
    cuda = FakeCuda()
    api = types.SimpleNamespace(**{name: value for name, value in vars(bindings).items() if isinstance(value, type)})
    vars(api).update({name: getattr(cuda, name) for name in FAKED})
    cuda.api = api
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", api)
    forget_driver_state()
    yield cuda
    forget_driver_state()


@kernel(threads=32)
def scale(count: Int32, data: Address, factor: Float32):
    index = ptx.block_x() * 32 + ptx.thread_index()
    if index < count:
        ptx.store_f32(data + index * 4, ptx.load_f32(data + index * 4) * factor)


@pytest.mark.parametrize("name", FAKED)
def test_the_fake_has_the_parameters_of_the_binding(name):
    declared = getattr(bindings, name).__doc__.splitlines()[0].removeprefix(f"{name}(").removesuffix(")")
    names = [parameter.split(":")[0].split()[-1].lstrip("*") for parameter in declared.split(",") if parameter]
    code = getattr(FakeCuda, name).__code__
    assert list(code.co_varnames[1 : code.co_argcount]) == names


def refusal_in_new_process(setup="", **environment):
    script = f"import sys\n{setup}\nfrom numkv.cuda import driver\nprint('numba.cuda' in sys.modules)\ndriver.require()"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.stdout == "False\n"
    return result.stderr.splitlines()[-1]


def test_a_missing_package_is_named():
    refusal = refusal_in_new_process("sys.modules['numba_cuda'] = sys.modules['cuda'] = None")
    assert refusal.startswith("numkv.errors.BackendUnavailableError: CUDA needs the numba-cuda package")
    assert "pip install '.[cuda]'" in refusal


def test_under_numbas_simulator_the_module_imports_and_says_why_it_cannot_run():
    refusal = refusal_in_new_process(NUMBA_ENABLE_CUDASIM="1")
    assert refusal.startswith("numkv.errors.BackendUnavailableError: Numba's CUDA simulator")


def test_a_missing_driver_is_named(fake):
    def no_library(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    for initialise in (no_library, lambda flags: (Status.CUDA_ERROR_STUB_LIBRARY,)):
        fake.api.cuInit = initialise
        with pytest.raises(BackendUnavailableError, match=r"needs an NVIDIA driver.*install"):
            driver.require()


def test_a_driver_older_than_the_compiler_is_named(fake):
    fake.api.cuModuleLoadData = lambda image: (Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None)
    with pytest.raises(BackendUnavailableError, match="older than the CUDA compiler"):
        driver.launch(scale, 1, 0, 0, 0, 0, 1.0)


def test_a_missing_gpu_is_named(fake):
    fake.majors = []
    with pytest.raises(BackendUnavailableError, match="needs a GPU"):
        driver.require()
    fake.api.cuInit = lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)
    with pytest.raises(BackendUnavailableError, match="needs a GPU"):
        driver.allocate(1, 0)


def test_an_unknown_or_old_gpu_is_refused(fake):
    fake.majors = [7]
    with pytest.raises(BackendUnavailableError, match="no GPU 1"):
        driver.use_device(1)
    with pytest.raises(BackendUnavailableError, match=r"capability 7\.x"):
        driver.use_device(0)


def test_a_round_trip_waits_only_to_download(fake):
    memory, result = driver.allocate(160, 5), np.ones(40, np.float32)
    driver.upload(memory.address, np.arange(40, dtype=np.float32), 5)
    driver.zero(memory.address + 156, 4, 5)
    driver.launch(scale, 2, 0, 5, 40, memory.address, 0.5)
    driver.download(result, memory.address, 5)
    del memory
    assert result.tolist() == [*np.arange(39) / 2, 0]
    assert fake.calls == [(0, name, 5) for name in ("upload", "fill", "launch", "download", "synchronize", "free")]


def test_kernels_load_once_for_each_device_and_its_architecture(fake):
    for ordinal in (0, 1, 0, 1):
        with driver.use_device(ordinal):
            assert driver.current_device() == ordinal
            driver.launch(scale, 1, 0, 0, 0, 0, 1.0)
    assert fake.contexts == []
    assert [module.text for module in fake.modules] == [scale.ptx((8, 0)), scale.ptx((9, 0))]


def test_large_shared_memory_is_opted_into_once(fake):
    for shared_bytes in (48 * 1024, 64 * 1024, MAX_SHARED_BYTES):
        driver.launch(scale, 1, shared_bytes, 0, 0, 0, 1.0)
    assert [call[1] for call in fake.calls] == ["launch", "opt in", "launch", "launch"]
    with pytest.raises(driver.DriverError, match="CUDA_ERROR_INVALID_VALUE"):
        driver.launch(scale, 1, MAX_SHARED_BYTES + 1, 0, 0, 0, 1.0)


def test_empty_work_is_not_sent(fake):
    memory = driver.allocate(0, 0)
    driver.zero(memory.address, 0, 0)
    driver.upload(memory.address, np.empty(0), 0)
    driver.download(np.empty(0), memory.address, 0)
    driver.launch(scale, (4, 0), 0, 0, 0, 0, 1.0)
    driver.wait_for(3, 3)
    assert fake.calls == []


def test_bad_grids_and_host_arrays_are_refused(fake):
    with pytest.raises(ValueError, match="limits"):
        driver.launch(scale, (1, 65536), 0, 0, 0, 0, 1.0)
    with pytest.raises(ValueError, match="C-contiguous"):
        driver.upload(0, np.zeros(4)[::2], 0)
    with pytest.raises(ValueError, match="writable"):
        driver.download(np.frombuffer(bytes(8)), 0, 0)
    with pytest.raises(MemoryError):
        driver.allocate(2**31, 0)


def test_memory_is_freed_on_its_own_device_after_every_stream_that_used_it(fake):
    with driver.use_device(1):
        memory = driver.allocate(8, 5)
    assert (memory.device, driver.device_of(memory.address), driver.device_of(64)) == (1, 1, None)
    memory.used_on(6)
    del memory
    assert fake.calls == [(1, "record", 6), (1, "wait", 5), (1, "destroy event"), (1, "free", 5)]
    assert driver.current_device() == 0


def test_memory_used_on_an_unknown_stream_is_freed_once_the_device_is_idle(fake):
    memory = driver.allocate(8, 5)
    memory.used_on(driver.ANY_STREAM)
    memory.last_used_on(7)
    del memory
    driver.synchronize(6)
    assert fake.calls == [(0, "synchronize device"), (0, "free", 5), (0, "synchronize", 6)]


def test_public_calls_stay_on_their_device_and_stream_and_leave_the_context_alone(fake, monkeypatch):
    torch, values = Torch(monkeypatch), np.arange(16, dtype=np.float32).reshape(2, 1, 8)
    torch.current = 5
    cache = numkv.PagedCache.allocate(1, 2, 1, 8, dtype="float32", device="cuda:1")
    rows, batch = torch.Tensor(from_host(values, 1)), numkv.Batch([[0]], [2], [2], block_size=2)
    numkv.write_kv(rows, rows, cache, batch)
    out = numkv.paged_attention(rows, cache, batch, sliding_window=1)
    assert {call[1] for call in fake.calls} <= {"fill", "upload", "opt in", "launch", "free"}
    np.testing.assert_allclose(out.copy_to_host(), values, rtol=1e-5)
    del cache, rows, batch, out
    assert {(call[0], call[2]) for call in fake.calls if call[1] != "opt in"} == {(1, 5)}
    assert fake.contexts == []
    assert fake.memory._regions == {}
