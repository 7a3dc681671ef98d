"""What can be learnt from PTX without running it."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .parser import parse


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int


def assemble(text: str) -> Resources:
    """Run NVIDIA's `ptxas` for the architecture that the PTX targets."""
    (ptxas,) = [file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.stem == "ptxas"]
    architecture = re.search(r"\.target (\w+)", text)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        command = [ptxas, "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"ptxas refused the kernel:\n{result.stderr}")

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, result.stderr)))

    return Resources(total(r"Used (\d+) registers"), total(r"(\d+) bytes stack frame"), total(r"(\d+) bytes spill"))


def float64_arithmetic(text: str) -> set[str]:
    """The opcodes on float64, other than those that load one and narrow it."""
    opcodes = {instruction.opcode for instruction in parse(text).instructions}
    conversions = {"ld.global.f64", "cvt.rn.f32.f64", "cvt.rm.f32.f64", "cvt.rp.f32.f64", "cvt.f64.f32"}
    return {opcode for opcode in opcodes if ".f64" in opcode} - conversions
