"""What the translations of other systems' operators have in common."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from numkv.checks.arrays import arrays_among, check_axes, check_destination, check_dtype, check_shape
from numkv.checks.indices import as_integers
from numkv.checks.scalars import as_integer
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import BARE_FORMATS, FLOAT_FORMATS, format_of
from numkv.core.operands import Array, Indices, Plane, Scoring, Sequences
from numkv.dispatch import backends
from numkv.interop.views import as_array
from numkv.ops.checked import Outcome, run
from numkv.paged.storage import unit_scale

Plan = TypeVar("Plan")
Choice = TypeVar("Choice", int, str)
Frozen = tuple[Any, np.dtype, tuple[int, ...]]

_PLAIN = {int, float, bool, str, bytes, type(None)}
COMPUTE_FORMATS = {dtype: each for dtype, each in FLOAT_FORMATS.items() if dtype in BARE_FORMATS}


@functools.lru_cache(maxsize=16)
def _plans(build: Callable[..., Any], *args: Any) -> Any:
    return build(*args)


def remembered(build: Callable[..., Plan], *args: Any) -> Plan:
    """`build(*args)`, kept by value. These operators get a step's indices anew in each layer; one plan serves all."""
    return _plans(build, *args)


@functools.lru_cache(maxsize=64, typed=True)
def _options(check: Callable[..., Any], *options: Any) -> Any:
    return check(*options)


def checked_once(check: Callable[..., Plan], *options: Any) -> Plan:
    """`check(*options)`, kept if they are plain numbers and names."""
    return _options(check, *options) if _PLAIN.issuperset(map(type, options)) else check(*options)


def not_implemented(arg: str, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(arg, f"{arg} asks for {what}, which numkv does not implement")


def as_choice(arg: str, given: Any, allowed: Collection[Choice]) -> Choice:
    """One of some integers or names. ONNX keeps names as bytes."""
    if isinstance(next(iter(allowed)), int):
        given = as_integer(arg, given)
    elif isinstance(given, bytes):
        given = given.decode(errors="replace")
    elif not isinstance(given, str):
        raise DTypeError(arg, f"{arg} is {given!r}, but must be a string")
    if given not in allowed:
        raise InvalidArgumentError(arg, f"{arg} is {given!r}, but must be one of {', '.join(map(repr, allowed))}")
    return given


def as_index_array(arg: str, given: Any) -> np.ndarray:
    """`as_integers`, which here also takes a list of equally long lists."""
    if isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple):
        rows = [as_integers(arg, row) for row in given]
        if len({row.shape for row in rows}) > 1:
            raise ShapeError(arg, f"{arg} has rows of different lengths")
        return np.stack(rows)
    return as_integers(arg, given)


def frozen(arg: str, given: Any) -> Frozen:
    """A private copy of an index argument that `remembered` can look up. What a plan checks is checked once a step."""
    if type(given) is not np.ndarray or given.dtype.kind not in "iu":
        given = as_index_array(arg, given)
        if given.dtype == object:
            return tuple(given.flat), given.dtype, given.shape
    return given.tobytes(), given.dtype, given.shape


def thawed(indices: Frozen) -> np.ndarray:
    data, dtype, shape = indices
    return (np.frombuffer(data, dtype) if type(data) is bytes else np.array(data, dtype)).reshape(shape)


def as_one_integer(arg: str, given: Any) -> int:
    """An integer, or an array that holds one."""
    if type(given) is int:
        return given
    exact = given if type(given) is np.ndarray and given.dtype.kind in "iu" else as_integers(arg, given)
    if exact.size != 1:
        raise ShapeError(arg, f"{arg} has shape {exact.shape}, but must hold one integer")
    return int(exact.item())


def both_or_neither(first: str, given: Any, second: str, other: Any) -> bool:
    """Whether a pair of optional arguments is there."""
    if (given is None) != (other is None):
        missing, present = (first, second) if given is None else (second, first)
        raise InvalidArgumentError(missing, f"{missing} must be given with {present}")
    return given is not None


def _owner(given: Any) -> int | None:
    """The identity of the NumPy array that allocated an argument's memory, if there is one."""
    if type(given) is not np.ndarray:
        return None
    owner = given if given.base is None else given.base
    return id(owner) if type(owner) is np.ndarray and owner.flags.owndata else None


