"""`NumKVCache` with a policy that compresses the prompt."""

import pickle
import types

import pytest

import numkv
from numkv import Eviction, SnapKV

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import assert_same_generation, generate, one_thread, prompts  # noqa: E402
from support.model_pairs import logits, pair  # noqa: E402

from numkv.compat.transformers import NumKVCache  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`; both are accepted


@pytest.fixture(autouse=True)
def _inference():
    with one_thread():
        yield


class Recorded:
    """A policy that remembers what it kept."""

    def __init__(self, policy):
        self.policy, self.window, self.kept = policy, policy.window, {}

    def select(self, query, key, context):
        self.kept[context.layer, context.seq] = kept = self.policy.select(query, key, context)
        settings = self.policy.budget, self.window, self.policy.kernel_size
        assert kept.tolist() == numkv.reference.SnapKV(*settings).select(query, key, context).tolist()
        return kept


def test_compression_equals_dropping_the_same_tokens_from_a_stock_cache():
    (stock, ours), lengths, policy = pair(), (300, 7, 50), Recorded(SnapKV(12, 4, 3))
    cache, inputs = NumKVCache(ours.config, compression=policy), prompts(*lengths)
    actual = generate(ours, inputs, cache, max_new_tokens=3)
    assert (cache.get_seq_length(), cache.held()) == (302, [14, 9, 14])
    assert cache.nbytes == 2 * 2 * 2 * 4 * 32 * 16 * 4
    for seq, length in enumerate(lengths):
        ids, expected = actual.sequences[seq : seq + 1, 300 - length : -1], transformers.DynamicCache()
        wanted = [logits(stock, ids[:, :length], expected)[0, -1:]]
        for index, layer in enumerate(expected.layers):
            kept = torch.from_numpy(policy.kept[index, seq])[None, :, :, None]
            layer.keys, layer.values = layer.keys.take_along_dim(kept, 2), layer.values.take_along_dim(kept, 2)
        positions = torch.arange(length, length + 2)[None]
        wanted.append(stock(ids[:, length:], past_key_values=expected, position_ids=positions).logits[0])
        torch.testing.assert_close(torch.stack(actual.logits)[:, seq], torch.cat(wanted), atol=2e-4, rtol=0)


def test_a_policy_may_change_what_it_is_shown():
    def select(query, key, context):
        kept = SnapKV(12, 4).select(query, key, context)
        for array in query, key, context.value:
            array[:] = 0
        context.options["scale"] = 9.0
        return kept

    (_, ours), inputs = pair(), prompts(30, 30)
    meddling, plain = (
        NumKVCache(ours.config, compression=each)
        for each in (types.SimpleNamespace(window=4, select=select), SnapKV(12, 4))
    )
    assert_same_generation(generate(ours, inputs, meddling), generate(ours, inputs, plain))


def test_a_compressed_prompt_can_lose_only_its_whole_tail():
    (_, ours), ids = pair(), prompts(60)["input_ids"]
    policy = types.SimpleNamespace(window=0, select=lambda *_: [[0, 9, 56, 57, 58, 59], [0, 8, 9, 57, 58, 59]])
    cache = NumKVCache(ours.config, compression=policy)
    logits(ours, ids, cache)
    with pytest.raises(numkv.BoundsError, match=r"only 3 can be removed.*compressed"):
        cache.crop(-4)
    with pytest.raises(numkv.InvalidArgumentError, match="compressed tokens"):
        logits(ours, ids[:, :1], cache, torch.zeros(1, 1, 1, 61))
    cache.crop(-3)
    assert (cache.get_seq_length(), cache.held()) == (57, [3])


def test_a_prompt_shorter_than_the_window_is_kept_whole():
    _, ours = pair()
    policy = types.SimpleNamespace(window=8, select=lambda query, key, context: [range(len(query) - 5)] * 2)
    cache, inputs = NumKVCache(ours.config, compression=policy), prompts(20, 7)
    logits(ours, inputs["input_ids"], cache, inputs["attention_mask"])
    assert cache.held() == [3, 7]


def test_a_policy_must_keep_equally_many_in_every_layer():
    _, ours = pair()
    policy = types.SimpleNamespace(window=0, select=lambda query, key, context: [range(len(key) - context.layer)] * 2)
    cache = NumKVCache(ours.config, compression=policy)
    with pytest.raises(numkv.ShapeError, match="must keep 9"):
        logits(ours, prompts(9)["input_ids"], cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("policy", [SnapKV(12, 6), Eviction(SnapKV(window=6), [12, 9], guaranteed=0.2)], ids=str)
@pytest.mark.parametrize(("lengths", "chunk", "beams"), [((40,), 13, 1), ((41, 5, 22), 4, 1), ((33, 20), 16, 2)])
def test_a_prompt_in_chunks_is_compressed_as_a_whole(policy, lengths, chunk, beams):
    (_, ours), inputs, options = pair(), prompts(*lengths), {"num_beams": beams, "max_new_tokens": 3}
    cache, whole = (NumKVCache(ours.config, compression=policy) for _ in range(2))
    actual = generate(ours, inputs, cache, prefill_chunk_size=chunk, **options)
    assert_same_generation(actual, generate(ours, inputs, whole, **options))
    assert held_positions(cache) == held_positions(whole)
    assert sum(map(len, cache.positions(0, 0))) == 2 * (12 + 2)


def held_positions(cache):
    return [[own.tolist() for own in cache.positions(row, at)] for row in range(cache.batch_size) for at in (0, 1)]


def test_prompt_length_says_where_a_prompt_in_several_passes_ends():
    (_, ours), (ids, mask) = pair(), prompts(30, 19).values()
    mask[0, 25:28] = 0
    cache, whole = (NumKVCache(ours.config, compression=SnapKV(12, 6), prompt_length=end) for end in (30, None))
    logits(ours, ids, whole, mask)
    logits(ours, ids[:, :28], cache, mask[:, :28])
    cache.crop(-4)
    logits(ours, ids[:, 24:29], cache, mask[:, :29])
    assert cache.held() == [26, 18]
    cache = pickle.loads(pickle.dumps(cache))
    logits(ours, ids[:, 29:], cache, mask)
    assert held_positions(cache) == held_positions(whole)
    logits(ours, ids[:, :20], cache, torch.nn.functional.pad(mask, (0, 20), value=1))
    assert cache.held() == [32, 32]


@pytest.mark.parametrize("only_new", [False, True])
def test_generate_takes_up_a_prompt_that_was_interrupted_between_chunks(only_new):
    (_, ours), inputs = pair(), prompts(40)
    cache, whole = (NumKVCache(ours.config, compression=SnapKV(12, 6)) for _ in range(2))

    def interrupt(*_):
        if cache.get_seq_length() == 16:
            raise KeyboardInterrupt

    with ours.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(ours, inputs, cache, prefill_chunk_size=8)
    rest = inputs | {"input_ids": inputs["input_ids"][:, 16 * only_new :]}
    actual, expected = generate(ours, rest, cache, prefill_chunk_size=8), generate(ours, inputs, whole)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)


def test_a_row_that_ends_before_the_last_chunk_is_refused():
    (_, ours), (ids, mask) = pair(), prompts(30, 19).values()
    cache, mask = NumKVCache(ours.config, compression=SnapKV(12, 6), prompt_length=30), mask.flip(1)
    logits(ours, ids[:, :20], cache, mask[:, :20])
    with pytest.raises(numkv.InvalidArgumentError, match=r"row 1 no token.*pad on the left"):
        logits(ours, ids[:, 20:], cache, mask)
    assert cache.held() == [20, 19]
