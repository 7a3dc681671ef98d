"""For each operation, one valid call, and a table of faults that each replace one of its arguments."""

import dataclasses

import numpy as np

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from support.faults import (
    NOT_FLOATS,
    Fault,
    aliases,
    array_faults,
    attention_options,
    batch_faults,
    cache_faults,
    count_faults,
    destination_faults,
    index_faults,
    option_faults,
    out_faults,
    scale_faults,
    values,
)
from support.guarded import on_device
from support.values import ROPE_SCALINGS


def kv_cache_update(call):
    caches = {name: call.array(2, 2, 8, 4) for name in ("k_cache", "v_cache")}
    return {
        **caches,
        "new_k": call.array(2, 2, 2, 4),
        "new_v": call.array(2, 2, 2, 4),
        "position": [0, 6],
        "circular": False,
    }


KV_CACHE_UPDATE = [
    *(
        fault
        for arg in ("k_cache", "v_cache", "new_k", "new_v")
        for fault in array_faults(arg, [0, 1, 3], ["float16", "int32"])
    ),
    Fault("v_cache", "capacity", lambda call: call.array(2, 2, 9, 4), ShapeError, alone=False),
    Fault("new_v", "tokens", lambda call: call.array(2, 2, 1, 4), ShapeError, alone=False),
    *destination_faults("k_cache"),
    *destination_faults("v_cache"),
    *aliases("v_cache", "k_cache"),
    *aliases("new_k", "k_cache", "v_cache"),
    *aliases("new_v", "k_cache", "v_cache"),
    *index_faults("position", [0, 6], 7),
    *values("position", BoundsError, -1, 7, 2**32, 2**63 - 1, 2**64),
    *values("position", DTypeError, 1.0, True, None),
]


def reshape_and_cache(call):
    rows = {name: call.array(3, 2, 16) for name in ("key", "value")}
    caches = {name: call.array(4, 4, 2, 16) for name in ("key_cache", "value_cache")}
    return {**rows, **caches, "slot_mapping": [9, 0, 5], "block_size": 4, "layout": "NHD", "pad_slot": None}


RESHAPE_AND_CACHE = [
    *(fault for arg in ("key", "value") for fault in array_faults(arg, range(3), ["float16", "int32"])),
    *(fault for arg in ("key_cache", "value_cache") for fault in array_faults(arg, range(4), ["float16", "int32"])),
    *destination_faults("key_cache"),
    *destination_faults("value_cache"),
    *aliases("value_cache", "key_cache"),
    *aliases("key", "key_cache", "value_cache"),
    *aliases("value", "key_cache", "value_cache"),
    *index_faults("slot_mapping", [9, 0, 5], 16),
    *values("slot_mapping", OverlapError, [9, 0, 9]),
    *count_faults("block_size"),
    *values("block_size", InvalidArgumentError, 2, 8),
    *values("layout", InvalidArgumentError, "DHN", "", 3),
    *values("layout", InvalidArgumentError, "HND", "NZ", alone=False),
    *values("pad_slot", DTypeError, -1.0, True, "-1"),
]


def paged_cache(call):
    arrays = {name: call.array(4, 4, 2, 16, dtype="int8") for name in ("key_cache", "value_cache")}
    return {**arrays, "layout": "NHD", "num_kv_heads": None, "k_scale": 0.1, "v_scale": [0.1, 0.2]}


PAGED_CACHE = [
    *(fault for arg in ("key_cache", "value_cache") for fault in array_faults(arg, range(3), ["float64", *NOT_FLOATS])),
    Fault("value_cache", "trailing channels", lambda call: call.key_cache[..., 8:], OverlapError, alone=False),
    Fault(
        "value_cache",
        "leading channels of other blocks",
        lambda call: call.key_cache[::-1, ..., :8],
        OverlapError,
        False,
    ),
    *values("layout", InvalidArgumentError, "DHN", 3),
    *values("layout", InvalidArgumentError, "NZ", alone=False),
    *count_faults("num_kv_heads"),
    *values("num_kv_heads", InvalidArgumentError, 3),
    *scale_faults("k_scale"),
    *scale_faults("v_scale"),
    *values("k_scale", InvalidArgumentError, None),
    *values("v_scale", InvalidArgumentError, None),
]


def allocate(call):
    sizes = {"num_blocks": 4, "block_size": 4, "num_kv_heads": 2, "head_dim": 16, "value_dim": 32}
    formats = {"dtype": "int8", "layout": "NZ", "latent": False, "k_scale": 0.1, "v_scale": [0.1, 0.2]}
    return {**sizes, **formats, "device": call.memory.backend.device}


