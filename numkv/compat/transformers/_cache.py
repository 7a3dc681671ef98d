"""The `Cache` that a model is given."""

from typing import Any, NoReturn

import numpy as np
import torch
from transformers import Cache, PreTrainedConfig

from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_integer, as_size
from numkv.compat.transformers._forward import Forward
from numkv.compat.transformers._internals import CacheLayerMixin, check_before_prefill
from numkv.compat.transformers._masks import within_cache_window
from numkv.compat.transformers._pages import Pages
from numkv.compat.transformers._standin import StandIn
from numkv.compat.transformers.settings import check_no_window, checked_layers, windows_of
from numkv.compression.policies import check_policy
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.core.formats import parse_cache_formats
from numkv.paged.cache import PagedCache


class NumKVCache(Cache):
    """A paged cache, passed as `past_key_values` to a model that was loaded with `attn_implementation="numkv"`.

    `dtype` is any format of `PagedCache.allocate`, by default the model's own. With `compression`, a policy such
    as `SnapKV`, the first forward pass is the prompt: each layer attends to all of it, and stores what is kept.

    Padding is not stored, and beams share their blocks. A forward pass counts only once every layer has attended.
    """

    def __init__(self, config: PreTrainedConfig, *, dtype: Any = None, compression: Any = None) -> None:
        layers = checked_layers(config)
        self._windows = windows_of(layers)
        if dtype is not None:
            dtype = [*map(_format_name, dtype)] if isinstance(dtype, tuple | list) else _format_name(dtype)
            parse_cache_formats(dtype)
        if compression is not None:
            check_policy(compression)
            check_no_window(config, self._windows)
            check_before_prefill(_check_whole_prompt)
        self._dtype, self._policy = dtype, compression
        self._view = _LayerView()
        self._forward: Forward | None = None
        self._storage: dict[int, PagedCache | None] = {
            index: None for index, layer in enumerate(layers) if layer is not None
        }
        super().__init__(layers=[self._view] * len(layers))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_windows": {}} | state)  # an earlier release's pickle has none
        if self._policy is not None:
            check_before_prefill(_check_whole_prompt)

    @property
    def _pages(self) -> Pages:
        return self._view.pages

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple["NewTokens", "NewTokens"]:
        """Hand `[B, G, S, D]` on to the layer's attention, which knows the padding and stores the rest."""
        if layer_idx not in self._storage:
            reason = f"layer_idx is {layer_idx}, but the cache was made from a config with {len(self._storage)} layers"
            raise BoundsError("layer_idx", reason)
        return NewTokens(self, layer_idx, key_states), NewTokens(self, layer_idx, value_states)

    def _resume(self, layer: int, module: torch.nn.Module) -> Forward | None:
        """Take the pass that `layer` continues, if any. Unless it is put back, it is abandoned."""
        forward, self._forward = self._forward, None
        if forward is None or layer not in forward.layers_done:
            return forward
        # A model that never attends in some layer must not be mistaken for one that was interrupted.
        layers, done = list(self._storage), len(forward.layers_done)
        is_whole = getattr(getattr(module, "config", None), "num_hidden_layers", None) == len(self.layers)
        if is_whole and layer == layers[0] and forward.layers_done == set(layers[:done]):
            return None
        reason = (
            f"past_key_values saw only {done} of {len(layers)} layers in the last forward pass, which did not count: "
            "it must be made from the model's own config, and each layer must attend once"
        )
        raise InvalidArgumentError("past_key_values", reason)

    def _attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: "NewTokens",
        value: "NewTokens",
        mask: Any,
        options: dict[str, Any],
    ) -> torch.Tensor:
        layer, (sequences, heads, count, _) = key.layer, query.shape
        forward, compresses = self._resume(layer, module), self._policy is not None and not self._pages.columns
        if forward is None:
            forward = Forward(self._pages, sequences, count, mask)
        queries = forward.queries(count)
        mask = within_cache_window(mask, options, self._windows.get(layer), forward.before.columns)
        options = queries.translate(mask, heads, options, compresses or forward.before.fixed > 0)
        self._storage[layer] = storage = forward.write(self._storage[layer], key.tensor, value.tensor, self._dtype)
        result = queries.attend(query, storage, options)
        if compresses:
            tokens = query, key.tensor, value.tensor
            self._storage[layer] = forward.compress(self._policy, layer, tokens, self._dtype, options) or storage
        if len(self.layers) > len(self._storage):
            key.stored = forward, storage
        forward.layers_done.add(layer)
        if len(forward.layers_done) == len(self._storage):
            self._adopt(forward.after)
        else:
            self._forward = forward
        return result

    def _adopt(self, pages: Pages) -> None:
        self._forward, self._view.pages = None, pages

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens. Of a compressed prompt, only a tail kept whole can go."""
        count = -as_integer("tokens_to_remove", tokens_to_remove)
        if count < 0:
            raise BoundsError("tokens_to_remove", f"tokens_to_remove is {-count}, but must be negative or 0")
        self._adopt(self._pages.cropped(count))

    def reset(self) -> None:
        self._adopt(Pages.empty())
        self._storage = dict.fromkeys(self._storage)

    def _select(self, arg: str, indices: Any) -> None:
        if self._pages.columns:
            count = len(self._pages.held)
            rows = check_range(arg, as_vector(arg, indices), count, describe_range("the cache", "sequences", count))
            self._adopt(self._pages.selected(rows))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select("beam_idx", beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select("indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select("repeats", np.arange(len(self._pages.held)).repeat(as_size("repeats", repeats)))

    def held(self) -> list[int]:
        """The tokens stored for each sequence. `get_seq_length()` counts those seen, with their padding."""
        return self._pages.held.tolist()

    @property
    def nbytes(self) -> int:
        """The size of the storage, with its scales and its room to grow."""
        return sum(storage.nbytes for storage in self._storage.values() if storage is not None)

    @property
    def batch_size(self) -> int:
        return len(self._pages.held) if self._pages.columns else -1

    @property
    def is_initialized(self) -> bool:
        return self._pages.columns > 0

    def __repr__(self) -> str:
        return (
            f"<NumKVCache: {len(self._pages.held)} sequences of {self._pages.columns} tokens, "
            f"{self._pages.held.sum()} held, {self.nbytes / 2**20:.1f} MiB>"
        )


def _check_whole_prompt(cache: Any, tokens: int, chunk: int | None) -> None:
    compresses = isinstance(cache, NumKVCache) and cache._policy is not None and not cache.is_initialized
    if compresses and chunk is not None and chunk < tokens:
        reason = f"prefill_chunk_size is {chunk}, but compression needs the prompt in one pass: set it to None"
        raise InvalidArgumentError("prefill_chunk_size", reason)


class NewTokens(StandIn):
    """A layer's new keys or values, on their way from `update` to its attention."""

    ARG = "past_key_values"
    REASON = (
        'past_key_values is a NumKVCache, which only attn_implementation="numkv" can read. If the model was loaded '
        "with that, it computes with its cached keys itself, and needs the stock cache"
    )

    def __init__(self, cache: NumKVCache, layer: int, tensor: torch.Tensor) -> None:
        self.cache, self.layer, self.tensor = cache, layer, tensor
        self.stored: tuple[Forward, PagedCache] | None = None

    def attend(
        self, module: torch.nn.Module, query: torch.Tensor, value: Any, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        if not isinstance(value, NewTokens):
            self._refuse()
        if self.stored is None:
            return self.cache._attend(module, query, self, value, mask, options)
        forward, storage = self.stored  # A later layer shares these keys.
        queries = forward.queries(query.shape[2])
        mask = within_cache_window(mask, options, self.cache._windows.get(self.layer), forward.before.columns)
        options = queries.translate(mask, query.shape[1], options, forward.before.fixed > 0)
        return queries.attend(query, storage, options)


class _LayerView(CacheLayerMixin):
    """Answers what Transformers asks of any of a cache's layers. They have no `keys` or `values` to show.

    It holds the pages, because a reference to the cache would keep its storage until the next garbage collection.
    """

    is_croppable, is_sliding, supports_early_init = True, False, False
    pages = Pages.empty()

    def get_seq_length(self) -> int:
        return self.pages.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        NewTokens._refuse()

    lazy_initialization = update


def _format_name(dtype: Any) -> Any:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
