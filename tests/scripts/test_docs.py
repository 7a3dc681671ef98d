"""The manual's Python blocks and the docstrings' examples run as written."""

import doctest
import re
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest

import numkv

ROOT = Path(__file__).parents[2]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
WITH_EXAMPLES = [name for name in numkv.__all__ if ">>>" in getattr(numkv, name).__doc__]


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert names["numkv"] is numkv


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in ("cuda.md", "tutorial.md")], ids=lambda page: page.name
)
def test_a_page_runs(page):
    run_blocks(page)


@pytest.mark.model
def test_the_tutorial_prints_what_it_shows(capsys):
    page = ROOT / "docs" / "tutorial.md"
    run_blocks(page)
    assert [capsys.readouterr().out] == re.findall(r"```text\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.cuda
def test_the_cuda_page_runs(cuda):
    run_blocks(ROOT / "docs" / "cuda.md")


def test_the_reference_is_what_the_docstrings_make():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run: python docs/make_api.py"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text("utf-8")


def test_the_page_on_errors_names_each_one():
    tree = re.findall(r"^[│├└─ ]*(\w+Error)", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(tree) == sorted(name for name in numkv.__all__ if name.endswith("Error"))


def test_the_architecture_lists_the_folders_in_their_order_of_imports():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"][0]
    layers = [name for layer in contract["layers"] for name in layer.split(" | ") if not name.startswith("_")]
    assert re.findall(r"\[`(\w+)`\]\(\.\./numkv/", (ROOT / "docs" / "architecture.md").read_text("utf-8")) == layers


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstring_runs(name):
    test = doctest.DocTestParser().get_doctest(getattr(numkv, name).__doc__, {"np": np, **vars(numkv)}, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
