"""`Scheduler`, with a stand-in model whose next token depends on everything that its cache holds."""

import bisect
import contextlib
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numkv
from numkv import (
    AttentionLayer,
    BoundsError,
    DTypeError,
    Eviction,
    InvalidArgumentError,
    KeyDiff,
    KVCache,
    Scheduler,
    SnapKV,
    StateLayer,
)

BLOCK, DIM = 4, 16
ROWS = np.random.default_rng(0).normal(size=(251, 1, DIM)).astype(np.float32)
FULL, WINDOWED = AttentionLayer(1, DIM), AttentionLayer(1, DIM, sliding_window=6)
RECURRENT = StateLayer(digest=((64,), "int64"))
MODELS = {"full": [FULL], "window": [WINDOWED], "mixed": [WINDOWED, FULL, RECURRENT], "recurrent": [RECURRENT]}


def make_cache(blocks, layers=(FULL,), **options):
    options = {"block_size": BLOCK, "dtype": "float32", "rollback": 0} | options
    return KVCache.from_layers(layers, max_bytes=blocks * BLOCK * DIM * 8, **options)


def next_tokens(kv, chunks):
    digests = dict.fromkeys(chunks, 0)
    with kv.step(chunks) as step:
        x = ROWS[(np.concatenate([*chunks.values()]) + 7 * step.positions) % len(ROWS)]
        for index, layer in enumerate(kv.layers):
            if layer is not RECURRENT:
                step.attend(index, x, x, x)
                continue
            for seq, chunk in chunks.items():
                before, after = step.state(index, seq)
                after["digest"][:] = digests[seq] = zlib.crc32(bytes(chunk), before["digest"][0])
    for seq in chunks:
        for index, layer in enumerate(kv.layers):
            if layer is not RECURRENT:
                keys = kv.read(seq, index)[0][-(layer.sliding_window or 2**30) + 1 :]
                digests[seq] = zlib.crc32(keys.tobytes(), digests[seq])
    return {seq: digest % 251 for seq, digest in digests.items()}


def run(kv, scheduler):
    """Returns the steps."""
    steps = []
    while chunks := scheduler.schedule():
        steps.append(chunks)
        for request, token in next_tokens(kv, chunks).items():
            if scheduler.is_due(request):
                scheduler.append(request, token)
    return steps


def serve(kv, prompts, new_tokens, **options):
    with Scheduler(kv, **options) as scheduler:
        requests = [scheduler.add(prompt, new_tokens) for prompt in prompts]
        steps = run(kv, scheduler)
        assert all(request.finished and request not in kv for request in requests)
    return requests, steps


def alone(layers, prompt, new_tokens, **options):
    kv, reply = make_cache(200, layers, **options), []
    kv.add(0, prompt)
    while len(reply) < new_tokens:
        reply.append(next_tokens(kv, {0: reply[-1:] or prompt})[0])
    return reply


def tokens_in(steps):
    return sum(len(chunk) for chunks in steps for chunk in chunks.values())


def prompts_sharing(shared, *lengths):
    return [[*range(shared), *[100 + index] * length] for index, length in enumerate(lengths)]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=6),
    new_tokens=st.integers(1, 12),
    blocks=st.integers(4, 40),
    chunk_size=st.integers(1, 30),
    prefix_caching=st.booleans(),
)
def test_what_is_accepted_gets_the_reply_that_it_gets_alone(
    name, shapes, new_tokens, blocks, chunk_size, prefix_caching
):
    kv, requests = make_cache(blocks, MODELS[name], prefix_caching=prefix_caching), []
    scheduler = Scheduler(kv, chunk_size=chunk_size, max_running=4)
    for index, (shared, own) in enumerate(shapes):
        try:
            requests.append(scheduler.add([*range(shared), *[100 + index % 3] * own], new_tokens))
        except BoundsError:
            assert blocks < 20
    for chunks in run(kv, scheduler):
        assert len(chunks) <= 4
        assert tokens_in([chunks]) < 2 * chunk_size + 4
    assert [each.reply for each in requests] == [alone(MODELS[name], each.prompt, new_tokens) for each in requests]
    assert kv.free_blocks == kv.num_blocks


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("chunk_size", [12, 512])
def test_a_shared_prefix_is_computed_once(name, chunk_size):
    _, steps = serve(make_cache(300, MODELS[name]), prompts_sharing(40, 9, 1, 6, 14), 3, chunk_size=chunk_size)
    assert tokens_in(steps) == 40 + (9 + 1 + 6 + 14) + 4 * 2


def test_sixteen_requests_with_one_prompt_take_its_blocks_once():
    requests, steps = serve(make_cache(64 + 16), [[*range(250), *range(6), 9]] * 16, 4)
    assert [len(chunks) for chunks in steps] == [1, 16, 16, 16, 15]
    assert not any(request.preemptions for request in requests)


