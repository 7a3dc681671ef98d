"""KVCache under KeyboardInterrupt at any bytecode, and from several threads."""

import collections
import contextlib
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import hybrids
from support.sequences import (
    DIM,
    KV_HEADS,
    LAYERS,
    Halves,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    failing_compaction,
    hit_of,
    interrupted,
    make_cache,
    marks,
    snapshot,
    start,
)

import numkv
from numkv import AttentionLayer
from numkv.sequences.growing import GrowingCache
from numkv.sequences.saving import files

TOKENS, CACHED = list(range(14)), [9] * 9
BY_BYTECODE = "journal.py", "step.py"  # The other files run inside the journal, and go line by line.


def crowded_cache():
    """Every operation below has to evict, copy or overwrite something."""
    kv = make_cache(8, compression=Halves())
    kv.add("old", [*CACHED, 0, 0, 0])
    advance(kv, {"old": CACHED})
    kv.free("old")
    kv.add("a", TOKENS)
    advance(kv, {"a": TOKENS[:10]})
    kv.fork("a", "fork")
    kv.truncate("fork", 3)
    kv.add("other", [5] * 20)
    advance(kv, {"other": [5] * 7})
    return kv


def failing_step(kv):
    with contextlib.suppress(ZeroDivisionError), kv.step({"a": TOKENS[10:]}) as step:
        attend(kv, step, 0, [0] * 4)
        raise ZeroDivisionError


def failing_keep(kv):
    with contextlib.suppress(MemoryError), failing_compaction(MemoryError):
        OPERATIONS["keep"](kv, None)


OPERATIONS = {
    "add": lambda kv, path: kv.add("b", [*CACHED, 0]),
    "fork": lambda kv, path: kv.fork("a", "b"),
    "free": lambda kv, path: kv.free("a"),
    "truncate": lambda kv, path: kv.truncate("a", 2),
    "keep": lambda kv, path: kv.keep("a", np.broadcast_to(np.arange(1, 10), (LAYERS, KV_HEADS, 9))),
    "load": lambda kv, path: kv.load("b", path),
    "step": lambda kv, path: advance(kv, {"a": TOKENS, "fork": TOKENS[:4]}),
    "failing step": lambda kv, path: failing_step(kv),
    "failing keep": lambda kv, path: failing_keep(kv),
}


def assert_sound(kv):
    assert_accounted(kv)
    for prompt in [*CACHED, 0], [*TOKENS, 0, 0]:
        hit_of(kv, prompt)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_anywhere_leaves_a_call_undone_or_done(name, tmp_path, monkeypatch):
    kv, operation, path = crowded_cache(), OPERATIONS[name], tmp_path / "saved"
    if name == "load":
        pytest.importorskip("safetensors")
        kv.save("a", path)
        saved = files.read(path, kv._manager)
        monkeypatch.setattr(files, "read", lambda *_: saved)  # which changes nothing, and has most of the bytecodes
    outcomes = interrupt_everywhere(crowded_cache, lambda kv: operation(kv, path), assert_sound, BY_BYTECODE)
    assert outcomes[-1] != name.startswith("failing")


def interrupt_everywhere(make, operation, assert_sound, by_bytecode=("none",)):
    """At the first and the last visit of each place. Returns, for each, whether the call then counted."""
    kv = make()
    before, moves = snapshot(kv), kv._manager.pool.moves
    with interrupted(None, by_bytecode) as visited:
        operation(kv)
    after, visits = snapshot(kv), collections.defaultdict(list)
    for at, place in enumerate(visited, 1):
        visits[place].append(at)

    kv, outcomes = make(), []
    for at in sorted({at for each in visits.values() for at in (each[0], each[-1])}):
        # The error is kept, with its traceback, as a notebook keeps it.
        with pytest.raises(KeyboardInterrupt) as caught, interrupted(at, by_bytecode):
            next(operation(each) for each in [kv])  # A generator confines an `except` that is cut short.
        state = snapshot(kv)
        assert state in (before, after), caught.traceback[-2]
        outcomes.append(state != before)
        assert_accounted(kv)
        if state != before or kv.stats().evicted_blocks or kv._manager.pool.moves > moves or type(kv) is GrowingCache:
            assert_sound(kv)
            kv = make()
    assert_sound(kv)
    assert outcomes == sorted(outcomes), "there is one moment at which the call counts"
    return outcomes


MIXED = [AttentionLayer(2, DIM), AttentionLayer(1, DIM, sliding_window=5), hybrids.RECURRENT]


def crowded_hybrid():
    kv = hybrids.make_cache(MIXED, 11_500)
    hybrids.prefill(kv, "old", CACHED, most=4)
    kv.free("old")
    hybrids.prefill(kv, "a", TOKENS[:5])
    return kv


def test_an_interrupt_while_blocks_of_several_sizes_are_evicted_and_moved():
    def grow(kv):
        moves, evicted = kv._manager.pool.moves, kv.stats().evicted_blocks
        hybrids.advance(kv, {"a": list(range(16))})
        assert (kv._manager.pool.moves > moves, kv.stats().evicted_blocks > evicted) == (True, True)

    def assert_sound(kv):
        for prompt in CACHED, list(range(17)):
            hybrids.hit_of(kv, prompt)

    assert interrupt_everywhere(crowded_hybrid, grow, assert_sound)[-1]


