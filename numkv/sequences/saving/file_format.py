"""What a sequence's file holds. docs/sequence-files.md defines the format; every version stays readable.

Version 1 is for layers that are all alike, and stacks them. Version 2 describes each layer, and gives it tensors of
its own. Version 3 adds what only some sequences have: rounded blocks, unequal heads, positions and angles. A file is
written in the first version that can hold it.
"""

import itertools
import json
import math
import re
from typing import Any, NamedTuple

import numpy as np

from numkv.core.errors import BoundsError, FormatError, ShapeError
from numkv.models.footprint import Group, Head, Layout, blocks_for
from numkv.models.layers import SharedLayer, state_of
from numkv.sequences.blocks.history import History
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.blocks.record import TOKEN, Holding, Holdings, Record, Recurrence, Turn
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.manager import Manager
from numkv.sequences.saving import tensor_file
from numkv.sequences.saving.loading import fitted
from numkv.sequences.saving.saved import Saved, blocks_of, is_uniform, part_shapes

_FORMAT = "numkv.sequence"
# The pool bounds the keys, values and states that a file may ask memory for. These bound the rest.
_MOST_TOKENS, _MOST_QUERY_FLOATS = 2**26, 2**28
_ENTRY_BYTES = 128  # more than a header takes for a tensor's dtype, shape and offsets
_COUNT = "[0-9]{1,18}"
_TABLE = f"{_COUNT}(:{_COUNT}-{_COUNT})?"  # the tokens held, and the entries that are rounded
_LARGEST_BLOCK = 2**16
_STATES = "state", "previous"

Types = dict[str, tuple[str, tuple[int, ...]]]  # by tensor, its dtype and shape


def _heads(layout: Layout, layer: int, head: Head) -> dict[str, Any]:
    return {
        "num_kv_heads": layout.layers[layer].num_kv_heads,  # type: ignore[union-attr]
        "head_dim": head.head_dim,
        "value_dim": head.value_dim,
        "latent": int(head.latent),
        "key_format": (head.rounded or head.key_format).name,
        "value_format": (head.rounded or head.value_format).name,
    }


def _describe_alike(layout: Layout) -> dict[str, str]:
    """What must be equal in the cache that saved a file of version 1 and in one that loads it."""
    described = {"num_layers": len(layout.layers)} | _heads(layout, 0, layout.groups[0].head)
    return {name: str(value) for name, value in described.items()}


def _describe_each(layout: Layout) -> list[dict[str, Any]]:
    """The same for version 2."""
    described: list[dict[str, Any]] = [{} for _ in layout.layers]
    for group in layout.groups:
        for index in group.heads:
            described[index] = _heads(layout, index, group.head) | {"sliding_window": group.window}
    for each, layer in zip(described, layout.layers, strict=True):
        if isinstance(layer, SharedLayer):
            each["source"] = layer.source
        if state := state_of(layer):
            each["state"] = {name: [list(shape), dtype.name] for name, (shape, dtype) in state.arrays.items()}
    return described


def _full_layers(layout: Layout) -> list[int]:
    return sorted(layer for group in layout.groups if group.window is None for layer in group.heads)


# ---- Saving


