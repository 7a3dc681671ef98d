"""The interpreter is one reading of the PTX manual. On a GPU, this compares what it computes with the hardware.

Without one, the interpreter stands on both sides, which shows only that it knows every instruction.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from support.cuda_backend import cuda_backend
from support.ptx import launch

from numkv.core.formats import FLOAT8_E4M3, FLOAT8_E5M2, INT8
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device, kernel
from numkv.cuda.compiler.loops import loop
from numkv.cuda.compiler.scalars import Address, Int32, f32, i32, i64, u32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.formats.codecs import CODECS
from numkv.cuda.formats.division import divide_each
from numkv.cuda.formats.packs import encode_float32
from numkv.cuda.runtime import driver

pytestmark = [pytest.mark.cuda, pytest.mark.hardware]

ROWS = 4096
as_float, as_bits = ptx.bits_to_float, ptx.float_to_bits
unpack_int8, pack_int8, _ = CODECS[INT8]
_, pack_e4m3, widen_e4m3 = CODECS[FLOAT8_E4M3]
pack_e5m2 = CODECS[FLOAT8_E5M2].pack


@device
def joined(low, high):
    return i64(high) << 32 | i64(low)


@device
def halves(number):
    return u32(number), u32(number >> 32)


@device
def bits_of(pair):
    return as_bits(pair[0]), as_bits(pair[1])


# Each makes two words of three.
INTEGERS = {
    "pack_f16": lambda a, b, c: (ptx.pack_f16(as_float(a), as_float(b)), 0),
    "pack_bf16": lambda a, b, c: (ptx.pack_bf16(as_float(a), as_float(b)), 0),
    "pack_int8": lambda a, b, c: (pack_int8(as_float(a), as_float(b), as_float(c), f32(0)), 0),
    "pack_e4m3": lambda a, b, c: (pack_e4m3(as_float(a), as_float(b), as_float(c), f32(0)), 0),
    "pack_e5m2": lambda a, b, c: (pack_e5m2(as_float(a), as_float(b), as_float(c), f32(0)), 0),
    "widen_e4m3": lambda a, b, c: (widen_e4m3(a, 0), widen_e4m3(a, 1)),
    "round_to_i32": lambda a, b, c: (ptx.round_to_i32(as_float(a)), 0),
    "push_nibbles": lambda a, b, c: (ptx.push_nibbles(i32(a) >> 26, i32(b) >> (c & 31), c), 0),
    "permute_bytes": lambda a, b, c: (ptx.permute_bytes(a, b, c), 0),
    "and_or": lambda a, b, c: (ptx.and_or(a, b, c), 0),
    "multiply_high": lambda a, b, c: halves(ptx.multiply_high(joined(a, b), joined(c, a))),
    "divmod32": lambda a, b, c: ptx.divmod32(a >> 1, b >> 1 >> (c & 31) | 1),
    "fma_f16x2": lambda a, b, c: (ptx.fma_f16x2(a, b, c), ptx.fma_f16x2(a & 0x000F00F0, b, c)),
    "shuffles": lambda a, b, c: (ptx.shuffle_xor_i32(a, b), ptx.shuffle_from_i32(a, c)),
    "ballot": lambda a, b, c: (ptx.ballot(a & 1), 0),
}
FLOATS = {
    "unpack_f16": lambda a, b, c: bits_of(ptx.unpack_f16(a)),
    "unpack_int8": lambda a, b, c: bits_of(unpack_int8(a)),
    "narrow_f64": lambda a, b, c: (as_bits(ptx.narrow_f64(a, b)), 0),
    "narrow_f64_both_ways": lambda a, b, c: bits_of((ptx.narrow_f64_down(a, b), ptx.narrow_f64_up(a, b))),
    "divide_and_multiply": lambda a, b, c: bits_of(
        (ptx.divide(as_float(a), as_float(b)), ptx.multiply(as_float(a), as_float(b)))
    ),
    "fma_and_fabs": lambda a, b, c: bits_of((ptx.fma(as_float(a), as_float(b), as_float(c)), ptx.fabs(as_float(a)))),
    "fmin_and_fmax": lambda a, b, c: bits_of((ptx.fmin(as_float(a), as_float(b)), ptx.fmax(as_float(a), as_float(b)))),
}
APPROXIMATE = {
    "exp2_and_reciprocal": lambda a, b, c: bits_of((ptx.exp2(as_float(a)), ptx.reciprocal(as_float(b)))),
    "log2": lambda a, b, c: (as_bits(ptx.log2(as_float(a))), 0),
}


def awkward_words():
    """Any bits, everyday floats, ties of the narrow formats, and every pair of special values."""
    rng, quarter = np.random.default_rng(0), (ROWS // 4, 4)
    special = np.float32(
        [0, np.inf, np.nan, 1e-45, 1e-38, 0.5, 1, 127.5, 448, 464, 57344, 61440, 65520, 2**31, 3e38, 6]
    )
    special = np.concatenate([special, -special])
    pairs = np.stack([special.repeat(32), np.tile(special, 32), *rng.choice(special, (2, 1024))], axis=1)
    everyday = (rng.standard_normal(quarter) * np.exp2(rng.integers(-20, 16, quarter))).astype(np.float32).view("u4")
    dropped = rng.choice(np.uint32([12, 15, 19, 20]), quarter)
    return np.concatenate(
        [rng.integers(2**32, size=quarter, dtype="u4"), everyday, everyday >> dropped << dropped, pairs.view("u4")]
    )


def on_both(function, inputs, shape, grid):
    """The words that a kernel gives on the GPU, and on the interpreter for the same target."""
    with cuda_backend() as backend:
        capability, results = driver.capability(), [_run(backend, function, inputs, shape, grid)]
    with cuda_backend(interpreted=True, capability=capability) as backend:
        return *results, _run(backend, function, inputs, shape, grid)


def _run(backend, function, inputs, shape, grid):
    source, target = backend.put(inputs), backend.put(np.zeros(shape, np.uint32))
    launch(function, grid, 0, 0, source.address, target.address)
    return backend.get(target)


@pytest.mark.parametrize("name", INTEGERS | FLOATS | APPROXIMATE)
def test_the_interpreter_computes_what_the_gpu_does(name):
    body = device((INTEGERS | FLOATS | APPROXIMATE)[name])

    @kernel(threads=128, name=name)
    def apply(source: Address, target: Address):
        row = ptx.block_x() * 128 + ptx.thread_index()
        a, b, c, _ = ptx.load128(source + row * 16)
        first, second = body(a, b, c)
        ptx.store64(target + row * 8, (u32(first), u32(second)))

    actual, expected = on_both(apply, awkward_words(), (ROWS, 2), ROWS // 128)
    assert expected.any()
    if name in APPROXIMATE:
        assert_allclose(actual.view("f4"), expected.view("f4"), rtol=2**-21, atol=2**-22 if name == "log2" else 0)
    else:
        numbers = ~np.isnan(expected.view("f4")) | (name in INTEGERS)  # A NaN's payload is the hardware's choice.
        assert_array_equal(actual[numbers], expected[numbers])
        assert np.isnan(actual.view("f4")[~numbers]).all()


@pytest.mark.parametrize(("name", "dtype", "size"), [("f16", "f2", 1), ("f16", "f2", 2**-15), ("bf16", bfloat16, 1)])
def test_tensor_cores_round_little_worse_than_the_interpreter(cuda, name, dtype, size):
    if driver.capability() < (8, 0):
        pytest.skip("no kernel uses the tensor cores of sm_75")
    mma = getattr(ptx, f"mma_{name}")

    @kernel(threads=32)
    def multiply(source: Address, target: Address):
        row = ptx.block_x() * 32 + ptx.thread_index()
        sums = mma(ptx.load128(source + row * 32), ptx.load64(source + row * 32 + 16), (f32(0), f32(0), f32(0), f32(0)))
        ptx.store128(target + row * 16, encode_float32(sums))

    operands = np.random.default_rng(0).standard_normal((256, 16)) * np.repeat([size, 1], 8)
    actual, expected = on_both(multiply, operands.astype(dtype), (256, 4), 8)
    assert_allclose(actual.view("f4"), expected.view("f4"), rtol=0, atol=16 * 2**-20 * size)
    assert expected.view("f4").std() > 3 * size


@kernel(threads=128)
def count_wrong_quotients(wrong: Address, rounds: Int32):
    """Divisors have random bits, or nearly all ones or zeros. Half of the quotients lie next to a tie."""
    thread = ptx.block_x() * 128 + ptx.thread_index()
    state, count = i64(thread) * 0x2545F4914F6CDD1D + 1, 0
    for turn in loop(rounds):
        state = state * 6364136223846793005 + 1442695040888963407
        a, b = u32(state >> 41 & 0x7FFFFF), u32(state >> 18 & 0x7FFFFF)
        divisor = as_float((100 + thread % 50 << 23) + (b if turn & 6 else b | 0x7FFFF0 if turn & 8 else b & 15))
        near = as_float(0x3F800000 | a)
        value = ptx.fma(near, divisor, divisor * f32(2.0**-24)) if turn & 1 else near
        values = tile(1, value)
        divide_each(values, divisor, value)
        count += as_bits(values[0]) != as_bits(ptx.divide(value, divisor))
    ptx.store32(wrong + 4 * thread, count + 1)


def test_a_shared_reciprocal_gives_the_bits_of_division(cuda):
    blocks, rounds = cuda.size(4096, 64), cuda.size(2**14, 64)
    wrong = cuda.put(np.zeros(128 * blocks, np.uint32))
    launch(count_wrong_quotients, blocks, 0, 0, wrong.address, rounds)
    assert_array_equal(cuda.get(wrong), 1)
