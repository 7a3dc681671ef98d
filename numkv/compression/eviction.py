"""Eviction: a policy that keeps the tokens with the best scores, within a budget for each head or each layer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from numkv.checks.scalars import as_float, as_size
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.interop.views import as_array, is_array, on_host


def as_scores(arg: str, name: str, given: Any, shape: tuple[int, int] | None = None) -> np.ndarray:
    """A private float64 `[G, L]` on the host, with no NaN."""
    try:
        scores = on_host(as_array(name, given)) if is_array(given) else np.asarray(given)
    except ValueError:
        scores = np.asarray(None)
    if scores.dtype.kind not in "biuf" and "float" not in scores.dtype.name:
        raise DTypeError(arg, f"{name} is a {type(given).__name__}, but must be an array of real numbers")
    if scores.ndim != 2 or shape not in (None, scores.shape):
        wanted = "[KV heads, tokens]" if shape is None else f"[{shape[0]} KV heads, {shape[1]} tokens]"
        raise ShapeError(arg, f"{name} has shape {scores.shape}, but must be {wanted}")
    return np.fmax(scores.astype(np.float64), -np.inf)


def best(scores: np.ndarray, count: int, *ties: np.ndarray) -> np.ndarray:
    """Whether each of a vector's scores is among the `count` highest.

    Among equal ones the least in `ties` wins, and then the earlier one.
    """
    if not 0 < count < len(scores):
        return np.full(len(scores), count > 0)
    least = np.partition(scores, len(scores) - count)[len(scores) - count]
    chosen, equal = scores > least, np.flatnonzero(scores == least)
    for each in ties:
        equal = equal[np.argsort(each[equal], kind="stable")]
    chosen[equal[: count - np.count_nonzero(chosen)]] = True
    return chosen


@dataclass(frozen=True)
class Eviction:
    """Keep `budget` tokens for each head, by the scores of `scorer`. It is a policy, for `compression=`.

    `budget` is a number, or a list with one for each of the model's layers. Each head keeps the scorer's last `window`
    tokens, and its own best up to `int(guaranteed * budget)` in all. The layer's other places go to the best remaining
    scores in any head, so that heads hold unequally many: 0.2 is AdaKV.

    It runs when the prompt is complete. With `slack`, it also runs whenever a step leaves a layer with more than
    `budget + slack` tokens for each head, so that memory is bounded at any length.

    A scorer has a `window`, which is how many of the last queries it wants, and `score(query, key, context)`, which
    returns `[G, L]`. Among equal scores the earlier token wins, and then the lower head. NaN is the lowest score.

    >>> policy = Eviction(KeyDiff(), 1024, guaranteed=0.2, slack=128)
    """

    scorer: Any
    budget: int | tuple[int, ...]
    _: KW_ONLY
    guaranteed: float = 1.0
    slack: int | None = None

    def __post_init__(self) -> None:
        scorer, checked = self.scorer, vars(self)
        if isinstance(scorer, type) or not hasattr(scorer, "window") or not callable(getattr(scorer, "score", None)):
            wanted = "an object with `window` and `score(query, key, context)`, such as KeyDiff()"
            raise DTypeError("scorer", f"scorer is {scorer!r}, but must be {wanted}")
        try:
            window = as_size("scorer.window", scorer.window, least=0)
        except InvalidArgumentError as error:
            raise type(error)("scorer", error.reason) from None
        is_list = isinstance(self.budget, list | tuple | range) or getattr(self.budget, "ndim", 0) == 1
        budgets = tuple(as_size("budget", each) for each in (self.budget if is_list else [self.budget]))  # type: ignore[union-attr]
        if min(budgets, default=0) < max(window, 1):
            raise BoundsError(
                "budget", f"budget is {self.budget}, but must hold the scorer's window of {window} tokens"
            )
        checked["budget"], checked["guaranteed"] = (
            budgets if is_list else budgets[0],
            as_float("guaranteed", self.guaranteed),
        )
        if not 0 <= self.guaranteed <= 1:
            raise BoundsError("guaranteed", f"guaranteed is {self.guaranteed}, but must be from 0 to 1")
        checked["slack"] = None if self.slack is None else as_size("slack", self.slack, least=0)

    @property
    def window(self) -> int:
        """The scorer's."""
        return int(self.scorer.window)

    def choose(self, scores: Any, layer: int = 0) -> list[np.ndarray]:
        """The ascending indices that each head of a layer would keep, given `scores` `[G, L]`, as `keep` takes them.

        >>> policy = Eviction(KeyDiff(), 2, guaranteed=0.5)
        >>> [each.tolist() for each in policy.choose([[9, 8, 7], [1, 3, 2]])]
        [[0, 1, 2], [1]]
        """
        scores, layer = as_scores("scores", "scores", scores), as_size("layer", layer, least=0)
        if isinstance(self.budget, tuple) and layer >= len(self.budget):
            raise BoundsError("layer", f"layer is {layer}, but there are budgets for {len(self.budget)} layers")
        budget = self.budget[layer] if isinstance(self.budget, tuple) else self.budget
        return self._kept(list(scores), [np.arange(scores.shape[1])] * len(scores), budget, self.window)

    def _kept(
        self, scores: Sequence[np.ndarray], positions: Sequence[np.ndarray], budget: int, last: int
    ) -> list[np.ndarray]:
        """Each head's ascending indices, with its `last` tokens."""
        own, chosen = max(int(self.guaranteed * budget), last), []
        for each in scores:
            older = max(len(each) - last, 0)
            chosen.append(np.append(best(each[:older], own - last), np.ones(len(each) - older, bool)))
        if (places := budget * len(scores) - sum(map(np.count_nonzero, chosen))) > 0:
            every, score, position = (np.concatenate(each) for each in (chosen, scores, positions))
            others = np.flatnonzero(~every)
            every[others] = best(score[others], places, position[others])
            chosen = np.split(every, np.cumsum(list(map(len, scores)))[:-1])
        return list(map(np.flatnonzero, chosen))
