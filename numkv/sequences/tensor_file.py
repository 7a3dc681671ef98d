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
_DTYPES: dict[str, np.dtype] = {"U8": np.dtype("u1"), "I64": np.dtype("<i8"), "F32": np.dtype("<f4")}


def _counts(given: Any) -> tuple[int, ...]:
    if type(given) is not list or not all(type(each) is int and each >= 0 for each in given):
        raise TypeError(given)
    return tuple(given)


class TensorFile:
    """The header is read at once: the `metadata`, and by name, the `types` of the tensors, each a dtype and a shape."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, int.from_bytes(file.read(8), "little")
        if size > _MOST_HEADER_BYTES:
            raise FormatError(f"it does not begin with a safetensors header of at most {_MOST_HEADER_BYTES} bytes")
        try:
            header = json.loads(file.read(size).decode())
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            if not all(type(text) is str for text in self.metadata.values()):
                raise TypeError(self.metadata)
            self.types = {name: (entry["dtype"], _counts(entry["shape"])) for name, entry in header.items()}
            self._places = sorted((_counts(entry["data_offsets"]), name) for name, entry in header.items())
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise FormatError("its safetensors header is damaged") from None

    def read(self) -> dict[str, np.ndarray]:
        """Every tensor, once the caller has found their types to be right. They must fill the rest of the file."""
        end = 0
        for place, name in self._places:
            dtype, shape = self.types[name]
            if place != (end, end := end + math.prod(shape) * _DTYPES[dtype].itemsize):
                raise FormatError(f"its tensor {name!r} is not where its size puts it")
        if (found := os.fstat(self._file.fileno()).st_size - self._file.tell()) != end:
            raise FormatError(f"its tensors take {end} bytes, but {max(found, 0)} follow its header")
        require("the file's tensors", end)
        try:
            tensors = {name: np.empty(self.types[name][1], _DTYPES[self.types[name][0]]) for _, name in self._places}
        except MemoryError:
            raise refusal("the file's tensors", end) from None
        for tensor in tensors.values():
            if self._file.readinto(tensor.reshape(-1).view(np.uint8)) != tensor.nbytes:  # type: ignore[attr-defined]
                raise FormatError("it was shortened while it was read")
        return tensors


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TensorFile]:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise FormatError("it is not a regular file")
    with path.open("rb") as file:
        yield TensorFile(file)
