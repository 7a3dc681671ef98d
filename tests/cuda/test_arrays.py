"""Device arrays, other libraries' arrays, and what may be on which device."""

import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from support.cuda_backend import cuda_backend
from support.cuda_producers import CuPy, DLPackArray, InterfaceArray, LegacyDLPackArray, Torch, numba_array
from support.values import LAYOUTS, assert_rows_close, assert_same_bits, normal, random_bits

import numkv
from numkv.cuda.runtime import memory
from numkv.cuda.runtime.array import DeviceArray
from numkv.cuda.runtime.streams import Memory
from numkv.interop import dlpack

pytestmark = pytest.mark.cuda


def described(array):
    """Which bytes the elements are. The stride of an axis of size 1 means nothing."""
    address = array.address if isinstance(array, DeviceArray) else array.ctypes.data
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return array.shape, array.dtype, array.nbytes, array.flags.c_contiguous, array.size and (address, strides)


def draw_views(draw, base):
    host, device = base, DeviceArray(Memory(base, 0), base.ctypes.data, base.shape, base.strides, base.dtype)
    for _ in range(2):
        index = draw(shapes.basic_indices(host.shape, min_dims=1, allow_newaxis=True))
        order = draw(st.permutations(range(host[index].ndim)))
        host, device = host[index].transpose(order), device[index].transpose(order)
    return host, device


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.data())
def test_views_and_overlap_are_numpys(data):
    base = np.zeros((4, 2, 3, 6), np.float16)
    (host, device), (other_host, other_device) = draw_views(data.draw, base), draw_views(data.draw, base)
    assert described(device) == described(host)
    assert np.shares_memory(device, other_device) == np.shares_memory(host, other_host)
    assert not np.shares_memory(device, host)


@pytest.mark.parametrize("shape", [(-1,), (4, 6, -1), (2, 2, 2, -1), (8, 1, -1), (-1, 6), (3, -1), (1, 4, 2, 3, -1, 2)])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1], np.s_[..., :4], np.s_[..., ::3], np.s_[:, ::-1, ::-1]])
def test_reshape_gives_numpys_view_or_refuses_to_copy(shape, index):
    base = np.zeros((4, 2, 3, 6), np.float16)
    device = DeviceArray(Memory(base, 0), base.ctypes.data, base.shape, base.strides, base.dtype)[index]
    expected = base[index].reshape(shape)
    if np.shares_memory(expected, base):
        assert described(device.reshape(shape)) == described(expected)
    else:
        with pytest.raises(ValueError, match="needs a copy"):
            device.reshape(*shape)


def test_a_device_array_is_copied_only_on_request(cuda, rng):
    host = normal(rng, (3, 4), "bfloat16")
    array = cuda.put(host)
    assert_same_bits(array[::-1, 1::2].copy_to_host(), host[::-1, 1::2])
    assert_same_bits(array.view(np.uint8).copy_to_host(), host.view(np.uint8))
    assert repr(array[1, 2]) == "<DeviceArray: () bfloat16 on cuda:0>"
    for copy in np.asarray, np.isnan, np.sum, pickle.dumps, lambda array: host + array:
        with pytest.raises(TypeError):
            copy(array)
    for index in 3, [0], True, (0, 0, 0):
        with pytest.raises(IndexError):
            array[index]
    with pytest.raises(numkv.DeviceError, match=r"cannot be pickled.*copy_blocks"):
        pickle.dumps(cuda.allocate(1, 1, 1, 1))


@pytest.fixture(params=["interface 2", "interface 3", "dlpack", "legacy dlpack", "torch", "cupy", "numba"])
def foreign(request, monkeypatch):
    return {
        "interface 2": lambda array: InterfaceArray(array, version=2),
        "interface 3": lambda array: InterfaceArray(array, stream=1),
        "dlpack": DLPackArray,
        "legacy dlpack": LegacyDLPackArray,
        "torch": Torch(monkeypatch).Tensor,
        "cupy": CuPy(monkeypatch).ndarray,
        "numba": numba_array,
    }[request.param]


def test_foreign_arrays_are_used_in_place(cuda, foreign, rng):
    storage, tokens = np.zeros((2, 2, 4, 1, 8), np.float16), normal(rng, (3, 2, 1, 8), "float16")
    cache = numkv.PagedCache(foreign(cuda.put(storage[:, 0])), foreign(cuda.put(storage[:, 1])))
    key, value = foreign(cuda.put(tokens[:, 0])), foreign(cuda.put(tokens[:, 1]))
    numkv.write_kv(key, value, cache, foreign(cuda.put(np.int32([5, 6, 7]))))
    written = cuda.get(cuda.put(storage))
    assert_same_bits(written[1, :, 1:].swapaxes(0, 1), tokens)
    assert not written[0].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("library", ["torch", "cupy", "numba"])
