"""The store's format as docs/store.md defines it, and the sample that every release must open."""

import hashlib
import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import hybrids
from support.sequences import marks, on_host, states_of
from support.stores import entries, open_store

from numkv import AttentionLayer, SharedLayer, StateLayer

pytestmark = pytest.mark.filterwarnings("error:the prefix store")

SAMPLE = Path(__file__).parent / "data" / "store-v1"
MODEL, BLOCK, PROMPT, HIT = "sample é", 4, list(range(7, 32)), 8
LAYERS = [
    AttentionLayer(2, 16, dtype="int4_channel"),
    AttentionLayer(1, 40, value_dim=8, dtype="int8_channel"),
    AttentionLayer(1, 16, dtype="int4_channel", state=StateLayer(ssm=((7,), "float16"), conv=((2, 3), "float32"))),
    AttentionLayer(1, 16, value_dim=40, dtype=("int8", "int4")),
    None,
    AttentionLayer(1, 16, value_dim=8, latent=True, dtype="float8_e4m3fn"),
    AttentionLayer(2, 16, sliding_window=9, dtype="bfloat16"),
    SharedLayer(6),
    StateLayer(count=((), "int64")),
]
GROUPS = {0: [0, 2], 1: [1], 3: [3], 5: [5], 6: [6]}
FORMATS = {0: ["int4_channel"] * 2, 1: ["int8_channel"] * 2, 3: ["int8", "int4"], 5: ["float8_e4m3fn"] * 2}
FORMATS |= {2: FORMATS[0], 6: ["bfloat16"] * 2}


def make_cache(store, **options):
    return hybrids.make_cache(LAYERS, 2**17, block_size=BLOCK, store=store, **options)


def write_sample(folder):
    with open_store(folder, model=MODEL) as store:
        hybrids.prefill(make_cache(store), "a", PROMPT)


# ---- A reader that knows only the manual


def describe(index, layer):
    described = {"source": layer.source} if isinstance(layer, SharedLayer) else {}
    if isinstance(layer, AttentionLayer):
        described = {name: getattr(layer, name) for name in ("num_kv_heads", "head_dim", "sliding_window")}
        described |= {"value_dim": layer.value_dim or layer.head_dim, "latent": int(layer.latent)}
        described |= dict(zip(("key_format", "value_format"), FORMATS[index], strict=True))
    if state := layer if isinstance(layer, StateLayer) else getattr(layer, "state", None):
        described["state"] = {name: [shape, dtype.name] for name, (shape, dtype) in state.arrays.items()}
    return described


def data_of(folder, blocks, part):
    layers = [describe(*each) for each in enumerate(LAYERS)]
    space = hashlib.sha256(json.dumps([1, MODEL, BLOCK, layers], sort_keys=True, separators=(",", ":")).encode())
    digest = hashlib.blake2s(b"n").digest()
    for block in np.array(PROMPT[: blocks * BLOCK], "<i8").reshape(blocks, BLOCK):
        digest = hashlib.sha256(digest + block.tobytes()).digest()
    name = f"{hashlib.sha256(space.digest() + digest).hexdigest()}.{part}"
    contents = (folder / name).read_bytes()
    assert zlib.crc32(name.encode() + contents[:-4]) == int.from_bytes(contents[-4:], "little")
    return contents[:-4]


def unrotated(rows):
    at = np.arange(32)
    hadamard, signs = (-1.0) ** np.bitwise_count(at[:, None] & at), 1 - 2 * (0x9E3779B9 >> at & 1)
    return (rows.reshape(*rows.shape[:-1], -1, 32) @ hadamard * signs / np.sqrt(32)).reshape(rows.shape)


