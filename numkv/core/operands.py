"""What a back end is given. Everything here has been checked, and no caller can change it.

A back end sees every array as *rows* of channels, with axes in one order whatever the layout in memory:

    [token, head, channel]                    the tokens of a step: one block
    [block, token, head, channel]             a cache; with one block a sequence, a dense batch
    [block, token, head, chunk, CHUNK]        a cache whose channels are stored in chunks (NZ)

A layout is therefore only a set of strides. An axis of size 1 broadcasts. A token's *slot* is
`block * block_size + token`.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numkv.core.formats import Format
from numkv.core.memo import Memo

CHUNK = 16
UNBOUNDED = 2**61  # farther than any key, with room to add a position

Array = Any  # a NumPy array, or a back end's own with the same shape, dtype and view methods


@dataclass(eq=False, slots=True)
class Plane:
    """The keys or the values of a cache. A stored value means itself times its scale.

    `scales` is float32 `[block, token, head, sequence]`, or None for an unquantised format. A write computes
    them if they are `dynamic`.

    Grouped rows are padded to whole groups of 32 channels, and are uint64 `[block, token, head, chunk]`: byte i of a
    chunk has the code of channel i in its low four bits, and of channel 8 + i in its high ones. The stored value is
    `code * step + zero`. `groups` is uint32 `[block, token, head, group]`: the step in the low half and the zero in
    the high one, both bfloat16. If they are `dynamic` there are no `scales`, and a group stores its channels x
    rotated: `hadamard(32) @ (signs * x) / sqrt(32)`. Tokens, queries and results have no padding. If the last axis
    of `groups` has size 1, the whole rotated row shares a step and a zero.

    Rows that are scaled by channel are padded likewise, and are uint32 `[block, token, head, item]`. A token's items
    have the bytes of its row in int8 or int4, not rotated. `groups` is then float16 `[block, 2 * tile, head, channel]`:
    each tile's steps, then its zeros. The stored value is `code * abs(step) + zero`. No step is 0, and that of channel
    j is negative if the tile's token j was not finite: all its channels are then NaN.

    A plane of float16 may have a second one, in which the blocks lie that `Sequences.rounded` names.
    """

    rows: Array
    format: Format
    scales: Array | None = None
    dynamic: bool = False
    groups: Array | None = None
    rounded: "Plane | None" = None
    _memo: Memo = field(default_factory=Memo)

    @property
    def arrays(self) -> tuple[Array, Array | None, Array | None]:
        return self.rows, self.scales, self.groups

    @property
    def measured(self) -> Array:
        """What a write computes beside the rows, if the plane is `dynamic`."""
        return self.scales if self.groups is None else self.groups

    @property
    def rotated(self) -> bool:
        return self.format.rotated or (self.dynamic and self.format.grouped)


@dataclass(eq=False, slots=True)
class Indices:
    """Contiguous int64 on the host. Where they say where to write, a negative one skips its token."""

    values: np.ndarray
    _memo: Memo = field(default_factory=Memo)


def block_slots(blocks: Indices, block_size: int) -> np.ndarray:
    """Every slot of these blocks, in order."""
    return (blocks.values[:, None] * block_size + np.arange(block_size)).ravel()


@dataclass(eq=False, slots=True)
class Sequences:
    """Which keys and queries belong together: contiguous int64 vectors on the host, with an entry for each sequence.

    The tables lie one after the other in `block_tables`: sequence b's starts at `table_starts[b]`. Only the entries
    that hold a sequence's keys are valid blocks. Query i of sequence b is token `first_queries[b] + i` (of block b, if
    the query has blocks), and is at position `query_offsets[b] + i`.

    `rounded` is given exactly if the planes have rounded ones. It is `[sequence, 2]`: the start and stop of the keys
    whose blocks are in those, both multiples of the block size. That range may be empty, or end after the last key.

    With `kv_heads`, sequence b stands for that one KV head: `attend` computes, and writes, only that head's query
    heads for it. So heads that hold unequally many keys are several sequences with the same queries.
    """

    block_tables: np.ndarray
    table_starts: np.ndarray
    seq_lens: np.ndarray
    query_lens: np.ndarray
    first_queries: np.ndarray
    query_offsets: np.ndarray
    rounded: np.ndarray | None = None
    kv_heads: np.ndarray | None = None
    _memo: Memo = field(default_factory=Memo)


class Scoring(NamedTuple):
    """How a query at position p scores keys. It sees the range `p - left <= j <= p + right`.

    `softcap` is 0 for none. `slopes` and `sinks` are contiguous float32 `[heads]`. `mask` is rows like the
    query's, with a channel for each key.
    """

    scale: float
    left: int = UNBOUNDED
    right: int = 0
    softcap: float = 0.0
    slopes: Array | None = None
    sinks: Array | None = None
    mask: Array | None = None


class Transform(NamedTuple):
    """`clip((x * scale + bias) * gain * factor, low, high)` in float32. The arrays are float rows that broadcast to x.

    An integer target takes the nearest of all its values: on a tie the even one, or with `ties_away` the farther
    from 0. NaN is stored as 0 there.
    """

    scale: Array | None = None
    bias: Array | None = None
    gain: Array | None = None
    factor: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    ties_away: bool = False
