"""Rotary position embedding."""

import numpy as np

import numkv

from .common import DEVICES, HEAD_DIM, HEADS, normal, on
from .operation import Operation


def time_rope_tables():
    numkv.rope_tables(HEAD_DIM, 8192, theta=500000.0)


class ApplyRope(Operation):
    params = (DEVICES, ["float32", "float16", "bfloat16"])
    param_names = ("device", "dtype")
    tokens = 512

    def setup(self, device, dtype):
        x, positions = on(device, normal(self.tokens, HEADS, HEAD_DIM, dtype=dtype)), np.arange(self.tokens)
        cos, sin = (on(device, table) for table in numkv.rope_tables(HEAD_DIM, self.tokens))
        self.measure(device, lambda: numkv.apply_rope(x, positions, cos, sin, out=x), 2 * (x.nbytes + cos.nbytes))
