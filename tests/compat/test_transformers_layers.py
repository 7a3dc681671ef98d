"""`NumKVCache` on models with windows, shared keys, states and latent attention."""

import copy
import functools
import io
import pickle
import types
from pathlib import Path

import pytest
from hypothesis import strategies as st
from support.values import one_of, property_test, rngs

import numkv
from numkv import SnapKV

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import (  # noqa: E402
    assert_same_generation,
    check_generation,
    generate,
    one_thread,
    prompts,
    small_config,
    small_model,
    stock_layers,
)

from numkv.compat.transformers import NumKVCache  # noqa: E402


@pytest.fixture(autouse=True)
def _inference():
    with one_thread():
        yield


@functools.cache
def pair(kind):
    return small_model(kind), small_model(kind, "numkv")


def logits(model, ids, cache, mask=None):
    return model(ids, attention_mask=mask, cache=cache, use_cache=True).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


NAMED = """qwen3_5 qwen3_next lfm2 granitemoehybrid falcon_h1 jamba nemotron_h gemma3 gemma4_text gpt_oss deepseek_v3
    kimi_linear mamba2"""


@pytest.mark.parametrize("kind", NAMED.split())
def test_the_stock_tokens_with_padding_and_beams(kind):
    assert check_generation(kind) is None


@pytest.mark.parametrize("kind", ["lfm2", "falcon_h1", "gemma4_text"])
def test_an_unknown_model_type_takes_its_shapes_from_the_tensors(kind, monkeypatch):
    (stock, ours), inputs = pair(kind), prompts(15, 4)
    with monkeypatch.context() as patch:
        patch.setattr(type(ours.config), "model_type", "novel")
        cache = NumKVCache(ours.config)
    assert_same_generation(generate(ours, inputs, cache), generate(stock, inputs))


@pytest.mark.parametrize("kind", ["mamba2", "lfm2"])
def test_held_refuses_a_layer_that_is_not_there_even_if_no_keys_are_stored(kind):
    _, ours = pair(kind)
    empty, filled = NumKVCache(ours.config), NumKVCache(ours.config)
    generate(ours, prompts(5), filled)
    for cache in empty, filled:
        for layer, error in (len(cache.layers), numkv.BoundsError), (-1, numkv.BoundsError), ("0", numkv.DTypeError):
            with pytest.raises(error, match="layer is"):
                cache.held(layer)


def test_a_sliding_layer_holds_its_window_and_its_rollback():
    (stock, ours), ids = pair("gemma3_text"), prompts(250)["input_ids"]
    cache, whole = NumKVCache(ours.config, rollback=40), NumKVCache(ours.config, rollback=250)
    for each in cache, whole:
        logits(ours, ids, each)
    assert (cache.held(0), cache.held(5), cache.held(), whole.held(0)) == ([250 - 192], [250], [250], [250])
    assert cache.nbytes < 0.5 * whole.nbytes
    with pytest.raises(numkv.BoundsError, match="raise the cache's rollback"):
        cache.crop(-60)
    cache.crop(-40)
    assert_close(logits(ours, ids[:, 210:], cache), stock(ids).logits[:, 210:])


def test_memory_is_given_back():
    _, ours = pair("llama")
    cache = NumKVCache(ours.config)
    logits(ours, prompts(250, 250, 250, 250)["input_ids"], cache)
    sizes = [cache.nbytes]
    for change in lambda: cache.batch_select_indices(torch.tensor([2])), lambda: cache.crop(-240):
        change()
        sizes.append(cache.nbytes)
    assert sizes[0] > 2 * sizes[1] > 4 * sizes[2]


@pytest.mark.parametrize("backend", [types.SimpleNamespace(examples=8)], ids=["cpu"])
@pytest.mark.parametrize("kind", ["gemma2", "moshi", "llama4_text", "dots3_note_text"])
@property_test
def test_any_passes_crops_and_reorders_under_a_window_match_the_stock_cache(backend, draw, kind):
    (stock, ours), rng, mask = pair(kind), draw(rngs), torch.ones(2, 0, dtype=torch.bool)
    caches = cache, expected = NumKVCache(ours.config, rollback=0), transformers.DynamicCache(config=stock.config)
    for each in caches:
        each.activate_past_recording()
    recorded, density = 0, draw(one_of(1, 0.8, 0.3))
    for action in ["pass", *draw(st.lists(one_of("pass", "pass", "crop", "reorder"), max_size=6)), "pass"]:
        if action == "pass":
            shape = len(mask), draw(one_of(1, 2, 9, 30))
            ids, real = torch.from_numpy(rng.integers(3, 97, shape)), torch.from_numpy(rng.random(shape) < density)
            mask, recorded = torch.hstack([mask, real]), recorded + shape[1]
            assert_close(logits(ours, ids, cache, mask)[real], logits(stock, ids, expected, mask)[real])
        elif action == "crop":
            count, recorded = draw(st.integers(0, min(recorded, mask.shape[1] - 1))), 0
            mask = mask[:, : mask.shape[1] - count]
            for each in caches:
                each.crop(-count)
        else:
            mask = mask[rows := torch.from_numpy(rng.integers(0, len(mask), 3))]
            for each in caches:
                each.reorder_cache(rows)


