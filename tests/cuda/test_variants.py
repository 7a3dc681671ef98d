"""A short test of every kernel: a public call that launches it gives the reference's result.

It runs for the T4, and for the GPU at hand or else for sm_90, since the other tests interpret sm_80.
"""

import functools

import numpy as np
import pytest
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
from support.values import ACCURACY, FLOATS, QUANTISED, assert_rows_close, normal

import numkv
from numkv.compat import onnx
from numkv.core.operands import Transform
from numkv.cuda.runtime import driver
from numkv.cuda.variants import variants
from numkv.dispatch import backends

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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("dim", "queries"), [(128, 1), (128, 19), (576, 1)])
def test_a_t4_takes_the_general_kernel_for_the_fast_shapes(rng, dtype, dim, queries):
    with cuda_backend(capability=(7, 5)) as backend:
        attend(Memory(backend), rng, [dtype], dim, queries, length=40)
        assert backend.gpu is None or backend.gpu.launches[-1].name == "attention_general"
