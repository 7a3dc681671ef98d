"""Noticing that a format which scales keys by token does not suit a model."""

import sys
import warnings
from typing import Any

import numpy as np

from numkv.interop.views import as_array, on_host
from numkv.ops.write import convert
from numkv.sequences.reserving.allocation import Append
from numkv.sequences.storage.memory import Caches

_SAMPLED_TOKENS = 32
_LARGEST_RATIO = 40  # docs/formats.md has what models reach
_LEAST_TYPICAL = 1.0  # a sink's key is nearly zero in most channels, and what is lost of those moves no score


def advice(key: Any, layer: int, caches: Caches, appends: list[Append]) -> str | None:
    """For the checked keys of a step, if those of its longest part of a prompt have a channel that hides the others."""
    stored = caches.head.key_format
    in_prompt = [each.added * (each.record.prompt_end > 0) for each in appends]
    if not stored.quantised or not (count := max(in_prompt)):
        return None
    stop = sum(each.added for each in appends[: in_prompt.index(count) + 1])
    sample = np.abs(on_host(convert(as_array("key", key)[stop - min(count, _SAMPLED_TOKENS) : stop])))
    is_finite = np.isfinite(sample)
    sizes = sample.sum(axis=0, dtype=np.float64, where=is_finite) / np.maximum(is_finite.sum(axis=0), 1)
    sizes.sort()  # each head's channels
    # In float8 the largest channel sets the scale, and so is exact, and small ones have their own exponents. It is the
    # rounding error of a second large one that drowns them.
    large = sizes[:, -1] if stored.needs_scale else sizes[:, -2:].min(axis=1)
    if (large / np.maximum(sizes[:, sizes.shape[1] // 2], _LEAST_TYPICAL)).max() <= _LARGEST_RATIO:
        return None
    return (
        f"a key channel in layer {layer} is over {_LARGEST_RATIO} times as large as most, which hides the others in "
        f'{stored.name} and can ruin the model\'s output: use dtype="int{stored.bits}_channel"'
    )


def warn(message: str) -> None:
    """At the first caller outside numkv."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("numkv."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