@pytest.mark.parametrize("name", ["first step", "growth", "shrinking"])
def test_an_interrupt_while_a_growing_cache_replaces_its_arrays(name):
    layers = MIXED[:2]

    def make():
        kv = GrowingCache(layers, block_size=4, compression=hybrids.Evens() if name == "first step" else None)
        for seq in 0, 1:
            kv.begin(seq, 14)
        if name != "first step":
            hybrids.advance(kv, {0: [9] * 30, 1: TOKENS[:2]})
        return kv

    def operation(kv):
        kv.select([1]) if name == "shrinking" else hybrids.advance(kv, {1: [*TOKENS, *[0] * 10 * (name == "growth")]})

    def assert_sound(kv):
        kv.begin("new")
        hybrids.advance(kv, {"new": TOKENS})
        hybrids.assert_holds(kv, "new", marks(TOKENS))

    assert interrupt_everywhere(make, operation, assert_sound)[-1]


@pytest.mark.parametrize("name", ["unequal heads in a full pool", "drop", "tree"])
def test_an_interrupt_while_tokens_move(name):
    rows = np.arange(30 * 2 * 8, dtype=np.float32).reshape(30, 2, 8) % 7

    def step(kv, count, **parents):
        with kv.step({"a": [0] * count}, parents) as each:
            each.attend(0, *[rows[:count]] * 3)
            each.accept("a", 2) if parents else None

    def make():
        options = {"num_blocks": 7} if name.startswith("unequal") else {"num_blocks": 12, "dtype": "int8_channel"}
        kv = numkv.KVCache(1, 2, 8, block_size=4, **options)
        kv.add("a", [0])
        step(kv, 27)
        with contextlib.suppress(EOFError), kv.step({"a": [0] * 3 if name == "tree" else [0]}):
            raise EOFError  # The pool is now divided as the next step needs it.
        return kv

    operations = {
        "drop": lambda kv: kv.drop("a", 2, 5, rope=numkv.rope_tables(8, 4)),
        "tree": lambda kv: step(kv, 3, a=[-1, -1, 1]),
    }
    operation = operations.get(name, lambda kv: kv.keep("a", [[range(1, 27), range(3, 22)]]))
    assert interrupt_everywhere(make, operation, assert_accounted)[-1]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals_leave_no_step_open_and_no_lock_held(rng):
    kv, tokens = make_cache(8), list(range(20))
    start(kv, "a", tokens[:6])

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    fired, previous = [], signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # An error in one of its callbacks would only be printed.
    try:
        with ThreadPoolExecutor(1) as other_thread:
            for delay in rng.uniform(1e-5, 1e-3, 500):
                fired.clear()
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while not fired:
                        kv.truncate("a", 6)
                        advance(kv, {"a": tokens})
                assert other_thread.submit(kv._manager.journal.lock.acquire, blocking=False).result()
                other_thread.submit(kv._manager.journal.lock.release).result()
                assert kv.length("a") in (6, 20)
                assert_accounted(kv)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()
    assert_holds(kv, "a", marks(tokens)[: kv.length("a")])


def test_a_finaliser_cannot_change_the_cache_in_the_middle_of_a_change():
    class Meddling:
        def __hash__(self):
            kv.free("a")

    kv = crowded_cache()
    before = snapshot(kv)
    with pytest.raises(numkv.NumKVError, match="finaliser"):
        kv.fork("a", Meddling())
    assert snapshot(kv) == before


def test_threads_may_add_fork_read_and_free_while_another_steps():
    kv, tokens, done = make_cache(64), list(range(30)), threading.Event()
    start(kv, "base", tokens[:10])

    def decode():
        try:
            for _ in range(15):
                kv.fork("base", "decoded")
                for length in range(11, 31):
                    advance(kv, {"decoded": tokens[:length]})
                assert_holds(kv, "decoded", marks(tokens))
                kv.free("decoded")
        finally:
            done.set()

    def come_and_go(seq):
        rounds = 0
        while not done.is_set() or not rounds:
            hit = kv.add(seq, tokens)
            kv.fork(seq, -seq)
            kv.free(seq)
            kv.truncate(-seq, hit - 1)
            assert_holds(kv, -seq, marks(tokens)[: hit - 1])
            kv.keep(-seq, np.broadcast_to([1, 2], (LAYERS, KV_HEADS, 2)))
            assert_holds(kv, -seq, marks(tokens)[1:3])
            kv.free(-seq)
            rounds += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            for future in [threads.submit(decode), *(threads.submit(come_and_go, seq) for seq in (1, 2))]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert_accounted(kv)


def test_a_step_of_another_thread_is_refused_and_not_waited_for():
    kv = make_cache()
    for seq in "ab":
        kv.add(seq, [1])
    with ThreadPoolExecutor(1) as thread, kv.step({"a": [1]}) as step:
        assert "another step is open" in str(thread.submit(advance, kv, {"b": [1]}).exception())
        for layer in range(LAYERS):
            thread.submit(attend, kv, step, layer, marks([1])).result()
    assert_holds(kv, "a", marks([1]))
