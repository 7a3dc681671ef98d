"""Check that other shapes cost what the race's do, and that numkv keeps its speed between NumPy's matmuls.

    python cpu/cliffs.py                            # every section, for float16
    python cpu/cliffs.py groups loop --dtype int8

Decode is costed per byte against the race's row D1, and prefill per flop against P2. So is a decode with more rows
than D1 that misses per byte. A shape and the race's are called in alternation, and the ratio is the median over pairs.
Exits with 1 if a ratio is over its limit. Needs no peer.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # This checkout, installed or not.

from results import describe_machine
from rows import FORMATS, WORK, Entry, Work
from shapes import Shape, prepare
from worker import Worker, median_ratio, take_turns

CLIFF = 1.5
_PAIRS, _SECONDS, _ROUNDS = 3, 0.5, 3  # the least for a shape; the turns of a process
BASES = {"decode": Shape(), "prefill": Shape(length=4096 + 256, queries=256, cold=False)}
_LENGTHS = 8192, 32768, 131072

VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "heads": {f"head size {size}": {"head_dim": size} for size in (64, 80, 96, 256)},
    "groups": {f"{group} query heads per KV head": {"group": group} for group in (1, 3, 7, 8)},
    "blocks": {f"block size {size}": {"block_size": size} for size in (32, 64, 128, 256)},
    "layout": {"the caller's NHD arrays": {"own_arrays": True}},
    "queries": {f"{count} queries": {"queries": count} for count in (2, 3, 4, 8)},
    "options": {name: {"option": name} for name in ("softcap", "alibi_slopes", "sinks")},
    "window": {f"window {width:,} of 131,072": {"window": width, "length": 131072} for width in (1024, 8192)},
    "length": {f"{length:,} tokens": {"length": length} for length in _LENGTHS},
}
LOOPS = {
    "decode of 8,192": WORK["D1"],
    "small decode of 4,096": Work("", 1, (4096,), heads=9, kv_heads=3, head_dim=64),
    "prefill, 256 on 4,096": dataclasses.replace(WORK["P2"], cold=False),
}


class Line(NamedTuple):
    case: str
    measure: str
    ratio: float
    limit: float
    detail: str

    def row(self, section: str, dtype: str) -> str:
        verdict = "ok" if self.ratio <= self.limit else "OVER"
        numbers = f"{self.ratio:5.2f} | {self.limit:5.1f} | {verdict:7}"
        return f"| {section:7} | {dtype:5} | {self.case:34} | {self.measure:22} | {numbers} | {self.detail} |"


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _alternate(base: Callable[[], Any], other: Callable[[], Any]) -> tuple[float, float]:
    """The ratio of their times, and `other`'s seconds."""
    base(), other()
    pairs: list[tuple[float, float]] = []
    start = time.perf_counter()
    while len(pairs) < _PAIRS or time.perf_counter() - start < _SECONDS:
        pairs.append((_seconds(other), _seconds(base)))
    return statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)


@functools.lru_cache(maxsize=len(BASES))
def _base(phase: str, dtype: str) -> Callable[[], Any]:
    return prepare(BASES[phase], dtype)


