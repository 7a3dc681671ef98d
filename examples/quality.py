"""What each cache format costs in quality and gains in size and speed, measured on a real model.

    pip install '.[examples]'
    python examples/quality.py
    python examples/quality.py --model Qwen/Qwen2.5-0.5B-Instruct --text book.txt --tokens 2048

The model of llama.py reads one text through a cache of each format, and its predictions are compared with those
that it makes through float32. It then does so again with outliers added to its keys. llama.cpp's q8_0 and q4_0 are
simulated in NumPy for comparison. A Markdown table goes to stdout, and the trade-off is drawn to a file.

The default text, prose.txt, is fiction written by a language model.
"""

import argparse
import dataclasses
import math
import statistics
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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

BY_CHANNEL = ["int8_channel", "int4_channel"]
FORMATS = ["float32", "float16", "bfloat16", *BY_CHANNEL, "int8", "float8_e4m3fn", "float8_e5m2", "int8,int4", "int4"]
SIMULATED = {"q8_0": (8, False), "q8_0, rotated": (8, True), "q4_0, rotated": (4, True)}  # bits, and whether rotated
DEFAULT_TEXT = Path(__file__).with_name("prose.txt")
CHUNK_SIZE = 256
CHANNEL_CHUNK_SIZE = 8  # these formats round no token before its step has ended, so long steps would flatter them
TIMED_STEPS = 25

# ---- Imitating other models and other caches


def with_outliers(model: llama.Model) -> llama.Model:
    """Keys like Qwen2's: in every layer four channels are 8 times as large, and in four layers two have a bias."""
    rng, last, layers = np.random.default_rng(0), len(model.layers) - 1, []
    keys, pairs = slice(model.num_heads, model.num_heads + model.num_kv_heads), model.head_dim // 2
    for index, layer in enumerate(model.layers):
        gain = np.ones((keys.stop + model.num_kv_heads, 2, pairs), np.float32)
        large = rng.choice(
            pairs, 2, replace=False
        )  # whole pairs of RoPE, and smaller queries: the scores stay the same
        gain[: keys.start, :, large], gain[keys, :, large] = 1 / 8, 8
        bias = np.zeros_like(gain) if layer.qkv.bias is None else layer.qkv.bias.reshape(gain.shape) * gain
        if index in (0, 1, len(model.layers) // 2, last):
            bias[keys, 0, -2:] += rng.uniform(100, 300, (model.num_kv_heads, 2))  # in the pairs that turn slowest
        layers.append(layer._replace(qkv=llama.Linear(layer.qkv.weight * gain.ravel(), bias.ravel())))
    return dataclasses.replace(model, layers=layers)


def round_like_llama_cpp(x: np.ndarray, bits: int, is_rotated: bool) -> np.ndarray:
    """Each 32 channels of a token share a float16 step. The rotation is a Hadamard transform of 64 channels."""
    rotation = np.ones((1, 1), np.float32)
    while is_rotated and len(rotation) < math.gcd(x.shape[-1], 64):
        rotation = np.block([[rotation, rotation], [rotation, -rotation]]) / math.sqrt(2)
    groups = (x.reshape(-1, len(rotation)) @ rotation).reshape(-1, math.gcd(x.shape[-1], 32))
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1, keepdims=True), axis=1)
    step, top = extreme / (127 if bits == 8 else -8), 2 ** (bits - 1)
    rounded = np.rint(groups / np.where(step == 0, 1, step)).clip(-top, top - 1) * step.astype(np.float16)
    return (rounded.reshape(-1, len(rotation)) @ rotation).reshape(x.shape)


class SimulatedStep:
    """A step that rounds keys and values on their way into a float32 cache."""

    def __init__(self, step: Any, name: str) -> None:
        self.step, self.name, self.positions = step, name, step.positions

    def attend(self, layer: int, query: np.ndarray, key: np.ndarray, value: np.ndarray, **options: Any) -> np.ndarray:
        key, value = (round_like_llama_cpp(each, *SIMULATED[self.name]) for each in (key, value))
        return self.step.attend(layer, query, key, value, **options)


# ---- Measuring


class Quality(NamedTuple):
    divergence: float  # KL, from the float32 cache's predictions, in nats a token
    perplexity: float
    bytes_per_token: float


class Cost(NamedTuple):
    """At the end of a long context."""

    bytes_per_token: float
    seconds: float | None  # of one token's step, with every layer's attention and none of the model's weights


