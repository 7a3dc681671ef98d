"""What compression costs: hide a number in a long prompt, drop most of the cache, and ask for the number.

    pip install '.[examples]'
    python examples/retrieval.py
    python examples/retrieval.py --tokens 1000 --depths 5 --budgets 25 10
    python examples/retrieval.py --dtype int4_channel --budgets 25

Prints a Markdown table of the answers found and the bytes held, for each budget and scorer, with equal and with unequal
heads, and draws it.
"""

import argparse
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llama
import numpy as np

import numkv

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing.name} is not installed; run: pip install '.[examples]'")

PROSE = Path(__file__).parent / "prose.txt"
FACT = " The secret number of the lighthouse keeper is {}."
QUESTION = "\n\nWhat is the secret number of the lighthouse keeper?"
ANSWER_START = "The secret number of the lighthouse keeper is"
ANSWER_TOKENS, CHUNK_TOKENS, WINDOW = 8, 512, 32
SPARE_TOKENS = 192  # for the answer, each head's last block, and the tokens that a 4-bit cache keeps in 16 bits
SCORERS = {"SnapKV": numkv.SnapKV(window=WINDOW), "KeyDiff": numkv.KeyDiff(), "Recent": numkv.Recent()}
GUARANTEED = {"equal": 1.0, "unequal": 0.2}  # the part of the budget that each head is sure of


class Trial(NamedTuple):
    percent: int
    scorer: str = ""
    heads: str = ""


WHOLE = Trial(100)


@dataclass
class Tally:
    found: int = 0
    most_bytes: int = 0


class Poll:
    """A policy that keeps everything, and notes each scorer's scores, so that one prefill serves all trials."""

    window = WINDOW

    def __init__(self) -> None:
        self.scores: dict[tuple[str, int], np.ndarray] = {}

    def select(self, query: Any, key: Any, context: Any) -> np.ndarray:
        for name, scorer in SCORERS.items():
            self.scores[name, context.layer] = scorer.score(query, key, context)
        return np.tile(np.arange(len(key)), (key.shape[1], 1))


def make_prompts(folder: Path, tokens: int, depths: int) -> Iterator[tuple[list[int], str]]:
    """Prompts of `tokens` tokens and their answers. The fact moves from the end to the start, for long prefix hits."""
    tokenizer, chance = llama.load_tokenizer(folder), random.Random(0)

    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    sentences = [ids(f" {sentence}") for sentence in re.split(r"(?<=\.)\s+", PROSE.read_text("utf-8").strip())]
    filler: list[int] = []
    breaks = [0]
    while len(filler) < tokens:
        for sentence in chance.sample(sentences, len(sentences)):
            filler += sentence
            breaks.append(len(filler))
    # Two different texts show where the chat template puts the user's turn.
    one, other = (llama.encode(folder, tokenizer, text + QUESTION, raw=False) for text in ("A", "B"))
    at = next(index for index, token in enumerate(one) if token != other[index])
    opening, closing = one[:at], one[at + 1 :] + ids(ANSWER_START)
    for depth in reversed(range(depths)):
        answer = str(chance.randrange(10_000, 100_000))
        fact = ids(FACT.format(answer))
        room = tokens - len(opening) - len(fact) - len(closing)
        if room < 0:
            sys.exit(f"error: --tokens is {tokens}, but the fact and the question alone take {tokens - room}")
        at = max(each for each in breaks if each <= room * (depth + 0.5) / depths)
        yield opening + filler[:at] + fact + filler[at:room] + closing, answer


def ask(
    model: llama.Model, kv: numkv.KVCache, trials: list[Trial], prompt: list[int]
) -> dict[Trial, tuple[int, list[int]]]:
    """The bytes held and the reply, for the whole prompt and for each trial's part of it."""
    for start in range(kv.add(WHOLE, prompt), len(prompt), CHUNK_TOKENS):
        logits = llama.next_logits(model, kv, {WHOLE: prompt[start : start + CHUNK_TOKENS]})
    held, scores = {WHOLE: kv.used_bytes}, kv.compression.scores
    for trial in trials:
        budget, before = len(prompt) * trial.percent // 100, kv.used_bytes
        policy = numkv.Eviction(SCORERS[trial.scorer], budget, guaranteed=GUARANTEED[trial.heads])
        kv.fork(WHOLE, trial)
        kv.keep(trial, [policy.choose(scores[trial.scorer, layer]) for layer in range(kv.num_layers)])
        held[trial] = kv.used_bytes - before
    replies = {trial: [int(logits.argmax())] for trial in held}
    for _ in range(ANSWER_TOKENS - 1):
        logits = llama.next_logits(model, kv, {trial: reply[-1:] for trial, reply in replies.items()})
        for reply, token in zip(replies.values(), logits.argmax(axis=1).tolist(), strict=True):
            reply.append(token)
    for trial in replies:
        kv.free(trial)
    return {trial: (held[trial], replies[trial]) for trial in replies}


