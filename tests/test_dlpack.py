"""The DLPack reader and writer, against torch and NumPy as real producers and consumers of host memory."""

import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same_bits, normal, random_bits

import numkv
from numkv import dlpack

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "bfloat16"]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


class Legacy:
    """A producer from before versioned capsules."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Exported:
    def __init__(self, array, device=(dlpack.CPU, 0), versioned=True):
        described = array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable
        self.tensor, self.versioned = dlpack.Tensor(array, *described, device), versioned

    def __dlpack_device__(self):
        return self.tensor.device

    def __dlpack__(self, *, max_version=None, **options):
        return dlpack.export(self.tensor, max_version if self.versioned else None)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Legacy], ids=["versioned", "legacy"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_torch_tensors_are_written_in_place(rng, dtype, wrap):
    bits = torch.from_numpy(random_bits(rng, (2, 1, 3, 2, 16), np.uint8) % 2)
    new, storage = (each.view(getattr(torch, dtype)) for each in (bits, torch.zeros(2, 1, 5, 2, 16, dtype=torch.uint8)))
    assert dlpack.borrow(wrap(new)).dtype == dtype
    numkv.kv_cache_update(*(wrap(each[:, :, :, side]) for each in (storage, new) for side in (0, 1)), 1)
    assert torch.equal(storage.view(torch.uint8), torch.nn.functional.pad(bits, (0, 0, 0, 0, 1, 1)))


def test_bfloat16_tensors_serve_as_every_argument_of_attention(rng):
    arrays = [normal(rng, shape, "bfloat16") for shape in [(1, 2, 3, 8), (1, 1, 5, 8), (1, 1, 5, 8), (2,)]]
    *tensors, sinks = (torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) for array in arrays)
    out = torch.empty_like(tensors[0])
    assert numkv.attention(*tensors, torch.tensor([4]), sinks=sinks, out=out) is out
    expected = numkv.attention(*arrays[:3], [4], sinks=arrays[3])
    assert_same_bits(out.view(torch.int16).numpy().view(ml_dtypes.bfloat16), expected)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1)])
def test_tensors_with_at_most_one_element_go_both_ways(shape):
    assert dlpack.host_view(torch.full(shape, 7, dtype=torch.bfloat16)).tolist() == np.full(shape, 7).tolist()
    assert torch.from_dlpack(Exported(np.full(shape, 7))).tolist() == np.full(shape, 7).tolist()


def test_a_wrapped_producer_lives_exactly_as_long_as_its_view():
    array = np.arange(4)
    alive, view = weakref.ref(array), dlpack.host_view(Legacy(array))[::-1]
    del array
    assert alive() is not None
    assert view.tolist() == [3, 2, 1, 0]
    del view
    assert alive() is None


def test_what_cannot_be_shared_is_refused_by_name():
    rows, cache, read_only = torch.ones(1, 1, 1, 4), np.zeros((1, 1, 1, 4), np.float32), np.zeros((1, 1, 1, 4), "f4")
    read_only.flags.writeable = False
    for v_cache, error, reason in [
        (rows.clone().requires_grad_(), numkv.DTypeError, r"v_cache requires a gradient.*detach"),
        (rows.to_sparse(), numkv.DTypeError, "v_cache cannot be shared"),
        (torch.empty(1, 1, 1, 4, dtype=torch.float4_e2m1fn_x2), numkv.DTypeError, "v_cache cannot be shared"),
        (Exported(rows.numpy(), device=(8, 0)), numkv.DTypeError, "neither the host nor CUDA"),
        (Exported(read_only), numkv.InvalidArgumentError, "v_cache is read-only"),
    ]:
        with pytest.raises(error, match=reason):
            numkv.kv_cache_update(cache, v_cache, rows, rows, 0)
    assert not cache.any()


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_takes_an_export_and_keeps_its_owner_alive(dtype, versioned):
    array = np.zeros((4, 6, 3), dtype)[1:, ::2].transpose(2, 0, 1)
    address, alive, tensor = (
        array.ctypes.data,
        weakref.ref(array),
        torch.from_dlpack(Exported(array, versioned=versioned)),
    )
    del array
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, dtype), address)
    assert (tensor.shape, tensor.stride()) == ((3, 3, 3), (1, 18, 6))
    assert alive() is not None
    del tensor
    assert alive() is None


def test_an_export_that_nobody_takes_is_released_even_by_an_exception():
    array = np.zeros(3)
    alive = weakref.ref(array)
    with pytest.raises(ZeroDivisionError):
        _ = Exported(array).__dlpack__(max_version=(1, 0)), 1 / 0
    del array
    assert alive() is None


def test_an_export_says_if_it_is_read_only_or_is_refused():
    array = np.frombuffer(bytes(16), np.float32)
    assert not np.from_dlpack(Exported(array)).flags.writeable
    with pytest.raises(BufferError):
        Exported(array).__dlpack__()
    with pytest.raises(BufferError, match="strides"):
        Exported(np.ndarray(2, np.float32, bytearray(16), strides=(5,))).__dlpack__()
