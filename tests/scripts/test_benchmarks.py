"""CI runs every benchmark through asv, but has no GPU: here the CUDA rows' own code runs on the interpreter."""

import math

from benchmarks.attention import Merge


def test_an_operation_reports_memory_and_bandwidth(backend):
    device, benchmark = backend.device.partition(":")[0], Merge()
    benchmark.tokens = 1
    benchmark.setup(device, "float16")
    assert benchmark.nbytes == 3 * 32 * (128 * 2 + 4)
    assert benchmark.track_bandwidth(device, "float16") > 0
    peak = benchmark.track_peak_memory(device, "float16")
    assert peak >= 32 * 128 * 2 if device == "cpu" else math.isnan(peak)
