"""Time whole steps of decoding through `KVCache`, so that rounding finished blocks counts too.

    python cpu/steps.py D1 D2

The formats take their steps in turns. The mean over the steps includes the rounding, and the median does not.
"""

import argparse
import statistics
import time

import numpy as np
from contenders.numkv import filled_cache
from inputs import draw, is_new
from rows import BY_CHANNEL, FORMATS, WORK, Work

_STEPS = 64
_LAYER_TOKENS = 2**18  # over all layers: far more than the processor's cache holds


def seconds_by_step(work: Work) -> dict[str, list[float]]:
    """Of one layer, for float16 and each format that is scaled by channel."""
    layers, (query, key, value) = _LAYER_TOKENS // sum(work.lengths), draw(work)
    arrays = query.reshape(-1, work.heads, work.head_dim).copy(), key[is_new(work)], value[is_new(work)]
    caches = {dtype: filled_cache(work, dtype, layers, _STEPS * work.new) for dtype in ("fp16", *BY_CHANNEL)}
    out, seconds = np.empty_like(arrays[0]), {dtype: list[float]() for dtype in caches}
    for _ in range(1 + _STEPS):
        for dtype, kv in caches.items():
            tokens, started = {sequence: [0] * work.new for sequence in kv}, time.perf_counter()
            with kv.step(tokens) as step:
                for layer in range(layers):
                    step.attend(layer, *arrays, out=out)
            seconds[dtype].append((time.perf_counter() - started) / layers)
    return {dtype: times[1:] for dtype, times in seconds.items()}  # the first step may compile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    decodes = [name for name, work in WORK.items() if work.phase == "decode" and work.cold]
    parser.add_argument("rows", nargs="+", choices=decodes, metavar="ROW", help=f"of the race: {' '.join(decodes)}")
    for name in parser.parse_args().rows:
        seconds = seconds_by_step(WORK[name])
        for dtype, own in seconds.items():
            mean, usual = statistics.mean(own), statistics.median(own)
            gains = statistics.mean(seconds["fp16"]) / mean, statistics.median(seconds["fp16"]) / usual
            print(
                f"{name} {FORMATS[dtype].name:13} mean {mean * 1e3:.3f} ms, {gains[0]:.2f}x float16 | "
                f"median {usual * 1e3:.3f} ms, {gains[1]:.2f}x float16",
                flush=True,
            )


if __name__ == "__main__":
    main()
