"""Small random models of any of Transformers' causal architectures, and what their stock cache holds."""

import contextlib
import copy
import dataclasses
import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.cache_utils import DummyLayer, DynamicCompressedLayer

from numkv import AttentionLayer, InvalidArgumentError, SharedLayer, StateLayer, layers_of
from numkv.compat.transformers import NumKVCache
from numkv.models.families import UNLIKE

ALL = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 97

# Each class is given those that it has. Sizes differ from each other, so that a mistaken one shows.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len model_max_length",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim",
    40: "kv_lora_rank lru_width",
    32: """intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size ffn_dim
        ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size decoder_ffn_dim dff
        moe_shared_expert_intermediate_size prefix_dense_intermediate_size q_lora_rank encoder_ffn_dim dim_ff
        index_head_dim indexer_head_dim router_hidden_size o_lora_rank""",
    24: "head_dim kv_channels swa_head_dim dim_head",
    20: "linear_value_head_dim",
    16: "qk_nope_head_dim mamba_chunk_size chunk_size",
    12: "v_head_dim linear_key_head_dim linear_head_dim mamba_head_dim",
    8: """qk_rope_head_dim rotary_dim hidden_size_per_layer_input attention_chunk_size mamba_n_heads mamba_num_heads
        laurel_rank""",
    7: "sliding_window sliding_window_size attention_window_size window_size",
    6: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers""",
    5: "mamba_d_state ssm_state_size state_size",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts max_window_layers""",
    2: """num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k mamba_n_groups n_groups
        num_kv_heads index_n_heads""",
    1: "n_group topk_group num_expert_group swa_num_key_value_heads",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | {"initializer_range": 0.2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ALTERNATE = ["sliding_attention", "full_attention"] * 3
_SHARING = {"num_kv_shared_layers": 2, "layer_types": _ALTERNATE}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 4], "mamba_d_head": 16},
    "bailing_hybrid": {"head_dim": 12, "layer_group_size": 3},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 3, "n_output_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "per_layer_config": {index: {"kv_lora_rank": 48} for index in (2, 3, 4)},
        "use_dsa": False,
        "head_dim": 24,
    },
    "hrm_text": {"num_hidden_layers": 1},
    "helium": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 3, "loop_layer_index_end": 6, "n_layers_per_attn_res_block": 3},
    "kolibri1_1": {"head_dim": 32, "index_num_heads": 2},
    "longcat_flash": {"num_layers": 3, "head_dim": 8, "qk_head_dim": 24},
    "mllama_text_model": {"cross_attention_layers": [3]},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        "audio_config": {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_blocks": 1,
            "ext_pw_out_channel": 32,
            "depthwise_separable_out_channel": 32,
            "nemo_conv_channels": 32,
        },
    },
    "prophetnet": {
        "add_cross_attention": False,
        "num_decoder_layers": 3,
        "num_encoder_layers": 3,
        "num_decoder_attention_heads": 4,
    },
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zaya": {"num_experts_per_tok": 1},
    "falcon_h1": {"mamba_d_ssm": 48, "mamba_d_head": 6},
    "gemma3n_text": _SHARING,
    "gemma4_text": {**_SHARING, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_unified_text": {**_SHARING, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"] * 2, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [2, 4]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "modernbert-decoder": {"local_attention": 14},
    "nemotron_h": {"hybrid_override_pattern": "M-*EM*"},
    "zamba2": {"layers_block_type": ["mamba", "mamba", "hybrid"] * 2},
}


