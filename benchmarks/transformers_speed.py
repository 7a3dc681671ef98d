"""Transformers on numkv, beside its stock SDPA and cache: `python -m benchmarks.transformers_speed`.

Tokens per second of `model.generate`, after a prompt of random tokens. The contenders take turns on one model.
"""

import argparse
import time
from collections import defaultdict

import numpy as np


def seconds(call, *args, **options):
    started = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - started


def main():
    # Imported late, because asv imports every module here.
    import torch
    import transformers

    from numkv import SnapKV
    from numkv.compat.transformers import NumKVCache

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="the model's")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=12)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    config, budget = model.config, max(args.context // 4, SnapKV.window)
    contenders = {
        "stock SDPA and cache": ("sdpa", lambda: transformers.DynamicCache(config=config)),
        "NumKVCache": ("numkv", lambda: NumKVCache(config)),
        "NumKVCache, int8": ("numkv", lambda: NumKVCache(config, dtype="int8")),
        f"NumKVCache, SnapKV({budget})": ("numkv", lambda: NumKVCache(config, compression=SnapKV(budget))),
    }
    torch.manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, args.context + 1))

    def generate(ids, cache, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, do_sample=False, **lengths)

    SnapKV(32).select(*[torch.ones(64, 1, 64, dtype=model.dtype)] * 2)  # compiles
    caches, prefill, decode = {}, {}, defaultdict(list)
    for name, (attention, new_cache) in contenders.items():
        model.set_attn_implementation(attention)
        generate(ids[:, :128], new_cache(), 2)  # compiles
        caches[name] = new_cache()
        prefill[name] = seconds(generate, ids[:, :-1], caches[name], 1)
    for _ in range(args.turns):
        for name, (attention, _) in contenders.items():
            model.set_attn_implementation(attention)
            decode[name].append(seconds(generate, ids, caches[name], args.new_tokens))
            caches[name].crop(-args.new_tokens)

    print("| | prefill, tokens/s | decode, tokens/s | decode, times the stock |\n|---|---:|---:|---:|")
    stock = next(iter(decode.values()))
    for name, times in decode.items():
        speeds = f"{args.context / prefill[name]:.0f} | {args.new_tokens / np.median(times):.1f}"
        print(f"| {name} | {speeds} | {np.median(np.divide(stock, times)):.2f} |")


if __name__ == "__main__":
    main()
