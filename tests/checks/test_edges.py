"""Refusals at the very edge of a limit, and those that take more than one wrong argument."""

import inspect
import traceback
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.dlpack_producers import Exported
from support.values import ROPE_SCALINGS

import numkv
from numkv import (
    Batch,
    BoundsError,
    DeviceError,
    DTypeError,
    InvalidArgumentError,
    OverlapError,
    PagedCache,
    ShapeError,
)
from numkv.core import headroom
from numkv.core.layouts import as_rows
from numkv.cpu.runtime.thread_pool import THREADS
from numkv.dispatch import backends
from numkv.interop import dlpack, torch_tensors
from numkv.ops.attention import _LARGE_QUERY


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def allocate(**options):
    return PagedCache.allocate(**{"num_blocks": 2, "block_size": 20, "num_kv_heads": 1, "head_dim": 4} | options)


def attend(query=(1, 1, 1, 4), keys=(1, 1, 2, 4), **options):
    return numkv.attention(ones(*query), ones(*keys), ones(*keys), **options)


def wrap(key_view, value_view):
    pool = ones(2, 2, 1, 8)
    return PagedCache(key_view(pool), value_view(pool))


def write(slots, **options):
    return numkv.write_kv(ones(1, 1, 4), ones(1, 1, 4), allocate(), slots, **options)


def write_after_locking():
    cache = PagedCache(ones(1, 1, 1, 4), ones(1, 1, 1, 4))
    cache.value_cache.flags.writeable = False
    numkv.write_kv(ones(1, 1, 4), ones(1, 1, 4), cache, [0])


def rotate_into(make_out):
    x = ones(2, 2, 4)
    return numkv.apply_rope(x, [0, 0], ones(1, 2), ones(1, 2), out=make_out(x))


def llama3(**changes):
    return numkv.rope_tables(4, 4, scaling=ROPE_SCALINGS["llama3"] | changes)


STEP, POOL = Batch([[0]], [1], block_size=20), ones(2, 2, 1, 8)
LARGEST = int(np.finfo(np.float32).max)

