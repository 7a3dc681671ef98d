import copy
import types

import numpy as np
import pytest
from hypothesis import strategies as st
from support.values import (
    FLOAT8S,
    FLOATS,
    LARGEST,
    assert_rows_close,
    assert_same_bits,
    normal,
    one_of,
    property_test,
    rngs,
)

import numkv
from numkv import DynamicCache, SnapKV


def stored(array, dtype):
    limit = LARGEST.get(dtype, np.inf)
    return array.clip(-limit, limit).astype(dtype)


def contents(backend, cache, layer, sequences, heads=2, dims=(8, 8)):
    nothing = (backend.put(np.zeros((sequences, heads, 0, dim), np.float32)) for dim in dims)
    return [backend.get(array) for array in cache.update(*nothing, layer)]


@property_test
def test_it_holds_what_concatenation_would(backend, draw):
    rng, heads, dims = draw(rngs), draw(st.integers(1, 2)), (draw(one_of(3, 16)), draw(one_of(5, 16)))
    dtypes = draw(
        backend.size(st.tuples(*[one_of(*FLOATS, *FLOAT8S)] * 2), one_of(("float32",) * 2, (FLOAT8S[0],) * 2))
    )
    cache, sequences = DynamicCache(dtype=dtypes), draw(st.integers(1, 3))
    expected = [
        [np.zeros((sequences, heads, 0, dim), t) for dim, t in zip(dims, dtypes, strict=True)] for _ in range(2)
    ]
    for action in ["update", *draw(st.lists(one_of("update", "update", "truncate", "reorder"), max_size=6))]:
        if action == "update":
            tokens = draw(one_of(0, 1, 2, 40))
            for layer, held in enumerate(expected):
                new = [300 * normal(rng, (sequences, tokens, heads, dim)).transpose(0, 2, 1, 3) for dim in dims]
                views = cache.update(*map(backend.put, new), layer)
                for side in 0, 1:
                    held[side] = np.concatenate([held[side], stored(new[side], dtypes[side])], axis=2)
                    assert_same_bits(backend.get(views[side]), held[side])
        elif action == "truncate":
            length = draw(st.integers(0, cache.length()))
            cache.truncate(length)
            expected = [[array[:, :, :length] for array in held] for held in expected]
        else:
            order = rng.integers(0, max(sequences, 1), draw(st.integers(0, 4)) if sequences else 0)
            cache.reorder(backend.put(order))
            expected, sequences = [[array[order] for array in held] for held in expected], len(order)
        assert cache.length() == cache.length(1) == cache.held() == expected[0][0].shape[2]
    for actual, wanted in zip(contents(backend, cache, 1, sequences, heads, dims), expected[1], strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(("given", "kept"), [("float16",) * 2, ("bfloat16",) * 2, ("float64", "float32")])
def test_the_format_defaults_to_that_of_the_first_tokens(rng, given, kept):
    key = normal(rng, (1, 2, 3, 8), given)
    assert_same_bits(DynamicCache().update(key, key, 5)[0], key.astype(kept))


def test_growth_copies_each_token_a_few_times_and_leaves_earlier_views_alone():
    cache, copied, first = DynamicCache(), 0, None
    for position in range(3000):
        size, token = cache.nbytes, np.full((1, 1, 1, 4), position, np.float32)
        key, _ = cache.update(token, token, 0)
        copied += position * (cache.nbytes != size)
        first = key if position == 9 else first
    assert copied < 5 * 3000
    assert cache.nbytes <= 1.25 * 2 * key.nbytes
    assert first[0, 0, :, 0].tolist() == list(range(10))
    assert key[0, 0, :, 0].tolist() == list(range(3000))


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_a_prompt_is_returned_whole_and_stored_compressed(backend, rng, dtype):
    length = backend.size(200, 12)
    query, (key, value) = normal(rng, (2, 4, length + 1, 8)), normal(rng, (2, 2, 2, length + 1, 8))
    cache = DynamicCache(dtype=dtype, compression=SnapKV(6, 2, 1))
    prompt, token = ([backend.put(x[:, :, part]) for x in (key, value, query)] for part in (np.s_[:-1], np.s_[-1:]))

    whole = cache.update(*prompt[:2], 0, prompt[2])
    assert_same_bits(backend.get(whole[1]), stored(value[:, :, :-1], dtype))
    views = cache.update(*token[:2], 0)

    select = numkv.reference.SnapKV(6, 2, 1).select
    kept = np.stack(
        [select(q[:, :-1].swapaxes(0, 1), k[:, :-1].swapaxes(0, 1)) for q, k in zip(query, key, strict=True)]
    )
    kept = np.pad(kept, ((0, 0), (0, 0), (0, 1)), constant_values=length)[..., None]
    expected = [stored(np.take_along_axis(x, kept, axis=2), dtype) for x in (key, value)]
    for view, wanted in zip(views, expected, strict=True):
        assert_same_bits(backend.get(view), wanted)
    assert (cache.length(), cache.held()) == (length + 1, 7)
    assert cache.nbytes // (2 * 2 * 2 * 8 * np.dtype(dtype).itemsize) == 70  # the budget, and room to grow
    if backend.device == "cpu":
        assert_rows_close(numkv.attention(token[2], *views), numkv.reference.attention(token[2], *expected), 8e-3)

    with pytest.raises(numkv.BoundsError, match="compressed"):
        cache.truncate(length - 1)
    cache.reorder([1])
    cache.truncate(length)
    assert_same_bits(contents(backend, cache, 0, 1)[0], expected[0][1:, :, :6])


def test_a_prompt_within_the_budget_can_be_cut_and_is_not_compressed_later(rng):
    cache, tokens = DynamicCache(compression=SnapKV(6, 4)), normal(rng, (1, 2, 3, 8))
    for _ in range(3):
        cache.update(tokens, tokens, 0, tokens)
    assert cache.held() == 9
    cache.truncate(1)
    assert repr(cache) == "<DynamicCache: 1 layers, 1 of 1 tokens held, 0.0 MiB>"


def test_a_policy_gets_its_context_and_must_keep_equally_many(rng):
    calls = []

    def select(query, key, context):
        calls.append((query, key, context))
        return [range(context.layer + 1)] * 2

    cache = DynamicCache(compression=types.SimpleNamespace(window=0, select=select))
    key, value = normal(rng, (2, 2, 2, 5, 8))
    cache.update(key, value, 1)
    query, keys, context = calls[-1]
    assert (query, context.seq, context.layer, context.options) == (None, 1, 1, {})
    assert_same_bits(keys, key[1].swapaxes(0, 1))
    assert_same_bits(context.value, value[1].swapaxes(0, 1))
    with pytest.raises(numkv.ShapeError, match="must keep 2"):
        cache.update(key, value, 2)
    assert cache.length(2) == 0


def test_a_prompt_shorter_than_the_window_is_not_shown_to_a_policy(rng):
    policy = types.SimpleNamespace(window=4, select=lambda query, key, context: [[len(query) - 4]] * 2)
    for length, held in (3, 3), (4, 1):
        cache, tokens = DynamicCache(compression=policy), normal(rng, (1, 2, length, 8))
        cache.update(tokens, tokens, 0, tokens)
        assert (cache.length(), cache.held()) == (length, held)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


TOKEN = ones(2, 2, 1, 8)
REFUSALS = {
    "axes": ("key", numkv.ShapeError, "update", ones(2, 2, 8), TOKEN, 0),
    "sequences": ("key", numkv.ShapeError, "update", ones(3, 2, 1, 8), ones(3, 2, 1, 8), 0),
    "heads": ("key", numkv.ShapeError, "update", ones(2, 1, 1, 8), ones(2, 1, 1, 8), 0),
    "no channels": ("key", numkv.ShapeError, "update", ones(2, 2, 1, 0), TOKEN, 1),
    "value's tokens": ("value", numkv.ShapeError, "update", TOKEN, ones(2, 2, 2, 8), 0),
    "value's channels": ("value", numkv.ShapeError, "update", ones(2, 2, 99, 8), ones(2, 2, 99, 4), 0),
    "integers": ("value", numkv.DTypeError, "update", TOKEN, ones(2, 2, 1, 8, dtype="int8"), 0),
    "negative layer": ("layer", numkv.BoundsError, "update", TOKEN, TOKEN, -1),
    "float layer": ("layer", numkv.DTypeError, "length", 0.0),
    "no query": ("query", numkv.InvalidArgumentError, "update", TOKEN, TOKEN, 1),
    "few queries": ("query", numkv.ShapeError, "update", ones(2, 2, 9, 8), ones(2, 2, 9, 8), 1, TOKEN),
    "query's sequences": ("query", numkv.ShapeError, "update", TOKEN, TOKEN, 1, ones(1, 2, 1, 8)),
    "too long": ("length", numkv.BoundsError, "truncate", 4),
    "negative length": ("length", numkv.BoundsError, "truncate", -1),
    "no such sequence": ("batch_indices", numkv.BoundsError, "reorder", [1, 2]),
    "negative sequence": ("batch_indices", numkv.BoundsError, "reorder", [1, -1]),
    "float sequence": ("batch_indices", numkv.DTypeError, "reorder", [1.0, 0.0]),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_call_changes_nothing(backend, rng, case):
    arg, error, method, *args = REFUSALS[case]
    cache, tokens = DynamicCache(compression=SnapKV(4, 2)), normal(rng, (2, 2, 3, 8))
    cache.update(*[backend.put(tokens)] * 2, 0, backend.put(tokens))
    before = repr(cache), cache.nbytes
    with pytest.raises(error) as caught:
        getattr(cache, method)(*(backend.put(x) if isinstance(x, np.ndarray) else x for x in args))
    assert caught.value.arg == arg
    assert (repr(cache), cache.nbytes) == before
    for array in contents(backend, cache, 0, 2):
        assert_same_bits(array, tokens)


def test_its_own_views_are_refused(backend):
    cache = DynamicCache()
    views = cache.update(backend.put(TOKEN), backend.put(TOKEN), 0)
    with pytest.raises(numkv.OverlapError):
        cache.update(*views, 0)
    assert cache.length() == 1


@pytest.mark.cuda
def test_a_layer_stays_on_its_device(cuda):
    cache = DynamicCache()
    cache.update(cuda.put(TOKEN), cuda.put(TOKEN), 0)
    with pytest.raises(numkv.DeviceError):
        cache.update(TOKEN, TOKEN, 0)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": ("float16", "int4")}, {"compression": 512}])
def test_bad_settings_are_refused(options):
    with pytest.raises(numkv.DTypeError, match=next(iter(options))):
        DynamicCache(**options)


def test_a_deep_copy_goes_its_own_way(rng):
    cache, (first, mine, theirs) = DynamicCache(), normal(rng, (3, 1, 2, 2, 8))
    cache.update(first, first, 0)
    other = copy.deepcopy(cache)
    views = cache.update(mine, mine, 0), other.update(theirs, theirs, 0)
    for (key, _), last in zip(views, (mine, theirs), strict=True):
        assert_same_bits(key, np.concatenate([first, last], axis=2))


def test_a_policy_may_change_what_it_is_shown(backend, rng):
    def select(query, key, context):
        for rows in query, key, context.value:
            cos, sin = backend.put(np.zeros((2, 1, 4), np.float32))
            numkv.apply_rope(rows, [0] * len(rows), cos, sin, out=rows)  # zeroes them on either device
        return [[0, 4]] * 2

    given = normal(rng, (3, 1, 2, 5, 8))
    key, value, query = arrays = backend.put(given.copy())
    cache = DynamicCache(compression=types.SimpleNamespace(window=2, select=select))
    assert_same_bits(np.stack([backend.get(each) for each in cache.update(key, value, 0, query)]), given[:2])
    assert_same_bits(np.stack(contents(backend, cache, 0, 1)), given[:2][..., [0, 4], :])
    assert_same_bits(backend.get(arrays), given)


def test_tokens_with_too_few_axes_are_refused():
    with pytest.raises(numkv.ShapeError, match="4 axes"):
        numkv.DynamicCache().update(*np.ones((2, 1, 3, 16), np.float32), 0)
