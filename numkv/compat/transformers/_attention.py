"""The function that `attn_implementation="numkv"` stands for."""

from typing import Any, NoReturn

import torch

from numkv.compat.transformers._cache import NewTokens
from numkv.compat.transformers._latent import Latents, expanded_into, expansion_of
from numkv.compat.transformers._masks import Visibility, as_dense
from numkv.compat.transformers._packed import PackedCache, PackedTokens
from numkv.compat.transformers._queries import detached
from numkv.core.errors import InvalidArgumentError
from numkv.ops.attention import attention

_HONOURED = {"scaling", "softcap", "s_aux", "sinks", "is_causal", "sliding_window"}
# Models hand their own arguments on to every layer. These mean nothing to the stock attention.
_IRRELEVANT = {
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch"),
    *("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "seq_idx"),
    *("encoder_hidden_states", "encoder_attention_mask"),
    *("pixel_values", "image_sizes", "image_grid_thw", "video_grid_thw", "interpolate_pos_encoding"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "deterministic"),  # for FlashAttention
}
_KNOWN = _HONOURED | _IRRELEVANT
_UNSUPPORTED = {
    "output_attentions": "the kernels never form the weights",
    "dropout": "the kernels are for inference: call model.eval()",
    "position_bias": "relative position biases are not implemented",
    "head_mask": "head masks are not implemented",
    "indices": "sparse attention is not implemented",
    "block_indices": "sparse attention is not implemented",
}


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `torch.no_grad()`, without letting a backward pass skip attention unnoticed."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        reason = 'attn_implementation is "numkv", which computes no gradient: train with "sdpa" or "eager"'
        raise InvalidArgumentError("attn_implementation", reason)


def _check_switched_off(name: str, option: Any) -> None:
    """A keyword that numkv does not know might change the result, even with a value of 0."""
    if name not in _UNSUPPORTED or hasattr(option, "shape") or option:
        why = _UNSUPPORTED.get(name, 'it is unknown to numkv: leave it out, or load the model with "sdpa" or "eager"')
        raise InvalidArgumentError(name, f'{name} cannot be used with attn_implementation="numkv": {why}')


def attention_forward(
    module: torch.nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    """Attend with `query` `[B, H, S, D]`, and return `[B, S, H, Dv]`.

    `key` and `value` are what `NumKVCache.update` returned, or with another cache or none, tensors `[B, G, L, D]`.
    """
    for name, option in given.items():
        if option is not None and name not in _KNOWN:
            _check_switched_off(name, option)
    sinks = given.get("s_aux", given.get("sinks"))
    options = {
        "scale": given.get("scaling"),
        "softcap": given.get("softcap"),
        "sinks": None if sinks is None else detached(sinks),
    }
    if attention_mask is None:  # A mask, where there is one, already says both.
        causal = given.get("is_causal")
        options["causal"] = bool(getattr(module, "is_causal", True) if causal is None else causal)
        options["sliding_window"] = given.get("sliding_window") if options["causal"] else None

    if isinstance(key, PackedTokens):
        result = key.cache.attend(query, key, value, attention_mask, options)
        key, value = key.tensor, value.tensor
    elif isinstance(key, NewTokens):
        result = _attend_paged(module, query, key, value, attention_mask, options)
        key, value = key.tensor, value.tensor
    elif (latents := expanded_into(key)) is not None:
        result = _attend_latent(module, detached(query), (key, value), latents, attention_mask, options)
    else:
        result = _attend_dense(detached(query), detached(key), detached(value), attention_mask, options)
    if result.dtype != query.dtype:
        result = result.to(query.dtype)
    if query.requires_grad or key.requires_grad or value.requires_grad:
        result = _NoGradient.apply(result, query, key, value)
    return result, None


def _attend_paged(
    module: torch.nn.Module, query: torch.Tensor, key: NewTokens, value: Any, mask: Any, options: dict[str, Any]
) -> torch.Tensor:
    if not isinstance(value, NewTokens):
        key._refuse()
    store = key.store
    layer = store.next_sharing(key.layer) if key.is_stored else key.layer
    attending = store.attending(layer, module, query, mask)
    if key.is_stored:
        result = attending.share(layer, key.layer, query, mask, options)
    else:
        result = attending.attend(layer, query, key.tensor, value.tensor, mask, options)
    key.is_stored = True
    store.attended(layer)
    return result


def _attend_latent(
    module: torch.nn.Module,
    query: torch.Tensor,
    expanded: tuple[torch.Tensor, torch.Tensor],
    latents: Latents,
    mask: Any,
    options: dict[str, Any],
) -> torch.Tensor:
    store, (key, value) = latents.store, expanded
    store.latents = None
    if isinstance(store, PackedCache):
        return store.attend_latent(query, latents, expansion_of(module, latents, value), mask, options)
    expansion, attending = expansion_of(module, latents, value), store.attending(latents.layer, module, query, mask)
    if attending.past or store.options["compression"] is not None:
        options["scale"] = options["scale"] or query.shape[3] ** -0.5
        query = expansion.into_queries(query)
        result = expansion.out_of(attending.attend(latents.layer, query, latents.keys, None, mask, options))
    else:  # A prompt has all its keys expanded, and they are shorter than the latents.
        attending.write(latents.layer, latents.keys)
        result = _attend_dense(query, detached(key), detached(value), mask, options)
    store.attended(latents.layer)
    return result


def _attend_dense(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: dict[str, Any]
) -> torch.Tensor:
    sequences, heads, tokens, _ = query.shape
    if isinstance(mask, Visibility) and mask.plain:
        padding = None if mask.padding is None else mask.padding[:, None, None]
        options |= {"seq_lens": [mask.length] * sequences, "sliding_window": mask.window, "mask": padding}
    elif mask is not None:
        options |= {"causal": False, "mask": as_dense(mask, (sequences, heads, tokens, key.shape[2]))}
    dtype = torch.float32 if query.dtype == torch.float64 else query.dtype
    result = query.new_empty((sequences, tokens, heads, value.shape[3]), dtype=dtype)
    if key.dtype == torch.float64:
        key, value = key.float(), value.float()
    attention(query, key, value, out=result.transpose(1, 2), **options)
    return result
