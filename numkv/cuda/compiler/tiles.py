"""Tiles: small arrays that a thread keeps in its registers."""

import operator
from typing import Any

from llvmlite import ir

from numkv.cuda.compiler.toolkit import cgutils, intrinsic, lower_builtin, models, register_model, type_callable, types

Tile = Any  # What `tile` makes.


class _Tile(types.Type):
    """A pointer to nested tuples on the stack, which NVVM turns into registers once every index is a constant."""

    mutable = True

    def __init__(self, contents: Any) -> None:
        self.contents = contents
        super().__init__(f"Tile({contents})")

    def item(self, index: Any) -> Any:
        item = self.contents
        for axis in _axes(index):
            if not (isinstance(axis, types.Integer) and isinstance(item, types.UniTuple)):
                return None
            item = item.dtype
        return item


@register_model(_Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile_type: _Tile) -> None:
        super().__init__(manager, tile_type, manager.lookup(tile_type.contents).get_value_type().as_pointer())


def _axes(index: Any) -> tuple[Any, ...]:
    return tuple(index) if isinstance(index, types.BaseTuple) else (index,)


@intrinsic
def tile(typing_context: Any, *args: Any) -> Any:
    """`tile(8, 4, f32(0))` is 8 x 4 registers, each set to the last argument and of its type.

    `t[i, j]` is one register, `t[i]` a row as a tuple and `t[()]` the whole; all can be assigned to.
    Sizes must be literals or constants of the enclosing factory. Indices are not checked.
    """
    *sizes, fill = args
    if not all(isinstance(size, types.IntegerLiteral) for size in sizes):
        return None
    contents = types.unliteral(fill)
    for size in reversed(sizes):
        contents = types.UniTuple(contents, size.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.extract_value(values[0], len(sizes))
        for size in reversed(sizes):
            value = cgutils.pack_array(builder, [value] * size.literal_value)
        return cgutils.alloca_once_value(builder, value)

    return _Tile(contents)(types.StarArgTuple.from_types(args)), generate


def _item_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index_type = signature.args[1]
    indices = cgutils.unpack_tuple(builder, values[1]) if isinstance(index_type, types.BaseTuple) else [values[1]]
    path = [context.cast(builder, i, axis, types.int64) for i, axis in zip(indices, _axes(index_type), strict=True)]
    return builder.gep(values[0], [ir.IntType(64)(0), *path], inbounds=True)


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda target, index: target.item(index) if isinstance(target, _Tile) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    def typer(target: Any, index: Any, value: Any) -> Any:
        item = target.item(index) if isinstance(target, _Tile) else None
        return types.none if item is not None and context.can_convert(value, item) else None

    return typer


@lower_builtin(operator.getitem, _Tile, types.Any)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_item_pointer(context, builder, signature, values))


@lower_builtin(operator.setitem, _Tile, types.Any, types.Any)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    target, index, value = signature.args
    item = context.cast(builder, values[2], value, target.item(index))
    builder.store(item, _item_pointer(context, builder, signature, values))
    return context.get_dummy_value()
