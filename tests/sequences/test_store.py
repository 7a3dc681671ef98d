"""PrefixStore in one process: what is found, what is evicted, and who waits."""

import contextlib
import copy
import gc
import io
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hybrids
from support.sequences import (
    BLOCK,
    DIM,
    FORMATS,
    Halves,
    advance,
    assert_accounted,
    hit_of,
    interrupted,
    make_cache,
    marks,
    on_host,
    start,
    states_of,
)
from support.stores import (
    BLOCK_BYTES,
    assert_within,
    compute,
    entries,
    fill,
    open_store,
    prompt_of,
    stalled,
    stored_hit,
)

import numkv
from numkv import AttentionLayer

pytestmark = pytest.mark.filterwarnings("error:the prefix store")

A, B, C = map(prompt_of, (101, 102, 103))
LONG = list(range(43))
WINDOW = AttentionLayer(1, DIM, sliding_window=5)
ROUNDED = [AttentionLayer(2, DIM, dtype="int4_channel"), AttentionLayer(1, DIM, sliding_window=9, dtype="int8_channel")]
MODELS = {
    "hybrid": hybrids.HYBRID,
    "windowed": hybrids.WINDOWED,
    "only a window": [WINDOW],
    "only a state": [hybrids.RECURRENT],
    "rounded": ROUNDED,
    "rounded hybrid": [*ROUNDED, hybrids.RECURRENT],
}


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened:
        yield opened


def contents(kv, prompt):
    """The hit, and every bit that it brings."""
    hit = kv.add("probe", prompt)
    arrays = [on_host(each).tobytes() for layer in kv._manager.memory.caches for each in kv.read("probe", layer)]
    states = states_of(kv, kv._manager.records["probe"])
    kv.free("probe")
    return hit, arrays, states


