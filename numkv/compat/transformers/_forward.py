"""One forward pass over paged storage: what its layers share, and what each of them does."""

from typing import Any

import numpy as np
import torch

from numkv.compat.transformers._masks import Visibility, as_dense, packed
from numkv.compat.transformers._pages import BLOCK_SIZE, Pages
from numkv.compression.policies import Context, select_from_copies
from numkv.core.errors import InvalidArgumentError, ShapeError
from numkv.core.formats import FLOAT_FORMATS, format_of, result_dtype
from numkv.core.operands import Array
from numkv.interop.views import as_array
from numkv.ops.attention import paged_attention
from numkv.ops.blocks import copy_blocks
from numkv.ops.write import write_kv
from numkv.paged.batch import Batch
from numkv.paged.cache import PagedCache


def kernel_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype == torch.float64 else tensor.dtype


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _allocate(blocks: int, key: Array, value: Array, dtype: Any) -> PagedCache:
    _, heads, dim = key.shape
    if dtype is None:  # Under autocast, rotated keys may be wider than the values.
        dtype = [result_dtype(format_of("key_states", each.dtype, FLOAT_FORMATS)) for each in (key, value)]
    return PagedCache.allocate(blocks, BLOCK_SIZE, heads, dim, dtype=dtype, value_dim=value.shape[2], device=key.device)


class Queries:
    """The last `count` columns of `pages`, which attend: their padding is left out, and their masks translated."""

    def __init__(self, pages: Pages, count: int, hides_held: bool) -> None:
        new = pages.real[:, pages.columns - count :]
        self.batch = Batch(pages.tables, pages.held, new.sum(axis=1), block_size=BLOCK_SIZE)
        self._real, self._shape, self._hides_held = pages.real, new.shape, hides_held
        self._real_tokens = None if new.all() else tuple(map(torch.from_numpy, new.nonzero()))
        self._masks: dict[int, tuple[Any, dict[str, Any]]] = {}

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """`[B, heads, S, D]` to `[T, heads, D]`."""
        tokens = detached(tensor).transpose(1, 2)
        return tokens.flatten(0, 1) if self._real_tokens is None else tokens[self._real_tokens]

    def rows(self, arg: str, tensor: torch.Tensor) -> Array:
        """`pack` for the kernels. Decode takes a view of its own, because torch's are slow to make."""
        if self._real_tokens is None and self._shape[1] == 1:
            return as_array(arg, detached(tensor))[:, :, 0]
        return as_array(arg, self.pack(tensor))

    def attend(self, query: torch.Tensor, storage: PagedCache, options: dict[str, Any]) -> torch.Tensor:
        """`[B, H, S, D]` in, `[B, S, H, Dv]` out, with zeros for the padding."""
        rows = self.rows("query", query)
        tokens, heads, _ = rows.shape
        shape = self._shape if self._real_tokens is None else (tokens,)
        result = query.new_empty((*shape, heads, storage.value_dim), dtype=kernel_dtype(query))
        out = as_array("out", result).reshape(tokens, heads, storage.value_dim)
        paged_attention(rows, storage, self.batch, out=out, **options)
        if self._real_tokens is None:
            return result
        return result.new_zeros((*self._shape, *result.shape[1:])).index_put_(self._real_tokens, result)

    def translate(self, mask: Any, heads: int, options: dict[str, Any], compressed: bool) -> dict[str, Any]:
        """`options`, with those that say about the stored tokens what `mask` says about the columns."""
        if mask is not None:
            if id(mask) not in self._masks:  # It is kept, so that no other takes its id.
                self._masks[id(mask)] = mask, self._mask_options(mask, heads)
            options = options | self._masks[id(mask)][1]
        window = options.get("sliding_window")
        if compressed and ("mask" in options or (window is not None and window < self._real.shape[1])):
            reason = "attention_mask is more than causal with padding, which has no meaning among compressed tokens"
            raise InvalidArgumentError("attention_mask", reason)
        return options

    def _mask_options(self, mask: Any, heads: int) -> dict[str, Any]:
        real = self._real
        if isinstance(mask, Visibility) and mask.plain and not self._hides_held:
            if mask.window is None or mask.window >= real.shape[1]:
                return {}
            if not (real[:, :-1] > real[:, 1:]).any():  # A window counts columns, so padding within it matters.
                return {"sliding_window": mask.window}
        dense = as_dense(mask, (self._shape[0], heads, self._shape[1], real.shape[1]))
        return {"causal": False, "mask": packed(dense, real)}


