"""A cache with no budget, for adapters: its memory follows what its sequences hold.

Each layer has an array of its own, so that growing or shrinking needs room for only one more. A layer takes its heads,
their sizes and its device from the first tokens that it is given.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from numkv.checks.arrays import check_axes, check_heads_and_channels
from numkv.checks.scalars import as_integer, as_size
from numkv.core.backend import HOST
from numkv.core.errors import BoundsError, InvalidArgumentError, OutOfMemoryError, ShapeError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Array
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.models.footprint import Head, Kind, Layout, layout_of
from numkv.models.layers import Layer, as_layers
from numkv.ops.attention import paged_attention
from numkv.sequences.arguments import as_step_tokens, as_trees, compression_for
from numkv.sequences.blocks.groups import Group
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import digest_of_salt
from numkv.sequences.kvcache import KVCache
from numkv.sequences.manager import Manager
from numkv.sequences.steps.step import Step
from numkv.sequences.storage.memory import BYTE, Caches, copy_places
from numkv.sequences.storage.tables import read

T = TypeVar("T")


class _Arrays:
    """A `Memory`. A layer has at least the places of its group's regions, or none while it awaits its first tokens.

    A group's pages are in one array, which goes by the name of its first layer.
    """

    def __init__(self, layout: Layout, dtype: Any) -> None:
        self._layout, self._dtype, self.device = layout, dtype, HOST
        self._ceilings = dict.fromkeys(layout.kinds, 0)
        self._shapes = {layer: (each.head, len(own)) for each in layout.groups for layer, own in each.heads.items()}
        self._bytes: dict[tuple[Kind, int], Array] = {}  # by kind and layer, a row for each place
        self.unlearnt = set(self._shapes)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name not in ("caches", "pages", "_heads")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.caches: dict[int, Caches] = {}
        self.pages: dict[int, Caches] = {}
        self._heads: dict[int, dict[int, range]] = {}
        for kind in self._layout.kinds:
            for layer in self._layers(kind) if not kind.is_rounded else ():
                self._show(kind, layer)

    def _layers(self, kind: Kind) -> list[int]:
        return list(self._layout.groups[kind.group].heads)[: 1 if kind.is_page else None]

    def _show(self, kind: Kind, layer: int) -> None:
        """Renew the views of a layer's blocks or pages."""
        head, heads = self._shapes[layer]
        own = [kind._replace(is_rounded=False), kind._replace(is_rounded=True)]
        exact, rounded = (
            None
            if each not in self._ceilings
            else self._bytes[each, layer]
            if (each, layer) in self._bytes
            else self._zeros(each, layer, 0)
            for each in own
        )
        view = Caches.of(head, 1 if kind.is_page else heads, self._layout.block_size, exact, rounded)
        (self.pages if kind.is_page else self.caches)[kind.group if kind.is_page else layer] = view
        self._heads.pop(kind.group, None)

    def _zeros(self, kind: Kind, layer: int, places: int) -> Array:
        head, heads = self._shapes[layer]
        size = head.nbytes(1 if kind.is_page else heads, self._layout.block_size, kind.is_rounded)
        return backends[self.device].zeros((places, size), BYTE)

    def forget(self) -> None:
        """No sequence has a token, so the next ones may have other shapes."""
        self._bytes, self.unlearnt = {}, set(self._shapes)

    def learn(self, layer: int, group: int, key: Any, value: Any) -> None:
        head, _ = self._shapes[layer]
        given = {"key": as_array("key", key, self.device if len(self.unlearnt) < len(self._shapes) else None)}
        if not head.latent:
            given["value"] = as_array("value", value, given["key"].device)
        for arg, array in given.items():
            check_axes(arg, array, "[tokens, kv_heads, head_dim]", 3)
            check_heads_and_channels(arg, array)
        formats = [
            FLOAT_FORMATS[result_dtype(format_of(arg, each.dtype, FLOAT_FORMATS))] for arg, each in given.items()
        ]
        _, heads, dim = given["key"].shape
        head = head._replace(head_dim=dim, value_dim=given["value"].shape[2] if "value" in given else head.value_dim)
        if self._dtype is None and self._layout.layers[layer].dtype is None:  # type: ignore[union-attr]
            head = Head(*head[:3], formats[0], formats[-1])
        if head.value_dim > dim and head.latent:
            raise ShapeError("key", f"key has {dim} channels, but latent values are the first {head.value_dim}")
        self._shapes[layer], self.device = (head, heads), given["key"].device
        for kind, ceiling in self._ceilings.items():
            if kind.group == group and layer in self._layers(kind):
                self._bytes[kind, layer] = self._zeros(kind, layer, ceiling)
                self._show(kind, layer)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._bytes.values())

    def bytes_of(self, number: int) -> int:
        """Of one block in a size class."""
        return sum(each.shape[1] for (kind, _), each in self._bytes.items() if kind == self._layout.kinds[number])

    def heads(self, group: int) -> dict[int, range]:
        if group not in self._heads:
            first, layers = 0, self._layout.groups[group].heads
            self._heads[group] = {at: range(first, first := first + self._shapes[at][1]) for at in layers}
        return self._heads[group]

    def spans(self, group: int) -> list[Caches]:
        return [self.caches[layer] for layer in self._layout.groups[group].heads]

    def copy(self, number: int, sources: np.ndarray, targets: np.ndarray) -> None:
        for layer in self._layers(kind := self._layout.kinds[number]):
            copy_places(self._bytes[kind, layer], self._bytes[kind, layer], sources, targets)

    def resize(self, number: int, places: int, filled: int) -> None:
        """Keeping what is in the first `filled` places."""
        kind = self._layout.kinds[number]
        if kind.is_page and len({self._shapes[layer][0] for layer in self._layout.groups[kind.group].heads}) > 1:
            reason = "its layers differ in head size or dtype, though they were not declared to"
            raise InvalidArgumentError("compression", f"compression cannot leave heads unequal: {reason}")
        for layer in self._layers(kind):
            if (kind, layer) in self._bytes:
                if len(before := self._bytes[kind, layer]) != places:
                    resized = self._zeros(kind, layer, places)
                    copy_places(before, resized, np.arange(filled), np.arange(filled))
                    self._bytes[kind, layer] = resized
                self._show(kind, layer)
        self._ceilings[kind] = places

    def state(self, layer: int, place: int | None) -> NoReturn:
        raise InvalidArgumentError("layer", "layer has no state: a growing cache keeps none")


