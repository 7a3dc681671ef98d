"""Any one corrupted argument of any operation gives a typed error, with every byte unchanged.

Each operation has one valid call, and a table of faults that each replace one of its arguments.
"""

import dataclasses
import inspect
import itertools
import operator
import pickle
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import pytest
from guarded import Memory, on_device, read_only
from numpy.lib.stride_tricks import as_strided
from scenarios import CacheSpec, assert_cache_equals_twin
from support import ROPE_SCALINGS, normal

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError


class Call(SimpleNamespace):
    """The arguments of a valid call, and the means to make wrong ones."""

    def __init__(self, backend, operation):
        self.memory = Memory(backend)
        self._rng = np.random.default_rng(0)
        self._operation = operation
        self.arguments = OPERATIONS[operation][0](self)
        super().__init__(**self.arguments)

    def array(self, *shape, dtype="float32"):
        return self.memory.place(normal(self._rng, shape).astype(dtype))

    def paged(self, shape=(4, 4, 2, 16), dtype="float32", **options):
        """Wrap new arrays, which stay at hand as `stored_keys` and `stored_values`."""
        self.stored_keys, self.stored_values = self.array(*shape, dtype=dtype), self.array(*shape, dtype=dtype)
        return on_device("PagedCache", self.stored_keys, self.stored_values, **options)

    def run(self, **replaced):
        return on_device(self._operation, **{**self.arguments, **replaced})


@dataclasses.dataclass
class Fault:
    arg: str
    label: str
    value: object | Callable[[Call], object]
    error: type = InvalidArgumentError
    alone: bool = True  # Otherwise two arguments disagree, and the error may name either.


def values(arg, error, *wrong, alone=True):
    return [Fault(arg, " ".join(repr(value).split())[:60], value, error, alone) for value in wrong]


def array_faults(arg, fixed_axes, wrong_dtypes):
    """Faults of a data array whose `fixed_axes` must agree with other arguments."""

    def resized(axis, change):
        def make(call):
            array = getattr(call, arg).host
            return call.array(*(size + change * (n == axis) for n, size in enumerate(array.shape)), dtype=array.dtype)

        return make

    def retyped(dtype):
        return lambda call: call.array(*getattr(call, arg).host.shape, dtype=dtype)

    return [
        *values(arg, DTypeError, "text", {}),
        Fault(arg, "objects", lambda call: getattr(call, arg).host.astype(object), alone=False),
        Fault(arg, "extra axis", lambda call: getattr(call, arg)[None], ShapeError),
        Fault(arg, "missing axis", lambda call: getattr(call, arg)[0, ...], ShapeError),
        *(
            Fault(arg, f"axis {axis} {change:+}", resized(axis, change), ShapeError, alone=False)
            for axis in fixed_axes
            for change in (1, -1)
        ),
        *(Fault(arg, dtype, retyped(dtype), DTypeError, alone=False) for dtype in wrong_dtypes),
    ]


def repeat_first(array):
    return as_strided(array, strides=(0, *array.strides[1:]))


def overlap_by_one_element(array):
    return as_strided(array, strides=(array.strides[0] - array.itemsize, *array.strides[1:]))


def destination_faults(arg):
    views = {read_only: InvalidArgumentError, repeat_first: OverlapError, overlap_by_one_element: OverlapError}
    return [
        Fault(arg, view.__name__, lambda call, view=view: getattr(call, arg).view(view), error)
        for view, error in views.items()
    ]


def aliases(arg, *destinations):
    """Faults that lay `arg` over the memory of another argument."""

    def laid_over(other):
        def make(call):
            array = getattr(call, arg).host
            return getattr(call, other).view(lambda base: base.reshape(-1)[-array.size :].reshape(array.shape))

        return make

    return [Fault(arg, f"aliases {other}", laid_over(other), OverlapError, alone=False) for other in destinations]


def index_faults(arg, valid, limit, counted=True):
    """Faults of indices below `limit`. The bad one comes last, where a kernel would have written the others."""
    *head, last = valid
    return [
        *values(arg, BoundsError, *([*head, bad] for bad in (-1, limit, 2**32 + last, 2**63 - 1, 2**63, 2**64 + last))),
        *values(arg, BoundsError, np.int8([*head, -128]), np.int64([*head, -(2**63)]), np.uint64([*head, 2**64 - 1])),
        *values(arg, DTypeError, [*head, float(last)], [*head, True], [*head, np.True_], [*head, None], "text"),
        *values(arg, DTypeError, np.float32(valid), np.array(valid, bool)),
        *values(arg, ShapeError, [valid], np.array(valid)[:, None]),
        *values(arg, InvalidArgumentError, [*head, [last]]),
        *(values(arg, ShapeError, head, [], alone=False) if counted else []),
        Fault(arg, "on the device", lambda call: call.memory.place(np.int32([*head, limit])), BoundsError),
    ]


