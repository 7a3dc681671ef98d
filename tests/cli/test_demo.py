"""The command line, as a user runs it."""

import re
import subprocess
import sys

import numpy as np
import pytest

import numkv
from numkv.__main__ import main
from numkv.cli import demo
from numkv.cpu.compiler.target import LANES, VECTOR_UNIT
from numkv.cpu.runtime.thread_pool import THREADS


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "numkv", *arguments], capture_output=True, text=True)


@pytest.fixture
def short_prompts(monkeypatch):
    monkeypatch.setattr(demo, "PROMPT_LENS", (40, 16, 3))


def test_demo_checks_refuses_and_times_on_one_screen():
    result = run("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"CPU back end, {VECTOR_UNIT} vectors of {LANES} floats, {THREADS} thread" in result.stdout
    assert "Compiling" in result.stdout
    assert re.search(r"BoundsError: slots\[2\] is \d+, but the cache has slots", result.stdout)
    assert "The cache is unchanged" in result.stdout
    for phase in ("prefill", "decode"):
        assert re.search(rf"{phase} +\d+ tokens +\S+ +ok\n", result.stdout)
        assert re.search(rf"{phase} +[\d.]+ ms +[\d.]+ ms +[\d.]+x\n", result.stdout)
    lines = result.stdout.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80


def test_no_arguments_print_help():
    result = run()
    assert result.returncode == 0
    assert result.stdout.startswith("usage: python -m numkv")
    assert "demo" in result.stdout


def test_version():
    result = run("--version")
    assert (result.returncode, result.stdout) == (0, f"numkv {numkv.__version__}\n")


def test_unknown_command_is_a_usage_error():
    result = run("dmeo")
    assert result.returncode == 2
    assert "invalid choice" in result.stderr


@pytest.mark.usefixtures("short_prompts")
@pytest.mark.parametrize("factor", [1.0001, np.nan])
def test_demo_fails_on_wrong_attention(monkeypatch, capsys, factor):
    correct = numkv.paged_attention
    monkeypatch.setattr(numkv, "paged_attention", lambda *args: correct(*args) * factor)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 2


@pytest.mark.usefixtures("short_prompts")
def test_demo_fails_on_a_refused_write_that_changed_the_cache(monkeypatch, capsys):
    correct = numkv.write_kv

    def write_before_checking(key, value, cache, slots):
        if isinstance(slots, list):
            correct(key[:1], value[:1], cache, slots[:1])
        correct(key, value, cache, slots)

    monkeypatch.setattr(numkv, "write_kv", write_before_checking)
    assert main(["demo"]) == 1
    assert "FAILED: the cache changed" in capsys.readouterr().out


@pytest.mark.usefixtures("short_prompts")
def test_the_numpy_that_is_timed_computes_the_same_attention(rng):
    cache, steps = demo._run_steps(rng)
    for step in steps:
        result = demo._plain_numpy(cache, step)()
        assert result.dtype == np.float32
        expected = numkv.reference.paged_attention(step.query, cache, step.batch)
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5)
