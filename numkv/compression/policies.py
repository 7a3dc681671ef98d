"""What a cache gives a policy, which chooses the tokens that it keeps, and what it accepts from one.

A policy is any object with `window`, how many of the last queries it wants to see, and
`select(query, key, context)`, which returns ascending indices `[G, n]` with the same n in every layer.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_integers, check_range, describe_range, refuse_first
from numkv.checks.scalars import as_size
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import DTypeError, InvalidArgumentError, ShapeError
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends


@dataclass(frozen=True)
class Context:
    """What else a policy may look at: `value` is `[L, G, Dv]`, and `options` are those the layer attended with."""

    seq: Hashable
    layer: int
    value: Any
    options: Mapping[str, Any]


def check_policy(policy: Any) -> int:
    """The `window` of the policy given as `compression`. It is 0 for one that looks at no query."""
    if isinstance(policy, type) or not hasattr(policy, "window") or not callable(getattr(policy, "select", None)):
        wanted = "an object with `window` and `select(query, key, context)`, such as SnapKV()"
        raise DTypeError("compression", f"compression is {policy!r}, but must be {wanted}")
    try:
        return as_size("compression.window", policy.window, least=0)
    except InvalidArgumentError as error:
        raise type(error)("compression", error.reason) from None


class Compression(NamedTuple):
    """A checked policy, and the rules by which every cache applies it."""

    policy: Any
    window: int
    budget: int | None  # if it is known to keep that many tokens, and all of a prompt that has no more

    def is_asked(self, seen: int, held: int) -> bool:
        """When a prompt is complete. One that is shorter than the policy's window is kept whole, on any budget."""
        return seen >= self.window and (self.budget is None or held > self.budget)

    def wanted_queries(self, seen: int, prompt_end: int) -> int:
        """How many of the last queries of a sequence it will need. `prompt_end` is 0 once the prompt is complete."""
        return min(max(seen - max(prompt_end - self.window, 0), 0), self.window) if prompt_end else 0


def as_compression(policy: Any) -> Compression:
    # Another policy's `budget`, if it has one, may mean anything.
    return Compression(policy, check_policy(policy), policy.budget if type(policy) is SnapKV else None)


def select_from_copies(policy: Any, query: Array | None, key: Array, context: Context, count: int | None) -> np.ndarray:
    """The checked selection of a policy that is shown copies, since it may change them."""
    context = replace(context, value=_copy(context.value), options=dict(context.options))
    selection = policy.select(None if query is None else _copy(query), _copy(key), context)
    return check_selection(selection, key.shape[1], len(key), count)


def _copy(tokens: Array) -> Array:
    backend = backends[tokens.device]
    copy = backend.empty(tokens.shape, tokens.dtype)
    if copy.size:
        backend.scatter(tokens, tokens[..., :0], copy[None], copy[None, ..., :0], Indices(np.arange(len(tokens))))
    return copy


def check_selection(selection: Any, kv_heads: int, length: int, count: int | None = None) -> np.ndarray:
    """What a policy's `select` returned for `length` keys, as a private int64 `[kv_heads, n]` on the host.

    `count` is the n that it kept in other layers, if there have been any.
    """
    name = "compression.select()"
    try:
        indices = as_kept(name, selection, {"KV heads": kv_heads}, length)
    except InvalidArgumentError as error:
        raise type(error)("compression", error.reason) from None
    if count not in (None, kept := indices.shape[1]):
        raise ShapeError("compression", f"{name} keeps {kept} tokens, but must keep {count}, as it did before")
    return indices


def as_kept(arg: str, given: Any, axes: dict[str, int], held: int) -> np.ndarray:
    """Indices of held tokens as a private int64 array. They ascend along its last axis, which follows `axes`."""
    exact = _as_nested_integers(arg, given, len(axes) + 1)
    if exact.shape[:-1] != tuple(axes.values()):
        wanted = ", ".join(f"{size} {name}" for name, size in axes.items())
        raise ShapeError(arg, f"{arg} has shape {exact.shape}, but must be [{wanted}, tokens kept]")
    indices = check_range(arg, exact, held, describe_range("the sequence", "held tokens", held))
    if (falling := np.diff(indices, prepend=-1) <= 0).any():
        raise InvalidArgumentError(arg, refuse_first(arg, indices, falling, "they must ascend").reason)
    return indices


def _as_nested_integers(arg: str, given: Any, axes: int) -> np.ndarray:
    """An array, or lists of lists or of arrays."""
    if axes == 1 or not isinstance(given, list | tuple) or not given:
        return as_integers(arg, given)
    rows = [_as_nested_integers(arg, row, axes - 1) for row in given]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ShapeError(arg, f"{arg} has parts of shapes {sorted(shapes)}, but all must keep equally many tokens")
    return np.array(rows, np.int64 if all(np.can_cast(row.dtype, np.int64) for row in rows) else object)
