"""Compiled functions on disk, keyed on the whole package's source.

Numba's own cache looks only at the file that defines a function, so it runs stale code after a helper
changes, and it fails where nothing is writable.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from numkv.cpu.compiler import target

_PACKAGE = Path(__file__).resolve().parents[2]
_DIGEST_BYTES = 32

kept: dict[str, Path] = {}  # the folder of each function that was loaded or saved


def _build_key() -> bytes | None:
    """A digest of all that compiled code depends on; None without source files, as in a zipped install."""
    sources = sorted(_PACKAGE.rglob("*.py"))  # all of it, so that no file can be moved out of sight
    settings = numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.DEBUGINFO_DEFAULT
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((versions, settings)).encode())
    for source in sources:
        digest.update(hashlib.sha256(source.read_bytes()).digest() + source.relative_to(_PACKAGE).as_posix().encode())
    return digest.digest() if sources else None


# Taken at import: an edit made later is not in the code that this process compiles.
_BUILD_KEY = _build_key()


@functools.cache
def _folders() -> tuple[Path, ...]:
    if _BUILD_KEY is None:
        return ()
    if numba.config.CACHE_DIR:
        return (Path(numba.config.CACHE_DIR) / "numkv",)
    personal = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numkv"
    beside_source = _PACKAGE / "cpu" / "__pycache__"
    return (beside_source, personal) if personal.is_absolute() else (beside_source,)


def _file_name(name: str) -> str:
    # The source is not part of the name, so an upgrade replaces its files instead of adding to them.
    processor = target.TRIPLE, target.CPU_NAME, target.FEATURES, target.LANES, target.REGISTERS
    place = hashlib.sha256(repr((str(_PACKAGE), sys.implementation.cache_tag, processor)).encode())
    return f"{name}-{place.hexdigest()[:16]}.kernel"


def _seal(payload: bytes) -> bytes:
    return hashlib.sha256((_BUILD_KEY or b"") + payload).digest()


def load(name: str) -> Any:
    """The compile result saved as `name`, or None if it is missing, stale or damaged."""
    for folder in _folders():
        try:
            content = (folder / _file_name(name)).read_bytes()
        except OSError:
            continue
        seal, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if seal == _seal(payload):
            kept[name] = folder
            return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))
    return None


def save(name: str, result: Any) -> None:
    """Save atomically in the first folder that takes it, or nowhere."""
    if result.library.has_dynamic_globals:  # addresses of this process
        return
    payload = serialize.dumps(result._reduce())
    for folder in _folders():
        draft = folder / f"{uuid.uuid4().hex}.draft"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_seal(payload) + payload)
            draft.replace(folder / _file_name(name))
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
        else:
            kept[name] = folder
            return
