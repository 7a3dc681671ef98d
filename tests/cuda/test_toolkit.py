"""What depends on the versions of NumPy, numba-cuda and the toolkit. `.ci/cuda` runs this with several."""

import re
import subprocess
import sys

import pytest
from support.ptx import assemble

import numkv
from numkv.cuda.attention.merge import merge
from numkv.cuda.compiler import toolkit
from numkv.cuda.runtime.driver import ARCHITECTURES

pytestmark = pytest.mark.cuda


def test_the_compiler_loads_beside_a_numpy_without_row_stack_and_leaves_it_so():
    script = """
import numpy as np
vars(np).pop("row_stack", None)
import numkv.cuda.compiler.toolkit
print(hasattr(np, "row_stack"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr


def test_the_isolated_strategy_refuses_to_lend_numpy_a_row_stack(monkeypatch):
    monkeypatch.setattr(toolkit.strategy, "chosen", lambda: "isolated")
    monkeypatch.delattr(toolkit.np, "row_stack", raising=False)
    with pytest.raises(numkv.BackendUnavailableError, match=r"row_stack.*=isolated"), toolkit._row_stack_supplied():
        pass


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ptx_asks_only_for_the_first_driver_of_its_toolkit(architecture):
    text = merge.ptx(ARCHITECTURES[architecture])
    assert re.search(r"\.version (\S+)", text)[1] in ("8.0", "9.0")
    assert assemble(text).registers > 0


def test_a_missing_compiler_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(toolkit, "get_cudalib", lambda name: tmp_path / "libnvvm.so")
    with pytest.raises(numkv.BackendUnavailableError, match=r"NVVM.*CUDA_HOME"):
        toolkit.nvvm_path()
