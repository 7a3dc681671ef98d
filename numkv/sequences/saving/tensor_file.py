"""Reading a safetensors file with plain reads.

The safetensors package maps the file, so the process ends if another one shortens it. It also panics without memory.
"""

import contextlib
import json
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from numkv.core.errors import FormatError
from numkv.core.headroom import refusal, require

_MOST_HEADER_BYTES = 2**20
_DTYPES: dict[str, np.dtype] = {
    "U8": np.dtype("u1"),
    "I64": np.dtype("<i8"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}


def _counts(given: Any) -> tuple[int, ...]:
    if type(given) is not list or not all(type(each) is int and each >= 0 for each in given):
        raise TypeError(given)
    return tuple(given)


def _fill(file: BinaryIO, room: memoryview) -> int:
    """An unbuffered file may give fewer bytes at a time than it has."""
    done = 0
    while done < len(room) and (count := file.readinto(room[done:])):  # type: ignore[attr-defined]
        done += count
    return done


def _read(file: BinaryIO, size: int) -> bytes:
    room = memoryview(bytearray(size))
    return bytes(room[: _fill(file, room)])


class TensorFile:
    """The header is read at once: the `metadata`, and by name, the `types` of the tensors, each a dtype and a shape."""

    def __init__(self, file: BinaryIO, file_size: int | None = None) -> None:
        self._file, self._file_size, size = file, file_size, int.from_bytes(_read(file, 8), "little")
        if not size:
            raise FormatError("it is empty, or was not rewound")
        if size > _MOST_HEADER_BYTES:
            raise FormatError(f"it does not begin with a safetensors header of at most {_MOST_HEADER_BYTES} bytes")
        try:
            header = json.loads(_read(file, size).decode())
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            if not all(type(text) is str for text in self.metadata.values()):
                raise TypeError(self.metadata)
            self.types = {name: (entry["dtype"], _counts(entry["shape"])) for name, entry in header.items()}
            self._places = sorted((_counts(entry["data_offsets"]), name) for name, entry in header.items())
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise FormatError("its safetensors header is damaged") from None

    def read(self) -> dict[str, np.ndarray]:
        """Every tensor, once the caller has found their types to be right. They fill the rest of a file with a size."""
        end = 0
        for place, name in self._places:
            dtype, shape = self.types[name]
            if place != (end, end := end + math.prod(shape) * _DTYPES[dtype].itemsize):
                raise FormatError(f"its tensor {name!r} is not where its size puts it")
        if self._file_size is not None and (found := self._file_size - self._file.tell()) != end:
            raise FormatError(f"its tensors take {end} bytes, but {max(found, 0)} follow its header")
        require("the file's tensors", end)
        try:
            tensors = {name: np.empty(self.types[name][1], _DTYPES[self.types[name][0]]) for _, name in self._places}
        except MemoryError:
            raise refusal("the file's tensors", end) from None
        for tensor in tensors.values():
            count = _fill(self._file, tensor.reshape(-1).view(np.uint8).data)
            if count < tensor.nbytes:
                raise FormatError("it ends before its tensors do, or was shortened while it was read")
        return tensors


@contextlib.contextmanager
def opened(path: Path | BinaryIO) -> Iterator[TensorFile]:
    if not isinstance(path, Path):
        yield TensorFile(path)
        return
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise FormatError("it is not a regular file")
    with path.open("rb") as file:
        yield TensorFile(file, os.fstat(file.fileno()).st_size)
