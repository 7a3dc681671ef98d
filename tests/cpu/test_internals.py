"""The private parts of other libraries. When a new release changes one, a test here fails with its name."""

import ctypes
import importlib
import logging
import pkgutil
import re
import sys

import numba
import numpy as np
import pytest
from support.processes import PACKAGE

import numkv
from numkv.core import log
from numkv.cpu.compiler import numba_internals, numpy_internals, pipeline, structs
from numkv.cpu.runtime import borrowed_threads

HOMES = {
    r"numba\.(core|np|cpython|misc)\b": "cpu/compiler/numba_internals.py",
    r"numba\.cuda\S* import": "cuda/compiler/toolkit.py",
    r"\b(np|numpy)\._[a-z]": "cpu/compiler/numpy_internals.py",
    r"gotoblas|blas_server|GOMP_p|libgomp": "cpu/runtime/borrowed_threads.py",
}
BLAS = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def sources():
    return {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(("pattern", "home"), HOMES.items())
def test_one_module_has_a_librarys_private_parts(pattern, home):
    assert [path for path, text in sources().items() if re.search(pattern, text)] == [home]


def test_every_helper_of_cgutils_that_is_used_is_checked_on_import():
    texts = [text for path, text in sources().items() if path.startswith("cpu/")]
    used = {f"numba.core.{name}" for text in texts for name in re.findall(r"\bcgutils\.\w+", text)}
    assert used == {name for name in numba_internals.used if ".cgutils." in name}


def test_a_part_that_numba_lacks_is_named():
    with pytest.raises(numkv.BackendUnavailableError, match=rf"cgutils\.gone, which Numba {numba.__version__} lacks"):
        numba_internals._part("cgutils", "gone")
    numba_internals.used.remove("numba.core.cgutils.gone")
    with pytest.raises(numkv.BackendUnavailableError, match=r"Flags\.gone"):
        numba_internals.compile_function(double, (numba.int64,), None, gone=True)


def double(number):
    return number + number


@pytest.fixture(scope="module")
def result():
    with numba_internals.compiler_lock:
        return pipeline.compile_for_python(double, (numba.int64,))


@pytest.mark.parametrize(
    "name",
    [
        *("library._final_module", "library._finalized", "library._codegen._tm", "library._codegen._data_layout"),
        *("fndesc.llvm_func_name", "fndesc.llvm_cfunc_wrapper_name", "entry_point", "signature.return_type"),
        *("target_context.call_conv.call_function", "target_context.data_model_manager.lookup"),
    ],
)
def test_a_compile_result_has(result, name):
    for member in name.split("."):
        result = getattr(result, member)
    assert result


def test_numba_still_calls_our_optimiser_once_and_rebuilds_what_it_made():
    calls = []
    with numba_internals.compiler_lock:
        made = numba_internals.compile_function(double, (numba.int64,), lambda *args: calls.append(args))
        assert numba_internals.deserialise(numba_internals.serialise(made)).entry_point(21) == 42
    assert len(calls) == 1


@pytest.mark.parametrize("name", numba_internals._LeanCompiler._SKIPPED)
def test_numba_has_the_pass_that_is_skipped(name):
    assert name in {
        each.name() for each in pkgutil.resolve_name("numba.core.compiler_machinery._pass_registry")._registry
    }


def test_an_array_and_its_dtype_have_numpy_2s_layout():
    def members(pyobject, layout):
        kinds = [ctypes.c_int32 if kind == structs.I32 else ctypes.c_int64 for kind in layout.elements]
        fields = [(str(number), kind) for number, kind in enumerate(kinds)]
        body = type("Body", (ctypes.Structure,), {"_fields_": fields}).from_address(id(pyobject) + object.__basicsize__)
        return [getattr(body, name) for name, _ in fields]

    array = np.zeros((3, 10), np.int16)[1:, ::2]
    found = structs.ArrayMembers(
        *members(array, structs._ARRAY_OBJECT), members(array.dtype, structs._DTYPE_OBJECT)[-1]
    )
    shape, strides = (tuple((ctypes.c_int64 * 2).from_address(each)) for each in (found.shape, found.strides))
    expected = array.ctypes.data, 2, array.shape, array.strides, id(array.base), id(array.dtype), array.flags.num, 2
    assert found._replace(shape=shape, strides=strides) == structs.ArrayMembers(*expected)


def test_numpys_core_module_is_found_or_done_without(monkeypatch):
    assert numpy_internals.linked_libraries()._name == importlib.import_module(numpy_internals.CORE_MODULE).__file__
    monkeypatch.setattr(numpy_internals, "CORE_MODULE", "numpy._gone")
    assert borrowed_threads._find_openblas() is None


@pytest.mark.skipif((sys.platform, BLAS) != ("linux", "scipy-openblas"), reason="needs the OpenBLAS of NumPy's wheel")
@pytest.mark.parametrize("symbol", ["gotoblas_pthread", "blas_server_avail"])
def test_openblas_exports(symbol):
    assert hasattr(numpy_internals.linked_libraries(), symbol)
    assert borrowed_threads._find_openblas()


def test_logging_keeps_its_answers_in_the_loggers_cache(caplog):
    with caplog.at_level(logging.INFO, "numkv"):
        assert not log.muted
        log.logger.debug("unheard")
        assert log.muted
