"""Rounding whole blocks of tokens to a format that is scaled by channel."""

from typing import NamedTuple

import numpy as np

from numkv.core.formats import TILE
from numkv.core.operands import Indices, Plane, block_slots
from numkv.cpu.compiler.jit import call
from numkv.cpu.compiler.structs import Floats, Ints, Strided
from numkv.cpu.formats.channels import round_tile, steps_address
from numkv.cpu.formats.codecs import coded_as
from numkv.cpu.formats.rows import fill, row_address, widener
from numkv.cpu.formats.scales import channel_rows
from numkv.cpu.kernels.transfer import NO_MOVE, transfer
from numkv.cpu.kernels.write import move_into
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.work_queue import Queue, dequeue

INTERLEAVES = True
_CHANNELS_PER_NANOSECOND = 1
_ZERO = np.float32(0)


class Rounding(NamedTuple):
    """An item of work is one head of one block."""

    tokens: Strided
    widen: int
    rows: Strided
    groups: Strided
    round_tile: int
    blocks: Ints
    items: int
    again: int


@Kernel
def round_keys(job: Rounding, queue: Queue, scratch: Floats) -> None:
    tokens, rows = job.tokens, job.rows
    for item in dequeue(queue, job.items, 1):
        number, head = divmod(item, rows.heads)
        for first in range(0, rows.block_size, TILE):
            count, block = min(TILE, rows.block_size - first), job.blocks[number]
            source = row_address(tokens, 0, number * rows.block_size + first, head)
            fill(scratch, count * rows.dim, _ZERO)
            call(job.widen, tokens, source, tokens.token_stride, count, tokens.dim, scratch, rows.dim, 0)
            target, steps = row_address(rows, block, first, head), steps_address(job.groups, block, first, head)
            call(job.round_tile, rows, target, job.groups, steps, count, scratch, job.again)


def write_tiles(
    key: np.ndarray, value: np.ndarray | None, keys: Plane, values: Plane, blocks: Indices, again: bool
) -> None:
    rows = channel_rows(keys)
    job = Rounding(
        tokens=key,
        widen=widener(key),
        rows=rows,
        groups=keys.groups,
        round_tile=round_tile[coded_as(keys.format)],
        blocks=blocks.values,
        items=len(blocks.values) * key.shape[1],
        again=again,
    )
    round_keys.launch(job, key.size / _CHANNELS_PER_NANOSECOND, 2 * TILE * keys.groups.shape[-1])  # type: ignore[union-attr]
    if value is not None:
        slots = block_slots(blocks, rows.shape[1])
        transfer(move_into(values, value), NO_MOVE, None, slots, len(value), 8 * value.size)