def _scratch_bytes(run: Callable[[], Any]) -> int:
    """The most that a call allocates, on a new thread, which has no scratch yet."""
    with ThreadPoolExecutor(1) as thread:
        tracemalloc.start()
        thread.submit(run).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def shapes(section: str, dtype: str) -> Iterator[Line]:
    for phase in ["decode"] if section == "queries" else BASES:
        base, first_scratch = BASES[phase], 0
        for name, changes in VARIANTS[section].items():
            shape = dataclasses.replace(base, **changes)
            run = prepare(shape, dtype)
            ratio, seconds = _alternate(_base(phase, dtype), run)
            per_byte, per_flop = ratio * base.nbytes(dtype) / shape.nbytes(dtype), ratio * base.flops / shape.flops
            rates = f"{shape.nbytes(dtype) / seconds / 1e9:.1f} GB/s, {shape.flops / seconds / 1e9:.0f} GFLOP/s"
            case, detail = f"{phase}, {name}", f"{seconds * 1e3:.2f} ms, {rates}"
            if phase == "prefill":
                yield Line(case, "time per flop", per_flop, CLIFF, detail)
            elif per_byte > CLIFF and shape.queries * shape.group > base.group:  # Arithmetic may be the bound.
                per_flop = _alternate(_base("prefill", dtype), run)[0] * BASES["prefill"].flops / shape.flops
                yield Line(case, "per flop, over P2's", per_flop, CLIFF, f"{detail}; {per_byte:.2f} per byte")
            else:
                yield Line(case, "time per byte", per_byte, CLIFF, detail)
            if section == "length":
                scratch = _scratch_bytes(run)
                first_scratch = first_scratch or scratch
                if shape.length != _LENGTHS[0]:
                    yield Line(case, "scratch, over 8,192's", scratch / first_scratch, CLIFF, f"{scratch >> 10:,} KiB")
            del run


def _in_turns(workers: list[Worker], work: Work, entries: list[Entry]) -> list[list[float]]:
    for worker, entry in zip(workers, entries, strict=True):
        worker.call("prepare", work, entry)
    return take_turns(workers, _ROUNDS)


def avx2(section: str, dtype: str) -> Iterator[Line]:
    if "avx512f" not in describe_machine()["extensions"]:
        print(f"| {section:7} | {dtype:5} | not measured: this processor has no AVX-512 to give up |")
        return
    workers = [Worker({**os.environ, "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}), Worker(os.environ)]
    try:
        for work in (WORK["D1"], WORK["P2"]):
            held, native = _in_turns(workers, work, [Entry("numkv", dtype)] * 2)
            detail = f"{statistics.median(held) * 1e3:.2f} ms"
            yield Line(work.title, "time, over AVX-512's", median_ratio(held, native), 2.0, detail)
    finally:
        for worker in workers:
            worker.close()


def loop(section: str, dtype: str) -> Iterator[Line]:
    """As a user would run it: with no variable set for any library's threads."""
    prefixes = "OMP_", "GOMP_", "KMP_", "OPENBLAS_", "MKL_", "NUMBA_NUM_THREADS"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    workers = [Worker(plain), Worker(plain), Worker(plain), Worker({**plain, "NUMBA_NUM_THREADS": "1"})]
    entries = [Entry("loop", dtype, options) for options in ({"attention": False}, {"matmul": False}, {}, {})]
    try:
        for name, work in LOOPS.items():
            times = _in_turns(workers, work, entries)
            matmul, attention, both, serial = times
            apart = [a + b for a, b in zip(matmul, attention, strict=True)]
            ms = [f"{statistics.median(each) * 1e3:.2f}" for each in times]
            detail = f"{ms[2]} ms; matmul {ms[0]}, numkv {ms[1]}"
            yield Line(name, "over the parts' sum", median_ratio(both, apart), 2.0, detail)
            yield Line(name, "over one numkv thread", median_ratio(both, serial), 1.0, f"{ms[2]} ms against {ms[3]}")
    finally:
        for worker in workers:
            worker.close()


SECTIONS = {**dict.fromkeys(VARIANTS, shapes), "avx2": avx2, "loop": loop}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=" ".join(SECTIONS))
    parser.add_argument("--dtype", action="append", choices=FORMATS, help="may be repeated (default: fp16)")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")
    print(f"| section | cache | {'case':34} | {'measure':22} | ratio | limit | verdict | measured |")
    print("|---|---|---|---|---:|---:|---|---|")
    over = False
    for dtype in options.dtype or ["fp16"]:
        for section in options.sections or SECTIONS:
            for line in SECTIONS[section](section, dtype):
                print(line.row(section, dtype), flush=True)
                over |= line.ratio > line.limit
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
