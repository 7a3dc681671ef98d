import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory, on_both, on_device
from support.scenarios import (
    FORMATS,
    CacheSpec,
    assert_cache_equals_twin,
    cache_specs,
    format_id,
    head_dims,
    round_trip,
    write_on_both,
)
from support.values import (
    ACCURACY,
    FLOATS,
    INDEX_DTYPES,
    INPUT_FLOATS,
    LAYOUTS,
    assert_rows_close,
    assert_same_bits,
    draw_indices,
    normal,
    one_of,
    property_test,
    random_bits,
    rngs,
    storage_shape,
)

import numkv
from numkv import reference

PLAIN_DTYPES = [*INPUT_FLOATS, "int8", "uint16", "int32", "int64", "complex64", "complex128", "float8_e4m3fn"]


def zeros(memory, shape, dtype="float32"):
    return [memory.place(np.zeros(shape, dtype)) for _ in range(2)]


def ones(memory, shape, dtype="float32"):
    return [memory.place(np.ones(shape, dtype)) for _ in range(2)]


class TestBoostrCases:
    def test_update_writes_rows_from_the_position(self, memory):
        caches = zeros(memory, (1, 1, 8, 4))
        assert on_device("kv_cache_update", *caches, *ones(memory, (1, 1, 2, 4)), 3) is None
        for cache in caches:
            assert cache.get()[0, 0].tolist() == [[row] * 4 for row in (0, 0, 0, 1, 1, 0, 0, 0)]

    def test_update_past_the_capacity_is_refused(self, memory):
        with pytest.raises(numkv.BoundsError):
            on_device("kv_cache_update", *zeros(memory, (1, 1, 4, 4)), *ones(memory, (1, 1, 2, 4)), 3)
        memory.assert_equals_twins()

    def test_update_with_other_heads_is_refused(self, memory):
        with pytest.raises(numkv.ShapeError):
            on_device("kv_cache_update", *zeros(memory, (1, 2, 8, 4)), *ones(memory, (1, 1, 2, 4)), 0)
        memory.assert_equals_twins()

    def test_tokens_land_in_their_slots(self, memory):
        caches = zeros(memory, (4, 2, 1, 4))
        assert on_device("reshape_and_cache", *ones(memory, (2, 1, 4)), *caches, np.int32([1, 5]), 2) is None
        for cache in caches:
            assert_array_equal(cache.get().ravel(), np.isin(np.arange(32), [4, 5, 6, 7, 20, 21, 22, 23]))

    @pytest.mark.parametrize(("num_blocks", "slot"), [(4, -1), (2, 4)])
    def test_a_slot_outside_the_cache_is_refused(self, memory, num_blocks, slot):
        caches = zeros(memory, (num_blocks, 2, 1, 4))
        with pytest.raises(numkv.BoundsError):
            on_device("reshape_and_cache", *ones(memory, (1, 1, 4)), *caches, np.int32([slot]), 2)
        memory.assert_equals_twins()


