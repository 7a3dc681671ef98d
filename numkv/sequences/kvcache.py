"""The cache that manages its own blocks: its public methods, and the checks of their arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from numkv.checks.scalars import INT64_MAX, as_flag, as_integer, as_size
from numkv.compression.policies import Compression, as_compression, as_kept
from numkv.core.backend import HOST
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, NumKVError, ShapeError
from numkv.core.formats import parse_cache_formats
from numkv.core.headroom import require_for_later
from numkv.dispatch import parse_device
from numkv.models.config import layers_of
from numkv.models.footprint import Layout, layout_of
from numkv.models.layers import AttentionLayer, Layer, as_layers
from numkv.ops.write import read_kv
from numkv.sequences import compaction, display, files, saved
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import digest_of_salt
from numkv.sequences.manager import Manager
from numkv.sequences.memory import Arena
from numkv.sequences.record import TOKEN, TOKEN_BYTES, as_tokens
from numkv.sequences.step import Step, as_layer, refuse_layer

_NO_FULL_LAYER = "no layer has full attention, and a sliding_window has no meaning after compaction"
_LAYER_BYTES = 2**14  # the objects that describe it


class KVCache:
    """The keys and values of every layer, for sequences that come, share prefixes, fork and go.

    The constructor is for a model whose layers are all alike; `from_layers` and `from_config` take any other.

    Give either `num_blocks` or `max_bytes`, which covers all layers and their scales. `dtype`, `value_dim`, `latent`
    and `device` are `PagedCache.allocate`'s. `sliding_window` is the widest window of any layer; blocks that leave it
    are released, but for `rollback` tokens, by which a sequence can then be truncated. `compression` is a policy such
    as `SnapKV`, applied to each sequence when its prompt is complete.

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
        block_size: int = 16,
        dtype: Any = "float16",
        value_dim: int | None = None,
        latent: bool = False,
        device: str = "cpu",
        prefix_caching: bool = True,
        sliding_window: int | None = None,
        compression: Any = None,
        rollback: int = 0,
    ) -> None:
        num_layers = as_size("num_layers", num_layers)
        layer = AttentionLayer(
            num_kv_heads, head_dim, value_dim=value_dim, latent=latent, sliding_window=sliding_window
        )
        if (num_blocks is None) == (max_bytes is None):
            raise InvalidArgumentError("num_blocks", "num_blocks or max_bytes must be given, and not both")
        require_for_later("the cache", num_layers * _LAYER_BYTES)
        layout = layout_of([layer] * num_layers, dtype, as_size("block_size", block_size))
        if max_bytes is None and (max_bytes := as_size("num_blocks", num_blocks) * layout.unit) > INT64_MAX:
            raise BoundsError("num_blocks", f"num_blocks is {num_blocks}, and the cache's size would overflow 64 bits")
        self._allocate(layout, max_bytes, device, rollback, prefix_caching, compression)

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
    ) -> Self:
        """A cache for a list of `AttentionLayer`, `SharedLayer`, `StateLayer` and None, which keeps nothing.

        All of them draw on the one budget `max_bytes`, and none has a fixed share. A layer with a window holds that
        window and `rollback` tokens more. `dtype` is the format of the layers that name none. `block_size` is 16 by
        default. `compression` applies to the layers with full attention.

        >>> layers = [AttentionLayer(2, 64, sliding_window=128), StateLayer(conv=((256, 3), "float32")), SharedLayer(0)]
        >>> KVCache.from_layers(layers, max_bytes=2**20).num_layers
        3
        """
        parse_cache_formats(dtype)  # even if no layer takes it
        layout = layout_of(as_layers(layers), dtype, 16 if block_size is None else as_size("block_size", block_size))
        cache = cls.__new__(cls)
        cache._allocate(layout, max_bytes, device, rollback, prefix_caching, compression)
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
        )

    def _allocate(
        self, layout: Layout, max_bytes: Any, device: Any, rollback: Any, prefix_caching: Any, policy: Any
    ) -> None:
        rollback, prefix_caching = as_size("rollback", rollback, least=0), as_flag("prefix_caching", prefix_caching)
        compression, device = compression_for(layout, policy), parse_device(device)
        if (max_bytes := as_size("max_bytes", max_bytes)) < (least := layout.slack + sum(layout.sizes)):
            what = "one block" if len(layout.sizes) == 1 else "one block of each kind"
            raise BoundsError("max_bytes", f"max_bytes is {max_bytes}, but {what} takes {least}")
        unit = layout.unit
        nbytes, slack = max_bytes // unit * unit, layout.slack // unit
        require_for_later("the cache", nbytes * (device == HOST) + len(layout.layers) * _LAYER_BYTES)
        memory, sizes = Arena(layout, nbytes, device), [size // unit for size in layout.sizes]
        pool = BlockPool(sizes, layout.order, nbytes // unit - slack, slack, Journal(), memory.copy)
        self._manager = Manager(layout, memory, pool, rollback, prefix_caching, compression)
        self._atomically = self._manager.atomically

    def add(self, seq: Hashable, prompt_ids: Any, salt: Any = None) -> int:
        """Start a sequence, and return how many leading tokens of its prompt are cached already: never all of them.

        Only tokens that were computed under an equal `salt` are found. It is any hashable value, and should name
        whatever else changes keys and values, or must not be shared: an adapter, an image, a tenant.
        """
        prompt = as_tokens("prompt_ids", prompt_ids)
        return self._atomically(self._manager.add, seq, prompt, digest_of_salt(salt), len(prompt) // TOKEN_BYTES)

    def next_chunk(self, seq: Hashable, most: int) -> list[int]:
        """The prompt's next tokens to step, at most `most` of them; none once it is complete.

        A sequence that has not stepped yet first takes any longer hit that has appeared since `add`. With recurrent
        layers, chunks end where a later prompt is likely to want the state.
        """
        chunk = self._atomically(self._manager.next_chunk, seq, as_size("most", most))
        return np.frombuffer(chunk, TOKEN).tolist()

    def step(self, tokens: Mapping[Any, Any]) -> Step:
        """A transaction, for a `with` statement, that appends `tokens[seq]` to each sequence; packed in that order.

        Entering it reserves every block that it needs, or raises `OutOfBlocksError`. Unless the `with` block ends
        normally, with every layer attended and every state given, every sequence stays as it was.
        """
        return Step(self._manager, _as_step_tokens(tokens))

    def blocks_needed(self, tokens: Mapping[Any, Any]) -> int:
        """The blocks that entering `step(tokens)` would take now. It succeeds if that many are free."""
        return self._manager.look(self._manager.blocks_needed, _as_step_tokens(tokens))

    def length(self, seq: Hashable) -> int:
        """The tokens that the sequence has seen, which is its next position."""
        return self._manager.look(self._manager.get, seq).length

    def held(self, seq: Hashable, layer: int | None = None) -> int:
        """The tokens that a layer stores, or the most that any does.

        They are fewer than were seen after compaction, or once blocks have left a window.
        """
        record = self._manager.look(self._manager.get, seq)
        if layer is None:
            return record.most_held
        layer = as_layer(layer, self._manager)
        return record.held(self._manager.routes[layer][1].number) if layer in self._manager.memory.caches else 0

    def read(self, seq: Hashable, layer: int) -> tuple[Any, Any]:
        """Copies of the keys `[held, G, D]` and values `[held, G, Dv]`, in the layer's dtype; float32 if quantised."""
        return self._atomically(self._read, seq, as_layer(layer, self._manager))

    def _read(self, seq: Hashable, layer: int) -> tuple[Any, Any]:
        manager, record = self._manager, self._manager.get(seq)
        if layer not in manager.memory.caches:
            raise refuse_layer(layer, manager, "which stores no keys")
        _, group = manager.routes[layer]
        slots = group.slots(record.holdings[group.number].blocks, record.held(group.number))
        return read_kv(manager.memory.caches[layer], slots)

    def fork(self, seq: Hashable, new_seq: Hashable) -> None:
        """Start `new_seq` as a copy of `seq`. They share their blocks, and one is copied when it is first written."""
        self._atomically(self._manager.fork, seq, new_seq)

    def truncate(self, seq: Hashable, length: int) -> None:
        """Drop the tokens from position `length` on, such as rejected drafts. Any others may take their place.

        A window allows `rollback` tokens. States allow the length before the last step, and any whose state is kept.
        """
        self._atomically(self._manager.truncate, seq, as_integer("length", length))

    def keep(self, seq: Hashable, indices: Any) -> None:
        """Keep only the held tokens `indices` `[layers, G, n]`, ascending in `read` order, and free the other blocks.

        Only layers with full attention are compacted: where there are others, give a list with None for each of them.
        It works in a full pool, unless the tokens must move out of blocks that other sequences hold too.
        """
        self._atomically(self._keep, seq, indices)

    def _keep(self, seq: Hashable, indices: Any) -> None:
        manager, record = self._manager, self._manager.get_idle(seq)
        if not manager.full_groups:
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot be compacted: {_NO_FULL_LAYER}")
        if manager.compression is not None and manager.compression.wanted_queries(record.length, record.prompt_end):
            reason = "the policy needs the last tokens of its unfinished prompt"
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot be compacted yet: {reason}")
        compaction.keep(manager, seq, _as_kept(indices, manager, record.held(manager.full_groups[0].number)))

    def free(self, seq: Hashable) -> None:
        """End a sequence. Its full blocks can still be found as a prefix, until the pool needs them."""
        self._atomically(self._manager.free, seq)

    def save(self, seq: Hashable, path: Any) -> None:
        """Write a sequence to a safetensors file, losslessly. `path` is replaced whole or not at all."""
        files.write(files.as_path(path), self._atomically(saved.copy_out, self._manager, seq), self._manager.layout)

    def load(self, new_seq: Hashable, path: Any) -> None:
        """Start `new_seq` from a file that a cache of these layers and formats saved, with any block size and device.

        A file that is damaged or does not fit is a `FormatError`; one that only lacks free blocks, `OutOfBlocksError`.
        """
        self._atomically(self._manager.check_new, new_seq, "new_seq")
        self._atomically(saved.copy_in, self._manager, new_seq, files.read(files.as_path(path), self._manager))

    def stats(self) -> display.Stats:
        """Use, sharing and the prefix hit rate, as attributes."""
        return self._atomically(display.stats_of, self._manager)

    @property
    def free_blocks(self) -> int:
        """The blocks that no live sequence or open step holds, cached prefixes included."""
        return self._atomically(getattr, self._manager.pool, "available")

    @property
    def num_blocks(self) -> int:
        """Where layers differ, this and every other count of blocks is in units of `nbytes // num_blocks` bytes."""
        return self._manager.pool.capacity

    @property
    def used_bytes(self) -> int:
        """What live sequences and the open step hold. A block that they share counts once."""
        return self._atomically(getattr, self._manager.pool, "used") * self._manager.layout.unit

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
        values = [getattr(cache, name) for cache in self._manager.memory.caches.values()]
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
    def device(self) -> str:
        return self._manager.memory.device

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


def compression_for(layout: Layout, policy: Any) -> Compression | None:
    compression = None if policy is None else as_compression(policy)
    if compression is not None and all(group.window is not None for group in layout.groups):
        raise InvalidArgumentError("compression", f"compression has nothing to compress: {_NO_FULL_LAYER}")
    return compression


def _as_kept(given: Any, manager: Manager, held: int) -> compaction.Kept:
    heads = {layer: manager.memory.caches[layer].num_kv_heads for layer in manager.full_layers}
    layers, (first, *others) = len(manager.layout.layers), set(heads.values())
    if len(heads) == layers and not others:
        return dict(enumerate(as_kept("indices", given, {"layers": layers, "KV heads": first}, held)))
    if not isinstance(given, list | tuple):
        raise DTypeError("indices", f"indices is a {type(given).__name__}, but must be a list: the layers differ")
    if len(given) != layers:
        raise ShapeError("indices", f"indices has {len(given)} entries, but must have {layers}, one for each layer")
    kept = {}
    for layer, each in enumerate(given):
        if (each is None) == (layer in heads):
            wanted = "[KV heads, tokens kept]" if each is None else "None, since only full attention is compacted"
            raise InvalidArgumentError("indices", f"indices[{layer}] must be {wanted}")
        if each is not None:
            try:
                kept[layer] = as_kept(f"indices[{layer}]", each, {"KV heads": heads[layer]}, held)
            except InvalidArgumentError as error:
                raise type(error)("indices", error.reason) from None
    if len(counts := {each.shape[1] for each in kept.values()}) > 1:
        raise ShapeError("indices", f"indices keeps {sorted(counts)} tokens, but all must keep equally many tokens")
    return kept


def _as_step_tokens(given: Any) -> dict[Hashable, bytes]:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise DTypeError("tokens", f"tokens is a {type(given).__name__}, but must map sequence ids to their tokens")
    checked = {}
    for seq, tokens in given.items():
        try:
            checked[seq] = as_tokens("tokens", tokens)
        except InvalidArgumentError as error:  # named only now, since an id's repr may be slow
            raise type(error)("tokens", error.reason.replace("tokens", f"tokens[{seq!r}]", 1)) from None
    return checked
