"""One sequence as a safetensors file. docs/sequences.md defines the format; every version stays readable."""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numkv.core.errors import BackendUnavailableError, BoundsError, DTypeError, FormatError, ShapeError
from numkv.interop.views import on_host
from numkv.sequences import tensor_file
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.layers import Layers
from numkv.sequences.manager import Manager
from numkv.sequences.record import TOKEN, Record, blocks_for, window_start
from numkv.sequences.selection import Compression

_FORMAT, _VERSION = "numkv.sequence", "1"
# The pool bounds the keys and values that a file may ask memory for. These bound the rest.
_MOST_TOKENS, _MOST_QUERY_FLOATS = 2**26, 2**28
_COUNTS = "length", "held", "compacted_at", "unmasked", "prompt_end"


class Saved(NamedTuple):
    """A record without blocks, and by part, the bytes of its rows as `[layers, held, G, bytes]` on the host."""

    record: Record
    parts: dict[str, np.ndarray]


_open_private = functools.partial(os.open, mode=0o600)  # No bytecode, so no interrupt, while a descriptor has no owner.


def as_path(given: Any) -> Path:
    try:
        return Path(os.fsdecode(given))
    except TypeError:
        raise DTypeError("path", f"path is a {type(given).__name__}, but must be a string or a path") from None


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise BackendUnavailableError("saving needs safetensors: pip install '.[files]'") from None
    return safetensors


def _describe(layers: Layers) -> dict[str, str]:
    """What must be equal in the cache that saved a file and in one that loads it."""
    first = layers.caches[0]
    return {
        "num_layers": str(len(layers.caches)),
        "num_kv_heads": str(first.num_kv_heads),
        "head_dim": str(first.head_dim),
        "value_dim": str(first.value_dim),
        "latent": str(int(first.latent)),
        "key_format": first._keys.format.name,
        "value_format": first._values.format.name,
    }


def _part_shapes(layers: Layers, held: int) -> dict[str, tuple[int, ...]]:
    first = layers.caches[0]
    sides = {"key": first._keys} if first.latent else {"key": first._keys, "value": first._values}
    names = [f"{side}s" for side in sides] + [f"{side}_scales" for side, plane in sides.items() if plane.dynamic]
    return {
        name: (len(layers.caches), held, first.num_kv_heads, channels * dtype.itemsize)
        for name, (channels, dtype) in zip(names, layers.row_types, strict=True)
    }


def _checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    described = {name: text for name, text in metadata.items() if name != "checksum"}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([described, shapes], sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


# ---- Saving


def copy_out(manager: Manager, seq: Any) -> Saved:
    record, layers = manager.get(seq), manager.layers
    if len(record.tokens) > _MOST_TOKENS * TOKEN.itemsize or sum(q.size for q in record.queries) > _MOST_QUERY_FLOATS:
        limits = f"{_MOST_TOKENS} tokens and {_MOST_QUERY_FLOATS} numbers of a policy's queries"
        raise BoundsError("seq", f"seq {seq!r} is too long: a file holds at most {limits}")
    if len({queries.shape for queries in record.queries}) > 1:
        raise ShapeError("seq", f"seq {seq!r} cannot be saved before its prompt ends: its layers differ in query heads")
    rows = layers.rows(layers.slots(record.blocks, record.held)[:, None])
    parts = {name: np.empty(shape, np.uint8) for name, shape in _part_shapes(layers, record.held).items()}
    for layer in range(len(layers.caches) if record.held else 0):
        for part, copy in zip(parts.values(), layers.gather(layer, rows), strict=True):
            part[layer] = on_host(copy).view(np.uint8).reshape(part.shape[1:])
    return Saved(record._replace(blocks=()), parts)


def write(path: Path, saved: Saved, layers: Layers) -> None:
    safetensors, record = _safetensors(), saved.record
    tensors = {"tokens": np.frombuffer(record.tokens, TOKEN), **saved.parts}
    if record.queries:
        tensors["queries"] = np.stack(record.queries)
    unmasked = record.length if record.masked_from is None else record.masked_from
    counts = record.length, record.held, record.compacted_at, unmasked, record.prompt_end
    metadata = {"format": _FORMAT, "version": _VERSION, "salt": record.digests[:DIGEST_BYTES].hex()}
    metadata |= _describe(layers) | dict(zip(_COUNTS, map(str, counts), strict=True))
    metadata["checksum"] = _checksum(metadata, tensors)

    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else FileExistsError)(f"{path} exists, but is not a regular file")
    partial = path.with_name(f".numkv-{secrets.token_hex(8)}.partial")
    try:
        open(partial, "xb", opener=_open_private).close()
        safetensors.numpy.save_file(tensors, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} cannot be written: {error}") from error
    except OSError as error:
        if error.filename is not None:  # the caller knows nothing of the temporary name
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


# ---- Loading


