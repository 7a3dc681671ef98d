"""A `NumKVCache` that the first release pickled, when it kept its blocks itself."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from numkv.compat.transformers._columns import Columns
from numkv.compat.transformers._forward import Contents
from numkv.compat.transformers._store import Store
from numkv.core.errors import FormatError
from numkv.models.layers import AttentionLayer
from numkv.ops.write import read_kv
from numkv.sequences.growing import GrowingCache

sys.modules["numkv.compat.transformers._pages"] = sys.modules[__name__]


class Pages(NamedTuple):
    tables: np.ndarray
    real: np.ndarray
    held: np.ndarray
    capacity: int
    fixed: int


def upgraded(state: dict[str, Any]) -> Store:
    storage, pages, depth = state["_storage"], vars(state["_view"]).get("pages"), len(state["layers"])
    if len(storage) < depth:
        raise FormatError("an earlier release pickled this NumKVCache without saying which layers share keys")
    options = {"dtype": state["_dtype"], "rollback": 0}
    store = Store([AttentionLayer(1, 1)] * depth, {}, depth, compression=state["_policy"], **options)
    if pages is None or not pages.real.shape[1]:
        return store
    kv, size = GrowingCache(store.layers, **options), storage[0].block_size
    held = dict(enumerate(pages.held.tolist()))
    for row in held:
        kv.begin(row)
    slots = pages.tables[:, :, None] * size + np.arange(size)
    slots = np.concatenate([slots[row].ravel()[:count] for row, count in held.items()])
    with kv.step({row: [0] * count for row, count in held.items() if count}) as step:
        for layer, cache in storage.items():
            step.write(layer, *read_kv(cache, slots))
    columns = Columns(pages.real.shape[1], pages.held, pages.real, pages.fixed)
    store.contents = Contents({}, columns, kv, torch.float32)
    return store
