"""Properties aimed at the CPU kernels' special paths, on arrays with no spare byte. tests/proofs/campaign.py runs
them at length, with every load and store checked.
"""

import numpy as np
import pytest
from hypothesis import strategies as st
from support.cpu_backend import CpuBackend
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory, on_both
from support.scenarios import (
    FORMATS,
    CacheSpec,
    assert_cache_equals_twin,
    check_paged_attention,
    draw_options,
    random_step,
)
from support.values import (
    FLOATS,
    INPUT_FLOATS,
    LAYOUTS,
    normal,
    one_of,
    property_test,
    random_bits,
    rngs,
    storage_shape,
)

import numkv
from numkv.core.formats import ARRAY_FORMATS
from numkv.core.operands import UNBOUNDED, Plane, Scoring, Sequences
from numkv.cpu import backend as cpu
from numkv.cpu.kernels import transfer


@pytest.fixture
def backend():
    backend = CpuBackend()
    backend.examples = 30
    return backend


def near(*edges):
    return st.builds(lambda edge, step: max(edge + step, 1), one_of(*edges), st.integers(-3, 3))


@pytest.mark.parametrize("dtype", ["int8", "int4", ("int8", "int4"), ("int4", "int8")], ids=str)
@property_test
def test_integer_arithmetic_at_every_width_and_tile_edge(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    layout = draw(one_of(None, *LAYOUTS))
    dims = st.integers(2, 20).map(lambda chunks: 16 * chunks)
    dims = dims if layout == "NZ" else dims | near(64, 96, 128, 192)
    sizes = draw(one_of(16, 1, 2, 3, 17, 300)), draw(one_of(1, 2)), draw(dims), draw(st.none() | dims)
    spec = CacheSpec(dtype, *sizes, layout, storage=draw(one_of("allocated", "static")))
    length, group = draw(near(1, 16, 32, 128, 256, 272)), draw(st.integers(1, 10))
    queries = draw(one_of(1, 2, 3, 11, 35))
    options = draw_options(draw, memory, rng, spec.head_dim, (queries, group * spec.num_kv_heads, length), length)
    step = random_step(memory, rng, spec, [length], [queries], group=group, window=options.get("sliding_window"))
    check_paged_attention(memory, *step, **options)


@property_test
def test_a_sequence_that_ends_on_the_last_byte_of_its_cache(backend, draw):
    memory, rng = Memory(backend), draw(rngs)
    dim = draw(one_of(32, 48, 64, 80, 96, 128, 160) | near(48, 64, 128))
    layout = draw(one_of(None, "NHD", "HND" if dim % 16 else "NZ"))
    spec = CacheSpec(draw(one_of(*FORMATS)), draw(one_of(1, 3, 5, 16, 19)), draw(one_of(1, 2)), dim, None, layout)
    blocks = draw(st.integers(1, 20))
    length = blocks * spec.block_size
    cache = spec.build(memory, blocks)
    spec.write(memory, cache, *spec.random_rows(rng, length), np.arange(length))
    queries = min(length, draw(one_of(1, 2, 5, 40)))
    batch = numkv.Batch([range(blocks)], [length], [queries], block_size=spec.block_size)
    query = memory.place(normal(rng, (queries, spec.num_kv_heads * draw(st.integers(1, 5)), dim)))
    check_paged_attention(memory, query, cache, batch, sliding_window=draw(st.integers(1, length)))
    mass, expected = on_both("attention_mass", query, cache, batch)
    np.testing.assert_allclose(mass, expected, rtol=8e-2, atol=1e-5)
    assert_cache_equals_twin(memory, cache)


@pytest.mark.parametrize("streams", [False, True])
@property_test
def test_runs_of_slots_are_copied_across_blocks(backend, draw, streams):
    memory, rng = Memory(backend), draw(rngs)
    layout, dtype = draw(one_of(*LAYOUTS)), draw(one_of("int8", "float16", "float32", "complex128"))
    block_size, heads = draw(one_of(1, 3, 16, 70)), draw(one_of(1, 2, 3))
    dim = draw(one_of(16, 32, 64) if layout == "NZ" else one_of(16, 32, 64) | st.integers(1, 70))
    blocks, slots, at = 200 // block_size + 1, [], 0
    for gap, run in draw(st.lists(st.tuples(st.integers(0, 2), near(1, 16, 64)), min_size=1, max_size=3)):
        slots += [*range(at + gap, at + gap + run), *[-1] * draw(st.integers(0, 2))]
        at += gap + run
    slots = np.array([slot if slot < 0 else blocks * block_size - at + slot for slot in slots]).clip(min=-1)
    rows = [memory.place(random_bits(rng, (len(slots), heads, dim), dtype), draw(one_of(*INPUT_VIEWS))) for _ in "kv"]
    shape = storage_shape(layout, blocks, block_size, heads, dim)
    caches = [memory.place(np.zeros(shape, dtype), draw(one_of(*DESTINATION_VIEWS))) for _ in "kv"]
    aligned = [cpu.zeros(shape, np.dtype(dtype)) for _ in "kv"]  # Only whole cache lines are streamed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "_STREAMED_BYTES", 0 if streams else 2**60)
        on_both("reshape_and_cache", *rows, *caches, slots, layout=layout, pad_slot=-1)
        numkv.reshape_and_cache(*(each.device for each in rows), *aligned, slots, layout=layout, pad_slot=-1)
    memory.assert_equals_twins()
    assert [array.tobytes() for array in aligned] == [cache.host.tobytes() for cache in caches]


@property_test
def test_the_matrix_of_scores_on_any_views(backend, draw):
    memory, rng = Memory(backend), draw(rngs)
    capacity, dim, kv_heads, group = draw(near(1, 8, 16, 48)), draw(near(1, 16, 64)), draw(one_of(1, 2)), draw(near(2))
    queries, lengths = draw(near(1, 16)), draw(st.lists(st.integers(0, capacity), min_size=1, max_size=3))
    count, heads, right = len(lengths), kv_heads * group, draw(one_of(0, 2, UNBOUNDED))
    query, keys, mask = (
        memory.place(normal(rng, shape, draw(one_of(*dtypes))), draw(one_of(*INPUT_VIEWS)))
        for shape, dtypes in [
            ((count, queries, heads, dim), INPUT_FLOATS),
            ((count, capacity, kv_heads, dim), FLOATS),
            ((draw(one_of(1, count)), queries, draw(one_of(1, heads)), draw(one_of(1, capacity))), INPUT_FLOATS),
        ]
    )
    out = memory.place(np.zeros((count, queries, heads, capacity), np.float32), draw(one_of(*DESTINATION_VIEWS)))
    lengths, ones, softmax = np.array(lengths), np.ones(count, np.int64), draw(st.booleans())
    sequences = Sequences(*[np.arange(count)] * 2, lengths, queries * ones, 0 * ones, lengths - queries)
    plane, scoring = Plane(keys.device, ARRAY_FORMATS[keys.host.dtype]), Scoring(0.25, right=right, mask=mask.device)
    cpu.attention_scores(query.device, plane, sequences, scoring, None if softmax else -np.inf, out.device)

    exact = [each.host.astype(np.float64) for each in (query, keys, mask)]
    scores = np.einsum("bshd,bkhd->bshk", exact[0], exact[1].repeat(group, axis=2)) / 4 + exact[2]
    ends = np.minimum(lengths[:, None] - queries + np.arange(queries) + right + 1, lengths[:, None])
    expected = np.where(np.arange(capacity) < ends[..., None, None], scores, -np.inf)
    if softmax:
        expected = np.exp(expected) / np.maximum(np.exp(expected).sum(-1, keepdims=True), 1e-300)
    np.testing.assert_allclose(out.get(), expected, rtol=1e-5, atol=1e-5)
    out.accept()
    memory.assert_equals_twins()


def test_int4_may_fit_a_group_from_either_side_of_a_tie():
    """One rotated channel is within 1e-6 of half a step, and the two fits' errors differ by a seventh."""
    row = np.random.default_rng(584678550).standard_normal((2, 1100, 2, 24), np.float32)[1, 390, 1]

    def stored(module, row):
        cache, rows = numkv.PagedCache.allocate(1, 1, 1, 24, dtype="int4"), row[None, None]
        module.write_kv(rows, rows, cache, [0])
        return numkv.reference.read_kv(cache, [0])[0].tobytes()

    sides = {stored(numkv.reference, row + sign * nudge) for nudge in 2e-6 * np.eye(24) for sign in (1, -1)}
    assert len(sides) == 2
    assert stored(numkv, row) in sides
