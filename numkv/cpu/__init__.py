"""The CPU back end: `numkv.dispatch.Backend` on njit kernels."""

from numkv.cpu.attention import attend, attention_mass
from numkv.cpu.blocks import copy_blocks
from numkv.cpu.memory import empty, from_host, zeros
from numkv.cpu.merge import merge_attention
from numkv.cpu.rope import apply_rope
from numkv.cpu.scores import attention_scores
from numkv.cpu.transform import transform
from numkv.cpu.write import read_kv, scatter, write_kv
from numkv.operands import UNBOUNDED as LONGEST

__all__ = [
    "LONGEST",
    "apply_rope",
    "attend",
    "attention_mass",
    "attention_scores",
    "copy_blocks",
    "empty",
    "from_host",
    "merge_attention",
    "read_kv",
    "scatter",
    "transform",
    "write_kv",
    "zeros",
]
