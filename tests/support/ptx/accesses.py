"""Loads, stores and asynchronous copies."""

import re

import numpy as np

from .fault import Fault
from .machine import DTYPES, Machine, Operands, decodes
from .parser import Instruction, Pointer, Register

_VECTOR = r"(?:\.v[24])?\.([bsuf](?:8|16|32|64))"


def shared_access_bytes(instruction: Instruction) -> int | None:
    if instruction.opcode.startswith("cp.async.c") and ".shared" in instruction.opcode:
        return instruction.operands[2]
    match = re.fullmatch(r"(?:ld|st)\.shared(?:\.v(\d))?\.[a-z](\d+)", instruction.opcode)
    return match and int(match[1] or 1) * int(match[2]) // 8


def address_reader(operands: Operands, pointer: Pointer):
    """A function from the machine to the active lanes' addresses."""
    narrow = isinstance(pointer.base, Register) and pointer.base.bits == 32
    read, offset = operands.reader(pointer.base, "s32" if narrow else "s64"), pointer.offset
    return lambda machine: machine.gather(read(machine.registers) + offset if offset else read(machine.registers))


@decodes(rf"ld\.param{_VECTOR}")
def load_parameter(operands: Operands, kind):
    writes, offset = operands.writers(operands[0], kind), operands[1].base + operands[1].offset

    def step(machine: Machine):
        values = np.frombuffer(machine.parameters, DTYPES[kind], len(writes), offset)
        for write, value in zip(writes, values, strict=True):
            write(machine, np.asarray(value))

    return step


@decodes(rf"ld\.(global|shared|local)(?:\.nc)?{_VECTOR}")
def load(operands: Operands, space, kind):
    writes, addresses_of = operands.writers(operands[0], kind), address_reader(operands, operands[1])
    dtype, count = DTYPES[kind], len(writes)

    def step(machine: Machine):
        addresses = addresses_of(machine)
        if space == "global":
            rows = machine.memory.load(addresses, dtype, count)
        else:
            rows = getattr(machine, space).load(machine.lanes, addresses, dtype, count)
        machine.record.access(space, "read", machine.lanes, addresses, dtype.itemsize * count)
        for write, value in zip(writes, machine.scatter(rows), strict=True):
            write(machine, value)

    return step


@decodes(rf"st\.(global|shared|local){_VECTOR}")
def store(operands: Operands, space, kind):
    addresses_of, reads = address_reader(operands, operands[0]), operands.readers(operands[1], kind)
    dtype = DTYPES[kind]

    def step(machine: Machine):
        addresses = addresses_of(machine)
        rows = np.empty((len(addresses), len(reads)), dtype)
        for column, read in enumerate(reads):
            rows[:, column] = machine.gather(read(machine.registers))
        if space == "global":
            machine.memory.store(addresses, rows)
        else:
            getattr(machine, space).store(machine.lanes, addresses, rows)
        machine.record.access(space, "write", machine.lanes, addresses, dtype.itemsize * len(reads))

    return step


@decodes(r"cp\.async\.cg\.shared\.global")
def copy_async(operands: Operands):
    targets_of, sources_of = address_reader(operands, operands[0]), address_reader(operands, operands[1])
    size = operands[2]
    read_extent = operands.reader(operands[3] if len(operands.items) > 3 else size, "s32")

    def step(machine: Machine):
        targets, sources = targets_of(machine), sources_of(machine)
        extents = machine.gather(read_extent(machine.registers))
        if extents.min() < 0 or extents.max() > size:
            raise Fault(f"cp.async source size out of bounds: {extents.min()} to {extents.max()} of {size}")
        if extents.min() == size:
            rows = machine.memory.load(sources, DTYPES["u8"], size)
        else:
            # The manual does not promise that the address of a copy of 0 bytes is ignored.
            rows = machine.memory.load(sources, DTYPES["u8"], size, np.maximum(extents, 1))
            rows *= np.arange(size) < extents[:, None]
        machine.shared.store(machine.lanes, targets, rows, asynchronous=True)
        machine.record.access("global", "read", machine.lanes, sources, extents)
        machine.record.access("shared", "write", machine.lanes, targets, size)

    return step


@decodes(r"cp\.async\.(commit_group|wait_group|wait_all)")
def copy_groups(operands: Operands, name):
    def step(machine: Machine):
        if name != "wait_group":
            machine.shared.commit_copies(machine.lanes)
        if name != "commit_group":
            machine.shared.wait_copies(machine.lanes, operands[0] if name == "wait_group" else 0)

    return step
