"""`numkv.core.backend.Backend` on njit kernels."""

from numkv.core.operands import UNBOUNDED as LONGEST
from numkv.cpu.attention import attend, attention_mass
from numkv.cpu.attention.scores import attention_scores
from numkv.cpu.kernels.blocks import copy_blocks
from numkv.cpu.kernels.merge import merge_attention
from numkv.cpu.kernels.rope import apply_rope
from numkv.cpu.kernels.tiles import INTERLEAVES, write_tiles
from numkv.cpu.kernels.transform import transform
from numkv.cpu.kernels.write import read_kv, scatter, write_kv
from numkv.cpu.runtime.memory import empty, from_host, zeros

__all__ = [
    "INTERLEAVES",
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
    "write_tiles",
    "zeros",
]
