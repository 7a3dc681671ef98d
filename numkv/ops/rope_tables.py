"""The tables of rotary position embedding, for each of Transformers' types of scaling."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from numkv.checks.scalars import INT64_MAX, as_float, as_size
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, ShapeError
from numkv.core.headroom import require

_DEFAULT_THETA = 10000.0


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
    turns = _setting(scaling, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(float)


def _yarn_share(scaling: Mapping[str, Any], pairs: int, theta: float, context: float) -> np.ndarray:
    if theta == 1:
        raise InvalidArgumentError("theta", "theta is 1, but yarn scaling needs frequencies that differ")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (2 * math.pi * times)) / math.log(theta)

    first, last = (
        pair_that_turns(_setting(scaling, "beta_fast", 32)),
        pair_that_turns(_setting(scaling, "beta_slow", 1)),
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)


def _yarn_amplitude(scaling: Mapping[str, Any], factor: float) -> float:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    default = growth(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = growth(_setting(scaling, "mscale")) / growth(_setting(scaling, "mscale_all_dim"))
    return _setting(scaling, "attention_factor", default)


def _frequencies(pairs: int, max_position: int, theta: float, scaling: Any) -> tuple[np.ndarray, float]:
    """Each pair's angle per position, and the amplitude of the tables."""
    if scaling is None:
        scaling = {"rope_type": "default"}
    if not isinstance(scaling, Mapping):
        raise DTypeError("scaling", f"scaling is a {type(scaling).__name__}, but must be a dict")
    given, theta = theta, _setting(scaling, "rope_theta", theta)
    if given not in (theta, _DEFAULT_THETA):
        raise InvalidArgumentError("theta", f"theta is {given}, but scaling has rope_theta {theta}")
    frequencies = theta ** (-np.arange(pairs) / pairs)
    kind = scaling.get("rope_type", scaling.get("type"))
    if not isinstance(kind, str) or kind not in ("default", "linear", "llama3", "yarn"):
        raise InvalidArgumentError(
            "scaling", f"scaling has rope_type {kind!r}, but must be default, linear, llama3 or yarn"
        )
    if kind == "default":
        return frequencies, 1.0
    factor, unscaled, amplitude = _setting(scaling, "factor"), np.zeros(pairs), 1.0
    if kind == "llama3":
        unscaled = _llama3_share(scaling, frequencies)
    elif kind == "yarn":
        context = _setting(scaling, "original_max_position_embeddings", max(max_position, 1))
        unscaled, amplitude = _yarn_share(scaling, pairs, theta, context), _yarn_amplitude(scaling, factor)
    return frequencies * (unscaled + (1 - unscaled) / factor), amplitude


def rope_tables(
    rotary_dim: int, max_position: int, *, theta: float = _DEFAULT_THETA, scaling: Mapping[str, Any] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`(cos, sin)` for `apply_rope`: float32 `[max_position, rotary_dim // 2]`, from float64 angles.

    `scaling` is a Hugging Face `rope_scaling` dict of type linear, llama3 or yarn. Yarn's attention factor is
    multiplied into the tables, and its original context defaults to `max_position`. A `rope_theta` in the dict, as
    in Transformers' `rope_parameters`, takes the place of the default `theta`.
    """
    rotary_dim, max_position = as_size("rotary_dim", rotary_dim), as_size("max_position", max_position, least=0)
    if rotary_dim * max(max_position, 1) > INT64_MAX // 8:
        raise BoundsError(
            "max_position",
            f"max_position is {max_position}, and tables of {rotary_dim} channels would overflow 64 bits",
        )
    if rotary_dim % 2:
        raise ShapeError("rotary_dim", f"rotary_dim is {rotary_dim}, but must be even")
    # Each entry is a float64 angle and its cosine, and then two float32.
    require(f"tables of {max_position} positions and {rotary_dim} channels", rotary_dim // 2 * (max_position + 2) * 24)
    frequencies, amplitude = _frequencies(
        rotary_dim // 2, max_position, as_float("theta", theta, positive=True), scaling
    )
    angles = np.outer(np.arange(max_position), frequencies)
    return (amplitude * np.cos(angles)).astype(np.float32), (amplitude * np.sin(angles)).astype(np.float32)
