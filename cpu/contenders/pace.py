"""AMD PACE's attention, which is for bfloat16 on Zen 4 or later. Only its compiled library is loaded.

Its pool can only append, so the new tokens are written beforehand, and the time is that of attention alone.
"""

import importlib.metadata
from pathlib import Path

import numpy as np
import torch
from inputs import DTYPES, draw
from results import describe_machine
from rows import Work

from contenders import Case, aligned, rotate
from contenders.torch import tensor

BLOCK_SIZE = 256
if "avx512_bf16" not in describe_machine()["extensions"]:  # its library would die of an illegal instruction
    raise ImportError("this processor lacks avx512_bf16")
_PACKAGE = importlib.metadata.distribution("amd-pace")
VERSION = _PACKAGE.version
torch.ops.load_library(str(_PACKAGE.locate_file(Path("pace", "lib", "libpace_cpp.so"))))


def prepare(work: Work, dtype: str) -> Case:
    query, key, value = (tensor(aligned(x, DTYPES[dtype])) for x in draw(work))
    sequences, blocks = list(range(len(work.lengths))), sum(-(-length // BLOCK_SIZE) for length in work.lengths)

    def filled_pool() -> object:
        pool = torch.classes.pace.SlabPool(blocks, work.kv_heads, work.head_dim, BLOCK_SIZE)
        for sequence, length in enumerate(work.lengths):
            pool.create_sequence(sequence, length)
        pool.cache_update(sequences, key, value, list(work.lengths))
        return pool

    following, no_sinks, latest = rotate(filled_pool() for _ in range(work.copies(dtype))), torch.tensor([]), {}

    def run() -> None:
        latest["out"] = following().attention(sequences, query, [], [], work.head_dim**-0.5, 0, no_sinks)

    return Case(run, lambda: np.asarray(latest["out"].float()).reshape(-1, work.heads, work.head_dim))
