"""vLLM's compiled CPU kernels alone. `VLLM_CPU_LIB` names the `_C*.abi3.so` that suits this processor.

The scheduler's metadata is built outside the timing, as vLLM shares it between layers.
"""

import os

import numpy as np
import torch
from inputs import DTYPES, draw, paging
from rows import Work

from contenders import Case, aligned, rotate, zeros
from contenders.torch import tensor

BLOCK_SIZE = 128
_ISA = "vec"  # "amx" needs AMX, and has another layout.
torch.ops.load_library(os.environ["VLLM_CPU_LIB"])
VERSION = f"{os.path.basename(os.environ['VLLM_CPU_LIB'])} on torch {torch.__version__}"


def prepare(work: Work, dtype: str) -> Case:
    query, key, value = (tensor(aligned(x, DTYPES[dtype])) for x in draw(work))
    host_table, host_slots, blocks = paging(work, BLOCK_SIZE)
    table, slots = torch.from_numpy(host_table), torch.from_numpy(host_slots)
    shape = work.copies(dtype), blocks, work.kv_heads, 2 * BLOCK_SIZE, work.head_dim
    caches = tensor(zeros(shape, DTYPES[dtype])).zero_()
    following = rotate(copy.chunk(2, dim=2) for copy in caches)
    write = torch.ops._C.cpu_attn_reshape_and_cache.default

    if work.phase == "write":
        key, value, slots = key[-work.new :], value[-work.new :], slots[-work.new :]

        def read() -> np.ndarray:
            keys, values = caches[0].float().chunk(2, dim=2)
            keys = keys.reshape(blocks, work.kv_heads, work.head_dim, BLOCK_SIZE).transpose(2, 3)  # as it stores them
            return np.stack([x[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE].numpy() for x in (keys, values)])

        return Case(lambda: write(key, value, *following(), slots, _ISA, 1.0, 1.0, "auto"), read)

    write(key, value, *caches[0].chunk(2, dim=2), slots, _ISA, 1.0, 1.0, "auto")
    caches[1:] = caches[0]
    query = query.view(-1, work.heads, work.head_dim)
    out = torch.empty_like(query)
    lengths = torch.tensor(work.lengths, dtype=torch.int32)
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32) * work.new
    sizes = len(lengths), work.heads, work.kv_heads, work.head_dim
    plan = torch.ops._C.get_scheduler_metadata(*sizes, lengths, query.dtype, starts, True, -1, _ISA, True, None, "auto")
    attend = torch.ops._C.cpu_attention_with_kv_cache.default
    rest = out, starts, lengths, work.head_dim**-0.5, True, None, -1, table, 0.0, plan, None, None, 1.0, 1.0, "auto"
    return Case(lambda: attend(query, *following(), *rest), lambda: out.float().numpy())
