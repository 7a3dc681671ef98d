"""Copying whole blocks."""

from collections.abc import Sequence

import numpy as np

from numkv.core.operands import Indices, block_slots
from numkv.cpu.kernels.transfer import NO_MOVE, Move, transfer


def copy_blocks(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], src: Indices, dst: Indices) -> None:
    by_tokens: dict[int, list[Move]] = {}  # a tile's steps and zeros are not one for each token
    for source, target in zip(sources, targets, strict=True):
        by_tokens.setdefault(source.shape[1], []).append(Move(source=source, target=target))
    for tokens, moves in by_tokens.items():
        src_slots, dst_slots = block_slots(src, tokens), block_slots(dst, tokens)
        for first, second in zip(moves[::2], [*moves[1::2], NO_MOVE], strict=False):
            nbytes = len(src.values) * sum(move.source[0].nbytes for move in (first, second) if move is not NO_MOVE)
            transfer(first, second, src_slots, dst_slots, len(src_slots), nbytes)