@contextlib.contextmanager
def one_thread():
    """Torch's threads spin, which starves the other test processes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(threads)


def _settings(config_class):
    own = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: size for name, size in (_SMALL | _TOKENS).items() if name in own}
    if "kv_lora_rank" in own:
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    if "is_decoder" in own:
        settings["is_decoder"] = True
    return settings | _SPECIAL.get(config_class.model_type, {})


def small_settings(kind, **changes):
    """As a person would write them: the class derives the rest."""
    config_class = transformers.CONFIG_MAPPING[kind]
    if "text_config" not in config_class.sub_configs:
        return copy.deepcopy(_settings(config_class) | changes)
    whole = config_class()
    parts = {name: part for name in whole.sub_configs if (part := getattr(whole, name)) is not None}
    small = {name: {"model_type": part.model_type, **_settings(type(part))} for name, part in parts.items()}
    small["text_config"] |= changes
    return copy.deepcopy(small | _SPECIAL.get(kind, {}))


def small_config(kind, **changes):
    return transformers.CONFIG_MAPPING[kind](**small_settings(kind, **changes))


def small_model(kind, attention="eager", dtype=torch.float32, **changes):
    options = {"attn_implementation": attention, "dtype": dtype}
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(small_config(kind, **changes), **options)
    if outline.num_parameters() > 10**8:
        raise MemoryError(f"{kind} has {outline.num_parameters():,} parameters even so")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(small_config(kind, **changes), **options).eval()


def _state(layer):
    arrays = {}
    for name, tensors in ("conv", "conv_states"), ("recurrent", "recurrent_states"):
        for index, tensor in getattr(layer, tensors, {}).items():
            if tensor is not None:
                arrays[f"{name}_{index}" if index else name] = _described(tensor)
    return StateLayer(**arrays) if arrays else None


def _described(tensor):
    return tensor.shape[1:], str(tensor.dtype).removeprefix("torch.")


def stock_layers(model):
    """What the model keeps after one pass, or None if it is something that numkv has no kind of layer for."""
    config = model.config.get_text_config(decoder=True)
    ids = torch.randint(3, VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0))
    given = {"cache": transformers.DynamicCache(config=config)} if config.model_type == "recurrent_gemma" else {}
    with torch.no_grad():
        cache = model(ids, use_cache=True, **given).get("cache", given.get("cache"))
    cache = getattr(cache, "self_attention_cache", cache)
    if not hasattr(cache, "layers") or any(isinstance(layer, DynamicCompressedLayer) for layer in cache.layers):
        return None
    layers = [_stock_layer(config, index, layer) for index, layer in enumerate(cache.layers)]
    # Two families keep their states elsewhere.
    for index, state in enumerate(getattr(cache, "linear_cache", [])):
        if torch.is_tensor(state):
            layers[index : index + 1] = [StateLayer(recurrent=_described(state))]
    blocks = [each.temporal_block for each in model.modules() if hasattr(each, "temporal_block")]
    for index, block in enumerate(blocks):
        if hasattr(block, "rg_lru"):
            conv, recurrent = _described(block.conv1d_state), _described(block.rg_lru.recurrent_states)
            layers[index] = StateLayer(conv=conv, recurrent=recurrent)
    return layers


def _stock_layer(config, index, layer):
    modes = getattr(config, "kv_sharing_modes", None)
    if isinstance(layer, DummyLayer) and modes:
        kinds = config.layer_types
        return SharedLayer([*zip(kinds, modes, strict=True)].index((kinds[index], "store")))
    if getattr(layer, "keys", None) is None:
        return _state(layer)
    (_, heads, _, dim), value_dim = layer.keys.shape, layer.values.shape[3]
    options = {"sliding_window": getattr(layer, "sliding_window", None), "state": _state(layer)}
    if hasattr(config.per_layer_config[0], "kv_lora_rank"):  # The latent stands as the keys, its rotary part as values.
        return AttentionLayer(heads, dim + value_dim, value_dim=dim, latent=True, **options)
    return AttentionLayer(heads, dim, value_dim=None if value_dim == dim else value_dim, **options)


def _read(config):
    try:
        return layers_of(config)
    except InvalidArgumentError as error:
        return error


def _without_each(settings):
    for name, value in settings.items():
        if name == "text_config":
            yield from ((inner, settings | {name: fewer}) for inner, fewer in _without_each(value))
        elif name != "model_type":
            yield name, {key: each for key, each in settings.items() if key != name}


def assert_nothing_is_guessed(config_class, settings):
    """With any one setting left out, the layers are those that the class would give, or it is refused by name."""
    for name, fewer in [("model_type", settings), *_without_each(settings)]:
        found = _read(fewer)
        try:
            expected = _read(config_class.from_dict(copy.deepcopy(fewer)))
        except Exception:  # With a default in its place, the settings contradict each other.
            continue
        if isinstance(found, list) and isinstance(expected, list):
            assert found == expected, f"without {name}: {found} is not {expected}"


def check_reader(model):
    """Asserts that `layers_of` gives what the stock cache holds. Returns None, or its refusal."""
    config = model.config
    if isinstance(found := _read(config), InvalidArgumentError):
        assert config.model_type in UNLIKE or stock_layers(model) is None, found
        return found
    expected = stock_layers(model)
    assert expected in (found, None), f"{found} is not {expected}"
    assert expected or config.model_type in ("openai-gpt", "xlm"), "it has a cache of its own"
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        assert layers_of(folder) == found
        saved = json.loads(Path(folder, "config.json").read_text("utf-8"))
    written = {"model_type": config.model_type, "dtype": saved["dtype"], **small_settings(config.model_type)}
    for settings in saved, written:
        assert_nothing_is_guessed(type(config), settings)
    return None


def prompts(*lengths):
    """A batch that is padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generate(model, inputs, cache=None, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "eos_token_id": None, **options}
    given = {} if cache is None else {"cache": cache}
    return model.generate(**inputs, **given, return_dict_in_generate=True, **options)


def assert_same_generation(actual, expected, atol=2e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=atol, rtol=0)


SEARCHES = {
    "one prompt": ((19,), {}),
    "padding": ((21, 3, 12), {"max_new_tokens": 5}),
    "beams": ((10, 6), {"num_beams": 2, "max_new_tokens": 5}),
}


def check_generation(kind):
    """Asserts that a `NumKVCache` gives the stock tokens, with padding and beams too. Returns None, or the refusal."""
    try:
        ours = small_model(kind, "numkv")
        runs = [(prompts(*lengths), NumKVCache(ours.config), options) for lengths, options in SEARCHES.values()]
        results = [generate(ours, inputs, cache, use_cache=True, **options) for inputs, cache, options in runs]
    except InvalidArgumentError as error:
        return error
    stock = small_model(kind)
    for actual, (inputs, cache, options) in zip(results, runs, strict=True):
        assert_same_generation(actual, generate(stock, inputs, use_cache=True, **options), atol=1e-3)
        assert cache.get_seq_length() >= actual.sequences.shape[1] - 1, "the cache was not used"
    return None
