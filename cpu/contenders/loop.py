"""A layer as a NumPy model runs it: a projection in BLAS, then numkv. Either half may be left out."""

import numpy as np
from rows import Work

from contenders import Case, numkv

VERSION = numkv.VERSION


def prepare(work: Work, dtype: str, matmul: bool = True, attention: bool = True) -> Case:
    width = work.heads * work.head_dim
    rng = np.random.default_rng(0)
    hidden, weights = (
        rng.random((len(work.lengths) * work.new, width), np.float32),
        rng.random((width,) * 2, np.float32),
    )
    steps = [lambda: hidden @ weights] if matmul else []
    if attention:
        steps.append(numkv.prepare(work, dtype).run)
    return Case(lambda: [step() for step in steps])
