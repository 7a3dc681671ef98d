"""Every use of the CUDA driver. This module imports without numba-cuda.

Addresses and streams are plain integers; stream 0 is the default stream. Calls act on the calling thread's current
device, so they belong inside `use_device`. Only `download` and the two that `synchronize` wait for the GPU.
"""

import contextlib
import dataclasses
import functools
import importlib
from array import array
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from numkv.core.errors import BackendUnavailableError, DriverError, OutOfMemoryError
from numkv.core.log import logger, muted

if TYPE_CHECKING:
    from numkv.cuda.compiler.jit import Kernel

Launcher = Callable[[int, "array[int]"], None]  # Takes a stream, and the parameters that `Parameters.pack` makes.

# Only the tested targets are compiled. The driver translates the nearest one below for any other GPU.
ARCHITECTURES = {"sm_75": (7, 5), "sm_80": (8, 0), "sm_90": (9, 0)}

_SHARED_BYTES_WITHOUT_OPT_IN = 48 * 1024
_SPARE_BYTES = 256 << 20
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE, _PARAMETERS_END = 1, 2, 0  # CU_LAUNCH_PARAM_*
_ALREADY_CURRENT = contextlib.nullcontext()

_NO_PACKAGE = (
    "CUDA needs the numba-cuda package, which does not import ({}): "
    "install the numkv[cuda] extra, with pip install '.[cuda]' in numkv's source folder"
)
_NO_DRIVER = (
    "CUDA needs an NVIDIA driver, and none is usable ({}): "
    "install version 580 or newer for the numkv[cuda] extra, or 525 or newer for numkv[cuda12]"
)
_NO_GPU = "CUDA needs a GPU, and the NVIDIA driver sees none: attach one, or check CUDA_VISIBLE_DEVICES"


@dataclasses.dataclass
class _Function:
    handle: Any
    shared_limit: int = _SHARED_BYTES_WITHOUT_OPT_IN


@dataclasses.dataclass(slots=True)
class _Pool:
    """At each synchronisation, the driver gives back the unused memory of a pool that has more than its threshold."""

    handle: Any
    used: int = 0
    threshold: int = 0

    def count(self, change: int) -> None:
        """The threshold stays above what is in use, so that beside any caches a step's memory is not mapped anew."""
        self.used += change
        if not _SPARE_BYTES // 2 <= self.threshold - self.used <= 2 * _SPARE_BYTES:
            api, self.threshold = _api(), self.used + _SPARE_BYTES
            attribute = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            _checked(api.cuMemPoolSetAttribute(self.handle, attribute, api.cuuint64_t(self.threshold)))


_pools: dict[int, _Pool] = {}


def require() -> None:
    """Raise `BackendUnavailableError` unless the package, a driver and a GPU are all there."""
    _api()


def require_compiler() -> None:
    """The same, for the package alone."""
    _import_bindings()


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
        importlib.import_module("numkv.cuda.compiler.toolkit")
        return importlib.import_module("cuda.bindings.driver")
    except (ImportError, AttributeError) as error:  # The latter: its dependencies do not fit each other.
        raise BackendUnavailableError(_NO_PACKAGE.format(error)) from error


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
    context = _primary_context(ordinal)
    return _ALREADY_CURRENT if int(_checked(_api().cuCtxGetCurrent())) == int(context) else _entered(context)


def device_of(address: int) -> int | None:
    """The ordinal of the device that holds `address`, or None if the driver does not know the address."""
    api = _api()
    _context()
    reply = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if reply[0] == api.CUresult.CUDA_ERROR_INVALID_VALUE else int(_checked(reply))


def device_name() -> str:
    api = _api()
    return _checked(api.cuDeviceGetName(256, _checked(api.cuDeviceGet(current_device())))).partition(b"\0")[0].decode()


def capability() -> tuple[int, int]:
    """The one of `ARCHITECTURES` that kernels are compiled for on the current device."""
    return _capability(current_device())


