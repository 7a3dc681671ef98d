"""`NumKVCache` in the formats that are scaled by channel, and the advice to use them."""

import copy
import pickle
import warnings

import pytest

import numkv

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import generate, one_thread, prompts, small_model  # noqa: E402
from support.model_pairs import build, pair  # noqa: E402

from numkv.compat.transformers import NumKVCache  # noqa: E402

# Of the first layer's keys and values, which no rounding has changed on their way: the error over the size.
ERRORS = {"int8_channel": 0.01, "int4_channel": 0.12}


@pytest.fixture(autouse=True)
def _inference():
    with one_thread():
        yield


def logits(model, ids, cache, mask=None):
    return model(ids, attention_mask=mask, cache=cache, use_cache=True).logits


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def model_of(kind):
    if kind == "deepseek_v3":
        return small_model(kind, "numkv", num_hidden_layers=2)
    if kind == "gemma4_text":
        return build(kind, "numkv", sliding_window=70)
    return pair(dtype=torch.bfloat16)[1]


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("kind", ["bfloat16", "gemma4_text", "deepseek_v3"])
def test_a_cache_scaled_by_channel_follows_an_exact_one(kind, dtype):
    model, (ids, mask) = model_of(kind), prompts(190, 120).values()
    caches, order = [NumKVCache(model.config, dtype=each) for each in (dtype, None)], torch.tensor([1, 0, 0])
    for cache in caches:
        logits(model, ids[:, :110], cache, mask[:, :110])
        cache.reorder_cache(order)
    ids, mask = ids[order], mask[order]
    for start, stop in (110, 175), (175, 176), (176, 181):
        actual, expected = (logits(model, ids[:, start:stop], cache, mask[:, :stop]) for cache in caches)
        assert actual.dtype == model.dtype
        assert dtype == "int4_channel" or error(actual, expected) < 0.1
    for cache in caches:
        cache.crop(-16)
    (keys, values, _), (exact_keys, exact_values, _) = (next(iter(cache)) for cache in caches)
    assert keys.dtype == model.dtype
    assert ERRORS[dtype] / 20 < error(torch.cat([keys, values], 3), torch.cat([exact_keys, exact_values], 3))
    assert max(error(keys, exact_keys), error(values, exact_values)) < ERRORS[dtype]
    assert caches[0].read(0, 0)[0].dtype == torch.float32
    clones = copy.deepcopy(caches[0]), pickle.loads(pickle.dumps(caches[0])), caches[0]
    first, *others = (logits(model, ids[:, 165:], cache, mask) for cache in clones)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", ERRORS)
def test_the_survivors_of_evictions_are_the_tokens_that_positions_names(dtype):
    (_, ours), inputs = pair(), prompts(300, 170)
    cache = NumKVCache(
        ours.config, dtype=dtype, compression=numkv.Eviction(numkv.KeyDiff(), 100, guaranteed=0, slack=3)
    )
    ids = generate(ours, inputs, cache, prefill_chunk_size=120, max_new_tokens=6).sequences[:, :-1]
    for row, first in enumerate([0, 130]):
        logits(ours, ids[row : row + 1, first:], whole := NumKVCache(ours.config))
        for head, own in enumerate(cache.positions(row, 0)):
            for actual, expected in zip(cache.read(row, 0, head), whole.read(0, 0, head), strict=True):
                assert error(actual, expected[own]) < 2 * ERRORS[dtype]
        assert 200 <= sum(map(len, cache.positions(row, 0))) <= 206


def test_a_long_prompt_takes_a_fraction_of_the_bytes():
    model, sizes = build("llama", "numkv", head_dim=64, num_hidden_layers=1), {}
    for dtype in "float16", *ERRORS:
        logits(model, prompts(2048)["input_ids"], cache := NumKVCache(model.config, dtype=dtype))
        sizes[dtype] = cache.nbytes
    assert sizes["int8_channel"] < 0.6 * sizes["float16"]
    assert sizes["int4_channel"] < 0.36 * sizes["float16"]


@pytest.mark.parametrize(("dtype", "count"), [("int8", 1), ("int4", 1), ("int8_channel", 0), (None, 0)])
def test_a_channel_that_hides_the_others_is_named_once_for_a_cache(dtype, count):
    model, inputs = build("llama", "numkv", attention_bias=True), prompts(40, 9)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[7] = 500
    cache = NumKVCache(model.config, dtype=dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(2):
            generate(model, inputs, cache, max_new_tokens=2, prefill_chunk_size=16)
            cache.reset()
    assert [f'use dtype="{dtype}_channel"' in str(each.message) for each in caught] == [True] * count
