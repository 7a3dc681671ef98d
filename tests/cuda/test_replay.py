"""A call that follows a valid one has the outcome that it would have had alone, and skips the checks if it is alike."""

import numpy as np
import pytest
from support.cuda_producers import CuPy, InterfaceArray, Torch
from support.ptx.gpu import forget_uploads
from support.values import assert_same_bits, normal

import numkv
from numkv.cuda.runtime.array import DeviceArray
from numkv.ops import attention, write
from numkv.ops.checked import ABSENT

pytestmark = pytest.mark.cuda


class Arena:
    """Arrays at chosen places of one buffer, so that they can be made to overlap."""

    def __init__(self, backend):
        self.backend, self.floats = backend, backend.put(normal(np.random.default_rng(0), 2**14))

    def array(self, at, *shape):
        return self.floats[at : at + int(np.prod(shape))].reshape(shape)

    def cache(self, at=4000):
        return numkv.PagedCache(self.array(at, 4, 4, 2, 8), self.array(at + 1000, 4, 4, 2, 8))


def step():
    return numkv.Batch([[3, 0], [1]], [6, 2], [2, 1], block_size=4)


def tokens(arena):
    return {"key": arena.array(0, 3, 2, 8), "value": arena.array(1000, 3, 2, 8)}


CALLS = {
    "write": lambda arena: (numkv.write_kv, tokens(arena) | {"cache": arena.cache(), "slots": step()}),
    "write to slots": lambda arena: (
        numkv.write_kv,
        tokens(arena) | {"cache": arena.cache(), "slots": np.int32([5, -1, 15]), "pad_slot": -1},
    ),
    "scatter": lambda arena: (
        numkv.reshape_and_cache,
        tokens(arena)
        | {"key_cache": arena.array(4000, 4, 4, 2, 8), "value_cache": arena.array(5000, 4, 4, 2, 8)}
        | {"slot_mapping": [5, 0, 15]},
    ),
    "update": lambda arena: (
        numkv.kv_cache_update,
        {"new_k": arena.array(0, 2, 2, 2, 8), "new_v": arena.array(1000, 2, 2, 2, 8), "position": 1}
        | {"k_cache": arena.array(4000, 2, 2, 8, 8), "v_cache": arena.array(5000, 2, 2, 8, 8)},
    ),
    "attend": lambda arena: (
        numkv.paged_attention,
        {"query": arena.array(0, 3, 4, 8), "out": arena.array(1000, 3, 4, 8), "cache": arena.cache(), "batch": step()},
    ),
}


def like(array, **changes):
    fields = {"address": array.address, "shape": array.shape, "strides": array.strides, "dtype": array.dtype}
    return DeviceArray(array.memory, **fields | changes)


def at(arena, array, place):
    return like(array, address=arena.floats.address + 4 * place)


ARRAY_CHANGES = {
    "moved": lambda arena, array: at(arena, array, 8000),
    "less aligned": lambda arena, array: at(arena, array, 8001),
    "at the first input": lambda arena, array: at(arena, array, 0),
    "over the first input": lambda arena, array: at(arena, array, 44),
    "up to the cache": lambda arena, array: at(arena, array, 4000 - array.size),
    "into the cache": lambda arena, array: at(arena, array, 4004 - array.size),
    "at the cache's end": lambda arena, array: at(arena, array, 4252),
    "read-only": lambda arena, array: like(array, writeable=False),
    "another dtype": lambda arena, array: like(array, dtype=np.dtype(np.int32)),
    "shorter": lambda arena, array: array[:-1],
    "reversed": lambda arena, array: array[::-1],
    "broadcast": lambda arena, array: like(array, strides=(0, *array.strides[1:])),
    "on the host": lambda arena, array: np.zeros(array.shape, array.dtype),
    "an interface": lambda arena, array: InterfaceArray(array),
}
OTHER_CHANGES = {
    "cache": [lambda arena: arena.cache(8000), lambda arena: arena.cache(0), lambda arena: arena.cache(8001)],
    "slot_mapping": [lambda _, slots=slots: slots for slots in ([5, 0, 14], [5, 0, 16], [5, 5, 15], [5, 0])],
    "pad_slot": [lambda _: None, lambda _: 5, lambda _: -1.0],
    "position": [lambda _, position=position: position for position in (-1, 0, 6, 7, 1.0)],
    "out": [lambda _: None],
}


def outcome(backend, name, arg, change, *, primed):
    forget_uploads()
    arena = Arena(backend)
    function, arguments = CALLS[name](arena)
    function(**arguments)
    if not primed:
        forget_uploads()
        for each in arguments.values():
            getattr(each, "_memo", {}).clear()
    try:
        result = function(**arguments | {arg: change(arena, arguments[arg])})
        result = result if result is None else backend.get(getattr(result, "array", result)).tobytes()
    except numkv.NumKVError as error:
        result = repr(error)
    return result, backend.get(arena.floats).tobytes()


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_call_has_the_same_outcome_with_a_replay_as_without(cuda, name):
    for arg, given in CALLS[name](Arena(cuda))[1].items():
        changes = dict(ARRAY_CHANGES) if isinstance(given, DeviceArray) else {}
        changes |= {i: lambda arena, _, make=make: make(arena) for i, make in enumerate(OTHER_CHANGES.get(arg, ()))}
        for label, change in changes.items():
            replayed, checked = (outcome(cuda, name, arg, change, primed=primed) for primed in (True, False))
            assert replayed == checked, (arg, label)