def _describe_tables(record: Record, layout: Layout) -> str:
    described = ["0"] * len(layout.layers)
    for group, holdings in zip(layout.groups, record.holdings, strict=True):
        tables = [
            str(record.length - dropped) + f":{rounded.start}-{rounded.stop}" * bool(group.head.rounded)
            for _, dropped, rounded in holdings
        ]
        for layer, heads in group.heads.items():
            described[layer] = "/".join(tables if len(tables) == 1 else tables[heads.start : heads.stop])
            described[layer] += "/" * (len(tables) > 1)
    return ",".join(described)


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
    is_plain = record.positions is None and record.turn is None and not any(each.head.rounded for each in layout.groups)
    is_plain = is_plain and all(len(each) == 1 for each in record.holdings)
    if is_uniform(layout) and is_plain:
        if len({queries.shape for queries in record.queries}) > 1:
            raise ShapeError("seq", "seq cannot be saved before its prompt ends: its layers differ in query heads")
        for part in layout.groups[0].head.parts:
            tensors[part.name] = stacked = np.empty((len(layout.layers), *parts[0][0][part.name].shape), np.uint8)
            for layer in range(len(stacked)):
                stacked[layer] = parts[layer][0].pop(part.name)
        tensors |= {"queries": np.stack(record.queries)} if record.queries else {}
        return metadata | {"version": "1", "held": str(record.most_held)} | _describe_alike(layout), tensors
    metadata |= {"version": "2" if is_plain else "3", "held": _describe_tables(record, layout)}
    metadata |= {"layers": json.dumps(_describe_each(layout), separators=(",", ":"))}
    if not is_plain:
        metadata["block_size"] = str(saved.block_size)
        tensors |= {f"{layer}.positions": np.concatenate(heads) for layer, heads in (record.positions or {}).items()}
    if record.turn is not None:
        metadata |= {"turned_from": str(record.turn.start), "interleaved": str(int(record.turn.interleaved))}
        tensors |= {f"{layer}.angles": angles for layer, angles in record.turn.angles.items()}
    if record.recurrence.previous_length is not None:
        metadata["previous_length"] = str(record.recurrence.previous_length)
    for layer, tables in parts.items():
        for name in list(tables[0]):
            own = [each.pop(name) for each in tables]
            tensors[f"{layer}.{name}"] = own[0] if len(own) == 1 else np.concatenate(own)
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

    version: int
    record: Record
    block_size: int


def _field(metadata: dict[str, str], name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text := metadata.get(name, "")):
        raise FormatError(f"its {name} is {text[:80]!r}, but must match {pattern}")
    return text


def _tables_if_alike(metadata: dict[str, str], layout: Layout) -> list[list[str]]:
    if not is_uniform(layout):
        raise FormatError("its layers are all alike, but this cache's are not")
    for name, own in _describe_alike(layout).items():
        if (theirs := _field(metadata, name, r"\w{1,20}")) != own:
            raise FormatError(f"its {name} is {theirs}, but this cache's is {own}")
    return [[_field(metadata, "held", _COUNT)]]


def _tables_by_group(metadata: dict[str, str], layout: Layout, version: int) -> list[list[str]]:
    try:
        described = list(json.loads(metadata["layers"]))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise FormatError("its list of layers is damaged") from None
    if len(described) != len(layout.layers):
        raise FormatError(f"it has {len(described)} layers, but this cache has {len(layout.layers)}")
    for layer, (theirs, own) in enumerate(zip(described, _describe_each(layout), strict=True)):
        if theirs != own:
            raise FormatError(f"its layer {layer} is {str(theirs)[:400]}, but this cache's is {own}")
    entry = _COUNT if version == 2 else f"({_TABLE}|({_TABLE}/)+)"
    held, tables = _field(metadata, "held", f"{entry}(,{entry}){{{len(described) - 1}}}").split(","), []
    for group in layout.groups:
        entries = [held[layer] for layer in group.heads]
        if group.window is None and [each.count("/") for each in entries] == list(map(len, group.heads.values())):
            tables.append("".join(entries).split("/")[:-1])
        elif "/" not in entries[0] and len(set(entries)) == 1:
            tables.append(entries[:1])
        else:
            raise FormatError("its layers with one window hold unequally many tokens")
    return tables


def _holdings(tables: list[str], group: Group, length: int, block_size: int, is_served: bool) -> Holdings:
    holdings = []
    for table in tables:
        held, *entries = map(int, re.split("[:-]", table))
        start, stop = entries or (1, 1)
        # A window that a drop has moved to position 0 may begin with a rounded block. It is then never served.
        firsts = (1,) if group.window is None or not entries else (0,) if held < length else (1, int(is_served))
        blocks = max(blocks_for(held, block_size), start)
        if bool(entries) != bool(group.head.rounded) or start not in firsts or not start <= stop <= blocks:
            raise FormatError(f"its table {table} does not fit its format")
        holdings.append(Holding(NO_BLOCKS, length - held, range(start, stop)))
    return tuple(holdings)


