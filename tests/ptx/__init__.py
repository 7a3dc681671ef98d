"""A PTX interpreter in NumPy that stands in for `numkv.cuda.driver`, so that kernels are tested without a GPU.

It is one reading of the PTX manual. It does not see races in global memory or between streams, and its `ex2`, `lg2`,
`rcp` and `mma` round better than the hardware's.
"""

from .assembler import Resources, assemble, float64_arithmetic
from .fault import Fault
from .gpu import Event, InterpretedGPU, interpreted_gpu
from .record import Launch

__all__ = [
    "Event",
    "Fault",
    "InterpretedGPU",
    "Launch",
    "Resources",
    "assemble",
    "float64_arithmetic",
    "interpreted_gpu",
]
