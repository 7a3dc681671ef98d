import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Memory, on_both, on_device
from support.values import (
    FLOATS,
    INPUT_FLOATS,
    ROPE_SCALINGS,
    assert_rows_close,
    assert_same_bits,
    draw_indices,
    normal,
    one_of,
    property_test,
    result_dtype,
    rngs,
)

import numkv
from numkv import reference


def assert_rotated(result, expected, x, rotary_dim):
    """Allow the result's own rounding and float32 arithmetic; the other channels pass through exactly."""
    assert result.dtype == result_dtype(x.dtype)
    assert_rows_close(result, expected, float(ml_dtypes.finfo(result.dtype).eps) / 2 + 5e-7)
    assert_same_bits(result[..., rotary_dim:], x[..., rotary_dim:].astype(result.dtype))


@pytest.mark.parametrize(
    "scaling", [None, {"rope_type": "default"}, *ROPE_SCALINGS.values()], ids=["none", "default", *ROPE_SCALINGS]
)
@pytest.mark.parametrize(("rotary_dim", "theta"), [(2, 10000.0), (64, 10000.0), (90, 500000)])
def test_tables_match_the_reference(rotary_dim, theta, scaling):
    tables = numkv.rope_tables(rotary_dim, 1024, theta=theta, scaling=scaling)
    for table, expected in zip(
        tables, reference.rope_tables(rotary_dim, 1024, theta=theta, scaling=scaling), strict=True
    ):
        assert (table.shape, table.dtype) == ((1024, rotary_dim // 2), np.float32)
        assert_allclose(table, expected, rtol=0, atol=1e-7)


def test_tables_come_from_float64_angles():
    cos, sin = numkv.rope_tables(6, 200_000)
    angles = 199_999 * 10000.0 ** (-np.arange(3) / 3)
    assert_allclose(cos[-1], np.cos(angles), rtol=0, atol=1e-7)
    assert_allclose(sin[-1], np.sin(angles), rtol=0, atol=1e-7)


def test_the_scaling_dict_is_left_alone():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    before = dict(scaling)
    numkv.rope_tables(8, 64, scaling=scaling)
    assert scaling == before


@pytest.mark.parametrize("dtype", INPUT_FLOATS)
@property_test
def test_rotation_matches_the_reference(backend, draw, dtype):
    memory, rng = Memory(backend), draw(rngs)
    rotary_dim = 2 * draw(one_of(16, 32, 64) | st.integers(1, 40))
    shape = (
        draw(st.integers(0, backend.size(40, 4))),
        draw(st.integers(1, 4)),
        rotary_dim + draw(one_of(0, 0, 1, 7, 32)),
    )
    target = draw(one_of("new", "out", "x") if dtype != "float64" else one_of("new", "out"))
    x = memory.place(
        normal(rng, shape, dtype), draw(st.sampled_from(DESTINATION_VIEWS if target == "x" else INPUT_VIEWS))
    )
    out = x if target == "x" else None
    if target == "out":
        out = memory.place(np.full(shape, np.nan, result_dtype(x.host.dtype)), draw(st.sampled_from(DESTINATION_VIEWS)))
    tables = [memory.place(table, draw(st.sampled_from(INPUT_VIEWS))) for table in numkv.rope_tables(rotary_dim, 200)]
    positions = draw_indices(draw, memory, rng.integers(0, 200, shape[0]))
    before = x.host.copy()

    result, expected = on_both("apply_rope", x, positions, *tables, interleaved=draw(st.booleans()), out=out)

    assert_rotated(backend.get(result), expected, before, rotary_dim)
    if out is not None:
        assert result is out.device
        out.accept()
    memory.assert_equals_twins()


@pytest.mark.parametrize("sections", [(16, 24, 24), (1, 0, 63), [64]])
@pytest.mark.parametrize(("tokens", "dtype"), [(5, "float32"), (1, "float64"), (2, "float16"), (0, "float32")])
def test_each_section_turns_by_its_own_position(backend, memory, rng, sections, tokens, dtype):
    x, positions = (
        memory.place(normal(rng, (tokens, 2, 130), "float32")),
        rng.integers(50, size=(len(sections), tokens)),
    )
    tables = [memory.place(table.astype(dtype)) for table in numkv.rope_tables(128, 50)]
    result, expected = on_both("apply_rope", x, positions, *tables, sections=sections)
    assert_rotated(backend.get(result), expected, x.host, 128)
    memory.assert_equals_twins()


def test_sections_are_those_of_qwen2_vl(rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLTextConfig(hidden_size=32, num_attention_heads=2, rope_parameters=rope)
    x, positions = rng.standard_normal((5, 2, 16), "f4"), rng.integers(50, size=(3, 5))
    heads_first = torch.from_numpy(x).transpose(0, 1)[None]
    angles = qwen.Qwen2VLRotaryEmbedding(config)(heads_first, torch.from_numpy(positions)[:, None])
    expected = qwen.apply_rotary_pos_emb(heads_first, heads_first, *angles)[0][0].transpose(0, 1)
    assert_allclose(numkv.apply_rope(x, positions, *numkv.rope_tables(16, 50), sections=(2, 3, 3)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("error", "arg", "sections", "positions"),
    [
        (numkv.ShapeError, "sections", (1, 2), [[0], [0]]),
        (numkv.BoundsError, "sections", (5, -1), [[0], [0]]),
        (numkv.DTypeError, "sections", (2.0, 2.0), [[0], [0]]),
        (numkv.ShapeError, "positions", (2, 2), [0]),
        (numkv.ShapeError, "positions", (2, 2), [0, 0]),
        (numkv.ShapeError, "positions", (2, 2), np.zeros(2, int)),
        (numkv.ShapeError, "positions", (2, 2), [[0], [0], [0]]),
        (numkv.BoundsError, "positions", (2, 2), [[0], [6]]),
    ],
)
def test_wrong_sections_are_refused_before_any_write(error, arg, sections, positions):
    x = np.ones((1, 1, 8), "f4")
    with pytest.raises(error, match=arg):
        numkv.apply_rope(x, positions, *numkv.rope_tables(8, 6), sections=sections, out=x)
    assert (x == 1).all()


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])])
def test_a_quarter_turn(backend, memory, interleaved, expected):
    x, cos, sin = (memory.place(np.float32(values)) for values in ([[[1, 2, 3, 4, 5]]], [[0, 0]], [[1, 1]]))
    assert backend.get(on_device("apply_rope", x, [0], cos, sin, interleaved=interleaved)).tolist() == [[expected]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_queries_and_keys_rotate_in_place_inside_a_fused_projection(backend, memory, rng, dtype):
    count = backend.size(3000, 5)
    qkv = memory.place(normal(rng, (count, 4 + 2 + 2, 64), dtype))
    tables = [memory.place(table) for table in numkv.rope_tables(64, count)]
    before = qkv.host[:, :6].copy()
    # Two views of the same elements are in place too.
    _, expected = on_both("apply_rope", qkv[:, :6], rng.permutation(count), *tables, out=qkv[:, :6])
    assert_rotated(qkv[:, :6].get(), expected, before, 64)
    qkv[:, :6].accept()
    memory.assert_equals_twins()


def test_a_theta_in_the_scaling_replaces_the_default_but_must_not_contradict_a_given_one():
    scaling = {"rope_type": "linear", "factor": 2.0}
    expected = numkv.rope_tables(8, 5, theta=500.0, scaling=scaling)
    np.testing.assert_array_equal(numkv.rope_tables(8, 5, scaling={**scaling, "rope_theta": 500.0}), expected)
    with pytest.raises(numkv.InvalidArgumentError, match="rope_theta"):
        numkv.rope_tables(8, 5, theta=600.0, scaling={**scaling, "rope_theta": 500.0})


def test_float64_rotates_in_place_and_its_other_channels_keep_their_bits(backend, rng):
    x, tables = rng.standard_normal((3, 2, 40)), numkv.rope_tables(32, 9)
    expected, placed = numkv.reference.apply_rope(x, [0, 4, 8], *tables), backend.put(x.copy())
    assert numkv.apply_rope(placed, [0, 4, 8], *map(backend.put, tables), out=placed) is placed
    np.testing.assert_allclose(backend.get(placed), expected, atol=1e-6)
    np.testing.assert_array_equal(backend.get(placed)[..., 32:], x[..., 32:])


@pytest.mark.parametrize("sizes", [(2, 2**63 - 1), (2, 2**62), (2**62, 0)])
def test_tables_whose_size_overflows_are_refused(sizes):
    with pytest.raises(numkv.BoundsError):
        numkv.rope_tables(*sizes)


@pytest.mark.parametrize(
    ("sections", "positions", "error", "arg"),
    [
        ((5, 0), [[0], [0]], numkv.BoundsError, "sections"),
        ((2, 2), np.zeros((2, 1, 1), int), numkv.ShapeError, "positions"),
        ((2, 2), np.array(0), numkv.ShapeError, "positions"),
        ((2, 2), [[0]], numkv.ShapeError, "positions"),
    ],
)
def test_sections_that_do_not_fit_are_refused(sections, positions, error, arg):
    with pytest.raises(error) as caught:
        numkv.apply_rope(np.ones((1, 1, 8), "f4"), positions, *numkv.rope_tables(8, 4), sections=sections)
    assert caught.value.arg == arg


def test_tables_for_more_channels_than_there_are_are_refused():
    factors = {"short_factor": [1.0] * 5, "long_factor": [1.0] * 4, "original_max_position_embeddings": 4}
    with pytest.raises(numkv.ShapeError, match="'short_factor' for longrope"):
        numkv.rope_tables(8, 4, scaling={"rope_type": "longrope", **factors})
    with pytest.raises(numkv.ShapeError, match="rotary_dim is 8"):
        numkv.rope_tables(8, 4, head_dim=7)
