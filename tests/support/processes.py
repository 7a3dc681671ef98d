"""Running code in a fresh interpreter, for what cannot be undone or survived in this one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numkv

PACKAGE = Path(numkv.__file__).parent


def start(code, *, package=PACKAGE, **variables):
    """Start `code` with this numkv and the test helpers importable. A variable that is None is removed."""
    folders = str(package.parent), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))} | variables
    return subprocess.Popen(
        [sys.executable, "-P", "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, quiet=False):
    """If it must be `quiet`, it may print no error, as a thread or a fork handler that fails does."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert (process.returncode, errors * quiet) == (0, ""), f"exit status {process.returncode}\n{output}\n{errors}"
    return output.strip()


def run(code, quiet=False, **options):
    return output_of(start(code, **options), quiet)
