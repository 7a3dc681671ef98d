"""The shapes that take each CUDA attention kernel, and the means to see which one ran."""

import itertools

import numpy as np
import pytest

from support.guarded import on_device
from support.scenarios import (
    CacheSpec,
    both,
    format_id,
)
from support.values import FLOATS, QUANTISED, normal

HALVES, DIMS = ["float16", "bfloat16"], [64, 128, 256]
FAST_QUANTISED = [*QUANTISED, ("int8", "int4")]
every_decode_variant = pytest.mark.parametrize(
    ("dtype", "dim"), list(itertools.product([*FLOATS, *FAST_QUANTISED], DIMS)), ids=format_id
)
every_fast_quantised_format = pytest.mark.parametrize("dtype", FAST_QUANTISED, ids=format_id)
every_prefill_variant = pytest.mark.parametrize(("dtype", "dim"), list(itertools.product(HALVES, DIMS)))

# A cache, and the queries of one sequence, that take each kernel.
ROUTES = {
    "decode_float16_64": (CacheSpec("float16", head_dim=64), 2),
    "prefill_float16_64": (CacheSpec("float16", head_dim=64), 21),
    "decode_int4_64": (CacheSpec("int4", head_dim=64), 2),
    "prefill_quantised_64": (CacheSpec(("int8", "int4"), head_dim=64), 21),
    "general": (CacheSpec("float16", head_dim=35), 9),
}
every_kernel = pytest.mark.parametrize("route", ROUTES)


def query_dtype(dtype):
    return dtype if dtype in FLOATS else "float16"


def decode_name(dtype, dim):
    return f"decode_{'_'.join(dict.fromkeys(both(dtype)))}_{dim}"


def launched(backend):
    return [launch.name.removeprefix("attention_") for launch in backend.gpu.launches if "attention_" in launch.name]


def assert_launched(backend, names):
    """Only the interpreter keeps a log; on a GPU the results are all that is checked."""
    assert backend.gpu is None or launched(backend) == names


def attend(memory, *args, **options):
    return [memory.backend.get(array) for array in on_device("paged_attention", *args, return_lse=True, **options)]


def profile(backend, *step, **options):
    backend.gpu.clear_log()
    backend.gpu.profile = True
    on_device("paged_attention", *step, **options)
    return backend.gpu.launches[0]


def slots_of(batch, first_key=0):
    """Those of the first sequence."""
    entries, offsets = np.divmod(np.arange(first_key, batch.seq_lens[0]), batch.block_size)
    return batch.block_tables[0][entries] * batch.block_size + offsets


def all_options(memory, rng, query, batch, mask_dtype="float16", mask_view="contiguous"):
    tokens, heads, _ = query.host.shape
    shape = tokens, heads, batch.max_seq_len
    visible = rng.random(shape) < 0.7
    mask = visible if mask_dtype == "bool" else np.where(visible, normal(rng, shape), -np.inf).astype(mask_dtype)
    return {
        "softcap": 4.0,
        "alibi_slopes": memory.place(rng.uniform(0, 0.05, heads).astype(np.float32)),
        "sinks": memory.place(normal(rng, (heads,))),
        "mask": memory.place(mask, mask_view),
    }
