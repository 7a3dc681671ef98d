"""Saving and loading sequences."""

import functools
import hashlib
import itertools
import json
import os
import sys
import tracemalloc
import uuid
from pathlib import Path

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from support.processes import run
from support.saved_files import (
    TOKENS,
    assert_refused,
    contents,
    safetensors_numpy,
    save_tokens,
    write_with_checksum,
)
from support.sequences import (
    DIM,
    FORMATS,
    KV_HEADS,
    LAYERS,
    Halves,
    advance,
    assert_accounted,
    assert_holds,
    hit_of,
    make_cache,
    marks,
    snapshot,
    start,
)

import numkv
from numkv import FormatError
from numkv.sequences.saving import file_format, tensor_file

DATA = Path(__file__).parent / "data"
fuzz = hypothesis.settings(
    max_examples=300, deadline=None, database=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_goes_to_another_block_size_and_device_and_back_bit_for_bit(backend, path, name):
    save_tokens(path, **FORMATS[name])
    first = contents(path)[0]["checksum"]
    there, back = make_cache(block_size=3, device=backend.device, **FORMATS[name]), make_cache(**FORMATS[name])
    there.load("b", path)
    there.save("b", str(path))
    back.load("c", os.fsencode(path))
    assert contents(path)[0]["checksum"] == first
    advance(back, {"c": TOKENS}, "salt")
    assert_holds(back, "c", marks(TOKENS, "salt"))
    assert (there.add("d", TOKENS, "salt"), there.add("e", TOKENS)) == (9, 0)


@pytest.mark.parametrize(
    ("salt", "encoded"),
    [
        (None, b"n"),
        ("é", b"s\xc3\xa9"),
        (b"\0", b"b\0"),
        (-255, b"i-ff"),
        (0.5, b"f0x1.0000000000000p-1"),
        ((None,), b"t" + hashlib.blake2s(b"n").digest()),
    ],
)
def test_a_salt_is_stored_as_the_manual_defines_it(path, salt, encoded):
    kv = make_cache()
    kv.add("a", TOKENS, salt)
    kv.save("a", path)
    assert contents(path)[0]["salt"] == hashlib.blake2s(encoded).hexdigest()


def test_any_other_salt_is_known_in_its_own_process_only(path):
    kv, other = make_cache(), make_cache()
    start(kv, "a", TOKENS, uuid.UUID(int=1))
    kv.save("a", path)
    other.load("a", path)
    assert hit_of(other, TOKENS, uuid.UUID(int=1)) == 12
    numkv.sequences.blocks.prefixes._name_in_this_process.cache_clear()
    assert [hit_of(other, TOKENS, salt) for salt in (uuid.UUID(int=2), uuid.UUID(int=1))] == [0, 0]


def test_metadata_that_a_later_release_adds_is_ignored_but_verified(path):
    kv = save_tokens(path)
    metadata, tensors = contents(path)
    safetensors_numpy.save_file(tensors, path, metadata | {"model": "a"})
    assert_refused(kv, path, "checksum")
    write_with_checksum(path, metadata | {"model": "a"}, tensors)
    kv.load("b", path)
    assert_holds(kv, "b", marks(TOKENS[:11], "salt"))


def test_masked_tokens_stay_private(path):
    kv, other = make_cache(), make_cache(block_size=2)
    start(kv, "a", TOKENS[:5])
    advance(kv, {"a": TOKENS[:9]}, causal=False)
    kv.save("a", path)
    other.load("a", path)
    advance(other, {"a": TOKENS})
    assert hit_of(other, TOKENS) == 4


def test_a_compacted_sequence_stays_compacted(path):
    kv, other = make_cache(compression=Halves()), make_cache(block_size=2)
    start(kv, "a", TOKENS[:10])
    advance(kv, {"a": TOKENS[:12]})
    kv.save("a", path)
    other.load("a", path)
    assert (other.length("a"), other.held("a"), hit_of(other, TOKENS)) == (12, 8, 0)
    np.testing.assert_array_equal(advance(other, {"a": TOKENS}), advance(kv, {"a": TOKENS}))
    with pytest.raises(numkv.BoundsError, match="compacted at 10"):
        other.truncate("a", 9)
    assert_refused(make_cache(sliding_window=100), path, "compacted")


@pytest.mark.parametrize("computed", [0, 5, 11])
def test_an_unfinished_prompt_goes_on_and_is_compressed(path, computed):
    kv, other = (make_cache(compression=numkv.SnapKV(8, window=5, kernel_size=1)) for _ in range(2))
    kv.add("a", TOKENS)
    if computed:
        advance(kv, {"a": TOKENS[:computed]})
    kv.save("a", path)
    other.load("a", path)
    with pytest.raises(numkv.InvalidArgumentError, match="the prompt has"):
        other.step({"a": [99]})
    for cache in kv, other:
        advance(cache, {"a": TOKENS})
    assert (other.held("a"), snapshot(other)) == (8, snapshot(kv))
    if computed:
        assert_refused(make_cache(compression=Halves(window=12)), path, "lacks the last")


@pytest.mark.parametrize("block_size", [2, 3, 16])
def test_a_window_goes_on_in_any_block_size(path, block_size):
    kv, other = save_tokens(path, sliding_window=4), make_cache(sliding_window=4, block_size=block_size)
    other.load("a", path)
    assert_holds(other, "a", marks(TOKENS[:11], "salt")[8:])
    for length in range(12, 40, 3):
        tokens = {"a": list(range(length))}
        np.testing.assert_allclose(advance(other, tokens, "salt"), advance(kv, tokens, "salt"), atol=1e-5)
        assert other.held("a") < 3 + block_size
        hit_of(other, tokens["a"], "salt")
    for window in None, 5:
        assert_refused(make_cache(sliding_window=window), path, "holds tokens from position 8")


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        (functools.partial(numkv.KVCache, 3, KV_HEADS, DIM, num_blocks=4), "num_layers is 2, but this cache's is 3"),
        (functools.partial(numkv.KVCache, LAYERS, 4, DIM // 2, num_blocks=4), "num_kv_heads"),
        (functools.partial(numkv.KVCache, LAYERS, KV_HEADS, 8, num_blocks=4), "head_dim"),
        (functools.partial(make_cache, dtype="bfloat16"), "key_format is float16"),
        (functools.partial(make_cache, dtype=("float16", "bfloat16")), "value_format"),
        (functools.partial(make_cache, dtype="float16", value_dim=8), "value_dim"),
        (functools.partial(make_cache, dtype="float16", latent=True), "latent"),
        (functools.partial(make_cache, 2, dtype="float16"), "holds 11 tokens, but this cache has room for 8"),
    ],
)
def test_a_file_of_another_cache_is_refused(path, kv, message):
    save_tokens(path, dtype="float16")
    assert_refused(kv(), path, message)


def test_loading_without_room_or_under_a_used_id_evicts_nothing(path):
    save_tokens(path)
    kv = make_cache(4)
    start(kv, "a", [9] * 16)
    kv.truncate("a", 5)
    assert_refused(kv, path, "3 blocks are needed, but 2", numkv.OutOfBlocksError)
    with pytest.raises(numkv.InvalidArgumentError, match="already has"):
        kv.load("a", path)
    assert hit_of(kv, [9] * 17) == 16


def test_every_truncation_extension_and_changed_byte_is_refused(path):
    kv = numkv.KVCache(1, 1, 2, num_blocks=2, dtype="float32")
    kv.add("a", [3, 4])
    with kv.step({"a": [3, 4]}) as step:
        step.attend(0, *np.ones((3, 2, 1, 2), np.float32))
    kv.save("a", path)
    good = path.read_bytes()
    changed = [good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :] for at in range(len(good)) for bit in (1, 0x80)]
    for data in [good[:size] for size in range(len(good))] + [good + b"\0"] + changed:
        path.write_bytes(data)
        assert_refused(kv, path, "cannot be loaded")


