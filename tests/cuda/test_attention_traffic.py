"""What the interpreter sees the CUDA attention kernels read and execute."""

import numpy as np
import pytest
from support.cuda_attention import (
    DIMS,
    decode_name,
    every_decode_variant,
    every_fast_quantised_format,
    every_prefill_variant,
    launched,
    profile,
    query_dtype,
    slots_of,
)
from support.guarded import Memory, on_device
from support.scenarios import (
    CacheSpec,
    both,
    random_step,
)
from support.values import LAYOUTS

from numkv.cuda.attention import plan
from numkv.cuda.attention.job import Piece

pytestmark = pytest.mark.cuda


def assert_read_once_in_whole_sectors(launch, cache, batch, first_key=0, with_groups=True):
    """The cache is one sequence's, with as many values as keys."""
    blocks, offsets = np.divmod(slots_of(batch, first_key), cache.block_size)
    arrays = [(side.array, cache.layout) for side in cache._storage]
    arrays += [(side.dynamic, "HND") for side in cache._storage if with_groups and side.format.name == "int4"]
    for storage, layout in arrays:
        wanted = np.zeros((*storage.shape, storage.itemsize), int)
        by_slot = wanted if layout == "NHD" else wanted.swapaxes(1, 2)
        by_slot[blocks, offsets] = 1
        np.testing.assert_array_equal(launch.accesses_per_byte(storage.address, storage.nbytes), wanted.ravel())
        assert launch.sector_use(storage.address, storage.nbytes) >= 0.9


@every_decode_variant
@pytest.mark.parametrize("layout", LAYOUTS)
def test_decode_reads_each_byte_once_for_its_whole_group(interpreted, rng, dtype, dim, layout):
    spec = CacheSpec(dtype, head_dim=dim, layout=layout)
    query, cache, batch = random_step(Memory(interpreted), rng, spec, [77], [1], group=8, dtype=query_dtype(dtype))
    launch = profile(interpreted, query, cache, batch, sliding_window=61)
    assert launched(interpreted) == [decode_name(dtype, dim)]
    assert_read_once_in_whole_sectors(launch, cache.device, batch, first_key=16)
    # Four lanes share a key and eight a value. A lane takes no more than a chunk of int4 at once.
    row_bytes = [0 if name == "int4" else dim * np.dtype(name).itemsize for name in both(dtype)]
    in_vectors = sum(size for size, lanes in zip(row_bytes, (4, 8), strict=True) if size >= 16 * lanes)
    assert 16 * launch.count("ld", "global", "v4") >= 61 * 2 * in_vectors
    assert launch.count("shfl") > 0
    assert launch.count("mma") > 0


def test_a_long_sequence_is_split_across_thread_blocks(interpreted, rng):
    spec = CacheSpec("float16", head_dim=64)
    query, cache, batch = random_step(Memory(interpreted), rng, spec, [2048], [1], group=4, dtype="float16")
    launch = profile(interpreted, query, cache, batch)
    assert launch.grid[0] == 4 * spec.num_kv_heads
    assert_read_once_in_whole_sectors(launch, cache.device, batch)


@every_prefill_variant
def test_prefill_feeds_tensor_cores_without_bank_conflicts(interpreted, rng, dtype, dim):
    spec = CacheSpec(dtype, num_kv_heads=1, head_dim=dim)
    query, cache, batch = random_step(Memory(interpreted), rng, spec, [128], [32], group=4, dtype=dtype)
    launch = profile(interpreted, query, cache, batch, causal=False)
    assert launch.count("mma") == 32 * 2 * (128 * 128 * dim) // (16 * 8 * 16)
    assert 16 * launch.count("cp", "async", "cg") == 3 * 128 * dim * 2
    assert launch.count("ldmatrix") > 0
    assert launch.worst_bank_conflict() == 1
    assert_read_once_in_whole_sectors(launch, cache.device, batch)


@every_fast_quantised_format
@pytest.mark.parametrize("dim", DIMS)
def test_quantised_prefill_reads_the_cache_once_for_128_rows(interpreted, rng, dtype, dim):
    spec = CacheSpec(dtype, num_kv_heads=1, head_dim=dim)
    query, cache, batch = random_step(Memory(interpreted), rng, spec, [64], [32], group=4)
    launch = profile(interpreted, query, cache, batch, causal=False)
    assert launch.count("mma") == 32 * 2 * (128 * 64 * dim) // (16 * 8 * 16)
    assert_read_once_in_whole_sectors(launch, cache.device, batch, with_groups=False)


def test_a_latent_cache_is_read_once_for_its_keys_its_values_and_64_heads(interpreted, rng):
    spec = CacheSpec("bfloat16", 16, 1, 576, 512, latent=True)
    query, cache, batch = random_step(Memory(interpreted), rng, spec, [64], [1], group=64, dtype="bfloat16")
    launch, stored = profile(interpreted, query, cache, batch), cache.device.key_cache
    assert launch.count("mma") == 32 * (64 * 64 * (2 * 576 + 512)) // (16 * 8 * 16)
    assert np.bincount(launch.accesses_per_byte(stored.address, stored.nbytes))[1:].tolist() == [64 * 576 * 2]
    assert launch.worst_bank_conflict() == 1


def test_prefill_skips_hidden_tiles(interpreted, rng):
    spec = CacheSpec("float16", num_kv_heads=1, head_dim=128)
    step = random_step(Memory(interpreted), rng, spec, [256], [256], group=1, dtype="float16")
    everything, causal, window = (
        profile(interpreted, *step, **options).count("mma")
        for options in ({"causal": False}, {}, {"sliding_window": 32})
    )
    assert (64 * causal, 64 * window) == (36 * everything, 15 * everything)  # Of 8 x 8 tiles.


def test_prefill_starts_with_the_heaviest_tiles(interpreted, rng, monkeypatch):
    tables, build = [], plan.Plan.table
    monkeypatch.setattr(plan.Plan, "table", lambda self: tables.append(build(self)) or tables[-1])
    spec = CacheSpec("float16", num_kv_heads=1, head_dim=64)
    on_device(
        "paged_attention",
        *random_step(Memory(interpreted), rng, spec, [100, 300], [100, 300], group=1, dtype="float16"),
    )
    assert tables[0][1:, Piece._fields.index("stop")].tolist() == [300, 256, 128, 100]


@pytest.mark.parametrize("operation", ["paged_attention", "attention_mass"])
@pytest.mark.parametrize("dtype", ["float16", "int4"])
def test_a_later_layer_neither_copies_nor_waits(interpreted, rng, operation, dtype):
    memory, spec = Memory(interpreted), CacheSpec(dtype, head_dim=64)
    query, cache, batch = random_step(memory, rng, spec, [520, 20], [1, 20], dtype="float16")
    later = spec.build(memory, cache.host.num_blocks)
    on_device(operation, query, cache, batch)
    interpreted.gpu.clear_log()
    on_device(operation, query, later, batch)
    assert interpreted.gpu.launches
    assert not interpreted.gpu.logged("upload", "download", "synchronize")
