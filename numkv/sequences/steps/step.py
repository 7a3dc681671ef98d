"""A step: new tokens for some sequences, through every layer, as one transaction."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from numkv.checks.arrays import check_apart
from numkv.checks.indices import describe_range
from numkv.checks.scalars import as_integer
from numkv.compression.policies import read_only
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.core.operands import Array
from numkv.interop.views import as_array
from numkv.ops.attention import attention_mass, paged_attention
from numkv.ops.write import write_kv
from numkv.paged.batch import Batch, Once
from numkv.sequences.blocks.groups import Group
from numkv.sequences.blocks.record import TOKEN, Record
from numkv.sequences.manager import Manager, Tokens, Trees
from numkv.sequences.moving.compaction import compacted
from numkv.sequences.moving.rewrite import Rewrite
from numkv.sequences.reserving.allocation import as_append
from numkv.sequences.reserving.reservation import Reservation
from numkv.sequences.steps import outliers
from numkv.sequences.steps.masks import changed_by
from numkv.sequences.steps.runs import Runs, plain_batch
from numkv.sequences.steps.selection import Selector

Arrays = dict[str, Array]


def as_layer(given: Any, manager: Manager) -> int:
    layer, layers = as_integer("layer", given), len(manager.layout.layers)
    if not 0 <= layer < layers:
        raise BoundsError("layer", f"layer is {layer}, but {describe_range('the cache', 'layers', layers)}")
    return layer


def refuse_layer(layer: int, manager: Manager, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError("layer", f"layer is {layer}, but that is {manager.layout.layers[layer]}, {reason}")


class _WatchedExit:
    """An `__exit__` that lets its step see when the `with` statement is gone.

    KeyboardInterrupt can arrive before the first line of `__exit__`, where no `try` catches it, and the step would
    then stay open for ever. But only the `with` statement holds the callable made here, and drops it as it unwinds.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, step: "Step | None", owner: type | None = None) -> Callable[..., None]:
        if step is None:
            return self._method
        bound = functools.partial(self._method, step)
        step._exit = weakref.ref(bound)
        return bound


def _is_abandoned(step_ref: "weakref.ref[Step]", keeper: Callable[[], Any], forks: int) -> bool:
    step = step_ref()
    return step is None or step._ended or keeper() is None or step._journal.forks != forks


def _check_out(out: Any, device: str, **written: Any) -> None:
    """`paged_attention` checks `out` against the other arguments, but never sees these."""
    arrays = {arg: as_array(arg, given, device) for arg, given in written.items() if given is not None}
    check_apart("out", as_array("out", out, device), arrays)


