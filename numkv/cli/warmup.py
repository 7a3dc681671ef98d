"""`python -m numkv warmup`: compile the kernels ahead of time, as for a container image."""

import sys
import time
from collections.abc import Iterator, Sequence

import numba
import numpy as np

from numkv.core.backend import HOST
from numkv.core.errors import NumKVError
from numkv.core.formats import CACHE_FORMATS, CHANNEL_FORMATS, FLOAT16, GROUP, INT8, TILE, UINT8, Format
from numkv.core.operands import Plane
from numkv.cpu import variants
from numkv.cpu.compiler import disk_cache, jit, target
from numkv.dispatch import parse_device
from numkv.paged.cache import PagedCache
from numkv.paged.tiles import Tiling, view_tiles
from numkv.paged.views import with_tiles

_HEAD_SIZES = 8, 32, 128  # decode stages the first, and takes short and long rows in place


def _mixed_planes(stored: Format) -> tuple[Plane, Plane]:
    tiling = Tiling(stored, 1, TILE, GROUP, GROUP, latent=False)
    tiles = view_tiles(np.zeros((1, tiling.nbytes), np.uint8), tiling)
    cache = with_tiles(PagedCache.allocate(1, TILE, 1, GROUP, dtype=FLOAT16.name), tiles)
    return cache._keys, cache._values


def _planes(stored: Format) -> Iterator[Plane]:
    """One of each kind that decode tells apart."""
    if stored.by_channel:
        yield from _planes(FLOAT16)
        yield from _mixed_planes(stored)
        return
    for dim in _HEAD_SIZES:
        for scale in (None, 1.0) if stored.quantised else (None,):
            plane = PagedCache.allocate(1, 1, 1, dim, dtype=stored.name, k_scale=scale)._keys
            yield plane
            if stored is INT8:  # as Paddle stores it
                yield Plane(plane.rows.view(UINT8.dtype), UINT8, plane.scales, plane.dynamic)


def _unsaved(name: str) -> NumKVError:
    return NumKVError(f"{name} could not be saved: set NUMBA_CACHE_DIR to a writable folder")


def _compile_for_gpu(chosen: list[Format], device: str, arch: str | None) -> None:
    from numkv.cuda.runtime import driver

    driver.require_compiler()
    from numkv.cuda.warmup import compile_all

    if arch is None:
        ordinal = int(parse_device(device).removeprefix("cuda:"))
        with driver.use_device(ordinal):
            gpu, capability = driver.device_name(), driver.capability()
    elif arch in driver.ARCHITECTURES and device == "cuda":
        ordinal, gpu, capability = None, arch, driver.ARCHITECTURES[arch]
    else:
        allowed = ", ".join(driver.ARCHITECTURES)
        raise NumKVError(
            f"--arch is {arch} and --device {device}, but --arch takes one of {allowed}, and --device cuda"
        )
    print(f"Compiling for {gpu}")
    count, results = compile_all(capability, chosen, ordinal)
    for number, (name, seconds, folder) in enumerate(results, 1):
        print(f"[{number:2}/{count}] {name:<40}{seconds:5.1f} s", flush=True)
        if folder is None:
            raise _unsaved(name)
    print(f"{count} kernels are in {folder}")


def _compile_for_cpu(chosen: list[Format]) -> None:
    parts = variants.common_parts() | {f"format {each.name}": variants.part_for(_planes(each)) for each in chosen}
    print(f"Compiling for the processor {target.CPU_NAME} ({target.VECTOR_UNIT})")
    for number, (name, compile_part) in enumerate(parts.items(), 1):
        print(f"[{number:2}/{len(parts)}] {name:<24}", end="", flush=True)
        started = time.perf_counter()
        compile_part()
        print(f"{time.perf_counter() - started:5.1f} s", flush=True)
        if unsaved := set(jit.compiled) - set(disk_cache.cache.kept):
            raise _unsaved(min(unsaved))
    folders = sorted(map(str, set(disk_cache.cache.kept.values())))
    print(f"{len(jit.compiled)} functions are in {' and '.join(folders)}")
    if numba.config.CPU_FEATURES is None:
        print(
            "Another kind of processor compiles its own. For an image that runs on any x86 with AVX2, set\n"
            "NUMBA_CPU_NAME=x86-64-v3 and an empty NUMBA_CPU_FEATURES, both here and where it runs."
        )


def main(formats: Sequence[str] | None = None, device: str = HOST, arch: str | None = None) -> int:
    """Print the progress, and return the exit status."""
    known = CACHE_FORMATS | CHANNEL_FORMATS
    chosen = [stored for name, stored in known.items() if formats is None or name in formats]
    try:
        if device == HOST and arch is None:
            _compile_for_cpu(chosen)
        else:
            _compile_for_gpu(chosen, device, arch)
    except NumKVError as error:
        print(f"\nerror: {error}", file=sys.stderr)
        return 1
    return 0
