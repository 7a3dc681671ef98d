import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory, Twin, on_both, on_device
from support.scenarios import (
    FORMATS,
    CacheSpec,
    accuracy,
    build_sequences,
    check_paged_attention,
    draw_options,
    draw_step,
    format_id,
    head_dims,
    largest_visible_norms,
    ramp,
    random_sequences,
    random_step,
)
from support.values import (
    ACCURACY,
    FLOAT8S,
    FLOATS,
    INPUT_FLOATS,
    LAYOUTS,
    QUANTISED_ACCURACY,
    assert_lse_close,
    assert_rows_close,
    assert_same_bits,
    draw_indices,
    normal,
    one_of,
    property_test,
    result_dtype,
    rngs,
)

import numkv

every_format = pytest.mark.parametrize("dtype", FORMATS, ids=format_id)
single_formats = pytest.mark.parametrize("dtype", [*FLOATS, "int8", "float8_e4m3fn", "int4"])


def query_dtype(dtype):
    return dtype if dtype in FLOATS else "float32"


def wrapped_if_possible(dtype, view):
    return "static" if dtype == "int4" else view


def attend(memory, *args, **options):
    return [memory.backend.get(array) for array in on_device("paged_attention", *args, return_lse=True, **options)]


def attend_ramp(memory, rng, seq_lens, query_lens, **options):
    """Return each token's mean visible position, and its lse."""
    spec = CacheSpec(block_size=4, num_kv_heads=1)
    cache, batch = build_sequences(memory, rng, spec, [ramp(length, spec) for length in seq_lens], query_lens)
    shape = (sum(query_lens), 1, spec.head_dim)
    query, out = (memory.place(np.full(shape, fill, np.float32)) for fill in (0, np.nan))
    result, lse = attend(memory, query, cache, batch, out=out, **options)
    assert_array_equal(result, np.broadcast_to(result[..., :1], shape))
    return result[:, 0, 0], lse[:, 0]


@every_format
@property_test
def test_paged_attention_matches_the_reference(backend, draw, dtype):
    memory = Memory(backend)
    query, cache, batch, options = draw_step(draw, memory, draw(rngs), dtype)
    out = None
    if draw(st.booleans()):
        nans = np.full((*query.host.shape[:2], cache.host.value_dim), np.nan, result_dtype(query.host.dtype))
        out = memory.place(nans, draw(st.sampled_from(DESTINATION_VIEWS)))
    check_paged_attention(memory, query, cache, batch, out, **options)


