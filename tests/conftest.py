"""The seam between the operation tests and the back ends. A new back end is one more parameter of `backend`."""

import gc
import importlib.util
import os

import numpy as np
import pytest

import numkv

pytest.register_assert_rewrite("support")

HAS_CUDA_EXTRA = importlib.util.find_spec("numba_cuda") is not None
collect_ignore_glob = [] if HAS_CUDA_EXTRA else ["cuda/*", "scripts/test_cuda_*.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--arch", help="the target of the CUDA kernels: sm_75, sm_80 or sm_90 (default: the GPU's, or sm_80)"
    )


def pytest_configure(config):
    """Subprocesses test this checkout too. An installed numkv would compile every kernel again, as its own."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(config.rootpath), os.environ.get("PYTHONPATH"))))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers fill the cores, so the idle threads of BLAS and torch would spin in each other's way."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """The collector would walk every imported module and collected test again and again, most of all in Numba."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_logfinish():
    """Nor need it walk what earlier tests have left, such as compiled kernels."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_cuda = "cuda" in item.fixturenames or ("backend" in item.fixturenames and item.get_closest_marker("cuda"))
        if on_cuda or item.get_closest_marker("gpu"):
            item.add_marker("hardware")


def pytest_runtest_setup(item):
    if not HAS_CUDA_EXTRA and item.get_closest_marker("cuda"):
        pytest.skip("needs the cuda extra")
    if item.get_closest_marker("gpu"):
        try:
            numkv.PagedCache.allocate(0, 1, 1, 1, device="cuda")
        except numkv.BackendUnavailableError as error:
            pytest.skip(str(error))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    from support.cpu_backend import CpuBackend

    return CpuBackend() if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture
def cuda(request):
    """The CUDA back end, on a GPU if there is one and otherwise on the interpreter."""
    from support.cuda_backend import cuda_backend

    from numkv.cuda.runtime.driver import ARCHITECTURES

    arch = request.config.getoption("--arch")
    with cuda_backend(capability=arch and ARCHITECTURES[arch]) as backend:
        yield backend


@pytest.fixture
def interpreted():
    """The CUDA back end on the interpreter, whose `gpu` logs and profiles launches, even where there is a GPU."""
    from support.cuda_backend import cuda_backend

    with cuda_backend(interpreted=True) as backend:
        yield backend


@pytest.fixture
def memory(backend):
    """Guarded arrays on the back end."""
    from support.guarded import Memory  # Imported late, so that its assertions are rewritten.

    return Memory(backend)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
