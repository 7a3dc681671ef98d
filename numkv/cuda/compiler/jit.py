"""How kernels are declared and compiled, and the register tiles and unrolled loops that they are written with.

Kernels take only scalars and named tuples of scalars, so a launch packs a few numbers and types nothing.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import inspect
import operator
import os
import re
import struct
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numpy as np
from llvmlite import ir

from numkv.cuda.compiler.toolkit import (
    RefType,
    cgutils,
    compile_cuda,
    compile_ptx,
    intrinsic,
    iternext_impl,
    lower_builtin,
    models,
    nvvm_path,
    register_model,
    type_callable,
    types,
)

Int32 = Annotated[int, types.int32]
Int64 = Annotated[int, types.int64]
Float32 = Annotated[float, types.float32]
Address = Annotated[int, types.int64, "address"]  # Signed, because Numba unifies uint64 and int64 as float64.

# Numba widens integer arithmetic to 64 bits and float literals to float64. These casts narrow them again.
i32: Any = np.int32
u32: Any = np.uint32
i64: Any = np.int64
f32: Any = np.float32

Tile = Any  # What `tile` makes.

WARP = 32
_STRUCT_CODES = {types.int32: "i", types.int64: "q", types.float32: "f"}


class Kernel:
    """A kernel function with its launch bounds. It compiles on first use, and needs no driver to do so."""

    def __init__(
        self, function: Callable[..., None], name: str, threads: int, min_blocks: int | None, shared_bytes: int = 0
    ) -> None:
        if threads % WARP or not 0 < threads <= 1024:
            raise ValueError(f"threads is {threads}, but a block is 1 to 32 whole warps")
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"name is {name!r}, but PTX needs an identifier")
        self.function = function
        self.name = name
        self.threads = threads
        self.shared_bytes = shared_bytes
        self.launch_bounds = (threads,) if min_blocks is None else (threads, min_blocks)
        hints = get_type_hints(function, include_extras=True)
        hints = {arg: hints.get(arg) for arg in inspect.signature(function).parameters}
        self.signature = tuple(_numba_type(hint, arg) for arg, hint in hints.items())
        self.parameters = dict(_scalars(hints, ""))  # The annotations, by names such as "job.keys.dim".
        codes = "".join(_STRUCT_CODES[get_args(hint)[1]] for hint in self.parameters.values())
        self.parameter_bytes, self._layout = struct.calcsize(codes), struct.Struct(codes + "0q")
        self.address_words = [
            struct.calcsize(codes[:i] + "0q") // 8 for i, hint in enumerate(self.parameters.values()) if hint == Address
        ]
        self._ptx: dict[tuple[int, int], str] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def pack(self, args: Sequence[Any]) -> "array[int]":
        """A launch's parameters in 64-bit words. An integer that does not fit its annotation raises `struct.error`."""
        return array("q", self._layout.pack(*_flatten(args, [])))

    def ptx(self, capability: tuple[int, int]) -> str:
        """The PTX for a compute capability such as `(9, 0)`. Its entry point is called `self.name`."""
        if capability not in self._ptx:
            path = self._cache_path(capability)
            text = _read_cached(path) if path else None
            if text is None:
                text = self._compile(capability)
                if path:
                    _write_cached(path, text)
            self._ptx[capability] = text
        return self._ptx[capability]

    def saved_at(self, capability: tuple[int, int]) -> Path | None:
        """The file from which another process would load the PTX, if there is one."""
        path = self._cache_path(capability)
        return path if path and _read_cached(path) else None

    def _compile(self, capability: tuple[int, int]) -> str:
        text, _ = compile_ptx(self.function, self.signature, cc=capability, launch_bounds=self.launch_bounds)
        (mangled,) = re.findall(r"\.entry (\w+)", text)
        # Numba declares an environment pointer for each function, which device code never reads.
        text = re.sub(r"(?m)^\.common .*NumbaEnv.*\n", "", text).replace(mangled, self.name)
        # A driver refuses PTX of a later version than its own, and no kernel needs more than its toolkit's first.
        return re.sub(r"(?m)^\.version (\d+)\.\d+", r".version \1.0", text)

    def _cache_path(self, capability: tuple[int, int]) -> Path | None:
        try:
            identity = list(_describe((self.function, self.signature, self.launch_bounds, capability), []))
            root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        except (_UncacheableError, RuntimeError):  # The latter: there is no home directory.
            return None
        digest = hashlib.sha256(repr((_toolchain(), identity)).encode()).hexdigest()
        return Path(root, "numkv", "ptx", f"{self.name}-{digest[:32]}.ptx")


