"""All that numkv uses of Transformers beyond its documented interface. A part that is missing is named."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import transformers
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from numkv.core.errors import BackendUnavailableError, InvalidArgumentError


def _part(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        part = f"{getattr(holder, '__name__', type(holder).__name__)}.{name}"
        reason = f"Transformers {transformers.__version__} has no {part}, which numkv needs"
        raise BackendUnavailableError(f"{reason}: pip install '.[transformers]'") from None


_masks, _caches = _part(transformers, "masking_utils"), _part(transformers, "cache_utils")
causal_mask_function = _part(_masks, "causal_mask_function")
prepare_padding_mask = _part(_masks, "prepare_padding_mask")
sdpa_mask = _part(_masks, "sdpa_mask")
CacheLayerMixin = _part(_caches, "CacheLayerMixin")
DynamicLayer = _part(_caches, "DynamicLayer")
DynamicSlidingWindowLayer = _part(_caches, "DynamicSlidingWindowLayer")


def stock_layers(config: PreTrainedConfig) -> list[Any]:
    """The layers of Transformers' own empty cache, with None for each that shares an earlier one's keys."""
    stock = DynamicCache(config=config)
    return [None if shares else layer for layer, shares in zip(stock.layers, _part(stock, "is_dummy"), strict=True)]


@functools.cache
def check_before_prefill(check: Callable[[Any, int, int | None], None]) -> None:
    """From now on, `generate` calls `check(cache, prompt length, prefill_chunk_size)` before its first pass.

    It tells neither the model nor the cache that more chunks will follow, so its own method has to be wrapped.
    """
    prefill = _part(GenerationMixin, "_prefill")

    @functools.wraps(prefill)
    def checked(
        model: Any, input_ids: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        check(model_kwargs.get("cache"), input_ids.shape[-1], generation_config.prefill_chunk_size)
        return prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)

    GenerationMixin._prefill = checked


def refuse_in_attention_tables(implementation: str) -> None:
    """Make a model that picks its attention from a table of its own, as GPT-Neo does, refuse `implementation`.

    Each model has its implementation approved before it builds its layers. Without that step, it raises `KeyError`.
    """
    if (approve := getattr(PreTrainedModel, "get_correct_attn_implementation", None)) is None:
        return

    def refuse(config: PreTrainedConfig, *args: Any, **kwargs: Any) -> NoReturn:
        reason = f'{config.model_type} has only attention of its own: load it with "eager"'
        raise InvalidArgumentError("attn_implementation", f'attn_implementation is "{implementation}", but {reason}')

    @functools.wraps(approve)
    def approved(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := approve(model, *args, **kwargs)) == implementation:
            for base in type(model).__mro__:
                for label, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
                    if label.endswith("_ATTENTION_CLASSES"):
                        table.setdefault(implementation, refuse)
        return name

    PreTrainedModel.get_correct_attn_implementation = approved
