"""The race's scripts in `cpu/`, on tiny work. No assertion depends on a time."""

import dataclasses
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import numkv

sys.path.append(str(Path(__file__).parents[2] / "cpu"))

import inputs
import publish
import race
import results
import rows
import shapes
from contenders import numkv as ours
from results import Outcome, Timing
from rows import Entry, Work

TINY = {"heads": 4, "kv_heads": 2, "head_dim": 32, "cold": False}
RAGGED = Work("", 3, (70, 40, 40), **TINY)


@pytest.fixture(autouse=True)
def inputs_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "FOLDER", tmp_path)
    monkeypatch.setenv("NUMKV_RACE_DIR", str(tmp_path))


def outcome(*, peer=3.0, limit=0.5, error=1e-4, peer_error=1e-4, work="D1", notes=()):
    peers = [Timing("Slow", 0.0, [9.0] * 3), Timing("Fast", peer_error, [peer] * 3)]
    return Outcome(
        work, "fp16", 2.5, Timing("numkv", error, [1.0] * 3), Timing("limit", 0, [limit] * 3), peers, [*notes]
    )


def test_rows_are_chosen_by_work_dtype_or_both():
    assert len(rows.select([])) == 51
    assert rows.select(["D4", "P2:int8"]) == [("D4", "fp32"), ("D4", "bf16"), ("P2", "int8")]
    assert rows.select(["int4"]) == [("D1", "int4"), ("D2", "int4"), ("D3", "int4")]
    with pytest.raises(ValueError, match="D4:int8"):
        rows.select(["D1", "D4:int8"])


def test_expected_output_is_the_references():
    query, key, value = inputs.draw(RAGGED)
    table, slots, blocks = inputs.paging(RAGGED, 16)
    store = np.zeros((2, blocks * 16, 2, 32), np.float32)
    store[:, slots] = key, value
    cache = numkv.PagedCache(*store.reshape(2, blocks, 16, 2, 32))
    batch = numkv.Batch(table, RAGGED.lengths, [3] * 3, block_size=16)
    want = numkv.reference.paged_attention(query.reshape(-1, 4, 32), cache, batch)
    np.testing.assert_allclose(inputs.expected(RAGGED), want, atol=1e-12)


@pytest.mark.parametrize("call", ["paged_attention", "write_kv", "reshape_and_cache", "kv_cache_update"])
def test_the_timed_call_does_the_work(call):
    work = RAGGED if call == "paged_attention" else Work("", 32, (32,), call, **TINY)
    case = ours.prepare(work, "fp16")
    assert call == "paged_attention" or not case.read().any()
    case.run()
    assert inputs.worst_token_error(case.read(), inputs.expected(work)) < rows.FORMATS["fp16"].tolerance


@pytest.mark.parametrize("dtype", rows.BY_CHANNEL)
def test_a_format_scaled_by_channel_does_the_same_work_in_every_call(dtype):
    work = Work("", 3, (400, 40, 130), **TINY)
    case = ours.prepare(work, dtype)
    for _ in range(3):
        case.run()
        assert 1e-3 < inputs.worst_token_error(case.read(), inputs.expected(work)) < rows.FORMATS[dtype].tolerance
    with pytest.raises(ValueError, match="layout"):
        ours.prepare(work, dtype, "NHD")


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "ok"),
        ({"peer": 2.4}, "short"),
        ({"peer": 1.1, "limit": 0.9}, "ok"),
        ({"peer": 0.99, "limit": 0.95}, "short"),
        ({"error": 2e-3}, "WRONG"),
        ({"error": math.nan}, "WRONG"),
        ({"peer": 0.1, "peer_error": math.nan}, "ok"),
    ],
)
def test_verdict(changes, verdict):
    assert outcome(**changes).verdict == verdict


def test_a_peer_that_cannot_run_is_reported(monkeypatch):
    monkeypatch.setattr(race, "take_turns", lambda workers, rounds: [[1.0] for _ in workers])
    rivals = [Entry("numpy", "int8", stand_in=Entry("numpy", "fp16", {}, "float16")), Entry("absent", "fp16")]
    field = race.Field()
    try:
        timings, notes = field.race(Work("", 1, (32,), "write_kv", **TINY), Entry("numkv", "fp16"), rivals, 1)
    finally:
        field.close()
    assert [(each.label, each.error) for each in timings] == [("numkv", 0), ("limit", 0), ("NumPy (float16)", 0)]
    assert notes[0].startswith("NumPy refuses this row, so NumPy (float16) stands in. KeyError")
    assert notes[1].startswith("absent is left out. ModuleNotFoundError")
    assert field.versions["NumPy"] == np.__version__


def test_saved_results_give_every_row_and_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    alone = dataclasses.replace(outcome(work="W1", notes=["Fast is left out."]), peers=[])
    smaller = dataclasses.replace(outcome(), float16=Timing("numkv (float16)", 0.0, [1.25] * 3))
    outcomes = [smaller, outcome(work="P1", peer=0.5), alone, outcome(work="D2", error=1.0)]
    results.save(tmp_path / "race.json", outcomes, {"Fast": "1.2"}, "python cpu/race.py")
    saved, loaded = results.load(tmp_path / "race.json")
    assert loaded == outcomes
    text = publish.markdown(saved, loaded)
    for cells in (
        "| Fast | 3.00 | 50% | 1.25 |",
        "| Fast | 0.50 | 50% |",
        "| none |  | 50% |",
        "| Fast | WRONG RESULT |",
    ):
        assert cells in text
    for expected in "faster in 1 of 4 rows", "speed-ups is 1.22", "Fast 1.2", "- W1 float16: Fast is left out.":
        assert expected in text
    publish.draw(saved, loaded, tmp_path / "race.svg")
    assert "0.50  Fast" in (tmp_path / "race.svg").read_text()


def test_a_shape_counts_what_its_window_shows():
    shape = shapes.Shape(length=100, queries=3, group=2, head_dim=32, kv_heads=1, window=20, cold=False)
    assert (shape.flops, shape.nbytes("fp16")) == (4 * 3 * 20 * 2 * 32, 2 * 22 * 32 * 2)
    assert shapes.Shape(length=4352, queries=256).flops == rows.WORK["P2"].flops
    assert shapes.Shape().nbytes("int8") == rows.WORK["D1"].kv_bytes("int8")
    assert np.isfinite(shapes.prepare(dataclasses.replace(shape, own_arrays=True, option="sinks"), "fp16")()).all()
