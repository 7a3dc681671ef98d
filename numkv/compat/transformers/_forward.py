"""One forward pass. It is one step of the manager, and nothing has changed until it is committed."""

from typing import Any, NamedTuple

import numpy as np
import torch

from numkv.compat.transformers._columns import Columns
from numkv.compat.transformers._masks import Visibility
from numkv.compat.transformers._queries import Queries
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.sequences.growing import GrowingCache


class Contents(NamedTuple):
    """What the passes so far have left. Row i is sequence i of `kv`, and `dtype` is that of the model's keys."""

    states: dict[int, Any]
    columns: Columns = Columns()
    kv: GrowingCache | None = None
    dtype: torch.dtype = torch.float32


def check_rows(held: int, given: int) -> None:
    if held != given:
        hint = "for beams or several samples, call its batch_repeat_interleave first"
        reason = f"past_key_values holds {held} sequences, but the model is given {given}: {hint}"
        raise ShapeError("past_key_values", reason)


class Attending:
    """A pass from its first attention on, whose mask tells the padding."""

    def __init__(self, kv: GrowingCache, before: Columns, query: torch.Tensor, mask: Any, compresses: bool) -> None:
        sequences, _, count, _ = query.shape
        is_prompt = not before.width
        before = Columns(0, np.zeros(sequences, np.int64)) if is_prompt else before
        check_rows(len(before.lengths), sequences)
        new = np.ones((sequences, count), bool)
        if isinstance(mask, Visibility) and mask.padding is not None:
            new &= mask.padding[:, mask.length - count : mask.length].cpu().numpy()
        self.kv, self.dtype, self.past, self._columns = kv, query.dtype, before.width, before.extended(new)
        self._is_compressed = compresses and (is_prompt or before.fixed > 0)
        self._queries = {count: (queries := Queries(self._columns, before.width, count))}
        self._added = {row: tokens for row, tokens in enumerate(queries.counts) if tokens}
        if is_prompt:
            for row, tokens in enumerate(queries.counts):
                kv.begin(row, tokens)
        zeros = np.zeros(count, np.int64)
        self._step = kv.step({row: zeros[:tokens] for row, tokens in self._added.items()}).open()

    def _prepare(
        self, layer: int, query: torch.Tensor, mask: Any, options: dict[str, Any]
    ) -> tuple[Queries, dict[str, Any]]:
        def held() -> dict[int, int]:
            return {row: self.kv.held(row, layer) + added for row, added in self._added.items()}

        _, heads, count, _ = query.shape
        if count not in self._queries:
            self._queries[count] = Queries(self._columns, self.past, count)
        window = self.kv.layers[layer].sliding_window  # type: ignore[union-attr]
        options = self._queries[count].translate(mask, heads, window, held, options)
        if window is None and (self._is_compressed or self._columns.fixed):
            if "mask" in options or (options.get("sliding_window") or self._columns.width) < self._columns.width:
                reason = "attention_mask is more than causal with padding, which has no meaning among compressed tokens"
                raise InvalidArgumentError("attention_mask", reason)
            options = options | {"sliding_window": None}
        return self._queries[count], options

    def write(self, layer: int, key: torch.Tensor) -> None:
        self._step.write(layer, self._queries[key.shape[2]].rows("key_states", key))

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: Any, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        """Store `[B, G, S, D]`, and attend with `[B, H, S, D]`. A latent layer's `value` is None."""
        queries, options = self._prepare(layer, query, mask, options)
        key, value = queries.rows("key_states", key), None if value is None else queries.rows("value_states", value)
        return queries.padded(self._step.attend(layer, queries.rows("query", query), key, value, **options))

    def share(self, layer: int, source: int, query: torch.Tensor, mask: Any, options: dict[str, Any]) -> torch.Tensor:
        """A layer that stores nothing may be given only the last queries."""
        queries, options = self._prepare(source, query, mask, options)
        counts = [queries.counts[row] for row in self._added]
        return queries.padded(self._step.attend_stored(layer, queries.rows("query", query), counts, **options))

    def commit(self) -> None:
        self._step.commit()

    def abandon(self) -> None:
        self._step.abandon()

    @property
    def is_committed(self) -> bool:
        return all(self.kv.length(row) == self._columns.lengths[row] for row in self._added)

    @property
    def columns(self) -> Columns:
        """Once it is committed."""
        if self.past or not self._is_compressed:
            return self._columns
        fixed = max((self._columns.after(row, self.kv.compacted_at(row)) for row in self._added), default=0)
        return self._columns._replace(fixed=fixed)
