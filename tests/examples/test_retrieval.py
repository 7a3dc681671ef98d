"""examples/retrieval.py, on a short prompt."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import numkv

for package in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(package)


@pytest.fixture(scope="module")
def retrieval():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("retrieval")


@pytest.mark.model
def test_snapkv_finds_what_recent_tokens_have_lost(retrieval, capsys):
    retrieval.main(["--tokens", "640", "--depths", "2", "--budgets", "50", "25"])
    whole, *rows = ([*map(int, re.findall(r"\d+", line))] for line in capsys.readouterr().out.splitlines()[-3:])
    assert whole == [100, 640, 40, 2, 2, 2]
    assert [row[:3] for row in rows] == [[50, 320, 20], [25, 160, 10]]
    for *_, snapkv, sinks_and_recent, recent in rows:
        assert snapkv > max(sinks_and_recent, recent)


@pytest.mark.parametrize(("length", "kept"), [(40, [0, 1, 37, 38, 39]), (4, [0, 1, 2, 3])])
def test_a_users_policy_compresses_a_cache(retrieval, backend, length, kept):
    policy = retrieval.SinksAndRecent(5, sinks=2)
    kv = numkv.KVCache(1, 2, 8, num_blocks=8, dtype="float32", device=backend.device, compression=policy)
    ramp = backend.put(np.arange(length, dtype=np.float32)[:, None, None] * np.ones((2, 8), np.float32))
    kv.add("a", range(length))
    with kv.step({"a": range(length)}) as step:
        step.attend(0, ramp, ramp, ramp)
    assert backend.get(kv.read("a", 0)[1])[..., 0].T.tolist() == [kept] * 2
    assert kv.free_blocks == 7


@pytest.mark.parametrize("arguments", [["--depths", "0"], ["--budgets", "101"], ["--tokens", "100"]], ids=" ".join)
def test_bad_arguments_are_explained(retrieval, arguments):
    with pytest.raises(SystemExit, match="error: --depths must be"):
        retrieval.main(arguments)