class TestKvCacheUpdate:
    @pytest.mark.parametrize("circular", [False, True])
    @property_test
    def test_copies_the_bits_that_the_reference_does(self, backend, draw, circular):
        memory, rng = Memory(backend), draw(rngs)
        dtype = draw(st.sampled_from(PLAIN_DTYPES))
        leading = (draw(st.integers(0, 3)), draw(st.integers(1, 3)))
        capacity, head_dim = draw(st.integers(1, backend.size(40, 6))), draw(head_dims(backend))
        count = draw(st.integers(0, capacity))
        caches, rows = (
            [
                memory.place(random_bits(rng, (*leading, size, head_dim), dtype), draw(st.sampled_from(views)))
                for _ in "kv"
            ]
            for size, views in [(capacity, DESTINATION_VIEWS), (count, INPUT_VIEWS)]
        )
        last = 5 * capacity if circular else capacity - count
        if draw(st.booleans()):
            position = draw(one_of(int, np.int32, np.uint64))(draw(st.integers(0, last)))
        else:
            position = draw_indices(draw, memory, rng.integers(0, last + 1, leading[0]))
        on_both("kv_cache_update", *caches, *rows, position, circular=circular)
        memory.assert_equals_twins()

    @pytest.mark.parametrize("position", [[0, 7], [0, -1], [0], [0, 2**63 - 1]], ids=str)
    def test_one_bad_position_leaves_every_sequence_unwritten(self, memory, position):
        with pytest.raises(numkv.ShapeError if len(position) == 1 else numkv.BoundsError):
            on_device("kv_cache_update", *zeros(memory, (2, 1, 8, 4)), *ones(memory, (2, 1, 2, 4)), position)
        memory.assert_equals_twins()

    @pytest.mark.parametrize(
        ("position", "circular", "rows"),
        [([0, 6], False, [[0, 1], [6, 7]]), ([7, 2**40 + 3], True, [[0, 7], [3, 4]])],
    )
    def test_each_sequence_has_its_own_position(self, memory, position, circular, rows):
        caches = zeros(memory, (2, 1, 8, 4))
        on_device("kv_cache_update", *caches, *ones(memory, (2, 1, 2, 4)), position, circular=circular)
        assert [np.flatnonzero(seq[0, :, 0]).tolist() for seq in caches[0].get()] == rows

    def test_a_large_update_into_a_fused_cache(self, backend, memory, rng):
        count = backend.size(700, 5)
        kv = memory.place(random_bits(rng, (3, 2, 4, count + 9, 64), "float16"))
        rows = [memory.place(random_bits(rng, (3, 4, count, 64), "float16"), "transposed") for _ in "kv"]
        on_both("kv_cache_update", kv[:, 0], kv[:, 1], *rows, [0, 9, 4])
        memory.assert_equals_twins()

    def test_rows_may_come_from_another_part_of_the_same_buffer(self, memory, rng):
        kv = memory.place(normal(rng, (2, 1, 2, 10, 4)))
        on_both("kv_cache_update", kv[0, :, :, :8], kv[1, :, :, :8], kv[0, :, :, 8:], kv[1, :, :, 8:], 3)
        memory.assert_equals_twins()


def draw_slots(draw, memory, rng, num_slots):
    """Return a token count, distinct slots with some padding among them, and `pad_slot`."""
    count = draw(st.integers(0, min(num_slots, memory.backend.size(60, 6))))
    slots = rng.permutation(num_slots)[:count]
    pad_slot = draw(one_of(None, -1, -7))
    if pad_slot is not None:
        slots[rng.random(count) < 0.3] = pad_slot
    return count, draw_indices(draw, memory, slots), pad_slot


class TestReshapeAndCache:
    @pytest.mark.parametrize("layout", LAYOUTS)
    @property_test
    def test_copies_the_bits_that_the_reference_does(self, backend, draw, layout):
        memory, rng = Memory(backend), draw(rngs)
        dtype = draw(st.sampled_from(PLAIN_DTYPES))
        num_blocks, block_size, num_kv_heads = (draw(st.integers(1, most)) for most in (4, 64, 3))
        any_dim = one_of(16, 32, 48, 128) if layout == "NZ" else head_dims(backend)
        head_dim = draw(any_dim)
        dims = (head_dim, draw(st.just(head_dim) | any_dim))
        count, slots, pad_slot = draw_slots(draw, memory, rng, num_blocks * block_size)
        rows, caches = (
            [memory.place(random_bits(rng, shape, dtype), draw(st.sampled_from(views))) for shape in shapes]
            for shapes, views in [
                ([(count, num_kv_heads, dim) for dim in dims], INPUT_VIEWS),
                ([storage_shape(layout, num_blocks, block_size, num_kv_heads, dim) for dim in dims], DESTINATION_VIEWS),
            ]
        )
        on_both(
            "reshape_and_cache", *rows, *caches, slots, draw(one_of(None, block_size)), layout=layout, pad_slot=pad_slot
        )
        memory.assert_equals_twins()

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_a_large_write_from_a_fused_projection_into_a_fused_pool(self, backend, memory, rng, layout):
        num_blocks = backend.size(200, 2)
        qkv = memory.place(random_bits(rng, (num_blocks * 15, 3, 4, 64), "bfloat16"))
        pool = memory.place(np.zeros((num_blocks, 2, *storage_shape(layout, 1, 16, 4, 64)[1:]), "bfloat16"))
        slots = rng.permutation(num_blocks * 16)[: num_blocks * 15]
        on_both("reshape_and_cache", qkv[:, 1], qkv[:, 2], pool[:, 0], pool[:, 1], slots, layout=layout)
        memory.assert_equals_twins()

    def test_key_and_value_may_be_one_array(self, memory, rng):
        rows = memory.place(normal(rng, (2, 1, 4)))
        on_both("reshape_and_cache", rows, rows, *zeros(memory, (2, 4, 1, 4)), [5, 2])
        memory.assert_equals_twins()


