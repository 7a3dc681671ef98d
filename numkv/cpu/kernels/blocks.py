"""Copying whole blocks."""

from collections.abc import Sequence

import numpy as np

from numkv.core.operands import Indices
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer


def copy_blocks(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], src: Indices, dst: Indices) -> None:
    block_size = sources[0].shape[1]
    src_slots, dst_slots = (
        (blocks.values[:, None] * block_size + np.arange(block_size)).ravel() for blocks in (src, dst)
    )
    moves = [*map(Move, sources, targets), NO_MOVE]
    for first in range(0, len(sources), 2):
        nbytes = len(src.values) * sum(rows[0].nbytes for rows in sources[first : first + 2])
        transfer(moves[first], moves[first + 1], src_slots, dst_slots, len(src_slots), nbytes)
