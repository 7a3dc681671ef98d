"""A format as a number, its *code*, so that one kernel serves every format by branching at run time.

A code must be the same across a warp, so that branching on it costs no divergence.
"""

from collections.abc import Mapping
from typing import Any

from numkv.core import formats
from numkv.core.errors import DTypeError
from numkv.core.formats import Format
from numkv.cuda.compiler.jit import device
from numkv.cuda.formats.codecs import CODECS

# A code's lowest bits are the logarithm of its item size, and the next one marks an array that must be read by bytes.
_SIZE_BITS, UNALIGNED = 0b011, 0b100
# Two formats do not fit `CODECS`: `items` reads float64, which takes two words, and `int4` converts whole groups.
_CODES = {
    stored.name: number << 3 | stored.item.itemsize.bit_length() - 1
    for number, stored in enumerate([formats.FLOAT64, formats.INT4, *CODECS], start=1)
}
# These have the bytes of another format. Their scales and rotation are the caller's business.
_CODES |= {each.name: _CODES[each.dtype.name] for each in (formats.ROTATED_INT8, *formats.CHANNEL_FORMATS.values())}


def code_of(stored: Format) -> int:
    """By name, so that a format with another limit keeps its codec."""
    if stored.name not in _CODES:
        raise DTypeError("dtype", f"{stored.name} has no codec on CUDA")
    return _CODES[stored.name]


# Those that a kernel has a path of its own for.
FLOAT16, BFLOAT16 = code_of(formats.FLOAT16), code_of(formats.BFLOAT16)
FLOAT32, FLOAT64 = code_of(formats.FLOAT32), code_of(formats.FLOAT64)
INT8, UINT8, GROUPED = code_of(formats.INT8), code_of(formats.UINT8), code_of(formats.INT4)


def item_bytes(code: int) -> int:
    return 1 << (code & _SIZE_BITS)


def switch(cases: Mapping[Format, Any], otherwise: Any = None) -> Any:
    """A helper `(code, args)` that calls its format's case with `*args`, or else `otherwise(code, args)`.

    Without `otherwise` the code must be that of a case, so the last one is not tested.
    """
    (stored, case), *others = cases.items()
    wanted, rest = code_of(stored), switch(dict(others), otherwise) if others else otherwise
    if rest is None:
        return device(lambda _, args: case(*args))

    @device
    def branch(code: int, args: tuple[Any, ...]) -> Any:
        return case(*args) if code == wanted else rest(code, args)

    return branch
