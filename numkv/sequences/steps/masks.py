"""Which of a step's sequences a mask changes. Their keys no longer follow from their tokens, so they are not served."""

from collections.abc import Container, Hashable, Mapping
from typing import Any

import numpy as np

from numkv.core.operands import UNBOUNDED
from numkv.interop.views import as_array, on_host
from numkv.sequences.blocks.groups import Group
from numkv.sequences.reserving.allocation import Append


def own_part(mask: Any, rows: slice, held: int) -> Any:
    """Of a checked mask, with three axes, for some of the step's queries and their keys."""
    mask = as_array("mask", mask)
    mask = mask[(None,) * (3 - mask.ndim)]
    return mask[rows if len(mask) > 1 else slice(None), :, :held]


def _alters(mask: np.ndarray, append: Append, held: int, reach: int) -> bool:
    altered: Any = (~mask if mask.dtype == bool else mask != 0).any(axis=1)
    if altered.shape[1] < held or not altered.any():
        return bool(altered.any())
    past = held - append.added
    if len(altered) == 1:
        return bool(altered[0, max(past - reach, 0) :].any())
    if append.tree is not None:
        return bool((altered & append.tree.visible(past, reach, held)).any())
    seen = np.tri(append.added, held, past, bool) & ~np.tri(append.added, held, past - min(reach, held) - 1, bool)
    return bool((altered & seen).any())


def changed_by(
    options: Mapping[str, Any], appends: list[Append], group: Group, known: Container[Hashable]
) -> dict[Hashable, None]:
    """Those that these checked options change, beside the `known` ones."""
    changed: dict[Hashable, None] = {}
    start, reach = 0, int(options.get("sliding_window") or UNBOUNDED) - 1
    for append in appends:
        rows, record = slice(start, start := start + append.added), append.record
        if append.seq in known or record.masked_from is not None or record.compacted_at:
            continue
        held = append.length - record.holdings[group.number][0].dropped
        sees_ahead = not options.get("causal", True) and append.added > 1 and append.tree is None
        mask = options.get("mask")
        if sees_ahead or (mask is not None and _alters(on_host(own_part(mask, rows, held)), append, held, reach)):
            changed[append.seq] = None
    return changed
