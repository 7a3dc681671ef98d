"""A PTX interpreter in NumPy that stands in for `numkv.cuda.runtime.driver`, so that kernels are tested without a GPU.

It is one reading of the PTX manual. It does not see races in global memory or between streams, and its `ex2`, `lg2`,
`rcp` and `mma` round better than the hardware's.
"""

from .assembler import Assembled, assemble, find_tool, float64_arithmetic
from .fault import Fault
from .gpu import Event, InterpretedGPU, interpreted_gpu, launch
from .record import Launch

__all__ = [
    "Assembled",
    "Event",
    "Fault",
    "InterpretedGPU",
    "Launch",
    "assemble",
    "find_tool",
    "float64_arithmetic",
    "interpreted_gpu",
    "launch",
]
