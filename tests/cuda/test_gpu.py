"""What only hardware can show: real torch and CuPy arrays, on real streams."""

import numpy as np
import pytest
from support.values import ACCURACY, assert_rows_close

import numkv
from numkv.cuda.runtime import driver, memory

pytestmark = pytest.mark.gpu

BATCH = numkv.Batch([[2, 0, 3]], [40], [40], block_size=16)


@pytest.fixture
def qkv(rng):
    """Values that bfloat16 and float16 both hold, and the attention that they give."""
    arrays = np.rint(rng.standard_normal((3, 40, 2, 64)) * 16).astype(np.float32) / 16
    cache = numkv.PagedCache.allocate(4, 16, 2, 64, dtype="float32")
    numkv.write_kv(arrays[1], arrays[2], cache, BATCH)
    return arrays, numkv.reference.paged_attention(arrays[0], cache, BATCH)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch_tensors_on_a_side_stream_behind_a_long_kernel(torch, qkv, dtype):
    arrays, expected = qkv
    source = torch.from_numpy(arrays).to("cuda", getattr(torch, dtype))
    storage = source.new_zeros(2, 4, 16, 2, 64)
    cache, late = numkv.PagedCache(*storage), torch.zeros_like(source)
    for _ in range(2):  # The first pass compiles, which gives the GPU time to catch up.
        late.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            query, key, value = late.copy_(source)
            numkv.write_kv(key, value, cache, BATCH)
            out = torch.from_dlpack(numkv.paged_attention(query, cache, BATCH)).float().cpu().numpy()
        assert_rows_close(out, expected, ACCURACY[dtype])


def test_cupy_arrays_on_a_side_stream(qkv):
    cupy = pytest.importorskip("cupy")
    arrays, expected = qkv
    cache = numkv.PagedCache.allocate(4, 16, 2, 64, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        query, key, value = cupy.asarray(arrays.astype(np.float16))
        numkv.write_kv(key, value, cache, BATCH)
        out = cupy.from_dlpack(numkv.paged_attention(query, cache, BATCH)).get()
    assert_rows_close(out, expected, ACCURACY["float16"])


def test_a_result_that_torch_reads_on_another_stream_is_not_reused_meanwhile(torch):
    cache, side = numkv.PagedCache.allocate(4, 16, 2, 64, device="cuda"), torch.cuda.Stream()
    rows = torch.ones(40, 2, 64, dtype=torch.float16, device="cuda")
    for _ in range(2):  # The first pass compiles, which gives the GPU time to catch up.
        numkv.write_kv(rows, rows, cache, BATCH)
        result = torch.from_dlpack(numkv.paged_attention(rows, cache, BATCH))
        numkv.write_kv(rows, 2 * rows, cache, BATCH)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            copy = result.clone()
        del result
        later = [numkv.paged_attention(rows, cache, BATCH) for _ in range(50)]
        torch.cuda.synchronize()
        assert (copy.unique().tolist(), np.unique(later[-1].copy_to_host()).tolist()) == ([1], [2])


def test_spare_memory_outlasts_a_synchronisation_beside_a_large_cache_and_the_caches_is_given_back():
    api = driver._api()

    def spare_mib():
        driver.synchronize(0)
        reserved, used = (
            int(
                api.cuMemPoolGetAttribute(
                    driver._pools[0].handle, getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{each}_MEM_CURRENT")
                )[1]
            )
            for each in ("RESERVED", "USED")
        )
        return (reserved - used) / 2**20

    cache = numkv.PagedCache.allocate(2**14, 16, 8, 128, device="cuda:0")
    memory.empty((100, 2**20), np.dtype(np.uint8), 0)
    assert spare_mib() >= 100
    del cache
    assert spare_mib() <= 512 + 64
