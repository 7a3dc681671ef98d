"""The `Cache` that a model is given."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import Cache, PreTrainedConfig

from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_integer, as_size
from numkv.compat.transformers._internals import CacheLayerMixin, DummyLayer, around_prefill
from numkv.compat.transformers._latent import Latents
from numkv.compat.transformers._layers import described
from numkv.compat.transformers._queries import as_tensor
from numkv.compat.transformers._released import upgraded
from numkv.compat.transformers._standin import StandIn
from numkv.compat.transformers._states import tensors_of
from numkv.compat.transformers._store import Store
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.core.formats import parse_cache_formats
from numkv.models.layers import AttentionLayer
from numkv.sequences.growing import GrowingCache


class NumKVCache(Cache):
    """A paged cache, passed as `cache` to a model that was loaded with `attn_implementation="numkv"`.

    `dtype` is any format of `KVCache`, by default the model's own. A sliding layer holds its window, and `rollback`
    tokens more, which `crop` can remove.

    `compression` is a policy such as `Eviction`, for the layers with full attention. The prompt is what `generate` is
    given, or else the first forward pass. If you feed it in several passes, `prompt_length` says where it ends,
    padding included.

    Padding is not stored, and beams share their blocks. A forward pass counts only once it has reached every layer.
    """

    layer_class_to_replicate, offloading = None, False

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        dtype: Any = None,
        compression: Any = None,
        rollback: int = 16,
        prompt_length: int | None = None,
    ) -> None:
        layers, state_counts = described(config, compression is not None)
        if dtype is not None:
            dtype = [*map(_format_name, dtype)] if isinstance(dtype, tuple | list) else _format_name(dtype)
            parse_cache_formats(dtype, by_channel=True)
        options = {"dtype": dtype, "compression": compression, "rollback": as_size("rollback", rollback, least=0)}
        depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
        store = Store(layers, state_counts, depth, **options)
        store.prompt_length = 0 if prompt_length is None else as_size("prompt_length", prompt_length)
        self.__setstate__({"_store": store})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._store: Store = state["_store"] if "_store" in state else upgraded(state)
        self._views = [
            _LayerView(self._store, index) if isinstance(layer, AttentionLayer) else _NoLayer()
            for index, layer in enumerate(self._store.layers)
        ]
        if self._compresses:
            around_prefill(_announced)

    def __getstate__(self) -> dict[str, Any]:
        return {"_store": self._store}

    @property
    def layers(self) -> list[Any]:
        """As in the stock cache. A layer's `keys` and `values` are copies, and need equal heads."""
        states = self._store.contents.states
        return [view if isinstance(view, _LayerView) else states.get(at, view) for at, view in enumerate(self._views)]

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        if layers != self.layers:
            reason = (
                "past_key_values is a NumKVCache, but the model changes its cache's layers: it needs the stock cache"
            )
            raise InvalidArgumentError("past_key_values", reason)

    def __iter__(self) -> Iterator[tuple[torch.Tensor | None, ...]]:
        for index, view in enumerate(self._views):
            window = getattr(view, "sliding_window", None)
            yield *self._store.read(index), None if window is None else torch.tensor(window)

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Hand `[B, G, S, D]` on to the layer's attention, which knows the padding and stores the rest."""
        store = self._store
        if not 0 <= layer_idx < len(store.layers):
            reason = f"layer_idx is {layer_idx}, but the cache was made from a config with {len(store.layers)} layers"
            raise BoundsError("layer_idx", reason)
        if not isinstance(layer := store.layers[layer_idx], AttentionLayer):
            reason = f"layer_idx is {layer_idx}, but that layer stores no keys: cross-attention needs the stock cache"
            raise BoundsError("layer_idx", reason)
        if not layer.latent:
            return NewTokens(store, layer_idx, key_states), NewTokens(store, layer_idx, value_states)
        # Rows that never reached attention were left by an interrupt, if this call starts another pass.
        waiting, store.latents = store.latents, None
        if waiting and (waiting.layer < layer_idx or sum(isinstance(each, _LayerView) for each in self._views) == 1):
            store.settle()
            NewTokens._refuse()
        store.latents = Latents(store, layer_idx, key_states, value_states)
        return key_states, value_states

    def _state(self, method: str, layer_idx: int, state_idx: int) -> Callable[..., Any]:
        return getattr(Cache(layers=[self._store.state(layer_idx, (method, state_idx))]), method)

    @torch.compiler.disable
    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._state("get_conv_state", layer_idx, state_idx)(0, state_idx)

    @torch.compiler.disable
    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._state("get_recurrent_state", layer_idx, state_idx)(0, state_idx)

    @torch.compiler.disable
    def update_conv_state(self, conv_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        self._store.check_rows(len(conv_states))
        return self._state("update_conv_state", layer_idx, state_idx)(conv_states, 0, state_idx, **kwargs)

    @torch.compiler.disable
    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        return self._state("update_recurrent_state", layer_idx, state_idx)(recurrent_states, 0, state_idx, **kwargs)

    @torch.compiler.disable
    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        self._state("increase_count", layer_idx, state_idx)(0, state_idx)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.is_initialized

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        """Keep all that is added until the next `crop`, as assisted decoding asks."""
        self._store.record(recurrent_states_to_keep)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self._store.is_recording

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self._store.states_to_keep

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._store.width

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        view = self._views[layer_idx] if layer_idx < len(self._views) else None
        if not isinstance(view, _LayerView):  # as in the stock cache, the first layer with keys answers
            view = next((each for each in self._views if isinstance(each, _LayerView)), None)
        return (self._store.width + query_length, 0) if view is None else view.get_mask_sizes(query_length)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens. After an eviction, only a tail that every head kept can go."""
        count = -as_integer("tokens_to_remove", tokens_to_remove)
        if count < 0:
            raise BoundsError("tokens_to_remove", f"tokens_to_remove is {-count}, but must be negative or 0")
        self._store.crop(count)

    def reset(self) -> None:
        self._store.reset()

    def _select(self, arg: str, indices: Any) -> None:
        if count := self._store.rows:
            where = describe_range("the cache", "sequences", count)
            self._store.select(check_range(arg, as_vector(arg, indices), count, where))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select("beam_idx", beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select("indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select("repeats", np.arange(self._store.rows).repeat(as_size("repeats", repeats)))

    def held(self, layer: int | None = None) -> list[int]:
        """For each sequence, the most tokens that any head of a layer stores, or of any layer.

        `get_seq_length()` counts those seen, with their padding.
        """
        layer = None if layer is None else _as_index("layer", layer, "layers", len(self._views))
        _, columns, kv, _ = self._store.contents
        return [0] * self._store.rows if kv is None else [kv.held(row, layer) for row in range(len(columns.lengths))]

    def _locate(self, row: Any, layer: Any) -> tuple[GrowingCache, int, int]:
        layer, kv = _as_index("layer", layer, "layers", len(self._views)), self._store.contents.kv
        row = _as_index("row", row, "sequences", self._store.rows)
        if kv is None or not isinstance(self._views[layer], _LayerView):
            raise InvalidArgumentError("layer", f"layer is {layer}, but that layer stores no keys")
        return kv, row, layer

    def positions(self, row: int, layer: int) -> list[np.ndarray]:
        """For each KV head of a layer, the ascending positions of the tokens that it holds. Padding is not counted."""
        kv, row, layer = self._locate(row, layer)
        return [self._store.contents.columns.positions(row, each) for each in kv.positions(row, layer)]

    def read(self, row: int, layer: int, head: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of one sequence's keys `[n, G, D]` and values `[n, G, Dv]`; float32 if they are quantised.

        With `head`, which is needed where heads hold unequally many, they are `[n, D]` and `[n, Dv]`.
        """
        kv, row, layer = self._locate(row, layer)
        keys, values = kv.read(row, layer, head=head)
        return as_tensor(keys), as_tensor(values)

    @property
    def nbytes(self) -> int:
        """The size of the storage, with its scales, its states and its room to grow."""
        states, _, kv, _ = self._store.contents
        return (0 if kv is None else kv.nbytes) + sum(
            each.nbytes for layer in states.values() for each in tensors_of(layer)
        )

    @property
    def batch_size(self) -> int:
        return self._store.rows or -1

    @property
    def is_initialized(self) -> bool:
        return self._store.width > 0

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return not self._compresses

    @property
    def _compresses(self) -> bool:
        return self._store.options["compression"] is not None

    def __repr__(self) -> str:
        return (
            f"<NumKVCache: {self._store.rows} sequences of {self._store.width} tokens, "
            f"{sum(self.held())} held, {self.nbytes / 2**20:.1f} MiB>"
        )


@contextlib.contextmanager
def _announced(cache: Any, columns: int) -> Iterator[None]:
    if not isinstance(cache, NumKVCache):
        yield
        return
    try:
        cache._store.announced = columns
        yield
    finally:
        cache._store.announced = 0


def restart_if_dropped(cache: Any, inputs: dict[str, Any]) -> None:
    """A model may drop its cache, to compute all tokens again. Then they go into this one."""
    if isinstance(cache, NumKVCache) and inputs.get("cache") is None:
        cache.reset()
        inputs["cache"] = cache


class NewTokens(StandIn):
    """A layer's new keys or values, on their way from `update` to its attention."""

    ARG = "past_key_values"
    REASON = (
        'past_key_values is a NumKVCache, which only attn_implementation="numkv" can read. If the model was loaded '
        "with that, it computes with its cached keys itself, and needs the stock cache"
    )

    def __init__(self, store: Store, layer: int, tensor: torch.Tensor) -> None:
        self.store, self.layer, self.tensor, self.is_stored = store, layer, tensor, False


class _NoLayer(DummyLayer):
    def __init__(self) -> None:
        super().__init__()
        self.is_initialized = False


class _LayerView(CacheLayerMixin):
    """Answers what Transformers asks of a layer that stores keys."""

    is_croppable, supports_early_init = True, False

    def __init__(self, store: Store, index: int) -> None:
        self._store, self._index = store, index
        self.sliding_window: int | None = store.layers[index].sliding_window  # type: ignore[union-attr]
        self.is_sliding = self.sliding_window is not None

    @property
    def keys(self) -> torch.Tensor | None:
        return self._store.read(self._index)[0]

    @property
    def values(self) -> torch.Tensor | None:
        return self._store.read(self._index)[1]

    @property
    def is_initialized(self) -> bool:
        return self._store.width > 0

    @property
    def record_past(self) -> bool:
        """It is one switch for all layers."""
        return self._store.is_recording

    @record_past.setter
    def record_past(self, is_on: bool) -> None:
        if not is_on:
            self._store.stop_recording()
        elif not self.record_past:
            self._store.record(self._store.states_to_keep)

    def get_seq_length(self) -> int:
        return self._store.width

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        width = self._store.width
        first = 0 if self.sliding_window is None else max(width - self.sliding_window + 1, 0)
        return width - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        NewTokens._refuse()

    lazy_initialization = update


def _as_index(arg: str, given: Any, what: str, count: int) -> int:
    if not 0 <= (index := as_integer(arg, given)) < count:
        raise BoundsError(arg, f"{arg} is {index}, but {describe_range('the cache', what, count)}")
    return index


def _format_name(dtype: Any) -> Any:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
