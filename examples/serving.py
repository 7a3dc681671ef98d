"""Two things that an engine does with a KVCache, on SmolLM2: speculation with trees of drafts, and an endless chat.

pip install '.[examples]'
python examples/serving.py tree
python examples/serving.py chat --cache-dtype int4_channel
"""

import argparse
import itertools
from pathlib import Path

import llama
import numpy as np

import numkv

PROSE = Path(__file__).with_name("prose.txt")
SINKS, POOL_TOKENS, CHUNK, SCORED = 4, 512, 32, 256

# ---- Speculation


def draft_tree(history: list[int], branches: int = 3, depth: int = 4) -> tuple[list[int], list[int]]:
    """The last token as the root, and below it what followed its latest earlier occurrences: tokens and parents."""
    tokens, parents = [history[-1]], [-1]
    nodes: dict[tuple[int, int], int] = {}
    for at in [at for at, token in enumerate(history[:-1]) if token == history[-1]][-branches:]:
        parent = 0
        for token in history[at + 1 : at + 1 + depth]:
            if (parent, token) not in nodes:
                nodes[parent, token] = len(tokens)
                tokens.append(token)
                parents.append(parent)
            parent = nodes[parent, token]
    return tokens, parents


def generate(
    model: llama.Model, kv: numkv.KVCache, prompt: list[int], count: int, branches: int
) -> tuple[list[int], int]:
    """The greedy tokens, and the steps that they took. With no `branches`, each step gives one."""
    kv.add("seq", prompt)
    history, steps = (
        [*prompt, int(llama.next_logits(model, kv, {"seq": kv.next_chunk("seq", len(prompt))}).argmax())],
        1,
    )
    while len(history) < len(prompt) + count:
        tokens, parents = draft_tree(history, branches) if branches else (history[-1:], [-1])
        children = {each: at for at, each in enumerate(zip(parents, tokens, strict=True))}
        with kv.step({"seq": tokens}, parents={"seq": parents}) as step:
            greedy, last = model.head(llama.forward(model, step, tokens)).argmax(axis=1).tolist(), 0
            while (last, greedy[last]) in children:
                history.append(greedy[last])
                last = children[last, greedy[last]]
            step.accept("seq", last)
        history.append(greedy[last])
        steps += 1
    kv.free("seq")
    return history[len(prompt) : len(prompt) + count], steps


# ---- An endless chat


def perplexity(model: llama.Model, kv: numkv.KVCache, tokens: list[int], scored: int) -> tuple[float, list[int]]:
    """Of the last `scored` tokens, in a pool that may be far too small for all. Also the tokens held at the end."""
    kv.add("chat", tokens[:1])
    losses = []
    for start in range(0, len(tokens) - 1, CHUNK):
        chunk = tokens[start : min(start + CHUNK, len(tokens) - 1)]
        if kv.length("chat") + len(chunk) > POOL_TOKENS:
            kv.drop("chat", SINKS, SINKS + CHUNK, rope=(model.cos, model.sin))
        with kv.step({"chat": chunk}) as step:
            states = llama.forward(model, step, chunk)
        if start + len(chunk) > len(tokens) - 1 - scored:
            logits = model.head(states).astype(np.float64)
            logits -= logits.max(axis=1, keepdims=True)
            following = logits[np.arange(len(chunk)), tokens[start + 1 : start + 1 + len(chunk)]]
            losses.extend(np.log(np.exp(logits).sum(axis=1)) - following)
    held = kv.tokens("chat").tolist()
    kv.free("chat")
    return float(np.exp(np.mean(losses[-scored:]))), held


def chat(model: llama.Model, text: list[int], length: int, dtype: str) -> tuple[float, float]:
    """The perplexity at the end of a long chat, and that of a fresh float16 cache on the tokens that it still holds.

    The text is repeated, but is longer than the pool, so the model never sees a passage twice.
    """
    shape = len(model.layers), model.num_kv_heads, model.head_dim
    caches = (
        numkv.KVCache(*shape, num_blocks=POOL_TOKENS // 32, block_size=32, dtype=each) for each in (dtype, "float16")
    )
    tokens = list(itertools.islice(itertools.cycle(text), length + 1))
    endless, held = perplexity(model, next(caches), tokens, SCORED)
    return endless, perplexity(model, next(caches), [*held, tokens[-1]], SCORED)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["tree", "chat"])
    parser.add_argument("--cache-dtype", default="float16")
    arguments = parser.parse_args()
    folder = llama.find_model(llama.DEFAULT_MODEL)
    model, tokenizer = llama.load_model(folder), llama.load_tokenizer(folder)
    text = PROSE.read_text("utf-8")
    if arguments.what == "chat":
        endless, fresh = chat(model, tokenizer.encode(text).ids, 20_000, arguments.cache_dtype)
        print(
            f"perplexity after 20,000 tokens in a pool of {POOL_TOKENS}: {endless:.2f}; in a fresh cache: {fresh:.2f}"
        )
        return
    prompt = llama.encode(folder, tokenizer, f"Repeat this text:\n{text.splitlines()[0]}", raw=False)
    kv = llama.new_cache(model, 64, arguments.cache_dtype)
    (plain, plain_steps), (drafted, steps) = (generate(model, kv, prompt, 64, branches) for branches in (0, 3))
    print(tokenizer.decode(drafted))
    print(f"{steps} steps instead of {plain_steps}; the same tokens as greedy decoding: {drafted == plain}")


if __name__ == "__main__":
    main()
