"""Basic blocks, in an order in which diverged threads meet again as early as they can."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from .parser import SPECIAL_REGISTERS, Instruction, Module, Pointer, Register

BARRIERS = ("bar.sync", "barrier.sync")
_ENDS_BLOCK = ("bra", "ret", "exit")


@dataclass(eq=False)
class Block:
    instructions: list[Instruction]
    successors: list["Block"] = field(default_factory=list)  # Of a guarded branch: taken, then not taken.
    rank: int = 0


def basic_blocks(module: Module) -> list[Block]:
    """The reachable blocks by rank: each after its predecessors, and a loop's body before its exit."""
    code = module.instructions
    starts = {0, len(code), *module.labels.values()}
    starts |= {index + 1 for index, instruction in enumerate(code) if instruction.opcode.startswith(_ENDS_BLOCK)}
    starts |= {index for index, instruction in enumerate(code) if instruction.opcode.startswith(BARRIERS)}
    blocks = {start: Block(code[start:stop]) for start, stop in pairwise(sorted(starts))}
    for start, block in blocks.items():
        last = block.instructions[-1]
        if last.opcode in ("bra", "bra.uni"):
            block.successors.append(blocks[module.labels[last.operands[0]]])
        if last.guard or not last.opcode.startswith(_ENDS_BLOCK):
            block.successors.append(blocks[start + len(block.instructions)])
    depth = _loop_depths(_reverse_postorder(blocks[0], Counter()))
    ordered = _reverse_postorder(blocks[0], depth)
    for rank, block in enumerate(ordered):
        block.rank = rank
    return ordered


def _reverse_postorder(entry: Block, depth: Counter) -> list[Block]:
    finished, seen, path = [], {entry}, [entry]
    while path:
        if unseen := [block for block in path[-1].successors if block not in seen]:
            path.append(min(unseen, key=depth.__getitem__))  # What is visited first ends up last.
            seen.add(path[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]


def _loop_depths(ordered: list[Block]) -> Counter:
    position = {block: index for index, block in enumerate(ordered)}
    predecessors = {block: [] for block in ordered}
    for block in ordered:
        for successor in block.successors:
            predecessors[successor].append(block)
    depth = Counter()
    for header in ordered:
        if latches := [block for block in predecessors[header] if position[block] >= position[header]]:
            depth.update(_closure(latches, predecessors.__getitem__, {header}))
    return depth


def _closure(roots: list[Block], neighbours, found: set[Block]) -> set[Block]:
    pending = list(roots)
    while pending:
        if (block := pending.pop()) not in found:
            found.add(block)
            pending += neighbours(block)
    return found


def reachable(block: Block) -> set[Block]:
    return _closure([block], lambda each: each.successors, set())


def registers_in(operand) -> list[Register]:
    if isinstance(operand, Pointer):
        return registers_in(operand.base)
    if isinstance(operand, list):
        return [register for item in operand for register in registers_in(item)]
    return [operand] if isinstance(operand, Register) else []


def temporaries(blocks: list[Block]) -> set[int]:
    """Registers whose value never outlives a block. Inactive lanes may overwrite those, which saves masking."""
    mentioned, carried = set(), set(range(len(SPECIAL_REGISTERS)))
    for block in blocks:
        written = set()
        for opcode, operands, _, guard in block.instructions:
            writes_first = operands and not isinstance(operands[0], Pointer) and not opcode.startswith("bar")
            read = registers_in(operands[1:] if writes_first else operands) + ([guard[0]] if guard else [])
            carried |= {register.index for register in read} - written
            if writes_first:
                written |= {register.index for register in registers_in(operands[0])}
        mentioned |= written
    return mentioned - carried
