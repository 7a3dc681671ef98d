"""Write the PTX of every kernel variant, and print what each needs. It takes no GPU and no driver.

For sm_90 it also prints the instructions that writes and decode execute for each byte, beside what an H100 can issue.
Exits with 1 if a kernel spills, has a stack frame, computes in float64 or exceeds that budget.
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

from budget import BUDGET, Cost, costs  # noqa: E402
from support.ptx import assemble, float64_arithmetic  # noqa: E402

from numkv.cuda.compiler.jit import Kernel  # noqa: E402
from numkv.cuda.runtime.driver import ARCHITECTURES  # noqa: E402
from numkv.cuda.variants import variants  # noqa: E402

HEADER = f"{'kernel':<44} threads  registers  spill bytes  stack bytes  shared bytes"
COST_HEADER = f"\n{'one turn of a thread in':<44} instructions    bytes  instructions a byte  budget"


class Report(NamedTuple):
    name: str
    threads: int
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    float64: set[str]
    costs: list[Cost]

    @property
    def faults(self) -> list[str]:
        found = {
            "spills": self.spill_bytes,
            "has a stack frame": self.stack_bytes,
            f"computes in float64 ({', '.join(sorted(self.float64))})": self.float64,
            **{f"exceeds the budget ({cost.name})": cost.per_byte > BUDGET for cost in self.costs},
        }
        return [f"{self.name} {fault}" for fault, present in found.items() if present]

    def __str__(self) -> str:
        return "{:<44} {:7} {:10} {:12} {:12} {:13}".format(*self)


def inspect(kernel: Kernel, architecture: str, folder: Path) -> Report:
    text, counted = kernel.ptx(ARCHITECTURES[architecture]), architecture == "sm_90"
    (folder / f"{kernel.name}.ptx").write_text(text)
    registers, stack, spills, sass = assemble(text, disassemble=counted)
    needs = kernel.threads, registers, spills, stack, kernel.shared_bytes
    return Report(kernel.name, *needs, float64_arithmetic(text), list(costs(kernel, text, sass)) if counted else [])


def _inspect_variant(index: int, architecture: str, folder: Path) -> Report:
    kernel = variants(ARCHITECTURES[architecture])[index]  # Kernels are closures, which do not pickle.
    return inspect(kernel, architecture, folder)


def conclude(reports: list[Report]) -> int:
    print(HEADER, *reports, sep="\n")
    if counted := [cost for report in reports for cost in report.costs]:
        print(COST_HEADER, *counted, sep="\n")
    faults = [fault for report in reports for fault in report.faults]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default="sm_90")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the .ptx files go")
    parser.add_argument("--jobs", type=int, help="how many processes compile (default: one for each core)")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    indices = range(len(variants(ARCHITECTURES[options.arch])))
    arguments = indices, itertools.repeat(options.arch), itertools.repeat(options.out)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return conclude(list(pool.map(_inspect_variant, *arguments)))


if __name__ == "__main__":
    sys.exit(main())
