"""The cache that manages its own blocks: its public methods, and the checks of their arguments."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from numkv.checks.scalars import INT64_MAX, as_flag, as_integer, as_size
from numkv.compression.policies import as_kept
from numkv.core.backend import HOST
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, NumKVError
from numkv.core.headroom import require_for_later
from numkv.dispatch import parse_device
from numkv.ops.write import read_kv
from numkv.paged.cache import PagedCache
from numkv.sequences import display, files
from numkv.sequences.blocks.prefixes import digest_of_salt
from numkv.sequences.layers import LAYOUT, Layers
from numkv.sequences.manager import Manager
from numkv.sequences.record import as_tokens
from numkv.sequences.selection import as_compression
from numkv.sequences.step import Step, as_layer

_LAYER_BYTES = 2**14  # beside its blocks: objects, and the padding that aligns its arrays


class KVCache:
    """The keys and values of every layer, for sequences that come, share prefixes, fork and go.

    Give either `num_blocks` or `max_bytes`, which covers all layers and their scales. `dtype`, `value_dim`, `latent`
    and `device` are `PagedCache.allocate`'s. `sliding_window` is the widest window of any layer; blocks that leave it
    are released. `compression` is a policy such as `SnapKV`, applied to each sequence when its prompt is complete.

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
    ) -> None:
        num_layers, prefix_caching = as_size("num_layers", num_layers), as_flag("prefix_caching", prefix_caching)
        window = None if sliding_window is None else as_size("sliding_window", sliding_window)
        self._compression = None if compression is None else as_compression(compression)
        if window is not None and compression is not None:
            reason = "compression cannot be combined with sliding_window: a window has no meaning after compaction"
            raise InvalidArgumentError("compression", reason)
        if (num_blocks is None) == (max_bytes is None):
            raise InvalidArgumentError("num_blocks", "num_blocks or max_bytes must be given, and not both")
        allocate = functools.partial(
            PagedCache.allocate,
            block_size=block_size,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            layout=LAYOUT,
            value_dim=value_dim,
            latent=latent,
        )
        block_bytes = num_layers * allocate(1).nbytes
        if max_bytes is not None:
            max_bytes = as_size("max_bytes", max_bytes)
            if not (num_blocks := max_bytes // block_bytes):
                raise BoundsError("max_bytes", f"max_bytes is {max_bytes}, but one block takes {block_bytes}")
        num_blocks = as_size("num_blocks", num_blocks)
        if num_blocks * block_bytes > INT64_MAX:
            raise BoundsError("num_blocks", f"num_blocks is {num_blocks}, and the cache's size would overflow 64 bits")
        on_host = num_blocks * block_bytes if parse_device(device) == HOST else 0
        require_for_later("the cache", on_host + num_layers * _LAYER_BYTES)
        self._caches = [allocate(num_blocks, device=device) for _ in range(num_layers)]
        most_kept = None if self._compression is None else self._compression.most_kept
        self._manager = Manager(Layers(self._caches), window, prefix_caching, most_kept)
        self._atomically = self._manager.atomically

    def add(self, seq: Hashable, prompt_ids: Any, salt: Any = None) -> int:
        """Start a sequence, and return how many leading tokens of its prompt are cached already: never all of them.

        Only tokens that were computed under an equal `salt` are found. It is any hashable value, and should name
        whatever else changes keys and values, or must not be shared: an adapter, an image, a tenant.
        """
        least_computed = max(0 if self._compression is None else self._compression.window, 1)
        prompt = as_tokens("prompt_ids", prompt_ids)
        return self._atomically(self._manager.add, seq, prompt, digest_of_salt(salt), least_computed)

    def step(self, tokens: Mapping[Any, Any]) -> Step:
        """A transaction, for a `with` statement, that appends `tokens[seq]` to each sequence; packed in that order.

        Entering it reserves every block that it needs, or raises `OutOfBlocksError`. Unless the `with` block ends
        normally with every layer attended, every sequence stays as it was.
        """
        checked = _as_step_tokens(tokens)
        self._atomically(self._manager.check_step, checked)
        return Step(self._manager, checked, self._compression)

    def blocks_needed(self, tokens: Mapping[Any, Any]) -> int:
        """The blocks that entering `step(tokens)` would take now. It succeeds if that many are free."""
        return self._atomically(self._manager.blocks_needed, _as_step_tokens(tokens))

    def length(self, seq: Hashable) -> int:
        """The tokens that the sequence has seen, which is its next position."""
        return self._atomically(self._manager.get, seq).length

    def held(self, seq: Hashable) -> int:
        """The tokens that are stored: fewer than were seen after compaction, or once blocks have left the window."""
        return self._atomically(self._manager.get, seq).held

    def read(self, seq: Hashable, layer: int) -> tuple[Any, Any]:
        """Copies of the keys `[held, G, D]` and values `[held, G, Dv]`, in the cache's dtype; float32 if quantised."""
        return self._atomically(self._read, seq, as_layer(layer, len(self._caches)))

    def _read(self, seq: Hashable, layer: int) -> tuple[Any, Any]:
        record = self._manager.get(seq)
        return read_kv(self._caches[layer], self._manager.layers.slots(record.blocks, record.held))

    def fork(self, seq: Hashable, new_seq: Hashable) -> None:
        """Start `new_seq` as a copy of `seq`. They share their blocks, and one is copied when it is first written."""
        self._atomically(self._manager.fork, seq, new_seq)

    def truncate(self, seq: Hashable, length: int) -> None:
        """Drop the tokens from position `length` on, such as rejected drafts. Any others may take their place."""
        self._atomically(self._manager.truncate, seq, as_integer("length", length))

    def keep(self, seq: Hashable, indices: Any) -> None:
        """Keep only the held tokens `indices` `[layers, G, n]`, ascending in `read` order, and free the other blocks.

        It works in a full pool, unless the tokens must move out of blocks that other sequences hold too.
        """
        self._atomically(self._keep, seq, indices)

    def _keep(self, seq: Hashable, indices: Any) -> None:
        record = self._manager.get_idle(seq)
        if self._manager.window is not None:
            reason = "the cache has a sliding_window, which has no meaning after compaction"
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot be compacted: {reason}")
        if self._compression is not None and self._compression.wanted_queries(record):
            reason = "the policy needs the last tokens of its unfinished prompt"
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot be compacted yet: {reason}")
        axes = {"layers": self.num_layers, "KV heads": self.num_kv_heads}
        self._manager.compact(seq, as_kept("indices", indices, axes, record.held))

    def free(self, seq: Hashable) -> None:
        """End a sequence. Its full blocks can still be found as a prefix, until the pool needs them."""
        self._atomically(self._manager.free, seq)

    def save(self, seq: Hashable, path: Any) -> None:
        """Write a sequence to a safetensors file, losslessly. `path` is replaced whole or not at all."""
        files.write(files.as_path(path), self._atomically(files.copy_out, self._manager, seq), self._manager.layers)

    def load(self, new_seq: Hashable, path: Any) -> None:
        """Start `new_seq` from a file that a cache of this shape and `dtype` saved, with any block size and device.

        A file that is damaged or does not fit is a `FormatError`; one that only lacks free blocks, `OutOfBlocksError`.
        """
        self._atomically(self._manager.check_new, new_seq, "new_seq")
        saved = files.read(files.as_path(path), self._manager, self._compression)
        self._atomically(files.copy_in, self._manager, new_seq, saved)

    def stats(self) -> display.Stats:
        """Use, sharing and the prefix hit rate, as attributes."""
        return self._atomically(display.stats_of, self._manager)

    @property
    def free_blocks(self) -> int:
        """The blocks that no live sequence or open step holds, cached prefixes included."""
        return self._atomically(getattr, self._manager.pool, "available")

    @property
    def num_blocks(self) -> int:
        return self._caches[0].num_blocks

    @property
    def block_size(self) -> int:
        return self._caches[0].block_size

    @property
    def num_layers(self) -> int:
        return len(self._caches)

    @property
    def num_kv_heads(self) -> int:
        return self._caches[0].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self._caches[0].head_dim

    @property
    def dtype(self) -> np.dtype | tuple[np.dtype, np.dtype]:
        return self._caches[0].dtype

    @property
    def device(self) -> str:
        return self._caches[0].device

    @property
    def nbytes(self) -> int:
        """The size of all layers' storage, scales included."""
        return sum(cache.nbytes for cache in self._caches)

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


def _as_step_tokens(given: Any) -> dict[Hashable, bytes]:
    if not isinstance(given, Mapping):
        raise DTypeError("tokens", f"tokens is a {type(given).__name__}, but must map sequence ids to their tokens")
    checked = {}
    for seq, tokens in given.items():
        try:
            checked[seq] = as_tokens("tokens", tokens)
        except InvalidArgumentError as error:  # named only now, since an id's repr may be slow
            raise type(error)("tokens", error.reason.replace("tokens", f"tokens[{seq!r}]", 1)) from None
    return checked
