"""How arguments reach a kernel: typed pointers, and NamedTuples passed as references to C-like structs.

An array of any dtype, strides or writability arrives as the same `Rows` struct, so it never causes a
compilation, and a call costs a few loads instead of Numba's type dispatch.
"""

import functools
import itertools
import operator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_origin, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
    unbox,
)

from numkv.core.operands import CHUNK
from numkv.cpu.compiler.numba_internals import AttributeTemplate, cgutils, infer_getattr

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTE_POINTER = I8.as_pointer()


class PointerType(types.CPointer):
    """A pointer with `+` and `[]`, both in elements. Python passes a contiguous array, or None for null."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"numkv.Pointer({dtype})"


class RefType(types.Type):
    """A pointer to a struct with the fields of a NamedTuple class; `ref[i]` is the i-th struct from there."""

    def __init__(self, struct: type) -> None:
        self.struct = struct
        super().__init__(f"Ref({struct.__module__}.{struct.__name__})")


Floats = Annotated[Any, PointerType(types.float32)]
Ints = Annotated[Any, PointerType(types.int64)]
Float32 = Annotated[Any, types.float32]

# Kernels may assign to a struct's fields, which mypy would refuse for a NamedTuple.
if TYPE_CHECKING:
    MutableStruct = object
else:
    MutableStruct = NamedTuple


class Rows(NamedTuple):
    """A strided array, as `numkv.core.operands` describes. Python passes the array, or None for address 0.

    Strides are in bytes, and 0 along an axis of size 1, which therefore broadcasts.
    """

    address: int
    block_stride: int
    token_stride: int
    head_stride: int
    chunk_stride: int
    channel_stride: int
    itemsize: int
    chunk_bytes: int
    block_size: int
    heads: int
    dim: int


Strided = Annotated[Any, Rows]  # a struct's field: an array in Python, Rows in a kernel


def _declared(annotation: Any) -> Any:
    """The Numba type or the struct class that an annotation stands for."""
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    return types.int64 if annotation is int else annotation


def numba_type(annotation: Any) -> Any:
    declared = _declared(annotation)
    return RefType(declared) if isinstance(declared, type) else declared


@functools.cache
def _fields(struct: type) -> dict[str, Any]:
    return {name: _declared(hint) for name, hint in get_type_hints(struct, include_extras=True).items()}


def _layout(manager: Any, declared: Any) -> Any:
    if isinstance(declared, type):
        return ir.LiteralStructType([_layout(manager, field) for field in _fields(declared).values()])
    return manager.lookup(declared).get_value_type()


register_model(PointerType)(models.PointerModel)


@register_model(RefType)
class _RefModel(models.PrimitiveModel):
    def __init__(self, manager: Any, ref: RefType) -> None:
        super().__init__(manager, ref, BYTE_POINTER)


def _struct_pointer(context: Any, builder: Any, struct: type, ref: Any) -> Any:
    return builder.bitcast(ref, _layout(context.data_model_manager, struct).as_pointer())


def _field_pointer(context: Any, builder: Any, struct: type, ref: Any, name: str) -> Any:
    index = list(_fields(struct)).index(name)
    return builder.gep(_struct_pointer(context, builder, struct, ref), [I32(0), I32(index)], inbounds=True)


@infer_getattr
class _RefAttributes(AttributeTemplate):
    key = RefType

    def generic_resolve(self, ref: RefType, name: str) -> Any:
        return numba_type(_fields(ref.struct)[name])


@lower_getattr_generic(RefType)
def _get_field(context: Any, builder: Any, ref: RefType, value: Any, name: str) -> Any:
    pointer = _field_pointer(context, builder, ref.struct, value, name)
    nested = isinstance(_fields(ref.struct)[name], type)
    return builder.bitcast(pointer, BYTE_POINTER) if nested else builder.load(pointer)


@lower_setattr_generic(RefType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    ref, given = signature.args
    value = context.cast(builder, args[1], given, _fields(ref.struct)[name])
    builder.store(value, _field_pointer(context, builder, ref.struct, args[0], name))


def _type_offset(function: Any, base_type: type) -> None:
    def typer(base: Any, offset: Any) -> Any:
        return base if isinstance(base, base_type) and isinstance(offset, types.Integer) else None

    type_callable(function)(lambda context: typer)


_type_offset(operator.add, PointerType)
_type_offset(operator.getitem, RefType)


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@lower_builtin(operator.getitem, RefType, types.Integer)
def _nth_struct(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    first = _struct_pointer(context, builder, signature.args[0].struct, args[0])
    return builder.bitcast(builder.gep(first, [args[1]]), BYTE_POINTER)


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    """A pointer or a reference as an integer; 0 if Python passed None."""
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], I64)


def _pointer_maker(pointer: PointerType) -> Any:
    def pointer_at(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(pointer))

        return pointer(types.int64), generate

    return intrinsic(pointer_at)


floats_at = _pointer_maker(PointerType(types.float32))
ints_at = _pointer_maker(PointerType(types.int64))
int32s_at = _pointer_maker(PointerType(types.int32))


@intrinsic(prefer_literal=True)
def stack_ints(typing: Any, count: Any) -> Any:
    """Room for `count` (a constant) integers on the stack, unset, and valid until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, I64, size=count.literal_value)

    return PointerType(types.int64)(count), generate