def decode(data, heads, dims, formats):
    """A block's keys and values, as `[heads, block_size, dim]`."""
    rest = [data]

    def take(dtype, *shape):
        array = np.frombuffer(rest[0], dtype, heads * np.prod(shape)).reshape(heads, *shape)
        rest[0] = rest[0][array.nbytes :]
        return array.astype(np.float64)

    def codes(name, dim):
        padded = -(-dim // 32) * 32
        if name.startswith("int4"):
            high, low = np.divmod(take(np.uint8, BLOCK, padded // 16, 8), 16)
            return np.concatenate([low, high], axis=-1).reshape(heads, BLOCK, padded)
        return take(np.int8, BLOCK, padded) if name == "int8_channel" else take(name, BLOCK, dim)

    def scaled(name, rows, is_key):
        if name.endswith("channel") and is_key:
            scales = take(np.float16, 2, rows.shape[-1])
            return rows * abs(scales[:, :1]) + scales[:, 1:]
        if name.startswith("int4"):
            groups = take(ml_dtypes.bfloat16, BLOCK, rows.shape[-1] // 32 if name == "int4" else 1, 2)
            grouped = rows.reshape(*groups.shape[:-1], -1)
            return unrotated((grouped * groups[..., :1] + groups[..., 1:]).reshape(rows.shape))
        rows = rows * take(np.float32, BLOCK, 1) if "8" in name else rows
        return unrotated(rows) if name == "int8_channel" else rows

    stored = [codes(name, dim) for name, dim in zip(formats, dims, strict=False)]
    arrays = [scaled(formats[side], rows, not side)[..., : dims[side]] for side, rows in enumerate(stored)]
    assert rest == [b""]
    return arrays


def read_group(folder, part):
    """The hit's keys and values, as `[tokens, heads, dim]`."""
    layer, heads = LAYERS[part], sum(LAYERS[each].num_kv_heads for each in GROUPS[part])
    dims = [layer.head_dim, layer.value_dim or layer.head_dim][: 2 - layer.latent]
    first = ["float16"] * 2 if FORMATS[part][0].endswith("channel") else FORMATS[part]
    blocks = [decode(data_of(folder, at, part), heads, dims, names) for at, names in ((1, first), (2, FORMATS[part]))]
    return [np.concatenate(side, axis=1).transpose(1, 0, 2) for side in zip(*blocks, strict=True)]


def assert_opens(folder, device):
    with open_store(folder, model=MODEL) as store:
        kv = make_cache(store, device=device)
        assert kv.add("a", PROMPT) == HIT
        assert store.nbytes == sum(each.stat().st_size - 4 for each in entries(folder))
    for part, layers in GROUPS.items():
        for side, written in enumerate(read_group(folder, part)):
            loaded = np.concatenate([on_host(kv.read("a", layer)[side]) for layer in layers], axis=1, dtype=float)
            given = [hybrids.inputs(LAYERS, marks(PROMPT)[:HIT], layer)[1 + side] for layer in layers]
            np.testing.assert_allclose(loaded, written, rtol=0, atol=1e-5)
            assert np.abs(loaded - np.concatenate(given, axis=1)).max() < 0.4  # the rounding of 4 bits
    ssm, conv, count = states_of(kv, kv._manager.records["a"])
    assert data_of(folder, 2, "state") == conv + ssm + count
    assert conv == hybrids.state_after(LAYERS, marks(PROMPT)[HIT - 1], 2)["conv"].tobytes()


def test_a_store_of_version_1_always_opens(tmp_path, backend):
    assert_opens(shutil.copytree(SAMPLE, tmp_path / "store"), backend.device)


def test_its_index_still_evicts_from_the_end(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "store")
    needed = sum(len(data_of(folder, at, part)) for at in (1, 2) for part in GROUPS) + len(data_of(folder, 2, "state"))
    with open_store(folder, needed, MODEL) as store:
        assert (store.nbytes, make_cache(store).add("a", PROMPT)) == (needed, HIT)


def test_a_new_store_is_written_as_the_sample_was(tmp_path):
    def outline(folder):
        with closing(sqlite3.connect(f"{(folder / 'index-1.sqlite3').as_uri()}?mode=ro", uri=True)) as index:
            queries = "SELECT sql FROM sqlite_master", "SELECT * FROM entries", "SELECT * FROM models"
            tables = [index.execute(each).fetchall() for each in (*queries, "SELECT name, parent FROM prefixes")]
        return tables, [(each.name, each.stat().st_size) for each in entries(folder)]

    write_sample(tmp_path)
    assert outline(tmp_path) == outline(SAMPLE)
    assert_opens(tmp_path, "cpu")