def measure(folder: Path, tokens: int, depths: int, budgets: list[int], dtype: str) -> dict[Trial, Tally]:
    model, tokenizer = llama.load_model(folder), llama.load_tokenizer(folder)
    if tokens + ANSWER_TOKENS > len(model.cos):
        sys.exit(f"error: {tokens} tokens and the answer exceed the context of {len(model.cos)}")
    trials = [Trial(percent, scorer, heads) for percent in budgets for scorer in SCORERS for heads in GUARANTEED]
    # The whole prompt twice, so that the last one is still there as a prefix.
    blocks = sum(llama.blocks_for(tokens * trial.percent // 100 + SPARE_TOKENS) for trial in [WHOLE, WHOLE, *trials])
    kv = llama.new_cache(model, blocks, dtype, block_size=None, compression=Poll())
    tallies = {trial: Tally() for trial in [WHOLE, *trials]}
    for done, (prompt, answer) in enumerate(make_prompts(folder, tokens, depths), 1):
        for trial, (held, reply) in ask(model, kv, trials, prompt).items():
            tallies[trial].found += answer in tokenizer.decode(reply)
            tallies[trial].most_bytes = max(tallies[trial].most_bytes, held)
        print(f"{done} of {depths} prompts; {tallies[WHOLE].found} answered from the whole cache", file=sys.stderr)
    return tallies


def table(tallies: dict[Trial, Tally], budgets: list[int]) -> str:
    def row(percent: int, heads: str, own: list[Tally]) -> list[Any]:
        return [f"{percent}%", heads, f"{max(each.most_bytes for each in own) / 2**20:.1f}", *(t.found for t in own)]

    rows = [["budget", "heads", "MiB held", *SCORERS], ["---:", "---", *["---:"] * (1 + len(SCORERS))]]
    rows.append(row(100, "equal", [tallies[WHOLE]] * len(SCORERS)))
    for percent in budgets:
        rows += [row(percent, heads, [tallies[percent, name, heads] for name in SCORERS]) for heads in GUARANTEED]
    return "\n".join(f"| {' | '.join(map(str, each))} |" for each in rows)


def draw(tallies: dict[Trial, Tally], budgets: list[int], depths: int, title: str) -> Figure:
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplots(1, len(SCORERS), sharex=True, sharey=True)
    styles = {
        "equal": {"color": "#2a7ab9", "marker": "o", "markersize": 9},
        "unequal": {"color": "#c8452f", "marker": "s"},
    }
    for axes, name in zip(panels, SCORERS, strict=True):
        for heads, style in styles.items():
            own = [*(tallies[percent, name, heads] for percent in sorted(budgets)), tallies[WHOLE]]
            sizes, found = [each.most_bytes / 2**20 for each in own], [each.found for each in own]
            axes.plot(sizes, found, label=f"{heads} heads", linestyle="-" if heads == "equal" else "--", **style)
        axes.set(title=name, xscale="log", xlabel="MiB held", ylim=(-0.05 * depths, 1.05 * depths))
        axes.set_xticks(sizes, [f"{size:.0f}" for size in sizes])
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel=f"numbers found, of {depths}", yticks=range(0, depths + 1, max(depths // 4, 1)))
    panels[0].legend(frameon=False, loc="lower right")
    return figure


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--tokens", type=int, default=4000, metavar="N", help="the prompt's length (default: %(default)s)")
    add("--depths", type=int, default=20, metavar="N", help="places of the fact (default: %(default)s)")
    add("--budgets", type=int, nargs="+", default=[50, 25, 10, 5], metavar="PERCENT", help="(default: %(default)s)")
    add("--dtype", default="float16", help="the cache's format, such as int4_channel (default: %(default)s)")
    add("--output", type=Path, default="retrieval.png", metavar="FILE", help="the picture (default: %(default)s)")
    args = parser.parse_args(argv)
    args.budgets = list(dict.fromkeys(args.budgets))
    if args.depths < 1 or not all(args.tokens * share // 100 >= WINDOW and share < 100 for share in args.budgets):
        sys.exit(f"error: --depths must be at least 1, and each of --budgets from {WINDOW} tokens to 99 percent")
    if not args.output.parent.is_dir():
        sys.exit(f"error: there is no folder {args.output.parent}")
    if args.output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        sys.exit(f"error: {args.output} must end in a kind of picture, such as .png or .svg")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    tallies = measure(llama.find_model(args.model), args.tokens, args.depths, args.budgets, args.dtype)
    print(f"Answers found, of {args.depths}:\n\n{table(tallies, args.budgets)}")
    title = f"A number in {args.tokens:,} tokens: {Path(args.model).name}, {args.dtype}"
    draw(tallies, args.budgets, args.depths, title).savefig(args.output)
    print(f"Drew {args.output}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except numkv.NumKVError as error:  # an unknown dtype, or a model with sliding windows
        sys.exit(f"error: {error}")
