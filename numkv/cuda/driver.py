"""Every use of the CUDA driver. This module imports without numba-cuda.

Addresses and streams are plain integers; stream 0 is the default stream. Calls act on the calling thread's current
device. Only `download`, `synchronize` and dropping an allocation that was used on `ANY_STREAM` wait for the GPU.
"""

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from numkv.errors import BackendUnavailableError, NumKVError, OutOfMemoryError

if TYPE_CHECKING:
    from numkv.cuda.jit import Kernel

ANY_STREAM = -1

_SHARED_BYTES_WITHOUT_OPT_IN = 48 * 1024
_POOL_RESERVE_BYTES = 256 << 20  # Kept across synchronisations, so that a step's scratch is not mapped anew each time.
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE, _PARAMETERS_END = 1, 2, 0  # CU_LAUNCH_PARAM_*

_NO_PACKAGE = (
    "CUDA needs the numba-cuda package, which does not import ({}): "
    "install the numkv[cuda] extra, with pip install '.[cuda]' in numkv's source folder"
)
_NO_DRIVER = "CUDA needs an NVIDIA driver, and none is usable ({}): install the driver, version 580 or newer"
_NO_GPU = "CUDA needs a GPU, and the NVIDIA driver sees none: attach one, or check CUDA_VISIBLE_DEVICES"


class DriverError(NumKVError):
    """The CUDA driver refused a call."""


class Allocation:
    """Device memory that is freed when this object is dropped, after the work queued on its streams."""

    def __init__(self, address: int, nbytes: int, device: int, release: Callable[[set[int]], None]) -> None:
        self.address = address
        self.nbytes = nbytes
        self.device = device
        self._streams: set[int] = set()
        weakref.finalize(self, release, self._streams).atexit = False

    def used_on(self, stream: int) -> None:
        """Free only after the work on `stream` too. It must outlive this allocation, unless it is `ANY_STREAM`."""
        self._streams.add(stream)

    def last_used_on(self, stream: int) -> None:
        """Like `used_on`, for a stream that has waited for every earlier one, so that those need not be kept."""
        self._streams &= {ANY_STREAM}
        self._streams.add(stream)


@dataclasses.dataclass
class _Function:
    handle: Any
    shared_limit: int = _SHARED_BYTES_WITHOUT_OPT_IN


def require() -> None:
    """Raise `BackendUnavailableError` unless the package, a driver and a GPU are all there."""
    _api()


@functools.cache
def _api() -> Any:
    api = _import_bindings()
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(_NO_DRIVER.format(error)) from error
    if status == api.CUresult.CUDA_ERROR_NO_DEVICE:
        raise BackendUnavailableError(_NO_GPU)
    if status != api.CUresult.CUDA_SUCCESS:
        raise BackendUnavailableError(_NO_DRIVER.format(status.name))
    if _checked(api.cuDeviceGetCount()) == 0:
        raise BackendUnavailableError(_NO_GPU)
    return api


def _import_bindings() -> Any:
    try:
        importlib.import_module("numba_cuda")  # Without it, `numba.cuda` is Numba's deprecated built-in target.
        api = importlib.import_module("cuda.bindings.driver")
        simulated = importlib.import_module("numba.cuda").config.ENABLE_CUDASIM
    except (ImportError, AttributeError) as error:  # numba-cuda raises the latter beside NumPy 2.5.
        raise BackendUnavailableError(_NO_PACKAGE.format(error)) from error
    if simulated:
        raise BackendUnavailableError("Numba's CUDA simulator cannot run inline PTX: unset NUMBA_ENABLE_CUDASIM")
    return api


def _checked(reply: tuple[Any, ...]) -> Any:
    """The value of a binding's `(status, value)` reply."""
    status = reply[0]
    if status == 0:
        return reply[-1]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemoryError("the GPU is out of memory")
    if status.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION":
        raise BackendUnavailableError(_NO_DRIVER.format("it is older than the CUDA compiler"))
    raise DriverError(f"the CUDA driver reported {status.name}")


def device_count() -> int:
    return _checked(_api().cuDeviceGetCount())


def current_device() -> int:
    _context()
    return int(_checked(_api().cuCtxGetDevice()))


def use_device(ordinal: int) -> contextlib.AbstractContextManager[None]:
    """Make a device current inside a `with` block, leaving the caller's own choice as it was."""
    return _entered(_primary_context(ordinal))


def device_of(address: int) -> int | None:
    """The ordinal of the device that holds `address`, or None if the driver does not know the address."""
    api = _api()
    _context()
    reply = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if reply[0] == api.CUresult.CUDA_ERROR_INVALID_VALUE else int(_checked(reply))


def max_shared_bytes() -> int:
    """The most shared memory that a block can have on the current device."""
    return _attribute(current_device(), "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")


@functools.cache
def _attribute(ordinal: int, name: str) -> int:
    api = _api()
    return _checked(api.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, name), _checked(api.cuDeviceGet(ordinal))))


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The context that torch, CuPy and Numba use too."""
    api = _api()
    if not 0 <= ordinal < device_count():
        raise BackendUnavailableError(f"there is no GPU {ordinal}: the driver sees {device_count()}")
    major = _attribute(ordinal, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR")
    if major < 8:
        raise BackendUnavailableError(f"GPU {ordinal} has compute capability {major}.x, but numkv needs 8.0 or newer")
    return _checked(api.cuDevicePrimaryCtxRetain(_checked(api.cuDeviceGet(ordinal))))


def _context() -> Any:
    """The current context. A thread that has none gets the first device's, as it would from the CUDA runtime."""
    api = _api()
    context = _checked(api.cuCtxGetCurrent())
    if int(context) == 0:
        context = _primary_context(0)
        _checked(api.cuCtxSetCurrent(context))
    return context


