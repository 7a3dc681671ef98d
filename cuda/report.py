"""Write the PTX of every kernel variant and print what each needs. It takes no GPU and no driver.

Exits with 1 if a kernel spills, has a stack frame or computes in float64.
"""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = str(ROOT), str(ROOT / "tests")  # This checkout, installed or not.

from ptx import Resources, assemble, float64_arithmetic  # noqa: E402

from numkv.cuda.jit import Kernel  # noqa: E402
from numkv.cuda.variants import variants  # noqa: E402

CAPABILITIES = {"sm_80": (8, 0), "sm_90": (9, 0)}
HEADER = f"{'kernel':<44} threads  registers  spill bytes  stack bytes  shared bytes"


class Report(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    resources: Resources
    float64: set[str]

    @property
    def faults(self) -> list[str]:
        found = {
            "spills": self.resources.spill_bytes,
            "has a stack frame": self.resources.stack_bytes,
            f"computes in float64 ({', '.join(sorted(self.float64))})": self.float64,
        }
        return [f"{self.name} {fault}" for fault, present in found.items() if present]

    def __str__(self) -> str:
        registers, stack, spills = self.resources
        return f"{self.name:<44} {self.threads:7} {registers:10} {spills:12} {stack:12} {self.shared_bytes:13}"


def inspect(kernel: Kernel, architecture: str, folder: Path) -> Report:
    text = kernel.ptx(CAPABILITIES[architecture])
    (folder / f"{kernel.name}.ptx").write_text(text)
    return Report(kernel.name, kernel.threads, kernel.shared_bytes, assemble(text), float64_arithmetic(text))


def _inspect_variant(index: int, architecture: str, folder: Path) -> Report:
    return inspect(variants()[index], architecture, folder)  # Kernels are closures, which do not pickle.


def conclude(reports: list[Report]) -> int:
    print(HEADER, *reports, sep="\n")
    faults = [fault for report in reports for fault in report.faults]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=CAPABILITIES, default="sm_90")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the .ptx files go")
    parser.add_argument("--jobs", type=int, help="how many processes compile (default: one for each core)")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    arguments = range(len(variants())), itertools.repeat(options.arch), itertools.repeat(options.out)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return conclude(list(pool.map(_inspect_variant, *arguments)))


if __name__ == "__main__":
    sys.exit(main())