@pytest.mark.parametrize("operation", ["reshape_and_cache", "write_kv"])
class TestSlots:
    @staticmethod
    def write(memory, operation, caches, slots, **options):
        destination = caches if operation == "reshape_and_cache" else [on_device("PagedCache", *caches)]
        on_device(operation, *ones(memory, (len(slots), 1, 4)), *destination, slots, **options)

    @pytest.mark.parametrize(("slots", "pad_slot"), [([0, -1, -1], None), ([0, -1, -2], -1), ([0, -1, 8], -1)], ids=str)
    def test_a_sentinel_is_never_an_index(self, memory, operation, slots, pad_slot):
        with pytest.raises(numkv.BoundsError):
            self.write(memory, operation, zeros(memory, (2, 4, 1, 4)), slots, pad_slot=pad_slot)
        memory.assert_equals_twins()

    def test_padding_is_skipped(self, memory, operation):
        caches = zeros(memory, (2, 4, 1, 4))
        self.write(memory, operation, caches, [0, -1, -1], pad_slot=-1)
        for cache in caches:
            cache.host[0, 0] = 1
        memory.assert_equals_twins()

    @pytest.mark.parametrize("count", [3, 5000])
    def test_a_repeat_is_found_however_far_apart(self, backend, memory, rng, operation, count):
        slots = rng.permutation(8192)[: backend.size(count, min(count, 70))]
        slots[-1] = slots[0]
        with pytest.raises(numkv.OverlapError):
            self.write(memory, operation, zeros(memory, (512, 16, 1, 4)), slots)
        memory.assert_equals_twins()

    @pytest.mark.parametrize("dtype", [*INDEX_DTYPES, ">i4"])
    def test_offsets_are_not_computed_in_the_index_dtype(self, memory, operation, dtype):
        caches = zeros(memory, (1, 300, 1, 4))
        self.write(memory, operation, caches, np.array([127, 3], dtype))
        for cache in caches:
            cache.host[0, [127, 3]] = 1
        memory.assert_equals_twins()


class TestWriteAndRead:
    @pytest.mark.parametrize("dtype", FORMATS, ids=format_id)
    @property_test
    def test_stores_what_the_reference_does(self, backend, draw, dtype):
        memory, rng = Memory(backend), draw(rngs)
        spec, num_blocks = draw(cache_specs(backend, dtype)), draw(st.integers(1, backend.size(4, 2)))
        cache = spec.build(memory, num_blocks)
        for _ in range(2):  # The second write overwrites some of the first.
            count, slots, pad_slot = draw_slots(draw, memory, rng, num_blocks * spec.block_size)
            rows = spec.random_rows(rng, count, draw(st.sampled_from(INPUT_FLOATS)))
            key, value = (memory.place(array, draw(st.sampled_from(INPUT_VIEWS))) for array in rows)
            write_on_both(memory, key, None if spec.latent else value, cache, slots, pad_slot)
        assert_cache_equals_twin(memory, cache)

    @pytest.mark.parametrize("dtype", FORMATS, ids=format_id)
    def test_a_large_write(self, backend, memory, rng, dtype):
        spec, num_blocks = CacheSpec(dtype, num_kv_heads=4, head_dim=64, layout=None), backend.size(130, 1)
        cache = spec.build(memory, num_blocks)
        spec.write(
            memory, cache, *spec.random_rows(rng, num_blocks * 15), rng.permutation(num_blocks * 16)[num_blocks:]
        )
        assert_cache_equals_twin(memory, cache)

    @pytest.mark.parametrize("slots", [[], [5], [7, 0, 7, 7, 2]], ids=str)
    def test_reads_come_in_the_order_asked_and_may_repeat(self, backend, memory, rng, slots):
        spec = CacheSpec(block_size=4, value_dim=8)
        cache, rows = spec.build(memory, 2), spec.random_rows(rng, 8)
        spec.write(memory, cache, *rows, np.arange(8))
        for actual, written in zip(on_device("read_kv", cache, slots), rows, strict=True):
            assert_same_bits(backend.get(actual), written[slots])

    def test_reads_are_copies(self):
        cache = numkv.PagedCache.allocate(1, 4, 1, 8)
        for rows in numkv.read_kv(cache, [0, 1, 2, 3]):
            assert not np.shares_memory(rows, cache.key_cache)
            assert not np.shares_memory(rows, cache.value_cache)

    def test_a_batch_writes_each_sequences_last_positions(self, memory, rng):
        spec = CacheSpec(block_size=4, storage="contiguous")
        cache = spec.build(memory, 5)
        key, value = (memory.place(rows) for rows in spec.random_rows(rng, 4))
        # The first block is shared, but nobody writes to it.
        on_device(
            "write_kv", key, value, cache, numkv.Batch([[2, 4, 0], [2], [2, 1]], [9, 4, 5], [3, 0, 1], block_size=4)
        )
        reference.write_kv(key.host, value.host, cache.host, [18, 19, 0, 4])
        memory.assert_equals_twins()

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_special_values_keep_their_bits(self, backend, layout):
        rows = np.resize(np.float16([65504, 2**-24, -0.0, np.inf, np.nan]), (1, 1, 16))
        assert_same_bits(round_trip(backend, rows, dtype="float16", layout=layout), rows)

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_every_pattern_keeps_its_bits_in_its_own_format(self, backend, rng, dtype):
        rows = random_bits(rng, (backend.size(2000, 8), 1, 67), dtype)
        assert_same_bits(round_trip(backend, rows, dtype=dtype), rows)

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_conversions_round_to_nearest_even_over_the_whole_range(self, backend, dtype):
        narrow = np.arange(0, 2**16, backend.size(1, 257), dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            wide = narrow.astype(np.float32)
            assert_array_equal(round_trip(backend, narrow.reshape(-1, 1, 64), dtype="float32").ravel(), wide)

            following = (narrow.view(np.uint16) + np.uint16(1)).view(dtype).astype(np.float32)
            ties = wide / 2 + following / 2
            edges = np.resize(np.float32([65519.996, 65520, -1e30, 3.4e38, 1e-30]), 64)
            rows = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), edges])
            stored = round_trip(backend, rows.reshape(-1, 1, 64), dtype=dtype).ravel()
            assert_array_equal(stored.astype(np.float32), rows.astype(dtype).astype(np.float32))

    def test_a_nan_with_a_low_payload_stays_nan_in_bfloat16(self, backend):
        rows = np.resize(np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]), (1, 1, 19)).view(np.float32)
        assert np.isnan(round_trip(backend, rows, dtype="bfloat16").astype(np.float32)).all()


