"""Compiled kernels on disk, for both back ends, keyed by the whole package's source.

Numba's own cache looks only at the file that defines a function, so it runs stale code after a helper changes. It
also fails where nothing is writable, and for CUDA it needs a driver.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

import numba

_PACKAGE = Path(__file__).resolve().parents[1]
_SEAL_BYTES = 32


def _digest_source() -> bytes | None:
    """None without source files, as in a zipped install."""
    sources = sorted(_PACKAGE.rglob("*.py"))  # all of it, so that no file can be moved out of sight
    digest = hashlib.sha256(sys.version.encode())
    for source in sources:
        digest.update(hashlib.sha256(source.read_bytes()).digest() + source.relative_to(_PACKAGE).as_posix().encode())
    return digest.digest() if sources else None


# Taken when a back end is imported: an edit made later is not in the code that this process compiles.
_SOURCE_DIGEST = _digest_source()


def folders() -> tuple[Path, ...]:
    """Where kernels are looked for, in order. A new one goes to the first that takes it."""
    if _SOURCE_DIGEST is None:
        return ()
    if numba.config.CACHE_DIR:
        return (Path(numba.config.CACHE_DIR) / "numkv",)
    personal = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numkv"
    beside_source = _PACKAGE / "__pycache__"
    return (beside_source, personal) if personal.is_absolute() else (beside_source,)


class KernelCache:
    """The kernels for one `processor`. A change of the source or of the `compiler`, a description of its version
    and settings, makes their files stale.
    """

    def __init__(self, processor: object, compiler: object) -> None:
        # Only what may differ between processes is in a file's name, so an upgrade replaces files and adds none.
        place = repr((str(_PACKAGE), sys.implementation.cache_tag, processor))
        self._suffix = f"-{hashlib.sha256(place.encode()).hexdigest()[:16]}.kernel"
        self._key = (_SOURCE_DIGEST or b"") + repr(compiler).encode()
        self.kept: dict[str, Path] = {}  # the folder of each kernel that was loaded or saved

    def _file_name(self, name: str) -> str:
        return name + self._suffix

    def _seal(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._key + payload).digest()

    def load(self, name: str) -> bytes | None:
        """What was saved as `name`, or None if it is missing, stale or damaged."""
        for folder in folders():
            try:
                content = (folder / self._file_name(name)).read_bytes()
            except OSError:
                continue
            seal, payload = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
            if seal == self._seal(payload):
                self.kept[name] = folder
                return payload
        return None

    def save(self, name: str, payload: bytes) -> None:
        """Save atomically. Where nothing is writable, every process compiles for itself."""
        for folder in folders():
            draft = folder / f"{uuid.uuid4().hex}.draft"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._seal(payload) + payload)
                draft.replace(folder / self._file_name(name))
            except OSError:
                with contextlib.suppress(OSError):
                    draft.unlink()
            else:
                self.kept[name] = folder
                return
