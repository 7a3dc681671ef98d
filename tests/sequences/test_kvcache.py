"""KVCache: formats, sizes, windows, settings and what it shows of itself."""

import dataclasses
import re
import tracemalloc

import numpy as np
import pytest
from support.sequences import (
    BLOCK,
    DIM,
    FORMATS,
    HEADS,
    LAYERS,
    advance,
    assert_holds,
    attend,
    dense_attention,
    hit_of,
    inputs,
    make_cache,
    marks,
    start,
)
from support.values import QUANTISED_ACCURACY, assert_rows_close

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError

TEN = list(range(10))


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixed_step_attends_to_each_sequence_in_every_format(name):
    kv = make_cache(**FORMATS[name])
    start(kv, "a", TEN)
    histories = {"b": [*TEN[:5], 70, 71], "a": [*TEN, 10]}
    assert kv.add("b", histories["b"]) == 4
    outputs = advance(kv, histories, scale=0.2)
    for seq, rows in ("b", slice(0, 3)), ("a", slice(3, 4)):
        marked = marks(histories[seq])
        assert_holds(kv, seq, marked)
        for layer, output in enumerate(outputs):
            query = inputs(kv, marked[rows.start - rows.stop :], layer)[0]
            assert_rows_close(output[rows], dense_attention(query, *kv.read(seq, layer), scale=0.2), QUANTISED_ACCURACY)


def test_positions_and_last_tokens_follow_the_order_given():
    kv = make_cache()
    start(kv, None, TEN)
    kv.add(("b", 1), [7, 8, 9, 10])
    with kv.step({("b", 1): np.array([7, 8, 9], np.uint8), None: range(2)}) as step:
        for layer in 1, 0:
            attend(kv, step, layer, range(5))
        assert kv.length(None) == 10
    assert (step.positions.tolist(), step.last_token_indices.tolist()) == ([0, 1, 2, 10, 11], [2, 4])
    assert (kv.length(None), kv.held(("b", 1)), None in kv, "c" in kv) == (12, 3, True, False)


def test_a_step_may_have_no_sequences():
    kv = make_cache()
    assert [output.shape for output in advance(kv, {})] == [(0, HEADS, DIM)] * LAYERS


@pytest.mark.parametrize("name", FORMATS)
def test_max_bytes_is_filled_but_not_exceeded(name):
    size = make_cache(7, **FORMATS[name]).nbytes
    assert [make_cache(None, max_bytes=size + more, **FORMATS[name]).num_blocks for more in (-1, 0, 1)] == [6, 7, 7]


def test_bookkeeping_takes_no_memory_for_unused_blocks():
    start(make_cache(), "compiles", TEN)
    tracemalloc.start()
    try:
        kv = make_cache(200_000)
        start(kv, "a", TEN)
        kv._repr_html_()
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, 0)]).traces  # not arrays
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in traces) < 200_000


class TestWindow:
    @pytest.mark.parametrize("window", [1, 4, 6])
    def test_released_blocks_do_not_change_attention(self, window):
        kv, whole = make_cache(4, sliding_window=window), make_cache()
        options = {"alibi_slopes": [0.5, 0.25, 0.1, 0.0]}
        for cache in kv, whole:
            cache.add("a", [0])
        for length in range(3, 40, 3):
            tokens = {"a": list(range(length))}
            expected = advance(whole, tokens, sliding_window=window, **options)
            np.testing.assert_allclose(advance(kv, tokens, **options), expected, atol=1e-5)
            assert window - 1 <= kv.held("a") < window - 1 + BLOCK or length < window
        with kv.step({"a": [0]}) as step:
            assert step.positions.tolist() == [39]
            for layer in range(LAYERS):
                attend(kv, step, layer, [0], sliding_window=1, mask=np.ones(kv.held("a") + 1, bool))

    def test_a_wider_window_and_a_truncation_past_it_are_refused(self):
        kv = make_cache(sliding_window=4)
        start(kv, "a", list(range(13)))
        with pytest.raises(BoundsError, match="sliding_window is 5"):
            advance(kv, {"a": list(range(14))}, sliding_window=5)
        with pytest.raises(BoundsError, match="window was released: the least is 11"):
            kv.truncate("a", 10)
        kv.truncate("a", 11)
        assert_holds(kv, "a", marks(range(11))[8:])

    def test_a_hit_needs_and_holds_only_its_window(self):
        kv, tokens = make_cache(4, sliding_window=6), list(range(41))
        kv.add("a", tokens)
        for length in range(4, 41, 4):
            advance(kv, {"a": tokens[:length]})
        kv.free("a")
        assert [hit_of(kv, tokens[:length]) for length in (41, 40, 33, 32, 9)] == [40, 36, 32, 0, 0]
        assert hit_of(kv, [99, *tokens[1:]]) == 0
        assert (kv.add("b", tokens), kv.held("b"), kv.free_blocks) == (40, 8, 2)


