"""A step: new tokens for some sequences, through every layer, as one transaction."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from numkv.checks.arrays import check_apart
from numkv.checks.indices import describe_range
from numkv.checks.scalars import as_integer
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.core.operands import Array
from numkv.interop.views import as_array
from numkv.ops.attention import attention_mass, paged_attention
from numkv.ops.write import write_kv
from numkv.paged.batch import Batch, Once
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.compaction import compact
from numkv.sequences.groups import Group
from numkv.sequences.manager import Manager, Reservation
from numkv.sequences.selection import Selector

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


def batch_of(reservation: Reservation, group: Group, queries: list[int]) -> Batch:
    """Its positions count held tokens. Windows and ALiBi depend only on distances, which releasing blocks keeps."""
    tables, widths, lengths = [], [], []
    for (_, record, _, added), holdings in zip(reservation.appends, reservation.holdings.values(), strict=True):
        blocks, dropped = holdings[group.number]
        tables.append(blocks)
        widths.append(len(blocks))
        lengths.append(record.length + added - dropped)
    places = group.blocks.places[tables[0] if len(tables) == 1 else np.concatenate([NO_BLOCKS, *tables])]
    return Batch._trusted(places, widths, lengths, queries, group.block_size)


def _check_out(out: Any, device: str, **written: Any) -> None:
    """`paged_attention` checks `out` against the other arguments, but never sees these."""
    arrays = {arg: as_array(arg, given, device) for arg, given in written.items() if given is not None}
    check_apart("out", as_array("out", out, device), arrays)


class Step:
    """What `KVCache.step` returns. It counts only if its `with` block ends normally with every layer done."""

    _positions: np.ndarray | None = None
    _reservation: Reservation | None = None
    _selector: Selector | None = None
    _entered = _ended = _masked = False

    def __init__(self, manager: Manager, tokens: dict[Hashable, bytes]) -> None:
        self._appends = manager.look(manager.check_step, tokens)
        self._manager, self._tokens, self._journal = manager, tokens, manager.journal
        self._caches, self._unattended = manager.memory.caches, manager.routes.copy()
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
        self._appends = appends = manager.recheck_step(self._tokens, self._appends)
        self._reservation = reservation = manager.reserve(appends, is_abandoned)
        self._counts = [each.added for each in appends]
        self._find_blocks(reservation)
        if (
            manager.compression is not None
            and (selector := Selector(manager.compression, manager, reservation)).watched
        ):
            self._selector = selector
        if manager.states is not None:
            self._numbers = {seq: number for number, seq in enumerate(reservation.holdings)}
        self._entered = True

    def _find_blocks(self, reservation: Reservation) -> None:
        """Again after blocks have moved, as they may to make room for a sequence that is loaded meanwhile."""
        self._batches = [batch_of(reservation, group, self._counts) for group in self._manager.groups]
        self._moves = self._manager.pool.moves

    @_WatchedExit
    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._journal.lock:
            try:
                if error_type is None:
                    self._manager.atomically(self._commit)
            finally:
                self._ended = True
                if self._manager.open is self._reservation:
                    self._manager.atomically(self._manager.tidy)
                for _, after in self._states.values():
                    for array in after.values():
                        if type(array) is np.ndarray:
                            array.flags.writeable = False

    def _commit(self) -> None:
        reservation, selector = self._check_complete(), self._selector
        self._manager.commit(reservation, self._masked, {} if selector is None else selector.queries())
        for seq, kept in () if selector is None else selector.selections.items():
            compact(self._manager, seq, kept)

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
        """`[T]`: each token's position, which counts all the tokens that its sequence has seen, held or not."""
        if self._positions is None:
            positions = np.array([each.record.length for each in self._check_entered().appends], np.int64)
            if (tokens := sum(self._counts)) > len(positions):
                counts = np.array(self._counts)
                positions = (positions - (counts.cumsum() - counts)).repeat(counts) + np.arange(tokens)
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
        if group.window is not None:
            if (window := options.get("sliding_window")) is None:
                options["sliding_window"] = group.window
            elif as_integer("sliding_window", window) > group.window:
                reason = f"sliding_window is {window}, but the layer keeps a window of only {group.window} tokens"
                raise BoundsError("sliding_window", reason)
            return
        for arg in "sliding_window", "alibi_slopes":
            if options.get(arg) is not None and self._compacted:
                reason = f"sequence {self._compacted[0]!r} was compacted, and its keys' positions are not kept"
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
            cache, batch = self._caches[source], self._batches[group.number]
            if options or group.window is not None:
                self._restrict(group, options)
                if options.get("out") is not None:
                    _check_out(options["out"], cache.device, key=key, value=value)
            if source != layer:
                self._check_shared(layer, source, key, value)
            else:
                write_kv(key, value, cache, batch)  # to slots that nothing else reads until the step commits
                if self._selector is not None and group.window is None:
                    self._selector.observe(layer, query, batch, options)  # first: its failure must leave `out` alone
            if options:
                result = paged_attention(query, cache, batch, **options)
                self._masked |= options.get("mask") is not None or not options.get("causal", True)
            else:
                result = paged_attention(query, cache, batch)
            del self._unattended[layer]
            return result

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
            return attention_mass(query, self._caches[source], self._batches[group.number], **options)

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
            if not manager.has(seq) or (number := self._numbers.get(seq)) is None:
                raise InvalidArgumentError("seq", f"seq is {seq!r}, but the step has no such sequence")
            if (layer, seq) not in self._states:
                places, current = manager.states.blocks.places, reservation.appends[number].record.recurrence.current
                before = manager.memory.state(layer, None if current is None else places.item(current))
                after = manager.memory.state(layer, places.item(reservation.taken[-1][number]))
                self._states[layer, seq] = {name: _read_only(array) for name, array in before.items()}, after
            before, after = self._states[layer, seq]
            return before.copy(), after.copy()

    def __repr__(self) -> str:
        state = "closed" if self._ended else "open" if self._entered else "not entered"
        layers = f"{len(self._manager.routes) - len(self._unattended)} of {len(self._manager.routes)} layers attended"
        return f"<Step: {len(self._tokens)} sequences, {layers}, {state}>"


def _read_only(array: Array) -> Array:
    if type(array) is not np.ndarray:
        return np.broadcast_to(array, array.shape)
    array.flags.writeable = False
    return array
