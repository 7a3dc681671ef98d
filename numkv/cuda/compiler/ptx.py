"""Every PTX instruction that the kernels name, as an intrinsic.

All assemble from sm_75 on, but for `mma` and `cp.async`, which need sm_80, and float8: sm_90.

Global addresses are int64 and shared addresses int32, both in bytes and aligned to the size of the access.
A word is a uint32 of raw bits; where it holds two or four values, the first is in the lowest bits.
Warp collectives need all 32 lanes.
"""

from typing import Any

from llvmlite import ir

from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.scalars import u32
from numkv.cuda.compiler.toolkit import cgutils, constant_string, intrinsic, types

_VOID, _INT, _WORD, _LONG, _FLOAT = types.none, types.int32, types.uint32, types.int64, types.float32
_WORD2, _WORD4 = types.UniTuple(_WORD, 2), types.UniTuple(_WORD, 4)
_FLOAT2, _FLOAT4 = types.UniTuple(_FLOAT, 2), types.UniTuple(_FLOAT, 4)


def _scalars(numba_type: Any) -> list[Any]:
    if isinstance(numba_type, types.BaseTuple):
        return [scalar for item in numba_type for scalar in _scalars(item)]
    return [] if numba_type == _VOID else [numba_type]


def _constraint(scalar: Any) -> str:
    return "f" if scalar == _FLOAT else "l" if scalar == _LONG else "r"


def _accepts(parameter: Any, argument: Any) -> bool:
    """Numba would convert between floats and integers silently, where raw bits were meant."""
    wanted, given = _scalars(parameter), _scalars(argument)
    return len(wanted) == len(given) and all(
        isinstance(value, types.Float | types.IntegerLiteral if scalar == _FLOAT else types.Integer | types.Boolean)
        for scalar, value in zip(wanted, given, strict=True)
    )


def _emit(context: Any, builder: Any, text: str, result: Any, parameters: Any, arguments: Any, pure: bool) -> Any:
    operands: list[Any] = []
    for parameter, value in zip(parameters, cgutils.unpack_tuple(builder, arguments, len(parameters)), strict=True):
        operands += cgutils.unpack_tuple(builder, value) if isinstance(parameter, types.BaseTuple) else [value]
    outputs = [context.get_value_type(scalar) for scalar in _scalars(result)]
    returned = ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else ir.VoidType()
    constraints = ["=" + _constraint(scalar) for scalar in _scalars(result)]
    constraints += [_constraint(scalar) for parameter in parameters for scalar in _scalars(parameter)]
    constraints += [] if pure else ["~{memory}"]
    function_type = ir.FunctionType(returned, [operand.type for operand in operands])
    call = builder.asm(function_type, text, ",".join(constraints), operands, side_effect=not pure)
    call.attributes.add("nounwind")
    # Convergent code is never duplicated into the two sides of a branch, which would split a barrier or a warp.
    call.attributes.add("readnone" if pure else "convergent")
    if len(outputs) > 1:
        return context.make_tuple(builder, result, cgutils.unpack_tuple(builder, call, len(outputs)))
    return call if outputs else context.get_dummy_value()


def _asm(text: str, result: Any, *parameters: Any, pure: bool = False) -> Any:
    """An intrinsic for `text`, whose operands `$n` number the result's registers and then the parameters'."""

    def instruction(typing_context: Any, *args: Any) -> Any:
        if len(args) != len(parameters) or not all(map(_accepts, parameters, args)):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit(context, builder, text, result, parameters, values[0] if parameters else None, pure)

        return result(types.StarArgTuple.from_types(parameters)), generate

    instruction.__name__ = text
    return intrinsic(instruction)


def _pure(text: str, result: Any, *parameters: Any) -> Any:
    return _asm(text, result, *parameters, pure=True)


