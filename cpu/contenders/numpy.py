"""NumPy's write: a fancy-index assignment to `[slots, G, D]`."""

import numpy as np
from inputs import DTYPES, draw, paging
from rows import Work

from contenders import Case, aligned, replicate, rotate

VERSION = np.__version__


def prepare(work: Work, dtype: str) -> Case:
    key, value = (aligned(x, DTYPES[dtype])[-work.new :] for x in draw(work)[1:])
    _, slots, blocks = paging(work, 16)
    slots = slots[-work.new :]
    caches = replicate(np.zeros((2, blocks * 16, work.kv_heads, work.head_dim), key.dtype), work.copies(dtype))
    following = rotate(tuple(copy) for copy in caches)

    def write() -> None:
        key_cache, value_cache = following()
        key_cache[slots] = key
        value_cache[slots] = value

    return Case(write, lambda: caches[0][:, slots])