@pytest.mark.parametrize("kind", ["qwen3_next", "falcon_h1", "lfm2", "gemma4_text", "deepseek_v3"])
def test_assisted_decoding_and_chunked_prefill(kind):
    (stock, ours), inputs = pair(kind), prompts(40)
    assistant, expected = small_model("llama", "sdpa", num_hidden_layers=1), generate(stock, inputs)
    assistant.generation_config.update(num_assistant_tokens=20, assistant_confidence_threshold=0, eos_token_id=None)
    for options in {"assistant_model": assistant}, {"prefill_chunk_size": 9}:
        assert_same_generation(generate(ours, inputs, NumKVCache(ours.config), **options), expected, atol=5e-4)


@pytest.mark.parametrize("kind", ["gemma3_text", "falcon_h1", "mamba2"])
def test_recording_stops_as_transformers_stops_it(kind):
    (stock, ours), ids = pair(kind), prompts(200)["input_ids"]
    cache, plain = NumKVCache(ours.config), NumKVCache(ours.config)
    cache.activate_past_recording(recurrent_states_to_keep=1)
    for each in cache, plain:
        logits(ours, ids[:, :9], each)
    cache.crop(0)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False
    assert not cache.is_recording_past(0)
    for each in cache, plain:
        assert_close(logits(ours, ids[:, 9:], each), stock(ids).logits[:, 9:])
    assert (cache.held(0), cache.nbytes) == (plain.held(0), plain.nbytes)
    cache.crop(0)
    cache.reset()
    assert not cache.is_recording_past(0)


def test_heads_that_do_not_divide_the_hidden_size():
    stock, ours = (small_model("glm4_moe", name, hidden_size=76, num_attention_heads=6) for name in ("eager", "numkv"))
    assert numkv.layers_of(ours.config) == stock_layers(stock)
    assert_same_generation(generate(ours, prompts(9), NumKVCache(ours.config)), generate(stock, prompts(9)))


