"""Check that `Eviction` keeps the tokens that kvpress keeps, and gives the logits that its masking gives.

kvpress needs an older Transformers, so it runs in an environment of its own, whose Python you name:

    python -m venv ../kvpress && ../kvpress/bin/pip install kvpress
    python tests/proofs/against_kvpress.py ../kvpress/bin/python

Both sides load the same small random Llama. AdaKVPress hides a key by putting another in its place, to which a query
may still give some weight. So its choice is also run with a true mask, and the status is 1 if numkv differs from that.
"""

import argparse
import contextlib
import copy
import functools
import importlib.metadata
import itertools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

VOCABULARY, PROMPT, LATER, TOLERANCE = 1000, 400, (1, 1, 6), 1e-4
RATIOS = 0.5, 0.75, 0.9375  # exact in binary, so that both sides have the same budget
# The press, and the safeguard of an AdaKVPress around it.
PRESSES = [
    ("StreamingLLMPress", None),
    ("KeyDiffPress", None),
    *(("KeyDiffPress", safeguard) for safeguard in (0.0, 0.2, 0.7)),
    ("SnapKVPress", 0.2),
    ("KnormPress", 0.2),
]
CASES = list(itertools.product(PRESSES, RATIOS))
# kvpress leaves the order of equal scores open. So no token comes twice, and SnapKV's window is within every budget.
IDS = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0)).view(2, -1)[:, : PROMPT + sum(LATER)]
SETTINGS = {"SnapKVPress": {"window_size": 16}}


def versions(*packages):
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def later_logits(model, cache):
    parts = torch.arange(PROMPT, IDS.shape[1]).split(LATER)
    return torch.cat([model(IDS[:, at], position_ids=at[None], past_key_values=cache).logits for at in parts], dim=1)


def masked_logits(model, cache, kept):
    """The stock model's, with a true mask for each head."""

    def hide(own, module, args, kwargs):
        past, new = cache.get_seq_length(module.layer_idx), kwargs["hidden_states"].shape[1]
        seen = torch.nn.functional.pad(own, (0, past + new - PROMPT), value=True)
        seen = seen.repeat_interleave(module.num_key_value_groups, dim=1)[:, :, None]
        module.masked_key_indices = None
        return args, kwargs | {"attention_mask": seen & torch.ones(new, past + new, dtype=torch.bool).tril(past)}

    with contextlib.ExitStack() as hooks:
        for own, layer in zip(kept, model.model.layers, strict=True):
            hook = functools.partial(hide, own)
            hooks.enter_context(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
        return later_logits(model, cache)


def pressed(model, name, safeguard, ratio):
    """What kvpress keeps `[layers, B, G, L]`, its scores, its later logits, and those of a true mask."""
    import kvpress

    scores, keys = [], []

    class Watched(getattr(kvpress, name)):
        def score(self, module, hidden_states, key, *others):
            keys.append(key.clone())
            scores.append(super().score(module, hidden_states, key, *others))
            return scores[-1].clone()

    press, cache = Watched(compression_ratio=ratio, **SETTINGS.get(name, {})), transformers.DynamicCache()
    with (press if safeguard is None else kvpress.AdaKVPress(press, safeguard))(model):
        model(IDS[:, :PROMPT], past_key_values=cache)
    # A press either drops keys, or notes those to mask.
    kept = [(own[:, :, :, None] == cache.layers[at].keys[:, :, None]).all(4).any(3) for at, own in enumerate(keys)]
    for own, layer in zip(kept, model.model.layers, strict=True):
        if safeguard is not None:
            own[layer.self_attn.masked_key_indices] = False
    logits = later_logits(model, copy.deepcopy(cache))
    exact = logits if safeguard is None else masked_logits(model, cache, kept)
    return torch.stack(kept), torch.stack(scores), logits, exact


class Given:
    """kvpress's scores, for a method that numkv does not have, or pools in another way."""

    window = 0

    def __init__(self, scores):
        self.scores = scores

    def score(self, query, key, context):
        return self.scores[context.layer, context.seq]


def evicted(model, name, safeguard, ratio, scores):
    """What numkv keeps, and the later logits."""
    import numkv
    from numkv.compat.transformers import NumKVCache

    scorer = {"StreamingLLMPress": numkv.Recent(), "KeyDiffPress": numkv.KeyDiff()}.get(name, Given(scores))
    policy = numkv.Eviction(scorer, int(PROMPT * (1 - ratio)), guaranteed=1 if safeguard is None else safeguard)
    model(IDS[:, :PROMPT], past_key_values=(cache := NumKVCache(model.config, compression=policy)))
    kept = torch.zeros(scores.shape, dtype=torch.bool)
    for layer, row in itertools.product(*map(range, scores.shape[:2])):
        for head, positions in enumerate(cache.positions(row, layer)):
            kept[layer, row, head, positions] = True
    return kept, later_logits(model, cache)


def run_kvpress(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    model.save_pretrained(folder)
    results = [pressed(model, *press, ratio) for press, ratio in CASES]
    torch.save((versions("kvpress", "transformers", "torch"), results), folder / "results.pt")


def compare(folder):
    import numkv.compat.transformers  # noqa: F401  It registers the attention.

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="numkv")
    theirs, results = torch.load(folder / "results.pt")
    agree = True
    print(f"{theirs}; against numkv with {versions('transformers', 'torch')}\n")
    print("| press | AdaKV | ratio | a head holds | tokens that differ | logits: from kvpress | from a true mask |")
    print("|---" + "|---:" * 6 + "|")
    for ((name, safeguard), ratio), (expected, scores, *wanted) in zip(CASES, results, strict=True):
        kept, logits = evicted(model, name, safeguard, ratio, scores)
        held, differing = f"{kept.sum(3).min()} to {kept.sum(3).max()}", int((kept != expected).sum())
        apart, error = (float((logits - each).abs().max()) for each in wanted)
        print(f"| {name} | {safeguard} | {ratio} | {held} | {differing} | {apart:.1e} | {error:.1e} |")
        agree &= not differing and error <= TOLERANCE
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="that of the environment which has kvpress")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # the only name that both versions know
    if args.into:
        return run_kvpress(args.into)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([args.python, __file__, args.python, "--into", folder], check=True)
        return int(not compare(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
