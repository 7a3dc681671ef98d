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
define void @products(ptr %a, ptr %b, ptr %c) {
  %words = load <32 x i16>, ptr %a
  %squares = mul <32 x i16> %words, %words
  store <32 x i16> %squares, ptr %a
  %floats = load <16 x float>, ptr %c
  %rounded = fptrunc <16 x float> %floats to <16 x bfloat>
  store <16 x bfloat> %rounded, ptr %c
  %bytes = load <16 x i8>, ptr %b
  %signed = sext <16 x i8> %bytes to <16 x i32>
  %unsigned = zext <16 x i8> %bytes to <16 x i32>
  %other = select i1 ON_ARM, <16 x i32> %signed, <16 x i32> %unsigned
  %products = mul <16 x i32> %signed, %other
  %dot = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  store i32 %dot, ptr %b
  ret void
}
"""

TRIPLE, CPU_NAME, FEATURES = processor()
IS_ZEN = CPU_NAME.startswith("znver")
_ON_ARM = TRIPLE.startswith(("aarch64", "arm64"))


def _probe_assembly() -> str:
    # Ask LLVM rather than parse flags: a processor's name implies features that the flags do not list.
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=CPU_NAME, features=FEATURES)
    return str(machine.emit_assembly(llvm.parse_assembly(_PROBE.replace("ON_ARM", "true" if _ON_ARM else "false"))))


def _vector_unit(assembly: str) -> tuple[str, int]:
    if "zmm" in assembly:
        return "AVX-512", 16
    if "ymm" in assembly:
        return "AVX2" if re.search(r"vpslld.*ymm", assembly) else "AVX", 8
    return "NEON" if _ON_ARM else "generic", 4


def _instruction_set() -> str:
    """A row of the table of micro-kernels."""
    if "vpmaddwd 512" not in INSTRUCTIONS:
        return "NEON sdot" if "sdot" in INSTRUCTIONS else VECTOR_UNIT.replace("512", "512F")
    if "vdpbf16ps" in INSTRUCTIONS and IS_ZEN:  # Intel's is no quicker than its float32
        return "AVX-512 BF16"
    return "AVX-512 VNNI" if "vpdpbusd" in INSTRUCTIONS else "AVX-512"


# Each instruction, and what the probe compiles to on a processor that has it.
_SIGNS = {
    "vpmaddwd 256": r"vpmullw.*[yz]mm",
    "vpmaddwd 512": r"vpmullw.*zmm",
    "vpdpbusd": "vpdpbusd",
    "vdpbf16ps": r"vcvtneps2bf16.*ymm\d+\n",
    "sdot": "sdot",
}

_assembly = _probe_assembly()
VECTOR_UNIT, LANES = _vector_unit(_assembly)
INSTRUCTIONS = {name for name, sign in _SIGNS.items() if re.search(sign, _assembly)}
INSTRUCTION_SET = _instruction_set()
# Without the instruction LLVM calls a runtime routine that is not linked, which aborts the process.
CONVERTS_HALF = "vcvtph2ps" in _assembly or VECTOR_UNIT == "NEON"


def check_runs_here() -> None:
    """An image that names a newer processor than it runs on would die of an illegal instruction."""
    feature = {"AVX-512": "avx512f", "AVX2": "avx2", "AVX": "avx"}.get(VECTOR_UNIT)
    if feature and (config.CPU_NAME or config.CPU_FEATURES) and not llvm.get_host_cpu_features().get(feature):
        reason = f"NUMBA_CPU_NAME and NUMBA_CPU_FEATURES ask for {VECTOR_UNIT}, which this processor lacks"
        raise BackendUnavailableError(f"{reason}: unset them, or name an older one")