@contextlib.contextmanager
def _entered(context: Any) -> Iterator[None]:
    _checked(_api().cuCtxPushCurrent(context))
    try:
        yield
    finally:
        _checked(_api().cuCtxPopCurrent())


@functools.cache
def _pool(ordinal: int) -> Any:
    api = _api()
    properties = api.CUmemPoolProps()
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool = _checked(api.cuMemPoolCreate(properties))
    threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    _checked(api.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(_POOL_RESERVE_BYTES)))
    return pool


def allocate(nbytes: int, stream: int) -> Allocation:
    """Uninitialised memory, aligned to 256 bytes, for work queued on `stream` from now on.

    It is freed in the order of `stream`, which must outlive it.
    """
    api, context, device = _api(), _context(), current_device()
    address = int(_checked(api.cuMemAllocFromPoolAsync(max(nbytes, 1), _pool(device), stream)))

    def release(other_streams: set[int]) -> None:
        with _entered(context):  # The last reference may be dropped on any thread.
            if ANY_STREAM in other_streams:
                _checked(api.cuCtxSynchronize())
            else:
                for other in other_streams:
                    wait_for(stream, other)
            _checked(api.cuMemFreeAsync(address, stream))

    return Allocation(address, nbytes, device, release)


def zero(address: int, nbytes: int, stream: int) -> None:
    if nbytes:
        _context()
        _checked(_api().cuMemsetD8Async(address, 0, nbytes, stream))


def upload(address: int, source: np.ndarray, stream: int) -> None:
    """Copy a C-contiguous array to the device. Unless it is page-locked, it may be changed as soon as this returns."""
    check_host_array(source, writable=False)
    if source.nbytes:
        _context()
        _checked(_api().cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))


def download(destination: np.ndarray, address: int, stream: int) -> None:
    """Fill a C-contiguous array from the device, once the work queued on `stream` is done."""
    check_host_array(destination, writable=True)
    if destination.nbytes:
        _context()
        _checked(_api().cuMemcpyDtoHAsync(destination.ctypes.data, address, destination.nbytes, stream))
        _checked(_api().cuStreamSynchronize(stream))


def check_host_array(array: np.ndarray, *, writable: bool) -> None:
    if not array.flags.c_contiguous or (writable and not array.flags.writeable):
        raise ValueError("a host array must be C-contiguous, and writable to be downloaded into")


def wait_for(stream: int, producer: int) -> None:
    """Make later work on `stream` wait for the work now queued on `producer`. The host does not wait."""
    if stream == producer:
        return
    api = _api()
    _context()
    event = _checked(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    try:
        _checked(api.cuEventRecord(event, producer))
        _checked(api.cuStreamWaitEvent(stream, event, 0))
    finally:
        _checked(api.cuEventDestroy(event))  # The driver keeps it until it has fired.


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` is being recorded into a graph, instead of run."""
    _context()
    return bool(_checked(_api().cuStreamIsCapturing(stream)))


def synchronize(stream: int) -> None:
    _context()
    _checked(_api().cuStreamSynchronize(stream))


def grid_shape(grid: int | tuple[int, ...]) -> tuple[int, ...]:
    """A grid as three sizes, checked against the limits of every supported GPU."""
    shape = (*grid, *(1,) * (3 - len(grid))) if isinstance(grid, tuple) else (grid, 1, 1)
    if not all(0 <= size <= limit for size, limit in zip(shape, _GRID_LIMITS, strict=True)):
        raise ValueError(f"the grid is {shape}, but the limits are {_GRID_LIMITS}")
    return tuple(map(int, shape))


@functools.cache
def _function(kernel: "Kernel", context: int) -> _Function:
    """The kernel as loaded into `context`, which is the current one."""
    api = _api()
    major = _attribute(current_device(), "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR")
    # Only the two tested targets are compiled; the driver translates them for newer GPUs.
    module = _checked(api.cuModuleLoadData(kernel.ptx((9, 0) if major >= 9 else (8, 0)).encode() + b"\0"))
    return _Function(_checked(api.cuModuleGetFunction(module, kernel.name.encode())))


def launch(kernel: "Kernel", grid: int | tuple[int, ...], shared_bytes: int, stream: int, *args: Any) -> None:
    """Queue `kernel` on `stream`, with `shared_bytes` of dynamic shared memory a block. An empty grid does nothing."""
    shape = grid_shape(grid)
    if math.prod(shape) == 0:
        return
    api = _api()
    function = _function(kernel, int(_context()))
    if shared_bytes > function.shared_limit:
        opt_in = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(api.cuFuncSetAttribute(function.handle, opt_in, max_shared_bytes()))
        function.shared_limit = max_shared_bytes()
    packed = kernel.pack(args)
    buffer, size = ctypes.create_string_buffer(packed), ctypes.c_size_t(len(packed))
    extra = (ctypes.c_void_p * 5)(
        _PARAMETER_BUFFER, ctypes.addressof(buffer), _PARAMETER_BUFFER_SIZE, ctypes.addressof(size), _PARAMETERS_END
    )
    block = (kernel.threads, 1, 1)
    _checked(api.cuLaunchKernel(function.handle, *shape, *block, shared_bytes, stream, 0, ctypes.addressof(extra)))
