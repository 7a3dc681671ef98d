"""`NumKVCache` with an `Eviction`, against the stock model with a mask for each head."""

import contextlib
import copy
import functools

import numpy as np
import pytest

import numkv
from numkv import Eviction, KeyDiff, Recent, SharedLayer, SnapKV

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import generate, one_thread, prompts, small_model  # noqa: E402
from support.model_pairs import pair as plain_pair  # noqa: E402

from numkv.compat.transformers import NumKVCache  # noqa: E402

UNEQUAL = Eviction(KeyDiff(), 20, guaranteed=0.2)


@pytest.fixture(autouse=True)
def _inference():
    with one_thread():
        yield


@functools.cache
def pair(kind="llama"):
    if kind in ("llama", "gemma4_text"):
        return plain_pair(kind)
    return tuple(small_model(kind, name, num_hidden_layers=4) for name in ("eager", "numkv"))


def logits(model, ids, cache, mask=None):
    return model(ids, attention_mask=mask, cache=cache, use_cache=True).logits


def full_layers(config):
    """For each layer with full attention, the one that has its keys."""
    layers = numkv.layers_of(config)
    sources = {at: each.source if isinstance(each, SharedLayer) else at for at, each in enumerate(layers)}
    return {at: source for at, source in sources.items() if getattr(layers[source], "sliding_window", 0) is None}


