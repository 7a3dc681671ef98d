"""The results of each CUDA attention kernel, through public calls."""

import numpy as np
import pytest
from support.cuda_attention import (
    ROUTES,
    all_options,
    assert_launched,
    attend,
    decode_name,
    every_decode_variant,
    every_fast_quantised_format,
    every_kernel,
    every_prefill_variant,
    launched,
    query_dtype,
    slots_of,
)
from support.guarded import Memory, on_both
from support.scenarios import (
    CacheSpec,
    build_sequences,
    check_paged_attention,
    ramp,
    random_sequences,
    random_step,
)
from support.values import ACCURACY, FLOAT8S, LAYOUTS, assert_rows_close, assert_same_bits, normal

import numkv
from numkv import reference
from numkv.core.formats import FLOAT16
from numkv.cuda import attention
from numkv.cuda.attention import decode, plan, prefill
from numkv.cuda.runtime import driver

pytestmark = pytest.mark.cuda


@pytest.fixture
def memory(cuda):
    return Memory(cuda)


@pytest.fixture(autouse=True)
def _short_splits(monkeypatch):
    """So that sequences which are quick to interpret are split too."""
    for name in "_DECODE", "_LATENT":
        monkeypatch.setattr(plan, name, getattr(plan, name)._replace(shortest=256))


@every_decode_variant
@pytest.mark.parametrize("layout", LAYOUTS)
def test_decode_on_a_ragged_batch(memory, rng, dtype, dim, layout):
    block_size, group, storage = {"NHD": (7, 8, "static"), "HND": (1, 3, "allocated"), "NZ": (24, 1, "allocated")}[
        layout
    ]
    spec = CacheSpec(dtype, block_size, head_dim=dim, layout=layout, storage=storage)
    step = random_step(memory, rng, spec, [83, 0, 1, 17, 9], [1, 1, 1, 2, 0], group=group, dtype=query_dtype(dtype))
    check_paged_attention(memory, *step)


@every_decode_variant
def test_decode_keeps_a_float32_query_with_every_option_and_a_split(cuda, rng, dtype, dim):
    memory, spec = Memory(cuda), CacheSpec(dtype, 13, 1, head_dim=dim - 16, value_dim=dim - 32)
    query, cache, batch = random_step(memory, rng, spec, [600, 40], [1, 3], group=5, view="stepped", window=530)
    options = all_options(memory, rng, query, batch)
    check_paged_attention(memory, query, cache, batch, sliding_window=530, **options)
    assert_launched(cuda, [decode_name(dtype, dim), "merge"])


@every_prefill_variant
@pytest.mark.parametrize("layout", LAYOUTS)
def test_prefill_in_a_mixed_batch(memory, rng, dtype, dim, layout):
    block_size, group = {"NHD": (7, 3), "HND": (1, 8), "NZ": (24, 1)}[layout]
    spec = CacheSpec(dtype, block_size, head_dim=dim, layout=layout)
    step = random_step(memory, rng, spec, [139, 30, 0, 5, 21], [45, 1, 20, 19, 21], group=group, dtype=dtype)
    check_paged_attention(memory, *step)


@every_prefill_variant
def test_prefill_with_every_option_and_padded_heads(cuda, rng, dtype, dim):
    memory, spec = Memory(cuda), CacheSpec(dtype, 13, 1, head_dim=dim - 24, value_dim=dim - 8)
    query, cache, batch = random_step(memory, rng, spec, [150, 20], [47, 20], group=3, dtype=dtype, window=70)
    options = all_options(memory, rng, query, batch)
    check_paged_attention(memory, query, cache, batch, sliding_window=70, **options)
    assert_launched(cuda, [f"prefill_{dtype}_{dim}"])


@every_prefill_variant
def test_few_rows_over_many_keys_are_split_in_prefill(cuda, rng, dtype, dim):
    memory, spec = Memory(cuda), CacheSpec(dtype, num_kv_heads=1, head_dim=dim, value_dim=dim - 8)
    step = random_step(memory, rng, spec, [2060], [5], group=4, dtype=dtype)
    check_paged_attention(memory, *step, sinks=memory.place(np.float32([5, 6, 7, 8])))
    assert_launched(cuda, [f"prefill_{dtype}_{dim}", "merge"])


