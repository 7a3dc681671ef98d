"""What a quantised cache does to a real model's predictions, as examples/quality.py measures it."""

import dataclasses
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numkv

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


class LayerByLayer:
    """Stands in for a step. Each layer's cache takes 8 tokens a step, but the weights are read only once."""

    def __init__(self, tokens, dtype):
        self.tokens, self.dtype, self.positions = tokens, dtype, np.arange(len(tokens))

    def attend(self, layer, query, key, value, **options):
        kv, results = numkv.KVCache(1, *key.shape[1:], max_bytes=2**20, dtype=self.dtype), []
        kv.add("text", self.tokens)
        for start in range(0, len(self.tokens), 8):
            own = slice(start, start + 8)
            with kv.step({"text": self.tokens[own]}) as step:
                results.append(step.attend(0, query[own], key[own], value[own], **options))
        return np.concatenate(results)


@pytest.mark.parametrize(
    ("has_outliers", "bounds"),
    [(False, {"int4_channel": 0.001}), (True, {"int8_channel": 0.00003, "int4_channel": 0.001})],
    ids=["plain", "outliers"],
)
def test_formats_scaled_by_channel_survive_outliers(quality, model, tokens, baseline, has_outliers, bounds):
    if has_outliers:
        model = quality.with_outliers(model)
        baseline = quality.predict_baseline(model, tokens)
    for dtype, bound in bounds.items():
        states = quality.llama.forward(model, LayerByLayer(tokens, dtype), tokens)
        assert 0 < quality.compare(quality.log_probabilities(model, states), baseline, tokens)[0] <= bound


@pytest.mark.parametrize(("dtype", "size"), [("int8_channel", 0.56), ("int4_channel", 0.31)])
def test_formats_scaled_by_channel_are_small(quality, model, dtype, size):
    held = quality.measure_cost(dataclasses.replace(model, layers=model.layers[:2]), 4096, dtype).bytes_per_token
    assert held <= size * 2 * 2 * model.num_kv_heads * model.head_dim * 2


@pytest.mark.filterwarnings("error")
def test_only_the_model_with_outliers_is_warned_of(quality, folder, model, tokens):
    def read(model, prompt):
        kv = quality.allocate(model, len(prompt), "int8")
        kv.add("text", prompt)
        with kv.step({"text": prompt}) as step:
            quality.llama.forward(model, step, prompt)

    chat = quality.llama.load_tokenizer(folder).encode("<|im_start|>user\nWho are you?<|im_end|>\n").ids
    for prompt in tokens[:1], tokens[:2], tokens[:40], [tokens[5]] * 40, chat:  # a first token's keys are nearly zero
        read(model, prompt)
    with pytest.warns(RuntimeWarning, match="int8_channel"):
        read(quality.with_outliers(model), tokens[:1])


def test_the_simulation_rounds_as_llama_cpp_does(quality):
    row = np.zeros((1, 64), np.float32)
    row[0, :4] = 16, -16, 2.9, -3.1  # the first of the largest becomes -8 steps, and the other end stops at 7
    assert quality.round_like_llama_cpp(row, 4, False)[0, :5].tolist() == [16, -14, 2, -4, 0]
    row[0, :4] = 127, -127, 2.9, -3.4
    assert quality.round_like_llama_cpp(row, 8, False)[0, :5].tolist() == [127, -127, 3, -3, 0]
    row[0, 1:] = 0  # one channel rotates to a constant, which is stored exactly
    np.testing.assert_allclose(quality.round_like_llama_cpp(row, 4, True), row, atol=1e-4)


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
    options = ["--text", text, "--tokens", "8", "--context", "128", "--output", picture]
    command = [sys.executable, EXAMPLES / "quality.py", *options]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})
    assert result.returncode == 0, result.stderr

    header, rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines())
    assert {len(row) for row in (rule, *rows)} == {len(header)}
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert list(columns["format"]) == [*quality.FORMATS, *quality.SIMULATED]
    for column in "KL", "KL, outliers":
        assert [float(cell) > 0 for cell in columns[column]] == [False] + [True] * 12
    assert " ".join(columns["size at 128"]) == "200% 100% 100% 77% 65% 53% 53% 53% 42% 31% 53% 53% 28%"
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