def test_states_are_cropped_only_as_far_as_they_were_recorded():
    (stock, ours), ids = pair("qwen3_next"), prompts(12)["input_ids"]
    cache = NumKVCache(ours.config)
    logits(ours, ids[:, :8], cache)
    with pytest.raises(numkv.BoundsError, match=r"only 0 can be removed.*activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    logits(ours, ids[:, 8:], cache)
    with pytest.raises(numkv.BoundsError, match="only 4 can be removed"):
        cache.crop(-5)
    cache.crop(-2)
    assert_close(logits(ours, ids[:, 10:], cache), stock(ids).logits[:, 10:])


@pytest.mark.parametrize("kind", ["qwen3_next", "falcon_h1", "mamba2", "deepseek_v3", "gemma4_text"])
def test_a_pass_that_is_interrupted_before_any_layer_is_forgotten(kind):
    def stop(*_):
        raise KeyboardInterrupt

    (_, ours), ids = pair(kind), prompts(11, 11)["input_ids"]
    cache, untouched = NumKVCache(ours.config), NumKVCache(ours.config)
    for part in ids.split([9, 1, 1], dim=1):
        for layer in ours.base_model.layers:
            with layer.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
                logits(ours, part - 1, cache)
        assert torch.equal(logits(ours, part, cache), logits(ours, part, untouched))
    assert cache.get_seq_length() == 11


def test_a_pass_that_is_interrupted_inside_its_last_recurrent_layer_is_forgotten(monkeypatch):
    def update(self, states, layer_idx):
        if layer_idx == 5:
            raise KeyboardInterrupt
        return original(self, states, layer_idx)

    def interrupt(part):
        with monkeypatch.context() as patch:
            patch.setattr(NumKVCache, "update_recurrent_state", update)
            with pytest.raises(KeyboardInterrupt):
                logits(ours, part, cache)

    (stock, ours), ids, original = pair("qwen3_next"), prompts(12)["input_ids"], NumKVCache.update_recurrent_state
    cache = NumKVCache(ours.config)
    interrupt(ids[:, :9])
    with pytest.raises(numkv.InvalidArgumentError, match="state unfinished"):  # So would a model that always does it.
        logits(ours, ids[:, :9], cache)
    logits(ours, ids[:, :9], cache)
    interrupt(ids[:, 9:])
    assert_close(logits(ours, ids[:, 9:], cache), stock(ids).logits[:, 9:])


@pytest.mark.parametrize("kind", ["falcon_h1", "mamba2", "deepseek_v3", "gemma4_text"])
def test_copies_go_on_alone_and_a_reset_starts_again(kind):
    (stock, ours), ids = pair(kind), prompts(12)["input_ids"]
    cache, file, expected = NumKVCache(ours.config), io.BytesIO(), stock(ids).logits
    logits(ours, ids[:, :10], cache)
    torch.save(cache, file)
    for each in copy.deepcopy(cache), torch.load(io.BytesIO(file.getvalue()), weights_only=False), cache:
        assert each.nbytes == cache.nbytes > 0
        each.batch_repeat_interleave(2)
        assert_close(logits(ours, ids[:, 10:].expand(2, -1), each), expected[:, 10:].expand(2, -1, -1))
    cache.reset()
    assert (cache.nbytes, cache.batch_size, cache.get_seq_length()) == (0, -1, 0)
    assert_close(logits(ours, ids, cache), expected)


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "deepseek_v3", "falcon_h1"])
def test_iterating_gives_what_the_stock_cache_does(kind):
    (stock, ours), inputs = pair(kind), prompts(12, 3)
    cache, expected = NumKVCache(ours.config), stock(**inputs, use_cache=True).cache
    assert all(keys is None for keys, *_ in cache)
    ours(**inputs, cache=cache)
    for (*actual, window), (*wanted, stock_window), layer in zip(cache, expected, cache.layers, strict=True):
        assert window == stock_window
        if wanted[0] is not None:
            real = inputs["attention_mask"][:, None, -wanted[0].shape[2] :, None]
            wanted = [each * real for each in wanted]
        assert_close(actual, wanted)
        assert_close([layer.keys, layer.values], wanted)


class Last:
    window = 0

    def select(self, query, key, context):
        return [range(len(key) - 8, len(key))] * key.shape[1]


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_next", "deepseek_v3"])
def test_compression_takes_tokens_from_the_full_layers_alone(kind):
    (stock, ours), ids = pair(kind), prompts(40)["input_ids"]
    cache, expected = NumKVCache(ours.config, compression=Last()), transformers.DynamicCache(config=stock.config)
    assert_close(logits(ours, ids[:, :39], cache), logits(stock, ids[:, :39], expected))
    mask = (torch.arange(40) >= 31).long()[None]
    masks = dict.fromkeys(["sliding_attention", "linear_attention"]) | {"full_attention": mask.log()[:, None, None]}
    given = mask if kind == "deepseek_v3" else masks
    assert_close(logits(ours, ids[:, 39:], cache), logits(stock, ids[:, 39:], expected, given))
    assert {keys.shape[2] for keys, _, window in cache if keys is not None and window is None} == {9}
    cache = NumKVCache(ours.config, compression=SnapKV(12, 4), dtype="int8")
    generate(ours, prompts(40, 20), cache, max_new_tokens=2)
    assert cache.held(3) == [13, 13]


def test_a_window_as_long_as_the_context_does_not_stop_compression():
    model = small_model("mistral", "numkv", sliding_window=256)
    logits(model, prompts(40)["input_ids"], cache := NumKVCache(model.config, compression=SnapKV(12, 4)))
    assert cache.held() == [12]


def test_latent_attention_follows_an_adapter_on_its_projection():
    models, inputs = [copy.deepcopy(model) for model in pair("deepseek_v3")], prompts(9, 4)
    for layer in (layer for model in models for layer in model.model.layers):
        torch.manual_seed(0)
        mix = torch.nn.Linear(40, 40, bias=False)
        layer.self_attn.kv_b_proj = torch.nn.Sequential(mix, layer.self_attn.kv_b_proj)
    assert_same_generation(generate(models[1], inputs, NumKVCache(models[1].config)), generate(models[0], inputs))