def test_a_cache_of_more_than_2_to_the_31_elements(rng):
    """On the host only, where pages that are never touched cost no memory."""
    block_size, head_dim = 16, 64
    num_blocks = 2**31 // (block_size * head_dim) + 2
    key_cache, value_cache = (np.zeros((num_blocks, block_size, 1, head_dim), np.float16) for _ in "kv")
    cache = numkv.PagedCache(key_cache, value_cache)
    key, value = normal(rng, (2, block_size, 1, head_dim), "float16")
    last = num_blocks - 1
    slots = np.arange(last * block_size, num_blocks * block_size, dtype=np.int32)

    numkv.reshape_and_cache(key[:8], value[:8], key_cache, value_cache, slots[:8])
    numkv.write_kv(key[8:], value[8:], cache, slots[8:])
    numkv.copy_blocks(cache, np.int32([last]), np.int32([last - 1]))
    for block_slots in (slots, slots - block_size):
        for actual, written in zip(numkv.read_kv(cache, block_slots), (key, value), strict=True):
            assert_same_bits(actual, written)

    for count in (1, block_size):
        query = normal(rng, (count, 2, head_dim))
        batch = numkv.Batch(np.int32([[last]]), np.int32([block_size]), [count], block_size=block_size)
        expected = reference.paged_attention(query, cache, batch)
        assert_rows_close(numkv.paged_attention(query, cache, batch), expected, ACCURACY["float32"])

    contiguous = [array.reshape(1, 1, -1, head_dim) for array in (key_cache, value_cache)]
    numkv.kv_cache_update(*contiguous, value[None, :1], key[None, :1], slots[-1:])
    assert_same_bits(key_cache[last, -1], value[0])
    assert not key_cache[:2].any()
    assert not value_cache[:2].any()


def test_slots_that_lie_in_the_cache_are_refused():
    cache = numkv.PagedCache.allocate(1, 4, 1, 16, dtype="float32", layout="NHD")
    row = np.ones((1, 1, 16), np.float32)
    with pytest.raises(numkv.OverlapError, match="slots"):
        numkv.write_kv(row, row, cache, cache.value_cache.view(np.int32)[0, 0, 0, :1])
    assert not cache.key_cache.any()
