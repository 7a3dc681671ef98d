"""Which stream work runs on, what it waits for, and what it leaves the host to wait for, from the interpreter's log."""

import threading
import weakref

import numpy as np
import pytest
from support.cuda_producers import CuPy, DLPackArray, InterfaceArray, Torch, numba_array, numba_stream
from support.values import assert_rows_close, normal

import numkv
from numkv.core.operands import Indices
from numkv.cuda.kernels.transfer import resident
from numkv.cuda.runtime import memory
from numkv.cuda.runtime.queue import call

pytestmark = pytest.mark.cuda


@pytest.fixture
def gpu(interpreted):
    return interpreted.gpu


@pytest.fixture
def torch(monkeypatch):
    return Torch(monkeypatch)


def zeros(*shape):
    return memory.zeros(shape, np.dtype(np.float16))


def wrapped_cache(foreign):
    return numkv.PagedCache(foreign(zeros(2, 2, 1, 8)), foreign(zeros(2, 2, 1, 8)))


def order(gpu):
    """Launches as their streams, and waits as (waiting stream, awaited stream), since the last look."""
    events = gpu.logged("launch", "wait_for", "synchronize", "download")
    gpu.clear_log()
    assert {event.kind for event in events} <= {"launch", "wait_for"}
    return [event.stream if event.kind == "launch" else (event.stream, event.detail) for event in events]


@pytest.mark.parametrize("library", [Torch, CuPy])
def test_work_follows_the_current_stream_and_the_caches_last_one(gpu, monkeypatch, library):
    module = library(monkeypatch)
    foreign = module.Tensor if library is Torch else module.ndarray
    module.current = 5
    cache, rows = wrapped_cache(foreign), foreign(zeros(1, 1, 8))
    for module.current, expected in (6, [6]), (6, [6]), (7, [(7, 6), 7]), (0, [(0, 7), 0]):
        numkv.write_kv(rows, rows, cache, [0])
        assert order(gpu) == expected


def test_numkvs_own_arrays_follow_the_current_stream(gpu, interpreted, torch):
    cache = interpreted.allocate(2, 2, 1, 8)
    torch.current = 5
    numkv.copy_blocks(cache, [0], [1])
    assert order(gpu) == [(5, 0), 5]


def test_a_numba_arrays_stream_is_used_and_kept_alive_for_as_long_as_needed(gpu, interpreted):
    cache, stream = interpreted.allocate(2, 2, 1, 8), numba_stream(5)
    rows, alive = numba_array(zeros(1, 1, 8), stream), weakref.ref(stream)
    numkv.write_kv(rows, rows, cache, [0])
    assert order(gpu) == [(5, 0), 5]
    del rows, stream
    assert alive() is not None
    numkv.copy_blocks(cache, [0], [1])
    assert order(gpu) == [(0, 5), 0]
    assert alive() is None


def test_other_producers_are_waited_for_and_wait_in_turn(gpu, torch):
    torch.current = 5
    key_cache, value_cache = InterfaceArray(zeros(2, 2, 1, 8), stream=6), InterfaceArray(zeros(2, 2, 1, 8), stream=None)
    cache, rows = numkv.PagedCache(key_cache, value_cache), torch.Tensor(zeros(1, 1, 8))
    for stream, expected in (7, [(5, 7), 5, (7, 5)]), (1, [(5, 0), 5, (0, 5)]), (5, [5]), (None, [5]):
        key_cache.fields["stream"] = stream
        numkv.write_kv(rows, rows, cache, [0])
        assert order(gpu) == expected


def test_a_dlpack_producer_is_told_the_stream_of_each_call(gpu, torch):
    cache = wrapped_cache(DLPackArray)
    for torch.current, told in (5, 5), (0, 1):
        numkv.copy_blocks(cache, [0], [1])
        assert (cache.key_cache.consumers[-1], order(gpu)[-1]) == (told, torch.current)


