"""The host, as the `backend` fixture gives it."""

import numpy as np

import numkv


class CpuBackend:
    device = "cpu"
    gpu = None  # The PTX interpreter, on the back end that runs on it.
    examples = 60  # For each Hypothesis property.

    def put(self, array):
        """Return a host array on the device, with the same strides and writability.

        Its whole base is uploaded, once: views of one base stay views of one base.
        """
        return array

    def get(self, array):
        """Return a host copy of a device array."""
        assert isinstance(array, np.ndarray)
        return array.copy()

    def size(self, large, small):
        """Choose between a size for a fast back end and one for a slow back end."""
        return large

    def allocate(self, *args, **options):
        return numkv.PagedCache.allocate(*args, device=self.device, **options)
