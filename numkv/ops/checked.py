"""Checking a call once. A model's layers repeat it on other arrays, and the back end then replays it in a microsecond.

An operation gets its arguments only through `run`, which compares every one of them with the call that passed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkv.core.formats import Format
from numkv.core.memo import Memo
from numkv.core.replays import Recorder, Replay, SlotRule

_IMMUTABLE = {type(None), bool, int, float, str, Format}


class Outcome(NamedTuple):
    """What an operation did. Without `record` it is not replayed.

    `operands` are the arrays as they were checked. `written` numbers the destinations among those and, after them,
    the cache's. `adapt` turns the back end's replay into one that takes the operands as callers give them.
    """

    result: Any = None
    record: Recorder | None = None
    operands: tuple[Any, ...] = ()
    written: range = range(0)
    rule: SlotRule | None = None
    adapt: Callable[[Replay], Replay] | None = None


class _Absent:
    """Stands for the cache or the step of a call that has none."""

    def __init__(self) -> None:
        self._arrays, self._signature, self._watched, self._memo = (), None, None, Memo()


ABSENT = _Absent()


def run(
    operation: Callable[..., Outcome],
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    cache: Any = ABSENT,
    step: Any = ABSENT,
) -> Any:
    """The result of `operation(*operands, *options, cache, step)`, which checks its arguments and launches a kernel.

    To be replayed, a call needs `operands` and a `PagedCache` with the same signatures, `options` that are equal and
    of the same types, and the very same `step`: a `Batch` or its `Sequences`.
    """
    try:
        replay = step._memo.get((operation, cache._signature, options))
    except (AttributeError, TypeError):  # a wrong cache or step, or an array among the options
        replay = None
    if (
        replay
        and not (cache._watched and cache._has_moved())
        and (result := replay(operands + cache._arrays + options)) is not False
    ):
        return result
    context = (() if cache is ABSENT else (cache,)) + (() if step is ABSENT else (step,))
    outcome = operation(*operands + options + context)
    if outcome.record and _IMMUTABLE.issuperset(map(type, options)) and not _has_host_tensor(operands):
        replay = outcome.record(outcome.operands + cache._arrays + options, outcome.written, outcome.rule)
        if replay:
            step._memo.keep((operation, cache._signature, options), outcome.adapt(replay) if outcome.adapt else replay)
    return outcome.result


def _has_host_tensor(operands: tuple[Any, ...]) -> bool:
    """The CPU's replays take no torch tensor, so recording one would only waste time."""
    return any(getattr(each, "is_cpu", False) for each in operands if type(each) is not np.ndarray)
