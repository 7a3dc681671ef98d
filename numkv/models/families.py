"""What numkv knows of each `model_type`. `tests/proofs/architectures.py` checks all of it against Transformers.

A family has a default here only if its published files leave the setting out. Any other that is missing is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numkv.models import dialects, patterns, states
from numkv.models.dialects import Dialect, fixed, mamba_heads, preferred, renamed
from numkv.models.layers import StateLayer
from numkv.models.patterns import FULL, HYBRID, RECURRENT, Pattern, all_of, at_indices, every
from numkv.models.settings import Settings


class Family(NamedTuple):
    """The `dialects` apply in order. `pattern` gives the kinds of layer when there is no `layer_types`."""

    defaults: Mapping[str, Any] = {}
    dialects: tuple[Dialect, ...] = ()
    pattern: Pattern = patterns.uniform
    state: Callable[[Settings], StateLayer] | None = None
    latent: bool = False
    shares_keys: bool = False
    has_value_dim: bool = False


FAMILIES: dict[str, Family] = {}
# What they keep is not a row of keys for each token, or an array for each sequence, in one stack of layers.
UNLIKE = {"blt", "gemma4_assistant", "gemma4_unified_assistant", "reformer", "rwkv", "xlnet", "xlstm"}
# The language model inside, where a file's `text_config` does not say. Otherwise it is the outer name with "_text".
INNER = {"llava": "llama", "llava_next": "llama", "llava_onevision": "qwen2", "paligemma": "gemma"}


def _add(names: str, *more: Dialect, defaults: Mapping[str, Any] | None = None, **traits: Any) -> None:
    for name in names.split():
        known = FAMILIES.get(name, Family())
        merged = {**known.defaults, **(defaults or {})}
        FAMILIES[name] = known._replace(defaults=merged, dialects=known.dialects + more, **traits)


def _sizes(layers: int, hidden: int, heads: int, **others: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, **others}


# Heads. With a null head_dim they divide the hidden size, and with a null num_key_value_heads each has its own keys.
_DERIVED = {"head_dim": None, "num_key_value_heads": None}
_DECODERS = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart trocr whisper"
_add(_DECODERS, renamed(num_hidden_layers="decoder_layers", num_attention_heads="decoder_attention_heads"))
_add("prophetnet", renamed(num_hidden_layers="num_decoder_layers", num_attention_heads="num_decoder_attention_heads"))
_add(
    f"""{_DECODERS} bert bert-generation big_bird biogpt bloom camembert codegen ctrl data2vec-text electra ernie git
    gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gptj megatron-bert modernbert-decoder mpt openai-gpt
    opt persimmon prophetnet rembert roberta roberta-prelayernorm roc_bert roformer xglm xlm xlm-roberta
    xlm-roberta-xl xmod""",
    fixed(**_DERIVED),
)
_add(
    """apertus apertus1p5_text arcee aria_text cohere cohere2 cohere_compass_text dbrx diffllama doge falcon flex_olmo
    granite granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hyperclovax
    jais2 llama moshi nanochat nemotron olmo olmo2 olmo3 olmo_hybrid olmoe phi phi3 recurrent_gemma zamba2""",
    defaults=_DERIVED,
)
_add(
    """bamba bitnet dots1 emu3_text_model ergo ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 glm4_moe granite_swa
    jamba lfm2 lfm2_moe minimax ministral mistral mixtral mllama_text_model phi4_multimodal phimoe qwen2 qwen2_moe
    qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3_moe smollm3 stablelm starcoder2""",
    defaults={"head_dim": None},
)
_add("afmoe cohere2_moe", defaults={"num_key_value_heads": None})
_add("ernie4_5 glm glm4 helium hy_v3 internlm3 iquestcoder minicpm5_moe minimax_m2 ministral3 param2moe")
_add("sarvam_moe seed_oss solar_open")
_add("cpmant hrm_text", fixed(num_key_value_heads=None))
_add("falcon", dialects.falcon)
_add("falcon gpt_bigcode", dialects.multi_query, defaults={"multi_query": True})
_add("dbrx", dialects.dbrx)
_add("jetmoe", dialects.jetmoe)
_add("hrm_text", dialects.hrm)
_add("longcat_flash", dialects.longcat)
_add(
    """axk1 bailing_hybrid deepseek_v2 deepseek_v3 dots3_note_text glm4_moe_lite kimi_linear longcat_flash minicpm3
    sarvam_mla youtu""",
    latent=True,
)

# The language models of multimodal ones, whose files have left out all that equals its default.
_add("llama", defaults=_sizes(32, 4096, 32))
_add("mistral", defaults=_sizes(32, 4096, 32, num_key_value_heads=8, sliding_window=4096))
_add("gemma", defaults=_sizes(28, 3072, 16, num_key_value_heads=16, head_dim=256))
_add("gemma2 gemma3_text", defaults=_sizes(26, 2304, 8, num_key_value_heads=4, head_dim=256, sliding_window=4096))
_add("gemma3_text", defaults={"max_position_embeddings": 131072})

# Windows.
_add(
    """axk2 beam cohere2_moe cohere_compass_text cwm deepseek_v32 deepseek_v4 dory dots3_note_text exaone4 exaone_moe
    flint gemma3n_text gemma4_text gemma4_unified_text glm_moe_dsa granite_swa granitemoe_swa hy_v4 inkling_text
    inkling2_text inkling2_loop_text kolibri1 kolibri1_1 laguna lara_mini lfm2_moe lfm3 mellum minimax
    minimax_m3_vl_text olmo3 olmo_hybrid qwen4_text qwen4_exp_text qwen4_moe_text zamba2 zaya""",
    pattern=patterns.stated,
)
_QWEN2 = "qwen2 qwen3 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text"
_add(f"{_QWEN2} qwen2_moe qwen3_moe", dialects.switched_window)
_add(f"{_QWEN2} dots1", pattern=patterns.qwen2)
_add("qwen2_moe", pattern=patterns.qwen2_moe)
_add("ministral moshi qwen3_moe", pattern=patterns.stated_window)
_add("gemma2 gpt_oss vaultgemma", pattern=every(2))
_add("gemma3_text", dialects.gemma3, pattern=every("sliding_window_pattern"), defaults={"sliding_window_pattern": 6})
_add("cohere2", pattern=every("sliding_window_pattern"), defaults={"sliding_window_pattern": 4})
_add("afmoe", pattern=every("global_attn_every_n_layers"))
_add("ergo", preferred(sliding_window="local_attention_window"), pattern=every("global_attention_every_n_layers"))
_add("modernbert-decoder", dialects.modernbert, pattern=every("global_attn_every_n_layers", first=True))
_add("llama4_text", pattern=patterns.llama4, defaults={"no_rope_layer_interval": 4})
_add("smollm3", pattern=patterns.smollm3)
_add("mimo_v2_flash", dialects.mimo, pattern=patterns.mimo, has_value_dim=True)
_add("mllama_text_model", pattern=patterns.mllama)
_add("dory", dialects.dory)
_add("dots3_note_text", dialects.dots3_note)
_add("gemma3n_text", shares_keys=True)
_add(
    "gemma4_text gemma4_unified_text",
    dialects.gemma4,
    shares_keys=True,
    defaults={"global_head_dim": 512, "num_kv_shared_layers": 0},
)

# Recurrent layers.
_add("mamba falcon_mamba mamba2", pattern=all_of(RECURRENT))
_add("mamba falcon_mamba mamba2", renamed(mamba_d_state="state_size", mamba_d_conv="conv_kernel"))
_add("mamba falcon_mamba", renamed(mamba_expand="expand"), preferred(mamba_d_ssm="intermediate_size"))
_add("mamba falcon_mamba jamba", state=states.mamba)
_add("jamba", pattern=patterns.jamba)
_add("mamba2", renamed(mamba_n_groups="n_groups"), mamba_heads("num_heads", "head_dim"))
_add("bamba falcon_h1 granitemoehybrid mamba2 nemotron_h zamba2", state=states.mamba2)
_add("bamba", pattern=at_indices("attn_layer_indices", otherwise=RECURRENT))
_add("falcon_h1", dialects.falcon_h1, pattern=all_of(HYBRID))
_add("granitemoehybrid", pattern=all_of(RECURRENT))
_add(
    "nemotron_h",
    preferred(n_groups="mamba_n_groups", conv_kernel="mamba_d_conv"),
    renamed(mamba_n_groups="n_groups", mamba_d_conv="conv_kernel", mamba_d_state="ssm_state_size"),
    mamba_heads("mamba_num_heads", "mamba_head_dim"),
    fixed(num_hidden_layers=None),
    pattern=patterns.nemotron_h,
)
_add("zamba zamba2", dialects.zamba)
_add("zamba", pattern=patterns.zamba, state=states.mamba_by_head)
_add("zamba2", renamed(mamba_n_groups="mamba_ngroups", mamba_n_heads="n_mamba_heads"))
_QWEN3_NEXT = "qwen3_next qwen3_5_text qwen3_5_moe_text"
_add(_QWEN3_NEXT, pattern=every("full_attention_interval", RECURRENT), defaults={"full_attention_interval": 4})
_add(f"{_QWEN3_NEXT} lara_mini olmo_hybrid", state=states.gated_delta_net)
_add("kimi_linear", dialects.kimi_linear, pattern=patterns.kimi_linear, state=states.kimi_delta)
_add("bailing_hybrid", dialects.bailing, pattern=every("layer_group_size", RECURRENT), state=states.kimi_delta)
_add("lfm2 lfm2_moe lfm3", state=states.short_conv)
_add("lfm2", pattern=at_indices("full_attn_idxs", otherwise=FULL))
_add("minimax", state=states.lightning)
_add("zaya", state=states.zaya)
_add(
    "recurrent_gemma",
    renamed(sliding_window="attention_window_size"),
    pattern=patterns.recurrent_gemma,
    state=states.griffin,
)
_add(
    "inkling_text inkling2_text inkling2_loop_text",
    renamed(sliding_window="sliding_window_size"),
    preferred(conv_kernel_size="sconv_kernel_size"),
    dialects.inkling,
    state=states.inkling,
)
_add("inkling2_loop_text", dialects.inkling_loop)