def kernel(
    *, threads: int, name: str | None = None, min_blocks: int | None = None, shared_bytes: int = 0
) -> Callable[[Any], Kernel]:
    """Declare a kernel of `threads` threads a block. `min_blocks` per multiprocessor caps its registers.

    `shared_bytes` is the most dynamic shared memory that a launch gives it.
    """
    return lambda function: Kernel(function, name or function.__name__, threads, min_blocks, shared_bytes)


def device(function: Callable[..., Any]) -> Any:
    """Declare a helper that kernels call with positional arguments. It is typed once, and inlined by NVVM."""

    # `cuda.jit(device=True)` would ask a driver for the compute capability, which the LLVM IR does not depend on.
    @functools.cache
    def compiled(arg_types: tuple[Any, ...]) -> Any:
        return compile_cuda(function, None, arg_types, forceinline=True, cc=(8, 0))

    def call(typing_context: Any, *args: Any) -> Any:
        result = compiled(tuple(map(types.unliteral, args)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(
                builder, result.fndesc, result.signature, cgutils.unpack_tuple(builder, values[0])
            )

        return result.signature.return_type(types.StarArgTuple.from_types(result.signature.args)), generate

    call.__name__ = function.__name__
    call.__doc__ = function.__doc__
    return intrinsic(call)


def _numba_type(annotation: Any, name: str) -> Any:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if hasattr(annotation, "_fields"):
        fields = get_type_hints(annotation, include_extras=True)
        return types.BaseTuple.from_types([_numba_type(hint, field) for field, hint in fields.items()], annotation)
    raise TypeError(f"{name} must be annotated as Address, Int32, Int64, Float32 or a NamedTuple of them")


def _scalars(hints: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, hint in hints.items():
        if get_origin(hint) is Annotated:
            yield prefix + name, hint
        else:
            yield from _scalars(get_type_hints(hint, include_extras=True), f"{prefix}{name}.")


def _flatten(values: Sequence[Any], scalars: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flatten(value, scalars)
        else:
            scalars.append(value)
    return scalars


# The disk cache. Numba's own needs a driver, and misses edits to helpers in other files.


class _UncacheableError(Exception):
    """A kernel refers to a value that cannot be recognised in another process."""


_OWN_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_LIBRARIES = ("numba", "numpy", "llvmlite")


@functools.cache
def _toolchain() -> list[Any]:
    versions = [importlib.metadata.version(package) for package in ("numba", "numba-cuda")]
    nvvm = nvvm_path()  # It does not tell its release, but its size does.
    return [*versions, nvvm.name, nvvm.stat().st_size, sys.version, _OWN_DIGEST]


def _describe(value: Any, seen: list[Any]) -> Iterator[str]:
    """Everything that decides what `value` compiles to: its bytecode, and whatever that refers to."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, types.BaseNamedTuple):
        yield from _describe([value.fields, *value], seen)
    elif value is None or isinstance(value, int | float | str | bytes | np.generic | np.dtype | enum.Enum | types.Type):
        yield repr(value)
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__} of {len(value)} {getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe(item, seen)
    elif inspect.iscode(value):
        names = value.co_names, value.co_varnames, value.co_freevars
        yield from _describe((value.co_code, value.co_consts, names), seen)
    elif inspect.ismodule(value):
        yield value.__name__
    elif isinstance(value, enum.EnumType):
        yield repr(value.__members__)
    elif inspect.isclass(value) or inspect.isbuiltin(value):
        yield f"{value.__module__}.{value.__qualname__} {getattr(value, '_fields', '')}"
    elif dataclasses.is_dataclass(value):
        yield from _describe([getattr(value, field.name) for field in dataclasses.fields(value)], seen)
    elif not inspect.isfunction(value):
        raise _UncacheableError
    elif value in seen:
        yield f"function {seen.index(value)}"
    else:
        seen.append(value)
        yield value.__qualname__
        if not value.__module__.startswith(_LIBRARIES):
            yield from _describe([value.__code__, *_referenced(value)], seen)


def _referenced(function: Any) -> list[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = sorted({name for code in codes for name in code.co_names})
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [value for value in values if inspect.ismodule(value)]:
        if not module.__name__.startswith(_LIBRARIES):
            values += [vars(module)[name] for name in names if name in vars(module)]
    return [*values, function.__defaults__]


def _seal(text: str) -> str:
    return f"// {hashlib.sha256(text.encode()).hexdigest()}\n{text}"


def _read_cached(path: Path) -> str | None:
    try:
        sealed = path.read_text()
    except (OSError, UnicodeError):
        return None
    text = sealed.partition("\n")[2]
    return text if sealed == _seal(text) else None


def _write_cached(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # Where nothing is writable, every process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(_seal(text))
        os.replace(file.name, path)


# Register tiles.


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


# Loops that say whether to unroll. Left to itself NVVM stops at a size limit, and the tiles fall into local memory.


class _Loop(types.SimpleIteratorType):
    def __init__(self, hint: str) -> None:
        self.hint = hint
        super().__init__(f"Loop({hint})", types.int32)


@register_model(_Loop)
class _LoopModel(models.StructModel):
    def __init__(self, manager: Any, loop_type: _Loop) -> None:
        members = [("counter", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, loop_type, members)


def _counted_loop(hint: str) -> Any:
    def counted_loop(typing_context: Any, *args: Any) -> Any:
        if not (1 <= len(args) <= 3 and all(isinstance(arg, types.Integer) for arg in args)):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            bounds = cgutils.unpack_tuple(builder, values[0])
            zero, one = ir.IntType(32)(0), ir.IntType(32)(1)
            start, stop, step = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one][:3]
            return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

        return _Loop(hint)(types.StarArgTuple.from_types([types.int32] * len(args))), generate

    return intrinsic(counted_loop)


# Both count like `range`, in int32 and with a positive step. `unroll` needs bounds that fold to constants.
unroll = _counted_loop("llvm.loop.unroll.full")
loop = _counted_loop("llvm.loop.unroll.disable")


@lower_builtin("getiter", _Loop)
def _getiter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.before_loop = builder.block
    return values[0]


@lower_builtin("iternext", _Loop)
@iternext_impl(RefType.UNTRACKED)
def _iternext(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    _hint_back_edges(builder, signature.args[0].hint)
    counter, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    index = builder.load(counter)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    builder.store(builder.add(index, step, flags=["nsw"]), counter)


def _hint_back_edges(builder: Any, hint: str) -> None:
    """LLVM reads loop hints from the jumps back to the header, which Numba has yet to emit: tag them as it does."""
    # Where the body is long, an EXTENDED_ARG comes first in a block of its own, and the jumps go back to that.
    (header,), module = builder.before_loop.terminator.operands, builder.module
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, module.add_metadata([hint]))

    def emit_tagged(emit: Any, *operands: Any) -> Any:
        jump = emit(*operands)
        if any(operand is header for operand in operands):
            jump.set_metadata("llvm.loop", identity)
        return jump

    builder.branch = functools.partial(emit_tagged, builder.branch)
    builder.cbranch = functools.partial(emit_tagged, builder.cbranch)
