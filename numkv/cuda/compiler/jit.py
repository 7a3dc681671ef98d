"""How kernels and their helpers are declared, and compiled to PTX on first use. Neither needs a driver."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from numkv.core.kernel_cache import KernelCache
from numkv.cuda.compiler import toolkit
from numkv.cuda.compiler.parameters import Parameters
from numkv.cuda.compiler.toolkit import cgutils, intrinsic, types

Capability = tuple[int, int]  # A GPU's compute capability, such as (9, 0).

WARP = 32


@functools.cache
def _disk(capability: Capability) -> KernelCache:
    return KernelCache(capability, toolkit.describe_compiler())


class Kernel:
    """A kernel function with its launch bounds. On disk it goes by its `name`, which no other variant may have."""

    def __init__(
        self, function: Callable[..., None], name: str, threads: int, min_blocks: int | None, shared_bytes: int = 0
    ) -> None:
        if threads % WARP or not 0 < threads <= 1024:
            raise ValueError(f"threads is {threads}, but a block is 1 to 32 whole warps")
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"name is {name!r}, but PTX needs an identifier")
        self.function = function
        self.name = name
        self.threads = threads
        self.shared_bytes = shared_bytes
        self.launch_bounds = (threads,) if min_blocks is None else (threads, min_blocks)
        self.parameters = Parameters(function)
        self._on_disk = function.__module__.startswith("numkv.")  # The cache would not see an edit to other source.
        self._ptx: dict[Capability, str] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def ptx(self, capability: Capability) -> str:
        """Its entry point is called `self.name`."""
        self.prepare([capability])
        return self._ptx[capability]

    def prepare(self, capabilities: Iterable[Capability]) -> None:
        """Load or compile the PTX for these targets. They share Numba's work, which is most of it."""
        translate = None
        for capability in set(capabilities) - self._ptx.keys():
            if self._on_disk and (saved := _disk(capability).load(self.name)):
                self._ptx[capability] = saved.decode()
                continue
            translate = translate or toolkit.lower_kernel(self.function, self.parameters.signature, self.launch_bounds)
            self._ptx[capability] = _tidied(translate(capability), self.name)
            if self._on_disk:
                _disk(capability).save(self.name, self._ptx[capability].encode())

    def folder(self, capability: Capability) -> Path | None:
        """Where another process would find the PTX, if it could be saved."""
        return _disk(capability).kept.get(self.name)


def _tidied(text: str, name: str) -> str:
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    # Numba declares an environment pointer for each function, which device code never reads.
    text = re.sub(r"(?m)^\.common .*NumbaEnv.*\n", "", text).replace(mangled, name)
    # A driver refuses PTX of a later version than its own, and no kernel needs more than its toolkit's first.
    return re.sub(r"(?m)^\.version (\d+)\.\d+", r".version \1.0", text)


def kernel(
    *, threads: int, name: str | None = None, min_blocks: int | None = None, shared_bytes: int = 0
) -> Callable[[Any], Kernel]:
    """Declare a kernel of `threads` threads a block. `min_blocks` per multiprocessor caps its registers.

    `shared_bytes` is the most dynamic shared memory that a launch gives it.
    """
    return lambda function: Kernel(function, name or function.__name__, threads, min_blocks, shared_bytes)


def device(function: Callable[..., Any]) -> Any:
    """Declare a helper that kernels call with positional arguments. It is typed once, and inlined by NVVM."""
    lowered = functools.cache(functools.partial(toolkit.lower_helper, function))

    def call(typing_context: Any, *args: Any) -> Any:
        signature, emit_call = lowered(tuple(map(types.unliteral, args)))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit_call(context, builder, cgutils.unpack_tuple(builder, values[0]))

        return signature.return_type(types.StarArgTuple.from_types(signature.args)), generate

    call.__name__ = function.__name__
    call.__doc__ = function.__doc__
    return intrinsic(call)