def check_metadata(metadata: dict[str, str], manager: Manager) -> Header:
    layout = manager.layout
    if metadata.get("format") != _FORMAT:
        raise FormatError("it is not a sequence that numkv saved")
    if (version := _field(metadata, "version", "[0-9]{1,9}")) not in ("1", "2", "3"):
        raise FormatError(f"its format is of version {version}, but this numkv reads only versions 1 to 3")
    tables = _tables_if_alike(metadata, layout) if version == "1" else _tables_by_group(metadata, layout, int(version))
    block_size = layout.block_size
    if version == "3" and any(group.head.rounded for group in layout.groups):
        block_size = int(_field(metadata, "block_size", "[1-9][0-9]{0,17}"))
        if block_size > max(_LARGEST_BLOCK, layout.block_size):
            raise FormatError(f"its block_size is {block_size}, but must be at most {_LARGEST_BLOCK}")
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
    holdings = tuple(
        _holdings(own, group, length, block_size, unmasked > 0 or not length)
        for own, group in zip(tables, layout.groups, strict=True)
    )
    held, turn = [length - each.dropped for own in holdings for each in own], None
    in_full = [each.dropped for group in manager.full_groups for each in holdings[group.number]]
    if version == "3" and "turned_from" in metadata:
        counts["turned_from"] = int(_field(metadata, "turned_from", _COUNT))
        turn = Turn(counts["turned_from"], {}, _field(metadata, "interleaved", "[01]") == "1")
    if (
        max(*held, compacted_at, unmasked) > length
        or (turn is not None and not (unmasked <= turn.start <= length and unmasked < length))
        or (not compacted_at and any(len(own) > 1 for own in holdings))
        or 0 < prompt_end <= length
        or (previous is not None and previous >= length)
        or any(0 < compacted_at < dropped for dropped in in_full)
    ):
        raise FormatError(f"its counts of tokens contradict each other: {counts}, with {held} held")
    record = Record(
        History(),
        History(tail=salt),
        length,
        holdings,
        Recurrence(previous_length=previous),
        compacted_at,
        unmasked if unmasked < length else None,
        prompt_end,
        started=length > 0,
        turn=turn,
        reworked=compacted_at,
    )
    _check_fit(fitted(manager, record, block_size), manager)
    return Header(int(version), record, block_size)


def _check_fit(record: Record, manager: Manager) -> None:
    pool, layout = manager.pool, manager.layout
    if (grains := pool.grains(blocks_of(manager, record))) > pool.capacity:
        room = f"it takes {grains * layout.grain} bytes, but this cache has {pool.capacity * layout.grain}"
        if is_uniform(layout) and len(record.holdings[0]) == 1 and not layout.groups[0].head.rounded:
            most = pool.capacity // pool.unit * layout.block_size
            room = f"it holds {record.most_held} tokens, but this cache has room for {most}"
        raise FormatError(room)
    if record.compacted_at and not manager.full_groups:
        raise FormatError("it was compacted, after which this cache's sliding_window has no meaning")
    for group, [(_, dropped, _), *_] in zip(manager.groups, record.holdings, strict=True):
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
    group = next(group for group in layout.groups if layer in group.heads)
    tokens, heads = found[:2] if len(found) == 3 else (0, 0)
    if not heads or heads % layout.layers[layer].num_kv_heads:  # type: ignore[union-attr]
        raise FormatError(f"its queries have the shape {found}, which does not fit this cache")
    return min(tokens, record.length), heads, group.head.head_dim


def _older(layout: Layout, record: Record) -> dict[int, list[int]]:
    """For each head with full attention, how many of its tokens are before `compacted_at`."""
    return {
        layer: [record.compacted_at - holdings[head % len(holdings)].dropped for head in heads]
        for group, holdings in zip(layout.groups, record.holdings, strict=True)
        for layer, heads in group.heads.items()
        if group.window is None
    }