def test_foreign_arrays_may_have_dtypes_that_the_interface_cannot_name(cuda, monkeypatch, rng, library, dtype):
    foreign = {"torch": Torch(monkeypatch).Tensor, "cupy": CuPy(monkeypatch).ndarray, "numba": numba_array}[library]
    rows, caches = random_bits(rng, (1, 1, 2, 4), dtype), cuda.put(np.zeros((2, 1, 1, 2, 4), dtype))
    numkv.kv_cache_update(*map(foreign, caches), cuda.put(rows), foreign(cuda.put(rows)), 0)
    assert_same_bits(cuda.get(caches), np.stack([rows, rows]))


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"mask": "any array"}, numkv.DTypeError),
        ({"typestr": "<V4"}, numkv.DTypeError),
        ({"typestr": "|O"}, numkv.DTypeError),
        ({"typestr": ">f4"}, numkv.DTypeError),
        ({"strides": (4,)}, numkv.DTypeError),
        ({"shape": (1, 1, -2, 4)}, numkv.DTypeError),
        ({"data": None}, numkv.DTypeError),
        ({"data": (64, False)}, numkv.DeviceError),
        ({"strides": (0, 0, 2**63, 4)}, numkv.BoundsError),
    ],
    ids=str,
)
def test_an_interface_that_cannot_be_honoured_is_refused(interpreted, fields, error):
    k_cache, v_cache, rows = interpreted.put(np.zeros((3, 1, 1, 2, 4), np.float32))
    with pytest.raises(error) as raised:
        numkv.kv_cache_update(k_cache, InterfaceArray(v_cache, **fields), rows, rows, 0)
    assert raised.value.arg == "v_cache"
    assert interpreted.gpu.launches == []


@pytest.mark.parametrize("foreign", [InterfaceArray, DLPackArray])
def test_a_foreign_destination_may_be_read_only_or_alias_an_input(cuda, foreign):
    k_cache, v_cache, rows = cuda.put(np.zeros((3, 1, 1, 2, 4), np.float32))
    read_only = cuda.put(np.frombuffer(bytes(32), np.float32).reshape(1, 1, 2, 4))
    with pytest.raises(numkv.InvalidArgumentError, match="v_cache is read-only"):
        numkv.kv_cache_update(k_cache, foreign(read_only), rows, rows, 0)
    with pytest.raises(numkv.OverlapError, match="shares memory with new_v"):
        numkv.kv_cache_update(k_cache, v_cache, rows, foreign(v_cache[..., ::-1]), 0)
    with pytest.raises(numkv.OverlapError, match="shares memory with position"):
        numkv.kv_cache_update(k_cache, v_cache, rows, rows, foreign(v_cache.view(np.int32)[0, 0, 0, :1]))


def test_a_tensor_that_needs_a_gradient_is_refused_by_name(cuda, monkeypatch):
    rows = Torch(monkeypatch).Tensor(cuda.put(np.zeros((1, 1, 4), np.float32)))
    rows.requires_grad = True
    with pytest.raises(numkv.DTypeError, match="key requires a gradient"):
        numkv.write_kv(rows, rows, cuda.allocate(1, 1, 1, 4), [0])


def test_results_export_their_memory_and_keep_it_alive(interpreted):
    result = memory.empty((2, 3), np.dtype("bfloat16"))[:, 1:]
    interface = {"version": 3, "shape": (2, 2), "strides": (6, 2), "typestr": "<V2", "stream": 1}
    assert result.__cuda_array_interface__ == {**interface, "data": (result.address, False)}
    tensor, allocation = dlpack.borrow(result), weakref.ref(result.memory.owner)
    assert tensor[1:] == (result.address, (2, 2), (6, 2), "bfloat16", True, (dlpack.CUDA, 0))
    for options in {"copy": True}, {"dl_device": (dlpack.CPU, 0)}:
        with pytest.raises(BufferError, match="copy_to_host"):
            result.__dlpack__(**options)
    del result
    assert allocation() is not None
    del tensor
    assert allocation() is None


