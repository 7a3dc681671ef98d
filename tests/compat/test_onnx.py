"""ONNX's own operators: the conformance cases, its reference on other inputs, and refusals."""

import functools
import importlib

import ml_dtypes
import numpy as np
import pytest
from support.compat import assert_refused, peak_bytes, placed
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory
from support.values import assert_same_bits, normal, one_of, property_test, random_bits, rngs

from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.compat import onnx as compat

onnx = pytest.importorskip("onnx")
_compute_attention = pytest.importorskip("onnx.reference.ops.op_attention")._compute_attention
rotary_embedding = pytest.importorskip("onnx.reference.ops.op_rotary_embedding").rotary_embedding

OPERATORS = {
    "Attention": compat.attention,
    "TensorScatter": compat.tensor_scatter,
    "RotaryEmbedding": compat.rotary_embedding,
}


@functools.cache
def conformance_cases():
    """Importing an operator's module registers its cases. The public loader would build those of every operator."""
    cases = importlib.import_module("onnx.backend.test.case.node")
    for name in OPERATORS:
        importlib.import_module(f"{cases.__name__}.{name.lower()}")
    return [case for case in cases._NodeTestCases if "_expanded" not in case.name]


def check_case(backend, case):
    (node,), (inputs, outputs) = case.model.graph.node, map(iter, case.data_sets[0])
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    attributes |= {"return_qk": True} if len(node.output) == 4 else {}
    arguments = [backend.put(next(inputs)) if name else None for name in node.input]
    results = OPERATORS[node.op_type](*arguments, **attributes)
    for result in (result for name, result in zip(node.output, results[: len(node.output)], strict=True) if name):
        actual, expected = backend.get(result), next(outputs)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
        # Expected values of 16 bits were also computed in 16 bits, so they are off by a few units in the last place.
        rtol = case.rtol if expected.itemsize > 2 else 3 * float(ml_dtypes.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize(("operator", "count"), [("Attention", 93), ("RotaryEmbedding", 8), ("TensorScatter", 3)])
def test_conformance(backend, operator, count):
    cases = [case for case in conformance_cases() if case.model.graph.node[0].op_type == operator]
    assert len(cases) == count
    for case in cases:
        check_case(backend, case)


@property_test
def test_attention_equals_the_onnx_reference_on_any_views(backend, draw):
    rng, memory = draw(rngs), Memory(backend)
    count, kv_heads, group = draw(one_of(1, 2)), draw(one_of(1, 2)), draw(one_of(1, 3))
    tokens, keys, dim, value_dim = (draw(one_of(*sizes)) for sizes in ((1, 5, 23), (1, 9, 70), (8, 32), (5, 32)))
    heads, cache = kv_heads * group, draw(one_of(None, "past", "nonpad"))
    past = draw(one_of(0, 3, backend.size(300, 20))) if cache == "past" else 0
    shapes = {"Q": (heads, tokens, dim), "K": (kv_heads, keys, dim), "V": (kv_heads, keys, value_dim)}
    inputs = {name: normal(rng, (count, *shape)) for name, shape in shapes.items()}
    options = {name: draw(one_of(-1, -1, 0, 4)) for name in ("left_window_size", "right_window_size")}
    options |= {"is_causal": draw(one_of(0, 1)), "qk_matmul_output_mode": draw(one_of(0, 1, 2, 3))}
    options["softcap"] = draw(one_of(0.0, 2.0)) if options["qk_matmul_output_mode"] else 0.0
    if draw(one_of(False, True)):
        inputs = {name: x.transpose(0, 2, 1, 3).reshape(count, x.shape[2], -1) for name, x in inputs.items()}
        options |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    if cache == "past":
        inputs["past_key"], inputs["past_value"] = (normal(rng, (count, kv_heads, past, d)) for d in (dim, value_dim))
    if cache == "nonpad":
        inputs["nonpad_kv_seqlen"] = rng.integers(0, keys + 1, count)
    if kind := draw(one_of(None, "bool", "float")):
        shape = (*draw(one_of((), (heads,), (count, 1))), tokens, rng.integers(1, past + keys + 1))
        inputs["attn_mask"] = rng.random(shape) < 0.7 if kind == "bool" else normal(rng, shape)
    twins = {name: memory.place(x, draw(one_of(*INPUT_VIEWS))) for name, x in inputs.items()}

    results = compat.attention(**{name: x.device for name, x in twins.items()}, **options, return_qk=True)
    expected = _compute_attention(**{name: x.host for name, x in twins.items()}, **options)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(backend.get(result), wanted, rtol=1e-5, atol=1e-5, strict=True)
    memory.assert_equals_twins()


def test_the_first_qk_mode_comes_before_the_softcap(backend):
    rows = backend.put(np.full((1, 1, 1, 4), 3, np.float32))
    assert backend.get(compat.attention(rows, rows, rows, softcap=1.0, return_qk=True)[3]).item() == 18


@pytest.mark.parametrize(("count", "tokens", "keys"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_attention(backend, count, tokens, keys):
    query, key = (backend.put(np.ones((count, 2, size, 4), np.float32)) for size in (tokens, keys))
    out, present, _, scores = compat.attention(query, key, key, None, key, key, return_qk=True)
    assert_same_bits(backend.get(out), np.zeros(query.shape, np.float32))
    assert (present.shape, scores.shape) == ((count, 2, 2 * keys, 4), (count, 2, tokens, 2 * keys))


@property_test
def test_tensor_scatter_copies_bits_along_any_axis(backend, draw):
    rng, memory, shape = draw(rngs), Memory(backend), draw(one_of((2, 5), (3, 4, 5), (2, 2, 4, 8), (2, 2, 3, 2, 3)))
    axis, dtype = rng.integers(1, len(shape)), draw(one_of("float16", "int64", "bool", "bfloat16"))
    mode, in_place, capacity = draw(one_of("linear", "circular")), draw(one_of(False, True)), shape[axis]
    tokens = rng.integers(0, capacity + 1)
    starts = rng.integers(0, capacity - tokens + 1 if mode == "linear" else 2**62, shape[0])
    past = memory.place(random_bits(rng, shape, dtype), draw(one_of(*DESTINATION_VIEWS if in_place else INPUT_VIEWS)))
    new = random_bits(rng, (*shape[:axis], tokens, *shape[axis + 1 :]), dtype)
    update = memory.place(new, draw(one_of(*INPUT_VIEWS)))

    options = {"axis": axis - draw(one_of(0, len(shape))), "mode": mode, "in_place": in_place}
    (present,) = compat.tensor_scatter(past.device, update.device, starts, **options)
    expected = past.host if in_place else past.host.copy()
    for b, start in enumerate(starts):
        rows = (start + np.arange(tokens)) % capacity
        np.moveaxis(expected, axis, 1)[b, rows] = np.moveaxis(update.host, axis, 1)[b]
    assert (present is past.device) == in_place
    assert_same_bits(backend.get(present), expected)
    memory.assert_equals_twins()


@property_test
def test_rotary_embedding_equals_the_onnx_reference_on_any_views(backend, draw):
    rng, memory, rotated, flat = draw(rngs), Memory(backend), draw(one_of(0, 6, 16)), draw(one_of(False, True))
    options = {"interleaved": draw(one_of(0, 1)), "rotary_embedding_dim": rotated, "num_heads": 3 * flat}
    count, has_ids = draw(one_of(1, 2)), draw(one_of(False, True))
    tables = normal(rng, (2, *((9,) if has_ids else (count, 5)), (rotated or 32) // 2))
    inputs = [normal(rng, (2, 5, 96) if flat else (2, 3, 5, 32)), *tables, *[rng.integers(0, 9, (count, 5))] * has_ids]
    twins = [memory.place(x, draw(one_of(*INPUT_VIEWS))) for x in inputs]
    (result,) = compat.rotary_embedding(*(x.device for x in twins), **options)
    expected = rotary_embedding(*(x.host for x in twins), **options)
    np.testing.assert_allclose(backend.get(result), expected, atol=1e-6, rtol=1e-6, strict=True)
    memory.assert_equals_twins()


def test_decoding_on_an_external_cache_allocates_nothing_that_grows_with_it():
    def decode(capacity):
        cache, token = np.zeros((2, 2, capacity, 32), np.float16), np.ones((2, 2, 1, 32), np.float16)

        def step(length):
            compat.tensor_scatter(cache, token, [length - 1, 7], in_place=True)
            compat.attention(token, cache, cache, None, None, None, [length, 8], is_causal=1)

        return peak_bytes(lambda: step(capacity - 1), lambda: step(capacity))

    assert decode(2**17) < decode(2**13) + 4096 < 2**16


def floats(*shape):
    return np.ones(shape, np.float32)


ATTENTION = {"Q": floats(2, 4, 3, 8), "K": floats(2, 2, 5, 8), "V": floats(2, 2, 5, 6)}
PAST = {"past_key": floats(2, 2, 1, 8), "past_value": floats(2, 2, 1, 6)}
SCATTER = {"past_cache": np.zeros((2, 8, 4), np.float32), "update": floats(2, 2, 4), "in_place": True}
ROTARY = {"X": floats(2, 3, 2, 8), "cos_cache": floats(5, 4), "sin_cache": floats(5, 4), "position_ids": [[0, 4]]}
FAULTS = [
    *(
        (compat.attention, ATTENTION | more, arg, value, error)
        for arg, value, error, more in [
            ("Q", floats(4, 8), ShapeError, {}),
            ("Q", floats(2, 3, 3, 8), ShapeError, {}),
            ("Q", np.ones((2, 4, 3, 8), np.int32), DTypeError, {}),
            ("K", floats(2, 2, 5, 7), ShapeError, {}),
            ("K", floats(2, 5, 16), ShapeError, {}),
            ("K", np.ones((2, 2, 5, 8)), DTypeError, {}),
            ("V", floats(2, 2, 4, 6), ShapeError, {}),
            ("q_num_heads", 2, ShapeError, {}),
            ("q_num_heads", None, InvalidArgumentError, {"Q": floats(2, 3, 32)}),
            ("attn_mask", floats(3, 6), ShapeError, {}),
            ("attn_mask", floats(2, 3, 5), ShapeError, {}),
            ("attn_mask", np.ones((3, 5), np.int64), DTypeError, {}),
            ("past_value", None, InvalidArgumentError, PAST),
            ("past_value", floats(2, 2, 2, 6), ShapeError, PAST),
            ("past_key", PAST["past_key"].astype(np.float16), DTypeError, PAST),
            ("nonpad_kv_seqlen", [5, 5], InvalidArgumentError, PAST),
            ("nonpad_kv_seqlen", [5, 6], BoundsError, {}),
            ("softcap", -1.0, InvalidArgumentError, {}),
            ("left_window_size", -2, BoundsError, {}),
            ("is_causal", 2, DTypeError, {}),
            ("softmax_precision", 7, InvalidArgumentError, {}),
            ("qk_matmul_output_mode", 4, InvalidArgumentError, {}),
        ]
    ),
    *(
        (compat.tensor_scatter, SCATTER, *fault)
        for fault in [
            *(("write_indices", starts, BoundsError) for starts in ([0, 7], [0, -1], [0, 2**63 - 1], [0, 2**70])),
            ("write_indices", [0], ShapeError),
            ("update", floats(2, 9, 4), BoundsError),
            ("update", floats(2, 2, 3), ShapeError),
            ("update", floats(2), ShapeError),
            ("update", np.ones((2, 2, 4)), DTypeError),
            *(("axis", axis, BoundsError) for axis in (0, -3, 3)),
            ("mode", "ring", InvalidArgumentError),
        ]
    ),
    *(
        (compat.rotary_embedding, ROTARY, *fault)
        for fault in [
            *(("position_ids", ids, BoundsError) for ids in ([[0, 5]], [[0, -1]])),
            *(("position_ids", ids, ShapeError) for ids in ([0, 1], [[0, 1], [2]], [[0, 1]] * 3)),
            ("position_ids", floats(2, 2), DTypeError),
            ("sin_cache", floats(4, 4), ShapeError),
            ("X", floats(2, 3, 2, 7), ShapeError),
            ("num_heads", 2, ShapeError),
            *(("rotary_embedding_dim", size, ShapeError) for size in (3, 10)),
        ]
    ),
]


def test_bad_arguments_are_refused_by_name(backend):
    for operator, valid, arg, value, error in FAULTS:
        assert_refused(backend, operator, valid | {arg: value}, arg, error)


def test_an_update_from_the_cache_itself_is_refused_only_in_place(backend):
    cache = placed(backend, {"cache": np.arange(8.0).reshape(2, 4)})["cache"]
    with pytest.raises(OverlapError, match="update"):
        compat.tensor_scatter(cache, cache[:, 1:3], axis=1, in_place=True)
    assert backend.get(compat.tensor_scatter(cache, cache[:, 1:3], axis=1)[0]).tolist() == [[1, 2, 2, 3], [5, 6, 6, 7]]
