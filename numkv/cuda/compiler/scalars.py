"""The numbers that kernels take and compute with."""

from typing import Annotated, Any

import numpy as np

from numkv.cuda.compiler.toolkit import types

# A kernel's parameters are annotated with these, or with named tuples of them.
Int32 = Annotated[int, types.int32]
Int64 = Annotated[int, types.int64]
Float32 = Annotated[float, types.float32]
Address = Annotated[int, types.int64, "address"]  # Signed, because Numba unifies uint64 and int64 as float64.

# Numba widens integer arithmetic to 64 bits and float literals to float64. These casts narrow them again.
i32: Any = np.int32
u32: Any = np.uint32
i64: Any = np.int64
f32: Any = np.float32