def test_nvidias_own_consumer_reads_an_export(cuda):
    from cuda.core.utils import StridedMemoryView

    result = memory.empty((2, 3), np.dtype("bfloat16"))[:, 1:]
    view = StridedMemoryView.from_dlpack(result, stream_ptr=1)
    assert (view.ptr, view.shape, view.strides, view.dtype) == (result.address, (2, 2), (3, 1), "bfloat16")
    assert (view.device_id, view.is_device_accessible, view.readonly) == (0, True, False)


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_the_cpu_path_imports_nothing_of_cuda():
    script = """
import sys, numpy as np, numkv
class Foreign:
    def __dlpack__(self, **options): return np.ones((1, 1, 8), np.float32).__dlpack__(**options)
    def __dlpack_device__(self): return 1, 0
cache, batch = numkv.PagedCache.allocate(2, 4, 1, 8), numkv.Batch([[0]], [1], block_size=4)
numkv.write_kv(Foreign(), Foreign(), cache, batch)
numkv.copy_blocks(cache, [0], [1])
print(numkv.paged_attention(Foreign(), cache, batch, sinks=[-np.inf]).sum())
names = [getattr(module, "__name__", "") for module in sys.modules.values()]  # a key may be a module's earlier name
print(*(name for name in names if name.startswith(("numkv.cuda", "numba.cuda", "cuda.", "torch", "cupy"))))
"""
    assert run_script(script) == ["8.0"]


def test_without_cuda_a_mixed_call_is_still_a_device_error():
    script = """
import sys
sys.modules["numba_cuda"] = None
import numpy as np, numkv
class OnGpu:
    def __init__(self, address):
        self.__cuda_array_interface__ = dict(version=2, shape=(1, 1, 1, 4), typestr="<f4", data=(address, False))
host = np.zeros((1, 1, 1, 4), np.float32)
for call in (
    lambda: numkv.attention(OnGpu(256), host, host),
    lambda: numkv.attention(host, OnGpu(256), OnGpu(512)),
    lambda: numkv.attention(OnGpu(768), OnGpu(256), OnGpu(512)),
    lambda: numkv.PagedCache(OnGpu(256), OnGpu(512)),
    lambda: numkv.PagedCache.allocate(1, 1, 1, 1, device="cuda"),
):
    try:
        call()
    except numkv.NumKVError as error:
        print(type(error).__name__)
"""
    assert run_script(script) == ["DeviceError"] * 2 + ["BackendUnavailableError"] * 3


@pytest.fixture
def two_gpus():
    with cuda_backend(interpreted=True, devices=2) as backend:
        yield backend.gpu


def test_a_device_is_named_by_its_ordinal(two_gpus):
    def device_of(name):
        return numkv.PagedCache.allocate(1, 1, 1, 1, device=name).device

    assert [device_of("cuda"), device_of("cuda:1")] == ["cuda:0", "cuda:1"]
    with two_gpus.use_device(1):
        assert device_of("cuda") == "cuda:1"
    with pytest.raises(numkv.BackendUnavailableError, match="no GPU 2"):
        device_of("cuda:2")
    for name in "cuda:", "cuda:-1", "cuda:01", "cuda:x", 0:
        with pytest.raises(numkv.DeviceError):
            device_of(name)


def test_an_empty_array_without_an_address_is_on_the_calls_gpu(two_gpus):
    cache, nothing = numkv.PagedCache.allocate(1, 2, 1, 8, device="cuda:1"), memory.empty((0, 1, 8), np.float16, 1)
    out = numkv.paged_attention(InterfaceArray(nothing), cache, numkv.Batch([], [], block_size=2))
    assert (out.shape, out.device) == ((0, 1, 8), "cuda:1")


def test_work_and_results_are_on_the_inputs_gpu(two_gpus, rng):
    rows, batch = normal(rng, (1, 1, 8)), numkv.Batch([[0]], [1], block_size=2)
    for ordinal in 1, 0:
        cache = numkv.PagedCache.allocate(1, 2, 1, 8, dtype="float32", device=f"cuda:{ordinal}")
        here, there = (InterfaceArray(memory.from_host(rows, each)) for each in (ordinal, 1 - ordinal))
        numkv.write_kv(here, here, cache, batch)
        out = numkv.paged_attention(here, cache, batch, alibi_slopes=[1.0])
        assert (out.device, two_gpus.current_device()) == (cache.device, 0)
        assert_rows_close(out.copy_to_host(), rows, 2e-5)
        for wrong in {"query": there}, {"query": rows}, {"query": here, "sinks": there}, {"query": here, "out": rows}:
            with pytest.raises(numkv.DeviceError) as raised:
                numkv.paged_attention(cache=cache, batch=batch, **wrong)
            assert raised.value.arg == [*wrong][-1]


