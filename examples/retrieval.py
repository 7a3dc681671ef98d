"""What compression costs: hide a number in a long prompt, drop most of the cache, and ask for the number.

    pip install '.[examples]'
    python examples/retrieval.py
    python examples/retrieval.py --tokens 1000 --depths 5 --budgets 25 10

Prints a Markdown table of the blocks held and the answers found, for each budget and policy.
"""

import argparse
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama
import numpy as np

import numkv

PROSE = Path(__file__).parent / "prose.txt"
FACT = " The secret number of the lighthouse keeper is {}."
QUESTION = "\n\nWhat is the secret number of the lighthouse keeper?"
ANSWER_START = "The secret number of the lighthouse keeper is"
ANSWER_TOKENS, CHUNK_TOKENS, WINDOW = 8, 512, 32


class SinksAndRecent:
    """Keep the first `sinks` tokens, on which models park spare attention, and the latest ones."""

    window = 0  # It looks at no query.

    def __init__(self, budget: int, sinks: int = 4) -> None:
        self.budget, self.sinks = budget, sinks

    def select(self, query: Any, key: Any, context: Any = None) -> np.ndarray:
        length, kv_heads, _ = key.shape
        tokens = np.arange(length)
        kept = tokens[(tokens < self.sinks) | (tokens >= length - self.budget + self.sinks)]
        return np.tile(kept, (kv_heads, 1))


POLICIES = {
    "SnapKV": lambda budget: numkv.SnapKV(budget, WINDOW),
    "sinks and recent": SinksAndRecent,
    "recent only": lambda budget: SinksAndRecent(budget, sinks=0),
}


class Poll:
    """A policy that keeps everything, and notes what others would keep, so that one prefill serves them all."""

    window = WINDOW

    def __init__(self, policies: dict[Any, Any]) -> None:
        self.policies = policies
        self.choices: dict[Any, dict[int, np.ndarray]] = {name: {} for name in policies}

    def select(self, query: Any, key: Any, context: Any) -> np.ndarray:
        for name, policy in self.policies.items():
            self.choices[name][context.layer] = policy.select(query, key, context)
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


def ask(model: llama.Model, kv: numkv.KVCache, poll: Poll, prompt: list[int]) -> dict[Any, tuple[int, list[int]]]:
    """The blocks held and the reply, for the whole prompt and for each policy's part of it."""
    for start in range(kv.add("whole", prompt), len(prompt), CHUNK_TOKENS):
        logits = llama.next_logits(model, kv, {"whole": prompt[start : start + CHUNK_TOKENS]})
    blocks = {"whole": kv.num_blocks - kv.free_blocks}
    for name, choices in poll.choices.items():
        kv.fork("whole", name)
        kv.keep(name, [choices[layer] for layer in range(kv.num_layers)])
        blocks[name] = llama.blocks_for(kv.held(name))
    replies = {name: [int(logits.argmax())] for name in blocks}
    for _ in range(ANSWER_TOKENS - 1):
        logits = llama.next_logits(model, kv, {name: reply[-1:] for name, reply in replies.items()})
        for reply, token in zip(replies.values(), logits.argmax(axis=1).tolist(), strict=True):
            reply.append(token)
    for name in replies:
        kv.free(name)
    return {name: (blocks[name], replies[name]) for name in replies}


def measure(folder: Path, tokens: int, depths: int, budgets: list[int]) -> tuple[dict[Any, int], Counter]:
    """The blocks held and the answers found, by (budget in percent, policy), and for "whole"."""
    model, tokenizer = llama.load_model(folder), llama.load_tokenizer(folder)
    if tokens + ANSWER_TOKENS > len(model.cos):
        sys.exit(f"error: {tokens} tokens and the answer exceed the context of {len(model.cos)}")
    poll = Poll({(share, name): make(tokens * share // 100) for share in budgets for name, make in POLICIES.items()})
    sizes = [tokens, tokens, *(policy.budget for policy in poll.policies.values())]
    kv = llama.new_cache(model, sum(llama.blocks_for(size + ANSWER_TOKENS) for size in sizes), compression=poll)
    blocks, found = {}, Counter()
    for done, (prompt, answer) in enumerate(make_prompts(folder, tokens, depths), 1):
        for name, (blocks[name], reply) in ask(model, kv, poll, prompt).items():
            found[name] += answer in tokenizer.decode(reply)
        print(f"{done} of {depths} prompts; {found['whole']} answered from the whole cache", file=sys.stderr)
    return blocks, found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--tokens", type=int, default=4000, metavar="N", help="the prompt's length (default: %(default)s)")
    add("--depths", type=int, default=20, metavar="N", help="places of the fact (default: %(default)s)")
    add("--budgets", type=int, nargs="+", default=[50, 25, 10, 5], metavar="PERCENT", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    if args.depths < 1 or not all(args.tokens * share // 100 >= WINDOW and share <= 100 for share in args.budgets):
        sys.exit(f"error: --depths must be at least 1, and each of --budgets from {WINDOW} tokens to 100 percent")
    blocks, found = measure(llama.find_model(args.model), args.tokens, args.depths, args.budgets)
    print(f"Answers found, of {args.depths}:\n")
    print("| budget | tokens | blocks held |", " | ".join(POLICIES), "|")
    print("|---:" * (3 + len(POLICIES)) + "|")
    print(f"| 100% | {args.tokens} | {blocks['whole']} |" + f" {found['whole']} |" * len(POLICIES))
    for share in args.budgets:
        cells = [args.tokens * share // 100, blocks[share, "SnapKV"], *(found[share, name] for name in POLICIES)]
        print(f"| {share}% |", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    try:
        main()
    except numkv.NumKVError as error:  # a model with sliding windows
        sys.exit(f"error: {error}")
