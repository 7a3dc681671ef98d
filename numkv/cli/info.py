"""`python -m numkv info`: what a bug report needs. A part that cannot load says why, and the others still print."""

import contextlib
import os
import platform
from collections.abc import Iterator

import numkv
from numkv.core import forks, strategy
from numkv.core.headroom import cpu_quota

_PACKAGES = "numpy", "numba", "llvmlite", "ml_dtypes", "numba-cuda", "cuda-bindings", "torch", "transformers"
_VARIABLE_PREFIXES = "NUMKV_", "NUMBA_", "OMP_", "GOMP_", "OPENBLAS_", "CUDA_HOME", "CUDA_VISIBLE_DEVICES"


def _versions() -> Iterator[str]:
    from importlib import metadata  # late, since it would slow `import numkv`

    yield f"numkv {numkv.__version__} in {os.path.dirname(numkv.__file__)}"
    yield f"{platform.python_implementation()} {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"


def _instruction_set() -> Iterator[str]:
    from numkv.cpu.compiler import target

    yield f"{target.INSTRUCTION_SET}, {target.LANES} floats to a vector, for {target.CPU_NAME} ({target.TRIPLE})"
    target.check_runs_here()


def _threads() -> Iterator[str]:
    yield f"strategy {strategy.chosen()}"
    from numkv.cpu.runtime import thread_pool

    yield f"{thread_pool.get_num_threads()} of at most {thread_pool.THREADS}; CPU quota: {cpu_quota() or 'none'}"
    yield f"may borrow from: {', '.join(thread_pool.lender_names()) or 'no library'}"


def _kernels() -> Iterator[str]:
    from numkv.core.kernel_cache import folders

    for folder in folders():
        yield f"{folder} ({len(list(folder.glob('*.kernel')))} files)"


def _cuda() -> Iterator[str]:
    from numkv.cuda.runtime import driver

    for ordinal in range(driver.device_count()):
        with driver.use_device(ordinal):
            yield "cuda:{} is {}, with kernels for sm_{}{}".format(ordinal, driver.device_name(), *driver.capability())


def _variables() -> Iterator[str]:
    return (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLE_PREFIXES))


def show_config() -> None:
    """Print the versions, the instruction set, the thread strategy, where kernels are kept, and the state of CUDA.

    It loads both back ends, but compiles nothing. `python -m numkv info` prints the same.
    """
    sections = {
        "versions": _versions,
        "instruction set": _instruction_set,
        "threads": _threads,
        "kernels": _kernels,
        "CUDA": _cuda,
        "environment": _variables,
    }
    for title, section in sections.items():
        lines: list[str] = []
        try:
            with forks.importing:
                lines.extend(section())
        except Exception as error:
            lines.append(f"unavailable: {error}")
        for number, line in enumerate(lines or ["none"]):
            print(f"{'' if number else title:<17}{line}")


def main() -> int:
    show_config()
    return 0
