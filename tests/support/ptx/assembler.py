"""What can be learnt from PTX without running it."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .parser import parse


class Assembled(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int
    sass: str


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit: from NVIDIA's wheels, or else from the PATH or CUDA_HOME."""
    for wheel in "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvdisasm":
        for installed in importlib.metadata.distributions(name=wheel):
            for file in installed.files:
                if file.stem == name:
                    return str(file.locate())
    return shutil.which(name) or shutil.which(name, path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))


def _run(tool: str, *arguments: str, folder: str) -> subprocess.CompletedProcess:
    if not (path := find_tool(tool)):
        raise RuntimeError(f"{tool} was not found: install numkv's dev extra, or the CUDA toolkit")
    result = subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{tool} refused the kernel:\n{result.stderr}")
    return result


def assemble(text: str, *, disassemble: bool = False) -> Assembled:
    """Run NVIDIA's `ptxas` for the architecture that the PTX targets."""
    architecture = re.search(r"\.target (\w+)", text)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        log = _run("ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin", folder=folder).stderr
        sass = _run("nvdisasm", "--print-code", "kernel.cubin", folder=folder).stdout if disassemble else ""
    patterns = r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill"
    return Assembled(*(sum(map(int, re.findall(pattern, log))) for pattern in patterns), sass)


def float64_arithmetic(text: str) -> set[str]:
    """The opcodes on float64, other than conversions to and from float32."""
    opcodes = {instruction.opcode for instruction in parse(text).instructions}
    conversions = {"cvt.rn.f32.f64", "cvt.rm.f32.f64", "cvt.rp.f32.f64", "cvt.f64.f32"}
    return {opcode for opcode in opcodes if ".f64" in opcode} - conversions
