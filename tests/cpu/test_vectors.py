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
from numkv.cpu.compiler.target import INSTRUCTION_SET, LANES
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


# LLVM splits vectors that are wider than the processor's, and a missing dot instruction is spelt out.
WITH_SET = """
    import sys, pytest
    from numkv.cpu.compiler import target
    target.INSTRUCTION_SET, target.LANES = {simulated} or (target.INSTRUCTION_SET, target.LANES)
    sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-m", "not cuda", "-k", {chosen!r}, *{files}]))
"""
KERNEL_TESTS = (
    "(matches_the_reference and (float16 or int4 or rope)) or (every_group and (float16 or int8))"
    " or test_integers or 16_bit or tanh or every_float16 or every_byte or test_rounded"
)
# Between them, they use every micro-kernel of their vectors.
SETS = {"AVX-512 BF16": 16, "AVX-512 VNNI": 16, "AVX2": 8, "NEON sdot": 4}


@pytest.mark.parametrize(
    ("simulated", "variables"),
    [
        *(pytest.param((name, lanes), {}, id=name) for name, lanes in SETS.items() if name != INSTRUCTION_SET),
        pytest.param(None, {"NUMBA_CPU_NAME": "generic"}, id="generic processor"),
    ],
)
def test_the_kernels_are_right_with_other_vectors(simulated, variables):
    names = "ops/test_attention ops/test_mass ops/test_rope paged/test_formats cpu/test_vectors cpu/test_integers"
    files = [str(Path(__file__).parents[1] / f"{name}.py") for name in [*names.split(), "cpu/test_rounded"]]
    code = WITH_SET.format(simulated=simulated, chosen=KERNEL_TESTS, files=files)
    assert int(re.search(r"(\d+) passed", run(code, **variables))[1]) > 10


ASSEMBLY = """
    import llvmlite.binding as llvm
    from numkv.cpu.compiler import jit, target
    from numkv.core.formats import FLOAT16, INT4, INT8
    from numkv.cpu.attention.micro_kernels import FLOATS, INTEGERS
    from numkv.cpu.attention.prefill import prefill
    from numkv.cpu.attention.sweeps import key_sweeps, value_sweeps
    {}
    print(target.INSTRUCTION_SET, *(result.library.get_asm_str() for result in jit.compiled.values()), sep="\\n")
"""


def assembly(tmp_path, processor, statement):
    output = run(ASSEMBLY.format(statement), NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=tmp_path)
    return output.split("\n", 1)


@x86_only
@pytest.mark.parametrize(
    ("processor", "name", "register"),
    [("skylake-avx512", "AVX-512", "zmm"), ("haswell", "AVX2", "ymm"), ("ivybridge", "AVX", "ymm")],
)
def test_decode_compiles_to_full_width_vector_instructions(tmp_path, processor, name, register):
    found, code = assembly(tmp_path, processor, "key_sweeps[FLOATS][FLOAT16], value_sweeps[FLOATS][FLOAT16]")
    assert found == name
    assert "prefetch" in code
    assert set(re.findall(r"(?:vfmadd\w+|vcvtph2ps)\s.*%([xyz]mm)\d+$", code, re.MULTILINE)) == {register}


@x86_only
def test_the_dot_instructions_are_used_where_there_are_some(tmp_path):
    statement = "key_sweeps[INTEGERS][INT8], value_sweeps[INTEGERS][INT4], jit.compile_address(prefill.worker)"
    name, code = assembly(tmp_path, "znver4", statement)
    assert name == "AVX-512 BF16"
    for function in code.split("\t.file")[1:]:
        assert len(re.findall(r"vpdpwssd\s.*%zmm", function)) >= 16
    assert len(re.findall(r"vdpbf16ps\s.*%zmm", code)) >= 48


@x86_only
def test_intel_multiplies_4_bit_codes_as_bytes(tmp_path):
    name, code = assembly(tmp_path, "cascadelake", "key_sweeps[INTEGERS][INT4]")
    assert name == "AVX-512 VNNI"
    assert len(re.findall(r"vpdpbusd\s.*%zmm", code)) >= 16


FOR_ARM = """
    import re, llvmlite.binding as llvm, pytest
    from numkv.cpu.compiler import numba_internals

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    numba_internals.processor = lambda: (triple, "{processor}", "")
    from numkv.cpu.compiler import pipeline, target
    from numkv.core.formats import INT4, INT8
    from numkv.cpu.attention.micro_kernels import INTEGERS, ROUNDED_INTEGERS
    from numkv.cpu.attention.sweeps import key_sweeps, value_sweeps

    def assemble(module, _, optimise=pipeline._optimise):
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=target.CPU_NAME)
        module.triple, module.data_layout = triple, str(machine.target_data)
        optimise(module, machine)
        print(len(re.findall("sdot", machine.emit_assembly(module))))
        raise SystemExit  # before this processor is given the code

    print(target.INSTRUCTION_SET)
    pipeline._optimise = assemble
    chosen = (key_sweeps, INTEGERS, INT4), (value_sweeps, INTEGERS, INT8), (key_sweeps, ROUNDED_INTEGERS, INT4)
    for sweeps, numbers, stored in chosen * (INTEGERS in key_sweeps):
        with pytest.raises(SystemExit):
            sweeps[numbers][stored]
"""


def test_decode_compiles_to_sdot_on_an_arm_processor_that_has_it():
    assert run(FOR_ARM.format(processor="cortex-a72")).splitlines() == ["NEON"]
    name, *counts = run(FOR_ARM.format(processor="neoverse-n1")).splitlines()
    assert (name, [int(count) >= 64 for count in counts]) == ("NEON sdot", [True] * 3)