class Forward:
    """It writes only where `before` holds nothing, so until the cache adopts `after`, nothing has changed."""

    def __init__(self, before: Pages, sequences: int, count: int, mask: Any) -> None:
        before = before if before.columns else Pages.empty(sequences)
        if len(before.held) != sequences:
            hint = "for beams or several samples, call its batch_repeat_interleave first"
            reason = f"past_key_values holds {len(before.held)} sequences, but the model is given {sequences}: {hint}"
            raise ShapeError("past_key_values", reason)
        past, new = before.real, np.ones((sequences, count), bool)
        if isinstance(mask, Visibility):
            shown = True if mask.padding is None else mask.padding.cpu().numpy()
            past, new = np.hsplit(np.broadcast_to(shown, (sequences, before.columns + count)), [before.columns])
        if (past > before.real).any():
            reason = "attention_mask shows a token that an earlier one marked as padding, which is not stored"
            raise InvalidArgumentError("attention_mask", reason)
        self.before, self.layers_done = before, set[int]()
        self._hides_held = bool((past < before.real).any())
        self._pages, self._shared, self._copies = before.extended(new)
        self._queries: dict[int, Queries] = {}
        self._compaction: tuple[Pages, Batch] | None = None
        self._count, self._fixed = count, 0

    @property
    def after(self) -> Pages:
        if self._compaction is None:
            return self._pages
        return self._compaction[0]._replace(real=self._pages.real, fixed=self._fixed)

    def queries(self, count: int) -> Queries:
        if count not in self._queries:
            self._queries[count] = Queries(self._pages, count, self._hides_held)
        return self._queries[count]

    def write(self, storage: PagedCache | None, key: torch.Tensor, value: torch.Tensor, dtype: Any) -> PagedCache:
        """Store `[B, G, S, D]`, in a larger copy of `storage` if it has too few blocks."""
        queries, capacity = self.queries(self._count), self._pages.capacity
        key, value = queries.rows("key_states", key), queries.rows("value_states", value)
        if storage is None or not self.before.columns:
            storage = _allocate(capacity, key, value, dtype)
        elif storage.num_blocks < capacity:
            full, storage = storage, _allocate(capacity, key, value, storage.dtype)
            blocks = np.arange(full.num_blocks)
            copy_blocks(full, blocks, blocks, target=storage)
        if len(self._shared):
            copy_blocks(storage, self._shared, self._copies)
        write_kv(key, value, storage, queries.batch)
        return storage

    def compress(
        self, policy: Any, layer: int, tokens: tuple[torch.Tensor, ...], dtype: Any, options: dict[str, Any]
    ) -> PagedCache | None:
        """Storage for what `policy` keeps of a prompt, given its queries, keys and values, unless it keeps all."""
        counts = self._pages.held.tolist()
        earlier = self.after.held.tolist() if self.layers_done else [None] * len(counts)
        keys, values = [], []
        by_sequence = (self.queries(self._count).pack(each).split(counts) for each in tokens)
        for seq, (query, key, value) in enumerate(zip(*by_sequence, strict=True)):
            length, heads, _ = key.shape
            if length >= max(policy.window, 1):  # a shorter prompt is kept whole
                last = as_array("query", query[length - policy.window :])
                context = Context(seq, layer, as_array("value", value), options)
                indices = select_from_copies(policy, last, as_array("key", key), context, earlier[seq])
                self._note_dropped(seq, indices)
                at = torch.from_numpy(indices.T), torch.arange(heads)
                key, value = key[at], value[at]
            keys.append(key)
            values.append(value)
        kept = [len(key) for key in keys]
        if kept == counts:
            return None
        if self._compaction is None:
            pages = Pages.empty(len(kept)).extended(np.arange(max(kept)) < np.array(kept)[:, None]).pages
            self._compaction = pages, Batch(pages.tables, kept, kept, block_size=BLOCK_SIZE)
        pages, batch = self._compaction
        key, value = as_array("key", torch.cat(keys)), as_array("value", torch.cat(values))
        storage = _allocate(pages.capacity, key, value, dtype)
        write_kv(key, value, storage, batch)
        return storage

    def _note_dropped(self, seq: int, indices: np.ndarray) -> None:
        """What follows the last token that any head dropped can still be cropped, as rejected drafts are."""
        columns = np.flatnonzero(self._pages.real[seq])
        whole_tail = int((indices == np.arange(len(columns) - indices.shape[1], len(columns))).all(axis=0).sum())
        if whole_tail < len(columns):
            self._fixed = max(self._fixed, int(columns[-whole_tail - 1]) + 1)
