"""A `NumKVCache` that the first release pickled, when it kept its blocks itself."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from numkv.compat.transformers._columns import Columns
from numkv.compat.transformers._forward import Attending, Contents
from numkv.compat.transformers._layers import described
from numkv.compat.transformers._store import Store
from numkv.models.layers import AttentionLayer, Layer, SharedLayer
from numkv.ops.write import read_kv
from numkv.sequences.growing import GrowingCache

sys.modules["numkv.compat.transformers._pages"] = sys.modules[__name__]


class Pages(NamedTuple):
    tables: np.ndarray
    real: np.ndarray
    held: np.ndarray
    capacity: int
    fixed: int


class _Sharing(Store):
    """That release did not note whose keys a layer shares, so the model of the next pass has to tell."""

    def attending(self, layer: int, module: torch.nn.Module, query: torch.Tensor, mask: Any) -> Attending:
        if None in self.layers:
            told, _ = described(getattr(module, "config", None), compresses=False)
            layers = [own or shared for own, shared in zip(self.layers, told, strict=False)]
            if (kv := self.contents.kv) is not None:

                def read(layer: int) -> Any:
                    return map(np.concatenate, zip(*(kv.read(row, layer) for row in range(self.rows)), strict=True))

                lengths = [kv.held(row) for row in range(self.rows)]
                self.contents = self.contents._replace(kv=_filled(layers, self.options["dtype"], lengths, read))
            self._attending, self.layers = list(range(len(layers))), layers
        return super().attending(layer, module, query, mask)


def _filled(layers: list[Layer], dtype: Any, lengths: list[int], read: Callable[[int], Any]) -> GrowingCache:
    """`read` gives a layer's keys and values, one sequence after the other."""
    kv, queries = GrowingCache(layers, dtype=dtype), {}
    for row in range(len(lengths)):
        kv.begin(row)
    tokens = {row: [0] * count for row, count in enumerate(lengths) if count}
    with kv.step(tokens) as step:
        for index, layer in enumerate(layers):
            if isinstance(layer, AttentionLayer):
                keys, values = read(index)
                step.write(index, keys, values)
                queries[index] = keys[:0].copy()
            elif isinstance(layer, SharedLayer):
                step.attend_stored(index, queries[layer.source], [0] * len(tokens))
    return kv


def upgraded(state: dict[str, Any]) -> Store:
    storage, pages, depth = state["_storage"], vars(state["_view"]).get("pages"), len(state["layers"])
    layers: list[Layer] = [AttentionLayer(1, 1) if index in storage else None for index in range(depth)]
    options = {"dtype": state["_dtype"], "compression": state["_policy"], "rollback": 0}
    store = (_Sharing if None in layers else Store)(layers, {}, depth, **options)
    if pages is None or not pages.real.shape[1]:
        return store
    size, held = storage[0].block_size, pages.held.tolist()
    slots = pages.tables[:, :, None] * size + np.arange(size)
    slots = np.concatenate([slots[row].ravel()[:count] for row, count in enumerate(held)])
    kv = _filled(layers, state["_dtype"], held, lambda layer: read_kv(storage[layer], slots))
    columns = Columns(pages.real.shape[1], pages.held, pages.real, pages.fixed, in_prompt=False)
    store.contents = Contents({}, columns, kv, torch.float32)
    return store
