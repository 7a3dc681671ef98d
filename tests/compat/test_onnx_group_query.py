"""GroupQueryAttention against a live ONNX Runtime."""

import numpy as np
import pytest
from support import onnx_runtime
from support.compat import as_torch, assert_refused, gpu_reach, peak_bytes, placed
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory
from support.values import BFLOAT16, assert_rows_close, assert_same_bits, normal, one_of, property_test, rngs

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.compat.onnx import group_query_attention, lengths_from_mask

PHASES = ["prompt", "decode", "continuation", "chunks", "shared"]
FLIP = one_of(False, True)


def int32(values):
    return np.array(values, np.int32)


def random_call(draw, rng, phase, longest_past, dtype="float32"):
    """The arguments, and each sequence's real queries."""
    count = 1 if phase == "continuation" else draw(one_of(1, 2, 3))
    kv_heads, dim = draw(one_of(1, 2)), draw(one_of(16, 32, 48))
    heads = kv_heads * draw(one_of(1, 3, 4))
    tokens = 1 if phase in ("decode", "shared") else draw(one_of(2, 5, 19))
    queries = np.full(count, tokens)
    if phase in ("prompt", "chunks"):
        queries[1:] = rng.integers(phase == "prompt", tokens + 1, count - 1)
    lengths = queries + (0 if phase == "prompt" else rng.integers(1, longest_past, count))
    total = lengths.max() + (tokens if phase == "chunks" else 0)
    capacity = total + draw(one_of(0, 5)) if phase == "shared" or draw(FLIP) else total - tokens
    call = {
        "query": normal(rng, (count, tokens, heads * dim), dtype),
        "seqlens_k": int32(lengths - 1),
        "total_sequence_length": int32(total),
        "num_heads": heads,
        "kv_num_heads": kv_heads,
    }
    call["key"], call["value"] = normal(rng, (2, count, 0 if phase == "shared" else tokens, kv_heads * dim), dtype)
    call["past_key"], call["past_value"] = normal(rng, (2, count, kv_heads, capacity, dim), dtype)
    if phase != "shared" and draw(FLIP):
        call["query"] = np.concatenate([call["query"], call.pop("key"), call.pop("value")], axis=2)
    if phase == "chunks":
        call["query_seqlens"] = int32(queries)
    if draw(FLIP):
        tables = numkv.rope_tables(draw(one_of(16, dim)), total + 9)
        call |= {"cos_cache": tables[0].astype(dtype), "sin_cache": tables[1].astype(dtype)}
        call |= {"do_rotary": 1, "rotary_interleaved": draw(one_of(0, 1))}
        if draw(FLIP):
            call["position_ids"] = rng.integers(0, 9, (count, tokens))
    if draw(FLIP):
        call["head_sink"] = normal(rng, (heads,), dtype)
    call |= {"smooth_softmax": draw(one_of(0, 1)), "softcap": draw(one_of(0.0, 3.0)), "scale": draw(one_of(0.0, 0.3))}
    return call, queries


def add_visibility(draw, rng, call):
    (count, tokens, _), total = call["query"].shape, call["total_sequence_length"]
    call["local_window_size"] = draw(one_of(-1, -1, 0, 1, 4))
    if call["local_window_size"] < 0 and "query_seqlens" not in call:
        call["causal"] = draw(one_of(0, 1))
    if draw(FLIP):
        shape = draw(one_of(1, count)), draw(one_of(1, call["num_heads"])), tokens, total
        call["attention_bias"] = normal(rng, shape, call["query"].dtype)


