"""Checks of what a `KVCache` is given, where they need to know its layers."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from numkv.checks.indices import as_integers
from numkv.compression.policies import Compression, as_compression, as_kept
from numkv.core.errors import DTypeError, InvalidArgumentError, ShapeError
from numkv.models.footprint import Layout
from numkv.sequences.blocks.record import TOKEN_BYTES, Record, as_tokens
from numkv.sequences.manager import Manager, Tokens, Trees
from numkv.sequences.moving.rewrite import Kept
from numkv.sequences.reserving.trees import as_tree

NO_FULL_LAYER = "no layer has full attention, and a sliding_window has no meaning after compaction"


def compression_for(layout: Layout, policy: Any) -> Compression | None:
    compression = None if policy is None else as_compression(policy, len(layout.layers))
    if compression is not None and all(group.window is not None for group in layout.groups):
        raise InvalidArgumentError("compression", f"compression has nothing to compress: {NO_FULL_LAYER}")
    return compression


def as_step_tokens(given: Any) -> dict[Hashable, bytes]:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise DTypeError("tokens", f"tokens is a {type(given).__name__}, but must map sequence ids to their tokens")
    checked = {}
    for seq, tokens in given.items():
        try:
            checked[seq] = as_tokens("tokens", tokens)
        except InvalidArgumentError as error:  # named only now, since an id's repr may be slow
            raise type(error)("tokens", error.reason.replace("tokens", f"tokens[{seq!r}]", 1)) from None
    return checked


def as_trees(given: Any, tokens: Tokens, manager: Manager) -> Trees:
    if not isinstance(given, Mapping):
        raise DTypeError("parents", f"parents is a {type(given).__name__}, but must map sequence ids to lists")
    if given and manager.states is not None:
        raise InvalidArgumentError("parents", "parents is given, but a layer's state can follow only one path")
    trees = {}
    for seq, parents in given.items():
        if seq not in tokens:
            raise InvalidArgumentError("parents", f"parents names {seq!r}, but tokens has no such sequence")
        try:
            trees[seq] = as_tree("parents", parents, len(tokens[seq]) // TOKEN_BYTES)
        except InvalidArgumentError as error:
            raise type(error)("parents", error.reason.replace("parents", f"parents[{seq!r}]", 1)) from None
    return trees


def _entries(name: str, given: Any, count: int, what: str, axes: int) -> Any:
    """A list, or an array with so many axes."""
    is_plain = isinstance(given, list | tuple) or (type(given) is np.ndarray and given.dtype == np.int64)
    entries = given if is_plain else as_integers(name, given)  # each head's are copied later
    if isinstance(entries, np.ndarray) and entries.ndim != axes:
        shape = ", ".join(["layers", "KV heads", "tokens kept"][-axes:])
        raise ShapeError(name, f"{name} has shape {entries.shape}, but must be [{shape}]")
    if len(entries) != count:
        raise ShapeError(name, f"{name} has {len(entries)} entries, but must have {count}, one for each {what}")
    return entries


def as_kept_by_layer(given: Any, manager: Manager, record: Record) -> Kept:
    kept, full = {}, set(manager.full_layers)
    try:
        for layer, heads in enumerate(_entries("indices", given, len(manager.layout.layers), "layer", 3)):
            name = f"indices[{layer}]"
            if heads is not None and layer not in full:
                raise InvalidArgumentError(name, f"{name} must be None, since only full attention is compacted")
            if heads is not None:
                held = manager.held_by_head(record, layer)
                entries = enumerate(_entries(name, heads, len(held), "KV head", 2))
                kept[layer] = [as_kept(f"{name}[{head}]", own, {}, held[head]) for head, own in entries]
    except InvalidArgumentError as error:
        raise type(error)("indices", error.reason.replace("][", ", ")) from None
    return kept
