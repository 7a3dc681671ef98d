"""Write docs/api.md from the docstrings: `python docs/make_api.py`. A test fails while the page is out of date."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numkv
from numkv.sequences.steps.step import Step

PAGE = Path(__file__).with_name("api.md")
MODULES = "numkv", "numkv.compat.onnx", "numkv.compat.paddle", "numkv.compat.transformers"
INTRODUCTION = """# API reference

Made from the docstrings by `python docs/make_api.py`. T is a step's tokens, B its sequences, H query heads, G KV
heads, and D and Dv the head sizes of keys and values. The [errors](errors.md) have their own page. `numkv.reference`
has a float64 version of every operation, under the same name."""


def signature(function: Any) -> str:
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def prose(owner: Any) -> str:
    """The docstring, with its examples and indented tables as blocks of text."""
    paragraphs = inspect.cleandoc(owner.__doc__ or "").split("\n\n")
    return "\n\n".join(f"```text\n{each}\n```" if re.match(r">>>|\s", each) else each for each in paragraphs)


def members(name: str, owner: type) -> Iterator[str]:
    public = {key: value for key, value in vars(owner).items() if not key.startswith("_")}
    if attributes := [key for key, value in public.items() if inspect.isdatadescriptor(value)]:
        notes = [f": {' '.join(public[key].__doc__.split())}" if public[key].__doc__ else "" for key in attributes]
        plain = ", ".join(f"`{key}`" for key, note in zip(attributes, notes, strict=True) if not note)
        described = [f"- `{key}`{note}" for key, note in zip(attributes, notes, strict=True) if note]
        yield "\n".join(["Attributes:", "", *[f"- {plain}"] * bool(plain), *described])
    for key in public:
        if callable(method := getattr(owner, key)) and public[key].__doc__:
            yield f"#### `{name}.{key}{signature(method)}`\n\n{prose(method)}"


def sections(module: Any) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    for name in sorted(module.__all__, key=lambda name: (name[0].islower(), name)):
        value = getattr(module, name)
        if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            continue
        yield f"### `{name}`\n\n`{name}{signature(value)}`\n\n{prose(value)}"
        if inspect.isclass(value):
            yield from members(name, value)
        if value is numkv.KVCache:
            yield f"### The step of a `KVCache`\n\n{prose(Step)}"
            yield from members("step", Step)


def page() -> str:
    parts = [part for name in MODULES for part in sections(importlib.import_module(name))]
    return "\n\n".join([INTRODUCTION, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
