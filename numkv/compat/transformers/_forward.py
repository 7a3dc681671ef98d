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
    """A pass from its first attention on, whose mask tells the padding.

    The prompt ends with the first pass that reaches `prompt_length` columns.
    """

    def __init__(self, kv: GrowingCache, before: Columns, query: torch.Tensor, mask: Any, prompt_length: int) -> None:
        sequences, _, count, _ = query.shape
        if not before.width:
            before = Columns(0, np.zeros(sequences, np.int64))
            for row in range(sequences):
                kv.begin(row)
        check_rows(len(before.lengths), sequences)
        new = np.ones((sequences, count), bool)
        if isinstance(mask, Visibility) and mask.padding is not None:
            new &= mask.padding[:, mask.length - count : mask.length].cpu().numpy()
        self.kv, self.dtype, self.past, self._columns = kv, query.dtype, before.width, before.extended(new)
        self._may_evict = kv.compression is not None and (before.in_prompt or kv.evicts_again)
        self._queries = {count: (queries := Queries(self._columns, before.width, count))}
        self._added = {row: tokens for row, tokens in enumerate(queries.counts) if tokens}
        if before.in_prompt:
            self._place_prompts(goes_on=self._columns.width < prompt_length)
        zeros = np.zeros(count, np.int64)
        self._step = kv.step({row: zeros[:tokens] for row, tokens in self._added.items()}).open()

    def _place_prompts(self, *, goes_on: bool) -> None:
        """How much of the rest is padding is not known, so a prompt that goes on may end with its next token."""
        lengths = dict(enumerate(self._columns.lengths.tolist()))
        for row, length in lengths.items() if self._may_evict and not goes_on else ():
            if length and row not in self._added:
                reason = f"attention_mask leaves row {row} no token in the prompt's last pass, which compresses it"
                raise InvalidArgumentError("attention_mask", f"{reason}: pad on the left, or give it in one pass")
        self.kv.end_prompts({row: length + goes_on for row, length in lengths.items()})
        self._columns = self._columns._replace(in_prompt=goes_on)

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
        if window is None and (self._may_evict or self._columns.fixed):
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
        if not self._may_evict:
            return self._columns
        fixed = [self._columns.after(row, self.kv.compacted_at(row)) for row in self._added]
        return self._columns._replace(fixed=max([self._columns.fixed, *fixed]))