def compare(backend, draw, call, queries, held, tolerance=2e-5):
    """`held` is how many rows of each sequence's present are specified."""
    memory, in_place = Memory(backend), held.max() <= call["past_key"].shape[2] and draw(FLIP)
    twins = {}
    for name, array in call.items():
        if isinstance(array, np.ndarray) and array.ndim:
            views = DESTINATION_VIEWS if name.startswith("past") else [v for v in INPUT_VIEWS if v != "broadcast"]
            twins[name] = memory.place(array, draw(one_of(*views)))
    expected = onnx_runtime.group_query_attention(**call)
    results = group_query_attention(**call | {name: x.device for name, x in twins.items()}, in_place=in_place)
    assert len(results) == len(expected)

    out, real = backend.get(results[0]), np.arange(call["query"].shape[1]) < queries[:, None]
    assert (out.shape, out.dtype) == (expected[0].shape, expected[0].dtype)
    np.testing.assert_allclose(out[real], expected[0][real], rtol=tolerance, atol=tolerance)
    assert not out[~real].any()
    for name, result, wanted in zip(("past_key", "past_value"), results[1:], expected[1:], strict=False):
        present = backend.get(result)
        assert result is twins[name].device if in_place else present.shape == wanted.shape
        for b, rows in enumerate(held):
            close = {"atol": 0} if present.dtype == np.int8 else {"rtol": tolerance, "atol": tolerance}
            np.testing.assert_allclose(present[b, :, :rows], wanted[b, :, :rows], strict=True, **close)
            if in_place:
                twins[name].host[b, :, :rows] = present[b, :, :rows]
    if call.get("qk_output"):
        scores, wanted = (each.transpose(0, 2, 1, 3) for each in (backend.get(results[3]), expected[3]))
        np.testing.assert_allclose(scores[real], wanted[real], rtol=tolerance, atol=tolerance, strict=True)
        assert not scores[~real].any()
    memory.assert_equals_twins()


@pytest.mark.parametrize("phase", PHASES)
@property_test
def test_it_equals_onnx_runtime(backend, draw, phase):
    rng, dtype = draw(rngs), draw(one_of("float32", "float32", "float16"))
    call, queries = random_call(draw, rng, phase, backend.size(300, 30), dtype)
    add_visibility(draw, rng, call)
    call["qk_output"] = draw(one_of(0, 1, 2))
    compare(backend, draw, call, queries, call["seqlens_k"] + 1, 2e-5 if dtype == "float32" else 5e-3)


@property_test
def test_an_int8_cache_equals_onnx_runtimes(backend, draw):
    rng, kind = draw(rngs), draw(one_of("PER_TENSOR", "PER_CHANNEL"))
    call, queries = random_call(draw, rng, draw(one_of(*PHASES)), 30)
    add_visibility(draw, rng, call)
    _, heads, _, dim = shape = call["past_key"].shape
    for side, name in ("k", "past_key"), ("v", "past_value"):
        call[name], call[f"{side}_quant_type"] = rng.integers(-128, 128, shape, np.int8), kind
        call[f"{side}_scale"] = rng.uniform(0.01, 0.02, 1 if kind == "PER_TENSOR" else (1, heads, 1, dim)).astype("f")
    compare(backend, draw, call | {"kv_cache_bit_width": 8}, queries, call["seqlens_k"] + 1, 8e-3)


@property_test
def test_a_sliding_window_cache_equals_onnx_runtimes(backend, draw):
    rng, window = draw(rngs), draw(one_of(1, 4, 9))
    call, queries = random_call(draw, rng, draw(one_of(*PHASES[:4])), 30)
    (count, heads, _, dim), capacity, held = call["past_key"].shape, window + draw(one_of(0, 3)), call["seqlens_k"] + 1
    call["past_key"], call["past_value"] = normal(rng, (2, count, heads, capacity, dim))
    if queries.min() < queries.max():
        call["query_seqlens"] = int32(queries)  # with this cache, ONNX Runtime needs them even for a first prompt
    while (held > capacity).any():
        held[held > capacity] -= capacity - window + 1
    compare(backend, draw, call | {"local_window_size": window, "sliding_window_cache": 1}, queries, held)