@functools.cache
def _capability(ordinal: int) -> tuple[int, int]:
    major, minor = (
        _attribute(ordinal, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
    )
    if (major, minor) < min(ARCHITECTURES.values()):
        raise BackendUnavailableError(
            f"GPU {ordinal} has compute capability {major}.{minor}, but numkv needs 7.5 or newer"
        )
    return max(each for each in ARCHITECTURES.values() if each <= (major, minor))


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
    _capability(ordinal)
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


def _new_pool(ordinal: int) -> _Pool:
    api = _api()
    properties = api.CUmemPoolProps()
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    pool = _checked(api.cuMemPoolCreate(properties))
    # Enabling peer access, as torch does to copy between GPUs, does not reach a pool's memory.
    devices = [_checked(api.cuDeviceGet(each)) for each in range(device_count())]
    for peer, device in enumerate(devices):
        if peer != ordinal and _checked(api.cuDeviceCanAccessPeer(device, devices[ordinal])):
            access = api.CUmemAccessDesc()
            access.location.type, access.location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, peer
            access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            _checked(api.cuMemPoolSetAccess(pool, [access], 1))
    return _Pool(pool)


def allocate(nbytes: int, ordinal: int, stream: int) -> int:
    """The address of uninitialised memory, aligned to 256 bytes, for work queued on `stream` from now on."""
    pool = _pools.get(ordinal) or _pools.setdefault(ordinal, _new_pool(ordinal))  # Of two threads, one wins.
    address = int(_checked(_api().cuMemAllocFromPoolAsync(nbytes or 1, pool.handle, stream)))
    pool.count(nbytes)
    return address


def free(address: int, nbytes: int, ordinal: int, stream: int) -> None:
    """After the work now queued on `stream`."""
    _checked(_api().cuMemFreeAsync(address, stream))
    _pools[ordinal].count(-nbytes)


def zero(address: int, nbytes: int, stream: int) -> None:
    if nbytes:
        _checked(_api().cuMemsetD8Async(address, 0, nbytes, stream))


def upload(address: int, source: np.ndarray, stream: int) -> None:
    """Copy a C-contiguous array to the device. Unless it is page-locked, it may be changed as soon as this returns."""
    check_host_array(source, writable=False)
    if source.nbytes:
        _checked(_api().cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))


def download(destination: np.ndarray, address: int, stream: int) -> None:
    """Fill a C-contiguous array from the device, once the work queued on `stream` is done."""
    check_host_array(destination, writable=True)
    if destination.nbytes:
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
    event = _checked(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    try:
        _checked(api.cuEventRecord(event, producer))
        _checked(api.cuStreamWaitEvent(stream, event, 0))
    finally:
        _checked(api.cuEventDestroy(event))  # The driver keeps it until it has fired.


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` is being recorded into a graph, instead of run."""
    return bool(_checked(_api().cuStreamIsCapturing(stream)))


def synchronize(stream: int) -> None:
    _context()
    _checked(_api().cuStreamSynchronize(stream))


def synchronize_device() -> None:
    _checked(_api().cuCtxSynchronize())


def grid_shape(grid: int | tuple[int, ...]) -> tuple[int, ...]:
    """A grid as three sizes, checked against the limits of every supported GPU."""
    shape = (*grid, *(1,) * (3 - len(grid))) if isinstance(grid, tuple) else (grid, 1, 1)
    if not all(0 <= size <= limit for size, limit in zip(shape, _GRID_LIMITS, strict=True)):
        raise ValueError(f"the grid is {shape}, but the limits are {_GRID_LIMITS}")
    return tuple(map(int, shape))


@functools.cache
def _function(kernel: "Kernel", target: tuple[int, int], context: int) -> _Function:
    """The kernel as loaded into `context`, which is the current one."""
    api = _api()
    module = _checked(api.cuModuleLoadData(kernel.ptx(target).encode() + b"\0"))
    return _Function(_checked(api.cuModuleGetFunction(module, kernel.name.encode())))


def launcher(kernel: "Kernel", grid: tuple[int, ...], shared_bytes: int) -> Launcher:
    """Load `kernel` on the current device, for a grid of three sizes and so much dynamic shared memory a block."""
    api, function = _api(), _function(kernel, capability(), int(_context()))
    if shared_bytes > function.shared_limit:
        opt_in = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(api.cuFuncSetAttribute(function.handle, opt_in, max_shared_bytes()))
        function.shared_limit = max_shared_bytes()
    fixed = function.handle, *grid, kernel.threads, 1, 1, shared_bytes
    # The driver's list of options, and then the size that it points to. The parameters will follow.
    header = array("q", [_PARAMETER_BUFFER, 0, _PARAMETER_BUFFER_SIZE, 0, _PARAMETERS_END, kernel.parameters.nbytes])

    def run(stream: int, parameters: "array[int]") -> None:
        options = header + parameters
        address = options.buffer_info()[0]
        options[1], options[3] = address + 48, address + 40
        _checked(api.cuLaunchKernel(*fixed, stream, 0, address))
        if not muted:
            logger.debug("%s was queued on CUDA stream %#x (grid %s)", kernel.name, stream, grid)

    return run