class TestHits:
    @pytest.mark.parametrize("name", FORMATS)
    def test_every_format_comes_back_bit_for_bit(self, store, name):
        compute(first := make_cache(store=store, **FORMATS[name]), A)
        first.flush()
        assert hit_of(second := make_cache(store=store, **FORMATS[name]), A) == 12
        assert hit_of(second, A) == 12
        assert (second.stats().hit_tokens, second.stats().stored_hit_tokens, second.free_blocks) == (24, 12, 16)

    @pytest.mark.parametrize("name", MODELS)
    def test_every_kind_of_layer_does_on_any_device(self, store, name, backend):
        hybrids.prefill(first := hybrids.make_cache(MODELS[name], store=store), "a", LONG, most=16)
        first.flush()
        second = hybrids.make_cache(MODELS[name], store=store, device=backend.device)
        assert second.match(LONG) == second.add("a", LONG) == (24 if "rounded" in name else 40)
        assert second.stats().stored_hit_tokens == second.length("a")
        # It writes again what a cleared store has lost, and that must be the same from either device.
        store.clear()
        second.add("b", LONG)
        second.flush()
        assert contents(hybrids.make_cache(MODELS[name], store=store), LONG) == contents(first, LONG)
        assert_accounted(second)

    def test_steps_on_any_device_are_stored(self, store, backend):
        compute(kv := make_cache(store=store, device=backend.device), A)
        kv.flush()
        assert stored_hit(store, A) == 12

    def test_a_window_loads_only_its_own_blocks(self, store):
        hybrids.prefill(kv := hybrids.make_cache([WINDOW], store=store), "a", LONG)
        kv.flush()
        kv = hybrids.make_cache([WINDOW], store=store)
        assert (kv.add("a", LONG), kv.num_blocks - kv.free_blocks, kv.stats().cached_blocks) == (40, 1, 0)

    @pytest.mark.parametrize(
        "other",
        [{"block_size": 2}, {"dtype": "float16"}, {"sliding_window": 64}, {"value_dim": 8}, {"model": "other"}],
        ids=str,
    )
    def test_other_settings_find_nothing(self, tmp_path, other):
        fill(tmp_path, A)
        options = dict(other)
        with open_store(tmp_path, model=options.pop("model", "model")) as store:
            assert make_cache(store=store, **options).add("a", A) == 0

    def test_nor_do_other_tokens_or_salts(self, store):
        compute(kv := make_cache(store=store), A, salt=("tenant", 7))
        kv.flush()
        assert [stored_hit(store, A, salt) for salt in (("tenant", 7), ("tenant", 8), None)] == [12, 0, 0]
        assert stored_hit(store, [*A[:6], 99, *A[7:]], ("tenant", 7)) == 4

    @pytest.mark.parametrize("salt", [frozenset([1]), ("tenant", (object(),))], ids=["alone", "in a tuple"])
    def test_a_salt_that_one_process_knows_is_never_stored(self, store, tmp_path, salt):
        pytest.importorskip("safetensors")
        start(first := make_cache(store=store), "a", A, salt)
        first.save("a", file := io.BytesIO())
        (second := make_cache(store=store)).load("a", io.BytesIO(file.getvalue()))
        advance(second, {"a": A + A}, salt)
        assert hit_of(second, A, salt) == 12
        store.close()
        assert (entries(tmp_path), store.nbytes) == ([], 0)

    def test_a_loaded_sequence_is_stored_with_the_blocks_that_it_shares(self, store):
        pytest.importorskip("safetensors")
        start(first := make_cache(), "a", LONG)
        first.save("a", file := io.BytesIO())
        compute(second := make_cache(store=store), LONG[:20])
        store.clear()
        second.load("a", io.BytesIO(file.getvalue()))
        second.flush()
        assert stored_hit(store, LONG) == 40

    def test_a_failed_step_and_masked_tokens_are_not_stored(self, store):
        kv = make_cache(store=store)
        kv.add("a", A)
        with pytest.raises(numkv.InvalidArgumentError, match="not attended"), kv.step({"a": A}):
            pass
        start(kv, "b", B, causal=False)
        kv.flush()
        assert store.nbytes == 0

    def test_add_loads_as_much_as_the_free_blocks_allow(self, store, tmp_path):
        fill(tmp_path, LONG)
        kv = make_cache(7, store=store)
        start(kv, "busy", [7] * 9)
        compute(kv, LONG[:5])
        assert (kv.match(LONG), hit_of(kv, LONG), kv.stats().stored_hit_tokens) == (16, 16, 16)
        kv.free("busy")
        assert (kv.match(LONG), hit_of(kv, LONG), kv.stats().stored_hit_tokens) == (28, 28, 28)

    def test_it_loads_beside_an_open_step(self, store):
        hybrids.prefill(kv := hybrids.make_cache(store=store), "a", LONG)
        kv.flush()
        kv = hybrids.make_cache(store=store)
        kv.add("b", B)
        with kv.step({"b": B}) as step:
            assert kv.match(LONG) == kv.add("a", LONG) == 40
            for layer in range(kv.num_layers):
                hybrids.run_layer(kv, step, layer, {"b": marks(B)}, {"b": None})
        hybrids.assert_holds(kv, "a", marks(LONG)[:40])
        hybrids.assert_holds(kv, "b", marks(B))

    def test_next_chunk_takes_what_another_cache_has_stored_since_add(self, store, tmp_path):
        kv = make_cache(store=store)
        assert kv.add("a", A) == 0
        fill(tmp_path, A)
        assert (kv.next_chunk("a", 100), kv.stats().stored_hit_tokens) == (A[12:], 12)

    def test_a_chunk_ends_where_the_prompt_parts_from_a_stored_one(self, store):
        ends = []
        for number in 1, 2, 3:
            kv = hybrids.make_cache(store=store)
            ends.append(hybrids.prefill(kv, "a", LONG[:17] + [number] * 12))
            kv.flush()
        assert ends == [[0, 28, 29], [0, 16, 28, 29], [16, 28, 29]]

    def test_of_the_states_reached_while_generating_only_the_latest_stays(self, store, tmp_path):
        layers = [AttentionLayer(2, DIM), hybrids.RECURRENT]
        for prompt_end in 17, 5:  # The second passes the state of the first one's prompt, which must stay.
            hybrids.prefill(kv := hybrids.make_cache(layers, store=store), "a", LONG[:prompt_end])
            for length in range(prompt_end + 1, 34):
                hybrids.advance(kv, {"a": LONG[:length]})
                if length % 8 == 0:
                    kv.flush()
            kv.flush()
        kv = hybrids.make_cache(layers, store=store)
        assert [hybrids.hit_of(kv, LONG[:end]) for end in (15, 31, 43)] == [4, 16, 32]
        assert sum(each.suffix == ".state" for each in entries(tmp_path)) == 3


