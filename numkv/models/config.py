"""A model's layers, from its Hugging Face configuration. Public: `layers_of`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numkv.models import dialects
from numkv.models.families import FAMILIES, INNER, UNLIKE, Family
from numkv.models.layers import AttentionLayer, Layer, SharedLayer, StateLayer
from numkv.models.patterns import CHUNKED, FULL, HYBRID, HYBRID_SLIDING, NOTHING, RECURRENT, SLIDING
from numkv.models.settings import Settings, refused

_MOST_BYTES = 2**24
_KINDS = {kind: kind for kind in (FULL, SLIDING, CHUNKED, RECURRENT, HYBRID, HYBRID_SLIDING, NOTHING)}
_KINDS |= {"attention": FULL, "mamba": RECURRENT, "conv": RECURRENT, "recurrent": RECURRENT, "moe": NOTHING}
_WINDOWS = {SLIDING: "sliding_window", HYBRID_SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}

# Settings whose meaning depends on the family, so that without a known one they cannot be followed.
_UNEVEN = "global_head_dim", "num_key_value_heads_per_layer", "block_configs"
_WHICH_ATTEND = (
    "attn_layer_period",
    "attn_layer_indices",
    "full_attention_interval",
    "hybrid_override_pattern",
    "full_attn_idxs",
)
_UNEXPLAINED = re.compile(
    r"(mamba|ssm|lru|swa|index|indexer|linear_(attn|conv|key))_.*|state_size|cross_attention_layers"
)
_WHICH_SLIDE = re.compile(r".*window.*|(global|local)_att.*|hybrid_.*")


class Model(NamedTuple):
    """`heads` are the query heads. Unless `windows_are_sure`, some of the windowed layers may in fact see all."""

    layers: list[Layer]
    heads: int | None
    dtype: str
    context: int | None
    windows_are_sure: bool


def layers_of(config: Any) -> list[Layer]:
    """What each layer of a model keeps: an `AttentionLayer`, a `SharedLayer`, a `StateLayer`, or None for nothing.

    `config` is a dict, a Transformers configuration, or the path of a Hugging Face config.json or of its folder.
    A setting that it leaves out has the value that its `model_type` gives it, or is refused by name: none is guessed.

    >>> config = {"model_type": "gemma2", "num_hidden_layers": 2}
    >>> layers_of(config)
    [AttentionLayer(4, 256, sliding_window=4096), AttentionLayer(4, 256)]
    """
    return read_model(config).layers


def read_model(config: Any, *, keys_only: bool = False) -> Model:
    """With `keys_only`, states are left out, and the file of an unknown family is taken as a plain dict of sizes."""
    given = _language_model(config)
    name = given.get("model_type") or None
    known = FAMILIES.get(name) if isinstance(name, str) else None
    family = known or _stranger(Settings(given), is_plain=keys_only or name is None)
    settings = Settings(given, family.defaults)
    for dialect in family.dialects:
        settings |= dialect(settings)
    named = settings.listed("layer_types", str)
    kinds = _kinds(named or family.pattern(settings))
    if not (known or keys_only):
        _check_explained(given, kinds_are_named=bool(named))
    if not keys_only and (count := settings.optional_size("num_hidden_layers")):
        if count > len(kinds):
            raise refused(f"has {len(kinds)} layer_types, but num_hidden_layers is {count}")
        del kinds[count:]  # as in a model whose last layers were cut off
    layers = _layers(settings, family, kinds, keys_only)
    if not any(layers):
        raise refused(f"has no layer that stores {'keys and values' if keys_only else 'anything'}")
    heads = settings.heads if any(isinstance(layer, AttentionLayer) for layer in layers) else None
    return Model(layers, heads, settings.dtype, settings.optional_size("max_position_embeddings"), bool(known or named))


def _read(path: Path) -> Any:
    try:
        path = path / "config.json" if path.is_dir() else path
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise refused(f"must be a config.json, or its folder: {error}") from None
    if len(content) > _MOST_BYTES:
        raise refused(f"{path} is over {_MOST_BYTES // 2**20} MiB, too large for a config.json")
    try:
        # From bytes, `json` tells UTF-8, -16 and -32 apart. No text matters here, so any other encoding will do.
        return json.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise refused(f"{path} is not JSON: {error}") from None


def _language_model(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = _read(Path(config))
    elif callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise refused(f"is a {type(config).__name__}, but must be a model's settings, or the path of its config.json")
    whole, outer = config, str(config.get("model_type") or "")
    for name in "text_config", "llm_config", "language_config":
        if isinstance(inner := whole.get(name), Mapping):
            kind = inner.get("model_type") or INNER.get(outer) or (outer and f"{outer}_text")
            dtype = whole.get("dtype") or whole.get("torch_dtype")
            config = {**inner, "model_type": kind, "dtype": inner.get("dtype") or inner.get("torch_dtype") or dtype}
            break
    if whole.get("is_encoder_decoder") or config.get("add_cross_attention"):
        raise refused("has cross-attention, but numkv's caches serve decoder-only models")
    if outer in UNLIKE:
        raise refused(f"has model_type {outer!r}, whose cache is not one that numkv can describe")
    return config


def _stranger(config: Settings, is_plain: bool) -> Family:
    """How to read a plain dict of sizes. The file of an unknown family is read alike, but must state its heads."""
    for name in _UNEVEN:
        if config.get(name):
            raise refused(f"has {name}, but without a known model_type must have the same heads in every layer")
    for name in _WHICH_ATTEND:
        if config.get(name) is not None and not config.get("layer_types"):
            raise refused(f"has {name}, but no layer_types or known model_type to say which layers attend")
    # Transformers' classes round a head's size down, but here channels left over suggest a missing head_dim.
    defaults: dict[str, Any] = {"use_sliding_window": True, "num_kv_shared_layers": 0, "rounds_head_dim": False}
    if is_plain:
        defaults |= {"head_dim": None, "num_key_value_heads": None, "qk_rope_head_dim": 0}
    changes = dialects.multi_query, dialects.switched_window
    return Family(
        defaults, changes, latent=config.get("kv_lora_rank") is not None, shares_keys=True, has_value_dim=True
    )


def _check_explained(given: Mapping[str, Any], kinds_are_named: bool) -> None:
    kind = given.get("model_type")
    # In a plain dict, a window is that of every layer. A family may have its own pattern of them.
    understood = () if kind else ("sliding_window", "use_sliding_window")
    slides = not kinds_are_named and given.get("use_sliding_window") is not False
    for name in (str(name) for name, value in given.items() if value and name not in understood):
        if _UNEXPLAINED.fullmatch(name):
            raise refused(f"has {name}, whose meaning numkv does not know for model_type {kind!r}")
        if slides and _WHICH_SLIDE.fullmatch(name):
            raise refused(f"has {name}, but no layer_types or known model_type to say which layers slide")


def _kinds(names: list[str]) -> list[str]:
    for name in names:
        if re.search("indexed|sparse|compressed", name):
            raise refused(f"has {name!r:.100} among its layer_types, but numkv has no such sparse attention")
        if name not in _KINDS:
            raise refused(f"has {name!r:.100} among its layer_types, but numkv knows {', '.join(_KINDS)}")
    return [_KINDS[name] for name in names]


def _layers(config: Settings, family: Family, kinds: list[str], keys_only: bool) -> list[Layer]:
    overrides = _overrides(config, len(kinds))
    own = len(kinds) - (config.size("num_kv_shared_layers", least=0) if family.shares_keys else 0)
    layers: list[Layer] = []
    usual: dict[str, Layer] = {}
    last: dict[str, int] = {}
    for index, kind in enumerate(kinds):
        if index >= own:
            if kind not in last or not isinstance(layers[last[kind]], AttentionLayer):
                raise refused(f"has num_kv_shared_layers, but no earlier {kind} layer has keys for layer {index}")
            layers.append(SharedLayer(last[kind]))
            continue
        last[kind] = index
        if index in overrides:
            layers.append(_layer(config | overrides[index], family, kind, keys_only))
            continue
        if kind not in usual:  # A dialect may give the settings in which one kind of layer differs.
            usual[kind] = _layer(config | config.section(kind).given, family, kind, keys_only)
        layers.append(usual[kind])
    return layers


def _overrides(config: Settings, count: int) -> dict[int, Mapping[str, Any]]:
    found = {}
    for key, changes in config.section("per_layer_config").given.items():
        if key == "model_type":
            continue
        if not (re.fullmatch("[0-9]{1,9}", str(key)) and int(key) < count and isinstance(changes, Mapping)):
            raise refused(f"has {key!r:.100} in its per_layer_config, which must map layers' numbers to settings")
        if changes.get("skip"):
            raise refused(f"has a per_layer_config that skips parts of layer {key}, which numkv cannot follow")
        found[int(key)] = changes
    return found


def _layer(config: Settings, family: Family, kind: str, keys_only: bool) -> Layer:
    state: StateLayer | None = None
    if kind in (RECURRENT, HYBRID, HYBRID_SLIDING) and not keys_only:
        if family.state is None:
            name = config.get("model_type")
            raise refused(f"has {kind} among its layer_types, but numkv does not know the state of model_type {name!r}")
        state = family.state(config)
    if kind in (RECURRENT, NOTHING):
        return state
    window = config.size(_WINDOWS[kind]) if kind in _WINDOWS else None
    if family.latent:
        rank = config.size("kv_lora_rank")
        dim = rank + config.size("qk_rope_head_dim", least=0)
        return AttentionLayer(1, dim, value_dim=rank, latent=True, sliding_window=window, state=state)
    heads, dim = config.kv_heads, config.head_dim
    if config.heads % heads:
        raise refused(f"has {config.heads} query heads, but must have a multiple of its {heads} KV heads")
    value_dim = config.optional_size("v_head_dim") if family.has_value_dim else None
    return AttentionLayer(
        heads, dim, value_dim=None if value_dim == dim else value_dim, sliding_window=window, state=state
    )