@intrinsic
def architecture(typing_context: Any) -> Any:
    """The target, as 900 for sm_90. NVVM folds it, so a branch on it may hold instructions that other targets lack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = constant_string(context, builder, "__CUDA_ARCH")
        reflect = ir.FunctionType(ir.IntType(32), [name.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, reflect, "__nvvm_reflect"), [name])

    return _INT(), generate


# Where a thread is. Blocks are one-dimensional.
thread_index = _pure("mov.u32 $0, %tid.x;", _INT)
lane_index = _pure("mov.u32 $0, %laneid;", _INT)
block_x = _pure("mov.u32 $0, %ctaid.x;", _INT)
block_y = _pure("mov.u32 $0, %ctaid.y;", _INT)

sync_block = _asm("bar.sync 0;", _VOID)
sync_warp = _asm("bar.warp.sync -1;", _VOID)


@intrinsic
def shared_base(typing_context: Any) -> Any:
    """The address of the block's dynamic shared memory, a multiple of 128."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = builder.module.globals.get("dynamic_shared")
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "dynamic_shared", addrspace=3)
            memory.linkage, memory.align = "external", 128
        return builder.ptrtoint(memory, ir.IntType(32))

    return _INT(), generate


# Global memory. Narrow loads fill a word with zeros, and narrow stores take its low bits.
load8 = _asm("ld.global.u8 $0, [$1];", _WORD, _LONG)
load16 = _asm("ld.global.u16 $0, [$1];", _WORD, _LONG)
load32 = _asm("ld.global.u32 $0, [$1];", _WORD, _LONG)
load64 = _asm("ld.global.v2.u32 {$0, $1}, [$2];", _WORD2, _LONG)
load128 = _asm("ld.global.v4.u32 {$0, $1, $2, $3}, [$4];", _WORD4, _LONG)
load_f32 = _asm("ld.global.f32 $0, [$1];", _FLOAT, _LONG)
load128_or_zeros = _asm(
    "{ .reg .pred wanted; setp.ne.s32 wanted, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    " @wanted ld.global.v4.u32 {$0, $1, $2, $3}, [$4]; }",
    _WORD4,
    _LONG,
    _INT,
)

# Through the read-only cache: only for memory that no thread of the launch writes.
load8_nc = _asm("ld.global.nc.u8 $0, [$1];", _WORD, _LONG)
load32_nc = _asm("ld.global.nc.u32 $0, [$1];", _WORD, _LONG)
load64_nc = _asm("ld.global.nc.v2.u32 {$0, $1}, [$2];", _WORD2, _LONG)
load128_nc = _asm("ld.global.nc.v4.u32 {$0, $1, $2, $3}, [$4];", _WORD4, _LONG)
load_i32_nc = _asm("ld.global.nc.s32 $0, [$1];", _INT, _LONG)
load_i64_nc = _asm("ld.global.nc.s64 $0, [$1];", _LONG, _LONG)
load_f32_nc = _asm("ld.global.nc.f32 $0, [$1];", _FLOAT, _LONG)

store8 = _asm("st.global.u8 [$0], $1;", _VOID, _LONG, _WORD)
store16 = _asm("st.global.u16 [$0], $1;", _VOID, _LONG, _WORD)
store32 = _asm("st.global.u32 [$0], $1;", _VOID, _LONG, _WORD)
store64 = _asm("st.global.v2.u32 [$0], {$1, $2};", _VOID, _LONG, _WORD2)
store128 = _asm("st.global.v4.u32 [$0], {$1, $2, $3, $4};", _VOID, _LONG, _WORD4)
store_f32 = _asm("st.global.f32 [$0], $1;", _VOID, _LONG, _FLOAT)


# Shared memory.
shared_load16 = _asm("ld.shared.u16 $0, [$1];", _WORD, _INT)
shared_load32 = _asm("ld.shared.u32 $0, [$1];", _WORD, _INT)
shared_load64 = _asm("ld.shared.v2.u32 {$0, $1}, [$2];", _WORD2, _INT)
shared_load128 = _asm("ld.shared.v4.u32 {$0, $1, $2, $3}, [$4];", _WORD4, _INT)
shared_load_f32 = _asm("ld.shared.f32 $0, [$1];", _FLOAT, _INT)
shared_load_f32x4 = _asm("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", _FLOAT4, _INT)
shared_store16 = _asm("st.shared.u16 [$0], $1;", _VOID, _INT, _WORD)
shared_store32 = _asm("st.shared.u32 [$0], $1;", _VOID, _INT, _WORD)
shared_store64 = _asm("st.shared.v2.u32 [$0], {$1, $2};", _VOID, _INT, _WORD2)
shared_store128 = _asm("st.shared.v4.u32 [$0], {$1, $2, $3, $4};", _VOID, _INT, _WORD4)
shared_store_f32 = _asm("st.shared.f32 [$0], $1;", _VOID, _INT, _FLOAT)
shared_store_f32x4 = _asm("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", _VOID, _INT, _FLOAT4)

