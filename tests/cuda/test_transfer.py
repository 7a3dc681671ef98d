"""The CUDA kernels other than attention: the CPU's bits on every path, and full-width accesses where aligned."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.guarded import Memory
from support.ptx import launch as launch_kernel
from support.values import (
    ACCURACY,
    FLOATS,
    INPUT_FLOATS,
    LAYOUTS,
    assert_lse_close,
    assert_rows_close,
    assert_same_bits,
    normal,
    random_bits,
)

import numkv
from numkv import reference
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.grid import Divisor, divisor, split
from numkv.cuda.compiler.jit import kernel
from numkv.cuda.compiler.scalars import Address, u32
from numkv.cuda.runtime.array import DeviceArray

pytestmark = pytest.mark.cuda

QUANTISED = "int8", "float8_e4m3fn", "float8_e5m2", "int4"
TOKENS, HEADS, DIM, BLOCK_SIZE, BLOCKS = 12, 4, 64, 8, 4
SLOTS = np.random.default_rng(0).permutation(BLOCKS * BLOCK_SIZE)[:TOKENS]


def only_launch(backend, function, *args, **options):
    """The profile of the one launch that a call makes, and the call's result."""
    backend.gpu.clear_log()
    backend.gpu.profile = True
    result = function(*args, **options)
    (launch,) = backend.gpu.launches
    return launch, result


def assert_vectors(launch, direction, *arrays):
    """128-bit accesses account for all the traffic of these contiguous arrays, and use the sectors that they move."""
    traffic = sum(launch.accesses_per_byte(array.address, array.nbytes, direction).sum() for array in arrays)
    assert traffic == 16 * launch.opcodes[{"read": "ld", "write": "st"}[direction] + ".global.v4.u32"] > 0
    for array in arrays:
        assert launch.sector_use(array.address, array.nbytes, direction) >= 0.9


def new_cache(backend, dtype, layout="HND", **scales):
    return backend.allocate(BLOCKS, BLOCK_SIZE, HEADS, DIM, dtype=dtype, layout=layout, **scales)


def new_tokens(backend, rng, dtype):
    return [backend.put(normal(rng, (TOKENS, HEADS, DIM), dtype)) for _ in "kv"]