@fuzz
@hypothesis.given(data=st.data())
def test_spliced_bytes_are_refused_or_change_nothing(path, data):
    good, kv = (DATA / "version1-pair.safetensors").read_bytes(), make_cache(**FORMATS["pair"])
    at, removed = data.draw(st.integers(0, 1200)), data.draw(st.integers(0, 8))
    inserted = data.draw(st.binary(max_size=8) | st.text('0123456789[]{}",:-e ', max_size=8).map(str.encode))
    path.write_bytes(good[:at] + inserted + good[at + removed :])
    try:
        kv.load("a", path)
    except FormatError:
        assert kv.stats() == make_cache().stats()
    else:
        assert contents(path)[0] == contents(DATA / "version1-pair.safetensors")[0]


@fuzz
@hypothesis.given(data=st.data())
def test_a_forged_file_with_a_right_checksum_is_refused_or_gives_a_sound_sequence(path, data):
    metadata, tensors = contents(DATA / "version1-pair.safetensors")
    counts = ["length", "held", "compacted_at", "unmasked", "prompt_end"]
    numbers = st.integers(0, 16).map(str)
    metadata |= data.draw(st.dictionaries(st.sampled_from(counts), numbers, max_size=3))
    if data.draw(st.integers(0, 3)) == 3:
        metadata[data.draw(st.sampled_from(sorted(metadata)))] = data.draw(st.text() | st.integers().map(str))
    if data.draw(st.integers(0, 3)) == 3:
        name = data.draw(st.sampled_from([*sorted(tensors), "other"]))
        shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 11, 16]), max_size=4))
        tensors[name] = np.ones(shape, data.draw(st.sampled_from(["u1", "i8", "f4", "f2"])))
    write_with_checksum(path, metadata, tensors)
    options = data.draw(st.sampled_from([{}, {"sliding_window": 3}, {"compression": Halves(window=4)}]))
    kv = make_cache(**FORMATS["pair"], **options)
    try:
        kv.load("a", path)
    except FormatError:
        assert kv.stats() == make_cache().stats()
    else:
        assert len(kv.read("a", 1)[1]) == kv.held("a") <= kv.length("a")
        advance(kv, {"a": list(range(20))})
        assert_accounted(kv)


