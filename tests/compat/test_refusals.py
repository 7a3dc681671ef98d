"""The remaining ways to get one argument of another system's operator wrong, each with its own message."""

import numpy as np
import pytest
from support.paddle_calls import SCALES, mixed_call, model, packing

from numkv import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.compat import onnx, paddle


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def halves(*shape):
    return np.ones(shape, np.float16)


def attention(**changes):
    return onnx.attention(**{name: ones(1, 2, 2, 4) for name in "QKV"} | changes)


def group_query(**changes):
    arguments = {name: ones(1, 1, 10) for name in ("query", "key", "value")}
    arguments |= {name: ones(1, 2, 4, 5) for name in ("past_key", "past_value")}
    arguments |= {"seqlens_k": [1], "total_sequence_length": 2, "num_heads": 2, "kv_num_heads": 2}
    return onnx.group_query_attention(**arguments | changes)


def rotated(**changes):
    return group_query(**{"do_rotary": 1, "cos_cache": ones(4, 2), "sin_cache": ones(4, 2)} | changes)


def sliding(**changes):
    return group_query(**{"sliding_window_cache": 1, "local_window_size": 2} | changes)


def by_channel(**changes):
    arguments = {"past_key": ones(1, 2, 4, 5, dtype="int8"), "k_quant_type": "PER_CHANNEL", "k_scale": ones(2, 5)}
    return group_query(**arguments | changes)


def rotary(**changes):
    arguments = {"X": ones(1, 2, 3, 5), "cos_cache": ones(4, 2), "sin_cache": ones(4, 2), "position_ids": [[0, 1, 2]]}
    return onnx.rotary_embedding(**arguments | {"rotary_embedding_dim": 4} | changes)


def scatter(**changes):
    return onnx.tensor_scatter(**{"past_cache": ones(1, 4, 2), "update": ones(1, 2, 2)} | changes)


def block(**changes):
    return paddle.block_multihead_attention(**mixed_call() | changes)


def dynamic(**changes):
    return paddle.block_multihead_attention(**mixed_call("dynamic") | changes)


def one_token(dim=16, **changes):
    arguments = model(np.random.default_rng(0), 1, dim=dim) | packing([1], [0]) | {"qkv": halves(1, 6 * dim)}
    return paddle.block_multihead_attention(**arguments | changes)


def max_len(**changes):
    return paddle.blha_get_max_len(**{"seq_lens_encoder": [1], "seq_lens_decoder": [0], "batch_size": 1} | changes)


def tables(*shape, dtype="float32"):
    return {name: ones(*shape, dtype=dtype) for name in ("cos_cache", "sin_cache")}


def prefixes(*shape, dtype="float16"):
    return {name: ones(*shape, dtype=dtype) for name in ("pre_key_cache", "pre_value_cache")}


NUMBERS = {
    attention: "q_num_heads scale softcap return_qk is_causal qk_matmul_output_mode left_window_size",
    group_query: "num_heads kv_num_heads scale causal local_window_size sliding_window_cache do_rotary"
    " rotary_interleaved in_place qk_norm_epsilon qk_output smooth_softmax",
    rotary: "num_heads rotary_embedding_dim interleaved",
    scatter: "axis in_place",
    block: "quant_max_bound quant_min_bound block_size use_dynamic_cachekv_quant use_neox_style rope_theta max_seq_len"
    " out_scale quant_round_type",
    max_len: "batch_size",
}


@pytest.mark.parametrize("operator", [*NUMBERS, rotated, sliding, by_channel, dynamic, one_token])
def test_the_calls_that_these_tests_corrupt_are_valid(operator):
    assert operator()


@pytest.mark.parametrize("wrong", ["1", 0j])
@pytest.mark.parametrize(("operator", "arg"), [(each, arg) for each, args in NUMBERS.items() for arg in args.split()])
def test_an_attribute_that_is_no_number_is_refused(operator, arg, wrong):
    with pytest.raises(DTypeError) as caught:
        operator(**{arg: wrong})
    assert caught.value.arg == arg