def decode_call(dtype="float32", capacity=8):
    rng = np.random.default_rng(0)
    cos, sin = numkv.rope_tables(16, capacity)
    return {
        **{name: normal(rng, (2, 1, size), dtype) for name, size in (("query", 64), ("key", 32), ("value", 32))},
        **{name: normal(rng, (2, 2, capacity, 16), dtype) for name in ("past_key", "past_value")},
        **{"seqlens_k": int32([2, 5]), "total_sequence_length": 6, "cos_cache": cos, "sin_cache": sin},
        **{"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "in_place": True},
    }


def test_a_padded_batch_generates_what_each_prompt_does_alone(backend, rng):
    def generate(prompts, mask, tokens):
        past, outputs = [None, None], []
        for packed in prompts, *tokens:
            out, *past = group_query_attention(
                backend.put(packed), None, None, *past, *lengths_from_mask(mask), num_heads=2, kv_num_heads=1
            )
            outputs.append(backend.get(out))
            mask = np.pad(mask, ((0, 0), (1, 0)), constant_values=1)
        return np.concatenate(outputs[1:], axis=1)

    prompts, tokens = normal(rng, (2, 5, 32)), normal(rng, (2, 2, 1, 32))
    prompts[1, 2:] = np.nan
    together = generate(prompts, np.arange(5) < [[5], [2]], tokens)
    assert_same_bits(together[1:], generate(prompts[1:, :2], [[1, 1]], tokens[:, 1:]))


def test_rows_outside_a_sequence_or_its_window_may_hold_anything(backend):
    call = decode_call() | {"local_window_size": 2, "qk_output": 2}
    clean = group_query_attention(**placed(backend, call))
    for name in "past_key", "past_value":
        call[name][0, :, [0, *range(2, 8)]] = call[name][1, :, [*range(4), *range(5, 8)]] = np.nan
    spoiled = group_query_attention(**placed(backend, call))
    for output in 0, 3:
        assert_same_bits(backend.get(spoiled[output]), backend.get(clean[output]))


def test_a_float8_cache_holds_scaled_saturated_tokens_beside_an_unquantised_one(backend):
    call = decode_call() | {"do_rotary": 0, "in_place": False}
    call["value"][0, 0, 0] = 1000
    stored = {"past_value": call["past_value"].astype("float8_e4m3fn"), "v_scale": [0.5], "v_quant_type": "PER_TENSOR"}
    out, keys, values = map(backend.get, group_query_attention(**placed(backend, call | stored)))
    assert_same_bits(values[0, :, 2], (2 * call["value"][0]).clip(-448, 448).reshape(2, 16).astype(values.dtype))
    expected = numkv.reference.attention(call["query"].reshape(2, 4, 1, 16), keys, values.astype("f") / 2, [3, 6])
    assert_rows_close(out.reshape(expected.shape), expected, 8e-3)


def test_torch_tensors_in_bfloat16_are_updated_in_place():
    call = decode_call(BFLOAT16)
    tensors, wide = as_torch(call), {name: x.astype("f") for name, x in call.items() if getattr(x, "ndim", 0) > 2}
    out, present, _ = group_query_attention(**tensors)
    wide |= {"total_sequence_length": int32(6)}
    expected = onnx_runtime.group_query_attention(**{k: v for k, v in (call | wide).items() if k != "in_place"})
    assert present is tensors["past_key"]
    assert out.dtype == BFLOAT16
    assert_rows_close(out, expected[0], 8e-3)
    np.testing.assert_allclose(present.float().numpy()[1, :, :6], expected[1][1, :, :6], rtol=2**-8)


@pytest.mark.parametrize(("evicts", "most"), [(False, 2**16), (True, 2**18)], ids=["appending", "evicting"])
def test_an_in_place_decode_allocates_nothing_that_grows_with_the_cache(evicts, most):
    def decode(capacity):
        call = decode_call("float16", capacity) | {"total_sequence_length": capacity}
        if evicts:
            call |= {"sliding_window_cache": 1, "local_window_size": capacity, "do_rotary": 0}
        earlier, later = (call | {"seqlens_k": int32([3, capacity - left + 2 * evicts])} for left in (2, 1))
        return peak_bytes(lambda: group_query_attention(**earlier), lambda: group_query_attention(**later))

    assert decode(2**16) < decode(2**13) + 4096 < most


@pytest.mark.parametrize("in_place", [False, True])
def test_a_long_sliding_window_cache_evicts_as_onnx_runtimes_does(in_place):
    call = decode_call(capacity=602) | {"sliding_window_cache": 1, "local_window_size": 600, "do_rotary": 0}
    call |= {"seqlens_k": int32([601, 605]), "total_sequence_length": int32(606)}  # only the second evicts
    del call["in_place"], call["cos_cache"], call["sin_cache"]
    expected, results = onnx_runtime.group_query_attention(**call), group_query_attention(**call, in_place=in_place)
    np.testing.assert_allclose(results[0], expected[0], atol=2e-5)
    for present, wanted in zip(results[1:], expected[1:], strict=True):
        assert_same_bits(present[0], wanted[0])
        assert_same_bits(present[1, :, :600], wanted[1, :, :600])


def test_layers_that_share_a_step_keep_their_own_arrays_and_options(rng):
    layers = [{}, {"scale": 0.1}, {"softcap": 1.0}, {"local_window_size": 2}, {"smooth_softmax": 1}, {"causal": 0}]
    arrays = {"head_sink": (4,), "attention_bias": (2, 1, 1, 6)}
    for options in 2 * [*layers, *({name: np.empty(shape, "f")} for name, shape in arrays.items())]:
        call = decode_call() | options | {"total_sequence_length": int32(6)}
        call |= {name: normal(rng, x.shape) for name, x in call.items() if getattr(x, "dtype", None) == np.float32}
        expected = onnx_runtime.group_query_attention(**{name: x for name, x in call.items() if name != "in_place"})
        np.testing.assert_allclose(group_query_attention(**call)[0], expected[0], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)])
