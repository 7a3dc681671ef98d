"""Noticing that a format which scales keys by token does not suit a model."""

import sys
import warnings
from typing import Any

import numpy as np

from numkv.interop.views import as_array, on_host
from numkv.models.footprint import Group
from numkv.ops.write import convert
from numkv.sequences.allocation import Append
from numkv.sequences.memory import Caches

_SAMPLED_TOKENS = 32
_LARGEST_RATIO = 48  # docs/formats.md has what models reach


def can_hide(group: Group | Caches) -> bool:
    """Whether one scale decides how finely all channels are stored. In float8 each has its own exponent."""
    return group.head.key_format.needs_scale


def advice(key: Any, layer: int, caches: Caches, appends: list[Append]) -> str | None:
    """For the checked keys of a step, if those of its longest part of a prompt have a channel that hides the others."""
    if not can_hide(caches):
        return None
    number = max(range(len(appends)), key=lambda at: appends[at].added * (appends[at].record.prompt_end > 0))
    stop = sum(each.added for each in appends[: number + 1])
    sample = on_host(convert(as_array("key", key)[stop - min(appends[number].added, _SAMPLED_TOKENS) : stop]))
    with np.errstate(all="ignore"):
        sizes = np.sort(np.abs(sample).mean(axis=0))  # by head and channel
        typical = sizes[:, sizes.shape[1] // 2]
        ratios = np.nan_to_num(sizes[:, -1] / typical, nan=0, posinf=0)
    if ratios.max() <= _LARGEST_RATIO:
        return None
    name = caches.head.key_format.name
    return (
        f"a key channel in layer {layer} is {ratios.max():.0f} times as large as most, and {name} keys share one scale "
        f'with it, which hides the others: use dtype="{name}_channel"'
    )


def warn(message: str) -> None:
    """At the first caller outside numkv."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("numkv."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
