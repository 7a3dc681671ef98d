"""Which layers slide, or are recurrent, in each family whose files may have no `layer_types`."""

from collections.abc import Callable, Iterable

from numkv.models.settings import Settings, refused

FULL, SLIDING, CHUNKED, RECURRENT = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
HYBRID, HYBRID_SLIDING, NOTHING = "hybrid", "hybrid_sliding", "mlp"
Pattern = Callable[[Settings], list[str]]


def _full_where(attends: Iterable[object], other: str) -> list[str]:
    return [FULL if each else other for each in attends]


def uniform(config: Settings) -> list[str]:
    """Transformers' rule for a class that has none of its own."""
    kind = SLIDING if config.get("sliding_window") else CHUNKED if config.get("attention_chunk_size") else FULL
    return [kind] * len(config.layers)


def stated_window(config: Settings) -> list[str]:
    config.nullable_size("sliding_window")
    return uniform(config)


def stated(config: Settings) -> list[str]:
    raise config.missing("layer_types")


def all_of(kind: str) -> Pattern:
    return lambda config: [kind] * len(config.layers)


def every(period: int | str, other: str = SLIDING, *, first: bool = False) -> Pattern:
    """Full attention in the last layer of each period, or in the `first`. A name is that of a setting."""

    def pattern(config: Settings) -> list[str]:
        count = config.size(period) if isinstance(period, str) else period
        return _full_where(((index + (not first)) % count == 0 for index in config.layers), other)

    return pattern


def at_indices(name: str, *, otherwise: str) -> Pattern:
    def pattern(config: Settings) -> list[str]:
        if (indices := config.listed(name, int)) is None:
            return all_of(otherwise)(config)
        return _full_where(map(set(indices).__contains__, config.layers), RECURRENT)

    return pattern


def qwen2(config: Settings) -> list[str]:
    if config.nullable_size("sliding_window") is None:
        return all_of(FULL)(config)
    first = config.size("max_window_layers", least=0)
    return _full_where((index < first for index in config.layers), SLIDING)


def qwen2_moe(config: Settings) -> list[str]:
    end = config.size("max_window_layers", least=0) if config.flag("use_sliding_window") else 0
    return _full_where((index % 2 or index >= end for index in config.layers), SLIDING)


def _rotates(config: Settings) -> list[int]:
    """Despite its name, `no_rope_layers` has 1 for a layer with rotary positions."""
    if rotates := config.listed("no_rope_layers", int):
        return rotates
    return [(index + 1) % config.size("no_rope_layer_interval") for index in config.layers]


def llama4(config: Settings) -> list[str]:
    chunks = config.nullable_size("attention_chunk_size")
    return _full_where((not (chunks and rotates) for rotates in _rotates(config)), CHUNKED)


def smollm3(config: Settings) -> list[str]:
    slides = config.flag("use_sliding_window") and config.get("sliding_window")
    return _full_where(_rotates(config)[: len(config.layers)], SLIDING) if slides else all_of(FULL)(config)


def mimo(config: Settings) -> list[str]:
    return [FULL, *every(6)(config)[1:]]


def jamba(config: Settings) -> list[str]:
    period, offset = config.size("attn_layer_period"), config.size("attn_layer_offset", least=0)
    return _full_where((index % period == offset for index in config.layers), RECURRENT)


def zamba(config: Settings) -> list[str]:
    return [RECURRENT, RECURRENT, HYBRID, *(HYBRID if kind == FULL else kind for kind in jamba(config)[:-3])]


def nemotron_h(config: Settings) -> list[str]:
    letters, kinds = config.get("hybrid_override_pattern"), {"M": RECURRENT, "*": FULL, "-": NOTHING, "E": NOTHING}
    if letters is None:
        raise config.missing("layers_block_type")
    if not isinstance(letters, str) or not kinds.keys() >= set(letters):
        raise refused(f"has hybrid_override_pattern {letters!r:.100}, but it must be letters among {''.join(kinds)}")
    return [kinds[letter] for letter in letters]


def kimi_linear(config: Settings) -> list[str]:
    numbers = config.section("linear_attn_config").listed("full_attn_layers", int)
    if numbers is None:
        raise config.missing("layer_types")
    return _full_where((index + 1 in numbers for index in config.layers), RECURRENT)


def recurrent_gemma(config: Settings) -> list[str]:
    if not (period := config.listed("block_types", str)):
        raise config.missing("block_types")
    return [RECURRENT if period[index % len(period)] == "recurrent" else SLIDING for index in config.layers]


def mllama(config: Settings) -> list[str]:
    """The other layers attend to the image alone."""
    if (crossing := config.listed("cross_attention_layers", int)) is None:
        raise config.missing("cross_attention_layers")
    return _full_where((index not in crossing for index in config.layers), NOTHING)
