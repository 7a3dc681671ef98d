"""Version 3 of saved sequences: rounded blocks, unequal heads, positions and angles."""

import contextlib
from pathlib import Path

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from support.saved_files import assert_refused, contents, write_with_checksum
from support.sequences import assert_accounted, on_host
from support.twin import Twin

import numkv
from numkv import AttentionLayer

DATA = Path(__file__).with_name("data")
SAMPLES = {"dropped": "int4_channel", "unequal": "int8_channel"}
LAYERS = [AttentionLayer(2, 32), AttentionLayer(1, 40, value_dim=32, latent=True, sliding_window=30)]


def empty(name, device="cpu", **options):
    kv = numkv.KVCache.from_layers(LAYERS, max_bytes=2**18, dtype=SAMPLES[name], device=device, **options)
    return Twin(kv, SAMPLES[name], None, device)


def made(name):
    twin = empty(name, rollback=0)
    twin.add("a", range(120))
    twin.step({"a": list(range(120))})
    twin.drop("a", 4, 9) if name == "dropped" else twin.keep("a", [[range(3, 120), range(0, 120, 4)], None])
    return twin


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("block_size", [32, 24])
def test_files_of_version_3_always_open(backend, name, block_size):
    """Never write these files again."""
    twin, original = empty(name, backend.device, block_size=block_size), made(name)
    twin.kv.load("a", DATA / f"version3-{name}.safetensors")
    twin.marks, twin.moved = original.marks, original.moved
    assert [each.tolist() for each in twin.kv.positions("a", 0)] == [
        each.tolist() for each in original.kv.positions("a", 0)
    ]
    twin.check()
    if backend.device == "cpu":  # Attention to such tables on CUDA is tested in smaller shapes.
        twin.step({"a": [1]})


def test_they_hold_what_the_manual_says():
    metadata, tensors = contents(DATA / "version3-unequal.safetensors")
    (kv := empty("unequal").kv).load("a", DATA / "version3-unequal.safetensors")
    assert (metadata["version"], metadata["block_size"], metadata["held"]) == ("3", "32", "117:1-3/30:1-1/,56:0-1")
    assert tensors["0.positions"].tolist() == [*range(3, 120), *range(0, 120, 4)]
    scales, exact = (
        tensors["0.rounded_key_scales"].view(np.float16).astype(np.float32),
        tensors["0.keys"].view(np.float16),
    )
    rounded = tensors["0.rounded_keys"].view(np.int8) * scales[::2].repeat(32, axis=0) + scales[1::2].repeat(32, axis=0)
    np.testing.assert_allclose(
        on_host(kv.read("a", 0, head=0)[0]), np.vstack([exact[:32], rounded, exact[32:53]])[:, 0], 1e-6, 1e-6
    )
    np.testing.assert_array_equal(kv.read("a", 0, head=1)[0], exact[53:, 0])

    metadata, tensors = contents(DATA / "version3-dropped.safetensors")
    (kv := empty("dropped").kv).load("a", DATA / "version3-dropped.safetensors")
    angles, (keys, values) = tensors["0.angles"][None], kv.read("a", 0)
    turned = numkv.reference.apply_rope(
        tensors["0.keys"].view(np.float16)[4:32], [0] * 28, np.cos(angles), -np.sin(angles)
    )
    assert metadata["turned_from"] == "4"
    np.testing.assert_allclose(keys[4:32], turned, atol=1e-5)
    nibbles = np.stack([tensors["0.rounded_values"] & 15, tensors["0.rounded_values"] >> 4])
    codes = nibbles.reshape(2, 64, 2, 2, 8).transpose(1, 2, 3, 0, 4).reshape(64, 2, 32)
    step, zero = np.split(tensors["0.rounded_value_scales"].view(ml_dtypes.bfloat16).astype(np.float32), 2, axis=2)
    hadamard = (-1.0) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))
    signs = 1 - 2 * (0x9E3779B9 >> np.arange(32) & 1)
    np.testing.assert_allclose(values[32:96], signs * ((codes * step + zero) @ hadamard) / np.sqrt(32), atol=1e-5)


def test_a_file_must_fit_the_pool_to_the_page(path):
    kv, rows = numkv.KVCache(1, 2, 8, num_blocks=2, block_size=4), np.ones((8, 2, 8), np.float32)
    kv.add("a", range(8))
    with kv.step({"a": range(8)}) as step:
        step.attend(0, rows, rows, rows)
    kv.keep("a", [[range(8), range(4)]])
    kv.save("a", path)
    assert_refused(numkv.KVCache(1, 2, 8, num_blocks=1, block_size=4), path, "it takes 384 bytes")


