"""Calls that repeat one that passed its checks, as a model's layers do. Each back end has a `replay` module."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

Replay = Callable[[tuple[Any, ...]], Any]  # runs on these operands, or does nothing and returns False
_MOST_KEPT = 64


class SlotRule(NamedTuple):
    """The last operand is a caller's slots, one for each of `tokens`, in a cache that has `slots`."""

    tokens: int
    slots: int
    pad_slot: int | None = None


class Recorder(Protocol):
    """What a back end may return from a call."""

    def __call__(self, operands: tuple[Any, ...], written: range, rule: SlotRule | None = None) -> Replay | None:
        """`operands` are the checked arrays that the call's rows view; `written` numbers its destinations."""


def decline(operands: tuple[Any, ...]) -> bool:
    return False


class Replays(dict[Hashable, Replay]):
    """By all that a call depends on beside its operands. Options in a key need exact types: 1 == 1.0 == True."""

    def __missing__(self, key: Hashable) -> Replay:
        return decline

    def keep(self, key: Hashable, replay: Replay | None) -> None:
        if replay:
            if len(self) >= _MOST_KEPT:
                self.clear()
            self[key] = replay
