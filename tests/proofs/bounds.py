"""The CPU kernels with every load and store checked, for this process alone.

After LLVM has optimised a kernel, each access is sent through a checker. It allows the stack, the elements of the
launch's own arrays (not the gaps between them, nor a write to a read-only one) and the scratch that was asked for,
whose regions in attention are set apart by gaps. Any other access goes to a spare buffer instead, and the launch
raises `OutOfBounds`. Prefetches may go anywhere.
"""

import ctypes
import functools
import hashlib
import inspect
import itertools
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
import numpy as np

from numkv.core.operands import Indices
from numkv.cpu import backend as cpu
from numkv.cpu.attention import plan
from numkv.cpu.attention.job import Work
from numkv.cpu.compiler import disk_cache, jit, numba_internals
from numkv.cpu.compiler.structs import address_of, ints_at, stack_ints
from numkv.cpu.runtime import memory, replay, workers
from numkv.cpu.runtime.kernel import Kernel

_MOST_AXES, _MOST_ARRAYS, _FRAME_BYTES, _STACK_BYTES = 6, 2048, 2**15, 2**23
_GAP_FLOATS = 256
# The table: these words, then for each array the next ones, ending in a (stride, size) for each axis.
ARRAYS, STACK_TOP, SPARE, CHECKED, FAULTS, FAULT_ADDRESS, FAULT_SIZE, FAULT_WRITES, FAULT_KERNEL, _HEAD = range(10)
LOW, HIGH, WRITABLE, RUN, AXES, _STEPS = range(6)
_ARRAY_WORDS = _STEPS + 2 * _MOST_AXES

table = np.zeros(_HEAD + _MOST_ARRAYS * _ARRAY_WORDS, np.int64)
_TABLE = table.ctypes.data
_spare = memory.zeros((2**20,), np.dtype(np.uint8))
_also_live = []  # What the current call reaches without naming it in its job.
_shared_floats = []  # The current launch's own request, which `LaunchPlan` rounds up to pages.


class OutOfBounds(AssertionError):
    pass