@every_fast_quantised_format
@pytest.mark.parametrize(
    ("dim", "layout", "storage", "block_size", "query"),
    [
        (64, "NZ", "allocated", 24, "bfloat16"),
        (128, "HND", "allocated", 1, "float32"),
        (256, "NHD", "static", 7, "float16"),
    ],
)
def test_quantised_prefill_in_a_mixed_batch(cuda, rng, dtype, dim, layout, storage, block_size, query):
    memory, spec = Memory(cuda), CacheSpec(dtype, block_size, head_dim=dim, layout=layout, storage=storage)
    step = random_step(memory, rng, spec, [139, 30, 0, 5, 21], [45, 1, 20, 19, 21], group=3, dtype=query)
    check_paged_attention(memory, *step)
    assert_launched(cuda, [f"prefill_quantised_{dim}", decode_name(dtype, dim)])


@pytest.mark.parametrize(
    ("spec", "dim"),
    [
        (CacheSpec("int4", 13, 1, head_dim=35, value_dim=9), 64),
        (CacheSpec("int4", 13, 1, head_dim=70, value_dim=41, latent=True), 128),
        (CacheSpec("int4", 13, 1, head_dim=100, value_dim=33, latent=True, storage="static"), 128),
        (CacheSpec(("int8", "int4"), 13, 1, head_dim=144, value_dim=201), 256),
    ],
)
def test_int4_with_every_option_and_padded_groups(cuda, rng, spec, dim):
    memory = Memory(cuda)
    query, cache, batch = random_step(memory, rng, spec, [150, 99], [47, 2], group=3, view="stepped", window=70)
    out = memory.place(np.full((49, 3, spec.value_dim), np.nan, np.float32), "unaligned")
    check_paged_attention(memory, query, cache, batch, out, sliding_window=70, **all_options(memory, rng, query, batch))
    assert_launched(cuda, [f"prefill_quantised_{dim}", decode_name(spec.dtype, dim)])


@pytest.mark.parametrize(
    ("spec", "query", "kernel"),
    [
        (CacheSpec("bfloat16", 16, 1, 576, 512, "HND", latent=True), "bfloat16", "prefill_bfloat16_576"),
        (CacheSpec("float16", 7, 2, 320, 296, "NHD", latent=True), "float16", "prefill_float16_576"),
        (CacheSpec("float16", 7, 1, 288, 240, "NZ", latent=True), "float16", "prefill_float16_576"),
        (CacheSpec("bfloat16", 16, 1, 576, 512, "HND", latent=True), "float32", "decode_bfloat16_576"),
        (CacheSpec("float16", 5, 1, 512, 512), "float16", "decode_float16_576"),
        (
            CacheSpec("float8_e4m3fn", 7, 1, 576, 512, latent=True, storage="static"),
            "bfloat16",
            "decode_float8_e4m3fn_576",
        ),
        (CacheSpec("int4", 7, 1, 570, 500, latent=True), "float16", "decode_int4_576"),
    ],
)
def test_wide_heads_take_tensor_cores_with_every_option_and_a_split(cuda, rng, spec, query, kernel):
    memory, group = Memory(cuda), 35 if "prefill" in kernel else 5
    query, cache, batch = random_step(memory, rng, spec, [540, 9], [1, 2], group=group, dtype=query, window=530)
    out = memory.place(np.full((*query.host.shape[:2], spec.value_dim), np.nan, query.host.dtype), "unaligned")
    check_paged_attention(
        memory, query, cache, batch, out, sliding_window=530, **all_options(memory, rng, query, batch)
    )
    assert_launched(cuda, [kernel, "merge"])


@pytest.mark.parametrize(
    "spec",
    [
        CacheSpec("int4", 7, 1, head_dim=570, value_dim=530, latent=True),
        CacheSpec("int4", 7, 1, head_dim=592, layout="NZ", storage="static"),
        CacheSpec(("int4", "float16"), head_dim=45),
        CacheSpec(("float8_e4m3fn", "int4"), head_dim=45),
        CacheSpec("float8_e5m2", head_dim=45),
    ],
)
def test_the_general_kernel_loses_nothing_of_a_quantised_cache(cuda, rng, spec):
    query, cache, batch = random_step(Memory(cuda), rng, spec, [520, 9], [1, 9])
    result, expected = on_both("paged_attention", query, cache, batch)
    assert_rows_close(cuda.get(result), expected, ACCURACY["float32"])
    assert_launched(cuda, ["general", "merge"])


