"""The state of each kind of recurrent layer, in the shapes that Transformers' own cache gives it.

A convolution keeps its last inputs in the model's dtype. Most recurrences sum in float32.
"""

from numkv.models.layers import StateLayer
from numkv.models.settings import Settings, refused


def _state(config: Settings, channels: int, kernel: str, *recurrent: int) -> StateLayer:
    return StateLayer(conv=((channels, config.size(kernel)), config.dtype), recurrent=(recurrent, "float32"))


def _inner_size(config: Settings) -> int:
    return config.optional_size("mamba_d_ssm") or config.size("mamba_expand") * config.size("hidden_size")


def _split(inner: int, heads: int) -> tuple[int, int]:
    if inner % heads:
        raise refused(f"has {heads} Mamba heads, but they must divide its inner size of {inner}")
    return heads, inner // heads


def mamba(config: Settings) -> StateLayer:
    inner = _inner_size(config)
    return _state(config, inner, "mamba_d_conv", inner, config.size("mamba_d_state"))


def mamba_by_head(config: Settings) -> StateLayer:
    inner, heads = _inner_size(config), config.size("n_mamba_heads")
    return _state(config, inner, "mamba_d_conv", *_split(inner, heads), config.size("mamba_d_state"))


def mamba2(config: Settings) -> StateLayer:
    inner, heads, size = _inner_size(config), config.size("mamba_n_heads"), config.size("mamba_d_state")
    channels = inner + 2 * config.size("mamba_n_groups") * size
    return _state(config, channels, "mamba_d_conv", *_split(inner, heads), size)


def gated_delta_net(config: Settings) -> StateLayer:
    key_heads, key_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, value_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    channels = 2 * key_heads * key_dim + heads * value_dim
    return _state(config, channels, "linear_conv_kernel_dim", heads, key_dim, value_dim)


def kimi_delta(config: Settings) -> StateLayer:
    heads, dim = config.size("linear_num_heads"), config.size("linear_head_dim")
    return _state(config, 3 * heads * dim, "linear_conv_kernel_dim", heads, dim, dim)


def lightning(config: Settings) -> StateLayer:
    return StateLayer(recurrent=((config.heads, config.head_dim, config.head_dim), config.dtype))


def short_conv(config: Settings) -> StateLayer:
    return StateLayer(conv=((config.size("hidden_size"), config.size("conv_L_cache")), config.dtype))


def griffin(config: Settings) -> StateLayer:
    width = config.nullable_size("lru_width") or config.size("hidden_size")
    inputs = config.size("conv1d_width", least=2) - 1
    return StateLayer(conv=((width, inputs), config.dtype), recurrent=((width,), "float32"))


def inkling(config: Settings) -> StateLayer:
    """Convolutions of the keys, of the values, and of what the attention and the MLP give."""
    kernel, heads, hidden = (
        config.size("conv_kernel_size"),
        config.kv_heads * config.head_dim,
        config.size("hidden_size"),
    )
    channels = {"conv": heads, "conv_1": heads, "conv_2": hidden, "conv_3": hidden}
    return StateLayer(**{name: ((count, kernel), "float32") for name, count in channels.items()})


def zaya(config: Settings) -> StateLayer:
    """The last queries and keys, and the half of the values that comes a token late."""
    conv = (config.heads + config.kv_heads) * config.head_dim, config.size("cca_time0") + config.size("cca_time1") - 2
    delayed = config.kv_heads * config.head_dim // 2
    return StateLayer(conv=(conv, config.dtype), recurrent=((delayed,), config.dtype))
