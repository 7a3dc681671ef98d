"""Paddle's block attention against an independent reading of its specification."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from support import paddle_reference
from support.compat import as_torch, assert_refused, gpu_reach, peak_bytes, placed
from support.guarded import DESTINATION_VIEWS, Memory
from support.paddle_calls import SCALES, mixed_call, model, packing, rope
from support.values import (
    ACCURACY,
    FLOATS,
    QUANTISED_ACCURACY,
    assert_rows_close,
    assert_same_bits,
    normal,
    one_of,
    property_test,
    rngs,
)

from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from numkv.compat.paddle import blha_get_max_len, block_multihead_attention

FLIP = one_of(False, True)
COMPUTE_NAMES = {dtype: name for name, dtype in paddle_reference.COMPUTE_DTYPES.items()}


def random_options(draw, rng, count, heads, kv_heads, dim, dtype):
    call, width = {}, (heads + 2 * kv_heads) * dim
    if draw(FLIP):
        call |= rope(dim, draw(FLIP))
    if draw(FLIP):
        call["pre_key_cache"], call["pre_value_cache"] = normal(
            rng, (2, count, kv_heads, draw(one_of(1, 6)), dim), dtype
        )
    for name, rows in ("mask", 32), ("tgt_mask", 1):
        if draw(FLIP):
            call[name] = normal(rng, (count, draw(one_of(1, heads)), rows, 48), dtype)
            call[name][..., 1:][rng.random(call[name][..., 1:].shape) < 0.2] = -np.inf
    if draw(FLIP):
        call["qkv_bias"] = normal(rng, (width,), dtype)
    if draw(FLIP):
        call |= {
            "qkv_out_scale": rng.uniform(0.5e-3, 1e-3, width).astype(np.float32),
            "compute_dtype": COMPUTE_NAMES[dtype],
        }
    if draw(FLIP):
        call["out_shift"], call["out_smooth"] = normal(rng, (2, heads * dim), dtype)
    call["quant_min_bound"], call["quant_max_bound"] = draw(one_of((-127.0, 127.0), (-128, 127), (-60, 70)))
    return call | {"quant_round_type": draw(one_of(0, 1)), "out_scale": draw(one_of(-1, -1, 0.4))}


def check_call(memory, call, dtype):
    """Run both readings on twins, compare all that they give and change, and leave the twins equal."""
    on_device, on_host = ({name: getattr(x, side, x) for name, x in call.items()} for side in ("device", "host"))
    out, *aliases = block_multihead_attention(**on_device)
    assert [id(each) for each in aliases] == [id(on_device[name]) for name in ("qkv", "key_cache", "value_cache")]
    out, expected = memory.backend.get(out), paddle_reference.block_multihead_attention(**on_host)
    unit, stored = float(ml_dtypes.finfo(dtype).eps), on_host["key_cache"].dtype
    # Float32 arithmetic may round a rotated query or key the other way, which the promised accuracy leaves out.
    tolerance = max(ACCURACY[dtype], QUANTISED_ACCURACY * (stored == np.uint8)) + unit
    if on_host.get("out_scale", -1) > 0:
        assert out.dtype == np.int8
        np.testing.assert_allclose(out, expected, rtol=0, atol=0.5 + 2 * 127 * tolerance)
    else:
        assert out.dtype == dtype
        assert_rows_close(out, expected, tolerance)
    for name in {"qkv", "key_cache", "value_cache", *SCALES} & set(call):
        actual, wanted = call[name].get().astype(float), call[name].host.astype(float)
        if call[name].host.dtype == np.uint8:
            assert abs(actual - wanted).max() <= 1
            assert (actual != wanted).mean() < 0.002
        else:
            np.testing.assert_allclose(
                actual, wanted, rtol=2 * unit, atol=0 if name in SCALES else 4 * unit, err_msg=name
            )
        call[name].accept()
    memory.assert_equals_twins()


def twins(memory, call, view=lambda: "contiguous"):
    return {name: memory.place(x, view()) if isinstance(x, np.ndarray) else x for name, x in call.items()}


@pytest.mark.parametrize("cache", ["float", "static", "dynamic"])
@property_test
def test_steps_of_prefill_decode_and_idle_sequences(backend, draw, cache):
    rng, memory, dtype = draw(rngs), Memory(backend), draw(one_of(*FLOATS))
    count, kv_heads, dim = draw(one_of(1, 3, 4)), draw(one_of(1, 2)), draw(one_of(10, 32, 64))
    heads = kv_heads * draw(one_of(1, 4))
    layer = model(rng, count, cache, dtype, kv_heads, dim, draw(one_of(3, 16)))
    layer |= random_options(draw, rng, count, heads, kv_heads, dim, dtype)
    layer, held = twins(memory, layer, lambda: draw(one_of(*DESTINATION_VIEWS))), np.zeros(count, int)
    for number in range(3):
        starts = rng.random(count) < np.where(held > 0, 0.2, 0.6)
        starts[0] = number == 0
        prompts, cached = np.where(starts, rng.integers(1, 20, count), 0), np.where(starts, 0, held)
        idle = [b for b in range(1, count) if not starts[b] and rng.random() < 0.3]
        step = packing(prompts, cached, idle=idle)
        held = cached + step["seq_lens_this_time"][:, 0]
        qkv = normal(rng, (len(step["padding_offsets"]), (heads + 2 * kv_heads) * dim), dtype)
        step["qkv"] = (1000 * qkv.astype(float)).astype(np.int32) if "qkv_out_scale" in layer else qkv
        if draw(FLIP):
            step["max_enc_len_this_time"], step["max_dec_len_this_time"] = blha_get_max_len(prompts, cached, held)
        call = layer | twins(memory, step, lambda: draw(one_of(*DESTINATION_VIEWS)))
        check_call(memory, call, dtype)


@pytest.mark.parametrize(("heads", "dim"), [(2, 128), (36, 16)])
def test_long_sequences_that_are_split_keep_their_own_scales(memory, rng, heads, dim):
    length = memory.backend.size(1100, 530)
    call = model(rng, 3, "dynamic", kv_heads=1, dim=dim, block_size=64, length=length + 1)
    for name in "key_cache", "value_cache":
        call[name][:] = rng.integers(0, 256, call[name].shape)
    for name, scale in zip(SCALES, (50, 50, 0.02, 0.02), strict=True):
        call[name][:] = scale * rng.uniform(0.5, 1.5, call[name].shape)
    call |= packing([0, 0, 0], [70, 0, length]) | {"qkv": normal(rng, (2, (heads + 2) * dim), "float16")}
    check_call(memory, twins(memory, call), "float16")


@pytest.mark.parametrize("skipped", ["max_enc_len_this_time", "max_dec_len_this_time"])
def test_a_maximum_length_of_zero_skips_its_phase(memory, skipped):
    check_call(memory, twins(memory, mixed_call("dynamic") | {skipped: np.zeros(1, np.int32)}), "float16")


@pytest.mark.parametrize(
    ("encoder", "this_time"), [(1, 1), (5, 1), (5, 5)], ids=["one array for both", "old prompts", "both old"]
)
def test_a_decode_that_skips_the_prefill_may_reuse_its_lengths(memory, rng, encoder, this_time):
    call = mixed_call() | packing([0, 0, 0], [5, 0, 6]) | {"qkv": normal(rng, (2, 128), "float16")}
    call["seq_lens_encoder"][:], call["seq_lens_this_time"][::2] = encoder, this_time
    check_call(memory, twins(memory, call | {"max_enc_len_this_time": np.int32([0])}), "float16")


def test_a_prefill_that_skips_the_decode_may_reuse_its_lengths(memory):
    call = mixed_call() | {"seq_lens_decoder": np.int32([4, 0, 6]), "max_dec_len_this_time": np.int32([0])}
    check_call(memory, twins(memory, call), "float16")


@pytest.mark.parametrize("neox", [False, True])
def test_each_sequence_may_have_its_own_rope_table(memory, rng, neox):
    call = model(rng, 4) | rope(16, neox)
    call["rope_emb"] = np.concatenate([call["rope_emb"][:, :, shift : shift + 9] for shift in (0, 3, 7, 20)], axis=1)
    call = twins(memory, call)
    for prompts, cached in ([0, 4, 0, 3], [0] * 4), ([2, 0, 5, 0], [0, 4, 0, 3]):
        step = packing(prompts, cached)
        step["qkv"] = normal(rng, (len(step["padding_offsets"]), 128), "float16")
        check_call(memory, call | twins(memory, step), "float16")


def test_each_phase_rounds_by_its_own_rule(backend, rng):
    values = [0.5, 1.5, 2.5, -0.5, -2.5, 127, -200, 0]

    def stored(cache, cached, **options):
        call = model(rng, 1, cache, kv_heads=1, dim=8) | packing([1 - cached], [cached]) | options
        call |= {name: np.ones_like(call[name]) for name in SCALES} | {"qkv": np.float16([values * 3])}
        call["qkv"][:, -2] = -127 if cache == "dynamic" else -200
        out, _, _, value_cache = map(backend.get, block_multihead_attention(**placed(backend, call)))
        return (value_cache[call["block_tables"][0, 0], 0, cached] - 128.0).tolist(), out[0].tolist()

    away, even = [1, 2, 3, -1, -3, 127, -127, 0], [0, 2, 2, 0, -2, 127, -127, 0]
    bounds = {"quant_max_bound": 64, "quant_min_bound": -128}
    assert stored("static", 0) == (away, values)
    assert stored("static", 0, quant_round_type=0)[0] == even
    assert stored("static", 0, **bounds, out_scale=1 / 64) == ([1, 2, 3, -1, -3, 64, -128, 0],) * 2
    assert stored("static", 0, **bounds, out_scale=1 / 64, quant_round_type=0) == ([0, 2, 2, 0, -2, 64, -128, 0],) * 2
    assert stored("dynamic", 0, **bounds, quant_round_type=0)[0] == away
    assert stored("static", 1, **bounds)[0] == even


def test_a_prompt_of_zeros_or_nans_spoils_no_other_sequence(backend, rng):
    def generate(prompts):
        layer = placed(backend, model(np.random.default_rng(0), 3, "dynamic", kv_heads=1))
        block_multihead_attention(**layer, **placed(backend, packing([2, 2, 2], [0] * 3) | {"qkv": prompts}))
        step = packing([0] * 3, [2] * 3) | {"qkv": np.zeros((3, 48), np.float16)}
        return backend.get(block_multihead_attention(**layer, **placed(backend, step))[0])

    prompts = normal(rng, (6, 48), "float16")
    clean = generate(prompts)
    prompts[:2], prompts[2] = 0, np.nan
    zeros, spoiled, untouched = generate(prompts)
    assert not zeros.any()
    assert np.isnan(spoiled).all()
    assert_same_bits(untouched, clean[2])


@pytest.mark.parametrize("cache", ["float", "dynamic"])
def test_torch_tensors_in_bfloat16_are_changed_in_place(cache):
    call = mixed_call(cache, "bfloat16")
    tensors = as_torch(call)
    assert_same_bits(block_multihead_attention(**tensors)[0], block_multihead_attention(**call)[0])
    for name in {"qkv", "key_cache", "value_cache", *SCALES} & set(call):
        assert_same_bits(tensors[name].float().numpy(), call[name].astype(np.float32))


def test_paddles_own_call_by_position_with_lists_and_defaults():
    call = mixed_call()
    expected = block_multihead_attention(**mixed_call())[0]
    names = list(inspect.signature(block_multihead_attention).parameters)
    assert (names.index("rope_emb"), names.index("compute_dtype")) == (23, 34)
    indices = [call[name].tolist() for name in names[3:11]]
    optional = [call.get(name) for name in names[11:26]]
    assert_same_bits(block_multihead_attention(*map(call.get, names[:3]), *indices, *optional, -1, 4)[0], expected)


def test_a_theta_that_agrees_with_the_table_is_accepted(memory):
    call = mixed_call() | rope(16, theta=500000.0) | {"rope_theta": 500000.0}
    check_call(memory, twins(memory, call), "float16")


def test_a_step_may_have_no_tokens(backend, rng):
    call = model(rng, 2) | packing([0, 0], [0, 3], idle=[1]) | {"qkv": np.zeros((0, 96), np.float16), "out_scale": 1.0}
    assert_same_bits(backend.get(block_multihead_attention(**placed(backend, call))[0]), np.zeros((0, 32), np.int8))


@pytest.mark.parametrize("cache", ["float", "static"])
def test_a_decode_allocates_only_its_block_tables_for_a_longer_cache(rng, cache):
    def decode(length):
        call = model(rng, 2, cache, kv_heads=1, block_size=1024, length=length) | rope(16, positions=length)
        call |= {"qkv": normal(rng, (2, 64), "float16"), "tgt_mask": np.zeros((2, 1, 1, length), np.float16)}
        earlier, later = (call | packing([0, 0], [5, length - left]) for left in (2, 1))
        return peak_bytes(lambda: block_multihead_attention(**earlier), lambda: block_multihead_attention(**later))

    assert decode(2**16) < decode(2**13) + 8192 < 2**16


def test_bad_arguments_are_refused_by_name(backend):
    plain, static, dynamic = map(mixed_call, ("float", "static", "dynamic"))
    integers = plain | {"qkv": np.ones((6, 128), np.int32), "qkv_out_scale": np.ones(128, "f"), "compute_dtype": "fp16"}

    def halves(*shape):
        return np.ones(shape, np.float16)

    def frozen(name):
        return name, np.broadcast_to(dynamic[name], dynamic[name].shape), InvalidArgumentError, dynamic

    def changed(name, at, value, error):
        array = dynamic[name].copy()
        array[at] = value
        return name, array, error, dynamic

    prefixes = {"pre_key_cache": halves(3, 2, 2, 16), "pre_value_cache": halves(3, 2, 2, 16)}
    for arg, value, error, valid in [
        *(("qkv", halves(*shape), ShapeError, plain) for shape in ((7, 128), (6, 112), (6, 64), (6, 8, 16))),
        ("qkv", np.ones((6, 128)), DTypeError, plain),
        ("key_cache", plain["key_cache"], DTypeError, plain | {"qkv": np.ones((6, 128), "f")}),
        ("value_cache", plain["value_cache"][1:], ShapeError, plain),
        ("value_cache", static["value_cache"], DTypeError, plain),
        *map(frozen, ("qkv", "key_cache", "value_cache", *SCALES)),
        changed("seq_lens_encoder", 1, -1, BoundsError),
        changed("seq_lens_decoder", 0, 3, InvalidArgumentError),
        changed("seq_lens_this_time", 0, 4, BoundsError),
        changed("seq_lens_this_time", 1, 1, BoundsError),
        *(
            changed(name, -1, 1, BoundsError)
            for name in ("padding_offsets", "cum_offsets", "cu_seqlens_q", "cu_seqlens_k")
        ),
        ("seq_lens_decoder", [0, 0], ShapeError, plain),
        ("seq_lens_decoder", [0, 0, 2**70], BoundsError, plain),
        ("cum_offsets", plain["cum_offsets"].astype("f"), DTypeError, plain),
        ("max_seq_len", 4, BoundsError, plain),
        *(changed("block_tables", (2, 1), block, BoundsError) for block in (-1, 9)),
        changed("block_tables", (2, 1), dynamic["block_tables"][0, 0], OverlapError),
        ("block_tables", plain["block_tables"][:, :1], BoundsError, plain),
        ("block_tables", plain["block_tables"][:2], ShapeError, plain),
        ("block_tables", [[0, 1], [0, 0], [2, 2**70]], BoundsError, plain),
        ("block_size", 64, ShapeError, plain),
        ("pre_value_cache", None, InvalidArgumentError, plain | prefixes),
        ("pre_value_cache", halves(3, 2, 1, 16), ShapeError, plain | prefixes),
        ("pre_key_cache", halves(2, 2, 2, 16), ShapeError, plain | {"pre_value_cache": halves(2, 2, 2, 16)}),
        *(
            (SCALES[3], scales, InvalidArgumentError, static)
            for scales in (None, [1, 0], [1, np.nan], [np.inf, 1], [1])
        ),
        (SCALES[0], static[SCALES[0]], DTypeError, plain),
        (SCALES[1], static[SCALES[1]], ShapeError, dynamic),
        changed(SCALES[2], (2, 1), 0, InvalidArgumentError),
        ("use_dynamic_cachekv_quant", True, DTypeError, plain),
        ("qkv_out_scale", None, InvalidArgumentError, integers),
        ("qkv_out_scale", integers["qkv_out_scale"], InvalidArgumentError, plain),
        ("compute_dtype", "default", InvalidArgumentError, integers),
        *(("compute_dtype", name, InvalidArgumentError, plain) for name in ("bf16", "int8", None)),
        *((name, halves(65), ShapeError, dynamic) for name in ("qkv_bias", "out_shift", "out_smooth")),
        ("max_enc_len_this_time", [4], BoundsError, dynamic),
        ("max_dec_len_this_time", [6, 6], ShapeError, dynamic),
        ("rope_emb", dynamic["rope_emb"][:, :, :6], BoundsError, dynamic),
        *(("rope_emb", halves(*shape), ShapeError, dynamic) for shape in ((2, 2, 7, 1, 8), (2, 1, 7, 1, 16))),
        ("rope_theta", 500000.0, InvalidArgumentError, dynamic),
        *(("mask", halves(*shape), ShapeError, dynamic) for shape in ((3, 1, 4, 5), (3, 1, 5, 4), (2, 1, 5, 5))),
        *(("tgt_mask", halves(*shape), ShapeError, dynamic) for shape in ((3, 1, 1, 6), (3, 2, 1, 7))),
        ("quant_round_type", 2, InvalidArgumentError, static),
        *(("quant_max_bound", bound, InvalidArgumentError, static) for bound in (448.0, 128, 1.5)),
        ("quant_min_bound", 0, BoundsError, static | {"quant_max_bound": -1}),
        *(("out_scale", scale, InvalidArgumentError, dynamic) for scale in (np.nan, 1e38)),
    ]:
        assert_refused(backend, block_multihead_attention, valid | {arg: value}, arg, error)


@pytest.mark.cuda
@pytest.mark.parametrize(("arg", "longest"), [("seq_lens_decoder", 7), ("qkv", 10)])
def test_what_is_too_long_for_a_gpu_is_refused_before_the_write(cuda, arg, longest):
    with gpu_reach(longest):
        assert_refused(cuda, block_multihead_attention, mixed_call("dynamic"), arg, BoundsError)


def test_destinations_that_share_memory_are_refused(backend):
    original = mixed_call("dynamic")
    call = placed(backend, original)
    for alias in {"value_cache": call["key_cache"]}, {SCALES[2]: call[SCALES[0]]}, {"qkv_bias": call["qkv"][5]}:
        with pytest.raises(OverlapError):
            block_multihead_attention(**call | alias)
    for name in "qkv", "key_cache", *SCALES:
        assert_same_bits(backend.get(call[name]), original[name])


def test_the_maximum_lengths_are_of_as_many_sequences_as_batch_size_has_entries(backend):
    encoder, decoder = backend.put(np.int32([[3], [7], [9]])), backend.put(np.int32([4, 0, 8]))
    for batch_size, expected in (backend.put(np.full(2, 99.0)), [7, 4]), ([], [0, 0]), (3, [9, 8]):
        for largest, wanted in zip(blha_get_max_len(encoder, decoder, batch_size), expected, strict=True):
            assert_same_bits(largest, np.int32([wanted]))
    with pytest.raises(ShapeError, match="seq_lens_encoder has 3 entries"):
        blha_get_max_len(encoder, decoder, np.ones(4))
    with pytest.raises(BoundsError, match=r"seq_lens_decoder\[1\] is -1"):
        blha_get_max_len(encoder, [0, -1], 2)