REFUSALS = [
    (scatter, {"mode": 1}, DTypeError, "must be a string"),
    (attention, {"past_key": ones(1, 2, 2, 4)}, InvalidArgumentError, "must be given with past_key"),
    (attention, {"K": ones(1, 2, 2, 4, dtype="int8"), "scale": "1"}, DTypeError, "K has dtype int8"),
    (rotated, {"sin_cache": None}, InvalidArgumentError, "must be given with do_rotary"),
    (rotated, {"seqlens_k": [0], "total_sequence_length": 1, "position_ids": [[4]]}, BoundsError, "a prompt of 1"),
    (group_query, {"total_sequence_length": -1}, BoundsError, "at least 0"),
    (group_query, {"query_seqlens": [2]}, BoundsError, "from 0 to 1"),
    (block, {"qkv": halves(6)}, ShapeError, "2 axes"),
    (block, {"quant_max_bound": 448}, InvalidArgumentError, "a float8 output"),
    (block, {"max_enc_len_this_time": -1}, BoundsError, "must be at least 0"),
    (dynamic, {SCALES[0]: None}, InvalidArgumentError, "must be given for a uint8"),
    (max_len, {"seq_lens_encoder": [2**31]}, BoundsError, "from 0 to"),
    (attention, {"attn_mask": ones()}, ShapeError, "must broadcast"),
    (attention, {"attn_mask": ones(1, 1, 1, 1, 2)}, ShapeError, "must broadcast"),
    (attention, {"K": ones(1, 0, 2, 4)}, ShapeError, "at least one head"),
    (attention, {"V": ones(1, 2, 2, 0)}, ShapeError, "at least one head"),
    (attention, {"V": ones(1, 2, 2, 4, dtype="int8"), "scale": "1"}, DTypeError, "V has dtype int8"),
    (attention, {"past_key": ones(1, 2), "past_value": ones(1, 2)}, ShapeError, "4 axes"),
    (group_query, {"query": ones(1, 1, 0)}, ShapeError, "query has 0 channels"),
    (group_query, {"query": ones(1, 10)}, ShapeError, "3 axes"),
    (group_query, {"past_key": ones(1, 2)}, ShapeError, "4 axes"),
    (group_query, {"local_window_size": 0, "causal": 0}, InvalidArgumentError, "unless causal"),
    (group_query, {"total_sequence_length": 2**60}, BoundsError, "overflows 64 bits"),
    (sliding, {"local_window_size": 0}, BoundsError, "needs one"),
    (sliding, {"attention_bias": ones(1, 1, 1, 2)}, InvalidArgumentError, "does not implement"),
    (sliding, {"key": ones(1, 0, 10), "value": ones(1, 0, 10)}, InvalidArgumentError, "does not implement"),
    (rotated, tables(4), ShapeError, "2 axes"),
    (rotated, tables(4, 2, dtype="int32"), DTypeError, "cos_cache has dtype int32"),
    (rotated, {"sin_cache": halves(4, 2)}, DTypeError, "sin_cache has dtype float16"),
    (rotated, tables(4, 0), ShapeError, "rotates 0 channels"),
    (rotated, tables(4, 3), ShapeError, "rotates 6 channels"),
    (rotated, {"position_ids": [[1, 1]]}, ShapeError, "position_ids has shape"),
    (by_channel, {"k_scale": ones(5, 2)}, ShapeError, "PER_CHANNEL needs"),
    (by_channel, {"k_scale": ones(2, 5) * np.inf}, InvalidArgumentError, "positive, finite"),
    (rotary, {"X": ones(3, 5)}, ShapeError, "X has shape"),
    (rotary, {"X": ones(1, 3, 10)}, InvalidArgumentError, "num_heads must be given"),
    (rotary, {"rotary_embedding_dim": 6, **tables(4, 3)}, ShapeError, "even number up to 5"),
    (rotary, tables(4, 3), ShapeError, "cos_cache has shape"),
    (rotary, {"position_ids": None, **tables(1, 2, 2)}, ShapeError, "cos_cache has shape"),
    (
        scatter,
        {"past_cache": ones(1, 4, 2, dtype=object), "update": ones(1, 2, 2, dtype=object)},
        DTypeError,
        "numeric",
    ),
    (scatter, {"past_cache": ones(4)}, ShapeError, "needs axes"),
    (scatter, {"mode": "circular", "write_indices": [2**63 - 2]}, BoundsError, "within 64 bits"),
    (block, {"qkv_bias": ones(128, dtype="int32")}, DTypeError, "qkv_bias has dtype"),
    (block, prefixes(3, 2), ShapeError, "4 axes"),
    (block, prefixes(3, 2, 2, 16, dtype="float32"), DTypeError, "pre_key_cache has dtype"),
    (block, prefixes(4, 2, 2, 16), ShapeError, "has 4 sequences"),
    (block, {"rope_emb": ones(2, 1, 7, 1, 8, dtype="int32")}, DTypeError, "rope_emb has dtype"),
    (block, {"rope_emb": ones(2, 1)}, ShapeError, "5 axes"),
    (one_token, {"dim": 5, "rope_emb": ones(2, 1, 7, 1, 2)}, ShapeError, "odd size"),
    (one_token, {"rope_emb": ones(2, 1, 2, 1, 8), "rope_theta": 5.0}, InvalidArgumentError, "other angles"),
    (block, {"mask": halves(5, 5)}, ShapeError, "4 axes"),
    (block, {"mask": ones(3, 1, 5, 5, dtype="int32")}, DTypeError, "mask has dtype"),
    (block, {"quant_min_bound": -129}, BoundsError, "whole number"),
    (dynamic, {SCALES[0]: ones(3, 2, dtype="float64")}, DTypeError, "all dynamic scales"),
    (block, {"seq_lens_encoder": 5}, ShapeError, r"\[n\] or \[n, 1\]"),
    (block, {"seq_lens_encoder": [[5, 0, 0]]}, ShapeError, r"\[n\] or \[n, 1\]"),
    (block, {"seq_lens_decoder": [0, 0, 6, 0]}, ShapeError, "has 4 entries"),
    (one_token, {"max_seq_len": 2**31}, BoundsError, "max_seq_len is"),
    (one_token, {"seq_lens_decoder": [1]}, InvalidArgumentError, "beside a prompt"),
    *((one_token, {"block_tables": np.zeros(n, int)}, ShapeError, r"\[1, blocks\]") for n in (1, (1, 1, 1), (2, 1))),
    (max_len, {"batch_size": ones()}, ShapeError, "no axes"),
]


@pytest.mark.parametrize(("operator", "changes", "error", "message"), REFUSALS)
def test_a_wrong_input_is_refused_with_its_own_reason(operator, changes, error, message):
    with pytest.raises(error, match=message):
        operator(**changes)


def test_more_keys_than_the_back_end_takes_are_refused(monkeypatch):
    monkeypatch.setattr("numkv.cpu.backend.LONGEST", 2)
    with pytest.raises(BoundsError, match="K gives 2 keys"):
        attention()
