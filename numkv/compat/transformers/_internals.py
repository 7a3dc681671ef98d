"""All that numkv uses of Transformers beyond its documented interface. A part that is missing is named."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import transformers
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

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
DummyLayer = _part(_caches, "DummyLayer")
LinearAttentionLayer = _part(_caches, "LinearAttentionLayer")
_HYBRID = [_part(_caches, f"LinearAttentionAnd{kind}AttentionLayer") for kind in ("Full", "SlidingWindow")]
ATTENDING = _part(_caches, "DynamicLayer"), _part(_caches, "DynamicSlidingWindowLayer"), *_HYBRID
RECURRENT = LinearAttentionLayer, *_HYBRID


def stock_layers(config: PreTrainedConfig) -> list[Any]:
    """The layers of Transformers' own empty cache."""
    try:
        return _part(DynamicCache(config=config), "layers")
    except KeyError as error:
        raise InvalidArgumentError(
            "config", f"config has layers of type {error}, which need a cache of their own"
        ) from None
    except AttributeError as error:
        raise InvalidArgumentError("config", f"config is not that of a language model: {error}") from None


def restored_states(count: int, conv: dict[int, Any], recurrent: dict[int, Any]) -> Any:
    """A stock layer for `count` states of each sort, which goes on from these tensors and changes them in place."""
    layer = LinearAttentionLayer(count)
    layer.conv_states |= conv
    layer.conv_kernel_size |= {index: tensor.shape[-1] for index, tensor in conv.items()}
    layer.is_conv_states_initialized |= dict.fromkeys(conv, True)
    layer.recurrent_states |= recurrent
    layer.is_recurrent_states_initialized |= dict.fromkeys(recurrent, True)
    layer.has_previous_state |= dict.fromkeys([*conv, *recurrent], True)
    return layer


@contextlib.contextmanager
def attending_with(implementation: str, model: Any) -> Iterator[None]:
    """`set_attn_implementation` cannot be undone exactly, since a model's parts may each have their own."""
    held = (vars(module).get("config") for module in model.modules())
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values()
    before = [_part(config, "_attn_implementation_internal") for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = implementation
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name


def completed(model: Any, given: GenerationConfig | None) -> GenerationConfig:
    """A copy, with the model's settings, and then Transformers' defaults, wherever it has none."""
    config, _ = _part(model, "_prepare_generation_config")(given)
    _part(model, "_prepare_special_tokens")(config, device="cpu")
    return config


def default_settings() -> dict[str, Any]:
    return _part(GenerationConfig, "_get_default_generation_params")()


def logits_processors(model: Any, config: GenerationConfig, prompt: Any, new_tokens: int) -> Any:
    """Those that `model.generate` makes of a `completed` config, for the one prompt `[1, length]`."""
    config, length = copy.copy(config), prompt.shape[1]
    config.max_length = length + new_tokens
    if config.min_new_tokens is not None:
        config.min_length = length + config.min_new_tokens
    return _part(model, "_get_logits_processor")(config, length, encoder_input_ids=prompt, device="cpu")


@functools.cache
def around_prefill(context: Callable[[Any, int], AbstractContextManager[None]]) -> None:
    """From now on, `generate` computes a prompt within `context(cache, its columns, or 0 for one pass)`.

    It tells neither the model nor the cache that more chunks will follow, so its own method has to be wrapped.
    """
    prefill = _part(GenerationMixin, "_prefill")

    @functools.wraps(prefill)
    def announced(
        model: Any, input_ids: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The ids may be only the new ones. The mask is whole, and leaves its length behind if it hides nothing.
        mask = model_kwargs.get("attention_mask")
        columns = mask.shape[-1] if hasattr(mask, "shape") else getattr(generation_config, "_mask_length", 0)
        is_chunked = generation_config.prefill_chunk_size is not None
        with context(model_kwargs.get("cache"), max(input_ids.shape[-1], columns) if is_chunked else 0):
            return prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)

    GenerationMixin._prefill = announced


def on_approval(implementation: str, *actions: Callable[[Any], None]) -> None:
    """Show the `actions` each model that takes `implementation`, before it builds its layers."""
    if (approve := getattr(PreTrainedModel, "get_correct_attn_implementation", None)) is None:
        return

    @functools.wraps(approve)
    def approved(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := approve(model, *args, **kwargs)) == implementation:
            for action in actions:
                action(model)
        return name

    PreTrainedModel.get_correct_attn_implementation = approved


def refuse_in_attention_tables(implementation: str, model: Any) -> None:
    """A model that picks its attention from a table of its own, as GPT-Neo does, would raise `KeyError`."""

    def refuse(config: PreTrainedConfig, *args: Any, **kwargs: Any) -> NoReturn:
        reason = f'{config.model_type} has only attention of its own: load it with "eager"'
        raise InvalidArgumentError("attn_implementation", f'attn_implementation is "{implementation}", but {reason}')

    for base in type(model).__mro__:
        for label, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if label.endswith("_ATTENTION_CLASSES"):
                table.setdefault(implementation, refuse)


def amend_longrope_inputs(amend: Callable[[Any, dict[str, Any]], None], model: Any) -> None:
    """Call `amend(cache, inputs)` before each pass of `generate`, in a model that may drop its cache: Phi-3."""
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    if prepare is None or hasattr(prepare, "amended") or not hasattr(model.config, "original_max_position_embeddings"):
        return

    @functools.wraps(prepare)
    def prepared(model: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare(model, *args, **kwargs)
        amend(kwargs.get("cache"), inputs)
        return inputs

    vars(prepared)["amended"] = True
    type(model).prepare_inputs_for_generation = prepared