def check_destinations(device: str, destinations: Mapping[str, Array], arguments: Mapping[str, Any]) -> None:
    """`arguments` may be as they were given, None and lists included. Those named as destinations do not count."""
    owners = set(map(_owner, destinations.values()))  # comparing these is quicker than comparing each pair of arrays
    suspects = None if None in owners else {None, *owners}
    others = {
        arg: given
        for arg, given in arguments.items()
        if given is not None and arg not in destinations and (suspects is None or _owner(given) in suspects)
    }
    if others:
        others = arrays_among(device, **others)
    for arg, destination in destinations.items():
        check_destination(arg, destination, others)
        others[arg] = destination


def check_reach(device: str, keys_arg: str, keys: int, rows_arg: str, rows: int) -> None:
    """The back end's own refusal would come from `attend`, after the cache has been written."""
    limit = backends[device].LONGEST
    if max(keys, rows) >= limit:
        arg, asked = (keys_arg, f"{keys} keys") if keys >= limit else (rows_arg, f"{rows} queries for a KV head")
        raise BoundsError(arg, f"{arg} gives {asked}, but attention on {device} takes fewer than {limit}")


def attend(
    query: Array, keys: Plane, values: Plane, sequences: Sequences, scoring: Scoring, out: Array, lse: Array = None
) -> None:
    """The back end's `attend`. The layers of a step share `sequences`, and so replay the first one's launch."""
    operands = out, lse, query, *keys.arrays, *values.arrays, *scoring[4:]
    run(_attend, operands, (keys.format, keys.dynamic, values.format, values.dynamic, *scoring[:4]), step=sequences)


def _attend(*arguments: Any) -> Outcome:
    operands = arguments[:12]
    out, lse, query, key_rows, key_scales, key_groups, value_rows, value_scales, value_groups, *arrays = operands
    key_format, key_dynamic, value_format, value_dynamic, *numbers, sequences = arguments[12:]
    keys = Plane(key_rows, key_format, key_scales, key_dynamic, key_groups)
    values = Plane(value_rows, value_format, value_scales, value_dynamic, value_groups)
    record = backends[query.device].attend(query, keys, values, sequences, Scoring(*numbers, *arrays), out, lse)
    return Outcome(record=record, operands=operands, written=range(2))


def as_tables(cos_cache: Any, sin_cache: Any, device: str, axes: str, count: int) -> tuple[Array, Array]:
    cos, sin = as_array("cos_cache", cos_cache, device), as_array("sin_cache", sin_cache, device)
    check_axes("cos_cache", cos, axes, count)
    format_of("cos_cache", cos.dtype, FLOAT_FORMATS)
    check_shape("sin_cache", sin, cos.shape, "that of cos_cache")
    check_dtype("sin_cache", sin, cos.dtype, "cos_cache")
    return cos, sin


def tokens_first(array: Array) -> Array:
    """`[block, head, token, channel]` as the rows that a back end takes, or the reverse."""
    return array.transpose(0, 2, 1, 3)


def split_heads(arg: str, array: Array, heads: int) -> Array:
    """A view in which the last axis has become heads and channels."""
    *tokens, width = array.shape
    if width % heads or not width:
        raise ShapeError(arg, f"{arg} has {width} channels, but must have a positive multiple of its {heads} heads")
    return array.reshape(*tokens, heads, width // heads)


def bare_plane(arg: str, rows: Array) -> Plane:
    stored = format_of(arg, rows.dtype, BARE_FORMATS)
    return Plane(rows, stored, unit_scale(rows.device) if stored.quantised else None)


def sequences_of(tables: Any, seq_lens: Any, query_lens: Any, first_queries: Any, query_offsets: Any) -> Sequences:
    """From checked integers, where one number stands for every sequence."""
    tables = np.array(tables, np.int64, order="C")
    columns = np.empty((4, len(tables)), np.int64)
    columns[0], columns[1], columns[2], columns[3] = seq_lens, query_lens, first_queries, query_offsets
    return Sequences(tables.ravel(), np.arange(len(tables), dtype=np.int64) * tables.shape[1], *columns)


def dense_sequences(count: int, seq_lens: Any, query_lens: Any, query_offsets: Any) -> Sequences:
    """For arrays with a block for each sequence."""
    return sequences_of(np.arange(count)[:, None], seq_lens, query_lens, 0, query_offsets)


def runs(firsts: Any, tokens: int, start: Any = 0, stop: Any = None) -> Indices:
    """For `tokens` tokens of each sequence b: those from `start[b]` to `stop[b]` count up from `firsts[b]`.

    The others are -1, which skips them.
    """
    firsts, start, stop = (np.asarray(x).reshape(-1, 1) for x in (firsts, start, tokens if stop is None else stop))
    numbers = np.arange(tokens)
    counted = np.where((numbers >= start) & (numbers < stop), firsts + numbers - start, -1)
    return Indices(counted.astype(np.int64, copy=False).ravel())
