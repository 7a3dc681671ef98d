"""Every intrinsic, compiled and then executed: on a GPU if there is one, and otherwise on the PTX interpreter."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_backend import cuda_backend
from support.ptx import assemble, float64_arithmetic, launch

from numkv.core.formats import INT8
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device, kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Int32, f32, i32, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codecs import CODECS
from numkv.cuda.runtime import driver

pytestmark = pytest.mark.cuda

LANES = np.arange(32)
HALF_TYPES = {"f16": np.float16, "bf16": bfloat16}


@pytest.fixture
def gpu(cuda):
    return cuda


def run(gpu, function, *args, grid=1, shared_bytes=0):
    """Launch with the arrays copied in and back out. The real assembler must accept the kernel too."""
    assert assemble(function.ptx(driver.capability())).spill_bytes == 0
    copies = [gpu.put(arg.copy()) if isinstance(arg, np.ndarray) else arg for arg in args]
    launch(function, grid, shared_bytes, 0, *(getattr(copy, "address", copy) for copy in copies))
    for arg, copy in zip(args, copies, strict=True):
        if isinstance(arg, np.ndarray):
            arg[...] = gpu.get(copy)


def random_words(*shape):
    return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)


def per_lane(gpu, body, rows, dtype):
    """`body` maps four words of `rows` to four words of the result."""
    helper = device(body)

    @kernel(threads=32)
    def apply(source: Address, target: Address):
        offset = (ptx.block_x() * 32 + ptx.thread_index()) * 16
        a, b, c, d = ptx.load128(source + offset)
        ptx.store128(target + offset, helper(a, b, c, d))

    result = np.zeros((len(rows), 16), np.uint8).view(dtype)
    run(gpu, apply, rows, result, grid=len(rows) // 32)
    return result


def test_threads_know_where_they_are(gpu):
    @kernel(threads=64)
    def locate(out: Address):
        block = ptx.block_y() * 4 + ptx.block_x()
        where = (ptx.lane_index(), ptx.block_x(), ptx.block_y(), ptx.thread_index())
        ptx.store128(out + (block * 64 + ptx.thread_index()) * 16, where)

    out = np.zeros((5, 4, 64, 4), np.uint32)
    run(gpu, locate, out, grid=(4, 5))
    y, x, thread = np.indices(out.shape[:3])
    np.testing.assert_array_equal(out, np.stack([thread % 32, x, y, thread], axis=-1))


@device
def store_i64(address, number):
    ptx.store64(address, (u32(number), u32(number >> 32)))


@pytest.mark.parametrize(
    ("loaded", "store", "size"),
    [
        *((f"load{8 * size}", getattr(ptx, f"store{8 * size}"), size) for size in (1, 2, 4, 8, 16)),
        *((f"load{8 * size}_nc", getattr(ptx, f"store{8 * size}"), size) for size in (1, 4, 8, 16)),
        ("load_i32_nc", ptx.store32, 4),
        ("load_i64_nc", store_i64, 8),
        ("load_f32", ptx.store_f32, 4),
        ("load_f32_nc", ptx.store_f32, 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_global_loads_and_stores_copy_bits(gpu, loaded, store, size):
    load = getattr(ptx, loaded)

    @kernel(threads=32)
    def reverse(source: Address, target: Address):
        store(target + ptx.thread_index() * size, load(source + (31 - ptx.thread_index()) * size))

    source = random_words(8 * size).view(np.uint8).reshape(32, size)
    target = np.zeros_like(source)
    run(gpu, reverse, source, target)
    np.testing.assert_array_equal(target, source[::-1])


@pytest.mark.parametrize(("name", "size"), [("32", 4), ("64", 8), ("128", 16), ("_f32", 4)])
def test_shared_loads_and_stores_copy_bits(gpu, name, size):
    load, store, shared_load, shared_store = (
        getattr(ptx, verb + name) for verb in ("load", "store", "shared_load", "shared_store")
    )

    @kernel(threads=64)
    def reverse(data: Address):
        offset = ptx.thread_index() * size
        shared_store(ptx.shared_base() + offset, load(data + offset))
        ptx.sync_block()
        store(data + offset, shared_load(ptx.shared_base() + 63 * size - offset))

    source = random_words(16 * size).view(np.uint8).reshape(64, size)
    data = source.copy()
    run(gpu, reverse, data, shared_bytes=64 * size)
    np.testing.assert_array_equal(data, source[::-1])


def test_halves_and_float_vectors_cross_shared_memory(gpu):
    @kernel(threads=32)
    def reverse(data: Address):
        own, other = ptx.lane_index() * 16, (31 - ptx.lane_index()) * 16
        for half in unroll(0, 16, 2):
            ptx.shared_store16(ptx.shared_base() + 1024 + own + half, ptx.load16(data + own + half))
            ptx.shared_store16(ptx.shared_base() + own + half, ptx.shared_load16(ptx.shared_base() + 1024 + own + half))
        ptx.shared_store_f32x4(ptx.shared_base() + 512 + other, ptx.shared_load_f32x4(ptx.shared_base() + own))
        ptx.sync_warp()
        ptx.store128(data + own, ptx.shared_load128(ptx.shared_base() + 512 + own))

    data = random_words(32, 4)
    run(gpu, reverse, data, shared_bytes=1536)
    np.testing.assert_array_equal(data, random_words(32, 4)[::-1])


def test_asynchronous_copies_fill_with_zeros_and_read_no_further(gpu):
    @kernel(threads=32)
    def pad(source: Address, available: Int32, target: Address):
        offset = ptx.thread_index() * 16
        inside = offset if offset < available else 0
        ptx.copy_async16(ptx.shared_base() + offset, source + inside, min(max(available - offset, 0), 16))
        ptx.commit_copies()
        ptx.wait_copies(0)
        ptx.store128(target + offset, ptx.shared_load128(ptx.shared_base() + offset))

    source, target = np.arange(1, 71, dtype=np.uint8), np.ones(512, np.uint8)
    run(gpu, pad, source, 70, target, shared_bytes=512)
    np.testing.assert_array_equal(target, np.pad(source, (0, 512 - 70)))


def test_shuffles_stay_inside_their_warp(gpu):
    def shuffles(a, b, c, d):
        crossed = ptx.shuffle_xor(ptx.bits_to_float(a), 5)
        broadcast = ptx.shuffle_from(ptx.bits_to_float(b), 7)
        rotated = ptx.shuffle_from_i32(d, ptx.lane_index() + 1)
        return ptx.float_to_bits(crossed), ptx.float_to_bits(broadcast), ptx.shuffle_xor_i32(c, 16), rotated

    rows = random_words(2, 32, 4)
    expected = [rows[:, source, i] for i, source in enumerate([LANES ^ 5, [7] * 32, LANES ^ 16, (LANES + 1) % 32])]
    result = per_lane(gpu, shuffles, rows.reshape(64, 4), np.uint32)
    np.testing.assert_array_equal(result.reshape(rows.shape), np.stack(expected, axis=-1))


def test_votes(gpu):
    def votes(a, b, c, d):
        return ptx.ballot(a), i32(ptx.any_lane(a != 0)), i32(not ptx.any_lane(a == 0)), 0

    rows = np.zeros((96, 4), np.uint32)
    rows[[35, 63, *range(64, 96)], 0] = 1
    expected = np.repeat([[0, 0, 0, 0], [0x80000008, 1, 0, 0], [0xFFFFFFFF, 1, 1, 0]], 32, axis=0)
    np.testing.assert_array_equal(per_lane(gpu, votes, rows, np.uint32), expected)


@pytest.mark.parametrize("name", HALF_TYPES)
def test_halves_pack_and_unpack(gpu, name):
    pack, unpack = getattr(ptx, f"pack_{name}"), getattr(ptx, f"unpack_{name}")

    def convert(a, b, c, d):
        word = pack(ptx.bits_to_float(a), ptx.bits_to_float(b))
        low, high = unpack(word)
        return ptx.float_to_bits(low), ptx.float_to_bits(high), word, ptx.fma_f16x2(word, word, pack(f32(1), f32(-2)))

    rows = np.random.default_rng(0).standard_normal((32, 4)).astype(np.float32)
    rows[:4, :2] = [[1 + 2**-11, 1 + 3 * 2**-11], [1 + 2**-8, 1 + 3 * 2**-8], [-np.inf, 1e-7], [-0.0, 200]]
    halves = rows[:, :2].astype(HALF_TYPES[name])
    result = per_lane(gpu, convert, rows, HALF_TYPES[name])
    assert result[:, :4].tobytes() == halves.astype(np.float32).tobytes()
    assert result[:, 4:6].tobytes() == halves.tobytes()
    if name == "f16":
        assert result[:, 6:].tobytes() == (halves.astype(float) ** 2 + [1, -2]).astype(halves.dtype).tobytes()


def test_pairs_of_halves_lose_and_change_their_signs(gpu):
    def signs(a, b, c, d):
        return ptx.abs_f16x2(a), ptx.abs_f16x2(b), ptx.negate_f16x2(c), ptx.negate_f16x2(d)

    rows = np.random.default_rng(0).standard_normal((32, 8)).astype(np.float16)
    rows[:4] = np.array([0, -0.0, -6e-8, -np.inf])[:, None]
    assert per_lane(gpu, signs, rows, np.float16).tobytes() == np.hstack([abs(rows[:, :4]), -rows[:, 4:]]).tobytes()


def test_int8_rounds_to_even_and_saturates_symmetrically(gpu):
    unpack, pack, _ = CODECS[INT8]

    def round_trip(a, b, c, d):
        word = pack(ptx.bits_to_float(a), ptx.bits_to_float(b), ptx.bits_to_float(c), ptx.bits_to_float(d))
        w, x, y, z = unpack(word)
        return ptx.float_to_bits(w), ptx.float_to_bits(x), ptx.float_to_bits(y), ptx.float_to_bits(z)

    values = np.arange(-160, 160, 0.5, dtype=np.float32)
    values[:4] = [np.nan, np.inf, -np.inf, 1e30]
    result = per_lane(gpu, round_trip, values.reshape(-1, 4), np.float32)
    np.testing.assert_array_equal(result.ravel(), np.nan_to_num(np.rint(values).clip(-127, 127)))


def test_float_arithmetic(gpu):
    @kernel(threads=32)
    def compute(source: Address, target: Address):
        lane = ptx.lane_index()
        x, y = ptx.load_f32(source + lane * 4), ptx.load_f32(source + 128 + lane * 4)
        results = (
            ptx.exp2(x),
            ptx.log2(ptx.fabs(x)),
            ptx.reciprocal(x),
            ptx.divide(x, y),
            ptx.fmax(x, y),
            ptx.fmin(x, y),
            ptx.fma(x, y, -ptx.multiply(x, y)),
        )
        for i in unroll(7):
            ptx.store_f32(target + i * 128 + lane * 4, results[i])

    source, target = np.random.default_rng(0).standard_normal((2, 32)).astype(np.float32), np.zeros((7, 32), np.float32)
    source[1, 0] = np.nan
    run(gpu, compute, source, target)
    x, y = source.astype(float)
    residual = x * y - (x * y).astype(np.float32)
    expected = [2**x, np.log2(abs(x)), 1 / x, x / y, np.fmax(x, y), np.fmin(x, y), residual]
    np.testing.assert_allclose(target, expected, rtol=1e-6)


def test_division_in_32_bits_and_in_pythons_way(gpu):
    def divide(a, b, c, d):
        quotient, remainder = ptx.divmod32(a, b)
        return quotient, remainder, i32(c) // i32(d), i32(c) % 7

    rows = random_words(32, 4).view(np.int32) >> np.array([0, 20, 0, 20], np.int32) | 1
    rows[:, :2] = abs(rows[:, :2])
    a, b, c, d = rows.T
    np.testing.assert_array_equal(per_lane(gpu, divide, rows, np.int32).T, [a // b, a % b, c // d, c % 7])


@pytest.mark.parametrize("transposed", [False, True])
def test_matrix_loads_follow_the_manual(gpu, transposed):
    load_matrices = ptx.load_matrices_transposed if transposed else ptx.load_matrices

    def through_shared(source: Address, target: Address):
        lane = ptx.lane_index()
        ptx.shared_store128(ptx.shared_base() + (31 - lane) * 16, ptx.load128(source + lane * 16))
        ptx.sync_warp()
        ptx.store128(target + lane * 16, load_matrices(ptx.shared_base() + (31 - lane) * 16))

    matrices, fragments = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), np.zeros((32, 4, 2), np.uint16)
    run(gpu, kernel(threads=32)(through_shared), matrices, fragments, shared_bytes=512)
    lane, matrix, half = np.indices(fragments.shape)
    row, column = lane // 4, lane % 4 * 2 + half
    np.testing.assert_array_equal(fragments, matrices[(matrix, column, row) if transposed else (matrix, row, column)])


@pytest.mark.parametrize("name", HALF_TYPES)
def test_mma_fragments_follow_the_manual(gpu, name):
    mma = getattr(ptx, f"mma_{name}")

    @kernel(threads=32)
    def multiply(a: Address, b: Address, c: Address):
        lane = ptx.lane_index()
        sums = tile(4, f32(0))
        for i in unroll(4):
            sums[i] = ptx.load_f32(c + lane * 16 + i * 4)
        sums[()] = mma(ptx.load128(a + lane * 16), ptx.load64(b + lane * 8), sums[()])
        for i in unroll(4):
            ptx.store_f32(c + lane * 16 + i * 4, sums[i])

    a, b, c = (np.random.default_rng(size).integers(-9, 9, (16, n)) for size, n in enumerate((16, 8, 8)))
    # Element i of each lane's fragment, from "Matrix Fragments for mma.m16n8k16 with floating point type".
    group, pair, i = LANES[:, None] >> 2, LANES[:, None] % 4 * 2, np.arange(8)
    in_a = np.where((i < 2) | ((i >= 4) & (i < 6)), group, group + 8), pair + (i & 1) + 8 * (i >= 4)
    i = np.arange(4)
    in_b = pair + (i & 1) + 8 * (i >= 2), group
    in_c = group + 8 * (i >= 2), pair + (i & 1)
    result = c[in_c].astype(np.float32)
    run(gpu, multiply, a[in_a].astype(HALF_TYPES[name]), b[in_b].astype(HALF_TYPES[name]), result)
    np.testing.assert_array_equal(result, (a @ b + c)[in_c])


SIDE, ROW_BYTES = 64, 128
TILE_BYTES = SIDE * ROW_BYTES


@device
def swizzled(base, row, chunk):
    return i32(base + row * ROW_BYTES + (chunk ^ row & 7) * 16)


@device
def fetch_tile(target, source, row_stride):
    for index in unroll(0, SIDE * 8, 128):
        row, chunk = ptx.divmod32(index + ptx.thread_index(), 8)
        ptx.copy_async16(swizzled(target, row, chunk), source + row * row_stride + chunk * 16, 16)


@functools.cache
def gemm(name):
    """c[64 * blocks, 64] = a[64 * blocks, depth] @ b[depth, 64], double-buffered."""
    mma = getattr(ptx, f"mma_{name}")

    @kernel(threads=128, name=f"gemm_{name}")
    def multiply(a: Address, b: Address, c: Address, depth: Int32):
        warp, lane = ptx.divmod32(ptx.thread_index(), 32)
        rows = a + ptx.block_x() * SIDE * depth * 2
        sums = tile(8, 4, f32(0))
        for start in loop(-SIDE, depth, SIDE):
            current = ptx.shared_base() + (start >> 6 & 1) * 2 * TILE_BYTES
            following = ptx.shared_base() + (~start >> 6 & 1) * 2 * TILE_BYTES
            if start + SIDE < depth:
                fetch_tile(following, rows + (start + SIDE) * 2, depth * 2)
                fetch_tile(following + TILE_BYTES, b + (start + SIDE) * ROW_BYTES, ROW_BYTES)
            ptx.commit_copies()
            ptx.wait_copies(1)
            ptx.sync_block()
            if start >= 0:
                for k in unroll(4):
                    left = ptx.load_matrices(swizzled(current, warp * 16 + (lane & 15), 2 * k + (lane >> 4)))
                    for n in unroll(0, 8, 2):
                        address = swizzled(current + TILE_BYTES, k * 16 + (lane & 15), n + (lane >> 4))
                        right = ptx.load_matrices_transposed(address)
                        sums[n] = mma(left, right[:2], sums[n])
                        sums[n + 1] = mma(left, right[2:], sums[n + 1])
            ptx.sync_block()
        for n in unroll(8):
            for i in unroll(4):
                row = ptx.block_x() * SIDE + warp * 16 + (lane >> 2) + 8 * (i >> 1)
                ptx.store_f32(c + (row * SIDE + n * 8 + (lane & 3) * 2 + (i & 1)) * 4, sums[n, i])

    return multiply


@pytest.mark.parametrize(("name", "capability"), [("f16", (8, 0)), ("bf16", (9, 0))])
def test_a_pipelined_tensor_core_gemm_stays_in_registers(name, capability):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(HALF_TYPES[name]) for shape in ((192, 256), (256, 64)))
    c = np.zeros((192, 64), np.float32)
    with cuda_backend(interpreted=True, capability=capability) as backend:
        gpu, backend.gpu.profile = backend.gpu, True
        run(backend, gemm(name), a, b, c, 256, grid=3, shared_bytes=4 * TILE_BYTES)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-4)
    assert gpu.launches[0].count("mma") == 32 * (192 // 16) * (64 // 8) * (256 // 16)
    assert gpu.launches[0].worst_bank_conflict() == 1
    assert assemble(gemm(name).ptx(capability)).stack_bytes == 0
    assert not float64_arithmetic(gemm(name).ptx(capability))
