"""The settings of a model, and of `generate`, that a `NumKVCache` cannot serve."""

import sys
import traceback
from typing import Any

import numpy as np
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from numkv.core.errors import DTypeError, InvalidArgumentError


def stock_cache(config: Any) -> DynamicCache:
    """Transformers' own empty cache, which tells what each layer keeps."""
    if not isinstance(config, PreTrainedConfig):
        raise DTypeError("config", f"config is a {type(config).__name__}, but must be a model's `config`")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise InvalidArgumentError("config", "config has cross-attention, but NumKVCache serves decoder-only models")
    stock = DynamicCache(config=config)
    for index, (layer, shares) in enumerate(zip(stock.layers, stock.is_dummy, strict=True)):
        if not shares and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            reason = (
                f"config needs a {type(layer).__name__} in layer {index}, but NumKVCache holds only keys and values"
            )
            raise InvalidArgumentError("config", reason)
    return stock


def check_whole_prompt(tokens: int) -> None:
    """`generate` tells neither the model nor the cache that more chunks will follow, so only its frames can."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_generating = frame.f_globals.get("__name__") == GenerationMixin.__module__
        if is_generating and isinstance(settings := frame.f_locals.get("generation_config"), GenerationConfig):
            if (size := settings.prefill_chunk_size) is not None and size <= tokens:
                reason = f"prefill_chunk_size is {size}, but compression needs the prompt in one pass: set it to None"
                raise InvalidArgumentError("prefill_chunk_size", reason)
            return


def check_no_window(config: PreTrainedConfig, stock: DynamicCache) -> None:
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or np.inf
    for index, layer in enumerate(stock.layers):
        if isinstance(layer, DynamicSlidingWindowLayer) and layer.sliding_window < context:
            reason = (
                f"layer {index} sees a window of {layer.sliding_window}, which has no meaning among compressed tokens"
            )
            raise InvalidArgumentError("compression", f"compression is given, but {reason}")
