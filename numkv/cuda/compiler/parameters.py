"""A kernel's parameters: only scalars and named tuples of them, so a launch packs a few numbers and types nothing."""

import inspect
import operator
import struct
from array import array
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from numkv.cuda.compiler.scalars import Address
from numkv.cuda.compiler.toolkit import types

_STRUCT_CODES = {types.int32: "i", types.int64: "q", types.float32: "f"}


class Parameters:
    """Read from a function's annotations. `fields` has each scalar's, in order, by a name such as "job.keys.dim"."""

    def __init__(self, function: Callable[..., None]) -> None:
        annotated = get_type_hints(function, include_extras=True)
        hints = {name: annotated.get(name) for name in inspect.signature(function).parameters}
        self.names = hints.keys()
        self.signature = tuple(_numba_type(hint, name) for name, hint in hints.items())
        self.fields = dict(_fields(hints, ""))
        codes = "".join(_STRUCT_CODES[get_args(hint)[1]] for hint in self.fields.values())
        self.nbytes = struct.calcsize(codes)
        self.address_words = [
            struct.calcsize(codes[:i] + "0q") // 8 for i, hint in enumerate(self.fields.values()) if hint == Address
        ]
        self._layout, self._read = struct.Struct(codes + "0q"), operator.attrgetter(*self.fields)

    def pack(self, arguments: dict[str, Any]) -> "array[int]":
        """In 64-bit words. Each field is found by its name, and an integer too wide for it raises `struct.error`."""
        if arguments.keys() != self.names:
            raise TypeError(f"the arguments are {', '.join(arguments)}, but the kernel takes {', '.join(self.names)}")
        values = self._read(SimpleNamespace(**arguments))
        return array("q", self._layout.pack(*values) if len(self.fields) > 1 else self._layout.pack(values))


def _numba_type(annotation: Any, name: str) -> Any:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if hasattr(annotation, "_fields"):
        fields = get_type_hints(annotation, include_extras=True)
        return types.BaseTuple.from_types([_numba_type(hint, field) for field, hint in fields.items()], annotation)
    raise TypeError(f"{name} must be annotated as Address, Int32, Int64, Float32 or a NamedTuple of them")


def _fields(hints: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, hint in hints.items():
        if get_origin(hint) is Annotated:
            yield prefix + name, hint
        else:
            yield from _fields(get_type_hints(hint, include_extras=True), f"{prefix}{name}.")
