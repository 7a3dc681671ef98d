"""A step: new tokens for some sequences, through every layer, as one transaction."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from numkv.checks.arrays import check_apart
from numkv.checks.indices import describe_range
from numkv.checks.scalars import as_integer
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.interop.views import as_array
from numkv.ops.attention import attention_mass, paged_attention
from numkv.ops.write import write_kv
from numkv.paged.batch import Batch
from numkv.sequences.manager import Manager, Reservation
from numkv.sequences.record import blocks_for
from numkv.sequences.selection import Compression, Selector


def as_layer(given: Any, layers: int) -> int:
    if not 0 <= (layer := as_integer("layer", given)) < layers:
        raise BoundsError("layer", f"layer is {layer}, but {describe_range('the cache', 'layers', layers)}")
    return layer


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


def _is_abandoned(step_ref: "weakref.ref[Step]", keeper: Callable[[], Any], process: int) -> bool:
    step = step_ref()
    return step is None or step._ended or keeper() is None or os.getpid() != process


def _batch_of(reservation: Reservation, block_size: int) -> Batch:
    """Its positions count held tokens. Windows and ALiBi depend only on distances, which releasing blocks keeps."""
    counts = np.array([each.added for each in reservation.appends], np.int64)
    lengths = np.array([each.held for each in reservation.appends], np.int64)
    tables = np.full((len(counts), blocks_for(int(lengths.max(initial=0)), block_size)), -1, np.int64)
    for row, table in zip(tables, reservation.tables.values(), strict=True):
        row[: len(table)] = table
    return Batch(tables, lengths, counts, block_size=block_size)


def _check_out(out: Any, device: str, **written: Any) -> None:
    """`paged_attention` checks `out` against the other arguments, but never sees these."""
    arrays = {arg: as_array(arg, given, device) for arg, given in written.items() if given is not None}
    check_apart("out", as_array("out", out, device), arrays)


class Step:
    """What `KVCache.step` returns. It counts only if its `with` block ends normally with every layer attended."""

    def __init__(self, manager: Manager, tokens: dict[Hashable, bytes], compression: Compression | None) -> None:
        self._manager, self._tokens, self._compression = manager, tokens, compression
        self._caches, self._journal = manager.layers.caches, manager.journal
        self._exit: Callable[[], Any] = lambda: None
        self._reservation: Reservation | None = None
        self._selector: Selector | None = None
        self._unattended = dict(enumerate(self._caches))
        self._ended = self._masked = False

    def __enter__(self) -> Self:
        with self._journal.lock:
            if self._reservation is not None or self._ended:
                raise InvalidArgumentError("step", "step was entered before: ask the cache for a new one")
            # An ExitStack takes no `_exit`. The reference is weak even here, since a traceback keeps this frame.
            keeper = self._exit if self._exit() else weakref.ref(self)
            is_abandoned = functools.partial(_is_abandoned, weakref.ref(self), keeper, os.getpid())
            try:
                self._manager.atomically(self._open, is_abandoned)
                return self
            except BaseException:
                self._ended = self._reservation is not None
                raise

    def _open(self, is_abandoned: Callable[[], bool]) -> None:
        manager = self._manager
        self._reservation = reservation = manager.reserve(self._tokens, is_abandoned)
        self._batch = batch = _batch_of(reservation, manager.block_size)
        dropped = np.array([each.record.dropped for each in reservation.appends], np.int64)
        self._positions = batch.positions + np.repeat(dropped, batch.query_lens)
        self._positions.flags.writeable = False
        self._compacted = [each.seq for each in reservation.appends if each.record.compacted_at]
        if self._compression is not None:
            self._selector = Selector(self._compression, manager.layers, reservation)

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

    def _commit(self) -> None:
        reservation = self._check_open()
        if self._unattended:
            skipped = min(self._unattended)
            raise InvalidArgumentError("layer", f"layer {skipped} was not attended, so the step does not count")
        queries, selections = ({}, {}) if self._selector is None else self._selector.results()
        self._manager.commit(reservation, self._masked, queries, selections)

    def _check_entered(self) -> None:
        if not hasattr(self, "_positions"):
            raise InvalidArgumentError("step", "step has not been entered: use it in a `with` statement")

    def _check_open(self) -> Reservation:
        reservation = self._reservation
        if reservation is None or self._ended or self._manager.open is not reservation:
            self._check_entered()
            raise InvalidArgumentError(
                "step", "step is closed, or was entered before a fork: ask the cache for a new one"
            )
        return reservation

    @property
    def positions(self) -> np.ndarray:
        """`[T]`: each token's position, which counts all the tokens that its sequence has seen, held or not."""
        self._check_entered()
        return self._positions.view()

    @property
    def last_token_indices(self) -> np.ndarray:
        """`[B]`: where each sequence's last token is among the T."""
        self._check_entered()
        return self._batch.cu_seqlens_q[1:] - 1

    def _restrict(self, options: dict[str, Any]) -> None:
        """Apply the cache's window, and refuse options that need tokens or distances which are gone."""
        widest, window = self._manager.window, options.get("sliding_window")
        if widest is not None:
            if window is None:
                options["sliding_window"] = widest
            elif as_integer("sliding_window", window) > widest:
                reason = f"sliding_window is {window}, but the cache keeps a window of only {widest} tokens"
                raise BoundsError("sliding_window", reason)
        if self._compacted:
            for arg in "sliding_window", "alibi_slopes":
                if options.get(arg) is not None:
                    reason = f"sequence {self._compacted[0]!r} was compacted, and its keys' positions are not kept"
                    raise InvalidArgumentError(arg, f"{arg} is given, but {reason}")

    def attend(self, layer: int, query: Any, key: Any, value: Any = None, **options: Any) -> Any:
        """Store `key` `[T, G, D]` and `value` `[T, G, Dv]`, and attend with `query` `[T, H, D]`. Returns `[T, H, Dv]`.

        The options are `paged_attention`'s; a mask has a column for each token held, the new ones included. A latent
        cache takes no `value`. A call that raises may be made again.
        """
        with self._journal.lock:
            # A small layer takes microseconds, so the usual call passes all these checks without calling anything.
            if self._ended or self._reservation is None or self._manager.open is not self._reservation:
                self._check_open()
            if type(layer) is not int or layer not in self._unattended:
                layer = as_layer(layer, len(self._caches))
                if layer not in self._unattended:
                    raise InvalidArgumentError("layer", f"layer is {layer}, but this step has already written it")
            cache, batch = self._unattended[layer], self._batch
            if options or self._manager.window is not None:
                self._restrict(options)
                if options.get("out") is not None:
                    _check_out(options["out"], cache.device, key=key, value=value)
            write_kv(key, value, cache, batch)  # to slots that nothing else reads until the step commits
            if self._selector is not None:
                self._selector.observe(layer, query, batch, options)  # first, so that its failure leaves `out` alone
            if options:
                result = paged_attention(query, cache, batch, **options)
                self._masked |= options.get("mask") is not None or not options.get("causal", True)
            else:
                result = paged_attention(query, cache, batch)
            del self._unattended[layer]
            return result

    def attention_mass(self, layer: int, query: Any, **options: Any) -> Any:
        """`numkv.attention_mass` in a layer that has been attended: float32 `[B, G, most tokens held]`."""
        with self._journal.lock:
            self._check_open()
            layer = as_layer(layer, len(self._caches))
            if layer in self._unattended:
                raise InvalidArgumentError("layer", f"layer is {layer}, but its keys are not written: attend first")
            self._restrict(options)
            return attention_mass(query, self._caches[layer], self._batch, **options)

    def __repr__(self) -> str:
        state = "closed" if self._ended else "not entered" if self._reservation is None else "open"
        layers = f"{len(self._caches) - len(self._unattended)} of {len(self._caches)} layers attended"
        return f"<Step: {len(self._tokens)} sequences, {layers}, {state}>"
