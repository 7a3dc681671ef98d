"""A cache with no budget, for adapters: its memory follows what its sequences hold.

Each layer has an array of its own, so that growing or shrinking needs room for only one more. A layer takes its heads,
their sizes and its device from the first tokens that it is given.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from numkv.checks.arrays import check_axes, check_heads_and_channels
from numkv.checks.scalars import as_integer, as_size
from numkv.core.errors import BoundsError, InvalidArgumentError, OutOfMemoryError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Indices
from numkv.interop.views import as_array
from numkv.models.footprint import Layout, blocks_for, layout_of
from numkv.models.layers import Layer, as_layers
from numkv.ops.attention import paged_attention
from numkv.ops.blocks import _stored_arrays
from numkv.ops.write import read_kv, write_kv
from numkv.paged.cache import PagedCache
from numkv.sequences import rows
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import digest_of_salt
from numkv.sequences.compaction import compact
from numkv.sequences.groups import Group
from numkv.sequences.kvcache import KVCache, _as_step_tokens, compression_for
from numkv.sequences.manager import Manager, Reservation
from numkv.sequences.memory import LAYOUT
from numkv.sequences.record import TOKEN_BYTES, Holding
from numkv.sequences.step import Step, batch_of

T = TypeVar("T")


def _like(cache: PagedCache, blocks: int) -> PagedCache:
    shape = blocks, cache.block_size, cache.num_kv_heads, cache.head_dim
    options = {name: getattr(cache, name) for name in ("dtype", "layout", "value_dim", "latent", "device")}
    return PagedCache.allocate(*shape, **options)


def _copy(source: PagedCache, target: PagedCache, sources: np.ndarray, targets: np.ndarray) -> None:
    if len(sources):
        source._backend.copy_blocks(_stored_arrays(source), _stored_arrays(target), Indices(sources), Indices(targets))


def _whole_tail(selections: Iterable[np.ndarray], length: int) -> int:
    """How many of the last tokens every head keeps."""
    return min(int((each == np.arange(length - each.shape[1], length)).all(axis=0).sum()) for each in selections)


class _Arrays:
    """A `Memory`. A layer has at least the places of its group's region, or none while it awaits its first tokens."""

    def __init__(self, layout: Layout, dtype: Any) -> None:
        self._layout, self._dtype = layout, dtype
        self.caches = {layer: self._allocate(layer, 0) for group in layout.groups for layer in group.starts}

    def _allocate(self, layer: int, blocks: int, **learnt: Any) -> PagedCache:
        declared: Any = self._layout.layers[layer]
        sizes = {name: getattr(declared, name) for name in ("num_kv_heads", "head_dim", "value_dim", "latent")}
        dtype = declared.dtype or self._dtype
        options: dict[str, Any] = sizes | {"dtype": FLOAT32.name} | learnt | ({} if dtype is None else {"dtype": dtype})
        return PagedCache.allocate(blocks, self._layout.block_size, layout=LAYOUT, **options)

    def learn(self, layer: int, blocks: int, key: Any, value: Any) -> None:
        given = {"key": as_array("key", key)}
        if not self.caches[layer].latent:
            given["value"] = as_array("value", value, given["key"].device)
        for arg, array in given.items():
            check_axes(arg, array, "[tokens, kv_heads, head_dim]", 3)
            check_heads_and_channels(arg, array)
        formats = [result_dtype(format_of(arg, array.dtype, FLOAT_FORMATS)) for arg, array in given.items()]
        _, heads, dim = given["key"].shape
        learnt = {"num_kv_heads": heads, "head_dim": dim, "dtype": (formats[0], formats[-1])}
        learnt |= {"value_dim": given["value"].shape[2]} if "value" in given else {}
        self.caches[layer] = self._allocate(layer, blocks, device=given["key"].device, **learnt)

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches.values())

    @property
    def device(self) -> str:
        return next(iter(self.caches.values())).device

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        for layer in self._layout.groups[number].starts:
            _copy(self.caches[layer], self.caches[layer], sources, targets)

    def resize(self, number: int, blocks: int, filled: int) -> None:
        """Keeping what is in the first `filled` places."""
        for layer in self._layout.groups[number].starts:
            if self.caches[layer].num_blocks not in (0, blocks):
                resized = _like(self.caches[layer], blocks)
                _copy(self.caches[layer], resized, np.arange(filled), np.arange(filled))
                self.caches[layer] = resized

    def state(self, layer: int, place: int | None) -> NoReturn:
        raise InvalidArgumentError("layer", "layer has no state: a growing cache keeps none")