ALLOCATE = [
    *(fault for arg in ("block_size", "num_kv_heads", "head_dim", "value_dim") for fault in count_faults(arg)),
    *values("num_blocks", InvalidArgumentError, -1),
    *values("num_blocks", DTypeError, 4.0, True, None),
    *values("num_blocks", BoundsError, 2**62, 2**64 + 4, alone=False),
    *values("head_dim", InvalidArgumentError, 24, alone=False),
    *values("value_dim", InvalidArgumentError, 24, alone=False),
    *values("latent", InvalidArgumentError, True, alone=False),
    *values("dtype", DTypeError, "float64", np.float64, "int32", "text", None, 3, ("int8", "text")),
    *values("dtype", InvalidArgumentError, ("int8",) * 3),
    *values("layout", InvalidArgumentError, "DHN", 3),
    *scale_faults("k_scale"),
    *scale_faults("v_scale"),
    *values("device", numkv.DeviceError, "abacus"),
]


def batch(call):
    return {"block_tables": [[0, 1], [2, -1]], "seq_lens": [5, 3], "query_lens": [2, 1], "block_size": 4}


BATCH = [
    *values("block_tables", BoundsError, *([[0, bad], [2]] for bad in (-1, 2**62, 2**63 - 1, 2**64 + 1))),
    *values("block_tables", BoundsError, np.uint64([[0, 2**64 - 1], [2, 0]]), np.int8([[-1, 1], [2, 0]])),
    *values("block_tables", BoundsError, [[0], [2, 3]], [[0, 1], []], np.int32([[0], [2]]), alone=False),
    *values(
        "block_tables", DTypeError, [[0, 1.0], [2]], [[0, True], [2]], np.ones((2, 2)), np.ones((2, 2), bool), None
    ),
    *values("block_tables", ShapeError, [[0, 1]], [[0, 1], [2], [3]], alone=False),
    *values("block_tables", ShapeError, np.int64([0, 1]), np.ones((2, 2, 1), int)),
    *values("block_tables", InvalidArgumentError, [0, 1], [[0, 1], 2], [[[0], [1]], [[2]]], "text"),
    *(dataclasses.replace(fault, alone=False) for fault in index_faults("seq_lens", [5, 3], 9)),
    *values("seq_lens", BoundsError, [5, 5], alone=False),
    *values("query_lens", BoundsError, [2, -1], [2, 2**64 + 1], [2**63 - 1, 2**63 - 1], [2**62, 2**62]),
    *values("query_lens", DTypeError, [2, 1.0], [2, True], np.ones(2)),
    *values("query_lens", ShapeError, [2], [2, 1, 1], [[2, 1]], alone=False),
    *count_faults("block_size"),
    *values("block_size", BoundsError, 2, 2**63 - 1, 2**64 + 4, alone=False),
]


def write_kv(call):
    rows = {name: call.array(3, 2, 16) for name in ("key", "value")}
    return {**rows, "cache": call.paged(), "slots": [9, 0, 5], "pad_slot": None}


WRITE_KV = [
    *(fault for arg in ("key", "value") for fault in array_faults(arg, range(3), NOT_FLOATS)),
    *values("value", InvalidArgumentError, None),
    *aliases("key", "stored_keys", "stored_values"),
    *aliases("value", "stored_keys", "stored_values"),
    *cache_faults("cache"),
    Fault(
        "cache",
        "latent",
        lambda call: on_device("PagedCache", call.stored_keys, call.stored_keys[..., :16]),
        alone=False,
    ),
    Fault("cache", "head size", lambda call: call.paged((4, 4, 2, 8)), ShapeError, alone=False),
    Fault("cache", "too few blocks", lambda call: call.paged((2, 4, 2, 16)), BoundsError, alone=False),
    *index_faults("slots", [9, 0, 5], 16),
    *values("slots", OverlapError, [9, 0, 9]),
    *batch_faults("slots"),
    Fault(
        "slots", "more queries than keys", lambda _: numkv.Batch([[0], [1]], [1, 1], [1, 2], block_size=4), BoundsError
    ),
    Fault(
        "slots",
        "two sequences, one slot",
        lambda _: numkv.Batch([[0], [0]], [3, 2], [2, 1], block_size=4),
        OverlapError,
    ),
    Fault("slots", "one block twice", lambda _: numkv.Batch([[0, 1], [0]], [5, 4], [2, 1], block_size=4), OverlapError),
    *values("pad_slot", DTypeError, -1.0, True, "-1"),
]