@pytest.mark.parametrize(
    ("options", "error", "arg"),
    [
        ({"num_blocks": None}, InvalidArgumentError, "num_blocks"),
        ({"max_bytes": 2**20}, InvalidArgumentError, "num_blocks"),
        ({"num_blocks": 0}, BoundsError, "num_blocks"),
        ({"num_blocks": 2**62}, BoundsError, "num_blocks"),
        ({"num_blocks": None, "max_bytes": 100}, BoundsError, "max_bytes"),
        ({"num_blocks": None, "max_bytes": 1e9}, DTypeError, "max_bytes"),
        ({"block_size": 0}, BoundsError, "block_size"),
        ({"dtype": "int3"}, DTypeError, "dtype"),
        ({"sliding_window": 0}, BoundsError, "sliding_window"),
        ({"prefix_caching": "no"}, DTypeError, "prefix_caching"),
        ({"compression": "snapkv"}, DTypeError, "compression"),
        ({"compression": numkv.SnapKV(), "sliding_window": 8}, InvalidArgumentError, "compression"),
        ({"device": "tpu"}, numkv.DeviceError, "device"),
    ],
)
def test_bad_settings_are_refused(options, error, arg):
    with pytest.raises(error) as caught:
        make_cache(**options)
    assert caught.value.arg == arg


@pytest.mark.parametrize(("num_blocks", "error"), [(2**61, BoundsError), (2**61 - 1, numkv.OutOfMemoryError)])
def test_a_size_that_overflows_is_told_from_one_that_does_not_fit(num_blocks, error):
    with pytest.raises(error, match="num_blocks is" if error is BoundsError else "the cache"):
        numkv.KVCache(1, 1, 1, num_blocks=num_blocks, block_size=1, dtype="float16")


def test_an_id_may_refer_to_its_cache():
    request_type, kv = dataclasses.make_dataclass("Request", ["kv"], eq=False), make_cache()
    start(kv, request_type(kv), TEN)
    for shown in repr(kv), kv._repr_html_():
        assert "10 tokens in 3 blocks" in shown
    with pytest.raises(InvalidArgumentError, match="no such sequence"):
        kv.free(request_type(kv))


def test_stats_the_summary_and_the_map():
    kv = make_cache(8)
    start(kv, "gone", [9] * 4)
    kv.free("gone")
    start(kv, "<a>", TEN)
    start(kv, "b", TEN[:6])
    assert dataclasses.astuple(kv.stats()) == (8, 4, 1, 4, 1, 0, 2, 16, 20, 4, 0.2, 0)
    assert repr(kv).splitlines() == [
        "KVCache: 2 layers, 2 KV heads of 16, float32, 0.0 MiB on cpu",
        "  8 blocks of 4 tokens: 4 used (1 shared), 4 free (1 cached)",
        "  2 sequences; prefix hits: 20% of 20 prompt tokens",
        "    '<a>': 10 tokens in 3 blocks",
        "    'b': 6 tokens in 2 blocks",
    ]
    page = kv._repr_html_()
    holders = re.findall(r'title="block \d+: (.*?)"', page.replace("&#x27;", ""))
    assert holders == ["cached", "&lt;a&gt;, b", "&lt;a&gt;", "&lt;a&gt;", "b", "empty", "empty", "empty"]
    assert "<a>" not in page
