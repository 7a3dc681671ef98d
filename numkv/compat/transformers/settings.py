"""The settings of a model that a `NumKVCache` cannot serve."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from numkv.compat.transformers._internals import DynamicLayer, DynamicSlidingWindowLayer, stock_layers
from numkv.core.errors import DTypeError, InvalidArgumentError


def checked_layers(config: Any) -> list[Any]:
    """The `stock_layers`, which tell what each layer keeps."""
    if not isinstance(config, PreTrainedConfig):
        raise DTypeError("config", f"config is a {type(config).__name__}, but must be a model's `config`")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise InvalidArgumentError("config", "config has cross-attention, but NumKVCache serves decoder-only models")
    layers = stock_layers(config)
    for index, layer in enumerate(layers):
        if layer is not None and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            reason = f"needs a {type(layer).__name__} in layer {index}, but NumKVCache holds only keys and values"
            raise InvalidArgumentError("config", f"config {reason}")
    return layers


def windows_of(layers: list[Any]) -> dict[int, int]:
    return {
        index: layer.sliding_window for index, layer in enumerate(layers) if type(layer) is DynamicSlidingWindowLayer
    }


def check_no_window(config: PreTrainedConfig, windows: Mapping[int, int]) -> None:
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or np.inf
    for index, window in windows.items():
        if window < context:
            reason = f"layer {index} sees a window of {window}, which has no meaning among compressed tokens"
            raise InvalidArgumentError("compression", f"compression is given, but {reason}")