class Result(NamedTuple):
    format: str
    plain: Quality
    outliers: Quality
    cost: Cost


def allocate(model: llama.Model, length: int, dtype: str) -> numkv.KVCache:
    """With as much room as float32 would take. Memory that stays unused is never touched."""
    shape = len(model.layers), model.num_kv_heads, model.head_dim
    max_bytes = (length + 256) * 8 * math.prod(shape)
    return numkv.KVCache(*shape, max_bytes=max_bytes, dtype=llama.parse_dtype(dtype), prefix_caching=False)


def log_probabilities(model: llama.Model, states: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(states), CHUNK_SIZE):
        for logits in model.head(states[start : start + CHUNK_SIZE]):
            shifted = logits.astype(np.float64) - logits.max()  # float32 would drown the divergence of float16
            yield shifted - np.log(np.exp(shifted).sum())


def predict(model: llama.Model, tokens: list[int], kv: numkv.KVCache, simulated: str = "") -> Iterator[np.ndarray]:
    """For each token, the log-probabilities of the next. Every key and value is read from the cache, even its own."""
    kv.add("text", tokens)
    states = []
    while chunk := kv.next_chunk("text", CHANNEL_CHUNK_SIZE if str(kv.dtype) in BY_CHANNEL else CHUNK_SIZE):
        with kv.step({"text": chunk}) as step, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a key channel")  # the table shows what it warns of
            states.append(llama.forward(model, SimulatedStep(step, simulated) if simulated else step, chunk))
    return log_probabilities(model, np.concatenate(states))


def predict_baseline(model: llama.Model, tokens: list[int]) -> list[np.ndarray]:
    return list(predict(model, tokens, allocate(model, len(tokens), "float32")))


def compare(predictions: Iterable[np.ndarray], baseline: list[np.ndarray], tokens: list[int]) -> tuple[float, float]:
    """The mean KL divergence, and the perplexity."""
    divergences, surprises = [], []
    for position, (predicted, exact) in enumerate(zip(predictions, baseline, strict=True)):
        divergences.append(np.exp(exact) @ (exact - predicted))
        if position + 1 < len(tokens):
            surprises.append(-predicted[tokens[position + 1]])
    return statistics.fmean(divergences), math.exp(statistics.fmean(surprises))


def measure_quality(model: llama.Model, tokens: list[int], kv: numkv.KVCache, baseline: list[np.ndarray]) -> Quality:
    return Quality(*compare(predict(model, tokens, kv), baseline, tokens), kv.used_bytes / len(tokens))


def simulated_bytes(model: llama.Model, name: str) -> float:
    return 2 * len(model.layers) * model.num_kv_heads * model.head_dim * (SIMULATED[name][0] / 8 + 2 / 32)


def measure_qualities(model: llama.Model, tokens: list[int], description: str) -> list[Quality]:
    baseline, qualities = predict_baseline(model, tokens), []
    for name in tqdm([*FORMATS, *SIMULATED], desc=description, unit="pass"):
        if name in SIMULATED:
            predictions = predict(model, tokens, allocate(model, len(tokens), "float32"), name)
            qualities.append(Quality(*compare(predictions, baseline, tokens), simulated_bytes(model, name)))
        else:
            qualities.append(measure_quality(model, tokens, allocate(model, len(tokens), name), baseline))
    return qualities


def measure_cost(model: llama.Model, context: int, name: str) -> Cost:
    """A small model's weights hide its cache, so time the cache alone. Speed does not depend on the data."""
    if name in SIMULATED:
        return Cost(simulated_bytes(model, name), None)
    rng, kv = np.random.default_rng(0), allocate(model, context + TIMED_STEPS, name)
    query = rng.standard_normal((1, model.num_heads, model.head_dim), np.float32)
    key, value = rng.standard_normal((2, context, model.num_kv_heads, model.head_dim), np.float32)

    def append(query: np.ndarray, **options: Any) -> float:
        started = time.perf_counter()
        with kv.step({"text": [0] * len(query)}) as step:
            for layer in range(kv.num_layers):
                step.attend(layer, query, key[: len(query)], value[: len(query)], **options)
        return time.perf_counter() - started

    kv.add("text", [0] * context)
    append(key, sliding_window=1)  # only fills the cache
    return Cost(kv.used_bytes / context, statistics.median(append(query) for _ in range(TIMED_STEPS)))


