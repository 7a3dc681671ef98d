"""What a sequence's file holds. docs/sequence-files.md defines the format; every version stays readable.

Version 1 is for layers that are all alike, and stacks them. Version 2 describes each layer, and gives it tensors of
its own. A file is written in the first version that can hold it.
"""

import json
import math
import re
from typing import Any, NamedTuple

import numpy as np

from numkv.core.errors import BoundsError, FormatError, ShapeError
from numkv.models.footprint import Head, Layout
from numkv.models.layers import SharedLayer, state_of
from numkv.sequences import tensor_file
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.history import History
from numkv.sequences.manager import Manager
from numkv.sequences.record import TOKEN, Holding, Record, Recurrence
from numkv.sequences.saved import Saved, blocks_of, is_uniform, part_shapes

_FORMAT = "numkv.sequence"
# The pool bounds the keys, values and states that a file may ask memory for. These bound the rest.
_MOST_TOKENS, _MOST_QUERY_FLOATS = 2**26, 2**28
_ENTRY_BYTES = 128  # more than a header takes for a tensor's dtype, shape and offsets
_COUNT = "[0-9]{1,18}"
_STATES = "state", "previous"

Types = dict[str, tuple[str, tuple[int, ...]]]  # by tensor, its dtype and shape


def _heads(layout: Layout, layer: int, head: Head) -> dict[str, Any]:
    return {
        "num_kv_heads": layout.layers[layer].num_kv_heads,  # type: ignore[union-attr]
        "head_dim": head.head_dim,
        "value_dim": head.value_dim,
        "latent": int(head.latent),
        "key_format": head.key_format.name,
        "value_format": head.value_format.name,
    }


def _describe_alike(layout: Layout) -> dict[str, str]:
    """What must be equal in the cache that saved a file of version 1 and in one that loads it."""
    described = {"num_layers": len(layout.layers)} | _heads(layout, 0, layout.groups[0].head)
    return {name: str(value) for name, value in described.items()}


def _describe_each(layout: Layout) -> list[dict[str, Any]]:
    """The same for version 2."""
    described: list[dict[str, Any]] = [{} for _ in layout.layers]
    for group in layout.groups:
        for index in group.starts:
            described[index] = _heads(layout, index, group.head) | {"sliding_window": group.window}
    for each, layer in zip(described, layout.layers, strict=True):
        if isinstance(layer, SharedLayer):
            each["source"] = layer.source
        if state := state_of(layer):
            each["state"] = {name: [list(shape), dtype.name] for name, (shape, dtype) in state.arrays.items()}
    return described


def _full_layers(layout: Layout) -> list[int]:
    return sorted(layer for group in layout.groups if group.window is None for layer in group.starts)


# ---- Saving


