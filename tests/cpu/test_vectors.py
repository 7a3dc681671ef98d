"""The vector layer and the codecs, on this processor and with the vectors of others."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
from support.processes import run
from support.values import BFLOAT16, assert_same_bits

import numkv
from numkv.cpu.compiler.jit import compile_entry
from numkv.cpu.compiler.structs import Floats
from numkv.cpu.compiler.target import LANES, VECTOR_UNIT
from numkv.cpu.simd.lanewise import exp, tanh
from numkv.cpu.simd.tiles import load, store

x86_only = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86 processors")


def converted(values, dtype):
    """`values` as a cache of `dtype` stores them, through whole vectors and one channel at a time."""
    results = []
    for dim in 16, 1:
        rows = values.reshape(-1, 1, dim)
        cache = numkv.PagedCache.allocate(1, len(rows), 1, dim, dtype=dtype)
        numkv.write_kv(rows, rows, cache, np.arange(len(rows)))
        results.append(cache.key_cache.ravel())
    return results


def assert_same_numbers(actual, expected):
    nan = np.isnan(expected.astype(np.float32))
    assert (np.isnan(actual.astype(np.float32)) == nan).all()
    assert_same_bits(actual[~nan], expected[~nan])


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_every_16_bit_value_converts_as_numpy_does(dtype):
    with np.errstate(all="ignore"):
        stored = np.arange(2**16, dtype=np.uint16).view(dtype)
        exact = stored.astype(np.float32)
        ties = (exact + (np.roll(exact, -1).astype(np.float64) - exact) / 2).astype(np.float32)
        edges = np.resize(np.array([65519.996, 65520, 1e10, 3.4e38, -3.4e38, 1e-45], np.float32), 16)
        floats = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), edges])
        for actual in converted(stored, "float32"):
            assert_same_numbers(actual, exact)
        for actual in converted(floats, dtype):
            assert_same_numbers(actual, floats.astype(dtype))


def exp_and_tanh(x: Floats, count: int, exps: Floats, tanhs: Floats) -> None:
    for at in range(0, count, LANES):
        store(exps + at, exp(load(x + at)))
        store(tanhs + at, tanh(load(x + at)))


def test_exp_and_tanh_are_accurate_to_a_few_roundings():
    x = -np.geomspace(1e-30, 87, 2**16).astype(np.float32)
    x[:5] = 0, -88, -3e38, -np.inf, np.nan
    exps, tanhs = np.empty((2, len(x)), np.float32)
    compile_entry(exp_and_tanh)(x, len(x), exps, tanhs)
    np.testing.assert_array_equal(exps[:5], [1, 0, 0, 0, np.nan])
    np.testing.assert_allclose(exps[5:], np.exp(x[5:].astype(float)), rtol=3e-7)
    np.testing.assert_allclose(tanhs, np.tanh(x.astype(float)), rtol=1e-6)
    compile_entry(exp_and_tanh)(-x, len(x), exps, tanhs)
    np.testing.assert_allclose(tanhs, np.tanh(-x.astype(float)), rtol=1e-6)


# LLVM splits vectors that are wider than the processor's, so any tile shape runs anywhere.
WITH_SHAPE = """
    import sys, pytest
    from numkv.cpu.compiler import target
    target.LANES, target.REGISTERS = {shape} or (target.LANES, target.REGISTERS)
    sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-m", "not cuda", "-k", {chosen!r}, *{files}]))
"""
KERNEL_TESTS = (
    "(matches_the_reference and (float16 or int4 or rope)) or (every_group and (float16 or int8))"
    " or long_prompt_with_panels or does_not_overflow or 16_bit or tanh or every_float16 or every_byte"
)
SHAPES = {"AVX-512": (16, 32), "AVX2": (8, 16), "NEON": (4, 32)}


@pytest.mark.parametrize(
    ("shape", "variables"),
    [
        *(pytest.param(shape, {}, id=f"tiles of {unit}") for unit, shape in SHAPES.items() if unit != VECTOR_UNIT),
        pytest.param(None, {"NUMBA_CPU_NAME": "generic"}, id="generic processor"),
    ],
)
def test_the_kernels_are_right_with_other_vectors(shape, variables):
    names = "ops/test_attention ops/test_mass ops/test_rope paged/test_formats cpu/test_vectors cpu/test_integers"
    files = [str(Path(__file__).parents[1] / f"{name}.py") for name in names.split()]
    code = WITH_SHAPE.format(shape=shape, chosen=KERNEL_TESTS, files=files)
    assert int(re.search(r"(\d+) passed", run(code, **variables))[1]) > 10


ASSEMBLY = """
    from numkv.cpu.compiler import jit
    from numkv.cpu.compiler import target
    from numkv.cpu.attention.sweeps import key_sweep, value_sweep
    from numkv.core.formats import FLOAT16, INT8
    key_sweep[FLOAT16], key_sweep[INT8], value_sweep[FLOAT16]
    print(target.VECTOR_UNIT, *(result.library.get_asm_str() for result in jit.compiled.values()))
"""


@x86_only
@pytest.mark.parametrize(
    ("processor", "unit", "register"),
    [("icelake-server", "AVX-512", "zmm"), ("haswell", "AVX2", "ymm"), ("ivybridge", "AVX", "ymm")],
)
def test_decode_compiles_to_full_width_vector_instructions(tmp_path, processor, unit, register):
    output = run(ASSEMBLY, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=tmp_path)
    assert output.split()[0] == unit
    assert "prefetch" in output
    assert set(re.findall(r"(?:vfmadd\w+|vcvtph2ps)\s.*%([xyz]mm)\d+$", output, re.MULTILINE)) == {register}


PREFILL_ASSEMBLY = """
    from numkv.cpu.compiler import jit
    from numkv.cpu.attention.prefill import prefill
    jit.compile_address(prefill.worker)
    print(*(result.library.get_asm_str() for result in jit.compiled.values()))
"""


@x86_only
def test_prefill_compiles_to_the_dot_product_of_words_where_there_is_one(tmp_path):
    output = run(PREFILL_ASSEMBLY, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=tmp_path)
    assert len(re.findall(r"vpdpwssd\s.*%zmm", output)) >= 48