def measure(model: llama.Model, tokens: list[int], context: int) -> list[Result]:
    names = [*FORMATS, *SIMULATED]
    plain = measure_qualities(model, tokens, "plain keys")
    outliers = measure_qualities(with_outliers(model), tokens, "outliers")
    costs = [measure_cost(model, context, name) for name in tqdm(names, desc="speed", unit="format")]
    return list(map(Result, names, plain, outliers, costs))


# ---- Reporting


def two_digits(number: float) -> str:
    return np.format_float_positional(number, precision=2, unique=False, fractional=False, trim="-")


def sizes(results: list[Result]) -> np.ndarray:
    """Each format's as a share of float16's, after the text and after the long context."""
    held = np.array([(each.plain.bytes_per_token, each.cost.bytes_per_token) for each in results])
    return held / held[FORMATS.index("float16")]


def table(results: list[Result], tokens: int, context: int) -> str:
    costs = f"size at {tokens:,}", f"size at {context:,}", f"step at {context:,}"
    rows = [["format", "KL", "KL, outliers", "perplexity", "perplexity, outliers", *costs]]
    for (name, plain, outliers, cost), shares in zip(results, sizes(results), strict=True):
        cells = [two_digits(plain.divergence), two_digits(outliers.divergence)]
        cells += [f"{plain.perplexity:.2f}", f"{outliers.perplexity:.2f}", *(f"{share:.0%}" for share in shares)]
        rows.append([name, *cells, "simulated" if cost.seconds is None else f"{1000 * cost.seconds:.1f} ms"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {name:{first}} | {' | '.join(map(str.rjust, cells, widths))} |" for name, *cells in rows)


def colour_of(name: str) -> str:
    return "#2a7ab9" if name in BY_CHANNEL else "#d9a441" if name in SIMULATED else "0.55"


def draw_quality(axes: Axes, results: list[Result]) -> None:
    for row, (name, plain, outliers, _) in enumerate(results):
        if plain.divergence > 0 and outliers.divergence > 0:  # a log scale has no place for the baseline
            axes.plot([plain.divergence, outliers.divergence], [row, row], color=colour_of(name))
            axes.plot(outliers.divergence, row, "D", color=colour_of(name), markerfacecolor="white", markersize=8)
            axes.plot(plain.divergence, row, "o", color=colour_of(name))
    axes.plot([], "o", color="0.3", label="the model's own keys")
    axes.plot([], "D", color="0.3", markerfacecolor="white", markersize=8, label="with imitated outliers")
    axes.legend(loc="upper right")
    axes.set(xscale="log", xlabel="mean KL divergence from a float32 cache")
    axes.grid(color="0.92")


def draw_bars(axes: Axes, names: list[str], lengths: Iterable[float], label: str, form: str) -> None:
    bars = axes.barh(range(len(names)), list(lengths), height=0.65, color=list(map(colour_of, names)))
    axes.bar_label(bars, fmt=form, padding=4)
    axes.margins(x=0.25)
    axes.set(xlabel=label, xticks=[])


def draw(results: list[Result], title: str, tokens: int, context: int) -> Figure:
    figure = Figure(figsize=(10, 4.8), dpi=150, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    quality, size, speed = figure.subplots(1, 3, sharey=True, width_ratios=[3, 1, 1])
    names, timed = [each.format for each in results], results[: len(FORMATS)]
    draw_quality(quality, results)
    draw_bars(size, names, sizes(results)[:, 1], "of float16's bytes", "{:.0%}")
    draw_bars(speed, FORMATS, [1000 * each.cost.seconds for each in timed], "ms, all layers", "{:.1f}")
    quality.set_yticks(range(len(names)), [f"simulated {name}" if name in SIMULATED else name for name in names])
    quality.invert_yaxis()
    titles = f"Error over {tokens:,} tokens of text", f"Size at {context:,}", f"Step at {context:,}"
    for axes, heading in zip(figure.axes, titles, strict=True):
        axes.set_title(heading, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    return figure


# ---- The command line


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--text", type=Path, default=DEFAULT_TEXT, metavar="FILE", help="UTF-8 (default: model-written fiction)")
    add("--tokens", type=int, default=768, metavar="N", help="how much of the text to read (default: %(default)s)")
    add("--context", type=int, default=4096, metavar="N", help="where size and speed are taken (default: %(default)s)")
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
