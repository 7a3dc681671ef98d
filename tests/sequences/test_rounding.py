"""A KVCache in the formats that are scaled by channel."""

import numpy as np
import pytest
from support.hybrids import RECURRENT
from support.sequences import assert_accounted, on_host, snapshot
from support.twin import Twin

from numkv import AttentionLayer, BoundsError, DTypeError, KVCache, OutOfBlocksError

each_format = pytest.mark.parametrize("dtype", ["int8_channel", "int4_channel"])
TOKENS = list(range(400))


def twin_of(dtype, layers=None, max_bytes=2**20, device="cpu", **options):
    layers = layers or [AttentionLayer(2, 64)] * 2
    return Twin(
        KVCache.from_layers(layers, max_bytes=max_bytes, dtype=dtype, device=device, **options), dtype, None, device
    )


def feed(kv, seq, key, most=10**6, value=None):
    """Any tokens, with these keys and values in every layer."""
    for start in range(0, len(key), most):
        own = key[start : start + most]
        with kv.step({seq: [0] * len(own)}) as step:
            for layer in range(kv.num_layers):
                step.attend(layer, own, own, own if value is None else value[start : start + most], sliding_window=1)


def filled(dtype, key, most=10**6, **options):
    kv = KVCache(1, *key.shape[1:], **{"max_bytes": 2**22, "dtype": dtype} | options)
    kv.add("a", [0])
    feed(kv, "a", key, most)
    return kv


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


@each_format
def test_attention_sees_what_read_gave_in_chunks_and_in_decode(backend, dtype):
    twin = twin_of(dtype, [AttentionLayer(1, 32)], device=backend.device)
    twin.add("a", TOKENS[:108])
    for start, stop in (0, 3), (3, 111), (111, 112), (112, 113):
        twin.step({"a": TOKENS[start:stop]})
    twin.truncate("a", 70)
    twin.step({"a": [1]}, checks_mass=True)
    twin.check()
    assert (twin.kv.dtype, twin.kv.block_size, twin.kv.read("a", 0)[0].dtype) == (dtype, 32, np.float32)


@pytest.mark.parametrize(("dtype", "share"), [("int8_channel", 0.56), ("int4_channel", 0.31)])
def test_4096_tokens_take_their_share_of_float16_and_need_no_more_in_one_step(dtype, share):
    key = np.ones((4096, 1, 64), np.float16)
    kv = filled(dtype, key, max_bytes=int(share * 2 * key.nbytes) + 2**14)
    assert kv.used_bytes <= share * filled("float16", key).used_bytes


@each_format
@pytest.mark.parametrize("rollback", [0, 50])
def test_the_first_and_the_latest_tokens_are_exact_and_a_rollback_loses_nothing(rng, dtype, rollback):
    key = rng.standard_normal((200, 2, 40)).astype(np.float16)
    kv, recent = filled(dtype, key[:100], rollback=rollback), max(rollback, 16)
    for length in range(101, 200):
        feed(kv, "a", key[length - 1 : length])
        for found in kv.read("a", 0):
            np.testing.assert_array_equal(found[:4], key[:4])
            np.testing.assert_array_equal(found[-recent:], key[length - recent : length])
    before = kv.read("a", 0)
    assert rms(before[0] - key[:199]) > 1e-3
    kv.truncate("a", 199 - rollback)
    feed(kv, "a", key[199 - rollback : 199]) if rollback else None
    np.testing.assert_array_equal(kv.read("a", 0), before)


@each_format
def test_the_stored_tokens_do_not_depend_on_the_chunks(rng, dtype):
    key = rng.standard_normal((300, 2, 80), np.float32)
    whole = filled(dtype, key).read("a", 0)
    for most in 1, 7, 100:
        np.testing.assert_array_equal(filled(dtype, key, most).read("a", 0), whole)


@each_format
def test_a_biased_channel_costs_the_others_nothing_and_a_bad_token_only_itself(rng, dtype):
    key = rng.standard_normal((128, 1, 64), np.float32)
    odd = key + np.eye(64, dtype=np.float32)[3] * 200
    plain, biased = (filled(dtype, each).read("a", 0)[0] for each in (key, odd))
    np.testing.assert_array_equal(np.delete(biased, 3, axis=2), np.delete(plain, 3, axis=2))
    odd[40, 0, 9], odd[70, 0, 0] = np.nan, np.inf
    kv = filled(dtype, odd)
    kv.keep("a", [[np.delete(np.arange(128), 5)]])
    for found in kv.read("a", 0):
        assert np.flatnonzero(~np.isfinite(found).all(axis=(1, 2))).tolist() == [39, 69]


@each_format
def test_a_block_is_served_once_it_is_rounded_and_a_hit_leaves_the_latest_tokens(dtype):
    twin = twin_of(dtype)
    twin.add("a", TOKENS[:111])
    twin.step({"a": TOKENS[:111]})
    assert twin.kv.match(TOKENS) == 64
    twin.step({"a": [111]})
    assert [twin.kv.match(TOKENS[:length]) for length in (400, 112, 111, 48, 47)] == [96, 96, 64, 32, 0]
    assert twin.add("b", TOKENS[:120]) == 96
    twin.step({"b": TOKENS[96:120]})
    np.testing.assert_array_equal(twin.kv.read("b", 1, 0, 112), twin.kv.read("a", 1))
    twin.check()


def test_a_short_window_is_served_too_and_holds_little():
    twin = twin_of("int8_channel", [AttentionLayer(1, 32, sliding_window=8)], rollback=0)
    twin.add("a", TOKENS[:1])
    for token in TOKENS[:150]:
        twin.step({"a": [token]})
        assert twin.kv.held("a") < 48
    assert twin.add("b", TOKENS[:120]) == 96
    twin.check()