class TestAlignedCalls:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_reshape_and_cache(self, interpreted, rng, layout):
        cache, tokens = new_cache(interpreted, "float16", layout), new_tokens(interpreted, rng, "float16")
        storage = cache.key_cache, cache.value_cache
        launch, _ = only_launch(interpreted, numkv.reshape_and_cache, *tokens, *storage, SLOTS, layout=layout)
        assert_vectors(launch, "read", *tokens)
        assert_vectors(launch, "write", *storage)
        assert (launch.accesses_per_byte(tokens[0].address, tokens[0].nbytes) == 1).all()

    def test_kv_cache_update(self, interpreted, rng):
        caches = [interpreted.put(np.zeros((2, HEADS, 9, DIM), np.int8)) for _ in "kv"]
        tokens = [interpreted.put(random_bits(rng, (2, HEADS, 6, DIM), "int8")) for _ in "kv"]
        launch, _ = only_launch(interpreted, numkv.kv_cache_update, *caches, *tokens, [1, 7], circular=True)
        assert_vectors(launch, "read", *tokens)
        assert_vectors(launch, "write", *caches)

    @pytest.mark.parametrize(
        "stored", [*FLOATS, *QUANTISED, ("float16", "int8"), ("int8", "int4"), ("int4", "float16")], ids=str
    )
    @pytest.mark.parametrize("given", FLOATS)
    def test_write_and_read(self, interpreted, rng, given, stored):
        cache, tokens = new_cache(interpreted, stored), new_tokens(interpreted, rng, given)
        launch, _ = only_launch(interpreted, numkv.write_kv, *tokens, cache, SLOTS)
        assert_vectors(launch, "read", *tokens)
        assert_vectors(launch, "write", cache.key_cache, cache.value_cache)
        assert (launch.accesses_per_byte(tokens[1].address, tokens[1].nbytes) == 1).all()
        launch, results = only_launch(interpreted, numkv.read_kv, cache, SLOTS)
        assert_vectors(launch, "read", cache.key_cache, cache.value_cache)
        assert_vectors(launch, "write", *results)

    @pytest.mark.parametrize("layout", ["NHD", "HND"])
    @pytest.mark.parametrize("stored", QUANTISED)
    def test_write_with_static_scales(self, interpreted, rng, stored, layout):
        cache = new_cache(interpreted, stored, layout, k_scale=0.5, v_scale=0.25)
        tokens = new_tokens(interpreted, rng, "float16")
        launch, _ = only_launch(interpreted, numkv.write_kv, *tokens, cache, SLOTS)
        assert_vectors(launch, "read", *tokens)
        assert_vectors(launch, "write", cache.key_cache, cache.value_cache)
        assert launch.count("st", "global") == launch.count("st", "global", "v4")

    @pytest.mark.parametrize(
        ("dtype", "layouts"),
        [
            ("int8", ("NZ", "NZ")),
            ("int4", ("NZ", "NZ")),
            ("int4", ("HND", "NHD")),
            ("float16", ("HND", "NHD")),
            ("float16", ("NHD", "NZ")),
        ],
        ids=str,
    )
    def test_copy_blocks(self, interpreted, dtype, layouts):
        scales = {"k_scale": 1, "v_scale": 1} if dtype in QUANTISED else {}
        cache, target = (new_cache(interpreted, dtype, layout, **scales) for layout in layouts)
        launch, _ = only_launch(interpreted, numkv.copy_blocks, cache, [3, 0], [1, 2], target=target)
        assert_vectors(launch, "read", cache.key_cache, cache.value_cache)
        assert_vectors(launch, "write", target.key_cache, target.value_cache)

    @pytest.mark.parametrize("dtype", QUANTISED)
    def test_copied_blocks_take_their_scales_along_in_vectors(self, interpreted, dtype):
        cache = new_cache(interpreted, dtype)
        launch, _ = only_launch(interpreted, numkv.copy_blocks, cache, [3], [1])
        assert launch.count("st", "global") == launch.count("st", "global", "v4") == cache.nbytes // BLOCKS // 16

    @pytest.mark.parametrize("interleaved", [False, True])
    @pytest.mark.parametrize("dtype", FLOATS)
    def test_rope_in_place(self, interpreted, rng, dtype, interleaved):
        x, tables = new_tokens(interpreted, rng, dtype)[0], list(map(interpreted.put, numkv.rope_tables(DIM, 32)))
        launch, _ = only_launch(interpreted, numkv.apply_rope, x, SLOTS, *tables, interleaved=interleaved, out=x)
        assert_vectors(launch, "read", x)
        assert_vectors(launch, "write", x)
        assert (launch.accesses_per_byte(x.address, x.nbytes, "write") == 1).all()

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_merge(self, interpreted, rng, dtype):
        outputs = new_tokens(interpreted, rng, dtype)
        lses = [interpreted.put(normal(rng, (TOKENS, HEADS))) for _ in outputs]
        launch, (out, _) = only_launch(interpreted, numkv.merge_attention, outputs, lses)
        assert_vectors(launch, "read", *outputs)
        assert_vectors(launch, "write", out)


@pytest.mark.parametrize("width", [16, 8, 4, 2, 1])
def test_a_copy_is_as_wide_as_its_alignment_allows(interpreted, rng, width):
    rows = random_bits(rng, (3, 2, 48), "uint8")
    caches = [interpreted.put(np.zeros((1, 3, 2, 32), np.uint8)) for _ in "kv"]
    tokens = interpreted.put(rows)[..., width : width + 32]
    launch, _ = only_launch(interpreted, numkv.reshape_and_cache, tokens, tokens, *caches, [0, 1, 2])
    assert launch.count("st", "global") == 2 * tokens.nbytes // width
    assert_same_bits(interpreted.get(caches[1])[0], rows[..., width : width + 32])


def awkward_rows(rng, shape, dtype):
    """Rows of every magnitude, with a zero row, a tiny one and two that are not finite."""
    rows = rng.standard_normal(shape) * np.exp2(rng.integers(-12, 12, (*shape[:2], 1)))
    rows[0, 0], rows[1, 0] = 0, rows[1, 0] * 1e-41
    rows[2, 0, -1], rows[3, 1, 0] = np.nan, -np.inf
    return rows.astype(dtype)


