"""Forward passes over steps of a `KVCache`: the tokens of many sequences side by side, with no padding.

A model that works with the stock cache learns of other tokens only from `position_ids`, its mask and that cache. So
each of these is either right for packed tokens, or is refused.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import Cache

from numkv.compat.transformers._internals import RECURRENT, DummyLayer, restored_states, stock_layers
from numkv.compat.transformers._latent import Expansion, Latents
from numkv.compat.transformers._masks import Visibility
from numkv.compat.transformers._queries import as_tensor
from numkv.compat.transformers._standin import StandIn
from numkv.core.errors import InvalidArgumentError
from numkv.core.operands import Array
from numkv.interop.views import as_array
from numkv.models.layers import AttentionLayer, Layer, SharedLayer, state_of
from numkv.sequences.kvcache import KVCache
from numkv.sequences.scheduler import Chunks, Request
from numkv.sequences.steps.step import Step

# The arguments that an error names when the model itself is the cause.
_OF_THE_MODEL = {"model", "attn_implementation", "past_key_values", "layer", "position_bias", "indices", "dropout"}


def unserved(model: Any, reason: str) -> InvalidArgumentError:
    kind = model.config.model_type
    return InvalidArgumentError("model", f"model has model_type {kind!r}, which generate cannot serve: {reason}")


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError("model", reason)


class _NeedsOneLengthError(Exception):
    """The model asked how many tokens came before, in a pass whose sequences would each answer otherwise."""


class Runner:
    """Runs a model whose `layers` are those of `kv`."""

    def __init__(self, model: Any, layers: list[Layer], kv: KVCache) -> None:
        self._model, self._layers, self._kv, self._device = model, layers, kv, model.device
        stock = stock_layers(model.config.get_text_config(decoder=True)) if any(map(state_of, layers)) else []
        self._state_counts = {at: each.number_of_states for at, each in enumerate(stock) if type(each) in RECURRENT}
        self._asks_length = False
        # This model would make masks for images, even with none. Without masks, its layers say what they see.
        has_image_masks = model.config.model_type == "gemma4_unified"
        self._masks = {"full_attention": None, "sliding_attention": None} if has_image_masks else None

    def logits(self, chunks: Chunks) -> dict[Request, torch.Tensor]:
        """Step the `chunks`, and return the logits after each."""
        logits: dict[Request, torch.Tensor] = {}
        for together in self._passes(chunks):
            try:
                logits.update(zip(together, self._forward(together), strict=True))
            except _NeedsOneLengthError:
                self._asks_length = True
                logits |= self.logits(together)
            except InvalidArgumentError as error:
                if error.arg not in _OF_THE_MODEL:
                    raise
                raise unserved(self._model, error.reason) from None
        return logits

    def _passes(self, chunks: Chunks) -> Iterable[Chunks]:
        """A state runs along a row of the batch, so only sequences that add one token each can then share a pass."""
        if not (self._asks_length or self._state_counts):
            return [chunks]
        batch = {seq: chunk for seq, chunk in chunks.items() if len(chunk) == 1 and self._kv.length(seq)}
        batch = {} if self._asks_length else batch
        return filter(None, [batch, *({seq: chunk} for seq, chunk in chunks.items() if seq not in batch)])

    def _forward(self, chunks: Chunks) -> torch.Tensor:
        rows = len(chunks) if self._state_counts else 1
        ids = torch.tensor([token for chunk in chunks.values() for token in chunk], device=self._device)
        with self._kv.step(chunks) as step:
            last = torch.tensor(step.last_token_indices[: len(chunks) // rows], device=self._device)
            cache = PackedCache(step, self._layers, self._state_counts, list(chunks))
            logits = self._model(
                input_ids=ids.view(rows, -1),
                position_ids=torch.tensor(step.positions, device=self._device).view(rows, -1),
                attention_mask=self._masks,
                cache=cache,
                use_cache=True,
                logits_to_keep=last,
                return_dict=True,
            ).logits
            cache.store_states()
        return (logits if logits.shape[1] == len(last) else logits[:, last]).flatten(0, 1)


class PackedTokens(StandIn):
    """A layer's new keys or values, on their way from `update` to its attention."""

    ARG = "model"
    REASON = "it computes with its cached keys itself, and not through Transformers' AttentionInterface"

    def __init__(self, cache: "PackedCache", layer: int, tensor: torch.Tensor) -> None:
        self.cache, self.layer, self.tensor = cache, layer, tensor