class TestEviction:
    def test_the_least_recently_used_prefix_goes_first_from_its_end(self, tmp_path):
        fill(tmp_path, A, B, max_bytes=7 * BLOCK_BYTES)
        with open_store(tmp_path, 7 * BLOCK_BYTES) as store:
            assert stored_hit(store, A) == 12
            before = {each: each.read_bytes() for each in tmp_path.iterdir()}
            kv = make_cache(store=store)
            assert kv.match(B) == 12
            kv.flush()
            assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}
            assert kv.stats() == make_cache().stats()
            compute(kv, C)
            kv.flush()
            assert [stored_hit(store, each) for each in (A, B, C)] == [12, 4, 12]
            assert store.nbytes == 7 * BLOCK_BYTES

    def test_a_hit_in_the_pool_and_generating_count_as_uses(self, tmp_path):
        with open_store(tmp_path, 10 * BLOCK_BYTES) as store:
            kv = make_cache(32, store=store)
            start(kv, "a", A)
            for prompt in B, C, B:
                compute(kv, prompt)
            advance(kv, {"a": A + [0] * 3})
            compute(kv, prompt_of(104))
            kv.flush()
            assert [stored_hit(store, each) for each in (A + [0] * 4, B, C)] == [16, 12, 0]

    @pytest.mark.parametrize("chunk", [3, 100])
    def test_a_prefix_that_is_too_long_keeps_its_beginning(self, tmp_path, chunk):
        with open_store(tmp_path, 3 * BLOCK_BYTES) as store:
            (kv := make_cache(store=store)).add("a", LONG)
            while tokens := kv.next_chunk("a", chunk):
                advance(kv, {"a": LONG[: kv.length("a") + len(tokens)]})
                kv.flush()
            assert stored_hit(store, LONG) == 12

    def test_blocks_whose_beginning_is_gone_take_no_room(self, store):
        start(kv := make_cache(store=store), "a", A)
        store.clear()
        advance(kv, {"a": A + A})
        kv.flush()
        assert store.nbytes == 0

    def test_a_smaller_bound_holds_from_opening_on(self, tmp_path):
        fill(tmp_path, A, B)
        with open_store(tmp_path, 2 * BLOCK_BYTES, "other") as store:
            assert store.nbytes == 2 * BLOCK_BYTES
        assert [stored_hit(open_store(tmp_path), each) for each in (A, B)] == [0, 8]

    def test_tiny_entries_are_counted_for_the_disk_that_they_take(self, tmp_path):
        with open_store(tmp_path, 2**20) as store:
            kv = hybrids.make_cache([AttentionLayer(1, DIM)], block_size=1, store=store)
            for number in range(3):
                hybrids.prefill(kv, "a", [number] * 300)
                kv.free("a")
                kv.flush()
                assert_within(tmp_path, 2**20)
            assert len(entries(tmp_path)) > 250

    def test_an_entry_that_could_never_fit_evicts_nothing(self, tmp_path):
        fill(tmp_path, prompt_of(1, 1))
        with open_store(tmp_path, BLOCK_BYTES) as store:
            compute(kv := make_cache(store=store, block_size=8), A)
            with pytest.warns(RuntimeWarning, match=f"too small: an entry takes {2 * BLOCK_BYTES} bytes"):
                kv.flush()
            assert stored_hit(store, prompt_of(1, 1)) == 4

    def test_clear_removes_all_and_leaves_the_pool(self, store, tmp_path):
        fill(tmp_path, B, model="other")
        compute(kv := make_cache(store=store), A)
        store.clear()
        assert (store.nbytes, entries(tmp_path), stored_hit(store, A), kv.match(A)) == (0, [], 0, 12)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class TestSlowDisk:
    def test_a_step_waits_only_for_the_blocks_that_it_needs(self, store):
        kv = make_cache(11, store=store)
        with ThreadPoolExecutor(1) as thread, stalled() as disk:
            compute(kv, LONG)
            assert disk.is_waiting.wait(120)
            assert (kv.free_blocks, hit_of(kv, LONG), disk.written) == (11, 40, 0)
            start(kv, "short", [1, 2, 3])
            step = thread.submit(start, kv, "b", B[:7])
            until(lambda: kv._manager.link.writer._is_hurried)
            assert not step.done()
            disk.allow(3)  # the file that it was at, and the two that are needed
            assert (step.result(120), disk.written) == (0, 3)
        kv.flush()
        assert stored_hit(store, LONG) == 40

    def test_equal_blocks_and_replaced_states_neither_wait_nor_pile_up(self, store):
        kv, queued = hybrids.make_cache([WINDOW, hybrids.RECURRENT], store=store), []
        with stalled() as disk:
            for seq in "ab":
                kv.add(seq, LONG[:3])
            hybrids.advance(kv, {"a": LONG[:5], "b": LONG[:5]})
            assert disk.is_waiting.wait(120)
            kv.free("a")
            for _ in range(10):
                for length in range(6, 18):
                    hybrids.advance(kv, {"b": LONG[:length]})
                kv.free("b")
                hybrids.prefill(kv, "b", LONG[:5])
                queued.append(len(kv._manager.link.writer.jobs))
            assert max(queued[2:]) <= queued[1] < 10
        kv.flush()
        assert hybrids.hit_of(hybrids.make_cache(kv.layers, store=store), LONG) == 16

    def test_blocks_that_move_meanwhile_are_written_from_their_new_places(self, store):
        kv = hybrids.make_cache(max_bytes=80_000, store=store)
        with kv._manager.link.writer._index._lock:  # so that nothing is even copied
            hybrids.prefill(kv, "a", LONG, most=8)
            places = [kind.places.copy() for kind in kv._manager.pool.classes]
            for seq in range(5):
                hybrids.prefill(kv, seq, [seq + 50])
            moved = zip(kv._manager.pool.classes, places, strict=True)
            assert any(kind.places[at] != old[at] for kind, old in moved for at in kind.index.keys)
        kv.flush()
        assert hybrids.hit_of(hybrids.make_cache(store=store), LONG) == 40

    def test_compaction_in_a_full_pool_waits_before_it_overwrites_the_prompt(self, store):
        kv = make_cache(11, store=store, compression=Halves())
        with ThreadPoolExecutor(1) as thread, stalled():
            step = thread.submit(start, kv, "a", LONG)
            until(lambda: any(getattr(job, "is_urgent", False) for job in kv._manager.link.writer.jobs.copy()))
            assert not step.done()
        kv.flush()
        assert (step.result(), kv.held("a"), stored_hit(store, LONG)) == (0, 22, 40)


