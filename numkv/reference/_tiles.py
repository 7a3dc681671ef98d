"""What rounding a block to a format scaled by channel leaves of its tokens."""

import numpy as np

from numkv.reference._storage import _GROUP, _ROTATION, _fit_levels, _join, _split, float64

_TILE = 32
_LEAST_STEP, _LARGEST = 2.0**-24, 65504.0  # of float16


def _float16(x: np.ndarray) -> np.ndarray:
    return float64(np.clip(x, -_LARGEST, _LARGEST).astype(np.float16))


def _round_tile(keys: np.ndarray, bits: int, again: bool) -> np.ndarray:
    """A token that is not finite has no part in the steps and zeros, and reads back as NaN."""
    is_finite = np.isfinite(keys).all(axis=-1, keepdims=True)
    finite = np.clip(keys[is_finite[:, 0]], -_LARGEST, _LARGEST)
    if not len(finite):
        return np.full_like(keys, np.nan)
    least, most = (0, 15) if bits == 4 else (-127, 127)
    lowest, highest = finite.min(axis=0), finite.max(axis=0)
    unit = np.maximum((highest - lowest) / (most - least), _LEAST_STEP)
    if again:
        # Steps are powers of two and zeros their multiples, so a later step that is no larger loses nothing.
        step = 2.0 ** np.ceil(np.log2(unit))
        zero = _float16((np.rint(lowest / step) - least) * step)
    elif bits == 4:
        # Sixteen even levels give first codes; the step and zero are the least-squares line through those.
        exact = (finite - lowest) / unit
        first = np.rint(exact)
        spread = (first * first).mean(axis=0) - first.mean(axis=0) ** 2
        covariance = (first * exact).mean(axis=0) - first.mean(axis=0) * exact.mean(axis=0)
        step = _float16(np.maximum(covariance / np.where(spread == 0, 1, spread) * unit, _LEAST_STEP))
        zero = _float16(lowest + unit * exact.mean(axis=0) - step * first.mean(axis=0))
    else:
        zero = _float16((lowest + highest) / 2)
        step = _float16(np.maximum(highest - zero, zero - lowest) / most + _LEAST_STEP)
    codes = np.clip(np.rint((np.where(is_finite, keys, 0) - zero) / step), least, most)
    return np.where(is_finite, codes * step + zero, np.nan)


def round_keys(block: np.ndarray, bits: int, again: bool = False) -> np.ndarray:
    """One head's keys `[block_size, D]`."""
    tiles = np.split(float64(block), range(_TILE, len(block), _TILE))
    return np.concatenate([_round_tile(tile, bits, again) for tile in tiles])


def round_values(values: np.ndarray, bits: int) -> np.ndarray:
    """Any rows `[..., D]`. Each group of channels is rotated, and the whole row shares a scale."""
    dim = values.shape[-1]
    padded = np.pad(float64(values), [(0, 0)] * (values.ndim - 1) + [(0, -dim % _GROUP)])
    with np.errstate(all="ignore"):
        rotated = _join(_split(padded, _GROUP) @ _ROTATION.T)
        rotated = np.where(np.isfinite(padded).all(axis=-1, keepdims=True), rotated, np.nan)
        if bits == 4:
            codes, step, zero = _fit_levels(rotated)
            stored = codes * step + zero
        else:
            scale = np.abs(rotated).max(axis=-1, keepdims=True) / 127
            stored = np.rint(rotated / np.where(scale == 0, 1, scale)) * scale
        return _join(_split(stored, _GROUP) @ _ROTATION)[..., :dim]