def test_lengths_may_have_a_second_axis(shape):
    reshaped = decode_call() | {"seqlens_k": int32([2, 5]).reshape(shape)}
    assert_same_bits(group_query_attention(**reshaped)[0], group_query_attention(**decode_call())[0])


@pytest.mark.cuda
@pytest.mark.parametrize(("arg", "longest", "last"), [("seqlens_k", 6, [2, 5]), ("query", 2, [0, 0])])
def test_what_is_too_long_for_a_gpu_is_refused_before_the_write(cuda, arg, longest, last):
    with gpu_reach(longest):
        assert_refused(cuda, group_query_attention, decode_call() | {"seqlens_k": last}, arg, BoundsError)


def test_bad_arguments_are_refused_by_name(backend):
    valid, floats = decode_call(), lambda *shape: np.ones(shape, np.float32)
    frozen, codes = np.broadcast_to(floats(), (2, 2, 8, 16)), np.zeros((2, 2, 8, 16), np.int8)
    int8 = {"past_key": codes, "k_quant_type": "PER_TENSOR", "k_scale": floats(1)}
    chunk = {"query": floats(2, 2, 128), "key": None, "value": None}
    for arg, value, error, more in [
        ("query", floats(2, 1, 63), ShapeError, {}),
        ("query", np.ones((2, 1, 64)), DTypeError, {}),
        ("key", floats(2, 2, 32), ShapeError, {}),
        ("value", None, InvalidArgumentError, {}),
        ("value", floats(2, 1, 32).astype(np.float16), DTypeError, {}),
        ("past_key", codes, DTypeError, {}),
        ("past_value", floats(2, 2, 7, 16), ShapeError, {}),
        ("past_value", frozen, InvalidArgumentError, {}),
        ("in_place", True, InvalidArgumentError, {"past_key": None, "past_value": None}),
        *(("seqlens_k", last, BoundsError, {}) for last in ([2, 8], [2, -2], [2, 2**63], int32([2, 2**31 - 1]))),
        ("seqlens_k", [2, 9], BoundsError, {"in_place": False, "total_sequence_length": 10}),
        ("seqlens_k", [0, 5], BoundsError, {"total_sequence_length": 1}),
        ("seqlens_k", [2], ShapeError, {}),
        ("seqlens_k", None, DTypeError, {}),
        ("total_sequence_length", int32([6, 6]), ShapeError, {}),
        ("total_sequence_length", 5, BoundsError, {"qk_output": 1}),
        ("total_sequence_length", 2**62, BoundsError, {"in_place": False}),
        ("query_seqlens", None, InvalidArgumentError, chunk),
        ("query_seqlens", [1, 2], BoundsError, {}),
        ("query_seqlens", [2, 2], BoundsError, chunk | {"seqlens_k": [0, 5]}),
        ("cos_cache", None, InvalidArgumentError, {}),
        ("cos_cache", floats(5, 8), BoundsError, {"sin_cache": floats(5, 8)}),
        ("cos_cache", floats(8, 9), ShapeError, {"sin_cache": floats(8, 9)}),
        *(("position_ids", ids, BoundsError, {}) for ids in ([[0], [8]], [[-1], [0]])),
        ("position_ids", [[7, 0], [0, 1]], BoundsError, chunk | {"seqlens_k": [1, 0], "total_sequence_length": 2}),
        *(("attention_bias", floats(*shape), ShapeError, {}) for shape in ((1, 1, 1, 5), (1, 2, 1, 6))),
        ("head_sink", floats(2), ShapeError, {}),
        ("head_sink", [0, 0, 0, np.nan], InvalidArgumentError, {}),
        ("k_scale", floats(1), InvalidArgumentError, {}),
        *(("k_scale", scale, InvalidArgumentError, int8) for scale in (None, [0], [np.nan], [-1], floats(2))),
        ("num_heads", 3, ShapeError, {}),
        ("local_window_size", 2, InvalidArgumentError, {"causal": 0}),
        ("local_window_size", 9, BoundsError, {"sliding_window_cache": 1}),
        ("sliding_window_cache", 1, InvalidArgumentError, {"local_window_size": 2, "qk_output": 1}),
        ("q_norm_weight", floats(16), InvalidArgumentError, {}),
        ("k_norm_weight", floats(16), InvalidArgumentError, {}),
        ("kv_cache_bit_width", 4, InvalidArgumentError, {}),
        ("smooth_softmax", 2, InvalidArgumentError, {}),
        ("v_quant_type", "PER_TOKEN", InvalidArgumentError, {}),
    ]:
        assert_refused(backend, group_query_attention, valid | more | {arg: value}, arg, error)


