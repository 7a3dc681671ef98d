"""examples/retrieval.py, on a short prompt."""

import importlib
import re
from pathlib import Path

import pytest

for package in ("huggingface_hub", "jinja2", "matplotlib", "safetensors", "tokenizers"):
    pytest.importorskip(package)


@pytest.fixture(scope="module")
def retrieval():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("retrieval")


@pytest.mark.model
def test_snapkv_finds_what_recent_tokens_have_lost(retrieval, capsys, tmp_path):
    retrieval.main(["--tokens", "640", "--depths", "2", "--budgets", "25", "--output", str(tmp_path / "chart.svg")])
    lines = capsys.readouterr().out.splitlines()[-3:]
    whole, equal, unequal = ([*map(float, re.findall(r"[\d.]+", line))] for line in lines)
    token = 30 * 3 * 2 * 64 * 2 / 2**20
    assert whole == [100, round(640 * token, 1), 2, 2, 2]
    assert equal[:2] == [25, round(160 * token, 1)]
    assert equal[1] < unequal[1] < (160 + 16) * token
    for *_, snapkv, _, recent in equal, unequal:
        assert snapkv > recent
    assert "unequal heads" in (tmp_path / "chart.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--depths 0", "--depths must be"),
        ("--budgets 100", "--depths must be"),
        ("--tokens 100", "--depths must be"),
        ("--output chart.txt", "chart.txt must end in"),
        ("--output missing/chart.png", "there is no folder"),
    ],
)
def test_bad_arguments_are_explained(retrieval, arguments, message):
    with pytest.raises(SystemExit, match=f"error: {message}"):
        retrieval.main(arguments.split())
