"""What a model's cache takes for a number of tokens, in each format, and how fast it decodes."""

import bisect
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from numkv.core.errors import InvalidArgumentError
from numkv.models.config import Model
from numkv.models.footprint import EXACT_FIRST, Layout, Load, layout_of, pool_bytes
from numkv.models.layers import AttentionLayer, Layer

# From the most exact down, on keys with outliers: see docs/formats.md. Those scaled by token are the smallest for short
# sequences. float8 is as large as int8 and less exact on plain keys, so is never chosen.
BY_CHANNEL = "int8_channel", "int4_channel"
BY_TOKEN = "int8", "int8,int4", "int4"
_ENDLESS = 2**61

# Decode's speed as a multiple of a 16-bit cache's, by H/G, from `python -m benchmarks.planner` on two Zen 5 cores.
# With few query heads to share each load, memory bounds decode and smaller is faster; with many, arithmetic does.
_MEASURED_FORMATS = "float32", *BY_TOKEN, *BY_CHANNEL
_SPEED_BY_GROUP = {
    1: (0.54, 1.69, 1.90, 2.52, 1.38, 2.08),
    2: (0.50, 1.62, 1.71, 2.07, 1.33, 1.86),
    3: (0.47, 1.56, 1.52, 1.65, 1.45, 2.18),
    4: (0.48, 1.51, 1.40, 1.55, 1.39, 2.01),
    8: (0.52, 1.32, 1.15, 1.16, 1.35, 1.52),
    16: (0.68, 1.37, 1.18, 1.24, 1.42, 1.54),
}
_CLEARLY_FASTER = 1.25  # smaller heads gain less, as docs/formats.md shows


def as_dtype(name: str) -> Any:
    return tuple(name.split(",")) if "," in name else name


def _attending(layers: list[Layer]) -> list[AttentionLayer]:
    return [layer for layer in layers if isinstance(layer, AttentionLayer)]


@dataclass(frozen=True)
class Request:
    """Unless it is `layered`, it is for `KVCache`'s constructor, whose layers are all alike.

    With no `block_size` each format has its own, and with no `load.chunk` a step adds one block.
    """

    model: Model
    memory: int
    load: Load
    block_size: int | None
    layered: bool

    @functools.cached_property
    def layers(self) -> list[Layer]:
        if self.layered:
            return self.model.layers
        layers, windows = _attending(self.model.layers), self._windows
        window = max(windows) if len(windows) == len(layers) and self.model.windows_are_sure else None
        layer, *others = {replace(each, sliding_window=window) for each in layers}
        if others:
            reason = "config has layers of several shapes, but KVCache's constructor has the same heads in every layer"
            raise InvalidArgumentError("config", f"{reason}: give layered=True, and use KVCache.from_config")
        return [layer] * len(layers)

    @property
    def _windows(self) -> list[int]:
        """Those that a sequence may outgrow."""
        longest = max(self.model.context or _ENDLESS, self.load.tokens)
        windows = (layer.sliding_window for layer in _attending(self.model.layers))
        return [window for window in windows if window is not None and window < longest]

    @property
    def can_compress(self) -> bool:
        if self.layered:
            return any(layer.sliding_window is None for layer in _attending(self.layers))
        return not self._windows

    @property
    def is_latent(self) -> bool:
        return any(layer.latent for layer in _attending(self.layers))

    @property
    def formats(self) -> list[str]:
        if self.model.heads is None:
            return [self.model.dtype]
        floats = ["float32", "float16"] if self.model.dtype == "float32" else [self.model.dtype]
        by_token = [name for name in BY_TOKEN if "," not in name or not self.is_latent]
        by_channel = BY_CHANNEL if self.layered and (self.block_size is None or self.block_size >= EXACT_FIRST) else ()
        return [*floats, *by_channel, *by_token]

    @property
    def smallest(self) -> str:
        return min(self.formats, key=self.nbytes)

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        return {name: layout_of(self.layers, as_dtype(name), self.block_size) for name in self.formats}

    def chunked(self, name: str, load: Load) -> Load:
        return load._replace(chunk=load.chunk or self.layouts[name].block_size)

    def nbytes(self, name: str, load: Load | None = None) -> int:
        return pool_bytes(self.layouts[name], self.chunked(name, load or self.load))

    def num_blocks(self, name: str, load: Load) -> int:
        return (self.nbytes(name, load) - self.layouts[name].slack) // self.layouts[name].unit

    def compressed(self, kept: int) -> Load:
        """The constructor's plan has always left out the prompt, which is whole until it is compressed."""
        return self.load._replace(kept=kept, prefilling=1) if self.layered else self.load._replace(tokens=kept)

    def room(self, name: str, *, compressed: bool = False) -> int | None:
        """The tokens that each sequence can hold, or None for any number."""

        def nbytes(tokens: int) -> int:
            return self.nbytes(name, self.compressed(tokens) if compressed else self.load._replace(tokens=tokens))

        room = bisect.bisect_right(range(1, _ENDLESS + 1), self.memory, key=nbytes)
        return None if room == _ENDLESS else room

    @property
    def group(self) -> float:
        """The query heads for each KV head, in the layers that read the most tokens."""
        widest = max(_attending(self.layers), key=lambda layer: layer.sliding_window or _ENDLESS)
        return (self.model.heads or 1) / widest.num_kv_heads

    @property
    def measured_group(self) -> int:
        return min(_SPEED_BY_GROUP, key=lambda group: abs(math.log(group / self.group)))

    def speed(self, name: str) -> float:
        if self.model.heads is None:
            return 1.0
        return dict(zip(_MEASURED_FORMATS, _SPEED_BY_GROUP[self.measured_group], strict=True)).get(name, 1.0)

    @property
    def quantising_is_faster(self) -> bool:
        return self.speed("int8") > _CLEARLY_FASTER