@pytest.mark.parametrize("dim", [5, 16, 24, 96, 100, 576, 1072])
@pytest.mark.parametrize("given", INPUT_FLOATS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"dtype": ("int8", "bfloat16"), "k_scale": [0.013, 7.0, 1e-3]},
        {"dtype": ("float32", "float16")},
        {"dtype": ("float8_e4m3fn", "float8_e5m2")},
        {"dtype": ("float8_e5m2", "float8_e4m3fn"), "k_scale": [0.013, 7.0, 1e-3], "v_scale": 0.3},
        {"dtype": ("int8", "int4"), "v_scale": [0.013, 7.0, 100.0]},
    ],
    ids=["dynamic", "static", "floats", "dynamic float8", "static float8", "static int4"],
)
def test_writes_and_reads_give_the_bits_of_the_cpu(cuda, rng, options, given, dim):
    rows, slots = awkward_rows(rng, (7, 3, dim), given), [9, 2, 4, 11, -1, 0, 7]
    on_host, on_gpu = numkv.PagedCache.allocate(4, 3, 3, dim, **options), cuda.allocate(4, 3, 3, dim, **options)
    numkv.write_kv(rows, rows[::-1], on_host, slots, pad_slot=-1)
    numkv.write_kv(cuda.put(rows), cuda.put(rows[::-1]), on_gpu, slots, pad_slot=-1)
    results = (
        (cache.key_cache, cache.value_cache, *numkv.read_kv(cache, np.arange(11, 0, -1))) for cache in (on_gpu, on_host)
    )
    for on_device, expected in zip(*results, strict=True):
        actual = cuda.get(on_device)
        numbers = ~np.isnan(expected.astype(np.float32))  # The payload of a converted NaN is the hardware's choice.
        assert_same_bits(actual[numbers], expected[numbers])
        assert np.isnan(actual[~numbers].astype(np.float32)).all()


@pytest.mark.parametrize(
    ("dim", "layout"), [(5, "HND"), (24, "NHD"), (48, "NZ"), (96, "HND"), (100, "NHD"), (264, "HND"), (576, "NZ")]
)
@pytest.mark.parametrize("given", INPUT_FLOATS)
def test_rotated_int4_is_decoded_as_on_the_cpu_and_encoded_as_well(cuda, rng, given, dim, layout):
    rows, slots = awkward_rows(rng, (7, 3, dim), given), [9, 2, 4, 11, 5, 0, 7]
    rows[1, 0] = 1  # The errors of subnormal rows are not relative.
    options = {"dtype": "int4", "layout": layout}
    on_host, copied = (numkv.PagedCache.allocate(4, 3, 3, dim, **options) for _ in range(2))
    on_gpu = cuda.allocate(4, 3, 3, dim, **options)
    numkv.write_kv(rows, rows, on_host, slots)
    numkv.write_kv(cuda.put(rows), cuda.put(rows), on_gpu, slots)
    numkv.copy_blocks(on_gpu, range(4), range(4), target=copied)
    actual = cuda.get(numkv.read_kv(on_gpu, slots)[1])
    same_bytes, own_bytes = (numkv.read_kv(cache, slots)[1] for cache in (copied, on_host))
    spoilt = np.isnan(own_bytes)
    assert_array_equal(np.isnan(actual), spoilt)
    assert_array_equal(np.isnan(same_bytes), spoilt)

    def norms(difference):
        return np.linalg.norm(np.where(spoilt, 0, difference), axis=-1)

    exact = np.where(spoilt, 0, rows.astype(np.float64))
    assert (norms(actual - same_bytes) <= 1e-6 * norms(exact)).all()
    # A sum in another order can round a step or a zero the other way, by a unit in bfloat16's last place.
    assert (norms(actual - exact) <= norms(own_bytes - exact) + 2**-7 * norms(exact)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float64_is_rounded_once(cuda, dtype):
    below = np.arange(0, 0x7B00, 251, dtype=np.uint16)
    lower, upper = ((below + np.uint16(step)).view(dtype) for step in (0, 1))
    ties = (lower.astype(np.float64) + upper.astype(np.float64)) / 2
    rows = np.array([[np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)]])
    expected = np.array([[lower, np.where(below % 2, upper, lower), upper]])
    cache = cuda.allocate(1, 1, 3, len(ties), dtype=dtype)
    numkv.write_kv(cuda.put(rows), cuda.put(-rows), cache, [0])
    key, value = map(cuda.get, numkv.read_kv(cache, [0]))
    assert_same_bits(key, expected)
    assert_same_bits(value, -expected)


