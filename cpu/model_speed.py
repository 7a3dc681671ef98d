"""Tokens per second of examples/llama.py beside Transformers with its stock SDPA and cache, both in float32.

    pip install '.[examples,transformers]'
    python cpu/model_speed.py

Each prefills the same random tokens, once. They then take turns to decode a few more, and drop those again.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from worker import SETTLE_SECONDS, median_ratio

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import llama

CHUNK = 512  # the example's prompt tokens in one step; Transformers is quickest with the whole prompt


class Runner(NamedTuple):
    append: Callable[[list[int]], int]  # returns the likeliest next token
    truncate: Callable[[int], object]


def stock(folder: Path) -> Runner:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="sdpa")
    cache = transformers.DynamicCache(config=model.config)

    @torch.no_grad()
    def append(tokens: list[int]) -> int:
        return int(model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits.argmax())

    return Runner(append, lambda length: cache.crop(length - cache.get_seq_length()))


def example(model: llama.Model, dtype: str, tokens: int) -> Runner:
    kv = llama.new_cache(model, llama.blocks_for(tokens) + 1, dtype, prefix_caching=False)
    kv.add("text", [0])

    def append(tokens: list[int]) -> int:
        for first in range(0, len(tokens), CHUNK):
            logits = llama.next_logits(model, kv, {"text": tokens[first : first + CHUNK]})
        return int(logits.argmax())

    return Runner(append, lambda length: kv.truncate("text", length))


def timed(runner: Runner, tokens: list[int], steps: int = 1) -> float:
    time.sleep(SETTLE_SECONDS)
    started = time.perf_counter()
    for _ in range(steps):
        tokens = [runner.append(tokens)]
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    folder = llama.find_model(args.model)
    model, longest = llama.load_model(folder), args.context + args.new_tokens
    runners = {"Transformers": stock(folder)}
    runners |= {f"the example, {dtype} cache": example(model, dtype, longest) for dtype in ("float32", "float16")}
    prompt = [0, *np.random.default_rng(0).integers(len(model.embedding), size=args.context - 1).tolist()]

    prefill: dict[str, float] = {}
    for name, runner in runners.items():
        timed(runner, prompt[:64], steps=3)  # compiles
        runner.truncate(0)  # After even one cached token, Transformers gives SDPA a dense mask, which is slower.
        prefill[name] = timed(runner, prompt)
    decode: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(args.turns):
        for name, runner in runners.items():
            decode[name].append(timed(runner, prompt[-1:], args.new_tokens))
            runner.truncate(args.context)

    print("| | prefill, tokens/s | decode, tokens/s | decode, times Transformers |\n|---|---:|---:|---:|")
    for name, times in decode.items():
        speeds = f"{args.context / prefill[name]:.0f} | {args.new_tokens / statistics.median(times):.1f}"
        print(f"| {name} | {speeds} | {median_ratio(decode['Transformers'], times):.2f} |")


if __name__ == "__main__":
    main()
