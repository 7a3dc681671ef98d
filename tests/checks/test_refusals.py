"""Any one corrupted argument of any operation gives a typed error, with every byte unchanged."""

import inspect
import itertools
import operator
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.fault_tables import OPERATIONS
from support.faults import repeat_first
from support.guarded import Memory, on_device, read_only
from support.scenarios import CacheSpec, assert_cache_equals_twin
from support.values import normal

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
