"""The DLPack reader and writer, against torch and NumPy as real producers and consumers of host memory."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from support.dlpack_producers import Exported
from support.values import assert_same_bits, normal, random_bits
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

import numkv
from numkv.interop import dlpack

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "bfloat16"]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


class Legacy:
    """A producer from before versioned capsules."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Versioned(Legacy):
    """Hides that it is torch's, whose tensors have a shorter way in."""

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Versioned, Legacy], ids=["torch", "versioned", "legacy"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_torch_tensors_are_written_in_place(rng, dtype, wrap):
    bits = torch.from_numpy(random_bits(rng, (2, 1, 3, 2, 16), np.uint8) % 2)
    new, storage = (each.view(getattr(torch, dtype)) for each in (bits, torch.zeros(2, 1, 5, 2, 16, dtype=torch.uint8)))
    assert dlpack.borrow(wrap(new)).dtype == dtype
    numkv.kv_cache_update(*(wrap(each[:, :, :, side]) for each in (storage, new) for side in (0, 1)), 1)
    assert torch.equal(storage.view(torch.uint8), torch.nn.functional.pad(bits, (0, 0, 0, 0, 1, 1)))


def tensor_of(array):
    """A copy."""
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def bits_of(array):
    return array.view(torch.uint8).numpy() if isinstance(array, torch.Tensor) else array.view(np.uint8)


def use_every_operation(wrap, dtype, stored):
    """The results and the destinations, with every array argument passed through `wrap`."""
    rng, written = np.random.default_rng(0), []

    def given(values, kind=None):
        array = np.array(values, kind)
        written.append(array if wrap is None else tensor_of(array))
        return written[-1] if wrap is None else wrap(written[-1])

    def drawn(*shape, kind=dtype):
        return given(normal(rng, shape, kind))

    scales = {"k_scale": given([0.5, 2], dtype), "v_scale": given(0.25, dtype)} if stored != dtype else {}
    paged = [drawn(4, 4, 2, 16, kind=stored) for _ in range(2)]
    cache, dense = numkv.PagedCache(*paged, **scales), [drawn(2, 2, 6, 16, kind=stored) for _ in range(2)]
    batch = numkv.Batch(given([[2, 0], [1, 3]], "i4"), given([6, 3]), given([2, 1], "u1"), block_size=4)
    options = {"alibi_slopes": drawn(4), "sinks": drawn(4), "return_lse": True}
    numkv.write_kv(drawn(3, 2, 16), drawn(3, 2, 16, kind=stored), cache, given([0, 1, 6], "i2"))
    numkv.reshape_and_cache(drawn(1, 2, 16, kind=stored), drawn(1, 2, 16, kind=stored), *paged, given([9]))
    numkv.kv_cache_update(*dense, drawn(2, 2, 1, 16, kind=stored), drawn(2, 2, 1, 16, kind=stored), given([5, 2]))
    numkv.copy_blocks(cache, given([2]), given([3]))
    query, out = drawn(3, 4, 16), drawn(3, 4, 16)
    numkv.apply_rope(query, given([4, 5, 2]), drawn(6, 8), drawn(6, 8), out=query)
    returned, lse = numkv.paged_attention(query, cache, batch, mask=drawn(3, 1, 6), out=out, **options)
    assert returned is out
    mask = given([True, False, True, True, True, True])
    results = [
        *numkv.attention(drawn(2, 4, 1, 16), *dense, given([6, 3]), mask=mask, **options),
        *numkv.merge_attention([out, query], [given(lse), drawn(3, 4, kind="float32")]),
        *numkv.merge_attention(drawn(2, 3, 16), drawn(2, 3, kind="float32")),
        *numkv.read_kv(cache, given([9, 0])),
        numkv.attention_mass(query, cache, batch),
    ]
    assert {type(result) for result in results} == {np.ndarray}
    return [bits_of(each.reshape(-1)) for each in results + written]


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Versioned], ids=["torch", "versioned"])
@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16",) * 2, ("float32",) * 2, ("float16", "float8_e4m3fn")])
def test_tensors_serve_as_every_argument_of_every_operation(wrap, dtype, stored):
    expected = use_every_operation(None, dtype, stored)
    for actual, wanted in zip(use_every_operation(wrap, dtype, stored), expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:, ::2].T, lambda x: x[2].expand(3, 6), lambda x: x[3, 5], lambda x: x[4:, 6:], torch.nn.Parameter],
)
def test_a_view_of_a_tensor_is_the_same_memory(view):
    tensor = view(torch.arange(24.0, dtype=torch.bfloat16).reshape(4, 6)).requires_grad_(False)
    array = dlpack.host_view(tensor)
    assert (array.shape, array.tolist()) == (tensor.shape, tensor.tolist())
    assert not array.size or array.ctypes.data == tensor.data_ptr()


def test_an_index_or_option_tensor_that_overlaps_a_destination_is_refused():
    memory = torch.zeros(4, 1, 1, 8)
    indices, tokens, other = (
        memory.view(torch.int64)[0, 0, 0, :1],
        np.ones((1, 1, 8), "f4"),
        np.zeros((4, 1, 1, 8), "f4"),
    )
    cache, batch = numkv.PagedCache(memory, other), numkv.Batch([[0]], [1], block_size=1)
    calls = [
        lambda: numkv.reshape_and_cache(tokens, tokens, memory, other, indices),
        lambda: numkv.kv_cache_update(memory[:1], other[:1], tokens[None], tokens[None], indices),
        lambda: numkv.write_kv(tokens, tokens, cache, indices),
        lambda: numkv.copy_blocks(cache, [1], indices),
        lambda: numkv.apply_rope(tokens, indices, *numkv.rope_tables(8, 1), out=memory[0]),
        lambda: numkv.attention(tokens[None], other[:1], other[:1], indices, out=memory[:1]),
        lambda: numkv.paged_attention(
            tokens, numkv.PagedCache(other[:2], other[2:]), batch, sinks=memory[0, 0, 0, :1], out=memory[0]
        ),
    ]
    for call in calls:
        with pytest.raises(numkv.OverlapError, match="shares memory with"):
            call()
    assert not memory.any()