class TestLifetime:
    def test_a_dropped_cache_writes_all_and_then_leaves_no_thread_and_no_memory(self, store):
        gc.disable()
        try:
            with stalled():
                compute(kv := make_cache(store=store), A)
                places = weakref.ref(kv._manager.memory.places[0])
                del kv
            until(lambda: "numkv-store" not in [each.name for each in threading.enumerate()])
        finally:
            is_freed = places() is None
            gc.enable()
        assert (is_freed, store._links, store._writers, stored_hit(store, A)) == (True, [], [], 12)

    def test_caches_go_on_without_a_store_that_is_closed(self, store, tmp_path):
        fill(tmp_path, C)
        compute(kv := make_cache(store=store), A)
        store.close()
        assert len(entries(tmp_path)) == 6
        assert [compute(kv, each) for each in (A, B, C)] == [12, 0, 0]
        kv.flush()
        store.close()
        assert len(entries(tmp_path)) == 6
        with pytest.raises(numkv.InvalidArgumentError, match="store is closed"):
            make_cache(store=store)

    def test_with_no_thread_to_be_had_the_caller_writes(self, store, monkeypatch):
        def refuse(_):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threading.Thread, "start", refuse)
        compute(make_cache(store=store), A)
        assert stored_hit(store, A) == 12

    def test_flush_needs_no_store(self):
        assert make_cache().flush() is None

    def test_an_interrupt_anywhere_leaves_the_pool_and_the_store_sound(self, store):
        def crowded():
            store.clear()
            for prompt in B, C:
                compute(kv := make_cache(5, store=store), prompt)
            store._flush()
            return kv

        def is_store(code):
            return Path(code.co_filename).parent.name == "store"

        def work(kv):
            kv.add("b", B)
            advance(kv, {"b": B + [0] * 4})

        kv = crowded()
        with interrupted(None, ("none",)) as visited:
            work(kv)
        firsts = {place: at for at, place in reversed(list(enumerate(visited, 1))) if is_store(place[0])}
        assert len(firsts) > 100
        for at in firsts.values():
            kv = crowded()
            with contextlib.suppress(KeyboardInterrupt), interrupted(at):  # The writer may change what is visited.
                next(work(each) for each in [kv])
            assert_accounted(kv)
            for seq in kv:
                kv.free(seq)
            compute(kv, prompt_of(104, 4))  # which overwrites every block
            kv.flush()
            assert (stored_hit(store, B + [0] * 4) >= 12, stored_hit(store, C)) == (True, 12)


