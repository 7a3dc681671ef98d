"""Files of saved sequences, read and written without numkv."""

import hashlib
import json

import pytest

from numkv import FormatError
from support.sequences import make_cache, start

safetensors = pytest.importorskip("safetensors")

safetensors_numpy = pytest.importorskip("safetensors.numpy")

TOKENS = list(range(14))


def save_tokens(path, **options):
    kv = make_cache(**options)
    start(kv, "a", TOKENS[:11], "salt")
    kv.save("a", path)
    return kv


def contents(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def write_with_checksum(path, metadata, tensors):
    """The checksum as the manual defines it."""
    metadata = {name: text for name, text in metadata.items() if name != "checksum"}
    header = [metadata, {name: tensor.shape for name, tensor in tensors.items()}]
    data = b"".join(tensors[name].tobytes() for name in sorted(tensors))
    checksum = hashlib.sha256(json.dumps(header, sort_keys=True, separators=(",", ":")).encode() + data).hexdigest()
    safetensors_numpy.save_file(tensors, path, metadata | {"checksum": checksum})


def assert_refused(kv, path, message=None, error=FormatError):
    before = kv.stats()
    with pytest.raises(error, match=message):
        kv.load("loaded", path)
    assert kv.stats() == before