@intrinsic
def local(typing: Any, struct_class: Any) -> Any:
    """A zeroed struct on the stack, valid until the calling function returns."""
    struct = struct_class.instance_class

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(_layout(context.data_model_manager, struct), None)
        return builder.bitcast(cgutils.alloca_once_value(builder, zeros), BYTE_POINTER)

    return RefType(struct)(struct_class), generate


@intrinsic
def as_struct(typing: Any, struct_class: Any, pointer: Any) -> Any:
    signature = RefType(struct_class.instance_class)(struct_class, pointer)
    return signature, lambda context, builder, signature, args: builder.bitcast(args[1], BYTE_POINTER)


@functools.cache
def words_of(struct: type, prefix: str = "") -> tuple[str, ...]:
    """The dotted name of each 8-byte word of a struct. No struct may have two float32 in a row."""
    fields = _fields(struct).items()
    nested = (
        words_of(kind, f"{prefix}{name}.") if isinstance(kind, type) else (prefix + name,) for name, kind in fields
    )
    return tuple(itertools.chain.from_iterable(nested))


def check_fields(struct: type, given: Any) -> None:
    """Compiled code trusts its arguments, so a tuple with other fields, or a list for an array, would crash it."""
    fields = _fields(struct)
    if getattr(given, "_fields", None) != tuple(fields):
        raise TypeError(f"a {struct.__name__} must be filled by name, with the fields {', '.join(fields)}")
    for (name, declared), value in zip(fields.items(), given, strict=True):
        if declared is Rows or isinstance(declared, PointerType | RefType):
            if not isinstance(value, np.ndarray | None):
                raise TypeError(f"{struct.__name__}.{name} is a {type(value).__name__}, but must be an array or None")
        elif isinstance(declared, type):
            check_fields(declared, value)


@intrinsic
def copy_struct(typing: Any, address: Any, ref: RefType) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = _struct_pointer(context, builder, ref.struct, args[1])
        if context.get_abi_sizeof(source.type.pointee) != 8 * len(words_of(ref.struct)):
            raise TypeError(f"{ref} has fields that share a word")
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], BYTE_POINTER), args[1], I64(len(words_of(ref.struct))), 8)
        return context.get_dummy_value()

    return types.none(types.int64, ref), generate


# The members of PyArrayObject and PyArray_Descr that NumPy 2's binary interface fixes, after the object header.
_ARRAY_OBJECT = ir.LiteralStructType([I64, I32, I64.as_pointer(), I64.as_pointer(), BYTE_POINTER, BYTE_POINTER, I32])
_DTYPE_OBJECT = ir.LiteralStructType([BYTE_POINTER, I32, I32, I64, I64])


