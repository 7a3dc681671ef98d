"""Transformers' masks, described rather than built: causality, windows and padding need no `[S, L]` array."""

import functools
from typing import Any

import numpy as np
import torch

from numkv.compat.transformers._internals import causal_mask_function, prepare_padding_mask, sdpa_mask
from numkv.compat.transformers._standin import StandIn
from numkv.core.errors import DTypeError, ShapeError


class Visibility(StandIn):
    """Which keys the queries of a forward pass see. The arguments are those of Transformers' `sdpa_mask`.

    A `plain` one is causal, within `window` columns if that is not None, and `padding` is `[B, keys]`, False for the
    keys to hide, or None. The last query is at key `length - 1`. Whether plain or not, `dense` says the same.
    """

    ARG = "attn_implementation"
    REASON = (
        'attn_implementation is "numkv", but this model computes with its mask itself: load it with "sdpa" or "eager"'
    )
    ndim = 4

    def __init__(self, **arguments: Any) -> None:
        # A static cache's offset is a tensor, which it goes on to change.
        self._arguments = arguments | {name: int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset")}
        first, keys = self._arguments["kv_offset"], arguments["kv_length"]
        self.length: int = self._arguments["q_offset"] + arguments["q_length"] - first
        padding = prepare_padding_mask(arguments.get("attention_mask"), keys, first)
        padding = None if padding is None else padding[:, first : first + keys]
        self.padding = None if padding is None or padding.all() else padding.bool()
        self.window: int | None = arguments.get("local_size")
        function = arguments["mask_function"]
        has_overlays = not arguments.get("allow_is_causal_skip", True)
        self.plain = function is causal_mask_function or (not has_overlays and _is_window(function, self.window))
        self.plain &= self.length <= keys

    @classmethod
    def describe(cls, **arguments: Any) -> "Visibility":
        """A multimodal model passes on to its language model the mask that it has made."""
        given = arguments.get("attention_mask")
        return given if isinstance(given, cls) else cls(**arguments)

    def __getitem__(self, index: Any) -> "Visibility":
        """Only `[:, :, -n:, :]`: layers that store nothing may be given just the last queries."""
        rows, count = index[2] if isinstance(index, tuple) and len(index) == 4 else None, self._arguments["q_length"]
        if not isinstance(rows, slice) or index != np.s_[:, :, rows.start :, :]:
            self._refuse()
        skipped = rows.indices(count)[0]
        fewer = {"q_length": count - skipped, "q_offset": self._arguments["q_offset"] + skipped}
        return Visibility(**self._arguments | fewer)

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        """Boolean `[B, 1, S, keys]`."""
        return sdpa_mask(**self._arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _is_window(function: Any, size: int | None) -> bool:
    """Chunked attention comes with a size too, but no two of its queries in a row see that far back."""
    if size is None:
        return False
    zero, queries, keys = torch.tensor([[0] * 4, [size, size + 1, size, size], [1, 2, 0, size + 1]])
    return bool(function(zero, zero, queries, keys).tolist() == [True, True, False, False])


def as_dense(mask: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """A `Visibility` or a caller's own mask as `[B, H or 1, S, keys]`, for a `shape` of `[B, H, S, keys]`."""
    if isinstance(mask, Visibility):
        mask = mask.dense
    if not isinstance(mask, torch.Tensor):
        raise DTypeError("attention_mask", f"attention_mask is a {type(mask).__name__}, but must be a tensor")
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise ShapeError("attention_mask", f"attention_mask has shape {tuple(mask.shape)}, but must fit {shape}")
    return mask.detach().expand(shape[0], -1, *shape[2:])
