"""Attention in each phase and format, and the operations built on its scores."""

import numkv

from .common import DEVICES, EVERY_FORMAT, HEAD_DIM, HEADS, KV_HEADS, filled_cache, normal, on, scattered_batch
from .operation import Operation


def _step(device, dtype, sequences, length, queries, heads=HEADS):
    """On a GPU a 16-bit query takes the fast kernels."""
    query_dtype = "float32" if device == "cpu" else dtype if dtype in ("float32", "bfloat16") else "float16"
    query = on(device, normal(sequences * queries, heads, HEAD_DIM, dtype=query_dtype))
    return query, filled_cache(sequences * length, dtype, device=device), scattered_batch(sequences, length, queries)


class PagedDecode(Operation):
    params = (DEVICES, [*EVERY_FORMAT, "int8,int4"])
    param_names = ("device", "format")
    sequences, tokens = 8, 2048

    def setup(self, device, dtype):
        query, cache, batch = _step(device, dtype, self.sequences, self.tokens, 1)
        self.measure(device, lambda: numkv.paged_attention(query, cache, batch), cache.nbytes + 2 * query.nbytes)


class ManyRows(Operation):
    """The race's rows D5 and D6, in which 8 and 16 queries read each key."""

    params = (DEVICES, ["float16", "bfloat16", "int8", "int4"], ["64 heads", "4 drafts"])
    param_names = ("device", "format", "shape")

    def setup(self, device, dtype, shape):
        sizes = (4, 4096, 1, 2 * HEADS) if shape == "64 heads" else (1, 8192, 4)
        query, cache, batch = _step(device, dtype, *sizes)
        self.measure(device, lambda: numkv.paged_attention(query, cache, batch), cache.nbytes + 2 * query.nbytes)


class PagedPrefill(Operation):
    params = (DEVICES, EVERY_FORMAT)
    param_names = ("device", "format")
    tokens = 512

    def setup(self, device, dtype):
        query, cache, batch = _step(device, dtype, 1, self.tokens, self.tokens)
        self.measure(device, lambda: numkv.paged_attention(query, cache, batch), cache.nbytes + 2 * query.nbytes)


class Contiguous(Operation):
    params = (DEVICES, ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
    param_names = ("device", "format")
    tokens = 2048

    def setup(self, device, dtype):
        query = on(device, normal(1, HEADS, 1, HEAD_DIM))
        rows = normal(1, 1, self.tokens, HEAD_DIM, dtype=dtype)
        key, value = (on(device, rows.repeat(KV_HEADS, 1)) for _ in range(2))
        self.measure(device, lambda: numkv.attention(query, key, value), 2 * (key.nbytes + query.nbytes))


class Options:
    params = (["none", "sliding_window", "softcap", "alibi_slopes", "sinks", "mask"],)
    param_names = ("option",)

    def setup(self, option):
        self.step = _step("cpu", "float16", 1, 4096, 1)
        per_head = abs(normal(HEADS)) / 100
        values = {"sliding_window": 1024, "softcap": 30.0, "alibi_slopes": per_head, "sinks": per_head}
        self.options = {name: value for name, value in (values | {"mask": normal(4096) > 0}).items() if name == option}
        self.time_decode(option)

    def time_decode(self, option):
        numkv.paged_attention(*self.step, **self.options)


class Merge(Operation):
    params = (DEVICES, ["float32", "float16", "bfloat16"])
    param_names = ("device", "dtype")
    tokens = 256

    def setup(self, device, dtype):
        outputs = on(device, normal(2, self.tokens, HEADS, HEAD_DIM, dtype=dtype))
        lses = on(device, normal(2, self.tokens, HEADS))
        self.measure(device, lambda: numkv.merge_attention(outputs, lses), 1.5 * (outputs.nbytes + lses.nbytes))


class Mass(Operation):
    params = (DEVICES, EVERY_FORMAT)
    param_names = ("device", "format")
    tokens = 2048

    def setup(self, device, dtype):
        query, cache, batch = _step(device, dtype, 1, self.tokens, 8)
        self.measure(device, lambda: numkv.attention_mass(query, cache, batch), cache.nbytes / 2 + query.nbytes)