class TestRefusals:
    @pytest.mark.parametrize(
        ("arg", "given", "error"),
        [
            ("folder", None, numkv.DTypeError),
            ("folder", "", numkv.InvalidArgumentError),
            ("folder", __file__, numkv.InvalidArgumentError),
            ("max_bytes", 0, numkv.InvalidArgumentError),
            ("max_bytes", "1GiB", numkv.DTypeError),
            ("model", None, numkv.DTypeError),
            ("model", "", numkv.InvalidArgumentError),
        ],
        ids=lambda each: str(each)[-12:],
    )
    def test_a_bad_argument_makes_nothing(self, tmp_path, arg, given, error):
        with pytest.raises(error) as caught:
            numkv.PrefixStore(**{"folder": tmp_path / "new", "max_bytes": 1, "model": "m", arg: given})
        assert (caught.value.arg, list(tmp_path.iterdir())) == (arg, [])

    @pytest.mark.parametrize(
        ("name", "error", "message"),
        [
            ("notes.txt", numkv.InvalidArgumentError, "holds 'notes.txt'"),
            ("index-2.sqlite3", numkv.FormatError, "version 2"),
        ],
    )
    def test_a_folder_with_other_files_is_left_alone(self, tmp_path, name, error, message):
        (tmp_path / name).write_text("mine")
        with pytest.raises(error, match=message):
            open_store(tmp_path)
        assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]

    def test_a_cache_needs_a_store_that_it_can_use(self, store, tmp_path):
        with pytest.raises(numkv.DTypeError, match="must be a PrefixStore"):
            make_cache(store=tmp_path)
        with pytest.raises(numkv.InvalidArgumentError, match="prefix_caching is off"):
            make_cache(store=store, prefix_caching=False)
        with pytest.raises(TypeError, match="open its folder again"):
            copy.copy(store)


PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=6).map(lambda parts: np.repeat(parts, 7).tolist())


@pytest.mark.parametrize("name", MODELS)
def test_any_traffic_in_a_small_pool_and_store_gets_only_true_hits(name, tmp_path_factory):
    oracle = hybrids.make_cache(MODELS[name], 2**22)

    @settings(max_examples=8, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(PROMPTS, st.booleans()), min_size=4, max_size=8), st.sampled_from([2**14, 2**20]))
    def check(requests, max_bytes):
        folder = tmp_path_factory.mktemp("store")
        with open_store(folder, max_bytes) as store:
            kv = None
            for prompt, restarts in requests:
                if kv is None or restarts:
                    kv = hybrids.make_cache(MODELS[name], 2**15 + 2**13 * (len(MODELS[name]) > 3), store=store)
                    store._flush()
                hybrids.prefill(oracle, "a", prompt, most=BLOCK)
                oracle.free("a")
                if max_bytes < 2**20:  # Otherwise the writer could evict between the two calls.
                    kv.flush()
                matched, found = kv.match(prompt), contents(kv, prompt)
                assert matched == found[0]
                assert found == contents(oracle, prompt[: matched + kv._manager._computed])
                hybrids.prefill(kv, "a", prompt, most=9)
                kv.free("a")
                assert_accounted(kv)
        assert_within(folder, max_bytes)
        assert store.nbytes == np.sum([each.stat().st_size - 4 for each in entries(folder)])

    check()


@pytest.mark.parametrize("others", [[], [AttentionLayer(2, DIM)], [hybrids.RECURRENT]], ids=["alone", "full", "state"])
def test_a_window_of_one_token_is_loaded_though_it_needs_no_block(store, others):
    layers = [AttentionLayer(1, DIM, sliding_window=1), *others]
    hybrids.prefill(kv := hybrids.make_cache(layers, store=store), "a", LONG)
    kv.flush()
    kv = hybrids.make_cache(layers, store=store)
    assert kv.match(LONG) == kv.add("a", LONG) == 40


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_live_sequence_that_the_store_lost_is_written_by_a_later_add(store, monkeypatch, is_queued):
    start(kv := make_cache(store=store), "a", A)
    store.clear()
    with monkeypatch.context() as patch:
        patch.setattr(kv._manager.link.writer, "wake", lambda: None)
        advance(kv, {"a": A + A})
        if not is_queued:
            patch.undo()
            kv.flush()
        kv.add("b", A + A)
    kv.flush()
    if is_queued:  # Those blocks came before their prefix, and were left out.
        assert stored_hit(store, A + A) == 12
        kv.add("c", A + A)
        kv.flush()
    assert stored_hit(store, A + A) == 24
