"""`python -m numkv warmup`, and kernels for other processors than this one."""

import platform
import re

import llvmlite.binding as llvm
import pytest
from support.processes import run

import numkv
from numkv.__main__ import main
from numkv.cpu.compiler import disk_cache, target

x86_only = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86 processors")
USE = """
    import itertools
    from numkv.__main__ import main
    from numkv.cpu.compiler import jit
    from numkv.cpu.compiler import pipeline
    from numkv.cpu.runtime import thread_pool
    from support.values import INDEX_DTYPES, INPUT_FLOATS
    from support.workout import use_every_operation, use_other_systems_operators, use_rounded_blocks
    pipeline._compile = None
    main(["warmup", "--formats", *{formats}])
    warmed, thread_pool.PARALLEL_NANOSECONDS = set(jit.compiled), 1  # the cache on disk may hold more than these
    for dtype in itertools.product({formats}[:-1], repeat=2):
        for query_dtype, dim, index_dtype in zip(INPUT_FLOATS, (16, 24, 64, 256), INDEX_DTYPES):
            use_every_operation(dtype, query_dtype, "NHD", dim, index_dtype)
    for query_dtype, dim, block_size in zip(INPUT_FLOATS, (16, 24, 64, 256), (32, 48, 64, 32)):
        use_rounded_blocks({formats}[-1], query_dtype, dim, block_size)
    use_other_systems_operators("float16")
    print("new:", *set(jit.compiled) - warmed)
"""


def test_after_a_warmup_no_call_compiles_whatever_its_sizes_dtypes_and_threads():
    formats = ["float16", "bfloat16", "int8", "int4", "int8_channel"]
    code = f"from numkv.__main__ import main; raise SystemExit(main(['warmup', '--formats', *{formats}]))"
    progress = run(code, NUMBA_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)
    assert re.search(r"^\[ 1/(\d+)\] kernel .* s$.*^\[\1/\1\] format int8_channel", progress, re.MULTILINE | re.DOTALL)
    assert re.findall(r"format (\w+)", progress) == formats
    assert run(USE.format(formats=formats), NUMBA_NUM_THREADS=2, OPENBLAS_NUM_THREADS=2).splitlines()[-1] == "new:"


def test_a_warmup_that_cannot_save_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(disk_cache.cache, "kept", type("Forgetful", (dict,), {"__setitem__": lambda *_: None})())
    assert main(["warmup"]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_an_unknown_format_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warmup", "--formats", "int3"])
    assert "float8_e5m2" in capsys.readouterr().err


@x86_only
@pytest.mark.skipif(target.VECTOR_UNIT not in ("AVX2", "AVX-512"), reason="needs AVX2")
def test_the_portable_avx2_setting_gives_right_results_and_is_refused_where_it_would_crash():
    code = """
        import llvmlite.binding as llvm, numpy as np, numkv
        from numkv.cpu.compiler import target
        from support.workout import Decode
        features, llvm.get_host_cpu_features = llvm.get_host_cpu_features, lambda: {"avx": True}
        try:
            Decode()
        except numkv.BackendUnavailableError as error:
            print(error)
        llvm.get_host_cpu_features = features
        decode = Decode(length=300)
        expected = numkv.reference.paged_attention(decode.query, decode.cache, decode.batch)
        np.testing.assert_allclose(decode.run(), expected, atol=2e-6)
        print(target.CPU_NAME, target.VECTOR_UNIT, repr(target.FEATURES))
    """
    refusal, ran = run(code, NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="").splitlines()
    assert "AVX2, which this processor lacks" in refusal
    assert ran == "x86-64-v3 AVX2 ''"


# Numba compiles only for its host, so LLVM is handed the kernels' IR, with NEON's tiles, to translate for Arm.
FOR_ARM = """
    import gc, llvmlite.binding as llvm
    from numkv.cpu.compiler import target
    gc.disable()
    target.LANES, target.INSTRUCTION_SET, target.INSTRUCTIONS = 4, "NEON", set()
    from llvmlite import ir
    from numkv.__main__ import main
    from numkv.cpu.compiler import jit
    from numkv.cpu.runtime import processor
    processor._ARCHITECTURE = "any"  # this host compiles the kernels too, so Arm's own instructions are added below
    assert main(["warmup", "--formats", "int8", "int4", "int4_channel"]) == 0  # the conversions cover the others
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    target.TRIPLE, target.CPU_NAME, target.FEATURES = "aarch64-unknown-linux-gnu", "generic", ""
    target._ON_ARM = True
    assert target._vector_unit(target._probe_assembly()) == ("NEON", 4)
    machine = llvm.Target.from_triple(target.TRIPLE).create_target_machine(opt=1)
    for name, result in jit.compiled.items():
        module = result.library._get_module_for_linking().clone()
        assert "llvm.x86" not in str(module), name
        module.triple, module.data_layout = target.TRIPLE, str(machine.target_data)
        print(machine.emit_assembly(module))
    processor._ARCHITECTURE = "aarch64"
    launch = ir.Function(ir.Module(), ir.FunctionType(processor.I64, [processor.I64]), "launch")
    builder = ir.IRBuilder(launch.append_basic_block())
    processor._pause(builder)
    builder.ret(processor._swap_float_mode(builder, launch.args[0]))
    print(machine.emit_assembly(llvm.parse_assembly(str(launch.module))))
"""


def test_every_kernel_compiles_for_aarch64():
    llvm.initialize_all_targets()
    try:
        llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip("this llvmlite has no Arm back end")
    assembly = run(FOR_ARM)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)
    assert "fcvtl" in assembly
    assert re.search(r"isb.*mrs\s+x\d+, FPCR.*msr\s+FPCR", assembly, re.DOTALL)
    assert re.findall(r"bl\s+(__\w+)", assembly) == []  # the JIT links no compiler runtime


@pytest.mark.cuda
def test_a_warmup_for_a_gpu_is_refused_with_no_compiler_or_nowhere_to_save(monkeypatch, capsys):
    def refuse():
        raise numkv.BackendUnavailableError("no compiler")

    monkeypatch.setattr("numkv.cuda.warmup.compile_all", lambda *_: (1, [("a kernel", 0.0, None)]))
    assert main(["warmup", "--device", "cuda", "--arch", "sm_80"]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
    monkeypatch.setattr("numkv.cuda.runtime.driver.require_compiler", refuse)
    assert main(["warmup", "--device", "cuda", "--arch", "sm_80"]) == 1
    assert "no compiler" in capsys.readouterr().err