def test_a_past_that_shares_memory_is_refused_in_place(backend):
    call = placed(backend, decode_call())
    for alias in {"past_value": call["past_key"]}, {"key": call["past_key"][:, 0, :2].reshape(2, 1, 32)}:
        with pytest.raises(OverlapError):
            group_query_attention(**call | alias)
    assert_same_bits(backend.get(call["past_key"]), decode_call()["past_key"])


@pytest.mark.parametrize(("count", "tokens"), [(0, 3), (2, 0), (2, 3)])
def test_sequences_may_be_empty(backend, count, tokens):
    packed = backend.put(np.ones((count, tokens, 24), np.float32))
    lengths = lengths_from_mask(np.zeros((count, tokens), bool))
    out, keys, _ = group_query_attention(packed, None, None, None, None, *lengths, num_heads=1, kv_num_heads=1)
    assert_same_bits(backend.get(out), np.zeros((count, tokens, 8), np.float32))
    assert_same_bits(backend.get(keys), np.zeros((count, 1, tokens, 8), np.float32))


def test_a_mask_gives_lengths_only_if_it_is_padded_on_the_right(backend):
    last, total = lengths_from_mask(backend.put(np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]])))
    assert_same_bits(last, int32([2, 0, -1]))
    assert_same_bits(total, int32(3))
    for mask, message in [
        ([[1, 1, 1], [0, 1, 1]], r"attention_mask\[1\] has left padding"),
        ([[1, 0, 1]], "a gap"),
        ([[0.0, -np.inf]], "must be 0 or 1"),
        ([1, 1], "2 axes"),
        ([[1, 1], [1]], "different lengths"),
        ([["1"]], "dtype"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            lengths_from_mask(mask)
