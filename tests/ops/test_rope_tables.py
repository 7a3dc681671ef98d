"""`rope_tables` against the tables of a Transformers model, for every type of `rope_parameters`."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numkv import DTypeError, InvalidArgumentError, ShapeError, reference, rope_tables

HEAD_DIM, CONTEXT = 40, 64
HALF = {"rope_type": "default", "partial_rotary_factor": 0.5}


def longrope(pairs=HEAD_DIM // 2, **settings):
    factors = {"short_factor": [1 + pair / 50 for pair in range(pairs)], "long_factor": [*range(2, pairs + 2)]}
    return {"rope_type": "longrope", **factors, **settings}


PARAMETERS = {
    "no type": {},
    "default, partial": HALF,
    "default, odd": {"rope_type": "default", "partial_rotary_factor": 0.375},
    "linear, partial": {**HALF, "rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "dynamic, partial": {**HALF, "rope_type": "dynamic", "factor": 2.0},
    "yarn, no original context": {"rope_type": "yarn", "factor": 4.0},
    "yarn, no factor": {**HALF, "rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16},
    "llama3, no original context": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    "longrope": longrope(original_max_position_embeddings=16),
    "longrope, no original context": longrope(),
    "longrope, factor": longrope(10, original_max_position_embeddings=16, factor=9.0, partial_rotary_factor=0.5),
    "longrope, attention factor": longrope(original_max_position_embeddings=16, attention_factor=1.5),
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    "proportional, factor": {"rope_type": "proportional", "partial_rotary_factor": 0.33, "factor": 2.0},
}


@pytest.mark.parametrize("length", [16, 17, 150])
@pytest.mark.parametrize("parameters", PARAMETERS.values(), ids=PARAMETERS)
def test_tables_are_those_of_transformers(parameters, length):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    parameters = {**parameters, "rope_theta": 500.0}
    config = transformers.GlmConfig(
        head_dim=HEAD_DIM, max_position_embeddings=CONTEXT, partial_rotary_factor=1.0, rope_parameters=dict(parameters)
    )
    embedding = transformers.models.glm.modeling_glm.GlmRotaryEmbedding(config)
    expected = embedding(torch.zeros(1), torch.arange(length)[None])
    options = {"scaling": parameters | {"max_position_embeddings": CONTEXT}, "head_dim": HEAD_DIM}
    tables = rope_tables(None, length, **options)
    assert_allclose(tables, [each[0].chunk(2, dim=1)[0].numpy() for each in expected], rtol=0, atol=3e-5)
    assert_allclose(tables, reference.rope_tables(None, length, **options), rtol=0, atol=2e-7)


def test_every_type_of_transformers_is_tested():
    kinds = pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
    assert set(kinds) <= {each.get("rope_type") for each in PARAMETERS.values()}


def test_without_head_dim_a_partial_factor_warns_and_rotary_dim_holds():
    with pytest.warns(UserWarning, match="partial_rotary_factor 0.5.*head_dim=") as caught:
        assert_array_equal(rope_tables(128, 5, scaling=HALF), rope_tables(128, 5))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_ways_to_say_the_same():
    expected = rope_tables(64, 5)
    for rotary_dim, scaling in (None, HALF), (64, HALF), (64, None), (64, {"type": "mrope", "mrope_section": [8, 24]}):
        assert_array_equal(rope_tables(rotary_dim, 5, scaling=scaling, head_dim=128), expected)
    scaling = longrope(original_max_position_embeddings=16)
    assert_array_equal(
        rope_tables(HEAD_DIM, CONTEXT, scaling=scaling | {"rope_type": "su"}),
        rope_tables(HEAD_DIM, CONTEXT, scaling=scaling | {"max_position_embeddings": CONTEXT}),
    )


@pytest.mark.parametrize(
    ("rotary_dim", "options", "error", "message"),
    [
        (None, {}, DTypeError, "rotary_dim is None"),
        (None, {"head_dim": 8.0}, DTypeError, "head_dim"),
        (None, {"head_dim": 7}, ShapeError, "7 of its channels"),
        (None, {"head_dim": 1, "scaling": HALF}, ShapeError, "0 of its channels"),
        (10, {"head_dim": 8}, ShapeError, "make it 8"),
        (8, {"head_dim": 8, "scaling": HALF}, ShapeError, "make it 4"),
        (8, {"scaling": {"partial_rotary_factor": 2}}, InvalidArgumentError, "at most 1"),
        (8, {"scaling": {"full_attention": HALF}}, InvalidArgumentError, r"scaling\['full_attention'\]"),
        (8, {"scaling": {"rope_type": "dynamic"}}, InvalidArgumentError, "needs 'factor'"),
        (8, {"scaling": {"rope_type": "yarn"}}, InvalidArgumentError, "needs 'factor'"),
        (8, {"scaling": longrope(3)}, ShapeError, "each of 4 pairs"),
        (8, {"scaling": longrope(4, long_factor=[1, 1, 0, 1])}, InvalidArgumentError, "long_factor is 0"),
        (8, {"scaling": longrope(4, original_max_position_embeddings=16)}, InvalidArgumentError, "no less than"),
    ],
)
def test_what_cannot_be_followed_is_refused(rotary_dim, options, error, message):
    with pytest.raises(error, match=message):
        rope_tables(rotary_dim, 5, **options)
