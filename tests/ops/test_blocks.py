import dataclasses

import numpy as np
import pytest
from hypothesis import strategies as st
from support.guarded import DESTINATION_VIEWS, Memory, on_both, on_device
from support.scenarios import (
    FORMATS,
    CacheSpec,
    assert_cache_equals_twin,
    cache_specs,
    filled_cache,
    format_id,
)
from support.values import (
    FLOATS,
    LAYOUTS,
    draw_indices,
    normal,
    property_test,
    random_bits,
    rngs,
)

import numkv
from numkv import reference

every_format = pytest.mark.parametrize("dtype", FORMATS, ids=format_id)


@every_format
@property_test
def test_copy_within_a_cache_matches_the_reference(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    num_blocks = draw(st.integers(2, backend.size(8, 3)))
    cache = filled_cache(memory, rng, draw(cache_specs(backend, dtype)), num_blocks)
    dst, others = np.split(rng.permutation(num_blocks), [draw(st.integers(0, num_blocks - 1))])
    src = rng.choice(others, len(dst))
    assert on_both("copy_blocks", cache, draw_indices(draw, memory, src), draw_indices(draw, memory, dst))[0] is None
    assert_cache_equals_twin(memory, cache)


@every_format
@property_test
def test_copy_into_another_cache_matches_the_reference(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    spec = target_spec = draw(cache_specs(backend, dtype))
    if spec.storage in DESTINATION_VIEWS:
        target_spec = dataclasses.replace(spec, storage=draw(st.sampled_from(DESTINATION_VIEWS)))
    sizes = [draw(st.integers(1, backend.size(6, 2))) for _ in range(2)]
    cache, target = filled_cache(memory, rng, spec, sizes[0]), filled_cache(memory, rng, target_spec, sizes[1])
    dst = rng.permutation(sizes[1])[: draw(st.integers(0, sizes[1]))]
    on_both("copy_blocks", cache, rng.integers(0, sizes[0], len(dst)), dst, target=target)
    assert_cache_equals_twin(memory, cache)
    assert_cache_equals_twin(memory, target)


@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize("target_layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "int8", ("float8_e4m3fn", "int4")], ids=format_id)
def test_the_target_may_have_another_layout(memory, rng, source_layout, target_layout, dtype):
    cache, target = (
        filled_cache(memory, rng, CacheSpec(dtype, 3, layout=layout), 2) for layout in (source_layout, target_layout)
    )
    on_both("copy_blocks", cache, [1], [0], target=target)
    assert_cache_equals_twin(memory, target)


@every_format
def test_blocks_swap_out_to_the_host_and_back(backend, memory, rng, dtype):
    spec = CacheSpec(dtype, block_size=4, layout=None)
    cache, swap = filled_cache(memory, rng, spec, 4), spec.build(memory, 2).host
    on_device("copy_blocks", cache, [3, 0], [0, 1], target=swap)
    on_device("copy_blocks", swap, [0, 1], [1, 2], target=cache)
    reference.copy_blocks(cache.host, [3, 0], [1, 2])
    assert_cache_equals_twin(memory, cache)


def test_a_large_copy(backend, memory, rng):
    num_blocks = backend.size(300, 4)
    cache = filled_cache(memory, rng, CacheSpec("int8", num_kv_heads=4, head_dim=64, layout=None), num_blocks)
    on_both("copy_blocks", cache, *rng.permutation(num_blocks).reshape(2, -1))
    assert_cache_equals_twin(memory, cache)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_copy_keeps_every_bit(memory, rng, dtype):
    arrays = [memory.place(random_bits(rng, (2, 16, 2, 33), dtype)) for _ in "kv"]
    on_device("copy_blocks", on_device("PagedCache", *arrays), [1], [0])
    for array in arrays:
        array.host[0] = array.host[1]
    memory.assert_equals_twins()


@pytest.mark.parametrize(("src", "dst"), [([0, 1], [1, 2]), ([0, 1], [2, 2]), ([1], [1]), ([0, 1], [1, 0])], ids=str)
@pytest.mark.parametrize("target", ["none", "itself", "second wrapper"])
def test_a_copy_never_reads_or_overwrites_its_own_write(memory, rng, src, dst, target):
    arrays = [memory.place(normal(rng, (3, 4, 1, 8))) for _ in "kv"]
    cache = on_device("PagedCache", *arrays)
    targets = {"none": None, "itself": cache, "second wrapper": on_device("PagedCache", *arrays)}
    with pytest.raises(numkv.OverlapError):
        numkv.copy_blocks(cache, src, dst, target=targets[target])
    memory.assert_equals_twins()


def test_a_cache_may_be_its_own_target(memory, rng):
    cache = filled_cache(memory, rng, CacheSpec(), 3)
    on_both("copy_blocks", cache, [0, 0], [1, 2], target=cache)
    assert_cache_equals_twin(memory, cache)
