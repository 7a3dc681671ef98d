"""A step costs what it touches. Memory and lines of Python stand for time here, since they never vary."""

import tracemalloc

import numpy as np
import pytest
from support.sequences import interrupted

import numkv
from numkv import AttentionLayer


def step(kv, tokens, **options):
    with kv.step(tokens) as opened:
        for layer, each in enumerate(kv.layers):
            rows = np.broadcast_to(np.float32(1), (len(opened.positions), each.num_kv_heads, 1))
            opened.attend(layer, rows, rows, rows, **options)


def fill(kv, lengths, salt=None):
    for seq, length in lengths.items():
        kv.add(seq, np.zeros(length, int), salt=seq if salt is None else salt)
    step(kv, {seq: np.zeros(length, int) for seq, length in lengths.items()}, sliding_window=1)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", autouse=True)
def compiled():
    kv = numkv.KVCache(1, 1, 1, num_blocks=9)
    fill(kv, {0: 99})
    step(kv, {0: [0]})


def test_equal_prompts_cost_what_distinct_ones_do():
    def run(salt):
        kv = numkv.KVCache(1, 1, 1, num_blocks=1000, block_size=4)
        fill(kv, dict.fromkeys(range(500), 8), salt)
        for seq in range(500):
            kv.free(seq)
        assert kv.stats().cached_blocks == (2 if salt else 1000)

    assert peak_bytes(lambda: run("equal")) < 1.3 * peak_bytes(lambda: run(None))


def test_short_sequences_are_not_padded_to_a_long_one():
    kv = numkv.KVCache(1, 1, 1, num_blocks=2**13 + 500, block_size=2, prefix_caching=False)
    fill(kv, {"long": 2**14} | dict.fromkeys(range(200), 1))
    step(kv, {"long": [0]})
    apart = peak_bytes(lambda: step(kv, {"long": [0]})) + peak_bytes(lambda: step(kv, dict.fromkeys(range(200), (0,))))
    assert peak_bytes(lambda: step(kv, dict.fromkeys(["long", *range(200)], (0,)))) < 2 * apart


def test_a_batch_is_not_padded_until_its_tables_are_asked_for():
    tables, lengths = [np.arange(2**14), *np.arange(200)[:, None]], [2**14] + [1] * 200
    assert peak_bytes(lambda: numkv.Batch(tables, lengths, block_size=1).slot_mapping) < 2**20
    assert numkv.Batch(tables, lengths, block_size=1).block_tables[200, :2].tolist() == [199, -1]


def test_a_step_under_a_window_does_not_copy_the_history():
    def cost(length):
        kv = numkv.KVCache(1, 1, 1, num_blocks=length // 16 + 8, sliding_window=64, rollback=4)
        fill(kv, {0: length})
        step(kv, {0: [0] * 4})
        return peak_bytes(lambda: (kv.fork(0, 1), kv.truncate(1, length), step(kv, {1: [1] * 16})))

    assert cost(2**17) < cost(2**10) + 2**16


def test_entering_and_committing_run_no_loop_over_layers_heads_or_blocks():
    def lines(copies, heads, length):
        layers = [AttentionLayer(heads, 1), AttentionLayer(heads, 1, sliding_window=8)] * copies
        kv = numkv.KVCache.from_layers(layers, max_bytes=2**22)
        fill(kv, {0: length})
        step(kv, {0: [0] * 15})
        rows, count = np.ones((2, heads, 1), np.float32), 0
        opened = kv.step({0: [0, 0]})  # it fills a block and starts one
        with interrupted(None, ("no file",)) as visited:
            opened.__enter__()
        for layer in range(len(layers)):
            opened.attend(layer, rows, rows, rows)
        count += len(visited)
        with interrupted(None, ("no file",)) as visited:
            type(opened).__exit__(opened, None)
        return count + len(visited)

    assert lines(8, 8, 1600) <= lines(1, 2, 64) + 10  # a single head would have no pages to count
