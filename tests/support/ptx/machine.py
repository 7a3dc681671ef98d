"""The state of the threads that run together, and the decoding of operands into closures over it.

A register is an array with one lane for each thread, or a scalar while all threads agree. Values are never changed
in place, so a `mov` copies nothing.
"""

import re
from collections.abc import Callable

import ml_dtypes
import numpy as np

from .fault import Fault
from .parser import SPECIAL_REGISTERS, Instruction, Register

WARP = 32
DTYPES = {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}") for kind in "bus" for bits in (8, 16, 32, 64)
}
DTYPES |= {f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)}
DTYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)}
POISON = {1: np.True_, 8: np.uint8(0xFF), 16: np.uint16(0xFFFF), 32: np.uint32(2**32 - 1), 64: np.uint64(2**64 - 1)}


class Machine:
    """Several thread blocks of one launch, side by side in the lanes."""

    def __init__(self, registers: list, grid: tuple[int, ...], blocks: range, threads: int) -> None:
        self.threads = threads
        self.size = len(blocks) * threads
        self.all_lanes = np.arange(self.size)
        thread = (self.all_lanes % threads).astype(np.uint32)
        block = np.unravel_index(blocks.start + self.all_lanes // threads, grid, order="F")
        special = [thread, 0, 0, threads, 1, 1, *block, *grid, thread % WARP]
        self.registers = [np.asarray(value, np.uint32) for value in special] + registers[len(SPECIAL_REGISTERS) :]
        self.lanes = self.all_lanes  # The active ones.
        self.mask = None  # The same as booleans, or None while no live lane is inactive.
        self.parameters = self.memory = self.shared = self.local = self.record = None
        self.last_matrix = ((), None)

    def everywhere(self, value: np.ndarray) -> np.ndarray:
        return value if value.ndim else np.full(self.size, value)

    def gather(self, value: np.ndarray) -> np.ndarray:
        """The active lanes of a register."""
        if not value.ndim:
            return np.full(len(self.lanes), value)
        return value if self.lanes is self.all_lanes else value[self.lanes]

    def scatter(self, rows: np.ndarray) -> np.ndarray:
        """One register for each column of `rows`, which has a row for each active lane."""
        if self.lanes is self.all_lanes:
            return np.ascontiguousarray(rows.T)
        registers = np.zeros((rows.shape[1], self.size), rows.dtype)
        registers[:, self.lanes] = rows.T
        return registers


Step = Callable[[Machine], None]
_DECODERS: list[tuple[re.Pattern, Callable[..., Step]]] = []
_FOUND: dict[str, tuple] = {}


def decodes(pattern: str):
    """Register a decoder for opcodes that match in full. It gets the operands, and then the pattern's groups."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


def decode(instruction: Instruction, temporaries: set[int]) -> Step:
    opcode = instruction.opcode
    if opcode not in _FOUND:
        for pattern, decoder in _DECODERS:
            if match := pattern.fullmatch(opcode):
                _FOUND[opcode] = decoder, match.groups()
                break
        else:
            raise Fault(f"unknown instruction `{instruction.text}`")
    decoder, groups = _FOUND[opcode]
    return decoder(Operands(instruction, temporaries), *groups)


class Operands:
    def __init__(self, instruction: Instruction, temporaries: set[int]) -> None:
        self.items = instruction.operands
        self.text = instruction.text
        self.temporaries = temporaries

    def __getitem__(self, position: int):
        return self.items[position]

    def reader(self, operand, kind: str) -> Callable[[list], np.ndarray]:
        dtype = DTYPES[kind]
        if isinstance(operand, int):
            bits = np.array(operand % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}")
            constant = np.array(operand != 0) if kind == "pred" else bits.view(dtype)
            return lambda registers: constant
        if not isinstance(operand, Register):
            raise Fault(f"unknown operand {operand} in `{self.text}`")
        index = operand.index
        if operand.bits > 8 * dtype.itemsize:
            wide, narrow = DTYPES[f"u{operand.bits}"], DTYPES[f"u{8 * dtype.itemsize}"]
            return lambda registers: registers[index].view(wide).astype(narrow).view(dtype)

        def read(registers):
            value = registers[index]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def writer(self, operand, kind: str) -> Callable[[Machine, np.ndarray], None]:
        if operand == "_":
            return lambda machine, value: None
        index = operand.index

        def overwrite(machine, value):
            machine.registers[index] = value

        def merge(machine, value):
            if machine.mask is not None:
                value = np.where(machine.mask, value, machine.registers[index].view(value.dtype))
            machine.registers[index] = value

        write = overwrite if index in self.temporaries else merge
        if operand.bits <= 8 * DTYPES[kind].itemsize:
            return write
        narrow = DTYPES[kind if kind[0] == "s" else f"u{8 * DTYPES[kind].itemsize}"]
        wide = DTYPES[f"u{operand.bits}"]
        return lambda machine, value: write(machine, value.view(narrow).astype(wide))

    def readers(self, operand, kind: str) -> list:
        return [self.reader(item, kind) for item in (operand if isinstance(operand, list) else [operand])]

    def writers(self, operand, kind: str) -> list:
        return [self.writer(item, kind) for item in (operand if isinstance(operand, list) else [operand])]

    def apply(self, function: Callable[..., np.ndarray], result: str, *sources: str) -> Step:
        """The step that sets the first operand to `function` of the others, which have the types `sources`."""
        if len(self.items) != 1 + len(sources) or isinstance(self.items[0], list):
            raise Fault(f"unknown instruction form `{self.text}`")
        write = self.writer(self.items[0], result)
        reads = [self.reader(operand, kind) for operand, kind in zip(self.items[1:], sources, strict=True)]
        match reads:  # The common lengths are spelled out, because building a list would cost as much as the ufunc.
            case [a]:
                return lambda m: write(m, function(a(m.registers)))
            case [a, b]:
                return lambda m: write(m, function(a(m.registers), b(m.registers)))
            case [a, b, c]:
                return lambda m: write(m, function(a(m.registers), b(m.registers), c(m.registers)))
        return lambda m: write(m, function(*[read(m.registers) for read in reads]))
