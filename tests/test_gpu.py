"""What only hardware can show: real torch and CuPy arrays, on real streams."""

import numpy as np
import pytest
from support import ACCURACY, assert_rows_close

import numkv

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
