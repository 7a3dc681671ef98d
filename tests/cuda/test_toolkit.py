"""What depends on the versions of NumPy, numba-cuda and the toolkit. `.ci/cuda` runs this with several."""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.ptx import assemble

import numkv
from numkv.cuda.attention.merge import merge
from numkv.cuda.compiler import toolkit
from numkv.cuda.runtime.driver import ARCHITECTURES

pytestmark = pytest.mark.cuda


# What numba-cuda does not promise to keep, and the parameters of each that `toolkit` relies on.
PRIVATE_PARTS = {
    "compiler:compile_cuda": "pyfunc return_type args forceinline cc",
    "compiler:_compile_pyfunc_with_fixup": "pyfunc sig debug device cc opt abi launch_bounds",
    "codegen:CUDACodeLibrary.get_asm_str": "cc",
    "core.compiler_lock:global_compiler_lock": "func",
    "core.imputils:iternext_impl": "ref_type",
    "cudadrv.libs:get_cudalib": "lib",
    "target:CUDATargetContext.add_linking_libs": "libs",
    "target:CUDATargetContext.call_internal": "builder fndesc sig args",
    "target:CUDATargetContext.insert_string_const_addrspace": "builder string",
}


@pytest.mark.parametrize("part", PRIVATE_PARTS)
def test_a_private_part_of_numba_cuda_is_as_the_toolkit_expects(part):
    found, wanted = inspect.signature(pkgutil.resolve_name(f"numba.cuda.{part}")), PRIVATE_PARTS[part].split()
    assert [name for name in found.parameters if name in wanted] == wanted


def test_only_the_toolkit_imports_numba():
    sources = Path(toolkit.__file__).parents[1].rglob("*.py")
    importers = [each.name for each in sources if re.search(r"(?m)^ *(from|import) numba", each.read_text())]
    assert importers == ["toolkit.py"]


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
