"""The list of kernel variants, and the scripts in `cuda/` as far as they go without a GPU."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numkv
from numkv.cuda import attention, driver, ptx
from numkv.cuda.jit import Address, Int32, f32, kernel, loop, tile, unroll
from numkv.cuda.variants import variants
from numkv.dispatch import backends
from numkv.operands import Transform

pytestmark = pytest.mark.cuda

SCRIPTS = Path(__file__).parent.parent / "cuda"
MOST_VARIANTS = 48


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def test_variants_are_few_and_have_names_of_their_own():
    names = [variant.name for variant in variants()]
    assert len(set(names)) == len(names) <= MOST_VARIANTS


def test_beside_attention_the_variants_are_just_what_public_calls_launch(interpreted):
    for dim in 6, 16:
        rows, lse = interpreted.put(np.ones((1, 1, dim), np.float32)), interpreted.put(np.ones((1, 1), np.float32))
        for dtype in "float32", "int8", "int4":
            cache = interpreted.allocate(2, 1, 1, dim, dtype=dtype)
            numkv.write_kv(rows, rows, cache, [0])
            numkv.copy_blocks(cache, [0], [1])
            numkv.read_kv(cache, [1])
        numkv.apply_rope(rows, [0], *map(interpreted.put, numkv.rope_tables(dim, 1)))
        numkv.merge_attention([rows], [lse])
    backends[rows.device].transform(rows, Transform(), rows, None)
    others = set(variants()) - set(attention.variants())
    assert {launch.name for launch in interpreted.gpu.launches} == {variant.name for variant in others}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_variant_assembles_without_spills_or_float64(tmp_path, architecture):
    command = [sys.executable, SCRIPTS / "report.py", "--arch", architecture, "--out", tmp_path / "ptx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names = [variant.name for variant in variants()]
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == names
    for name in names:
        assert f".target {architecture}" in (tmp_path / "ptx" / f"{name}.ptx").read_text()


@kernel(threads=32)
def widened(data: Address):
    ptx.store_f32(data, ptx.load_f32(data) * 0.3)


@kernel(threads=32)
def indexed(data: Address, index: Int32):
    values = tile(64, f32(0))
    for i in loop(64):
        values[i] = ptx.load_f32(data + 4 * i)
    ptx.store_f32(data, values[index])


@kernel(threads=1024, min_blocks=2)
def crowded(data: Address):
    values = tile(64, f32(0))
    for i in unroll(64):
        values[i] = ptx.load_f32(data + 4 * (i + ptx.thread_index()))
    ptx.sync_block()
    for i in unroll(64):
        ptx.store_f32(data + 4 * (i + ptx.thread_index()), values[63 - i])


@pytest.mark.parametrize(
    ("flawed", "fault"),
    [(widened, "computes in float64"), (indexed, "has a stack frame"), (crowded, "spills")],
    ids=str,
)
def test_the_report_fails_on_a_flawed_kernel(script, tmp_path, capsys, flawed, fault):
    report = script("report")
    assert report.conclude([report.inspect(flawed, "sm_80", tmp_path)]) == 1
    assert f"{flawed.name} {fault}" in capsys.readouterr().err


def test_the_check_names_all_that_is_missing(script, monkeypatch, tmp_path, capsys):
    def no_gpu():
        raise numkv.BackendUnavailableError("CUDA needs a GPU")

    monkeypatch.setattr(driver, "require", no_gpu)
    monkeypatch.setitem(sys.modules, "torch", None)
    for variable in "PATH", "CUDA_HOME":
        monkeypatch.setenv(variable, str(tmp_path))
    assert script("check").main([]) == 2
    gpu, sanitizer, torch = capsys.readouterr().err.splitlines()
    assert ("GPU" in gpu, "compute-sanitizer" in sanitizer, "torch" in torch) == (True, True, True)


@pytest.mark.parametrize(("failing", "status"), [("nothing", 0), ("memcheck", 1), ("racecheck", 1)])
def test_the_check_runs_the_tests_under_both_tools(script, interpreted, monkeypatch, tmp_path, failing, status):
    sanitizer, log = tmp_path / "compute-sanitizer", tmp_path / "log"
    sanitizer.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\n[ "$2" != {failing} ]\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    check = script("check")
    assert check.main(["--only", "tests"]) == status
    for line, (tool, paths) in zip(log.read_text().splitlines(), check.SANITIZED.items(), strict=True):
        assert line.startswith(f"--tool {tool} --error-exitcode 1")
        assert line.endswith(f"-m cuda or gpu {' '.join(paths)}")
        assert all((check.ROOT / path).exists() for path in paths)


@pytest.fixture
def tiny_workloads(script, interpreted):
    workloads = script("workloads")
    sizes = workloads.Sizes(4, 2, 64, written=20, decodes=((20, 20), (40, 3)), prefills=((2, 20, 20), (1, 17, 40)))
    return workloads.workloads(sizes, "cpu")


def test_the_benchmarks_compute_the_right_results(script, tiny_workloads):
    def one_second(run):
        run()
        return 1.0

    written_bytes = 2 * 20 * 2 * 64 * 2
    results = list(script("benchmark").measure(tiny_workloads, one_second, bandwidth=2 * written_bytes))
    assert [result.correct for result in results] == [True] * 13
    quantised = [share for size in (68 / 128, 68 / 128, 40 / 128) for share in ((1 + size) / 2, size)]
    assert [result.share for result in results] == pytest.approx([1, 1, 1, 1, 43 / 40, 1, 1, *quantised])
    assert [result.target for result in results] == [0.8] * 5 + [0.5] * 2 + [0.8] * 6
    assert [str(result).split()[-1] for result in results] == ["ok"] * 7 + ["SLOW"] * 6  # Fewer bytes, as slowly.
    assert str(results[0]._replace(share=0.79)).endswith("SLOW")


def test_the_benchmarks_notice_work_that_was_not_done(script, tiny_workloads):
    results = script("benchmark").measure(tiny_workloads, lambda run: 1.0, bandwidth=1.0)
    assert [str(result).split()[-1] for result in results] == ["WRONG"] * 13