@pytest.mark.parametrize("layers", [1, 2])
def test_latent_attention_with_another_implementation_is_refused(layers):
    stock, inputs = small_model("deepseek_v3", "sdpa", num_hidden_layers=layers), prompts(9)
    with pytest.raises(numkv.InvalidArgumentError, match='only attn_implementation="numkv"'):
        generate(stock, inputs, NumKVCache(stock.config))


def test_latents_that_an_interrupt_left_are_not_taken_for_another_pass():
    (stock, ours), ids = pair("deepseek_v3"), prompts(6)["input_ids"]
    cache = NumKVCache(ours.config)
    cache.update(torch.ones(1, 1, 6, 40), torch.ones(1, 1, 6, 8), 0)
    assert_close(ours(ids, use_cache=False).logits, expected := stock(ids).logits)
    assert cache.get_seq_length() == 0
    assert_close(logits(ours, ids, cache), expected)


def test_an_image_sees_past_a_window():
    (stock, ours), inputs = pair("gemma3"), prompts(30, 25)
    inputs["token_type_ids"] = torch.zeros(2, 30, dtype=torch.long).index_fill(1, torch.arange(8, 20), 1)
    assert_same_generation(generate(ours, inputs, NumKVCache(ours.config)), generate(stock, inputs))


@pytest.mark.parametrize(("length", "beams"), [(12, 1), (14, 2), (20, 1)])
def test_a_model_that_drops_its_cache_at_a_long_context_fills_this_one_again(length, beams):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    settings = {"original_max_position_embeddings": 16, "sliding_window": None}
    stock, ours = (small_model("phi3", name, rope_parameters=dict(rope), **settings) for name in ("eager", "numkv"))
    cache, inputs = NumKVCache(ours.config), prompts(length, 5)
    actual = generate(ours, inputs, cache, num_beams=beams)
    assert_same_generation(actual, generate(stock, inputs, num_beams=beams))
    assert actual.cache is cache
    assert cache.held() == [length + 7] * beams + [5 + 7] * beams


def test_a_model_whose_last_layers_were_cut_off():
    config = small_config("qwen2")
    config.num_hidden_layers = 2
    assert len(NumKVCache(config)) == 2


def attend(cache, mask, count):
    """One layer's pass, on values that follow from their places."""
    tokens = (torch.arange(2 * count * 8) % 61 / 32).reshape(2, 1, count, 8)
    config = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation="numkv")
    visible = transformers.masking_utils.create_causal_mask(config, torch.empty(2, count, 0), mask, cache)
    forward = transformers.AttentionInterface()["numkv"]
    return forward(torch.nn.Identity(), tokens, *cache.update(tokens, -tokens, 0), visible)[0]


def test_what_the_first_release_pickled_goes_on():
    old = pickle.loads((Path(__file__).parent / "data" / "1b2f3a8.pickle").read_bytes())
    new = NumKVCache(transformers.LlamaConfig(num_hidden_layers=1), dtype="float16", compression=SnapKV(12, 4))
    attend(new, prompts(35, 4)["attention_mask"], 35)
    assert (old.get_seq_length(), old.held()) == (35, [12, 4])
    for row in range(2):
        [known], [every] = old.positions(row, 0), new.positions(row, 0)
        assert known[-4:].tolist() == every[-4:].tolist()
        assert set(known) <= {-1, *every}
    for cache in old, new:
        cache.crop(-2)
    assert torch.equal(*(attend(cache, prompts(34, 3)["attention_mask"], 1) for cache in (old, new)))


def attend_sharing(cache, config, count):
    """A pass in which layers 2 and 3 attend to the keys of layers 0 and 1."""
    module, forward = types.SimpleNamespace(config=config), transformers.AttentionInterface()["numkv"]
    tokens = (torch.arange(2 * count * 2) % 61 / 32).reshape(2, 1, count, 2)
    stored = [cache.update(tokens + layer, layer - tokens, layer) for layer in range(2)]
    return torch.stack([forward(module, tokens, *each, None, sliding_window=512)[0] for each in stored * 2])


def test_what_the_first_release_pickled_learns_which_layers_share_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.Gemma4TextConfig(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)
    old = pickle.loads((Path(__file__).parent / "data" / "1b2f3a8-shared.pickle").read_bytes())
    emptied, new = copy.deepcopy(old), NumKVCache(config, dtype="float16")
    emptied.reset()
    assert torch.equal(attend_sharing(emptied, config, 5), attend_sharing(new, config, 5))
    for count in 2, 1:
        assert torch.equal(attend_sharing(old, config, count), attend_sharing(new, config, count))
    assert old.held() == [8, 8]
