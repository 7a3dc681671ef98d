"""An array in the other byte order gives the native result as an input, and is refused as a destination."""

import copy

import numpy as np
import pytest
from support.compat import peak_bytes
from support.paddle_calls import SCALES, mixed_call
from support.values import assert_same_bits, normal

import numkv
from numkv.compat import onnx, paddle


def swapped(array):
    return array.byteswap().view(array.dtype.newbyteorder())


def paged(key_cache, value_cache, block_tables, seq_lens, query_lens):
    return numkv.PagedCache(key_cache, value_cache), numkv.Batch(block_tables, seq_lens, query_lens, block_size=4)


def write_and_read(key, value, slots, k_scale, src, dst):
    cache = numkv.PagedCache.allocate(3, 4, 2, 16, dtype=("int8", "float32"), k_scale=k_scale)
    numkv.write_kv(key, value, cache, slots)
    numkv.copy_blocks(cache, src, dst)
    return *numkv.read_kv(cache, slots), *numkv.read_kv(cache, range(12))


def attend_paged(query, out, key_cache, value_cache, block_tables, seq_lens, query_lens, **options):
    step = paged(key_cache, value_cache, block_tables, seq_lens, query_lens)
    numkv.paged_attention(query, *step, out=out)
    return numkv.paged_attention(query, *step, **options), numkv.attention_mass(query, *step, **options)


def merge(first, second, lses):
    return numkv.merge_attention([first, second], lses)


def sequence(prompt_ids, tokens, query, key, value, mask, indices, out):
    kv = numkv.KVCache(1, 2, 16, num_blocks=4, dtype="float32", compression=numkv.SnapKV(2, 1))
    kv.add("a", prompt_ids)
    with kv.step({"a": tokens}) as step:
        step.attend(0, query, key, value, mask=mask, out=out)
    kv.keep("a", indices)
    return kv.read("a", 0)


def dynamic(key, value, query, batch_indices):
    cache = numkv.DynamicCache(compression=numkv.SnapKV(2, 1))
    cache.update(key, value, 0, query)
    cache.reorder(batch_indices)
    return cache.update(key, value, 0)


def calls(seed):
    """By name: a function, its arguments, and which of them it writes to."""
    rng = np.random.default_rng(seed)

    def floats(shape, *names, dtype="float32"):
        return {name: normal(rng, shape, dtype) for name in names}

    def integers(**given):
        return {name: np.int32(each) for name, each in given.items()}

    slots, tokens = rng.permutation(8)[:3], floats((3, 2, 16), "key", "value")
    caches, per_head = floats((2, 4, 2, 16), "key_cache", "value_cache"), floats((2,), "alibi_slopes", "sinks")
    queries, lengths = floats((3, 2, 16), "query", "out"), integers(seq_lens=[3, 4], query_lens=[1, 2])
    dense, past = floats((2, 2, 4, 16), "k_cache", "v_cache"), floats((2, 2, 4, 16), "past_key", "past_value")
    block = mixed_call("dynamic", "float32") | floats((3, 1, 5, 5), "mask") | floats((3, 1, 1, 7), "tgt_mask")
    return {
        "kv_cache_update": (
            numkv.kv_cache_update,
            dense | floats((2, 2, 1, 16), "new_k", "new_v") | {"position": seed},
            dense,
        ),
        "positions": (
            numkv.kv_cache_update,
            dense | floats((2, 2, 1, 16), "new_k", "new_v") | integers(position=[seed, 3]),
            dense,
        ),
        "reshape_and_cache": (numkv.reshape_and_cache, tokens | caches | integers(slot_mapping=slots), caches),
        "write_kv": (
            write_and_read,
            floats((3, 2, 16), "key", dtype="bfloat16")
            | floats((3, 2, 16), "value", dtype="float16")
            | integers(slots=slots, src=[1], dst=[2])
            | {"k_scale": np.array([0.02, 0.03], "bfloat16")},
            (),
        ),
        "paged_attention": (
            attend_paged,
            queries | caches | lengths | per_head | integers(block_tables=[[1], [0]]) | floats((3, 2, 4), "mask"),
            ("out", *caches),
        ),
        "attention": (
            numkv.attention,
            floats((2, 2, 1, 16), "query", "out") | dense | per_head | integers(seq_lens=[3, 4]) | floats((4,), "mask"),
            ("out",),
        ),
        "merge_attention": (merge, floats((3, 2, 16), "first", "second") | floats((2, 3, 2), "lses"), ()),
        "apply_rope": (
            numkv.apply_rope,
            floats((3, 2, 16), "x", "out") | floats((8, 8), "cos", "sin") | integers(positions=slots),
            ("out",),
        ),
        "KVCache": (
            sequence,
            tokens | queries | floats((3,), "mask") | integers(prompt_ids=slots, tokens=slots, indices=[[[0], [1]]]),
            ("out",),
        ),
        "DynamicCache": (dynamic, floats((2, 2, 3, 16), "key", "value", "query") | integers(batch_indices=[1, 0]), ()),
        "onnx.attention": (
            onnx.attention,
            floats((2, 2, 1, 16), "Q", "K", "V") | past | floats((1, 5), "attn_mask"),
            (),
        ),
        "onnx.tensor_scatter": (
            onnx.tensor_scatter,
            floats((2, 4, 16), "past_cache")
            | floats((2, 1, 16), "update")
            | integers(write_indices=[seed, 3])
            | {"in_place": True},
            ("past_cache",),
        ),
        "onnx.rotary_embedding": (
            onnx.rotary_embedding,
            floats((1, 2, 3, 16), "X") | floats((8, 8), "cos_cache", "sin_cache") | integers(position_ids=[slots]),
            (),
        ),
        "onnx.group_query_attention": (
            onnx.group_query_attention,
            floats((2, 1, 32), "query", "key", "value")
            | past
            | {"seqlens_k": np.int32([1, 3]), "total_sequence_length": np.array(4, np.int32)}
            | {"num_heads": 2, "kv_num_heads": 2, "in_place": True},
            past,
        ),
        "paddle": (paddle.block_multihead_attention, block, ("qkv", *caches, *SCALES)),
    }


def outcome(function, arguments, destinations):
    arguments = copy.deepcopy(arguments)
    result = function(**arguments)
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    return [*results, *(arguments[name] for name in destinations)]


def wide_arrays(arguments):
    return [name for name, each in arguments.items() if isinstance(each, np.ndarray) and each.itemsize > 1]


@pytest.mark.parametrize("name", calls(0))
def test_each_argument_in_the_other_order(name):
    for seed in 0, 1:  # The second round meets whatever the first has remembered.
        function, arguments, destinations = calls(seed)[name]
        expected = outcome(function, arguments, destinations)
        for arg in wide_arrays(arguments):
            changed = arguments | {arg: swapped(arguments[arg])}
            if arg in destinations:
                with pytest.raises(numkv.DTypeError, match="byte order") as caught:
                    outcome(function, changed, destinations)
                assert caught.value.arg == arg
            else:
                for actual, wanted in zip(outcome(function, changed, destinations), expected, strict=True):
                    assert_same_bits(actual, wanted)


def test_a_broadcast_array_is_converted_without_its_repeats():
    array = np.broadcast_to(swapped(np.arange(4, dtype=np.float32)), (2**20, 4))
    view = numkv.interop.views.as_array
    assert peak_bytes(lambda: None, lambda: view("mask", array)) < 2**14
    assert view("mask", array)[-1].tolist() == [0, 1, 2, 3]
