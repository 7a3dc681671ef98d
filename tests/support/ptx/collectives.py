"""Barriers, shuffles, votes and the tensor core. The scheduler has gathered the threads before these run."""

import functools
import operator

import numpy as np

from .accesses import address_reader
from .fault import Fault
from .machine import DTYPES, WARP, Machine, Operands, decodes

NEED_WHOLE_WARP = ("shfl", "vote", "ldmatrix", "mma")


def _require_full_mask(operands: Operands) -> None:
    if operands[-1] not in (-1, 0xFFFFFFFF):
        raise Fault(f"unknown instruction form `{operands.text}`: only the full member mask is interpreted")


@decodes(r"(?:bar|barrier)\.sync")
def barrier(operands: Operands):
    if operands.items != [0]:
        raise Fault(f"unknown instruction form `{operands.text}`: only barrier 0 is interpreted")
    return lambda machine: machine.shared.barrier(machine.lanes, of_every_live_lane=machine.mask is None)


@decodes(r"bar\.warp\.sync")
def syncwarp(operands: Operands):
    _require_full_mask(operands)
    return lambda machine: machine.shared.syncwarp(machine.lanes)


@decodes(r"shfl\.sync\.(bfly|idx)\.b32")
def shuffle(operands: Operands, mode):
    _require_full_mask(operands)
    if operands[3] != WARP - 1 or isinstance(operands[0], list):
        raise Fault(f"unknown instruction form `{operands.text}`: only whole-warp shuffles are interpreted")
    write = operands.writer(operands[0], "b32")
    read_value, read_lane = operands.reader(operands[1], "b32"), operands.reader(operands[2], "s32")

    def step(machine: Machine):
        lane = read_lane(machine.registers) & WARP - 1
        source = machine.all_lanes ^ lane if mode == "bfly" else machine.all_lanes & -WARP | lane
        write(machine, machine.everywhere(read_value(machine.registers)).take(source))

    return step


@decodes(r"vote\.sync\.(ballot\.b32|any\.pred|all\.pred)")
def vote(operands: Operands, form):
    _require_full_mask(operands)
    mode, kind = form.split(".")
    write, read = operands.writer(operands[0], kind), operands.reader(operands[1], "pred")

    def step(machine: Machine):
        ballot = np.packbits(machine.everywhere(read(machine.registers)), bitorder="little").view(np.uint32)
        write(machine, {"ballot": ballot, "any": ballot != 0, "all": ballot == 0xFFFFFFFF}[mode].repeat(WARP))

    return step


@decodes(r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16")
def load_matrices(operands: Operands, transposed):
    writes, addresses_of = operands.writers(operands[0], "b32"), address_reader(operands, operands[1])

    def step(machine: Machine):
        addresses = addresses_of(machine)
        matrices = machine.shared.load(machine.lanes, addresses, DTYPES["u16"], 8).reshape(-1, 4, 8, 8)
        machine.record.access("shared", "read", machine.lanes, addresses, 16)
        if transposed:
            matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
        # Read row by row, a matrix is its 32 lanes' words in order.
        words = matrices.view(np.uint32).reshape(-1, 4, WARP).swapaxes(0, 1).reshape(4, -1)
        for write, value in zip(writes, machine.scatter(words.T), strict=True):
            write(machine, value)

    return step


@functools.cache
def _float32_table(kind: str) -> np.ndarray:
    return np.arange(1 << 16, dtype=np.uint16).view(DTYPES[kind]).astype(np.float32)


def _matrix(machine: Machine, fragments: list[np.ndarray], kind: str) -> np.ndarray:
    """[warps, 8 or 16, 16] from fragments that are its 8 x 8 quarters or halves, taken column by column."""
    row_blocks = len(fragments) // 2
    words = np.empty((machine.size // WARP, row_blocks, 8, 2, 4), np.uint32)
    for position, fragment in enumerate(fragments):
        words[:, position % row_blocks, :, position // row_blocks] = machine.everywhere(fragment).reshape(-1, 8, 4)
    return _float32_table(kind).take(words.view(np.uint16), mode="wrap").reshape(-1, 8 * row_blocks, 16)


@decodes(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(f16|bf16)\.\1\.f32")
def multiply_accumulate(operands: Operands, kind):
    writes = operands.writers(operands[0], "f32")
    reads_a, reads_b = operands.readers(operands[1], "b32"), operands.readers(operands[2], "b32")
    reads_c = operands.readers(operands[3], "f32")

    def step(machine: Machine):
        registers = machine.registers
        fragments = [read(registers) for read in reads_a]
        key, a = machine.last_matrix  # Kernels multiply one A by many Bs in a row.
        if a is None or not all(map(operator.is_, key, (DTYPES[kind], *fragments))):
            a = _matrix(machine, fragments, kind)
            machine.last_matrix = (DTYPES[kind], *fragments), a
        product = a @ _matrix(machine, [read(registers) for read in reads_b], kind).swapaxes(1, 2)
        # Lane 4g + t holds columns 2t and 2t + 1 of row g, and then of row g + 8.
        parts = product.reshape(-1, 2, WARP, 2).transpose(1, 3, 0, 2).reshape(4, -1)
        sums = [part + read(registers) for part, read in zip(parts, reads_c, strict=True)]
        for write, value in zip(writes, sums, strict=True):
            write(machine, value)

    return step
