"""The cache with no budget, on which adapters build."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from support.hybrids import (
    HYBRID,
    WINDOW,
    WINDOWED,
    Evens,
    advance,
    assert_holds,
    expected_attention,
    inputs,
    run_layer,
)
from support.sequences import BLOCK, assert_accounted, marks, on_host, snapshot
from support.values import QUANTISED_ACCURACY, assert_rows_close

import numkv
from numkv import AttentionLayer, BoundsError, InvalidArgumentError
from numkv.sequences.growing import GrowingCache

TOKENS = list(range(60))


def growing(layers=WINDOWED, **options):
    """It is told no head's size, but that of a latent layer's values."""
    blurred = [
        AttentionLayer(1, 1, sliding_window=each.sliding_window, dtype=each.dtype)
        if isinstance(each, AttentionLayer) and not each.latent
        else each
        for each in layers
    ]
    return GrowingCache(blurred, block_size=BLOCK, **options)


def begun(lengths, **options):
    kv = growing(**options)
    for seq, length in enumerate(lengths):
        kv.begin(seq, length)
    advance(kv, {seq: TOKENS[seq : seq + length] for seq, length in enumerate(lengths)}, WINDOWED)
    return kv


def test_it_learns_its_shapes_and_attends_as_it_grows(backend):
    kv = growing()
    for seq in 0, 1:
        kv.begin(seq)
    for before, length in backend.size([(0, 14), (14, 15), (15, 40), (40, 41)], [(0, 14), (14, 23)]):
        outputs = advance(kv, {0: TOKENS[1 : length + 1], 1: TOKENS[:length]}, WINDOWED, device=backend.device)
        for index in 0, 1, 3, 4, 6:
            expected = expected_attention(WINDOWED, marks(TOKENS[:length]), length - before, index)
            assert_rows_close(on_host(outputs[index])[before - length :], expected, QUANTISED_ACCURACY)
        assert_holds(kv, 1, marks(TOKENS[:length]), WINDOWED)
        assert (kv.device, kv.held(1, 1), kv.held(1, 0) < WINDOW + BLOCK) == (backend.device, length, True)
        assert_accounted(kv)


def test_memory_follows_what_is_held():
    kv = begun([50, 50, 50])
    assert kv.used_bytes < kv.nbytes < 1.4 * kv.used_bytes
    kv.select([2])
    assert kv.used_bytes < kv.nbytes < 1.4 * kv.used_bytes
    assert_holds(kv, 0, marks(TOKENS[2:52]), WINDOWED)
    kv.select([])
    assert kv.nbytes == 0
    kv.begin(0)
    advance(
        kv,
        {0: TOKENS[:3]},
        [AttentionLayer(4, 8, dtype=each.dtype) if at in (0, 5) else each for at, each in enumerate(WINDOWED)],
    )
    assert kv.read(0, 0)[0].shape == (3, 4, 8)


def test_beams_share_their_blocks():
    kv, histories = begun([30], rollback=2), [TOKENS[:30]]
    for sources in [0, 0, 0], [2, 2, 0], [1, 0, 2], [1, 1, 1]:
        kv.select(sources)
        histories = [[*histories[source], beam] for beam, source in enumerate(sources)]
        advance(kv, dict(enumerate(histories)), WINDOWED)
        assert kv._manager.full_groups[0].blocks.exact.held <= 30 // BLOCK + 3 * 2
    before = snapshot(kv)
    with pytest.raises(BoundsError, match="window was released"):
        kv.truncate_all({0: 33, 1: 20})
    assert snapshot(kv) == before
    kv.truncate_all(dict.fromkeys(range(3), 32))
    for seq, tokens in enumerate(histories):
        assert_holds(kv, seq, marks(tokens[:32]), WINDOWED)
    assert_accounted(kv)


@pytest.mark.parametrize("first", [0, 9], ids=["one step", "two steps"])
def test_prompts_are_compressed(first):
    kv, prompts = growing(compression=Evens()), {0: TOKENS[:30], 1: TOKENS[:1], 2: TOKENS[5:22]}
    for seq, prompt in prompts.items():
        kv.begin(seq, len(prompt))
    if first:
        advance(kv, {0: TOKENS[:first]}, WINDOWED)
    advance(kv, prompts, WINDOWED)
    for seq, prompt in prompts.items():
        assert_holds(kv, seq, marks(prompt), WINDOWED, Evens().kept(WINDOWED, marks(prompt)) if seq != 1 else None)
    least = 30 - Evens.window
    assert (kv.compacted_at(0), kv.compacted_at(1)) == (least, 0)
    with pytest.raises(BoundsError, match=f"compacted at {least}"):
        kv.truncate(0, least - 1)
    kv.truncate(0, least)
    kv.truncate(1, 0)
    assert_accounted(kv)


@pytest.mark.parametrize("options", [{"compression": numkv.SnapKV(32, window=4)}, {"sliding_window": 32}], ids=str)
def test_a_first_step_holds_only_one_layer_whole(options):
    layers, rows = (
        [AttentionLayer(1, 1, sliding_window=options.get("sliding_window"))] * 16,
        np.ones((1024, 1, 64), "f4"),
    )

    def run():
        kv = GrowingCache(layers, compression=options.get("compression"))
        kv.begin(0, len(rows))
        with kv.step({0: [0] * len(rows)}) as step:
            for layer in range(len(layers)):
                step.attend(layer, rows, rows, rows)
        return kv

    run()
    tracemalloc.start()
    try:
        assert run().held(0) == 32
        assert tracemalloc.get_traced_memory()[1] < 5 * 2 * rows.nbytes
    finally:
        tracemalloc.stop()


def test_a_first_step_that_fails_leaves_nothing():
    kv = growing(compression=Evens())
    kv.begin(0, 30)
    step = kv.step({0: TOKENS[:30]}).open()
    for index in range(6):
        run_layer(kv, step, index, {0: marks(TOKENS[:30])}, {}, WINDOWED)
    with pytest.raises(InvalidArgumentError, match="layer 6 was not attended"):
        step.commit()
    assert (kv.length(0), kv.nbytes) == (0, 0)
    advance(kv, {0: TOKENS[:30]}, WINDOWED)
    assert_holds(kv, 0, marks(TOKENS[:30]), WINDOWED, Evens().kept(WINDOWED, marks(TOKENS[:30])))


def test_staged_keys_are_gone_once_the_next_layer_is_written():
    kv, rows = GrowingCache([AttentionLayer(1, 8, sliding_window=4)] * 2, block_size=4), np.ones((30, 1, 8), "f4")
    kv.begin(0)
    with kv.step({0: TOKENS[:30]}) as step:
        for layer in 0, 1:
            step.write(layer, rows, rows)
            assert len(step.read(layer, 0)[0]) == 30
        with pytest.raises(InvalidArgumentError, match="are gone"):
            step.read(0, 0)


def test_one_staged_block_that_is_gone_is_enough():
    kv, rows = GrowingCache([AttentionLayer(1, 8, sliding_window=2)] * 2, block_size=4), np.ones((6, 1, 8), "f4")
    kv.begin(0)
    with kv.step({0: TOKENS[:6]}) as step:
        for layer in 0, 1:
            step.write(layer, rows, rows)
        with pytest.raises(InvalidArgumentError, match="are gone"):
            step.read(0, 0)


def test_what_the_first_tokens_tell_must_suit_the_layers():
    kv, rows = GrowingCache([AttentionLayer(1, 16, latent=True, value_dim=9)]), np.ones((4, 2, 16), "f4")
    kv.begin(0)
    with pytest.raises(numkv.ShapeError, match="latent values are the first 9"), kv.step({0: [0] * 4}) as step:
        step.write(0, rows[..., :8])
    with pytest.raises(BoundsError, match="prompt_length"):
        kv.end_prompts({0: -1})
    (kv := GrowingCache([AttentionLayer(2, 16)] * 2)).begin(0)
    with kv.step({0: [0] * 4}) as step:
        step.write(0, rows, rows)
        step.write(1, rows[..., :8], rows)
    with pytest.raises(InvalidArgumentError, match="differ in head size"):
        kv.keep(0, [[[0], [0, 1]], None])


def test_a_step_by_hand_writes_reads_and_attends_with_its_last_queries():
    kv, marked = begun([9]), marks(TOKENS[:13])
    kv.step({0: TOKENS[9:13]}).open().abandon()
    step = kv.step({0: TOKENS[9:13]}).open()
    for index in 0, 1, 3, 5:
        step.write(index, *inputs(WINDOWED, marked[9:], index)[1:])
    np.testing.assert_array_equal(step.read(1, 0)[0], inputs(WINDOWED, marked, 1)[1])
    for call, message in [
        (lambda: step.write(0, *inputs(WINDOWED, marked[9:], 0)[1:]), "no keys to write"),
        (lambda: step.read(1, 7), "no such sequence"),
        (lambda: step.attend_stored(4, inputs(WINDOWED, marked[8:], 4)[0], [5]), "the step adds"),
        (lambda: pickle.dumps(kv), "step is open"),
        (lambda: setattr(kv, "rollback", 3), "step is open"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    for index, count in (4, 1), (6, 4):
        output = step.attend_stored(index, inputs(WINDOWED, marked[-count:], index)[0], [count])
        assert_rows_close(output, expected_attention(WINDOWED, marked, count, index), QUANTISED_ACCURACY)
    step.commit()
    assert_holds(kv, 0, marked, WINDOWED)


def test_rollback_can_be_raised_and_lowered():
    kv = begun([20])
    kv.rollback = 30
    advance(kv, {0: TOKENS[:50]}, WINDOWED)
    kv.truncate(0, 20)
    kv.rollback = 0
    advance(kv, {0: TOKENS[:50]}, WINDOWED)
    assert kv.held(0, 0) < WINDOW + BLOCK


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda kv: pickle.loads(pickle.dumps(kv))], ids=["copy", "pickle"])
def test_a_copy_goes_its_own_way(clone):
    kv = begun([10, 7])
    other, before = clone(kv), snapshot(kv)
    advance(other, {0: TOKENS[:30]}, WINDOWED)
    assert_holds(other, 0, marks(TOKENS[:30]), WINDOWED)
    assert_accounted(other)
    assert snapshot(kv) == before


def test_its_memory_goes_with_it_without_the_collector():
    gc.disable()
    try:
        kv = begun([10])
        arrays = weakref.ref(kv._manager.memory)
        del kv
        assert arrays() is None
    finally:
        gc.enable()


def test_what_it_cannot_do_is_refused(tmp_path):
    kv = growing(compression=Evens())
    kv.begin(0, 5)
    step = kv.step({0: TOKENS[:5]}).open()
    for call, message in [
        (lambda: growing(HYBRID), "keeps none"),
        (lambda: step.write(3, *inputs(WINDOWED, TOKENS[:5], 3)[1:]), "needs the queries"),
        (lambda: step.attend(0, None, np.ones((5, 2)), np.ones((5, 2))), "3 axes"),
        (lambda: kv.save(0, tmp_path / "saved"), "growing cache"),
        (lambda: kv.load(1, tmp_path / "saved"), "growing cache"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()


def test_bad_arguments_are_refused_by_name():
    kv = begun([5, 5])
    for call, arg in [
        (lambda: GrowingCache(WINDOWED, block_size=0), "block_size"),
        (lambda: growing(rollback=-1), "rollback"),
        (lambda: setattr(kv, "rollback", -1), "rollback"),
        (lambda: kv.begin(2, -1), "prompt_length"),
        (lambda: kv.truncate_all({0: 5.0}), "length"),
    ]:
        with pytest.raises(InvalidArgumentError) as caught:
            call()
        assert caught.value.arg == arg


def test_a_step_that_is_driven_by_hand_refuses_misuse():
    kv, (query, key, value) = growing(), inputs(WINDOWED, TOKENS[:3], 0)
    for seq in range(3):
        kv.begin(seq, 0)
    step = kv.step({0: TOKENS[:2], 1: TOKENS[:1]})
    with pytest.raises(InvalidArgumentError, match="not been entered"):
        step.write(0, key, value)
    step.open()
    with pytest.raises(numkv.ShapeError, match="key has shape"):
        step.write(0, key[:, :0], value[:, :0])
    step.write(0, key, value)
    for call, message in [
        (lambda: step.write(4, key, value), "no keys to write"),
        (lambda: step.read(0, 2), "no such sequence"),
        (lambda: step.read(0, []), "hashable"),
        (lambda: step.attend_stored(0, query, [2.0, 1]), "query_lens"),
        (lambda: step.attend_stored(0, query[:2], [2]), "the step adds"),
        (lambda: step.attend_stored(0, query, [2, 1, 0]), "the step adds"),
        (lambda: kv._manager.memory.state(0, None), "keeps none"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
