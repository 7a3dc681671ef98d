"""The cache that manages its own blocks: its public methods, and the checks of their arguments."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from numkv.checks.indices import describe_range
from numkv.checks.scalars import INT64_MAX, as_flag, as_integer, as_size
from numkv.core.backend import HOST
from numkv.core.errors import BoundsError, InvalidArgumentError, NumKVError
from numkv.core.formats import parse_cache_formats
from numkv.core.headroom import require_for_later
from numkv.dispatch import parse_device
from numkv.models.config import layers_of
from numkv.models.footprint import Layout, layout_of
from numkv.models.layers import AttentionLayer, Layer, as_layers
from numkv.sequences import display
from numkv.sequences.arguments import NO_FULL_LAYER, as_kept_by_layer, as_step_tokens, as_trees, compression_for
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import digest_of_salt
from numkv.sequences.blocks.record import TOKEN, TOKEN_BYTES, as_tokens
from numkv.sequences.manager import Manager
from numkv.sequences.moving import compaction, dropping
from numkv.sequences.saving import files, loading, saved
from numkv.sequences.steps.step import Step, as_layer, refuse_layer
from numkv.sequences.storage import tables
from numkv.sequences.storage.memory import Arena
from numkv.sequences.store.prefix_store import PrefixStore, check_store

_LAYER_BYTES = 2**14  # the objects that describe it


class KVCache:
    """The keys and values of every layer, for sequences that come, share prefixes, fork and go.

    The constructor is for a model whose layers are all alike; `from_layers` and `from_config` take any other.

    Give either `num_blocks` or `max_bytes`, which covers all layers and their scales. `dtype`, `value_dim`, `latent`
    and `device` are `PagedCache.allocate`'s, and `dtype` may also be "int8_channel" or "int4_channel". `block_size` is
    32 for those, and otherwise 16. `sliding_window` is the widest window of any layer; blocks that leave it are
    released, but for `rollback` tokens, by which a sequence can then be truncated. `compression` is a policy such as
    `SnapKV` or `Eviction`, which chooses the tokens that each sequence keeps. With a `PrefixStore` as `store`, prefixes
    are also kept on disk.

    A sequence's id is any hashable value. Every method may be called from any thread.

    >>> kv = KVCache(num_layers=1, num_kv_heads=2, head_dim=64, num_blocks=8, block_size=4)
    >>> prompt, x = [5, 6, 7, 8, 9], np.ones((5, 2, 64), np.float32)
    >>> kv.add("a", prompt)
    0
    >>> with kv.step({"a": prompt}) as step:
    ...     out = step.attend(0, x, x, x)
    >>> kv.add("b", prompt)
    4
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        num_blocks: int | None = None,
        max_bytes: int | None = None,
        block_size: int | None = None,
        dtype: Any = "float16",
        value_dim: int | None = None,
        latent: bool = False,
        device: str = "cpu",
        prefix_caching: bool = True,
        sliding_window: int | None = None,
        compression: Any = None,
        rollback: int = 0,
        store: PrefixStore | None = None,
    ) -> None:
        num_layers = as_size("num_layers", num_layers)
        layer = AttentionLayer(
            num_kv_heads, head_dim, value_dim=value_dim, latent=latent, sliding_window=sliding_window
        )
        if (num_blocks is None) == (max_bytes is None):
            raise InvalidArgumentError("num_blocks", "num_blocks or max_bytes must be given, and not both")
        require_for_later("the cache", num_layers * _LAYER_BYTES)
        layout = layout_of([layer] * num_layers, dtype, _as_block_size(block_size))
        if max_bytes is None:
            max_bytes = as_size("num_blocks", num_blocks) * layout.unit + layout.slack
            if max_bytes > INT64_MAX:
                raise BoundsError(
                    "num_blocks", f"num_blocks is {num_blocks}, and the cache's size would overflow 64 bits"
                )
        self._allocate(layout, max_bytes, device, rollback, prefix_caching, compression, store)

    @classmethod
    def from_layers(
        cls,
        layers: Sequence[Layer],
        *,
        max_bytes: int,
        dtype: Any = "float16",
        rollback: int = 16,
        block_size: int | None = None,
        device: str = "cpu",
        prefix_caching: bool = True,
        compression: Any = None,
        store: PrefixStore | None = None,
    ) -> Self:
        """A cache for a list of `AttentionLayer`, `SharedLayer`, `StateLayer` and None, which keeps nothing.

        All of them draw on the one budget `max_bytes`, and none has a fixed share. A layer with a window holds that
        window and `rollback` tokens more. `dtype` is the format of the layers that name none. `compression`
        applies to the layers with full attention.

        >>> layers = [AttentionLayer(2, 64, sliding_window=128), StateLayer(conv=((256, 3), "float32")), SharedLayer(0)]
        >>> KVCache.from_layers(layers, max_bytes=2**20).num_layers
        3
        """
        parse_cache_formats(dtype, by_channel=True)  # even if no layer takes it
        layout = layout_of(as_layers(layers), dtype, _as_block_size(block_size))
        cache = cls.__new__(cls)
        cache._allocate(layout, max_bytes, device, rollback, prefix_caching, compression, store)
        return cache

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        max_bytes: int,
        dtype: Any = "float16",
        rollback: int = 16,
        block_size: int | None = None,
        device: str = "cpu",
        prefix_caching: bool = True,
        compression: Any = None,
        store: PrefixStore | None = None,
    ) -> Self:
        """`from_layers` with `layers_of(config)`, for a model's configuration, or its dict, file or folder."""
        return cls.from_layers(
            layers_of(config),
            max_bytes=max_bytes,
            dtype=dtype,
            rollback=rollback,
            block_size=block_size,
            device=device,
            prefix_caching=prefix_caching,
            compression=compression,
            store=store,
        )

    def _allocate(
        self, layout: Layout, max_bytes: Any, device: Any, rollback: Any, prefix_caching: Any, policy: Any, store: Any
    ) -> None:
        rollback, prefix_caching = as_size("rollback", rollback, least=0), as_flag("prefix_caching", prefix_caching)
        compression, device = compression_for(layout, policy), parse_device(device)
        check_store(store, prefix_caching)
        if (max_bytes := as_size("max_bytes", max_bytes)) < layout.least:
            what = "one block" if layout.is_one_group else "one block of each kind"
            raise BoundsError("max_bytes", f"max_bytes is {max_bytes}, but {what} takes {layout.least}")
        grain, usable = layout.grain, (max_bytes - layout.slack) // layout.unit * layout.unit
        require_for_later("the cache", (usable + layout.slack) * (device == HOST) + len(layout.layers) * _LAYER_BYTES)
        memory, sizes = Arena(layout, usable + layout.slack, device), [size // grain for size in layout.sizes]
        room = usable // grain, layout.slack // grain
        pool = BlockPool(
            sizes, layout.order, *room, Journal(), memory.copy, rare=layout.pages, unit=layout.unit // grain
        )
        self._manager = Manager(layout, memory, pool, rollback, prefix_caching, compression)
        self._atomically = self._manager.atomically
        if store is not None:
            self._manager.attach(store._link(self._manager, memory))

    def add(self, seq: Hashable, prompt_ids: Any, salt: Any = None) -> int:
        """Start a sequence, and return how many leading tokens of its prompt are cached already: never all of them.

        Only tokens that were computed under an equal `salt` are found. It is any hashable value, and should name
        whatever else changes keys and values, or must not be shared: an adapter, an image, a tenant.
        """
        prompt = as_tokens("prompt_ids", prompt_ids)
        return self._atomically(self._manager.add, seq, prompt, digest_of_salt(salt), len(prompt) // TOKEN_BYTES)

    def match(self, prompt_ids: Any, salt: Any = None) -> int:
        """What `add` would return. It changes nothing, not even the order in which cached blocks are evicted."""
        prompt, manager = as_tokens("prompt_ids", prompt_ids), self._manager
        record = manager.new_record(prompt, digest_of_salt(salt), len(prompt) // TOKEN_BYTES)
        return manager.look(manager.match, record)

    def next_chunk(self, seq: Hashable, most: int) -> list[int]:
        """The prompt's next tokens to step, at most `most` of them; none once it is complete.

        A sequence that has not stepped yet first takes any longer hit that has appeared since `add`. With recurrent
        layers, chunks end where a later prompt is likely to want the state.
        """
        chunk = self._atomically(self._manager.next_chunk, seq, as_size("most", most))
        return np.frombuffer(chunk, TOKEN).tolist()

    def step(self, tokens: Mapping[Any, Any], parents: Mapping[Any, Any] | None = None) -> Step:
        """A transaction, for a `with` statement, that appends `tokens[seq]` to each sequence; packed in that order.

        Entering it reserves every block that it needs, or raises `OutOfBlocksError`. Unless the `with` block ends
        normally, with every layer attended and every state given, every sequence stays as it was.

        `parents[seq]` makes a sequence's tokens a tree: each has an earlier index, or -1 for the sequence's end. A
        token then sees the committed tokens and its ancestors, and `Step.accept` says which path stays.
        """
        checked = as_step_tokens(tokens)
        return Step(self._manager, checked, {} if parents is None else as_trees(parents, checked, self._manager))

    def blocks_needed(self, tokens: Mapping[Any, Any], parents: Mapping[Any, Any] | None = None) -> int:
        """The blocks that entering `step(tokens, parents)` would take now. It succeeds if that many are free."""
        manager, checked = self._manager, as_step_tokens(tokens)
        return manager.look(
            manager.blocks_needed, checked, {} if parents is None else as_trees(parents, checked, manager)
        )

    def length(self, seq: Hashable) -> int:
        """The tokens that the sequence has seen, which is its next position."""
        return self._manager.look(self._manager.get, seq).length

    def tokens(self, seq: Hashable) -> np.ndarray:
        """A copy of the tokens that the sequence has seen, as int64."""
        record = self._manager.look(self._manager.get, seq)
        return np.frombuffer(record.tokens_between(0, record.length), TOKEN).astype(np.int64)

    def held(self, seq: Hashable, layer: int | None = None) -> int:
        """The most tokens that any head of a layer stores, or of any layer.

        They are fewer than were seen after compaction, or once blocks have left a window.
        """
        manager = self._manager
        record = manager.look(manager.get, seq)
        if layer is None:
            return record.most_held
        layer = as_layer(layer, manager)
        return max(manager.held_by_head(record, layer)) if layer in manager.memory.caches else 0

    def _with_keys(self, given: Any) -> int:
        if (layer := as_layer(given, self._manager)) not in self._manager.memory.caches:
            raise refuse_layer(layer, self._manager, "which stores no keys")
        return layer

    def positions(self, seq: Hashable, layer: int) -> list[np.ndarray]:
        """For each KV head of a layer, the ascending positions of the tokens that it holds."""
        return self._manager.positions(self._manager.look(self._manager.get, seq), self._with_keys(layer))

    def read(
        self, seq: Hashable, layer: int, start: int = 0, stop: int | None = None, *, head: int | None = None
    ) -> tuple[Any, Any]:
        """Copies of the keys `[n, G, D]` and values `[n, G, Dv]`, in the layer's dtype; float32 if it is quantised.

        `start` and `stop` count the held tokens. With `head`, which is needed where heads hold unequally many, they
        are `[n, D]` and `[n, Dv]`.
        """
        start, stop = as_integer("start", start), None if stop is None else as_integer("stop", stop)
        head = None if head is None else as_integer("head", head)
        return self._atomically(self._read, seq, self._with_keys(layer), start, stop, head)

    def _read(self, seq: Hashable, layer: int, start: int, stop: int | None, head: int | None) -> tuple[Any, Any]:
        manager, record = self._manager, self._manager.get(seq)
        counts = manager.held_by_head(record, layer)
        if head is None and len(set(counts)) > 1:
            raise InvalidArgumentError("head", f"head must be given: those of layer {layer} hold {counts} tokens")
        if head is not None and not 0 <= head < len(counts):
            raise BoundsError("head", f"head is {head}, but {describe_range('the layer', 'KV heads', len(counts))}")
        held = counts[head or 0]
        if not 0 <= (stop := held if stop is None else stop) <= held:
            raise BoundsError("stop", f"stop is {stop}, but must be from 0 to the {held} tokens held")
        if not 0 <= start <= stop:
            raise BoundsError("start", f"start is {start}, but must be from 0 to {stop}")
        own = manager.tables(layer, record.holdings[manager.routes[layer][1].number], record.length)
        key, value = tables.read(own, start, stop, head, manager.rotations(record, layer))
        return (key, value) if head is None else (key[:, 0], value[:, 0])

    def fork(self, seq: Hashable, new_seq: Hashable) -> None:
        """Start `new_seq` as a copy of `seq`. They share their blocks, and one is copied when it is first written."""
        self._atomically(self._manager.fork, seq, new_seq)

    def truncate(self, seq: Hashable, length: int) -> None:
        """Drop the tokens from position `length` on, such as rejected drafts. Any others may take their place.

        A window allows `rollback` tokens. States allow the length before the last step, and any whose state is kept.
        """
        self._atomically(self._manager.truncate, seq, as_integer("length", length))

    def keep(self, seq: Hashable, indices: Any) -> None:
        """Keep only the held tokens `indices[layer][head]`, which ascend in `read` order, and free the other blocks.

        It is an array `[layers, G, n]`, or lists whose lengths may differ. None leaves a layer alone, and must stand
        for each that has no full attention. It works in a full pool, unless tokens must leave blocks that are shared.
        """
        self._atomically(self._keep, seq, indices)

    def _keep(self, seq: Hashable, indices: Any) -> None:
        manager, record = self._manager, self._manager.get_idle(seq)
        if not manager.full_groups:
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot be compacted: {NO_FULL_LAYER}")
        manager.check_policy_can_spare(seq, record, "be compacted")
        compaction.keep(manager, seq, as_kept_by_layer(indices, manager, record))

    def drop(self, seq: Hashable, start: int, stop: int, *, rope: Any, interleaved: bool = False) -> None:
        """Forget the positions from `start` up to `stop`, and move the later tokens down, so that a chat can go on.

        Their keys are rotated back by the distance. `rope` is `(cos, sin)` as `apply_rope` takes them, a list with
        such a pair or None for each layer, or None for no rotation. A latent layer's last channels are rotated.
        """
        bounds = as_integer("start", start), as_integer("stop", stop)
        self._atomically(dropping.drop, self._manager, seq, *bounds, rope, as_flag("interleaved", interleaved))

    def free(self, seq: Hashable) -> None:
        """End a sequence. Its full blocks can still be found as a prefix, until the pool needs them."""
        self._atomically(self._manager.free, seq)

    def clear_prefixes(self) -> None:
        """Forget the cached blocks and states that no sequence holds."""
        self._atomically(self._manager.clear_prefixes)

    def flush(self) -> None:
        """Wait until all that was committed is in the store, or was evicted from it, or is reported lost."""
        if self._manager.link is not None:
            self._manager.link.flush()

    def save(self, seq: Hashable, path: Any) -> None:
        """Write a sequence, losslessly, as a safetensors file. `path` is replaced whole or not at all.

        It may also be a binary file object, such as `io.BytesIO`, which is written from its position on.
        """
        files.write(
            files.as_file(path, "write"), self._atomically(saved.copy_out, self._manager, seq), self._manager.layout
        )

    def load(self, new_seq: Hashable, path: Any) -> None:
        """Start `new_seq` from a file that a cache of these layers and formats saved, with any block size and device.

        `path` may be a binary file object, which is read from its position on. Leading blocks that the pool already
        has are shared. A file that is damaged or does not fit is a `FormatError`; one that only lacks free blocks,
        `OutOfBlocksError`.
        """
        self._atomically(self._manager.check_new, new_seq, "new_seq")
        self._atomically(
            loading.copy_in, self._manager, new_seq, files.read(files.as_file(path, "read"), self._manager)
        )

    def stats(self) -> display.Stats:
        """Use, sharing and the prefix hit rate, as attributes."""
        return self._atomically(display.stats_of, self._manager)

    @property
    def free_blocks(self) -> int:
        """The blocks that no live sequence or open step holds, cached prefixes included."""
        return self._atomically(getattr, self._manager.pool, "free_units")

    @property
    def num_blocks(self) -> int:
        """Where layers differ, every count of blocks is in units of about `nbytes / num_blocks` bytes."""
        return self._manager.pool.capacity // self._manager.pool.unit

    @property
    def used_bytes(self) -> int:
        """What live sequences and the open step hold. A block that they share counts once."""
        return self._atomically(getattr, self._manager.pool, "used") * self._manager.layout.grain

    @property
    def nbytes(self) -> int:
        """The size of all layers' storage, scales and states included."""
        return self._manager.memory.nbytes

    @property
    def block_size(self) -> int:
        return self._manager.block_size

    @property
    def layers(self) -> list[Layer]:
        return list(self._manager.layout.layers)

    @property
    def num_layers(self) -> int:
        return len(self._manager.layout.layers)

    def _common(self, name: str) -> Any:
        values = [getattr(each.rounded or each.exact, name) for each in self._manager.memory.caches.values()]
        return values[0] if len(set(map(str, values))) == 1 else None

    @property
    def num_kv_heads(self) -> int | None:
        """Like `head_dim` and `dtype`, it is None unless the layers that store keys agree on it."""
        return self._common("num_kv_heads")

    @property
    def head_dim(self) -> int | None:
        return self._common("head_dim")

    @property
    def dtype(self) -> np.dtype | tuple[np.dtype, np.dtype] | None:
        return self._common("dtype")

    @property
    def dtypes(self) -> list[Any]:
        """Each layer's `dtype`, or None if it stores no keys."""
        known = {layer: (each.rounded or each.exact).dtype for layer, each in self._manager.memory.caches.items()}
        return list(map(known.get, range(self.num_layers)))

    @property
    def device(self) -> str:
        return self._manager.memory.device

    @property
    def rollback(self) -> int:
        return self._manager.rollback

    @property
    def prefix_caching(self) -> bool:
        return self._manager.prefix_caching

    @property
    def compression(self) -> Any:
        """The policy, or None."""
        return self._manager.compression and self._manager.compression.policy

    def __len__(self) -> int:
        """The live sequences."""
        return self._atomically(lambda: len(self._manager.records))

    def __iter__(self) -> Iterator[Hashable]:
        """Their ids, the oldest first. The cache may be changed meanwhile."""
        return iter(self._atomically(lambda: list(self._manager.records)))

    def __bool__(self) -> bool:
        return True

    def __contains__(self, seq: Hashable) -> bool:
        return self._atomically(self._manager.has, seq)

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache cannot be pickled or copied: fork or save its sequences")

    def __repr__(self) -> str:
        try:
            return self._atomically(display.summary, self._manager)
        except NumKVError:  # asked by a debugger, or by the repr of a sequence's id that refers to its cache
            return "<KVCache, in the middle of a call>"

    def _repr_html_(self) -> str:
        return self._atomically(display.block_map, self._manager)


def _as_block_size(given: Any) -> int | None:
    return None if given is None else as_size("block_size", given)