def test_a_block_that_is_never_served_is_waited_for_once():
    kv = make_cache(300, compression=SnapKV(16, window=12))
    _, steps = serve(kv, prompts_sharing(40, *[1] * 8), 1)
    assert len(steps) <= 3


def test_unrelated_prompts_share_a_step():
    _, steps = serve(make_cache(40), [[token] * 10 for token in range(5)], 2)
    assert [len(chunks) for chunks in steps] == [5, 5]


def test_the_youngest_gives_way_and_loses_only_what_was_evicted():
    requests, steps = serve(make_cache(8), [[1] * 12, [2] * 12], 9)
    assert [request.preemptions for request in requests] == [0, 1]
    assert tokens_in(steps) == 2 * 20 + BLOCK


@pytest.mark.parametrize("blocks", [8, 9, 11, 14])
def test_preemption_does_not_change_what_a_policy_keeps(blocks):
    policy, prompts = SnapKV(8, window=4, kernel_size=1), prompts_sharing(5, 20, 9, 25, 2, 14)
    requests, _ = serve(make_cache(blocks, compression=policy), prompts, 20, chunk_size=7)
    assert any(request.preemptions for request in requests)
    assert [each.reply for each in requests] == [alone([FULL], each, 20, compression=policy) for each in prompts]


@pytest.mark.parametrize("dtype", ["float16", "int4_channel"])
@pytest.mark.parametrize(
    ("layers", "policy"),
    [
        ([WINDOWED], None),
        (MODELS["mixed"], None),
        ([FULL], SnapKV(40, window=8)),
        ([FULL, FULL], Eviction(KeyDiff(), [20, 90])),
        (MODELS["mixed"], Eviction(KeyDiff(), 64, slack=8)),
    ],
)
def test_the_smallest_pool_that_accepts_a_request_serves_it(layers, policy, dtype):
    prompts, options = prompts_sharing(70, 60, 58), {"dtype": dtype, "block_size": 32, "compression": policy}

    def accepts(blocks):
        with contextlib.suppress(BoundsError):
            return bool(Scheduler(make_cache(blocks, layers, **options)).add(prompts[0], 35))
        return False

    kv = make_cache(bisect.bisect(range(200), False, key=accepts), layers, **options)
    assert [len(request.reply) for request in serve(kv, prompts, 35, chunk_size=50)[0]] == [35, 35]


def test_an_interrupt_at_any_line_leaves_no_sequence_behind():
    def interrupted_at_a_new_line():
        kv = make_cache(5, compression=SnapKV(8, window=4, kernel_size=1))

        def trace(frame, event, _):
            if frame.f_code.co_filename != numkv.sequences.scheduler.__file__:
                return None
            if event == "line" and frame.f_lineno not in seen:
                seen.add(frame.f_lineno)
                raise KeyboardInterrupt
            return trace

        with contextlib.suppress(KeyboardInterrupt), Scheduler(kv) as scheduler:
            requests = [scheduler.add(prompt, 9) for prompt in prompts_sharing(4, 3, 4)]
            before = sys.gettrace()
            try:
                sys.settrace(trace)
                run(kv, scheduler)
            finally:
                sys.settrace(before)
        assert (len(kv), kv.free_blocks) == (0, 5)
        return requests[1]

    seen = set()
    while not (last := interrupted_at_a_new_line()).finished:
        pass
    assert last.preemptions
    assert len(seen) > 50


def test_a_request_is_refused_exactly_when_it_cannot_fit():
    scheduler = Scheduler(kv := make_cache(5))
    with pytest.raises(BoundsError, match=r"has 15 tokens, and with 7 new ones needs 6 blocks, but .* room for 5"):
        scheduler.add([1] * 15, 7)
    assert (scheduler.schedule(), kv.stats().prompt_tokens) == ({}, 0)
    assert len(serve(kv, [[1] * 15], 6)[0][0].reply) == 6


def test_chunks_shrink_so_that_a_window_fits():
    (request,), _ = serve(make_cache(3, [WINDOWED]), [prompt := [*range(200)]], 3)
    assert request.reply == alone([WINDOWED], prompt, 3)


def test_other_sequences_are_left_alone_and_may_lend_their_prefix():
    kv, (pinned, prompt) = make_cache(12), prompts_sharing(40, 0, 3)
    kv.add("pinned", pinned)
    next_tokens(kv, {"pinned": pinned})
    with pytest.raises(BoundsError, match="needs 3 blocks, but the cache has room for 2"):
        Scheduler(kv).add([7] * 9, 1)
    assert serve(kv, [prompt], 6)[0][0].reply == alone([FULL], prompt, 6)
    assert (kv.length("pinned"), kv.free_blocks) == (40, 2)


def test_an_end_token_ends_a_reply():
    reply, scheduler = alone([FULL], [1, 2], 6), Scheduler(kv := make_cache(9))
    request = scheduler.add(np.array([1, 2]), 6, end_tokens=[reply[3], 999])
    run(kv, scheduler)
    assert (request.reply, request.finished) == (reply[:4], True)


