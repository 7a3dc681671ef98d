"""Each undocumented part of Transformers that numkv uses. A failure here names the part that has changed."""

import inspect
import runpy
import types

import pytest

from numkv import BackendUnavailableError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from numkv.compat.transformers import _internals  # noqa: E402


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_causal_mask_function():
    assert [_internals.causal_mask_function(0, 0, 1, key) for key in range(3)] == [True, True, False]


def test_prepare_padding_mask():
    assert _internals.prepare_padding_mask(torch.tensor([[False, True]]), 2, 1).tolist() == [[False, True, False]]


def test_sdpa_mask():
    sizes = {"batch_size": 1, "q_length": 2, "kv_length": 3, "q_offset": 2, "kv_offset": 1}
    named = "mask_function", "attention_mask", "local_size", "allow_is_causal_skip", "allow_is_bidirectional_skip"
    assert {*sizes, *named} <= {*parameters(_internals.sdpa_mask)}
    assert _internals.sdpa_mask(**sizes, allow_is_causal_skip=False).tolist() == [[[[True, True, False], [True] * 3]]]


def test_cache_layer_mixin():
    expected = {"get_mask_sizes", "get_max_length", "get_seq_length", "lazy_initialization", "update"}
    assert _internals.CacheLayerMixin.__abstractmethods__ == expected


def test_the_dynamic_layers():
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.AutoConfig.for_model(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, sliding_window=3
    )
    sliding, full, *sharing = _internals.stock_layers(config)
    assert ({type(sliding), type(full)} < {*_internals.ATTENDING}, sliding.sliding_window) == (True, 3)
    assert [type(each) for each in sharing] == [_internals.DummyLayer] * 2
    assert config.kv_sharing_modes == ["store", "store", "reuse", "reuse"]
    for tokens, seen in (5, 5), (2, 4):
        assert sliding.update(*torch.ones(2, 1, 1, tokens, 1))[0].shape[2] == seen


def test_linear_attention_layer():
    layer = _internals.LinearAttentionLayer(2)
    layer.activate_past_recording(recurrent_states_to_keep=1)
    layer.update_conv_state(torch.ones(1, 2, 5), conv_kernel_size=3)
    layer.update_recurrent_state(torch.ones(1, 4))
    assert (layer.number_of_states, layer.record_past, layer.conv_kernel_size) == (2, True, {0: 3, 1: None})
    assert (layer.conv_states[0].shape, layer.recurrent_states[0].shape) == ((1, 2, 5), (1, 4))
    assert [len(history) for history in layer.recurrent_states_history.values()] == [1, 0]


def test_generation_mixin_prefill():
    assert parameters(transformers.GenerationMixin._prefill)[1:4] == ["input_ids", "generation_config", "model_kwargs"]


def test_get_correct_attn_implementation():
    assert transformers.PreTrainedModel.get_correct_attn_implementation(None, "numkv") == "numkv"


def test_a_missing_part_is_named(monkeypatch):
    monkeypatch.setattr(_internals, "GenerationMixin", type("GenerationMixin", (), {}))
    with pytest.raises(BackendUnavailableError, match=r"no GenerationMixin\._prefill"):
        _internals.around_prefill(print)
    monkeypatch.setattr(_internals, "DynamicCache", lambda config: types.SimpleNamespace())
    with pytest.raises(BackendUnavailableError, match=r"\.layers"):
        _internals.stock_layers(None)
    monkeypatch.delattr(transformers.masking_utils, "sdpa_mask")
    with pytest.raises(BackendUnavailableError, match=r"no transformers\.masking_utils\.sdpa_mask"):
        runpy.run_path(_internals.__file__)


def test_a_missing_approval_step_is_left_alone(monkeypatch):
    monkeypatch.setattr(_internals, "PreTrainedModel", model := type("PreTrainedModel", (), {}))
    _internals.on_approval("numkv", print)
    assert not hasattr(model, "get_correct_attn_implementation")
