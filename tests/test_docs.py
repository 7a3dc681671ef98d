"""The manual's Python blocks and the docstrings' examples run as written."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import numkv

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
WITH_EXAMPLES = [name for name in numkv.__all__ if ">>>" in getattr(numkv, name).__doc__]


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert names["numkv"] is numkv


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "cuda.md"], ids=lambda page: page.name)
def test_a_page_runs(page):
    run_blocks(page)


@pytest.mark.cuda
def test_the_cuda_page_runs(cuda):
    run_blocks(ROOT / "docs" / "cuda.md")


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstring_runs(name):
    test = doctest.DocTestParser().get_doctest(getattr(numkv, name).__doc__, {"np": np, **vars(numkv)}, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
