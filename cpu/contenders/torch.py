"""PyTorch: SDPA on contiguous `[B, G, S, D]`, and `index_copy_` into `[slots, G, D]`."""

from typing import Any

import numpy as np
import torch
from inputs import DTYPES, causal_mask, dense_groups, draw, paging
from rows import THREADS, Work

from contenders import Case, aligned, replicate, rotate, zeros

VERSION = str(torch.__version__)
torch.set_num_threads(THREADS)
torch.set_grad_enabled(False)


def tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def prepare(work: Work, dtype: str) -> Case:
    return _write(work, dtype) if work.phase == "write" else _attention(work, dtype)


def _write(work: Work, dtype: str) -> Case:
    key, value = (tensor(aligned(x[-work.new :], DTYPES[dtype])) for x in draw(work)[1:])
    slots = torch.from_numpy(paging(work, 16)[1][-work.new :])
    shape = work.copies(dtype), 2, work.lengths[0], work.kv_heads, work.head_dim
    caches = tensor(zeros(shape, DTYPES[dtype])).zero_()
    following = rotate(tuple(copy) for copy in caches)

    def write() -> None:
        key_cache, value_cache = following()
        key_cache.index_copy_(0, slots, key)
        value_cache.index_copy_(0, slots, value)

    return Case(write, lambda: caches[0][:, slots].float().numpy())


def _attention(work: Work, dtype: str) -> Case:
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls = []
    outs: list[torch.Tensor] = []
    for group in dense_groups(work):
        queries, keys, values = (x.astype(DTYPES[dtype]).transpose(0, 2, 1, 3) for x in group)
        query, length = tensor(queries).contiguous(), keys.shape[2]
        options: dict[str, Any] = {"enable_gqa": work.new > 1}
        if work.new == 1:  # A KV head's query heads as rows of one head: faster than `enable_gqa`.
            query = query.view(len(query), work.kv_heads, -1, work.head_dim)
        elif work.new == length:
            options["is_causal"] = True
        else:  # `is_causal` aligns top left, which is wrong for a chunk.
            options["attn_mask"] = tensor(causal_mask(work.new, length)).to(query.dtype)
        copies = (tensor(replicate(x, work.copies(dtype))) for x in (keys, values))
        calls.append((query, rotate(zip(*copies, strict=True)), options))

    def attend() -> None:
        outs[:] = [sdpa(query, *following(), **options) for query, following, options in calls]

    def read() -> np.ndarray:
        out = torch.cat(outs).reshape(-1, work.heads, work.new, work.head_dim)
        return out.transpose(1, 2).reshape(-1, work.heads, work.head_dim).float().numpy()

    return Case(attend, read)