class PackedCache(Cache):
    """What the model is given for one step. Its `layers` hold copies of the states."""

    latents: Latents | None = None

    def __init__(self, step: Step, kinds: list[Layer], state_counts: dict[int, int], seqs: list[Request]) -> None:
        self._step, self._kinds, self._seqs, self._recurrent = step, kinds, seqs, list(state_counts)
        self._attended: set[int] = set()
        layers = [empty := DummyLayer()] * len(kinds)
        empty.is_initialized = False
        for layer, count in state_counts.items():
            layers[layer] = restored_states(count, **self._states_before(layer))
        super().__init__(layers=layers)

    def _states_before(self, layer: int) -> dict[str, dict[int, torch.Tensor]]:
        """The convolutions' and the recurrent ones, by their numbers. Sequences that are just starting have none."""
        sorts: dict[str, dict[int, torch.Tensor]] = {"conv": {}, "recurrent": {}}
        if self._step.positions[0]:
            befores = [self._step.state(layer, seq)[0] for seq in self._seqs]
            for name, (_, dtype) in state_of(self._kinds[layer]).arrays.items():  # type: ignore[union-attr]
                sort, _, number = name.partition("_")
                stacked = _stacked([before[name] for before in befores])
                sorts[sort][int(number or 0)] = stacked.to(getattr(torch, dtype.name))
        return sorts

    def store_states(self) -> None:
        for layer in self._recurrent:
            for row, seq in enumerate(self._seqs):
                for name, array in self._step.state(layer, seq)[1].items():
                    sort, _, number = name.partition("_")
                    if (states := getattr(self.layers[layer], f"{sort}_states")[int(number or 0)]) is None:
                        _refuse(f"it does not keep the state {name!r} of layer {layer} in Transformers' cache")
                    as_tensor(array).copy_(states[row])

    @torch.compiler.disable
    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        kind = self._kinds[layer_idx] if 0 <= layer_idx < len(self._kinds) else None
        if not isinstance(kind, AttentionLayer) or layer_idx in self._attended:
            _refuse(f"it stores keys in layer {layer_idx}, or does so again, though its config does not say so")
        if not kind.latent:
            return PackedTokens(self, layer_idx, key_states), PackedTokens(self, layer_idx, value_states)
        self.latents = Latents(self, layer_idx, key_states, value_states)
        return key_states, value_states

    def attend(
        self, query: torch.Tensor, key: PackedTokens, value: Any, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        """Attend with `[B, H, S, D]`, and return `[B, S, H, Dv]`. Keys that come again are for a `SharedLayer`."""
        if not isinstance(value, PackedTokens):
            key._refuse()
        if key.layer not in self._attended:
            return self._attend(key.layer, key.layer, mask, options, query, key.tensor, value.tensor)
        for layer, kind in enumerate(self._kinds):
            if isinstance(kind, SharedLayer) and kind.source == key.layer and layer not in self._attended:
                return self._attend(layer, key.layer, mask, options, query)
        _refuse(f"it attends to the keys of layer {key.layer} more often than its config says")

    def attend_latent(
        self, query: torch.Tensor, latents: Latents, expansion: Expansion, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        options["scale"] = options["scale"] or query.shape[3] ** -0.5
        query = expansion.into_queries(query)
        return expansion.out_of(self._attend(latents.layer, latents.layer, mask, options, query, latents.keys))

    def _attend(self, layer: int, source: int, mask: Any, options: dict[str, Any], *tensors: Any) -> torch.Tensor:
        if mask is not None:
            if not isinstance(mask, Visibility) or not mask.plain or mask.padding is not None:
                _refuse("its mask is neither causal nor a sliding window")
            options["sliding_window"] = mask.window
        elif not options.pop("causal"):
            _refuse("its attention is not causal")
        if options["sliding_window"] != (window := self._kinds[source].sliding_window):  # type: ignore[union-attr]
            _refuse(f"layer {layer} attends with a window of {options['sliding_window']}, but caches one of {window}")
        given = {name: option for name, option in options.items() if option is not None}
        result = self._step.attend(layer, *map(_rows, tensors), **given)
        self._attended.add(layer)
        return as_tensor(result.reshape(len(tensors[0]), -1, *result.shape[1:]))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if len(self._seqs) > 1:
            raise _NeedsOneLengthError
        return int(self._step.positions[0])

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Like `get_mask_sizes`, for a mask that is only described, and never built."""
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self._step.positions[0])

    @property
    def is_compileable(self) -> bool:
        return False


def _rows(tensor: torch.Tensor) -> Array:
    """`[B, heads, S, D]` to `[T, heads, D]`, where B or S is 1. torch's views are slow to make."""
    array = as_array("model", tensor)
    return array[0].transpose(1, 0, 2) if len(array) == 1 else array[:, :, 0]


def _stacked(arrays: list[Any]) -> torch.Tensor:
    """torch warns of a NumPy array that is read-only."""
    return as_tensor(np.stack(arrays)) if isinstance(arrays[0], np.ndarray) else torch.stack([*map(as_tensor, arrays)])