@contextlib.contextmanager
def hiding_what_is_gone(stock, cache, mask):
    """Each head of the stock model sees, of the columns so far, only those that `cache` holds now."""
    past, heads = cache.get_seq_length(), stock.config.num_attention_heads

    def hide(seen, module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.where(seen, kwargs["attention_mask"], -1e30)}

    with contextlib.ExitStack() as hooks:
        for layer, source in full_layers(stock.config).items() if past else ():
            seen = (torch.arange(mask.shape[1]) >= past).repeat(len(mask), heads, 1, 1)
            for row, real in enumerate(mask):
                held = cache.positions(row, source)
                for head in range(heads):
                    seen[row, head, 0, real.nonzero()[held[head * len(held) // heads], 0]] = True
            attention = stock.model.layers[layer].self_attn
            hooks.enter_context(attention.register_forward_pre_hook(functools.partial(hide, seen), with_kwargs=True))
        yield


def follow(models, cache, expected, ids, mask, counts, atol=5e-4):
    """Passes of so many columns give the logits of the stock model with the masks."""
    for count in counts:
        stop = (start := cache.get_seq_length()) + count
        with hiding_what_is_gone(models[0], cache, mask[:, :stop]):
            wanted = logits(models[0], ids[:, start:stop], expected, mask[:, :stop])
        actual, real = logits(models[1], ids[:, start:stop], cache, mask[:, :stop]), mask[:, start:stop].bool()
        torch.testing.assert_close(actual[real], wanted[real], atol=atol, rtol=0)


def test_unequal_heads_keep_the_best_keys_and_give_the_logits_of_masking():
    (_, ours), (ids, mask) = pair(), prompts(70, 40, 12).values()
    cache, expected = NumKVCache(ours.config, compression=UNEQUAL), transformers.DynamicCache()
    follow(pair(), cache, expected, ids, mask, [66, 1, 3])
    assert len({len(own) for own in cache.positions(0, 0)}) == 2
    for index, layer in enumerate(expected.layers):
        for row, real in enumerate(mask.bool()):
            keys, values = layer.keys[row][:, real], layer.values[row][:, real]
            units = torch.nn.functional.normalize(keys[:, :-4], dim=2)
            scores = -torch.cosine_similarity(units, units.mean(1, keepdim=True), dim=2)
            scores.scatter_(1, scores.topk(4).indices, 2)
            kept = scores >= scores.flatten().topk(min(40, scores.numel())).values[-1]
            for head, own in enumerate(torch.nn.functional.pad(kept, (0, 4), value=True)):
                assert cache.positions(row, index)[head].tolist() == own.nonzero()[:, 0].tolist()
                wanted = keys[head, own], values[head, own]
                torch.testing.assert_close(cache.read(row, index, head), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "qwen3_next", "deepseek_v3"])
def test_slack_bounds_what_is_held_through_chunks_beams_and_crops(kind):
    (stock, ours), (ids, mask) = pair(kind), prompts(130, 95).values()
    budgets = [24, 18, 30, 18][: stock.config.num_hidden_layers]
    policy = Eviction(SnapKV(window=4), budgets, guaranteed=0.3, slack=5)
    cache = NumKVCache(ours.config, compression=policy, rollback=3, prompt_length=100)
    expected, sources = transformers.DynamicCache(config=stock.config), set(full_layers(stock.config).values())
    for counts in [30, 70], [1] * 7, [3, 9]:
        follow(pair(kind), cache, expected, ids, mask, counts)
        for row, layer in ((row, layer) for row in range(len(ids)) for layer in sources):
            assert budgets[layer] <= np.mean([*map(len, cache.positions(row, layer))]) <= budgets[layer] + 5
        order = torch.tensor([1, 0, 1])
        ids, mask = ids[order], mask[order]
        for each in cache, expected:
            each.reorder_cache(order)
    if kind in ("llama", "deepseek_v3"):  # The stock cache takes nothing back from windows and states.
        for each in cache, expected:
            each.crop(-3)
        follow(pair(kind), cache, expected, ids, mask, [2, 6])


def test_crop_reaches_back_to_the_last_token_that_a_head_lost():
    (_, ours), ids = pair(), prompts(60)["input_ids"]
    cache = NumKVCache(ours.config, compression=Eviction(Recent(2), 10, slack=4), rollback=2)
    logits(ours, ids[:, :10], cache)
    for at in range(10, 19):
        logits(ours, ids[:, at : at + 1], cache)
    assert cache.positions(0, 1)[0].tolist() == [0, 1, *range(7, 19)]
    with pytest.raises(numkv.BoundsError, match=r"only 12 can be removed.*compressed"):
        cache.crop(-13)
    cache.crop(-12)
    assert (cache.get_seq_length(), cache.positions(0, 0)[1].tolist()) == (7, [0, 1])


def test_memory_stays_bounded_however_long_the_prompt():
    (_, ours), sizes = pair(), []
    policy = Eviction(KeyDiff(), 64, guaranteed=0.2, slack=16)
    for length in 256, 1024:
        cache = NumKVCache(ours.config, compression=policy)
        with ours.register_forward_hook(lambda *_, cache=cache: sizes.append(cache.nbytes)):
            generate(ours, prompts(length), cache, prefill_chunk_size=128, max_new_tokens=2)
    token = 2 * 2 * 2 * 16 * 4
    assert max(sizes) <= 2 * (64 + 16 + 32) * token


def test_unequal_heads_make_no_tensor():
    _, ours = pair()
    logits(ours, prompts(66)["input_ids"], cache := NumKVCache(ours.config, compression=UNEQUAL))
    for call in lambda: list(cache), lambda: cache.layers[0].keys, lambda: cache.layers[0].values:
        with pytest.raises(numkv.InvalidArgumentError, match=r"in the heads of layer 0.*read\(0, 0, head\)"):
            call()
    with pytest.raises(numkv.InvalidArgumentError, match="head must be given"):
        cache.read(0, 0)


def test_layers_with_budgets_of_their_own_still_make_tensors():
    _, ours = pair()
    logits(ours, prompts(40)["input_ids"], cache := NumKVCache(ours.config, compression=Eviction(KeyDiff(), [30, 9])))
    assert [keys.shape for keys, *_ in cache] == [(1, 2, 30, 16), (1, 2, 9, 16)]
    assert torch.equal(cache.read(0, 1)[1].transpose(0, 1), cache.layers[1].values[0])


@pytest.mark.parametrize("method", ["positions", "read"])
def test_rows_and_layers_that_hold_nothing_are_refused(method):
    _, ours = pair("gemma4_text")
    call = getattr(cache := NumKVCache(ours.config), method)
    with pytest.raises(numkv.BoundsError, match="row is 0"):
        call(0, 0)
    logits(ours, prompts(5)["input_ids"], cache)
    for error, message, row, layer in [
        (numkv.BoundsError, "row is -1", -1, 0),
        (numkv.BoundsError, "layer is 4", 0, 4),
        (numkv.DTypeError, "row", 0.0, 0),
        (numkv.InvalidArgumentError, "stores no keys", 0, 3),
    ]:
        with pytest.raises(error, match=message):
            call(row, layer)


def test_bad_settings_are_refused():
    config = pair()[1].config
    with pytest.raises(numkv.BoundsError, match="prompt_length is 0"):
        NumKVCache(config, prompt_length=0)
    with pytest.raises(numkv.ShapeError, match="3 budgets, but the model has 2 layers"):
        NumKVCache(config, compression=Eviction(KeyDiff(), [8] * 3))


def test_a_pass_whose_scorer_fails_can_be_made_again():
    class Flaky(KeyDiff):
        def score(self, query, key, context):
            if context.layer and failures:
                raise failures.pop()
            return super().score(query, key)

    (_, ours), ids, failures = pair(), prompts(90)["input_ids"], []
    logits(ours, ids[:, :40], cache := NumKVCache(ours.config, compression=Eviction(Flaky(), 9, guaranteed=0, slack=2)))
    untouched = copy.deepcopy(cache)
    failures.append(ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        logits(ours, ids[:, 40:85], cache)
    for part in ids[:, 40:85], ids[:, 85:]:
        assert torch.equal(logits(ours, part, cache), logits(ours, part, untouched))
