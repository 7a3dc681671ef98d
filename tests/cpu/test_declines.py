"""The edges of each condition under which a call must not be replayed, but checked in full."""

import numpy as np
import pytest
from support.replayed_calls import Arena, attention_call, forget, scatter_call, step, update_call, write_call

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError
from numkv.cpu.runtime import replay
from numkv.cpu.runtime.signatures import MOST_ARGUMENTS
from numkv.ops.checked import ABSENT


@pytest.fixture(autouse=True)
def _forget():
    forget()


def armed(make):
    function, arguments = make(Arena())
    function(**arguments)
    return lambda **changes: function(**arguments | changes)


@pytest.mark.parametrize("start", [49, 95], ids=["before", "after"])
@pytest.mark.parametrize("operation", ["reshape_and_cache", "write_kv"])
def test_one_shared_byte_is_an_overlap(operation, start):
    pool = np.zeros(256, np.uint8).view("float8_e5m2")
    caches = pool[64:96].reshape(1, 2, 1, 16), pool[192:224].reshape(1, 2, 1, 16)
    stored = caches if operation == "reshape_and_cache" else [numkv.PagedCache(*caches)]
    apart, value, overlapping = (pool[at : at + 16].reshape(1, 1, 16) for at in (0, 16, start))
    getattr(numkv, operation)(apart, value, *stored, [0])
    with pytest.raises(OverlapError):
        getattr(numkv, operation)(overlapping, value, *stored, [0])


def scatter(slots, blocks=70, **options):
    rows = np.arange(1, len(slots) + 1, dtype=np.float32).reshape(-1, 1, 1)
    caches = np.zeros((2, blocks, 1, 1, 1), np.float32)
    numkv.reshape_and_cache(rows, rows, *caches, slots, **options)
    return caches[0].ravel().tolist()


@pytest.mark.parametrize(
    ("slots", "options"),
    [
        ((1, 0), {}),
        (np.int16([1, 0]), {}),
        (np.zeros(9, np.uint8)[1:].view(np.int64), {}),
        (np.arange(replay.MOST_SLOTS + 1), {}),
        ([-1], {"blocks": 0, "pad_slot": -1}),
        ([0], {"pad_slot": 2**63}),
    ],
    ids=["tuple", "int16", "unaligned", "too many", "no blocks", "huge pad_slot"],
)
def test_slots_that_compiled_code_cannot_check_are_never_recorded(slots, options):
    assert scatter(slots, **options) == scatter(slots, **options)
    assert not ABSENT._memo


def test_more_arguments_than_the_kernel_has_room_for_are_not_recorded():
    assert replay.record(None, None, (np.zeros(1),) * (MOST_ARGUMENTS + 1), range(1)) is None


def test_another_number_of_arguments_is_declined():
    function, arguments = scatter_call(Arena())
    function(**arguments)
    [[recorded]] = ABSENT._memo.values()
    arrays = (arguments[name] for name in ("slot_mapping", "key_cache", "value_cache", "key", "value"))
    operands = *arrays, None, "NHD", None
    assert [recorded(some) for some in (operands, operands[:-1], (*operands, None))] == [True, False, False]


@pytest.mark.parametrize(
    ("make", "changes", "error"),
    [
        (scatter_call, {"layout": ["NHD"]}, InvalidArgumentError),
        (scatter_call, {"block_size": [4]}, DTypeError),
        (scatter_call, {"pad_slot": [4]}, DTypeError),
        (update_call, {"circular": 0.0}, DTypeError),
        (update_call, {"position": -(2**64)}, BoundsError),
        (attention_call, {"batch": None}, DTypeError),
        (write_call, {"pad_slot": 0}, InvalidArgumentError),
        (write_call, {"pad_slot": -1.0}, DTypeError),
        (attention_call, {"causal": 1.0}, DTypeError),
        (attention_call, {"return_lse": 0.0}, DTypeError),
        (attention_call, {"softcap": [1.0]}, DTypeError),
        (attention_call, {"query": [1.0], "out": None}, DTypeError),
        *((attention_call, {arg: "text"}, DTypeError) for arg in ("alibi_slopes", "sinks", "mask")),
        (attention_call, dict.fromkeys(["alibi_slopes", "sinks", "mask"], "text"), DTypeError),
        (attention_call, dict.fromkeys(["alibi_slopes", "sinks"], "text"), DTypeError),
    ],
)
def test_a_wrong_option_is_refused_after_a_valid_call(make, changes, error):
    with pytest.raises(error):
        armed(make)(**changes)


def test_a_call_with_options_is_not_what_a_plain_one_repeats():
    function, arguments = attention_call(Arena())
    arguments |= {"sliding_window": None, "out": None}
    function(**arguments, causal=False)
    assert np.array_equal(function(**arguments), function(**arguments | {"batch": step()}))


@pytest.mark.parametrize(
    ("tokens", "positions", "circular"), [(2, (7, 1), True), (1, np.int64([[1, 2], [3, 4]]), False)], ids=str
)
def test_an_update_whose_slots_do_not_follow_one_position_is_not_repeated(rng, tokens, positions, circular):
    pool, new = np.zeros((2, 2, 2, 1, 8, 1), np.float32), rng.standard_normal((2, 2, 1, tokens, 1), np.float32)
    for position in positions:
        numkv.kv_cache_update(*pool[0], *new, position, circular=circular)
        numkv.reference.kv_cache_update(*pool[1], *new, position, circular=circular)
    assert np.array_equal(*pool)


def test_a_step_of_two_launches_is_not_recorded():
    cache, batch = numkv.PagedCache.allocate(1, 40, 1, 8), numkv.Batch([[0], [0]], [40, 1], [40, 1], block_size=40)
    assert not numkv.paged_attention(np.ones((41, 1, 8), np.float32), cache, batch).any()
    assert not batch._memo
