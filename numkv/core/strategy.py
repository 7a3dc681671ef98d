"""The one switch that says what numkv may use of the process around it."""

import functools
import os

from numkv.core.errors import BackendUnavailableError, InvalidArgumentError

VARIABLE = "NUMKV_THREAD_STRATEGY"
SHARED, ISOLATED = "shared", "isolated"


@functools.cache
def chosen() -> str:
    """Read when a back end is first used, and fixed from then on."""
    value = os.environ.get(VARIABLE) or SHARED
    if value not in (SHARED, ISOLATED):
        raise InvalidArgumentError(VARIABLE, f"{VARIABLE} is {value!r}, but must be {SHARED!r} or {ISOLATED!r}")
    return value


def require_shared(change: str, remedy: str) -> None:
    """Before a change to another library that numkv cannot work without."""
    if chosen() == ISOLATED:
        raise BackendUnavailableError(f"numkv would have to {change}, which {VARIABLE}={ISOLATED} forbids: {remedy}")