def test_a_hybrid_finds_the_state_that_leaves_the_latest_tokens():
    from support import hybrids

    kv = hybrids.make_cache([AttentionLayer(2, 16), RECURRENT], 2**18, dtype="int8_channel", block_size=None)
    assert hybrids.prefill(kv, "a", TOKENS[:100]) == [0, 64, 96, 100]
    assert kv.match(TOKENS[:100]) == 64
    hybrids.advance(kv, {"a": TOKENS[:120]})
    assert kv.match(TOKENS) == 96


@each_format
@pytest.mark.parametrize("count", [1, 100])
def test_a_failed_step_rounds_nothing(rng, dtype, count):
    key = rng.standard_normal((179, 2, 64), np.float32)
    kv = filled(dtype, key[:79])
    before = snapshot(kv)
    with pytest.raises(KeyError), kv.step({"a": [0] * count}) as step:  # noqa: PT012
        step.attend(0, *[key[79 : 79 + count]] * 3)
        raise KeyError
    assert snapshot(kv) == before
    assert_accounted(kv)


def test_a_step_is_entered_exactly_when_it_needs_no_more_than_is_free(rng):
    key = rng.standard_normal((700, 1, 64), np.float32)
    for blocks in range(1, 12):
        kv = filled("int4_channel", key[:1], max_bytes=None, num_blocks=blocks)
        assert kv.num_blocks == blocks
        while kv.blocks_needed({"a": [0] * 23}) <= kv.free_blocks:
            feed(kv, "a", key[:23])
        with pytest.raises(OutOfBlocksError):
            feed(kv, "a", key[:23])
        kv.truncate("a", kv.length("a") // 2)  # into a rounded block, which takes no room until the next step
        assert_accounted(kv)


@each_format
def test_so_many_blocks_hold_at_least_as_many_tokens_as_in_any_other_format(rng, dtype):
    key = rng.standard_normal((512, 1, 64), np.float32)
    kv = filled(dtype, key, 32, max_bytes=None, num_blocks=16)
    assert kv.free_blocks >= 5


def test_such_a_format_is_no_half_of_a_pair():
    with pytest.raises(DTypeError, match="names keys and values alone"):
        KVCache(1, 1, 64, num_blocks=3, dtype=("int4_channel", "int8"))


def test_the_first_block_must_hold_the_first_tokens():
    assert KVCache(1, 1, 64, num_blocks=3, block_size=4, dtype="int4_channel").block_size == 4
    with pytest.raises(BoundsError, match="block_size is 3"):
        KVCache(1, 1, 64, num_blocks=3, block_size=3, dtype="int4_channel")


@each_format
def test_going_back_to_one_point_again_and_again_does_not_pile_up_rounding(rng, dtype):
    key = rng.standard_normal((144, 1, 64), np.float32)
    kv, errors = filled(dtype, key), []
    for _ in range(60):
        kv.truncate("a", 84)
        feed(kv, "a", rng.standard_normal((60, 1, 64), np.float32), most=40)
        errors.append(rms(kv.read("a", 0, 64, 84)[0] - key[64:84]))
    assert errors[-1] <= 2 * errors[0]


@each_format
def test_rounded_blocks_in_which_nothing_moves_become_pages_bit_for_bit(rng, dtype):
    kv = filled(dtype, rng.standard_normal((200, 2, 64), np.float32))
    before = np.array(kv.read("a", 0))
    kv.keep("a", [[range(200), np.delete(np.arange(200), 100)]])
    np.testing.assert_array_equal(kv.read("a", 0, head=0), before[:, :, 0])
    np.testing.assert_array_equal(kv.read("a", 0, 0, 96, head=1), before[:, :96, 1])


@pytest.mark.parametrize("dim", [64, 80])
def test_a_hundred_evictions_round_at_most_twice_as_much_as_one(rng, dim):
    key, value = rng.standard_normal((2, 700, 2, dim), np.float32) + rng.standard_normal((2, 1, 2, dim), np.float32)
    kv, errors = filled("int4_channel", key[:0]), []
    feed(kv, "a", key[:400], value=value[:400])
    for length in range(400, 700, 3):
        held = kv.held("a")
        kv.keep("a", [[np.delete(np.arange(held), rng.choice(held, 3, replace=False)) for _ in range(2)]])
        positions = np.array(kv.positions("a", 0)).T
        old = positions < 400
        errors.append(
            [rms((x - y[positions, [0, 1]])[old]) for x, y in zip(kv.read("a", 0), (key, value), strict=True)]
        )
        with kv.step({"a": [0] * 3}) as step:
            step.attend(0, *[key[length : length + 3]] * 2, value[length : length + 3])
    assert len(errors) == 100
    assert (np.array(errors[-1]) <= 2 * np.array(errors[0])).all()


@each_format
def test_another_block_size_loads_with_little_more_rounding(rng, dtype, tmp_path):
    pytest.importorskip("safetensors")
    key = rng.standard_normal((300, 2, 64), np.float32)
    (kv := filled(dtype, key)).save("a", tmp_path / "saved")
    for block_size, growth in (32, 1), (64, 1.02), (20, 1.6):
        other = filled(dtype, key[:0], block_size=block_size)
        other.load("b", tmp_path / "saved")
        for found, before in zip(other.read("b", 0), kv.read("a", 0), strict=True):
            assert rms(on_host(found) - key) <= growth * rms(before - key)
