"""Files of version 2, for layers of different kinds."""

import dataclasses
import json
import types
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support.hybrids import (
    HYBRID,
    RECURRENT,
    WINDOWED,
    Evens,
    advance,
    assert_holds,
    hit_of,
    make_cache,
    prefill,
    state_after,
    stored,
)
from support.saved_files import assert_refused, contents, save_tokens, write_with_checksum
from support.sequences import DIM, assert_accounted, marks, snapshot

import numkv
from numkv import AttentionLayer, StateLayer
from numkv.sequences.saving import tensor_file

DATA, TOKENS = Path(__file__).parent / "data", list(range(30))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def saved(path, layers=HYBRID, length=14, **options):
    kv = make_cache(layers, **options)
    prefill(kv, "a", TOKENS[:length])
    kv.save("a", path)
    return kv


@pytest.mark.parametrize("layers", [HYBRID, WINDOWED, [RECURRENT]], ids=["hybrid", "windowed", "recurrent"])
def test_a_file_goes_to_another_block_size_and_device_and_back_bit_for_bit(backend, path, layers):
    kv = saved(path, layers, rollback=2)
    first = contents(path)[0]
    there, back = make_cache(layers, block_size=5, rollback=2, device=backend.device), make_cache(layers, rollback=2)
    there.load("a", path)
    there.save("a", path)
    back.load("a", path)
    assert (contents(path)[0], first["version"], snapshot(back)) == (first, "2", snapshot(kv))
    back.truncate("a", 12)
    advance(back, {"a": TOKENS})
    assert_holds(back, "a", marks(TOKENS))


def test_a_sequence_that_ends_on_a_boundary_is_found_as_a_prefix(path):
    saved(path, length=12)
    kv = make_cache()
    kv.load("a", path)
    kv.free("a")
    assert hit_of(kv, TOKENS) == 12


@pytest.mark.parametrize("computed", [0, 5, 13, 14])
def test_a_prompt_goes_on_and_is_compressed(path, computed):
    kv, other = (make_cache(compression=Evens()) for _ in range(2))
    kv.add("a", TOKENS[:14])
    if computed:
        advance(kv, {"a": TOKENS[:computed]})
    kv.save("a", path)
    other.load("a", path)
    if computed < 14:
        assert snapshot(other) == snapshot(kv)
        advance(other, {"a": TOKENS[:14]})
    assert_holds(other, "a", marks(TOKENS[:14]), kept=Evens().kept(HYBRID, marks(TOKENS[:14])))


def test_layers_that_are_all_alike_are_saved_in_version_1_whoever_made_the_cache(path):
    saved(path, [AttentionLayer(2, DIM)] * 2)
    kv = numkv.KVCache(2, 2, DIM, num_blocks=1, dtype="float32")
    kv.load("a", path)
    assert contents(path)[0]["version"] == "1"
    assert_holds(kv, "a", marks(TOKENS[:14]))
    save_tokens(path)
    assert_refused(make_cache([AttentionLayer(2, DIM), AttentionLayer(1, DIM)]), path, "all alike")


@pytest.mark.parametrize(
    ("index", "layer"),
    [
        (0, dataclasses.replace(HYBRID[0], sliding_window=4)),
        (3, dataclasses.replace(HYBRID[3], dtype="int4")),
        (2, RECURRENT),
        (4, numkv.SharedLayer(1)),
        (7, StateLayer(conv=((50, 3), "float32"), count=((), "int64"))),
        (7, StateLayer(conv=((3, 50), "int32"), count=((), "int64"))),
        (8, dataclasses.replace(HYBRID[8], state=None)),
    ],
)
def test_a_file_of_other_layers_is_refused_with_the_first_that_differs(path, index, layer):
    saved(path)
    assert_refused(make_cache([*HYBRID[:index], layer, *HYBRID[index + 1 :]]), path, f"its layer {index} is")


def test_a_file_whose_header_could_not_be_read_is_not_written(path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_MOST_HEADER_BYTES", 2000)
    with pytest.raises(numkv.BoundsError, match="no room for 9 such layers"):
        saved(path)
    assert not path.exists()


def test_a_file_that_does_not_fit_is_refused(path):
    saved(path, length=30)
    assert_refused(make_cache(WINDOWED), path, "it has 9 layers, but this cache has 7")
    assert_refused(make_cache(max_bytes=10_000), path, "bytes, but this cache has")
    kv = make_cache(max_bytes=22_000)
    prefill(kv, "other", [9] * 14)
    assert_refused(kv, path, "blocks are needed", numkv.OutOfBlocksError)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": "[" * 5000}, "list of layers is damaged"),
        ({"layers": "3"}, "list of layers is damaged"),
        ({"held": "6,14"}, "must match"),
        ({"held": "6,14,0,14,0,7,0,0,14"}, "unequally many"),
        ({"held": "6,14,0,13,0,6,0,0,14"}, "unequally many"),
        ({"held": "3,14,0,14,0,3,0,0,14"}, "holds tokens from position 11"),
        ({"previous_length": "14"}, "contradict each other"),
        ({"previous_length": "0"}, "its tensor '7.previous.conv'"),
    ],
)
def test_forged_metadata_is_refused(path, fields, message):
    kv = saved(path)
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata | fields, tensors)
    assert_refused(kv, path, message)


