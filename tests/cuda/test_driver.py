"""The real driver module, over strict stand-ins for the binding calls that run kernels on the PTX interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from support.cuda_bindings import FAKED, MAX_SHARED_BYTES, FakeCuda, Status, fake_cuda
from support.cuda_producers import Torch
from support.ptx import launch

import numkv
from numkv.core.errors import BackendUnavailableError
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import kernel
from numkv.cuda.compiler.scalars import Address, Float32, Int32
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.cuda.runtime.memory import from_host

pytestmark = pytest.mark.cuda

MIB = 1 << 20


@pytest.fixture
def fake():
    with fake_cuda() as cuda:
        yield cuda


@kernel(threads=32)
def scale(count: Int32, data: Address, factor: Float32):
    index = ptx.block_x() * 32 + ptx.thread_index()
    if index < count:
        ptx.store_f32(data + index * 4, ptx.load_f32(data + index * 4) * factor)


@pytest.mark.parametrize("name", FAKED)
def test_the_fake_has_the_parameters_of_the_binding(name):
    declared = getattr(bindings, name).__doc__.splitlines()[0].removeprefix(f"{name}(").removesuffix(")")
    names = [parameter.split(":")[0].split()[-1].lstrip("*") for parameter in declared.split(",") if parameter]
    code = getattr(FakeCuda, name).__code__
    assert list(code.co_varnames[1 : code.co_argcount]) == names


def refusal_in_new_process(setup="", **environment):
    script = f"import sys\n{setup}\nfrom numkv.cuda.runtime import driver\n"
    script += "print('numba.cuda' in sys.modules)\ndriver.require()"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.stdout == "False\n"
    return result.stderr.splitlines()[-1]


def test_a_missing_package_is_named():
    refusal = refusal_in_new_process("sys.modules['numba_cuda'] = sys.modules['cuda'] = None")
    assert refusal.startswith("numkv.core.errors.BackendUnavailableError: CUDA needs the numba-cuda package")
    assert "pip install '.[cuda]'" in refusal


def test_under_numbas_simulator_the_module_imports_and_says_why_it_cannot_run():
    refusal = refusal_in_new_process(NUMBA_ENABLE_CUDASIM="1")
    assert refusal.startswith("numkv.core.errors.BackendUnavailableError: Numba's CUDA simulator")


def test_a_missing_driver_is_named(fake):
    def no_library(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    for initialise in (no_library, lambda flags: (Status.CUDA_ERROR_STUB_LIBRARY,)):
        fake.api.cuInit = initialise
        with pytest.raises(BackendUnavailableError, match=r"needs an NVIDIA driver.*install"):
            driver.require()


def test_a_driver_older_than_the_compiler_is_named(fake):
    fake.api.cuModuleLoadData = lambda image: (Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None)
    with pytest.raises(BackendUnavailableError, match="older than the CUDA compiler"):
        launch(scale, 1, 0, 0, 0, 0, 1.0)


def test_the_logger_names_each_launch(fake, caplog):
    driver.current_device()
    run = driver.launcher(scale, (2, 1, 1), 0)
    parameters = scale.parameters.pack({"count": 0, "data": 0, "factor": 1.0})
    run(0, parameters)
    with caplog.at_level("DEBUG", "numkv"):
        run(0, parameters)  # as a replay does
    assert caplog.messages == ["scale was queued on CUDA stream 0x0 (grid (2, 1, 1))"]


def test_a_missing_gpu_is_named(fake):
    fake.capabilities = []
    with pytest.raises(BackendUnavailableError, match="needs a GPU"):
        driver.require()
    fake.api.cuInit = lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)
    with pytest.raises(BackendUnavailableError, match="needs a GPU"):
        driver.use_device(0)


def test_an_unknown_or_old_gpu_is_refused(fake):
    fake.capabilities = [(7, 0)]
    with pytest.raises(BackendUnavailableError, match="no GPU 1"):
        driver.use_device(1)
    with pytest.raises(BackendUnavailableError, match=r"capability 7\.0"):
        driver.use_device(0)


@pytest.mark.parametrize(("gpu", "target"), [((7, 5), (7, 5)), ((8, 9), (8, 0)), ((9, 0), (9, 0)), ((12, 0), (9, 0))])
def test_a_gpu_takes_the_nearest_target_below_it(fake, gpu, target):
    fake.capabilities = [gpu]
    assert (driver.capability(), driver.device_name()) == (target, "A fake")


def test_a_round_trip_waits_only_to_download(fake):
    driver.current_device()
    memory, result = Allocation(160, 0, 5), np.ones(40, np.float32)
    driver.upload(memory.address, np.arange(40, dtype=np.float32), 5)
    driver.zero(memory.address + 156, 4, 5)
    launch(scale, 2, 0, 5, 40, memory.address, 0.5)
    driver.download(result, memory.address, 5)
    del memory
    assert result.tolist() == [*np.arange(39) / 2, 0]
    assert fake.calls == [(0, name, 5) for name in ("upload", "fill", "launch", "download", "synchronize", "free")]


def test_kernels_load_once_for_each_device_and_its_architecture(fake):
    for ordinal in (0, 1, 0, 1):
        with driver.use_device(ordinal):
            assert driver.current_device() == ordinal
            launch(scale, 1, 0, 0, 0, 0, 1.0)
    assert fake.contexts == []
    assert [module.text for module in fake.modules] == [scale.ptx((8, 0)), scale.ptx((9, 0))]


def test_large_shared_memory_is_opted_into_once(fake):
    for shared_bytes in (48 * 1024, 64 * 1024, MAX_SHARED_BYTES):
        launch(scale, 1, shared_bytes, 0, 0, 0, 1.0)
    assert [call[1] for call in fake.calls] == ["launch", "opt in", "launch", "launch"]
    with pytest.raises(driver.DriverError, match="CUDA_ERROR_INVALID_VALUE"):
        launch(scale, 1, MAX_SHARED_BYTES + 1, 0, 0, 0, 1.0)


def test_empty_work_is_not_sent(fake):
    driver.current_device()
    memory = Allocation(0, 0, 0)
    driver.zero(memory.address, 0, 0)
    driver.upload(memory.address, np.empty(0), 0)
    driver.download(np.empty(0), memory.address, 0)
    launch(scale, (4, 0), 0, 0, 0, 0, 1.0)
    driver.wait_for(3, 3)
    assert fake.calls == []


def test_bad_grids_and_host_arrays_are_refused(fake):
    with pytest.raises(ValueError, match="limits"):
        launch(scale, (1, 65536), 0, 0, 0, 0, 1.0)
    with pytest.raises(ValueError, match="C-contiguous"):
        driver.upload(0, np.zeros(4)[::2], 0)
    with pytest.raises(ValueError, match="writable"):
        driver.download(np.frombuffer(bytes(8)), 0, 0)
    with pytest.raises(MemoryError), driver.use_device(0):
        Allocation(2**31, 0, 0)


def allocation(nbytes, ordinal=0, *, exported=False):
    with driver.use_device(ordinal):
        memory = Allocation(nbytes, ordinal, 5)
    memory.exported = exported
    return memory


def test_memory_is_freed_on_its_own_device_after_the_last_stream_that_used_it(fake):
    memory = allocation(8, 1)
    assert (memory.device, driver.device_of(memory.address), driver.device_of(64)) == (1, 1, None)
    memory.last = 6
    del memory
    assert fake.calls == [(1, "record", 6), (1, "wait", 5), (1, "destroy event"), (1, "free", 5)]
    assert driver.current_device() == 0


@pytest.mark.parametrize(("nbytes", "count"), [(64 * MIB, 1), (16 * MIB, 4), (8, 1024)])
def test_exported_memory_gathers_and_is_freed_once_the_device_is_idle(fake, nbytes, count):
    for _ in range(2):
        for _ in range(count):
            assert fake.calls == []
            allocation(nbytes, exported=True)
        assert fake.calls == [(0, "synchronize device"), *[(0, "free", 0)] * count]
        fake.calls.clear()


def test_exported_memory_is_freed_before_an_allocation_is_refused(fake):
    allocation(8, exported=True)
    with pytest.raises(numkv.OutOfMemoryError):
        allocation(2**31)
    assert fake.calls == [(0, "synchronize device"), (0, "free", 0)]


def test_the_pool_keeps_spare_memory_beside_any_caches_and_gives_theirs_back(fake):
    caches = []
    for count in range(1, 5):
        caches.append(allocation(300 * MIB))
        assert 128 * MIB <= fake.thresholds[1] - count * 300 * MIB <= 512 * MIB
    caches.clear()
    assert fake.thresholds[1] <= 512 * MIB


def test_first_allocations_that_race_share_one_pool(fake):
    create, other = fake.api.cuMemPoolCreate, []

    def create_after_another_thread(properties):
        fake.api.cuMemPoolCreate = create
        other.append(allocation(300 * MIB))
        return create(properties)

    fake.api.cuMemPoolCreate = create_after_another_thread
    allocation(300 * MIB)
    other.clear()
    assert driver._pools[0].used == 0


def test_a_pool_is_open_to_the_gpus_that_can_reach_it(fake):
    fake.capabilities *= 2
    fake.api.cuDeviceCanAccessPeer = lambda peer, owner: (Status.CUDA_SUCCESS, (int(peer), int(owner)) != (3, 1))
    allocation(8, 1)
    assert fake.peers == {2: [0, 2]}


def test_public_calls_stay_on_their_device_and_stream_and_leave_the_context_alone(fake, monkeypatch):
    torch, values = Torch(monkeypatch), np.arange(16, dtype=np.float32).reshape(2, 1, 8)
    torch.current = 5
    cache = numkv.PagedCache.allocate(1, 2, 1, 8, dtype="float32", device="cuda:1")
    rows, batch = torch.Tensor(from_host(values, 1)), numkv.Batch([[0]], [2], [2], block_size=2)
    numkv.write_kv(rows, rows, cache, batch)
    out = numkv.paged_attention(rows, cache, batch, sliding_window=1)
    assert {call[1] for call in fake.calls} <= {"fill", "upload", "opt in", "launch", "free"}
    np.testing.assert_allclose(out.copy_to_host(), values, rtol=1e-5)
    del cache, rows, batch, out
    assert {(call[0], call[2]) for call in fake.calls if call[1] != "opt in"} == {(1, 5)}
    assert fake.contexts == []
    assert fake.memory._regions == {}