@pytest.mark.parametrize("dtype", ["float16", "int4"])
@pytest.mark.parametrize(
    "options",
    [{"sliding_window": 150}, {"causal": False}, {"causal": False, "sliding_window": 3}, {"scale": -0.1}, {"scale": 0}],
    ids=str,
)
def test_prefill_tells_interior_tiles_from_edges(memory, rng, dtype, options):
    spec, window = CacheSpec(dtype, num_kv_heads=1, head_dim=128), options.get("sliding_window")
    step = random_step(memory, rng, spec, [333, 64], [150, 64], group=1, dtype="float16", window=window)
    check_paged_attention(memory, *step, **options)


@pytest.mark.parametrize("view", ["unaligned", "odd strides", "padded", "reversed", "flipped"])
def test_prefill_takes_any_view_of_the_query_and_the_result(memory, rng, view):
    spec = CacheSpec("bfloat16", head_dim=64)
    step = random_step(memory, rng, spec, [30], [19], dtype="bfloat16", view=view)
    out = memory.place(np.full((19, 4, 64), np.nan, "bfloat16"), "contiguous" if view == "flipped" else view)
    check_paged_attention(memory, *step, out)


@pytest.mark.parametrize("count", [1, 20])
def test_contiguous_caches_take_the_fast_kernels(cuda, rng, count):
    memory = Memory(cuda)
    key, value = normal(rng, (2, 3, 2, 70, 64), "float16")
    key[1, :, 33:] = value[1, :, 33:] = np.nan
    arrays = map(memory.place, (normal(rng, (3, 4, count, 64), "float16"), key, value))
    result, expected = on_both("attention", *arrays, [70, 33, 70], mask=memory.place(rng.random((3, 1, 1, 70)) < 0.8))
    assert_rows_close(cuda.get(result), expected, ACCURACY["float16"])
    assert_launched(cuda, ["decode_float16_64" if count == 1 else "prefill_float16_64"])


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        ("bool", "contiguous"),
        ("bfloat16", "fortran"),
        ("float32", "flipped"),
        ("float64", "padded"),
        ("float16", "unaligned"),
    ],
)
def test_every_kind_of_mask(memory, rng, route, dtype, view):
    spec, count = ROUTES[route]
    query, cache, batch = random_step(memory, rng, spec, [40], [count], dtype="float16")
    check_paged_attention(memory, query, cache, batch, **all_options(memory, rng, query, batch, dtype, view))


@every_kernel
def test_masks_of_the_lowest_float_do_not_overflow(memory, rng, route):
    spec, count = ROUTES[route]
    cache, batch = build_sequences(memory, rng, spec, [ramp(101, spec)], [count])
    mask = np.full((2, 101), np.finfo(np.float32).min)
    mask[0, 70] = 0
    query = memory.place(np.zeros((count, 2, spec.head_dim), np.float16))
    result, _ = attend(memory, query, cache, batch, mask=memory.place(mask))
    _, value = reference.read_kv(cache.host, slots_of(batch))
    expected = [70, 50] if spec.dtype == "float16" else [value[70, 0, 0], value[:, 1, 0].mean()]
    np.testing.assert_allclose(result[-1, :, 0], expected, rtol=ACCURACY["float16"])


@every_kernel
@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_climb_or_fall_along_the_keys(memory, rng, route, direction):
    spec, count = ROUTES[route]
    key, value = spec.random_rows(rng, 300)
    key[:, :, 0] = direction * np.arange(300)[:, None] / 4
    query = normal(rng, (count, 2, spec.head_dim), "float16")
    query[:, :, 0] = 4
    check_paged_attention(memory, memory.place(query), *build_sequences(memory, rng, spec, [(key, value)], [count]))


@every_kernel
def test_small_weights_do_not_vanish_in_float16(memory, rng, route):
    spec, count = ROUTES[route]
    key, value = spec.random_rows(rng, 200)
    value[0], value[1:] = 0, value[1:] * 1000
    cache, batch = build_sequences(memory, rng, spec, [(key, value)], [count])
    query, mask = normal(rng, (count, 2, spec.head_dim), "float16"), np.float32([0] + [-13] * 199)
    check_paged_attention(memory, memory.place(query), cache, batch, scale=0.01, mask=memory.place(mask))


@pytest.mark.parametrize("count", [1, 19])
def test_small_int4_groups_keep_their_bits_beside_a_huge_one(memory, rng, count):
    spec = CacheSpec("int4", num_kv_heads=1, head_dim=64)
    (key, value), query = spec.random_rows(rng, 40), normal(rng, (count, 2, 64))
    key[..., 0], query[..., :32] = 30000, 0
    check_paged_attention(memory, memory.place(query), *build_sequences(memory, rng, spec, [(key, value)], [count]))