@hypothesis.settings(
    max_examples=100, deadline=None, database=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(data=st.data())
def test_a_forged_file_with_a_right_checksum_is_refused_or_gives_a_sound_sequence(path, data):
    metadata, tensors = contents(DATA / "version2-prompt.safetensors")
    counts = st.sampled_from(["length", "compacted_at", "unmasked", "prompt_end", "previous_length"])
    metadata |= data.draw(st.dictionaries(counts, st.integers(0, 16).map(str), max_size=2))
    if data.draw(st.booleans()):
        name = data.draw(st.sampled_from(sorted([*tensors, *metadata])))
        tensors.pop(name, None), metadata.pop(name, None)
    write_with_checksum(path, metadata, tensors)
    kv = make_cache(compression=data.draw(st.sampled_from([None, Evens()])))
    before = kv.stats()
    try:
        kv.load("a", path)
    except numkv.FormatError:
        assert kv.stats() == before
    else:
        advance(kv, {"a": TOKENS})
        assert_accounted(kv)


@pytest.mark.parametrize(("name", "length", "previous"), [("prompt", 13, 12), ("compacted", 15, 14)])
def test_files_of_version_2_always_open(name, length, previous):
    """Never write these files again. One is in a prompt that awaits compression, and one is past it."""
    path, kv = DATA / f"version2-{name}.safetensors", make_cache(block_size=3, compression=Evens(), rollback=1)
    kv.load("a", path)
    kv.truncate("a", previous)
    advance(kv, {"a": TOKENS[:16]}) if name == "compacted" else [advance(kv, {"a": TOKENS[:n]}) for n in (14, 16)]
    marked = marks(TOKENS[:16])
    since = np.array(marked[14:])[:, None]
    kept = Evens().kept(HYBRID, marked[:14])
    assert_holds(kv, "a", marked, kept={at: np.vstack([x, since.repeat(x.shape[1], 1)]) for at, x in kept.items()})

    # As the manual defines it, with nothing of numkv.
    metadata, tensors = contents(path)
    layers, held = json.loads(metadata["layers"]), list(map(int, metadata["held"].split(",")))
    assert (layers[2], layers[4], layers[5]["sliding_window"]) == ({}, {"source": 0}, 5)
    keys = tensors["5.keys"].view(layers[5]["key_format"])
    np.testing.assert_array_equal(keys, stored(HYBRID, marked[length - held[5] : length], 5)[0])
    for which, at in ("state", int(metadata["length"])), ("previous", int(metadata["previous_length"])):
        shape, dtype = layers[7]["state"]["conv"]
        conv = tensors[f"7.{which}.conv"].view(dtype).reshape(shape)
        np.testing.assert_array_equal(conv, state_after(HYBRID, marked[at - 1], 7)["conv"])


def test_a_file_is_refused_by_a_cache_with_more_layers(path):
    saved(path)
    assert_refused(make_cache([*HYBRID, None]), path, f"it has {len(HYBRID)} layers")


def test_a_compacted_sequence_is_refused_where_a_window_could_not_have_let_it_be(path):
    kv = saved(path, [AttentionLayer(1, DIM, sliding_window=5), RECURRENT])
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata | {"compacted_at": "3"}, tensors)
    assert_refused(kv, path, "it was compacted")
    kv = saved(path)
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata | {"compacted_at": "3", "held": "3,14,0,14,0,3,0,0,14"}, tensors)
    assert_refused(kv, path, "holds tokens from position 11")


def test_a_shape_that_is_no_list_is_refused(path):
    kv, header = saved(path), json.dumps({"tokens": {"dtype": "U8", "shape": {}, "data_offsets": [0, 1]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    assert_refused(kv, path, "header is damaged")


def test_tensors_that_the_system_will_not_grant_are_refused_by_type(path, monkeypatch):
    def empty(*_):
        raise MemoryError

    kv = saved(path)
    monkeypatch.setattr(tensor_file, "np", types.SimpleNamespace(empty=empty))
    assert_refused(kv, path, "the file's tensors", numkv.OutOfMemoryError)


@pytest.mark.parametrize("dtype", ["float32", "int4_channel"])
@pytest.mark.parametrize("ahead", [4, 200])
def test_a_loaded_window_shares_the_blocks_of_a_fork_that_is_behind_it(tmp_path, dtype, ahead):
    kv = make_cache([numkv.AttentionLayer(1, 16, sliding_window=64)], dtype=dtype, prefix_caching=False)
    prefill(kv, "a", list(range(100)))
    kv.fork("a", "b")
    advance(kv, {"b": list(range(100 + ahead))})
    kv.save("b", tmp_path / "b")
    kv.free("b")
    used = kv.used_bytes
    kv.load("b", tmp_path / "b")
    (alone := make_cache(kv.layers, dtype=dtype)).load("b", tmp_path / "b")
    assert np.array_equal(kv.read("b", 0), alone.read("b", 0))
    shared = alone.used_bytes - (kv.used_bytes - used)
    assert shared > alone.used_bytes // 2 if ahead < 64 else shared == 0
