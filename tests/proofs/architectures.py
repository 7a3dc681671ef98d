"""Check `layers_of` and `NumKVCache` against every causal architecture of Transformers, each built small.

With no names it checks them all, and rewrites docs/supported-models.md. The status is 1 if any gives a wrong result, or
fails in a way that names no cause.
"""

import argparse
import collections
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import architectures

from numkv import InvalidArgumentError
from numkv.compat.transformers import NumKVCache

PAGE = Path(__file__).parents[2] / "docs" / "supported-models.md"
# By a phrase of the error. The first that it has counts.
CAUSES = {
    "sparse attention": "sparse attention, which caches an index beside the keys",
    "cross-attention": "cross-attention",
    "whose cache is not": "a cache that is neither keys for each token nor a state for each layer",
    "which keeps": "states kept outside Transformers' cache, or no cache",
    "position_bias": "relative position biases",
    "attention of its own": "attention of the model's own, or other computing with the cached keys",
    "computes with its": "attention of the model's own, or other computing with the cached keys",
}
INTRODUCTION = """# Supported models

Transformers {version} has {total} causal architectures. This page lists them by `model_type`, and says which of them
numkv serves. `python tests/proofs/architectures.py` makes it: it builds each one small, with random weights, on the
CPU, and checks two things.

- [`layers_of`](models.md) gives the shapes that the stock cache has after one pass, from the configuration and from
  the `config.json` that `save_pretrained` writes. With any one setting left out, it gives the class's value or refuses.
- [`NumKVCache`](transformers.md) gives the stock tokens in float32, with logits within 0.001: for one prompt, for a
  padded batch, and for beams. Windows are shorter than the prompts.

Each refusal is an `InvalidArgumentError` that names its cause."""


def cause(error):
    return next(cause for phrase, cause in CAUSES.items() if phrase in str(error))


def outcome(kind):
    """The heading under which it is listed, and the cause of a refusal."""
    try:
        model = architectures.small_model(kind, dtype="bfloat16")
    except Exception:
        try:
            NumKVCache(transformers.AutoConfig.for_model(kind))
        except InvalidArgumentError as error:
            return "Refused", cause(error)
        except Exception:  # Not even the class's defaults make a configuration.
            pass
        return "Not built small, so not checked", None
    unread, refusal = architectures.check_reader(model), architectures.check_generation(kind)
    if refusal is None and unread is None:
        return "Served", None
    return "Refused" if unread else "Read by `layers_of`, but refused by `NumKVCache`", cause(refusal)


def page(outcomes):
    parts = [INTRODUCTION.format(total=len(outcomes), version=transformers.__version__)]
    headings = collections.defaultdict(lambda: collections.defaultdict(list))
    for kind, (heading, why) in outcomes.items():
        headings[heading][why].append(kind)
    for heading in sorted(headings, key=lambda name: (name != "Served", name.startswith("Not"), name)):
        causes = headings[heading]
        parts.append(f"## {heading}: {sum(map(len, causes.values()))}")
        if None in causes:
            parts.append(textwrap.fill(", ".join(causes[None]), 120, break_on_hyphens=False))
        else:
            rows = [f"| {why} | {', '.join(kinds)} |" for why, kinds in causes.items()]
            parts.append("\n".join(["| cause | `model_type` |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    named, outcomes, failed = parser.parse_args().kinds, {}, []
    if unknown := set(named) - set(architectures.ALL):
        parser.error(f"Transformers has no causal model of type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind in named or architectures.ALL:
        try:
            with architectures.one_thread():
                outcomes[kind] = outcome(kind)
            print(kind, *filter(None, outcomes[kind]), sep=": ", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(kind)
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")
    if not named:
        PAGE.write_text(page(outcomes), "utf-8")


if __name__ == "__main__":
    main()
