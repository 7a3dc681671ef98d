"""Which format, or how much compression, fits a model's cache in a memory budget. Public: `plan_cache`."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from numkv.checks.scalars import as_flag, as_size
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import InvalidArgumentError
from numkv.models.config import read_model
from numkv.models.footprint import Load
from numkv.models.report import PREFIXES, report
from numkv.models.sizing import BY_CHANNEL, Request, as_dtype

_SIZE = re.compile(rf"\s*([0-9]{{1,30}}(?:\.[0-9]{{1,30}})?)\s*(?:B|([{PREFIXES}])(B|iB|i)?)?\s*", re.IGNORECASE)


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
    config: Any,
    memory: int | str,
    tokens: int | None = None,
    *,
    sequences: int = 1,
    block_size: int | None = None,
    layered: bool = False,
    chunk: int | None = None,
) -> CachePlan:
    """The most exact format in which `sequences` of `tokens` each fit in `memory`, or else the compression needed.

    `config` is anything that `layers_of` takes. `memory` is for the cache alone: bytes, or a size such as "8GiB" or
    "500 MB". `tokens` includes those to be generated, and defaults to the model's context. A format wider than the
    model's own would be no more exact, and is not offered. `block_size` defaults to the cache's own.

    With `layered`, the plan is for `KVCache.from_config`: each layer counts for what it holds, and `nbytes` is the
    `max_bytes` to give. A layer with a window also holds a step's new tokens: `chunk` is the most that a step adds to
    a sequence, by default one block. The formats scaled by channel are preferred to the other quantised ones. Without
    `layered` they are not offered, and the plan is for the constructor, whose layers are all alike.

    >>> config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
    >>> plan = plan_cache(config, "3GiB", tokens=8192, sequences=4, layered=True)
    >>> plan.dtype, plan.nbytes, plan.compression
    ('int8_channel', 2378203136, None)
    """
    layered = as_flag("layered", layered)
    model, memory = read_model(config, keys_only=not layered), _as_bytes(memory)
    if tokens is None and model.context is None:
        raise InvalidArgumentError("tokens", "tokens must be given: config has no max_position_embeddings")
    if chunk is not None and not layered:
        raise InvalidArgumentError("chunk", "chunk is given, but only a plan with layered=True counts a step's tokens")
    block_size = None if block_size is None else as_size("block_size", block_size)
    load = Load(as_size("tokens", model.context if tokens is None else tokens), as_size("sequences", sequences))
    if layered:
        load = load._replace(chunk=None if chunk is None else as_size("chunk", chunk))
    else:
        load = load._replace(chunk=1, rollback=0)
    request = Request(model, memory, load, block_size, layered)
    name, compression, load = _choose(request)
    return CachePlan(
        None if name is None else as_dtype(name),
        compression,
        request.num_blocks(name, load) if name else 0,
        request.nbytes(name, load) if name else 0,
        request.speed(name or "float16"),
        request.quantising_is_faster,
        report(request, name, compression, load),
    )


def _choose(request: Request) -> tuple[str | None, SnapKV | None, Load]:
    for name in request.formats:
        if request.nbytes(name) <= request.memory:
            return name, None, request.load
    safest = [name for name in BY_CHANNEL[-1:] if name in request.formats]
    for name in [*safest, request.smallest] if request.can_compress else ():
        if (room := request.room(name, compressed=True)) is None:  # stepping one prompt at a time saves enough
            room = request.load.tokens
        if (budget := room - max(room // 8, 1)) >= SnapKV.window:  # the rest is for new tokens
            return name, SnapKV(budget), request.compressed(room)
    return None, None, request.load


def _as_bytes(memory: Any) -> int:
    if not isinstance(memory, str):
        return as_size("memory", int(memory) if isinstance(memory, float) and memory.is_integer() else memory)
    if not (match := _SIZE.fullmatch(memory)):
        raise InvalidArgumentError("memory", f"memory is {memory!r}, but must be a size such as 8GiB, 1.5GB or 4096")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix in ("B", "b") else 1024
    return as_size("memory", int(Fraction(number) * base ** (PREFIXES.index(prefix.upper()) + 1 if prefix else 0)))
