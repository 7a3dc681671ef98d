"""A short test of every kernel: a public call that launches it gives the reference's result.

It runs for the T4, and for the GPU at hand or else for sm_90, since the other tests interpret sm_80.
"""

import functools

import numpy as np
import pytest
from support import tiles
from support.cuda_backend import cuda_backend, has_gpu
from support.guarded import Memory, on_both
from support.scenarios import (
    FORMATS,
    CacheSpec,
    assert_cache_equals_twin,
    check_paged_attention,
    filled_cache,
    random_step,
)
from support.values import ACCURACY, FLOATS, QUANTISED, QUANTISED_ACCURACY, assert_rows_close, normal

import numkv
from numkv.compat import onnx
from numkv.core.formats import CHANNEL_FORMATS
from numkv.core.operands import Transform
from numkv.cuda.runtime import driver
from numkv.cuda.variants import variants
from numkv.dispatch import backends
from numkv.paged.tiles import write_tiles
from numkv.reference._tiles import round_keys, round_values

pytestmark = [pytest.mark.cuda, pytest.mark.hardware]


def store(memory, rng, *formats):
    for dtype in formats:
        for dim, storage in (96, "allocated"), (48, "static"), (21, "allocated"):
            spec = CacheSpec(dtype, 3, head_dim=dim, storage=storage)
            cache = filled_cache(memory, rng, spec, 2)
            on_both("copy_blocks", cache, [0], [1])
            assert_cache_equals_twin(memory, cache)


def transform(memory, rng):
    rows, target = memory.place(normal(rng, (5, 2, 7))), memory.place(np.zeros((5, 2, 7), "bfloat16"))
    backends[rows.device.device].transform(rows.device, Transform(factor=3, high=2), target.device, None)
    target.host[...] = np.minimum(rows.host * 3, 2)
    memory.assert_equals_twins()


def rope(memory, rng, dim):
    for dtype in FLOATS:
        x, tables = memory.place(normal(rng, (5, 3, dim), dtype)), map(memory.place, numkv.rope_tables(dim, 9))
        result, expected = on_both("apply_rope", x, [8, 0, 3, 1, 2], *tables)
        assert_rows_close(memory.backend.get(result), expected, ACCURACY[dtype])


def merge(memory, rng, dim):
    for dtype in FLOATS:
        outputs = [memory.place(normal(rng, (5, 3, dim), dtype)) for _ in range(3)]
        (result, _), (expected, _) = on_both(
            "merge_attention", outputs, [memory.place(normal(rng, (5, 3))) for _ in outputs]
        )
        assert_rows_close(memory.backend.get(result), expected, ACCURACY[dtype])


def attend(memory, rng, formats, dim, queries=1, query=None, length=150):
    for dtype in formats:
        spec = CacheSpec(dtype, 7, 1, dim, *((512, "HND", True) if dim == 576 else ()))
        query_dtype = query or (dtype if dtype in FLOATS else "float16")
        check_paged_attention(
            memory, *random_step(memory, rng, spec, [length, 23], [queries] * 2, group=3, dtype=query_dtype)
        )


def round_blocks(memory, rng):
    for name in CHANNEL_FORMATS:
        key, value = tiles.tokens(rng, 40, 40), tiles.tokens(rng, 40, 40)
        cache, bits = tiles.blank_tiles(memory.backend, name, 1, 40, 40), CHANNEL_FORMATS[name].bits
        write_tiles(memory.backend.put(key), memory.backend.put(value), cache, np.arange(1))
        keys, values = tiles.read(memory.backend, cache, range(40))
        for got, expected in (keys[:, 1], round_keys(key[:, 1], bits)), (values, round_values(value, bits)):
            assert np.isclose(got, expected, rtol=1e-5, atol=1e-5).mean() > 0.95  # A tie may go the other way.


