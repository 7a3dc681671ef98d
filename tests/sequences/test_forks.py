"""A KVCache in a process that was forked while the parent was using it."""

import os
import signal
import threading
import traceback

import pytest
from support.sequences import (
    LAYERS,
    advance,
    assert_accounted,
    assert_holds,
    attend,
    hit_of,
    make_cache,
    marks,
    snapshot,
    start,
)

import numkv

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]
TOKENS = list(range(14))


def assert_passes_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a child that waits for a lock
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def assert_usable_as(kv, before):
    assert kv.stats().free_blocks == before[0]
    assert snapshot(kv) == before
    assert hit_of(kv, TOKENS) == 4
    advance(kv, {"a": TOKENS})
    assert_holds(kv, "a", marks(TOKENS))
    kv.free("a")
    assert_accounted(kv)


@pytest.mark.parametrize("where", ["between layers", "attend", "commit"])
def test_what_another_thread_was_doing_does_not_count_in_the_child(where, monkeypatch):
    kv, arrived, resumed = make_cache(), threading.Event(), threading.Event()
    start(kv, "a", TOKENS[:6])
    before = snapshot(kv)

    def pause(*args):
        if threading.current_thread() is thread:
            arrived.set()
            resumed.wait()

    def pause_after(holder, name):
        function = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *args: (function(*args), pause())[0])

    def run():
        with kv.step({"a": TOKENS[6:]}) as step:
            for layer in range(LAYERS):
                attend(kv, step, layer, marks(TOKENS)[6:])
                if where == "between layers":
                    pause()

    if where == "attend":
        pause_after(numkv.sequences.steps.step, "write_kv")
    elif where == "commit":
        pause_after(kv._manager, "store")
    thread = threading.Thread(target=run)
    thread.start()
    try:
        assert arrived.wait(600)
        assert_passes_in_a_child(lambda: assert_usable_as(kv, before))
    finally:
        resumed.set()
        thread.join()
    assert_holds(kv, "a", marks(TOKENS))


def test_the_forking_threads_own_step_goes_on_only_in_the_parent():
    def check():
        assert_usable_as(kv, before)
        with pytest.raises(numkv.InvalidArgumentError, match="before a fork"):
            attend(kv, step, 0, marks(TOKENS)[6:])

    kv = make_cache()
    start(kv, "a", TOKENS[:6])
    before = snapshot(kv)
    with kv.step({"a": TOKENS[6:]}) as step:
        assert_passes_in_a_child(check)
        for layer in range(LAYERS):
            attend(kv, step, layer, marks(TOKENS)[6:])
    assert_holds(kv, "a", marks(TOKENS))