def test_a_plane_that_needs_no_conversion_keeps_its_bits_beside_one_that_does(cuda, rng):
    key, cache = np.full((2, 1, 16), 0xFE01, np.uint16).view(np.float16), cuda.allocate(1, 2, 1, 16)
    numkv.write_kv(cuda.put(key), cuda.put(normal(rng, key.shape)), cache, [0, 1])
    assert_same_bits(cuda.get(numkv.read_kv(cache, [0, 1])[0]), key)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rotary_dim", "dim"), [(16, 24), (48, 48), (64, 128), (6, 9)])
@pytest.mark.parametrize(("dtype", "tables_dtype"), [*zip(FLOATS, FLOATS[1:] + FLOATS[:1], strict=True)])
def test_rope_with_tables_of_any_format(cuda, rng, dtype, tables_dtype, rotary_dim, dim, interleaved):
    x, positions = normal(rng, (5, 3, dim), dtype), rng.integers(0, 50, 5)
    tables = [table.astype(tables_dtype) for table in numkv.rope_tables(rotary_dim, 50)]
    result = numkv.apply_rope(cuda.put(x), positions, *map(cuda.put, tables), interleaved=interleaved)
    expected = reference.apply_rope(x, positions, *tables, interleaved=interleaved)
    assert_rows_close(cuda.get(result), expected, ACCURACY[dtype])
    assert_same_bits(cuda.get(result)[..., rotary_dim:], x[..., rotary_dim:])


@pytest.mark.parametrize("views", [("contiguous",) * 3, ("reversed", "unaligned", "fortran")], ids=["aligned", "mixed"])
@pytest.mark.parametrize("dim", [8, 24, 136])
@pytest.mark.parametrize("dtype", INPUT_FLOATS)
def test_merge_of_an_odd_number_of_parts_and_packs(cuda, rng, dtype, dim, views):
    memory = Memory(cuda)
    outputs, lses = normal(rng, (3, 5, 3, dim), dtype), 3 * normal(rng, (3, 5, 3))
    outputs[2, 0], lses[2, 0] = np.nan, -np.inf
    placed = ([memory.place(*pair).device for pair in zip(parts, views, strict=True)] for parts in (outputs, lses))
    out, lse = map(cuda.get, numkv.merge_attention(*placed))
    expected, expected_lse = reference.merge_attention(outputs, lses)
    assert_rows_close(out, expected, ACCURACY[dtype])
    assert_lse_close(lse, expected_lse, ACCURACY["float32"])


@pytest.mark.parametrize("given", ["float16", "float32"])
def test_slots_and_offsets_past_32_bits(interpreted, rng, given):
    """The cache claims 2**31 blocks, of which only the last two are backed by memory."""
    blocks, backing = 2**31, interpreted.put(np.zeros((2, 2, 3, 1, 16), np.float16))
    start = backing.address - (blocks - 2) * backing.strides[0]
    pool = DeviceArray(backing.memory, start, (blocks, *backing.shape[1:]), backing.strides, backing.dtype)
    rows = normal(rng, (2, 2, 1, 16), given)
    numkv.write_kv(*interpreted.put(rows), numkv.PagedCache(pool[:, 0], pool[:, 1]), [3 * blocks - 1, 3 * blocks - 6])
    assert_same_bits(interpreted.get(backing)[[1, 0], :, [2, 0]].swapaxes(0, 1), rows.astype(np.float16))


@kernel(threads=32)
def divide_each(numbers: Address, by: Divisor):
    address = numbers + 16 * ptx.thread_index()
    quotient, remainder = split(ptx.load_i64_nc(address), by)
    ptx.store128(address + 512, (u32(quotient), u32(quotient >> 32), u32(remainder), u32(remainder >> 32)))


@pytest.mark.parametrize("value", [1, 2, 3, 7, 16, 641, 2**31 - 1, 2**32 + 1, 2**62 + 1])
def test_division_by_a_reciprocal_is_exact_for_63_bits(cuda, rng, value):
    last_multiple = (2**63 - 1) // value * value
    numbers = np.array(
        [0, value - 1, value, last_multiple - 1, last_multiple, 2**63 - 1, *rng.integers(2**63, size=26)]
    )
    pairs = cuda.put(np.tile(numbers[:, None], (2, 2)))
    launch_kernel(divide_each, 1, 0, 0, pairs.address, divisor(value))
    assert_array_equal(cuda.get(pairs)[32:].T, np.divmod(numbers, value))
