"""What `generate` refuses of its arguments, and of a model that does not do as its config says."""

import types

import pytest

from numkv import AttentionLayer, DeviceError, DTypeError, InvalidArgumentError, KVCache, StateLayer

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.model_pairs import build  # noqa: E402
from transformers import GenerationConfig  # noqa: E402

from numkv.compat.transformers import NumKVCache, _generate, _packed, generate  # noqa: E402
from numkv.compat.transformers._masks import Visibility  # noqa: E402

ROWS, LAYERS = torch.ones(1, 1, 2, 8), [AttentionLayer(1, 8), None, StateLayer(conv=((2, 2), "float32"))]


def test_arguments():
    model = build("llama", "sdpa")
    shallow = KVCache.from_layers(KVCache.from_config(model.config, max_bytes=2**20).layers[:-1], max_bytes=2**20)
    for changed, error, arg in [
        ({"model": types.SimpleNamespace(config={}, generation_config=1)}, DTypeError, "model"),
        ({"model": types.SimpleNamespace(config=model.config)}, DTypeError, "model"),
        ({"prompts": 5}, DTypeError, "prompts"),
        ({"cache": shallow}, InvalidArgumentError, "cache"),
        ({"generation_config": GenerationConfig(prefill_chunk_size=0)}, InvalidArgumentError, "prefill_chunk_size"),
    ]:
        with pytest.raises(error) as caught:
            generate(**{"model": model, "prompts": [[5]], "max_new_tokens": 1} | changed)
        assert caught.value.arg == arg
    with pytest.raises(DeviceError, match="the model is on meta"):
        _generate._check_cache(shallow, shallow.layers, torch.device("meta"))


def attend(cache, key, value, mask=None, **options):
    return cache.attend(ROWS, key, value, mask, {"causal": True, "sliding_window": None} | options)


def attended(cache):
    attend(cache, *(tokens := cache.update(ROWS, ROWS, 0)))
    return tokens


def padded():
    mask = Visibility.__new__(Visibility)
    vars(mask).update(plain=True, padding=torch.ones(1, 2), window=None)
    return mask


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        (lambda cache: cache.update(ROWS, ROWS, 1), "stores keys in layer 1"),
        (lambda cache: attended(cache) and cache.update(ROWS, ROWS, 0), "does so again"),
        (lambda cache: attend(cache, *attended(cache)), "more often"),
        (lambda cache: attend(cache, cache.update(ROWS, ROWS, 0)[0], ROWS), "with its cached keys itself"),
        (lambda cache: attend(cache, *cache.update(ROWS, ROWS, 0), ROWS), "neither causal nor"),
        (lambda cache: attend(cache, *cache.update(ROWS, ROWS, 0), padded()), "neither causal nor"),
        (lambda cache: attend(cache, *cache.update(ROWS, ROWS, 0), causal=False), "not causal"),
        (lambda cache: cache.store_states(), "does not keep the state 'conv'"),
    ],
)
def test_a_model_that_departs_from_its_config(misdeed, message):
    (kv := KVCache.from_layers(LAYERS, max_bytes=2**16)).add("a", [1, 2])
    with pytest.raises(InvalidArgumentError, match=message), kv.step({"a": [1, 2]}) as step:
        misdeed(_packed.PackedCache(step, LAYERS, {2: 1}, ["a"]))


def test_two_sequences_have_no_one_length():
    with pytest.raises(_packed._NeedsOneLengthError):
        _packed.PackedCache(None, LAYERS, {}, ["a", "b"]).get_seq_length()


def test_a_layer_with_no_keys_has_no_positions():
    cache = NumKVCache((model := build("llama", "numkv")).config)
    with torch.no_grad():
        model(torch.tensor([[5]]), cache=cache)
    cache._views[0] = None
    with pytest.raises(InvalidArgumentError, match="stores no keys"):
        cache.positions(0, 0)