@pytest.mark.parametrize("dtype", [*FLOATS, *FLOAT8S])
@property_test
def test_contiguous_attention_matches_the_reference(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    num_seqs, num_kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    num_heads = num_kv_heads * draw(st.integers(1, 9))
    num_queries = draw(st.just(1) | st.integers(0, backend.size(70, 5)))
    capacity = draw(st.integers(0, backend.size(300, 20)))
    head_dim = draw(head_dims(backend))
    value_dim = draw(st.just(head_dim) | head_dims(backend))
    seq_lens = draw(st.none() | st.lists(st.integers(0, capacity), min_size=num_seqs, max_size=num_seqs))
    lengths = seq_lens or [capacity] * num_seqs
    scores_shape = (num_seqs, num_heads, num_queries, capacity)
    options = draw_options(draw, memory, rng, head_dim, scores_shape, capacity)

    key, value = (normal(rng, (num_seqs, num_kv_heads, capacity, dim), dtype) for dim in (head_dim, value_dim))
    for seq, length in enumerate(lengths):
        key[seq, :, length:] = value[seq, :, length:] = np.nan
    query = normal(rng, (*scores_shape[:3], head_dim), draw(st.sampled_from(INPUT_FLOATS)))
    arrays = [memory.place(array, draw(st.sampled_from(INPUT_VIEWS))) for array in (query, key, value)]
    out = None
    if draw(st.booleans()):
        nans = np.full((*scores_shape[:3], value_dim), np.nan, result_dtype(query.dtype))
        out = memory.place(nans, draw(st.sampled_from(DESTINATION_VIEWS)))
    seq_lens = None if seq_lens is None else draw_indices(draw, memory, seq_lens)

    results, (expected, expected_lse) = on_both("attention", *arrays, seq_lens, out=out, return_lse=True, **options)

    result, lse = map(backend.get, results)
    assert result.dtype == result_dtype(query.dtype)
    tolerance = QUANTISED_ACCURACY if dtype in FLOAT8S else ACCURACY[query.dtype.name]
    assert_lse_close(lse, expected_lse, tolerance)
    assert result.shape == expected.shape
    for seq, length in enumerate(lengths):
        norms = None
        if min(head_dim, value_dim) < 32:
            mask = (
                np.broadcast_to(options["mask"].host, scores_shape)[seq].swapaxes(0, 1) if "mask" in options else None
            )
            values = arrays[2].host[seq, :, :length].swapaxes(0, 1)
            norms = largest_visible_norms(values, num_queries, num_heads, options, mask).T
        assert_rows_close(result[seq], expected[seq], tolerance, norms)
    if out is not None:
        assert results[0] is out.device
        out.accept()
    memory.assert_equals_twins()


@single_formats
@pytest.mark.parametrize("group", range(1, 10))
def test_every_group_ratio_in_a_mixed_batch(backend, memory, rng, dtype, group):
    spec = CacheSpec(dtype, head_dim=64, layout=None)
    seq_lens, query_lens = backend.size(([70, 33, 9, 0, 131, 40], [70, 1, 0, 0, 19, 3]), ([18, 9, 5], [1, 9, 0]))
    step = random_step(memory, rng, spec, seq_lens, query_lens, group=group, dtype=query_dtype(dtype))
    check_paged_attention(memory, *step)


@pytest.mark.parametrize("count", [3, 20, 50])
def test_the_causal_edge_at_every_offset_within_a_vector(backend, memory, rng, count):
    seq_lens = list(range(count, count + backend.size(33, 2)))
    step = random_step(memory, rng, CacheSpec(num_kv_heads=1), seq_lens, [count] * len(seq_lens), group=1)
    check_paged_attention(memory, *step)


@single_formats
@pytest.mark.parametrize("head_dim", [1, 2, 7, 15, 17, 31, 33, 40, 72, 96, 128, 200, 256, 513])
def test_any_head_size(backend, memory, rng, dtype, head_dim):
    spec = CacheSpec(dtype, block_size=5, head_dim=head_dim, layout="HND", storage=wrapped_if_possible(dtype, "padded"))
    seq_lens, query_lens = backend.size(([50, 37], [1, 37]), ([7, 3], [1, 3]))
    check_paged_attention(memory, *random_step(memory, rng, spec, seq_lens, query_lens, dtype=query_dtype(dtype)))


@single_formats
@pytest.mark.parametrize("storage", ["allocated", "contiguous"])
def test_latent_cache_at_deepseek_sizes(backend, memory, rng, dtype, storage):
    storage = storage if storage == "allocated" else wrapped_if_possible(dtype, storage)
    spec = CacheSpec(dtype, num_kv_heads=1, head_dim=576, value_dim=512, latent=True, storage=storage)
    seq_lens, query_lens = backend.size(([700, 40], [1, 21]), ([6, 3], [1, 2]))
    step = random_step(memory, rng, spec, seq_lens, query_lens, group=backend.size(16, 2), dtype=query_dtype(dtype))
    check_paged_attention(memory, *step, scale=0.05)


@every_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_sequences_beside_short_ones(backend, memory, rng, dtype, layout):
    spec = CacheSpec(dtype, block_size=24 if layout == "NHD" else 16, head_dim=64, layout=layout)
    seq_lens, query_lens = backend.size(([9001, 3, 4096, 2049], [1, 1, 4, 35]), ([600, 3], [1, 1]))
    check_paged_attention(memory, *random_step(memory, rng, spec, seq_lens, query_lens, dtype=query_dtype(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@property_test
def test_options_on_sequences_long_enough_to_be_split(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    spec = CacheSpec(dtype, block_size=draw(one_of(16, 7, 64)), num_kv_heads=1)
    length = draw(one_of(1, 2, 4, 8, 16)) * backend.size(512, 32) + draw(st.integers(-2, 40))
    count, group = draw(one_of(1, 1, 2, 5, backend.size(33, 3))), draw(st.integers(1, 5))
    options = draw_options(draw, memory, rng, spec.head_dim, (count, group, length), length)
    window = options.get("sliding_window")
    step = random_step(memory, rng, spec, [length], [count], group=group, dtype=dtype, window=window)
    check_paged_attention(memory, *step, **options)


@single_formats
@pytest.mark.parametrize("window", [None, 100])
def test_prefill_of_hundreds_of_queries(backend, memory, rng, dtype, window):
    spec = CacheSpec(dtype, head_dim=64, layout=None)
    seq_lens, query_lens = backend.size(([515, 1300], [515, 257]), ([66], [66]))
    step = random_step(memory, rng, spec, seq_lens, query_lens, group=3, dtype=query_dtype(dtype), window=window)
    check_paged_attention(memory, *step, **({"sliding_window": window} if window else {}))


@pytest.mark.parametrize("dtype", FLOATS)
def test_accuracy_holds_over_131072_keys(backend, memory, rng, dtype):
    spec = CacheSpec(dtype, num_kv_heads=1, layout=None)
    length, count = backend.size((131072, 24), (300, 2))
    query, cache, batch = random_step(memory, rng, spec, [length], [count], dtype=dtype)
    check_paged_attention(memory, query, cache, batch)
    check_paged_attention(memory, query[:1], cache, numkv.Batch(batch.block_tables, [length], block_size=16))


@pytest.mark.parametrize("count", [1, 20])
def test_long_sums_of_equal_terms_do_not_drift(backend, memory, rng, count):
    spec = CacheSpec(num_kv_heads=1, layout=None)
    key, value = (np.repeat(row, backend.size(131072, 300), axis=0) for row in spec.random_rows(rng, 1))
    cache, batch = build_sequences(memory, rng, spec, [(key, value)], [count])
    check_paged_attention(memory, memory.place(normal(rng, (count, 1, 32))), cache, batch)


@every_format
@property_test
def test_same_bits_whatever_the_neighbours_and_blocks(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    spec = CacheSpec(dtype, block_size=draw(one_of(16, 5)), head_dim=draw(one_of(32, 24)), layout=None)
    lengths = st.integers(1, 40) | st.sampled_from(backend.size([300, 1100, 4200], [70]))
    seq_lens = draw(st.lists(lengths, min_size=2, max_size=backend.size(4, 2)))
    query_lens = [draw(one_of(1, 1, 2, 5, backend.size(37, 9))) for _ in seq_lens]
    options = draw(one_of({}, {"sliding_window": 600}, {"softcap": 5.0, "causal": False}))
    sequences = random_sequences(rng, spec, seq_lens, query_lens)
    num_heads = spec.num_kv_heads * draw(st.integers(1, 5))
    query = normal(rng, (sum(query_lens), num_heads, spec.head_dim), draw(st.sampled_from(FLOATS)))
    chosen = draw(st.integers(0, len(seq_lens) - 1))
    tokens = slice(sum(query_lens[:chosen]), sum(query_lens[: chosen + 1]))

    batched = attend(memory, memory.place(query), *build_sequences(memory, rng, spec, sequences, query_lens), **options)
    elsewhere = build_sequences(memory, rng, spec, [sequences[chosen]], [query_lens[chosen]])
    alone = attend(memory, memory.place(query[tokens]), *elsewhere, **options)

    for part, whole in zip(alone, batched, strict=True):
        assert_same_bits(part, whole[tokens])


@pytest.mark.parametrize("count", [1, 20])
def test_a_nan_neighbour_changes_no_bit(memory, rng, count):
    spec = CacheSpec()
    sequences = random_sequences(rng, spec, [30, 21, 30], [count] * 3)
    query = normal(rng, (3 * count, 4, 32))
    clean = attend(memory, memory.place(query), *build_sequences(memory, rng, spec, sequences, [count] * 3))
    for array in (*sequences[0], *sequences[2], query[:count], query[-count:]):
        array[...] = np.nan
    poisoned = attend(memory, memory.place(query), *build_sequences(memory, rng, spec, sequences, [count] * 3))
    for actual, expected in zip(poisoned, clean, strict=True):
        assert_same_bits(actual[count:-count], expected[count:-count])


def test_query_from_a_fused_projection_and_cache_from_a_fused_pool(memory, rng):
    qkv = memory.place(normal(rng, (9, 6 + 2 + 2, 32), "float16"))
    pool = memory.place(np.zeros((4, 2, 4, 2, 32), "float16"))
    keys, values = pool[:, 0], pool[:, 1]
    cache = Twin(numkv.PagedCache(keys.device, values.device), numkv.PagedCache(keys.host, values.host))
    batch = numkv.Batch([[3, 1], [0]], [6, 3], [6, 3], block_size=4)
    on_both("write_kv", qkv[:, 6:8], qkv[:, 8:], cache, batch)
    check_paged_attention(memory, qkv[:, :6], cache, batch)


def test_out_may_interleave_with_the_query_without_overlapping_it(memory, rng):
    _, cache, batch = random_step(memory, rng, CacheSpec(), [9], [3])
    both = memory.place(normal(rng, (3, 2, 4, 32)))
    check_paged_attention(memory, both[:, 0], cache, batch, both[:, 1])


def test_sequences_may_share_blocks(memory, rng):
    spec = CacheSpec(block_size=4)
    cache = spec.build(memory, 3)
    spec.write(memory, cache, *spec.random_rows(rng, 12), np.arange(12))
    batch = numkv.Batch([[1, 0], [1, 2], [1, 0]], [7, 5, 7], [2, 1, 2], block_size=4)
    check_paged_attention(memory, memory.place(normal(rng, (5, 2, 32))), cache, batch)


def test_without_return_lse_the_result_is_the_same_array_alone(backend, memory, rng):
    step = random_step(memory, rng, CacheSpec(), [9, 20], [1, 20])
    assert_same_bits(backend.get(on_device("paged_attention", *step)), attend(memory, *step)[0])
    arrays = [memory.place(normal(rng, (1, 2, 3, 32))) for _ in range(3)]
    with_lse, _ = on_device("attention", *arrays, return_lse=True)
    assert_same_bits(backend.get(on_device("attention", *arrays)), backend.get(with_lse))


def test_table_padding_is_never_read(memory, rng):
    spec = CacheSpec(block_size=4)
    cache = spec.build(memory, 3)
    key, value = spec.random_rows(rng, 12)
    key[:4] = value[:4] = np.nan
    spec.write(memory, cache, key, value, np.arange(12))
    query = memory.place(normal(rng, (1, 2, 32)))
    batches = [numkv.Batch([table], [3], block_size=4) for table in ([2, 0, 0], [2, -1, -1], [2, 999, 999])]
    check_paged_attention(memory, query, cache, batches[0])
    for batch in batches[1:]:
        assert_same_bits(attend(memory, query, cache, batch)[0], attend(memory, query, cache, batches[0])[0])


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("count", [1, 13])
def test_unused_slots_are_skipped_and_not_multiplied_by_zero(memory, dtype, junk, count):
    spec = CacheSpec(dtype, num_kv_heads=1)
    cache = spec.build(memory, 2)
    spec.write(memory, cache, *np.full((2, 32, 1, 32), junk, np.float32), np.arange(32))
    spec.write(memory, cache, *ramp(13, spec), np.arange(13))
    query = memory.place(np.zeros((count, 1, 32), np.float32))
    result, _ = attend(memory, query, cache, numkv.Batch([[0, 1]], [13], [count], block_size=16))
    assert_allclose(result[-1], 6.0, rtol=accuracy(query, cache))


def test_mask_columns_past_the_end_of_a_sequence_are_never_read(memory, rng):
    step = random_step(memory, rng, CacheSpec(), [5, 7, 40], [1, 7, 2])
    mask = normal(rng, (10, 1, 40))
    mask[0, :, 5:] = mask[1:8, :, 7:] = np.nan
    check_paged_attention(memory, *step, mask=memory.place(mask))


def test_a_row_with_no_keys_is_written(memory, rng):
    result, lse = attend_ramp(memory, rng, [0, 3], [1, 1])
    assert_allclose(result, [0, 1], rtol=2e-5)
    assert_allclose(lse, [-np.inf, math.log(3)], rtol=2e-5)


def test_a_row_with_no_keys_has_its_sink_as_lse(memory, rng):
    result, lse = attend_ramp(memory, rng, [0, 3], [1, 1], sinks=memory.place(np.float32([math.log(3)])))
    assert_allclose(result, [0, 0.5], rtol=2e-5)
    assert_allclose(lse, [math.log(3), math.log(6)], rtol=2e-5)


@pytest.mark.parametrize("mask", [np.array([False]), np.float32([-np.inf])], ids=["boolean", "additive"])
@pytest.mark.parametrize("count", [1, 20])
def test_a_fully_masked_row_is_zeros(memory, rng, mask, count):
    result, lse = attend_ramp(memory, rng, [20], [count], mask=memory.place(mask))
    assert not result.any()
    assert np.isneginf(lse).all()


@pytest.mark.parametrize(("window", "mean"), [(2, 3.5), (1, 4.0), (5, 2.0), (2**40, 2.0), (2**63 - 1, 2.0)])
def test_a_window_counts_the_token_itself(memory, rng, window, mean):
    assert_allclose(attend_ramp(memory, rng, [5], [1], sliding_window=window)[0], [mean], rtol=2e-5)


@pytest.mark.parametrize(
    ("length", "count", "options", "means"),
    [
        pytest.param(5, 2, {}, [1.5, 2.0], id="causal mask is aligned bottom right"),
        pytest.param(5, 2, {"causal": False}, [2.0, 2.0], id="not causal"),
        pytest.param(5, 3, {"causal": False, "sliding_window": 2}, [2.5, 3.0, 3.5], id="window bounds only the left"),
        pytest.param(2, 4, {}, [0, 0, 0, 0.5], id="more queries than keys"),
        pytest.param(2, 4, {"sliding_window": 2**63 - 1}, [0, 0, 0, 0.5], id="widest window at negative positions"),
    ],
)
def test_visible_range(memory, rng, length, count, options, means):
    assert_allclose(attend_ramp(memory, rng, [length], [count], **options)[0], means, rtol=2e-5)


def test_query_heads_read_their_own_kv_head(memory, rng):
    spec = CacheSpec()
    key, value = spec.random_rows(rng, 5)
    value[...] = np.arange(2)[:, None]
    cache, batch = build_sequences(memory, rng, spec, [(key, value)], [1])
    result, _ = attend(memory, memory.place(normal(rng, (1, 14, 32))), cache, batch)
    assert_allclose(result[0, :, 0], [0] * 7 + [1] * 7, rtol=2e-5)


@pytest.mark.parametrize("offset", [-3000.0, 3000.0])
@pytest.mark.parametrize("count", [1, 20])
def test_logits_far_from_zero_neither_overflow_nor_vanish(memory, rng, offset, count):
    result, lse = attend_ramp(memory, rng, [21], [count], mask=memory.place(np.float32([offset])))
    assert_allclose(result[-1], 10, rtol=1e-3)
    assert_allclose(lse[-1], offset + math.log(21), rtol=1e-6)


@pytest.mark.parametrize("count", [1, 20])
def test_the_lowest_float_masks_as_minus_infinity_does(memory, rng, count):
    mask = np.where(np.arange(21) == 1, 0, np.finfo(np.float32).min).astype(np.float32)
    assert_allclose(attend_ramp(memory, rng, [21], [count], mask=memory.place(mask))[0], 1, rtol=2e-5)


@pytest.mark.parametrize("sink", [-np.inf, -200.0, 200.0])
def test_extreme_sinks(memory, rng, sink):
    result, lse = attend_ramp(memory, rng, [3], [1], sinks=memory.place(np.float32([sink])))
    assert_allclose(result, [sink < 0], rtol=2e-5, atol=1e-30)
    assert_allclose(lse, [max(sink, math.log(3))], rtol=2e-6)


@pytest.mark.parametrize("count", [1, 20])
def test_softcap_saturates_on_huge_scores(memory, rng, count):
    query, cache, batch = random_step(memory, rng, CacheSpec(), [20], [count])
    check_paged_attention(memory, query, cache, batch, scale=1e6, softcap=2.0)


@pytest.mark.parametrize(("seq_lens", "query_lens"), [([], []), ([0], [0]), ([5, 0], [0, 0]), ([0, 0], [1, 20])])
def test_empty_steps(memory, rng, seq_lens, query_lens):
    check_paged_attention(memory, *random_step(memory, rng, CacheSpec(), seq_lens, query_lens))


def test_contiguous_attention_with_no_sequences(backend, memory):
    query, key, value = (memory.place(np.zeros((0, 2, 3, 8), np.float16)) for _ in range(3))
    result, lse = on_device("attention", query, key, value, [], return_lse=True)
    assert (backend.get(result).shape, backend.get(lse).shape) == ((0, 2, 3, 8), (0, 2, 3))


@pytest.mark.parametrize("count", [1, 512])
def test_attention_copies_no_cache_and_builds_no_score_matrix(count):
    key, value = np.zeros((2, 1, 1, 32768, 128), np.float16)
    query, out = np.zeros((2, 1, 1, count, 128), np.float16)
    numkv.attention(query, key, value, out=out)  # Compiles.
    tracemalloc.start()
    try:
        numkv.attention(query, key, value, out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < key.nbytes
