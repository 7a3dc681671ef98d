"""Moves, integer arithmetic, bit manipulation and comparisons."""

import numpy as np

from .machine import DTYPES, Operands, decodes

INTEGER = r"([su](?:16|32|64))"
ANY = r"(pred|[bsuf](?:16|32|64))"

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_COMPARISONS = {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _width(kind: str) -> int:
    return int(kind[1:])


def _doubled(kind: str) -> str:
    return f"{kind[0]}{2 * _width(kind)}"


@decodes(rf"(?:mov|cvta(?:\.to)?\.(?:global|local))\.{ANY}")
def move(operands: Operands, kind):
    target, source = operands.items
    if not isinstance(target, list) and not isinstance(source, list):
        return operands.apply(lambda value: value, kind, kind)
    parts = target if isinstance(target, list) else source
    width = _width(kind) // len(parts)
    part, whole = f"u{width}", f"u{_width(kind)}"
    reads = operands.readers(source, whole if parts is target else part)
    writes = operands.writers(target, part if parts is target else whole)

    def split(machine):
        value = reads[0](machine.registers)
        for position, write in enumerate(writes):
            write(machine, (value >> position * width).astype(DTYPES[part]))

    def join(machine):
        values = [read(machine.registers).astype(DTYPES[whole]) for read in reads]
        writes[0](machine, sum(value << position * width for position, value in enumerate(values)))

    return split if parts is target else join


@decodes(rf"(add|sub|mul\.lo|min|max)\.{INTEGER}")
@decodes(r"(and|or|xor)\.(pred|b16|b32|b64)")
def binary(operands: Operands, name, kind):
    return operands.apply(_BINARY[name], kind, kind, kind)


@decodes(r"(neg|abs)\.(s16|s32|s64)")
@decodes(r"(not)\.(pred|b16|b32|b64)")
def unary(operands: Operands, name, kind):
    return operands.apply({"neg": np.negative, "abs": np.abs, "not": np.invert}[name], kind, kind)


def _high_product(a, b):
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@decodes(rf"(mul|mad)\.(lo|hi|wide)\.{INTEGER}")
def multiply(operands: Operands, name, half, kind):
    result = _doubled(kind) if half == "wide" else kind
    dtype = DTYPES[result]
    product = _high_product if half == "hi" else lambda a, b: np.multiply(a, b, dtype=dtype)
    if name == "mul":
        return operands.apply(product, result, kind, kind)
    return operands.apply(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@decodes(rf"(div|rem)\.{INTEGER}")
def divide(operands: Operands, name, kind):
    def quotient(a, b):  # Rounds toward zero. Dividing by zero gives all ones, as on the hardware.
        return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)

    return operands.apply(quotient if name == "div" else np.fmod, kind, kind, kind)


@decodes(r"(shl|shr)\.([bsu](?:16|32|64))")
def shift(operands: Operands, name, kind):
    function, dtype = np.left_shift if name == "shl" else np.right_shift, DTYPES[kind]
    if isinstance(operands[2], int):
        return operands.apply(function, kind, kind, kind)
    return operands.apply(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), kind, kind, "u32")


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


@decodes(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(operands: Operands, direction, mode):
    def function(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_joined(low, high) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return operands.apply(function, "u32", "u32", "u32", "u32")


@decodes(r"bfe\.([su](?:32|64))")
def extract_field(operands: Operands, kind):
    dtype, width = DTYPES[kind], _width(kind)

    def function(value, position, length):
        spare = (width - np.minimum(length & 0xFF, width)).astype(dtype)
        return value >> (position & 0xFF).astype(dtype) << spare >> spare

    return operands.apply(function, kind, kind, "u32", "u32")


@decodes(r"bfi\.(b32|b64)")
def insert_field(operands: Operands, kind):
    def function(field, base, position, length):
        mask = ~(~np.zeros_like(base) << (length & 0xFF)) << (position & 0xFF)
        return base & ~mask | field << (position & 0xFF) & mask

    return operands.apply(function, kind, kind, kind, "u32", "u32")


@decodes(r"prmt\.b32")
def permute_bytes(operands: Operands):
    def function(low, high, selector):
        source, result = _joined(low, high), 0
        for position in range(4):
            digit = selector >> 4 * position
            byte = source >> (digit & 7) * 8 & 0xFF
            if (digit & 8).any():  # The digit's top bit asks for copies of the byte's sign.
                byte = np.where(digit & 8, (byte >> 7) * 0xFF, byte)
            result |= byte << 8 * position
        return result.astype(np.uint32)

    return operands.apply(function, "u32", "u32", "u32", "u32")


@decodes(r"lop3\.b32")
def truth_table(operands: Operands):
    def function(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return operands.apply(function, "u32", "u32", "u32", "u32", "u32")


@decodes(r"(popc|clz)\.(b32|b64)")
def count_bits(operands: Operands, name, kind):
    def leading_zeros(value):
        for distance in (1, 2, 4, 8, 16, 32):
            value = value | value >> distance
        return np.bitwise_count(~value)

    count = np.bitwise_count if name == "popc" else leading_zeros
    return operands.apply(lambda value: count(value).astype(np.uint32), "u32", kind)


@decodes(rf"selp\.{ANY}")
def select(operands: Operands, kind):
    return operands.apply(lambda a, b, condition: np.where(condition, a, b), kind, kind, kind, "pred")


@decodes(r"setp\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs)(?:\.(and|or|xor))?\.([bsu](?:16|32|64))")
@decodes(r"setp\.((?:eq|ne|lt|le|gt|ge)u?|num|nan)(?:\.(and|or|xor))?\.(f32|f64)")
def compare(operands: Operands, name, combination, kind):
    comparisons = _COMPARISONS | _FLOAT_COMPARISONS if kind[0] == "f" else _COMPARISONS
    function = comparisons[_UNSIGNED_COMPARISONS.get(name, name)]
    if combination is None:
        return operands.apply(function, "pred", kind, kind)
    return operands.apply(lambda a, b, c: _BINARY[combination](function(a, b), c), "pred", kind, kind, "pred")