@pytest.mark.parametrize(
    ("fields", "name", "shape"),
    [
        ({"length": 2**25, "held": 2**25}, "keys", [LAYERS, 2**25, KV_HEADS, 64]),
        ({}, "keys", [LAYERS, 2**25, KV_HEADS, 64]),
        ({"prompt_end": 2**30}, "tokens", [2**30]),
        ({}, "queries", [LAYERS, 1, 2**26, DIM]),
        ({}, "other", [2**33]),
    ],
)
def test_a_huge_file_is_refused_before_it_is_read(path, fields, name, shape):
    kv = save_tokens(path)
    metadata, tensors = contents(path)
    header, size = {"__metadata__": metadata | {field: str(count) for field, count in fields.items()}}, 0
    for each, each_shape in ({each: tensor.shape for each, tensor in tensors.items()} | {name: shape}).items():
        dtype, itemsize = {"tokens": ("I64", 8), "queries": ("F32", 4)}.get(each, ("U8", 1))
        offsets = [size, size := size + itemsize * int(np.prod(each_shape))]
        header[each] = {"dtype": dtype, "shape": each_shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)  # sparse
    tracemalloc.start()
    try:
        assert_refused(kv, path, "tokens, but|its tensor|its queries")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
        path.unlink()


def test_other_files_are_refused_with_the_reason(path):
    kv = save_tokens(path)
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata, tensors)
    kv.load("rewritten", path)
    write_with_checksum(path, metadata | {"version": "4"}, tensors)
    assert_refused(kv, path, "version 4, but this numkv reads only versions 1 to 3")
    safetensors_numpy.save_file(tensors, path)
    assert_refused(kv, path, "not a sequence that numkv saved")
    path.write_bytes((10**7).to_bytes(8, "little") + b" " * 100)
    assert_refused(kv, path, "header of at most")
    assert_refused(kv, path.parent, "not a regular file")
    assert_refused(kv, path.with_name("absent"), "absent", FileNotFoundError)
    assert_refused(kv, 3, "path is a int", numkv.DTypeError)


@pytest.mark.parametrize("error", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch, error):
    def fail(descriptor):
        raise error

    kv = save_tokens(path)
    old = path.read_bytes()
    kv.truncate("a", 3)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        kv.save("a", path)
    with pytest.raises(IsADirectoryError):
        kv.save("a", path.parent)
    with pytest.raises(FileNotFoundError, match=r"absent.+file"):
        kv.save("a", path.parent / "absent" / "file")
    assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


@pytest.mark.parametrize(("module", "name"), [(file_format, "check_tensors"), (tensor_file, "require")])
def test_a_file_that_shrinks_while_it_is_read_is_refused(path, monkeypatch, module, name):
    kv = numkv.KVCache(1, 1, 1024, num_blocks=8)
    kv.add("a", range(64))
    with kv.step({"a": range(64)}) as step:
        step.attend(0, *np.ones((3, 64, 1, 1024), np.float32))
    kv.save("a", path)
    monkeypatch.setattr(module, name, lambda *args: os.truncate(path, 0))
    assert_refused(kv, path, "follow its header|shortened")