def count_faults(arg):
    return [*values(arg, InvalidArgumentError, 0, -1, alone=False), *values(arg, DTypeError, 2.0, True, "2")]


def scale_faults(arg):
    return [
        *values(arg, InvalidArgumentError, 0, -1.0, np.nan, np.inf, 1e-60, 1e60, [1.0, 0.0], [1.0, np.nan]),
        *values(arg, ShapeError, [1.0, 1.0, 1.0], [[1.0, 1.0]]),
        *values(arg, DTypeError, "1.0", 1j),
    ]


def batch_faults(arg):
    """Faults of a step of three tokens on a cache of four blocks of four."""
    return [
        Fault(arg, "block size", lambda _: numkv.Batch([[0], [1]], [5, 3], [2, 1], block_size=8), alone=False),
        Fault(arg, "last block", lambda _: numkv.Batch([[0, 1], [4]], [5, 3], [2, 1], block_size=4), BoundsError),
        Fault(arg, "earlier block", lambda _: numkv.Batch([[4, 1], [2]], [6, 3], [2, 1], block_size=4), BoundsError),
        Fault(arg, "tokens", lambda _: numkv.Batch([[0, 1], [2]], [5, 3], [2, 2], block_size=4), ShapeError, False),
    ]


def cache_faults(arg):
    return [*values(arg, DTypeError, "text"), Fault(arg, "an array", lambda call: call.stored_keys, DTypeError)]


NOT_FLOATS = ["int32", "bool", "complex64"]


def attention_options(call, mask_shape):
    per_head = {name: call.array(4) for name in ("alibi_slopes", "sinks")}
    return {
        "scale": 0.3,
        "causal": True,
        "sliding_window": 3,
        "softcap": 9.0,
        **per_head,
        "mask": call.array(*mask_shape),
    }


def option_faults(mask_rank):
    return [
        *values("scale", InvalidArgumentError, np.nan, np.inf, -np.inf, 1e60),
        *values("scale", DTypeError, "0.3", 1j, [0.3, 0.3]),
        *values("softcap", InvalidArgumentError, 0, -1.0, np.nan, np.inf),
        *values("softcap", DTypeError, "9", 1j),
        *count_faults("sliding_window"),
        *array_faults("alibi_slopes", [0], ["complex64"]),
        *array_faults("sinks", [0], ["complex64"]),
        *(
            fault
            for fault in array_faults("mask", range(mask_rank), ["int32", "complex64"])
            if fault.label != "missing axis"
        ),
    ]


def out_faults(rank):
    return [*array_faults("out", range(rank), ["float16", "float64", "int32"]), *destination_faults("out")]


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
    return {"rotary_dim": 8, "max_position": 16, "theta": 100.0, "scaling": ROPE_SCALINGS["yarn"]}


def without(scaling, key):
    return {name: value for name, value in ROPE_SCALINGS[scaling].items() if name != key}


ROPE_TABLES = [
    *count_faults("rotary_dim"),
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

JUNK = [None, "text", b"bytes", object(), -1, 2**70, 10**400, np.nan, 1j, [], [[]], [None], [[1], [2, 3]], {}, {1: 2}]
JUNK += [np.array(1.0), np.zeros((0, 0)), np.array([True, False]), np.array(["a", "b"]), np.zeros(2, "i4,f4")]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_uncorrupted_call_is_accepted_and_gives_every_parameter(backend, operation):
    call = Call(backend, operation)
    call.run()
    assert set(call.arguments) == set(inspect.signature(operator.attrgetter(operation)(numkv)).parameters)


@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        pytest.param(operation, fault, id=f"{operation}-{fault.arg}-{fault.label}")
        for operation, (_, faults) in OPERATIONS.items()
        for fault in faults
    ],
)
def test_one_corrupted_argument_is_refused_and_nothing_changes(backend, operation, fault):
    call = Call(backend, operation)
    value = fault.value(call) if callable(fault.value) and not isinstance(fault.value, type) else fault.value
    with pytest.raises(fault.error) as caught:
        call.run(**{fault.arg: value})
    call.memory.assert_equals_twins()

    error = caught.value
    assert error.arg in ([fault.arg] if fault.alone else call.arguments), error
    assert error.arg in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_junk_in_any_argument_never_gives_an_untyped_error(backend, operation):
    untyped = []
    call = Call(backend, operation)
    for arg, junk in itertools.product(call.arguments, JUNK):
        try:
            call.run(**{arg: junk})
        except numkv.NumKVError:
            call.memory.assert_equals_twins()
        except Exception as error:
            untyped.append(f"{arg}={junk!r:.30}: {error!r:.100}")
        else:
            call = Call(backend, operation)  # Some junk is a valid value of some parameter, so the call wrote.
    assert not untyped, "\n".join(untyped)


