"""Paddle's `block_multihead_attention` as its specification reads, token by token, in float64.

It shares nothing with numkv. Values are rounded only where an array of the compute dtype holds them. Where Paddle
contradicts itself it does what docs/compat.md says.
"""

import types

import numpy as np

COMPUTE_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
DEFAULTS = {"quant_round_type": 1, "quant_max_bound": 127, "quant_min_bound": -127, "out_scale": -1}


class Arguments(types.SimpleNamespace):
    def __getattr__(self, name):
        return DEFAULTS.get(name)


def rounded(x, away, low=-127, high=127):
    return np.clip(np.sign(x) * np.floor(abs(x) + 0.5) if away else np.rint(x), low, high)


def rotated(a, x, b, position):
    if a.rope_emb is None:
        return x
    half = x.shape[-1] // 2
    cos, sin = a.rope_emb[:, b % a.rope_emb.shape[1], position, 0, :half].astype(float)
    first, second = (slice(half), slice(half, None)) if a.use_neox_style else (slice(0, None, 2), slice(1, None, 2))
    out = np.empty_like(x)
    out[:, first], out[:, second] = x[:, first] * cos - x[:, second] * sin, x[:, second] * cos + x[:, first] * sin
    return out


def attend(query, keys, values, bias):
    """`query` is `[H, D]`, and the others `[keys, G, D]`."""
    keys, values = (np.repeat(each, len(query) // each.shape[1], axis=1) for each in (keys, values))
    scores = np.einsum("hd,khd->hk", query, keys) / np.sqrt(query.shape[1]) + bias
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), values)


class Side:
    """The keys or the values of one sequence."""

    def __init__(self, a, letter, b):
        self.a, self.table = a, a.block_tables[b]
        self.cache, prefix = (a.key_cache, a.pre_key_cache) if letter == "k" else (a.value_cache, a.pre_value_cache)
        self.prefix = [] if prefix is None else list(prefix[b].astype(float).transpose(1, 0, 2))
        self.quantised = self.cache.dtype == np.uint8
        if self.quantised:
            scales = (getattr(a, f"cache_{letter}_{kind}_scales") for kind in ("quant", "dequant"))
            self.quant, self.dequant = ((each[b] if a.use_dynamic_cachekv_quant else each)[:, None] for each in scales)

    def row(self, place):
        return self.cache[self.table[place // self.a.block_size], :, place % self.a.block_size]

    def read(self, place):
        return (self.row(place) - 128.0) * self.dequant if self.quantised else self.row(place).astype(float)

    def decode(self, place, x):
        self.row(place)[:] = rounded(x * self.quant, away=False) + 128 if self.quantised else x

    def prefill(self, prompt, held):
        a = self.a
        if self.quantised and a.use_dynamic_cachekv_quant:
            self.quant[:, 0] = 127 / abs(prompt).max(axis=(0, 2))
            self.dequant[:] = 1 / self.quant
        for place, x in enumerate([*self.prefix, *prompt]):
            if self.quantised and a.use_dynamic_cachekv_quant:
                x = rounded(x * self.quant, away=True) + 128
            elif self.quantised:
                product = x * self.quant if place < len(self.prefix) else held(x * held(self.quant))
                x = rounded(product, a.quant_round_type, a.quant_min_bound, a.quant_max_bound) + 128
            self.row(place)[:] = x


def block_multihead_attention(**arguments):
    """Returns the output unrounded, and changes the arrays that Paddle changes."""
    a = Arguments(**arguments)
    dtype = COMPUTE_DTYPES.get(a.compute_dtype, a.qkv.dtype)
    _, kv_heads, _, dim = a.key_cache.shape
    heads = a.qkv.shape[1] // dim - 2 * kv_heads

    def held(x):
        return x.astype(dtype).astype(float)

    qkv = a.qkv.astype(float) * (1 if a.qkv_out_scale is None else a.qkv_out_scale)
    qkv = held(qkv + (0 if a.qkv_bias is None else a.qkv_bias.astype(float))).reshape(len(qkv), -1, dim)
    owners, positions = np.divmod(np.arange(len(qkv)) + a.padding_offsets, a.max_seq_len)
    out = np.zeros((len(qkv), heads, dim))
    for b, (prompt, cached) in enumerate(zip(a.seq_lens_encoder.ravel(), a.seq_lens_decoder.ravel(), strict=True)):
        rows, keys, values = np.flatnonzero(owners == b), Side(a, "k", b), Side(a, "v", b)
        prefix = len(keys.prefix)
        if prompt and a.max_enc_len_this_time != 0:
            for t in rows:
                qkv[t, :-kv_heads] = held(rotated(a, qkv[t, :-kv_heads], b, positions[t]))
            key, value = qkv[rows, heads:-kv_heads], qkv[rows, -kv_heads:]
            for t in rows:
                bias = np.where(np.arange(prompt) <= positions[t], 0, -np.inf) if not prefix else 0
                if a.mask is not None:
                    bias = a.mask[b, :, positions[t], : prefix + prompt].astype(float)
                out[t] = attend(
                    qkv[t, :heads], np.stack([*keys.prefix, *key]), np.stack([*values.prefix, *value]), bias
                )
            keys.prefill(key, held)
            values.prefill(value, held)
        elif cached and len(rows) and a.max_dec_len_this_time != 0:
            (t,), place = rows, prefix + cached
            query, key = np.split(held(rotated(a, qkv[t, :-kv_heads], b, cached)), [heads])
            seen = []
            for side, new in (keys, key), (values, qkv[t, -kv_heads:]):
                seen.append(np.stack([*map(side.read, range(place)), new]))
                side.decode(place, new)
            out[t] = attend(query, *seen, 0 if a.tgt_mask is None else a.tgt_mask[b, :, 0, : place + 1].astype(float))
    if a.qkv.dtype != np.int32:
        a.qkv[:] = qkv.reshape(a.qkv.shape)
    out = out.reshape(len(qkv), heads * dim)
    if a.out_scale <= 0:
        return out
    if a.out_shift is not None and a.out_smooth is not None:
        out = (out + a.out_shift.astype(float)) * a.out_smooth.astype(float)
    return np.clip(a.quant_max_bound * a.out_scale * out, a.quant_min_bound, a.quant_max_bound)
