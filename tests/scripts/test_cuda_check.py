"""`cuda/check.py`, its benchmarks, the warm-up and the demo, as far as they go without a GPU."""

import os
import re
import subprocess
import sys
import time

import pytest
from scripts.test_cuda_report import SCRIPTS, script  # noqa: F401

import numkv
from numkv.__main__ import main
from numkv.cli import demo
from numkv.core.formats import FLOAT16, INT4_CHANNEL
from numkv.cuda import warmup
from numkv.cuda.runtime import driver
from numkv.cuda.variants import variants

pytestmark = pytest.mark.cuda

STAGES = ["compile", "intrinsics", "kernels", "benchmarks", "host", "suite", "sanitizers"]


def test_a_rehearsal_passes_every_stage_in_order_and_saves_what_it_printed(tmp_path):
    command = [sys.executable, SCRIPTS / "check.py", "--rehearse", "--out", tmp_path, "--minutes", "60"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = [line.split() for line in (tmp_path / "summary.txt").read_text().splitlines()[1:]]
    assert [(line[0], line[-1]) for line in summary] == [(stage, "passed") for stage in STAGES]
    logs = {stage: (tmp_path / f"{stage}.log").read_text() for stage in STAGES}
    assert all(f"== {stage}\n{log}" in result.stdout for stage, log in logs.items() if stage != "sanitizers")
    assert f"{len(variants((7, 5)))} kernels are in" in logs["compile"]
    assert all(re.search(r"\d+ passed", logs[stage]) for stage in ("intrinsics", "kernels", "suite"))
    assert len(re.findall(r"check: 1 passed", logs["sanitizers"])) == 4
    assert logs["benchmarks"].count("(target") == 31
    assert "paged_attention, int8" in logs["host"]


@pytest.fixture
def check(script, interpreted):  # noqa: F811
    return script("check")


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise numkv.BackendUnavailableError("CUDA needs a GPU")

    monkeypatch.setattr(driver, "_api", refuse)


def test_without_a_gpu_each_command_says_so(script, no_gpu, capsys):  # noqa: F811
    statuses = script("check").main([]), main(["demo", "--device", "cuda"]), main(["warmup", "--device", "cuda"])
    assert statuses == (2, 1, 1)
    assert capsys.readouterr().err.count("CUDA needs a GPU") == 3


@pytest.mark.parametrize(
    "arguments",
    [
        ["demo", "--device", "gpu"],
        ["warmup", "--device", "gpu"],
        ["warmup", "--arch", "sm_90"],
        ["warmup", "--device", "cuda", "--arch", "sm_70"],
    ],
    ids=" ".join,
)
def test_a_device_or_target_that_cannot_be_honoured_is_refused(capsys, arguments):
    assert main(arguments) == 1
    assert arguments[-1] in capsys.readouterr().err


def test_a_stage_that_fails_or_hangs_keeps_its_output_and_lets_the_next_one_run(check, monkeypatch, tmp_path):
    def stage(code, share):
        return check.Stage({"": [sys.executable, "-c", f"print('begun'); {code}"]}, share)

    hang = "import subprocess; subprocess.run(['sleep', '600'])"
    stages = {"a": stage("exit(1)", 1), "b": stage(hang, 0.01), "c": stage("", 1), "d": check.Stage({}, 1, "a tool")}
    monkeypatch.setattr(check, "stages", lambda rehearse: stages)
    started = time.monotonic()
    assert check.main(["--out", str(tmp_path), "--minutes", "5"]) == 1
    assert time.monotonic() - started < 600  # The grandchild was ended too.
    verdicts = [line.partition(" s  ")[2] for line in (tmp_path / "summary.txt").read_text().splitlines()[1:]]
    assert verdicts == ["FAILED", "OUT OF TIME", "passed", "NOT RUN: it needs a tool"]
    assert [(tmp_path / f"{name}.log").read_text() for name in "abc"] == ["begun\n"] * 3


@pytest.mark.parametrize(("failing", "status"), [("nothing", 0), ("memcheck", 1), ("initcheck", 1)])
def test_the_check_runs_every_kernel_under_each_sanitizer(check, monkeypatch, tmp_path, failing, status):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(f'#!/bin/sh\necho "$@"\n[ "$2" != {failing} ]\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert check.main(["--only", "sanitizers", "--out", str(tmp_path)]) == status
    lines = sorted((tmp_path / "sanitizers.log").read_text().splitlines())
    for line, tool in zip(lines, ["initcheck", "memcheck", "racecheck", "synccheck"], strict=True):
        assert line.startswith(f"{tool}: --tool {tool} --error-exitcode 1")
        assert "tests/cuda/test_variants.py" in line


@pytest.fixture
def tiny_workloads(script, interpreted):  # noqa: F811
    workloads = script("workloads")
    return dict(workloads.workloads(workloads.TINY, "cpu"))


def test_the_benchmarks_count_the_bytes_that_must_move(script, tiny_workloads):  # noqa: F811
    shares = {
        "reshape_and_cache": 1,
        "write_kv float16 to int8": (1 + 68 / 128) / 2,
        "decode int4, 4/2 x 64, 2 of 20": 40 / 128,
    }
    shares |= {"decode float16, 4/2 x 64, 2 of 40": 43 / 40, "prefill float16, 2 of 20 on 20": 1}
    chosen, written_bytes = [(name, tiny_workloads[name]) for name in shares], 2 * 20 * 2 * 64 * 2
    results = list(script("benchmark").measure(chosen, lambda run: (run(), 1.0)[1], bandwidth=2 * written_bytes))
    assert [result.share for result in results] == pytest.approx(list(shares.values()))
    assert [result.target for result in results] == [0.8] * 4 + [0.5]
    assert [str(result).split()[-1] for result in results] == ["ok", "SLOW", "SLOW", "ok", "ok"]


def test_the_benchmarks_notice_work_that_was_not_done(script, tiny_workloads):  # noqa: F811
    results = script("benchmark").measure(tiny_workloads.items(), lambda run: 1.0, bandwidth=1.0)
    assert [str(result).split()[-1] for result in results] == ["WRONG"] * 31


def test_a_warmup_takes_the_kernels_of_its_formats_and_fails_if_one_is_not_saved(interpreted, monkeypatch, capsys):
    def compile_all(capability, formats, ordinal):
        assert (capability, formats, ordinal) == ((8, 0), [FLOAT16], 0)
        return 1, [("rope_single", 1.0, None)]

    monkeypatch.setattr(warmup, "compile_all", compile_all)
    assert main(["warmup", "--device", "cuda", "--formats", "float16"]) == 1
    assert "rope_single could not be saved" in capsys.readouterr().err
    own = {kernel.name for kernel in variants((8, 0), [FLOAT16])} - {kernel.name for kernel in variants((7, 5))}
    assert own == {f"attention_{kind}_float16_{dim}" for kind in ("decode", "prefill") for dim in (64, 128, 256, 576)}
    rounded = {kernel.name for kernel in variants((8, 0), [INT4_CHANNEL])}
    assert own | {"attention_decode_int4_channel_576", "attention_prefill_quantised_64", "round_tiles"} <= rounded
    assert not any("int8" in name for name in rounded)


@pytest.mark.parametrize(("scale", "status"), [(None, 0), (0.1, 1)])
def test_the_demo_checks_and_times_a_gpu(cuda, monkeypatch, capsys, scale, status):
    correct = numkv.paged_attention
    monkeypatch.setattr(numkv, "paged_attention", lambda *args: correct(*args, scale=scale))
    if cuda.gpu:
        monkeypatch.setattr(demo, "PROMPT_LENS", (20, 3))
        monkeypatch.setattr(demo, "_GPU_CALLS", 1)
    assert main(["demo", "--device", "cuda"]) == status
    printed = capsys.readouterr().out
    assert f"CUDA back end, {driver.device_name()}" in printed
    assert "The cache is unchanged" in printed
    assert (printed.count("FAILED"), printed.count(" ms")) == ((2, 0) if status else (0, 4))
