"""On a GPU: run the CUDA tests under compute-sanitizer, then the benchmarks. It needs no network.

Exits with 1 if a test fails, a result is wrong or a target is missed, and with 2 if something that it needs is missing.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(1, str(ROOT))  # This checkout, installed or not.

import numkv  # noqa: E402
from numkv.cuda import driver  # noqa: E402

# Only attention uses shared memory, which is all that racecheck looks at.
SANITIZED = {
    "memcheck": ["tests"],
    "racecheck": ["tests/test_attention.py", "tests/test_mass.py", "tests/test_cuda_attention.py"],
}


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def torch_has_cuda() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def whats_missing(tests: bool, benchmarks: bool) -> list[str]:
    missing = []
    try:
        driver.require()
    except numkv.BackendUnavailableError as error:
        missing.append(str(error))
    if tests and not find_sanitizer():
        missing.append("The tests need compute-sanitizer: install the CUDA toolkit, and set PATH or CUDA_HOME")
    if benchmarks and not torch_has_cuda():
        missing.append("The benchmarks need a torch that sees the GPU: install a CUDA build of it")
    return missing


def run_tests(sanitizer: str) -> bool:
    passed = True
    for tool, paths in SANITIZED.items():
        print(f"Tests under {tool}", flush=True)
        # Some tests make the driver refuse a call on purpose.
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command += [sys.executable, "-m", "pytest", "-q", "-m", "cuda or gpu", *paths]
        passed &= subprocess.run(command, cwd=ROOT).returncode == 0
    return passed


def run_benchmarks() -> bool:
    import torch
    from benchmark import COPY_BYTES, copier, event_timer, measure
    from workloads import Sizes, workloads

    copy = copier(COPY_BYTES, "cuda:0")
    time = event_timer(copy)
    bandwidth = 2 * COPY_BYTES / time(copy)
    print(f"{torch.cuda.get_device_name(0)}: a copy reads and writes {bandwidth / 1e9:.0f} GB/s", flush=True)
    passed = True
    for result in measure(workloads(Sizes(), "cuda:0"), time, bandwidth):
        print(result, flush=True)
        passed &= result.passed
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    only = parser.parse_args(arguments).only
    tests, benchmarks = only != "benchmarks", only != "tests"
    if missing := whats_missing(tests, benchmarks):
        print(*missing, sep="\n", file=sys.stderr)
        return 2
    passed = run_tests(find_sanitizer()) if tests else True
    passed &= run_benchmarks() if benchmarks else True
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
