"""Checking a call once. A model's layers repeat it on other arrays, and the back end then replays it in a microsecond.

An operation gets its arguments only through `run`, which compares every one of them with the call that passed.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_integers
from numkv.core.backend import HOST
from numkv.core.errors import NumKVError
from numkv.core.formats import Format
from numkv.core.log import logger, muted
from numkv.core.memo import Memo, keep
from numkv.core.operands import Array
from numkv.core.replays import Recorder, Replay, SlotRule
from numkv.interop.torch_tensors import is_tensor
from numkv.interop.views import as_array

_IMMUTABLE = {type(None), bool, int, float, str, Format}
_MOST_REPLAYS = 4  # for one key: queries and keys, or unlike layers, take turns


class Outcome(NamedTuple):
    """What an operation did. Without `record` it is not replayed.

    `operands` are the arrays as they were checked. `written` numbers the destinations among those and, after them,
    the cache's. If the first of those is an `out` that callers may leave out, `new_result` makes one.
    """

    result: Any = None
    record: Recorder | None = None
    operands: tuple[Any, ...] = ()
    written: range = range(0)
    rule: SlotRule | None = None
    new_result: Callable[[], Array] | None = None


class _Absent:
    """Stands for the cache or the step of a call that has none."""

    def __init__(self) -> None:
        self._arrays, self._signature, self._watched = (), None, None
        self._memo: Memo = {}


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
    of the same types, and the very same `step`: a `Batch` or its `Sequences`. While launches are logged,
    nothing is.
    """
    try:
        replays = step._memo.get((operation, cache._signature, options), ())
    except (AttributeError, TypeError):  # a wrong cache or step, or an array among the options
        replays = ()
    if replays and (muted or not logger.isEnabledFor(logging.DEBUG)) and not (cache._watched and cache._has_moved()):
        for replay in replays:
            if (result := replay(operands + cache._arrays + options)) is not False:
                return result
    context = (() if cache is ABSENT else (cache,)) + (() if step is ABSENT else (step,))
    outcome = operation(*operands + options + context)
    if outcome.record and _IMMUTABLE.issuperset(map(type, options)):
        replay = outcome.record(outcome.operands + cache._arrays + options, outcome.written, outcome.rule)
        if replay:
            if any(getattr(each, "is_cpu", False) for each in operands if type(each) is not np.ndarray):
                replay = _viewing_tensors(replay, len(operands))
            if outcome.new_result:
                replay = _giving_result(replay, outcome.written.start, outcome.new_result)
            keep(step._memo, (operation, cache._signature, options), (replay, *replays)[:_MOST_REPLAYS])
    return outcome.result


def _viewing_tensors(replay: Replay, operands: int) -> Replay:
    """The same replay, for torch's tensors on the host."""

    def replay_views(arguments: tuple[Any, ...]) -> Any:
        try:
            views = [as_array("", each, HOST) if is_tensor(each) else each for each in arguments[:operands]]
        except NumKVError:
            return False
        return replay((*views, *arguments[operands:]))

    return replay_views


def _giving_result(replay: Replay, at: int, new_result: Callable[[], Array]) -> Replay:
    """The same replay, which returns operand `at` if it runs, and makes one in the place of None."""

    def replay_into(arguments: tuple[Any, ...]) -> Any:
        if arguments[at] is None:
            arguments = arguments[:at] + (new_result(),) + arguments[at + 1 :]  # noqa: RUF005 - quicker than unpacking
        return replay(arguments) and arguments[at]

    return replay_into


def replayable_indices(given: list[Any]) -> Any:
    """A list of indices as an array, if that keeps its meaning."""
    if set(map(type, given)) == {int} and (exact := as_integers("indices", given)).dtype != object:
        return exact
    return given


def private_view(indices: Any) -> Any:
    """Nobody else can reshape it between its check and its recording."""
    return indices.view() if type(indices) is np.ndarray else indices
