"""Prefill's inner loop: the product of a matrix and a *panel*, whose rows of queries lie along the vector lanes."""

from typing import Any

from numkv.cpu.attention.job import PANEL_ROWS, PANEL_VECTORS
from numkv.cpu.attention.micro_kernels import MicroKernel
from numkv.cpu.compiler.jit import inlined
from numkv.cpu.compiler.structs import Floats
from numkv.cpu.simd.lanewise import fma
from numkv.cpu.simd.tiles import Tile, add_outer, load_tile, outer_adder, store, zeros


@inlined
def lanes(floats: Floats) -> Tile:
    """One number for each row of a panel."""
    return load_tile(zeros(1, PANEL_VECTORS), floats, 0)


def panel_product(kernel: MicroKernel) -> Any:
    """With a dot instruction each float holds two numbers, which are neighbours along the axis that is summed."""
    add, height = outer_adder(kernel.dot.add) if kernel.dot else add_outer, kernel.panel or 1

    def product(matrix: Floats, pitch: int, step: int, panel: Floats, depth: int) -> Tile:
        """Row r is the sum over k of matrix[r * pitch + k * step] * panel[k]."""
        sums = zeros(height, PANEL_VECTORS)
        for _ in range(depth // 4):  # with one a turn, the loop's own instructions would hold up the arithmetic
            sums = add(sums, matrix, pitch, lanes(panel))
            sums = add(sums, matrix + step, pitch, lanes(panel + PANEL_ROWS))
            sums = add(sums, matrix + 2 * step, pitch, lanes(panel + 2 * PANEL_ROWS))
            sums = add(sums, matrix + 3 * step, pitch, lanes(panel + 3 * PANEL_ROWS))
            matrix, panel = matrix + 4 * step, panel + 4 * PANEL_ROWS
        for k in range(depth & 3):
            sums = add(sums, matrix + k * step, pitch, lanes(panel + k * PANEL_ROWS))
        return sums

    return inlined(product)


@inlined
def add_to_shrunk(sums: Floats, shrinks: Tile, newer: Tile) -> None:
    store(sums, fma(load_tile(newer, sums, PANEL_ROWS), shrinks, newer))
