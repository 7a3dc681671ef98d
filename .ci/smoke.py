"""What the demo leaves out and an old Numba or NumPy could break, run on an installed numkv."""

import importlib.metadata

import numpy as np

import numkv


class Foreign:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


files = {file.name for file in importlib.metadata.files("numkv")}
np.testing.assert_equal({"py.typed", "LICENSE"} - files, set())
np.testing.assert_equal(importlib.metadata.version("numkv"), numkv.__version__)

query, key, value = np.split(np.random.default_rng(0).standard_normal((40, 8, 64), np.float32), [4, 6], axis=1)
cache = numkv.PagedCache.allocate(4, 16, 2, 64, dtype=("float8_e4m3fn", "int4"))
numkv.write_kv(Foreign(key), value.astype("bfloat16"), cache, np.arange(40))
np.testing.assert_allclose(numkv.read_kv(cache, np.arange(40)), [key, value], atol=0.4)

batch = numkv.Batch([[0, 1, 2]], [40], block_size=16)
for token in query[:3, None]:  # A repeated call takes a shorter way.
    expected = numkv.reference.paged_attention(token, cache, batch)
    np.testing.assert_allclose(numkv.paged_attention(token, cache, batch), expected, atol=1e-2)

paged = np.zeros((2, 4, 16, 2, 64), np.float32)
for at in range(3):
    numkv.reshape_and_cache(key[at : at + 1], value[at : at + 1], *paged, np.array([at]))
np.testing.assert_array_equal(paged[:, 0, :3], [key[:3], value[:3]])
print("The smoke test passed.")
