"""`numkv.compat.transformers.generate` beside Transformers' own: `python -m benchmarks.generate [ROW ...]`.

The prompts are random tokens, decoding is greedy, and no reply ends early. Each time is the median of the turns.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time

import numpy as np

import numkv

ROWS = {
    "shared": "16 prompts that share 400 tokens and have 10 to 90 of their own; 24 new tokens",
    "unrelated": "16 unrelated prompts of 20 to 600 tokens; 24 new tokens",
    "decode": "one prompt of 4,096 tokens; 24 tokens of decode",
    "stored": "the first token of a 3,000-token prompt that another process has stored",
}
CONTENDERS = "numkv", "generate", "generate_batch"
NEW_TOKENS = 24


def prompts_of(row, vocabulary):
    shared, own = {
        "shared": (400, np.linspace(10, 90, 16)),
        "unrelated": (0, np.linspace(20, 600, 16)),
        "decode": (0, [4096]),
        "stored": (0, [3000]),
    }[row]
    rng = np.random.default_rng(0)
    prefix = rng.integers(100, vocabulary, shared).tolist()
    return [prefix + rng.integers(100, vocabulary, int(length)).tolist() for length in rng.permutation(own)]


def with_numkv(model, prompts, count, cache=None):
    from numkv.compat.transformers import generate  # Imported late, because asv imports every module here.

    return generate(model, prompts, max_new_tokens=count, cache=cache)


def with_generate(model, prompts, count):
    import torch

    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=count)[:, width:].tolist()


def with_generate_batch(model, prompts, count):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    blocks = sum(-(-(len(prompt) + count) // 32) + 1 for prompt in prompts)
    outputs = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=32, num_blocks=2 * blocks, max_batch_tokens=512),
    )
    return [output.generated_tokens for output in outputs.values()]


def with_store(folder, name, model, prompts, count):
    with numkv.PrefixStore(folder, max_bytes=2**32, model=name) as store:
        dtype = str(model.dtype).removeprefix("torch.")
        cache = numkv.KVCache.from_config(model.config, max_bytes=2**30, dtype=dtype, store=store)
        return with_numkv(model, prompts, count, cache)


def timed(model, call, decode_only):
    """The replies, and the seconds: with `decode_only`, those of the model's last NEW_TOKENS passes, end to end."""
    ends = []
    hook = model.register_forward_hook(lambda *_: ends.append(time.perf_counter()))
    started, replies, seconds = time.perf_counter(), call(), time.perf_counter()
    hook.remove()
    return replies, ends[-1] - ends[-1 - NEW_TOKENS] if decode_only else seconds - started


def main():
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="the model's")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--fill", metavar="FOLDER", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    if args.fill:
        with_store(args.fill, args.model, model, prompts_of("stored", model.config.vocab_size), 1)
        return

    print("| work | " + " | ".join(f"{name}, s" for name in args.only) + " | times the faster | same replies |")
    print("|---|" + "--:|" * (len(args.only) + 2))
    for row in args.rows or ROWS:
        prompts, count = prompts_of(row, model.config.vocab_size), {"stored": 1, "decode": NEW_TOKENS + 1}
        runs = dict(zip(CONTENDERS, [with_numkv, with_generate, with_generate_batch], strict=True))
        times, replies = {name: [] for name in args.only}, {}
        with tempfile.TemporaryDirectory() as folder:
            if row == "stored" and "numkv" in args.only:
                filling = ["--model", args.model, "--dtype", args.dtype, "--fill", folder]
                subprocess.run([sys.executable, "-m", "benchmarks.generate", *filling], check=True)
                runs["numkv"] = functools.partial(with_store, folder, args.model)
            for name in args.only:
                runs[name](model, [[100] * 64], 2)  # compiles
            for _ in range(args.turns):
                for name in args.only:
                    call = functools.partial(runs[name], model, prompts, count.get(row, NEW_TOKENS))
                    replies[name], seconds = timed(model, call, decode_only=row == "decode")
                    times[name].append(seconds)
        medians = {name: np.median(each) for name, each in times.items()}
        stock = [seconds for name, seconds in medians.items() if name != "numkv"]
        ratio = f"{min(stock) / medians['numkv']:.2f}" if stock and "numkv" in medians else ""
        same = sum(all(reply == each[0] for reply in each) for each in zip(*replies.values(), strict=True))
        cells = [ROWS[row], *(f"{each:.2f}" for each in medians.values()), ratio, f"{same} of {len(prompts)}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