def encode(saved: Saved, layout: Layout) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata, but for the checksum, and the tensors. It empties `saved.parts`, so that only one copy lives."""
    record, parts = saved.record, saved.parts
    if record.tokens.size > _MOST_TOKENS * TOKEN.itemsize or sum(q.size for q in record.queries) > _MOST_QUERY_FLOATS:
        limits = f"{_MOST_TOKENS} tokens and {_MOST_QUERY_FLOATS} numbers of a policy's queries"
        raise BoundsError("seq", f"seq is too long: a file holds at most {limits}")
    metadata = {
        "format": _FORMAT,
        "salt": record.digest_after(0).hex(),
        "length": str(record.length),
        "compacted_at": str(record.compacted_at),
        "unmasked": str(record.length if record.masked_from is None else record.masked_from),
        "prompt_end": str(record.prompt_end),
    }
    tensors: dict[str, np.ndarray] = {"tokens": np.frombuffer(record.tokens.read(), TOKEN)}
    if is_uniform(layout):
        if len({queries.shape for queries in record.queries}) > 1:
            raise ShapeError("seq", "seq cannot be saved before its prompt ends: its layers differ in query heads")
        for part in layout.groups[0].head.parts:
            tensors[part.name] = stacked = np.empty((len(layout.layers), *parts[0, part.name].shape), np.uint8)
            for layer in range(len(stacked)):
                stacked[layer] = parts.pop((layer, part.name))
        tensors |= {"queries": np.stack(record.queries)} if record.queries else {}
        return metadata | {"version": "1", "held": str(record.held(0))} | _describe_alike(layout), tensors
    held = {layer: record.held(number) for number, group in enumerate(layout.groups) for layer in group.starts}
    metadata |= {"version": "2", "layers": json.dumps(_describe_each(layout), separators=(",", ":"))}
    metadata["held"] = ",".join(str(held.get(layer, 0)) for layer in range(len(layout.layers)))
    if record.recurrence.previous_length is not None:
        metadata["previous_length"] = str(record.recurrence.previous_length)
    tensors |= {f"{layer}.{name}": rows for (layer, name), rows in parts.items()}
    tensors |= {f"{layer}.queries": each for layer, each in zip(_full_layers(layout), record.queries, strict=False)}
    for which, state in zip(_STATES, saved.states, strict=True):
        tensors |= {f"{layer}.{which}.{name}": array for (layer, name), array in (state or {}).items()}
    if len(json.dumps([metadata, *tensors])) + _ENTRY_BYTES * len(tensors) > tensor_file._MOST_HEADER_BYTES:
        raise BoundsError(
            "seq", f"seq cannot be saved: a file's header has no room for {len(layout.layers)} such layers"
        )
    return metadata, tensors


# ---- Loading


class Header(NamedTuple):
    """Checked metadata, as a record with no tokens and no blocks."""

    is_stacked: bool
    record: Record


def _field(metadata: dict[str, str], name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text := metadata.get(name, "")):
        raise FormatError(f"its {name} is {text[:80]!r}, but must match {pattern}")
    return text


def _held_if_alike(metadata: dict[str, str], layout: Layout) -> list[int]:
    if not is_uniform(layout):
        raise FormatError("its layers are all alike, but this cache's are not")
    for name, own in _describe_alike(layout).items():
        if (theirs := _field(metadata, name, r"\w{1,20}")) != own:
            raise FormatError(f"its {name} is {theirs}, but this cache's is {own}")
    return [int(_field(metadata, "held", _COUNT))]


def _held_by_group(metadata: dict[str, str], layout: Layout) -> list[int]:
    try:
        described = list(json.loads(metadata["layers"]))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise FormatError("its list of layers is damaged") from None
    if len(described) != len(layout.layers):
        raise FormatError(f"it has {len(described)} layers, but this cache has {len(layout.layers)}")
    for layer, (theirs, own) in enumerate(zip(described, _describe_each(layout), strict=True)):
        if theirs != own:
            raise FormatError(f"its layer {layer} is {str(theirs)[:400]}, but this cache's is {own}")
    held = list(map(int, _field(metadata, "held", f"{_COUNT}(,{_COUNT}){{{len(described) - 1}}}").split(",")))
    for window in {group.window for group in layout.groups}:
        if len({held[layer] for group in layout.groups if group.window == window for layer in group.starts}) > 1:
            raise FormatError("its layers with one window hold unequally many tokens")
    return [held[next(iter(group.starts))] for group in layout.groups]


def check_metadata(metadata: dict[str, str], manager: Manager) -> Header:
    layout = manager.layout
    if metadata.get("format") != _FORMAT:
        raise FormatError("it is not a sequence that numkv saved")
    if (version := _field(metadata, "version", "[0-9]{1,9}")) not in ("1", "2"):
        raise FormatError(f"its format is of version {version}, but this numkv reads only versions 1 and 2")
    held = (_held_if_alike if version == "1" else _held_by_group)(metadata, layout)
    salt = bytes.fromhex(_field(metadata, "salt", f"[0-9a-f]{{{2 * DIGEST_BYTES}}}"))
    counts = {
        name: int(_field(metadata, name, _COUNT)) for name in ("length", "compacted_at", "unmasked", "prompt_end")
    }
    length, compacted_at, unmasked, prompt_end = counts.values()
    previous = None
    if layout.state_starts and "previous_length" in metadata:
        previous = counts["previous_length"] = int(_field(metadata, "previous_length", _COUNT))
    if max(length, prompt_end) > _MOST_TOKENS:
        raise FormatError(f"it has {max(length, prompt_end)} tokens, but a file may have {_MOST_TOKENS}")
    if (
        max(*held, compacted_at, unmasked) > length
        or 0 < prompt_end <= length
        or (previous is not None and previous >= length)
        or any(0 < compacted_at < length - held[group.number] for group in manager.full_groups)
    ):
        raise FormatError(f"its counts of tokens contradict each other: {counts}, with {held} held")
    record = Record(
        History(),
        History(tail=salt),
        length,
        tuple(Holding(NO_BLOCKS, length - count) for count in held),
        Recurrence(previous_length=previous),
        compacted_at,
        unmasked if unmasked < length else None,
        prompt_end,
        started=length > 0,
    )
    _check_fit(record, manager)
    return Header(version == "1", record)


def _check_fit(record: Record, manager: Manager) -> None:
    pool, layout = manager.pool, manager.layout
    if (units := pool.units(blocks_of(layout, record))) > pool.capacity:
        room = f"it takes {units * layout.unit} bytes, but this cache has {pool.capacity * layout.unit}"
        if is_uniform(layout):
            room = f"it holds {record.held(0)} tokens, but this cache has room for {pool.capacity * layout.block_size}"
        raise FormatError(room)
    if record.compacted_at and not manager.full_groups:
        raise FormatError("it was compacted, after which this cache's sliding_window has no meaning")
    for group, (_, dropped) in zip(manager.groups, record.holdings, strict=True):
        if not (record.compacted_at and group.window is None) and dropped > (
            start := group.first_needed(record.length)
        ):
            raise FormatError(f"it holds tokens from position {dropped}, but this cache attends from {start}")


def _state_names(layout: Layout, record: Record) -> list[dict[tuple[int, str], str]]:
    """The tensors of the current state and of the previous one. The state at length 0 has none."""
    arrays = [(layer, name) for layer, starts in layout.state_starts.items() for name in starts]
    return [
        {(layer, name): f"{layer}.{which}.{name}" for layer, name in arrays if length}
        for which, length in zip(_STATES, (record.length, record.recurrence.previous_length), strict=True)
    ]


def _query_shape(found: tuple[int, ...], layout: Layout, record: Record, layer: int) -> tuple[int, int, int]:
    """What a layer's queries must be, given that their tokens and heads are the file's to choose."""
    number, group = next((number, group) for number, group in enumerate(layout.groups) if layer in group.starts)
    tokens, heads = found[:2] if len(found) == 3 else (0, 0)
    if not heads or heads % layout.layers[layer].num_kv_heads:  # type: ignore[union-attr]
        raise FormatError(f"its queries have the shape {found}, which does not fit this cache")
    return min(tokens, record.held(number)), heads, group.head.head_dim


def check_tensors(found: Types, header: Header, layout: Layout) -> None:
    """From the header alone."""
    record, shapes = header.record, part_shapes(layout, header.record)
    in_prompt = found.get("tokens") == ("I64", (record.prompt_end,)) and record.prompt_end
    expected: Types = {"tokens": ("I64", (in_prompt or record.length,))}
    if header.is_stacked:
        layers = len(layout.layers)
        expected |= {name: ("U8", (layers, *shape)) for (_, name), shape in shapes.items()}
        if "queries" in found:
            expected["queries"] = "F32", (layers, *_query_shape(found["queries"][1][1:], layout, record, 0))
    else:
        expected |= {f"{layer}.{name}": ("U8", shape) for (layer, name), shape in shapes.items()}
        for layer in _full_layers(layout):
            if (name := f"{layer}.queries") in found:
                expected[name] = "F32", _query_shape(found[name][1], layout, record, layer)
        for names in _state_names(layout, record):
            for (layer, name), tensor in names.items():
                shape, dtype = state_of(layout.layers[layer]).arrays[name]  # type: ignore[union-attr]
                expected[tensor] = "U8", (math.prod(shape) * dtype.itemsize,)
    if sum(math.prod(filter(None, shape)) for dtype, shape in expected.values() if dtype == "F32") > _MOST_QUERY_FLOATS:
        raise FormatError(f"its queries have more than {_MOST_QUERY_FLOATS} numbers")
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise FormatError(f"its tensor {name[:80]!r} is {found.get(name)}, but must be {expected.get(name)}")


def decode(header: Header, tensors: dict[str, np.ndarray], manager: Manager) -> Saved:
    def of_layer(layer: int, name: str) -> Any:
        if header.is_stacked:
            return tensors[name][layer] if name in tensors else None
        return tensors.get(f"{layer}.{name}")

    record = header.record._replace(tokens=History().extended(tensors["tokens"].tobytes()))
    if manager.compression and (wanted := manager.compression.wanted_queries(record.length, record.prompt_end)):
        queries = [of_layer(layer, "queries") for layer in manager.full_layers]
        if any(each is None or len(each) < wanted for each in queries):
            raise FormatError(
                f"its prompt is unfinished, and it lacks the last {wanted} queries, which compression needs"
            )
        record = record._replace(queries=tuple(each[-wanted:] for each in queries))
    current, previous = (
        {array: tensors[tensor] for array, tensor in names.items()} or None
        for names in _state_names(manager.layout, record)
    )
    return Saved(record, {part: of_layer(*part) for part in part_shapes(manager.layout, record)}, (current, previous))
