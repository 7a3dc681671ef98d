"""Signatures, taken in compiled code: all that a check can know of an array without reading its elements."""

from typing import Annotated, Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from numkv.cpu.compiler.numba_internals import cgutils
from numkv.cpu.compiler.structs import BYTE_POINTER, I8, I32, I64, array_members

MOST_ARGUMENTS = 24
_MOST_AXES = 5
_WRITEABLE = 0x400  # among an array's flags
_ARRAY_TYPE = "numkv_ndarray_type"

# A signature's words. Two are alike if they are equal from DTYPE on. What is no array has its type as DTYPE,
# and an integer also its VALUE, which is -1 beyond 64 bits.
ADDRESS, LOW, HIGH, WRITABLE, VALUE, DTYPE, ITEMSIZE, AXES, SHAPE = range(9)
STRIDES = SHAPE + _MOST_AXES
SIGNATURE_WORDS = STRIDES + _MOST_AXES

llvm.add_symbol(_ARRAY_TYPE, id(np.ndarray))  # by name, so that code on disk holds no address


class _SignaturesType(types.Type):
    def __init__(self) -> None:
        super().__init__("numkv.Signatures")


@register_model(_SignaturesType)
class _SignaturesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _SignaturesType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


# Python passes a tuple. Its first MOST_ARGUMENTS objects are read, while the GIL is held.
Signatures = Annotated[Any, _SignaturesType()]


@intrinsic
def signatures_address(typing: Any, signatures: _SignaturesType) -> Any:
    """Where the tuple's length lies, and then one signature after the other."""
    return types.int64(signatures), lambda context, builder, signature, args: builder.ptrtoint(args[0], I64)


def _is_array(c: Any, given: Any) -> Any:
    builder = c.builder
    array_type = builder.module.globals.get(_ARRAY_TYPE) or ir.GlobalVariable(builder.module, I8, _ARRAY_TYPE)
    kind = ir.FunctionType(I32, [BYTE_POINTER, BYTE_POINTER])
    is_subtype = cgutils.get_or_insert_function(builder.module, kind, "PyType_IsSubtype")
    answer = builder.call(is_subtype, [builder.bitcast(c.pyapi.get_type(given), BYTE_POINTER), array_type])
    return builder.icmp_signed("!=", answer, I32(0))


def _describe(builder: Any, given: Any, signature: Any) -> None:
    def word(index: Any) -> Any:
        return builder.gep(signature, [I64(index) if isinstance(index, int) else index])

    array = array_members(builder, given)
    axes = builder.sext(array.ndim, I64)
    with builder.if_then(builder.icmp_signed("<=", axes, I64(_MOST_AXES))):
        builder.store(array.address, word(ADDRESS))
        builder.store(array.address, word(LOW))
        builder.store(builder.add(array.address, array.itemsize), word(HIGH))
        builder.store(builder.zext(builder.and_(array.flags, I32(_WRITEABLE)), I64), word(WRITABLE))
        builder.store(builder.ptrtoint(array.dtype, I64), word(DTYPE))
        builder.store(array.itemsize, word(ITEMSIZE))
        builder.store(axes, word(AXES))
        with cgutils.for_range(builder, axes) as axis:
            size, stride = (builder.load(builder.gep(each, [axis.index])) for each in (array.shape, array.strides))
            builder.store(size, word(builder.add(axis.index, I64(SHAPE))))
            builder.store(stride, word(builder.add(axis.index, I64(STRIDES))))
            reach = builder.mul(builder.sub(size, I64(1)), stride)
            end = builder.select(builder.icmp_signed("<", reach, I64(0)), word(LOW), word(HIGH))
            builder.store(builder.add(builder.load(end), reach), end)


def _describe_integer(builder: Any, given: Any, signature: Any) -> None:
    kind = ir.FunctionType(I64, [given.type, I32.as_pointer()])
    convert = cgutils.get_or_insert_function(builder.module, kind, "PyLong_AsLongLongAndOverflow")
    builder.store(
        builder.call(convert, [given, cgutils.alloca_once(builder, I32)]), builder.gep(signature, [I64(VALUE)])
    )


@unbox(_SignaturesType)
def _unbox_signatures(kind: _SignaturesType, arguments: Any, c: Any) -> Any:
    builder = c.builder
    signatures = cgutils.alloca_once(builder, I64, size=1 + MOST_ARGUMENTS * SIGNATURE_WORDS)
    get_item = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(c.pyapi.pyobj, [c.pyapi.pyobj, c.pyapi.py_ssize_t]), "PyTuple_GetItem"
    )
    count, most = c.pyapi.tuple_size(arguments), I64(MOST_ARGUMENTS)
    builder.store(count, signatures)
    with cgutils.for_range(builder, builder.select(builder.icmp_signed("<", count, most), count, most)) as argument:
        signature, given = (
            builder.gep(signatures, [builder.add(builder.mul(argument.index, I64(SIGNATURE_WORDS)), I64(1))]),
            builder.call(get_item, [arguments, argument.index]),
        )
        cgutils.memset(builder, signature, I64(8 * SIGNATURE_WORDS), 0)
        given_type = c.pyapi.get_type(given)
        builder.store(builder.ptrtoint(given_type, I64), builder.gep(signature, [I64(DTYPE)]))
        with builder.if_then(builder.icmp_unsigned("==", given_type, c.pyapi.get_c_object("PyLong_Type"))):
            _describe_integer(builder, given, signature)
        with builder.if_then(_is_array(c, given)):
            _describe(builder, given, signature)
    return NativeValue(signatures)
