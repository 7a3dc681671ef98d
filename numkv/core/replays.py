"""How a back end repeats a call on other arrays. Each has a `replay` module, and `numkv.ops.checked` uses them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

Replay = Callable[[tuple[Any, ...]], Any]  # runs on these arguments, or does nothing and returns False


class SlotRule(NamedTuple):
    """The first argument says where `tokens` tokens go, in numbers below `stop` that may have to be `distinct`.

    It is an array with a slot for each token, or one integer: a position, with which all the slots move.
    """

    tokens: int
    stop: int
    pad_slot: int | None = None
    distinct: bool = True


class Recorder(Protocol):
    """What a back end may return from a call."""

    def __call__(self, arguments: tuple[Any, ...], written: range, rule: SlotRule | None = None) -> Replay | None:
        """Among the `arguments` are the checked arrays that the call's rows view; `written` numbers its destinations.

        The replay takes arguments with the same signatures. An array's is all that a check can know of it without
        reading its elements, and anything else's is its type.

        A replay may have an attribute `carry`, which keeps no array alive. Given another step's checked `Indices` or
        `Sequences`, with as many tokens, that returns the replay for that step, or None.
        """