# (shared address, global address, source bytes): reads that many bytes, and fills the rest with zeros.
copy_async16 = _asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", _VOID, _INT, _LONG, _INT)
commit_copies = _asm("cp.async.commit_group;", _VOID)


@intrinsic
def wait_copies(typing_context: Any, pending: Any) -> Any:
    """Wait until at most `pending`, a literal, of this thread's committed groups are in flight."""
    if not isinstance(pending, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit(context, builder, f"cp.async.wait_group {pending.literal_value};", _VOID, (), None, False)

    return _VOID(pending), generate


# Warp collectives: (value, lane mask) and (value, source lane).
shuffle_xor = _asm("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", _FLOAT, _FLOAT, _INT)
shuffle_from = _asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", _FLOAT, _FLOAT, _INT)
shuffle_xor_i32 = _asm("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", _INT, _INT, _INT)
shuffle_from_i32 = _asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", _INT, _INT, _INT)
ballot = _asm("{ .reg .pred vote; setp.ne.s32 vote, $1, 0; vote.sync.ballot.b32 $0, vote, -1; }", _WORD, _INT)


@device
def any_lane(condition: bool) -> bool:
    return ballot(condition) != 0


# Lanes 8m to 8m + 7 give the addresses of the 16-byte rows of matrix m. With g, t = divmod(lane, 4), word m of
# the result is that matrix's [g, 2t] and [g, 2t + 1]; transposed, its [2t, g] and [2t + 1, g].
load_matrices = _asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", _WORD4, _INT)
load_matrices_transposed = _asm("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];", _WORD4, _INT)

# (a, b, c) gives a @ b + c for a [16, 16], b [16, 8] and c [16, 8]. With g, t = divmod(lane, 4), the words of a start
# at [g, 2t], [g + 8, 2t], [g, 2t + 8], [g + 8, 2t + 8] and run along the row; those of b start at [2t, g], [2t + 8, g]
# and run down the column; c is [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1].
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32"
_FRAGMENTS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
mma_f16 = _asm(f"{_MMA}.f16.f16.f32 {_FRAGMENTS}", _FLOAT4, _WORD4, _WORD2, _FLOAT4)
mma_bf16 = _asm(f"{_MMA}.bf16.bf16.f32 {_FRAGMENTS}", _FLOAT4, _WORD4, _WORD2, _FLOAT4)

# Conversions. Packing rounds to nearest even, and overflows to infinity.
float_to_bits = _pure("mov.b32 $0, $1;", _WORD, _FLOAT)
bits_to_float = _pure("mov.b32 $0, $1;", _FLOAT, _WORD)
_pack_f16 = _pure("cvt.rn.f16x2.f32 $0, $2, $1;", _WORD, _FLOAT, _FLOAT)
_pack_bf16 = _pure("cvt.rn.bf16x2.f32 $0, $2, $1;", _WORD, _FLOAT, _FLOAT)
_narrow_f16 = _pure("{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.u32.u16 $0, h; }", _WORD, _FLOAT)
unpack_f16 = _pure("{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }", _FLOAT2, _WORD)
narrow_f64 = _pure("{ .reg .f64 wide; mov.b64 wide, {$1, $2}; cvt.rn.f32.f64 $0, wide; }", _FLOAT, _WORD, _WORD)
widen_f64_low, widen_f64_high = (
    _pure(f"{{ .reg .f64 wide; .reg .b32 rest; cvt.f64.f32 wide, $1; mov.b64 {{{words}}}, wide; }}", _WORD, _FLOAT)
    for words in ("$0, rest", "rest, $0")
)
narrow_f64_down = _pure("{ .reg .f64 wide; mov.b64 wide, {$1, $2}; cvt.rm.f32.f64 $0, wide; }", _FLOAT, _WORD, _WORD)
narrow_f64_up = _pure("{ .reg .f64 wide; mov.b64 wide, {$1, $2}; cvt.rp.f32.f64 $0, wide; }", _FLOAT, _WORD, _WORD)
round_to_i32 = _pure("cvt.rni.s32.f32 $0, $1;", _INT, _FLOAT)  # To nearest even, saturated; NaN gives 0.

# float8 is two bytes in the low half of a word, and saturates.
pack_e4m3, pack_e5m2 = (
    _pure(f"{{ .reg .b16 h; cvt.rn.satfinite.{kind}x2.f32 h, $2, $1; cvt.u32.u16 $0, h; }}", _WORD, _FLOAT, _FLOAT)
    for kind in ("e4m3", "e5m2")
)
e4m3_to_f16 = _pure("{ .reg .b16 h; cvt.u16.u32 h, $1; cvt.rn.f16x2.e4m3x2 $0, h; }", _WORD, _WORD)

# (low, high, word) is the word shifted up by a byte, over two integers that are each saturated to 0 to 15.
push_nibbles = _pure("cvt.pack.sat.u4.s32.b32 $0, $2, $1, $3;", _WORD, _INT, _INT, _WORD)

# (a, b, selector): each hex digit of the selector picks a byte of the result from a (0 to 3) or b (4 to 7).
permute_bytes = _pure("prmt.b32 $0, $1, $2, $3;", _WORD, _WORD, _WORD, _WORD)
multiply_high = _pure("mul.hi.u64 $0, $1, $2;", _LONG, _LONG, _LONG)  # Of the operands' bits, as unsigned.
and_or = _pure("lop3.b32 $0, $1, $2, $3, 0xEA;", _WORD, _WORD, _WORD, _WORD)  # a & b | c, even with two constants
max_i32 = _pure("max.s32 $0, $1, $2;", _INT, _INT, _INT)
min_i32 = _pure("min.s32 $0, $1, $2;", _INT, _INT, _INT)


@device
def pack_f16(low: float, high: float) -> int:
    if architecture() >= 800:
        return _pack_f16(low, high)
    return permute_bytes(_narrow_f16(low), _narrow_f16(high), 0x5410)


@device
def _rounded_to_bf16(value: float) -> int:
    """In the high half."""
    bits = float_to_bits(value)
    return u32(bits + 0x7FFF + (bits >> 16 & 1) if value == value else 0x7FFF0000)


@device
def pack_bf16(low: float, high: float) -> int:
    if architecture() >= 800:
        return _pack_bf16(low, high)
    return permute_bytes(_rounded_to_bf16(low), _rounded_to_bf16(high), 0x7632)


@device
def unpack_bf16(word: int) -> tuple[float, float]:
    return bits_to_float(word << 16), bits_to_float(word & 0xFFFF0000)


# Arithmetic. The approximations are good to about 2**-22 and flush subnormals to zero.
exp2 = _pure("ex2.approx.ftz.f32 $0, $1;", _FLOAT, _FLOAT)
log2 = _pure("lg2.approx.ftz.f32 $0, $1;", _FLOAT, _FLOAT)
reciprocal = _pure("rcp.approx.ftz.f32 $0, $1;", _FLOAT, _FLOAT)
divide = _pure("div.rn.f32 $0, $1, $2;", _FLOAT, _FLOAT, _FLOAT)
multiply = _pure("mul.rn.f32 $0, $1, $2;", _FLOAT, _FLOAT, _FLOAT)  # Unlike `*`, never fused with an addition.
fma = _pure("fma.rn.f32 $0, $1, $2, $3;", _FLOAT, _FLOAT, _FLOAT, _FLOAT)
fma_f16x2 = _pure("fma.rn.f16x2 $0, $1, $2, $3;", _WORD, _WORD, _WORD, _WORD)
abs_f16x2 = _pure("abs.f16x2 $0, $1;", _WORD, _WORD)
negate_f16x2 = _pure("neg.f16x2 $0, $1;", _WORD, _WORD)
fabs = _pure("abs.f32 $0, $1;", _FLOAT, _FLOAT)
fmax = _pure("max.f32 $0, $1, $2;", _FLOAT, _FLOAT, _FLOAT)  # Like fmin, ignores a NaN operand.
fmin = _pure("min.f32 $0, $1, $2;", _FLOAT, _FLOAT, _FLOAT)


@intrinsic
def divmod32(typing_context: Any, dividend: Any, divisor: Any) -> Any:
    """Quotient and remainder of non-negative int32s. Python's `//` and `%` divide in 64 bits and fix up signs."""
    if not (_accepts(_INT, dividend) and _accepts(_INT, divisor)):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, [builder.udiv(*values), builder.urem(*values)])

    return types.UniTuple(_INT, 2)(_INT, _INT), generate