def test_a_tensor_stays_the_callers_to_resize_or_replace():
    key, value = torch.ones(2, 4, 1, 8), torch.ones(2, 4, 1, 8)
    row = torch.full((1, 1, 8), 2.0)
    cache, storage = numkv.PagedCache(key, value), StorageWeakRef(key.untyped_storage())
    numkv.write_kv(row, row, cache, [7])
    assert row.resize_(100).shape == (100,)
    key.data = torch.zeros(1)
    assert not storage.expired()
    for each in cache, pickle.loads(pickle.dumps(cache)):
        assert numkv.read_kv(each, [6, 7])[0][:, 0, 0].tolist() == [1, 2]
    del cache
    assert storage.expired()


def uses_of(cache):
    """Whether each call writes the cache, and the call. The first two are of the kind that is replayed."""
    rows, batch = np.ones((1, 1, 8), np.float32), numkv.Batch([[0]], [1], block_size=4)
    other = numkv.PagedCache.allocate(2, 4, 1, 8, dtype="float32")
    return [
        (True, lambda: numkv.write_kv(rows, rows, cache, batch)),
        (False, lambda: numkv.paged_attention(rows, cache, batch)),
        (True, lambda: numkv.write_kv(rows, rows, cache, [1])),
        (True, lambda: numkv.copy_blocks(other, [0], [1], target=cache)),
        (False, lambda: numkv.copy_blocks(cache, [0], [1], target=other)),
        (False, lambda: numkv.attention_mass(rows, cache, batch)),
        (False, lambda: numkv.read_kv(cache, [0])),
        (False, lambda: numkv.reference.read_kv(cache, [0])),
        (False, lambda: pickle.dumps(cache)),
    ]


@pytest.mark.parametrize(
    ("wrap", "move", "frees"),
    [
        (lambda tensor: tensor, torch.Tensor.share_memory_, True),
        (lambda tensor: tensor[1:], torch.Tensor.share_memory_, True),
        (lambda tensor: tensor.numpy()[1:], torch.Tensor.share_memory_, True),
        (lambda tensor: tensor, lambda tensor: tensor.resize_(2**16), True),
        (lambda tensor: tensor, lambda tensor: tensor.untyped_storage().resize_(0), True),
        (lambda tensor: tensor, lambda tensor: tensor.set_(torch.zeros(3, 4, 1, 8)), False),
    ],
    ids=["shared", "a view's base shared", "shared under NumPy", "grown", "emptied", "set"],
)
def test_a_cache_whose_tensor_has_moved_is_refused(wrap, move, frees):
    key, value = torch.zeros(3, 4, 1, 8), torch.zeros(3, 4, 1, 8)
    uses = uses_of(numkv.PagedCache(wrap(key), wrap(value)))
    for _, use in uses:
        use()
    move(value)
    key.fill_(7)
    for writes, use in uses:
        if writes or frees:
            with pytest.raises(numkv.InvalidArgumentError, match="value_cache has moved since it was wrapped"):
                use()
        else:
            use()
    assert (key == 7).all()


def test_an_array_that_its_library_never_changes_is_read_but_not_written():
    like_jax = type("ArrayImpl", (Legacy,), {"__module__": "jaxlib._jax"})
    rows, (k_cache, v_cache) = like_jax(np.ones((1, 1, 1, 4))), np.zeros((2, 1, 1, 1, 4))
    with pytest.raises(numkv.InvalidArgumentError, match="v_cache is read-only"):
        numkv.kv_cache_update(k_cache, like_jax(v_cache), rows, rows, 0)
    numkv.kv_cache_update(k_cache, v_cache, rows, rows, 0)
    assert v_cache.all()


def with_storage_of(nbytes):
    """As a sharded model leaves the tensors that it has put away."""
    tensor = torch.ones(2, 1, 1, 4)[1:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(1, 1, 1, 4)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(1, 1, 1, 4, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.ones(1, 1, 1, 4, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.ones(1, 1, 1, 4, device="meta"), "device meta"),
        (lambda: torch.empty(1, 1, 1, 4, dtype=torch.int4), "torch.int4"),
        (lambda: with_storage_of(0), "no memory"),
        (lambda: with_storage_of(20), "buffer"),
        (fake, "no memory"),
        (lambda: Versioned(fake()), "no memory"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(make, reason):
    cache, rows = np.zeros((2, 1, 1, 1, 4), np.float32), np.ones((1, 1, 1, 4), np.float32)
    with pytest.raises(numkv.DTypeError, match=f"new_v cannot be shared.*{reason}"):
        numkv.kv_cache_update(*cache, rows, make(), 0)
    assert not cache.any()


def test_a_lazily_negated_tensor_is_not_borrowed():
    with pytest.raises(BufferError, match="resolve_neg"):
        dlpack.borrow(torch.ones(2, dtype=torch.complex64).conj().imag)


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
