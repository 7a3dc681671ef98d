"""What is changed in the process while one of our functions compiles, under Numba's lock, and then put back."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from numba import config
from numba.core.types import functions

_FUNCTION_TYPE: Any = functions.BaseFunction
_type_call = _FUNCTION_TYPE.get_call_type
_operator_signatures: dict[Any, Any] = {}


def _type_call_once(function: Any, context: Any, args: Any, kws: Any) -> Any:
    """For every `+`, Numba would try each of its rules again, those for arrays included."""
    if kws or getattr(function.typing_key, "__module__", None) != "_operator":
        return _type_call(function, context, args, kws)
    key = function, tuple(args)
    if key not in _operator_signatures:
        _operator_signatures[key] = _type_call(function, context, args, kws)
    return _operator_signatures[key]


@contextlib.contextmanager
def for_compiling() -> Iterator[None]:
    was_disabled, was_collecting = config.DISABLE_JIT, gc.isenabled()
    config.DISABLE_JIT = False  # a program may debug its own functions so, but no kernel can run as Python
    _FUNCTION_TYPE.get_call_type = _type_call_once
    gc.disable()  # it would walk the compiler's growing graphs again and again
    try:
        yield
    finally:
        config.DISABLE_JIT, _FUNCTION_TYPE.get_call_type = was_disabled, _type_call
        if was_collecting:
            gc.enable()
