"""What a new process pays before its first result. Each sample is a fresh interpreter."""

from pathlib import Path

import numkv

# asv hides PYTHONPATH from this process but not from its children, which could so find another numkv.
_SAME_NUMKV = f"import sys; sys.path.insert(0, {str(Path(numkv.__file__).parent.parent)!r})"
_FIRST_DECODE = """
import numpy as np
import numkv

cache = numkv.PagedCache.allocate(256, 16, 8, 128)
batch = numkv.Batch([range(256)], [4096], block_size=16)
query, key, value = np.split(np.ones((1, 48, 128), np.float32), [32, 40], axis=1)
for layer in range(3):  # the first call may leave the threads for a later one to start
    numkv.write_kv(key, value, cache, batch)
    numkv.paged_attention(query, cache, batch)
"""
_OTHER_SIZES = """
batch = numkv.Batch(np.arange(6, dtype=np.uint8).reshape(3, 2), np.int16([30, 7, 19]), block_size=16)
query, key, value = np.split(np.ones((3, 48, 128), np.float32), [32, 40], axis=1)
numkv.write_kv(key, value, cache, batch)
numkv.paged_attention(query, cache, batch)
"""
_EMPTY_CACHE = """
import os, tempfile

folder = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = folder.name
"""


class Import:
    params = (["numkv", "numba"],)
    param_names = ("module",)

    def timeraw_import(self, module):
        return f"import {module}", _SAME_NUMKV


class FirstDecode:
    """From the import to the result, with the kernels on disk."""

    def setup(self):
        exec(_FIRST_DECODE, {})

    def timeraw_first_decode(self):
        return _FIRST_DECODE, _SAME_NUMKV

    def timeraw_then_other_sizes(self):
        return _OTHER_SIZES, _SAME_NUMKV + _FIRST_DECODE

    def peakmem_process(self):
        exec(_FIRST_DECODE, {})


class Compile:
    """The same with an empty compile cache."""

    rounds, repeat, warmup_time = 1, 3, 0

    def timeraw_first_decode(self):
        return _FIRST_DECODE, _SAME_NUMKV + _EMPTY_CACHE
