"""How a kernel's threads share its work: each takes the next item from one counter, so none waits for a slow one."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from numkv.cpu.compiler.numba_internals import UNTRACKED, cgutils, iternext_impl
from numkv.cpu.compiler.structs import BYTE_POINTER, I64, Floats, MutableStruct, words_of


class Queue(MutableStruct):
    next_item: int
    started_threads: int
    shared: Floats  # scratch that all threads see


STARTED_THREADS = words_of(Queue).index("started_threads")


def _fetch_add(builder: Any, counter: Any, step: Any) -> Any:
    return builder.atomic_rmw("add", builder.bitcast(counter, I64.as_pointer()), step, "acq_rel")


@intrinsic
def count_up(typing: Any, counter: Any) -> Any:
    """Add one to an integer atomically, and return what it was. It orders the memory accesses around it."""
    return types.int64(counter), lambda context, builder, signature, args: _fetch_add(builder, args[0], I64(1))


class _ItemsType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("numkv.Items", types.int64)


@register_model(_ItemsType)
class _ItemsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _ItemsType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([BYTE_POINTER, I64, I64]))


@intrinsic
def dequeue(typing: Any, queue: Any, stop: Any, step: Any) -> Any:
    """Iterate over this thread's share of `range(0, stop, step)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, args)

    return _ItemsType()(queue, types.int64, types.int64), generate


@lower_builtin("iternext", _ItemsType)
@iternext_impl(UNTRACKED)
def _next_item(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    queue, stop, step = cgutils.unpack_tuple(builder, args[0])
    item = _fetch_add(builder, queue, step)
    result.set_valid(builder.icmp_signed("<", item, stop))
    result.yield_(item)
