"""Keys with a large channel: the formats scaled by channel lose nothing by it, and the others warn."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import numkv
from numkv.sequences.steps import outliers

pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def biased(tokens, channels=(5,), dim=64):
    key = normal(tokens, 2, dim)
    key[:, 1, channels] += 200
    return key


def cache(dtype, layers=1):
    return numkv.KVCache(layers, 2, 64, max_bytes=2**20, dtype=dtype, prefix_caching=False)


def feed(kv, keys, **counts):
    """One step with these keys for each layer. A new sequence's tokens are its prompt."""
    for seq in counts.keys() - set(kv):
        kv.add(seq, [0] * counts[seq])
    x = normal(sum(counts.values()), 2, 64)
    with kv.step({seq: [0] * count for seq, count in counts.items()}) as step:
        for layer, key in enumerate(keys):
            step.attend(layer, x, key, x)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    ("dtype", "channels", "advised"),
    [
        ("int8", [5], "int8_channel"),
        ("int4", [63], "int4_channel"),
        (("int8", "int4"), [0, 32], "int8_channel"),
        ("float8_e4m3fn", [0, 32], "int8_channel"),
    ],
)
def test_a_format_scaled_by_token_warns_once_at_the_caller(dtype, channels, advised, tokens):
    kv, keys = cache(dtype, 3), [normal(tokens, 2, 64), *[biased(tokens, channels)] * 2]
    feed(kv, keys[:1] * 3, plain=tokens)
    with pytest.warns(RuntimeWarning, match=f'layer 1 .* use dtype="{advised}"') as caught:
        feed(kv, keys, first=tokens)
    assert [each.filename for each in caught] == [__file__]
    feed(kv, keys, second=tokens)
    assert [kv.length(seq) for seq in kv] == [tokens] * 3


@pytest.mark.parametrize("dtype", ["float32", "float16", ("float16", "int4"), "int8_channel", "int4_channel"])
def test_other_formats_do_not_warn(dtype):
    feed(kv := cache(dtype), [key := biased(100, [0, 32])], a=100)
    assert np.abs(kv.read("a", 0)[0] - key).max() < 0.35


def test_float8_is_silent_about_one_channel_which_costs_it_nothing():
    feed(kv := cache("float8_e4m3fn"), [key := biased(40)], a=40)
    assert np.abs(kv.read("a", 0)[0] - key).max() < 0.25


def test_keys_that_lose_little_do_not_warn():
    sink, spoilt, spike = 0.02 * normal(40, 2, 64), normal(40, 2, 64), normal(40, 2, 64)
    sink[..., 3], spoilt[-1, 0, :2], spike[-1, 0, 0] = 15, [np.inf, np.nan], 200
    feed(kv := cache("int8", 5), [sink, spoilt, spike, 0 * sink, 1e37 * normal(40, 2, 64)], a=40)
    assert kv.length("a") == 40


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_it_sees_past_a_nan_in_keys_of_any_dtype(dtype):
    key = biased(40).astype(dtype)
    key[-1] = np.nan
    with pytest.warns(RuntimeWarning, match="int8_channel"):
        feed(cache("int8"), [key], a=40)


def test_it_looks_at_the_prompt_of_a_mixed_step_and_never_at_decode(monkeypatch):
    feed(kv := cache("int8"), [normal(4, 2, 64)], a=2, z=2)
    with monkeypatch.context() as patch:
        patch.delattr(outliers, "advice")
        feed(kv, [biased(9)], a=8, z=1)
    feed(kv, [np.concatenate([biased(8), normal(2, 2, 64), biased(8)])], a=8, b=2, z=8)
    with pytest.warns(RuntimeWarning):
        feed(kv, [np.concatenate([normal(8, 2, 64), biased(2), normal(8, 2, 64)])], a=8, c=2, z=8)


def test_a_warning_that_is_an_error_fails_the_step_and_loses_nothing():
    kv = cache("int8")
    with pytest.raises(RuntimeWarning):
        feed(kv, [biased(20)], a=20)
    assert (kv.length("a"), kv.used_bytes) == (0, 0)
    feed(kv, [biased(20)], a=20)
    assert kv.length("a") == 20


def test_the_transformers_cache_warns():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from numkv.compat.transformers import NumKVCache

    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=1, num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="numkv")
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.model.layers[0].self_attn.k_proj.bias[31] = 200
        past = NumKVCache(config, dtype="int4")
        for count in 9, 1:
            model(torch.zeros((1, count), dtype=torch.long), past_key_values=past)
    assert sum("int4_channel" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(("dtype", "bound"), [("int8_channel", 0.012), ("int4_channel", 0.13)])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, None), (33, None), (80, None), (72, 48)])
def test_attention_in_formats_scaled_by_channel_is_unharmed(dtype, bound, dim, value_dim):
    """With `value_dim` the cache is latent. The bounds are a little over the errors of plain keys."""
    query, key = normal(8, 2, dim), normal(256, 1, dim)
    value = key[..., :value_dim] if value_dim else normal(256, dim, 1).transpose(0, 2, 1).copy()
    key[..., -1] += 200
    key[..., -2] *= 30
    query[..., -2] /= 30
    kv = numkv.KVCache(1, 1, dim, max_bytes=2**20, dtype=dtype, value_dim=value_dim, latent=bool(value_dim))
    kv.add("a", [0] * 256)
    for own, queries in (slice(248), normal(248, 2, dim)), (slice(248, 256), query):
        with kv.step({"a": [0] * len(queries)}) as step:
            result = step.attend(0, queries, key[own], None if value_dim else value[own])
    scores = np.einsum("thd,ld->htl", query.astype(np.float64), key[:, 0]) / dim**0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True)) * np.tri(8, 256, 248)
    expected = (weights / weights.sum(axis=-1, keepdims=True) @ value[:, 0]).swapaxes(0, 1)
    assert np.linalg.norm(result - expected) <= bound * np.linalg.norm(expected)
