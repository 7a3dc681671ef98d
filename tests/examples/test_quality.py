"""What a quantised cache does to a real model's predictions, as examples/quality.py measures it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

for package in ("huggingface_hub", "jinja2", "matplotlib", "safetensors", "tokenizers", "tqdm"):
    pytest.importorskip(package)

pytestmark = pytest.mark.model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def quality():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module("quality")


@pytest.fixture(scope="module")
def folder(quality):
    return quality.llama.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model(quality, folder):
    return quality.llama.load_model(folder)


@pytest.fixture(scope="module")
def tokens(quality, folder):
    return quality.read_tokens(folder, quality.DEFAULT_TEXT, 768)


@pytest.fixture(scope="module")
def baseline(quality, model, tokens):
    return quality.predict_baseline(model, tokens)


@pytest.mark.parametrize(
    ("dtype", "divergence", "size"),
    [("int8", 0.0012, 0.54), ("float8_e4m3fn", 0.007, 0.54), ("int8,int4", 0.005, 0.43), ("int4", 0.05, 0.32)],
)
def test_divergence_and_size_are_within_bounds(quality, model, tokens, baseline, dtype, divergence, size):
    measured = quality.measure_quality(model, tokens, quality.allocate(model, len(tokens), dtype), baseline)
    float16_bytes = len(model.layers) * 2 * model.num_kv_heads * model.head_dim * 2
    assert 0 < measured.divergence <= divergence
    assert measured.bytes_per_token <= size * float16_bytes


def test_divergence_and_perplexity_agree_with_torch(quality, folder, model, tokens, baseline):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    count = quality.CHUNK_SIZE + 9
    tokens, baseline = tokens[:count], baseline[:count]

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        loss = theirs(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss
    uniform = [np.full_like(row, -np.log(len(row))) for row in baseline]
    measured = quality.measure_quality(model, tokens, quality.allocate(model, count, "float32"), uniform)
    predicted, target = (torch.from_numpy(np.stack(rows)) for rows in (baseline, uniform))
    divergence = torch.nn.functional.kl_div(predicted, target, reduction="batchmean", log_target=True)
    assert measured.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert measured.divergence == pytest.approx(divergence.item(), rel=1e-4)


def test_the_command_line_prints_a_table_and_draws_a_picture(quality, tmp_path):
    text, picture = tmp_path / "text.txt", tmp_path / "picture.png"
    text.write_text("The ferry left twice a day in summer, and twice a week in winter.")
    options = ["--text", text, "--tokens", "8", "--context", "32", "--output", picture]
    command = [sys.executable, EXAMPLES / "quality.py", *options]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})
    assert result.returncode == 0, result.stderr

    header, rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines())
    assert {len(row) for row in (rule, *rows)} == {len(header)}
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert list(columns["format"]) == quality.FORMATS
    assert [float(cell) > 0 for cell in columns["mean KL"]] == [False] + [True] * 7
    assert columns["of float16"] == ("200%", "100%", "100%", "53%", "53%", "53%", "42%", "31%")
    assert "100%" in result.stderr
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", "1"], "--tokens must be at least 2"),
        (["--tokens", "5000"], r"prose.txt has \d+ tokens, but --tokens is 5000"),
        (["--text", "absent.txt"], "absent.txt cannot be read as text"),
        (["--output", "absent/picture.png"], "there is no folder absent"),
        (["--output", "picture.txt"], "must end in a kind of picture"),
    ],
)
def test_bad_arguments_are_one_line(quality, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        quality.main(arguments)
