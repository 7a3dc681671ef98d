"""Copying whole blocks."""

from collections.abc import Sequence

import numpy as np

from numkv.core.operands import Indices, block_slots
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer


def copy_blocks(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], src: Indices, dst: Indices) -> None:
    src_slots, dst_slots = (block_slots(blocks, sources[0].shape[1]) for blocks in (src, dst))
    moves = [*(Move(source=source, target=target) for source, target in zip(sources, targets, strict=True)), NO_MOVE]
    for first in range(0, len(sources), 2):
        nbytes = len(src.values) * sum(rows[0].nbytes for rows in sources[first : first + 2])
        transfer(moves[first], moves[first + 1], src_slots, dst_slots, len(src_slots), nbytes)