def forbid_checks(monkeypatch):
    for module in attention, write:
        monkeypatch.setattr(module, "as_array", None)


@pytest.mark.parametrize("library", [None, Torch, CuPy])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_other_arrays_that_are_alike_is_not_checked_again(cuda, monkeypatch, name, library):
    module = library and library(monkeypatch)
    foreign = getattr(module, "Tensor", getattr(module, "ndarray", lambda array: array))
    first, second = Arena(cuda), Arena(cuda)
    (function, earlier), (_, later) = CALLS[name](first), CALLS[name](second)
    later = {arg: foreign(each) if isinstance(each, DeviceArray) else each for arg, each in later.items()}
    later |= {arg: each for arg, each in earlier.items() if isinstance(each, numkv.Batch)}
    function(**earlier)
    forbid_checks(monkeypatch)
    function(**later)
    assert_same_bits(cuda.get(second.floats), cuda.get(first.floats))


def test_slots_that_were_changed_in_place_are_checked(cuda):
    function, arguments = CALLS["write to slots"](Arena(cuda))
    function(**arguments)
    arguments["slots"][2] = 16
    with pytest.raises(numkv.BoundsError):
        function(**arguments)


def test_slots_that_cannot_be_compared_by_their_bytes_are_never_recorded(cuda):
    function, arguments = CALLS["write to slots"](Arena(cuda))
    function(**arguments | {"slots": (5, 0, 15)})
    assert not ABSENT._memo


@pytest.mark.parametrize("start", [49, 95], ids=["before", "after"])
def test_one_shared_byte_is_an_overlap(cuda, start):
    pool = cuda.put(np.zeros(256, "float8_e5m2"))
    caches = pool[64:96].reshape(1, 2, 1, 16), pool[192:224].reshape(1, 2, 1, 16)
    apart, value, overlapping = (pool[at : at + 16].reshape(1, 1, 16) for at in (start % 16, 128, start))
    numkv.reshape_and_cache(apart, value, *caches, [0])
    with pytest.raises(numkv.OverlapError):
        numkv.reshape_and_cache(overlapping, value, *caches, [0])


def test_a_replay_needs_every_array_of_its_launch_and_no_other(cuda):
    arena = Arena(cuda)
    cache, rows = arena.cache(), tokens(arena).values()
    record = cache._backend.write_kv(*rows, cache._keys, cache._values, step()._writable_slots)
    arrays = *cache._arrays, *rows
    assert record(arrays[:-1], range(2)) is None
    replay = record(arrays, range(2))
    assert [replay(some) for some in (arrays, arrays[:-1], (*arrays, None))] == [True, False, False]


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": "int4"}, {"dtype": "int4", "k_scale": 0.5}], ids=str)
def test_layers_keep_their_own_scales_and_results_and_their_splits_get_scratch(cuda, rng, monkeypatch, options):
    caches = [cuda.allocate(1, 1100, 1, 32, **options, v_scale=scale) for scale in (0.25, 0.5, 0.5)]
    rows, query = cuda.put(normal(rng, (3, 2, 1100, 1, 32))), cuda.put(normal(rng, (1, 2, 32)))

    def steps():
        return [numkv.Batch([[0]], [1100], [count], block_size=1100) for count in (1100, 1)]

    def layer(cache, key_and_value, prompt, decode):
        numkv.write_kv(*key_and_value, cache, prompt)
        return numkv.paged_attention(query, cache, decode)

    expected, shared = layer(caches[2], rows[1], *steps()), steps()
    first = layer(caches[0], rows[0], *shared)
    forbid_checks(monkeypatch)
    second = layer(caches[1], rows[1], *shared)
    assert_same_bits(cuda.get(second), cuda.get(expected))
    assert not np.array_equal(cuda.get(first), cuda.get(second))


def test_a_replay_follows_the_stream_and_refuses_a_graph_or_a_gradient(interpreted, monkeypatch):
    torch, gpu = Torch(monkeypatch), interpreted.gpu
    function, arguments = CALLS["write"](Arena(interpreted))
    arguments["key"] = torch.Tensor(arguments["key"])
    function(**arguments)
    torch.current = 5
    gpu.clear_log()
    function(**arguments)
    assert gpu.events == [("wait_for", 5, 0), ("launch", 5, "copy_tokens")]
    gpu.capturing = {5}
    with pytest.raises(numkv.NumKVError, match="graph"):
        function(**arguments)
    arguments["key"].requires_grad = True
    with pytest.raises(numkv.DTypeError, match="gradient"):
        function(**arguments)
    assert len(gpu.launches) == 1


def test_a_replay_declines_arrays_of_another_gpu():
    from support.cuda_backend import cuda_backend

    with cuda_backend(interpreted=True, devices=2) as backend:
        function, arguments = CALLS["write"](Arena(backend))
        function(**arguments)
        elsewhere = numkv.cuda.runtime.memory.zeros((3, 2, 8), np.dtype(np.float32), 1)
        with pytest.raises(numkv.DeviceError):
            function(**arguments | {"key": elsewhere})