def test_a_latent_layer_with_no_rotary_channel_has_no_angles(path):
    metadata, tensors = contents(DATA / "version3-dropped.safetensors")
    metadata["layers"] = metadata["layers"].replace('"value_dim":32,"latent":1', '"value_dim":40,"latent":1')
    write_with_checksum(path, metadata, tensors | {"1.angles": np.zeros(())})
    layers = [LAYERS[0], AttentionLayer(1, 40, latent=True, sliding_window=30)]
    assert_refused(numkv.KVCache.from_layers(layers, max_bytes=2**18, dtype="int4_channel"), path, "not finite vectors")


def test_an_older_file_does_not_know_its_positions(path):
    from support import hybrids

    kv = hybrids.make_cache()
    kv.load("a", DATA / "version2-compacted.safetensors")
    kv.keep("a", [None, [range(1, 9)], *[None] * 7])
    kv.save("a", path)
    kv.load("b", path)
    assert kv.positions("b", 1)[0].tolist() == [-1] * 7 + [14]


@pytest.mark.parametrize(
    ("name", "fields", "changed", "message"),
    [
        ("unequal", {"held": "117:1-3/,56:0-1"}, {}, "unequally many"),
        ("unequal", {"held": "117:1-5/30:1-1/,56:0-1"}, {}, "does not fit its format"),
        ("unequal", {"held": "117:0-2/30:1-1/,56:0-1"}, {}, "does not fit its format"),
        ("unequal", {"held": "117/30/,56"}, {}, "does not fit its format"),
        ("unequal", {"compacted_at": "0"}, {}, "contradict each other"),
        ("unequal", {"block_size": "0"}, {}, "block_size"),
        ("unequal", {"held": "117:1-3/30:1-0/,56:0-1"}, {}, "does not fit its format"),
        ("unequal", {"held": "120:1-3/120:1-3/,56:0-1", "compacted_at": "0"}, {}, "contradict each other"),
        ("dropped", {"turned_from": "115", "unmasked": "115"}, {}, "contradict each other"),
        ("unequal", {"block_size": "65537"}, {}, "at most 65536"),
        ("unequal", {}, {"0.positions": np.zeros(147, np.int64)}, "do not ascend"),
        ("unequal", {}, {"0.positions": np.arange(147)}, "do not ascend"),
        ("unequal", {}, {"0.angles": np.zeros(4)}, "0.angles"),
        ("dropped", {"turned_from": "116"}, {}, "contradict each other"),
        ("dropped", {"unmasked": "5"}, {}, "contradict each other"),
        ("dropped", {"interleaved": "2"}, {}, "interleaved"),
        ("dropped", {}, {"0.angles": np.full(4, np.nan)}, "not finite"),
        ("dropped", {}, {"0.angles": np.zeros(17)}, "0.angles"),
        ("dropped", {}, {"1.angles": np.zeros(5)}, "1.angles"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(path, name, fields, changed, message):
    metadata, tensors = contents(DATA / f"version3-{name}.safetensors")
    write_with_checksum(path, metadata | fields, tensors | changed)
    assert_refused(empty(name).kv, path, message)


@hypothesis.settings(
    max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(data=st.data())
def test_a_forged_file_with_a_right_checksum_is_refused_or_gives_a_sound_sequence(path, data):
    metadata, tensors = contents(DATA / f"version3-{(name := data.draw(st.sampled_from(list(SAMPLES))))}.safetensors")
    counts = st.sampled_from(["length", "compacted_at", "unmasked", "turned_from", "block_size"])
    metadata |= data.draw(st.dictionaries(counts, st.sampled_from([0, 1, 4, 32, 90, 115, 120]).map(str), max_size=2))
    if data.draw(st.booleans()):
        missing = data.draw(st.sampled_from(sorted([*tensors, *metadata])))
        tensors.pop(missing, None), metadata.pop(missing, None)
    write_with_checksum(path, metadata, tensors)
    kv, rows = empty(name).kv, np.ones((1, 2, 40), np.float32)
    with contextlib.suppress(numkv.FormatError):
        kv.load("a", path)
        with kv.step({"a": [1]}) as step:
            step.attend(0, *[rows[..., :32]] * 3)
            step.attend(1, rows, rows[:, :1])
        assert max(map(len, kv.positions("a", 0))) == kv.held("a", 0)
    assert_accounted(kv)
