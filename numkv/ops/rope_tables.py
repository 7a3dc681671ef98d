"""The tables of rotary position embedding, for each of Transformers' types of scaling."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from numkv.checks.scalars import INT64_MAX, as_float, as_size
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.headroom import require

_DEFAULT_THETA = 10000.0
_KINDS = "default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"
_OLD_NAMES = {"mrope": "default", "su": "longrope"}
_CONTEXT, _ORIGINAL_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"


def _setting(scaling: Mapping[str, Any], name: str, default: float | None = None) -> float:
    given = default if scaling.get(name) is None else scaling[name]
    if given is None:
        raise InvalidArgumentError("scaling", f"scaling needs {name!r}")
    try:
        return as_float(name, given, positive=True)
    except InvalidArgumentError as error:
        raise type(error)("scaling", error.reason) from None


def _llama3_share(scaling: Mapping[str, Any], frequencies: np.ndarray) -> np.ndarray:
    """How much of each frequency is left unscaled: all of those that turn often within the original context."""
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    if high < low:
        raise InvalidArgumentError("scaling", f"scaling has high_freq_factor {high} below low_freq_factor {low}")
    turns = _setting(scaling, _ORIGINAL_CONTEXT) * frequencies / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(float)


def _yarn_share(scaling: Mapping[str, Any], dim: int, theta: float) -> np.ndarray:
    if theta == 1:
        raise InvalidArgumentError("theta", "theta is 1, but yarn scaling needs frequencies that differ")

    def pair_that_turns(times: float) -> float:
        return dim / 2 * math.log(_setting(scaling, _ORIGINAL_CONTEXT) / (2 * math.pi * times)) / math.log(theta)

    first, last = (
        pair_that_turns(_setting(scaling, "beta_fast", 32)),
        pair_that_turns(_setting(scaling, "beta_slow", 1)),
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return 1 - np.clip((np.arange(dim / 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_amplitude(scaling: Mapping[str, Any], factor: float) -> float:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    default = growth(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = growth(_setting(scaling, "mscale")) / growth(_setting(scaling, "mscale_all_dim"))
    return _setting(scaling, "attention_factor", default)


def _stretch(scaling: Mapping[str, Any]) -> float:
    """How many times its original context the model's is."""
    if scaling.get("factor") is not None:
        return _setting(scaling, "factor")
    if (stretch := _setting(scaling, _CONTEXT) / _setting(scaling, _ORIGINAL_CONTEXT)) < 1:
        raise InvalidArgumentError("scaling", f"scaling needs 'factor', or a {_CONTEXT!r} no less than the original")
    return stretch


def _longrope(scaling: Mapping[str, Any], pairs: int, length: int) -> tuple[np.ndarray, float]:
    """What each frequency is divided by, and the amplitude."""
    original = _setting(scaling, _ORIGINAL_CONTEXT)
    factors = {}
    for name in "short_factor", "long_factor":
        if not isinstance(given := scaling.get(name), list | tuple) or len(given) != pairs:
            raise ShapeError("scaling", f"scaling needs {name!r} for longrope: a number for each of {pairs} pairs")
        factors[name] = np.array([_setting({name: each}, name) for each in given])
    amplitude = None
    if scaling.get("attention_factor") is None:
        growth = math.log(max(_stretch(scaling), 1))
        amplitude = math.sqrt(1 + growth / math.log(max(original, 2)))
    return factors["long_factor" if length > original else "short_factor"], _setting(
        scaling, "attention_factor", amplitude
    )


def _frequencies(
    kind: str, dim: int, length: int, theta: float, scaling: Mapping[str, Any]
) -> tuple[np.ndarray, float]:
    """Each pair's angle per position, and the amplitude of the tables."""
    channels = np.arange(0, dim, 2)
    frequencies = theta ** (-channels / dim)
    if kind == "default":
        return frequencies, 1.0
    if kind == "proportional":
        turns = np.arange(len(channels)) < _proportion(scaling) * dim // 2
        return turns * frequencies / _setting(scaling, "factor", 1), 1.0
    if kind == "dynamic":
        growth = 1 + _setting(scaling, "factor") * max(length / _setting(scaling, _CONTEXT) - 1, 0)
        return frequencies * growth ** (-channels / max(dim - 2, 1)), 1.0
    if kind == "longrope":
        factors, amplitude = _longrope(scaling, len(channels), length)
        return frequencies / factors, amplitude
    factor = _stretch(scaling) if kind == "yarn" else _setting(scaling, "factor")
    unscaled, amplitude = np.zeros(len(channels)), 1.0
    if kind == "llama3":
        unscaled = _llama3_share(scaling, frequencies)
    elif kind == "yarn":
        unscaled, amplitude = _yarn_share(scaling, dim, theta), _yarn_amplitude(scaling, factor)
    return frequencies * (unscaled + (1 - unscaled) / factor), amplitude


