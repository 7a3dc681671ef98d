import copy
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.guarded import on_device
from support.values import (
    BFLOAT16,
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    normal,
    storage_shape,
)

import numkv


def sizes(cache):
    return cache.num_blocks, cache.block_size, cache.num_kv_heads, cache.head_dim, cache.value_dim


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_allocate_gives_zeros_in_the_layout_asked_for(backend, layout, dtype):
    cache = backend.allocate(5, 3, 2, 32, dtype=dtype, layout=layout, value_dim=48)
    assert sizes(cache) == (5, 3, 2, 32, 48)
    assert (cache.layout, cache.dtype, cache.latent, cache.device) == (layout, dtype, False, backend.device)
    assert cache.nbytes == 5 * 3 * 2 * (32 + 48) * np.dtype(dtype).itemsize
    for array, dim in [(cache.key_cache, 32), (cache.value_cache, 48)]:
        assert_same_bits(backend.get(array), np.zeros(storage_shape(layout, 5, 3, 2, dim), dtype))


def test_allocate_defaults():
    cache = numkv.PagedCache.allocate(5, 3, 2, 7)
    assert sizes(cache) == (5, 3, 2, 7, 7)
    assert (cache.dtype, cache.device, cache.k_scale, cache.v_scale) == ("float16", "cpu", None, None)
    assert cache.layout in LAYOUTS


@pytest.mark.parametrize("num_blocks", [1, 3, 1000])
def test_allocated_arrays_start_on_a_cache_line(num_blocks):
    cache = numkv.PagedCache.allocate(num_blocks, 3, 1, 7)
    assert (cache.key_cache.ctypes.data % 64, cache.value_cache.ctypes.data % 64) == (0, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", BFLOAT16, BFLOAT16.type, np.float32, np.dtype("int8")], ids=repr)
def test_dtype_is_a_name_or_a_numpy_dtype(backend, dtype):
    cache = backend.allocate(1, 1, 1, 1, dtype=dtype)
    assert cache.dtype == np.dtype(dtype).name
    assert cache.dtype == np.dtype(dtype)
    assert cache.dtype != "float16"
    assert cache.dtype != np.dtype("float16")


def test_keys_and_values_may_differ_in_format(backend):
    cache = backend.allocate(2, 4, 1, 8, dtype=("float16", "int8"))
    assert cache.dtype == ("float16", "int8")
    assert [backend.get(rows).dtype for rows in numkv.read_kv(cache, [0])] == [np.float16, np.float32]


def test_nbytes_includes_the_scales(backend):
    rows = 5 * 3 * 2
    assert backend.allocate(5, 3, 2, 32, dtype="int8").nbytes == 2 * rows * (32 + 4)
    assert backend.allocate(5, 3, 2, 32, dtype=("float16", "int8")).nbytes == rows * (2 * 32 + 32 + 4)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
def test_a_new_cache_reads_as_zeros(backend, dtype):
    for rows in numkv.read_kv(backend.allocate(2, 3, 2, 5, dtype=dtype), np.arange(6)):
        assert_array_equal(backend.get(rows).astype(np.float32), np.zeros((6, 2, 5)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wrapping_reads_the_sizes_and_copies_nothing(backend, memory, layout):
    arrays = [memory.place(np.zeros(storage_shape(layout, 5, 3, 2, dim), np.float16)) for dim in (32, 48)]
    cache = on_device("PagedCache", *arrays, layout=layout, num_kv_heads=2 if layout == "NZ" else None)
    assert sizes(cache) == (5, 3, 2, 32, 48)
    assert (cache.layout, cache.dtype, cache.latent, cache.device) == (layout, "float16", False, backend.device)
    assert cache.nbytes == sum(array.host.nbytes for array in arrays)
    on_device("write_kv", *(memory.place(np.ones((1, 2, dim), np.float16)) for dim in (32, 48)), cache, [4])
    assert [array.get().sum() for array in arrays] == [2 * 32, 2 * 48]


def test_a_latent_cache_stores_each_row_once(backend, rng):
    cache = backend.allocate(2, 4, 1, 24, dtype="float32", value_dim=16, latent=True)
    assert (cache.latent, cache.value_dim, cache.nbytes) == (True, 16, 2 * 4 * 24 * 4)
    rows = normal(rng, (3, 1, 24))
    numkv.write_kv(backend.put(rows), None, cache, [6, 1, 3])
    key, value = map(backend.get, numkv.read_kv(cache, [6, 1, 3]))
    assert_same_bits(key, rows)
    assert_same_bits(value, rows[..., :16])


@pytest.mark.parametrize("value_dim", [16, 24])
def test_values_that_are_the_leading_channels_of_the_keys_make_a_latent_cache(memory, value_dim):
    keys = memory.place(np.zeros((2, 4, 1, 24), np.float32))
    cache = on_device("PagedCache", keys, keys[..., :value_dim])
    assert (cache.latent, cache.value_dim, cache.nbytes) == (True, value_dim, keys.host.nbytes)


def test_static_scales_are_private_copies_for_each_head(backend):
    scales = np.float32([0.5, 0.25])
    cache = backend.allocate(1, 1, 2, 1, dtype="int8", k_scale=scales, v_scale=2)
    scales[:] = np.nan
    assert_same_bits(cache.k_scale, np.float32([0.5, 0.25]))
    assert_same_bits(cache.v_scale, np.float32([2, 2]))
    rows = backend.put(np.full((1, 2, 1), 1000, np.float32))
    numkv.write_kv(rows, rows, cache, [0])
    assert [backend.get(half).ravel().tolist() for half in numkv.read_kv(cache, [0])] == [[63.5, 31.75], [254, 254]]


def test_a_cache_keeps_its_own_shapes_and_strides(rng):
    keys, values = normal(rng, (2, 4, 2, 8)), normal(rng, (2, 4, 2, 8))
    expected = keys[1, 3].copy()
    cache = numkv.PagedCache(keys, values)
    keys.shape = (1, 1, 1, -1)
    assert_same_bits(numkv.read_kv(cache, [7])[0][0], expected)


def test_a_cache_keeps_its_storage_alive():
    shape = (64, 16, 8, 128)  # Large enough to be unmapped when it is freed.
    cache = numkv.PagedCache(np.full(shape, 1, np.float32)[::-1], np.full(shape, 2, np.float32)[::-1])
    gc.collect()
    key, value = numkv.read_kv(cache, [0, 1023])
    assert (key == 1).all()
    assert (value == 2).all()


def test_a_copy_keeps_the_shape_that_was_checked():
    storage = np.zeros((3, 4, 4, 1, 16), np.float32)
    keys = storage[0]
    cache = numkv.PagedCache(keys, storage[2])
    keys.shape = (2, 4, 1, 32)
    row = np.ones((1, 1, 16), np.float16)
    numkv.write_kv(row, row, copy.copy(cache), [15])
    assert storage.sum(axis=(1, 2, 3, 4)).tolist() == [16, 0, 16]
