"""PTX text to a flat list of instructions with resolved operands."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .fault import Fault

SHARED_BASE = 1024  # Not 0, so that a kernel which forgets to add it goes out of bounds.
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
)

_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_PARAMETER = re.compile(
    r"\.param\s+(?:\.align (\d+)\s+)?\.[a-z](\d+)\s+(?:\.ptr[^,]*?\s)?(\w+)(?:\[(\d+)\])?\s*(?:,|$)"
)


class Register(NamedTuple):
    index: int
    bits: int


class Pointer(NamedTuple):
    base: Register | int
    offset: int


class Instruction(NamedTuple):
    """Operands are registers, pointers, immediates (as their bits), labels, or lists of those."""

    opcode: str
    operands: list
    text: str
    guard: tuple[Register, bool] | None = None  # Only branches keep one: the predicate and the value that jumps.


@dataclass
class Module:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_bits: list[int] = field(default_factory=lambda: [32] * len(SPECIAL_REGISTERS))
    parameter_bytes: int = 0
    local_bytes: int = 0


def parse(text: str) -> Module:
    return _Parser(re.sub(r"//.*", "", text)).module


def _align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class _Parser:
    def __init__(self, text: str) -> None:
        entry = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)[^{]*", text, re.DOTALL)
        self.module = Module(entry[1])
        self.symbols = dict.fromkeys(re.findall(r"\.extern \.shared .*?(\w+)\[\]", text), SHARED_BASE)
        self.scopes = [{name: Register(index, 32) for index, name in enumerate(SPECIAL_REGISTERS)}]
        for alignment, bits, name, count in _PARAMETER.findall(entry[2].strip()):
            self.symbols[name] = _align(self.module.parameter_bytes, int(alignment or int(bits) // 8))
            self.module.parameter_bytes = self.symbols[name] + int(bits) // 8 * int(count or 1)
        for statement in _STATEMENT.finditer(text, entry.end()):
            if statement["brace"] == "{":
                self.scopes.append({})
            elif statement["brace"]:
                self.scopes.pop()
                if len(self.scopes) == 1:
                    break
            elif statement["label"]:
                self.module.labels[statement["label"]] = len(self.module.instructions)
            elif statement["text"].startswith("."):
                self.directive(statement["text"])
            else:
                self.instruction(" ".join(statement["text"].split()))
        self.module.instructions.append(Instruction("ret", [], "ret"))

    def directive(self, text: str) -> None:
        if registers := re.fullmatch(r"\.reg\s+\.(?:pred|[a-z]+(\d+))\s+(.*)", text):
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", registers[2]):
                for full_name in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                    self.scopes[-1][full_name] = Register(len(self.module.register_bits), int(registers[1] or 1))
                    self.module.register_bits.append(int(registers[1] or 1))
        elif local := re.fullmatch(r"\.local\s+\.align (\d+)\s+\.b8\s+(\w+)\[(\d+)\]", text):
            self.symbols[local[2]] = _align(self.module.local_bytes, int(local[1]))
            self.module.local_bytes = self.symbols[local[2]] + int(local[3])
        elif not text.startswith(".pragma"):
            raise Fault(f"unknown instruction or directive `{text}`")

    def instruction(self, text: str) -> None:
        negated, predicate, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        operands = [self.operand(token) for token in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)]
        instructions = self.module.instructions
        if not predicate:
            instructions.append(Instruction(opcode, operands, text))
        elif opcode.startswith("bra"):
            instructions.append(Instruction(opcode, operands, text, (self.operand(predicate), not negated)))
        else:  # Predication becomes a branch around the instruction, so that there is one kind of divergence.
            skip = f"skip {len(instructions)}"
            instructions.append(Instruction("bra", [skip], text, (self.operand(predicate), bool(negated))))
            instructions.append(Instruction(opcode, operands, text))
            self.module.labels[skip] = len(instructions)

    def operand(self, token: str):
        if token[0] == "{" or "|" in token:
            return [self.operand(item) for item in re.findall(r"[^{},|\s]+", token)]
        if token[0] == "[":
            base, _, offset = token[1:-1].partition("+")
            return Pointer(self.operand(base.strip()), int(offset or "0", 0))
        for scope in reversed(self.scopes):
            if token in scope:
                return scope[token]
        if token in self.symbols:
            return self.symbols[token]
        if token[:2] in ("0f", "0d"):
            return int(token[2:], 16)
        return int(token.rstrip("U"), 0) if token[0] in "-0123456789" else token