def _optional(found: Types, layout: Layout, record: Record) -> Types:
    """Version 3's positions and angles."""
    expected: Types = {}
    if record.compacted_at and any(name.endswith(".positions") for name in found):
        expected |= {f"{layer}.positions": ("I64", (sum(own),)) for layer, own in _older(layout, record).items()}
    for group in layout.groups if record.turn else ():
        most = (group.head.head_dim - group.head.latent * group.head.value_dim) // 2
        for name in (
            {f"{layer}.angles" for layer in group.heads} & found.keys()
            if group.window or not record.compacted_at
            else ()
        ):
            expected[name] = "F64", (min(max(found[name][1], default=0), most) or 1,) * bool(most)
    return expected


def check_tensors(found: Types, header: Header, layout: Layout) -> None:
    """From the header alone."""
    record, shapes = header.record, part_shapes(layout, header.record, header.block_size)
    in_prompt = found.get("tokens") == ("I64", (record.prompt_end,)) and record.prompt_end
    expected: Types = {"tokens": ("I64", (in_prompt or record.length,))}
    if header.version == 1:
        layers = len(layout.layers)
        expected |= {name: ("U8", (layers, *shape)) for name, shape in shapes[0][0].items()}
        if "queries" in found:
            expected["queries"] = "F32", (layers, *_query_shape(found["queries"][1][1:], layout, record, 0))
    else:
        for layer, tables in shapes.items():
            for name, (_, *row) in tables[0].items():
                expected[f"{layer}.{name}"] = "U8", (sum(each[name][0] for each in tables), *row)
        expected |= _optional(found, layout, record) if header.version == 3 else {}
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


def _split(rows: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    return np.split(rows, np.cumsum(counts)[:-1])


def decode(header: Header, tensors: dict[str, np.ndarray], manager: Manager) -> Saved:
    def of_layer(layer: int, name: str) -> Any:
        if header.version == 1:
            return tensors[name][layer] if name in tensors else None
        return tensors.get(f"{layer}.{name}")

    record = header.record._replace(tokens=History().extended(tensors["tokens"].tobytes()))
    layout = manager.layout
    if manager.compression is not None:
        wanted = manager.compression.prompt_queries(record.length, record.prompt_end)
        queries = [of_layer(layer, "queries") for layer in manager.full_layers]
        if (count := min(0 if each is None else len(each) for each in queries)) < wanted:
            reason = f"it lacks the last {wanted} queries, which compression needs"
            raise FormatError(f"its prompt is unfinished, and {reason}")
        count = wanted if manager.compression.slack is None else min(count, manager.compression.window)
        record = record._replace(queries=tuple(each[-count:] for each in queries if count))
    if any(name.endswith(".positions") for name in tensors):
        positions = {at: _split(of_layer(at, "positions"), own) for at, own in _older(layout, record).items()}
        for own in itertools.chain(*positions.values()):
            known = own[np.argmax(own != -1) :] if (own != -1).any() else own[:0]
            if (np.diff(known, prepend=-1, append=record.compacted_at) <= 0).any():
                raise FormatError("its positions do not ascend from 0 to where it was compacted")
        record = record._replace(positions=positions)
    if record.turn is not None:
        angles = {at: each for at in manager.memory.caches if (each := of_layer(at, "angles")) is not None}
        if not all(each.ndim == 1 and np.isfinite(each).all() for each in angles.values()):
            raise FormatError("its angles are not finite vectors")
        record = record._replace(turn=record.turn._replace(angles=angles))
    parts = {}
    for layer, tables in part_shapes(layout, record, header.block_size).items():
        pieces = {name: _split(of_layer(layer, name), [each[name][0] for each in tables]) for name in tables[0]}
        parts[layer] = [{name: own[number] for name, own in pieces.items()} for number in range(len(tables))]
    current, previous = (
        {array: tensors[tensor] for array, tensor in names.items()} or None
        for names in _state_names(manager.layout, record)
    )
    return Saved(record, parts, (current, previous), header.block_size)