REFUSALS = [
    (ShapeError, "has 2 tokens", lambda: numkv.paged_attention(ones(2, 1, 4), allocate(), STEP)),
    (ShapeError, "has 0 sequences", lambda: attend((0, 1, 1, 4))),
    (ShapeError, "has 2 sequences", lambda: attend((2, 1, 1, 4))),
    (DTypeError, "bfloat16 keys", lambda: numkv.copy_blocks(allocate(), [0], [0], target=allocate(dtype="bfloat16"))),
    (InvalidArgumentError, "needs 'factor'", lambda: llama3(factor=None)),
    (DTypeError, "cos has dtype", lambda: numkv.apply_rope(ones(1, 1, 2), [0], *ones(2, 1, 1, dtype="int32"))),
    (BoundsError, "64 bits", lambda: numkv.kv_cache_update(*ones(4, 1, 1, 1, 1), 2**63 - 1, circular=True)),
    (DTypeError, "must be a number", lambda: attend(scale=True)),
    (DeviceError, "mask is on a GPU", lambda: attend(mask=types.SimpleNamespace(is_cuda=True))),
    (InvalidArgumentError, "num_kv_heads must be given", lambda: PagedCache(*ones(2, 1, 1, 2, 16), layout="NZ")),
    (InvalidArgumentError, "read-only", write_after_locking),
    (
        OverlapError,
        "overlap itself",
        lambda: attend((1, 2, 1, 4), out=as_strided(ones(8), (1, 2, 1, 4), (0, 15, 0, 4))),
    ),
    (OverlapError, "shares memory with x", lambda: rotate_into(lambda x: x.transpose(1, 0, 2))),
    (OverlapError, "leading channels", lambda: wrap(lambda pool: pool[..., :7], lambda pool: pool)),
    (OverlapError, "leading channels", lambda: wrap(lambda pool: pool, lambda pool: pool[:, :, :, ::2])),
    (OverlapError, "leading channels", lambda: PagedCache(half := POOL.astype("f2"), half.view("bfloat16"))),
    (OverlapError, "leading channels", lambda: PagedCache(POOL, POOL)),
    (BoundsError, "adds up to", lambda: Batch([[0]], [1], [2**60], block_size=1)),
    (BoundsError, "a block in use", lambda: Batch([[(2**63 - 1) // 4]], [1], block_size=4)),
    (BoundsError, r"2\*\*61 - 1", lambda: Batch([[0]], [2**61], block_size=2**62)),
    (BoundsError, "fit in 64 bits", lambda: Batch([], [], block_size=2**63)),
    (BoundsError, "overflow 64 bits", lambda: allocate(num_blocks=2**58, block_size=1)),
    (BoundsError, "overflow 64 bits", lambda: numkv.rope_tables(2, 2**59)),
    (InvalidArgumentError, "equal k_scale", lambda: allocate(dtype="int8", latent=True, v_scale=1.0)),
    (InvalidArgumentError, "equal k_scale", lambda: allocate(dtype="int8", latent=True, k_scale=2.0, v_scale=1.0)),
    (InvalidArgumentError, "without a scale", lambda: allocate(k_scale=1.0)),
    (ShapeError, "latent values are among", lambda: allocate(latent=True, value_dim=5)),
    (DTypeError, "dtype is a pair", lambda: allocate(latent=True, dtype=("float16", "int8"))),
    (DTypeError, "latent", lambda: allocate(latent="no")),
    (DTypeError, "slots is 1.0", lambda: write(1.0)),
    (ShapeError, "too many axes", lambda: write([np.array([0])])),
    (BoundsError, r"slots\[39\] is -1", lambda: numkv.read_kv(allocate(), [*range(39), -1])),
    (BoundsError, r"slots\[39\] is 40", lambda: numkv.read_kv(allocate(), [*range(39), 40])),
    (BoundsError, "blocks 0 to 1", lambda: numkv.read_kv(allocate(), Batch([[2]], [1], block_size=20))),
    (InvalidArgumentError, "no slot of a Batch", lambda: write(STEP, pad_slot=0)),
    (DTypeError, "pad_slot", lambda: write(STEP, pad_slot=-1.0)),
    (ShapeError, "only the number of blocks", lambda: PagedCache(*ones(2, 2, 2, 0, 4))),
    (ShapeError, "multiple of 16", lambda: PagedCache(*ones(2, 1, 1, 2, 8), layout="NZ", num_kv_heads=1)),
    (ShapeError, "with 0 KV heads", lambda: as_rows("key_cache", ones(1, 1, 2, 16), "NZ", 0)),
    (ShapeError, "query has 0 heads", lambda: attend((1, 0, 1, 4))),
    (ShapeError, "at least one head", lambda: attend(keys=(1, 0, 2, 4))),
    (ShapeError, "at least one head", lambda: attend((1, 1, 1, 0), (1, 1, 2, 0))),
    (ShapeError, "at least one channel", lambda: numkv.merge_attention([ones(2, 0)], [ones(2)])),
    (InvalidArgumentError, r"sinks\[0\] is inf", lambda: attend(sinks=[np.inf])),
    (InvalidArgumentError, r"alibi_slopes\[0\] is nan", lambda: attend(alibi_slopes=[np.nan])),
    (DTypeError, "must be a number", lambda: attend(scale=np.complex64(1))),
    (InvalidArgumentError, "finite float32", lambda: attend(scale=LARGEST + 1)),
    (InvalidArgumentError, "below low_freq_factor", lambda: llama3(high_freq_factor=0.5)),
    (InvalidArgumentError, "rope_type", lambda: llama3(rope_type=np.array(["linear"]))),
    (BoundsError, "at least 1", lambda: numkv.set_num_threads(0)),
    (BoundsError, "at most NUMBA_NUM_THREADS", lambda: numkv.set_num_threads(THREADS + 1)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS)
def test_a_call_just_past_a_limit_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


class Tampered(Exported):
    """A producer whose versioned capsule has other bytes at `offset` from its header."""

    def __init__(self, offset, replacement):
        super().__init__(ones(2))
        self._change = slice(offset, offset + len(replacement)), replacement

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        header = dlpack._bytes_at(dlpack._capsule_pointer(capsule, b"dltensor_versioned"), 64)
        header[self._change[0]] = self._change[1]
        return capsule


@pytest.mark.parametrize(
    ("offset", "replacement", "message"),
    [(0, b"\2", "version 2"), (24, b"\2", "made a copy"), (52, b"\x63", "code 99")],
)
def test_a_capsule_that_numkv_cannot_take_is_refused(offset, replacement, message):
    with pytest.raises(BufferError, match=message):
        dlpack.borrow(Tampered(offset, replacement))


def test_a_capsule_that_was_used_is_refused():
    class Once(Exported):
        def __dlpack__(self, **options):
            return capsule

    capsule = ones(2).__dlpack__()
    np.from_dlpack(Once(ones(2)))
    with pytest.raises(BufferError, match="used_dltensor"):
        dlpack.borrow(Once(ones(2)))


@pytest.mark.parametrize("changes", [{"dtype": np.dtype("V4")}, {"strides": None}], ids=str)
def test_what_dlpack_cannot_describe_is_not_exported(changes):
    with pytest.raises(BufferError, match="cannot describe"):
        dlpack.export(Exported(ones(2)).tensor._replace(**changes), None)


def merge(outputs):
    return numkv.merge_attention(outputs, [ones(*outputs[0].shape[:-1])] * len(outputs))


def attend_with_a_plan():
    """A query this large may need a new plan, though its batch has one."""
    batch = Batch([[0]], [1], block_size=20)
    batch._sequences._memo["planned"] = []
    numkv.paged_attention(np.broadcast_to(np.float32(1), (1, _LARGE_QUERY // 4, 4)), allocate(), batch)


ALLOCATIONS = [
    ("the plan", attend_with_a_plan),
    ("outputs", lambda: merge(ones(2, 1, 1))),
    ("copies of outputs", lambda: merge([ones(2, 2, 2, 2, 2).T])),
    ("tables of 4 positions", lambda: numkv.rope_tables(2, 4)),
    ("the plan", attend),
    ("the plan", lambda: numkv.paged_attention(ones(1, 1, 4), allocate(), Batch([[0]], [1], block_size=20))),
    ("the slots of new_k", lambda: numkv.kv_cache_update(*ones(4, 1, 1, 1, 1), [0])),
    ("block_tables", lambda: Batch([[]], [0], block_size=1)),
    ("block_tables", lambda: Batch(np.zeros((1, 0), int), [0], block_size=1)),
    ("the positions", lambda: Batch([[0]], [1], [2], block_size=1).positions),
    ("slots", lambda: write(range(1))),
    ("slots", lambda: write(np.arange(1))),
    ("sinks", lambda: attend(sinks=[1.0])),
    ("a cache of 2 blocks", allocate),
    ("the cache", lambda: numkv.KVCache(1, 1, 4, num_blocks=1)),
    ("the scales", lambda: allocate(dtype="int8", k_scale=1.0)),
]


@pytest.mark.parametrize(("what", "call"), ALLOCATIONS)
def test_each_allocation_asks_whether_it_fits(monkeypatch, what, call):
    def room():
        asking = next(
            frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back) if "what" in frame.f_locals
        )
        return 0 if asking.f_locals["what"].startswith(what) else 2**40

    monkeypatch.setattr(headroom, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(headroom, "memory_room", room)
    with pytest.raises(numkv.OutOfMemoryError, match=what):
        call()


def test_kernels_for_a_newer_processor_are_refused_before_any_runs(monkeypatch):
    monkeypatch.setattr("numkv.cpu.compiler.target.VECTOR_UNIT", "AVX2")
    monkeypatch.setattr("numba.config.CPU_NAME", "haswell")
    monkeypatch.setattr("numkv.cpu.compiler.target.llvm.get_host_cpu_features", dict)
    with pytest.raises(numkv.BackendUnavailableError, match="this processor lacks"):
        type(backends)()["cpu"]


def test_a_torch_type_that_numpy_lacks_is_refused():
    with pytest.raises(BufferError, match="not one of NumPy's"):
        torch_tensors._Dtypes()["torch.quint8"]


@pytest.mark.parametrize("require", [headroom.require, headroom.require_for_later])
def test_one_byte_more_than_there_is_room_for_is_refused(monkeypatch, require):
    monkeypatch.setattr(headroom, "memory_room", lambda: headroom.UNCHECKED_BYTES - 1)
    with pytest.raises(numkv.OutOfMemoryError):
        require("it", headroom.UNCHECKED_BYTES)
