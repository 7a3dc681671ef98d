"""Rotary position embedding."""

import numpy as np

import numkv

from .common import HEAD_DIM, HEADS, normal


def time_rope_tables():
    numkv.rope_tables(HEAD_DIM, 8192, theta=500000.0)


class ApplyRope:
    params = ([1, 512],)
    param_names = ("tokens",)

    def setup(self, tokens):
        self.x, self.positions = normal(tokens, HEADS, HEAD_DIM), np.arange(tokens)
        self.cos, self.sin = numkv.rope_tables(HEAD_DIM, 512)
        self.time_apply_rope(tokens)

    def time_apply_rope(self, tokens):
        numkv.apply_rope(self.x, self.positions, self.cos, self.sin, out=self.x)
