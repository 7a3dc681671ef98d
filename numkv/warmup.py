"""`python -m numkv warmup`: compile the CPU kernels ahead of time, as for a container image."""

import sys
import time
from collections.abc import Iterator, Sequence

import numba

from numkv.cache import PagedCache
from numkv.cpu import disk_cache, jit, target, variants
from numkv.errors import NumKVError
from numkv.formats import CACHE_FORMATS, INT8, UINT8, Format
from numkv.operands import Plane

_HEAD_SIZES = 8, 32, 128  # decode stages the first, and takes short and long rows in place


def _planes(stored: Format) -> Iterator[Plane]:
    """One of each kind that decode tells apart."""
    for dim in _HEAD_SIZES:
        for scale in (None, 1.0) if stored.quantised else (None,):
            plane = PagedCache.allocate(1, 1, 1, dim, dtype=stored.name, k_scale=scale)._keys
            yield plane
            if stored is INT8:  # as Paddle stores it
                yield Plane(plane.rows.view(UINT8.dtype), UINT8, plane.scales, plane.dynamic)


def main(formats: Sequence[str] | None = None) -> int:
    """Print the progress, and return the exit status."""
    chosen = [stored for stored in CACHE_FORMATS.values() if formats is None or stored.name in formats]
    parts = variants.common_parts() | {f"format {each.name}": variants.part_for(_planes(each)) for each in chosen}
    print(f"Compiling for the processor {target.CPU_NAME} ({target.VECTOR_UNIT})")
    for number, (name, compile_part) in enumerate(parts.items(), 1):
        print(f"[{number:2}/{len(parts)}] {name:<24}", end="", flush=True)
        started = time.perf_counter()
        try:
            compile_part()
        except NumKVError as error:
            print(f"\nerror: {error}", file=sys.stderr)
            return 1
        print(f"{time.perf_counter() - started:5.1f} s", flush=True)
        if unsaved := set(jit.compiled) - set(disk_cache.kept):
            print(
                f"error: {min(unsaved)} could not be saved: set NUMBA_CACHE_DIR to a writable folder", file=sys.stderr
            )
            return 1
    print(f"{len(jit.compiled)} functions are in {' and '.join(sorted(map(str, set(disk_cache.kept.values()))))}")
    if numba.config.CPU_FEATURES is None:
        print(
            "Another kind of processor compiles its own. For an image that runs on any x86 with AVX2, set\n"
            "NUMBA_CPU_NAME=x86-64-v3 and an empty NUMBA_CPU_FEATURES, both here and where it runs."
        )
    return 0