def test_a_second_layer_neither_copies_nor_waits(gpu, interpreted, torch, rng):
    torch.current = 5
    caches = [interpreted.allocate(3, 4, 1, 8, dtype="int8", k_scale=0.1) for _ in range(2)]
    batch, sinks = numkv.Batch([[2, 0], [1]], [6, 2], [1, 2], block_size=4), normal(rng, 4, "bfloat16")
    query, rows = torch.Tensor(interpreted.put(normal(rng, (3, 2, 8)))), torch.Tensor(zeros(3, 1, 8))
    for cache in caches:
        options = {"alibi_slopes": [0.5, 0.25], "sinks": torch.Tensor(interpreted.put(sinks[::2]))}
        gpu.clear_log()
        numkv.write_kv(rows, rows, cache, batch)
        numkv.paged_attention(query, cache, batch, **options).__dlpack__(stream=5)
        assert gpu.logged("download", "synchronize", "wait_for") == []
        assert {event.stream for event in gpu.logged("launch")} == {5}
    assert gpu.logged("upload") == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_changed_slopes_and_sinks_take_effect(cuda, rng, dtype):
    arrays, slopes = [normal(rng, (1, 2, 3, 8)) for _ in range(3)], np.float32([0.5, 0.25])
    for _ in range(2):
        slopes *= 2
        sinks = normal(rng, 2, dtype)[::-1]
        out = numkv.attention(*map(cuda.put, arrays), alibi_slopes=slopes, sinks=cuda.put(sinks))
        assert_rows_close(cuda.get(out), numkv.reference.attention(*arrays, alibi_slopes=slopes, sinks=sinks), 2e-5)


def test_a_resident_array_is_uploaded_once_and_freed_after_its_last_stream(gpu, torch):
    indices, addresses = Indices(np.arange(4)), set()
    gpu.clear_log()
    for torch.current in 5, 6:
        with call(memory.empty((), np.int8)) as queue:
            addresses.add(resident(queue, indices))
    del indices
    del queue
    events = [event for event in gpu.events if event.kind == "wait_for" or event.detail == 32]
    assert events == [("allocate", 5, 32), ("upload", 5, 32), ("wait_for", 6, 5), ("wait_for", 5, 6), ("free", 5, 32)]
    assert len(addresses) == 1


def test_memory_that_another_thread_took_meanwhile_stays_ordered(gpu, torch):
    def use_elsewhere():
        torch.current = 6
        with call(array):
            pass

    torch.current = 5
    array = zeros(1)
    with call(array):
        thread = threading.Thread(target=use_elsewhere)
        thread.start()
        thread.join()
        gpu.clear_log()
    assert order(gpu) == [(6, 5)]


def test_an_export_is_ready_on_the_consumers_stream(gpu, torch):
    torch.current = 5
    result = zeros(1)
    result.__dlpack__(stream=5)
    assert (result.__cuda_array_interface__["stream"], order(gpu)) == (5, [])
    torch.current = 6
    assert (result.__cuda_array_interface__["stream"], order(gpu)) == (6, [(6, 5)])


@pytest.mark.parametrize(("consumer", "waits"), [(5, []), (7, [(7, 5)]), (None, [(0, 5)]), (1, [(0, 5)]), (-1, [])])
def test_exported_memory_may_go_to_any_stream_and_is_freed_once_the_device_is_idle(gpu, torch, consumer, waits):
    torch.current = 5
    capsule = zeros(1).__dlpack__(stream=consumer)
    assert order(gpu) == waits
    del capsule
    assert gpu.events == []
    zeros(2**25).__cuda_array_interface__  # noqa: B018
    assert [event[:2] for event in gpu.logged("synchronize", "free")] == [("synchronize", None), *[("free", 0)] * 2]


def test_a_stream_that_is_being_captured_is_refused_before_any_work(gpu, interpreted, torch):
    cache = interpreted.allocate(2, 2, 1, 8)
    torch.current, gpu.capturing = 5, {5}
    gpu.clear_log()
    with pytest.raises(numkv.NumKVError, match="graph"):
        numkv.copy_blocks(cache, [0], [1])
    assert not gpu.logged("launch", "upload", "wait_for")


def test_indices_that_another_thread_uploads_during_a_call_are_waited_for(gpu, torch):
    array, indices = zeros(1), Indices(np.arange(3))
    torch.current = 5
    with call(array) as queue:
        torch.current = 0
        with call(zeros(1)) as other:
            resident(other, indices)
        gpu.clear_log()
        resident(queue, indices)
        assert order(gpu) == [(5, 0)]
