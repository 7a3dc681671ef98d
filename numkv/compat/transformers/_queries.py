"""A padded batch's queries as the kernels take them: packed, with masks that count stored tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from numkv.compat.transformers._columns import Columns
from numkv.compat.transformers._masks import Visibility, as_dense
from numkv.core.errors import InvalidArgumentError
from numkv.core.formats import BFLOAT16
from numkv.core.operands import Array
from numkv.interop.views import as_array


def as_tensor(array: Any) -> torch.Tensor:
    """Without a copy. NumPy's DLPack has no bfloat16."""
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype == BFLOAT16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


class Queries:
    """The last `count` of `columns`, which attend. The pass began with `past` columns."""

    def __init__(self, columns: Columns, past: int, count: int) -> None:
        self._columns, self._past, self._real = columns, past, columns.last(count)
        self.counts: list[int] = self._real.sum(axis=1).tolist()
        self._real_tokens = None if self._real.all() else tuple(map(torch.from_numpy, self._real.nonzero()))
        self._masks: dict[tuple[int, int | None], tuple[Any, dict[str, Any]]] = {}

    def rows(self, arg: str, tensor: torch.Tensor) -> Array:
        """`[B, heads, S, D]` to `[T, heads, D]`. Decode takes a view of its own, because torch's are slow to make."""
        if self._real_tokens is None and self._real.shape[1] == 1:
            return as_array(arg, detached(tensor))[:, :, 0]
        tokens = detached(tensor).transpose(1, 2)
        return as_array(arg, tokens.flatten(0, 1) if self._real_tokens is None else tokens[self._real_tokens])

    def padded(self, rows: Array) -> torch.Tensor:
        """`[T, H, Dv]` to `[B, S, H, Dv]`, with zeros for the padding."""
        shape = *self._real.shape, *rows.shape[1:]
        if self._real_tokens is None:
            return as_tensor(rows.reshape(shape))
        tokens = as_tensor(rows)
        return tokens.new_zeros(shape).index_put_(self._real_tokens, tokens)

    def translate(
        self, mask: Any, heads: int, window: int | None, held: Callable[[], dict[int, int]], options: dict[str, Any]
    ) -> dict[str, Any]:
        """`options`, with those that say about a layer's stored tokens what `mask` says about the columns.

        `window` is the layer's, and `held` gives the tokens that it holds for each row of the step.
        """
        if mask is None:
            if window is None or (options.get("sliding_window") or window + 1) <= window:
                return options
            if self._past >= window:
                reason = (
                    f"config has a sliding_window of {window}, but the model makes no mask: it needs the stock cache"
                )
                raise InvalidArgumentError("config", reason)
            return options | {"sliding_window": options.get("sliding_window") or self._columns.width}
        if (key := (id(mask), window)) not in self._masks:  # The mask is kept, so that no other takes its id.
            self._masks[key] = mask, self._plain(mask, window) or self._packed(mask, heads, window, held())
        return options | self._masks[key][1]

    def _reach(self, window: int | None) -> int:
        """The last columns, which the stock cache would hand to attention."""
        return self._columns.width - (0 if window is None else max(self._past - window + 1, 0))

    def _plain(self, mask: Any, window: int | None) -> dict[str, Any] | None:
        """The options for a mask that needs no array, if this is one."""
        if not isinstance(mask, Visibility) or self._hides_stored(mask) or not mask.plain:
            return None
        width, count, reach = self._columns.width, self._real.shape[1], min(self._reach(window), mask.length)
        span = min(mask.window or width, width)
        if reach < width and span > reach - count + 1:  # The model leaves its window to the cache, as Moshi does.
            if count > 1:
                return None
            span = reach
        if span == width:
            return {"sliding_window": None if window is None else width}
        return {"sliding_window": span} if self._columns.is_unbroken(min(span + count - 1, width)) else None

    def _hides_stored(self, mask: Visibility) -> bool:
        if mask.padding is None and self._columns.real is None:
            return False
        real = self._columns.last(min(mask.length, self._columns.width))
        shown = True if mask.padding is None else mask.padding.cpu().numpy()[:, : real.shape[1]]
        if (shown > real).any():
            reason = "attention_mask shows a token that an earlier one marked as padding, which is not stored"
            raise InvalidArgumentError("attention_mask", reason)
        return bool((shown < real).any())

    def _packed(self, mask: Any, heads: int, window: int | None, held: dict[int, int]) -> dict[str, Any]:
        """The mask's rows and columns that are not padding: `[T, H or 1, most held]`."""
        (sequences, count), width, reach = self._real.shape, self._columns.width, self._reach(window)
        keys = mask.length if isinstance(mask, Visibility) else getattr(mask, "shape", [None])[-1]
        dense = as_dense(mask, (sequences, heads, count, width if keys == width else reach))[..., -reach:]
        hidden, longest = False if dense.dtype == torch.bool else -torch.inf, max(held.values(), default=0)
        parts, stored = [dense.new_empty((0, dense.shape[1], longest))], self._columns.last(reach)
        for row, tokens in held.items():
            real = torch.from_numpy(stored[row].copy()).to(dense.device)
            visible = dense[row].transpose(0, 1)[real[-count:]][..., real]
            sides = tokens - visible.shape[2], longest - tokens
            parts.append(torch.nn.functional.pad(visible, sides, value=hidden))
        return {"causal": False, "mask": torch.cat(parts), "sliding_window": None if window is None else width}
