"""The shape of a model's cache, from its Hugging Face configuration."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numkv.core.errors import InvalidArgumentError

_MOST_BYTES, _LARGEST_SIZE = 2**24, 2**20
_SLIDING_THROUGHOUT = "mistral", "mixtral", "phi3", "phimoe", "starcoder2"  # Others may slide in only some layers.
_WITH_KEYS = "full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"
_WITHOUT_KEYS = "linear_attention", "mamba", "conv", "mlp", "moe", "recurrent"
_UNEVEN = "per_layer_config", "global_head_dim", "num_key_value_heads_per_layer", "block_configs"


class ModelShape(NamedTuple):
    """`window` is the sliding window if every layer has it, and `slides` is whether any layer does."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    dtype: str
    context: int | None
    window: int | None
    slides: bool


def _refused(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError("config", f"config {reason}")


def _read(path: Path) -> Any:
    try:
        path = path / "config.json" if path.is_dir() else path
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise _refused(f"must be a config.json, or its folder: {error}") from None
    if len(content) > _MOST_BYTES:
        raise _refused(f"{path} is over {_MOST_BYTES // 2**20} MiB, too large for a config.json")
    try:
        # From bytes, `json` tells UTF-8, -16 and -32 apart. No text matters here, so any other encoding will do.
        return json.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise _refused(f"{path} is not JSON: {error}") from None


def _as_settings(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = _read(Path(config))
    elif callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise _refused(f"is a {type(config).__name__}, but must be a model's settings, or the path of its config.json")
    if config.get("is_encoder_decoder"):
        raise _refused("is of an encoder-decoder model, but the planner serves decoder-only ones")
    for name in "text_config", "llm_config", "language_config":
        if isinstance(config.get(name), Mapping):
            return {"dtype": config.get("dtype") or config.get("torch_dtype"), **_without_nulls(config[name])}
    return config


def _without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _size(settings: Mapping[str, Any], *names: str, most: int = _LARGEST_SIZE) -> int | None:
    """The first of `names` that is set."""
    for name in names:
        if (given := settings.get(name)) is not None:
            if type(given) not in (int, float) or not 1 <= given <= most or given % 1:
                raise _refused(f"has {name} {given!r}, but it must be a whole number from 1 to {most}")
            return int(given)
    return None


def _required(settings: Mapping[str, Any], *names: str) -> int:
    if (size := _size(settings, *names)) is None:
        hint = "if it relies on its class's defaults, save it whole with to_json_file(path, use_diff=False)"
        raise _refused(f"has no {names[0]}: {hint}")
    return size


def _flag(settings: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if (given := settings.get(name)) not in (None, True, False):
        raise _refused(f"has {name} {given!r}, but it must be true or false")
    return default if given is None else bool(given)


def _kv_heads(settings: Mapping[str, Any], heads: int) -> int:
    if _flag(settings, "multi_query") and not _flag(settings, "new_decoder_architecture"):
        return 1
    kv_heads = _size(settings, "num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num") or heads
    if heads % kv_heads:
        raise _refused(f"has {heads} query heads, but must have a multiple of its {kv_heads} KV heads")
    return kv_heads


def _cached_layers(settings: Mapping[str, Any]) -> list[str | None]:
    """The kind of each layer that stores keys, where the configuration names it."""
    kinds = settings.get("layer_types") or settings.get("layers_block_type")
    if kinds is None:
        for name in "attn_layer_period", "full_attention_interval", "hybrid_override_pattern", "full_attn_idxs":
            if settings.get(name) is not None:
                raise _refused(f"has {name}, but no layer_types to say which layers attend")
        kinds = [None] * _required(settings, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    elif not isinstance(kinds, list | tuple) or any(kind not in _WITH_KEYS + _WITHOUT_KEYS for kind in kinds):
        raise _refused(f"has layer_types {kinds!r:.100}, but the planner knows {', '.join(_WITH_KEYS + _WITHOUT_KEYS)}")
    sharing = _size(settings, "num_kv_shared_layers") if settings.get("num_kv_shared_layers") else None
    cached = [kind for kind in kinds[: -sharing if sharing else None] if kind not in _WITHOUT_KEYS]
    if not cached:
        raise _refused("has no layer that stores keys and values")
    return cached


def read_shape(config: Any) -> ModelShape:
    """`config` is a dict, a Transformers configuration, or the path of a config.json or of its folder."""
    settings = _as_settings(config)
    if uneven := [name for name in _UNEVEN if settings.get(name)]:
        raise _refused(f"has {uneven[0]}, but a KVCache has the same heads in every layer")
    kinds = _cached_layers(settings)
    heads = _required(settings, "num_attention_heads", "n_head", "n_heads")
    if rank := _size(settings, "kv_lora_rank"):
        shape = 1, rank + (_required(settings, "qk_rope_head_dim") if settings.get("qk_rope_head_dim") else 0), rank
    else:
        dim = _size(settings, "head_dim", "kv_channels")
        if dim is None:
            dim, spare = divmod(_required(settings, "hidden_size", "n_embd", "d_model", "n_embed"), heads)
            if spare:
                raise _refused(f"has no head_dim, and its hidden_size is no multiple of its {heads} heads")
        shape = _kv_heads(settings, heads), dim, _size(settings, "v_head_dim") or dim
    context = _size(settings, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", most=2**61)
    window = None
    if settings.get("sliding_window") and _flag(settings, "use_sliding_window", True):
        window = _size(settings, "sliding_window", most=2**61)
    sliding = [kind == "sliding_attention" or (kind is None and window is not None) for kind in kinds]
    throughout = all(sliding) and (kinds[0] is not None or settings.get("model_type") in _SLIDING_THROUGHOUT)
    slides = any(sliding) and window is not None and (context is None or window < context)
    dtype = str(settings.get("dtype") or settings.get("torch_dtype")).strip().lower().removeprefix("torch.")
    dtype = dtype if dtype in ("float16", "bfloat16") else "float32"
    return ModelShape(
        len(kinds), heads, *shape, bool(rank), dtype, context, window if throughout and slides else None, slides
    )