def test_a_failed_step_is_scheduled_again_and_closing_frees_everything():
    with Scheduler(kv := make_cache(9)) as scheduler:
        first, _ = scheduler.add([1] * 9, 3), scheduler.add([2] * 30, 3)
        with pytest.raises(KeyboardInterrupt), kv.step(chunks := scheduler.schedule()):
            raise KeyboardInterrupt
        assert scheduler.schedule() == chunks
        next_tokens(kv, chunks)
        assert first in kv
    assert (kv.free_blocks, first in kv, first.finished, scheduler.schedule()) == (9, False, False, {})


def test_a_pool_that_is_taken_meanwhile_is_an_error():
    scheduler = Scheduler(kv := make_cache(4))
    scheduler.add([1] * 9, 3)
    kv.add("other", [2] * 12)
    next_tokens(kv, {"other": [2] * 12})
    with pytest.raises(numkv.OutOfBlocksError):
        run(kv, scheduler)


def test_tokens_out_of_turn_are_refused():
    scheduler = Scheduler(kv := make_cache(9))
    request = scheduler.add([1, 2], 3)
    with pytest.raises(InvalidArgumentError, match="not due"):
        scheduler.append(request, 5)
    next_tokens(kv, scheduler.schedule())
    with pytest.raises(InvalidArgumentError, match="is due: append"):
        scheduler.schedule()
    with pytest.raises(DTypeError, match="token"):
        scheduler.append(request, 1.5)
    assert request.reply == []


@pytest.mark.parametrize(
    ("call", "arg"),
    [
        (lambda kv: Scheduler(numkv.DynamicCache()), "kv"),
        (lambda kv: Scheduler(kv, chunk_size=0), "chunk_size"),
        (lambda kv: Scheduler(kv, max_running=0), "max_running"),
        (lambda kv: Scheduler(kv).add([], 1), "prompt_ids"),
        (lambda kv: Scheduler(kv).add([1.0], 1), "prompt_ids"),
        (lambda kv: Scheduler(kv).add([1], 0), "max_new_tokens"),
        (lambda kv: Scheduler(kv).add([1], 1, end_tokens=2), "end_tokens"),
    ],
)
def test_bad_arguments_are_named(call, arg):
    with pytest.raises(InvalidArgumentError) as caught:
        call(make_cache(4))
    assert caught.value.arg == arg


def test_only_a_due_request_of_its_own_takes_a_token():
    kv = make_cache(8)
    with numkv.Scheduler(kv) as scheduler:
        request = scheduler.add([5, 6], 2)
        chunks = scheduler.schedule()
        with pytest.raises(numkv.InvalidArgumentError, match="not due"):
            scheduler.append(request, 7)
        next_tokens(kv, chunks)
        with pytest.raises(numkv.InvalidArgumentError, match="not due"):
            numkv.Scheduler(kv).append(request, 7)


def test_a_prefix_that_is_only_cached_makes_no_room():
    kv, (prompt, longer) = make_cache(12), prompts_sharing(16, 1, 17)
    serve(kv, [prompt], 1)
    kv.add("other", [7] * 16)
    next_tokens(kv, {"other": [7] * 16})
    assert kv.match(longer) == 16
    with pytest.raises(BoundsError, match="needs 9 blocks, but the cache has room for 8"):
        Scheduler(kv).add(longer, 1)


@pytest.mark.parametrize("scorer", [KeyDiff(), SnapKV(window=6)])
def test_a_stored_prefix_that_would_fill_the_pool_does_not_stop_a_policy(tmp_path, scorer):
    options, prompts = {"compression": Eviction(scorer, 8, slack=4)}, prompts_sharing(60, 9)
    expected = serve(make_cache(6, **options), prompts, 3)[0][0].reply
    with numkv.PrefixStore(tmp_path, max_bytes=2**22, model="m") as store:
        serve(large := make_cache(30, store=store, **options), prompts, 1)
        large.flush()
        assert (kv := make_cache(6, store=store, **options)).match(prompts[0]) == 6 * BLOCK
        assert serve(kv, prompts, 3)[0][0].reply == expected


@pytest.mark.parametrize("dtype", ["float32", "int8", ("int8", "int4")])
def test_layers_in_different_formats_take_a_prompt_exactly_when_it_fits(dtype):
    kv = make_cache(40, [AttentionLayer(1, DIM, dtype="float16"), FULL, FULL], dtype=dtype)
    kv.add(0, [1] * 999)
    most = bisect.bisect(range(1, 999), kv.free_blocks, key=lambda count: kv.blocks_needed({0: [1] * count}))
    with pytest.raises(BoundsError):
        Scheduler(kv).add([1] * (most + 1), 1)
    assert serve(kv, [[1] * most], 1)[0][0].finished
