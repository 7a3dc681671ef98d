"""Check and time the CUDA back end on a GPU, within ten minutes. It installs nothing, and needs no network.

The stages go from the most telling to the least. Each one's output is printed and saved as it comes.
Exits with 1 if a stage fails, misses a target or runs out of time, and with 2 if there is no GPU.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = str(ROOT), str(ROOT / "tests")  # This checkout, installed or not.

from support.ptx import find_tool  # noqa: E402

import numkv  # noqa: E402
from numkv.cuda.runtime import driver  # noqa: E402

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZERS = "memcheck", "racecheck", "synccheck", "initcheck"
# The bindings probe for functions that a driver may lack, and pytest takes a while to reach the first launch.
SANITIZER_OPTIONS = "--error-exitcode", "1", "--report-api-errors", "no", "--launch-timeout", "0"


class Stage(NamedTuple):
    """Its commands run side by side, for at most `share` of the time that is left."""

    commands: dict[str, list[str]]
    share: float
    lacks: str | None = None


def stages(rehearse: bool) -> dict[str, Stage]:
    """A rehearsal takes a small part of each, and has no sanitizer but the interpreter."""
    python, parallel = sys.executable, [*PYTEST, "-n", "0" if rehearse else "logical"]

    def sized(whole: list[str], tiny: list[str]) -> list[str]:
        return tiny if rehearse else whole

    warmup = [python, "-m", "numkv", "warmup", "--device", "cuda", *sized([], ["--arch", "sm_75"])]
    intrinsics = ["tests/cuda/test_hardware.py", "tests/cuda/test_intrinsics.py", *sized([], ["-k", "votes or ballot"])]
    kernels = ["tests/cuda/test_variants.py", *sized([], ["-k", "sm_75-copy_tokens"])]
    suite = ["-m", "hardware", *sized([], ["tests/cuda/test_streams.py"])]
    benchmarks = {name: [python, f"cuda/{name}.py", *sized([], ["--rehearse"])] for name in ("benchmark", "host_cost")}
    sanitizer = find_tool("compute-sanitizer")
    sanitized = {
        tool: [*sized([sanitizer, "--tool", tool, *SANITIZER_OPTIONS], []), *PYTEST, *kernels] for tool in SANITIZERS
    }
    return {
        "compile": Stage({"": warmup}, 0.3),
        "intrinsics": Stage({"": parallel + intrinsics}, 0.2),
        "kernels": Stage({"": parallel + kernels}, 0.2),
        "benchmarks": Stage({"": benchmarks["benchmark"]}, 0.3),
        "host": Stage({"": benchmarks["host_cost"]}, 0.2),
        "suite": Stage({"": parallel + suite}, 0.6),
        "sanitizers": Stage(
            sanitized, 1, None if sanitizer or rehearse else "compute-sanitizer, on the PATH or in CUDA_HOME"
        ),
    }


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _relay(label: str, process: subprocess.Popen, log: TextIO) -> int:
    for line in process.stdout:
        for file in sys.stdout, log:
            print(f"{label}: " * bool(label) + line.rstrip("\n"), file=file, flush=True)
    return process.wait()


def run_stage(stage: Stage, seconds: float, log: TextIO, environment: dict[str, str]) -> str:
    """Gives the verdict."""
    if stage.lacks:
        return f"NOT RUN: it needs {stage.lacks}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **options)
        for command in stage.commands.values()
    ]
    timer = threading.Timer(seconds, lambda: list(map(_kill, processes)))
    timer.start()
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            statuses = list(pool.map(_relay, stage.commands, processes, [log] * len(processes)))
            late = timer.finished.is_set() or not timer.is_alive()
        finally:
            timer.cancel()
            for process in processes:
                _kill(process)
    if not any(statuses):
        return "passed"
    return "OUT OF TIME" if late and set(statuses) <= {0, -signal.SIGKILL} else "FAILED"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*stages(False), "tests"], help="tests: all that time nothing")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "cuda-check", help="a folder for the logs")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all stages (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes on the PTX interpreter, with no GPU")
    options = parser.parse_args(arguments)
    deadline, every = time.monotonic() + 60 * options.minutes, stages(options.rehearse)
    wanted = set(options.only or every)
    wanted |= every.keys() - {"benchmarks", "host"} if "tests" in wanted else set()
    chosen = {name: stage for name, stage in every.items() if name in wanted}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {})
    try:
        device = "the PTX interpreter" if options.rehearse else driver.device_name()
    except numkv.BackendUnavailableError as error:
        print(error, file=sys.stderr)
        return 2

    options.out.mkdir(parents=True, exist_ok=True)
    summary, verdicts = [f"numkv {numkv.__version__} on {device}"], []
    for name, stage in chosen.items():
        print(f"== {name}", flush=True)
        started, share = time.monotonic(), 1 if name == list(chosen)[-1] else stage.share
        with (options.out / f"{name}.log").open("w") as log:
            verdicts.append(run_stage(stage, share * (deadline - started), log, environment))
        summary.append(f"{name:<12} {time.monotonic() - started:4.0f} s  {verdicts[-1]}")
        (options.out / "summary.txt").write_text("\n".join(summary) + "\n")
        print(summary[-1], flush=True)
    print("", *summary, f"The logs are in {options.out}", sep="\n")
    return 0 if set(verdicts) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