def test_values_that_start_like_narrower_keys_are_not_latent(memory, rng):
    rows, query = memory.place(normal(rng, (1, 1, 20, 512), "float16")), normal(rng, (1, 2, 1, 64), "float16")
    result, expected = on_both("attention", memory.place(query), rows[..., :64], rows)
    assert_rows_close(memory.backend.get(result), expected, ACCURACY["float16"])


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_queries_beyond_the_range_of_float16(memory, rng, size):
    _, cache, batch = random_step(memory, rng, CacheSpec("float16", head_dim=64), [50], [1])
    check_paged_attention(memory, memory.place(normal(rng, (1, 4, 64)) * size), cache, batch, scale=0.125 / size)


@every_fast_quantised_format
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_queries_and_scales_beyond_the_range_of_float16(memory, rng, dtype, size):
    spec = CacheSpec(dtype, head_dim=64)
    key, value = spec.random_rows(rng, 50)
    cache, batch = build_sequences(memory, rng, spec, [(key / size, value * size)] * 2, [1, 19])
    check_paged_attention(memory, memory.place(normal(rng, (20, 4, 64)) * size), cache, batch)


@every_fast_quantised_format
@pytest.mark.parametrize("direction", [1, -1])
def test_a_large_value_does_not_drown_rows_that_weigh_only_small_ones(memory, rng, dtype, direction):
    spec = CacheSpec(dtype, num_kv_heads=1, head_dim=64)
    key, value = spec.random_rows(rng, 150)
    sizes = np.geomspace(1e-20, 1e20, 150, dtype=np.float32)[::direction]
    cache, batch = build_sequences(memory, rng, spec, [(key, value * sizes[:, None, None])] * 2, [4, 40])
    mask = memory.place(sizes <= rng.choice(sizes, (44, 2, 1)))
    check_paged_attention(memory, memory.place(normal(rng, (44, 2, 64))), cache, batch, mask=mask, causal=False)


@pytest.mark.parametrize("dtype", FLOAT8S)
@pytest.mark.parametrize(("count", "view"), [(1, "contiguous"), (17, "contiguous"), (1, "odd strides")])
def test_every_float8_byte_decodes_exactly(memory, dtype, count, view):
    """Each sequence has one key. Its value is the result, and under a query of ones its sum is the lse."""
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    finite = np.isfinite(codes)
    rows = np.zeros((4 + np.count_nonzero(~finite), 1, 1, 64), dtype)
    rows[:4].flat, rows[4:, 0, 0, 5] = np.where(finite, codes, codes[0]), codes[~finite]
    stored, zeros = memory.place(rows, view).device, memory.place(np.zeros_like(rows), view).device
    query, exact = memory.place(np.ones((len(rows), count, 1, 64), np.float32)).device, rows.astype(np.float32)
    result = memory.backend.get(numkv.attention(query, zeros, stored))
    np.testing.assert_allclose(result, np.broadcast_to(exact, result.shape), rtol=1e-6)
    lse = memory.backend.get(numkv.attention(query, stored, zeros, scale=1, return_lse=True)[1])[:, 0, 0]
    np.testing.assert_allclose(lse[:4], exact[:4].sum(axis=(1, 2, 3)), rtol=1e-6)
    assert not np.isfinite(lse[4:]).any()


@every_kernel
def test_same_bits_beside_other_sequences_and_in_several_waves(interpreted, rng, route, monkeypatch):
    memory, (spec, count) = Memory(interpreted), ROUTES[route]
    length = 2100 if "prefill" in route else 530
    sequences, query = (
        random_sequences(rng, spec, [length, 9, length], None),
        normal(rng, (2 * count + 1, 2, spec.head_dim), "float16"),
    )
    alone = attend(memory, memory.place(query[-count:]), *build_sequences(memory, rng, spec, sequences[2:], [count]))
    assert launched(interpreted) == [route, "merge"]

    monkeypatch.setattr(plan, "_MOST_PARTIAL_BYTES", 1024)
    step = memory.place(query), *build_sequences(memory, rng, spec, sequences, [count, 1, count])
    interpreted.gpu.clear_log()
    batched = attend(memory, *step)
    assert launched(interpreted).count("merge") == 2
    for part, whole in zip(alone, batched, strict=True):
        assert_same_bits(part, whole[-count:])


