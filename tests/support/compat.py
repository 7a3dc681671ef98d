"""Shared by the tests of other systems' operators, whose arguments are dicts of arrays and options."""

import contextlib
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from numkv.dispatch import backends
from support.values import assert_same_bits


def placed(backend, arguments):
    """The arguments, with a copy of each array on the back end."""

    def place(array):
        copy = array.copy()
        copy.flags.writeable = array.flags.writeable
        return backend.put(copy)

    return {name: place(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}


def as_torch(arguments):
    torch = pytest.importorskip("torch")

    def convert(array):
        if array.dtype == "bfloat16":
            return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(array)

    return {name: convert(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}


def assert_refused(backend, operator, arguments, arg, error):
    """The error names `arg`, and no array has changed."""
    on_device = placed(backend, arguments)
    with pytest.raises(error) as caught:
        operator(**on_device)
    assert caught.value.arg == arg, caught.value
    assert arg in caught.value.reason
    for name, original in arguments.items():
        if isinstance(original, np.ndarray):
            assert_same_bits(backend.get(on_device[name]), original)


@contextlib.contextmanager
def gpu_reach(longest):
    """Lowers the GPU's limit on keys and rows, which no cache in a test could reach."""
    gpu = backends["cuda:0"]
    assert gpu.LONGEST == 2**29
    with mock.patch.object(gpu, "LONGEST", longest):
        yield


def peak_bytes(warm_up, measured):
    warm_up()
    tracemalloc.start()
    try:
        measured()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
