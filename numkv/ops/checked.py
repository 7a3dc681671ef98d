"""Checking a call once. A model's layers repeat it on other arrays, and the back end then replays it in a microsecond.

An operation gets its arguments only through `run`, which compares every one of them with the call that passed.
"""

import functools
import logging
from collections.abc import Callable, Sequence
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
    the cache's. If the first of those is an `out` that callers may leave out, `new_result` makes one. `check_step`
    repeats the checks that depend on the step, for a cache and another step, and gives what the back end takes of it.
    """

    result: Any = None
    record: Recorder | None = None
    operands: tuple[Any, ...] = ()
    written: range = range(0)
    rule: SlotRule | None = None
    new_result: Callable[[], Array] | None = None
    check_step: Callable[[Any, Any], Any] | None = None


class _Absent:
    """Stands for the cache or the step of a call that has none."""

    def __init__(self) -> None:
        self._arrays, self._signature, self._watched = (), None, None
        self._memo: Memo = {}


ABSENT = _Absent()
_carried: Memo = {}  # how to make a replay for a new step, from one for an earlier step


def run(
    operation: Callable[..., Outcome],
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    cache: Any = ABSENT,
    step: Any = ABSENT,
) -> Any:
    """The result of `operation(*operands, *options, cache, step)`, which checks its arguments and launches a kernel.

    To be replayed, a call needs `operands` and a `PagedCache` with the same signatures, `options` that are equal and
    of the same types, and the very same `step`: a `Batch` or its `Sequences`. Another step must first pass its own
    checks. While launches are logged, nothing is replayed.
    """
    try:
        replays = step._memo.get(key := (operation, cache._signature, options), ())
    except (AttributeError, TypeError):  # a wrong cache or step, or an array among the options
        key, replays = None, ()
    if key and (muted or not logger.isEnabledFor(logging.DEBUG)) and not (cache._watched and cache._has_moved()):
        for replay in replays:
            if (result := replay(operands + cache._arrays + options)) is not False:
                return result
        for carry in _carried.get(key, ()):
            if (replay := carry(cache, step)) and (result := replay(operands + cache._arrays + options)) is not False:
                keep(step._memo, key, (replay, *replays)[:_MOST_REPLAYS])
                return result
    context = (() if cache is ABSENT else (cache,)) + (() if step is ABSENT else (step,))
    outcome = operation(*operands + options + context)
    if outcome.record and _IMMUTABLE.issuperset(map(type, options)):
        replay = outcome.record(outcome.operands + cache._arrays + options, outcome.written, outcome.rule)
        if replay:
            has_tensors = any(getattr(each, "is_cpu", False) for each in operands if type(each) is not np.ndarray)
            adapt = functools.partial(_adapted, has_tensors * len(operands), outcome.written.start, outcome.new_result)
            keep(step._memo, key, (adapt(replay), *replays)[:_MOST_REPLAYS])
            if outcome.check_step and (carry := getattr(replay, "carry", None)):
                carry = functools.partial(_carry, outcome.check_step, carry, adapt)
                keep(_carried, key, (carry, *_carried.get(key, ()))[:_MOST_REPLAYS])
    return outcome.result


def carry_over(cache: Any, step: Any, others: Sequence[Any]) -> None:
    """Prepare other steps for the calls that `step` has had. Python is quicker at it now than after each kernel."""
    for key in [key for key in step._memo if key in _carried]:
        for other in others:
            if replay := next(filter(None, (carry(cache, other) for carry in _carried.get(key, ()))), None):
                keep(other._memo, key, (replay,))


def _adapted(viewed: int, result_at: int, new_result: Callable[[], Array] | None, replay: Replay) -> Replay:
    """A back end's replay, for operands as callers give them."""
    replay = _viewing_tensors(replay, viewed) if viewed else replay
    return _giving_result(replay, result_at, new_result) if new_result else replay


def _carry(check_step: Any, carry: Any, adapt: Callable[[Replay], Replay], cache: Any, step: Any) -> Replay | None:
    try:
        operand = check_step(cache, step)
    except NumKVError:  # the full checks will raise it, or one that comes before it
        return None
    replay = operand and carry(operand)
    return adapt(replay) if replay else None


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
