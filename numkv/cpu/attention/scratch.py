"""How much memory each thread of an attention kernel works in."""

from numkv.core.formats import GROUP
from numkv.core.operands import CHUNK
from numkv.cpu.attention.decode import decode
from numkv.cpu.attention.integer_values import WEIGHT_FLOATS
from numkv.cpu.attention.job import (
    DECODE_KEYS,
    DOTS_PITCH,
    PANEL_HEIGHT,
    PANEL_ROWS,
    PREFILL_KEYS,
    SCORE_PITCH,
    Regions,
)
from numkv.cpu.attention.prefill import PANEL_RECORD, prefill
from numkv.cpu.runtime.kernel import Kernel


def row_pitch(dim: int) -> int:
    """Enough floats for a row in any format's padding, and a chunk more."""
    return -(-dim // GROUP) * GROUP + CHUNK


def scratch_sizes(kernel: Kernel, rows: int, key_dim: int, value_dim: int) -> Regions:
    key_pitch, value_pitch = row_pitch(key_dim), row_pitch(value_dim)
    if kernel is prefill:
        panels, keys = -(-rows // PANEL_ROWS), PREFILL_KEYS + PANEL_HEIGHT
        rows, scores, bias, per_row = panels * PANEL_ROWS, keys * PANEL_ROWS, keys * PANEL_ROWS, panels * PANEL_RECORD
    else:
        keys, scores, bias, per_row = DECODE_KEYS, rows * SCORE_PITCH, DECODE_KEYS, rows
    return Regions(
        queries=rows * key_pitch,
        state=rows * value_pitch,
        sums=rows * value_pitch,
        scores=scores,
        bias=bias,
        per_row=per_row,
        query_units=rows,
        per_key=keys + CHUNK,
        keys=keys * key_pitch,
        values=keys * value_pitch,
        dots=4 * DOTS_PITCH,
        weight_factors=value_pitch // GROUP * rows * WEIGHT_FLOATS * (kernel is decode),
        narrow_queries=rows * key_pitch * (kernel is prefill),
        narrow_keys=keys * key_pitch // 2 * (kernel is prefill),
        narrow_values=keys * value_pitch // 2 * (kernel is prefill),
        key_units=keys,
        value_units=keys,
    )