@pytest.mark.parametrize(
    "header",
    [b"[]", b"3", b"[" * 60000, b"\xff", b'{"__metadata__": {"a": 1}}', b'{"__metadata__": [1]}', b'{"keys": 1}']
    + [
        b'{"keys": {"dtype": "U8", "shape": %s, "data_offsets": [0, 1]}}' % shape for shape in (b"1", b"[1.0]", b"[-1]")
    ],
    ids=lambda header: str(header[:50]),
)
def test_a_header_of_another_form_is_refused(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused(make_cache(), path, "header is damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_load_under_a_limit_on_memory_works_or_is_refused(path):
    code = f"""
        import re, resource, numpy as np, numkv
        kv = numkv.KVCache(4, 1, 2**16, num_blocks=16, prefix_caching=False)
        kv.add("a", range(64))
        with kv.step({{"a": range(64)}}) as step:
            for layer in range(4):
                step.attend(layer, *np.zeros((3, 64, 1, 2**16), np.float16), sliding_window=1)
        kv.save("a", {str(path)!r})
        kv.load("warm", {str(path)!r})
        for mebibytes in 16, 48, 80:
            used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
            resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * 2**20, -1))
            try:
                kv.load(mebibytes, {str(path)!r})
                print("loaded")
            except numkv.OutOfMemoryError:
                print("refused")
    """
    assert run(code).split() == ["refused", "refused", "loaded"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_save_that_is_interrupted_after_any_call_leaves_no_descriptor_and_no_partial_file(path):
    kv, before = save_tokens(path), len(os.listdir("/proc/self/fd"))
    for stop in itertools.count():
        calls = itertools.count()

        def interrupt(frame, event, arg, stop=stop, calls=calls):
            if event in ("c_return", "call") and next(calls) == stop:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            kv.save("a", path)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert (len(os.listdir("/proc/self/fd")), list(path.parent.iterdir())) == (before, [path])
        if next(calls) <= stop:
            break
    assert stop > 100


def test_a_missing_package_names_the_extra(path, monkeypatch):
    kv = save_tokens(path)
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(numkv.BackendUnavailableError, match=r"pip install '\.\[files\]'"):
        kv.save("a", path)
    kv.load("b", path)
    assert kv.length("b") == kv.length("a")


def decode(metadata, tensors, side, dim):
    """Rows `[layers, held, G, dim]` as the manual defines them, with nothing of numkv."""
    data, scales, name = tensors[f"{side}s"], tensors.get(f"{side}_scales"), metadata[f"{side}_format"]
    if name != "int4":
        return data.view(name).astype(np.float64) * (1 if scales is None else scales.view("<f4"))
    chunks = data.reshape(*data.shape[:3], -1, 8)
    codes = np.concatenate([chunks & 15, chunks >> 4], axis=-1).reshape(*data.shape[:3], -1, 32)
    step, zero = np.split(scales.view(ml_dtypes.bfloat16).astype(np.float64).reshape(*codes.shape[:-1], 2), 2, axis=-1)
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)
    signs = 1 - 2 * (0x9E3779B9 >> np.arange(32) & 1)
    return ((codes * step + zero) @ hadamard * signs / 32**0.5).reshape(*data.shape[:3], -1)[..., :dim]


@pytest.mark.parametrize(
    ("name", "length", "held", "hit"),
    [("pair", 11, 11, 9), ("float16", 12, 8, 0), ("e4m3", 11, 3, 0), ("latent", 11, 11, 3)],
)
def test_files_of_version_1_always_open(name, length, held, hit):
    """Never write these files again. They stand, in order, for an unfinished prompt, compaction, a window, a mask."""
    path = DATA / f"version1-{name}.safetensors"
    kv = make_cache(block_size=3, sliding_window=4 if name == "e4m3" else None, **FORMATS[name])
    kv.load("a", path)
    assert (kv.length("a"), kv.held("a"), kv.add("b", TOKENS, ("tenant", 1))) == (length, held, hit)
    metadata, tensors = contents(path)
    keys, values = map(np.stack, zip(*(kv.read("a", layer) for layer in range(LAYERS)), strict=True))
    np.testing.assert_allclose(keys, decode(metadata, tensors, "key", DIM), atol=1e-5)
    side = "key" if name == "latent" else "value"
    np.testing.assert_allclose(values, decode(metadata, tensors, side, 40)[..., : values.shape[-1]], atol=1e-5)
    assert 0.9 < values.astype(np.float32).std() < 1.1
