"""What each cache format costs in quality and gains in size and speed, measured on a real model.

    pip install '.[examples]'
    python examples/quality.py
    python examples/quality.py --model Qwen/Qwen2.5-0.5B-Instruct --text book.txt --tokens 2048

The model of llama.py reads one text through a cache of each format, and its predictions are compared with those
that it makes through float32. A Markdown table goes to stdout, and the trade-off is drawn to a file.

The default text, prose.txt, is fiction written by a language model.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import llama
import numpy as np

import numkv

try:
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing.name.partition('.')[0]} is not installed; run: pip install '.[examples]'")

FORMATS = ["float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e5m2", "int8,int4", "int4"]
DEFAULT_TEXT = Path(__file__).with_name("prose.txt")
CHUNK_SIZE = 256
TIMED_STEPS = 25

# ---- Measuring


class Quality(NamedTuple):
    divergence: float  # KL, from the float32 cache's predictions, in nats a token
    perplexity: float
    bytes_per_token: float


class Result(NamedTuple):
    format: str
    quality: Quality
    step_seconds: float  # the whole model's, for one token at the end of the text
    attention_seconds: float  # of every layer's attention alone, for one token at the end of a long context


def allocate(model: llama.Model, length: int, dtype: str) -> numkv.KVCache:
    return llama.new_cache(model, llama.blocks_for(length), dtype, prefix_caching=False, sliding_window=None)


def predict(model: llama.Model, tokens: list[int], kv: numkv.KVCache) -> Iterator[np.ndarray]:
    """For each token, the log-probabilities of the next. Every key and value is read from the cache, even its own."""
    kv.add("text", tokens)
    for start in range(0, len(tokens), CHUNK_SIZE):
        chunk = tokens[start : start + CHUNK_SIZE]
        with kv.step({"text": chunk}) as step:
            states = llama.forward(model, step, chunk)
        for logits in model.head(states):
            shifted = logits.astype(np.float64) - logits.max()  # float32 would drown the divergence of float16
            yield shifted - np.log(np.exp(shifted).sum())


def predict_baseline(model: llama.Model, tokens: list[int]) -> list[np.ndarray]:
    return list(predict(model, tokens, allocate(model, len(tokens), "float32")))


def measure_quality(model: llama.Model, tokens: list[int], kv: numkv.KVCache, baseline: list[np.ndarray]) -> Quality:
    divergences, surprises = [], []
    for position, (predicted, exact) in enumerate(zip(predict(model, tokens, kv), baseline, strict=True)):
        divergences.append(np.exp(exact) @ (exact - predicted))
        if position + 1 < len(tokens):
            surprises.append(-predicted[tokens[position + 1]])
    size = kv.nbytes / (kv.num_blocks * kv.block_size)
    return Quality(statistics.fmean(divergences), math.exp(statistics.fmean(surprises)), size)


def median_seconds(run: Callable[[], object]) -> float:
    run()  # compiles
    seconds = []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def time_step(model: llama.Model, tokens: list[int], kv: numkv.KVCache) -> float:
    """Decode the last token of the text in `kv` again."""

    def decode() -> None:
        kv.truncate("text", len(tokens) - 1)
        llama.next_logits(model, kv, {"text": tokens[-1:]})

    return median_seconds(decode)


def time_attention(model: llama.Model, context: int, dtype: str) -> float:
    """A small model's weights hide its cache, so time attention alone too. Speed does not depend on the data."""
    rng = np.random.default_rng(0)
    query = rng.standard_normal((1, model.num_heads, model.head_dim), np.float32)
    key, value = rng.standard_normal((2, context, model.num_kv_heads, model.head_dim), np.float32)
    blocks = llama.blocks_for(context)
    shape = blocks, llama.BLOCK_SIZE, model.num_kv_heads, model.head_dim
    caches = [numkv.PagedCache.allocate(*shape, dtype=llama.parse_dtype(dtype)) for _ in model.layers]
    last = numkv.Batch([range(blocks)], [context], block_size=llama.BLOCK_SIZE)
    for cache in caches:
        numkv.write_kv(key, value, cache, np.arange(context))
    return median_seconds(lambda: [numkv.paged_attention(query, cache, last) for cache in caches])


def measure(model: llama.Model, tokens: list[int], context: int) -> list[Result]:
    results = []
    with tqdm(total=1 + len(FORMATS), desc="baseline", unit="pass") as progress:
        baseline = predict_baseline(model, tokens)
        progress.update()
        for dtype in FORMATS:
            progress.set_description(dtype)
            kv = allocate(model, len(tokens), dtype)
            quality = measure_quality(model, tokens, kv, baseline)
            results.append(Result(dtype, quality, time_step(model, tokens, kv), time_attention(model, context, dtype)))
            progress.update()
    return results


# ---- Reporting


def two_digits(number: float) -> str:
    return np.format_float_positional(number, precision=2, unique=False, fractional=False)


