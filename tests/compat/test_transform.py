"""The back ends' pieces that only other systems' operators reach."""

import numpy as np
import pytest
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory
from support.values import FLOATS, INPUT_FLOATS, assert_rows_close, normal, one_of, property_test, rngs

from numkv.core.formats import FLOAT32, UINT8
from numkv.core.operands import UNBOUNDED, Indices, Plane, Scoring, Sequences, Transform
from numkv.dispatch import backends


@property_test
def test_a_transform_is_its_formula_in_float32(backend, draw):
    rng, memory = draw(rngs), Memory(backend)
    shape = (*draw(one_of((5,), (19,), (2, 3))), draw(one_of(1, 3)), draw(one_of(1, 7, 16, 40)))
    given, stored = draw(one_of(*INPUT_FLOATS, "int32")), draw(one_of(*FLOATS, "int8", "uint8"))
    source = memory.place((30 * normal(rng, shape)).astype(given), draw(one_of(*INPUT_VIEWS)))
    arrays = [
        memory.place(normal(rng, [size if rng.random() < 0.6 else 1 for size in shape], draw(one_of(*FLOATS))))
        if rng.random() < 0.7
        else None
        for _ in range(3)
    ]
    tokens = int(np.prod(shape[:-2]))
    slots = np.where(rng.random(tokens) < 0.2, -1, rng.permutation(20)[:tokens])
    target = memory.place(np.zeros((5, 4, *shape[-2:]), stored), draw(one_of(*DESTINATION_VIEWS)))
    steps = Transform(*(each and each.device for each in arrays), factor=2.0, low=-150.0, high=90.0)
    backends[backend.device].transform(source.device, steps, target.device, Indices(slots))

    scale, bias, gain = (
        absent if each is None else each.host.astype(np.float32)
        for each, absent in zip(arrays, (1, -0.0, 1), strict=True)
    )
    exact = np.clip((source.host.astype(np.float32) * scale + bias) * gain * 2, -150, 90).reshape(tokens, *shape[-2:])
    if "int" in stored:
        exact = np.rint(exact).clip(-128, 127) + (128 if stored == "uint8" else 0)
    target.host[np.divmod(slots[slots >= 0], 4)] = exact[slots >= 0].astype(stored)
    memory.assert_equals_twins()


@pytest.mark.parametrize(("dtype", "offset"), [("int8", 0), ("uint8", 128)])
def test_ties_and_extremes_round_as_asked(backend, dtype, offset):
    values = [0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 126.5, 127.5, -127.5, 1e30, -np.inf, np.nan]
    source, target = backend.put(np.float32([[values]])), backend.put(np.zeros((1, 1, len(values)), dtype))
    for ties_away, expected in {
        False: [0, 2, 2, 0, -2, 0, 126, 127, -128, 127, -128, 0],
        True: [1, 2, 3, -1, -3, 0, 127, 127, -128, 127, -128, 0],
    }.items():
        backends[backend.device].transform(source, Transform(ties_away=ties_away), target, None)
        assert (backend.get(target)[0, 0].astype(int) - offset).tolist() == expected


def one_block_each(seq_lens, query_lens, offsets):
    firsts = np.cumsum(query_lens) - query_lens
    blocks = np.arange(len(seq_lens))
    return Sequences(blocks, blocks, *map(np.array, (seq_lens, query_lens, firsts, offsets)))


@pytest.mark.parametrize("dim", [20, 48])
def test_uint8_is_int8_plus_128_with_scales_for_each_sequence(backend, rng, dim):
    codes, scales = rng.integers(0, 256, (2, 2, 70, 2, dim), np.uint8), rng.uniform(0.005, 0.02, (2, 1, 1, 2, 2))
    planes = [Plane(backend.put(codes[i]), UINT8, backend.put(scales[i].astype(np.float32))) for i in (0, 1)]
    query, out = normal(rng, (21, 4, dim)), backend.put(np.zeros((21, 4, dim), np.float32))
    sequences, scoring = one_block_each([70, 9], [1, 20], [0, 0]), Scoring(0.2, right=UNBOUNDED)
    backends[backend.device].attend(backend.put(query), *planes, sequences, scoring, out, None)
    for b, (rows, length) in enumerate([(slice(1), 70), (slice(1, 21), 9)]):
        keys, values = ((codes[:, b, :length] - 128.0) * scales[:, 0, :, :, b, None]).repeat(2, axis=2)
        weights = np.exp(0.2 * np.einsum("thd,khd->thk", query[rows], keys))
        expected = np.einsum("thk,khd->thd", weights / weights.sum(-1, keepdims=True), values)
        assert_rows_close(backend.get(out)[rows], expected, 8e-3)


@pytest.mark.parametrize("softmax", [False, True])
def test_scores_take_every_option(backend, rng, softmax):
    query, keys, slopes, sinks = normal(rng, (12, 4, 20)), normal(rng, (3, 70, 2, 20)), *normal(rng, (2, 4))
    keys[1, 5:] = np.nan
    mask = np.where(rng.random((12, 4, 70)) < 0.8, normal(rng, (12, 4, 70)), np.float32(-np.inf))
    scoring = Scoring(0.3, 40, 2, 3.0, *map(backend.put, (slopes / 20, sinks, mask)))
    sequences, out = one_block_each([70, 5, 3], [9, 3, 0], [59, -3, 0]), backend.put(np.zeros((12, 4, 75), np.float32))
    plane = Plane(backend.put(keys), FLOAT32)
    backends[backend.device].attention_scores(
        backend.put(query), plane, sequences, scoring, None if softmax else -np.inf, out
    )

    owners, ahead = [0] * 9 + [1] * 3, np.arange(70) - np.r_[59:68, -3:0][:, None, None]
    scores = 3 * np.tanh(0.1 * np.einsum("thd,tkhd->thk", query, keys[owners].repeat(2, axis=2), dtype=float))
    scores += mask - slopes[:, None] / 20 * abs(ahead)
    expected = np.full((12, 4, 75), -np.inf)
    expected[..., :70] = np.where((ahead >= -40) & (ahead <= 2) & ~np.isnan(scores), scores, -np.inf)
    if softmax:
        expected = np.exp(expected) / (np.exp(expected).sum(-1) + np.exp(sinks))[..., None]
    np.testing.assert_allclose(backend.get(out), expected, rtol=1e-5, atol=2e-6)
