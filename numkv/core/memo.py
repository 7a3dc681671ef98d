"""The one store of work that need not be done twice: plans, uploads, and calls that have passed their checks.

A key is always a function and all of that function's arguments, so no argument can be left out of one.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

_Value = TypeVar("_Value")
_MOST_KEPT = 64


Memo = dict[Hashable, Any]  # Python looks in a subclass more slowly


def keep(memo: Memo, key: Hashable, value: _Value) -> _Value:
    if len(memo) >= _MOST_KEPT:
        memo.clear()
    memo[key] = value
    return value


class Owner(Protocol):
    """A value that never changes. What is derived from it lives as long as it does."""

    _memo: Memo


def once(derive: Callable[..., _Value], owner: Owner, *args: Hashable) -> _Value:
    """`derive(owner, *args)`, computed on the first call only."""
    found = owner._memo.get(key := (derive, args))
    return keep(owner._memo, key, derive(owner, *args)) if found is None else found
