"""`layers_of` on files as they are published, and against Transformers for a sample of the architectures."""

import pytest

from numkv import AttentionLayer, InvalidArgumentError, SharedLayer, StateLayer, layers_of

SIZES = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 640}
FULL, SLIDING = AttentionLayer(2, 80), AttentionLayer(2, 80, sliding_window=9)
KINDS = ["sliding_attention", "full_attention"] * 2
GEMMA3_12B = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "num_attention_heads": 16,
        "num_hidden_layers": 48,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    },
}
QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "full_attention_interval": 4,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
MAMBA_SIZES = "n_groups conv_kernel ssm_state_size mamba_num_heads mamba_head_dim"
NEMOTRON = {"model_type": "nemotron_h", **dict.fromkeys(MAMBA_SIZES.split(), 1)}
LOOPED = {"model_type": "dory", "layer_types": ["full_attention"] * 4, "n_input_layers": 0, "n_recurrent_layers": 17}
DELTA_NET = StateLayer(conv=((8192, 4), "bfloat16"), recurrent=((32, 128, 128), "float32"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GEMMA3_12B, ([AttentionLayer(8, 256, sliding_window=1024)] * 5 + [AttentionLayer(8, 256)]) * 8),
        (QWEN3_NEXT, ([DELTA_NET] * 3 + [AttentionLayer(2, 256)]) * 12),
        ({"model_type": "llava", "text_config": {"vocab_size": 32064}}, [AttentionLayer(32, 128)] * 32),
        (SIZES, [FULL] * 4),
        (SIZES | {"sliding_window": 9}, [SLIDING] * 4),
        (SIZES | {"sliding_window": 9, "use_sliding_window": False}, [FULL] * 4),
        (
            SIZES | {"sliding_window": 9, "layer_types": KINDS, "num_kv_shared_layers": 2},
            [SLIDING, FULL, SharedLayer(0), SharedLayer(1)],
        ),
        (SIZES | {"per_layer_config": {"01": {"head_dim": 8}}}, [FULL, AttentionLayer(2, 8), FULL, FULL]),
        (SIZES | {"kv_lora_rank": 48, "qk_rope_head_dim": 16}, [AttentionLayer(1, 64, value_dim=48, latent=True)] * 4),
        (SIZES | {"model_type": "novel", "head_dim": 80}, [FULL] * 4),
        (
            SIZES | {"model_type": "novel", "head_dim": 80, "sliding_window": 9, "layer_types": KINDS},
            [SLIDING, FULL] * 2,
        ),
        (SIZES | {"model_type": "mistral", "sliding_window": None}, [FULL] * 4),
    ],
)
def test_a_file_is_read_without_transformers(config, expected):
    assert layers_of(config) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "novel"}, "no head_dim.*'novel'"),
        ({"model_type": ["llama"]}, "no head_dim"),
        ({"hidden_size": 641}, "no multiple of its 8 heads"),
        ({"model_type": "llama", "hidden_size": 7}, "no multiple of its 8 heads"),
        ({"model_type": "qwen3"}, "no head_dim.*'qwen3'"),
        ({"model_type": "olmo3"}, "no layer_types"),
        ({"model_type": "moshi"}, "no sliding_window"),
        ({"model_type": "jamba"}, "no attn_layer_period"),
        ({"model_type": "deepseek_v3"}, "no kv_lora_rank"),
        ({"model_type": "rwkv"}, "'rwkv'"),
        ({"model_type": "nemotron_h", **dict.fromkeys(["n_groups", "conv_kernel"], 1)}, "no ssm_state_size"),
        ({"model_type": "bamba", "attn_layer_indices": "1"}, "attn_layer_indices '1'"),
        (
            {"model_type": "bamba", "mamba_expand": 2, "mamba_n_heads": 3, "mamba_d_state": 1, "mamba_n_groups": 1},
            "3 Mamba heads",
        ),
        ({"model_type": "dbrx", "attn_config": 3}, "attn_config 3"),
        ({"model_type": "novel", "head_dim": 8, "sliding_window": 9}, "which layers slide"),
        ({"sliding_window": 9, "sliding_window_pattern": 6}, "sliding_window_pattern.*which layers slide"),
        ({"mamba_d_state": 16}, "mamba_d_state, whose meaning"),
        ({"full_attention_interval": 4}, "which layers attend"),
        ({"layer_types": ["mamba", "attention"] * 2}, "does not know the state"),
        ({"layer_types": ["indexed_attention"] * 4}, "'indexed_attention' among"),
        ({"layer_types": KINDS}, "no sliding_window"),
        ({"layer_types": KINDS[1:2]}, "1 layer_types, but num_hidden_layers is 4"),
        ({"layer_types": ["mlp"] * 4}, "no layer that stores"),
        ({"num_kv_shared_layers": 4}, "no earlier full_attention layer"),
        ({"per_layer_config": {"4": {}}}, "'4' in its per_layer_config"),
        ({"per_layer_config": {"1": {"skip": ["attention"]}}}, "skips parts of layer 1"),
        ({"add_cross_attention": True}, "decoder-only"),
        ({"model_type": "xlnet"}, "not one that numkv can describe"),
        ({"layer_types": KINDS[1:2] * 3}, "3 layer_types, but num_hidden_layers is 4"),
        ({"layer_types": [1, 2, 3, 4]}, "a list of names"),
        ({"layer_types": ["full_attention", "mlp"] * 2, "num_kv_shared_layers": 1}, "no earlier mlp layer"),
        ({"per_layer_config": {"first": {}}}, "'first' in its per_layer_config"),
        ({"per_layer_config": {"1": 8}}, "'1' in its per_layer_config"),
        ({"model_type": "dots3_note_text"}, "no per_layer_config"),
        ({"model_type": "dory", "recurrent_kv_cache_mode": "shared"}, "only per_loop"),
        (LOOPED | {"n_recurrent_loops": (2**20 + 1) // 17}, "too many layers"),
        (NEMOTRON, "no layers_block_type"),
        (NEMOTRON | {"hybrid_override_pattern": 4}, "must be letters"),
        (NEMOTRON | {"hybrid_override_pattern": "M*?-"}, "must be letters"),
        ({"model_type": "kimi_linear"}, "no layer_types"),
        ({"model_type": "recurrent_gemma", "attention_window_size": 4, "block_types": []}, "no block_types"),
        ({"model_type": "mllama_text_model", "cross_attention_layers": None}, "no cross_attention_layers"),
    ],
)
def test_what_would_be_a_guess_is_refused_by_name(settings, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        layers_of(SIZES | settings)
    assert caught.value.arg == "config"


@pytest.fixture
def architectures():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from support import architectures

    with architectures.one_thread():
        yield architectures


SAMPLE = """llama gpt2 falcon mistral gemma3 gemma4_text llama4_text deepseek_v3 longcat_flash mimo_v2_flash qwen3_next
    lfm2 bamba falcon_h1 jamba nemotron_h kimi_linear"""


@pytest.mark.parametrize("kind", SAMPLE.split())
def test_the_layers_are_what_the_stock_cache_holds(architectures, kind):
    assert architectures.check_reader(architectures.small_model(kind, dtype="bfloat16")) is None


SWITCHED = {"use_sliding_window": True, "sliding_window": 7}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *[(kind, SWITCHED) for kind in ("qwen2", "qwen2_moe", "qwen3_moe", "smollm3")],
        ("falcon", {"new_decoder_architecture": True}),
        ("gpt_bigcode", {"multi_query": False}),
        ("gpt2", {"head_dim": 32, "num_key_value_heads": 2}),
        ("gemma3_text", {"sliding_window_pattern": 2, "use_bidirectional_attention": True}),
        ("qwen3_5_text", {"full_attention_interval": 2}),
        ("mimo_v2_flash", {"sliding_window_size": 4}),
        (
            "kimi_linear",
            {"linear_attn_config": {"full_attn_layers": [2, 6], "kda_layers": [1, 3, 4, 5], "head_dim": 8}},
        ),
    ],
)
def test_settings_under_other_names(architectures, kind, settings):
    written = {"model_type": kind, **architectures.small_config(kind).to_dict(), **settings}
    written |= {"layer_types": None, "sliding_window": settings.get("sliding_window", written.get("sliding_window"))}
    assert layers_of(written) == architectures.stock_layers(architectures.small_model(kind, **settings))


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
def test_a_language_model_that_is_built_only_inside_another(architectures, kind):
    config = architectures.small_config(kind, **SWITCHED)
    windows = [None] * 4 + [7] * 2
    assert layers_of(config) == [AttentionLayer(2, 16, sliding_window=window) for window in windows]
    architectures.assert_nothing_is_guessed(type(config), config.to_dict())
