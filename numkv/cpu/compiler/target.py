"""What the processor that Numba compiles for can do."""

import re

import llvmlite.binding as llvm
from numba import config

from numkv.core.errors import BackendUnavailableError
from numkv.cpu.compiler.numba_internals import processor

_PROBE = """
define void @probe(ptr %halves, ptr %floats) {
  %stored = load <16 x half>, ptr %halves
  %widened = fpext <16 x half> %stored to <16 x float>
  %squared = fmul <16 x float> %widened, %widened
  %bits = bitcast <16 x float> %squared to <16 x i32>
  %shifted = shl <16 x i32> %bits, splat (i32 3)
  store <16 x i32> %shifted, ptr %floats
  ret void
}
"""

TRIPLE, CPU_NAME, FEATURES = processor()


def _probe_assembly() -> str:
    # Ask LLVM rather than parse flags: a processor's name implies features that the flags do not list.
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=CPU_NAME, features=FEATURES)
    return str(machine.emit_assembly(llvm.parse_assembly(_PROBE)))


def _vector_unit(assembly: str) -> tuple[str, int, int]:
    if "zmm" in assembly:
        return "AVX-512", 16, 32
    if "ymm" in assembly:
        return "AVX2" if re.search(r"vpslld.*ymm", assembly) else "AVX", 8, 16
    if TRIPLE.startswith(("aarch64", "arm64")):
        return "NEON", 4, 32
    return "generic", 4, 16


_assembly = _probe_assembly()
VECTOR_UNIT, LANES, REGISTERS = _vector_unit(_assembly)
# Without the instruction LLVM calls a runtime routine that is not linked, which aborts the process.
CONVERTS_HALF = "vcvtph2ps" in _assembly or VECTOR_UNIT == "NEON"


def check_runs_here() -> None:
    """An image that names a newer processor than it runs on would die of an illegal instruction."""
    feature = {"AVX-512": "avx512f", "AVX2": "avx2", "AVX": "avx"}.get(VECTOR_UNIT)
    if feature and (config.CPU_NAME or config.CPU_FEATURES) and not llvm.get_host_cpu_features().get(feature):
        reason = f"NUMBA_CPU_NAME and NUMBA_CPU_FEATURES ask for {VECTOR_UNIT}, which this processor lacks"
        raise BackendUnavailableError(f"{reason}: unset them, or name an older one")
