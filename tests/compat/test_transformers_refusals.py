"""What the Transformers cache and attention refuse when a model, or a caller, uses their parts wrongly."""

import pytest

from numkv import BoundsError, DTypeError, InvalidArgumentError, ShapeError, SnapKV

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from numkv.compat.transformers import NumKVCache  # noqa: E402
from numkv.compat.transformers._attention import attention_forward  # noqa: E402
from numkv.compat.transformers._latent import expansion_of  # noqa: E402
from numkv.compat.transformers._masks import Visibility, causal_mask_function  # noqa: E402

MODULE, TOKENS = torch.nn.Identity(), torch.ones(1, 1, 4, 8)


def cache(kind="llama", compression=None, **settings):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    return NumKVCache(config, compression=compression)


def forward(past, tokens=TOKENS, **options):
    attention_forward(MODULE, tokens, *past.update(tokens, tokens, 0), None, **options)
    return past


def attend(mask=None, **options):
    return attention_forward(MODULE, TOKENS, TOKENS, TOKENS, mask, **options)


def new_keys():
    return cache().update(TOKENS, TOKENS, 0)[0]


def visibility():
    return Visibility(q_length=4, kv_length=4, mask_function=causal_mask_function)


def stranger(**settings):
    """A model of a type that numkv does not know."""
    config = transformers.PreTrainedConfig(num_hidden_layers=1)
    vars(config).update(settings)
    return NumKVCache(config)


REFUSALS = [
    (InvalidArgumentError, "head_mask cannot", lambda: attend(head_mask=torch.zeros(1))),
    (InvalidArgumentError, "made_up cannot", lambda: attend(made_up=False)),
    (InvalidArgumentError, "makes no mask", lambda: forward(forward(cache("mistral", sliding_window=4)))),
    (DTypeError, "must be a tensor", lambda: attend([[True]])),
    (ShapeError, "must fit", lambda: attend(torch.ones(1, 1, 4))),
    (ShapeError, "must fit", lambda: attend(torch.ones(1, 1, 4, 4, 1))),
    (DTypeError, "tokens_to_remove", lambda: forward(cache()).crop(-1.0)),
    (BoundsError, "negative or 0", lambda: forward(cache()).crop(1)),
    (BoundsError, "repeats is 0", lambda: forward(cache()).batch_repeat_interleave(0)),
    (ShapeError, "holds 1 sequences", lambda: forward(forward(cache()), torch.ones(2, 1, 1, 8))),
    (InvalidArgumentError, "stock cache", lambda: attention_forward(MODULE, TOKENS, new_keys(), TOKENS, None)),
    (InvalidArgumentError, "stock cache", lambda: cache().layers[0].update(TOKENS, TOKENS)),
    (InvalidArgumentError, "stock cache", lambda: new_keys()[0]),
    (AttributeError, "_private", lambda: new_keys()._private),
    (InvalidArgumentError, "its mask itself", lambda: visibility()[0]),
    (InvalidArgumentError, "its mask itself", lambda: visibility()[:, :, -1:, :2]),
    (InvalidArgumentError, "cross-attention", lambda: cache("gpt2", add_cross_attention=True)),
    (
        InvalidArgumentError,
        "no layer has full attention",
        lambda: cache("mistral", SnapKV(), sliding_window=7, max_position_embeddings=8),
    ),
    (BoundsError, "rollback", lambda: NumKVCache(transformers.MambaConfig(num_hidden_layers=1), rollback=-1)),
    (InvalidArgumentError, "changes its cache's layers", lambda: setattr(cache(), "layers", [])),
    (BoundsError, "layer_idx is -1", lambda: cache().update(TOKENS, TOKENS, -1)),
    (BoundsError, "stores no keys", lambda: cache("mamba").update(TOKENS, TOKENS, 0)),
    (BoundsError, "gives that layer no state", lambda: cache().update_conv_state(TOKENS[0], 0)),
    (ShapeError, "holds 1 sequences", lambda: forward(cache()).update_conv_state(torch.ones(2, 1, 4), 0)),
    (InvalidArgumentError, "no further layer", lambda: forward(cache())._store.next_sharing(0)),
    (InvalidArgumentError, "no kv_b_proj", lambda: expansion_of(MODULE, None, TOKENS)),
    (InvalidArgumentError, "NumKVCache serves decoder-only", lambda: stranger(add_cross_attention=True)),
    (InvalidArgumentError, "not that of a language model", lambda: NumKVCache(transformers.PreTrainedConfig())),
    (InvalidArgumentError, "a cache of their own", lambda: stranger(layer_types=["novel"])),
    (InvalidArgumentError, "needs a Dynamic", lambda: stranger(layer_types=["indexed_attention"])),
    (InvalidArgumentError, "among compressed", lambda: forward(cache(compression=SnapKV()), sliding_window=3)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS)
def test_a_misuse_is_refused_with_its_own_reason(error, message, call):
    with pytest.raises(error, match=message):
        call()