class Step:
    """What `KVCache.step` returns. It counts only if its `with` block ends normally with every layer done."""

    _positions: np.ndarray | None = None
    _reservation: Reservation | None = None
    _selector: Selector | None = None
    _entered = _ended = _checks_keys = False

    def __init__(self, manager: Manager, tokens: Tokens, trees: Trees) -> None:
        self._appends = manager.look(manager.check_step, tokens, trees)
        self._manager, self._tokens, self._trees, self._journal = manager, tokens, trees, manager.journal
        self._caches, self._unattended = manager.memory.caches, manager.routes.copy()
        self._masked: dict[Hashable, None] = {}
        self._accepted: dict[Hashable, np.ndarray] = {}
        self._exit: Callable[[], Any] = type(None)
        self._states: dict[tuple[int, Hashable], tuple[Arrays, Arrays]] = {}

    def __enter__(self) -> Self:
        with self._journal.lock:
            if self._reservation is not None or self._ended:
                raise InvalidArgumentError("step", "step was entered before: ask the cache for a new one")
            # An ExitStack takes no `_exit`. The reference is weak even here, since a traceback keeps this frame.
            keeper = self._exit if self._exit() else weakref.ref(self)
            is_abandoned = functools.partial(_is_abandoned, weakref.ref(self), keeper, self._journal.forks)
            try:
                self._manager.atomically(self._open, is_abandoned)
                return self
            except BaseException:
                self._ended = self._reservation is not None
                raise

    def _open(self, is_abandoned: Callable[[], bool]) -> None:
        manager = self._manager
        self._appends = appends = manager.recheck_step(self._tokens, self._trees, self._appends)
        self._reservation = reservation = manager.reserve(appends[:], is_abandoned)
        self._counts = [each.added for each in appends]
        self._find_blocks(reservation)
        if (
            manager.compression is not None
            and (selector := Selector(manager.compression, manager, reservation)).watched
        ):
            self._selector = selector
        self._checks_keys = not manager.has_warned and any(each.record.prompt_end for each in appends)
        self._entered = True

    def _find_blocks(self, reservation: Reservation) -> None:
        """Again after blocks have moved, as they may to make room for a sequence that is loaded meanwhile."""
        groups = self._manager.groups
        self._batches: list[Batch | None] = [plain_batch(reservation, group, self._counts) for group in groups]
        self._runs_by_group: dict[Group, Runs] = {}
        self._moves = self._manager.pool.moves

    def _runs(self, group: Group) -> Runs:
        if group not in self._runs_by_group:
            self._runs_by_group[group] = Runs(self._manager, self._check_entered(), group)
        return self._runs_by_group[group]

    @Once
    def _numbers(self) -> dict[Hashable, int]:
        return {seq: number for number, seq in enumerate(self._tokens)}

    def _number(self, seq: Hashable) -> int:
        if not self._manager.has(seq) or (number := self._numbers.get(seq)) is None:
            raise InvalidArgumentError("seq", f"seq is {seq!r}, but the step has no such sequence")
        return number

    @_WatchedExit
    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._journal.lock:
            try:
                if error_type is None:
                    if self._trees:
                        self._follow_paths()
                    self._manager.atomically(self._commit)
            finally:
                self._ended, self._selector, self._runs_by_group = True, None, {}
                if self._manager.open is self._reservation:
                    self._manager.atomically(self._manager.tidy)
                for _, after in self._states.values():
                    for array in after.values():
                        if type(array) is np.ndarray:
                            array.flags.writeable = False

    def _follow_paths(self) -> None:
        """This changes only the step's own blocks. It may call a policy, which may call the cache."""
        manager, reservation = self._manager, self._check_complete()
        for seq, path in self._accepted.items():
            number, tokens = self._numbers[seq], np.frombuffer(self._tokens[seq], TOKEN)[path].tobytes()
            append = as_append(seq, self._appends[number].record, tokens)
            reservation.accept(number, append, path, manager.groups, manager.memory, manager.recent)
            if self._selector is not None:
                self._selector.follow(number, path)

    def _commit(self) -> None:
        manager, reservation = self._manager, self._check_complete()
        records = manager.stepped(reservation, self._masked)
        if self._selector is None:
            manager.commit(reservation, records)
        else:
            self._commit_with_policy(reservation, records, self._selector)

    def _commit_with_policy(self, reservation: Reservation, records: list[Record], selector: Selector) -> None:
        manager, changes, jobs = self._manager, {}, []
        for number, (seq, queries, choice) in selector.outcomes().items():
            records[number] = records[number]._replace(queries=queries)
            if choice is not None:
                changes[seq], own = compacted(manager, seq, records[number], choice)
                jobs += own
        self._journal.assign(manager.pool, "promised", 0)
        chores = Rewrite(manager, jobs, is_reserved=True).chores if jobs else []
        manager.commit(reservation, records)
        for seq, fields in changes.items():  # only now, so that the whole prompt has been offered as a prefix
            self._journal.put(manager.records, seq, manager.records[seq]._replace(**fields))
        manager.finish(chores)

    def _check_complete(self) -> Reservation:
        reservation, recurrent = self._check_open(), self._manager.layout.state_starts
        if self._unattended:
            skipped = min(self._unattended)
            raise InvalidArgumentError("layer", f"layer {skipped} was not attended, so the step does not count")
        if len(self._states) < len(recurrent) * len(self._counts):
            layer, seq = next((at, seq) for at in recurrent for seq in self._tokens if (at, seq) not in self._states)
            raise InvalidArgumentError(
                "layer", f"layer {layer} got no new state for {seq!r}, so the step does not count"
            )
        if len(self._accepted) < len(self._trees):
            seq = next(seq for seq in self._trees if seq not in self._accepted)
            raise InvalidArgumentError("parents", f"the tree of {seq!r} got no accept, so the step does not count")
        return reservation

    def _check_entered(self) -> Reservation:
        if not self._entered or self._reservation is None:
            raise InvalidArgumentError("step", "step has not been entered: use it in a `with` statement")
        return self._reservation

    def _check_open(self) -> Reservation:
        reservation = self._check_entered()
        if self._ended or self._manager.open is not reservation:
            raise InvalidArgumentError(
                "step", "step is closed, or was entered before a fork: ask the cache for a new one"
            )
        if self._moves != self._manager.pool.moves:
            self._find_blocks(reservation)
        return reservation

    @property
    def positions(self) -> np.ndarray:
        """`[T]`: each token's position, which counts all the tokens that its sequence has seen, held or not.

        In a tree they go by depth.
        """
        if self._positions is None:
            self._check_entered()
            positions = np.array([each.record.length for each in self._appends], np.int64)
            if sum(self._counts) > len(positions):
                depths = [np.arange(each.added) if each.tree is None else each.tree.depths for each in self._appends]
                positions = positions.repeat(self._counts) + np.concatenate(depths)
            positions.flags.writeable = False
            self._positions = positions
        return self._positions.view()

    @property
    def last_token_indices(self) -> np.ndarray:
        """`[B]`: where each sequence's last token is among the T."""
        self._check_entered()
        return np.array(self._counts, np.int64).cumsum() - 1

    @Once
    def _compacted(self) -> list[Hashable]:
        return [each.seq for each in self._appends if each.record.compacted_at]

    def _route(self, given: Any) -> tuple[int, int, Group]:
        """The layer, the layer whose keys it reads, and that one's group."""
        layer = as_layer(given, self._manager)
        if layer not in self._manager.routes:
            raise refuse_layer(layer, self._manager, "which does not attend")
        return layer, *self._manager.routes[layer]

    def _restrict(self, group: Group, options: dict[str, Any]) -> None:
        """Apply the layer's window, and refuse options that need tokens or distances which are gone."""
        if self._trees and options.get("alibi_slopes") is not None:
            raise InvalidArgumentError("alibi_slopes", "alibi_slopes is given, but the step has a tree of tokens")
        if group.window is not None:
            if (window := options.get("sliding_window")) is None:
                options["sliding_window"] = group.window
            elif as_integer("sliding_window", window) > group.window:
                reason = f"sliding_window is {window}, but the layer keeps a window of only {group.window} tokens"
                raise BoundsError("sliding_window", reason)
            return
        for arg in "sliding_window", "alibi_slopes":
            if options.get(arg) is not None and self._compacted:
                reason = f"sequence {self._compacted[0]!r} was compacted, so its keys are no longer evenly spaced"
                raise InvalidArgumentError(arg, f"{arg} is given, but {reason}")

    def _check_shared(self, layer: int, source: int, key: Any, value: Any) -> None:
        for arg, given in ("key", key), ("value", value):
            if given is not None:
                raise InvalidArgumentError(arg, f"{arg} is given, but layer {layer} shares those of layer {source}")
        if source in self._unattended:
            raise InvalidArgumentError("layer", f"layer is {layer}, but its source, layer {source}, must attend first")

    def attend(self, layer: int, query: Any, key: Any = None, value: Any = None, **options: Any) -> Any:
        """Store `key` `[T, G, D]` and `value` `[T, G, Dv]`, and attend with `query` `[T, H, D]`. Returns `[T, H, Dv]`.

        The options are `paged_attention`'s; a mask has a column for each token that the layer holds, the new ones
        included. A latent layer takes no `value`. A `SharedLayer` takes only the query, after its source has
        attended. A call that raises may be made again.
        """
        with self._journal.lock:
            # A small layer takes microseconds, so the usual call passes all these checks without calling anything.
            manager = self._manager
            if (
                self._ended
                or not self._entered
                or manager.open is not self._reservation
                or self._moves != manager.pool.moves
            ):
                self._check_open()
            if type(layer) is not int or layer not in self._unattended:
                layer = self._route(layer)[0]
                if layer not in self._unattended:
                    raise InvalidArgumentError("layer", f"layer is {layer}, but this step has already written it")
            source, group = self._unattended[layer]
            caches, batch = self._caches[source], self._batches[group.number]
            if options or group.window is not None:
                self._restrict(group, options)
                if options.get("out") is not None:
                    _check_out(options["out"], caches.exact.device, key=key, value=value)
            if source != layer:
                self._check_shared(layer, source, key, value)
            elif batch is None or self._checks_keys:
                self._write(layer, group, key, value)
            else:
                write_kv(key, value, caches.exact, batch)  # to slots that nothing else reads until the step commits
            if self._selector is not None and group.window is None and source == layer:
                self._selector.observe(layer, query, self._runs(group), options)  # its failure must leave `out` alone
            if batch is None:
                result = self._runs(group).attend(source, query, options)
            elif options:
                result = paged_attention(query, caches.both, batch, **options)
            else:
                result = paged_attention(query, caches.both, batch)
            if options and (options.get("mask") is not None or not options.get("causal", True)):
                self._masked |= changed_by(options, self._appends, group, self._masked)
            del self._unattended[layer]
            return result

    def _write(self, layer: int, group: Group, key: Any, value: Any) -> None:
        manager, caches, batch = self._manager, self._caches[layer], self._batches[group.number]
        if batch is None:
            self._runs(group).write(layer, key, value)
        else:
            write_kv(key, value, caches.exact, batch)
        if self._checks_keys and (warning := outliers.advice(key, layer, caches, self._appends)):
            manager.has_warned, self._checks_keys = True, False
            outliers.warn(warning)

    def _written(self, layer: Any) -> tuple[int, Group]:
        """The layer whose keys this one reads, which must have stored them, and its group."""
        self._check_open()
        layer, source, group = self._route(layer)
        if source in self._unattended:
            raise InvalidArgumentError("layer", f"layer is {layer}, but its keys are not written: attend first")
        return source, group

    def attention_mass(self, layer: int, query: Any, **options: Any) -> Any:
        """`numkv.attention_mass` in a layer that has been attended: float32 `[B, G, most tokens held]`."""
        with self._journal.lock:
            source, group = self._written(layer)
            self._restrict(group, options)
            if (batch := self._batches[group.number]) is None:
                return self._runs(group).attention_mass(source, query, options)
            return attention_mass(query, self._caches[source].both, batch, **options)

    def accept(self, seq: Hashable, last: int | None) -> None:
        """Of a tree, keep only its token `last` and that one's ancestors; for None, no token. Each tree needs one call.

        Once the step has ended, the sequence is as if only that path had been stepped.
        """
        with self._journal.lock:
            self._check_open()
            append = self._appends[self._number(seq)]
            if append.tree is None or seq in self._accepted:
                reason = "the step has no parents for it" if append.tree is None else "its path has been accepted"
                raise InvalidArgumentError("seq", f"seq is {seq!r}, but {reason}")
            if last is not None and not 0 <= (last := as_integer("last", last)) < append.added:
                raise BoundsError("last", f"last is {last}, but {describe_range('the tree', 'tokens', append.added)}")
            self._accepted[seq] = append.tree.path(last)

    def state(self, layer: int, seq: Hashable) -> tuple[dict[str, Any], dict[str, Any]]:
        """A recurrent layer's arrays for one sequence, by name: `(before, after)`.

        `before` is read-only: the state after the sequence's last step, or zeros. Fill all of `after`, which starts
        out with any values, and becomes the state if this step commits. Both are views of the cache's memory, and
        may be used only until the step ends.
        """
        with self._journal.lock:
            reservation, manager = self._check_open(), self._manager
            if (layer := as_layer(layer, manager)) not in manager.layout.state_starts or manager.states is None:
                raise refuse_layer(layer, manager, "which has no state")
            number = self._number(seq)
            if (layer, seq) not in self._states:
                places, current = manager.states.blocks.places, reservation.appends[number].record.recurrence.current
                before = manager.memory.state(layer, None if current is None else places.item(current))
                after = manager.memory.state(layer, places.item(reservation.taken[-1][number]))
                self._states[layer, seq] = {name: read_only(array) for name, array in before.items()}, after
            before, after = self._states[layer, seq]
            return before.copy(), after.copy()

    def __repr__(self) -> str:
        state = "closed" if self._ended else "open" if self._entered else "not entered"
        layers = f"{len(self._manager.routes) - len(self._unattended)} of {len(self._manager.routes)} layers attended"
        return f"<Step: {len(self._tokens)} sequences, {layers}, {state}>"