def test_indices_and_static_scales_on_the_device_are_checked_before_any_launch(interpreted):
    put = interpreted.put
    cache = interpreted.allocate(2, 2, 2, 4, dtype="int8", k_scale=put(np.float16([1, 2])), v_scale=put(np.ones(())))
    assert (cache.k_scale.tolist(), cache.v_scale.tolist()) == ([1, 2], [1, 1])
    batch = numkv.Batch(InterfaceArray(put(np.int32([[1, 0]]))), put(np.uint8([3])), put(np.int64([2])), block_size=2)
    assert batch.slot_mapping.tolist() == [3, 0]
    rows = put(np.ones((2, 2, 4), np.float32))
    with pytest.raises(numkv.BoundsError, match=r"slots\[1\] is 4"):
        numkv.write_kv(rows, rows, cache, put(np.int32([0, 4])))
    with pytest.raises(numkv.OverlapError):
        numkv.write_kv(rows, rows, cache, put(np.int32([1, 1])))
    with pytest.raises(numkv.InvalidArgumentError, match=r"k_scale\[1\] is 0"):
        interpreted.allocate(2, 2, 2, 4, dtype="int8", k_scale=put(np.float32([1, 0])))
    assert interpreted.gpu.launches == []


def test_merge_takes_stacks_whose_axes_cannot_be_joined(cuda, rng):
    outputs, lses = normal(rng, (2, 2, 3, 1, 2, 4)), normal(rng, (2, 2, 3, 1, 2))
    outputs, lses = outputs.swapaxes(1, 2), lses.swapaxes(1, 2)
    out, lse = numkv.merge_attention(InterfaceArray(cuda.put(outputs)), cuda.put(lses))
    expected_out, expected_lse = numkv.reference.merge_attention(outputs, lses)
    assert_rows_close(cuda.get(out), expected_out, 2e-5)
    np.testing.assert_allclose(cuda.get(lse), expected_lse, atol=2e-5)


def filled_cache(rng, **options):
    cache = numkv.PagedCache.allocate(3, 2, 2, 32, **options)
    key, value = normal(rng, (6, 2, 32)), normal(rng, (6, 2, cache.value_dim))
    numkv.write_kv(key, None if cache.latent else value, cache, range(6))
    return cache


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{"dtype": ("int8", "float16")}, {"dtype": "int8", "latent": True, "value_dim": 16}], ids=str
)
def test_blocks_go_to_the_device_and_back(cuda, rng, layout, options):
    first, last = filled_cache(rng, layout=layout, **options), filled_cache(rng, layout="NHD", **options)
    device, kept = cuda.allocate(4, 2, 2, 32, layout="NZ", **options), numkv.read_kv(last, [4, 5])
    numkv.copy_blocks(first, [2, 0], [1, 3], target=device)
    numkv.copy_blocks(device, [3, 1], [1, 0], target=last)
    sent = numkv.read_kv(first, [4, 5, 0, 1])
    for side in 0, 1:
        assert_same_bits(cuda.get(numkv.read_kv(device, [2, 3, 6, 7])[side]), sent[side])
        assert_same_bits(numkv.read_kv(last, range(6))[side], np.concatenate([sent[side], kept[side]]))


def test_blocks_go_between_gpus(two_gpus, rng):
    host = filled_cache(rng)
    first, second = (numkv.PagedCache.allocate(3, 2, 2, 32, device=f"cuda:{ordinal}") for ordinal in (0, 1))
    numkv.copy_blocks(host, [1], [0], target=first)
    numkv.copy_blocks(first, [0], [2], target=second)
    assert_same_bits(second.value_cache[2].copy_to_host(), host.value_cache[1])


def test_a_failed_download_leaves_the_host_cache_as_it_was(interpreted, monkeypatch, rng):
    host, device = filled_cache(rng), interpreted.allocate(3, 2, 2, 32)
    before = host.key_cache.copy()

    def fail_the_second(*args):
        if interpreted.gpu.logged("download"):
            raise MemoryError
        interpreted.gpu.download(*args)

    monkeypatch.setattr("numkv.cuda.runtime.driver.download", fail_the_second)
    with pytest.raises(MemoryError):
        numkv.copy_blocks(device, [0], [0], target=host)
    assert_same_bits(host.key_cache, before)
