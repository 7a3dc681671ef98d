"""Device arrays of any geometry, set between guard bands, each with a twin on the host.

A test runs an operation on the device arrays and the reference on the twins. Comparing whole buffers then shows that
the right bytes were written and that no others were.
"""

import operator

import numpy as np

import numkv
from numkv import reference

# A destination may be refused unless its last axis is contiguous.
DESTINATION_VIEWS = ["contiguous", "padded", "transposed", "reversed", "unaligned", "odd strides"]
INPUT_VIEWS = [*DESTINATION_VIEWS, "fortran", "stepped", "flipped", "broadcast", "read-only"]

GUARD_BYTES = 512


class Twin:
    """One argument twice: `device` for numkv and `host` for the reference."""

    def __init__(self, device, host):
        self.device = device
        self.host = host


class TwinArray(Twin):
    def __init__(self, backend, staged, host):
        super().__init__(backend.put(staged), host)
        self._backend = backend
        self._staged = staged

    def view(self, make_view):
        return TwinArray(self._backend, make_view(self._staged), make_view(self.host))

    def __getitem__(self, index):
        return self.view(lambda array: array[index])

    def get(self):
        return self._backend.get(self.device)

    def accept(self):
        """Let the twin take the device's values, which were checked within a tolerance."""
        self.host[...] = self.get()


class Memory:
    def __init__(self, backend):
        self.backend = backend
        self._buffers = []

    def place(self, values, view="contiguous"):
        """Lay `values` out as `view` says. A broadcast view repeats the first head's values."""
        values = np.asarray(values)
        strides = _strides(values.shape, values.itemsize, view)
        spans = [max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True)]
        shift = 1 if view == "unaligned" else 0
        offset = GUARD_BYTES + shift - sum(span for span in spans if span < 0)
        size = 2 * GUARD_BYTES + sum(map(abs, spans)) + values.itemsize

        # Guards read as NaN in every float format, and differ between buffers so that copying one over another shows.
        buffer = np.full(size, 0xFF, np.uint8)
        buffer[shift::2] -= len(self._buffers) % 15

        def carve(base):
            return np.ndarray(values.shape, values.dtype, base, offset, strides)

        carve(buffer)[...] = values
        host_buffer = buffer.copy()
        self._buffers.append(TwinArray(self.backend, buffer, host_buffer))
        array = TwinArray(self.backend, carve(buffer), carve(host_buffer))
        return array.view(read_only) if view in ("read-only", "broadcast") else array

    def assert_equals_twins(self):
        for number, buffer in enumerate(self._buffers):
            differing = np.flatnonzero(buffer.get() != buffer.host) - GUARD_BYTES
            assert differing.size == 0, f"array {number} differs from its twin at bytes {differing[:8]}"


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def on_device(name, *args, **options):
    return _call(operator.attrgetter(name)(numkv), "device", args, options)


def on_both(name, *args, **options):
    """Return what an operation gives on the device, and what the reference gives on the twins."""
    return on_device(name, *args, **options), _call(getattr(reference, name), "host", args, options)


def _call(function, side, args, options):
    return function(*_pick(args, side), **{name: _pick(value, side) for name, value in options.items()})


def _pick(value, side):
    if type(value) in (list, tuple):
        return type(value)(_pick(item, side) for item in value)
    return getattr(value, side) if isinstance(value, Twin) else value


def _strides(shape, itemsize, view):
    last = len(shape) - 1
    innermost_first = {"fortran": range(last + 1), "transposed": [last, *range(last)]}.get(view, range(last, -1, -1))
    strides = [0] * len(shape)
    stride = itemsize * (2 if view == "stepped" else 1)
    for axis in innermost_first:
        strides[axis] = -stride if view == "flipped" or (view == "reversed" and axis != last) else stride
        stride *= max(shape[axis], 1) + (1 if view == "padded" else 0)
        stride += 1 if view == "odd strides" else 0
    if view == "broadcast":
        strides[min(1, last)] = 0
    return strides
