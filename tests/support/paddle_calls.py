"""Valid arguments for Paddle's block attention."""

import numpy as np

import numkv
from support.values import normal

SCALES = [f"cache_{side}_{kind}_scales" for kind in ("quant", "dequant") for side in "kv"]


def packing(prompts, cached, max_seq_len=32, idle=()):
    new = np.array(
        [0 if b in idle else n or int(old > 0) for b, (n, old) in enumerate(zip(prompts, cached, strict=True))], int
    )
    offsets, ends = np.cumsum([0, *(max_seq_len - new)])[:-1], np.cumsum([0, *new])
    columns = {"seq_lens_encoder": prompts, "seq_lens_decoder": cached, "seq_lens_this_time": new}
    arrays = {name: np.reshape(each, (-1, 1)) for name, each in columns.items()}
    arrays |= {
        "padding_offsets": offsets.repeat(new),
        "cum_offsets": offsets,
        "cu_seqlens_q": ends,
        "cu_seqlens_k": ends,
    }
    return {name: each.astype(np.int32) for name, each in arrays.items()} | {"max_seq_len": max_seq_len}


def model(rng, count, cache="float", dtype="float16", kv_heads=2, dim=16, block_size=4, length=48):
    """A layer's arguments. Whatever has not been written is NaN, or in a uint8 cache 0."""
    blocks = count * -(-length // block_size)
    caches = np.full((2, blocks, kv_heads, block_size, dim), *((np.nan, dtype) if cache == "float" else (0, np.uint8)))
    call = {"key_cache": caches[0], "value_cache": caches[1], "block_size": block_size}
    call["block_tables"] = rng.permutation(blocks).reshape(count, -1).astype(np.int32)
    if cache == "static":
        quant = rng.uniform(20, 50, (2, kv_heads)).astype(np.float32)
        call |= zip(SCALES, [*quant, *(1.1 / quant)], strict=True)  # not each other's inverse
    if cache == "dynamic":
        call |= zip(SCALES, np.zeros((4, count, kv_heads), np.float32), strict=True)
        call["use_dynamic_cachekv_quant"] = True
    return call


def rope(dim, neox=False, positions=48, theta=10000.0):
    table = np.stack(numkv.rope_tables(dim, positions, theta=theta))[:, None, :, None]
    return {"rope_emb": np.tile(table, 1 + neox), "use_neox_style": neox}


def mixed_call(cache="float", dtype="float16"):
    """A prompt of 5, an idle sequence, and a decode after 6."""
    rng = np.random.default_rng(0)
    call = model(rng, 3, cache, dtype, length=12) | packing([5, 0, 0], [0, 0, 6]) | rope(16, positions=7)
    for name in "key_cache", "value_cache":
        call[name][:] = normal(rng, call[name].shape) if cache == "float" else rng.integers(0, 256, call[name].shape)
    for name, scale in zip(SCALES, (50, 40, 0.02, 0.025), strict=True):
        if cache == "dynamic":
            call[name][2] = scale
    return call | {"qkv": normal(rng, (6, 8 * 16), dtype), "qkv_bias": normal(rng, (8 * 16,), dtype)}
