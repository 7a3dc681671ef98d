"""Which format, or how much compression, fits a model's cache in a memory budget. Public: `plan_cache`."""

import math
import re
import textwrap
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from numkv.checks.scalars import as_size
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import InvalidArgumentError
from numkv.models.config import read_model
from numkv.models.layers import AttentionLayer
from numkv.paged.cache import PagedCache

# From the most exact down, as docs/formats.md measures. float8 is as large as int8 and less exact, so is never chosen.
_QUANTISED = "int8", "int8,int4", "int4"

# Decode's speed as a multiple of a 16-bit cache's, by H/G, from `python -m benchmarks.planner` on two AVX2 cores.
# With few query heads to share each load, memory bounds decode and smaller is faster; with many, arithmetic does.
_MEASURED_FORMATS = "float32", *_QUANTISED
_SPEED_BY_GROUP = {
    1: (0.47, 1.62, 1.55, 1.61),
    2: (0.47, 1.58, 1.35, 1.33),
    3: (0.51, 1.36, 1.17, 1.13),
    4: (0.45, 1.29, 1.09, 1.05),
    8: (0.56, 1.25, 1.06, 1.00),
    16: (0.66, 1.18, 1.05, 0.97),
}
_CLEARLY_FASTER = 1.25  # smaller heads gain less, as docs/formats.md shows

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"\s*([0-9]{{1,30}}(?:\.[0-9]{{1,30}})?)\s*(?:B|([{_PREFIXES}])(B|iB|i)?)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class CachePlan:
    """What `plan_cache` found; printing it gives the reasons and the other formats.

    `dtype` is the format, or None if nothing fits. `compression` is a `SnapKV` if the tokens fit only compressed.
    `num_blocks` and `nbytes` are those of the `KVCache` that holds them. `decode_speed` estimates the speed of decode
    attention on a CPU as a multiple of a 16-bit cache's, and `quantising_is_faster` is whether int8 clearly beats that.
    """

    dtype: str | tuple[str, ...] | None
    compression: SnapKV | None
    num_blocks: int
    nbytes: int
    decode_speed: float
    quantising_is_faster: bool
    _report: str = field(repr=False)

    def __str__(self) -> str:
        return self._report


