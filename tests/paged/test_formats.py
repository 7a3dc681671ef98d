"""What each quantised format stores, and what it reads back as."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.guarded import on_device
from support.scenarios import (
    FORMATS,
    CacheSpec,
    assert_cache_equals_twin,
    build_sequences,
    check_paged_attention,
    filled_cache,
    format_id,
    ramp,
    random_sequences,
    random_step,
    round_trip,
)
from support.values import (
    FLOAT8S,
    LARGEST,
    LAYOUTS,
    QUANTISED,
    QUANTISED_ACCURACY,
    assert_rows_close,
    assert_same_bits,
    normal,
)

import numkv
from numkv import reference

float8_formats = pytest.mark.parametrize("dtype", FLOAT8S)
quantised_formats = pytest.mark.parametrize("dtype", QUANTISED)
scaled_by_row = pytest.mark.parametrize("dtype", ["int8", *FLOAT8S])
decode_and_prefill = pytest.mark.parametrize("count", [1, 20], ids=["decode", "prefill"])
not_finite = pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])

# Numbers in units of the scale, and what each is stored as.
TIES = {
    "int8": {0.5: 0, 1.5: 2, 2.5: 2, 125.5: 126, 126.5: 126},
    "int4": {0.5: 0, 1.5: 2, 2.5: 2, 5.5: 6, 6.5: 6},
    "float8_e4m3fn": {2**-10: 0, 3 * 2**-10: 2**-8, 15 * 2**-10: 2**-6, 17: 16, 19: 20, 432: 448},
    "float8_e5m2": {2**-17: 0, 3 * 2**-17: 2**-15, 7 * 2**-17: 2**-14, 9: 8, 11: 12, 53248: 49152},
}


def every_byte(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def encoded(memory, rows, dtype, **scales):
    """Return what wrapped arrays hold once rows `[T, G, D]` have been written as both keys and values."""
    arrays = [memory.place(np.zeros((1, *rows.shape), dtype)) for _ in "kv"]
    placed = memory.place(rows)
    on_device("write_kv", placed, placed, on_device("PagedCache", *arrays, **scales), np.arange(len(rows)))
    assert_same_bits(arrays[0].get(), arrays[1].get())
    return arrays[0].get()[0]


def assert_encodes_as_clipped_ml_dtypes(memory, numbers, dtype, head_dim):
    rows = np.resize(numbers, (-(-len(numbers) // head_dim), 1, head_dim))
    with np.errstate(invalid="ignore"):
        expected = np.clip(rows.astype(np.float32), -LARGEST[dtype], LARGEST[dtype]).astype(dtype)
    actual, nan = encoded(memory, rows, dtype), np.isnan(expected)
    assert_array_equal(np.isnan(actual), nan)
    assert_array_equal(actual.view(np.uint8)[~nan], expected.view(np.uint8)[~nan])


def assert_decoded(actual, stored, **tolerance):
    """An infinity may turn into NaN on its way through a softmax, but never into a number."""
    expected = np.broadcast_to(stored.astype(np.float32), actual.shape)
    finite = np.isfinite(expected)
    assert_allclose(actual[finite], expected[finite], **tolerance)
    assert np.isnan(actual[np.isnan(expected)]).all()
    assert not np.isfinite(actual[~finite]).any()


def relative_error(actual, rows):
    return np.linalg.norm(actual.astype(np.float64) - rows) / np.linalg.norm(rows.astype(np.float64))


class TestFloat8:
    @float8_formats
    def test_every_float16_encodes_as_in_ml_dtypes(self, memory, dtype):
        assert_encodes_as_clipped_ml_dtypes(memory, np.arange(2**16, dtype=np.uint16).view(np.float16), dtype, 128)

    @float8_formats
    @pytest.mark.parametrize("head_dim", [64, 7])
    def test_a_float32_beside_a_tie_is_rounded_only_once(self, memory, dtype, head_dim):
        levels = every_byte(dtype).astype(np.float32)
        levels = np.unique(levels[np.isfinite(levels)])
        ties = (levels[1:] + levels[:-1]) / 2
        odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view(np.float32)
        extremes = np.float32([1e-45, -1e-45, 3.4e38, -3.4e38])
        numbers = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd_nans, extremes])
        assert_encodes_as_clipped_ml_dtypes(memory, numbers, dtype, head_dim)

    def test_an_overflow_is_not_nan(self, memory):
        stored = encoded(memory, np.float32([[[448, 464, 465, 1000, -1000]]]), "float8_e4m3fn")
        assert stored.tobytes().hex(" ").upper() == "7E 7E 7E 7E FE"

    @float8_formats
    @pytest.mark.parametrize("head_dim", [64, 1])
    def test_every_byte_reads_back_as_in_ml_dtypes(self, backend, memory, dtype, head_dim):
        stored = every_byte(dtype).reshape(1, -1, 1, head_dim)
        cache = on_device("PagedCache", memory.place(stored), memory.place(stored), v_scale=0.25)
        key, value = map(backend.get, numkv.read_kv(cache, np.arange(stored.shape[1])))
        assert_array_equal(key, stored[0].astype(np.float32), strict=True)
        assert_array_equal(value, stored[0].astype(np.float32) / 4, strict=True)

    @float8_formats
    @decode_and_prefill
    def test_every_byte_of_a_lone_value_is_the_output(self, backend, memory, dtype, count):
        value = every_byte(dtype).reshape(1, 4, 1, 64)
        arrays = np.ones((1, 4, count, 64), np.float32), np.zeros_like(value), value
        result = on_device("attention", *map(memory.place, arrays), causal=False)
        assert_decoded(backend.get(result), value, rtol=QUANTISED_ACCURACY)

    @float8_formats
    @decode_and_prefill
    def test_every_byte_of_a_lone_key_is_the_lse(self, backend, memory, dtype, count):
        key, heads = np.zeros((1, 256, 1, 64), dtype), np.arange(256)
        key[0, heads, 0, heads % 64] = every_byte(dtype)
        arrays = np.ones((1, 256, count, 64), np.float32), key, np.zeros_like(key)
        _, lse = on_device("attention", *map(memory.place, arrays), scale=1, causal=False, return_lse=True)
        # Neighbouring bytes differ by at least 6%, or 1.5e-5.
        assert_decoded(backend.get(lse), every_byte(dtype)[:, None], rtol=QUANTISED_ACCURACY, atol=1e-6)

    @float8_formats
    def test_a_wrapped_array_has_a_scale_of_1(self, memory, dtype):
        cache = on_device("PagedCache", *(memory.place(np.zeros((1, 1, 2, 4), dtype)) for _ in "kv"))
        assert (cache.dtype, cache.k_scale.tolist(), cache.v_scale.tolist()) == (dtype, [1, 1], [1, 1])


class TestStaticScales:
    @quantised_formats
    @pytest.mark.parametrize("head_dim", [21, 64])
    def test_ties_go_to_even_and_the_rest_saturates(self, backend, dtype, head_dim):
        highest = LARGEST[dtype]
        lowest = -8 if dtype == "int4" else -highest
        cases = [
            *((sign * tie, sign * stored) for tie, stored in TIES[dtype].items() for sign in (1, -1)),
            *((number, highest) for number in (highest + 0.5, 2 * highest, 1e30, np.inf)),
            *((number, lowest) for number in (lowest - 0.5, 2 * lowest, -1e30, -np.inf)),
            (np.nan, np.nan if dtype in FLOAT8S else 0),
        ]
        scales = np.float32([0.5, 4])
        rows, expected = (np.resize(column, (1, 1, head_dim)) * scales[:, None] for column in np.float32(cases).T)
        assert_array_equal(round_trip(backend, rows, dtype=dtype, k_scale=scales, v_scale=scales), expected)

    @quantised_formats
    def test_a_number_is_divided_by_its_scale_and_not_multiplied_by_the_reciprocal(self, memory, rng, dtype):
        spec = CacheSpec(dtype, block_size=1, num_kv_heads=12, head_dim=32, storage="static")
        cache = spec.build(memory, 1)
        ties = np.resize(np.float32(list(TIES[dtype])), (1, 1, 32))
        spec.write(memory, cache, ties * cache.host.k_scale[:, None], -ties * cache.host.v_scale[:, None], [0])
        assert_cache_equals_twin(memory, cache)

    @quantised_formats
    @pytest.mark.parametrize("arg", ["k_scale", "v_scale"])
    def test_a_bad_one_is_refused(self, backend, dtype, arg):
        for bad in 0, -1, np.nan, np.inf, 1e-60, [1, 0], [1.0], [1, 1, 1]:
            with pytest.raises(numkv.InvalidArgumentError) as caught:
                backend.allocate(1, 1, 2, 32, dtype=dtype, **{arg: bad})
            assert caught.value.arg == arg

    def test_a_list_of_one_serves_one_head(self, backend):
        assert backend.allocate(1, 1, 1, 32, dtype="int4", k_scale=[0.5]).k_scale.tolist() == [0.5]


class TestDynamicScales:
    @scaled_by_row
    def test_the_largest_channel_sets_the_scale_and_ties_go_to_even(self, backend, dtype):
        cases = {**TIES[dtype], -LARGEST[dtype]: -LARGEST[dtype]}
        scales = np.float32([[0.125], [64]])
        rows, expected = (np.resize(np.float32(list(each)), (1, 1, 37)) * scales for each in (cases, cases.values()))
        assert_array_equal(round_trip(backend, rows, dtype=dtype), expected)

    @quantised_formats
    def test_an_all_zero_row_reads_back_as_zeros(self, backend, dtype):
        rows = np.zeros((1, 2, 40), np.float32)
        assert_array_equal(round_trip(backend, rows, dtype=dtype), rows)

    @scaled_by_row
    def test_a_row_whose_scale_underflows_reads_back_as_zeros(self, backend, dtype):
        rows = np.resize(np.float32([1e-45, 0, -3e-45]), (1, 1, 40))
        assert_array_equal(round_trip(backend, rows, dtype=dtype), np.zeros_like(rows))

    @quantised_formats
    @not_finite
    def test_a_number_that_is_not_finite_spoils_only_what_shares_its_scale(self, backend, rng, dtype, junk):
        rows = normal(rng, (5, 2, 69))
        expected = round_trip(backend, rows.copy(), dtype=dtype)  # An array is uploaded only once.
        for token, channel in enumerate([0, 31, 49, 68]):
            rows[token, token % 2, channel], start = junk, channel // 32 * 32
            expected[token, token % 2, slice(start, start + 32) if dtype == "int4" else slice(None)] = np.nan
        assert_array_equal(round_trip(backend, rows, dtype=dtype), expected)

    @pytest.mark.parametrize(
        ("dtype", "of_largest", "of_itself"),
        [("int8", 1 / 254, 0), ("float8_e4m3fn", 2**-10 / 448, 2**-4), ("float8_e5m2", 2**-17 / 57344, 2**-3)],
    )
    def test_each_token_and_head_has_its_own_scale(self, backend, rng, dtype, of_largest, of_itself):
        rows = normal(rng, (7, 3, 40)) * np.logspace(-33, 37, 21, dtype=np.float32).reshape(7, 3, 1)
        half_step = np.maximum(of_largest * np.abs(rows).max(axis=-1, keepdims=True), of_itself * np.abs(rows))
        assert (np.abs(round_trip(backend, rows, dtype=dtype) - rows) <= 1.0002 * half_step).all()

    @quantised_formats
    @decode_and_prefill
    @pytest.mark.parametrize("magnitude", [1e30, 1e-30])
    def test_attention_on_huge_and_tiny_numbers(self, memory, rng, dtype, count, magnitude):
        spec = CacheSpec(dtype, num_kv_heads=1, head_dim=64)
        rows = [each * np.float32(magnitude) for each in spec.random_rows(rng, 21)]
        cache, batch = build_sequences(memory, rng, spec, [rows], [count])
        assert_cache_equals_twin(memory, cache)
        check_paged_attention(memory, memory.place(normal(rng, (count, 2, 64))), cache, batch, scale=0.125 / magnitude)

    @pytest.mark.parametrize("dtype", [*QUANTISED, ("int8", "int4")], ids=format_id)
    @not_finite
    @pytest.mark.parametrize("count", [1, 13])
    def test_unused_slots_are_skipped_and_not_multiplied_by_zero(self, memory, dtype, junk, count):
        spec = CacheSpec(dtype, num_kv_heads=1, head_dim=64)
        cache = spec.build(memory, 2)
        spec.write(memory, cache, *np.full((2, 32, 1, 64), junk, np.float32), np.arange(32))
        spec.write(memory, cache, *ramp(13, spec), np.arange(13))
        step = memory.place(np.zeros((count, 1, 64), np.float32)), cache
        batch = numkv.Batch([[0, 1]], [13], [count], block_size=16)
        check_paged_attention(memory, *step, batch)
        last = memory.backend.get(on_device("paged_attention", *step, batch))[-1]
        assert relative_error(last, np.full((1, 64), 6)) < (0.1 if "int4" in spec.dtypes else QUANTISED_ACCURACY)


class TestInt4:
    @pytest.mark.parametrize("head_dim", [1, 31, 33, 80, 96, 576])
    def test_any_head_size_is_encoded_as_well_as_by_the_reference(self, backend, rng, head_dim):
        rows = normal(rng, (backend.size(512, 2 + 512 // head_dim // 8), 2, head_dim))
        actual, expected = (
            each.allocate(len(rows), 1, 2, head_dim, dtype="int4", latent=True) for each in (backend, numkv.PagedCache)
        )
        slots = np.arange(len(rows))
        numkv.write_kv(backend.put(rows), None, actual, slots)
        reference.write_kv(rows, None, expected, slots)

        error = relative_error(backend.get(numkv.read_kv(actual, slots)[0]), rows)
        assert error <= 1.001 * relative_error(reference.read_kv(expected, slots)[0], rows) + 1e-6
        assert error < 0.085
        differing = backend.get(actual.key_cache).view(np.uint8) != expected.key_cache.view(np.uint8)
        if head_dim % 32 == 1:  # A lone channel rotates to a constant. Its step is 0, so any code will do.
            differing[..., -16:] = False
        assert differing.mean() < 0.005

    @pytest.mark.parametrize("head_dim", [1, 31, 33, 80, 96, 576])
    @pytest.mark.parametrize("layout", ["NHD", "HND"])
    def test_attention_at_any_head_size(self, backend, memory, rng, head_dim, layout):
        spec = CacheSpec("int4", block_size=5, head_dim=head_dim, layout=layout)
        query, cache, batch = random_step(memory, rng, spec, *backend.size(([50, 37], [1, 37]), ([7, 3], [1, 3])))
        assert_cache_equals_twin(memory, cache)
        check_paged_attention(memory, query, cache, batch)

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("storage", ["allocated", "static"])
    def test_latent_values_may_end_within_a_group(self, backend, memory, rng, layout, storage):
        spec = CacheSpec("int4", 4, head_dim=80, value_dim=48, layout=layout, latent=True, storage=storage)
        query, cache, batch = random_step(memory, rng, spec, *backend.size(([50, 37], [1, 37]), ([7, 3], [1, 3])))
        assert_cache_equals_twin(memory, cache)
        check_paged_attention(memory, query, cache, batch)

    def test_each_group_has_its_own_step(self, backend, rng):
        magnitudes = np.float32([1e30, 1, 1e-30])[:, None]
        groups = normal(rng, (8, 2, 3, 32))
        stored = round_trip(backend, (groups * magnitudes).reshape(8, 2, 96), dtype="int4").reshape(groups.shape)
        for group in range(3):
            assert relative_error(stored[:, :, group] / magnitudes[group], groups[:, :, group]) < 0.085

    def test_the_rotation_spreads_an_outlier_channel(self, backend, rng):
        rows = normal(rng, (32, 1, 64))
        rows[..., [5, 40]] += np.float32([30, -30])
        unit = np.ptp(rows.reshape(-1, 32), axis=-1).mean() / 15
        unrotated_error = unit / 12**0.5
        assert np.std(round_trip(backend, rows, dtype="int4") - rows) < 0.6 * unrotated_error

    @decode_and_prefill
    def test_attention_with_outlier_channels(self, memory, rng, count):
        spec = CacheSpec("int4", head_dim=64)
        sequences = random_sequences(rng, spec, [40], [count])
        for rows in sequences[0]:
            rows[..., [5, 40]] += np.float32([30, -30])
        query = memory.place(normal(rng, (count, 4, 64)))
        check_paged_attention(memory, query, *build_sequences(memory, rng, spec, sequences, [count]))

    def test_it_cannot_be_wrapped(self, memory):
        arrays = [memory.place(np.zeros((1, 2, 2, 32), ml_dtypes.int4)) for _ in "kv"]
        with pytest.raises(numkv.DTypeError):
            on_device("PagedCache", *arrays, k_scale=1, v_scale=1)
        with pytest.raises(numkv.DTypeError):
            on_device("attention", memory.place(np.zeros((1, 2, 1, 32), np.float32)), *arrays)


@float8_formats
@pytest.mark.parametrize("junk", [0x7F, 0xFF, 0x7C, 0xFC], ids=hex)
@pytest.mark.parametrize("count", [1, 13])
def test_bytes_past_the_end_of_float8_arrays_are_not_multiplied_by_zero(backend, memory, dtype, junk, count):
    key, value = np.full((2, 1, 1, 32, 64), junk, np.uint8).view(dtype)
    key[:, :, :13], value[:, :, :13] = 1, 6
    query = np.zeros((1, 1, count, 64), np.float32)
    result = on_device("attention", *map(memory.place, (query, key, value)), [13])
    assert_allclose(backend.get(result), 6, rtol=QUANTISED_ACCURACY)


@quantised_formats
@pytest.mark.parametrize("storage", ["allocated", "static"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_cache_reads_as_zeros(backend, memory, dtype, storage, layout):
    cache = CacheSpec(dtype, 3, head_dim=48, layout=layout, storage=storage).build(memory, 2)
    for rows in on_device("read_kv", cache, np.arange(6)):
        assert_array_equal(backend.get(rows), np.zeros((6, 2, 48), np.float32), strict=True)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [*((name, 0.5, 0.54) for name in ["int8", *FLOAT8S]), (("int8", "int4"), 0.375, 0.43), ("int4", 0.25, 0.32)],
    ids=str,
)
def test_size_against_float16_with_the_scales_included(backend, dtype, least, most, head_dim):
    size, float16_size = (backend.allocate(4, 16, 3, head_dim, dtype=each).nbytes for each in (dtype, "float16"))
    assert least < size / float16_size <= most


@quantised_formats
@pytest.mark.parametrize("storage", ["allocated", "static"])
def test_scales_follow_a_block_through_other_layouts_and_the_host(backend, memory, rng, dtype, storage):
    spec = CacheSpec(dtype, 3, head_dim=48, layout="NZ", storage=storage)
    source = filled_cache(memory, rng, spec, 3).device
    host = dataclasses.replace(spec, layout="NHD").build(memory, 2).host
    target = dataclasses.replace(spec, layout="HND").build(memory, 3).device
    numkv.copy_blocks(source, [2], [1], target=host)
    numkv.copy_blocks(host, [1], [0], target=target)
    numkv.copy_blocks(source, [1], [1], target=target)
    originals, copies = numkv.read_kv(source, [6, 7, 8, 3, 4, 5]), numkv.read_kv(target, np.arange(9))
    for original, copy in zip(originals, copies, strict=True):
        assert_same_bits(backend.get(copy)[:6], backend.get(original))
        assert not backend.get(copy)[6:].any()


@pytest.mark.parametrize("dtype", FORMATS, ids=format_id)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pickled_cache_holds_the_same_and_stands_alone(rng, dtype, layout):
    variants = [{}, {"latent": True}] if isinstance(dtype, str) else [{}]
    for options in variants + [{"k_scale": [0.5, 0.25], **each} for each in variants if dtype in QUANTISED]:
        cache = numkv.PagedCache.allocate(2, 3, 2, 48, dtype=dtype, layout=layout, value_dim=16, **options)
        key, value = normal(rng, (6, 2, 48)), None if cache.latent else normal(rng, (6, 2, 16))
        numkv.write_kv(key, value, cache, np.arange(6))
        copy = pickle.loads(pickle.dumps(cache))
        assert (repr(copy), copy.nbytes) == (repr(cache), cache.nbytes)
        for slots in np.arange(6), np.arange(6)[::-1]:
            for copied, original in zip(numkv.read_kv(copy, slots), numkv.read_kv(cache, np.arange(6)), strict=True):
                assert_same_bits(copied, original)
            numkv.write_kv(key, value, copy, slots[::-1])


@pytest.mark.parametrize("largest", [1e2, 1e3, 1e5])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_one_huge_query_channel_does_not_drown_the_others(backend, rng, dtype, largest):
    key, value = normal(rng, (2, 60, 2, 64))
    query = normal(rng, (1, 6, 64))
    key[..., 0], query[:, 1::2, 0] = 0, largest
    cache, host = backend.allocate(4, 16, 2, 64, dtype=dtype), numkv.PagedCache.allocate(4, 16, 2, 64, dtype=dtype)
    numkv.write_kv(key, value, host, np.arange(60))
    numkv.copy_blocks(host, range(4), range(4), target=cache)
    batch = numkv.Batch([range(4)], [60], block_size=16)
    out = backend.get(numkv.paged_attention(backend.put(query), cache, batch))
    assert_rows_close(out, numkv.reference.paged_attention(query, host, batch), QUANTISED_ACCURACY)


@pytest.mark.parametrize("dim", [32, 5])
@pytest.mark.parametrize("stored", ["float32", "int8", "int4", *FLOAT8S])
@pytest.mark.parametrize("given", FLOAT8S)
def test_float8_tokens_are_stored_as_their_values_are(backend, rng, given, stored, dim):
    tokens, results = normal(rng, (3, 2, dim), given), []
    for rows in tokens, tokens.astype(np.float32):
        cache = backend.allocate(1, 4, 2, dim, dtype=stored)
        numkv.write_kv(backend.put(rows), backend.put(rows), cache, [0, 1, 2])
        results.append(backend.get(numkv.read_kv(cache, [0, 1, 2])[0]))
    assert_same_bits(*results)
