"""Every failure that the driver can report is raised, and the CUDA side's own checks hold at their edges."""

import dataclasses
import sys

import numpy as np
import pytest
from cuda.test_driver import fake, scale  # noqa: F401
from support.cuda_bindings import FAKED, Status
from support.cuda_producers import InterfaceArray
from support.ptx import launch

import numkv
from numkv import BackendUnavailableError, BoundsError, DeviceError, DTypeError
from numkv.core.formats import CACHE_FORMATS
from numkv.core.operands import Indices, Plane, Scoring
from numkv.cuda.attention import plan
from numkv.cuda.backend import CudaBackend
from numkv.cuda.compiler import jit
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation
from numkv.interop import torch_tensors

pytestmark = pytest.mark.cuda


def use_every_call():
    driver.device_name()
    memory = Allocation(128, 0, 1)
    with driver.use_device(1):
        driver.device_of(memory.address)
    driver.zero(memory.address, 128, 1)
    driver.upload(memory.address, np.zeros(4), 1)
    launch(scale, 1, 2**16, 1, 0, memory.address, 1.0)
    driver.download(np.zeros(4), memory.address, 1)
    driver.wait_for(1, 2)
    driver.is_capturing(1)
    driver.synchronize_device()


@pytest.mark.parametrize("name", [name for name in FAKED if name != "cuInit"])
def test_a_failure_of_any_driver_call_is_raised(fake, monkeypatch, name):  # noqa: F811
    working, raised = getattr(fake.api, name), []

    def fail_once(*args):
        setattr(fake.api, name, working)
        return Status.CUDA_ERROR_UNKNOWN, *working(*args)[1:]

    setattr(fake.api, name, fail_once)
    monkeypatch.setattr(
        sys, "unraisablehook", lambda unraisable: raised.append(str(unraisable.exc_value))
    )  # from a free
    try:
        use_every_call()
    except driver.DriverError as error:
        raised.append(str(error))
    assert raised == ["the CUDA driver reported CUDA_ERROR_UNKNOWN"]


def test_a_failure_to_synchronize_is_raised(fake):  # noqa: F811
    fake.api.cuStreamSynchronize = lambda stream: (Status.CUDA_ERROR_ILLEGAL_ADDRESS,)
    with pytest.raises(driver.DriverError, match="ILLEGAL_ADDRESS"):
        driver.synchronize(0)


@pytest.mark.usefixtures("fake")
def test_a_negative_gpu_or_grid_is_refused():
    with pytest.raises(BackendUnavailableError, match="no GPU -1"):
        driver.use_device(-1)
    with pytest.raises(ValueError, match="limits"):
        driver.grid_shape(-1)


@pytest.mark.usefixtures("fake")
def test_without_the_package_or_under_the_simulator_the_reason_is_given(monkeypatch):
    monkeypatch.delitem(sys.modules, "numkv.cuda.compiler.toolkit")
    monkeypatch.setattr("numba.cuda.config.ENABLE_CUDASIM", 1)
    with pytest.raises(BackendUnavailableError, match="simulator"):
        driver.require()
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(BackendUnavailableError, match="needs the numba-cuda package"):
        driver.require()


@pytest.mark.parametrize("stored", CACHE_FORMATS.values(), ids=CACHE_FORMATS)
def test_a_format_without_a_codec_is_refused_by_name_though_its_items_are_another_formats(interpreted, stored):
    plane = interpreted.allocate(1, 1, 1, 32, dtype=stored.name)._keys
    plane = Plane(plane.rows, dataclasses.replace(stored, name="novel"), plane.scales, plane.dynamic, plane.groups)
    tokens, slots = interpreted.put(np.ones((1, 1, 32), np.float32)), Indices(np.zeros(1, np.int64))
    backend, sequences = CudaBackend(0), numkv.Batch([[0]], [1], block_size=1)._sequences
    for call in (
        lambda: backend.write_kv(tokens, tokens, plane, plane, slots),
        lambda: backend.read_kv(plane, plane, slots, tokens, tokens),
        lambda: backend.attend(tokens, plane, plane, sequences, Scoring(1.0), tokens, None),
    ):
        with pytest.raises(DTypeError, match="novel has no codec on CUDA"):
            call()
    assert not interpreted.gpu.launches


def plan_for(length):
    """Only the plan, since without the check the kernel would run for minutes."""
    plan._wholes(numkv.Batch([[0]], [length], block_size=length)._sequences, 1)


def take(array, **fields):
    return numkv.interop.views.as_array("x", InterfaceArray(array, **fields))


REFUSALS = [
    (TypeError, "no length", lambda array: len(array[0, 0])),
    (ValueError, "cannot be viewed", lambda array: array[0, 0].view("f2")),
    (ValueError, "cannot be viewed", lambda array: array[:, :3].view("f8")),
    (ValueError, "cannot be viewed", lambda array: array[:, ::2].view("f8")),
    (ValueError, "not an order", lambda array: array.transpose(0, 0)),
    (ValueError, "cannot reshape", lambda array: array.reshape(4)),
    (ValueError, "cannot reshape", lambda array: array.reshape(-1, -1, 8)),
    (ValueError, "stream is -2", lambda array: array.__dlpack__(stream=-2)),
    (BoundsError, "overflow", lambda array: take(array, strides=(-array.address - 1, 4))),
    (BoundsError, "overflow", lambda array: take(array[:1], strides=(2**63, 4))),
    (DTypeError, "and strides", lambda array: take(array, strides=(16, 4, 4))),
    (DTypeError, "and strides", lambda array: take(array, strides=(16,))),
    (DeviceError, "on no GPU", lambda array: take(array, data=(8, False))),
    (IndexError, "too many indices", lambda array: array[0, 0, 0]),
    (DTypeError, "and strides", lambda array: take(array, shape=(2, -1))),
    (BoundsError, "takes fewer than", lambda _: plan_for(plan.LONGEST)),
    (AttributeError, "absent", lambda array: CudaBackend(0).absent),
    (ValueError, "whole warps", lambda _: jit.Kernel(scale.function, "scale", 0, None)),
    (ValueError, "whole warps", lambda _: jit.Kernel(scale.function, "scale", 1056, None)),
    (ValueError, "an identifier", lambda _: jit.Kernel(scale.function, "échelle", 32, None)),
    (ValueError, "an identifier", lambda _: jit.Kernel(scale.function, "a scale", 32, None)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS)
def test_a_call_just_past_a_limit_is_refused(interpreted, error, message, call):
    with pytest.raises(error, match=message):
        call(interpreted.put(np.zeros((2, 4), np.float32)))


def test_block_tables_that_a_gpu_cannot_index_are_refused(monkeypatch):
    monkeypatch.setattr(plan, "LONGEST", 3)
    with pytest.raises(BoundsError, match="block_tables has 3 entries"):
        plan._wholes(numkv.Batch([[0], [1], [2]], [1, 1, 1], block_size=1)._sequences, 1)


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(BufferError, match="resolve_neg"):
        torch_tensors.device_view(torch._neg_view(torch.ones(2)))
    with pytest.raises(BufferError, match="no memory of its own"):
        torch_tensors.device_view(torch.ones(2, device="meta"))
