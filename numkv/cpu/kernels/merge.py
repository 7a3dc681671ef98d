"""Joining attention results over disjoint sets of keys."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from numkv.core.formats import ARRAY_FORMATS
from numkv.cpu.compiler.jit import call, compile_entry, inlined
from numkv.cpu.compiler.structs import Floats, Ints, RefType, Rows, Strided, address_of, floats_at, ints_at
from numkv.cpu.formats.rows import add_scaled, fill, multiply, narrow, padded, row_address, row_floats, widener
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue

_ROWS_PER_ITEM = 64
_CHANNELS_PER_NANOSECOND = 3


class Part(NamedTuple):
    output: Strided
    lse: Strided


_PART_WORDS = 2 * len(Rows._fields)


class Merge(NamedTuple):
    parts: Annotated[Any, RefType(Part)]
    part_count: int
    widen_part: int
    merged: Part
    narrow_out: int
    rows: int


@inlined
def _merge_row(job: Merge, block: int, token: int, head: int, scratch: Floats) -> None:
    out = job.merged.output
    pitch = row_floats(out.dim)
    peak = np.float32(-np.inf)
    for index in range(job.part_count):
        peak = max(peak, floats_at(row_address(job.parts[index].lse, block, token, head))[0])
    total = np.float32(0)
    fill(scratch, pitch, total)
    for index in range(job.part_count):
        output, lse = job.parts[index].output, floats_at(row_address(job.parts[index].lse, block, token, head))[0]
        if lse != -np.inf:  # an empty part's output may hold anything
            weight = math.exp(lse - peak)
            call(job.widen_part, output, row_address(output, block, token, head), 0, 1, out.dim, scratch + pitch, 0, 0)
            add_scaled(scratch, scratch + pitch, pitch, weight)
            total += weight
    if total != 0:
        multiply(scratch, pitch, np.float32(1) / total)
    call(job.narrow_out, out, row_address(out, block, token, head), 0, 1, scratch, 0)
    floats_at(row_address(job.merged.lse, block, token, head))[0] = peak + math.log(total)


@Kernel
def merge_rows(job: Merge, queue: Queue, scratch: Floats) -> None:
    for first in dequeue(queue, job.rows, _ROWS_PER_ITEM):
        for row in range(first, min(first + _ROWS_PER_ITEM, job.rows)):
            slot, head = divmod(row, job.merged.output.heads)
            block, token = divmod(slot, job.merged.output.block_size)
            _merge_row(job, block, token, head, scratch)


def _store_part(part: Part, words: Ints) -> None:
    for word in range(_PART_WORDS):
        words[word] = ints_at(address_of(part))[word]


@functools.cache
def _part_storer() -> Callable[..., None]:
    return compile_entry(_store_part)


def merge_attention(
    outputs: Sequence[np.ndarray], lses: Sequence[np.ndarray], out: np.ndarray, lse: np.ndarray
) -> None:
    parts = np.empty((len(outputs), _PART_WORDS), np.int64)
    for words, output, own_lse in zip(parts, outputs, lses, strict=True):
        _part_storer()(Part(output=output, lse=own_lse), words)
    job = Merge(
        parts=parts,
        part_count=len(parts),
        widen_part=widener(outputs[0]),
        merged=Part(output=out, lse=lse),
        narrow_out=narrow[ARRAY_FORMATS[out.dtype]],
        rows=lse.size,
    )
    merge_rows.launch(job, len(parts) * out.size / _CHANNELS_PER_NANOSECOND, 2 * padded(out.shape[-1]))
