"""One sequence as a safetensors file, which is written whole or not at all, and checked before it is believed."""

import contextlib
import functools
import hashlib
import io
import json
import os
import secrets
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from numkv.core.errors import BackendUnavailableError, DTypeError, FormatError, InvalidArgumentError
from numkv.core.headroom import require
from numkv.models.footprint import Layout
from numkv.sequences.manager import Manager
from numkv.sequences.saving import file_format, tensor_file
from numkv.sequences.saving.saved import Saved

_open_private = functools.partial(os.open, mode=0o600)  # No bytecode, so no interrupt, while a descriptor has no owner.


def as_file(given: Any, use: str) -> Path | BinaryIO:
    """A path, or a binary file object that is open for this `use`: "read" or "write"."""
    if isinstance(given, str | bytes | os.PathLike):
        return Path(os.fsdecode(given))
    if isinstance(given, io.TextIOBase) or not hasattr(given, "readinto" if use == "read" else "write"):
        wanted = "a string, a path or a binary file object"
        raise DTypeError("path", f"path is a {type(given).__name__}, but must be {wanted}")
    is_usable = getattr(given, "readable" if use == "read" else "writable", lambda: True)
    if getattr(given, "closed", False) or not is_usable():
        raise InvalidArgumentError("path", f"path is a file object that is not open to {use}")
    return cast(BinaryIO, given)


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise BackendUnavailableError("saving needs safetensors: pip install '.[files]'") from None
    return safetensors


def _checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    described = {name: text for name, text in metadata.items() if name != "checksum"}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([described, shapes], sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: Path | BinaryIO, saved: Saved, layout: Layout) -> None:
    safetensors, (metadata, tensors) = _safetensors(), file_format.encode(saved, layout)
    metadata["checksum"] = _checksum(metadata, tensors)
    if not isinstance(path, Path):
        require("the file's bytes", 2 * sum(each.nbytes for each in tensors.values()))  # safetensors would panic
        rest = memoryview(safetensors.numpy.save(tensors, metadata))
        while rest:  # An unbuffered file may take only a part.
            if (count := path.write(rest)) == 0:
                raise OSError("the file object takes no more bytes")
            rest = rest[count or len(rest) :]
        return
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


def read(path: Path | BinaryIO, manager: Manager) -> Saved:
    """It looks only at the manager's settings, so it needs no lock."""
    try:
        with tensor_file.opened(path) as file:
            metadata = file.metadata
            header = file_format.check_metadata(metadata, manager)
            file_format.check_tensors(file.types, header, manager.layout)
            tensors = file.read()
        if metadata.get("checksum") != _checksum(metadata, tensors):
            raise FormatError("its checksum is wrong, so it was damaged or altered")
        return file_format.decode(header, tensors, manager)
    except FormatError as error:
        raise FormatError(f"{path if isinstance(path, Path) else 'the file'} cannot be loaded: {error}") from None
