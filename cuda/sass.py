"""Finds the instructions that a kernel executes for one turn of its work, in its disassembly.

Kernels branch on their options. The *plain path* does all the work and nothing more: of the paths with the most
tensor-core products, asynchronous copies and stored bytes, it is the shortest. So it has no mask or softcap, and no
rare case.
"""

import re
from typing import NamedTuple

from numkv.cuda.compiler.jit import Kernel

_LINE = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);)", re.MULTILINE)
_STORED_BYTES = {"128": 16, "64": 8, "U16": 2, "U8": 1}


class Instruction(NamedTuple):
    opcode: str
    successors: list[int]

    @property
    def work(self) -> int:
        name, *parts = self.opcode.split(".")
        if name == "STG":
            return next((_STORED_BYTES[part] for part in parts if part in _STORED_BYTES), 4)
        return name in ("HMMA", "LDGSTS")


def pinned(text: str, kernel: Kernel, fields: dict[str, int]) -> str:
    """The PTX with constants for the parameters whose names end as in `fields`, so that it has one format's path."""
    for number, name in enumerate(kernel.parameters.fields):
        for ending, value in fields.items():
            if name.endswith(ending):
                load = rf"ld\.param\.([us]\d+)\s+(%\w+), \[{kernel.name}_param_{number}\]"
                text = re.sub(load, rf"mov.\1 \2, {value}", text)
    return text


def _parse(sass: str) -> list[Instruction]:
    labels, lines = {}, []
    for label, *line in _LINE.findall(sass):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    code = []
    for index, (guard, opcode, operands) in enumerate(lines):
        name, successors = opcode.split(".")[0], []
        jumps = name in ("BRA", "BRX") and ".DIV" not in opcode  # Whole warps reach every shuffle.
        if jumps:
            successors += [labels[label] for label in re.findall(r"\.L_\w+", operands)]
        if guard or re.search(r"\bU?P\d", operands) or not (jumps or name in ("EXIT", "RET")):
            successors.append(index + 1)
        code.append(Instruction(opcode, successors))
    return code


def _in_order(code: list[Instruction]) -> list[int]:
    """Each instruction before those that follow it, but for jumps back to the start of a loop."""
    finished, seen, path = [], {0}, [0]
    while path:
        following = next((each for each in code[path[-1]].successors if each not in seen), None)
        if following is None:
            finished.append(path.pop())
        else:
            seen.add(following)
            path.append(following)
    return finished[::-1]


def _plain_path(code: list[Instruction], order: list[int], ends: set[int]) -> list[Instruction]:
    """From the first of `order` to one of `ends`, with one turn of any loop on the way."""
    best = {}  # From each instruction on: the work, minus the length, and the next instruction.
    for index in reversed(order):
        ways = [(*best[each][:2], each) for each in code[index].successors if each in best]
        if ways := [(0, 0, -1)] * (index in ends) + ways:
            work, length, following = max(ways)
            best[index] = work + code[index].work, length - 1, following
    path, index = [], order[0]
    while index in best:
        path.append(code[index])
        index = best[index][2]
    return path


def plain_path(sass: str) -> list[str]:
    """The opcodes of one turn of the loop that feeds the tensor cores or, where there is none, of the whole kernel."""
    code = _parse(sass)
    order = _in_order(code)
    rank = {index: place for place, index in enumerate(order)}
    loops: dict[int, set[int]] = {}
    for index in order:
        for start in code[index].successors:
            if rank[start] <= rank[index]:
                loops.setdefault(start, set()).add(index)
    turns = [_plain_path(code, order[rank[start] :], ends) for start, ends in loops.items()]
    turns = [turn for turn in turns if any(each.opcode.startswith("HMMA") for each in turn)]
    exits = {index for index in order if code[index].opcode == "EXIT"}
    return [each.opcode for each in (min(turns, key=len) if turns else _plain_path(code, order, exits))]
