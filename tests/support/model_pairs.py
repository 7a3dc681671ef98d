"""Small random Transformers models, with the stock attention and with numkv's."""

import functools

import torch
import transformers

import numkv.compat.transformers  # noqa: F401  It registers the attention.

SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "moshi": {"sliding_window": 7, "ffn_dim": 32},  # It makes no mask of its window, and leaves that to the cache.
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 7, **EXPERTS},
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 32, **EXPERTS},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 7,
        "vocab_size_per_layer_input": 97,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 32,
    },
}


def build(kind, attention, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS.get(kind, {}) | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype).eval()


@functools.cache
def pair(kind="llama", dtype=torch.float32):
    """A small random model with the stock attention, and the same with numkv's."""
    return build(kind, "eager", dtype), build(kind, "numkv", dtype)


def logits(model, ids, cache, mask=None):
    return model(ids, attention_mask=mask, past_key_values=cache).logits
