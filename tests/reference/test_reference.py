"""The reference judges every kernel, so it is checked against outside systems and hand-made cases."""

import ast
import inspect
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.values import ROPE_SCALINGS

import numkv
from numkv import reference
from numkv.reference import _policies as _reference_policies
from numkv.reference import _storage as _reference_storage


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def dense_inputs(num_queries=5, length=11):
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal(shape).astype(np.float32)
        for shape in [(2, 6, num_queries, 8), (2, 2, length, 8), (2, 2, length, 5)]
    )


def sdpa(torch, query, key, value, mask=None, **options):
    tensors = (torch.from_numpy(array).double() for array in (query, key, value))
    mask = torch.from_numpy(mask) if isinstance(mask, np.ndarray) else mask
    return torch.nn.functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True, **options).numpy()


def test_causal_attention_matches_torch_aligned_bottom_right(torch):
    from torch.nn.attention.bias import causal_lower_right

    query, key, value = dense_inputs()
    expected = sdpa(torch, query, key, value, causal_lower_right(5, 11))
    assert_allclose(reference.attention(query, key, value), expected, atol=1e-13)


@pytest.mark.parametrize("boolean", [True, False])
def test_masks_and_scale_match_torch(torch, boolean):
    query, key, value = dense_inputs()
    mask = np.random.default_rng(1).standard_normal((2, 1, 5, 11))
    mask = mask > 0 if boolean else mask
    result = reference.attention(query, key, value, causal=False, scale=0.7, mask=mask)
    assert_allclose(result, sdpa(torch, query, key, value, mask, scale=0.7), atol=1e-13)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_window_softcap_alibi_and_lse_match_flex_attention(torch, causal):
    from torch.nn.attention import flex_attention as flex

    query, key, value = dense_inputs()
    slopes = torch.linspace(0.05, 0.5, 6, dtype=torch.float64)

    def score_mod(score, seq, head, token, j):
        position = token + 6
        visible = (j > position - 4) & ((j <= position) | (not causal))
        return torch.where(visible, 1.5 * torch.tanh(score / 1.5) - slopes[head] * (position - j).abs(), -math.inf)

    tensors = (torch.from_numpy(array).double() for array in (query, key, value))
    expected, aux = flex.flex_attention(*tensors, score_mod, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
    result, lse = reference.attention(
        query, key, value, causal=causal, sliding_window=4, softcap=1.5, alibi_slopes=slopes.numpy(), return_lse=True
    )
    assert_allclose(result, expected.numpy(), atol=1e-12)
    assert_allclose(lse, aux.lse.numpy(), atol=1e-6)


def test_a_sink_is_one_more_key_whose_value_is_zero(torch):
    query, key, value = dense_inputs()
    sinks = np.linspace(-1, 3, 6)
    padded_key, padded_value = (np.pad(array, [(0, 0), (0, 0), (0, 1), (0, 0)]) for array in (key, value))
    bias = np.zeros((6, 5, 12))
    bias[..., -1] = sinks[:, None]
    result = reference.attention(query, key, value, causal=False, sinks=sinks)
    assert_allclose(result, sdpa(torch, query, padded_key, padded_value, bias), atol=1e-13)


def test_rows_that_see_no_key_are_zero_and_nothing_past_the_end_is_read():
    query, key, value = dense_inputs(num_queries=3)
    key[:, :, 1:] = value[:, :, 1:] = np.nan
    result, lse = reference.attention(query, key, value, [0, 1], return_lse=True)
    assert not result[0].any()
    assert not result[1, :, :2].any()
    assert_array_equal(result[1, :, 2], np.repeat(value[1, :, 0], 3, axis=0))
    assert np.isneginf(lse[0]).all()
    assert np.isneginf(lse[1, :, :2]).all()


def test_merged_halves_equal_the_whole():
    query, key, value = dense_inputs()
    parts = [
        reference.attention(query, key[:, :, keys], value[:, :, keys], causal=False, return_lse=True)
        for keys in (slice(0, 4), slice(4, 4), slice(4, 11))
    ]
    whole = reference.attention(query, key, value, causal=False, return_lse=True)
    for merged, expected in zip(reference.merge_attention(*zip(*parts, strict=True)), whole, strict=True):
        assert_allclose(merged, expected, atol=1e-13)


@pytest.mark.parametrize("layout", ["NHD", "HND", "NZ"])
def test_writes_follow_the_layout_table(layout):
    key = np.arange(1, 65, dtype=np.float32).reshape(1, 2, 32)
    shape = {"NHD": (3, 5, 2, 32), "HND": (3, 2, 5, 32), "NZ": (3, 4, 5, 16)}[layout]
    key_cache, value_cache, expected = np.zeros((3, *shape), np.float32)
    for g, d in np.ndindex(2, 32):
        f = g * 32 + d
        expected[{"NHD": (2, 3, g, d), "HND": (2, g, 3, d), "NZ": (2, f // 16, 3, f % 16)}[layout]] = key[0, g, d]
    reference.reshape_and_cache(key, -key, key_cache, value_cache, [13], layout=layout)
    assert_array_equal(key_cache, expected)
    assert_array_equal(value_cache, -expected)


@pytest.mark.parametrize("layout", ["NHD", "HND", "NZ"])
def test_paged_attention_and_mass_match_torch(torch, layout):
    rng = np.random.default_rng(2)
    query = rng.standard_normal((3, 4, 16)).astype(np.float32)
    key, value = rng.standard_normal((2, 7, 2, 16)).astype(np.float32)
    cache = numkv.PagedCache.allocate(4, 3, 2, 16, dtype="float32", layout=layout)
    cache.key_cache[...] = cache.value_cache[...] = np.nan
    reference.write_kv(key, value, cache, [9, 10, 11, 0, 1, 2, 6])
    batch = numkv.Batch([[3, 0, 2]], [7], [3], block_size=3)

    heads_first = [array.swapaxes(0, 1) for array in (query, key, value)]
    visible = np.tri(3, 7, 4, dtype=bool)
    expected = sdpa(torch, *heads_first, visible)
    assert_allclose(reference.paged_attention(query, cache, batch), expected.swapaxes(0, 1), atol=1e-13)

    # With one-hot values, the output is the softmax weights.
    weights = sdpa(torch, *heads_first[:2], np.stack([np.eye(7)] * 2), visible)
    assert_allclose(reference.attention_mass(query, cache, batch)[0], weights.reshape(2, 6, 7).sum(1), atol=1e-13)


def stored(rows, **options):
    """Return a cache of one token with these rows `[G, D]` as its keys."""
    rows = np.float32(rows)[None]
    cache = numkv.PagedCache.allocate(1, 1, *rows.shape[1:], latent=True, **options)
    reference.write_kv(rows, None, cache, [0])
    return cache


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_matches_torch(torch, rng, dtype):
    rows = torch.from_numpy(rng.standard_normal((3, 500), np.float32) ** 5)
    scales = rows.abs().amax(1, keepdim=True) / torch.finfo(getattr(torch, dtype)).max
    expected = (rows / scales).to(getattr(torch, dtype)).double() * scales
    assert_array_equal(reference.read_kv(stored(rows.numpy(), dtype=dtype), [0])[0][0], expected.numpy())


@pytest.mark.parametrize("layout", ["NHD", "HND", "NZ"])
def test_int4_packs_channels_i_and_8_plus_i_into_byte_i(layout):
    rows = [np.arange(-8, 8), np.arange(7, -9, -1)]
    cache = stored(rows, dtype="int4", k_scale=1, layout=layout)
    padding = "88" * 8
    assert cache.key_cache.tobytes().hex() == f"8091a2b3c4d5e6f7{padding}7f6e5d4c3b2a1908{padding}"
    assert_array_equal(reference.read_kv(cache, [0])[0][0], rows)


def test_int4_stores_a_rotated_group_that_lies_on_sixteen_levels_exactly():
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    signs = np.array([-1 if bit == "1" else 1 for bit in reversed(f"{0x9E3779B9:032b}")])
    row = signs * (hadamard @ (np.arange(32) % 16 * 0.5 - 3)) / math.sqrt(32)
    cache = stored([row], dtype="int4")
    assert cache.key_cache.tobytes().hex() == "8091a2b3c4d5e6f7" * 2
    assert cache._storage[0].dynamic.ravel().tolist() == [0xC040_3F00]  # A zero of -3 and a step of 0.5.
    assert_allclose(reference.read_kv(cache, [0])[0][0, 0], row, atol=1e-13)


def test_the_fitted_int4_step_beats_even_levels_from_the_lowest_value_to_the_highest(rng):
    rows = rng.standard_normal((4000, 32), np.float32)  # A rotation leaves this distribution as it is.
    lowest, unit = rows.min(axis=1, keepdims=True), np.ptp(rows, axis=1, keepdims=True) / 15
    even_levels = np.rint((rows - lowest) / unit) * unit + lowest
    fitted = reference.read_kv(stored(rows, dtype="int4"), [0])[0][0]
    assert np.linalg.norm(fitted - rows) < 0.98 * np.linalg.norm(even_levels - rows)


@pytest.mark.parametrize("scaling", ROPE_SCALINGS.values(), ids=ROPE_SCALINGS)
def test_scaled_rope_tables_match_transformers(torch, scaling):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=1024, rope_parameters={**scaling, "rope_theta": 50000.0}
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    cos, sin = reference.rope_tables(64, 2, theta=50000.0, scaling=scaling)
    assert_allclose(np.arctan2(sin[1], cos[1]), frequencies.numpy(), rtol=2e-6)
    assert_allclose(np.hypot(sin, cos), amplitude, rtol=1e-12)


def test_half_split_rope_matches_llama(torch):
    transformers = pytest.importorskip("transformers")
    from transformers.models.llama import modeling_llama as llama

    x = torch.randn(1, 3, 4, 16, generator=torch.Generator().manual_seed(0))
    positions = [0, 9, 2, 30]
    tables = llama.LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=16))(x, torch.tensor([positions]))
    expected, _ = llama.apply_rotary_pos_emb(x, x, *tables)
    result = reference.apply_rope(x[0].numpy().swapaxes(0, 1), positions, *reference.rope_tables(16, 31))
    assert_allclose(result, expected[0].numpy().swapaxes(0, 1), atol=1e-5)


def test_interleaved_rope_is_complex_multiplication_and_passes_the_rest_through():
    x = np.random.default_rng(3).standard_normal((3, 2, 11))
    cos, sin = reference.rope_tables(8, 6)
    result = reference.apply_rope(x, [5, 0, 2], cos, sin, interleaved=True)
    expected = x[..., :8].copy().view(complex) * (cos + 1j * sin)[[5, 0, 2], None]
    assert_allclose(result[..., :8], expected.view(float), atol=1e-14)
    assert_array_equal(result[..., 8:], x[..., 8:])


@pytest.mark.parametrize("name", reference.__all__)
def test_reference_takes_the_same_arguments(name):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(reference, name)) == parameters(getattr(numkv, name))


REFERENCE_MODULES = [reference, _reference_policies, _reference_storage]


@pytest.mark.parametrize("module", REFERENCE_MODULES, ids=lambda module: module.__name__)
def test_reference_imports_nothing_else_of_numkv_at_run_time(module):
    statements = ast.parse(inspect.getsource(module)).body
    imported = {node.module for node in statements if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    own = {each.__name__ for each in REFERENCE_MODULES}
    assert {name for name in imported if name.startswith(("numkv", "numba"))} <= own