def read_kv(call):
    return {"cache": call.paged(), "slots": [9, 0, 5]}


READ_KV = [*cache_faults("cache"), *index_faults("slots", [9, 0, 5], 16, counted=False)]


def copy_blocks(call):
    formats = {"dtype": "int8", "k_scale": 0.5, "v_scale": 0.5}
    return {
        "target": call.paged((3, 4, 2, 16), **formats),
        "cache": call.paged(**formats),
        "src": [3, 0],
        "dst": [0, 2],
    }


def target(label, shape=(3, 4, 2, 16), error=InvalidArgumentError, **changes):
    formats = {"dtype": "int8", "k_scale": 0.5, "v_scale": 0.5, **changes}
    return Fault("target", label, lambda call: call.paged(shape, **formats), error)


COPY_BLOCKS = [
    *cache_faults("cache"),
    *cache_faults("target"),
    *index_faults("src", [3, 0], 4),
    *index_faults("dst", [0, 2], 3),
    *values("dst", OverlapError, [2, 2]),
    target("block size", (3, 8, 2, 16)),
    target("heads", (3, 4, 1, 16)),
    target("head size", (3, 4, 2, 32)),
    target("same bytes, other shape", (3, 4, 4, 8)),
    target("dtype", dtype="float16", k_scale=None, v_scale=None),
    target("key scale", k_scale=0.25),
    target("value scale", v_scale=[0.5, 0.25]),
    Fault(
        "target", "dynamic scales", lambda call: call.memory.backend.allocate(3, 4, 2, 16, dtype="int8", layout="NHD")
    ),
    Fault(
        "target",
        "shifted view of the cache",
        lambda call: on_device("PagedCache", call.stored_keys[1:], call.stored_values[1:], k_scale=0.5, v_scale=0.5),
        OverlapError,
        alone=False,
    ),
]


def attention_mass(call):
    step = numkv.Batch([[0, 1], [2]], [5, 3], [2, 1], block_size=4)
    return {"query": call.array(3, 4, 16), "cache": call.paged(), "batch": step, **attention_options(call, (3, 4, 5))}


ATTENTION_MASS = [
    *array_faults("query", range(3), NOT_FLOATS),
    *cache_faults("cache"),
    Fault("cache", "heads", lambda call: call.paged((4, 4, 3, 16)), ShapeError, alone=False),
    Fault("cache", "block size", lambda call: call.paged((4, 8, 2, 16)), alone=False),
    Fault("cache", "too few blocks", lambda call: call.paged((2, 4, 2, 16)), BoundsError, alone=False),
    *values("batch", DTypeError, None, [[0, 1], [2]]),
    *batch_faults("batch"),
    *option_faults(3),
]


def paged_attention(call):
    return {**attention_mass(call), "out": call.array(3, 4, 16), "return_lse": True}


PAGED_ATTENTION = [
    *ATTENTION_MASS,
    *out_faults(3),
    *aliases("out", "query", "stored_keys", "stored_values"),
    *(fault for arg in ("mask", "sinks", "alibi_slopes") for fault in aliases(arg, "out")),
]


def attention(call):
    arrays = {"query": call.array(3, 4, 3, 16), "k_cache": call.array(3, 2, 8, 16), "v_cache": call.array(3, 2, 8, 16)}
    results = {"out": call.array(3, 4, 3, 16), "return_lse": True}
    return {**arrays, "seq_lens": [8, 0, 5], **attention_options(call, (3, 4, 3, 8)), **results}


ATTENTION = [
    *array_faults("query", range(4), NOT_FLOATS),
    *(fault for arg in ("k_cache", "v_cache") for fault in array_faults(arg, range(4), ["float64", *NOT_FLOATS])),
    *index_faults("seq_lens", [8, 0, 5], 9),
    *option_faults(4),
    *out_faults(4),
    *aliases("out", "query", "k_cache", "v_cache"),
    *(fault for arg in ("mask", "sinks", "alibi_slopes") for fault in aliases(arg, "out")),
]


def merge_attention(call):
    return {"outputs": [call.array(3, 4, 8) for _ in range(2)], "lses": [call.array(3, 4) for _ in range(2)]}


def second_part(arg, error, *shape, dtype="float32"):
    return Fault(arg, f"{shape} {dtype}", lambda call: [getattr(call, arg)[0], call.array(*shape, dtype=dtype)], error)


