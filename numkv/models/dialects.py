"""Settings that a family has under another name, or derives. Each function gives them under the usual names."""

from collections.abc import Callable, Mapping
from typing import Any

from numkv.models.patterns import FULL, HYBRID_SLIDING, SLIDING
from numkv.models.settings import Settings, refused

Changes = Mapping[str, Any]
Dialect = Callable[[Settings], Changes]


def fixed(**settings: Any) -> Dialect:
    """The model has these values, whatever its file says."""
    return lambda config: settings


def renamed(**names: str) -> Dialect:
    """`usual_name="the family's name"`, for sizes that must be there."""
    return lambda config: {usual: config.size(own) for usual, own in names.items()}


def preferred(**names: str) -> Dialect:
    """`usual_name="an older name"`, which wins where a file has it."""
    return lambda config: {usual: config.optional_size(old) for usual, old in names.items() if config.get(old)}


def switched_window(config: Settings) -> Changes:
    return {} if config.flag("use_sliding_window") else {"sliding_window": None}


def multi_query(config: Settings) -> Changes:
    single = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    return {"num_key_value_heads": 1} if single else {}


def falcon(config: Settings) -> Changes:
    """Its `num_key_value_heads` is only ever derived."""
    return {"num_key_value_heads": config.optional_size("num_kv_heads")}


def dbrx(config: Settings) -> Changes:
    return {"num_key_value_heads": config.section("attn_config").size("kv_n_heads")}


def jetmoe(config: Settings) -> Changes:
    return {"num_attention_heads": config.size("num_key_value_heads") * config.size("num_experts_per_tok")}


def longcat(config: Settings) -> Changes:
    """Each of its layers attends twice."""
    return {} if config.given.get("num_hidden_layers") else {"num_hidden_layers": 2 * config.size("num_layers")}


def hrm(config: Settings) -> Changes:
    """Its stacks run in cycles. Once `num_layers_per_stack` is set, `num_hidden_layers` counts them all."""
    if config.get("num_layers_per_stack"):
        return {}
    return {"num_hidden_layers": len(config.layers) * config.size("H_cycles") * (config.size("L_cycles") + 1)}


def modernbert(config: Settings) -> Changes:
    return {} if config.get("sliding_window") else {"sliding_window": config.size("local_attention", least=2) // 2}


def gemma3(config: Settings) -> Changes:
    return {"sliding_window": config.size("sliding_window") // 2} if config.get("use_bidirectional_attention") else {}


def gemma4(config: Settings) -> Changes:
    changes: dict[str, Any] = {}
    if config.get("use_bidirectional_attention") == "all":
        changes["sliding_window"] = config.size("sliding_window") // 2 + 1
    if kinds := config.listed("layer_types", str):
        changes["layer_types"] = [*kinds[:-1], FULL]
    if "per_layer_config" not in config.given:
        full = {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v") and (heads := config.optional_size("num_global_key_value_heads")):
            full["num_key_value_heads"] = heads
        changes[FULL] = full
    return changes


def mimo(config: Settings) -> Changes:
    """Its `sliding_window_size` leaves out the token itself."""
    before = config.optional_size("sliding_window_size")
    window = before + 1 if before else config.size("sliding_window")
    return {
        SLIDING: {"num_key_value_heads": 2 * config.kv_heads, "sliding_window": window},
        "v_head_dim": config.size("v_head_dim"),
    }


def dots3_note(config: Settings) -> Changes:
    if "per_layer_config" not in config.given:
        raise config.missing("per_layer_config")
    return {"layer_types": ["indexed_attention"] * len(config.layers)} if config.flag("use_dsa") else {}


def inkling(config: Settings) -> Changes:
    sliding = {name: config.size(f"swa_{name}") for name in ("num_attention_heads", "num_key_value_heads", "head_dim")}
    return {HYBRID_SLIDING: sliding}


def _looped(config: Settings, kinds: list[str], start: int, stop: int, passes: str) -> Changes:
    """Each further pass over the looped layers has keys of its own, which are numbered after all the others."""
    if (stop - start) * config.size(passes) > 2**20:
        raise refused(f"has {passes} {config.size(passes)}, which makes too many layers")
    kinds = kinds + kinds[start:stop] * (config.size(passes) - 1)
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def inkling_loop(config: Settings) -> Changes:
    start, stop = config.size("loop_layer_index_start", least=0), config.size("loop_layer_index_end")
    kinds = config.listed("layer_types", str)
    return _looped(config, kinds, start, stop, "loop_num_passes") if kinds else {}


def dory(config: Settings) -> Changes:
    """Its files count each MLP as a layer."""
    if (mode := config.get("recurrent_kv_cache_mode")) not in (None, "per_loop"):
        raise refused(f"has recurrent_kv_cache_mode {mode!r:.100}, but numkv knows only per_loop")
    if not (kinds := config.listed("layer_types", str)):
        return {}
    step = 2 if "mlp" in kinds else 1
    start, count = (config.size(name, least=0) // step for name in ("n_input_layers", "n_recurrent_layers"))
    return _looped(config, kinds[::step], start, start + count, "n_recurrent_loops")


def zamba(config: Settings) -> Changes:
    """Its attention reads the hidden state beside the embedding."""
    given = config.given.get("head_dim") or config.optional_size("attention_head_dim")
    return {"head_dim": given or 2 * config.size("hidden_size") // config.heads}


def mamba_heads(heads: str, dim: str) -> Dialect:
    return lambda config: {"mamba_n_heads": config.size(heads), "mamba_d_ssm": config.size(heads) * config.size(dim)}


def falcon_h1(config: Settings) -> Changes:
    return {"mamba_d_ssm": config.nullable_size("mamba_d_ssm")}


def kimi_linear(config: Settings) -> Changes:
    own = config.section("linear_attn_config").given
    names = {"linear_head_dim": "head_dim", "linear_num_heads": "num_heads"}
    names["linear_conv_kernel_dim"] = "short_conv_kernel_size"
    return {usual: own[name] for usual, name in names.items() if name in own}


def bailing(config: Settings) -> Changes:
    """Once Transformers has read a file, its `head_dim` is that of the latent attention."""
    if config.get("linear_head_dim"):
        return {}
    sizes = {"linear_head_dim": config.size("head_dim"), "linear_num_heads": config.heads}
    return sizes | {"linear_conv_kernel_dim": config.size("short_conv_kernel_size")}
