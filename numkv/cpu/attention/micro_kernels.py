"""The table of micro-kernels: what attention's innermost loops multiply with, and the tiles of sums that they keep.

Decode takes up to four rows at a time, and prefill a panel of rows.
"""

from typing import NamedTuple

from numkv.cpu.compiler.target import INSTRUCTION_SET
from numkv.cpu.simd.dots import BFLOAT16_DOT, INT8_DOT, INT16_DOT, NIBBLE_DOT, Dot

# What the stored numbers are taken for. Every format can be widened to floats.
FLOATS, INTEGERS, BFLOAT16S = range(3)
ROUNDED_INTEGERS = 3  # those of a format that is scaled by channel: the same micro-kernel, in other sweeps


class MicroKernel(NamedTuple):
    """Without a `dot` it multiplies and adds in float32. It serves only the stages for which it has a tile."""

    dot: Dot | None = None
    keys: tuple[int, ...] = ()  # for 1 to 4 rows: the vectors of sums that a row has while it scores keys
    values: tuple[int, ...] = ()  # and while it weighs values
    tiles: tuple[int, ...] = ()  # and while it scores keys that are scaled by channel
    panel: int = 0  # the keys, or the channels of values, that meet a panel at a time
    nibble_dot: Dot | None = None  # decode's for codes of 4 bits, if that is not `dot`


_AVX512 = "AVX-512", "AVX-512 VNNI", "AVX-512 BF16"
_WIDE_INT16 = MicroKernel(INT16_DOT, keys=(1, 1, 1, 1), values=(2, 2, 2, 2), tiles=(2, 2, 2, 2), panel=8)
_TABLE = [
    (["generic"], FLOATS, MicroKernel(None, keys=(4, 4, 2, 2), values=(8, 4, 4, 4), panel=4)),
    (["AVX", "AVX2"], FLOATS, MicroKernel(None, keys=(4, 4, 2, 2), values=(8, 4, 2, 2), panel=4)),
    (["AVX2"], INTEGERS, MicroKernel(INT16_DOT, keys=(2, 2, 2, 2), values=(2, 2, 2, 2), tiles=(2, 2, 2, 2), panel=2)),
    (["AVX-512F", *_AVX512], FLOATS, MicroKernel(None, keys=(4, 4, 4, 4), values=(4, 4, 4, 4), panel=8)),
    (["AVX-512", "AVX-512 BF16"], INTEGERS, _WIDE_INT16),
    # Bytes need as many dots, but half the unpacking, which on Intel's cores competes with the dots.
    (["AVX-512 VNNI"], INTEGERS, _WIDE_INT16._replace(nibble_dot=NIBBLE_DOT)),
    (["AVX-512 BF16"], BFLOAT16S, MicroKernel(BFLOAT16_DOT, panel=8)),
    (["NEON", "NEON sdot"], FLOATS, MicroKernel(None, keys=(4, 4, 4, 4), values=(16, 8, 4, 4), panel=8)),
    (["NEON sdot"], INTEGERS, MicroKernel(INT8_DOT, keys=(4, 4, 2, 2), values=(4, 4, 4, 4), tiles=(4, 4, 2, 2))),
]


def micro_kernel(numbers: int) -> MicroKernel:
    """This processor's, or one that serves no stage."""
    return next((row for sets, kind, row in _TABLE if INSTRUCTION_SET in sets and kind == numbers), MicroKernel())