@pytest.mark.parametrize(
    ("spec", "dtype", "kernel"),
    [
        (CacheSpec("float16", head_dim=64), "bfloat16", "decode_float16_64"),
        (CacheSpec("bfloat16", head_dim=80), "float64", "decode_bfloat16_128"),
        (CacheSpec("float32", head_dim=96), "float32", "decode_float32_128"),
        (CacheSpec("int8", head_dim=48), "float64", "prefill_quantised_64"),
        (CacheSpec(("int4", "float8_e5m2"), head_dim=80), "float32", "prefill_quantised_128"),
        (CacheSpec("float16", head_dim=96, value_dim=64, latent=True), "float16", "prefill_float16_128"),
        (CacheSpec("float16", head_dim=64, storage="unaligned"), "float16", "general"),
        (CacheSpec(("int8", "float16"), head_dim=64), "float16", "general"),
        (CacheSpec("float16", head_dim=40, value_dim=600), "float32", "general"),
    ],
)
def test_which_kernel_a_prompt_takes(interpreted, rng, spec, dtype, kernel):
    memory = Memory(interpreted)
    check_paged_attention(memory, *random_step(memory, rng, spec, [70], [19], dtype=dtype))
    assert launched(interpreted) == [kernel]


def test_prefill_gives_way_where_shared_memory_is_short(interpreted, rng, monkeypatch):
    monkeypatch.setattr(driver, "max_shared_bytes", lambda: 99 * 1024)
    memory = Memory(interpreted)
    check_paged_attention(
        memory, *random_step(memory, rng, CacheSpec("float16", head_dim=256), [19], [19], dtype="float16")
    )
    assert launched(interpreted) == ["decode_float16_256"]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("int8", {}), ("int4", {"sliding_window": 70}), ("float8_e4m3fn", {"causal": False})],
    ids=str,
)
def test_mass_over_several_tiles_and_splits(memory, rng, dtype, options):
    spec, window = CacheSpec(dtype, 7, head_dim=40), options.get("sliding_window")
    query, cache, batch = random_step(memory, rng, spec, [530, 140], [1, 90], group=1, window=window)
    mass, expected = on_both("attention_mass", query, cache, batch, **options, **all_options(memory, rng, query, batch))
    assert_rows_close(memory.backend.get(mass), expected, 10 * ACCURACY["float32"])


@every_kernel
def test_blocks_beyond_32_bit_offsets(cuda, rng, route):
    memory, (spec, count) = Memory(cuda), ROUTES[route]
    key, value = (memory.place(rows).device for rows in spec.random_rows(rng, 32))
    query, results = memory.place(normal(rng, (count, 2, spec.head_dim), "float16")), []
    key_bytes = {"float16": 2, "int8": 1, "int4": 0.5}[spec.dtypes[0]]
    for blocks in 2, 2**32 // int(16 * 2 * spec.head_dim * key_bytes) + 2:
        cache = cuda.allocate(blocks, 16, 2, spec.head_dim, dtype=spec.dtype)
        numkv.write_kv(key, value, cache, np.arange(32) + (blocks - 2) * 16)
        results.append(
            attend(memory, query, cache, numkv.Batch([[blocks - 2, blocks - 1]], [32], [count], block_size=16))
        )
    assert_launched(cuda, [route, route])
    assert_same_bits(results[1][0], results[0][0])


def test_a_sequence_too_long_for_32_bit_positions_is_refused(memory):
    row = memory.backend.put(np.broadcast_to(np.zeros(64, np.float16), (1, 1, 2**31, 64)))
    with pytest.raises(numkv.BoundsError, match="2147483648 keys"):
        numkv.attention(row[:, :, :1], row, row)


@pytest.mark.parametrize(("sequences", "queries", "keys"), [(4096, 1, 8192), (64, 256, 4096), (1, 16, 2**20)])
def test_partial_results_stay_small_whatever_the_batch(sequences, queries, keys):
    batch = numkv.Batch([[0]] * sequences, [keys] * sequences, [queries] * sequences, block_size=keys)
    kernels = plan.Kernels(decode.decode(FLOAT16, FLOAT16, 128, 128), prefill.prefill(FLOAT16, 128))
    made = plan.plan_attention(batch._sequences, plan.Problem(4, 8, 128, 2**30, 0, kernels))
    assert 0 < made.partial_bytes <= 32 * 2**20


def test_the_variants_are_few_and_fit_an_a100():
    kernels = list(attention.variants((8, 0)))
    assert len({kernel.name for kernel in kernels}) == len(kernels) == 54
    assert max(kernel.shared_bytes for kernel in kernels) <= 163 * 1024
