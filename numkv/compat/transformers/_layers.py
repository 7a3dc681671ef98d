"""What each layer of a model keeps in a `NumKVCache`, and the models that it cannot serve."""

from dataclasses import replace
from typing import Any, NoReturn

from transformers import PreTrainedConfig

from numkv.compat.transformers._internals import ATTENDING, RECURRENT, DummyLayer, stock_layers
from numkv.core.errors import DTypeError, InvalidArgumentError
from numkv.models.config import layers_of
from numkv.models.families import FAMILIES, UNLIKE
from numkv.models.layers import AttentionLayer, Layer, SharedLayer

OWN_CACHE = {
    "minimax": "a cache class of its own",
    "openai-gpt": "no cache",
    "recurrent_gemma": "its states in its modules",
}


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError("config", f"config {reason}")


def described(config: Any, compresses: bool) -> tuple[list[Layer], dict[int, int]]:
    """The layers without their states, and the number of states of each sort in those that have any."""
    if not isinstance(config, PreTrainedConfig):
        raise DTypeError("config", f"config is a {type(config).__name__}, but must be a model's `config`")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        _refuse("has cross-attention, but NumKVCache serves decoder-only models")
    text = config.get_text_config(decoder=True)
    if text.model_type in OWN_CACHE:
        _refuse(f"has model_type {text.model_type!r}, which keeps {OWN_CACHE[text.model_type]}: give it no NumKVCache")
    is_known = text.model_type in FAMILIES or config.model_type in UNLIKE
    layers = layers_of(config if config.model_type in UNLIKE else text) if is_known else _of_stranger(text)
    states = {at: layer.number_of_states for at, layer in enumerate(stock_layers(text)) if type(layer) in RECURRENT}
    context = getattr(text, "max_position_embeddings", None) if compresses else None
    return [_without_state(layer, context) for layer in layers], states


def _without_state(layer: Layer, context: int | None) -> Layer:
    """A window as long as the `context` is left out, so that its layer can be compressed."""
    if not isinstance(layer, AttentionLayer):
        return layer if isinstance(layer, SharedLayer) else None
    is_idle = context is not None and (layer.sliding_window or 0) >= context
    return replace(layer, state=None, sliding_window=None if is_idle else layer.sliding_window)


def _of_stranger(config: PreTrainedConfig) -> list[Layer]:
    """The stock cache tells the kinds of layer, and the first tensors will tell their sizes."""
    stock, sharing = stock_layers(config), getattr(config, "kv_sharing_modes", None)
    kinds = getattr(config, "layer_types", None) or [None] * len(stock)
    layers: list[Layer] = []
    latest = {}
    for index, (layer, kind) in enumerate(zip(stock, kinds, strict=False)):
        if type(layer) in ATTENDING:
            layers.append(AttentionLayer(1, 1, sliding_window=getattr(layer, "sliding_window", None)))
            latest[kind] = index
        elif type(layer) in (*RECURRENT, DummyLayer):
            layers.append(SharedLayer(latest[kind]) if sharing and sharing[index] and kind in latest else None)
        else:
            _refuse(f"needs a {type(layer).__name__} in layer {index}, but NumKVCache holds keys, values and states")
    return layers
