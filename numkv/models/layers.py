"""What each kind of layer keeps between steps. Public: `AttentionLayer`, `SharedLayer` and `StateLayer`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np

from numkv.checks.scalars import INT64_MAX, as_flag, as_size
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.formats import parse_cache_formats


@dataclass(frozen=True, init=False)
class StateLayer:
    """A recurrent layer, which keeps the same arrays for a sequence whatever its length.

    Each keyword names an array and gives its `(shape, dtype)`. `arrays` maps the names to those pairs.

    >>> StateLayer(conv=((6144, 3), "float32"), recurrent=((32, 128, 128), "float32")).nbytes
    2170880
    """

    arrays: Mapping[str, tuple[tuple[int, ...], np.dtype]]

    def __init__(self, /, **arrays: tuple[Iterable[int], Any]) -> None:
        if not arrays:
            raise InvalidArgumentError("arrays", "arrays must name at least one: a layer that keeps nothing is None")
        checked = {name: _as_shape_and_dtype(name, given) for name, given in arrays.items()}
        object.__setattr__(self, "arrays", MappingProxyType(checked))

    @property
    def nbytes(self) -> int:
        """The size of one sequence's arrays."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.arrays.values())

    def __hash__(self) -> int:
        return hash(frozenset(self.arrays.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _state_layer, (dict(self.arrays),)

    def __repr__(self) -> str:
        shown = (f"{name}={(shape, dtype.name)}" for name, (shape, dtype) in self.arrays.items())
        return f"StateLayer({', '.join(shown)})"


def _state_layer(arrays: dict[str, Any]) -> StateLayer:
    return StateLayer(**arrays)


def _as_shape_and_dtype(name: str, given: Any) -> tuple[tuple[int, ...], np.dtype]:
    if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], tuple | list)):
        raise DTypeError(name, f"{name} is {given!r}, but must be (shape, dtype), such as ((6144, 3), 'float32')")
    shape = tuple(as_size(name, size) for size in given[0])
    try:
        dtype = np.dtype(given[1] if given[1] is not None else object)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if not dtype.isnative or not (dtype.kind in "biufc" or dtype.type.__module__ == ml_dtypes.__name__):
        raise DTypeError(name, f"{name} has dtype {given[1]!r}, but must have a numeric one in native byte order")
    if math.prod(shape) * dtype.itemsize > INT64_MAX:
        raise BoundsError(name, f"{name} has shape {shape}, whose size would overflow 64 bits")
    return shape, dtype


@dataclass(frozen=True)
class AttentionLayer:
    """A layer that stores keys and values for each token. Its attributes are its arguments.

    `value_dim` is the values' head size, if not `head_dim`. With `latent`, the values are the keys' first `value_dim`
    channels. With `sliding_window=W`, a token sees W keys, itself included, and older ones are given back. `dtype`
    overrides the cache's format. `state` is a `StateLayer`, for a layer that is recurrent too.

    >>> gemma = ([AttentionLayer(8, 256, sliding_window=1024)] * 5 + [AttentionLayer(8, 256)]) * 8
    """

    num_kv_heads: int
    head_dim: int
    _: KW_ONLY
    value_dim: int | None = None
    latent: bool = False
    sliding_window: int | None = None
    dtype: Any = None
    state: StateLayer | None = None

    def __post_init__(self) -> None:
        checked = vars(self)
        checked["num_kv_heads"] = as_size("num_kv_heads", self.num_kv_heads)
        checked["head_dim"] = as_size("head_dim", self.head_dim)
        checked["latent"] = as_flag("latent", self.latent)
        for name in "value_dim", "sliding_window":
            if checked[name] is not None:
                checked[name] = as_size(name, checked[name])
        if self.latent and (self.value_dim or 0) > self.head_dim:
            reason = f"but latent values are among the {self.head_dim} channels of the keys"
            raise ShapeError("value_dim", f"value_dim is {self.value_dim}, {reason}")
        if self.dtype is not None:
            keys, values = parse_cache_formats(self.dtype, by_channel=True)
            if self.latent and keys is not values:
                raise DTypeError("dtype", f"dtype is {self.dtype!r}, but latent keys and values share one format")
            # By name, so that equal layers hash alike.
            checked["dtype"] = (keys.name, values.name) if isinstance(self.dtype, tuple | list) else keys.name
        if not isinstance(self.state, StateLayer | None):
            raise DTypeError("state", f"state is a {type(self.state).__name__}, but must be a StateLayer")

    def __repr__(self) -> str:
        given = [(each.name, getattr(self, each.name)) for each in fields(self)[2:]]
        options = "".join(f", {name}={value!r}" for name, value in given if value)
        return f"AttentionLayer({self.num_kv_heads}, {self.head_dim}{options})"


@dataclass(frozen=True)
class SharedLayer:
    """A layer that attends to the keys and values of the earlier layer `source`, under that layer's window.

    It stores nothing.
    """

    source: int

    def __post_init__(self) -> None:
        vars(self)["source"] = as_size("source", self.source, least=0)

    def __repr__(self) -> str:
        return f"SharedLayer({self.source})"


Layer = AttentionLayer | SharedLayer | StateLayer | None


def state_of(layer: Layer) -> StateLayer | None:
    return layer.state if isinstance(layer, AttentionLayer) else layer if isinstance(layer, StateLayer) else None


def as_layers(given: Any) -> tuple[Layer, ...]:
    """A model's layers, of which at least one keeps something, and whose shared ones each have a source."""
    if not isinstance(given, list | tuple):
        raise DTypeError("layers", f"layers is a {type(given).__name__}, but must be a list of layers")
    layers = tuple(given)
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            kinds = "an AttentionLayer, a SharedLayer, a StateLayer or None"
            raise DTypeError("layers", f"layers[{index}] is a {type(layer).__name__}, but must be {kinds}")
        if isinstance(layer, SharedLayer):
            if layer.source >= index:
                raise BoundsError("layers", f"layers[{index}] is {layer}, but its source must be an earlier layer")
            if not isinstance(source := layers[layer.source], AttentionLayer):
                reason = f"but its source must be an AttentionLayer, and is {source}"
                raise InvalidArgumentError("layers", f"layers[{index}] is {layer}, {reason}")
    if not any(layers):
        raise InvalidArgumentError("layers", "layers must have at least one that keeps something")
    return layers
