"""What a cache gives a policy, which chooses the tokens that it keeps, and what it accepts from one.

A policy is an `Eviction`, or any object with `window`, how many of the last queries it wants to see, and
`select(query, key, context)`, which returns ascending indices `[G, n]` with the same n in every layer.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_integers, check_range, describe_range, refuse_first
from numkv.checks.scalars import as_size
from numkv.compression.eviction import Eviction, as_scores
from numkv.compression.snapkv import PER_HEAD_OPTIONS, SnapKV, per_head
from numkv.core.errors import DTypeError, InvalidArgumentError, ShapeError
from numkv.core.operands import Array, Indices
from numkv.dispatch import backends


@dataclass(frozen=True)
class Context:
    """What else a policy may look at: `value` is `[L, G, Dv]`, and `options` are those the layer attended with.

    `positions` `[G, L]` are the keys'. If heads hold unequally many, each is shown alone, and `head` says which.
    """

    seq: Hashable
    layer: int
    value: Any
    options: Mapping[str, Any]
    positions: Any = None
    head: int | None = None


class Shown(NamedTuple):
    """A policy's arguments."""

    query: Array | None
    key: Array
    context: Context

    def of_head(self, head: int | None, heads: int) -> "Shown":
        """With the queries and options of the one KV head whose keys it has."""
        if head is None or self.query is None:
            return self
        count, options = self.query.shape[1], dict(self.context.options)
        own = slice(head * count // heads, (head + 1) * count // heads)
        for name in PER_HEAD_OPTIONS:
            if options.get(name) is not None:
                options[name] = per_head(name, options[name], count)[own]
        return Shown(self.query[:, own], self.key, replace(self.context, options=options, head=head))

    def each(self, change: Any) -> "Shown":
        """With every array of tokens changed."""
        context = replace(self.context, value=change(self.context.value))
        return Shown(None if self.query is None else change(self.query), change(self.key), context)


def read_only(array: Array) -> Array:
    return np.broadcast_to(array, array.shape)


def copy_of(tokens: Array) -> Array:
    backend = backends[tokens.device]
    copy = backend.empty(tokens.shape, tokens.dtype)
    if copy.size:
        backend.scatter(tokens, tokens[..., :0], copy[None], copy[None, ..., :0], Indices(np.arange(len(tokens))))
    return copy


def check_policy(policy: Any) -> int:
    """The `window` of the policy given as `compression`. It is 0 for one that looks at no query."""
    selects = callable(getattr(policy, "select", None)) and hasattr(policy, "window") and not isinstance(policy, type)
    if not selects and not isinstance(policy, Eviction):
        wanted = "an Eviction, or an object with `window` and `select(query, key, context)`, such as SnapKV()"
        raise DTypeError("compression", f"compression is {policy!r}, but must be {wanted}")
    try:
        return as_size("compression.window", policy.window, least=0)
    except InvalidArgumentError as error:
        raise type(error)("compression", error.reason) from None


class Compression(NamedTuple):
    """A checked policy, and the rules by which every cache applies it."""

    policy: Any
    window: int
    budgets: Sequence[int]  # by layer, the tokens that it keeps for each head; 0 if that is not known
    slack: int | None = None
    keeps_heads_equal: bool = True

    def is_asked(self, queries: int, spare: int, completes_prompt: bool) -> bool:
        """After a step that leaves `spare` tokens to the tightest budget. It waits until it can have its queries."""
        is_due = (completes_prompt and spare < 0) or (self.slack is not None and spare < -self.slack)
        return is_due and queries >= self.window

    def prompt_queries(self, seen: int, prompt_end: int) -> int:
        """How many of a sequence's last queries the end of its prompt will need. `prompt_end` is 0 once it is past."""
        return min(max(seen - max(prompt_end - self.window, 0), 0), self.window) if prompt_end else 0

    def choose(self, layer: int, shown: Iterable[Shown], rollback: int, count: int | None) -> list[np.ndarray]:
        """What each head keeps, as ascending indices. It is `shown` all heads at once, or one at a time.

        `count` is what each head of the other layers kept, if that is to be the same here.
        """
        if not isinstance(policy := self.policy, Eviction):
            chosen = ((policy.select(*each), each.key.shape) for each in shown)
            return [own for kept, (length, heads, _) in chosen for own in check_selection(kept, heads, length, count)]
        scores, positions, budget = [], [], self.budgets[layer]
        for query, key, context in (each.each(read_only) for each in shown):
            context.positions.flags.writeable = False
            given = policy.scorer.score(query, key, context)
            scores += list(as_scores("compression", "compression.scorer.score()", given, (key.shape[1], len(key))))
            positions += list(context.positions)
        return policy._kept(
            scores, positions, budget, min(max(self.window, 0 if self.slack is None else rollback), budget)
        )


def as_compression(policy: Any, layers: int) -> Compression:
    """For a model of so many layers."""
    window = check_policy(policy)
    if not isinstance(policy, Eviction):  # Another policy's `budget`, if it has one, may mean anything.
        return Compression(policy, window, [policy.budget if type(policy) is SnapKV else 0] * layers)
    budgets = policy.budget if isinstance(policy.budget, tuple) else (policy.budget,) * layers
    if len(budgets) != layers:
        raise ShapeError("compression", f"compression has {len(budgets)} budgets, but the model has {layers} layers")
    return Compression(policy, window, budgets, policy.slack, policy.guaranteed == 1)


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
    if not exact.ndim or exact.shape[:-1] != tuple(axes.values()):
        wanted = ", ".join([*(f"{size} {name}" for name, size in axes.items()), "tokens kept"])
        raise ShapeError(arg, f"{arg} has shape {exact.shape}, but must be [{wanted}]")
    indices = check_range(arg, exact, held, describe_range("the sequence", "held tokens", held))
    if (indices[..., 1:] <= indices[..., :-1]).any():
        falling = np.diff(indices, prepend=-1) <= 0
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