def _as_scaling(given: Any, max_position: int) -> tuple[str, Mapping[str, Any]]:
    """Its type, and its settings with both contexts filled in."""
    if not isinstance(given, Mapping | None):
        raise DTypeError("scaling", f"scaling is a {type(given).__name__}, but must be a dict")
    scaling = {name: value for name, value in (given or {}).items() if value is not None or name == "truncate"}
    if nested := [name for name, value in scaling.items() if isinstance(value, Mapping)]:
        raise InvalidArgumentError("scaling", f"scaling is by kind of layer: give one, such as scaling[{nested[0]!r}]")
    kind = scaling.get("rope_type", scaling.get("type", None if "factor" in scaling else "default"))
    if not isinstance(kind, str) or (kind := _OLD_NAMES.get(kind, kind)) not in _KINDS:
        raise InvalidArgumentError("scaling", f"scaling has rope_type {kind!r}, but must be one of {', '.join(_KINDS)}")
    if kind == "yarn" and not scaling.keys() & {"factor", _ORIGINAL_CONTEXT}:
        raise InvalidArgumentError("scaling", f"scaling needs 'factor' or {_ORIGINAL_CONTEXT!r}")
    scaling.setdefault(_CONTEXT, max(max_position, 1))
    scaling.setdefault(_ORIGINAL_CONTEXT, scaling[_CONTEXT])
    return kind, scaling


def _proportion(scaling: Mapping[str, Any]) -> float:
    if (proportion := _setting(scaling, "partial_rotary_factor", 1)) > 1:
        raise InvalidArgumentError(
            "scaling", f"scaling has partial_rotary_factor {proportion}, but must have at most 1"
        )
    return proportion


def _rotated_channels(rotary_dim: Any, head_dim: Any, kind: str, scaling: Mapping[str, Any]) -> int:
    proportion = _proportion(scaling)
    if rotary_dim is not None or head_dim is None:
        rotary_dim = as_size("rotary_dim", rotary_dim)
        if rotary_dim % 2:
            raise ShapeError("rotary_dim", f"rotary_dim is {rotary_dim}, but must be even")
    if head_dim is None:
        if proportion != 1:
            taken = "the whole head" if kind == "proportional" else "the channels that rotate"
            advice = f"rotary_dim={rotary_dim} is taken as {taken}: give head_dim= to have it derived"
            warnings.warn(f"scaling has partial_rotary_factor {proportion}, and {advice}", stacklevel=3)
        return rotary_dim
    head_dim = as_size("head_dim", head_dim)
    derived = head_dim if kind == "proportional" else int(head_dim * proportion)
    if rotary_dim is None:
        if not 0 < derived + derived % 2 <= head_dim:
            raise ShapeError("head_dim", f"head_dim is {head_dim}, but {derived} of its channels do not make pairs")
        return derived
    if rotary_dim > head_dim or (rotary_dim != derived and "partial_rotary_factor" in scaling):
        raise ShapeError("rotary_dim", f"rotary_dim is {rotary_dim}, but head_dim and scaling make it {derived}")
    return rotary_dim


def rope_tables(
    rotary_dim: int | None,
    max_position: int,
    *,
    theta: float = _DEFAULT_THETA,
    scaling: Mapping[str, Any] | None = None,
    head_dim: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`(cos, sin)` for `apply_rope`: float32 `[max_position, rotary_dim // 2]`, from float64 angles.

    `scaling` is Transformers' `rope_parameters`, or the older `rope_scaling`, of type default, linear, dynamic, yarn,
    longrope, llama3 or proportional. The tables are those for a sequence of `max_position` tokens, and any attention
    factor is multiplied into them. A `rope_theta` in the dict takes the place of the default `theta`. Add the model's
    `max_position_embeddings` to the dict, unless `max_position` is that.

    With `head_dim`, `rotary_dim` may be None, and follows from `partial_rotary_factor`.

    >>> cos, sin = rope_tables(None, 100, scaling={"rope_type": "default", "partial_rotary_factor": 0.5}, head_dim=128)
    >>> cos.shape
    (100, 32)
    """
    max_position = as_size("max_position", max_position, least=0)
    kind, scaling = _as_scaling(scaling, max_position)
    dim = _rotated_channels(rotary_dim, head_dim, kind, scaling)
    if dim * max(max_position, 1) > INT64_MAX // 8:
        reason = f"max_position is {max_position}, and tables of {dim} channels would overflow 64 bits"
        raise BoundsError("max_position", reason)
    # Each entry is a float64 angle and its cosine, and then two float32.
    require(f"tables of {max_position} positions and {dim} channels", dim // 2 * (max_position + 2) * 24)
    given = as_float("theta", theta, positive=True)
    theta = _setting(scaling, "rope_theta", given)
    if given not in (theta, _DEFAULT_THETA):
        raise InvalidArgumentError("theta", f"theta is {given}, but scaling has rope_theta {theta}")
    frequencies, amplitude = _frequencies(kind, dim, max_position, theta, scaling)
    angles = np.outer(np.arange(max_position), frequencies)
    return (amplitude * np.cos(angles)).astype(np.float32), (amplitude * np.sin(angles)).astype(np.float32)
