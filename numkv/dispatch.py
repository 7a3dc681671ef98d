"""The one place that picks a back end."""

import re
from typing import Any, cast

from numkv.core import forks
from numkv.core.backend import HOST, Backend
from numkv.core.errors import DeviceError
from numkv.core.operands import Array
from numkv.interop import views


class _Backends(dict[str, Backend]):
    """By device. A back end is imported when it is first used, so importing numkv does not import Numba."""

    def __missing__(self, device: str) -> Backend:
        with forks.importing:
            if device == HOST:
                from numkv.cpu import backend
                from numkv.cpu.compiler.target import check_runs_here

                check_runs_here()
                self[device] = cast(Backend, backend)
            else:
                from numkv.cuda.backend import CudaBackend

                self[device] = cast(Backend, CudaBackend(int(device.removeprefix("cuda:"))))
        return self[device]


def _view_on_gpu(arg: str, given: Any, expected: str | None) -> Array:
    from numkv.cuda.runtime.foreign import as_device_array

    return as_device_array(arg, given, expected)


backends = _Backends()
views.view_on_gpu = _view_on_gpu


def parse_device(device: Any) -> str:
    """The name that arrays of that device have: "cpu" or "cuda:N". A plain "cuda" is the current GPU."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?", device):
        raise DeviceError("device", f"device is {device!r}, but must be 'cpu', 'cuda' or a GPU such as 'cuda:1'")
    if device != "cuda":
        return device
    from numkv.cuda.runtime import driver

    driver.require()
    return f"cuda:{driver.current_device()}"
