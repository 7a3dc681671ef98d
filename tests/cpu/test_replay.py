"""A call that follows a valid one has the outcome that it would have had alone: the same error, or the same bytes."""

import gc
import numbers
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support.replayed_calls import CPU_CALLS, Arena, forget, wrapped

import numkv
from numkv.compat import _shared
from numkv.core.formats import INT8, UINT8
from numkv.core.operands import Plane, Scoring
from numkv.cpu.runtime import replay
from numkv.ops import attention, rope, write


@pytest.fixture(autouse=True)
def _forget():
    forget()


def locked(array):
    view = array.view()
    view.flags.writeable = False
    return view


def locked_after_wrapping(arena, side):
    cache = wrapped(arena, 6000)
    (cache.value_cache if side else cache.key_cache).flags.writeable = False
    return cache


def with_last(array, value):
    changed = array.copy()
    changed[-1] = value
    return changed


def changes_of(arena, value):
    """Other values for an argument, valid or not."""
    if isinstance(value, np.ndarray):
        starts = [0, 1000, 2000, 3000, 4000]
        places = [start + shift for start in starts for shift in (0, 2, 46, 48, 254, 256, -value.nbytes // 4 + 2)]
        changed = [arena.moved(value, at) for at in [*places, 9000] if at >= 0]
        changed += [locked(value), value[:-1], value[..., :-1], value[None], value[::-1], value.tolist(), None]
        changed += [value.view(np.uint64 if value.itemsize == 8 else np.uint32), value.view(np.recarray)]
        changed += [as_strided(value, strides=(0, *value.strides[1:])), value.astype(np.float64), value.copy("F")]
        if value.dtype.kind == "i":
            changed += [with_last(value, slot) for slot in (-1, -2, 14, 16, 5, 2**31 - 1)]
            changed += [[5, 0, last] for last in (True, 1.0, 16, 5, 2**64, 3)]
        return changed
    if isinstance(value, numkv.PagedCache):
        moved = [wrapped(arena, at) for at in (0, 1000, 6000)]
        smaller = [wrapped(arena, blocks=3), wrapped(arena, block_size=2)]
        scaled = [numkv.PagedCache.allocate(4, 4, 2, 8, dtype="int8", k_scale=scale) for scale in (None, 0.1)]
        return [*moved, *smaller, *scaled, locked_after_wrapping(arena, 0), locked_after_wrapping(arena, 1), None]
    if isinstance(value, numkv.Batch):
        return [numkv.Batch([[3, 0], [last]], [6, 2], [2, 1], block_size=4) for last in (2, 4)]
    return [None, True, 1, 1.0, -1, -1.0, 0, 6, 7, 2**64, np.array(1), [1]]


def outcome(make, choices, *, armed):
    forget()
    arena = Arena()
    function, arguments = make(arena)
    before = arena.floats.copy()
    if armed:
        function(**arguments)
        arena.floats[:] = before
    for name, choice in choices:
        changes = changes_of(arena, make(arena)[1][name])
        arguments[name] = changes[choice % len(changes)]
    try:
        result = function(**arguments)
    except numkv.NumKVError as error:
        assert arena.floats.tobytes() == before.tobytes()
        return repr(error)
    stored = [each for each in [result, *arguments.values()] if isinstance(each, np.ndarray)]
    stored += numkv.read_kv(arguments["cache"], range(8)) if "cache" in arguments else []
    return [(array.dtype, array.shape, array.tobytes()) for array in (arena.floats, *stored)]


@pytest.mark.parametrize("make", CPU_CALLS)
def test_any_one_changed_argument(make):
    arena = Arena()
    for name, value in make(arena)[1].items():
        for choice in range(len(changes_of(arena, value))):
            changed = [(name, choice)]
            assert outcome(make, changed, armed=True) == outcome(make, changed, armed=False), changed


@pytest.mark.parametrize("make", CPU_CALLS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_several_changed_arguments(make, data):
    names = st.sampled_from(list(make(Arena())[1]))
    choices = data.draw(st.lists(st.tuples(names, st.integers(0, 60)), min_size=2, max_size=4))
    assert outcome(make, choices, armed=True) == outcome(make, choices, armed=False)


@pytest.mark.parametrize("make", CPU_CALLS)
def test_the_same_call_on_other_memory_is_replayed(make, monkeypatch):
    function, first = make(Arena())
    function(**first)
    second = make(Arena())[1] | {name: value for name, value in first.items() if isinstance(value, numkv.Batch)}
    for module in write, attention, rope:
        monkeypatch.setattr(module, "as_array", None)
    function(**second)
    with pytest.raises(TypeError, match="not callable"):
        function(**second | {name: None for name in ("key", "new_k", "query", "x") if name in second})


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn", "int4", ("int8", "int4")])
@pytest.mark.parametrize("scale", [None, 0.05])
@pytest.mark.parametrize("length", [5, 3000])
def test_each_layer_of_a_step_uses_its_own_cache_and_scales(rng, dtype, scale, length):
    def batch():
        return numkv.Batch([range(200)], [length], [2], block_size=16)

    shared = batch()
    for layer in range(3):
        scales = {} if scale is None or dtype == "float16" else {"k_scale": scale * (layer + 1), "v_scale": scale}
        caches = [numkv.PagedCache.allocate(200, 16, 2, 64, dtype=dtype, **scales) for _ in range(2)]
        past, (key, value) = rng.standard_normal((length, 2, 64), "f4"), rng.standard_normal((2, 2, 2, 64), "f4")
        query, results = rng.standard_normal((2, 8, 64), "f4"), []
        for cache, step in zip(caches, (shared, batch()), strict=True):
            numkv.write_kv(past, past, cache, range(length))
            numkv.write_kv(key, value, cache, step)
            results.append(numkv.paged_attention(query, cache, step))
        assert np.array_equal(*results)


def test_queries_and_keys_that_take_turns_are_both_replayed(rng, monkeypatch):
    arrays, tables = [rng.standard_normal((1, heads, 8), "f4") for heads in (4, 2)], numkv.rope_tables(8, 9)
    for x in arrays:
        numkv.apply_rope(x, [3], *tables)
    monkeypatch.setattr(rope, "as_array", None)
    for x in arrays:
        assert np.allclose(numkv.apply_rope(x, [7], *tables), numkv.reference.apply_rope(x, [7], *tables), atol=1e-6)


def test_tensors_are_replayed_unless_they_must_be_refused(rng, monkeypatch):
    torch = pytest.importorskip("torch")
    first, second = (torch.from_numpy(rng.standard_normal((4, 1, 2, 3, 8), "f4")) for _ in range(2))
    numkv.attention(*first[:3], out=first[3])
    with pytest.raises(numkv.DTypeError, match="gradient"):
        numkv.attention(second[0].clone().requires_grad_(), *second[1:3], out=second[3])
    with pytest.raises(numkv.OverlapError):
        numkv.attention(*second[:3], out=second[2])
    monkeypatch.setattr(attention, "as_array", None)
    assert numkv.attention(*second[:3], out=(out := second[3])) is out
    assert np.allclose(out, numkv.reference.attention(*second[:3].numpy()), atol=1e-6)


def test_keys_and_values_that_were_one_array_may_become_two(rng):
    key, value = rng.standard_normal((2, 1, 1, 8), "f4")
    caches = np.zeros((2, 1, 1, 1, 8), "f4")
    numkv.reshape_and_cache(key, key, *caches, np.array([0]))
    numkv.reshape_and_cache(key, value, *caches, np.array([0]))
    assert np.array_equal(caches[:, 0], [key, value])


def test_tokens_that_are_converted_on_the_way_are_read_anew(rng):
    cache, batch = numkv.PagedCache.allocate(1, 1, 1, 8), numkv.Batch([[0]], [1], block_size=1)
    for key in rng.standard_normal((3, 1, 1, 8)):
        numkv.write_kv(key, key, cache, batch)
        assert np.array_equal(numkv.read_kv(cache, batch)[0], key.astype("f2"))


@pytest.mark.parametrize("tokens", [replay.MOST_SLOTS, replay.MOST_SLOTS + 1, 500])
def test_a_repeated_slot_is_found_among_any_number(tokens):
    key, caches, slots = np.ones((tokens, 1, 1), "f4"), np.zeros((2, 500, 1, 1, 1), "f4"), np.arange(tokens)
    numkv.reshape_and_cache(key, key, *caches, slots)
    with pytest.raises(numkv.OverlapError):
        numkv.reshape_and_cache(key, key, *caches, with_last(slots, 0))


def test_no_array_of_a_caller_is_kept_alive():
    arena = Arena()
    kept = []
    for make in CPU_CALLS:
        function, arguments = make(arena)
        function(**arguments)
        kept += [value for value in arguments.values() if isinstance(value, numkv.Batch)]
    memory = weakref.ref(arena.floats)
    del arena, arguments
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("changed", ["slopes", "sinks", "mask", "lse", "format"])
def test_other_systems_operators_replay_only_the_same_call(rng, changed):
    query, rows = rng.standard_normal((1, 1, 2, 16), "f4"), rng.integers(0, 100, (1, 9, 1, 16), np.int8)
    plain = Plane(rows, INT8, np.full((1, 1, 1, 1), 0.01, "f4"))
    other = {"slopes": np.ones(2, "f4"), "sinks": np.ones(2, "f4"), "mask": (np.arange(9) > 4).reshape(1, 1, 1, 9)}

    def second_call(sequences):
        out, lse = np.zeros_like(query), np.zeros((1, 1, 2, 1), "f4")
        keys = Plane(rows.view(np.uint8), UINT8, plain.scales) if changed == "format" else plain
        scoring = Scoring(1.0, **{name: array for name, array in other.items() if name == changed})
        _shared.attend(query, keys, keys, sequences, scoring, out, lse if changed == "lse" else None)
        return out.tolist(), lse.tolist()

    shared, fresh = (_shared.dense_sequences(1, 9, 1, 8) for _ in range(2))
    _shared.attend(query, plain, plain, shared, Scoring(1.0), np.empty_like(query))
    assert any(key[0] is _shared._attend for key in shared._memo)
    assert second_call(shared) == second_call(fresh)


def test_an_option_that_may_have_changed_in_place_is_not_replayed(rng):
    class Scale:
        value = 1.0

        def __float__(self):
            return self.value

    numbers.Real.register(Scale)
    arrays, scale = rng.standard_normal((3, 1, 1, 4, 16), np.float32), Scale()
    numkv.attention(*arrays, scale=scale)
    scale.value = 0.5
    assert np.array_equal(numkv.attention(*arrays, scale=scale), numkv.attention(*arrays, scale=0.5))


def test_a_repeated_write_is_logged(caplog):
    cache, rows = numkv.PagedCache.allocate(1, 16, 1, 16), np.ones((1, 1, 16), np.float16)
    batch = numkv.Batch([[0]], [1], block_size=16)
    numkv.write_kv(rows, rows, cache, batch)
    with caplog.at_level("DEBUG", "numkv"):
        numkv.write_kv(rows, rows, cache, batch)
    assert [message.split()[0] for message in caplog.messages] == ["transfer_tokens"]