MERGE_ATTENTION = [
    *(second_part("outputs", ShapeError, *shape) for shape in [(2, 4, 8), (3, 1, 8), (3, 4, 9), (3, 4), (4, 3, 8)]),
    *(second_part("outputs", DTypeError, 3, 4, 8, dtype=dtype) for dtype in ["float16", *NOT_FLOATS]),
    *(second_part("lses", ShapeError, *shape) for shape in [(2, 4), (3, 1), (4, 3), (12,), (3, 4, 1)]),
    *(second_part("lses", DTypeError, 3, 4, dtype=dtype) for dtype in NOT_FLOATS),
    *(
        fault
        for arg in ("outputs", "lses")
        for fault in values(arg, InvalidArgumentError, [], None, 3, [None, None], alone=False)
    ),
    Fault("outputs", "one too few", lambda call: call.outputs[:1], alone=False),
    Fault("lses", "one too few", lambda call: call.lses[:1], alone=False),
]


def rope_tables(call):
    return {"rotary_dim": 8, "max_position": 16, "theta": 100.0, "scaling": ROPE_SCALINGS["yarn"], "head_dim": 8}


def without(scaling, key):
    return {name: value for name, value in ROPE_SCALINGS[scaling].items() if name != key}


ROPE_TABLES = [
    *count_faults("rotary_dim"),
    *values("head_dim", DTypeError, 8.0, True),
    *values("rotary_dim", InvalidArgumentError, 7),
    *values("max_position", InvalidArgumentError, -1),
    *values("max_position", DTypeError, 16.0, True, None),
    *values("theta", InvalidArgumentError, 0, -1.0, np.nan, np.inf),
    *values("theta", DTypeError, "100", None),
    *values("scaling", InvalidArgumentError, "linear", 4.0, {"factor": 4.0}, {"rope_type": "longrope", "factor": 4.0}),
    *values("scaling", InvalidArgumentError, *({"type": "linear", "factor": bad} for bad in (0, -1.0, np.nan, "4"))),
    *(
        Fault("scaling", f"{kind} without {key}", without(kind, key))
        for kind, key in [("linear", "factor"), ("llama3", "factor"), ("llama3", "low_freq_factor")]
    ),
]


def apply_rope(call):
    tables = {name: call.array(6, 4) for name in ("cos", "sin")}
    return {
        "x": call.array(3, 2, 8),
        "positions": [4, 0, 5],
        **tables,
        "interleaved": False,
        "sections": None,
        "out": call.array(3, 2, 8),
    }


APPLY_ROPE = [
    *array_faults("x", range(3), NOT_FLOATS),
    *index_faults("positions", [4, 0, 5], 6),
    *(fault for arg in ("cos", "sin") for fault in array_faults(arg, range(2), NOT_FLOATS)),
    *out_faults(3),
    Fault("out", "x reversed", lambda call: call.x[::-1], OverlapError, alone=False),
    *aliases("cos", "out"),
    *aliases("sin", "out"),
]


def shard_heads(call):
    return {"num_heads": 12, "num_kv_heads": 4, "rank": 1, "world_size": 2}


SHARD_HEADS = [
    *(fault for arg in ("num_heads", "num_kv_heads", "world_size") for fault in count_faults(arg)),
    *values("num_heads", InvalidArgumentError, 2, 14, alone=False),
    *values("num_kv_heads", InvalidArgumentError, 3, 5, 24, alone=False),
    *values("world_size", InvalidArgumentError, 3, 5, 6, 8, 24, alone=False),
    *values("rank", BoundsError, -1, 2),
    *values("rank", DTypeError, 1.0, True, None),
]

OPERATIONS = {
    "kv_cache_update": (kv_cache_update, KV_CACHE_UPDATE),
    "reshape_and_cache": (reshape_and_cache, RESHAPE_AND_CACHE),
    "PagedCache": (paged_cache, PAGED_CACHE),
    "PagedCache.allocate": (allocate, ALLOCATE),
    "Batch": (batch, BATCH),
    "write_kv": (write_kv, WRITE_KV),
    "read_kv": (read_kv, READ_KV),
    "copy_blocks": (copy_blocks, COPY_BLOCKS),
    "paged_attention": (paged_attention, PAGED_ATTENTION),
    "attention": (attention, ATTENTION),
    "attention_mass": (attention_mass, ATTENTION_MASS),
    "merge_attention": (merge_attention, MERGE_ATTENTION),
    "rope_tables": (rope_tables, ROPE_TABLES),
    "apply_rope": (apply_rope, APPLY_ROPE),
    "shard_heads": (shard_heads, SHARD_HEADS),
}
