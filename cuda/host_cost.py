"""Times the Python of a repeated `write_kv` and `paged_attention`. Exits with 1 if one takes over 25 microseconds.

That is measured against a mock of NVIDIA's bindings that answers at once, and whose own time is left out.
With a GPU, the same calls are then timed on torch's tensors and the real driver.
"""

import argparse
import contextlib
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = str(ROOT), str(ROOT / "tests")  # This checkout, installed or not.

from support.cuda_backend import has_gpu  # noqa: E402
from support.cuda_bindings import FAKED, OK, fake_cuda  # noqa: E402

import numkv  # noqa: E402
from numkv.cuda.runtime import driver, memory  # noqa: E402

TARGET_MICROSECONDS = 25
_LENGTH, _BLOCK_SIZE = 4096, 16  # Long enough to be split, which takes scratch and a second launch.


def calls(zeros: Callable[..., Any]) -> dict[str, Callable[[], Any]]:
    blocks = _LENGTH // _BLOCK_SIZE
    batch, slots = numkv.Batch([range(blocks)], [_LENGTH], block_size=_BLOCK_SIZE), np.array([5])
    query, out, key, value = (zeros(1, heads, 128) for heads in (32, 32, 8, 8))
    found = {}
    for dtype in "float16", "int8":
        cache = numkv.PagedCache.allocate(blocks, _BLOCK_SIZE, 8, 128, dtype=dtype, device="cuda")
        found |= {
            f"write_kv, {dtype}": lambda cache=cache: numkv.write_kv(key, value, cache, batch),
            f"write_kv, {dtype}, raw slots": lambda cache=cache: numkv.write_kv(key, value, cache, slots),
            f"paged_attention, {dtype}": lambda cache=cache: numkv.paged_attention(query, cache, batch),
            f"paged_attention, {dtype}, out=": lambda cache=cache: numkv.paged_attention(query, cache, batch, out=out),
        }
    return found


def microseconds(call: Callable[[], Any], repeats: int, before: Callable[[], Any] = lambda: None) -> float:
    return min(timeit.repeat(call, before, number=100, repeat=repeats)) * 1e4


def against_the_mock(repeats: int) -> dict[str, float]:
    times, log = {}, []
    with fake_cuda(contextlib.nullcontext) as cuda:  # Nothing that is allocated here outlives it.
        cuda.api.cuLaunchKernel = lambda *args: (OK,)
        driver.current_device()
        for name, call in calls(lambda *shape: memory.zeros(shape, np.dtype(np.float16))).items():
            call()
            working = {each: getattr(cuda.api, each) for each in FAKED}
            for each, function in working.items():
                setattr(cuda.api, each, lambda *args, e=each, f=function: log.append((e, args, f(*args))) or log[-1][2])
            log.clear()
            call()
            for each, _, reply in log:
                setattr(cuda.api, each, lambda *args, reply=reply: reply)
            mocked = [(getattr(cuda.api, each), args) for each, args, _ in log]
            own = sum(
                microseconds(lambda f=f, args=args: f(*args), repeats) - microseconds(lambda: None, repeats)
                for f, args in mocked
            )
            times[name] = microseconds(call, repeats) - own
            vars(cuda.api).update(working)
        del call
    return times


def on_the_gpu(repeats: int) -> dict[str, float]:
    import torch

    times = {}
    for name, call in calls(lambda *shape: torch.zeros(shape, dtype=torch.float16, device="cuda")).items():
        call()
        times[name] = microseconds(call, repeats, torch.cuda.synchronize)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="time each call briefly, and judge nothing")
    rehearse = parser.parse_args().rehearse
    repeats = 1 if rehearse else 30
    mocked = against_the_mock(repeats)
    real = on_the_gpu(repeats) if has_gpu() else {}
    print(f"{'microseconds a call':<32} {'Python':>8}" + "  with torch and the driver" * bool(real))
    for name, time in mocked.items():
        print(f"{name:<32} {time:8.1f}" + (f"{real[name]:27.1f}" if real else ""))
    return 0 if rehearse or max(mocked.values()) <= TARGET_MICROSECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
