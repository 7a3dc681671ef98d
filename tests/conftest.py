"""The seam between the operation tests and the back ends. A new back end is one more class in `BACKENDS`."""

import numpy as np
import pytest

import numkv

pytest.register_assert_rewrite("guarded", "scenarios", "support")


class CpuBackend:
    device = "cpu"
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


BACKENDS = [pytest.param(CpuBackend, id="cpu")]


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param()


@pytest.fixture
def memory(backend):
    """Guarded arrays on the back end."""
    from guarded import Memory  # Imported late, so that its assertions are rewritten.

    return Memory(backend)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
