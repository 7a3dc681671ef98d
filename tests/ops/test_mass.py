import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.guarded import Memory, on_both, on_device
from support.scenarios import (
    FORMATS,
    CacheSpec,
    accuracy,
    build_sequences,
    draw_step,
    format_id,
    ramp,
    random_sequences,
    random_step,
)
from support.values import (
    assert_rows_close,
    assert_same_bits,
    normal,
    property_test,
    rngs,
)


def check_mass(memory, query, cache, batch, **options):
    mass, expected = on_both("attention_mass", query, cache, batch, **options)
    mass = memory.backend.get(mass)
    assert mass.dtype == np.float32
    assert_rows_close(mass, expected, 10 * accuracy(query, cache))
    assert not mass[expected == 0].any()
    memory.assert_equals_twins()


@pytest.mark.parametrize("dtype", FORMATS, ids=format_id)
@property_test
def test_mass_matches_the_reference(backend, draw, dtype):
    memory = Memory(backend)
    query, cache, batch, options = draw_step(draw, memory, draw(rngs), dtype)
    check_mass(memory, query, cache, batch, **options)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 1500}], ids=["whole", "window"])
def test_mass_of_long_sequences(backend, memory, rng, dtype, options):
    seq_lens, query_lens = backend.size(([9001, 3, 2500], [1, 1, 130]), ([300, 3], [1, 2]))
    spec = CacheSpec(dtype, layout=None)
    step = random_step(memory, rng, spec, seq_lens, query_lens, window=options.get("sliding_window"))
    check_mass(memory, *step, **options)


def test_mass_sums_over_queries_and_heads_and_sinks_take_their_share(backend, memory, rng):
    spec = CacheSpec(num_kv_heads=1)
    cache, batch = build_sequences(memory, rng, spec, [ramp(length, spec) for length in (3, 1, 2)], [2, 1, 0])
    query = memory.place(np.zeros((3, 2, 32), np.float32))

    mass = backend.get(on_device("attention_mass", query, cache, batch))
    assert_allclose(mass[:, 0], [[5 / 3, 5 / 3, 2 / 3], [2, 0, 0], [0, 0, 0]], rtol=2e-4)

    sinks = memory.place(np.float32([0, math.log(3)]))
    mass = backend.get(on_device("attention_mass", query, cache, batch, sinks=sinks))
    assert_allclose(mass[1, 0], [1 / 2 + 1 / 4, 0, 0], rtol=2e-4)


@pytest.mark.parametrize(("length", "count"), [(37, 1), (37, 37), (3000, 5)])
def test_same_bits_whatever_the_neighbours_and_blocks(backend, memory, rng, length, count):
    spec, length = CacheSpec("float16"), backend.size(length, 37)
    query_lens = [20, count, 1]
    sequences = random_sequences(rng, spec, [20, length, backend.size(5000, 50)], query_lens)
    query = memory.place(normal(rng, (sum(query_lens), 6, 32)))
    batched = on_device("attention_mass", query, *build_sequences(memory, rng, spec, sequences, query_lens))
    alone = on_device("attention_mass", query[20:-1], *build_sequences(memory, rng, spec, sequences[1:2], [count]))
    assert_same_bits(backend.get(alone)[0], backend.get(batched)[1, :, :length])


@pytest.mark.parametrize(("seq_lens", "query_lens"), [([], []), ([0], [0]), ([5, 0], [0, 0]), ([0, 0], [1, 20])])
def test_empty_steps(memory, rng, seq_lens, query_lens):
    check_mass(memory, *random_step(memory, rng, CacheSpec(), seq_lens, query_lens))
