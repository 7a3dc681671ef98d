"""The rows of the race: their work, their targets and their peers."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

THREADS = 2
COLD_BYTES = 1 << 30  # Calls go round this much of cache copies, so each reads from DRAM.
NEAR_LIMIT = 0.9  # A row that wins this close to the machine's limit is on target whatever its ratio.
PEER_TOLERANCE = 0.05
_MOST_DRAFTS = 8


class Format(NamedTuple):
    """`tolerance` bounds the worst token's relative L2 error against float64, the format's own rounding included."""

    name: str
    item_bytes: float
    tolerance: float


FORMATS = {
    "fp32": Format("float32", 4, 2e-5),
    "bf16": Format("bfloat16", 2, 8e-3),
    "fp16": Format("float16", 2, 1e-3),
    "int8": Format("int8", 1, 3e-2),
    "fp8": Format("float8_e4m3fn", 1, 8e-2),
    "int4": Format("int4", 0.625, 0.25),
    "int8ch": Format("int8_channel", 1.08, 3e-2),
    "int4ch": Format("int4_channel", 0.58, 0.25),
}
BY_CHANNEL = ("int8ch", "int4ch")
QUANTISED = ("int8", "fp8", "int4", *BY_CHANNEL)


@dataclass(frozen=True)
class Work:
    """Each sequence has `new` tokens, the last of its `lengths[i]`. `call` is numkv's function for the work."""

    title: str
    new: int
    lengths: tuple[int, ...]
    call: str = "paged_attention"
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    cold: bool = True

    @property
    def phase(self) -> str:
        return "write" if self.call != "paged_attention" else "decode" if self.new <= _MOST_DRAFTS else "prefill"

    @property
    def flops(self) -> int:
        """Useful work only: masked pairs are not counted."""
        pairs = sum(self.new * length - self.new * (self.new - 1) // 2 for length in self.lengths)
        return 4 * pairs * self.heads * self.head_dim

    def kv_bytes(self, dtype: str, tokens: int | None = None) -> float:
        return 2 * (tokens or sum(self.lengths)) * self.kv_heads * self.head_dim * FORMATS[dtype].item_bytes

    def copies(self, dtype: str) -> int:
        return math.ceil(COLD_BYTES / self.kv_bytes(dtype)) if self.cold else 1


WORK = {
    "W1": Work("write_kv, 1 token", 1, (4096,), "write_kv"),
    "W2": Work("write_kv, 4,096 tokens", 4096, (4096,), "write_kv"),
    "W3": Work("reshape_and_cache, 1 token", 1, (4096,), "reshape_and_cache"),
    "W4": Work("reshape_and_cache, 4,096 tokens", 4096, (4096,), "reshape_and_cache"),
    "W5": Work("kv_cache_update, 4,096 tokens", 4096, (4096,), "kv_cache_update"),
    "D1": Work("decode, 1 of 8,192 tokens", 1, (8192,)),
    "D2": Work("decode, 16 of 2,048", 1, (2048,) * 16),
    "D3": Work("decode, 1 of 16,384 and 15 of 256", 1, (16384,) + (256,) * 15),
    "D4": Work("small decode, 1 of 256", 1, (256,), heads=9, kv_heads=3, head_dim=64, cold=False),
    "D5": Work("decode, 4 of 4,096, 64 query heads", 1, (4096,) * 4, heads=64),
    "D6": Work("4 drafts on 8,192", 4, (8192,)),
    "P1": Work("causal prefill of 2,048", 2048, (2048,)),
    "P2": Work("prefill, 256 on 4,096", 256, (4096 + 256,)),
}

# Times the fastest peer's speed. Rows with the same peers are neighbours, so that those are prepared once.
_DECODE = {"fp32": 1.4, "bf16": 2.2, "fp16": 2.2, "int8": 3.0, "fp8": 2.5, "int4": 3.5, "int8ch": 3.0, "int4ch": 3.5}
_MANY_ROWS = {"bf16": 2.0, "fp16": 2.0, "int8": 2.5, "int4ch": 2.5}
_PREFILL = {"fp32": 1.1, "bf16": 1.1, "fp16": 1.15, "int8": 1.15}
TARGETS = {
    "W1": {"fp32": 1.5, "fp16": 1.5},
    "W2": {"fp32": 1.2, "bf16": 1.2, "fp16": 1.2},
    "W3": {"fp16": 1.2},
    "W4": {"fp16": 1.2},
    "W5": {"fp16": 1.2},
    "D1": _DECODE,
    "D2": _DECODE,
    "D3": _DECODE,
    "D4": {"fp32": 1.3, "bf16": 1.3},
    "D5": _MANY_ROWS,
    "D6": _MANY_ROWS,
    "P1": _PREFILL,
    "P2": _PREFILL | {"int4ch": 1.1},
}

LABELS = {
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "numpy": "NumPy",
    "vllm": "vLLM",
    "pace": "PACE",
}


@dataclass(frozen=True)
class Entry:
    """A module of `contenders/` and how to call it. If it refuses, `stand_in` runs, labelled with its `variant`."""

    contender: str
    dtype: str
    options: dict[str, Any] = field(default_factory=dict)
    variant: str = ""
    stand_in: "Entry | None" = None

    @property
    def process(self) -> str:
        """A stand-in takes over its peer's. numkv in float16 runs beside numkv in a smaller format."""
        return self.label if self.contender == "numkv" else self.contender

    @property
    def label(self) -> str:
        return LABELS.get(self.contender, self.contender) + (f" ({self.variant})" if self.variant else "")


def peers(work: Work, dtype: str) -> list[Entry]:
    """Each peer that has this row, in its fastest known form. 8-bit caches meet all the quantised formats."""
    if dtype in QUANTISED:
        openvino = Entry("openvino", "int8")
        if work.phase == "prefill":
            openvino = Entry("openvino", "int8", {"compute": "bf16"}, stand_in=Entry("openvino", "int8", {}, "float32"))
        return [openvino, Entry("onnxruntime", "int8")]
    if work.phase == "write":
        found = [Entry("numpy", dtype), Entry("torch", dtype)]
    else:
        stand_in = Entry("openvino", "fp16", {}, "float16") if dtype == "bf16" else None
        found = [Entry("openvino", dtype, stand_in=stand_in), Entry("torch", dtype)]
    if dtype != "bf16":
        found.append(Entry("onnxruntime", dtype))
    elif work.phase != "write":
        found.append(Entry("pace", dtype))
    if os.environ.get("VLLM_CPU_LIB"):
        found.append(Entry("vllm", dtype))
    return found


def select(patterns: list[str]) -> list[tuple[str, str]]:
    """The (work, dtype) of the rows that match any of `D1:fp16`, `D1` or `fp16`; all if there is no pattern."""
    names = {(work, dtype): {work, dtype, f"{work}:{dtype}"} for work in TARGETS for dtype in TARGETS[work]}
    unknown = set(patterns).difference(*names.values())
    if unknown:
        raise ValueError(f"no row is called {', '.join(sorted(unknown))}")
    return [row for row in names if not patterns or names[row] & set(patterns)]