def _check(address, size, writes, alignment, kernel):
    words, frame = ints_at(_TABLE), address_of(stack_ints(1))
    if frame <= address < frame + _FRAME_BYTES or words[STACK_TOP] - _STACK_BYTES <= address < words[STACK_TOP]:
        return address
    words[CHECKED] += 1
    for index in range(words[ARRAYS]):
        array = words + (_HEAD + index * _ARRAY_WORDS)
        if array[LOW] <= address < array[HIGH] and array[WRITABLE] >= writes and address & (alignment - 1) == 0:
            offset = address - array[LOW]
            for axis in range(array[AXES]):
                stride = array[_STEPS + 2 * axis]
                offset -= min(offset // stride, array[_STEPS + 2 * axis + 1] - 1) * stride
            if offset + size <= array[RUN]:
                return address
    if size == 0:
        return address
    if not words[FAULTS]:
        words[FAULT_ADDRESS], words[FAULT_SIZE] = address, size
        words[FAULT_WRITES], words[FAULT_KERNEL] = writes, kernel
    words[FAULTS] += 1
    return words[SPARE]


_NAME = r'(?:[%@](?:"[^"]*"|[-\w.$]+))'
_ACCESSES = [
    re.compile(rf"(?P<verb>load) (?P<type>.+), ptr (?P<pointer>{_NAME}), align (?P<align>\d+)"),
    re.compile(rf"(?P<verb>store) (?P<type><.*?>|\w+) .+, ptr (?P<pointer>{_NAME}), align (?P<align>\d+)"),
    re.compile(rf"(?P<verb>atomicrmw) \w+ ptr (?P<pointer>{_NAME}), (?P<type>\w+) .* align (?P<align>\d+)"),
]
_BULK = re.compile(rf"@llvm\.mem(set|cpy|move)\.[\w.]+\((.*), i64 (\d+|{_NAME}), i1 ")
_TOUCHES_MEMORY = re.compile(r"^\s+(\S+ = )?(load|store|atomicrmw|cmpxchg) |call .*@llvm\.(mem|masked|.*gather|.*mask)")
_SCALAR_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


def _bytes_of(kind):
    lanes, scalar = re.fullmatch(r"<?(?:(\d+) x )?(\w+)>?", kind).groups()
    return -(-int(lanes or 1) * (_SCALAR_BITS.get(scalar) or int(scalar[1:])) // 8)


def _accesses(line):
    """Each (pointer, bytes, writes, alignment) of an instruction. One that is not understood is an error."""
    for pattern in _ACCESSES:
        if found := pattern.search(line):
            alignment = int(found["align"])  # Only a vector's alignment can fault.
            return [(found["pointer"], _bytes_of(found["type"]), found["verb"] != "load", alignment * (alignment > 8))]
    if found := _BULK.search(line):
        pointers = re.findall(rf"\bptr [^,]*?({_NAME})", found[2])
        return [(pointer, found[3], at == 0, 0) for at, pointer in enumerate(pointers)]
    raise NotImplementedError(f"cannot check {line}")


def instrument(text, kernel):
    """Textual IR with checks. The wrappers that unpack Python's objects are left alone."""
    lines, is_wrapper = [], False
    for line in text.splitlines():
        if line.startswith("define"):
            is_wrapper = "cpython" in line
        if not is_wrapper and _TOUCHES_MEMORY.search(line):
            for pointer, size, writes, alignment in _accesses(line):
                if pointer.startswith("%"):
                    checked = f"%checked.{len(lines)}"
                    arguments = f"ptr {pointer}, i64 {size}, i64 {int(writes)}, i64 {alignment or 1}, ptr @kernel.name"
                    lines.append(f"  {checked} = call ptr @numkv_check_access({arguments})")
                    line = re.sub(rf"{re.escape(pointer)}(?=,)", checked, line, count=1)
        lines.append(line)
    lines.append(f'@kernel.name = private constant [{len(kernel) + 1} x i8] c"{kernel}\\00"')
    lines.append("declare ptr @numkv_check_access(ptr, i64, i64, i64, ptr)")
    return "\n".join(lines)


def _arrays_in(value):
    if isinstance(value, np.ndarray):
        return [value] if value.size else []
    if isinstance(value, tuple | list):
        return [array for each in value for array in _arrays_in(each)]
    return _arrays_in(value.values) if isinstance(value, Indices) else []


def _describe(array):
    axes = [(stride, size) for stride, size in zip(array.strides, array.shape, strict=True) if stride and size > 1]
    low, high = np.lib.array_utils.byte_bounds(array)
    steps, run = sorted((abs(stride), size) for stride, size in axes), array.itemsize
    while steps and steps[0][0] <= run:
        stride, size = steps.pop(0)
        run += stride * (size - 1)
    return [low, high, array.flags.writeable, run, len(steps), *(word for step in steps[::-1] for word in step)]


def _scratch_parts(scratch, pool, plan, job):
    plan = workers.LaunchPlan(*plan[:4])
    shared = _shared_floats[-1] if _shared_floats else plan.shared_floats
    pitch, threads = workers.whole_pages(plan.scratch_floats), 1 if pool is None else pool[workers.SIZE]
    own = [scratch[plan.shared_floats + thread * pitch :][: plan.scratch_floats] for thread in range(threads)]
    for part in scratch[:shared], *own:
        part.view(np.uint32)[:] = 0xFFFF_FFFF  # NaN, for whatever reads what it has not written
    for work in job[0], *_also_live:
        if isinstance(work, Work):
            spans = list(itertools.pairwise([*work.regions, plan.scratch_floats]))
            own = [part[start : stop - _GAP_FLOATS] for part in own for start, stop in spans]
            break
    return [*own, scratch[:shared]]


def _checked_entry(entry):
    def enter(*args):
        live = args
        if len(args) == 4 and args[0] is not None and args[2][0]:  # a launch or a replay, with scratch
            live = _scratch_parts(*args), *args[1:]
        arrays = _arrays_in([live, _also_live])
        for index, array in enumerate(arrays):
            words = _describe(array)
            table[_HEAD + index * _ARRAY_WORDS :][: len(words)] = words
        table[ARRAYS], table[FAULTS] = len(arrays), 0
        result = entry(*args)
        if table[FAULTS]:
            raise OutOfBounds(_explain(arrays))
        return result

    return enter


def _explain(arrays):
    address, size, writes, kernel = table[FAULT_ADDRESS : FAULT_KERNEL + 1].tolist()
    bounds = [np.lib.array_utils.byte_bounds(array) for array in arrays]
    distances = [max(low - address, address - high, 0) for low, high in bounds]
    nearest = distances.index(min(distances))
    array, (low, high) = arrays[nearest], bounds[nearest]
    return (
        f"{ctypes.string_at(kernel).decode()} {'writes' if writes else 'reads'} {size} bytes at {address - low} of"
        f" the {high - low} that array {nearest} spans: {array.dtype}, shape {array.shape}, strides {array.strides}"
        f" ({table[FAULTS]} such accesses)"
    )


def _holding(stack, value, function):
    def call(*args, **options):
        stack.append(value(*args, **options))
        try:
            return function(*args, **options)
        finally:
            stack.pop()

    return call


def _replace(old, new):
    for name, module in list(sys.modules.items()):
        if name.startswith("numkv.cpu") and getattr(module, old.__name__, None) is old:
            setattr(module, old.__name__, new)


def install():
    """Call it before any kernel is used, and launch kernels from the main thread only."""
    if jit.compiled or not numba.config.CACHE_DIR:
        raise RuntimeError("checked kernels need a fresh process, and a NUMBA_CACHE_DIR of their own")
    rules = _ACCESSES, _BULK, _TOUCHES_MEMORY, [inspect.getsource(each) for each in (_bytes_of, _accesses, instrument)]
    disk_cache.cache._key += hashlib.sha256(repr(rules).encode()).digest()
    install.checker = numba.cfunc("i8(i8, i8, i8, i8, i8)", error_model="numpy")(_check)
    llvm.add_symbol("numkv_check_access", install.checker.address)
    table[STACK_TOP] = int(re.search(r"-(\w+) .*\[stack\]", Path("/proc/self/maps").read_text())[1], 16)
    table[SPARE] = _spare.ctypes.data
    optimize, compile_entry, record = numba_internals._Program._optimize_final_module, jit.compile_entry, replay.record

    def optimize_and_instrument(library):
        optimize(library)
        if library.name in ("run", "serve", "report_clock"):  # The pools' own code, which touches no array.
            return
        name = library._final_module.name
        library._final_module = llvm.parse_assembly(instrument(str(library._final_module), library.name))
        library._final_module.name = name

    def record_with_kept_arrays(launched, pointed_at, *args, **options):
        run = record(launched, pointed_at, *args, **options)
        return run and _holding(_also_live, lambda _: pointed_at, run)

    def shared_floats(kernel, job, nanoseconds, scratch_floats=0, shared_floats=0, counters=0):
        return shared_floats

    sizes = plan.scratch_sizes
    plan.scratch_sizes = lambda *args: [size + _GAP_FLOATS for size in sizes(*args)]
    numba_internals._Program._optimize_final_module = optimize_and_instrument
    _replace(compile_entry, functools.wraps(compile_entry)(lambda *args: _checked_entry(compile_entry(*args))))
    _replace(record, record_with_kept_arrays)
    cpu.merge_attention = _holding(_also_live, lambda *args: args, cpu.merge_attention)
    Kernel.launch = _holding(_shared_floats, shared_floats, Kernel.launch)