class _GrowingPool(BlockPool):
    """Each class has arrays of its own, so its region starts at 0 and ends where they do."""

    def __init__(self, layout: Layout, arrays: _Arrays) -> None:
        self._arrays, self.sequences = arrays, 0
        super().__init__([size // layout.grain for size in layout.sizes], (), 2**62, 0, Journal(), arrays.copy)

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
    IS_FRUGAL = True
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

    A step may have far more tokens than it will leave: a prompt that is compressed, or longer than a window. Those are
    staged, so only one layer is whole at a time.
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
        if not any(each.length for each in self._manager.records.values()):
            self._manager.memory.forget()
        super()._open(is_abandoned)

    def _restrict(self, group: Group, options: dict[str, Any]) -> None:
        """A window may be wider than the layer's, to see all the step's tokens. A mask must hide what may be gone."""
        if group.window is None or options.get("sliding_window") is None:
            super()._restrict(group, options)

    def _learn(self, layer: Any, key: Any, value: Any) -> None:
        self._check_open()
        layer, source, group = self._route(layer)
        if layer in self._unattended and layer in self._manager.memory.unlearnt:
            self._manager.memory.learn(source, group.number, key, value)

    def attend(self, layer: int, query: Any, key: Any = None, value: Any = None, **options: Any) -> Any:
        with self._journal.lock:
            if not (unlearnt := self._manager.memory.unlearnt):
                return super().attend(layer, query, key, value, **options)
            self._learn(layer, key, value)
            result = super().attend(layer, query, key, value, **options)
            unlearnt.discard(self._route(layer)[0])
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
            self._write(layer, group, key, value)
            self._manager.memory.unlearnt.discard(layer)
            del self._unattended[layer]

    def read(self, layer: int, seq: Hashable) -> tuple[Any, Any]:
        """`KVCache.read` with the step's tokens, once the layer has them."""
        with self._journal.lock:
            source, group = self._written(layer)
            tables = self._runs(group).tables(source, number := self._number(seq))
            return read(tables, 0, tables[0].held, None, self._manager.rotations(self._appends[number].record, source))

    def attend_stored(self, layer: int, query: Any, query_lens: Sequence[int] | None = None, **options: Any) -> Any:
        """Attend to keys that are written, with each sequence's last `query_lens` queries. It may be repeated.

        For a `SharedLayer` it stands for `attend`.
        """
        with self._journal.lock:
            source, group = self._written(layer)
            counts = self._counts if query_lens is None else [as_size("query_lens", n, 0) for n in query_lens]
            if len(counts) != len(self._counts) or any(map(int.__gt__, counts, self._counts)):
                raise BoundsError("query_lens", f"query_lens is {counts}, but the step adds {self._counts} tokens")
            self._restrict(group, options)
            if counts == self._counts and (batch := self._batches[group.number]) is not None:
                result = paged_attention(query, self._caches[source].both, batch, **options)
            else:
                result = self._runs(group).attend(source, query, options, counts)
            self._unattended.pop(layer, None)
            return result


class GrowingCache(KVCache):
    """A `KVCache` that serves no prefixes, keeps no states, and can be copied and pickled while no step is open.

    Of an `AttentionLayer` it needs only the window, and whether it is latent. A layer whose format is named neither
    there nor by `dtype` takes that of its first tokens.
    """

    __reduce__ = object.__reduce__
    _manager: _GrowingManager

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        dtype: Any = None,
        rollback: int = 0,
        compression: Any = None,
        block_size: int = 32,
    ) -> None:
        declared, block_size = FLOAT32.name if dtype is None else dtype, as_size("block_size", block_size)
        layout = layout_of(as_layers(layers), declared, block_size, learns_heads=True)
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
        return sum(each.held * self._manager.memory.bytes_of(each.number) for each in self._manager.pool.classes)

    @property
    def rollback(self) -> int:
        """It may be changed between steps. Windows hold, or give back, the difference from the next step on."""
        return self._manager.rollback

    @rollback.setter
    def rollback(self, tokens: int) -> None:
        if self._atomically(getattr, self._manager, "open") is not None:
            raise InvalidArgumentError("rollback", "rollback cannot be changed while a step is open")
        self._manager.rollback = as_size("rollback", tokens, least=0)

    @property
    def has_warned(self) -> bool:
        """Of keys that do not suit the format. Set it, so that a cache which takes another's place stays quiet."""
        return self._manager.has_warned

    @has_warned.setter
    def has_warned(self, has: bool) -> None:
        self._manager.has_warned = has

    @property
    def evicts_again(self) -> bool:
        """Whether the policy runs after the prompt too."""
        return self._manager.compression is not None and self._manager.compression.slack is not None

    def begin(self, seq: Hashable, prompt_length: int = 0) -> None:
        """`add`, for a caller who knows no tokens: its steps may give any. With no prompt, nothing is compressed."""
        self._atomically(self._manager.add, seq, b"", digest_of_salt(None), as_size("prompt_length", prompt_length, 0))

    def end_prompts(self, lengths: Mapping[Hashable, int]) -> None:
        """Move the ends of prompts. A policy finds the queries that it needs if an end never moves back."""
        manager, checked = self._manager, {seq: as_size("prompt_length", end, 0) for seq, end in lengths.items()}

        def move() -> None:
            for seq, end in checked.items():
                manager.journal.put(manager.records, seq, manager.get_idle(seq)._replace(prompt_end=end))

        self._atomically(move)

    def held_by_head(self, seq: Hashable, layer: int) -> list[int]:
        return self._manager.held_by_head(self._atomically(self._manager.get, seq), self._with_keys(layer))

    def compacted_at(self, seq: Hashable) -> int:
        """How far back `truncate` can go, or 0. The end that all heads kept can still go."""
        return self._atomically(self._manager.get, seq).compacted_at

    def step(self, tokens: Mapping[Any, Any], parents: Mapping[Any, Any] | None = None) -> GrowingStep:
        checked = as_step_tokens(tokens)
        return GrowingStep(self._manager, checked, {} if parents is None else as_trees(parents, checked, self._manager))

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
