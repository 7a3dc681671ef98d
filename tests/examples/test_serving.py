"""examples/serving.py, on a short text."""

import importlib
from pathlib import Path

import pytest

for package in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(package)


@pytest.fixture(scope="module")
def serving():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("serving")


@pytest.fixture(scope="module")
def loaded(serving):
    folder = serving.llama.find_model(serving.llama.DEFAULT_MODEL)
    text = serving.llama.load_tokenizer(folder).encode(serving.PROSE.read_text("utf-8")).ids
    return serving.llama.load_model(folder), text


def test_drafts_that_begin_alike_share_their_nodes(serving):
    assert serving.draft_tree([1, 2, 3, 1, 2, 4, 1], depth=2) == ([1, 2, 3, 4], [-1, 0, 1, 1])


@pytest.mark.model
def test_trees_give_the_greedy_tokens_in_fewer_steps(serving, loaded):
    model, text = loaded
    kv, prompt = serving.llama.new_cache(model, 16), text[:40] + text[:8]
    (plain, plain_steps), (drafted, steps) = (serving.generate(model, kv, prompt, 12, branches) for branches in (0, 3))
    assert drafted == plain
    assert steps < plain_steps


@pytest.mark.model
def test_a_chat_that_outgrows_its_pool_is_as_good_as_a_fresh_one(serving, loaded, monkeypatch):
    monkeypatch.setattr(serving, "POOL_TOKENS", 192)
    monkeypatch.setattr(serving, "SCORED", 64)
    endless, fresh = serving.chat(*loaded, 448, "int4_channel")
    assert endless <= 1.1 * fresh
