"""Everything that calls on the host can compile, in parts that a warm-up names. No kernel is run."""

import functools
from collections.abc import Callable, Iterable

from numkv.core.formats import BOOL, FLOAT_FORMATS, INT32, TOKEN_FORMATS, UINT8
from numkv.core.operands import Plane
from numkv.cpu import attention, backend  # noqa: F401 (importing it defines every kernel)
from numkv.cpu.formats.channels import round_tile
from numkv.cpu.formats.codecs import FULL_INT8, coded_as
from numkv.cpu.formats.rows import narrow, widen
from numkv.cpu.formats.scales import rescaler
from numkv.cpu.kernels import merge
from numkv.cpu.runtime import replay, thread_pool
from numkv.cpu.runtime.kernel import kernels


def _conversions() -> None:
    for given in *TOKEN_FORMATS.values(), BOOL, INT32, UINT8:
        widen[given]
    for result in *FLOAT_FORMATS.values(), FULL_INT8, UINT8:
        narrow[result]
    for reads in False, True:
        rescaler(reads)


def _ways_in() -> None:
    replay._entry()
    replay._pointer_entry()
    merge._part_storer()


def common_parts() -> dict[str, Callable[[], object]]:
    """What every cache format needs."""
    ours = [kernel for kernel in kernels if kernel.worker.__module__.startswith("numkv.")]
    return {
        **{f"kernel {kernel.worker.__name__}": kernel.compile for kernel in ours},
        "conversions": _conversions,
        "repeated calls": _ways_in,
        "threads": thread_pool.compile_pools,
    }


def _compile_for(planes: Iterable[Plane]) -> None:
    for plane in planes:
        narrow[plane.format]
        if plane.rounded is not None:
            narrow[coded_as(plane.rounded.format)]
            round_tile[coded_as(plane.rounded.format)]
        attention.key_sides(plane, attention.decode)
        attention.value_sides(plane, attention.decode)


def part_for(planes: Iterable[Plane]) -> Callable[[], object]:
    """What writing to these, and attending to them as keys or as values, needs."""
    return functools.partial(_compile_for, planes)
