"""What the machine allows: copy a write's bytes, stream a decode's bytes, do a prefill's flops in sgemm."""

import numba
import numpy as np
from rows import THREADS, Work

from contenders import Case, replicate, rotate

VERSION = f"Numba {numba.__version__}"
_STREAMS = 4
_STAGGER_WORDS = 136  # Streams a power of two apart would compete for the same sets of the processor's cache.


@numba.njit(parallel=True)
def _stream(words: np.ndarray) -> np.uint64:
    total = np.uint64(0)
    for thread in numba.prange(len(words)):
        a, b, c, d = words[thread, 0], words[thread, 1], words[thread, 2], words[thread, 3]
        folded = np.uint64(0)
        for i in range(len(a)):
            folded ^= a[i] ^ b[i] ^ c[i] ^ d[i]
        total += folded
    return total


@numba.njit(parallel=True)
def _copy(sources: np.ndarray, targets: np.ndarray) -> None:
    for thread in numba.prange(len(sources)):
        source, target = sources[thread], targets[thread]
        for i in range(len(source)):
            target[i] = source[i]


def prepare(work: Work, dtype: str) -> Case:
    if work.phase == "write":
        source = np.ones((THREADS, int(work.kv_bytes(dtype, work.new)) // 8 // THREADS), np.uint64)
        following = rotate(replicate(source, work.copies(dtype)))
        return Case(lambda: _copy(source, following()))
    if work.phase == "decode":
        length = int(work.kv_bytes(dtype)) // 8 // _STREAMS // THREADS - _STAGGER_WORDS
        following = rotate(replicate(np.ones((THREADS, _STREAMS, length), np.uint64), work.copies(dtype)))
        return Case(lambda: _stream(following()))
    side = round((work.flops / 2) ** (1 / 3))
    a, b, out = replicate(np.ones((side, side), np.float32), 3)
    return Case(lambda: np.matmul(a, b, out=out))
