"""The command line: `python -m numkv COMMAND`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from numkv import __version__
from numkv.core.formats import CACHE_FORMATS, CHANNEL_FORMATS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m numkv", description="Checked KV-cache writes and fast paged attention for NumPy."
    )
    parser.add_argument("--version", action="version", version=f"numkv {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    summary = "run a paged cache, check it against the reference, and time it beside plain NumPy"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.set_defaults(module="numkv.cli.demo")
    summary = "print the versions, instruction set, threads, kernel folders and GPUs, as for a bug report"
    commands.add_parser("info", help=summary, description=summary).set_defaults(module="numkv.cli.info")
    summary = "name the most exact format, or the compression, that fits a model's cache in a memory budget"
    plan = commands.add_parser("plan", help=summary, description=summary)
    plan.set_defaults(module="numkv.cli.plan")
    plan.add_argument("config", help="a Hugging Face config.json, or its folder")
    plan.add_argument("--memory", required=True, metavar="SIZE", help="for the cache alone, such as 8GiB or 500MB")
    plan.add_argument("--tokens", type=int, metavar="N", help="in each sequence (default: the model's context)")
    plan.add_argument("--sequences", type=int, default=1, metavar="N", help="held at once (default: %(default)s)")
    plan.add_argument("--block-size", type=int, metavar="N", help="tokens (default: the format's own)")
    meaning = "the most tokens that a step adds to a sequence, which windows hold too (default: one block)"
    plan.add_argument("--chunk", type=int, metavar="N", help=meaning)
    summary = "show what a prefix store holds for each model, or clear it"
    store = commands.add_parser("store", help=summary, description=summary)
    store.set_defaults(module="numkv.cli.store")
    store.add_argument("folder", help="a PrefixStore's")
    store.add_argument("--clear", action="store_true", help="remove every prefix")
    summary = "compile the kernels ahead of time, as for a container image"
    warmup = commands.add_parser("warmup", help=summary, description=summary)
    warmup.set_defaults(module="numkv.cli.warmup")
    names = [*CACHE_FORMATS, *CHANNEL_FORMATS]
    meaning = f"of the caches: {', '.join(names)} (default: all)"
    warmup.add_argument("--formats", nargs="+", choices=names, metavar="FORMAT", help=meaning)
    for command in demo, warmup:
        command.add_argument("--device", default="cpu", help="cpu, cuda, or a GPU such as cuda:1 (default: cpu)")
    warmup.add_argument("--arch", help="with --device cuda and no GPU at hand: sm_75, sm_80 or sm_90")

    options = vars(parser.parse_args(argv))
    if "module" not in options:
        parser.print_help()
        return 0
    # Imported late, so that help does not wait for Numba.
    return importlib.import_module(options.pop("module")).main(**options)


if __name__ == "__main__":
    sys.exit(main())