@pytest.mark.parametrize("side", [0, 1], ids=["keys", "values"])
@pytest.mark.parametrize("operation", ["write_kv", "copy_blocks"])
@pytest.mark.parametrize(("view", "error"), [(read_only, InvalidArgumentError), (repeat_first, OverlapError)])
def test_storage_that_cannot_be_written_is_refused_when_wrapped_or_when_written(
    memory, rng, side, operation, view, error
):
    arrays = [memory.place(normal(rng, (2, 4, 1, 8))) for _ in "kv"]
    arrays[side] = arrays[side].view(view)
    rows = memory.place(normal(rng, (1, 1, 8)))

    def wrap_and_write():
        cache = on_device("PagedCache", *arrays)
        on_device(operation, *([rows, rows, cache, [0]] if operation == "write_kv" else [cache, [0], [1]]))

    with pytest.raises(error):
        wrap_and_write()
    memory.assert_equals_twins()


@pytest.mark.parametrize("slots", [[0, 1, 8], [0, 1, 0]], ids=str)
def test_a_refused_write_leaves_dynamic_scales_alone(memory, rng, slots):
    spec = CacheSpec("int8", block_size=4)
    cache = spec.build(memory, 2)
    spec.write(memory, cache, *spec.random_rows(rng, 8), np.arange(8))
    with pytest.raises(InvalidArgumentError):
        on_device("write_kv", *(memory.place(rows) for rows in spec.random_rows(rng, 3)), cache, slots)
    assert_cache_equals_twin(memory, cache)


def test_a_batch_is_checked_anew_against_each_cache(backend):
    step = numkv.Batch([[3]], [2], block_size=4)
    rows = backend.put(np.ones((1, 1, 8), np.float16))
    large, small = backend.allocate(4, 4, 1, 8), backend.allocate(3, 4, 1, 8)
    for run in (
        lambda cache: numkv.write_kv(rows, rows, cache, step),
        lambda cache: numkv.paged_attention(rows, cache, step),
    ):
        run(large)
        with pytest.raises(BoundsError):
            run(small)


def test_seven_query_heads_over_two_kv_heads_are_refused(backend):
    query = backend.put(np.zeros((1, 7, 8), np.float32))
    with pytest.raises(ShapeError):
        numkv.paged_attention(query, backend.allocate(1, 4, 2, 8), numkv.Batch([[0]], [2], block_size=4))


@pytest.mark.parametrize(
    ("count", "position", "error"), [(5, 0, InvalidArgumentError), (2, -1, BoundsError), (2, 2**64, BoundsError)]
)
def test_a_circular_update_is_checked_too(memory, rng, count, position, error):
    arrays = [memory.place(normal(rng, (1, 1, size, 4))) for size in (4, 4, count, count)]
    with pytest.raises(error):
        on_device("kv_cache_update", *arrays, position, circular=True)
    memory.assert_equals_twins()


def test_tables_wider_than_the_head_are_refused(memory, rng):
    x, cos, sin = (memory.place(normal(rng, shape)) for shape in [(1, 2, 7), (3, 4), (3, 4)])
    with pytest.raises(ShapeError):
        on_device("apply_rope", x, [0], cos, sin, out=x)
    memory.assert_equals_twins()


def test_nz_needs_heads_of_a_multiple_of_16_channels(memory, rng):
    rows = [memory.place(normal(rng, (1, 2, 8))) for _ in "kv"]
    caches = [memory.place(normal(rng, (1, 1, 4, 16))) for _ in "kv"]
    with pytest.raises(InvalidArgumentError):
        on_device("reshape_and_cache", *rows, *caches, [0], layout="NZ")
    with pytest.raises(InvalidArgumentError):
        on_device("PagedCache", *caches, layout="NZ", num_kv_heads=2)
    memory.assert_equals_twins()


@pytest.mark.parametrize("dtype", [object, "U2", "datetime64[s]"])
def test_plain_writes_refuse_what_is_not_a_number(dtype):
    with pytest.raises(DTypeError):
        numkv.reshape_and_cache(*np.zeros((2, 1, 1, 4), dtype), *np.zeros((2, 2, 2, 1, 4), dtype), [0])
    with pytest.raises(DTypeError):
        numkv.kv_cache_update(*np.zeros((2, 1, 1, 4, 4), dtype), *np.zeros((2, 1, 1, 1, 4), dtype), 0)


def test_a_list_is_no_destination():
    with pytest.raises(DTypeError):
        numkv.reshape_and_cache(*np.ones((2, 1, 1, 1)), [[[[0.0]]]], np.zeros((1, 1, 1, 1)), [0])


def test_swapped_byte_order_is_never_read_as_native():
    rows = np.ones((1, 1, 8), np.dtype(np.float32).newbyteorder())
    cache = numkv.PagedCache.allocate(1, 1, 1, 8, dtype="float32")
    try:
        numkv.write_kv(rows, rows, cache, [0])
    except DTypeError:
        assert not cache.key_cache.any()
    else:
        assert (cache.key_cache == 1).all()
