"""The kinds of wrong argument that several operations share."""

import dataclasses

import numpy as np
from numpy.lib.stride_tricks import as_strided

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError
from support.guarded import read_only


@dataclasses.dataclass
class Fault:
    arg: str
    label: str
    value: object  # Or a function that makes it from the valid call.
    error: type = InvalidArgumentError
    alone: bool = True  # Otherwise two arguments disagree, and the error may name either.


def values(arg, error, *wrong, alone=True):
    return [Fault(arg, " ".join(repr(value).split())[:60], value, error, alone) for value in wrong]


def array_faults(arg, fixed_axes, wrong_dtypes):
    """Faults of a data array whose `fixed_axes` must agree with other arguments."""

    def resized(axis, change):
        def make(call):
            array = getattr(call, arg).host
            return call.array(*(size + change * (n == axis) for n, size in enumerate(array.shape)), dtype=array.dtype)

        return make

    def retyped(dtype):
        return lambda call: call.array(*getattr(call, arg).host.shape, dtype=dtype)

    return [
        *values(arg, DTypeError, "text", {}),
        Fault(arg, "objects", lambda call: getattr(call, arg).host.astype(object), alone=False),
        Fault(arg, "extra axis", lambda call: getattr(call, arg)[None], ShapeError),
        Fault(arg, "missing axis", lambda call: getattr(call, arg)[0, ...], ShapeError),
        *(
            Fault(arg, f"axis {axis} {change:+}", resized(axis, change), ShapeError, alone=False)
            for axis in fixed_axes
            for change in (1, -1)
        ),
        *(Fault(arg, dtype, retyped(dtype), DTypeError, alone=False) for dtype in wrong_dtypes),
    ]


def repeat_first(array):
    return as_strided(array, strides=(0, *array.strides[1:]))


def overlap_by_one_element(array):
    return as_strided(array, strides=(array.strides[0] - array.itemsize, *array.strides[1:]))


def destination_faults(arg):
    views = {read_only: InvalidArgumentError, repeat_first: OverlapError, overlap_by_one_element: OverlapError}
    return [
        Fault(arg, view.__name__, lambda call, view=view: getattr(call, arg).view(view), error)
        for view, error in views.items()
    ]


def aliases(arg, *destinations):
    """Faults that lay `arg` over the memory of another argument."""

    def laid_over(other):
        def make(call):
            array = getattr(call, arg).host
            return getattr(call, other).view(lambda base: base.reshape(-1)[-array.size :].reshape(array.shape))

        return make

    return [Fault(arg, f"aliases {other}", laid_over(other), OverlapError, alone=False) for other in destinations]


def index_faults(arg, valid, limit, counted=True):
    """Faults of indices below `limit`. The bad one comes last, where a kernel would have written the others."""
    *head, last = valid
    return [
        *values(arg, BoundsError, *([*head, bad] for bad in (-1, limit, 2**32 + last, 2**63 - 1, 2**63, 2**64 + last))),
        *values(arg, BoundsError, np.int8([*head, -128]), np.int64([*head, -(2**63)]), np.uint64([*head, 2**64 - 1])),
        *values(arg, DTypeError, [*head, float(last)], [*head, True], [*head, np.True_], [*head, None], "text"),
        *values(arg, DTypeError, np.float32(valid), np.array(valid, bool)),
        *values(arg, ShapeError, [valid], np.array(valid)[:, None]),
        *values(arg, InvalidArgumentError, [*head, [last]]),
        *(values(arg, ShapeError, head, [], alone=False) if counted else []),
        Fault(arg, "on the device", lambda call: call.memory.place(np.int32([*head, limit])), BoundsError),
    ]


def count_faults(arg):
    return [*values(arg, InvalidArgumentError, 0, -1, alone=False), *values(arg, DTypeError, 2.0, True, "2")]


def scale_faults(arg):
    return [
        *values(arg, InvalidArgumentError, 0, -1.0, np.nan, np.inf, 1e-60, 1e60, [1.0, 0.0], [1.0, np.nan]),
        *values(arg, ShapeError, [1.0], [1.0, 1.0, 1.0], [[1.0, 1.0]]),
        *values(arg, DTypeError, "1.0", 1j),
    ]


def batch_faults(arg):
    """Faults of a step of three tokens on a cache of four blocks of four."""
    return [
        Fault(arg, "block size", lambda _: numkv.Batch([[0], [1]], [5, 3], [2, 1], block_size=8), alone=False),
        Fault(arg, "last block", lambda _: numkv.Batch([[0, 1], [4]], [5, 3], [2, 1], block_size=4), BoundsError),
        Fault(arg, "earlier block", lambda _: numkv.Batch([[4, 1], [2]], [6, 3], [2, 1], block_size=4), BoundsError),
        Fault(arg, "tokens", lambda _: numkv.Batch([[0, 1], [2]], [5, 3], [2, 2], block_size=4), ShapeError, False),
    ]


def cache_faults(arg):
    return [*values(arg, DTypeError, "text"), Fault(arg, "an array", lambda call: call.stored_keys, DTypeError)]


NOT_FLOATS = ["int32", "bool", "complex64"]


def attention_options(call, mask_shape):
    per_head = {name: call.array(4) for name in ("alibi_slopes", "sinks")}
    return {
        "scale": 0.3,
        "causal": True,
        "sliding_window": 3,
        "softcap": 9.0,
        **per_head,
        "mask": call.array(*mask_shape),
    }


def option_faults(mask_rank):
    return [
        *values("scale", InvalidArgumentError, np.nan, np.inf, -np.inf, 1e60),
        *values("scale", DTypeError, "0.3", 1j, [0.3, 0.3]),
        *values("softcap", InvalidArgumentError, 0, -1.0, np.nan, np.inf),
        *values("softcap", DTypeError, "9", 1j),
        *count_faults("sliding_window"),
        *array_faults("alibi_slopes", [0], ["complex64"]),
        *array_faults("sinks", [0], ["complex64"]),
        *(
            fault
            for fault in array_faults("mask", range(mask_rank), ["int32", "complex64"])
            if fault.label != "missing axis"
        ),
    ]


def out_faults(rank):
    return [*array_faults("out", range(rank), ["float16", "float64", "int32"]), *destination_faults("out")]