def attend_rounded(memory, rng, name, dim, queries=1):
    sizes = {"value_dim": 512, "latent": True} if dim == 576 else {}
    stored = tiles.store(memory.backend, rng, name, [(50, 0, 1)], dim=dim, heads=1, **sizes)
    query, (batch, plain_batch) = tiles.tokens(rng, queries, dim, 3), stored.batches([50], [queries])
    result = numkv.paged_attention(memory.backend.put(query), stored.cache, batch)
    expected = numkv.reference.paged_attention(query.astype(np.float32), stored.plain, plain_batch)
    assert_rows_close(memory.backend.get(result), expected, QUANTISED_ACCURACY)


def mass(memory, rng):
    result, expected = on_both("attention_mass", *random_step(memory, rng, CacheSpec("int8"), [70, 9], [1, 9]))
    assert_rows_close(memory.backend.get(result), expected, 10 * ACCURACY["float32"])


def scores(memory, rng):
    query, key, value = normal(rng, (3, 1, 2, 5, 16))
    *_, result = onnx.attention(*map(memory.backend.put, (query, key, value)), return_qk=True)
    np.testing.assert_allclose(memory.backend.get(result), query @ key.mT / 4, atol=1e-5)


CALLS = {
    "copy_tokens": (store, "float32"),
    "copy_planes": (store, "int8"),
    "convert": (store, *(each for each in FORMATS if "int4" not in each)),
    "convert_int4": (store, *(each for each in FORMATS if "int4" in each)),
    "round_tiles": (round_blocks,),
    "widen_tiles": (round_blocks,),
    "transform_rows": (transform,),
    "rope_single": (rope, 6),
    "rope_vector": (rope, 32),
    "merge_single": (merge, 35),
    "merge_vector": (merge, 32),
    "attention_general": (attend, [*FLOATS, *QUANTISED, ("int4", "float16")], 45),
    "attention_merge": (functools.partial(attend, length=2100), ["float16"], 64),
    "attention_mass": (mass,),
    "attention_scores": (scores,),
}


def call_for(name):
    if name in CALLS:
        return CALLS[name]
    kind, _, rest = name.removeprefix("attention_").partition("_")
    stored, _, dim = rest.rpartition("_")
    if stored in CHANNEL_FORMATS:
        return attend_rounded, stored, int(dim)
    formats = {"quantised": QUANTISED, "int8_int4": [("int8", "int4")]}.get(stored, [stored])
    return attend, formats, int(dim), *((19,) if kind == "prefill" else (1, "float32"))


def capabilities():
    return sorted({(7, 5), driver.capability() if has_gpu() else (9, 0)})


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        pytest.param(each, kernel.name, id=f"sm_{each[0]}{each[1]}-{kernel.name}")
        for each in capabilities()
        for kernel in variants(each)
    ],
)
def test_a_kernel_gives_the_result_of_the_reference(rng, monkeypatch, capability, name):
    function, *args = call_for(name)
    with cuda_backend(capability=capability) as backend, monkeypatch.context() as patch:
        launcher, launched = driver.launcher, set()
        patch.setattr(driver, "launcher", lambda kernel, *rest: launched.add(kernel) or launcher(kernel, *rest))
        function(Memory(backend), rng, *args)
    assert name in {kernel.name for kernel in launched}
    assert launched <= set(variants(capability))


@pytest.mark.parametrize("capability", capabilities())
@pytest.mark.parametrize(("name", "dim"), [("int8_channel", 256), ("int4_channel", 128)])
def test_a_chunk_attends_to_rounded_blocks(rng, capability, name, dim):
    with cuda_backend(capability=capability) as backend:
        attend_rounded(Memory(backend), rng, name, dim, 7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("dim", "queries"), [(128, 1), (128, 19), (576, 1)])
def test_a_t4_takes_the_general_kernel_for_the_fast_shapes(rng, dtype, dim, queries):
    with cuda_backend(capability=(7, 5)) as backend:
        attend(Memory(backend), rng, [dtype], dim, queries, length=40)
        assert backend.gpu is None or backend.gpu.launches[-1].name == "attention_general"