def _members(builder: Any, pyobject: Any, layout: Any) -> list[Any]:
    body = builder.gep(builder.bitcast(pyobject, BYTE_POINTER), [I64(object.__basicsize__)])
    return list(cgutils.unpack_tuple(builder, builder.load(builder.bitcast(body, layout.as_pointer()))))


class ArrayMembers(NamedTuple):
    address: Any
    ndim: Any
    shape: Any
    strides: Any
    base: Any
    dtype: Any
    flags: Any
    itemsize: Any


def array_members(builder: Any, array: Any) -> ArrayMembers:
    members = _members(builder, array, _ARRAY_OBJECT)
    return ArrayMembers._make([*members, _members(builder, members[5], _DTYPE_OBJECT)[-1]])


def _describe_rows(builder: Any, array: Any) -> Rows:
    address, ndim, shape, strides, *_, itemsize = array_members(builder, array)

    def size(axis: Any) -> Any:
        return builder.load(builder.gep(shape, [axis]))

    def stride(axis: Any) -> Any:
        broadcasts = builder.icmp_signed("==", size(axis), I64(1))
        return builder.select(broadcasts, I64(0), builder.load(builder.gep(strides, [axis])))

    chunked, blockless = (builder.icmp_signed("==", ndim, I32(axes)) for axes in (5, 3))
    token = builder.select(blockless, I32(0), I32(1))
    head, chunk, channel = builder.add(token, I32(1)), builder.add(token, I32(2)), builder.sub(ndim, I32(1))
    return Rows(
        address=address,
        block_stride=builder.select(blockless, I64(0), stride(I32(0))),
        token_stride=stride(token),
        head_stride=stride(head),
        chunk_stride=builder.select(chunked, stride(chunk), builder.mul(stride(channel), I64(CHUNK))),
        channel_stride=stride(channel),
        itemsize=itemsize,
        chunk_bytes=builder.mul(itemsize, builder.select(chunked, size(channel), I64(CHUNK))),
        block_size=size(token),
        heads=size(head),
        dim=builder.mul(size(chunk), builder.select(chunked, I64(CHUNK), I64(1))),
    )


def _fill(c: Any, declared: Any, pyobject: Any, target: Any) -> None:
    """Convert a Python value into the zeroed field at `target`."""
    builder = c.builder
    if declared is Rows or isinstance(declared, PointerType | RefType):
        with builder.if_then(builder.icmp_unsigned("!=", pyobject, c.pyapi.borrow_none())):
            if declared is Rows:
                builder.store(cgutils.make_anonymous_struct(builder, _describe_rows(builder, pyobject)), target)
            else:
                address = array_members(builder, pyobject).address
                builder.store(builder.inttoptr(address, target.type.pointee), target)
    elif isinstance(declared, type):
        for index, field in enumerate(_fields(declared).values()):
            _fill(c, field, c.pyapi.tuple_getitem(pyobject, index), builder.gep(target, [I32(0), I32(index)]))
    elif declared == types.float32:
        builder.store(builder.fptrunc(c.pyapi.float_as_double(pyobject), ir.FloatType()), target)
    else:
        builder.store(c.pyapi.long_as_longlong(pyobject), target)


def _unbox_to_stack(c: Any, declared: Any, pyobject: Any) -> Any:
    zeros = ir.Constant(_layout(c.context.data_model_manager, declared), None)
    target = cgutils.alloca_once_value(c.builder, zeros)
    _fill(c, declared, pyobject, target)
    return target


@unbox(RefType)
def _unbox_struct(ref: RefType, pyobject: Any, c: Any) -> Any:
    struct = c.builder.bitcast(_unbox_to_stack(c, ref.struct, pyobject), BYTE_POINTER)
    return NativeValue(struct, is_error=c.pyapi.c_api_error())


@unbox(PointerType)
def _unbox_pointer(pointer: PointerType, pyobject: Any, c: Any) -> Any:
    return NativeValue(c.builder.load(_unbox_to_stack(c, pointer, pyobject)))