def read(path: Path, manager: Manager, compression: Compression | None) -> Saved:
    """It looks only at the manager's settings, so it needs no lock."""
    try:
        with tensor_file.opened(path) as file:
            metadata = file.metadata
            counts = _check_metadata(metadata, manager)
            _check_tensors(file.types, counts, manager.layers)
            tensors = file.read()
        if metadata.get("checksum") != _checksum(metadata, tensors):
            raise FormatError("its checksum is wrong, so it was damaged or altered")
        return Saved(_as_record(metadata["salt"], counts, tensors, compression), tensors)
    except FormatError as error:
        raise FormatError(f"{path} cannot be loaded: {error}") from None


def _field(metadata: dict[str, str], name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text := metadata.get(name, "")):
        raise FormatError(f"its {name} is {text[:80]!r}, but must match {pattern}")
    return text


def _check_metadata(metadata: dict[str, str], manager: Manager) -> dict[str, int]:
    if metadata.get("format") != _FORMAT:
        raise FormatError("it is not a sequence that numkv saved")
    if (version := _field(metadata, "version", "[0-9]{1,9}")) != _VERSION:
        raise FormatError(f"its format is of version {version}, but this numkv reads only version {_VERSION}")
    for name, own in _describe(manager.layers).items():
        if (theirs := _field(metadata, name, r"\w{1,20}")) != own:
            raise FormatError(f"its {name} is {theirs}, but this cache's is {own}")
    _field(metadata, "salt", f"[0-9a-f]{{{2 * DIGEST_BYTES}}}")
    counts = {name: int(_field(metadata, name, "[0-9]{1,18}")) for name in _COUNTS}
    length, held, compacted_at, unmasked, prompt_end = counts.values()
    if max(length, prompt_end) > _MOST_TOKENS:
        raise FormatError(f"it has {max(length, prompt_end)} tokens, but a file may have {_MOST_TOKENS}")
    if max(held, compacted_at, unmasked) > length or 0 < prompt_end <= length or 0 < compacted_at < length - held:
        raise FormatError(f"its counts of tokens contradict each other: {counts}")
    if blocks_for(held, manager.block_size) > manager.pool.size:
        raise FormatError(
            f"it holds {held} tokens, but this cache has room for {manager.pool.size * manager.block_size}"
        )
    if compacted_at and manager.window is not None:
        raise FormatError("it was compacted, after which this cache's sliding_window has no meaning")
    if not compacted_at and length - held > (start := window_start(length, manager.window)):
        raise FormatError(f"it holds tokens from position {length - held}, but this cache attends from {start}")
    return counts


def _check_tensors(found: dict[str, tuple[str, tuple[int, ...]]], counts: dict[str, int], layers: Layers) -> None:
    """From the header alone."""
    expected = {name: ("U8", shape) for name, shape in _part_shapes(layers, counts["held"]).items()}
    in_prompt = found.get("tokens") == ("I64", (counts["prompt_end"],)) and counts["prompt_end"]
    expected["tokens"] = "I64", (in_prompt or counts["length"],)
    if "queries" in found:
        first, shape = layers.caches[0], found["queries"][1]
        tokens, heads = shape[1:3] if len(shape) == 4 else (0, 0)
        if not heads or heads % first.num_kv_heads or math.prod(filter(None, shape)) > _MOST_QUERY_FLOATS:
            raise FormatError(f"its queries have the shape {shape}, which does not fit this cache")
        expected["queries"] = "F32", (len(layers.caches), min(tokens, counts["held"]), heads, first.head_dim)
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise FormatError(f"its tensor {name[:80]!r} is {found.get(name)}, but must be {expected.get(name)}")


def _as_record(
    salt: str, counts: dict[str, int], tensors: dict[str, np.ndarray], compression: Compression | None
) -> Record:
    length, held, compacted_at, unmasked, prompt_end = counts.values()
    record = Record(
        tensors["tokens"].tobytes(),
        bytes.fromhex(salt),
        length=length,
        dropped=length - held,
        compacted_at=compacted_at,
        masked_from=unmasked if unmasked < length else None,
        prompt_end=prompt_end,
    )
    if compression is None or not (wanted := compression.wanted_queries(record)):
        return record
    queries = tensors.get("queries")
    if queries is None or queries.shape[1] < wanted:
        raise FormatError(f"its prompt is unfinished, and it lacks the last {wanted} queries, which compression needs")
    return record._replace(queries=tuple(queries[:, -wanted:]))


def copy_in(manager: Manager, seq: Any, saved: Saved) -> None:
    manager.check_new(seq, "new_seq")
    record, layers = saved.record, manager.layers
    blocks = manager.take_empty(blocks_for(record.held, manager.block_size))
    rows = layers.rows(layers.slots(blocks, record.held)[:, None])
    parts = [saved.parts[name] for name in _part_shapes(layers, record.held)]
    for layer in range(len(layers.caches) if record.held else 0):
        copies = [
            layers.backend.from_host(part[layer].view(dtype).reshape(-1, 1, 1, channels))
            for part, (channels, dtype) in zip(parts, layers.row_types, strict=True)
        ]
        layers.scatter(layer, rows, copies)
    manager.store(seq, record._replace(blocks=tuple(blocks)))
