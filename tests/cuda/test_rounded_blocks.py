"""What only the CUDA back end does with rounded blocks, and with heads that have tables of their own."""

import numpy as np
import pytest
from support.cpu_backend import CpuBackend
from support.cuda_attention import assert_launched, launched
from support.tiles import assert_attends_as_stored, blank_tiles, read, store, tokens
from support.twin import Twin

import numkv
from numkv import reference
from numkv.core.formats import CHANNEL_FORMATS, FLOAT16
from numkv.core.operands import Indices
from numkv.cuda.attention import decode, plan
from numkv.cuda.attention.job import Piece
from numkv.ops.blocks import _copy_across
from numkv.paged.tiles import write_tiles

pytestmark = pytest.mark.cuda

each_format = pytest.mark.parametrize("name", CHANNEL_FORMATS)


def attend(cuda, stored, query, lengths, queries, **options):
    """Beside the reference, within the rounding of a result of the query's dtype. The lse is float32's."""
    batch, plain_batch = stored.batches(lengths, queries)
    exact = query.astype(np.float32)
    expected, lse = reference.paged_attention(exact, stored.plain, plain_batch, return_lse=True, **options)
    if cuda.gpu:
        cuda.gpu.clear_log()
    results = numkv.paged_attention(cuda.put(query), stored.cache, batch, return_lse=True, **options)
    got, got_lse = map(cuda.get, results)
    tolerance = 8e-3 if query.dtype == "bfloat16" else 3e-3
    assert (np.linalg.norm(got - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()
    np.testing.assert_allclose(got_lse, lse, atol=1e-3, rtol=1e-5)


@each_format
@pytest.mark.parametrize(
    ("dtype", "queries", "sizes", "kernels"),
    [
        ("float16", 1, {"size": 48}, ["decode_float16_64", "decode_{}_64"]),
        ("float32", 9, {}, ["decode_float16_64", "decode_{}_64"]),
        ("float16", 9, {"size": 16}, ["decode_float16_64", "decode_{}_64"]),
        ("float16", 9, {"size": 64}, ["prefill_float16_64", "prefill_quantised_64"]),
        ("bfloat16", 9, {"dim": 72, "value_dim": 40}, ["prefill_quantised_128"] * 2),
        ("float16", 1, {"dim": 72, "value_dim": 40, "latent": True}, ["decode_float16_128", "decode_{}_576"]),
        ("float16", 1, {"size": 40}, ["general"] * 2),
    ],
)
def test_each_format_has_a_launch_and_loses_nothing_to_large_channels(cuda, rng, name, dtype, queries, sizes, kernels):
    def alter(key):
        key[..., -3] *= 100
        key[..., -9] += 300

    size = sizes.get("size", 32)
    stored = store(cuda, rng, name, [(3 * size + 20, 1, 2)], heads=1, alter=alter, **sizes)
    query = rng.standard_normal((queries, 2, sizes.get("dim", 64))).astype(dtype)
    query[:, 0, -3] = 1e-3
    attend(cuda, stored, query, [3 * size + 20], [queries])
    assert_launched(cuda, [*(kernel.format(name) for kernel in kernels), "merge"])


@each_format
@pytest.mark.parametrize("queries", [1, 9])
def test_a_token_just_before_the_window_may_be_nan(cuda, rng, monkeypatch, name, queries):
    """Fast kernels start at the beginning of a tile."""

    def spoilt_tokens(*args):
        given = tokens(*args)
        given[5:6] = np.nan
        return given

    monkeypatch.setattr("support.tiles.tokens", spoilt_tokens)
    stored, query = store(cuda, rng, name, [(96, 0, 3)], heads=1), tokens(rng, queries, 64, 2)
    attend(cuda, stored, query, [96], [queries], sliding_window=91 - queries)
    seeing = numkv.paged_attention(cuda.put(query), stored.cache, stored.batches([96], [queries])[0])
    assert np.isnan(cuda.get(seeing)).all()


@each_format
def test_a_spoilt_key_and_every_option_reach_prefill(cuda, rng, name):
    def alter(key):
        key[:, 21, 1, 3] = np.inf

    stored, query = store(cuda, rng, name, [(96, 0, 9)], alter=alter), tokens(rng, 30, 64, 2)
    got = cuda.get(numkv.paged_attention(cuda.put(query), stored.cache, stored.batches([96], [30])[0]))
    assert np.isfinite(got[:, 0]).all()
    assert np.isnan(got[:, 1]).all()
    options = {"softcap": 4.0, "alibi_slopes": [0.01, 0.02], "sinks": [1.0, 2.0], "sliding_window": 70}
    batch, plain_batch = stored.batches([96], [30])
    assert_attends_as_stored(cuda, query, stored, batch, plain_batch, mask=np.arange(96) % 32 != 21, **options)


def test_long_runs_are_split_and_merged_in_waves(cuda, rng, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PARTIAL_BYTES", 1)
    monkeypatch.setattr(plan, "_DECODE", plan._DECODE._replace(shortest=64))
    stored = store(cuda, rng, "int4_channel", [(300, 1, 6), (64, 0, 2), (150, 2, 0)], heads=1)
    attend(cuda, stored, tokens(rng, 3, 64, 2), [300, 64, 150], [1, 1, 1], sliding_window=285)
    exact, rounded = "decode_float16_64", "decode_int4_channel_64"
    assert_launched(cuda, [exact, rounded, "merge", exact, "merge"])


@each_format
def test_decode_reads_each_code_once_in_whole_sectors(interpreted, rng, name):
    stored = store(interpreted, rng, name, [(96, 0, 3)], dim=128, heads=1)
    interpreted.gpu.profile = True
    attend(interpreted, stored, tokens(rng, 1, 128, 8), [96], [1])
    (launch,) = interpreted.gpu.launches
    for plane in stored.cache._keys.rounded, stored.cache._values.rounded:
        for block in plane.rows:
            assert (launch.accesses_per_byte(block.address, block.nbytes) == 1).all()
            assert launch.sector_use(block.address, block.nbytes) >= 0.9
    assert launch.count("mma") > 0


@each_format
@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("outward", [False, True])
def test_a_block_means_the_same_on_both_back_ends(cuda, rng, name, latent, outward):
    ends = (cuda, CpuBackend()) if outward else (CpuBackend(), cuda)
    source, target = (blank_tiles(each, name, 1, 40, 72, 40, latent) for each in ends)
    key, value = tokens(rng, 40, 72), tokens(rng, 40, 40)
    key[35, 1, 2] = value[3, 0, 7] = np.inf
    write_tiles(ends[0].put(key), None if latent else ends[0].put(value), source, np.arange(1))
    _copy_across(source, target, Indices(np.arange(1)), Indices(np.arange(1)))
    for got, expected in zip(read(ends[1], target, range(40)), read(ends[0], source, range(40)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_unequal_heads_share_one_launch_in_pieces_of_like_size():
    lengths = [16384, 40, 700, 4096]
    batch = numkv.Batch._trusted(np.zeros(4, np.int64), [1] * 4, lengths, [1] * 4, 16384, heads=4)
    kernels = plan.Kernels(decode.decode(FLOAT16, FLOAT16, 128, 128))
    made = plan.plan_attention(batch._sequences, plan.Problem(4, 4, 128, 2**30, 0, kernels))
    (launch,) = made.launches
    pieces = Piece(*made.table()[launch.pieces].T[: len(Piece._fields)])
    assert np.bincount(pieces.kv_head, pieces.stop - pieces.start).tolist() == lengths
    assert (pieces.stop - pieces.start).max() < 1024


@each_format
def test_a_kv_cache_rounds_forks_evicts_and_saves_on_the_fast_kernels(cuda, rng, name):
    layers = [numkv.AttentionLayer(2, 64), numkv.AttentionLayer(2, 64, sliding_window=40)]
    kv, host = (
        numkv.KVCache.from_layers(layers, max_bytes=500_003, dtype=name, device=each) for each in (cuda.device, "cpu")
    )
    twin, prompt = Twin(kv, name, device=cuda.device), list(range(4 * kv.block_size))
    twin.add("a", prompt)
    twin.step({"a": prompt})
    twin.fork("a", "b")
    twin.keep("b", [[np.sort(rng.permutation(len(prompt))[:count]) for count in (len(prompt) - 9, 20)], None])
    twin.step({"a": [1], "b": [2]})
    twin.check()
    if cuda.gpu:
        assert launched(cuda).count(f"decode_{name}_64") >= len(layers)
        assert "general" not in launched(cuda)
    host.load("b", twin.saved("b"))
    for got, expected in zip(Twin(host, name).read("b", 0), twin.read("b", 0), strict=True):
        np.testing.assert_allclose(np.hstack(got[1:]), np.hstack(expected[1:]), atol=1e-5)