def table(results: list[Result], tokens: int, context: int) -> str:
    float16_size = next(each.quality.bytes_per_token for each in results if each.format == "float16")
    rows = [
        [
            "format",
            "mean KL",
            "perplexity",
            "bytes per token",
            "of float16",
            f"model at {tokens:,}",
            f"attention at {context:,}",
        ]
    ]
    for name, (divergence, perplexity, size), step, attention in results:
        quality = two_digits(divergence), f"{perplexity:.2f}", f"{size:,.0f}", f"{size / float16_size:.0%}"
        rows.append([name, *quality, f"{1 / step:.1f} tokens/s", f"{1000 * attention:.2f} ms"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {name:{first}} | {' | '.join(map(str.rjust, cells, widths))} |" for name, *cells in rows)


def draw_quality(axes: Axes, results: list[Result], colours: dict[str, str]) -> None:
    lossy = [each for each in results if each.quality.divergence > 0]  # a log scale has no place for the baseline
    for name, (divergence, _, size), _, _ in lossy:
        axes.scatter(size / 1024, divergence, s=60, color=colours[name], zorder=3)
        side = -1 if "int4" in name else 1  # away from the 8-bit formats
        where = {"xytext": (8 * side, 0), "ha": "left" if side > 0 else "right", "va": "center"}
        backing = {"facecolor": "white", "linewidth": 0, "pad": 1}
        axes.annotate(name, (size / 1024, divergence), textcoords="offset points", bbox=backing, **where)
    axes.set_xlim(0, 1.25 * max(each.quality.bytes_per_token for each in lossy) / 1024)
    axes.set(yscale="log", xlabel="KiB per token, scales included", ylabel="mean KL divergence from a float32 cache")
    axes.grid(color="0.92")


def draw_speed(axes: Axes, results: list[Result], colours: dict[str, str]) -> None:
    names, milliseconds = [each.format for each in results], [1000 * each.attention_seconds for each in results]
    bars = axes.barh(names, milliseconds, height=0.65, color=[colours[name] for name in names])
    axes.bar_label(bars, fmt="{:.2f}", padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.16)
    axes.set_xlabel("milliseconds per token, all layers")
    axes.tick_params(axis="y", length=0)


def draw(results: list[Result], title: str, tokens: int, context: int) -> Figure:
    families = {"int8,int4": "#8a5cb8", "int4": "#c8452f", "int8": "#2a7ab9"}
    colours = {name: families.get(name, "#2f9e7a" if "float8" in name else "0.5") for name in FORMATS}
    figure = Figure(figsize=(10, 4.4), dpi=150, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    quality, speed = figure.subplots(1, 2, gridspec_kw={"wspace": 0.06})
    draw_quality(quality, results, colours)
    draw_speed(speed, results, colours)
    quality.set_title(f"Error against size, over {tokens:,} tokens of text", fontsize="medium")
    speed.set_title(f"Decode attention, at a context of {context:,} tokens", fontsize="medium")
    for axes in quality, speed:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


# ---- The command line


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--text", type=Path, default=DEFAULT_TEXT, metavar="FILE", help="UTF-8 (default: model-written fiction)")
    add("--tokens", type=int, default=768, metavar="N", help="how much of the text to read (default: %(default)s)")
    add("--context", type=int, default=8192, metavar="N", help="where attention alone is timed (default: %(default)s)")
    add("--output", type=Path, default="quality.png", metavar="FILE", help="the picture (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.context < 1:
        sys.exit("error: --tokens must be at least 2, and --context at least 1")
    if not args.output.parent.is_dir():
        sys.exit(f"error: there is no folder {args.output.parent}")
    if args.output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        sys.exit(f"error: {args.output} must end in a kind of picture, such as .png or .svg")
    return args


def read_tokens(folder: Path, file: Path, count: int) -> list[int]:
    try:
        text = file.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: {file} cannot be read as text ({type(error).__name__})")
    tokens = llama.load_tokenizer(folder).encode(text).ids
    if len(tokens) < count:
        sys.exit(f"error: {file} has {len(tokens)} tokens, but --tokens is {count}")
    return tokens[:count]


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    folder = llama.find_model(args.model)
    tokens = read_tokens(folder, args.text, args.tokens)
    model = llama.load_model(folder)
    if args.tokens > len(model.cos):
        sys.exit(f"error: {args.tokens} tokens exceed the context of {len(model.cos)}")

    print("The first run also compiles each format's kernels, which is not timed.", file=sys.stderr)
    results = measure(model, tokens, args.context)
    print(table(results, args.tokens, args.context))
    draw(results, f"Cache formats on {Path(args.model).name}", args.tokens, args.context).savefig(args.output)
    print(f"Drew {args.output}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except numkv.NumKVError as error:  # an unknown kind of RoPE scaling
        sys.exit(f"error: {error}")