class _GrowingPool(BlockPool):
    """Each class has arrays of its own, so its region starts at 0 and ends where they do."""

    def __init__(self, layout: Layout, arrays: _Arrays) -> None:
        self._arrays, self.sequences = arrays, 0
        super().__init__([size // layout.unit for size in layout.sizes], (), 2**62, 0, Journal(), arrays.copy)

    def _divide(self, demands: list[int]) -> None:
        for number, (each, demand) in enumerate(zip(self.classes, demands, strict=True)):
            if demand > each.region.ceiling:
                self._arrays.resize(number, ceiling := self.with_headroom(demand), each.region.ceiling)
                self._move(number, 0, ceiling)

    def make_room(self, counts: Sequence[int], hoped: Sequence[int] | None = None, fixed: int | None = None) -> None:
        super().make_room(counts)

    def with_headroom(self, blocks: int) -> int:
        """So that growing takes amortised constant time, and every sequence can start a block."""
        return blocks and blocks + max(blocks // 8, self.sequences)

    def oversized(self) -> list[int]:
        return [
            number
            for number, each in enumerate(self.classes)
            if each.region.ceiling > 2 * self.with_headroom(each.held) - each.held
        ]

    def shrink(self) -> None:
        for number in self.oversized():
            self._move(number, 0, ceiling := self.with_headroom(self.classes[number].held))
            self._arrays.resize(number, ceiling, ceiling)


class _GrowingManager(Manager):
    pool: _GrowingPool
    memory: _Arrays

    def atomically(self, change: Callable[..., T], *args: object) -> T:
        with self.journal.lock:
            result = super().atomically(change, *args)
            self.pool.sequences = len(self.records)
            if self.open is None and self.pool.oversized():
                with contextlib.suppress(OutOfMemoryError):  # the change is done, and the larger arrays still serve
                    self.journal.run(self.pool.shrink)
            return result


class GrowingStep(Step):
    """A step that can also be opened and ended by hand, since an adapter sees one layer at a time.

    The first step of a group of layers may hold far more than it will leave: a prompt that is compressed, or longer
    than a window. Each such layer is then *slimmed* to what stays as soon as it has attended, so only one is whole.
    """

    _manager: _GrowingManager

    def open(self) -> "GrowingStep":
        """Until `commit` or `abandon`, or until the step is dropped."""
        return self.__enter__()

    def commit(self) -> None:
        type(self).__exit__(self, None)

    def abandon(self) -> None:
        type(self).__exit__(self, InvalidArgumentError)

    def _open(self, is_abandoned: Callable[[], bool]) -> None:
        super()._open(is_abandoned)
        reservation, manager = self._check_entered(), self._manager
        self._slimmed: dict[int, PagedCache] = {}
        self._slimming: list[Group] = []
        for group, taken in zip(manager.groups, reservation.taken, strict=True):
            if len(taken) == group.blocks.held > 0 and not any(each.record.length for each in reservation.appends):
                passes = any(group.passed(Holding(), each.length - manager.rollback) for each in reservation.appends)
                selects = group.window is None and self._selector is not None and self._selector.selections
                self._slimming += [group] if passes or selects else []

    def _restrict(self, group: Group, options: dict[str, Any]) -> None:
        """A window may be wider than the layer's, to see all the step's tokens. A mask must hide what may be gone."""
        if group.window is None or options.get("sliding_window") is None:
            super()._restrict(group, options)

    def _learn(self, layer: Any, key: Any, value: Any) -> None:
        self._check_open()
        layer, source, group = self._route(layer)
        if layer == source and layer in self._unattended and not self._caches[layer].num_blocks:
            self._manager.memory.learn(layer, group.blocks.region.ceiling, key, value)

    def attend(self, layer: int, query: Any, key: Any = None, value: Any = None, **options: Any) -> Any:
        with self._journal.lock:
            if type(layer) is not int or layer not in self._caches or not self._caches[layer]._geometry.blocks:
                self._learn(layer, key, value)
            result = super().attend(layer, query, key, value, **options)
            if self._slimming:
                _, source, group = self._route(layer)
                if group in self._slimming and all(source != each for each, _ in self._unattended.values()):
                    self._slim(source, group)
            return result

    def write(self, layer: int, key: Any, value: Any = None) -> None:
        """Store a layer's new tokens in the place of `attend`, for a model that attends to what `read` gives."""
        with self._journal.lock:
            self._learn(layer, key, value)
            layer, source, group = self._route(layer)
            if layer != source or layer not in self._unattended:
                raise InvalidArgumentError("layer", f"layer is {layer}, but this step has no keys to write there")
            if self._selector is not None and group.window is None:
                raise InvalidArgumentError("compression", f"compression needs the queries of layer {layer}")
            write_kv(key, value, self._caches[layer], self._batches[group.number])
            del self._unattended[layer]

    def _written(self, layer: Any) -> tuple[int, Group]:
        source, group = super()._written(layer)
        if source in self._slimmed:
            reason = f"the prompt's keys in layer {source} are gone: declare the layers that share them"
            raise InvalidArgumentError("layer", f"layer is {layer}, but {reason}")
        return source, group

    def read(self, layer: int, seq: Hashable) -> tuple[Any, Any]:
        """`KVCache.read` with the step's tokens, once the layer has them."""
        with self._journal.lock:
            (source, group), reservation = self._written(layer), self._check_open()
            if not self._manager.has(seq) or seq not in reservation.holdings:
                raise InvalidArgumentError("seq", f"seq is {seq!r}, but the step has no such sequence")
            blocks, dropped = reservation.holdings[seq][group.number]
            length = self._manager.records[seq].length + len(self._tokens[seq]) // TOKEN_BYTES
            return read_kv(self._caches[source], group.slots(blocks, length - dropped))

    def attend_stored(self, layer: int, query: Any, query_lens: Sequence[int] | None = None, **options: Any) -> Any:
        """Attend to keys that are written, with each sequence's last `query_lens` queries. It may be repeated.

        For a `SharedLayer` it stands for `attend`.
        """
        with self._journal.lock:
            source, group = self._written(layer)
            batch = self._batches[group.number]
            if query_lens is not None and (counts := [as_size("query_lens", n, 0) for n in query_lens]) != self._counts:
                if len(counts) != len(self._counts) or any(map(int.__gt__, counts, self._counts)):
                    raise BoundsError("query_lens", f"query_lens is {counts}, but the step adds {self._counts} tokens")
                batch = batch_of(self._check_open(), group, counts)
            self._restrict(group, options)
            result = paged_attention(query, self._caches[source], batch, **options)
            self._unattended.pop(layer, None)
            return result

    def _staying(self, layer: int, group: Group) -> list[np.ndarray]:
        """For each sequence, the indices `[G or 1, n]` of the tokens that the layer will hold."""
        selections = self._selector.selections if self._selector is not None and group.window is None else {}
        return [
            selections[each.seq][layer]
            if each.seq in selections
            else np.arange(
                group.passed(Holding(), each.length - self._manager.rollback) * group.block_size, each.length
            )[None]
            for each in self._check_open().appends
        ]

    def _slim(self, layer: int, group: Group) -> None:
        """The sequences' blocks will be the first places of the new array, in order."""
        whole, size, staying = self._caches[layer], group.block_size, self._staying(layer, group)
        *starts, blocks = itertools.accumulate((blocks_for(each.shape[1], size) for each in staying), initial=0)
        slim, reservation = _like(whole, self._manager.pool.with_headroom(blocks)), self._check_open()
        for append, indices, start in zip(reservation.appends, staying, starts, strict=True):
            slots = group.slots(reservation.holdings[append.seq][group.number].blocks, append.length)[indices]
            targets = rows.rows_at(slim, start * size + np.arange(indices.shape[1]))
            rows.scatter(slim, targets, rows.gather(whole, rows.rows_at(whole, slots)))
        self._slimmed[layer] = slim
        self._caches[layer] = _like(whole, 0)

    def _commit(self) -> None:
        if not self._slimming:
            super()._commit()
            return
        reservation, manager, selector = self._check_complete(), self._manager, self._selector
        holdings = {seq: list(each) for seq, each in reservation.holdings.items()}
        for group in self._slimming:
            for layer in set(group.layers).difference(self._slimmed):
                self._slim(layer, group)
            self._adopt(group, reservation, holdings)
        slim = reservation._replace(holdings={seq: tuple(each) for seq, each in holdings.items()})
        manager.commit(slim, self._masked, {} if selector is None else selector.queries())
        for seq, kept in () if selector is None else selector.selections.items():
            if manager.full_groups[0] not in self._slimming:
                compact(manager, seq, kept)
            elif (record := manager.records[seq]).held(manager.full_groups[0].number) < record.length:
                fixed = record.length - _whole_tail(kept.values(), record.length)
                self._journal.put(manager.records, seq, record._replace(compacted_at=fixed))

    def _adopt(self, group: Group, reservation: Reservation, holdings: dict[Hashable, list[Holding]]) -> None:
        """Change a group's whole arrays and their blocks for the slimmed ones."""
        counts = [each.shape[1] for each in self._staying(group.layers[0], group)]
        group.blocks.release(reservation.taken[group.number])
        group.blocks.move_to(0, 0)
        group.blocks.move_to(0, min(self._slimmed[layer].num_blocks for layer in group.layers))
        for append, count in zip(reservation.appends, counts, strict=True):
            blocks = group.blocks.take(blocks_for(count, group.block_size))
            holdings[append.seq][group.number] = Holding(blocks, append.length - count)
        for layer in group.layers:
            self._journal.put(self._caches, layer, self._slimmed[layer])
        self._journal.assign(
            self, "_slimmed", {at: each for at, each in self._slimmed.items() if at not in group.layers}
        )


class GrowingCache(KVCache):
    """A `KVCache` that serves no prefixes, keeps no states, and can be copied and pickled while no step is open.

    Of an `AttentionLayer` it needs only the window, and whether it is latent. A layer whose format is named neither
    there nor by `dtype` takes that of its first tokens.
    """

    __reduce__ = object.__reduce__

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        dtype: Any = None,
        rollback: int = 0,
        compression: Any = None,
        block_size: int = 32,
    ) -> None:
        layout = layout_of(
            as_layers(layers), FLOAT32.name if dtype is None else dtype, as_size("block_size", block_size)
        )
        if layout.state_starts:
            raise InvalidArgumentError("layers", "layers has a state, but a growing cache keeps none")
        arrays, rollback = _Arrays(layout, dtype), as_size("rollback", rollback, least=0)
        pool, policy = _GrowingPool(layout, arrays), compression_for(layout, compression)
        self._manager = _GrowingManager(layout, arrays, pool, rollback, False, policy)
        self._atomically = self._manager.atomically

    def __getstate__(self) -> dict[str, Any]:
        if self._atomically(getattr, self._manager, "open") is not None:
            raise InvalidArgumentError("step", "step is open, so the cache cannot be copied or pickled")
        return vars(self)

    def __repr__(self) -> str:
        return f"<GrowingCache: {len(self._manager.records)} sequences, {self.nbytes / 2**20:.1f} MiB>"

    @property
    def used_bytes(self) -> int:
        caches, routes = self._manager.memory.caches, self._manager.routes
        return sum(routes[at][1].blocks.held * each.nbytes // max(each.num_blocks, 1) for at, each in caches.items())

    @property
    def rollback(self) -> int:
        """It may be changed between steps. Windows hold, or give back, the difference from the next step on."""
        return self._manager.rollback

    @rollback.setter
    def rollback(self, tokens: int) -> None:
        if self._atomically(getattr, self._manager, "open") is not None:
            raise InvalidArgumentError("rollback", "rollback cannot be changed while a step is open")
        self._manager.rollback = as_size("rollback", tokens, least=0)

    def begin(self, seq: Hashable, prompt_length: int = 0) -> None:
        """`add`, for a caller who knows no tokens: its steps may give any. With no prompt, nothing is compressed."""
        self._atomically(self._manager.add, seq, b"", digest_of_salt(None), as_size("prompt_length", prompt_length, 0))

    def compacted_at(self, seq: Hashable) -> int:
        """How far back `truncate` can go, or 0. A prompt that came in one step can lose the end that all heads kept."""
        return self._atomically(self._manager.get, seq).compacted_at

    def step(self, tokens: Mapping[Any, Any]) -> GrowingStep:
        return GrowingStep(self._manager, _as_step_tokens(tokens))

    def select(self, sources: Sequence[Hashable]) -> None:
        """Make sequence i a fork of `sources[i]`, and end all others, as one change."""
        self._atomically(self._select, sources)

    def _select(self, sources: Sequence[Hashable]) -> None:
        manager = self._manager
        before, after = list(map(manager.get_idle, manager.records)), list(map(manager.get_idle, sources))
        for record in after:
            manager.hold(record)
        for record in before:
            manager.release(record)
        manager.journal.assign(manager, "records", dict(enumerate(after)))

    def truncate_all(self, lengths: Mapping[Hashable, int]) -> None:
        """`truncate` several sequences, or none."""
        checked = {seq: as_integer("length", length) for seq, length in lengths.items()}
        self._atomically(lambda: list(map(self._manager.truncate, checked, checked.values())))

    def load(self, new_seq: Hashable, path: Any) -> NoReturn:
        raise InvalidArgumentError("path", "path cannot be loaded: a growing cache takes its shapes from a step")

    def save(self, seq: Hashable, path: Any) -> NoReturn:
        raise InvalidArgumentError("path", "path cannot be written: a growing cache is pickled whole")
