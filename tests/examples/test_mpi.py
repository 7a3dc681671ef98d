"""The MPI examples: two ranks on loopback must give what one process does."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import output_of

import numkv

EXAMPLES = Path(__file__).parents[2] / "examples"
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)  # the mpich wheel's
pytestmark = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra")


def start(ranks, example, *arguments):
    launch = [MPIEXEC, "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1", "-n", str(ranks)]
    environment = os.environ | {"NUMBA_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "500"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*launch, sys.executable, EXAMPLES / example, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def run(folder, ranks, example, *arguments):
    printed = output_of(start(ranks, example, *arguments, "--save", folder / "out.npy"))
    return printed, np.load(folder / "out.npy")


@pytest.mark.parametrize("kv_heads", [2, 1], ids=["divided", "shared"])
def test_heads_over_two_ranks(tmp_path, kv_heads):
    (_, whole), (printed, sharded) = (
        run(tmp_path, ranks, "mpi_heads.py", "--prompt", 40, "--kv-heads", kv_heads) for ranks in (1, 2)
    )
    assert f"{[2 * 48 * 64 * 2] * 2}" in printed
    assert whole.shape == (48, 512)
    # BLAS may sum a narrower product in another order, and a key may then round to the next float16.
    np.testing.assert_allclose(sharded, whole, atol=1e-3)


def test_heads_that_do_not_divide_are_refused():
    process = start(2, "mpi_heads.py", "--heads", 3, "--kv-heads", 1)
    assert "world_size is 2, but must divide the 3 query heads" in process.communicate()[1]
    assert process.returncode


@pytest.mark.parametrize(("prompt", "shares"), [(300, [160, 148]), (12, [16, 4])], ids=["chunks", "an empty rank"])
def test_a_context_over_two_ranks(tmp_path, prompt, shares):
    printed, sharded = run(tmp_path, 2, "mpi_context.py", "--prompt", prompt)
    assert f"{shares}" in printed
    qkv = np.random.default_rng(0).standard_normal((1, sum(shares), 12, 64), np.float32).swapaxes(1, 2)
    query, key, value = np.split(qkv, [8, 10], axis=1)
    whole = numkv.reference.attention(query, key.astype(np.float16), value.astype(np.float16))
    np.testing.assert_allclose(sharded, whole[0].swapaxes(0, 1), atol=2e-5)