def plan_cache(
    config: Any, memory: int | str, tokens: int | None = None, *, sequences: int = 1, block_size: int = 16
) -> CachePlan:
    """The most exact format in which `sequences` of `tokens` each fit in `memory`, or else the compression needed.

    `config` is a dict, a Transformers configuration, or the path of a Hugging Face config.json or of its folder.
    `memory` is for the cache alone: bytes, or a size such as "8GiB" or "500 MB". `tokens` includes those to be
    generated, and defaults to the model's context. A format wider than the model's own would be no more exact, and is
    not offered.

    >>> config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
    >>> plan = plan_cache(config, "3GiB", tokens=8192, sequences=4)
    >>> plan.dtype, plan.num_blocks, plan.compression
    ('int8', 2048, None)
    """
    model, memory = read_shape(config), _as_bytes(memory)
    if tokens is None and model.context is None:
        raise InvalidArgumentError("tokens", "tokens must be given: config has no max_position_embeddings")
    tokens = as_size("tokens", model.context if tokens is None else tokens)
    request = _Request(model, memory, tokens, as_size("sequences", sequences), as_size("block_size", block_size))
    formats = request.formats
    name = next((each for each in formats if request.nbytes(each, request.blocks) <= memory), None)
    compression, blocks = None, request.blocks
    if name is None:
        smallest = min(formats, key=lambda each: request.nbytes(each, 1))
        room = request.room(smallest)
        budget = room - max(room // 8, 1)
        if budget >= SnapKV.window and not model.slides:
            name, compression, blocks = smallest, SnapKV(budget), room // request.block_size * request.sequences
    return CachePlan(
        None if name is None else _as_dtype(name),
        compression,
        blocks if name else 0,
        request.nbytes(name, blocks) if name else 0,
        request.speed(name or "float16"),
        request.speed("int8") > _CLEARLY_FASTER,
        "\n\n".join([*_describe(request), _advise(request, name, compression, blocks), _advise_on_speed(request)]),
    )


class ModelShape(NamedTuple):
    """`window` is the sliding window if every layer has it, and `slides` is whether any layer does."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    dtype: str
    context: int | None
    window: int | None
    slides: bool


def read_shape(config: Any) -> ModelShape:
    model = read_model(config, keys_only=True)
    layers = [layer for layer in model.layers if isinstance(layer, AttentionLayer)]
    shape, *others = {
        (each.num_kv_heads, each.head_dim, each.value_dim or each.head_dim, each.latent) for each in layers
    }
    if others:
        reason = "config has layers of several shapes, but KVCache's constructor has the same heads in every layer"
        raise InvalidArgumentError("config", reason)
    windows = [
        each.sliding_window for each in layers if (each.sliding_window or math.inf) < (model.context or math.inf)
    ]
    window = max(filter(None, windows)) if len(windows) == len(layers) and model.windows_are_sure else None
    return ModelShape(len(layers), model.heads or 1, *shape, model.dtype, model.context, window, bool(windows))


@dataclass(frozen=True)
class _Request:
    model: ModelShape
    memory: int
    tokens: int
    sequences: int
    block_size: int

    @property
    def formats(self) -> list[str]:
        floats = ["float32", "float16"] if self.model.dtype == "float32" else [self.model.dtype]
        return [*floats, *(name for name in _QUANTISED if "," not in name or not self.model.latent)]

    @property
    def blocks(self) -> int:
        """A window straddles one more block than it fills."""
        held = min(self.tokens, self.model.window + self.block_size - 1) if self.model.window else self.tokens
        return -(-held // self.block_size) * self.sequences

    @property
    def measured_group(self) -> int:
        return min(_SPEED_BY_GROUP, key=lambda group: abs(math.log(group * self.model.kv_heads / self.model.heads)))

    def nbytes(self, name: str, blocks: int) -> int:
        """Asked of a real cache of one row, so that the two cannot disagree."""
        model = self.model
        options = {"dtype": _as_dtype(name), "value_dim": model.value_dim, "latent": model.latent}
        row = PagedCache.allocate(1, 1, 1, model.head_dim, **options).nbytes  # type: ignore[arg-type]
        return row * model.kv_heads * model.layers * self.block_size * blocks

    def room(self, name: str) -> int:
        """The tokens that each sequence can hold."""
        return self.memory // self.nbytes(name, self.sequences) * self.block_size

    def speed(self, name: str) -> float:
        return dict(zip(_MEASURED_FORMATS, _SPEED_BY_GROUP[self.measured_group], strict=True)).get(name, 1.0)


def _as_dtype(name: str) -> str | tuple[str, ...]:
    return tuple(name.split(",")) if "," in name else name


def _as_bytes(memory: Any) -> int:
    if not isinstance(memory, str):
        return as_size("memory", int(memory) if isinstance(memory, float) and memory.is_integer() else memory)
    if not (match := _SIZE.fullmatch(memory)):
        raise InvalidArgumentError("memory", f"memory is {memory!r}, but must be a size such as 8GiB, 1.5GB or 4096")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix in ("B", "b") else 1024
    return as_size("memory", int(Fraction(number) * base ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0)))


def _show_bytes(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.2f} {_PREFIXES[power - 1]}iB" if power else f"{count} B"


def _describe(request: _Request) -> list[str]:
    model = request.model
    keys = f"one latent key of {model.head_dim}" if model.latent else f"{model.kv_heads} KV heads of {model.head_dim}"
    window = f", in a window of {model.window:,}" if model.window else ""
    question = (
        f"{model.layers} layers of {model.heads} query heads and {keys}, {model.dtype}\n"
        f"{request.sequences:,} x {request.tokens:,} tokens{window}, in {_show_bytes(request.memory)}"
    )
    rows = [("format", "bytes a token", "needs", "room a sequence", "decode speed")]
    for name in request.formats:
        per_token, needed = request.nbytes(name, 1) // request.block_size, request.nbytes(name, request.blocks)
        rows.append(
            (name, f"{per_token:,}", _show_bytes(needed), f"{request.room(name):,}", f"{request.speed(name):.1f}")
        )
    return [question, "\n".join("{:<10}{:>14}{:>13}{:>17}{:>14}".format(*row) for row in rows)]


def _advise(request: _Request, name: str | None, compression: SnapKV | None, blocks: int) -> str:
    if name is None:
        why = "sliding windows rule out compression" if request.model.slides else "compression would leave too little"
        return textwrap.fill(f"Nothing fits, and {why}. Give it more memory, or fewer tokens or sequences.", 80)
    use = f"Use dtype={_as_dtype(name)!r}"
    if compression is None:
        advice = f"{use}, num_blocks={blocks}: the most exact format that fits."
        if window := request.model.window:
            advice += f" Give sliding_window={window}, and add blocks for the new tokens of a prefill step."
    else:
        spare, prompt = request.room(name) - compression.budget, request.blocks // request.sequences
        advice = (
            f"No format fits uncompressed. {use}, compression=SnapKV({compression.budget}), which keeps "
            f"{compression.budget / request.tokens:.0%} and leaves room for {spare:,} new tokens in {blocks} blocks. "
            f"KVCache needs {prompt} more to hold a prompt until it is compressed; NumKVCache holds only one layer's."
        )
    return textwrap.fill(advice, 80)


def _advise_on_speed(request: _Request) -> str:
    group = request.model.heads // request.model.kv_heads
    if request.speed("int8") > _CLEARLY_FASTER:
        verdict = "reading the cache weighs on decode, so quantising to int8 also speeds it up"
    else:
        verdict = "arithmetic bounds decode, so quantising saves memory but little time"
    return textwrap.fill(
        f"With H/G = {group}, {verdict}. The speeds are of attention alone, against a 16-bit cache, "
        f"as measured with H/G = {request.measured_group} and heads of 128 on two AVX2 cores.",
        80,
    )
