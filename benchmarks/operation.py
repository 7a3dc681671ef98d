"""The three measures of an operation: its time, its peak memory and its bandwidth."""

import abc
import math
import statistics
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

_BANDWIDTH_CALLS = 5


def _awaited(call):
    from numkv.cuda.runtime import driver, streams

    def wait():
        call()
        driver.synchronize(streams.DEFAULT)

    return wait


class Operation(abc.ABC):
    """The first parameter is the device."""

    @abc.abstractmethod
    def setup(self, device, *params):
        """Ends with `measure`."""

    def measure(self, device, call, nbytes):
        """`nbytes` is the least that `call` must read and write."""
        self.call, self.nbytes = call if device == "cpu" else _awaited(call), nbytes
        self.call()

    def time_call(self, *params):
        self.call()

    def track_peak_memory(self, device, *params):
        """What the call allocates, its result included. asv's own peakmem would show the process and the inputs."""
        if device != "cpu":
            return math.nan  # tracemalloc does not see a GPU's memory.
        with ThreadPoolExecutor(1) as thread:  # A new thread has no scratch left from earlier calls.
            tracemalloc.start()
            thread.submit(self.call).result()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return peak

    track_peak_memory.unit = "bytes"

    def track_bandwidth(self, *params):
        """Inverted, because asv takes every rise for a regression: 50 ms/GB is 20 GB/s."""
        return statistics.median(timeit.repeat(self.call, number=1, repeat=_BANDWIDTH_CALLS)) * 1e12 / self.nbytes

    track_bandwidth.unit = "ms/GB"
